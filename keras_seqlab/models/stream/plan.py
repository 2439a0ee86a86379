"""A model as a pure function of a chunk and a state, or else the reason why it cannot be one.

A tensor is fixed, or a summary of the sequence so far, or a sequence. A sequence has a clock: the windows
that lie between it and the model's inputs. Sequences with one clock get their steps at the same moments.
"""

import enum
import inspect
import math
import re
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple, NoReturn

import keras
from keras import layers, ops, tree

from keras_seqlab import _backend, _internals, _masks
from keras_seqlab._types import Named, Nested, Tensor
from keras_seqlab.layers import (
    CRF,
    LearnedPositionalEncoding,
    Masked,
    MultiHeadAttention,
    PositionalEncoding,
    Recurrent,
    Subsample,
    TransformerDecoder,
    TransformerEncoder,
    _stepwise,
    masked,
)
from keras_seqlab.layers._graph import Call, Entrance, Graph, Slot, slots_in
from keras_seqlab.layers._stepwise import described, is_one_of
from keras_seqlab.layers.recurrent.state import stateful_layers
from keras_seqlab.models.stream import stages
from keras_seqlab.models.stream.stages import Chunk, Specs, Stage, Window

_ATTENTION = (
    *(MultiHeadAttention, TransformerEncoder, TransformerDecoder, layers.MultiHeadAttention),
    *(layers.GroupQueryAttention, layers.Attention),
)
_POOLINGS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.AveragePooling1D, layers.AveragePooling2D)
_GLOBAL_POOLINGS = (layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D)


class Whole(enum.Enum):
    FIXED = enum.auto()
    SO_FAR = enum.auto()


class Steps(NamedTuple):
    clock: tuple = ()
    mask: Hashable = None  # equal only for tensors with the same mask, and None for those without one


class Output(NamedTuple):
    values: Tensor
    present: Tensor | None  # for a sequence, as in `Chunk`
    mask: Tensor | None


class _Staged(NamedTuple):
    stage: Stage
    names: dict[str, str]  # of its states, in the whole model
    source: Slot
    mask: Any  # an argument, or the source for the mask that comes with it
    arguments: dict[str, Any]


class Plan:
    """What the streams of one model share.

    Attributes:
        kinds: For each slot, `Steps` or a `Whole`.
        specs: The states.
        flushes: Whether the end of a sequence may bring further outputs.
        compiled: `run`, compiled once for each set of shapes.
    """

    def __init__(self, model: keras.Model, per_step: Collection[keras.Layer]) -> None:
        self.name, self.graph, self.variables = model.name, Graph(model), model.variables
        self.kinds: dict[Slot, Steps | Whole] = _kinds_of_inputs(self.graph.inputs)
        self.specs: Specs = {}
        self.flushes = False
        self._trusted = {id(each) for layer in per_step for each in [layer, *_internals.layers_in(layer)]}
        self._calls = _needed_calls(self.graph)
        self._staged: dict[Call, _Staged] = {}
        self._fronts: dict[Slot, int] = {}
        if not any(map(self.is_sequence, self.graph.inputs)):
            _refuse(
                f"the time axis of the inputs {[slot.shape for slot in self.graph.inputs]} is not clear",
                "Give each sequence the length None, as in `keras.Input((None, features))`.",
            )
        for call in self._calls:
            self._add(call)
        self.compiled = _backend.compiled_reader(self.run, self.variables)

    def is_sequence(self, slot: Slot) -> bool:
        return isinstance(self.kinds[slot], Steps)

    def clock(self, slot: Slot) -> tuple:
        kind = self.kinds[slot]
        return kind.clock if isinstance(kind, Steps) else ()

    def _mask_of(self, slot: Slot) -> Hashable:
        kind = self.kinds[slot]
        return kind.mask if isinstance(kind, Steps) else None

    def run(
        self, inputs: list[Tensor], present: Tensor | None, final: Tensor | None, state: Named
    ) -> tuple[list[Output], Named]:
        """The outputs for a chunk, and the next state, in which the `final` sequences start afresh."""
        values = {
            slot: _masks.zero_padding(tensor, present) if self.is_sequence(slot) else tensor
            for slot, tensor in zip(self.graph.inputs, map(ops.convert_to_tensor, inputs), strict=True)
        }
        presence: dict[tuple, Tensor | None] = {(): present}
        new: Named = {}
        for call in self._calls:
            if call in self._staged:
                stage, names, source, mask, arguments = self._staged[call]
                mask = _masks.attached_to(values[source]) if mask is source else _filled(mask, values)
                chunk = Chunk(values[source], presence[self.clock(source)], _of_steps(mask), final)
                result = stage.run(
                    chunk, {own: state[name] for own, name in names.items()}, **_filled(arguments, values)
                )
                new |= {name: result.state[own] for own, name in names.items()}
                presence.setdefault(self.clock(call.outputs[0]), result.present)
                outputs = result.outputs
            else:
                args, kwargs = _filled((call.args, call.kwargs), values)
                outputs = call.operation(*args, **kwargs)
            values.update(zip(call.outputs, tree.flatten(outputs), strict=True))
        if final is not None:
            new = {name: _masks.zero_padding(part, ops.logical_not(final)) for name, part in new.items()}
        return [
            Output(values[slot], presence[self.clock(slot)], _of_steps(_masks.attached_to(values[slot])))
            if self.is_sequence(slot)
            else Output(values[slot], None, None)
            for slot in self.graph.outputs
        ], new

    def _add(self, call: Call) -> None:
        layer, kinds = call.operation, [self.kinds[slot] for slot in call.inputs]
        sequences = [kind for kind in kinds if isinstance(kind, Steps)]
        if call.kwargs.get("training"):
            _refuse(f"{described(layer)} is called with `training=True`", "Leave that argument out.")
        if not sequences:
            _check_stateless(layer)
            summary = Whole.SO_FAR if Whole.SO_FAR in kinds else Whole.FIXED
            self.kinds |= dict.fromkeys(call.outputs, summary)
            return
        if fault := _stepwise.fault_of_direction(layer):
            _refuse(fault, "Train a model whose recurrent layers read forwards only.")
        if Whole.SO_FAR in kinds:
            _refuse(f"{described(layer)} gives each step a summary of all time steps, including future ones")
        if len({kind.clock for kind in sequences}) > 1:
            _refuse(
                f"{described(layer)} joins sequences whose steps become known at different moments",
                "Shorten the sequence before it branches, or by the same windows and mask in each branch.",
            )
        if not self._add_stage(call):
            self._check_per_step(call)
            self.kinds |= dict.fromkeys(call.outputs, Steps(sequences[0].clock, self._mask_after(call)))

    def _add_stage(self, call: Call) -> bool:
        """Makes the stage for a layer that remembers, and says whether it is one."""
        layer: Any = call.operation
        inner = layer.layer if is_one_of(layer, (Masked,)) else layer
        is_stock_recurrent = isinstance(layer, layers.RNN) and all(
            method.__module__.startswith("keras.") for method in (layer.call, layer.inner_loop)
        )
        if not isinstance(layer, keras.Layer):
            return self._add_last_step(call)
        others = (Subsample, PositionalEncoding, LearnedPositionalEncoding, layers.ZeroPadding1D)
        known = (*masked.CONVOLUTIONS, *_POOLINGS, *_GLOBAL_POOLINGS, layers.Reshape, *others)
        if not (isinstance(layer, Recurrent) or is_stock_recurrent or is_one_of(inner, known)):
            return False
        arguments = dict(inspect.signature(layer.call).bind(*call.args, **call.kwargs).arguments)
        arguments = {name: value for name, value in arguments.items() if value is not None}
        source, output = arguments.pop(next(iter(arguments))), call.outputs[0]
        arguments.pop("training", None)
        if "positions" in arguments:
            return False
        mask = arguments.pop("mask", None) or arguments.pop("sequences_mask", None)
        if not self.is_sequence(source) or any(map(self.is_sequence, slots_in(arguments))):
            _refuse(
                f"{described(layer)} reads a whole sequence as its {' or '.join(map(repr, arguments))}",
                "If that input does not come in chunks, give it a fixed length in `keras.Input`.",
            )
        if getattr(inner, "data_format", None) == "channels_first":
            _refuse(f"{described(inner)} has `data_format='channels_first'`", "A stream's time is axis 1.")
        # Keras passes no mask to its own recurrent layers beside an initial state.
        has_a_start = "initial_state" in arguments
        reads_its_mask = "mask" in layer.call_signature_parameters and not (
            is_stock_recurrent and has_a_start
        )
        clock, own_mask = self.clock(source), self._mask_of(source)
        identity = mask or (own_mask if reads_its_mask else None)
        kind: Steps | Whole = Steps(clock, identity)

        if isinstance(layer, Recurrent):
            if fault := _stepwise.fault_of_cell(layer, arguments.get("context")):
                _refuse(fault)
            stage = stages.recurrent(layer, identity is not None, has_a_start)
            kind = kind if layer.return_sequences else Whole.SO_FAR
        elif is_stock_recurrent:
            stage = stages.stock_recurrent(layer, output, identity is not None, has_a_start)
            kind = Steps(clock, (mask or own_mask) if layer.supports_masking else None)
            kind = kind if layer.return_sequences else Whole.SO_FAR
        elif isinstance(inner, _GLOBAL_POOLINGS):
            stage = stages.pooling(isinstance(inner, layers.GlobalMaxPooling1D), source, output)
            kind = Whole.SO_FAR
        elif isinstance(inner, layers.Reshape):
            if output.shape[1:2] != source.shape[1:2] or _step_size(output) != _step_size(source):
                _refuse(f"{described(inner)} moves values from one step to another")
            stage = stages.reshaping(output)
        elif isinstance(layer, PositionalEncoding | LearnedPositionalEncoding):
            stage = stages.positional(layer)
        elif isinstance(layer, layers.ZeroPadding1D):
            self._fronts[output] = self._front_of(call)
            stage = stages.unmasking()
        else:
            if fault := _stepwise.fault_of_activation(Call(inner, (), {}, call.outputs), leading=2):
                _refuse(fault)
            window = _window_of(inner, self._fronts.get(source, 0))
            stage = stages.sliding(layer, window, source)
            self.flushes |= window.flushes and window.span > 1
            if not window.keeps_the_length:
                kind = Steps((*clock, (identity, window.first_end, window.stride, window.flushes)))
        self._record(call, stage, source, mask or (source if reads_its_mask else None), arguments)
        self.kinds |= dict.fromkeys(call.outputs, Whole.SO_FAR) | {output: kind}
        return True

    def _add_last_step(self, call: Call) -> bool:
        key = call.args[1] if type(call.operation).__name__ == "GetItem" else None
        if not isinstance(key, tuple) or not all(
            part is ... or isinstance(part, int | slice) for part in key
        ):
            return False
        if key[:2] not in [(slice(None), -1), (slice(None), slice(-1, None))]:
            return False
        self._record(call, stages.last_step(call.args[0], key), call.args[0], None, {})
        self.kinds[call.outputs[0]] = Whole.SO_FAR
        return True

    def _record(self, call: Call, stage: Stage, source: Slot, mask: Any, arguments: dict[str, Any]) -> None:
        names = {}
        for own, spec in stage.specs.items():
            names[own] = unique(f"{call.operation.name}_{own.lstrip('_')}", self.specs)
            self.specs[names[own]] = spec
        self._staged[call] = _Staged(stage, names, source, mask, arguments)

    def _front_of(self, call: Call) -> int:
        """The zeros that a `ZeroPadding1D` puts first, where windows alone read them, as if causal."""
        front, back = call.operation.padding
        readers = [other.operation for other in self._calls if call.outputs[0] in other.inputs]
        readers = [reader.layer if isinstance(reader, Masked) else reader for reader in readers]
        if (
            back
            or call.outputs[0] in self.graph.outputs
            or not all(is_one_of(reader, (*masked.CONVOLUTIONS, *_POOLINGS)) for reader in readers)
            or any(_window_of(reader, front).first_end < 0 for reader in readers)
        ):
            _refuse(
                f"{described(call.operation)} adds steps to the sequence",
                "Pad the front only, just before a convolution or a pooling, and by less than its window.",
            )
        return front

    def _check_per_step(self, call: Call) -> None:
        layer = call.operation
        if id(layer) in self._trusted:
            if not self._passes_a_trial(call):
                _refuse(f"{described(layer)} is listed in `per_step`, but does not treat each step alone")
        elif isinstance(layer, _ATTENTION):
            _refuse(
                f"{described(layer)} attends to future time steps, or to an unlimited number of past ones"
            )
        elif isinstance(layer, CRF):
            _refuse(f"{described(layer)} scores whole sequences", "Stream the layers before it.")
        elif not _stepwise.is_known(call):
            _refuse(
                f"{described(layer)} is not known to treat each step alone",
                "If it does, pass it as in `Stream(model, per_step=[layer])`. Wrap a bare operation in a "
                "`Lambda` first.",
            )
        elif fault := _stepwise.fault_of_call(call, leading=2):
            _refuse(fault)
        elif any(slot.shape[1:2] != (1,) for slot in call.inputs if not self.is_sequence(slot)):
            _refuse(
                f"{described(layer)} joins the sequence with a tensor that has a length of its own",
                "Give that tensor the shape (batch, 1, features).",
            )
        _check_stateless(layer)

    def _passes_a_trial(self, call: Call) -> bool:
        fixed = {slot: _stepwise.sample_for(slot) for slot in call.inputs if not self.is_sequence(slot)}
        sequences = [slot for slot in call.inputs if slot not in fixed]

        def function(tensors: list[Tensor]) -> Nested:
            args, kwargs = _filled(
                (call.args, call.kwargs), fixed | dict(zip(sequences, tensors, strict=True))
            )
            return call.operation(*args, **kwargs)

        samples = [
            _stepwise.sample_for(Slot((None, None, *each.shape[2:]), each.dtype)) for each in sequences
        ]
        return _stepwise.treats_alone(function, samples, 2, rows_too=not fixed)

    def _mask_after(self, call: Call) -> Hashable:
        layer: Any = call.operation
        if given := call.kwargs.get("mask"):
            return given if isinstance(given, Slot) else call
        makes_one = isinstance(layer, layers.Masking) or getattr(layer, "mask_zero", False)
        if makes_one or id(layer) in self._trusted:
            return call
        if not (isinstance(layer, Entrance) or getattr(layer, "supports_masking", False)):
            return None
        masks = {self._mask_of(slot) for slot in call.inputs}
        return masks.pop() if len(masks) == 1 else call


def unique(name: str, taken: Collection[str]) -> str:
    """The name as an identifier, with a number if it is taken."""
    name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    return next(each for each in (name, *(f"{name}_{n + 2}" for n in range(len(taken)))) if each not in taken)


def _filled(nested: Nested, values: dict[Slot, Tensor]) -> Nested:
    return tree.map_structure(lambda leaf: values[leaf] if isinstance(leaf, Slot) else leaf, nested)


def _refuse(reason: str, remedy: str = "Use `model.predict` on whole sequences.") -> NoReturn:
    raise ValueError(f"This model cannot be streamed: {reason}. {remedy}")


def _check_stateless(layer: Any) -> None:
    if isinstance(layer, keras.Layer) and (stateful := stateful_layers(layer)):
        _refuse(
            f"{described(stateful[0])} is stateful and does not read the stream's steps",
            "Copy the weights into a model without `stateful=True`.",
        )


def _kinds_of_inputs(inputs: list[Slot]) -> dict[Slot, Steps | Whole]:
    """Sequences have a free length. In a model without any, they are known by their rank and dtype."""
    sequences = [slot for slot in inputs if slot.shape[1:2] == (None,)]
    if not sequences:
        vectors = [slot for slot in inputs if slot.rank == 2]
        ids = [slot for slot in vectors if not keras.backend.is_float_dtype(slot.dtype)]
        sequences = [slot for slot in inputs if slot.rank > 2] or ids or vectors
        lengths = {slot.shape[1] for slot in sequences}
        sequences = [*sequences, *(slot for slot in ids if slot.shape[1] in lengths)] * (len(lengths) == 1)
    return {slot: Steps() if slot in sequences else Whole.FIXED for slot in inputs}


def _needed_calls(graph: Graph) -> list[Call]:
    needed, calls = set(graph.outputs), []
    for call in reversed(graph.calls):
        if needed.intersection(call.outputs):
            needed.update(call.inputs)
            calls.append(call)
    return calls[::-1]


def _window_of(layer: Any, front: int) -> Window:
    if isinstance(layer, Subsample):
        return Window(layer.factor, layer.factor, flushes=True)
    span = masked.span_of(layer)
    if layer.padding == "same" and span > 1:
        _refuse(
            f"{described(layer)} has `padding='same'`, so it reads future time steps",
            "Train it with 'causal' or 'valid'.",
        )
    return Window(span, layer.strides[0], front + (span - 1 if layer.padding == "causal" else 0))


def _step_size(slot: Slot) -> int:
    return math.prod(size or 0 for size in slot.shape[2:])


def _of_steps(mask: Tensor | None) -> Tensor | None:
    return None if mask is None or len(mask.shape) < 2 else masked.of_steps(mask)
