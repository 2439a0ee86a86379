"""One column of a CSV or TSV file, a record at a time."""

import contextlib
import csv
import itertools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_seqlab.data import _checks

MAX_CELL = 10_000_000  # characters, and as many in a line
TOP_LINES, TOP_CHARACTERS = 50, 1_000_000  # in which the header is looked for

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas are text


class _Header(NamedTuple):
    line: int
    delimiter: str
    titles: list[str]


def has_column(lines: Iterable[str], field: str) -> bool:
    return bool(_headers(_top(lines), field))


def column(lines: Iterator[str], path: Path, field: str, *, quoted: bool) -> Iterator[str]:
    """Each record's cell under the title `field`."""
    top = _top(lines)
    if not (found := _headers(top, field)):
        if not any(map(str.strip, top)) and not any(map(str.strip, lines)):
            return
        raise ValueError(
            f"'{path}' has no column {field!r}. It begins {_checks.brief(''.join(top[:3]))}. Name the column "
            "that holds the text with `field=`, or pass `table=False` if the file is plain text."
        )
    header, wider = found[0], [other for other in found if len(other.titles) > 1]
    if len(header.titles) == 1 and wider:  # a title above a table, or a lone column whose text has commas
        header = header if field in header.titles else wider[0]
        warnings.warn(
            f"'{path}': lines {found[0].line} and {wider[0].line} name {field!r}, and line {header.line} "
            "is read as the header. Remove the first if it is a title, or else put quotes around the second.",
            stacklevel=2,
        )
    places = [place for place, title in enumerate(header.titles) if title == field] or [
        place for place, title in enumerate(header.titles) if title.casefold() == field.strip().casefold()
    ]
    if len(places) > 1:
        raise ValueError(f"'{path}' has several columns named {field!r}. Rename the others.")
    rows = _reader(
        itertools.chain(top[header.line :], lines),
        header.delimiter,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line, width, doubted = header.line + 1, len(header.titles), False
    try:
        for row in rows:
            if (cells := _trimmed(row)) and cells != header.titles:  # joined files repeat the header
                if len(cells) > width or len(row) <= places[0]:
                    raise ValueError(
                        f"'{path}', line {line}: expected {width} cells but found {len(row)}, "
                        f"{_checks.brief(row)}. Put quotes around each cell that holds a line break or "
                        f"{header.delimiter!r}, or remove the line."
                    )
                swallowed = header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row)
                if (swallowed or len(row) < width) and not doubted:
                    doubted = True
                    warnings.warn(
                        f"'{path}', line {line}: {_checks.brief(row)} may not be one whole record of {width} "
                        "cells. Put quotes around each cell that holds a line break, or pass `quoted=False` "
                        "if the quotes are part of the text.",
                        stacklevel=2,
                    )
                yield row[places[0]]
            line = header.line + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"'{path}', line {line}: {error}. Quote whole cells of up to {MAX_CELL:,} characters, and double "
            "their inner quotes. If the quotes are part of the text, as in many TSV files, pass "
            "`quoted=False`."
        ) from None


def _top(lines: Iterable[str]) -> list[str]:
    top = []
    for line in itertools.islice(lines, TOP_LINES):
        top.append(line)
        if sum(map(len, top)) > TOP_CHARACTERS:
            break
    return top


def _headers(top: list[str], field: str) -> list[_Header]:
    """The rows that name `field`, from the top, and on one line the widest first."""
    found = []
    for delimiter in _DELIMITERS:
        rows, above = _reader((line[:TOP_CHARACTERS] for line in top), delimiter), 0
        with contextlib.suppress(csv.Error):  # a cell over the limit is no title
            for row in rows:
                titles = _trimmed(row)
                # Under a row as full as itself it is a record, in which some cell happens to be that word.
                if field.strip().casefold() in map(str.casefold, titles) and above < max(len(titles), 2):
                    header = _Header(rows.line_num, delimiter if len(row) > 1 else _NO_DELIMITER, titles)
                    found.append(((rows.line_num, -len(titles), -len(row)), header))
                above = len(set(titles) - {""})  # titles of groups of columns repeat, or leave gaps
    return [header for _, header in sorted(found)]


def _reader(lines: Iterable[str], delimiter: str, **options: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))  # it is the whole program's, so never lowered
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **options)


def _trimmed(row: list[str]) -> list[str]:
    """The cells without their padding, and without the empty ones that spreadsheets add at the end."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
