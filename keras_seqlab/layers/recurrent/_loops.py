"""The loop over a cell's step. `plain` is the definition of every recurrent layer."""

import dataclasses
from typing import Protocol

from keras import ops, tree

from keras_seqlab import _backend, _internals, _masks
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.layers import _precision
from keras_seqlab.layers.recurrent import _chunks
from keras_seqlab.layers.recurrent.cell import Cell
from keras_seqlab.layers.recurrent.state import StateSpec

State = tuple[Tensor, ...]


class Equations(Protocol):
    """What a loop needs of a recurrent layer."""

    go_backwards: bool
    return_sequences: bool
    compute_dtype: str
    _state_specs: list[StateSpec]

    @property
    def output_dim(self) -> int: ...
    def project(self, inputs: Tensor, cell: Cell) -> Nested: ...
    def step(self, projected: Nested, state: State, cell: Cell) -> tuple[Tensor, State]: ...
    def _loop(self, run: "Run") -> tuple[State, Tensor]: ...


@dataclasses.dataclass
class Run:
    """Everything that one pass over a batch needs. Time is the first axis of `inputs` and `mask`."""

    inputs: Tensor
    mask: Tensor | None
    state: State
    cell: Cell
    nudges: dict[str, Tensor] | None = None  # the cell's nudges for every step


@dataclasses.dataclass
class Batch:
    """The same as it reaches a layer: the batch is the first axis, and padding may hold anything."""

    sequences: Tensor
    mask: Tensor | None
    state: State
    cell: Cell
    input_scale: Tensor | None  # of dropout: (batch, features)

    def tensors(self) -> list[Tensor]:
        given = (self.sequences, self.mask, self.input_scale, self.cell._dropout_scale)
        return [x for x in (*given, *self.state, *self.cell.weights.values()) if x is not None]

    def dropped(self) -> Tensor:
        """The sequences after dropout, with zeros at padding."""
        sequences = _masks.zero_padding(self.sequences, self.mask)
        return sequences if self.input_scale is None else sequences * self.input_scale[:, None]

    def time_major(self) -> Run:
        mask = None if self.mask is None else ops.transpose(self.mask)
        return Run(ops.transpose(self.dropped(), (1, 0, 2)), mask, self.state, self.cell)


def run(layer: Equations, batch: Batch) -> tuple[State, Tensor]:
    """The final state from the layer's own loop, and every step's output or the last real one."""
    run = batch.time_major()
    context = run.cell._context
    read = [] if context is None else tree.flatten(context.values)
    plainly = _backend.needs_one_loop([run.inputs, *run.cell.weights.values(), *read])
    state, outputs = plain(layer, run) if plainly else layer._loop(run)
    outputs = batch_major(ops.cast(outputs, layer.compute_dtype), run.mask)
    if layer.return_sequences:
        return state, outputs
    return state, (_masks.first_real if layer.go_backwards else _masks.last_real)(outputs, batch.mask)


def batch_major(values: Tensor, time_major_mask: Tensor | None) -> Tensor:
    return ops.swapaxes(_masks.zero_padding(values, time_major_mask), 0, 1)


def plain(layer: Equations, run: Run, traced: bool = False) -> tuple[State, Nested]:
    """The final state, and each step's output or whole trace."""
    stepping, projected, weights = for_stepping(layer, run.inputs, run.cell)

    def advance(state: State, slices: Nested) -> tuple[State, Nested]:
        cell = weights._recording() if traced else weights
        if "nudges" in slices:
            cell = dataclasses.replace(cell, _nudges=slices["nudges"])
        output, state = masked_step(stepping, slices["projected"], state, cell, slices.get("real"))
        return state, output if cell._gates is None else _trace(layer, cell._gates, state, output)

    sequences = {"projected": projected, "real": run.mask, "nudges": run.nudges}
    sequences = {name: values for name, values in sequences.items() if values is not None}
    step = _backend.keeping_products(advance) if run.cell.training else advance
    return _backend.scan(step, run.state, sequences, reverse=layer.go_backwards)


def for_stepping(layer: Equations, inputs: Tensor, cell: Cell) -> tuple[Equations, Nested, Cell]:
    """The layer whose `step` to call, its projected inputs and its cell.

    Under mixed precision only `project` runs in 16 bits. A state that gains 0.01 a step would stop at 4 in
    bfloat16, and a forget gate of 0.999 would be 1.
    """
    projected = layer.project(inputs, cell)
    if _precision.at_least_float32(layer.compute_dtype) == layer.compute_dtype:
        return layer, projected, cell
    context = cell._context and dataclasses.replace(
        cell._context, values=_precision.widen(cell._context.values)
    )
    cell = dataclasses.replace(cell, weights=_precision.widen(cell.weights), _context=context)
    return _internals.as_if_in(layer, "float32"), _precision.widen(projected), cell


def masked_step(
    layer: Equations, projected: Nested, state: State, cell: Cell, real: Tensor | None
) -> tuple[Tensor, State]:
    """The layer's `step`, after which the sequences that are not `real` still have their old state."""
    output, new_state = layer.step(projected, state, cell)
    _check_step(layer, output, new_state, state)
    if real is None or _backend.is_plainly_full(real):
        return output, tuple(new_state)
    return output, tuple(_masks.select(real, new, old) for new, old in zip(new_state, state, strict=True))


def in_chunks(layer: Equations, run: Run) -> tuple[State, Tensor]:
    """The plain loop, projecting a chunk of steps at a time, which saves memory and time in training."""
    steps = run.inputs.shape[0]
    if _backend.is_shape_probe(run.inputs) or (steps is not None and steps <= _chunks.STEPS):
        return plain(layer, run)

    def run_chunk(state: State, chunk: dict[str, Tensor]) -> tuple[State, Tensor]:
        return plain(layer, Run(chunk["inputs"], chunk.get("mask"), state, run.cell))

    chunks = _chunks.split(run.inputs, run.mask)
    state, outputs = _backend.scan(run_chunk, run.state, chunks, reverse=layer.go_backwards)
    return state, _chunks.join(outputs, run.inputs)


def _trace(layer: Equations, gates: dict[str, Tensor], state: State, output: Tensor) -> dict[str, Tensor]:
    names = [*(spec.name for spec in layer._state_specs), "output"]
    rest = dict(zip(names, [*state, output], strict=True))
    if hidden := sorted(gates.keys() & rest.keys()):
        raise ValueError(
            f"{type(layer).__name__} has gates named like a state or the output, so a trace cannot show "
            f"both: {hidden}. Rename them."
        )
    return gates | rest


def _check_step(layer: Equations, output: Tensor, new_state: State, state: State) -> None:
    if (
        output.shape[-1] != layer.output_dim
        or not isinstance(new_state, tuple | list)
        or len(new_state) != len(state)
    ):
        raise ValueError(
            f"{type(layer).__name__}.step must return an output of width `output_dim` ({layer.output_dim}) "
            f"and a tuple of {len(state)} states. It returned an output of shape {tuple(output.shape)} "
            f"and the states {tree.map_structure(lambda part: list(part.shape), new_state)}."
        )
