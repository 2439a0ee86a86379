"""Reads columns of numbers from a CSV file, for `forecast.py`."""

import csv
import io
import math
import re
import statistics
import unicodedata
import warnings
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np

Row = tuple[int, list[str]]  # the line's number and its cells

MAX_FILE = 1_000_000_000  # bytes
# How `strptime` would read a date once its words and numbers stand between single spaces.
DAYS = ["%Y %m %d", "%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y", "%y %m %d", "%Y %m", "%m %Y"]
DAYS += [form.replace("%m", name) for form in [*DAYS, "%m %y"] for name in ("%b", "%B")]
CLOCK = re.compile(r"[ T,]+(\d\d?:\d\d.*|\d\d? ?[ap]m.*)", re.I)
CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p", "%I%p"]
GAP = re.compile(r"|#?n/?a|nan|null|none|[-?.]", re.I)  # how people and programs write a missing value
YEAR_FIRST = re.compile(r"(1[6-9]|20)\d\d(\d\d){0,5}(\.\d+)?")  # 2024, or 20240315
DATE_TITLE = re.compile(r"\b(date|datetime|datum|timestamp|time|year|month|quarter|week|day|period)\b")


def read_columns(
    path: Path,
    columns: list[str],
    decimal: str | None = None,
    encoding: str = "utf-8",
    date_format: str | None = None,
    gaps: bool = True,
) -> list[list[float]]:
    """The values under each column, oldest first: by date if a column holds dates, else in the file's order.

    With `gaps`, a missing value is NaN, and so is a step that regular dates leave out. Raises a ValueError
    that names the line of anything that is ambiguous.
    """
    if path.stat().st_size > MAX_FILE:
        raise ValueError(f"The file has over {MAX_FILE:,} bytes, the limit. Keep only the columns needed.")
    separator, header, rows = _table(path.read_text(encoding).encode().decode("utf-8-sig"), columns[0])
    if not rows:
        raise ValueError(f"There are no rows under the header {columns[0]!r}.")
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(
                f"Line {line} has more cells than the header. Quote values that hold {separator!r}."
            )
        cells += [""] * (len(header) - len(cells))
    (line, last), (_, first) = rows[-1], rows[0]
    if any(re.match(r"(grand )?(total|sum)\b", cell, re.I) for cell in set(last) - set(first)):
        raise ValueError(f"Line {line} looks like a total, not a step of the series. Remove it.")

    indices = [_index(header, column) for column in columns]
    if gaps and len(header) == 1 and len({after[0] - before[0] for before, after in pairwise(rows)}) > 1:
        warnings.warn("The empty lines between the values are skipped. Write NA for a gap.", stacklevel=2)
    rows, readings = _oldest_first(rows, header, indices, date_format)
    steps = _steps(readings, len(rows)) if gaps else range(len(rows))
    table = []
    for index in indices:
        given = {line: cells[index] for line, cells in rows if not (gaps and GAP.fullmatch(cells[index]))}
        # In a file that commas separate, a point is the decimal mark.
        values = dict(
            zip(given, _numbers(given, decimal or ("." if separator == "," else ".,")), strict=True)
        )
        lines = {step: line for step, (line, _) in zip(steps, rows, strict=True)}
        table.append([values.get(lines.get(step), math.nan) for step in range(steps[-1] + 1)])
    return table


def read_series(path: Path, column: str, *options: str | None, **named: str | None) -> list[float]:
    """One column, which may have no gap."""
    return read_columns(path, [column], *options, **named, gaps=False)[0]


def _index(header: list[str], column: str) -> int:
    title = _plain(column).casefold()
    if title not in header:
        raise ValueError(f"No column is named {column!r}. The header has {header}.")
    if header.count(title) > 1:
        raise ValueError(f"Several columns are named {column!r}. Rename the others.")
    return header.index(title)


def _steps(readings: list[list[datetime]], count: int) -> list[int]:
    """Each row's step, by the reading of the dates that leaves the fewest out. Other rows just count up."""
    found = []
    for moments in readings if count > 2 else []:
        spans = [(after - before).total_seconds() / 86400 for before, after in pairwise(moments)]
        if min(spans) == 1 and all(moment.weekday() < 5 for moment in moments):
            spans = [np.busday_count(before.date(), after.date()) for before, after in pairwise(moments)]
        usual = statistics.median_low(spans)
        if min(spans) > 0.85 * usual:  # months differ by a tenth
            usual = statistics.mean(float(span) for span in spans if span < 1.15 * usual)
            found.append(np.cumsum([0, *(round(span / usual) for span in spans)]))
    regular = [steps.tolist() for steps in found if steps[-1] < 2 * count]
    if readings and count > 2 and not regular:
        warnings.warn("The dates are not evenly spaced, but each row is taken as one step.", stacklevel=3)
    return min(regular, key=max, default=list(range(count)))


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
    return max(tables, key=lambda table: (len(table[1]), table[0] == ";"))


def _oldest_first(
    rows: list[Row], header: list[str], series: list[int], date_format: str | None
) -> tuple[list[Row], list[list[datetime]]]:
    """The rows in order, and their moments in each reading of the dates that has this order."""
    columns = {
        index: [cells[index] for _, cells in rows] for index in range(len(header)) if index not in series
    }
    for dates in columns.values():
        if readings := _readings(dates, date_format):
            order = _agreed_order(readings, rows, dates)
            ordered = [[moments[place] for place in order] for moments in readings.values()]
            return [rows[place] for place in order], [each for each in ordered if each == sorted(each)]
    if date_format:
        raise ValueError(f"No column has dates like {date_format!r} on every line. Correct --date-format.")
    unread = []
    for index, dates in columns.items():
        are_numbers = all(re.fullmatch(r"\d+(\.\d+)?", date) for date in dates)
        numbers = [*map(float, dates)] if are_numbers else []
        rises, falls = (are_numbers and numbers == sorted(numbers, reverse=way) for way in (False, True))
        titled = DATE_TITLE.search(header[index].replace("_", " "))
        if rises != falls and (titled or all(map(YEAR_FIRST.fullmatch, dates))):
            return rows[:: -1 if falls else 1], _numbered(dates[:: -1 if falls else 1])
        if not rises and len(set(dates)) > 1:  # in some language, these may be dates
            unread.append(header[index])
    if unread:
        warnings.warn(
            f"None of the columns {unread} can be read as dates, so the first row is taken as the oldest. "
            "Write dates as in 2024-03-15, or pass --date-format.",
            stacklevel=3,
        )
    return rows, []


def _numbered(dates: list[str]) -> list[list[datetime]]:
    """The reading, if any, of dates that are a spreadsheet's serial numbers or like 2024 or 20240315."""
    if all(re.fullmatch(r"[2-5]\d{4}(\.\d+)?", date) for date in dates):
        return [[datetime(1899, 12, 30) + timedelta(float(date)) for date in dates]]
    form = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d"}.get(len(dates[0]))
    moments = _parsed(dates, form) if form and all(map(YEAR_FIRST.fullmatch, dates)) else []
    return [moments] if moments else []


def _parsed(texts: list[str], form: str | None) -> list[datetime]:
    """All the texts in one form, by default ISO's, or else none."""
    try:
        return [datetime.strptime(text, form) if form else datetime.fromisoformat(text) for text in texts]
    except ValueError:
        return []


def _readings(dates: list[str], date_format: str | None) -> dict[str, list]:
    """Each form that fits all the dates, and the moments that it makes of them."""
    if date_format:
        return {date_format: moments} if (moments := _parsed(dates, date_format)) else {}
    if "-" in dates[0] and len({moment.tzinfo is None for moment in _parsed(dates, None)}) == 1:
        return {"ISO": _parsed(dates, None)}
    if all(re.fullmatch(r"[-+]?[\d,]*\.?\d*", date) for date in dates):  # 3.2024 is a number
        return {}
    days = [" ".join(re.findall(r"\d+|[^\W\d_年月日년월일]+", CLOCK.sub("", date))) for date in dates]
    clocks = ["".join(CLOCK.findall(date)).replace(" ", "") or "0:00" for date in dates]
    times = next(filter(None, (_parsed(clocks, form) for form in CLOCKS)), [None] * len(dates))
    return {
        form: [datetime.combine(day, (time or day).time()) for day, time in zip(moments, times, strict=True)]
        for form in DAYS
        if (moments := _parsed(days, form))
    }


def _agreed_order(readings: dict[str, list], rows: list[Row], dates: list[str]) -> list[int]:
    """The rows' places, oldest first. Whether 01/02 is in January matters only if the order depends on it."""
    places, orders = list(range(len(rows))), {}
    for form, moments in readings.items():
        # Rows of one moment follow the direction of the file.
        orders[form] = sorted(places[:: -1 if moments[0] > moments[-1] else 1], key=moments.__getitem__)
    first, *others = orders.values()
    if all(order == first for order in others):
        return first
    place = next(one for one, *rest in zip(first, *others, strict=True) if set(rest) != {one})
    doubt = f"Line {rows[place][0]} holds {dates[place]!r}: is the day or the month first?"
    remedy = "Pass --date-format, as in %d/%m/%Y or %m/%d/%Y."
    sorted_as_is = {tuple(order) for order in orders.values() if order in (places, places[::-1])}
    if len(sorted_as_is) != 1:
        raise ValueError(f"{doubt} {remedy}")
    warnings.warn(f"{doubt} The reading that has the file in order is taken. {remedy}", stacklevel=4)
    return list(sorted_as_is.pop())


def _numbers(cells: dict[int, str], decimal_marks: str) -> list[float]:
    # Accounts write a negative number as (5) or 5-.
    cells = {line: re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell) for line, cell in cells.items()}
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
