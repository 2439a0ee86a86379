"""Reading text as a stream of documents and sentences."""

import gzip
import io
import itertools
import operator
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self, TextIO

import keras
import sentencex

from keras_seqlab._files import PathLike
from keras_seqlab.data import _checks

# Longer lines are read in parts. This bounds memory, and the splitter's time, which is quadratic on Chinese.
_READ_LIMIT = 8192


class Corpus:
    """Documents made of sentences, read afresh on each pass so that none has to fit in memory.

    A blank line or the end of a file ends a document. A sentence ends at a line break, or where the
    sentence splitter says. Iterating yields each document as a list of sentences.

    Args:
        source: A file, a folder (read recursively in order of name, without hidden entries), or a list
            of them. Files named `*.gz` are decompressed.
        encoding: The files' text encoding.
        lines_are_documents: Whether each line is a document of its own, as in a file of short posts.

    Example:
        >>> list(ksl.data.Corpus.from_texts(["It rains. We stay in.", "下雨了。我们回家。"]))
        [['It rains.', 'We stay in.'], ['下雨了。', '我们回家。']]
    """

    def __init__(
        self,
        source: PathLike | Iterable[PathLike],
        *,
        encoding: str = "utf-8",
        lines_are_documents: bool = False,
    ) -> None:
        try:
            "".encode(encoding)
        except (LookupError, TypeError):
            raise ValueError(f"Unknown `encoding`: {encoding!r}. Use a name such as 'utf-8'.") from None
        several = isinstance(source, Iterable) and not isinstance(source, str | bytes)
        paths = list(source) if several else [source]  # type: ignore[arg-type]
        self._files = [file for path in paths for file in _find_files(path)]
        self._texts: list[str] = []
        self._encoding = encoding
        self._lines_are_documents = lines_are_documents
        self._name = _checks.brief([str(path) for path in paths] if several else str(source))
        if not self._files:
            raise ValueError(f"The corpus {self._name} has no files, hidden ones aside. Pass a text file.")

    @classmethod
    def from_texts(cls, documents: Iterable[str]) -> Self:
        """Makes a corpus of strings in memory. Each string is one document, even if it has blank lines."""
        corpus = cls.__new__(cls)
        corpus._files = []
        corpus._texts = _checks.strings("documents", documents)
        corpus._name = f"of {len(corpus._texts)} strings"
        return corpus

    def __repr__(self) -> str:
        return f"<Corpus {self._name}>"

    def __iter__(self) -> Iterator[list[str]]:
        for _, numbered in itertools.groupby(self.sentences(), key=operator.itemgetter(0)):
            yield [sentence for _, sentence in numbered]

    def sentences(self, *, verbose: bool = False) -> Iterator[tuple[int, str]]:
        """Yields `(document number, sentence)`, holding not even one document in memory."""
        document, ended = -1, True
        for sentence in self._read_files(verbose) if self._files else self._read_texts(verbose):
            if sentence is None:
                ended = True
            else:
                document += ended
                ended = False
                yield document, sentence
        if document < 0:
            raise ValueError(f"The corpus {self._name} is empty or blank. Pass one that holds text.")

    def _read_texts(self, verbose: bool) -> Iterator[str | None]:
        """Yields sentences, and None where a document ends."""
        progress = keras.utils.Progbar(len(self._texts), verbose=int(verbose), unit_name="document")
        for done, text in enumerate(self._texts, start=1):
            for line in _lines(io.StringIO(text, newline=None)):
                yield from _split_sentences(line)
            yield None
            progress.update(done)

    def _read_files(self, verbose: bool) -> Iterator[str | None]:
        """Yields sentences, and None where a document ends."""
        sizes = [path.stat().st_size for path in self._files]
        total = sum(sizes) // 1000 + 1
        progress = keras.utils.Progbar(total, verbose=int(verbose), unit_name="kB")
        for path, before in zip(self._files, itertools.accumulate(sizes, initial=0), strict=False):
            with path.open("rb") as raw:
                binary = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
                try:
                    with io.TextIOWrapper(binary, encoding=self._encoding) as stream:
                        for sentence in self._read_stream(stream):
                            yield sentence
                            if verbose:
                                progress.update((before + raw.tell()) // 1000, finalize=False)
                except UnicodeError as error:
                    raise ValueError(
                        f"'{path}' is not {self._encoding} text ({error}). Name its encoding, as in "
                        "`Corpus(path, encoding='gb18030')`, 'cp1252' or 'utf-16'. If it is not plain "
                        "text, or gzip named *.gz, leave it out of the corpus."
                    ) from None
                except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                    raise ValueError(
                        f"'{path}' is not a whole gzip file ({error}). Fetch it again, or drop '.gz' "
                        "from its name if it is plain text."
                    ) from None
            yield None
        progress.update(total)

    def _read_stream(self, stream: TextIO) -> Iterator[str | None]:
        for line in _lines(stream):
            blank = True
            for sentence in _split_sentences(line):
                if "\0" in sentence:
                    raise UnicodeError("it holds NUL bytes, as UTF-16 and binary files do")
                blank = False
                yield sentence
            if blank or self._lines_are_documents:
                yield None


CorpusLike = Corpus | PathLike | Iterable[PathLike]


def as_corpus(source: CorpusLike) -> Corpus:
    return source if isinstance(source, Corpus) else Corpus(source)


def _find_files(source: object) -> Iterator[Path]:
    remedy = "For text held in memory, use `Corpus.from_texts(documents)`."
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A corpus is made of paths. Received: {_checks.brief(source)}. {remedy}")
    name = os.path.expanduser(source)  # noqa: PTH111
    # `Path` would read "" as the working directory, and raise on a text too long to be a name.
    if not os.path.exists(name):  # noqa: PTH110
        raise FileNotFoundError(f"No file or folder is named {_checks.brief(name)}. Check the path. {remedy}")
    path = Path(name).absolute()
    if path.is_dir():
        for entry in sorted(path.iterdir(), key=lambda entry: entry.name):
            if not entry.name.startswith("."):
                yield from _find_files(entry)
    elif path.is_file():
        yield path
    else:
        raise ValueError(f"'{name}' is a pipe or a device, and a corpus is read twice. Save it to a file.")


def _lines(stream: TextIO) -> Iterator[Iterator[str]]:
    """Yields each line as an iterator over its parts, to be used up before the next line."""

    def parts(part: str) -> Iterator[str]:
        # Files that were joined together have byte-order marks on later lines too.
        yield part.lstrip("\ufeff")
        while not part.endswith("\n") and (part := stream.readline(_READ_LIMIT)):
            yield part

    while first := stream.readline(_READ_LIMIT):
        yield parts(first)


def _split_sentences(line: Iterable[str]) -> Iterator[str]:
    pending = ""  # the last sentence of a part may go on in the next part
    for part in line:
        if len(pending) > _READ_LIMIT:  # text with no punctuation: break it between words
            cut = pending.rfind(" ") + 1 or len(pending)
            yield from filter(None, [pending[:cut].strip()])
            pending = pending[cut:]
        text, pending = pending + part, ""
        for sentence in sentencex.segment("en", text):
            if pending.strip() and not _is_glued(pending, sentence):
                yield pending.strip()
                pending = ""
            pending += sentence
    if pending.strip():
        yield pending.strip()


def _is_glued(left: str, right: str) -> bool:
    """Whether a break falls inside a run of ASCII, as in "3 @.@ 5" or "page?Id=1", where no sentence ends."""
    seam = left[-1:] + right[:1]
    return seam.isascii() and not any(character.isspace() for character in seam)
