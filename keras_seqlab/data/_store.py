"""A tokenized corpus in memory-mapped temporary files, so that the heap does not grow with it."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from keras_seqlab.data._wordpiece import CONTINUATION
from keras_seqlab.data.corpus import Corpus
from keras_seqlab.data.tokenizer import WordPieceTokenizer

Segmenter = Callable[[str], Iterable[str]]

# The largest unit that starts at a token. Each implies the smaller ones.
PIECE, WORD, SENTENCE, DOCUMENT = range(4)

_CHUNK = 1 << 16  # characters or tokens handled at once


class TokenStore:
    """All documents, end to end.

    Attributes:
        ids: `(tokens,)`, the token ids.
        boundaries: `(tokens + 1,)`, the unit that starts at each token. The end counts as a `DOCUMENT`.
        document_starts: `(documents + 1,)`, where each document starts, then the end.
    """

    def __init__(self, chunks: Iterable[tuple[np.ndarray, np.ndarray]], vocabulary_size: int) -> None:
        """Writes chunks of `(ids, boundaries)`, which may break anywhere."""
        self.counts = np.zeros(vocabulary_size, np.int64)
        self.num_sentences = 0
        with DiskArray(np.int32) as ids, DiskArray(np.uint8) as boundaries, DiskArray(np.int64) as starts:
            for chunk_ids, chunk_boundaries in chunks:
                starts.extend(ids.size + np.flatnonzero(chunk_boundaries == DOCUMENT))
                ids.extend(chunk_ids)
                boundaries.extend(chunk_boundaries)
                np.add.at(self.counts, chunk_ids, 1)
                self.num_sentences += int(np.count_nonzero(chunk_boundaries >= SENTENCE))
            if not ids.size:
                raise ValueError("The corpus holds only invisible characters. Pass one that holds text.")
            boundaries.extend([DOCUMENT])
            starts.extend([ids.size])
            self.ids, self.boundaries, self.document_starts = ids.map(), boundaries.map(), starts.map()

    @property
    def num_documents(self) -> int:
        return len(self.document_starts) - 1

    def documents(self) -> Iterator[tuple[int, int]]:
        """Yields each document's start and stop."""
        return itertools.pairwise(map(int, self.document_starts))

    def select(self, keep: Callable[[int], bool]) -> "TokenStore":
        """Copies the documents whose numbers `keep` accepts."""
        parts = (
            slice(position, min(position + _CHUNK, stop))
            for number, (start, stop) in enumerate(self.documents())
            if keep(number)
            for position in range(start, stop, _CHUNK)
        )
        return TokenStore(((self.ids[part], self.boundaries[part]) for part in parts), len(self.counts))


class DiskArray:
    """A one-dimensional array written to a nameless file, which vanishes with the last view of it."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.size = 0
        self._dtype = dtype

    def __enter__(self) -> "DiskArray":
        self._file = tempfile.TemporaryFile(prefix="keras-seqlab-")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def extend(self, values: ArrayLike) -> None:
        array = np.asarray(values, self._dtype)
        self._file.write(array.tobytes())
        self.size += array.size

    def map(self) -> np.ndarray:
        self._file.flush()
        # A plain view indexes faster than `np.memmap`, and keeps the mapping alive all the same.
        return np.asarray(np.memmap(self._file, self._dtype, mode="r"))


def tokenize_corpus(
    corpus: Corpus, tokenizer: WordPieceTokenizer, *, segmenter: Segmenter | None, verbose: bool
) -> TokenStore:
    starts_word = np.array([not token.startswith(CONTINUATION) for token in tokenizer.vocabulary])
    join = functools.partial(np.concatenate, dtype=np.int32, casting="unsafe")

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        previous = -1
        for numbers, sentences in _groups(corpus.sentences(verbose=verbose)):
            rows = tokenizer._literal_ids(sentences)
            ids = join(rows)
            boundaries = np.where(starts_word[ids], WORD, PIECE).astype(np.uint8)
            if segmenter is not None:
                pieces = tokenizer.tokenize(sentences)
                inside = [
                    _inside_words(sentence, segmenter)[text.offsets[:, 0]]
                    for sentence, text in zip(sentences, pieces, strict=True)
                ]
                boundaries[np.concatenate(inside)] = PIECE
            position = 0
            for number, row in zip(numbers, rows, strict=True):
                if row:  # a sentence of invisible characters has no token to mark
                    boundaries[position] = SENTENCE if number == previous else DOCUMENT
                    position, previous = position + len(row), number
            yield ids, boundaries

    if verbose:
        print("Tokenizing")
    return TokenStore(chunks(), tokenizer.vocabulary_size)


def _groups(numbered: Iterable[tuple[int, str]]) -> Iterator[tuple[list[int], list[str]]]:
    """Gathers enough sentences at a time for the tokenizer to use every core."""
    numbers, sentences, size = [], [], 0
    for number, sentence in numbered:
        numbers.append(number)
        sentences.append(sentence)
        size += len(sentence)
        if size >= _CHUNK:
            yield numbers, sentences
            numbers, sentences, size = [], [], 0
    if sentences:
        yield numbers, sentences


def _inside_words(sentence: str, segmenter: Segmenter) -> np.ndarray:
    """Marks each character that continues one of the segmenter's words."""
    inside = np.zeros(len(sentence), bool)
    words = segmenter(sentence)
    if isinstance(words, str) or not isinstance(words, Iterable):
        raise TypeError(f"`whole_words` must return a list of words. For {sentence!r} it gave {words!r}.")
    stop = 0
    for word in words:
        start = sentence.find(word, stop) if isinstance(word, str) else -1
        if start < 0:
            raise ValueError(
                f"`whole_words` gave {word!r}, which is not in {sentence!r} from character {stop} on. "
                "It must return the sentence's words unchanged, in order, and without overlap."
            )
        stop = start + len(word)
        inside[start + 1 : stop] = True
    return inside
