"""From a weight for each class to a weight for each sequence or step."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_seqlab.data._checks import brief


def by_id(class_weight: Any, labels: Sequence[str], count: int) -> dict[int, float]:
    """`class_weight`, whose keys are among `labels` or are ids under `count`, keyed by id alone."""
    if not isinstance(class_weight, Mapping):
        raise TypeError(f"`class_weight` must map labels to weights. Received: {brief(class_weight)}.")
    ids: dict[Any, int] = {label: index for index, label in enumerate(labels)}
    found: dict[int, float] = {}
    for key, weight in class_weight.items():
        index = ids.get(key, key)
        if not isinstance(index, numbers.Real) or not 0 <= float(index) < count or float(index) % 1:
            names = f"one of the labels, {brief(labels)}, or " if labels else ""
            raise ValueError(
                f"`class_weight` has the key {key!r}, but a key is {names}an id under {count}. Correct or "
                "remove it."
            )
        if (
            int(float(index)) in found
            or not isinstance(weight, numbers.Real)
            or not 0 <= float(weight) < np.inf
        ):
            raise ValueError(
                f"`class_weight` needs one finite weight of 0 or more for {key!r}. Received: "
                f"{brief(class_weight)}."
            )
        found[int(float(index))] = float(weight)
    return found


def of_targets(weights: dict[int, float], ids: np.ndarray, sample_weight: Any = None) -> np.ndarray:
    """Each id's weight, or 1 if it has none, times a `sample_weight` that covers the leading axes."""
    found = np.ones(ids.shape, "float32")
    for index, weight in weights.items():
        found[ids == index] = weight
    if sample_weight is None:
        return found
    given = np.asarray(sample_weight, "float32")
    if given.shape != ids.shape[: given.ndim]:
        raise ValueError(
            f"Targets of shape {ids.shape} have sample weights of shape {given.shape}. Give one weight for "
            "each sequence, or one for each target."
        )
    return found * given[(..., *[None] * (ids.ndim - given.ndim))]
