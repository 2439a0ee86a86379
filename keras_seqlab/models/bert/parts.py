"""An initializer and an activation that published models call for."""

import contextlib
import contextvars
from collections.abc import Iterator

import keras

from keras_seqlab._config import register
from keras_seqlab._types import Config, Shape, Tensor

_LOADING = contextvars.ContextVar("loading", default=False)


@register
class BertNormal(keras.initializers.TruncatedNormal):
    """BERT's truncated normal, which draws nothing for weights that are about to be overwritten."""

    def __init__(self) -> None:
        super().__init__(stddev=0.02)

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        return keras.ops.zeros(shape, dtype) if _LOADING.get() else super().__call__(shape, dtype)

    def get_config(self) -> Config:
        return {}


@contextlib.contextmanager
def undrawn() -> Iterator[None]:
    """Encoders made in this block start at zero. Drawing takes more time and memory than loading."""
    token = _LOADING.set(True)
    try:
        yield
    finally:
        _LOADING.reset(token)


@register
def gelu_tanh(x: Tensor) -> Tensor:
    """The tanh form of GELU, as in KerasHub and in later releases of Google's BERT."""
    return keras.activations.gelu(x, approximate=True)
