"""Draws the headline speed-ups, with a bar for each backend."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.catalog import BACKENDS

COLORS = ("#0072b2", "#e69f00", "#009e73")  # distinct for colour-blind readers too
BAR = 0.26  # a bar's thickness, where the jobs are 1 apart


def draw(speed_ups: dict[tuple[str, str], list[float]], machine: str) -> Figure:
    """`speed_ups` has a ratio for each backend, by job and baseline."""
    figure = Figure(figsize=(8, 5), dpi=130, layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(speed_ups))
    for index, backend in enumerate(BACKENDS.values()):
        ratios = [each[index] for each in speed_ups.values()]
        bars = axes.barh(positions + (index - 1) * BAR, ratios, BAR, label=backend, color=COLORS[index])
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}  # where a label crosses the line
        axes.bar_label(bars, fmt="{:.2f}×", padding=3, fontsize=8.5, bbox=backing)
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="as fast as the baseline")

    axes.set_yticks(positions, [f"{job}\nvs {baseline.replace('`', '')}" for job, baseline in speed_ups])
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"The baseline's time divided by ours ({machine})", fontsize=9)
    axes.set_title("Speed-up of keras_seqlab on each backend", loc="left", fontweight="bold")
    axes.legend(loc="lower right", frameon=False)
    return figure
