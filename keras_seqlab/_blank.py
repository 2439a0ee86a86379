"""CTC's blank: which class it is, and what pads the labels."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any

REMEDY = (
    "Give the model one class more than there are labels, for the blank, and pad labels with the blank's "
    "id, which is 0 by default. If 0 is one of your labels, pass `blank_index=-1`. Negative ids then count "
    "as padding too."
)


def option(blank_index: Any) -> int:
    if isinstance(blank_index, bool) or not isinstance(blank_index, numbers.Integral):
        raise ValueError(f"`blank_index` must be an integer. Received: blank_index={blank_index!r}")
    return int(blank_index)


def among(blank_index: int, num_classes: int) -> int:
    """The blank's id. A negative index counts from the end."""
    if not -num_classes <= option(blank_index) < num_classes:
        raise ValueError(
            f"`blank_index` is {blank_index}, but there are {num_classes} classes. The blank is one of the "
            "model's classes, and -1 is the last."
        )
    return blank_index % num_classes


def unpadded(labels: Iterable[Any], blank_index: int, num_classes: int) -> list:
    """Names, or ids without their padding: the blank's id and, unless that is 0, negative ids."""
    blank = among(blank_index, num_classes)
    kept = [label for label in labels if label != blank]
    real = [label for label in kept if not (isinstance(label, numbers.Real) and label < 0)]
    if blank == 0 and len(real) < len(kept):
        raise ValueError(f"The labels hold the id {min(kept)}. {REMEDY}")
    return real


def decoder_for(loss: Any, decode: Callable) -> Callable:
    """`decode` with those options of the CTC `loss` that it takes, and that no `partial` has fixed."""
    free = inspect.signature(decode).parameters.keys() - getattr(decode, "keywords", {})
    return functools.partial(
        decode, **{name: getattr(loss, name) for name in free & {"from_logits", "blank_index"}}
    )
