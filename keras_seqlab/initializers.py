"""Initializers for position tables and for BERT."""

import contextlib
import contextvars
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_seqlab import _checks
from keras_seqlab._config import register
from keras_seqlab._types import Config, Shape, Tensor

__all__ = ["BertNormal", "Sinusoids"]

_LOADING = contextvars.ContextVar("loading", default=False)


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

    Neighbouring positions then start with similar vectors, so a small BERT learns to attend to neighbouring
    tokens much sooner than it does from a random table.

    Example:
        >>> layer = ksl.layers.LearnedPositionalEncoding(128, initializer=ksl.initializers.Sinusoids(0.05))
    """

    def __init__(self, amplitude: float = 1.0) -> None:
        self.amplitude = _checks.positive("amplitude", amplitude)

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        positions, width = shape
        return self.amplitude * sinusoids(
            ops.arange(positions), width, keras.backend.standardize_dtype(dtype)
        )

    def get_config(self) -> Config:
        return {"amplitude": self.amplitude}


@register
class BertNormal(keras.initializers.TruncatedNormal):
    """BERT's initializer, a normal distribution with a standard deviation of 0.02.

    Values more than two standard deviations from zero are drawn again.

    Example:
        >>> head = keras.layers.Dense(3, kernel_initializer=ksl.initializers.BertNormal())
    """

    def __init__(self) -> None:
        super().__init__(stddev=0.02)

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        return ops.zeros(shape, dtype) if _LOADING.get() else super().__call__(shape, dtype)

    def get_config(self) -> Config:
        return {}


@contextlib.contextmanager
def undrawn() -> Iterator[None]:
    """In this block `BertNormal` gives zeros. Drawing takes more time and memory than loading.

    It is no argument, because layers copy an initializer through its config, where that would then stay.
    """
    token = _LOADING.set(True)
    try:
        yield
    finally:
        _LOADING.reset(token)
