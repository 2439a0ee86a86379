"""Reads one column of numbers from a CSV file, for `forecast.py`."""

import contextlib
import csv
import io
import re
import unicodedata
from datetime import datetime
from pathlib import Path

Row = tuple[int, list[str]]  # the line's number and its cells


def read_series(path: Path, column: str, decimal: str | None = None, encoding: str = "utf-8") -> list[float]:
    """The values under `column`, oldest first: by date if a column holds ISO dates, else in the file's order.

    Raises a ValueError that names the line of anything it would have to guess.
    """
    separator, header, rows = _table(path.read_text(encoding).removeprefix("\ufeff"), column)
    if not rows:
        raise ValueError(f"There are no rows under the header {column!r}.")
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(
                f"Line {line} has more cells than the header. Quote values that hold {separator!r}."
            )
        cells += [""] * (len(header) - len(cells))
    (line, last), (_, first) = rows[-1], rows[0]
    if any(re.match(r"(grand )?(total|sum)\b", cell, re.I) for cell in set(last) - set(first)):
        raise ValueError(f"Line {line} looks like a total, not a step of the series. Remove it.")

    index = header.index(_plain(column).casefold())
    # In a file that commas separate, a point is the decimal mark.
    return _numbers(
        {line: cells[index] for line, cells in _oldest_first(rows, len(header))},
        decimal or ("." if separator == "," else ".,"),
    )


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()


def _table(text: str, column: str) -> tuple[str, list[str], list[Row]]:
    """The separator that shows `column` in the widest header, that header, and the rows below it."""
    tables = []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, [_plain(cell) for cell in cells]) for cells in reader]
        rows = [(line, cells) for line, cells in rows if any(cells)]
        for top, (_, cells) in enumerate(rows):
            header = [cell.casefold() for cell in cells]
            if _plain(column).casefold() in header:
                tables.append((separator, header, rows[top + 1 :]))
    if not tables:
        raise ValueError(f"No column is named {column!r}. The file begins {text[:80]!r}.")
    # A lone column has no separator, and its commas belong to the numbers.
    table = max(tables, key=lambda table: (len(table[1]), table[0] == ";"))
    if table[1].count(_plain(column).casefold()) > 1:
        raise ValueError(f"Several columns are named {column!r}. Rename the others.")
    return table


def _oldest_first(rows: list[Row], columns: int) -> list[Row]:
    for index in range(columns):
        if all(re.match(r"\d{4}[-/]\d\d([-/]\d\d|$)", cells[index]) for _, cells in rows):
            # Rows of one date, and times in other forms than ISO's, follow the direction of the days.
            rows = rows[:: -1 if rows[0][1][index][:10] > rows[-1][1][index][:10] else 1]
            with contextlib.suppress(ValueError, TypeError):
                return sorted(rows, key=lambda row: datetime.fromisoformat(row[1][index].replace("/", "-")))
            return sorted(rows, key=lambda row: row[1][index][:10])
    return rows


def _numbers(cells: dict[int, str], decimal_marks: str) -> list[float]:
    readings, failures = [], []
    for mark in decimal_marks:
        group = "[ '" + ("," if mark == "." else ".") + "]"
        number = rf"[-+]?(([1-9]\d{{0,2}}({group}\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
        if bad := [line for line, cell in cells.items() if not re.fullmatch(number, cell)]:
            failures.append((len(bad), bad[0]))
        else:
            readings.append([float(re.sub(group, "", cell).replace(mark, ".")) for cell in cells.values()])
    if not readings:
        _, line = min(failures)
        if not cells[line]:
            raise ValueError(f"Line {line} has no value. Fill the gap, or remove the line.")
        raise ValueError(
            f"Line {line} holds {cells[line]!r}, where a number such as -1234.5 belongs. Correct it, or name "
            "the decimal mark with --decimal."
        )
    for (line, cell), one, other in zip(cells.items(), readings[0], readings[-1], strict=True):
        if one != other:
            raise ValueError(f"Line {line} holds {cell!r}: is that {one:g} or {other:g}? Pass --decimal.")
    return readings[0]
