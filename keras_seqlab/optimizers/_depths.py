"""How deep in a BERT encoder each weight lies.

An optimizer is given bare variables, whose paths are no guide: a user's layer may have any name, and the
top blocks may be frozen. So each encoder makes itself known here, and is asked when an optimizer is built.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras

_BELOW_THE_BLOCKS = (
    *("token_embedding", "segment_embedding", "position_embedding"),
    *("embedding_norm", "embedding_projection", "relative_bias"),
)
_ENCODERS: weakref.WeakValueDictionary[int, keras.Layer] = weakref.WeakValueDictionary()


def watch(encoder: keras.Layer) -> None:
    _ENCODERS[id(encoder)] = encoder


def of(variables: Sequence[keras.Variable]) -> list[int | None]:
    """For each variable the number of blocks above it, or None if it belongs to no encoder."""
    encoders = [reference() for reference in _ENCODERS.valuerefs()]  # a copy, as other threads may add to it
    depths = {
        id(weight): depth
        for encoder in encoders
        if encoder is not None
        for layer, depth in _layers(encoder)
        for weight in layer.weights
    }
    return [depths.get(id(variable)) for variable in variables]


def _layers(encoder: Any) -> Iterator[tuple[keras.Layer, int]]:
    yield encoder, 0  # which stands for what is not named after it, such as the pooler
    for depth, block in enumerate(reversed(encoder.blocks)):
        yield block, depth
    for name in _BELOW_THE_BLOCKS:
        if (layer := getattr(encoder, name, None)) is not None:
            yield layer, len(encoder.blocks)
