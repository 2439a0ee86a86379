"""Mask-predict (Ghazvininejad et al. 2019), and the bookkeeping of lengths that it needs."""

from collections.abc import Callable

import numpy as np
from keras import ops

from keras_seqlab import _checks, _masks
from keras_seqlab._types import Tensor


def first_steps(counts: Tensor, width: Tensor) -> Tensor:
    """True at each sequence's first `counts` steps: (batch, width)."""
    return ops.arange(width, dtype="int32") < counts[:, None]


def lowest(scores: Tensor, real: Tensor, counts: Tensor) -> Tensor:
    """True at the `counts` lowest-scoring non-padding steps of each sequence. Ties go to the earlier."""
    steps = ops.arange(ops.shape(scores)[1], dtype="int32")
    own, other = scores[:, :, None], scores[:, None, :]
    ahead = ops.where(steps < steps[:, None], other <= own, other < own)
    ranks = ops.sum(ops.cast(ops.logical_and(ahead, real[:, None, :]), "int32"), axis=-1)
    return ops.logical_and(real, ranks < counts[:, None])


def through_first_end(ids: Tensor, end_id: int) -> Tensor:
    """True up to and at each sequence's first end token, or throughout if it has none."""
    ends = ops.cast(ops.equal(ids, end_id), "int32")
    return ops.equal(ops.cumsum(ends, axis=1, dtype="int32"), ends)


def mask_predict(
    predict: Callable[[Tensor], Tensor],
    slots: Tensor,
    num_passes: Tensor,
    banned: Tensor,
    *,
    mask_id: int,
    end_id: int,
    may_end: bool,
) -> tuple[Tensor, Tensor]:
    """Fills the `slots`, (batch, width), and returns the ids, then 0, and the sum of their log-probabilities.

    `predict(ids)` gives every step's logits, and `banned` flags the ids that are never chosen. With
    `may_end`, an output stops at its first end token.
    """

    def real_steps(ids: Tensor) -> Tensor:
        return through_first_end(ids, end_id) if may_end else slots

    def one_pass(index: Tensor, ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        real = real_steps(ids)
        length = ops.sum(ops.cast(real, "int32"), axis=1)
        hidden = lowest(scores, real, ops.maximum(length * (num_passes - index) // num_passes, 1))
        # What follows an end token is always hidden, as in training. It counts if this pass moves the end.
        hidden = ops.logical_or(hidden, ops.logical_not(real))
        logits = ops.cast(predict(ops.where(hidden, mask_id, ids)), "float32")
        choices = ops.where(banned, -np.inf, ops.log_softmax(logits))
        ids = ops.where(hidden, ops.cast(ops.argmax(choices, axis=-1), "int32"), ids)
        best = _checks.nan_where(ops.isnan(logits[..., 0]), ops.max(choices, axis=-1))  # `max` may drop a NaN
        return index + 1, ids, ops.where(hidden, best, scores)

    first = (
        ops.zeros((), "int32"),
        ops.full(slots.shape, mask_id, "int32"),
        ops.zeros(slots.shape, "float32"),
    )
    _, ids, scores = ops.while_loop(lambda index, *_: index < num_passes, one_pass, first)
    real = real_steps(ids)
    return _masks.zero_padding(ids, real), ops.sum(_masks.zero_padding(scores, real), axis=1)
