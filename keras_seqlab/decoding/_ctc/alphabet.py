"""What each label writes, and how a word is spelled with them."""

import collections
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from keras_seqlab.decoding._ctc.frames import blank_first

_BLANKS = re.compile(r"[<\[](pad|blank|blk)[>\]]|", re.I)
_SILENT = re.compile(rf"[<\[](/?s|unk|eps|sos|bos|eos|sos/eos|cls|sep|mask)[>\]]|{_BLANKS.pattern}", re.I)
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's


class Alphabet:
    """The labels as the search sees them: the blank in column 0, and one column for all separators.

    Attributes:
        letters: What each column writes.
        begins_word: Whether each column ends the word before it.
        separator: The column that does only that, or 0.
    """

    def __init__(self, labels: Any, blank_index: int, separator: str | None) -> None:
        self.labels = _in_order(labels)
        blank, *others = (self.labels[index] for index in blank_first(blank_index, len(self.labels)))
        _check_blank(blank, others, self.labels)
        columns: dict[str, list[int]] = {"": [0]}
        for index, text in enumerate(_texts(others, separator), start=1):
            columns.setdefault(text, []).append(index)
        self._sources = np.concatenate(list(columns.values()))
        self._offsets = np.cumsum([0, *map(len, columns.values())])[:-1]

        self.letters = [text.lstrip(" ") for text in columns]
        self.begins_word = np.array([text.startswith(" ") for text in columns])
        self.separator = list(columns).index(" ") if " " in columns else 0
        self.characters = set("".join(self.letters))
        self.has_both_cases = any(
            c.swapcase() != c and c.swapcase() in self.characters for c in self.characters
        )
        self._inner = {text for text in columns if text and text[0] != " "}
        self._first = {text[1:] for text in columns if text[:1] == " "} or {""}
        self._fitted: dict[str, str] = {}

    def merge(self, frames: np.ndarray) -> np.ndarray:
        """Log-probabilities by column, from those by label with the blank first."""
        if frames.shape[1] != len(self.labels):
            raise ValueError(
                f"`logits` has {frames.shape[1]} classes, but `labels` has {len(self.labels)} names. Name "
                "every class in order of id, the blank included."
            )
        return np.logaddexp.reduceat(frames[:, self._sources], self._offsets, axis=1)

    def spellings(self, word: str) -> list[str]:
        """How the labels can write `word`. With both cases: as it is, with a capital, and in capitals."""
        word = unicodedata.normalize("NFC", word)
        forms = [word, word[:1].upper() + word[1:], word.upper()] if self.has_both_cases else [word]
        fitted = dict.fromkeys("".join(map(self._fit, form)) for form in forms)
        return list(filter(self._can_write, fitted))

    def split(self, columns: Iterable[int]) -> list[tuple[str, int, int]]:
        """Each word's spelling, and the places of its first and last label."""
        words: list[list[tuple[int, str]]] = [[]]
        for place, column in enumerate(columns):
            if self.begins_word[column]:
                words.append([])
            if self.letters[column]:
                words[-1].append((place, self.letters[column]))
        return [("".join(text for _, text in word), word[0][0], word[-1][0]) for word in words if word]

    def _fit(self, character: str) -> str:
        """The form of `character` that the labels have."""
        if character not in self._fitted:
            cases = character, character.lower(), character.upper(), character.replace("’", "'")
            forms = (unicodedata.normalize(form, case) for case in cases for form in ("NFC", "NFD"))
            self._fitted[character] = next(
                (form for form in forms if set(form) <= self.characters), character
            )
        return self._fitted[character]

    def _can_write(self, word: str) -> bool:
        if "" in self._first and self._inner.issuperset(word):
            return True
        reached = [end for end in range(len(word) + 1) if word[:end] in self._first]
        for end in range(1, len(word) + 1):
            if any(word[start:end] in self._inner for start in reached):
                reached.append(end)
        return len(word) in reached


def _in_order(labels: Any) -> list[str]:
    if isinstance(labels, Mapping):
        by_id = (
            labels if set(labels) == set(range(len(labels))) else {at: name for name, at in labels.items()}
        )
        if set(by_id) != set(range(len(labels))):
            raise ValueError(f"The ids in `labels` must run from 0 without a gap: {reprlib.repr(labels)}.")
        labels = [by_id[index] for index in range(len(labels))]
    names = list(labels) if isinstance(labels, Iterable) and not isinstance(labels, Set) else []
    if len(names) < 2 or not all(isinstance(name, str) for name in names):
        raise TypeError(
            "`labels` must list the classes' names in order of id: strings, for the blank and at least one "
            f"label. Received: {reprlib.repr(labels)}."
        )
    if repeated := [name for name, n in collections.Counter(names).items() if n > 1 and name]:
        raise ValueError(f"`labels` must list each name once, but repeats {reprlib.repr(repeated)}.")
    return [unicodedata.normalize("NFC", name) for name in names]


def _check_blank(blank: str, others: list[str], labels: list[str]) -> None:
    """A wrong `blank_index` would drop one letter from every text."""
    if not _SILENT.fullmatch(blank) and (named := list(filter(_BLANKS.fullmatch, others))):
        raise ValueError(
            f"`blank_index` makes {blank!r} the blank, but `labels` also has {named[0]!r}. If that is the "
            f"blank, pass `blank_index={labels.index(named[0])}`. If not, rename {blank!r} to '<blank>'."
        )
    if re.fullmatch("[0-9A-Za-z ]", blank):
        raise ValueError(
            f"`blank_index` makes {blank!r} the blank, which is never written. `labels` must name the blank "
            "too, as in ['<blank>', *characters]. If the blank comes last, pass `blank_index=-1`."
        )


def _texts(labels: list[str], separator: str | None) -> list[str]:
    """What each label writes, with a space in front if it begins a word."""
    if separator is None and not any(re.match(f"[ {_WORD_START}]|##.", label) for label in labels):
        separator = next((name for name in ("<space>", "|") if name in labels), None)
    elif separator not in (None, "", *labels):
        raise ValueError(f"`separator` is {separator!r}, which is none of the labels {reprlib.repr(labels)}.")
    texts = [
        " " if label == separator and label else "" if _SILENT.fullmatch(label) else label for label in labels
    ]
    texts = [re.sub(rf"^[\s{_WORD_START}]+", " ", text) for text in texts]
    if odd := [text for text in texts if re.search(r"\S\s|^Ġ[a-z]", text)]:
        raise ValueError(
            f"`labels` has {odd[0]!r}, but a label can mark only the start of a word, by a space or "
            f"'{_WORD_START}' in front. Name each token of a byte-level tokenizer by its decoded text."
        )
    if separator is None and any(re.match("##.", text) for text in texts):  # WordPiece
        return [text[2:] if re.match("##.", text) else text and f" {text}" for text in texts]
    if separator is None and not any(text.startswith(" ") for text in texts):
        is_word = (sum(unicodedata.category(c)[0] != "M" for c in text) > 1 for text in texts)
        separator = "" if any(is_word) else None
    return [text and f" {text.lstrip()}" for text in texts] if separator == "" else texts
