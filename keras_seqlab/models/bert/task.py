"""What the models that put a head on BERT share."""

from collections.abc import Mapping
from typing import Any, Self

import keras

from keras_seqlab import _export, _masks
from keras_seqlab._types import Config, Tensor
from keras_seqlab.initializers import BertNormal
from keras_seqlab.models.base import Model
from keras_seqlab.models.bert import exporting, growing
from keras_seqlab.models.bert.checkpoints import pretrained
from keras_seqlab.models.bert.checkpoints.architecture import Head
from keras_seqlab.models.bert.checkpoints.files import Checkpoint
from keras_seqlab.models.bert.checkpoints.weights import LoadingReport
from keras_seqlab.models.bert.encoder import BertEncoder
from keras_seqlab.optimizers import BertAdam

_ENCODER_OPTIONS = ("dropout", "attention_dropout", "dtype")


class BertTask(Model):
    """A `BertEncoder` under a head, in the encoder's dtype policy."""

    _kind: str  # its head in an architecture's table
    loading_report: LoadingReport | None = None
    """After `from_pretrained`, a `LoadingReport` of the weights that were missing or unused."""

    from_pretrained = classmethod(pretrained.from_pretrained)  # type: ignore[var-annotated]
    save_pretrained = pretrained.save_pretrained
    with_vocabulary = growing.with_vocabulary
    export = exporting.export

    def __init__(self, encoder: BertEncoder, **kwargs: Any) -> None:
        if not isinstance(encoder, BertEncoder):
            raise ValueError(f"`encoder` must be a `ksl.models.BertEncoder`. Received: {encoder!r}")
        kwargs.setdefault("dtype", encoder.dtype_policy)
        super().__init__(**kwargs)
        self.encoder = encoder
        # Some architectures have these layers between the encoder and a linear head.
        self._head_dense: Any = None
        self._head_norm: Any = None
        use_bias, dtype = encoder._table.use_bias, self.dtype_policy
        if "_head_dense" in self._head_entry.layers:
            self._head_dense = keras.layers.Dense(
                encoder.hidden_dim,
                _export.activation(self._head_activation()),
                use_bias,
                BertNormal(),
                dtype=dtype,
                name="transform",
            )
            self._head_dense.build((None, encoder.hidden_dim))
        if "_head_norm" in self._head_entry.layers:
            self._head_norm = keras.layers.LayerNormalization(
                epsilon=encoder.layer_norm_epsilon, center=use_bias, dtype=dtype, name="transform_norm"
            )
            self._head_norm.build((None, None, encoder.hidden_dim))

    @property
    def _head_entry(self) -> Head:
        heads = self.encoder._table.heads
        return heads.get(self._kind, heads["encoder"])

    def _head_activation(self) -> Any:
        return keras.activations.get(
            self._head_entry.activation or self.encoder._variant.head_activation or self.encoder.activation
        )

    def _transformed(self, vectors: Tensor) -> Tensor:
        vectors = vectors if self._head_dense is None else self._head_dense(vectors)
        if self._head_norm is None:
            return vectors
        # Keras fixes a norm's axis by the rank that it is built for.
        is_pooled = len(vectors.shape) == 2
        return self._head_norm(vectors[:, None])[:, 0] if is_pooled else self._head_norm(vectors)

    def _encode_tokens(self, inputs: Mapping[str, Tensor], training: bool, **options: bool) -> Tensor:
        """What a head on each token reads, with its mask."""
        outputs = self.encoder(inputs, training=training, **options)
        sequence = outputs["sequence_output"]
        tokens = self._transformed(self._beside_the_pooler(sequence, outputs, training))
        return sequence if tokens is sequence else _masks.attach(tokens, _masks.attached_to(sequence))

    def _beside_the_pooler(self, vectors: Tensor, outputs: Mapping[str, Tensor], training: bool) -> Tensor:
        """The same vectors, for a head that does not read the pooler.

        The pooler stays in the model for later tasks. A gradient of zero, rather than none, keeps Keras from
        warning about it and PyTorch's distributed training from refusing it.
        """
        if not training or self.encoder.pooler is None:
            return vectors
        return vectors + keras.ops.sum(0 * outputs["pooled_output"])

    def _linear_head(self, units: int) -> keras.Layer:
        head = keras.layers.Dense(
            units, kernel_initializer=BertNormal(), dtype=self.dtype_policy, name="head"
        )
        head.build((None, self.encoder.hidden_dim))
        return head

    def _compile_defaults(self) -> Config:
        # The middle of the learning rates that Devlin et al. suggest for fine-tuning.
        return {"optimizer": BertAdam(3e-5, bias_correction=True)}

    def get_config(self) -> Config:
        return {**super().get_config(), "encoder": keras.saving.serialize_keras_object(self.encoder)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**config | {"encoder": keras.saving.deserialize_keras_object(config["encoder"])})

    @classmethod
    def _head_arguments(cls, checkpoint: Checkpoint, options: Config) -> Config:
        """The constructor's arguments after the encoder: the user's `options` over the checkpoint's."""
        return options

    def _head_config(self) -> Config:
        """What config.json says about the head."""
        return {}

    @classmethod
    def _shaped_like(cls, checkpoint: Checkpoint, options: Config) -> Self:
        for_encoder = {name: value for name, value in options.items() if name in _ENCODER_OPTIONS}
        for_head = {name: value for name, value in options.items() if name not in for_encoder}
        arguments = cls._head_arguments(checkpoint, for_head)
        return cls(BertEncoder._shaped_like(checkpoint, for_encoder), **arguments)
