"""JAX. The package's docstring says what each function does."""

import jax
import numpy as np

from keras_seqlab._types import Function, Nested, ScanStep, Tensor


def holds_a_loop(function: Function) -> Function:
    return function


def scan(step: ScanStep, carry: Nested, sequences: Nested, reverse: bool = False) -> tuple[Nested, Nested]:
    return jax.lax.scan(step, carry, sequences, reverse=reverse)


def values(tensor: Tensor) -> np.ndarray | None:
    return None if isinstance(tensor, jax.core.Tracer) else np.asarray(tensor)


def is_shape_probe(tensor: Tensor) -> bool:
    return not all(isinstance(size, int) for size in tensor.shape)


def require_batch_size(tensor: Tensor, size: int, message: str) -> Tensor:
    return tensor
