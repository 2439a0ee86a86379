"""A model over sequences, run one step at a time."""

import enum
import inspect
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops, regularizers, tree

from keras_seqlab import _checks, _masks
from keras_seqlab._internals import graph_of, layers_in
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients import _refusals
from keras_seqlab.gradients._refusals import described, refuse
from keras_seqlab.layers import Recurrent
from keras_seqlab.layers._graph import Call, Graph, Slot, slots_in
from keras_seqlab.layers.recurrent import _loops
from keras_seqlab.layers.recurrent.cell import Cell

# For each recurrent call: its "state", whether each sequence has "started", and perhaps its "last" output.
States = dict[int, dict[str, Nested]]


class Kind(enum.Enum):
    STEPS = "a sequence"
    GIVEN = "an input without a time axis"
    FINAL = "a result of the last step"


class Step(NamedTuple):
    outputs: list[Tensor]
    states: States
    penalties: list[tuple[Kind, Tensor]]  # of activity regularizers


class Stepper:
    """Computes `outputs, states = F(states, x)` for one step `x`, which has a time axis of length 1.

    A result without a time axis is what the model would return if the sequence ended here.

    Attributes:
        kinds: What each slot of `graph` holds.
        feeding: The ids of the weights that a state depends on.
    """

    def __init__(self, model: keras.Model, per_step: Collection[keras.Layer]) -> None:
        if graph_of(model) is None and type(model).call is keras.Sequential.call:
            refuse(
                f"Keras has no graph of '{model.name}', whose shapes it could not infer",
                "Start it with a `keras.Input`, and give your own layers a `compute_output_shape`.",
            )
        if graph_of(model) is None:
            refuse(
                f"'{model.name}' has a `call` of its own, so RTRL cannot tell which time steps it mixes",
                "Write it as a Sequential or Functional model, or use `gradients.bptt`.",
            )
        if model.activity_regularizer is not None:
            refuse(f"'{model.name}' has an activity regularizer of its own", "Give it to the last layer.")
        self.graph = Graph(model)
        self._trusted = {id(each) for layer in per_step for each in [layer, *layers_in(layer)]}
        self._recurrent = {
            index: call
            for index, call in enumerate(self.graph.calls)
            if isinstance(call.operation, Recurrent)
        }
        for call in self.graph.calls:
            _refusals.check_direction(call.operation)
        for call in self._recurrent.values():
            if call.kwargs.get("context") is not None:
                refuse(
                    f"{described(call.operation)} is given a `context`, all of which each time step may read"
                )
        if not self._recurrent:
            refuse(f"'{model.name}' runs no recurrent layer of `ksl.layers` over its steps")
        self.kinds = self._input_kinds()
        for call in self.graph.calls:
            self.kinds.update(zip(call.outputs, self._output_kinds(call), strict=True))

        recurrent = self._recurrent.values()
        self._state_calls = {
            *recurrent,
            *self._upstream([slot for call in recurrent for slot in call.inputs]),
        }
        # A layer of the user's may read weights that it does not own.
        owners = [
            model if id(call.operation) in self._trusted else call.operation for call in self._state_calls
        ]
        self.feeding = {id(weight) for owner in owners for weight in getattr(owner, "trainable_weights", ())}

    def _upstream(self, slots: Sequence[Slot], through_starts: bool = True) -> list[Call]:
        """The calls that `slots` depend on."""
        needed, calls = set(slots), []
        for call in reversed(self.graph.calls):
            if needed.intersection(call.outputs):
                calls.append(call)
                is_cut = isinstance(call.operation, Recurrent) and not through_starts
                needed.update(_sequence_slots(call) if is_cut else call.inputs)
        return calls

    def _input_kinds(self) -> dict[Slot, Kind]:
        def reaching(slots: list[Slot]) -> set[Slot]:
            return {slot for call in self._upstream(slots, through_starts=False) for slot in call.inputs}

        recurrent = self._recurrent.values()
        read = reaching([slot for call in recurrent for slot in _sequence_slots(call)])
        starting = reaching([slot for call in recurrent for slot in call.inputs])
        kinds = {}
        for slot in self.graph.inputs:
            looks_timed = slot.rank > 2 or slot.shape[1:] == (None,)
            is_timed = slot in read or (looks_timed and slot not in starting)
            kinds[slot] = Kind.STEPS if is_timed and slot.rank > 1 else Kind.GIVEN
        return kinds

    def _output_kinds(self, call: Call) -> list[Kind]:
        layer: Any = call.operation
        if call.kwargs.get("training"):
            refuse(
                f"{described(layer)} is called with `training=True`, but RTRL runs without dropout or noise"
            )
        regularizer = getattr(layer, "activity_regularizer", None)
        if regularizer is not None and type(regularizer) not in (
            regularizers.L1,
            regularizers.L2,
            regularizers.L1L2,
        ):
            refuse(f"the activity regularizer of {described(layer)} is not known to be a sum over steps")
        if isinstance(layer, Recurrent):
            _refusals.check_cell(layer)
            if any(self.kinds[slot] is not Kind.STEPS for slot in _sequence_slots(call)):
                refuse(f"{described(layer)} reads a sequence that is not made step by step from the inputs")
            starts = slots_in(_arguments(call.args, call.kwargs).get("initial_state"))
            if any(self.kinds[slot] is not Kind.GIVEN for slot in starts):
                refuse(f"{described(layer)} starts from a state that is only known once a sequence has ended")
            first = Kind.STEPS if layer.return_sequences else Kind.FINAL
            return [first, *[Kind.FINAL] * (len(call.outputs) - 1)]

        kinds = {self.kinds[slot] for slot in call.inputs}
        if Kind.STEPS in kinds and len(kinds) > 1:
            refuse(f"{described(layer)} joins a sequence with {(kinds - {Kind.STEPS}).pop().value}")
        if id(layer) not in self._trusted:
            _refusals.check_call(call, leading=2 if Kind.STEPS in kinds else 1)
        elif Kind.STEPS in kinds and any(
            slot.shape[1:2] != call.inputs[0].shape[1:2] for slot in call.outputs
        ):
            refuse(f"{described(layer)} is listed in `per_step`, but does not keep the time axis")
        return [Kind.FINAL if Kind.FINAL in kinds else kinds.pop()] * len(call.outputs)

    def carried(self, states: States) -> States:
        """`states` with every sequence at its start, which for a stateful layer is what it carries now."""
        states = tree.map_structure(ops.zeros_like, states)
        for index, call in self._recurrent.items():
            memory = call.operation._memory
            if memory is not None and _arguments(call.args, call.kwargs).get("initial_state") is None:
                own = states[index]
                memory.check_batch(own["started"])
                own["state"] = tuple(map(ops.stop_gradient, memory.read(own["state"])))
                own["started"] = ops.logical_or(own["started"], memory.has_state())
        return states

    def __call__(
        self,
        x: Sequence[Tensor],
        states: States | None,
        scope: keras.StatelessScope,
        states_only: bool = False,
    ) -> Step:
        """One step inside `scope`. Without `states` it is the first."""
        values = dict(zip(self.graph.inputs, x, strict=True))
        step = Step([], {}, [])

        def filled(leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, Slot) else leaf

        for index, call in enumerate(self.graph.calls):
            if states_only and call not in self._state_calls:
                continue
            layer: Any = call.operation
            args, kwargs = tree.map_structure(filled, (call.args, call.kwargs))
            scope.losses.clear()
            if index in self._recurrent:
                old = None if states is None else states[index]
                results, step.states[index] = _advance(layer, old, **_arguments(args, kwargs))
            else:
                results = tree.flatten(layer(*args, **kwargs))
            values.update(zip(call.outputs, results, strict=True))

            regularizer: Any = getattr(layer, "activity_regularizer", None)
            if len(scope.losses) > (0 if regularizer is None else len(results)):
                refuse(f"{described(layer)} calls `add_loss`, whose term is not known to be a sum over steps")
            for slot, result in zip(call.outputs, results, strict=True) if regularizer else ():
                step.penalties.append((self.kinds[slot], regularizer(result) / result.shape[0]))
        return step if states_only else step._replace(outputs=[values[slot] for slot in self.graph.outputs])


def _advance(
    layer: Recurrent,
    old: dict[str, Nested] | None,
    sequences: Tensor,
    initial_state: Nested = None,
    mask: Tensor | None = None,
    training: bool = False,
    sequences_mask: Tensor | None = None,
) -> tuple[list[Tensor], dict[str, Nested]]:
    """What `Recurrent.call` would return after this step, and what to carry to the next."""
    _checks.sequence_shape(layer, sequences.shape, layer._input_dim)
    mask = _masks.resolve(sequences, mask, sequences_mask, _masks.attached_to(sequences))
    real = None if mask is None else mask[:, 0]
    cell = Cell(layer.step_weights())
    # Choosing the start inside the step lets its derivatives reach a learned or a computed initial state.
    state = layer._start(sequences, initial_state, cell.weights)
    if old is not None:
        state = tuple(_masks.select(old["started"], *pair) for pair in zip(old["state"], state, strict=True))

    inputs = ops.swapaxes(_masks.zero_padding(ops.cast(sequences, layer.compute_dtype), mask), 0, 1)
    stepping, projected, cell = _loops.for_stepping(layer, inputs, cell)
    projected = tree.map_structure(lambda steps: steps[0], projected)
    output, state = _loops.masked_step(stepping, projected, state, cell, real)
    output = _masks.zero_padding(ops.cast(output, layer.compute_dtype), real)

    new = {"state": state, "started": ops.ones((sequences.shape[0],), "bool")}
    if real is not None and not (layer.return_sequences and layer.zero_output_for_mask):
        if old is not None:
            output = _masks.select(real, output, _masks.zero_padding(old["last"], old["started"]))
        new["last"] = output
    if layer.return_sequences:
        output = _masks.attach(output[:, None], mask)
    return [output, *layer._as_returned(state)] if layer.return_state else [output], new


_SIGNATURE = inspect.signature(Recurrent.call)


def _arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a recurrent layer's call, by name."""
    named = _SIGNATURE.bind(None, *args, **kwargs).arguments
    return {name: value for name, value in named.items() if name not in ("self", "context", "context_mask")}


def _sequence_slots(call: Call) -> list[Slot]:
    """What a recurrent call reads at every step: its sequences and their mask."""
    named = _arguments(call.args, call.kwargs)
    return slots_in([value for name, value in named.items() if name != "initial_state"])
