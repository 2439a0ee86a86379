"""Turns results into speed-ups, and into Markdown tables."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks.catalog import BACKENDS, HEADLINES
from benchmarks.results import Result

MISSING = "–"


class Comparison(NamedTuple):
    ours: Result
    baseline: Result

    @property
    def speed_up(self) -> float:
        ours, baseline = (result.timing.median / result.work for result in self)
        return baseline / ours


def comparisons(results: Sequence[Result]) -> list[Comparison]:
    """Each of our implementations with each baseline that was measured beside it."""
    return [
        Comparison(ours, other)
        for ours, other in itertools.product(results, repeat=2)
        if other.is_baseline
        and not ours.is_baseline
        and (ours.benchmark, ours.backend, ours.shape) == (other.benchmark, other.backend, other.shape)
    ]


def mean_speed_up(compared: Iterable[Comparison], backend: str) -> float:
    return statistics.geometric_mean(each.speed_up for each in compared if each.ours.backend == backend)


def headlines(results: Sequence[Result]) -> dict[tuple[str, str], list[float]]:
    """For each job and baseline of the chart, the speed-up on each backend. It takes a full run."""
    compared, speed_ups = comparisons(results), {}
    for job, name, baseline in HEADLINES:
        chosen = [each for each in compared if (each.ours.benchmark, each.baseline.name) == (name, baseline)]
        speed_ups[job, baseline] = [mean_speed_up(chosen, backend) for backend in BACKENDS]
    return speed_ups


def headline_table(results: Sequence[Result]) -> str:
    rows = [[*names, *(f"{ratio:.2f}" for ratio in ratios)] for names, ratios in headlines(results).items()]
    return table(["Job", "Baseline", *BACKENDS.values()], rows)


def speed_table(results: Sequence[Result]) -> str:
    """One benchmark's speed-ups, with a row for each shape and a column for each backend."""
    backends, compared, rows = backends_in(results), comparisons(results), []
    for pair in dict.fromkeys((ours.name, baseline.name) for ours, baseline in compared):
        chosen = [each for each in compared if (each.ours.name, each.baseline.name) == pair]
        cells = {
            (each.ours.shape, each.ours.backend): (
                f"**{each.speed_up:.2f}** ({milliseconds(each.ours)} vs {milliseconds(each.baseline)} ms)"
            )
            for each in chosen
        }
        shapes = list(dict.fromkeys(shape for shape, _ in cells))
        for shape in shapes:
            label = " vs ".join(pair) if shape == shapes[0] else ""
            rows.append([label, times(shape), *(cells.get((shape, each), MISSING) for each in backends)])
        if len(shapes) > 2 and len(cells) == len(shapes) * len(backends):
            rows.append(
                ["", "geometric mean", *(f"**{mean_speed_up(chosen, each):.2f}**" for each in backends)]
            )
    return table(["Comparison", "Shape", *(BACKENDS[backend] for backend in backends)], rows)


# Each column of the details: how to get its value from a result, and the value's format.
DETAILS: dict[str, tuple[Callable[[Result], object], str]] = {
    "Spread": (lambda result: result.timing.spread, ".0%"),
    "First call, s": (lambda result: result.timing.first, ".1f"),
    "Memory, MB": (lambda result: result.megabytes, ".0f"),
    "`jit_compile`": (lambda result: {True: "on", False: "off", None: None}[result.jit], ""),
    "Utilization": (lambda result: result.utilization, ".0%"),
}


def detail_table(results: Sequence[Result]) -> str:
    """The rest of one benchmark's measurements. A cell has a value for each backend."""
    backends, rows = backends_in(results), []
    columns = {
        title: (get, style)
        for title, (get, style) in DETAILS.items()
        if any(get(result) is not None for result in results)
    }
    found = {(result.name, result.shape, result.backend): result for result in results}
    for name in dict.fromkeys(result.name for result in results):
        for index, shape in enumerate(dict.fromkeys(result.shape for result in results)):
            rows.append(["" if index else name, times(shape)])
            measured = [found.get((name, shape, backend)) for backend in backends]
            for get, style in columns.values():
                values = [result and get(result) for result in measured]
                cells = [MISSING if value is None else format(value, style) for value in values]
                rows[-1].append("" if set(cells) == {MISSING} else " / ".join(cells))
    return table(["Implementation", "Shape", *columns], rows)


def backends_in(results: Sequence[Result]) -> list[str]:
    return [backend for backend in BACKENDS if any(result.backend == backend for result in results)]


def milliseconds(result: Result) -> str:
    return f"{1000 * result.timing.median:,.{1 if result.timing.median < 0.1 else 0}f}"


def times(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(row, [header, ["---"] * len(header), *rows]))


def row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
