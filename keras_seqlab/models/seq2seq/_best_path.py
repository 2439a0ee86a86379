"""Reads an output from steps that CTC has trained (Libovický and Helcl 2018). Id 0 is the blank."""

import numpy as np
from keras import ops

from keras_seqlab import _checks, _masks
from keras_seqlab._types import Tensor


def collapse(values: Tensor, ids: Tensor, real: Tensor, width: Tensor) -> Tensor:
    """The `values` of the steps at which a token of `ids` begins, then zeros: (batch, width, ...)."""
    ids, values = _masks.real_first(ids, real), _masks.real_first(values, real)
    begins = ops.logical_and(ids > 0, ops.not_equal(ids, ops.pad(ids, [(0, 0), (1, 0)])[:, :-1]))
    places = ops.arange(width, dtype="int32")
    kept = places < ops.sum(ops.cast(begins, "int32"), axis=1, keepdims=True)
    steps = ops.cast(kept, "int32") * places
    return _masks.zero_padding(_masks.gather_steps(_masks.real_first(values, begins), steps), kept)


def best_path(logits: Tensor, real: Tensor, banned: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The likeliest alignment's tokens, (batch, width), then 0, and that alignment's log-probability."""
    logits = ops.cast(logits, "float32")
    choices = ops.where(banned, -np.inf, ops.log_softmax(logits))
    ids = ops.cast(ops.argmax(choices, axis=-1), "int32")
    best = _checks.nan_where(ops.isnan(logits[..., 0]), ops.max(choices, axis=-1))  # `max` may drop a NaN
    return collapse(ids, ids, real, width), ops.sum(_masks.zero_padding(best, real), axis=1)
