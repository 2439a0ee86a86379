"""Scores that are one number, and the sequences that CTC cannot align."""

import operator
from typing import Any

import numpy as np

from keras_seqlab import _blank
from keras_seqlab.decoding._rows import Rows
from keras_seqlab.metrics._pairs import Sequences, count_labels, paired, rows_of


def label_error_rate(references: Sequences, predictions: Sequences) -> float:
    """All insertions, deletions and substitutions, divided by the number of reference labels.

    Strings give the character error rate, and lists of words the word error rate.

    Example:
        >>> ksl.metrics.label_error_rate(["1234", "5"], ["124", "55"])
        0.4
    """
    from rapidfuzz.distance import Levenshtein

    pairs = paired(references, predictions)
    ids: dict[Any, int] = {}  # rapidfuzz compares hashes, and hash(-1) == hash(-2)
    errors = sum(
        Levenshtein.distance(*([ids.setdefault(label, len(ids)) for label in row] for row in pair))
        for pair in pairs
    )
    return errors / count_labels(pairs)


def label_accuracy(references: Sequences, predictions: Sequences) -> float:
    """The fraction of time steps with the right label. For protein structure in three classes, this is Q3.

    Example:
        >>> ksl.metrics.label_accuracy([["DET", "NOUN", "VERB"], ["X"]], [["DET", "NOUN", "NOUN"], ["X"]])
        0.75
    """
    pairs = paired(references, predictions, equal_lengths=True)
    return sum(sum(map(operator.eq, *pair)) for pair in pairs) / count_labels(pairs)


def sequence_accuracy(references: Sequences, predictions: Sequences) -> float:
    """The fraction of sequences without any error.

    Example:
        >>> ksl.metrics.sequence_accuracy([[1, 2], [3]], [[1, 2], [3, 3]])
        0.5
    """
    pairs = paired(references, predictions)
    return sum(reference == prediction for reference, prediction in pairs) / len(pairs)


def impossible_rows(
    references: Sequences, logits: Any, mask: Any = None, *, blank_index: int = 0
) -> list[int]:
    """The indices of the sequences that have too few frames for their labels.

    A sequence needs a frame for each label, and one more between two equal labels. `ksl.losses.CTC` learns
    nothing from a sequence with fewer.

    Args:
        references: Each sequence's labels, as names or as ids. Ids may be padded as for the loss.
        logits: (batch, frames, classes), or a list of unpadded sequences, as `BucketedDataset.predict`
            returns.
        mask: (batch, frames), false at padding. By default, the mask that comes with a tensor.
        blank_index: The class of the blank. A negative index counts from the end.

    Example:
        >>> ksl.metrics.impossible_rows([[1, 2], [1, 1]], np.zeros((2, 2, 3)))
        [1]
    """
    scores = Rows("logits", logits, mask, ("classes",))
    frames = [len(row) for row in scores]
    rows = [
        _blank.unpadded(row, blank_index, scores.num_classes) for row in rows_of("references", references)
    ]
    if len(rows) != len(frames):
        raise ValueError(
            f"There are {len(rows)} references for {len(frames)} sequences of logits. Give one for each."
        )
    needed = [len(row) + sum(map(operator.eq, row, row[1:])) for row in rows]
    return np.flatnonzero(np.less(frames, needed)).tolist()
