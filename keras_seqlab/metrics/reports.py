"""Precision, recall and F1, of labels and of whole entities."""

import dataclasses
import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_seqlab import _tags
from keras_seqlab.metrics._pairs import Sequences, count_labels, items_of, paired


@dataclasses.dataclass(frozen=True)
class _Counts:
    correct: int
    predicted: int
    support: int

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


def _table(rows: list[tuple[Any, Any]]) -> str:
    width = max(len(str(name)) for name, _ in rows)
    lines = [
        f"{name!s:{width}} {row.precision:10.2%} {row.recall:8.2%} {row.f1:8.2%} {row.support:8}"
        for name, row in rows
    ]
    return "\n".join([f"{'':{width}}  precision   recall       F1  support", *lines])


@dataclasses.dataclass(frozen=True)
class LabelScores:
    """Scores for each label, and their macro averages. `print` shows them as a table.

    Attributes:
        by_label: The `precision`, `recall`, `f1` and `support` of each label that occurs on either side.
        precision, recall, f1: Their unweighted means, in which a rare label counts as much as a common one.
        accuracy: The fraction of labels that are right.
        support: The number of labels in the references.
    """

    by_label: Mapping[Any, _Counts]
    precision: float
    recall: float
    f1: float
    accuracy: float
    support: int

    def __str__(self) -> str:
        table = _table([*self.by_label.items(), ("macro average", self)])
        return f"{table}\naccuracy {self.accuracy:.2%}"


def label_scores(references: Iterable[Any], predictions: Iterable[Any]) -> LabelScores:
    """Precision, recall and F1 for each label, their macro averages, and the accuracy.

    Args:
        references, predictions: Names or ids: a list of labels for a classifier, or a list of unpadded
            sequences for a tagger.

    Example:
        >>> print(ksl.metrics.label_scores(["ham", "ham", "spam"], ["ham", "spam", "spam"]))
                       precision   recall       F1  support
        ham              100.00%   50.00%   66.67%        2
        spam              50.00%  100.00%   66.67%        1
        macro average     75.00%   75.00%   66.67%        3
        accuracy 66.67%
    """
    sides = _as_sequences("references", references), _as_sequences("predictions", predictions)
    pairs = paired(*sides, equal_lengths=True)
    total = count_labels(pairs)
    steps = [step for pair in pairs for step in zip(*pair, strict=True)]
    support, found = (Counter(side) for side in zip(*steps, strict=True))
    correct = Counter(true for true, predicted in steps if true == predicted)
    if strays := [label for label in found + support if isinstance(label, float) and label % 1 != 0]:
        raise TypeError(
            f"A label is a name or an id, but one is {strays[0]}. Take each step's best class first."
        )
    by_label = {
        label: _Counts(correct[label], found[label], support[label]) for label in sorted(found + support)
    }
    precision, recall, f1 = (
        statistics.fmean(getattr(counts, name) for counts in by_label.values())
        for name in ("precision", "recall", "f1")
    )
    return LabelScores(by_label, precision, recall, f1, correct.total() / total, total)


def _as_sequences(name: str, labels: Iterable[Any]) -> list:
    """A classifier's labels become sequences of one step."""
    if isinstance(labels, str):
        raise TypeError(f"`{name}` must be a list of labels, or of sequences. Received: {labels!r}.")
    return [np.ma.atleast_1d(item) if np.ndim(item) == 0 else item for item in items_of(name, labels)]


def entities(tags: Iterable[str]) -> list[tuple[str, int, int]]:
    """The `(type, start, stop)` of each entity in one sentence's tags. `stop` is exclusive.

    The entity scores, `ksl.decoding.allowed_transitions` and `BertTagger.find_entities` read tags in the same
    way as this function:

    - The scheme may be BIO, IOB1, IOE, BIOS, BIOES, BILOU, BMES, BMEO or BMEWO.
    - A tag has a position marker, such as B for "begins", and an entity type. It may be spelled `B-PER`,
      `B_PER`, `B:PER`, `b-PER`, `PER_B` or `PER-B`, or be the marker alone.
    - A word outside any entity has the tag `O` or `o`, or `-` in a set of tags that has neither.
    - As in conlleval, the CoNLL scoring script, an I tag that continues no entity begins one.

    In one set of tags, the marker must always come first or always come last. A mix raises an error, and so
    does an ambiguous spelling: `U_S` with no other tag to show the order, `W` together with `S`, or `-`
    together with `O`. A lone `B-I` is read with the marker first, and gives a warning.

    Example:
        >>> ksl.metrics.entities(["B-person", "I-person", "O", "I-place"])
        [('person', 0, 2), ('place', 3, 4)]
    """
    return _tags.spans(_tags.parse(tags))


def _entities_of_each(sentences: Sequence[list]) -> list[set[tuple[str, int, int]]]:
    """All the sentences together show how their tags are spelled, where one alone may not."""
    tags = iter(_tags.parse(itertools.chain.from_iterable(sentences)))
    return [set(_tags.spans(itertools.islice(tags, len(sentence)))) for sentence in sentences]


@dataclasses.dataclass(frozen=True)
class EntityScores(_Counts):
    """Counts of entities, and the scores that follow from them. `print` shows them as a table.

    Attributes:
        correct: The number of predicted entities whose type, start and stop are all right.
        predicted: The number of entities in the predictions.
        support: The number of entities in the references.
        by_type: The same for each entity type.
    """

    by_type: Mapping[str, "EntityScores"] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return _table([*self.by_type.items(), ("all", self)])


def entity_scores(references: Sequences, predictions: Sequences) -> EntityScores:
    """Precision, recall and F1 of whole entities, overall and for each type.

    An entity is correct if its type, start and stop are all right, as in the CoNLL scoring script conlleval.
    Both arguments hold a list of tags for each sentence. `entities` lists the tagging schemes.

    Example:
        >>> scores = ksl.metrics.entity_scores([["B-a", "I-a", "B-b"]], [["B-a", "O", "B-b"]])
        >>> scores.f1, scores.by_type["b"].recall
        (0.5, 1.0)
    """
    references = items_of("references", references)
    if any(isinstance(row, str) for row in references):
        raise TypeError(
            "Entity scores need a list of tags for each sentence. Put a single sequence in a list."
        )
    counts: list[Counter[str]] = [Counter(), Counter(), Counter()]
    sides = zip(*paired(references, predictions, equal_lengths=True), strict=True)
    for true, predicted in zip(*map(_entities_of_each, sides), strict=True):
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
