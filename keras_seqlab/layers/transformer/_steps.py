"""Applying a layer to every step of every row."""

from collections.abc import Callable

from keras import ops

from keras_seqlab._types import Tensor


def at_once(function: Callable[[Tensor], Tensor], sequences: Tensor) -> Tensor:
    """`function(sequences)`, for a function that maps each step alone, run on the rows joined into one.

    TensorFlow would otherwise do a matrix product for each row, and add up a kernel's gradient from as many.
    """
    joined = function(ops.reshape(sequences, (1, -1, *sequences.shape[2:])))
    return ops.reshape(joined, (*ops.shape(sequences)[:2], *joined.shape[2:]))
