"""Ids for whole words and for their characters."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from keras_seqlab import _limits
from keras_seqlab._files import PathLike, staged
from keras_seqlab.data import _checks

MAX_FILE = 1_000_000_000  # bytes
MAX_COUNT = 10**18

_FORMAT_VERSION = 1
_USUAL_WIDTH = 100  # up to which spellings take memory in proportion to the text, so any amount is allowed
_PADDING, _UNKNOWN, _UNKNOWN_CAPITAL, _FIRST_WORD = range(4)
_EDGE, _FIRST_CHARACTER = 2, 3


class Vocabulary:
    """Gives ids to the words of a training text and to their characters. Id 0 is padding.

    A word that was not in the text is looked up again in lower case. If that fails too, it gets one of two
    ids for unknown words, depending on whether it begins with a capital. Words are normalized to Unicode NFC,
    so it does not matter how an accent is encoded.

    Args:
        sentences: Lists of words. The same sentences always give the same ids.
        lowercase: Whether word ids ignore case. Character ids always keep it.

    Attributes:
        num_words, num_characters: The `input_dim` that an `Embedding` of words or of characters needs.

    Example:
        >>> vocabulary = ksl.data.Vocabulary([["a", "cat"], ["a", "dog"]])
        >>> [ids.tolist() for ids in vocabulary.encode_words([["A", "cat", "cow", "Rex"]])]
        [[3, 4, 1, 2]]
        >>> vocabulary.encode_characters([["a", "cat"]], width=4)[0].tolist()
        [[2, 3, 2, 0], [2, 4, 8, 2]]
    """

    def __init__(self, sentences: Iterable[Iterable[str]], *, lowercase: bool = False) -> None:
        words = [word for sentence in _composed(sentences) for word in sentence]
        self._number(Counter(words), lowercase)

    def save(self, path: PathLike) -> None:
        """Writes a JSON file with each word's count, from which `load` makes the same ids."""
        path = Path(path)
        record = {"format_version": _FORMAT_VERSION, "lowercase": self._lowercase, "counts": self._seen}
        with staged(path.parent) as folder:
            (folder / path.name).write_text(json.dumps(record, indent=0), encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Opens a file that `save` wrote.

        Example:
            >>> ksl.data.Vocabulary([["a", "cat"]]).save("words.json")
            >>> ksl.data.Vocabulary.load("words.json").num_words
            5
        """
        vocabulary, file = cls([]), Path(path).expanduser()
        if file.stat().st_size > MAX_FILE:
            raise ValueError(
                f"'{path}' has over {MAX_FILE:,} bytes, the limit. Pass a file that `save` wrote."
            )
        try:
            record = json.loads(file.read_bytes())
            if record["format_version"] != _FORMAT_VERSION:
                raise ValueError(f"its format version is {record['format_version']!r}, not {_FORMAT_VERSION}")
            if not isinstance(record["lowercase"], bool):
                raise TypeError(f"lowercase is {_checks.brief(record['lowercase'])}, not true or false")
            for word, count in record["counts"].items():
                if not 1 <= count <= MAX_COUNT:
                    raise ValueError(f"the count of {_checks.brief(word)} is not from 1 to {MAX_COUNT:,}")
            vocabulary._number(record["counts"], record["lowercase"])
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(
                f"'{path}' is not a file that `Vocabulary.save` wrote: {type(error).__name__}: {error}"
            ) from error
        return vocabulary

    def _number(self, seen: Mapping[str, int], lowercase: bool) -> None:
        self._seen, self._lowercase = seen, bool(lowercase)
        counts: Counter[str] = Counter()
        for word, count in seen.items():
            counts[word.lower() if lowercase else word] += count
        listed = sorted(counts)
        self._words = {word: index for index, word in enumerate(listed, start=_FIRST_WORD)}
        characters = sorted({character for word in seen for character in word})
        self._characters = {letter: index for index, letter in enumerate(characters, start=_FIRST_CHARACTER)}
        self._counts = np.array([np.inf] * _FIRST_WORD + [counts[word] for word in listed])
        self._if_hidden = np.array([*range(_FIRST_WORD), *map(_unknown, listed)], np.int32)
        self.num_words = _FIRST_WORD + len(listed)
        self.num_characters = _FIRST_CHARACTER + len(characters)

    def encode_words(self, sentences: Iterable[Iterable[str]]) -> list[np.ndarray]:
        """Each sentence's word ids: (words,)."""

        def look_up(word: str) -> int:
            word = word.lower() if self._lowercase else word
            return self._words.get(word) or self._words.get(word.lower()) or _unknown(word)

        return [np.array([*map(look_up, sentence)], np.int32) for sentence in _composed(sentences)]

    def encode_characters(self, sentences: Iterable[Iterable[str]], *, width: int = 16) -> list[np.ndarray]:
        """Each sentence's character ids: (words, width).

        A boundary id is added at both ends of a word. A word that is too long for `width` loses its middle.
        """
        width = _checks.count("width", width, minimum=3)
        composed = _composed(sentences)
        if width > _USUAL_WIDTH:
            _limits.check_batch(words=sum(map(len, composed)), width=width)

        def spell(word: str) -> list[int]:
            ids = [_EDGE, *(self._characters.get(letter, _UNKNOWN) for letter in word), _EDGE]
            del ids[width // 2 : max(len(ids) - (width + 1) // 2, 0)]
            return ids + [_PADDING] * (width - len(ids))

        return [np.array([*map(spell, words)], np.int32).reshape(-1, width) for words in composed]

    def hide_rare(self, ids: np.ndarray, rng: np.random.Generator, *, strength: float = 0.5) -> np.ndarray:
        """Replaces words by the unknown word at random, so that a model learns to handle new words.

        A word that was seen `n` times is replaced with probability `strength / (strength + n)`. Pass this
        method as the `augment` of a `BucketedDataset`.
        """
        hidden = rng.random(np.shape(ids)) < strength / (strength + self._counts[ids])
        return np.where(hidden, self._if_hidden[ids], ids)


def _unknown(word: str) -> int:
    return _UNKNOWN_CAPITAL if word[:1].isupper() else _UNKNOWN


def _composed(sentences: Iterable[Iterable[str]]) -> list[list[str]]:
    return [
        [unicodedata.normalize("NFC", word) for word in _checks.strings(f"sentences[{index}]", words)]
        for index, words in enumerate(sentences)
    ]
