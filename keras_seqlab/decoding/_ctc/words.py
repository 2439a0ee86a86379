"""What the words add to a prefix's score: the lexicon, the language model, and the bonuses."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_seqlab.decoding._ctc.alphabet import Alphabet
from keras_seqlab.decoding._ctc.ngrams import NGrams
from keras_seqlab.decoding._ctc.vocabulary import Vocabulary

_CACHED_NUMBERS = 2_000_000


class State(NamedTuple):
    """All but `score` decide what the labels to come will add."""

    score: float  # of the finished words
    context: Any  # the language model's
    phrases: tuple[str, ...]  # the beginnings of favoured phrases on which the finished words end
    letters: str | None  # of the unfinished word, or None once no listed word begins with them


class WordScores:
    """A word is scored when it ends. Until then the beam ranks it by the best word that it could become."""

    def __init__(
        self, alphabet: Alphabet, vocabulary: Vocabulary, ngrams: NGrams | None, weight: float, bonus: float
    ) -> None:
        self._alphabet, self._vocabulary, self._ngrams = alphabet, vocabulary, ngrams
        self._weight, self._bonus = weight, bonus
        # `<unk>` stands for all other words together. Were its probability not shared out by spelling, words
        # would be run together to pay for it once.
        self._per_letter = -weight * math.log(len(alphabet.characters) + 1) if ngrams else 0.0
        self._unknown = -math.inf if vocabulary.is_closed else self._word(None, "<unk>")[0]

        self._best: dict[str, float] = {}  # by the first letters
        scores = {spelling: self._word(None, word)[0] for spelling, word in vocabulary.listed.items()}
        for spelling in sorted(scores, key=scores.__getitem__, reverse=True):
            for end in range(len(spelling), 0, -1):
                if spelling[:end] in self._best:
                    break
                self._best[spelling[:end]] = scores[spelling]
        self._advances: dict[str, float] = {}  # on a favoured phrase's bonus, by its first letters
        for phrase, reward in vocabulary.phrases.items():
            for end in range(1, len(phrase) + 1):
                share = reward * end / len(phrase)
                self._advances[phrase[:end]] = max(share, self._advances.get(phrase[:end], 0.0))
        self._cache: dict[tuple, np.ndarray] = {}

    def start(self) -> State:
        return State(0.0, self._ngrams and self._ngrams.start(), ("",), "")

    def advance(self, state: State, column: int) -> State:
        score, context, phrases, letters = self._close(state) if self._alphabet.begins_word[column] else state
        added = self._alphabet.letters[column]
        if letters is not None:
            added = letters + added
            if not added or added in self._best:
                return State(score, context, phrases, added)
        return State(score + self._per_letter * len(added), context, phrases, None)

    def outlook(self, state: State) -> np.ndarray:
        """For each label that may follow, the score to expect; and 0 if the text can end there, else -inf."""
        closed = self._close(state)
        outlook = np.where(self._alphabet.begins_word, self._ahead(closed), self._ahead(state))
        outlook[0] += np.where(self._alphabet.begins_word, closed.score, state.score)
        return outlook

    def final(self, state: State) -> float:
        score, context, _, _ = self._close(state)
        return score + (self._weight * self._ngrams.score(context, "</s>")[0] if self._ngrams else 0)

    def _word(self, context: Any, word: str) -> tuple[float, Any]:
        score, context = self._ngrams.score(context, word) if self._ngrams else (0.0, None)
        return self._weight * score + self._bonus if self._weight else self._bonus, context

    def _close(self, state: State) -> State:
        """The state once the unfinished word has ended."""
        score, context, phrases, letters = state
        if letters == "":
            return state
        if letters not in self._vocabulary.listed:
            if self._vocabulary.is_closed:
                return State(-math.inf, context, ("",), "")
            gain, context = self._word(context, "<unk>")
            return State(score + gain + self._per_letter * len(letters or ""), context, ("",), "")
        gain, context = self._word(context, self._vocabulary.listed[letters])
        said = [phrase + letters.casefold() for phrase in phrases]
        gain += sum(self._vocabulary.phrases.get(phrase, 0) for phrase in said)
        return State(score + gain, context, ("", *(f"{x} " for x in said if f"{x} " in self._advances)), "")

    def _ahead(self, state: State) -> np.ndarray:
        """`outlook`, less the state's score, if no label ended the word."""
        if (found := self._cache.get(key := state[2:])) is None:
            if len(self._cache) * len(self._alphabet.letters) > _CACHED_NUMBERS:
                self._cache.clear()
            found = np.array([self._prospect(*key, added) for added in self._alphabet.letters]).T
            self._cache[key] = found
        return found

    def _prospect(self, phrases: tuple[str, ...], letters: str | None, added: str) -> tuple[float, float]:
        if letters is None:
            return self._unknown + self._per_letter * len(added), 0
        letters += added
        unknown = self._unknown + self._per_letter * len(letters)
        best = max(unknown, self._best.get(letters, -math.inf)) if letters else 0
        if self._advances and (not letters or letters in self._best):
            best += max(self._advances.get(phrase + letters.casefold(), 0) for phrase in phrases)
        can_end = not letters or not self._vocabulary.is_closed or letters in self._vocabulary.listed
        return best, 0 if can_end else -math.inf
