"""Plots along the steps of one sequence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_seqlab import _checks
from keras_seqlab._types import Tensor
from keras_seqlab.plots import _axes, _steps, _text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def jacobian(
    jacobian: Tensor,
    *,
    row: int = 0,
    outputs: int | Sequence[int] | None = None,
    step: int | None = None,
    by_feature: bool = False,
    mask: Tensor | None = None,
    tokens: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws how much the outputs at one step depend on the input at each step `u`: `√Σ J[k, u, j]²`.

    Args:
        jacobian: (batch, outputs, time, features), from `gradients.sequential_jacobian`.
        row: The index in the batch of the sequence to draw.
        outputs: The entries of the second axis to draw. By default, all.
        step: The step whose outputs were differentiated, to mark with a dashed line.
        by_feature: Whether to draw a heat map with a row for each input feature, and not a curve. For a
            single output, it keeps the sign.
        mask: (batch, time), false at padding, which is left out of the plot.
        tokens: A label for each time step, or for each non-padding time step.
        label: The curve's name in the legend, for comparing several on the same axes.
        ax: The axes to draw on. By default, a new figure is made.

    Example:
        >>> ax = ksl.plots.jacobian(np.ones((1, 2, 3, 8)), step=1, tokens=["a", "$x$", "_b"])
        >>> ax.lines[0].get_ydata()
        array([4., 4., 4.])
    """
    values = _steps.one_row("jacobian", jacobian, row, ["outputs", "time", "features"])
    steps = _steps.Steps.of(values.shape[1], row, mask, tokens)
    marked = None if step is None else _steps.index("step", step, values.shape[1])
    if marked is not None and marked not in steps.real:
        raise ValueError(f"`step` must not be padding. Received: step={step!r}, where `mask` is false.")
    values = values[_steps.indices("outputs", outputs, len(values))][:, steps.real]

    (panel,) = _axes.panels(ax, 1, (steps.inches(6), 2.6 + steps.margin()))
    if by_feature:
        signed = len(values) == 1
        image = _axes.heat_map(
            panel, (values[0] if signed else np.linalg.norm(values, axis=0)).T, signed=signed
        )
        panel.figure.colorbar(image, ax=panel, label="derivative" if signed else "sensitivity", pad=0.02)
        panel.set_ylabel("input feature")
        _axes.whole_numbers(panel.yaxis)
    else:
        lines = panel.plot(np.linalg.norm(values, axis=(0, 2)), marker="." if len(steps.real) <= 64 else "")
        panel.update_datalim([(0, 0)])
        panel.set_ylabel("sensitivity")
        if label is not None:
            _text.add_to_legend(panel, lines, [label])
    if marked is not None:
        panel.axvline(np.searchsorted(steps.real, marked), color="grey", linestyle="--", linewidth=1)
    panel.set_xlabel("input step")
    steps.label(panel.xaxis)
    return panel


def gates(
    trace: Mapping[str, Any],
    *,
    names: str | Sequence[str] | None = None,
    row: int = 0,
    units: int | Sequence[int] | None = None,
    mask: Tensor | None = None,
    tokens: Any = None,
    ax: Any = None,
) -> np.ndarray:
    """Draws a panel for each gate and state of a recurrent layer, and returns their axes as a flat array.

    Args:
        trace: A dictionary of arrays (batch, time, units), from `layer.trace(x)` or from a layer's entry in
            `gradients.deltas`. The two directions of a `BRNN` are drawn side by side.
        names: The entries to draw. By default, all.
        row: The index in the batch of the sequence to draw.
        units: The units to draw as curves. By default, all units are drawn as a heat map.
        mask: (batch, time), false at padding, which is left out of the plot.
        tokens: A label for each time step, or for each non-padding time step.
        ax: One axes for each panel. By default, a new figure is made.

    Example:
        >>> trace = ksl.layers.GRU(4).trace(np.ones((1, 5, 3)))
        >>> [ax.get_title() for ax in ksl.plots.gates(trace, names=["update_gate", "hidden"])]
        ['update_gate', 'hidden']
    """
    entries, columns = _entries(trace, names)
    arrays = {title: _over_time(title, values, row) for title, values in entries.items()}
    if len(lengths := {len(values) for values in arrays.values()}) > 1:
        raise ValueError(f"The entries of `trace` must have one length. Received {sorted(lengths)} steps.")
    steps = _steps.Steps.of(lengths.pop(), row, mask, tokens)
    chosen = {title: _steps.indices("units", units, values.shape[1]) for title, values in arrays.items()}

    height = 1.3 + steps.margin() * columns / len(arrays)
    panels = _axes.panels(ax, len(arrays), (steps.inches(5.5), height), columns)
    for place, (panel, (title, values)) in enumerate(zip(panels, arrays.items(), strict=True)):
        values = values[steps.real][:, chosen[title]]
        is_gate = "gate" in title and not ((values < 0) | (values > 1)).any()
        if units is None:
            image = _axes.heat_map(panel, values.T, signed=not is_gate, limit=1 if is_gate else None)
            panel.figure.colorbar(image, ax=panel, pad=0.02, aspect=10)
            panel.set_ylabel("unit")
            _axes.whole_numbers(panel.yaxis)
        else:
            lines = panel.plot(values, marker="." if len(values) <= 64 else "")
            if is_gate:
                panel.set_ylim(-0.05, 1.05)
            if place == 0:
                _text.add_to_legend(panel, lines, [f"unit {unit}" for unit in chosen[title]])
        panel.set_title(*_text.literal(title), fontsize="medium")
        steps.label(panel.xaxis)
        if ax is None and place < len(panels) - columns:
            panel.tick_params(labelbottom=False)
        else:
            panel.set_xlabel("step")
    return panels


def positional_encoding(
    encoding: Tensor,
    *,
    row: int = 0,
    similarity: bool = False,
    mask: Tensor | None = None,
    tokens: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the vector that each position adds, as a column of a heat map.

    Args:
        encoding: (batch, time, features), such as the output of `PositionalEncoding` on zeros, or a
            table (positions, features), such as the `embeddings` of `LearnedPositionalEncoding`.
        row: The index in the batch of the sequence to draw.
        similarity: Whether to draw the cosine similarity of each pair of positions instead.
        mask: (batch, time), false at padding, which is left out of the plot.
        tokens: A label for each time step, or for each non-padding time step.
        ax: The axes to draw on. By default, a new figure is made.

    Example:
        >>> ax = ksl.plots.positional_encoding(ksl.layers.PositionalEncoding()(np.zeros((1, 50, 16))))
        >>> ax.images[0].get_array().shape
        (16, 50)
    """
    values = _steps.one_row("encoding", encoding, row, ["time", "features"])
    steps = _steps.Steps.of(len(values), row, mask, tokens)
    values = values[steps.real]

    size = (steps.inches(4.6), steps.inches(4)) if similarity else (steps.inches(6), 3.2 + steps.margin())
    (panel,) = _axes.panels(ax, 1, size)
    if similarity:
        lengths = np.linalg.norm(values, axis=1, keepdims=True)
        directions = values / np.where(lengths > 0, lengths, 1)
        image = _axes.heat_map(panel, directions @ directions.T, signed=True, limit=1)
        steps.label(panel.yaxis)
    else:
        image = _axes.heat_map(panel, values.T, signed=True)
        _axes.whole_numbers(panel.yaxis)
    panel.figure.colorbar(image, ax=panel, label="cosine" if similarity else "value", pad=0.02)
    panel.set(xlabel="position", ylabel="position" if similarity else "feature")
    steps.label(panel.xaxis)
    return panel


def _entries(trace: Mapping[str, Any], names: str | Sequence[str] | None) -> tuple[dict[str, Tensor], int]:
    """The chosen arrays by title, row after row, and the number of columns."""
    if not isinstance(trace, Mapping) or not trace:
        received = repr(trace) if isinstance(trace, Mapping) else f"a {type(trace).__name__}"
        raise ValueError(
            f"`trace` must be the dictionary that `layer.trace(x)` returns. Received {received}."
        )
    nested = all(isinstance(part, Mapping) for part in trace.values())
    parts = {f"{direction} ": part for direction, part in trace.items()} if nested else {"": trace}
    known = list(dict.fromkeys(name for part in parts.values() for name in part))
    names = [names] if isinstance(names, str) else names or known
    entries = {
        f"{direction}{name}": part[name]
        for name in (_checks.one_of("names", name, known) for name in names)
        for direction, part in parts.items()
        if name in part
    }
    return entries, len(parts)


def _over_time(title: str, values: Tensor, row: int) -> np.ndarray:
    """(time, units), whatever the shape of a state at one step."""
    array = _steps.as_array(values)
    if array.ndim >= 2 and array.size:
        array = array.reshape(*array.shape[:2], -1)
    return _steps.one_row(f"trace[{title!r}]", array, row, ["time", "units"])
