"""Losses and metrics over a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_seqlab import _checks
from keras_seqlab.plots import _axes, _steps, _text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def training_curves(
    histories: Any,
    *,
    metric: str = "loss",
    against: str | None = None,
    log_scale: bool = False,
    validation_freq: int = 1,
    ax: Axes | None = None,
) -> Axes:
    """Draws a metric over one run or several, with its validation values dashed in the same colour.

    Args:
        histories: A `History` from `fit` or a solver, or its `history` dictionary, or a dictionary from the
            names of runs to either.
        metric: The key of the history to draw.
        against: The key for the horizontal axis, such as seconds that a callback logged. By default,
            the epoch, counted from 1 as Keras prints it.
        log_scale: Whether to make the vertical axis logarithmic.
        validation_freq: The `validation_freq` that `fit` was given.
        ax: The axes to draw on. By default, a new figure is made.

    Example:
        >>> ax = ksl.plots.training_curves({"loss": [3, 2, 1], "val_loss": [3, 2.5, 2.7]})
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['training', 'validation']
    """
    _checks.count("validation_freq", validation_freq)
    named = isinstance(histories, Mapping) and histories and all(map(_is_history, histories.values()))
    runs = {
        name: _curves(history, metric, against, validation_freq)
        for name, history in (histories if named else {None: histories}).items()
    }

    (panel,) = _axes.panels(ax, 1, (6, 3.6))
    lines, labels = [], []
    for name, curves in runs.items():
        colour = None
        for part, (x, y) in curves.items():
            dashes, marker = "-" if part == "training" else "--", "." if len(x) <= 30 else ""
            lines += panel.plot(x, y, linestyle=dashes, marker=marker, color=colour)
            colour = lines[-1].get_color()
            labels.append(part if not named else name if part == "training" else f"{name}, {part}")
    panel.set_xlabel(*_text.literal(against or "epoch"))
    panel.set_ylabel(*_text.literal(metric))
    if against is None:
        _axes.whole_numbers(panel.xaxis)
    if log_scale:
        panel.set_yscale("log")
    _text.add_to_legend(panel, lines, labels)
    return panel


def _is_history(candidate: Any) -> bool:
    return isinstance(getattr(candidate, "history", candidate), Mapping)


def _curves(
    history: Any, metric: str, against: str | None, validation_freq: int
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The points of the run's "training" and "validation" curves, as far as it has them."""
    if not _is_history(history):
        raise ValueError(
            "`histories` must be a `History`, its `history` dictionary, or a dictionary from names to "
            f"either. Received a {type(history).__name__}."
        )
    logs = getattr(history, "history", history)

    def column(argument: str, key: str) -> np.ndarray:
        return np.array([*map(_steps.as_array, logs[_checks.one_of(argument, key, logs)])], "float64")

    name = metric.removeprefix("val_")
    wanted = column("metric", metric)
    count = len(logs[name]) if name in logs else len(wanted) * validation_freq
    epochs = np.array(getattr(history, "epoch", None) or range(count)) + 1
    x = epochs if against is None else column("against", against)
    if len(x) != count:
        raise ValueError(
            f"{against or 'epoch'!r} needs {count} values, as {metric!r} has. Received {len(x)}."
        )

    curves = {"training": (x, wanted)} if name == metric else {}
    if f"val_{name}" in logs:
        x, y = x[epochs % validation_freq == 0], column("metric", f"val_{name}")
        if len(x) != len(y):
            raise ValueError(
                f"The history has {len(y)} values of 'val_{name}' for {count} epochs. Pass the "
                f"`validation_freq` that `fit` was given. Received: validation_freq={validation_freq}"
            )
        curves["validation"] = (x, y)
    return curves
