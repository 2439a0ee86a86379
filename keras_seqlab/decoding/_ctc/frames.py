"""A model's outputs as log-probabilities."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_seqlab import _blank, _probabilities
from keras_seqlab.decoding._rows import Rows


def blank_first(blank_index: int, num_classes: int) -> np.ndarray:
    """The classes' ids, with the blank's moved to the front."""
    return np.argsort(np.arange(num_classes) != _blank.among(blank_index, num_classes), kind="stable")


def log_probabilities(
    logits: Any, mask: Any, from_logits: bool | None, blank_index: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each sequence's real frames with the blank moved to column 0, and the id of each column."""
    rows = Rows("logits", logits, mask, ("classes",))
    are_probabilities = not _probabilities.option(from_logits) and all(
        map(_probabilities.found_in_array, rows)
    )
    if from_logits is not None and not from_logits and not are_probabilities:
        raise ValueError(_probabilities.NOT_PROBABILITIES)
    for index, row in enumerate(rows):
        ids = blank_first(blank_index, row.shape[1])
        with np.errstate(divide="ignore"):
            row = np.log(row[:, ids]) if are_probabilities else row[:, ids]
        if np.isneginf(row).all(axis=1).any():
            raise ValueError(
                f"Sequence {index} of `logits` rules out every class in a frame. Mask that frame."
            )
        row = row - row.max(axis=1, keepdims=True)
        yield row - np.log(np.exp(row).sum(axis=1, keepdims=True)), ids
