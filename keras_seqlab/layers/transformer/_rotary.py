"""The rotary positions of Su et al. (2021)."""

import numpy as np
from keras import ops

from keras_seqlab._types import Tensor
from keras_seqlab.layers._precision import at_least_float32

USUAL_BASE = 10_000.0


def rotate(heads: Tensor, positions: Tensor, base: float) -> Tensor:
    """Turns channels `k` and `k + depth / 2` of (batch, time, heads, depth) by `position / base^(2k/depth)`.

    The product of a query and a key then depends on their distance, and not on where they stand.
    """
    depth, precise = heads.shape[-1], at_least_float32(heads.dtype)
    frequencies = 1 / base ** (np.arange(0, depth, 2, dtype=precise) / depth)
    angles = ops.cast(positions, precise)[:, :, None, None] * ops.convert_to_tensor(frequencies, precise)
    cos, sin = ops.cos(angles), ops.sin(angles)
    first, second = ops.split(ops.cast(heads, precise), 2, axis=-1)
    turned = ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return ops.cast(turned, heads.dtype)
