"""Prefix beam search, a frame at a time. No step's cost depends on the length of the prefixes."""

import collections
import weakref
from typing import Any

import numpy as np

from keras_seqlab import _checks
from keras_seqlab.decoding._ctc.words import WordScores

_TAIL = 12  # labels on which two prefixes must end alike before one may displace the other


def check_n_best(n_best: int | None, num_beams: int) -> None:
    if n_best is not None and _checks.count("n_best", n_best) > num_beams:
        raise ValueError(f"`n_best` is {n_best}, but only {num_beams} prefixes survive. Raise `num_beams`.")


class Prefix:
    """A sequence of labels, held as its last one and a link to the others."""

    __slots__ = ("__weakref__", "found_at", "label", "length", "outlook", "parent", "state", "tail")

    def __init__(self, parent: "Prefix | None" = None, label: int = 0, found_at: int = -1) -> None:
        self.parent, self.label, self.found_at = parent, label, found_at
        self.length: int = parent.length + 1 if parent else 0
        self.tail: tuple[int, ...] = (*parent.tail[1 - _TAIL :], label) if parent else ()
        self.state: Any = None  # these two belong to `WordScores`
        self.outlook: Any = None

    def unwind(self) -> tuple[list[int], list[int]]:
        """The labels, and the frame at which the search first reached each."""
        labels, frames, prefix = [], [], self
        while prefix.parent:
            labels.append(prefix.label)
            frames.append(prefix.found_at)
            prefix = prefix.parent
        return labels[::-1], frames[::-1]


class Beam:
    """The best prefixes after the frames so far.

    Args:
        size: How many prefixes survive each frame.
        separator: The column of the label between words, or 0. Where it would end no word it counts as a
            blank, so that spaces at the start and doubled spaces make no further prefixes.
        words: Adds the words' scores to the ranking.
        variants: With `words`, how many prefixes a full beam keeps of those that differ only in their past.
    """

    def __init__(
        self, size: int, separator: int = 0, words: WordScores | None = None, variants: int = 1
    ) -> None:
        self._size, self._separator, self._words, self._variants = size, separator, words, variants
        self._frames = 0
        # A prefix that comes back into the beam must be the very object that its children link to.
        self._alive: weakref.WeakValueDictionary[tuple[int, int], Prefix] = weakref.WeakValueDictionary()
        self.prefixes = [root := Prefix()]  # best first
        self._on_blank, self._on_label = np.zeros(1), np.full(1, -np.inf)  # by how the alignments end
        if words:
            root.state = words.start()
            root.outlook = words.outlook(root.state)

    @property
    def log_probabilities(self) -> list[float]:
        return np.logaddexp(self._on_blank, self._on_label).tolist()

    def advance(self, frames: np.ndarray) -> None:
        for frame in frames:
            on_blank, on_label, grown = self._grow(frame)
            beams, labels = self._choose(grown)
            self._on_label = np.where(labels == 0, on_label[beams], grown[beams, labels])
            self._on_blank = np.where(labels == 0, on_blank[beams], -np.inf)
            self.prefixes = [
                self._child(self.prefixes[beam], label) if label else self.prefixes[beam]
                for beam, label in zip(beams.tolist(), labels.tolist(), strict=True)
            ]
            self._frames += 1
            if self._words and len(self.prefixes) >= self._size:
                self._drop_variants()

    def _grow(self, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each prefix's two scores if it stays, and its score with each label added, (prefixes, labels)."""
        last = np.array([prefix.label for prefix in self.prefixes])
        total = np.logaddexp(self._on_blank, self._on_label)
        grown = total[:, None] + frame
        grown[np.arange(len(last)), last] = (
            self._on_blank + frame[last]
        )  # only a blank separates equal labels
        on_blank, on_label = total + frame[0], self._on_label + frame[last]
        if self._separator:
            between = (last == 0) | (last == self._separator)
            on_blank[between] = total[between] + np.logaddexp(frame[0], frame[self._separator])
            on_label[between] = grown[between, self._separator] = -np.inf

        places: dict[Prefix | None, int] = {prefix: place for place, prefix in enumerate(self.prefixes)}
        parents = np.array([places.get(prefix.parent, -1) for prefix in self.prefixes])
        (children,) = np.nonzero(parents >= 0)
        known = parents[children], last[children]
        on_label[children] = np.logaddexp(on_label[children], grown[known])
        grown[known] = -np.inf
        grown[:, 0] = np.logaddexp(on_blank, on_label)  # growing by a blank is staying as it is
        return on_blank, on_label, grown

    def _choose(self, grown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prefix and the label of each survivor."""
        if self._words:
            outlooks = np.array([prefix.outlook for prefix in self.prefixes])
            costs, endings = -(grown + outlooks[:, 0]).ravel(), outlooks[:, 1].ravel()
        else:
            costs = -grown.ravel()
        kept = np.argpartition(costs, min(self._size, len(costs)) - 1)[: self._size]
        kept = kept[np.lexsort((kept, costs[kept]))]
        kept = kept[costs[kept] < np.inf]
        if self._words and endings[kept].max() == -np.inf:
            # Any frame may be the last, so one survivor has to stand at the end of a word.
            kept = np.append(kept, (endings - costs).argmax())
        return np.divmod(kept, grown.shape[1])

    def _child(self, parent: Prefix, label: int) -> Prefix:
        if (child := self._alive.get((id(parent), label))) is None:
            child = self._alive[id(parent), label] = Prefix(parent, label, self._frames)
            if self._words:
                child.state = self._words.advance(parent.state, label)
                child.outlook = self._words.outlook(child.state)
        return child

    def _drop_variants(self) -> None:
        """Or old doubts would fill the beam of a long sequence, and leave no room for the present word."""
        counts: dict[tuple, int] = collections.defaultdict(int)
        kept = []
        for place, prefix in enumerate(self.prefixes):
            future = prefix.tail, prefix.state[1:]
            counts[future] += 1
            if counts[future] <= self._variants:
                kept.append(place)
        self.prefixes = [self.prefixes[place] for place in kept]
        self._on_blank, self._on_label = self._on_blank[kept], self._on_label[kept]
