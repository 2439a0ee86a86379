"""Starting values for weights."""

import keras
import numpy as np
from keras import ops

from keras_seqlab._config import register
from keras_seqlab._types import Config, Shape, Tensor

__all__ = ["Sinusoids"]


def sinusoids(positions: Tensor, width: int, dtype: str) -> Tensor:
    """Interleaved sines and cosines of integer `positions`: (..., width)."""
    # bfloat16 cannot tell position 257 from 256.
    precise = keras.backend.result_type(dtype, "float32")
    channel = np.arange(width)
    frequencies = ops.convert_to_tensor(10000.0 ** (-2 * (channel // 2) / width), precise)
    angles = ops.cast(positions, precise)[..., None] * frequencies
    return ops.cast(ops.where(channel % 2 == 0, ops.sin(angles), ops.cos(angles)), dtype)


@register
class Sinusoids(keras.initializers.Initializer):
    """Fills a position table, (positions, width), with the Transformer's sinusoids times `amplitude`.

    Neighbouring positions then start alike, which lets a small BERT find its neighbours much sooner than
    from random positions.

    Example:
        >>> layer = ksl.layers.LearnedPositionalEncoding(128, initializer=ksl.initializers.Sinusoids(0.05))
    """

    def __init__(self, amplitude: float = 1.0) -> None:
        self.amplitude = amplitude

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        positions, width = shape
        return self.amplitude * sinusoids(
            ops.arange(positions), width, keras.backend.standardize_dtype(dtype)
        )

    def get_config(self) -> Config:
        return {"amplitude": self.amplitude}
