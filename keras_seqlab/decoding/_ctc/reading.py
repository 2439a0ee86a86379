"""The search over one sequence, and the texts, times and confidences that it ends with."""

import dataclasses
import itertools
import warnings

import numpy as np

from keras_seqlab.decoding._ctc import paths
from keras_seqlab.decoding._ctc.alphabet import Alphabet
from keras_seqlab.decoding._ctc.beam import Beam, Prefix
from keras_seqlab.decoding._ctc.vocabulary import Vocabulary
from keras_seqlab.decoding._ctc.words import WordScores

_LOG_ZERO = np.log(1e-30)  # as in the losses
_MISSING_WORDS = (
    "The text leaves out words that the model heard, because silence fits those frames better than any word "
    "of the lexicon or the language model. To get the nearest words, pass a `word_bonus`: try 1 to 10 on "
    "held-out data. To leave them out without this warning, pass `word_bonus=0`."
)


@dataclasses.dataclass(frozen=True)
class Word:
    """A word of a `Transcript`. Its times count the non-padding frames of the logits from 0.

    Attributes:
        text: The word.
        start: The first frame of its first label, in the most probable alignment.
        stop: One past the last frame of its last label.
        confidence: The probability that the frames between the neighbouring words spell this word, according
            to the logits alone. It is low where the lexicon or the language model has overruled the logits.
    """

    text: str
    start: int
    stop: int
    confidence: float


@dataclasses.dataclass(frozen=True)
class Transcript:
    """One result of `CTCDecoder` with `return_details=True`.

    Attributes:
        text: The words, with a space between them.
        words: Each word with its times and confidence.
        log_probability: The log-probability of the text according to the logits alone, summed over the
            alignments that stayed in the beam.
        score: `log_probability` plus the language model's term and the bonuses. The results are ranked by it.
    """

    text: str
    words: list[Word]
    log_probability: float
    score: float


class Reading:
    """Takes one sequence's frames in any number of parts. It keeps them only for `return_details`."""

    def __init__(
        self,
        alphabet: Alphabet,
        vocabulary: Vocabulary,
        scores: WordScores,
        num_beams: int,
        warns_of_missing_words: bool,
        n_best: int | None,
        return_details: bool,
    ) -> None:
        self._alphabet, self._vocabulary, self._scores, self._n_best = alphabet, vocabulary, scores, n_best
        self._beam = Beam(num_beams, alphabet.separator, scores, n_best or 1)
        self._frames = [np.zeros((0, len(alphabet.letters)))] if return_details else None
        self._heard = [0] if warns_of_missing_words else None  # each frame's best column, without repeats
        # What `so_far` last showed: the prefixes that lead to it, its words, and their first labels' places.
        self._path = self._beam.prefixes[:1]
        self._shown: list[str] = []
        self._places: list[int] = []

    def advance(self, frames: np.ndarray) -> None:
        if self._vocabulary.is_closed:  # or zeros could rule out every text that the lexicon allows
            frames = np.where(np.isneginf(frames), _LOG_ZERO, frames)
        self._beam.advance(frames)
        if self._frames is not None:
            self._frames.append(frames)
        if self._heard is not None:
            path = frames.argmax(axis=1)
            self._heard += path[np.diff(path, prepend=self._heard[-1]) != 0].tolist()

    def so_far(self) -> str:
        """The best prefix's text. Only the part that has changed since the last call is spelled out again."""
        prefix, fresh = self._beam.prefixes[0], []
        while prefix.parent and (prefix.length >= len(self._path) or self._path[prefix.length] is not prefix):
            fresh.append(prefix)
            prefix = prefix.parent
        self._path[prefix.length + 1 :] = reversed(fresh)
        place = prefix.length
        while place and not self._alphabet.begins_word[self._path[place].label]:
            place -= 1
        place = max(0, place - 1)  # the path begins with the empty prefix
        while self._places and self._places[-1] >= place:
            del self._places[-1], self._shown[-1]
        for spelling, first, _ in self._alphabet.split(step.label for step in self._path[place + 1 :]):
            if spelling in self._vocabulary.listed or not self._vocabulary.is_closed:
                self._shown.append(self._vocabulary.write(spelling))
                self._places.append(place + first)
        return " ".join(self._shown)

    def finish(self) -> str | Transcript | list:
        # Prefixes may have one text: with a last separator and without, or cut into other subwords.
        by_text: dict[str, list[tuple[float, float, Prefix]]] = {}
        for prefix, log_probability in zip(self._beam.prefixes, self._beam.log_probabilities, strict=True):
            if (added := self._scores.final(prefix.state)) > -np.inf:
                words = self._alphabet.split(prefix.unwind()[0])
                text = " ".join(self._vocabulary.write(spelling) for spelling, _, _ in words)
                by_text.setdefault(text, []).append((log_probability, added, prefix))
        ranked = []
        for text, found in by_text.items():
            total = float(np.logaddexp.reduce([entry[0] for entry in found]))
            _, added, prefix = max(found, key=lambda entry: entry[0])
            ranked.append((Transcript(text, [], total, total + added), prefix))
        ranked.sort(key=lambda entry: -entry[0].score)
        if self._heard is not None and self._leaves_out(self._heard, ranked[0][1].unwind()[0]):
            warnings.warn(_MISSING_WORDS, stacklevel=3)
        results = [
            result.text if self._frames is None else dataclasses.replace(result, words=self._words(prefix))
            for result, prefix in ranked[: self._n_best or 1]
        ]
        return results if self._n_best else results[0]

    def _leaves_out(self, heard: list[int], written: list[int]) -> bool:
        """Whether unknown words are gone. One that was only joined to its neighbour has kept its letters."""
        before, after = ([word for word, _, _ in self._alphabet.split(each)] for each in (heard, written))
        is_shorter = len(after) < len(before) and len("".join(after)) < 0.9 * len("".join(before))
        return is_shorter and any(word not in self._vocabulary.listed for word in before)

    def _words(self, prefix: Prefix) -> list[Word]:
        labels, found_at = prefix.unwind()
        if not (words := self._alphabet.split(labels)):
            return []
        del labels[words[-1][2] + 1 :], found_at[len(labels) :]

        # A further column, the gap, is a blank or a separator. It takes the blank's place around the words.
        frames, separator = np.concatenate(self._frames or []), self._alphabet.separator
        either, gap = frames[:, sorted({0, separator})], frames.shape[1]
        frames = np.column_stack([frames, either.max(axis=1)])
        states = paths.states_of(labels)
        states[[0, -1, *(2 * place + 2 for place, label in enumerate(labels) if label == separator)]] = gap
        starts, stops = paths.best_spans(frames, states, found_at).T.tolist()

        frames[:, gap] = np.logaddexp.reduce(either, axis=1)
        borders = [
            starts[last + 1] if labels[last + 1] == separator else (stops[last] + starts[first]) // 2
            for (_, _, last), (_, first, _) in itertools.pairwise(words)
        ]
        results, stretches = [], np.split(frames, borders)
        for (spelling, first, last), stretch in zip(words, stretches, strict=True):
            states = paths.states_of(labels[first : last + 1])
            states[[0, -1]] = gap
            confidence = min(1.0, float(np.exp(paths.log_probability(stretch, states))))
            results.append(Word(self._vocabulary.write(spelling), starts[first], stops[last], confidence))
        return results
