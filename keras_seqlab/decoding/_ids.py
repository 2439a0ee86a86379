"""Checks on token ids that are still NumPy arrays or lists. Id 0 is padding."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_seqlab import _checks, _host


def special(start_token_id: Any, end_token_id: Any, size: int | None = None) -> tuple[int, int]:
    start, end = (
        _checks.count("start_token_id", start_token_id, 0),
        _checks.count("end_token_id", end_token_id, 0),
    )
    received = f"Received: start_token_id={start}, end_token_id={end}"
    if len({0, start, end}) < 3:
        raise ValueError(f"The start and end ids must differ from each other and from padding, 0. {received}")
    if size is not None and max(start, end) >= size:
        raise ValueError(f"The start and end ids must lie in the target vocabulary of {size}. {received}")
    return start, end


def rows(name: str, given: Any, size: int | None = None) -> list[np.ndarray]:
    """Each sequence of an array or a list of lists as int32 ids, which lie under `size` if it is known."""
    given = _host.fetch(given)
    wanted = f"`{name}` must be (batch, time) ids, or a list of ids for each sequence."
    if not is_collection(given):
        raise ValueError(f"{wanted} Received: {reprlib.repr(given)}.")
    found = []
    for index, row in enumerate(given):
        ids = np.ma.filled(_host.fetch(row), 0)
        if ids.ndim != 1 or ids.dtype.kind not in "iuf":
            raise ValueError(
                f"{wanted} Its item {index} is {reprlib.repr(row)}. Put a single sequence in a list."
            )
        found.append(within(f"{name}[{index}]", ids, size))
    if not found:
        raise ValueError(f"`{name}` has no sequences. Pass at least one.")
    return found


def flat(name: str, given: Any, size: int | None = None) -> np.ndarray:
    """One list, set or array of ids as int32, which lie under `size` if it is known."""
    given = _host.fetch(given)
    given = given.filled(0) if np.ma.isMaskedArray(given) else given
    items = [*map(_host.fetch, given)] if is_collection(given) else [None]
    if any(map(is_collection, items)) or (ids := np.array(items)).dtype.kind not in "iuf":
        raise ValueError(f"`{name}` must be a list of token ids. Received: {reprlib.repr(given)}.")
    return within(name, ids, size)


def is_collection(given: Any) -> bool:
    is_scalar = isinstance(given, str | bytes | Mapping) or getattr(given, "ndim", None) == 0
    return isinstance(given, Iterable) and not is_scalar


def within(name: str, ids: np.ndarray, size: int | None) -> np.ndarray:
    limit = size or 2**31
    if (wrong := ids[(ids < 0) | (ids >= limit) | (ids != np.floor(ids))]).size:
        raise ValueError(f"`{name}` holds {wrong[0]}, which is not an id from 0 to {limit - 1}.")
    return ids.astype("int32")
