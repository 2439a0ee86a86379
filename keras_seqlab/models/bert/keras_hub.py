"""KerasHub's `BertBackbone` beside our encoder."""

import warnings
from typing import Any

from keras_seqlab._types import Config
from keras_seqlab.models.bert.activation import gelu_tanh
from keras_seqlab.models.bert.checkpoints import configuration, weights
from keras_seqlab.models.bert.checkpoints.bert import BERT

_SHARED_ARGUMENTS = (
    "vocabulary_size",
    "num_layers",
    "num_heads",
    "hidden_dim",
    "intermediate_dim",
    "max_sequence_length",
    "num_segments",
    "dropout",
)
_EPSILON = 1e-12
# Where KerasHub keeps each of our layers.
_LAYERS = {
    "token_embedding": "token_embedding",
    "segment_embedding": "segment_embedding",
    "position_embedding": "position_embedding",
    "embedding_norm": "embeddings_layer_norm",
    "pooler": "pooled_dense",
}
# These names are private, but they are also the paths in every file that KerasHub has published.
_BLOCK_LAYERS = {
    "self_attention.query_dense": "_self_attention_layer._query_dense",
    "self_attention.key_dense": "_self_attention_layer._key_dense",
    "self_attention.value_dense": "_self_attention_layer._value_dense",
    "self_attention.output_dense": "_self_attention_layer._output_dense",
    "self_attention_norm": "_self_attention_layer_norm",
    "intermediate_dense": "_feedforward_intermediate_dense",
    "output_dense": "_feedforward_output_dense",
    "feedforward_norm": "_feedforward_layer_norm",
}


def encoder_arguments(backbone: Any) -> Config:
    if not isinstance(backbone, _backbone_class()):
        raise TypeError(
            f"Expected a `keras_hub.models.BertBackbone`. Received a {type(backbone).__name__}. For a BERT "
            "task model, pass its `backbone`."
        )
    fixed = {"activation": gelu_tanh, "layer_norm_epsilon": _EPSILON, "dtype": backbone.dtype_policy}
    return {name: getattr(backbone, name) for name in _SHARED_ARGUMENTS} | fixed


def backbone_like(encoder: Any) -> Any:
    if encoder._table is not BERT:
        raise ValueError(
            f"Only a BERT becomes a KerasHub backbone, and this encoder is a {encoder.architecture!r}. "
            "Export it with `save_pretrained` instead."
        )
    activation, epsilon = configuration.activation_name(encoder.activation), encoder.layer_norm_epsilon
    if activation not in ("gelu", "gelu_new"):
        raise ValueError(
            f"KerasHub's BERT always uses GELU, and this encoder uses {activation}. Export it with "
            "`save_pretrained` instead."
        )
    differences = ["the exact GELU"] * (activation == "gelu") + [f"epsilon {epsilon}"] * (epsilon != _EPSILON)
    if differences:
        warnings.warn(
            f"KerasHub's BERT has the tanh GELU and epsilon {_EPSILON}, but this encoder has "
            f"{' and '.join(differences)}, so their outputs will differ slightly.",
            stacklevel=3,
        )
    arguments = {name: getattr(encoder, name) for name in _SHARED_ARGUMENTS}
    return _backbone_class()(**arguments, dtype=encoder.dtype_policy)


def copy(source: Any, target: Any) -> None:
    """Copies the weights of a backbone to an encoder, or the other way."""
    given = _slots(source)
    for name, slot in _slots(target).items():
        slot.write(given[name].read())


def _slots(model: Any) -> dict[str, weights.Slot]:
    if not isinstance(model, _backbone_class()):
        return weights.encoder_slots(BERT, model)
    found = weights.slots(model, {_LAYERS[path]: name for path, name in BERT.outside_blocks.items()})
    names = {_BLOCK_LAYERS[path]: name for path, name in BERT.block.items()}
    for index, block in enumerate(model.transformer_layers):
        found |= weights.slots(block, names, BERT.block_prefix.format(index))
    return found


def _backbone_class() -> Any:
    try:
        from keras_hub.models import BertBackbone
    except ImportError as error:
        raise ImportError(
            f"KerasHub does not import ({error}). Install the extra `keras-seqlab[keras-nlp]`, which also "
            "picks a release of Keras that suits it."
        ) from error
    return BertBackbone
