"""Forecasting a series from a file as people save it, and comparing the cells."""

import json
import re
import runpy
from datetime import datetime

import numpy as np
import pytest

from tests.examples.files import TUNE
from tests.helpers import ROOT

READERS = runpy.run_path(ROOT / "examples" / "series_csv.py")
read_series, read_columns = READERS["read_series"], READERS["read_columns"]


@pytest.mark.parametrize(
    "text",
    [
        "day,sales\n2024-01-01,-1.5\n2024-01-02,1200\n",
        '\ufeffReport\r\n\r\nday, Sales \r\n1,-1.5\r\n,\r\n2,"1,200"',
        "sales;day\n-1,5;1\n1.200,00;2\n",
        "day\tsales\n2024-01-02\t1.2e3\n2024-01-01\t−1.5\n",
        "time,sales\n2024-01-01 10:00,1200\n2024-01-01 09:00,-1.5\n",
        "time,sales\n2024/01/02 9am,1200\n2024/01/01 9am,-1.5\n",
        "sales\n(1,5)\n1200\n",
    ],
    ids=["clean", "spreadsheet", "decimal_comma", "newest_first", "one_day", "other_times", "lone_column"],
)
def test_a_series_reads_the_same_however_it_was_saved(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_series(tmp_path / "a.csv", "sales") == [-1.5, 1200]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("day,units\n1,2\n", "No column is named 'sales'.*day,units"),
        ("day,sales\n1,2\n2,n/a\n", "Line 3 holds 'n/a'"),
        ("day,sales\n1,2\n2,\n", "Line 3 has no value"),
        ("day,sales\n1,1,200\n", "Line 2 has more cells"),
        ("day;sales\n1;1.200\n", "Line 2.*1.2 or 1200.*--decimal"),
        ("day,sales\n1,2\nTotal,2\n", "Line 3 looks like a total"),
        ("sales,Sales\n1,2\n", "Several columns"),
    ],
)
def test_a_series_is_never_guessed(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_series(tmp_path / "a.csv", "sales")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "form",
    [
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%m/%d/%y",
        "%b %d, %Y",
        "%d-%b-%Y",
        "%Y%m%d",
        "%Y年%m月%d日",
        "%m/%d/%Y %I:%M %p",
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_dates_put_the_oldest_first(form, step, tmp_path):
    days = [datetime(2023, 12, 30), datetime(2024, 1, 2), datetime(2024, 3, 15)]
    lines = [f"{day.strftime(form)};{value}" for value, day in enumerate(days)]
    (tmp_path / "a.csv").write_text("\n".join(["Date;sales", *lines[::step]]), "utf-8")
    assert read_series(tmp_path / "a.csv", "sales") == [0, 1, 2]


def test_dates_that_leave_the_order_open_are_told(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("date,sales\n02/01/2024,1\n01/02/2024,2\n")
    with pytest.raises(ValueError, match=r"day or the month first.*--date-format"):
        read_series(path, "sales")
    assert read_series(path, "sales", date_format="%m/%d/%Y") == [2, 1]
    path.write_text("date,sales\n02/02/2024,3\n02/01/2024,2\n01/12/2024,1\n")
    with pytest.warns(UserWarning, match="day or the month first"):
        assert read_series(path, "sales") == [1, 2, 3]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("dates", [("20240315", "20240314"), ("2024", "2023")])
def test_years_and_compact_dates_need_no_english_title(dates, tmp_path):
    (tmp_path / "a.csv").write_text("日期,sales\n{},2\n{},1\n".format(*dates), "utf-8")
    assert read_series(tmp_path / "a.csv", "sales") == [1, 2]


@pytest.mark.parametrize("form", ["Q{} 2024", "{}. März", "{} ene 2024", "3月{}日", "{} марта 2024", "{}"])
def test_an_order_that_cannot_be_checked_is_told(form, tmp_path):
    (tmp_path / "a.csv").write_text(f"n,x,sales\n0,{form},2\n1,{form},1\n".format(2, 1), "utf-8")
    with pytest.warns(UserWarning, match="first row is taken as the oldest"):
        read_series(tmp_path / "a.csv", "sales")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "dates",
    [
        ["2024-03-02", "2024-03-03", "2024-03-04", "2024-03-06"],
        ["2024-02-29", "2024-03-01", "2024-03-04", "2024-03-06"],
        ["01/12/2023", "01/01/2024", "01/02/2024", "01/04/2024"],
        ["1 Mar 2024 11pm", "2 Mar 2024 12am", "2 Mar 2024 1am", "2 Mar 2024 3am"],
        ["45353", "45354", "45355", "45357"],
        ["202311", "202312", "202401", "202403"],
    ],
    ids=["days", "working_days", "months", "hours", "serial", "compact"],
)
def test_empty_cells_and_dates_left_out_are_gaps(dates, tmp_path):
    (tmp_path / "a.csv").write_text("date;a;b\n{};1;NA\n{};;2,5\n{};3;#N/A\n{};4\n".format(*dates))
    found = read_columns(tmp_path / "a.csv", ["b", "a"])
    np.testing.assert_equal(found, [[np.nan, 2.5, np.nan, np.nan, np.nan], [1, np.nan, 3, np.nan, 4]])
    with pytest.raises(ValueError, match="No column is named 'c'"):
        read_columns(tmp_path / "a.csv", ["a", "c"])


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\n1\n2\n\n3\n", "Write NA"), ("day,a\n2024-01-01,1\n2024-01-02,2\n2024-06-01,3\n", "not evenly")],
)
def test_what_may_be_a_gap_is_told(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.warns(UserWarning, match=message):
        assert read_columns(tmp_path / "a.csv", ["a"]) == [[1, 2, 3]]


@pytest.mark.slow
def test_forecast_reads_one_column_for_another_across_gaps(run, tmp_path):
    generator = np.random.default_rng(0)
    walk = generator.normal(size=901).cumsum()
    table = np.column_stack([walk[1:], walk[:-1], 5 * np.sin(np.arange(900) * np.pi / 6)])
    table[generator.random(900) < 0.02] = table[generator.random(table.shape) < 0.01] = np.nan
    np.savetxt(tmp_path / "a.csv", table, delimiter=",", header="leads,follows,wave", comments="")
    columns = ["--column", "leads", "--column", "follows", "--column", "wave"]
    printed = run("forecast", "a.csv", *columns, "--epochs", 10, "--window", 16, "--horizon", 2)
    errors = np.array(re.findall(r": +(\S+)$", printed, re.MULTILINE), float).reshape(3, 3)
    assert errors[0, 0] > 0.9 * errors[0, 1]  # a random walk, unless the future leaks in
    assert errors[1, 0] < errors[1, 1] / 3
    assert errors[2, 2] < 1e-6
    written = np.genfromtxt(tmp_path / "output" / "forecast" / "forecast.csv", delimiter=",", names=True)
    assert written.dtype.names == ("step", "leads", "follows", "wave")
    assert np.isfinite(written.tolist()).all()


@pytest.mark.slow
def test_forecast_beats_the_last_value_and_streams_the_same(run, tmp_path):
    wave = 1000 + np.sin(np.arange(303) / 2)
    np.savetxt(tmp_path / "a.csv", wave[:300], header="$level_$", comments="")
    arguments = ["a.csv", "--column", "$level_$", "--epochs", 8, "--window", 24, "--horizon", 3]
    printed = run("forecast", *arguments)
    model, baseline, _, streamed = map(float, re.findall(r"(?::|at most) +(\S+)$", printed, re.MULTILINE))
    assert model < baseline / 5
    assert streamed < 1e-5
    written = np.loadtxt(tmp_path / "output" / "forecast" / "forecast.csv", delimiter=",", skiprows=1)
    assert np.abs(written - np.column_stack([[301, 302, 303], wave[300:303]])).max() < 0.15


@pytest.mark.slow
def test_compare_cells_learns_a_tune(run, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"train": [TUNE] * 32, "valid": [TUNE], "test": [TUNE]}))
    arguments = ["a.json", "--cells", "gru", "--weights", 6000, "--epochs", 25, "--learning-rate", 0.05]
    printed = run("compare_cells", *arguments)
    _, name, _, weights, _, _, test, *_ = printed.splitlines()[2].split("|")
    assert name.strip() == "gru"
    assert 4000 < int(weights.replace(",", "")) <= 6000
    assert float(test) < 0.5  # the keys' frequencies alone give 2.2
    assert (tmp_path / "output" / "compare_cells.png").exists()
