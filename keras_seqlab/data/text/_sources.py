"""Where a corpus's text comes from: files or an iterable. Each gives its sentences, and its identity."""

import codecs
import contextlib
import functools
import gzip
import hashlib
import io
import itertools
import json
import os
import re
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import keras
import numpy as np

from keras_seqlab._files import PathLike
from keras_seqlab.data import _checks
from keras_seqlab.data.text import _lines, _sentences, _tables
from keras_seqlab.data.text._cache import Arrays, ArrayWriter, Entry, digest
from keras_seqlab.data.text._sentences import Sentences

MAX_LINE = 100_000_000  # characters in a line of JSON, which is parsed whole

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_REMEDY = (
    "JSON Lines has one whole object on each line. Fix or remove this line, or pass `json_lines=False` if "
    "the file is plain text."
)
_CLOCK_TICK = 2  # seconds between time stamps on the coarsest file systems


class _Format(NamedTuple):
    gzipped: bool
    json_lines: bool
    table: bool


class Files:
    """Plain text, JSON Lines and tables, gzipped or not."""

    def __init__(
        self,
        source: PathLike | Iterable[PathLike],
        *,
        encoding: str,
        lines_are_documents: bool,
        json_lines: bool | None,
        field: str,
        table: bool | None,
        quoted: bool,
        language: str,
    ) -> None:
        try:
            "".encode(encoding)
        except (LookupError, TypeError):
            raise ValueError(f"Unknown `encoding`: {encoding!r}. Use a name such as 'utf-8'.") from None
        for name, value in ("json_lines", json_lines), ("table", table):
            if not isinstance(value, bool | None):
                raise TypeError(f"`{name}` must be True, False or None. Received: {value!r}.")
        if json_lines and table:
            raise ValueError("A file cannot be both JSON Lines and a table. Drop `json_lines` or `table`.")
        self._encoding, self._lines_are_documents = encoding, lines_are_documents
        self._field, self._quoted = _checks.label("field", field), bool(quoted)
        self._language = _language_code(language)

        several = isinstance(source, Iterable) and not isinstance(source, str | bytes)
        # Checked one by one, so that a stream of documents passed by mistake fails at its first item.
        self._roots = [_existing(path) for path in (source if several else [source])]  # type: ignore[union-attr]
        self._files = _find_files(self._roots)
        self.name = _checks.brief([str(root) for root in self._roots] if several else str(source))
        if not self._files:
            raise ValueError(f"The corpus {self.name} has no files, or only hidden ones. Pass a text file.")
        self._formats = {path: self._format(path, json_lines, table) for path in self._files}
        self._warn_of_idle_arguments()

    def read(self, verbose: bool) -> Sentences:
        sizes = [path.stat().st_size for path in self._files]
        total = sum(sizes) // 1000 + 1
        progress = keras.utils.Progbar(total, verbose=int(verbose), unit_name="kB")
        for path, before in zip(self._files, itertools.accumulate(sizes, initial=0), strict=False):
            with path.open("rb") as raw:
                for count, sentence in enumerate(self._read_file(path, raw)):
                    yield sentence
                    if verbose and not count % 256:
                        progress.update((before + raw.tell()) // 1000, finalize=False)
        progress.update(total)

    def identity(self, cache: Path) -> dict[str, Any]:
        """Everything that the sentences depend on, for the key of a cache entry."""
        for root in map(Path.resolve, self._roots):
            if cache.is_relative_to(root) and not any(
                p.startswith(".") for p in cache.relative_to(root).parts
            ):
                raise ValueError(
                    f"The cache '{cache}' is inside the corpus '{root}', and would be read as text. "
                    "Put it elsewhere, or start its name with a dot."
                )
        # Only a table's third item is listed, so that other files keep the keys that they always had.
        formats = [form[: 3 if form.table else 2] for form in map(self._formats.__getitem__, self._files)]
        return {
            "bytes": self._remembered_hash(cache).hex(),
            "formats": digest(formats),
            "encoding": codecs.lookup(self._encoding).name,
            "lines_are_documents": bool(self._lines_are_documents),
            "field": self._field,
            **({} if self._quoted else {"quoted": False}),
            **_language_key(self._language),
        }

    def _hash(self) -> bytes:
        whole = hashlib.sha256()
        for path in self._files:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.digest()

    def _remembered_hash(self, cache: Path) -> bytes:
        """Reads the files only if the file system shows that they may have changed since the last time."""
        now, stamps = time.time(), []
        for path in self._files:
            stat = path.stat()
            # A file that was written a moment ago can be written again without getting a new time stamp.
            if min(abs(now - stat.st_mtime), abs(now - stat.st_ctime)) <= _CLOCK_TICK:
                return self._hash()
            stamps.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
        entry = Entry(cache, "files", {"stamps": digest(stamps)})

        def write(sha256: ArrayWriter) -> None:
            sha256.extend(list(self._hash()))

        try:
            return entry.arrays(write, sha256="u1")["sha256"].tobytes()
        except OSError:  # a read-only cache may hold these tokens all the same
            return self._hash()

    def _format(self, path: Path, json_lines: bool | None, table: bool | None) -> _Format:
        name = path.name.lower()
        gzipped, name = name.endswith(".gz"), name.removesuffix(".gz")
        if json_lines is None:
            json_lines = not table and name.endswith(_JSON_SUFFIXES)
        if table is None and not json_lines and name.endswith(_TABLE_SUFFIXES):
            table = True
            if self._field == "text":  # a program that names no column may mean the file as prose
                with (
                    path.open("rb") as raw,
                    self._decoded(path, raw, _Format(gzipped, False, True)) as stream,
                ):
                    table = _tables.has_column(_whole_lines(stream, path, MAX_LINE), self._field)
            if not table:
                warnings.warn(
                    f"'{path}' has no column 'text', so all of it is read as plain text. Name the column "
                    "that holds the text with `Corpus(path, field=...)`, or pass `table=False`.",
                    stacklevel=4,
                )
        return _Format(gzipped, json_lines, bool(table))

    def _warn_of_idle_arguments(self) -> None:
        plain = [path for path, form in self._formats.items() if not (form.json_lines or form.table)]
        records = [path for path, form in self._formats.items() if form.json_lines or form.table]
        others = [path for path, form in self._formats.items() if not form.table]
        for name, given, files, kind, remedy in (
            ("field", self._field != "text", plain, "plain text", ", or pass `table` or `json_lines`"),
            ("lines_are_documents", self._lines_are_documents, records, "one document per record", ""),
            ("quoted", not self._quoted, others, "plain text or JSON Lines", ", or pass `table=True`"),
        ):
            if given and files:
                more = f" and {len(files) - 1} more" if files[1:] else ""
                warnings.warn(
                    f"`{name}` does not apply to '{files[0]}'{more}, read as {kind}. Leave it out{remedy}.",
                    stacklevel=4,
                )

    def _read_file(self, path: Path, raw: io.BufferedReader) -> Sentences:
        form = self._formats[path]
        with self._decoded(path, raw, form) as stream:
            if form.json_lines:
                for document in _json_documents(_whole_lines(stream, path, MAX_LINE), path, self._field):
                    yield from _sentences.of_document(document, self._language)
            elif form.table:
                lines = _whole_lines(stream, path, _tables.MAX_CELL)
                for cell in _tables.column(lines, path, self._field, quoted=self._quoted):
                    yield from _sentences.of_document(cell.encode(), self._language)
            else:
                yield from _sentences.of_plain_text(
                    stream, self._language, lines_are_documents=self._lines_are_documents
                )

    @contextlib.contextmanager
    def _decoded(self, path: Path, raw: io.BufferedReader, form: _Format) -> Iterator[TextIO]:
        # Bad bytes in records are let through, to be reported with the line that holds them.
        errors = "surrogateescape" if form.json_lines or form.table else "strict"
        stream = io.TextIOWrapper(gzip.GzipFile(fileobj=raw) if form.gzipped else raw, self._encoding, errors)
        try:
            with stream:
                if form.gzipped and not raw.peek(1):  # `gzip` takes a download that never began for no text
                    raise EOFError("it has no bytes")
                yield stream
        except UnicodeError as error:
            raise ValueError(
                f"'{path}' is not {self._encoding} text ({error}). Name its encoding, as in "
                "`Corpus(path, encoding='gb18030')`, 'cp1252' or 'utf-16'. If it is not plain "
                "text, or gzip named *.gz, leave it out of the corpus."
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(
                f"'{path}' is not a complete gzip file ({error}). Download it again, or remove '.gz' "
                "from its name if it is plain text."
            ) from None


class Texts:
    """Documents from an iterable, which is read once, into a temporary file."""

    def __init__(
        self, documents: Iterable[Any], *, field: str, fingerprint: str | None, language: str
    ) -> None:
        if isinstance(documents, Mapping) or hasattr(documents, "columns"):
            raise TypeError(
                f"`documents` must be a list of strings or records. Received a {type(documents).__name__}, "
                "which would yield its keys. Pass one split or column, as in `documents['train']`."
            )
        self._unread: Iterable[Any] | None = _checks.iterable("documents", documents)
        self._field = _checks.label("field", field)
        self._fingerprint, self._language = fingerprint, _language_code(language)
        if fingerprint is None:
            self.name = f"of {len(self._copy['edges']) - 1} strings"
        else:
            self.name = _checks.brief(_checks.label("fingerprint", fingerprint))

    def read(self, verbose: bool) -> Sentences:
        utf8, edges = self._copy["utf8"], self._copy["edges"]
        progress = keras.utils.Progbar(len(edges) - 1, verbose=int(verbose), unit_name="document")
        for done, (start, stop) in enumerate(itertools.pairwise(edges), start=1):
            yield from _sentences.of_document(utf8[start:stop].tobytes(), self._language)
            progress.update(done)

    def identity(self, cache: Path) -> dict[str, Any]:
        """Everything that the sentences depend on, for the key of a cache entry."""
        if self._fingerprint is not None:
            return {"fingerprint": self._fingerprint, "field": self._field} | _language_key(self._language)
        return self._hashes | _language_key(self._language)

    @functools.cached_property
    def _hashes(self) -> dict[str, str]:
        return {name: hashlib.sha256(array.data).hexdigest() for name, array in self._copy.items()}

    @functools.cached_property
    def _copy(self) -> Arrays:
        documents, self._unread = self._unread, None
        if documents is None:  # going on would drop the documents before the failure
            raise RuntimeError(f"Reading the corpus {self.name} failed earlier. Create a new `Corpus`.")

        def write(utf8: ArrayWriter, edges: ArrayWriter) -> None:
            edges.extend(0)
            for index, document in enumerate(documents):
                utf8.extend(np.frombuffer(_utf8(document, self._field, f"`documents[{index}]`"), np.uint8))
                edges.extend(utf8.size)
            if edges.size == 1:
                raise ValueError("`documents` is empty. If it is a generator, it may be used up.")

        return Entry().arrays(write, utf8="u1", edges="<i8")


def _language_code(language: Any) -> str:
    if not isinstance(language, str) or not re.fullmatch("[a-z]{2,3}", language):
        raise ValueError(
            f"`language` must be a code such as 'de' or 'th'. Received: {_checks.brief(language)}."
        )
    if language not in _sentences.LANGUAGES.split():
        warnings.warn(
            f"`language` {language!r} has no rules for splitting sentences, so those of another language "
            f"are used. Pass one of these codes: {_sentences.LANGUAGES}.",
            stacklevel=4,
        )
    return language


def _language_key(language: str) -> dict[str, str]:
    return {} if language == "en" else {"language": language}


def _whole_lines(stream: TextIO, path: Path, limit: int) -> Iterator[str]:
    remedy = "Put one document on each line, or save this document as plain text, which has no limit."
    for number, line in enumerate(_lines.bounded(stream, path, limit, remedy), start=1):
        try:
            yield line if line.isascii() else _lines.unmarked(line)  # which is slow on short lines
        except UnicodeEncodeError as error:  # bytes that "surrogateescape" let through
            raise UnicodeError(f"see line {number}, column {error.start + 1}") from None


def _json_documents(lines: Iterable[str], path: Path, field: str) -> Iterator[bytes]:
    for number, line in enumerate(lines, start=1):
        where = f"'{path}', line {number}"
        if not (line := line.rstrip()):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(
                f"{where} is not JSON ({cause}): {_checks.brief(line)}. {_JSON_REMEDY}"
            ) from None
        if not isinstance(record, dict | str):
            raise ValueError(f"{where} is not a JSON object: {_checks.brief(line)}. {_JSON_REMEDY}")
        try:
            yield _utf8(record, field, where)
        except TypeError as error:  # in a file, a wrong type is a wrong value
            raise ValueError(str(error)) from None


def _utf8(document: Any, field: str, where: str) -> bytes:
    """The text of a string, or of a record that has one in `field`."""
    if isinstance(document, Mapping):
        if field not in document:
            raise ValueError(
                f"{where} has no field {field!r}, only {_checks.brief(list(document))}. "
                "Name the one that holds the text with `field=`."
            )
        document, where = document[field], f"{where}, field {field!r}"
    return _checks.utf8(where, document)


def _existing(source: object) -> Path:
    remedy = "For documents in memory or in a stream, use `Corpus.from_texts(documents)`."
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"A corpus must be a path or a list of paths. Received: {_checks.brief(source)}. {remedy}"
        )
    name = os.path.expanduser(source)  # noqa: PTH111
    # `Path` would read "" as the working directory, and raise on a text too long to be a name.
    if not os.path.exists(name):  # noqa: PTH110
        raise FileNotFoundError(f"No file or folder is named {_checks.brief(name)}. Check the path. {remedy}")
    return Path(name).absolute()


def _find_files(roots: list[Path]) -> list[Path]:
    """Each file under one name, its own rather than a link's. A name that is listed twice counts twice."""
    folders: dict[object, Path] = {}

    def walk(path: Path) -> Iterator[Path]:
        if path.is_file():
            yield path
        elif not _existing(path).is_dir():  # a link may lead nowhere
            raise ValueError(
                f"'{path}' is a pipe or a device, but a corpus is read more than once. Save it to a file."
            )
        elif folders.setdefault(_inode(path), path) == path:
            for entry in sorted(path.iterdir(), key=lambda entry: entry.name):
                if not entry.name.startswith("."):
                    yield from walk(entry)

    files = [file for root in roots for file in walk(root)]
    names: dict[object, Path] = {}
    for file in sorted(files, key=Path.is_symlink):
        names.setdefault(_inode(file), file)
    kept = set(names.values())
    return [file for file in files if file in kept]


def _inode(path: Path) -> object:
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()  # some drives give only 0
