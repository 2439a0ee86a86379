"""What the models that put a head on BERT share."""

from collections.abc import Mapping
from typing import Any, Self

import keras

from keras_seqlab import _masks
from keras_seqlab._types import Config, Tensor
from keras_seqlab.models.base import Model
from keras_seqlab.models.bert.encoder import BertEncoder


class BertTask(Model):
    """A `BertEncoder` under a head, in the encoder's dtype policy."""

    def __init__(self, encoder: BertEncoder, **kwargs: Any) -> None:
        if not isinstance(encoder, BertEncoder):
            raise ValueError(f"`encoder` must be a `ksl.models.BertEncoder`. Received: {encoder!r}")
        kwargs.setdefault("dtype", encoder.dtype_policy)
        super().__init__(**kwargs)
        self.encoder = encoder

    def _encode_tokens(self, inputs: Mapping[str, Tensor], training: bool) -> Tensor:
        """The sequence output with its mask, for a head that does not read the pooler."""
        outputs = self.encoder(inputs, training=training)
        sequence = outputs["sequence_output"]
        if not training:
            return sequence
        # The pooler stays in the model for later tasks. A gradient of zero, rather than none, keeps Keras
        # from warning about it and PyTorch's distributed training from refusing it.
        return _masks.attach(sequence + 0 * outputs["pooled_output"][:, None], _masks.attached_to(sequence))

    def get_config(self) -> Config:
        return {**super().get_config(), "encoder": keras.saving.serialize_keras_object(self.encoder)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**config | {"encoder": keras.saving.deserialize_keras_object(config["encoder"])})
