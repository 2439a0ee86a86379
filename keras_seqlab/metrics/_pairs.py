"""References and predictions as checked lists of labels."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_seqlab import _host

Sequences = Iterable[Iterable[Any]]


def paired(
    references: Sequences, predictions: Sequences, equal_lengths: bool = False
) -> list[tuple[list, list]]:
    first, second = rows_of("references", references), rows_of("predictions", predictions)
    if len(first) != len(second) or not first:
        raise ValueError(
            f"Scoring needs one prediction for each reference, and at least one. Received {len(first)} "
            f"references and {len(second)} predictions."
        )
    samples = [next((row[0] for row in rows if row), None) for rows in (first, second)]
    if nested := [sample for sample in samples if isinstance(sample, list | np.ndarray) and np.ndim(sample)]:
        raise TypeError(
            f"A label is a name or an id, but one is {nested[0]!r}. Decode a model's scores first, with "
            "`ksl.decoding`, and keep one result for each sequence."
        )
    if None not in samples and isinstance(samples[0], str) != isinstance(samples[1], str):
        raise TypeError(
            f"The references hold labels like {samples[0]!r} and the predictions labels like {samples[1]!r}. "
            "Pass names on both sides, or ids on both."
        )
    pairs = list(zip(first, second, strict=True))
    for index, (reference, prediction) in enumerate(pairs):
        if equal_lengths and len(reference) != len(prediction):
            raise ValueError(
                f"Sequence {index} has {len(reference)} reference labels and {len(prediction)} predicted "
                "ones. This score needs one of each for every step, so remove the padding."
            )
    return pairs


def items_of(name: str, values: Any) -> list:
    """What lies along the first axis, as NumPy or Python values."""
    if _host.is_sparse(values):
        raise TypeError(
            f"`{name}` cannot be sparse, because a gap would be read as the id 0. Pass a list of sequences, "
            "or `tf.RaggedTensor.from_sparse` of it."
        )
    return [_host.fetch(item) for item in _host.fetch(values)]


def rows_of(name: str, sequences: Sequences) -> list[list]:
    rows = items_of(name, sequences)
    if isinstance(sequences, str) or not all(isinstance(row, Sequence) or np.ndim(row) == 1 for row in rows):
        raise TypeError(
            f"`{name}` must be a list of label sequences. Put a single sequence in a list. Decode a model's "
            "scores first, with `ksl.decoding`."
        )
    return [np.ma.compressed(row).tolist() if isinstance(row, np.ndarray) else list(row) for row in rows]


def count_labels(pairs: list[tuple[list, list]]) -> int:
    if total := sum(len(reference) for reference, _ in pairs):
        return total
    raise ValueError("The references hold no labels, so the score is undefined. Pass at least one label.")
