"""A user's lists of words, matched with the labels' spelling and with the language model's."""

import math
import numbers
import os
import reprlib
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from keras_seqlab.decoding._ctc.alphabet import Alphabet
from keras_seqlab.decoding._ctc.ngrams import NGrams


class Vocabulary:
    """Every table is keyed by a word's spelling in the labels.

    Attributes:
        is_closed: Whether no other words may be written.
        listed: The words that are known, each with its form in the n-gram model, which may be `<unk>`.
        phrases: The bonus of each word or phrase to favour, in folded case.
    """

    def __init__(
        self, alphabet: Alphabet, lexicon: Any, ngrams: NGrams | None, hotwords: Any, hotword_bonus: float
    ) -> None:
        self._alphabet, self._ngrams = alphabet, ngrams
        self.is_closed = lexicon is not None
        bonuses = _hotwords(hotwords, hotword_bonus)
        if not self.is_closed and (ngrams or bonuses) and not alphabet.begins_word.any():
            raise ValueError(
                "`language_model` and `hotwords` score words, but none of the labels ends a word. Name that "
                "label as `separator`. If each label is a word, as in Chinese, pass `separator=''`."
            )
        if ngrams and ngrams.words is None and not self.is_closed:
            raise ValueError(
                "A binary `language_model` does not list its words. Pass them as `lexicon`, or use the "
                "ARPA file."
            )
        self._folded = {
            _fold(word): word for word in self._likeliest_last(ngrams.words or [] if ngrams else [])
        }
        self.listed: dict[str, str] = {}
        self._written: dict[str, str] = {}
        if self.is_closed:
            self._add_lexicon(_lexicon(lexicon))
        elif ngrams and len(self._add(self._likeliest_last(ngrams.words or []))) == len(ngrams.words or []):
            raise ValueError(
                f"The labels {reprlib.repr(alphabet.labels)} spell no word of `language_model`, which has "
                f"{reprlib.repr(ngrams.words)}. Use a model of this language's words."
            )
        self.phrases: dict[str, float] = {}
        for phrase, bonus in bonuses.items():
            self._add_phrase(phrase, bonus)

    def write(self, spelling: str) -> str:
        """The word as the lexicon has it, unless the labels choose its case."""
        return self._written.get(spelling) or unicodedata.normalize("NFC", spelling)

    def _add(self, words: list[str], replace: bool = True) -> list[str]:
        """Lists the words, and returns those that the labels cannot spell."""
        all_in_capitals = replace and "".join(words).isupper()  # such a list says nothing about case
        keeps_case, unspellable = self._alphabet.has_both_cases and not all_in_capitals, []
        for word in words:
            spellings = self._alphabet.spellings(word)
            spellings += self._alphabet.spellings(word.lower()) if all_in_capitals else []
            unspellable += [] if spellings else [word]
            for spelling in spellings:
                if replace or spelling not in self.listed:
                    self.listed[spelling] = self._in_model(spelling if keeps_case else word)
                    if self.is_closed and not keeps_case:
                        self._written[spelling] = word
        return unspellable

    def _add_lexicon(self, words: list[str]) -> None:
        unspellable = self._add(self._likeliest_last(words))[::-1]
        labels = reprlib.repr(self._alphabet.labels)
        if not self.listed:
            raise ValueError(f"The labels {labels} spell no word of `lexicon`: {reprlib.repr(words)}.")
        if unspellable:
            warnings.warn(
                f"The labels {labels} cannot spell {len(unspellable):,} of the {len(words):,} words of "
                f"`lexicon`, which are never written: {reprlib.repr(unspellable)}. Respell them.",
                stacklevel=4,
            )
        unknown = [word for word in words if self._ngrams and self._in_model(word) == "<unk>"]
        if len(unknown) > len(words) / 2:
            warnings.warn(
                f"`language_model` lacks {len(unknown):,} of the {len(words):,} words of `lexicon`, and "
                f"scores them all alike: {reprlib.repr(unknown)}. Use a model of these words.",
                stacklevel=4,
            )

    def _add_phrase(self, phrase: str, bonus: float) -> None:
        if unspellable := self._add(phrase.split(), replace=False):
            raise ValueError(
                f"`hotwords` has {unspellable[0]!r}, which the labels {reprlib.repr(self._alphabet.labels)} "
                "cannot spell. Write it as the model would, such as a number in words."
            )
        self.phrases[" ".join(self._alphabet.spellings(word)[0] for word in phrase.split()).casefold()] = (
            bonus
        )

    def _in_model(self, word: str) -> str:
        if self._ngrams is None:
            return "<unk>"
        forms = word, self._folded.get(_fold(word), word), word.lower(), word.upper(), word.capitalize()
        return next((form for form in forms if form in self._ngrams), "<unk>")

    def _likeliest_last(self, words: list[str]) -> list[str]:
        """Of words with one spelling, such as "us" and "US", the likeliest is kept, or else the first."""
        if (ngrams := self._ngrams) is None:
            return words[::-1]
        scores = {word: ngrams.score(None, word)[0] for word in words if word in ngrams}
        return sorted(words, key=lambda word: -scores.get(word, -math.inf))[::-1]


def finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"`{name}` must be a finite number. Received: {value!r}.")
    return float(value)


def _fold(word: str) -> str:
    return unicodedata.normalize("NFC", word).casefold().replace("’", "'")


def _entries(name: str, values: Any) -> list[str]:
    # A table would yield the names of its columns.
    is_list = isinstance(values, Iterable) and not isinstance(values, str) and getattr(values, "ndim", 1) == 1
    entries: list = list(values) if is_list else [None]
    if not all(isinstance(entry, str) for entry in entries):
        raise TypeError(f"`{name}` must be a list of strings. Received: {reprlib.repr(values)}.")
    return [entry.strip() for entry in entries if entry.strip()]


def _lexicon(lexicon: Any) -> list[str]:
    if isinstance(lexicon, str | os.PathLike):
        path = Path(lexicon).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file '{path}'. `lexicon` is a path or a list of words.")
        try:
            lexicon = path.read_text("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise ValueError(f"'{path}' is not UTF-8 text ({error}). Save it as UTF-8.") from None
    elif isinstance(lexicon, Mapping) and not all(isinstance(x, numbers.Real) for x in lexicon.values()):
        raise TypeError(
            "`lexicon` takes no pronunciations: the labels spell each word. Pass the words alone."
        )
    words = list(dict.fromkeys(_entries("lexicon", lexicon)))
    if several := [word for word in words if len(word.split()) > 1]:
        raise ValueError(
            f"`lexicon` has the entry {several[0]!r}, which is not one word. Give each word an entry or a "
            "line of its own, without its count or pronunciation."
        )
    return words


def _hotwords(hotwords: Any, bonus: float) -> dict[str, float]:
    phrases = _entries("hotwords", () if hotwords is None else hotwords)
    if isinstance(hotwords, Mapping):
        return {x: finite(f"hotwords[{x!r}]", value) for x, value in hotwords.items() if x.strip()}
    return dict.fromkeys(phrases, bonus)
