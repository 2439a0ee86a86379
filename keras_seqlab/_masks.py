"""Padding masks: boolean, shaped (batch, time), true at real steps."""

from collections.abc import Callable

import keras
from keras import ops

from keras_seqlab import _backend, _checks, _export, _internals
from keras_seqlab._types import Tensor


def resolve(sequences: Tensor, *candidates: Tensor | None, name: str = "mask") -> Tensor | None:
    """The first mask among `candidates`, as booleans, checked against `sequences`.

    Keras passes the implicit mask as `mask` when a call has one tensor argument, and as
    `<argument>_mask` when it has several, so a layer that takes several offers both here.
    """
    mask = next((mask for mask in candidates if mask is not None), None)
    if mask is None:
        return None
    mask = ops.convert_to_tensor(mask)
    if not _checks.shapes_agree(tuple(mask.shape), tuple(sequences.shape[:2])):
        of_images = " Turn an image's columns into time steps with `Masked(Reshape(...))`." * (
            len(mask.shape) > 2
        )
        raise ValueError(
            f"`{name}` needs the shape (batch, time), here {tuple(sequences.shape[:2])}, and is false at "
            f"padding. Received shape {tuple(mask.shape)}.{of_images}"
        )
    message = f"`{name}` needs the shape (batch, time) of its sequences."
    return _backend.require_sizes(ops.cast(mask, "bool"), ops.shape(sequences)[:2], message)


def as_booleans(mask: Tensor, name: str) -> Tensor:
    """Refuses an additive mask, of 0 and -inf, where its values can be seen. A cast would invert it."""
    if keras.backend.is_float_dtype(mask.dtype):
        negative = _backend.values(mask < 0)
        if negative is not None and negative.any():
            raise ValueError(
                f"`{name}` is true, or 1, where attention is allowed. Received negative values. For a mask "
                "that is added to the scores, pass `mask == 0`."
            )
    return ops.cast(mask, "bool")


def select(mask: Tensor, real: Tensor, padded: Tensor) -> Tensor:
    """`real` where `mask`, which covers the leading axes, is true, and `padded` elsewhere."""
    mask = mask[(..., *[None] * (len(real.shape) - len(mask.shape)))]
    return ops.where(_export.selecting(mask), real, padded)


def zero_padding(sequences: Tensor, mask: Tensor | None) -> Tensor:
    """Zeros at padded steps. It selects, since multiplying would let NaN filler through."""
    return sequences if mask is None else select(mask, sequences, ops.zeros((), sequences.dtype))


def positions(sequences: Tensor, mask: Tensor | None) -> Tensor:
    """Each real step's place among its row's real steps, and 0 at padding: (batch or 1, time)."""
    if mask is None:
        return ops.arange(ops.shape(sequences)[1], dtype="int32")[None]
    real = ops.cast(mask, "int32")
    return (ops.cumsum(real, axis=1, dtype="int32") - 1) * real


def positions_at(all_positions: Tensor, steps: Tensor | None) -> Tensor:
    """Of (batch or 1, time) positions, those at the (batch, k) indices `steps`, or all without any."""
    if steps is None:
        return all_positions
    return gather_steps(all_positions + ops.zeros_like(steps[:, :1], all_positions.dtype), steps)


def check_steps(sequences: Tensor, steps: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Checks a user's (batch, k) indices into the time axis. The result is that of `_checks.indices`."""
    if not _checks.shapes_agree(tuple(steps.shape), (sequences.shape[0], None)):
        raise ValueError(
            f"`{name}` needs the shape (batch, positions), for inputs of shape {tuple(sequences.shape)}. "
            f"Received shape {tuple(steps.shape)}."
        )
    remedy = "Positions index the time axis of the same batch."
    return _checks.indices(steps, ops.shape(sequences)[1], name, remedy)


def gather_steps(sequences: Tensor, steps: Tensor) -> Tensor:
    """`sequences[row, steps[row, k]]` for every row: (batch, k, ...)."""
    batch, time = ops.shape(sequences)[:2]
    row_starts = ops.arange(batch, dtype="int32")[:, None] * time
    rows = ops.reshape(sequences, (-1, *sequences.shape[2:]))
    return ops.take(rows, ops.cast(steps, "int32") + row_starts, axis=0)


def first_real_index(sequences: Tensor, mask: Tensor | None) -> Tensor:
    """The index of each row's first real step, or 0 for an empty row: (batch, 1)."""
    if mask is None:
        return ops.zeros((ops.shape(sequences)[0], 1), "int32")
    return ops.cast(ops.argmax(ops.cast(mask, "int32"), axis=1), "int32")[:, None]


def first_real(sequences: Tensor, mask: Tensor | None) -> Tensor:
    """Each row's first real step, or step 0 of an empty row: (batch, features)."""
    return (sequences if mask is None else gather_steps(sequences, first_real_index(sequences, mask)))[:, 0]


def last_real(sequences: Tensor, mask: Tensor | None) -> Tensor:
    """Each row's last real step, or step 0 of an empty row: (batch, features)."""
    if mask is None:
        return sequences[:, -1]
    last = ops.max(positions(sequences, None) * ops.cast(mask, "int32"), axis=1, keepdims=True)
    return gather_steps(sequences, last)[:, 0]


def repeat_last_real(sequences: Tensor, mask: Tensor, reverse: bool) -> Tensor:
    """At each padded step the last real one before it, or with `reverse` after it, or else zeros."""
    real = ops.cast(mask, "int32")
    seen = ops.cumsum(real, axis=1, dtype="int32")
    ranks = seen - real + 1 if reverse else seen
    return gather_steps(ops.pad(real_first(sequences, mask), ((0, 0), (1, 1), (0, 0))), ranks)


def real_first(sequences: Tensor, mask: Tensor) -> Tensor:
    """Each row's real steps in order, then zeros."""
    steps, time = positions(sequences, None), ops.shape(sequences)[1]
    order = ops.argsort(ops.where(mask, steps, steps + time), axis=1)
    return gather_steps(zero_padding(sequences, mask), order)


class _Carrier(keras.Layer):
    """A layer's call is Keras's only public way to read a tensor's mask, or to give it one."""

    def call(self, tensor: Tensor, mask: Tensor | None = None, report: Callable | None = None) -> Tensor:
        if report is not None:
            report(mask)
        return tensor

    def compute_mask(self, tensor: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        return previous_mask


_CARRIER = _Carrier(name="mask_carrier", autocast=False, dtype="float32")


def attached_to(tensor: Tensor) -> Tensor | None:
    """The mask that Keras carries along with `tensor`, if any."""
    found: list[Tensor | None] = []
    _CARRIER(ops.convert_to_tensor(tensor), report=found.append)
    return found[0]


def attach(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """Makes Keras carry `mask` along with `tensor`, which has none yet."""
    if mask is None:
        return tensor
    if _backend.pays_for_each_call(_CARRIER, tensor):
        return _internals.set_mask(tensor, ops.convert_to_tensor(mask))
    return _CARRIER(tensor, mask=mask)
