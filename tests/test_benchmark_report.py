"""The page and the chart of `make bench`, from made-up measurements. Nothing is timed."""

import dataclasses
import sys

import pytest

from benchmarks import chart, report, results, run, tables
from benchmarks.catalog import BENCHMARKS, HEADLINES
from benchmarks.results import Result, Settings
from benchmarks.timing import Timing

SETTINGS = Settings("2001-02-03", "Abacus", 4, "", {"keras": "3.1"}, "float32", 7, {})
SECONDS = {"jax": 0.01, "tensorflow": 0.02, "torch": 0.08}


def timing(median):
    return Timing(5.0, [median, 0.9 * median, 1.3 * median])


def full_run():
    """The first baseline takes 40 ms and a second one 80, but 16 times as long on a fourth shape."""
    made = []
    for name, benchmark in BENCHMARKS.items():
        baselines = [baseline for _, its, baseline in HEADLINES if its == name] or ["theirs"]
        for backend in benchmark.backends:
            for index, shape in enumerate(benchmark.shapes):
                made.append(
                    Result(name, backend, shape, "ours", False, timing(SECONDS[backend]), 1, True, 12)
                )
                for rank, baseline in enumerate(baselines, 1):
                    seconds = 0.04 * rank * (16 if index == 3 else 1)
                    made.append(Result(name, backend, shape, baseline, True, timing(seconds)))
    return made


def saved(folder, measured, settings=SETTINGS):
    path = results.start(settings, folder)
    results.append(path, measured)
    return path


def test_a_full_run_writes_the_page_and_the_chart(tmp_path):
    (tmp_path / "images").mkdir()
    report.publish(*results.read(saved(tmp_path, full_run())), tmp_path)

    page = (tmp_path / report.PAGE).read_text(encoding="utf-8")
    assert all(fact in page for fact in ("2001-02-03", "Abacus, 4 cores", "keras 3.1", "float32", "7 rounds"))
    assert all(f"### {benchmark.title}\n" in page for benchmark in BENCHMARKS.values())
    assert "| Training a masked BLSTM | `torch.nn.LSTM` | 16.00 | 8.00 | 2.00 |" in page
    assert "|  | geometric mean | **8.00** | **4.00** | **1.00** |" in page
    assert "| 32 × 16 | **4.00** (10.0 vs 40.0 ms) | **2.00** (20.0 vs 40.0 ms) | **0.50** (80.0" in page
    assert "| ours | 500 | 20% / 20% / 20% | 5.0 / 5.0 / 5.0 | 12 / 12 / 12 | on / on / on |" in page
    assert (tmp_path / report.CHART).read_bytes().startswith(b"\x89PNG")


def test_the_chart_has_a_bar_for_each_backend_and_a_line_at_one():
    (axes,) = chart.draw({("A", "b"): [3, 2, 0.5], ("C", "`d`"): [4, 5, 6]}, "Abacus").axes
    widths = {bars.get_label(): [bar.get_width() for bar in bars] for bars in axes.containers}
    assert widths == {"JAX": [3, 4], "TensorFlow": [2, 5], "PyTorch": [0.5, 6]}
    assert [label.get_text() for label in axes.get_yticklabels()] == ["A\nvs b", "C\nvs d"]
    assert list(axes.lines[0].get_xdata()) == [1, 1]


@pytest.mark.parametrize(
    ("changes", "left_out", "reason"),
    [
        ({}, lambda result: result.backend == "jax", "lacks everything on jax"),
        ({}, lambda result: result.benchmark == "texts", "lacks texts on jax"),
        (
            {},
            lambda result: (result.backend, result.shape[0]) == ("torch", 64),
            "lacks brnn gru lstm own-cell",
        ),
        ({"policy": "mixed_bfloat16"}, lambda result: False, "needs float32"),
        ({"rounds": 2}, lambda result: False, "at least 7 rounds"),
        ({"switches": {"SEQLAB_KERNELS": "0"}}, lambda result: False, "or SEQLAB_KERNELS"),
    ],
)
def test_a_partial_run_prints_its_tables_and_writes_nothing(changes, left_out, reason, tmp_path, capsys):
    measured = [result for result in full_run() if not left_out(result)]
    report.publish(dataclasses.replace(SETTINGS, **changes), measured, tmp_path)
    printed = capsys.readouterr().out
    assert "**2.00** (20.0 vs 40.0 ms)" in printed
    assert reason in printed
    assert not list(tmp_path.iterdir())


def test_a_speed_up_counts_the_work_of_a_step():
    packed = Result("packing", "jax", (1,), "packed", False, timing(0.2), work=800)
    padded = Result("packing", "jax", (1,), "padded", True, timing(0.1), work=100)
    assert [each.speed_up for each in tables.comparisons([packed, padded])] == [pytest.approx(4)]


def test_a_later_run_completes_an_earlier_one_with_the_same_settings(tmp_path):
    measured = full_run()
    first = saved(tmp_path / "a", [dataclasses.replace(result, work=2) for result in measured[8:10]])
    second = saved(tmp_path / "b", measured[:8])
    third = saved(tmp_path / "c", measured[8:], dataclasses.replace(SETTINGS, date="2001-02-04"))
    assert sorted(results.read(first, second, third)[1], key=measured.index) == measured
    with pytest.raises(ValueError, match="other settings"):
        results.read(first, saved(tmp_path / "d", [], dataclasses.replace(SETTINGS, cores=8)))


@pytest.mark.parametrize("flag", ["--benchmarks", "--races"])
def test_a_benchmark_without_its_data_stops_before_anything_is_timed(flag, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SEQLAB_DATA", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["run", flag, "brnn", "packing"])
    with pytest.raises(SystemExit):
        run.main()
    assert "packing needs SEQLAB_DATA" in capsys.readouterr().err
