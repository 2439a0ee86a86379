"""A loop that runs its Python once, notes PyTorch's calls, and then repeats those alone.

Keras spends many times as long on a small operation as PyTorch does. The record lasts for one loop, so it
cannot go stale. A turn that reads a value or writes in place is not replayed, and the plain loop goes on.
"""

import contextvars
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from keras import ops, tree

from keras_seqlab import _internals
from keras_seqlab._types import Nested, Tensor

_VARIES = object()  # in the place of a value that each turn computes anew
_PLAIN = (int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_RECORDING = contextvars.ContextVar("recording", default=False)
# Their answers are the same at every turn. `__get__` stands for `shape`, `dtype` and the other attributes.
_DESCRIBING = {"__get__", "__len__", "dim", "is_floating_point", "numel", "size"}
_OVERWRITING = {"__setitem__", "__iand__", "__ior__", "__ixor__"}
_SHAPED_BY_VALUES = {"argwhere", "bincount", "masked_select", "nonzero", "repeat_interleave", "unique"}


def is_recording() -> bool:
    return _RECORDING.get()


def replayed_loop(goes_on: Callable[..., Tensor], turn: Callable[..., Nested], state: tuple) -> Nested:
    if not goes_on(*state):
        return state
    state = _internals.with_sorted_keys(state)
    # One tensor may stand in two places, so each gets an object of its own. Every turn has the same layout.
    parts = [part.detach().contiguous() for part in tree.flatten(state)]
    structure, kinds = tree.map_structure(lambda _: 0, state), [(x.shape, x.dtype) for x in parts]
    with _Record(parts) as record:
        state = _internals.with_sorted_keys(tuple(turn(*tree.pack_sequence_as(structure, parts))))
        again, parts = goes_on(*state), [part.contiguous() for part in tree.flatten(state)]
    if not record.is_whole or kinds != [(x.shape, x.dtype) for x in parts]:
        return ops.while_loop(goes_on, turn, state)
    replay = record.finish([again, *parts])
    del state
    with torch.inference_mode():
        while again:
            again, *parts = replay(parts)
    return tree.pack_sequence_as(structure, parts)


class _Call(NamedTuple):
    """The numbers are places in the list of a turn's values."""

    function: Callable[..., Any]
    arguments: tuple[int, ...]
    options: tuple[tuple[str, int], ...]


class _Record(torch.overrides.TorchFunctionMode):
    """The calls that depend on `inputs`, each once. The result of any other call is kept as a constant."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.is_whole = True  # until something happens that the calls alone would not repeat
        self._values: list[Any] = [_VARIES] * len(inputs)
        # By `id`. The references are weak, or a turn would hold all its intermediate results at once.
        self._tensors = {id(tensor): (weakref.ref(tensor), place) for place, tensor in enumerate(inputs)}
        self._plain: dict[tuple[type, str], int] = {}
        self._calls: dict[_Call, int] = {}
        self._viewed: dict[int, int] = {}  # for each view, the place of the tensor that it looks into

    def __enter__(self) -> "_Record":
        self._token = _RECORDING.set(True)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        _RECORDING.reset(self._token)
        super().__exit__(*error)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = function(*args, **kwargs), getattr(function, "__name__", "")
        if (name in _DESCRIBING and not isinstance(result, torch.Tensor)) or (
            name == "to" and result is args[0]
        ):
            return result  # most calls end here
        options = tuple((option, self._place_of(value)) for option, value in kwargs.items())
        call = _Call(function, tuple(map(self._place_of, args)), options)
        if _overwrites(name, kwargs) or (_is_shaped_by_values(name, args) and self._varying(call)):
            self.is_whole = False
        self._note(call, args[0] if args else None, result)
        return result

    def _note(self, call: _Call, first: Any, result: Any) -> None:
        varying = self._varying(call)
        if isinstance(result, tuple | list) and all(isinstance(part, torch.Tensor) for part in result):
            whole = self._place_of_call(call, result)
            for index, part in enumerate(result):
                self._note(_Call(operator.getitem, (whole, self._place_of(index)), ()), None, part)
        elif not isinstance(result, torch.Tensor):
            self.is_whole &= not varying  # Python has read a value, and may act on it
        elif type(result) not in (torch.Tensor, torch.nn.Parameter):
            self.is_whole = False  # a sharded tensor does some of its work out of sight
        elif varying and varying == [*call.arguments[:1]] and _is_view(result, first):
            self._bind(result, self._place_of_view(result, first))
        else:
            self._bind(result, self._place_of_call(call, result))

    def _bind(self, tensor: Tensor, place: int) -> int:
        self._tensors[id(tensor)] = weakref.ref(tensor), place
        return place

    def _place_of_view(self, view: Tensor, tensor: Tensor) -> int:
        """A chain of reshapes and transposes takes one call, or none."""
        place = self._place_of(tensor)
        if view.shape == tensor.shape and view.stride() == tensor.stride():
            return place
        source = self._viewed.get(place, place)
        layout = self._constant(tuple(view.shape)), self._constant(view.stride())
        place = self._place_of_call(_Call(torch.as_strided, (source, *layout), ()), view)
        self._viewed[place] = source
        return place

    def _place_of_call(self, call: _Call, result: Any) -> int:
        if call not in self._calls:
            self._calls[call] = self._new(_VARIES if self._varying(call) else result)
        return self._calls[call]

    def _place_of(self, value: Any) -> int:
        if isinstance(value, torch.Tensor):
            known = self._tensors.get(id(value))
            return known[1] if known and known[0]() is value else self._bind(value, self._new(value))
        if isinstance(value, tuple | list) and any(isinstance(part, torch.Tensor) for part in value):
            return self._place_of_call(_Call(_together, tuple(map(self._place_of, value)), ()), value)
        return self._constant(value)

    def _constant(self, value: Any) -> int:
        if not _is_plain(value):
            self.is_whole &= isinstance(value, np.ndarray)  # anything else might hide a tensor
            return self._new(value)
        key = type(value), repr(value)
        if key not in self._plain:
            self._plain[key] = self._new(value)
        return self._plain[key]

    def _new(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _varying(self, call: _Call) -> list[int]:
        return [place for place in _places(call) if self._values[place] is _VARIES]

    def finish(self, outputs: Sequence[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
        """The function from new inputs to these outputs. It drops each value after its last use."""
        results, plan = [self._place_of(output) for output in outputs], []
        needed = set(results)
        for call, result in reversed(self._calls.items()):
            if result in needed and self._values[result] is _VARIES:
                plan.append((*call, result, set(self._varying(call)) - needed))
                needed.update(_places(call))
        plan.reverse()
        constants = [value if place in needed else None for place, value in enumerate(self._values)]

        def replay(inputs: list[Tensor]) -> list[Tensor]:
            values = constants.copy()
            values[: len(inputs)], read = inputs, values.__getitem__
            for function, arguments, options, result, spent in plan:
                named = {name: values[place] for name, place in options} if options else {}
                values[result] = function(*map(read, arguments), **named)
                for place in spent:
                    values[place] = None
            return [*map(read, results)]

        return replay


def _places(call: _Call) -> list[int]:
    return [*call.arguments, *(place for _, place in call.options)]


def _together(*parts: Any) -> tuple:
    return parts


def _overwrites(name: str, kwargs: dict) -> bool:
    by_name = name in _OVERWRITING or (name.endswith("_") and not name.endswith("__"))
    return by_name or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def _is_shaped_by_values(name: str, args: tuple) -> bool:
    if name == "__getitem__":
        indices = args[1] if isinstance(args[1], tuple) else args[1:]
        return any(getattr(index, "dtype", None) is torch.bool for index in indices)
    return name in _SHAPED_BY_VALUES or (name == "where" and len(args) == 1)


def _is_plain(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, _PLAIN)


def _is_view(result: Tensor, tensor: Any) -> bool:
    is_alike = isinstance(tensor, torch.Tensor) and tensor.dtype == result.dtype
    return is_alike and result.data_ptr() == tensor.data_ptr() != 0
