"""`with_vocabulary`, a method of every BERT class."""

from typing import Any, TypeVar

import keras
import numpy as np

from keras_seqlab import _internals
from keras_seqlab.data.tokenizers.base import Tokenizer
from keras_seqlab.initializers import undrawn
from keras_seqlab.models.bert import rows
from keras_seqlab.models.bert.checkpoints.pretrained import encoder_of

_Model = TypeVar("_Model", bound=keras.Model)


def with_vocabulary(self: _Model, tokenizer: Tokenizer) -> _Model:
    """Returns a copy of this model with embeddings for the tokens from `tokenizer.add_tokens`.

    Call it before `enable_lora` or `quantize`, and compile the copy before training. A new token's embedding
    starts as the mean embedding of the tokens that it was split into before. Some checkpoints have spare
    embedding rows past their vocabulary, and the first new tokens take those rows as they are.

    Example:
        >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] cat ##nip".split())
        >>> model = ksl.models.BertClassifier(ksl.models.BertEncoder(7, 1, 2, 8, 16), 2)
        >>> tokenizer.add_tokens(["catnip"])
        1
        >>> model = model.with_vocabulary(tokenizer)
        >>> model.encoder.vocabulary_size
        8
    """
    known = encoder_of(self).vocabulary_size
    size = max(known, getattr(tokenizer, "vocabulary_size", 0))
    rows.check_tokenizer(tokenizer, size)
    layers = _internals.layers_in(self)
    if any(layer.quantization_mode or getattr(layer, "lora_enabled", False) for layer in layers):
        raise ValueError("Call `with_vocabulary` before `enable_lora` or `quantize`, which it cannot copy.")
    parts = _earlier_tokens(tokenizer, known)

    config = self.get_config()
    (config if encoder_of(self) is self else config["encoder"]["config"])["vocabulary_size"] = size
    classes = {type(layer).__name__: type(layer) for layer in layers}  # a user's may not be registered
    with undrawn(), keras.saving.custom_object_scope(classes):
        copy = type(self).from_config(config)
    for old, new in zip(self.weights, copy.weights, strict=True):
        values = keras.ops.convert_to_numpy(old)
        if old.shape != new.shape:  # the embeddings, and an MLM head's bias
            values = np.concatenate([values, [values[ids].mean(axis=0) for ids in parts]])
        new.assign(values)
    return copy


def _earlier_tokens(tokenizer: Tokenizer, known: int) -> list[Any]:
    """For each id from `known` on, what indexes the tokens that spelled it before it was added."""
    pipeline, found = tokenizer._pipeline, []
    added = pipeline.get_added_tokens_decoder()
    for index in range(known, tokenizer.vocabulary_size):
        if index not in added:
            raise ValueError(
                f"The model has {known} tokens, and token {index} of this tokenizer does not come from "
                "`add_tokens`. Add the tokens to the tokenizer that this model was made for."
            )
        text = added[index].content
        text = pipeline.normalizer.normalize_str(text) if pipeline.normalizer else text
        words = pipeline.pre_tokenizer.pre_tokenize_str(text) if pipeline.pre_tokenizer else [(text, None)]
        ids = [token.id for word, _ in words for token in pipeline.model.tokenize(word)]
        found.append(ids or slice(None))
    return found
