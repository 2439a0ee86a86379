"""Reads sentences and their translations from two aligned files, or from two columns of one.

This is not a script. translate.py imports it to read its data.
"""

import argparse
import csv
import gzip
import io
import re
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

MAX_FILE = 1_000_000_000  # characters
QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
Pair = tuple[str, str]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--columns", type=int, nargs=2, help="a table's source and target, counted from 1")
    parser.add_argument("--header", action="store_true", help="a table's first line names its columns")
    parser.add_argument("--encoding", default="utf-8-sig")


def read(paths: list[Path], args: argparse.Namespace) -> list[Pair]:
    """Every pair but those that are blank on both sides."""
    if len(paths) > 2:
        sys.exit(f"Give two aligned files, or one with two columns, not {len(paths)} files.")
    found = aligned(*paths, args.encoding) if paths[1:] else table(paths[0], args)
    if not (pairs := [pair for pair in found if any(pair)]):
        sys.exit(f"{paths[0]} has no sentences.")
    return pairs


def read_text(path: Path, encoding: str) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as file:
            text = file.read(MAX_FILE + 1)
    except (OSError, EOFError, UnicodeError, LookupError, zlib.error) as error:
        sys.exit(f"Cannot read {path}: {error}. Check the file and --encoding.")
    if len(text) > MAX_FILE:
        sys.exit(f"{path} has over {MAX_FILE:,} characters, the limit. Pass a part of it.")
    if "\0" in text:
        sys.exit(f"{path} holds NUL bytes, as UTF-16 and binary files do. Check the file and --encoding.")
    return text.replace("\ufeff", "")  # joined files have a byte-order mark on later lines too


def tidy(sentence: str) -> str:
    return " ".join(unicodedata.normalize("NFC", sentence).split())


def lines(path: Path, encoding: str) -> list[str]:
    """Not by `splitlines`, which also breaks at characters that may stand inside a sentence."""
    return [tidy(line) for line in io.StringIO(read_text(path, encoding))]


def aligned(first: Path, second: Path, encoding: str) -> Iterator[Pair]:
    sources, targets = lines(first, encoding), lines(second, encoding)
    if any(sources[len(targets) :] + targets[len(sources) :]):  # blank lines at the end do no harm
        sys.exit(
            f"{first} has {len(sources):,} lines and {second} has {len(targets):,}. Each line of one must "
            "translate the same line of the other."
        )
    return zip(sources, targets, strict=False)


def table(path: Path, args: argparse.Namespace) -> Iterator[Pair]:
    text, is_csv = read_text(path, args.encoding), path.name.lower().endswith((".csv", ".csv.gz"))
    records = comma_separated(text, path) if is_csv else tab_separated(text)
    rows = [(number, [*map(tidy, cells)]) for number, cells in records]
    rows = [(number, cells) for number, cells in rows if any(cells)]
    if args.header:  # a title may stand above it
        rows = rows[next((at for at, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1), 0) :]
    header = rows[0][1] if args.header and rows else None
    columns = args.columns or [1, 2]
    for number, cells in rows:
        is_short = not all(0 < column <= len(cells) for column in columns)
        if is_short or (any(cells[2:]) and not args.columns):
            sys.exit(
                f"{path}, line {number} is not a source and a target: {str(cells)[:200]}. Put a tab between "
                "them, or name the file *.csv for commas. Among more columns, choose two with --columns."
            )
        if cells != header:  # joined files repeat it
            yield cells[columns[0] - 1], cells[columns[1] - 1]


def tab_separated(text: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line. Quotation marks are text, unless all are a spreadsheet's."""
    rows = [line.split("\t") for line in text.split("\n")]
    if all(QUOTED.fullmatch(cell.strip()) for cells in rows for cell in cells if '"' in cell):
        rows = [[cell.strip()[1:-1].replace('""', '"') if '"' in cell else cell for cell in c] for c in rows]
    return enumerate(rows, start=1)


def comma_separated(text: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    top = [line for line in text[:100_000].split("\n")[:100] if line.strip()]
    # Sentences hold commas too, so the separator is the one that most lines have.
    separator = max("\t;|,", key=lambda mark: sum(mark in re.sub('"[^"]*"', "", line) for line in top))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        sys.exit(f"{path}, line {reader.line_num}: {error}. Quote whole cells, and double inner quotes.")
