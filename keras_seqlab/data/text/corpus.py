"""Reading text as a stream of documents and sentences."""

import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from keras_seqlab._files import PathLike
from keras_seqlab.data import _checks
from keras_seqlab.data.text._cache import Entry
from keras_seqlab.data.text._sources import Files, Texts


class Corpus:
    """A collection of documents, read from its files on each pass so that it need not fit in memory.

    Iterating over a corpus yields each document as a list of sentences. It reads three formats.

    - **Plain text.** A blank line or the end of a file ends a document. The kind of line ending, byte-order
      marks, extra blank lines and spaces on blank lines make no difference.
    - **JSON Lines.** Each line is one document, and holds either a string or an object with a string under
      `field`. Anything else raises an error that names the file and the line.
    - **Tables** (CSV or TSV). Each record is one document. Commas, semicolons, tabs or vertical bars may
      separate the cells. The header is the first row that names `field`, and must be within the first 50
      lines and the first million characters. If that row has one cell and a wider row below it also names
      `field`, a warning says which was used. A title above the header, empty rows and repeated headers are
      skipped. Reading a table raises `csv.field_size_limit` to 10,000,000 for the whole program.

    A sentence ends at a line break, or where the `sentencex` library finds its end, but never inside a run
    of ASCII characters such as a URL. Text that goes on for more than 8,192 characters without the end of a
    sentence may be broken at a space.

    An argument that does not apply to the format of a file causes a warning.

    Args:
        source: A file, a folder, or a list of them. A folder is read recursively in order of name, without
            its hidden entries. Files named `*.gz` are decompressed. A file is read only once, even if links
            point to it.
        encoding: The text encoding of the files.
        lines_are_documents: Whether each line of plain text is a document, as in a file of short posts.
        json_lines: Whether the files are JSON Lines. By default, those named `*.jsonl`, `*.ndjson` or
            `*.json` are, with or without `.gz`.
        field: The key of the text in each JSON object, or the name of its column in a table, in any letter
            case. A missing column raises an error, except that a file without the default column, `text`,
            is read as plain text with a warning.
        table: Whether the files are tables with a header. By default, those named `*.csv` or `*.tsv` are,
            with or without `.gz`.
        quoted: Whether quotes may enclose the cells of a table, as in CSV. Pass False if quotes are part of
            the text, as in many TSV files.
        language: The code of the language whose rules decide where a sentence ends. The default rules are
            English, and also know the punctuation of Chinese, Japanese, Korean, Hindi and Arabic. "de" knows
            German ordinals and abbreviations, and "ja" keeps a quotation with its verb. "th" ends a sentence
            at each space between Thai words, although such a space may only end a clause. A code without
            rules of its own, such as "jp" or "deu", causes a warning that lists the supported codes.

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
        json_lines: bool | None = None,
        field: str = "text",
        table: bool | None = None,
        quoted: bool = True,
        language: str = "en",
    ) -> None:
        self._source: Files | Texts = Files(
            source,
            encoding=encoding,
            lines_are_documents=lines_are_documents,
            json_lines=json_lines,
            field=field,
            table=table,
            quoted=quoted,
            language=language,
        )

    @classmethod
    def from_texts(
        cls,
        documents: Iterable[str | Mapping[str, Any]],
        *,
        field: str = "text",
        fingerprint: str | None = None,
        language: str = "en",
    ) -> Self:
        """Makes a corpus from any iterable, such as a list, a generator or a Hugging Face dataset.

        The iterable is read once and copied to a temporary file under `TMPDIR`, so only one document at a
        time has to fit in memory. The file is deleted with the corpus.

        Args:
            documents: Strings, or dictionaries that hold a string. Each is one document, even if it has
                blank lines. Anything else raises an error that names the item.
            field: The key of the text in each dictionary.
            fingerprint: A name for exactly these documents, such as "wiki-2024-06". Without it, every run
                reads and hashes the documents to find them in a cache. With it, a cache trusts the name,
                and later runs do not read them at all. So change the name whenever the documents change.
            language: As for `Corpus`.
        """
        corpus = cls.__new__(cls)
        corpus._source = Texts(documents, field=field, fingerprint=fingerprint, language=language)
        return corpus

    def __repr__(self) -> str:
        return f"<Corpus {self._source.name}>"

    def __iter__(self) -> Iterator[list[str]]:
        for _, numbered in itertools.groupby(self.sentences(), key=operator.itemgetter(0)):
            yield [sentence for _, sentence in numbered]

    def sentences(self, *, verbose: bool = False) -> Iterator[tuple[int, str]]:
        """Yields `(document number, sentence)`, without holding a whole plain-text document in memory."""
        document, ended = -1, True
        for sentence in self._source.read(verbose):
            if sentence is None:
                ended = True
            else:
                document += ended
                ended = False
                yield document, sentence
        if document < 0:
            raise ValueError(f"The corpus {self._source.name} is empty or blank. Pass one that holds text.")

    def _entry(self, cache: PathLike | None, kind: str, *, verbose: bool, **recipe: Any) -> Entry:
        """The entry in `cache` for the arrays that `recipe` computes from this text."""
        if cache is None:
            return Entry()
        if not isinstance(cache, str | os.PathLike) or cache == "":
            raise TypeError(f"`cache` must be a folder's path, or None. Received: {_checks.brief(cache)}.")
        folder = Path(cache).expanduser().resolve()
        if folder.is_file():
            raise NotADirectoryError(f"`cache` must be a folder, but '{folder}' is a file.")
        return Entry(folder, kind, {"text": self._source.identity(folder), **recipe}, verbose)

    def _check_unchanged(self, entry: Entry) -> None:
        """Call after reading, so that a new text is never kept under the key of the old."""
        if entry.cache is not None and self._source.identity(entry.cache) != entry.recipe["text"]:
            raise RuntimeError(
                f"The corpus {self._source.name} changed while it was read. Start again once it is complete."
            )


CorpusLike = Corpus | PathLike | Iterable[PathLike]


def as_corpus(source: CorpusLike) -> Corpus:
    return source if isinstance(source, Corpus) else Corpus(source)
