"""A Sequential or Functional model as a flat list of calls, with the models inside it opened up."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops, tree

from keras_seqlab import _masks
from keras_seqlab._internals import calls_in, graph_of, is_implicit_mask
from keras_seqlab._types import Nested, Shape, Tensor
from keras_seqlab.layers import WeightNoise


@dataclasses.dataclass(eq=False)
class Slot:
    """The place of one tensor in the graph."""

    shape: Shape
    dtype: str

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclasses.dataclass(eq=False)
class Call:
    """`outputs = operation(*args, **kwargs)`, with slots where the tensors go."""

    operation: Any  # a layer, an operation of `keras.ops` or an `Entrance`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Slot]

    @property
    def inputs(self) -> list[Slot]:
        return slots_in((self.args, self.kwargs))


@dataclasses.dataclass(frozen=True)
class Entrance:
    """What a model does to one of its inputs: it casts it, and gives it the mask that is passed beside it."""

    dtype: str
    name: str

    def __call__(self, tensor: Tensor, mask: Tensor | None = None) -> Tensor:
        mask = _masks.attached_to(tensor) if mask is None else mask
        cast = ops.cast(tensor, self.dtype)
        return cast if mask is None else _masks.attach(ops.copy(cast), mask)


class Graph:
    """The calls of a model for which `graph_of` finds a graph.

    Attributes:
        inputs, outputs: The slots of the model's own inputs and outputs.
        calls: In an order in which they can run.
    """

    def __init__(self, model: keras.Model) -> None:
        self._function = graph_of(model)
        self.inputs = [_slot(tensor) for tensor in self._function.inputs]
        self.calls: list[Call] = []
        self.outputs = self._open(self._function, self.inputs, [None] * len(self.inputs))

    @property
    def input_names(self) -> list[str]:
        structure = self._function.input
        return sorted(structure) if isinstance(structure, dict) else [x.name for x in self._function.inputs]

    def flatten_inputs(self, x: Nested) -> list[Any]:
        """The leaves of `x` in the order of `inputs`."""
        names = self.input_names
        if isinstance(x, dict) and set(names) <= set(x):
            x = [x[name] for name in names]
        elif isinstance(x, dict):
            raise ValueError(f"The model takes the inputs {names}. Received the keys {list(x)}.")
        leaves = tree.flatten(x)
        if len(leaves) != len(self.inputs):
            raise ValueError(f"The model takes {len(self.inputs)} input arrays. Received {len(leaves)}.")
        return leaves

    def pack_outputs(self, leaves: Sequence[Any]) -> Nested:
        """`leaves`, one for each of `outputs`, nested as the model returns them."""
        packed = tree.pack_sequence_as(self._function.output, leaves)
        return packed[0] if isinstance(packed, list | tuple) and len(packed) == 1 else packed

    def _open(self, function: keras.Model, inputs: Sequence[Slot], masks: Sequence[Any]) -> list[Slot]:
        slots: dict[int, Slot] = {}
        for tensor, given, mask in zip(function.inputs, inputs, masks, strict=True):
            slots[id(tensor)] = Slot(given.shape, tensor.dtype)
            self.calls.append(
                Call(Entrance(tensor.dtype, tensor.name), (given,), {"mask": mask}, [slots[id(tensor)]])
            )

        def placed(value: Any) -> Any:
            return slots[id(value)] if isinstance(value, keras.KerasTensor) else value

        for operation, args, kwargs, results in calls_in(function):
            if args and is_implicit_mask(kwargs.get("mask"), args[0]):
                kwargs = {name: value for name, value in kwargs.items() if name != "mask"}
            args, kwargs = tree.map_structure(placed, (args, kwargs))
            outputs = self._add(Call(operation, args, dict(kwargs), list(map(_slot, results))))
            slots.update(zip(map(id, results), outputs, strict=True))
        return [slots[id(tensor)] for tensor in function.outputs]

    def _add(self, call: Call) -> list[Slot]:
        layer = call.operation
        is_plain = not call.kwargs.get("training") and getattr(layer, "activity_regularizer", None) is None
        if is_plain and isinstance(layer, WeightNoise):  # outside training it only passes the call on
            kwargs = {**(call.kwargs.pop("options", None) or {}), **call.kwargs}
            for name in {"mask", "training"} - set(layer.layer.call_signature_parameters):
                kwargs.pop(name, None)
            return self._add(Call(layer.layer, call.args, kwargs, call.outputs))
        function = graph_of(layer) if is_plain and len(call.args) == 1 else None
        if function is not None:
            inputs = tree.flatten(call.args)
            masks = tree.flatten(call.kwargs.get("mask"))
            masks = masks if len(masks) == len(inputs) else [None] * len(inputs)
            ranks = [len(tensor.shape) for tensor in function.inputs]
            same_nesting = isinstance(call.args[0], dict) == isinstance(function.input, dict)
            if same_nesting and [slot.rank for slot in inputs] == ranks:
                return self._open(function, inputs, masks)
        self.calls.append(call)
        return call.outputs


def slots_in(nested: Nested) -> list[Slot]:
    return [leaf for leaf in tree.flatten(nested) if isinstance(leaf, Slot)]


def _slot(tensor: keras.KerasTensor) -> Slot:
    return Slot(tuple(tensor.shape), tensor.dtype)
