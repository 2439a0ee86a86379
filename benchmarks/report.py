"""Prints the results of a run. After a full run, it also writes the manual's page and chart."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.catalog import BACKENDS, BENCHMARKS, GROUPS
from benchmarks.results import POLICY, ROOT, ROUNDS, SWITCHES, Result, Settings

PAGE, CHART = "benchmark-results.md", "images/speed.png"
OPENING = """\
# Benchmark results

This page holds the full results of `make bench`, which writes it, so edits by hand are lost.
[Performance](performance.md) gives the method, and advice on speed."""
LEGEND = """\
A number in bold is a speed-up, which is the baseline's time divided by ours, so above 1 keras_seqlab is
faster. The median times of one call follow it, with ours first. The details under each table have these
columns:

- **Spread** is half the interquartile range of the rounds, as a fraction of the median.
- **First call** is the time of the first call, which includes compiling.
- **Memory** is how far one call raises the resident memory of the process. A small figure says little
  under XLA, which reuses memory that it already holds.
- **`jit_compile`** is the setting that the figures come from.
- **Utilization** is the speed of our matrix products, as a fraction of what one large product reaches."""


def machine(settings: Settings) -> str:
    cores = f"{settings.processor}, {settings.cores} core{'s' * (settings.cores != 1)}"
    return f"{cores}, {settings.gpu or 'no GPU'}"


def setup(settings: Settings) -> str:
    switches = "".join(f", `{name}={value}`" for name, value in settings.switches.items())
    versions = ", ".join(f"{name} {version}" for name, version in settings.versions.items())
    return (
        f"- **Date:** {settings.date}\n- **Machine:** {machine(settings)}\n- **Versions:** {versions}\n"
        f"- **Settings:** {settings.policy}, median of {settings.rounds} rounds{switches}"
    )


def sections(results: Sequence[Result], *, fold: bool) -> list[str]:
    """The paragraphs for each benchmark that was measured. With `fold`, the details open on a click."""
    paragraphs = []
    for heading, group in GROUPS.items():
        if any(result.benchmark in group.benchmarks for result in results):
            paragraphs += [f"## {heading}", group.about]
        for name, benchmark in group.benchmarks.items():
            if not (own := [result for result in results if result.benchmark == name]):
                continue
            caption = "Details for " + " / ".join(BACKENDS[backend] for backend in tables.backends_in(own))
            paragraphs += [
                f"### {benchmark.title}",
                f"{benchmark.about} The shape is {group.axes}. The benchmark's name is `{name}`.",
                tables.speed_table(own),
                f'<details markdown="1">\n<summary>{caption}</summary>' if fold else f"{caption}:",
                tables.detail_table(own),
                *["</details>"] * fold,
            ]
    return paragraphs


def why_partial(settings: Settings, results: Sequence[Result]) -> str:
    """Empty for a full run, which has all the benchmarks and backends, with the default settings."""
    if settings.policy != POLICY or settings.rounds < ROUNDS or settings.switches:
        return f"it needs {POLICY} and at least {ROUNDS} rounds, without {' or '.join(SWITCHES)}"
    measured, gaps = {(result.benchmark, result.backend, result.shape) for result in results}, []
    for backend in BACKENDS:
        missing = [
            name
            for name, benchmark in BENCHMARKS.items()
            if backend in benchmark.backends
            and any((name, backend, shape) not in measured for shape in benchmark.shapes)
        ]
        if backend not in tables.backends_in(results):
            gaps.append(f"everything on {backend}")
        elif missing:
            gaps.append(f"{' '.join(missing)} on {backend}")
    return f"this run lacks {', and '.join(gaps)}" if gaps else ""


def show(settings: Settings, results: Sequence[Result]) -> None:
    print("", setup(settings), LEGEND, *sections(results, fold=False), sep="\n\n", end="\n\n")


def publish(settings: Settings, results: Sequence[Result], docs: Path = ROOT / "docs") -> None:
    show(settings, results)
    if reason := why_partial(settings, results):
        print(f"{docs / PAGE} is unchanged, because {reason}.")
        return
    summary = [
        "## Summary",
        "These are the speed-ups in the chart. The BLSTM's are geometric means over four shapes.",
        tables.headline_table(results),
    ]
    paragraphs = [OPENING, setup(settings), LEGEND, *summary, *sections(results, fold=True)]
    (docs / PAGE).write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
    chart.draw(tables.headlines(results), f"{machine(settings)}, {settings.policy}").savefig(docs / CHART)
    print(*summary, f"Wrote {docs / PAGE} and {docs / CHART}.", sep="\n\n")
