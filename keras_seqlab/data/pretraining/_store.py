"""A tokenized corpus in memory-mapped files, so that the heap does not grow with it."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from keras_seqlab._files import PathLike
from keras_seqlab.data import _checks
from keras_seqlab.data.text._cache import ArrayWriter, Entry, digest
from keras_seqlab.data.text.corpus import Corpus
from keras_seqlab.data.tokenizers._scripts import Splitter, locate
from keras_seqlab.data.tokenizers._words import Flat
from keras_seqlab.data.tokenizers.base import Tokenizer

Chunks = Iterable[tuple[np.ndarray, np.ndarray]]

# The largest unit that starts at a token. Each implies the smaller ones.
PIECE, WORD, SENTENCE, DOCUMENT = range(4)

_CHUNK = 1 << 18  # characters or tokens handled at once
_UNSPACED_END = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uff9f]")  # of a Chinese or Japanese sentence


class TokenStore:
    """All documents, end to end.

    Attributes:
        ids: `(tokens,)`, the token ids.
        boundaries: `(tokens + 1,)`, the unit that starts at each token. The end counts as a `DOCUMENT`.
        document_starts: `(documents + 1,)`, where each document starts, then the end.
        counts: `(vocabulary_size,)`, how often each token occurs.
        entry: Where these are kept.
    """

    def __init__(self, entry: Entry, vocabulary_size: int, chunks: Chunks | None = None) -> None:
        """Opens `entry`. If it is missing, writes chunks of `(ids, boundaries)`, which may break anywhere."""

        def write(**writers: ArrayWriter) -> None:
            if chunks is None:
                raise FileNotFoundError(
                    f"This dataset was pickled with a cache, '{entry.cache}', that no longer has its tokens. "
                    "Restore the cache, or create the dataset again."
                )
            _write(chunks, vocabulary_size, **writers)

        pickled = entry.content
        arrays = entry.arrays(
            write,
            ids="<u2" if vocabulary_size <= 1 << 16 else "<i4",
            boundaries="u1",
            document_starts="<i8",
            counts="<i8",
            num_sentences="<i8",
        )
        if pickled and pickled != entry.content:
            raise ValueError(
                f"This dataset was pickled with a cache, '{entry.cache}', that has since changed. "
                "Create the dataset again."
            )
        self.entry, self.ids, self.boundaries = entry, arrays["ids"], arrays["boundaries"]
        self.document_starts, self.counts = arrays["document_starts"], arrays["counts"]
        self.num_sentences = int(arrays["num_sentences"][0])

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """A cached store reaches a worker process by name, not as a copy of every token."""
        if self.entry.cache is None:
            return super().__reduce_ex__(protocol)
        return TokenStore, (self.entry, len(self.counts))

    @property
    def num_documents(self) -> int:
        return len(self.document_starts) - 1

    def documents(self) -> Iterator[tuple[int, int]]:
        """Yields each document's start and stop."""
        return itertools.pairwise(map(int, self.document_starts))

    def select(self, keep: Callable[[int], bool], **recipe: Any) -> "TokenStore":
        """Copies the documents whose numbers `keep` accepts. `recipe` is all that `keep` depends on."""

        def chunks() -> Chunks:
            for start in range(0, len(self.ids), _CHUNK):
                ids = self.ids[start : start + _CHUNK]
                boundaries = self.boundaries[start : start + len(ids)]
                first = int(self.document_starts.searchsorted(start, side="right")) - 1
                later = np.cumsum(boundaries == DOCUMENT) - (boundaries[0] == DOCUMENT)
                kept = np.fromiter(map(keep, range(first, first + later[-1] + 1)), bool)[later]
                yield ids[kept], boundaries[kept]

        return TokenStore(self.entry.derive("part", **recipe), len(self.counts), chunks())


def _write(
    chunks: Chunks,
    vocabulary_size: int,
    *,
    ids: ArrayWriter,
    boundaries: ArrayWriter,
    document_starts: ArrayWriter,
    counts: ArrayWriter,
    num_sentences: ArrayWriter,
) -> None:
    totals, sentences = np.zeros(vocabulary_size, np.int64), 0
    for chunk_ids, chunk_boundaries in chunks:
        document_starts.extend(ids.size + np.flatnonzero(chunk_boundaries == DOCUMENT))
        ids.extend(chunk_ids)
        boundaries.extend(chunk_boundaries)
        totals += np.bincount(chunk_ids, minlength=vocabulary_size)
        sentences += int(np.count_nonzero(chunk_boundaries >= SENTENCE))
    if not ids.size:
        raise ValueError("The corpus holds only invisible characters. Pass one that holds text.")
    boundaries.extend(DOCUMENT)
    document_starts.extend(ids.size)
    counts.extend(totals)
    num_sentences.extend(sentences)


def tokenize_corpus(
    corpus: Corpus,
    tokenizer: Tokenizer,
    *,
    segmenter: Splitter | None,
    segmenter_fingerprint: str | None,
    cache: PathLike | None,
    verbose: bool,
) -> TokenStore:
    """Tokenizes the corpus, unless `cache` has it already."""
    if segmenter_fingerprint is not None:
        _checks.label("whole_words_fingerprint", segmenter_fingerprint)
    elif segmenter is not None and cache is not None:
        raise ValueError(
            "A cache cannot tell when a `whole_words` function or its dictionary changes. Name them, as in "
            "`whole_words_fingerprint='jieba 0.42'`, and change the name whenever they change."
        )
    entry = corpus._entry(
        cache,
        "tokens",
        verbose=verbose,
        tokenizer=digest(tokenizer._identity()),
        whole_words=None if segmenter is None else segmenter_fingerprint,
    )

    def chunks() -> Chunks:
        if verbose:
            print("Tokenizing")
        cutter, numbered = tokenizer._cutter, corpus.sentences(verbose=verbose)
        groups = _groups(_spaced(numbered) if cutter.reads_spaces else numbered)
        previous = -1
        for (numbers, sentences), found in _encode(groups, cutter.texts if segmenter else cutter.word_starts):
            boundaries = np.where(found.starts_word, WORD, PIECE).astype(np.uint8)
            edges = itertools.pairwise(found.edges.tolist())
            for number, sentence, (start, stop) in zip(numbers, sentences, edges, strict=True):
                if start == stop:  # a sentence of invisible characters has no token to mark
                    continue
                if segmenter is not None:
                    inside = _inside_words(sentence, segmenter)[found.offsets[start:stop, 0]]
                    boundaries[start:stop][inside] = PIECE
                boundaries[start], previous = SENTENCE if number == previous else DOCUMENT, number
            yield found.ids, boundaries
        corpus._check_unchanged(entry)

    return TokenStore(entry, tokenizer.vocabulary_size, chunks())


def _spaced(numbered: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Puts back the space between a document's sentences, for a tokenizer whose tokens hold it."""
    document, earlier = -1, ""
    for number, sentence in numbered:
        is_spaced = number == document and not _UNSPACED_END.match(earlier[-1:])
        yield number, " " * is_spaced + sentence
        document, earlier = number, sentence


class _Group(NamedTuple):
    numbers: list[int]  # of each sentence's document
    sentences: list[str]


def _groups(numbered: Iterable[tuple[int, str]]) -> Iterator[_Group]:
    """Gathers enough sentences at a time for the tokenizer to use every core."""
    group, size = _Group([], []), 0
    for number, sentence in numbered:
        group.numbers.append(number)
        group.sentences.append(sentence)
        size += len(sentence) + 16  # an encoding takes room however short it is
        if size >= _CHUNK:
            yield group
            group, size = _Group([], []), 0
    if group.sentences:
        yield group


def _encode(groups: Iterable[_Group], cut: Callable[[list[str]], Flat]) -> Iterator[tuple[_Group, Flat]]:
    """Gives each group's tokens. `tokenizers` frees the interpreter, so the next is read as it works."""
    pending: collections.deque[tuple[_Group, Future[Flat]]] = collections.deque()
    with ThreadPoolExecutor(1) as thread:
        for group in groups:
            pending.append((group, thread.submit(cut, group.sentences)))
            if len(pending) > 2:
                done, rows = pending.popleft()
                yield done, rows.result()
        for done, rows in pending:
            yield done, rows.result()


def _inside_words(sentence: str, segmenter: Splitter) -> np.ndarray:
    """Marks each character that continues one of the segmenter's words."""
    inside = np.zeros(len(sentence) + 1, bool)  # a token of white space may stand at the very end
    added = int(sentence.startswith(" "))  # by `_spaced`
    for start, stop in locate(sentence[added:], segmenter, "whole_words"):
        inside[added + start + 1 : added + stop] = True
    return inside
