"""A whole batch through the driver: named arrays in, named arrays out, on all the cores.

Sequences do not depend on each other, so each thread takes some of them in one direction and never waits.

The names are those of `_shortcuts.py`. What is saved for the backward pass are the driver's records.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from keras_seqlab import _backend
from keras_seqlab._types import Arrays, HostRoutine, Shape
from keras_seqlab.layers.recurrent.kernels import cells, machine_code
from keras_seqlab.layers.recurrent.kernels.vectors import LANES

_WORTH_A_THREAD = 4_000_000  # multiplications, which take about as long as starting one


class _Cell(NamedTuple):
    code: int
    states: tuple[str, ...] = ("hidden",)
    extra: tuple[str, ...] = ()
    recurrent: tuple[str, ...] = ("recurrent_kernel",)


_PEEPHOLES = ("input_peephole", "forget_peephole", "output_peephole")
_CELLS = {
    "simple": _Cell(cells.SIMPLE),
    "lstm": _Cell(cells.LSTM, ("hidden", "cell"), _PEEPHOLES),
    "coupled_lstm": _Cell(cells.COUPLED_LSTM, ("hidden", "cell"), _PEEPHOLES),
    "gru_reset_after": _Cell(cells.GRU_RESET_AFTER, extra=("recurrent_bias",)),
    "gru_reset_before": _Cell(cells.GRU_RESET_BEFORE, recurrent=("gate_kernel", "candidate_kernel")),
}


class _Layers(NamedTuple):
    cell: _Cell
    units: int
    backwards: tuple[bool, ...]  # for each direction
    return_sequences: bool

    @property
    def width(self) -> int:
        return -(-self.units // LANES) * LANES


class _Job(NamedTuple):
    direction: int
    rows: np.ndarray
    records: slice


def routine(cell: str, units: int, backwards: tuple[bool, ...], return_sequences: bool) -> HostRoutine:
    """One layer, or several of one kind and size that read the same sequences."""
    layers = _Layers(_CELLS[cell], units, backwards, return_sequences)
    scales = [
        f"{direction}/{kind}_scale" for direction in range(len(backwards)) for kind in ("input", "recurrent")
    ]
    passes = partial(_forward, layers), partial(_backward, layers)
    return HostRoutine(partial(_shapes, layers), *passes, constants=("mask", *scales))


def _shapes(layers: _Layers, inputs: dict[str, Shape]) -> dict[str, Shape]:
    (batch, time, _), directions = inputs["x"], len(layers.backwards)
    _, gates, states = cells.SIZES[layers.cell.code]
    shapes: dict[str, Shape] = {
        f"{direction}/{name}": (batch, layers.units)
        for direction in range(directions)
        for name in layers.cell.states
    }
    if layers.return_sequences:
        shapes["y"] = (batch, time, directions * layers.units)
    return shapes | {"saved": (directions, batch, time, gates + states, layers.width)}


def _forward(layers: _Layers, inputs: Arrays, outputs: Arrays) -> None:
    run, mask, y = machine_code.forward(), _mask(inputs), _by_direction(layers, outputs.get("y"))

    def work(job: _Job) -> None:
        layout = _Layout(layers, job, inputs)
        state, records = layout.states(inputs), _records(outputs.get("saved"), job)
        run(*layout.head(mask), *layout.weights(), *layout.scales(), state, y, records)
        layout.put_states(state, outputs)

    _share_out(work, *_plan(layers, mask, inputs))


def _backward(layers: _Layers, inputs: Arrays, gradients: Arrays) -> None:
    run, mask, d_y = machine_code.backward(), _mask(inputs), _by_direction(layers, inputs.get("d_y"))
    d_x = [gradients.get("x", _nothing(3))]
    d_x += [np.empty_like(d_x[0]) for _ in layers.backwards[1:]]

    def work(job: _Job) -> Arrays:
        layout = _Layout(layers, job, inputs)
        d_state, (kernel, recurrent, _, extra) = layout.states(inputs, "d_"), layout.weights()
        read = kernel, recurrent, extra, *layout.scales(), _records(inputs["saved"], job), d_y
        found = run(*layout.head(mask), *read, d_state, d_x[job.direction])
        layout.put_states(d_state, gradients)
        return layout.named(*found)

    shares = _share_out(work, *_plan(layers, mask, inputs))
    for name, total in gradients.items():
        if parts := [share[name] for share in shares if name in share]:
            total = total.reshape(parts[0].shape)
            total[...] = parts[0]
            for part in parts[1:]:
                total += part
    for other in d_x[1:]:
        d_x[0] += other


class _Layout:
    """Between one job's share of the named arrays, and the driver's arrays of filled-up blocks."""

    def __init__(self, layers: _Layers, job: _Job, inputs: Arrays) -> None:
        self.cell, self.units, self.width = layers.cell, layers.units, layers.width
        self.job, self.inputs, self.prefix = job, inputs, f"{job.direction}/"
        self.backwards = layers.backwards[job.direction]

    def head(self, mask: np.ndarray) -> tuple:
        """The arguments with which both passes begin."""
        return self.cell.code, self.backwards, self.job.direction, self.job.rows, mask, self.inputs["x"]

    def weights(self) -> tuple[np.ndarray, ...]:
        kernel = self._blocks(self.inputs[self.prefix + "kernel"])
        parts = [self.inputs[self.prefix + name] for name in self.cell.recurrent]
        recurrent = self._blocks(np.hstack(parts) if len(parts) > 1 else parts[0], self.width)
        bias = self._vectors(("bias",), kernel.shape[1])
        return kernel, recurrent, bias, self._vectors(self.cell.extra, 3)

    def named(self, kernel: np.ndarray, recurrent: np.ndarray, bias: np.ndarray, extra: np.ndarray) -> Arrays:
        """The reverse of `weights`, as views that keep the axis of blocks."""
        found, first = {"kernel": kernel, "bias": bias}, 0
        for name in self.cell.recurrent:
            last = first + self.inputs[self.prefix + name].shape[1] // self.units
            found[name], first = recurrent[: self.units, first:last], last
        found |= zip(self.cell.extra, np.split(extra, len(self.cell.extra) or 1, axis=1), strict=False)
        return {self.prefix + name: array[..., : self.units] for name, array in found.items()}

    def scales(self) -> tuple[np.ndarray, np.ndarray]:
        rows = self.job.rows
        inward, fed = (np.ones((len(rows), 1, n), "float32") for n in (self.inputs["x"].shape[2], self.width))
        for scale, name in (inward, "input_scale"), (fed[..., : self.units], "recurrent_scale"):
            if self.prefix + name in self.inputs:
                scale[:, 0] = self.inputs[self.prefix + name][rows]
        return inward, fed

    def states(self, arrays: Arrays, before: str = "") -> np.ndarray:
        states = np.zeros((len(self.job.rows), len(self.cell.states), self.width), "float32")
        for block, name in enumerate(self.cell.states):
            if (key := before + self.prefix + name) in arrays:
                states[:, block, : self.units] = arrays[key][self.job.rows]
        return states

    def put_states(self, states: np.ndarray, arrays: Arrays) -> None:
        for block, name in enumerate(self.cell.states):
            if self.prefix + name in arrays:
                arrays[self.prefix + name][self.job.rows] = states[:, block, : self.units]

    def _blocks(self, matrix: np.ndarray, rows: int | None = None) -> np.ndarray:
        blocks = matrix.reshape(len(matrix), matrix.shape[1] // self.units, self.units)
        if self.units == self.width:
            return blocks
        filled = np.zeros((rows or len(blocks), blocks.shape[1], self.width), "float32")
        filled[: len(blocks), :, : self.units] = blocks
        if rows is None:  # times zero, an infinite input would be NaN, and spread to the real units
            filled[..., self.units :] = blocks[..., -1:]
        return filled

    def _vectors(self, names: Sequence[str], blocks: int) -> np.ndarray:
        """The named weights share the blocks equally. One that the layer lacks is zeros."""
        vectors, each = np.zeros((1, blocks, self.width), "float32"), blocks // max(len(names), 1)
        for at, name in enumerate(names):
            if (given := self.inputs.get(self.prefix + name)) is not None:
                vectors[0, at * each : (at + 1) * each, : self.units] = given.reshape(each, self.units)
        return vectors


def _plan(layers: _Layers, mask: np.ndarray, inputs: Arrays) -> tuple[list[_Job], int]:
    """Jobs with about equal numbers of real steps, and how many threads to give them."""
    lengths, directions = mask.sum(axis=1), len(layers.backwards)
    features, columns = inputs["0/kernel"].shape
    # A traced function may have left these sizes open, and the driver checks no bounds.
    if inputs["x"].shape != (*mask.shape, features):
        raise ValueError(
            f"A recurrent layer for {features} features received sequences of shape {inputs['x'].shape} and "
            f"a mask of shape {mask.shape}."
        )
    work = directions * int(lengths.sum()) * (features + layers.units) * columns
    count = max(1, min(_backend.cores(), directions * len(mask), work // _WORTH_A_THREAD))
    groups = max(1, min(count // math.gcd(count, directions), len(mask)))
    order, jobs, start = np.argsort(-lengths, kind="stable"), [], 0
    for group in range(groups):
        rows = order[group::groups].copy()
        records = slice(start, start := start + int(lengths[rows].sum()))
        jobs += [_Job(direction, rows, records) for direction in range(directions)]
    return jobs, count


def _share_out(work: Callable[[_Job], Any], jobs: list[_Job], threads: int) -> list[Any]:
    """The jobs' results in their order, whichever thread has taken each."""
    waiting, results, errors = iter(range(len(jobs))), {}, []

    def take() -> None:
        try:
            for at in waiting:
                results[at] = work(jobs[at])
        except BaseException as error:
            while isinstance(error, SystemError) and error.__cause__:  # Numba wraps an interrupt in these
                error = error.__cause__
            errors.append(error)

    _backend.in_threads(threads, take)
    if errors:
        raise errors.pop()
    return [results[at] for at in range(len(jobs))]


def _mask(inputs: Arrays) -> np.ndarray:
    x, mask = inputs["x"], inputs.get("mask")
    return np.ones(x.shape[:2], bool) if mask is None else mask


def _by_direction(layers: _Layers, y: np.ndarray | None) -> np.ndarray:
    return _nothing(4) if y is None else y.reshape(*y.shape[:2], len(layers.backwards), layers.units)


def _records(saved: np.ndarray | None, job: _Job) -> np.ndarray:
    return _nothing(3) if saved is None else saved[job.direction].reshape(-1, *saved.shape[3:])[job.records]


def _nothing(rank: int) -> np.ndarray:
    return np.empty((0,) * rank, "float32")
