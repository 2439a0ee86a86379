"""Telling a softmax's outputs from logits. A second softmax over them would give a plausible wrong answer."""

from typing import Any

import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _masks
from keras_seqlab._types import Tensor

# How far a step's sum may lie from 1. A 16-bit softmax shows in its values, even after a cast.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 2e-2
_SMALLEST = 1e-30  # its reciprocal, the gradient of its logarithm, is finite in float32

NOT_PROBABILITIES = (
    "With `from_logits=False`, the scores of each non-padding time step must be probabilities, which are "
    "not negative and sum to 1. For logits or log-probabilities, pass `from_logits=True`. If the input has "
    "padding, pass its mask."
)


def option(from_logits: Any) -> bool | None:
    from_logits = _checks.one_of("from_logits", from_logits, (None, True, False))
    return None if from_logits is None else bool(from_logits)


def found_in(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """Whether the last axis holds probabilities at every real step: a boolean scalar."""
    scores = ops.stop_gradient(ops.cast(scores, "float32"))
    peak = ops.max(scores, axis=-1)
    is_coarse = ops.equal(ops.cast(ops.cast(peak, "float16"), "float32"), peak)
    sums_to_one = ops.abs(ops.sum(scores, axis=-1) - 1) <= ops.where(
        is_coarse, _TOLERANCE_IN_16_BITS, _TOLERANCE
    )
    fits = ops.logical_and(sums_to_one, ops.min(scores, axis=-1) >= 0)
    return ops.all(fits if mask is None else _masks.select(mask, fits, True))


def found_in_array(steps: np.ndarray) -> bool:
    """`found_in` on the host, for real steps alone."""
    if not ((steps >= 0) & (steps <= 2)).all():
        return False
    peak = steps.max(axis=-1)
    tolerance = np.where(peak.astype("float16") == peak, _TOLERANCE_IN_16_BITS, _TOLERANCE)
    return bool((abs(steps.sum(axis=-1) - 1) <= tolerance).all())


def as_logits(
    scores: Tensor, mask: Tensor | None, from_logits: bool | None, log_zero: float = np.log(_SMALLEST).item()
) -> Tensor:
    """`scores`, or their logarithms if they are probabilities. `from_logits=None` goes by their values."""
    if from_logits:
        return scores
    found = found_in(scores, mask)
    seen = _backend.values(found)
    if seen is not None and not seen:
        if from_logits is None:
            return scores
        raise ValueError(NOT_PROBABILITIES)
    usable = ops.logical_and(found, scores > _SMALLEST)
    logs = ops.log(ops.where(usable, scores, ops.ones((), scores.dtype)))
    logs = ops.where(usable, logs, ops.cast(log_zero, scores.dtype))
    if from_logits is None:
        return ops.where(found, logs, scores)
    return _checks.nan_where(ops.logical_not(found), logs)
