"""Checks of arguments, with errors that quote the value."""

import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
brief = _brief.repr


def integer(name: str, value: Any, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}. Received: {brief(value)}.")
    return int(value)


def probability(name: str, value: Any, *, strict: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1 or (strict and value in (0, 1)):
        ends = "excluded" if strict else "included"
        raise ValueError(f"`{name}` must be between 0 and 1, both {ends}. Received: {brief(value)}.")
    return float(value)


def strings(name: str, values: Any) -> list[str]:
    """Returns `values` as a list, having made sure that each is text."""
    is_table = getattr(values, "ndim", 1) != 1  # a data frame would yield its column names
    if is_table or isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"`{name}` must be a list of strings. Received: {brief(values)}.")
    texts = list(values)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(
                f"`{name}[{index}]` must be a string. Received: {brief(text)} ({type(text).__name__}). "
                "Decode bytes, and drop or fill missing values."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"`{name}[{index}]` holds half a surrogate pair, {text[error.start]!r}, at character "
                f"{error.start}. Remove it, or decode the text again with the right encoding."
            ) from None
    return texts
