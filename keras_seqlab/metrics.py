"""Scores for labelled sequences.

The functions run on the host. Each compares references with predictions: two lists of unpadded sequences
of names or ids. `ksl.callbacks.LabellingMetrics` runs them after each epoch.
"""

import dataclasses
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_seqlab import _tags
from keras_seqlab.decoding._rows import Rows

__all__ = [
    "EntityScores",
    "entities",
    "entity_f1",
    "entity_scores",
    "impossible_rows",
    "label_accuracy",
    "label_error_rate",
    "sequence_accuracy",
]

Sequences = Iterable[Iterable[Any]]


def label_error_rate(references: Sequences, predictions: Sequences) -> float:
    """All insertions, deletions and substitutions, divided by the number of reference labels.

    Strings give the character error rate, and lists of words the word error rate.

    Example:
        >>> ksl.metrics.label_error_rate(["1234", "5"], ["124", "55"])
        0.4
    """
    from rapidfuzz.distance import Levenshtein

    pairs = _pairs(references, predictions)
    ids: dict[Any, int] = {}  # rapidfuzz compares hashes, and hash(-1) == hash(-2)
    errors = sum(
        Levenshtein.distance(*([ids.setdefault(label, len(ids)) for label in row] for row in pair))
        for pair in pairs
    )
    return errors / _count_labels(pairs)


def label_accuracy(references: Sequences, predictions: Sequences) -> float:
    """The share of steps with the right label. For protein structure in three classes, this is Q3.

    Example:
        >>> ksl.metrics.label_accuracy([["DET", "NOUN", "VERB"], ["X"]], [["DET", "NOUN", "NOUN"], ["X"]])
        0.75
    """
    pairs = _pairs(references, predictions, equal_lengths=True)
    return sum(sum(map(operator.eq, *pair)) for pair in pairs) / _count_labels(pairs)


def sequence_accuracy(references: Sequences, predictions: Sequences) -> float:
    """The share of sequences without any error.

    Example:
        >>> ksl.metrics.sequence_accuracy([[1, 2], [3]], [[1, 2], [3, 3]])
        0.5
    """
    pairs = _pairs(references, predictions)
    return sum(reference == prediction for reference, prediction in pairs) / len(pairs)


def entities(tags: Iterable[str]) -> list[tuple[str, int, int]]:
    """Each entity's `(type, start, stop)` in one sentence of BIO, IOB1 or BIOES tags.

    As in conlleval, an I tag that continues nothing begins an entity.

    Example:
        >>> ksl.metrics.entities(["B-person", "I-person", "O", "I-place"])
        [('person', 0, 2), ('place', 3, 4)]
    """
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for step, (role, kind) in enumerate(map(_tags.split, tags)):
        if role in "IE" and kind == open_kind:
            found[-1] = (kind, found[-1][1], step + 1)
        elif role != "O":
            found.append((kind, step, step + 1))
        open_kind = kind if role in "BI" else None
    return found


@dataclasses.dataclass(frozen=True)
class EntityScores:
    """Counts of entities, and the scores that follow from them. Printed, it is a table.

    Attributes:
        correct: Predicted entities whose type, start and stop are all right.
        predicted: Entities in the predictions.
        support: Entities in the references.
        by_type: The same for each entity type.
    """

    correct: int
    predicted: int
    support: int
    by_type: Mapping[str, "EntityScores"] = dataclasses.field(default_factory=dict)

    @property
    def precision(self) -> float:
        """`correct / predicted`, or 0 if nothing was predicted."""
        return self.correct / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        """`correct / support`, or 0 if there was nothing to find."""
        return self.correct / max(self.support, 1)

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        return 2 * self.correct / max(self.predicted + self.support, 1)

    def __str__(self) -> str:
        rows = [*self.by_type.items(), ("all", self)]
        width = max(len(name) for name, _ in rows)
        lines = [
            f"{name:{width}} {row.precision:10.2%} {row.recall:8.2%} {row.f1:8.2%} {row.support:8}"
            for name, row in rows
        ]
        return "\n".join([f"{'':{width}}  precision   recall       F1  support", *lines])


def entity_scores(references: Sequences, predictions: Sequences) -> EntityScores:
    """Precision, recall and F1 of whole entities, over all and by type, counted as conlleval counts them.

    Example:
        >>> scores = ksl.metrics.entity_scores([["B-a", "I-a", "B-b"]], [["B-a", "O", "B-b"]])
        >>> scores.f1, scores.by_type["b"].recall
        (0.5, 1.0)
    """
    references = list(references)
    if any(isinstance(row, str) for row in references):
        raise TypeError(
            "Entity scores need a list of tags for each sentence. Put a single sequence in a list."
        )
    counts: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for reference, prediction in _pairs(references, predictions, equal_lengths=True):
        true, predicted = set(entities(reference)), set(entities(prediction))
        for count, spans in zip(counts, (true & predicted, predicted, true), strict=True):
            count.update(kind for kind, _, _ in spans)
    correct, found, support = counts
    by_type = {
        kind: EntityScores(correct[kind], found[kind], support[kind]) for kind in sorted(found + support)
    }
    return EntityScores(correct.total(), found.total(), support.total(), by_type)


def entity_f1(references: Sequences, predictions: Sequences) -> float:
    """The F1 of `entity_scores` over all types.

    Example:
        >>> ksl.metrics.entity_f1([["B-a", "I-a", "B-b"]], [["B-a", "O", "B-b"]])
        0.5
    """
    return entity_scores(references, predictions).f1


def impossible_rows(references: Sequences, logits: Any, mask: Any = None) -> list[int]:
    """The rows with too few frames for their labels, from which `ksl.losses.CTC` learns nothing.

    A row needs a frame for each label, and one more between equal neighbours.

    Args:
        references: Each row's labels: names, or ids, among which 0 is padding.
        logits: (batch, frames, classes), or a list of unpadded rows, as `BucketedDataset.predict` returns.
        mask: (batch, frames), true at real frames. By default, the mask that comes with a tensor.

    Example:
        >>> ksl.metrics.impossible_rows([[1, 2], [1, 1]], np.zeros((2, 2, 3)))
        [1]
    """
    # This is no `keras.metrics.Metric`, since on JAX `fit` hands those the logits without their mask.
    rows = [[label for label in row if label != 0] for row in _rows("references", references)]
    frames = [len(row) for row in Rows("logits", logits, mask, ("classes",))]
    if len(rows) != len(frames):
        raise ValueError(f"There are {len(rows)} references for {len(frames)} rows of logits. Give one each.")
    needed = [len(row) + sum(map(operator.eq, row, row[1:])) for row in rows]
    return np.flatnonzero(np.less(frames, needed)).tolist()


def _pairs(
    references: Sequences, predictions: Sequences, equal_lengths: bool = False
) -> list[tuple[list, list]]:
    first, second = _rows("references", references), _rows("predictions", predictions)
    if len(first) != len(second) or not first:
        raise ValueError(
            f"Scoring needs one prediction for each reference, and at least one. Received {len(first)} "
            f"references and {len(second)} predictions."
        )
    samples = [next((row[0] for row in rows if row), None) for rows in (first, second)]
    if nested := [sample for sample in samples if isinstance(sample, list | np.ndarray) and np.ndim(sample)]:
        raise TypeError(
            f"A label is a name or an id, but one is {nested[0]!r}. Decode a model's scores first, with "
            "`ksl.decoding`, and keep one result a row."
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
                "ones. This score needs one of each a step: remove the padding."
            )
    return pairs


def _rows(name: str, sequences: Sequences) -> list[list]:
    if ops.is_tensor(sequences):
        sequences = ops.convert_to_numpy(sequences)
    rows: list[Any] = [ops.convert_to_numpy(row) if ops.is_tensor(row) else row for row in sequences]
    if isinstance(sequences, str) or not all(isinstance(row, Sequence) or np.ndim(row) == 1 for row in rows):
        raise TypeError(
            f"`{name}` must be a list of label sequences. Put a single sequence in a list. Decode a model's "
            "scores first, with `ksl.decoding`."
        )
    return [row.tolist() if isinstance(row, np.ndarray) else list(row) for row in rows]


def _count_labels(pairs: list[tuple[list, list]]) -> int:
    if total := sum(len(reference) for reference, _ in pairs):
        return total
    raise ValueError("The references hold no labels, so there is no rate to give.")
