"""Checks on options and inputs, whose errors name the value and the remedy."""

import numbers
from collections.abc import Collection
from typing import Any, TypeVar

import keras
from keras import ops

from keras_seqlab import _backend, _internals, _limits
from keras_seqlab._types import Shape, Tensor

Choice = TypeVar("Choice")


def count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}")
    return _limits.check(name, int(value))


def rate(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"`{name}` must be at least 0 and under 1. Received: {name}={value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"`{name}` must be a number above 0. Received: {name}={value!r}")
    return float(value)


def one_of(name: str, value: Choice, choices: Collection[Any]) -> Choice:
    if value not in list(choices):
        raise ValueError(f"`{name}` must be one of {list(choices)}. Received: {name}={value!r}")
    return value


def sequence_shape(layer: keras.Layer, shape: Shape, width: int | None = None, name: str = "inputs") -> int:
    """Checks for (batch, time, features), with `width` features if given, and returns their number."""
    owner = f"{type(layer).__name__} '{layer.name}'"
    if len(shape) != 3 or shape[-1] is None:
        raise ValueError(
            f"{owner} needs {name} of shape (batch, time, features) with a known number of features. "
            f"Received shape {tuple(shape)}. Embed token ids first, or add the missing axis."
        )
    if width is not None and shape[-1] != width:
        raise ValueError(
            f"{owner} was built for {name} with {width} features. Received {shape[-1]}, in shape "
            f"{tuple(shape)}. Use a separate layer for each width."
        )
    if isinstance(shape[1], int) and shape[1] == 0:
        raise ValueError(
            f"{owner} needs at least one step. Received {name} of shape {tuple(shape)}. "
            "Pad an empty sequence with one masked step."
        )
    return shape[-1]


def shapes_agree(first: Shape, second: Shape) -> bool:
    """Whether the ranks are equal, and so are the sizes wherever both are known."""
    return len(first) == len(second) and all(
        a == b for a, b in zip(first, second, strict=True) if isinstance(a, int) and isinstance(b, int)
    )


def indices(ids: Tensor, size: Any, name: str, remedy: str) -> tuple[Tensor, Tensor]:
    """Returns `ids` made safe to look up among `size` entries, and flags for those that were outside.

    An id outside raises wherever its value can be seen. Compiled code cannot raise, so the caller
    passes its result and the flags to `nan_where`.
    """
    ids = ops.convert_to_tensor(ids)
    dtype = keras.backend.standardize_dtype(ids.dtype)
    if dtype in ("float16", "bfloat16"):
        raise ValueError(
            f"`{name}` arrived in {dtype}, which cannot hold large integers. Give it an integer dtype, as in "
            "`keras.Input(shape, dtype='int32')`."
        )
    if dtype not in ("int64", "float32", "float64"):
        ids = ops.cast(ids, "int32")  # `size` may not fit in a narrow dtype
    outside = ops.logical_not(ops.logical_and(ids >= 0, ids < ops.cast(size, ids.dtype)))
    if keras.backend.is_float_dtype(dtype):
        outside = ops.logical_or(outside, ops.not_equal(ids, ops.floor(ids)))
    seen = _backend.values(outside)
    if seen is not None and seen.any() and not _internals.in_symbolic_scope():
        culprit = ops.convert_to_numpy(ids)[seen][0]
        raise ValueError(f"`{name}` holds {culprit:.10g}, outside the range 0 to {size - 1}. {remedy}")
    return ops.cast(ops.where(outside, ops.zeros_like(ids), ids), "int32"), outside


def nan_where(flags: Tensor, tensor: Tensor) -> Tensor:
    """Spoils `tensor` wherever `flags`, which cover its leading axes, are true."""
    poison = ops.cast(ops.where(flags, float("nan"), 0.0), tensor.dtype)
    return tensor + poison[(..., *[None] * (len(tensor.shape) - len(flags.shape)))]
