"""Attention's keys and values, kept between calls.

A cache is a dictionary: `keys` and `values`, (batch, heads, slots, width), and `mask`, (batch, slots), true
where a slot holds a non-padding step. The heads come before the slots so that no step has to transpose it.
"""

from typing import NamedTuple

from keras import ops

from keras_seqlab import _backend, _checks
from keras_seqlab._types import Named, Tensor

_SLOT_AXES = {"keys": 2, "values": 2, "mask": 1}


class Memory(NamedTuple):
    """What queries attend to. `axes` names the order of batch, keys, heads and depth."""

    keys: Tensor
    values: Tensor
    axes: str


def read(cache: Named) -> Memory:
    return Memory(cache["keys"], cache["values"], "bhkd")


def write(cache: Named, index: Tensor, new: Named) -> tuple[Named, Tensor | None]:
    """The cache with the steps of `new` in the slots from `index` on, and whether they missed those.

    Compiled code would miss them in silence. Elsewhere that is an error, and the flag is None.
    """
    (rows, slots), (new_rows, steps) = cache["mask"].shape, new["mask"].shape
    if not _checks.shapes_agree((rows,), (new_rows,)):
        raise ValueError(
            f"The cache was made for a batch size of {rows}. Received {new_rows}. Make a new one."
        )
    seen = index if isinstance(index, int) else _backend.values(index)
    is_sized = isinstance(steps, int) and isinstance(slots, int)
    if seen is not None and (seen < 0 or (is_sized and seen + steps > slots)):
        raise ValueError(
            f"{steps} steps at cache_index={seen} do not fit in a cache of {slots}. Make a longer one."
        )
    written = {name: _backend.write_slots(cache[name], index, new[name], _SLOT_AXES[name]) for name in new}
    if seen is not None and is_sized:
        return written, None
    return written, ops.logical_or(index < 0, index > ops.shape(cache["mask"])[1] - ops.shape(new["mask"])[1])
