"""Checks of arguments, with errors that quote the value."""

import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from keras_seqlab import _limits

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
brief = _brief.repr


def count(name: str, value: Any, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}. Received: {brief(value)}.")
    return _limits.check(name, int(value))


def probability(name: str, value: Any, *, strict: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1 or (strict and value in (0, 1)):
        ends = "excluded" if strict else "included"
        raise ValueError(f"`{name}` must be between 0 and 1, both {ends}. Received: {brief(value)}.")
    return float(value)


def label(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"`{name}` must be a non-empty string. Received: {brief(value)}.")
    return value


def iterable(name: str, values: Any) -> Iterable[Any]:
    """Raises for anything that would yield characters, keys or column names in place of texts."""
    is_table = getattr(values, "ndim", 1) != 1
    if is_table or isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"`{name}` must be a list of strings. Received: {brief(values)}.")
    return values


def strings(name: str, values: Any) -> list[str]:
    """Returns `values` as a list, having made sure that each is text."""
    texts = list(iterable(name, values))
    for index, text in enumerate(texts):
        utf8(f"`{name}[{index}]`", text)
    return texts


def utf8(where: str, text: Any) -> bytes:
    if not isinstance(text, str):
        raise TypeError(
            f"{where} must be a string. Received: {brief(text)} ({type(text).__name__}). "
            "Decode bytes, and drop or fill missing values."
        )
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{where} holds half a surrogate pair, {text[error.start]!r}, at character "
            f"{error.start}. Remove it, or decode the text again with the right encoding."
        ) from None
