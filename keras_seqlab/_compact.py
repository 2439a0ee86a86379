"""The output of `CRF(compact=True)`: (batch, time + tags + 2, 1, tags + 1).

Axis 1 holds each step's scores, then the rows of the transitions, the start scores and the end scores. It is
one tensor, and every sequence has the weights, so that it passes through `compile`, `predict` and an export.

The last column is `_MARK` at a real step, 0 at padding, and `-_MARK` beside the weights. So the mask cannot
get lost, a cut along time shows, and a step's argmax is no tag. The axis of size 1 makes all that takes
logits refuse it.
"""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _masks
from keras_seqlab._types import Shape, Tensor

_MARK = 1e30
_NOT_WHOLE = (
    "The output of `CRF(compact=True)` ends with the transitions, after the last step, and these potentials "
    "do not. Pass that output whole, with no activation after it, and mark padding by a mask."
)


class Parts(NamedTuple):
    scores: Tensor  # (batch, time, tags), with the start and end scores in them, and zeros at padding
    mask: Tensor  # (batch, time)
    transitions: Tensor  # (tags, tags)
    follows: Tensor  # (batch, time): the real steps but the first, into which a transition leads


def has_shape(shape: Shape) -> bool:
    return len(shape) == 4 and shape[2] == 1 and (shape[3] or 0) > 1


def shape_for(scores: Shape) -> Shape:
    batch, time, tags = scores
    return batch, None if time is None else time + tags + 2, 1, tags + 1


def scores_shape(shape: Shape) -> Shape:
    """The inverse of `shape_for`."""
    batch, length, _, width = shape
    if isinstance(length, int) and length <= width + 1:
        raise ValueError(_NOT_WHOLE)
    return batch, None if length is None else length - width - 1, width - 1


def mask_for(mask: Tensor, num_tags: int) -> Tensor:
    """The output's own mask, under which the weights stay with a sequence when its padding is dropped."""
    return ops.pad(ops.cast(mask, "int32"), ((0, 0), (0, num_tags + 2)), constant_values=1) > 0


def join(scores: Tensor, mask: Tensor | None, transitions: Tensor, start: Tensor, end: Tensor) -> Tensor:
    steps = ops.concatenate([scores, ops.ones_like(scores[..., :1]) * _MARK], axis=2)
    weights = ops.concatenate([transitions, start[None], end[None]])
    weights = ops.concatenate([weights, ops.ones_like(weights[:, :1]) * -_MARK], axis=1)
    weights = ops.broadcast_to(weights, (ops.shape(scores)[0], *weights.shape))
    return ops.expand_dims(ops.concatenate([_masks.zero_padding(steps, mask), weights], axis=1), 2)


def split(outputs: Tensor, mask: Tensor | None) -> Parts:
    """`mask` covers the steps, or all of axis 1. The scores are NaN where compiled code cannot refuse."""
    outputs, extra = ops.squeeze(outputs, 2), scores_shape(outputs.shape)[2] + 2
    steps, copies = outputs[:, :-extra], outputs[:, -extra:]
    real = steps[..., -1] > 0
    if mask is not None:
        mask = _before_weights(ops.convert_to_tensor(mask), ops.shape(outputs)[1], extra)
        real = ops.logical_and(real, _masks.resolve(steps, mask))
    weights = ops.sum(copies[:1, :, :-1], axis=0)  # a replica's share of the batch may be empty
    copies = ops.stop_gradient(copies)
    is_cut = ops.any(copies[..., -1] >= 0)
    # On PyTorch, Keras may try a loss out on a tensor of ones.
    _refused(ops.logical_and(is_cut, ops.any(ops.not_equal(copies[:1], 1))), _NOT_WHOLE)
    is_mixed = _refused(
        ops.any(ops.abs(copies - copies[:1]) > 0),
        "The sequences of this batch have different transitions. Score each CRF's output separately.",
    )
    seen = ops.cumsum(ops.cast(real, "int32"), axis=1, dtype="int32")
    scores = _checks.nan_where(ops.logical_or(is_cut, is_mixed), steps[..., :-1])
    for edge, rank in ((weights[-2], 1), (weights[-1], seen[:, -1:])):
        scores = scores + _masks.select(ops.equal(seen, rank), edge[None, None], ops.zeros((), edge.dtype))
    return Parts(_masks.zero_padding(scores, real), real, weights[:-2], ops.logical_and(real, seen > 1))


def _before_weights(mask: Tensor, length: Any, extra: int) -> Tensor:
    if len(mask.shape) != 2:
        return mask
    width = ops.shape(mask)[1]
    is_whole = width == length  # a tensor where TensorFlow's graph leaves the sizes open
    return mask[:, : width - extra * (ops.cast(is_whole, "int32") if ops.is_tensor(is_whole) else is_whole)]


def _refused(is_wrong: Tensor, message: str) -> Tensor:
    if _backend.values(is_wrong):
        raise ValueError(message)
    return is_wrong


def count_weights(outputs: np.ndarray) -> int:
    """On the host, how many entries of axis 1 hold weights: 0 for the output of any other layer."""
    is_compact = has_shape(outputs.shape) and outputs.size > 0 and outputs[0, -1, 0, -1] < -_MARK / 2
    return outputs.shape[-1] + 1 if is_compact else 0


def split_row(row: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On the host, one sequence's scores, its mask, and its weights: (tags + 2, tags)."""
    values, marks, extra = row[:, 0, :-1], row[:, 0, -1], row.shape[-1] + 1
    if len(row) < extra or not (marks[-extra:] < 0).all() or (marks[:-extra] < 0).any():
        raise ValueError(_NOT_WHOLE)
    return values[:-extra], marks[:-extra] > 0, values[-extra:]


def join_rows(rows: list[np.ndarray]) -> np.ndarray:
    """On the host, the consecutive parts of one sequence as one, without padding."""
    extra = rows[0].shape[-1] + 1
    return np.concatenate([*(row[row[:, 0, -1] > 0] for row in rows), rows[0][-extra:]])
