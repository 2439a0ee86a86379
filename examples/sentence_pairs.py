"""Reads sentences and their translations from two aligned files, or from two columns of one."""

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
QUOTED = re.compile(r'"[^"]*(""[^"]*)+"')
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
    rows = [(number, [*map(tidy, cells)]) for number, cells in records(path, args.encoding)]
    rows = [(number, cells) for number, cells in rows if any(cells)]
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


def records(path: Path, encoding: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line."""
    text = read_text(path, encoding)
    if not path.name.lower().removesuffix(".gz").endswith(".csv"):
        # Spreadsheets quote whole cells and double the marks inside. Any other quotation mark is text.
        for number, line in enumerate(text.split("\n"), start=1):
            cells = line.split("\t")
            yield (
                number,
                [cell[1:-1].replace('""', '"') if QUOTED.fullmatch(cell) else cell for cell in cells],
            )
        return
    top = [line for line in text[:100_000].split("\n")[:100] if line.strip()]
    # Sentences hold commas too, so the separator is the one that most lines have.
    separator = max("\t;|,", key=lambda mark: sum(mark in re.sub('"[^"]*"', "", line) for line in top))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        sys.exit(f"{path}, line {reader.line_num}: {error}. Quote whole cells, and double inner quotes.")
