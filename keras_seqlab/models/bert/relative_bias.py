"""MPNet's relative positions."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab._types import Shape, Tensor
from keras_seqlab.initializers import BertNormal
from keras_seqlab.layers.transformer._parts import look_up

_NUM_BUCKETS, _FARTHEST = 32, 128


def _bucket(distance: int) -> int:
    """Distances under 8 have a bucket each, and longer ones two an octave. Keys ahead take the last 16."""
    size = abs(distance)
    return 16 * (distance > 0) + (size if size < 8 else min(15, 7 + (size * size // 64).bit_length()))


_BUCKETS = np.array([_bucket(distance) for distance in range(-_FARTHEST, _FARTHEST + 1)], "int32")


class RelativeBias(keras.Layer):
    """What each head adds to a score for the distance from the query to the key, as in Raffel et al. (2020).

    From the positions of both, (batch or 1, time), it gives (batch or 1, heads, queries, keys).
    """

    def __init__(self, num_heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads

    def build(self, queries_shape: Shape) -> None:
        shape = (_NUM_BUCKETS, self.num_heads)
        self.embeddings = self.add_weight(name="embeddings", shape=shape, initializer=BertNormal())

    def call(self, queries: Tensor, keys: Tensor) -> Tensor:
        by_distance = ops.transpose(look_up(self, ops.convert_to_tensor(_BUCKETS)))
        distances = ops.clip(keys[:, None] - queries[:, :, None], -_FARTHEST, _FARTHEST)
        return ops.swapaxes(ops.take(by_distance, distances + _FARTHEST, axis=1), 0, 1)
