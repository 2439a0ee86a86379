"""Whether a layer or a cell treats each step of each sequence alone, as streams and RTRL need.

Anything else would run on a part of a sequence without complaint, and give a wrong answer. So layers are let
in by name, and a user's functions, which promise to work step by step, are tried on random numbers. A fault
is a clause for the caller's error.
"""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import layers, ops, tree

from keras_seqlab._internals import stand_in_for
from keras_seqlab._types import Nested, Shape, Tensor
from keras_seqlab.layers import BRNN, Recurrent, Standardize
from keras_seqlab.layers._graph import Call, Entrance, Slot, slots_in

_ELEMENTWISE_LAYERS = (
    *(layers.Identity, layers.ActivityRegularization, layers.Embedding, layers.ReLU, layers.LeakyReLU),
    *(layers.ELU, layers.Dropout, layers.SpatialDropout1D, layers.AlphaDropout, layers.GaussianDropout),
    *(layers.GaussianNoise, layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum),
    layers.Minimum,
)
_LAST_AXIS_LAYERS = (layers.Dense, layers.Activation, layers.Masking, Standardize)
_AXIS_LAYERS = (
    *(layers.Concatenate, layers.Softmax, layers.LayerNormalization, layers.RMSNormalization),
    *(layers.BatchNormalization, layers.Normalization, layers.UnitNormalization),
)
# What `keras.ops` and operators leave in a graph. Their classes are not public.
_ELEMENTWISE_OPERATIONS = {
    *("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Negative", "Power", "Square", "Sqrt", "Rsqrt"),
    *("Exp", "Log", "Log1p", "Abs", "Absolute", "Sin", "Cos", "Maximum", "Minimum", "Clip", "Cast", "Where"),
    *("Tanh", "Sigmoid", "Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Silu", "Softplus", "StopGradient"),
    *("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual", "OnesLike", "ZerosLike"),
    *("LogicalAnd", "LogicalOr", "LogicalNot"),
}
_AXIS_OPERATIONS = {
    *("Softmax", "LogSoftmax", "Concatenate", "Split", "Stack", "ExpandDims", "Squeeze", "OneHot"),
    *("Sum", "Mean", "Max", "Min", "Any", "All"),
}
ROWS, STEPS = 3, 7  # of a trial


def described(operation: Any) -> str:
    return f"{type(operation).__name__} '{operation.name}'"


def fault_of_direction(layer: Any) -> str | None:
    if isinstance(layer, BRNN | layers.Bidirectional):
        return f"{described(layer)} is bidirectional, so its outputs depend on steps that are still to come"
    if getattr(layer, "go_backwards", False):
        return f"{described(layer)} has `go_backwards=True`, so it starts from a step that is still to come"
    return None


def is_known(call: Call) -> bool:
    return _axes_mixed_by(call) is not None


def fault_of_call(call: Call, leading: int) -> str | None:
    """How a known call may mix entries along its tensors' `leading` axes: batch, or batch and time."""
    operation, axes = call.operation, _axes_mixed_by(call) or []
    operands = slots_in((call.args, {name: value for name, value in call.kwargs.items() if name != "mask"}))
    rank = max(slot.rank for slot in [*operands, *call.outputs])
    constants = [leaf for leaf in tree.flatten((call.args, call.kwargs)) if _is_constant(leaf)]
    if (
        any(axis % rank < leading for axis in axes)
        or len({slot.rank for slot in operands}) > 1
        or any(len(constant.shape) > rank - leading for constant in constants)
    ):
        return f"{described(operation)} works along the time or batch axis of {operands[0].shape}"
    return fault_of_activation(call, leading)


def fault_of_activation(call: Call, leading: int) -> str | None:
    activation = getattr(call.operation, "activation", None)
    if activation is not None and activation.__module__ != keras.activations.relu.__module__:
        shape = (*call.outputs[0].shape[leading:],)
        trial = random_values((ROWS, STEPS)[:leading] + shape, call.outputs[0].dtype)
        if not treats_alone(activation, trial, leading):
            return f"the activation of {described(call.operation)} works along the time or batch axis"
    return None


def _axes_mixed_by(call: Call) -> list[int] | None:
    operation: Any = call.operation
    if isinstance(operation, Entrance) or is_one_of(
        operation, (*_ELEMENTWISE_LAYERS, layers.TimeDistributed)
    ):
        return []
    if is_one_of(operation, (layers.ReversibleEmbedding,)):
        return [-1] if call.kwargs.get("reverse") else []
    if is_one_of(operation, _LAST_AXIS_LAYERS):
        return [-1]
    if is_one_of(operation, (layers.Conv1D,)):
        pointwise = operation.kernel_size == operation.strides == (1,)
        return [-1] if pointwise and operation.data_format == "channels_last" else [1]
    if is_one_of(operation, (layers.Flatten, layers.Reshape)):
        return [1]
    is_stock = type(operation).__module__.startswith("keras.") and not isinstance(operation, keras.Layer)
    name = type(operation).__name__ if is_stock else None
    if is_one_of(operation, (layers.Rescaling,)):
        return list(range(-max(np.ndim(operation.scale), np.ndim(operation.offset)), 0))
    if is_one_of(operation, (layers.PReLU,)):
        return [axis for axis in range(1, call.outputs[0].rank) if axis not in (operation.shared_axes or ())]
    if name in _AXIS_OPERATIONS or is_one_of(operation, _AXIS_LAYERS):
        return [0] if operation.axis is None else tree.flatten(operation.axis)
    if name == "GetItem":
        return _axes_indexed(call.args[1], call.args[0].rank)
    return [] if name in _ELEMENTWISE_OPERATIONS else None


def _axes_indexed(key: Any, rank: int) -> list[int]:
    """The first axis that `tensor[key]` does not take whole, if any."""
    key = key if isinstance(key, tuple) else (key,)
    if not all(part is None or part is ... or isinstance(part, int | slice) for part in key):
        return [0]
    axis = 0
    for part in key:
        if part is ...:
            axis += rank - sum(other is not None for other in key) + 1
        elif part == slice(None):
            axis += 1
        else:
            return [axis]
    return []


def is_one_of(operation: Any, kinds: tuple[type[keras.Layer], ...]) -> bool:
    """Whether it is such a layer, and not a subclass that computes something else."""
    own: Any = type(operation)
    return any(
        isinstance(operation, kind) and (own.call, own.compute_mask) == (kind.call, kind.compute_mask)
        for kind in kinds
    )


def _is_constant(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | keras.Variable) or ops.is_tensor(leaf)


def fault_of_cell(layer: Recurrent, context: Nested = None) -> str | None:
    """Why the layer may be more than a loop over its step. `context` holds the slots of a call's own."""
    if not is_one_of(layer, (Recurrent,)):
        return f"{described(layer)} overrides `call`, which may do more than `project` and `step`"
    if all(method.__module__.startswith("keras_seqlab.") for method in (layer.project, layer.step)):
        return None
    # At its real weights, which may be zeros, a cell could hide what it reads.
    weights = [(weight, random_values(weight.shape, weight.dtype)) for weight in layer.trainable_weights]
    with keras.StatelessScope(weights):
        inputs = random_values((STEPS, ROWS, layer._input_dim), layer.compute_dtype)
        given = None if context is None else tree.map_structure(sample_for, context)
        stateless = stand_in_for(layer, _memory=None)
        cell = stateless._prepare(ops.swapaxes(inputs, 0, 1), None, None, False, given).cell
        if not treats_alone(lambda inputs: layer.project(inputs, cell), inputs, 2, rows_too=given is None):
            return f"`project` of {described(layer)} reads other steps or sequences than its own"
        if given is not None:  # it has the whole batch, so one cannot be tried alone
            return None
        projected = tree.map_structure(lambda steps: steps[0], layer.project(inputs, cell))
        state = tuple(
            random_values((ROWS, *spec.shape), spec.dtype or layer.compute_dtype)
            for spec in layer._state_specs
        )
        if not treats_alone(lambda pair: layer.step(pair[0], pair[1], cell), (projected, state), 1):
            return f"`step` of {described(layer)} reads other sequences than its own"
    return None


def sample_for(slot: Slot) -> Tensor:
    shape = (ROWS, *(size or STEPS for size in slot.shape[1:]))
    if keras.backend.is_float_dtype(slot.dtype):
        return random_values(shape, slot.dtype)
    return ops.cast(random_values(shape, "float32") > 0.275, slot.dtype)  # any table of ids has 0 and 1


def random_values(shape: Shape, dtype: str) -> Tensor:
    values = np.random.default_rng(len(shape)).uniform(0.05, 0.5, tuple(shape))
    return ops.cast(ops.convert_to_tensor(values.astype("float32")), dtype)


def treats_alone(function: Callable, inputs: Nested, leading: int, rows_too: bool = True) -> bool:
    """Whether entries along the `leading` axes give, alone, what they give among the others."""

    def results(inputs: Nested) -> list[np.ndarray]:
        return [ops.convert_to_numpy(part).astype("float64") for part in tree.flatten(function(inputs))]

    first = tree.flatten(inputs)[0]
    tolerance = 2e-2 if keras.backend.standardize_dtype(first.dtype) in ("float16", "bfloat16") else 1e-4
    whole = results(inputs)
    if any(part.shape[:leading] != tuple(first.shape[:leading]) for part in whole):
        return False

    def agrees_at(places: Iterable[int]) -> bool:
        entry = tuple(slice(place, place + 1) for place in places)
        entry = entry if rows_too else (slice(None), *entry[1:])
        alone = results(tree.map_structure(lambda tensor: tensor[entry], inputs))
        return all(
            one.shape == part[entry].shape
            and np.allclose(one, part[entry], tolerance, tolerance, equal_nan=True)
            for one, part in zip(alone, whole, strict=True)
        )

    # One entry would not do: a reversal leaves the middle in place, and neighbouring ids may be equal.
    sizes = tuple(first.shape[:leading])
    return all(agrees_at(turn % size for size in sizes) for turn in range(max(sizes)))
