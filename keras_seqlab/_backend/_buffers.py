"""NumPy arrays for a host routine's results, which a framework can take over without a copy."""

import collections
import math
import weakref

import numpy as np

from keras_seqlab._types import Arrays, HostRoutine, Shape

_ALIGNMENT = 64  # bytes. TensorFlow and JAX copy an array that starts elsewhere


class _Spares(collections.deque):
    """Memory that held what earlier steps saved. Fresh pages can take longer than the forward pass does."""


_shared: weakref.WeakValueDictionary[str, _Spares] = weakref.WeakValueDictionary()


def spare_memory() -> object:
    """While anything holds this, a training step uses again what the last one saved its gates in."""
    return _shared.setdefault("spares", _Spares())


def output_shapes(routine: HostRoutine, inputs: dict, keep: bool) -> dict[str, Shape]:
    shapes = routine.shapes({name: tuple(tensor.shape) for name, tensor in inputs.items()})
    return {name: shape for name, shape in shapes.items() if keep or name != "saved"}


def forward(routine: HostRoutine, keep: bool, inputs: Arrays, given: Arrays | None = None) -> Arrays:
    """The outputs, of which some may be written into `given` arrays."""
    outputs = {}
    for name, shape in output_shapes(routine, inputs, keep).items():
        outputs[name] = given[name] if given and name in given else _empty(shape, reuse=name == "saved")
    if not keep:  # training may be over
        _shared.get("spares", _Spares()).clear()
    routine.forward(inputs, outputs)
    return outputs


def backward(routine: HostRoutine, wanted: list[str], inputs: Arrays) -> Arrays:
    gradients = {name: _empty(inputs[name].shape) for name in wanted}
    routine.backward(inputs, gradients)
    return gradients


def _empty(shape: Shape, reuse: bool = False) -> np.ndarray:
    size = math.prod(shape)
    memory = _take_spare() if reuse else None
    if memory is None or memory.size < size + _ALIGNMENT // 4:
        memory = np.empty(size + _ALIGNMENT // 4, "float32")
    skip = -memory.ctypes.data % _ALIGNMENT // 4
    array = np.asarray(memory[skip : skip + size].data)  # its views then keep this array alive, not `memory`
    if reuse:
        weakref.finalize(array, _give_back, memory).atexit = False
    return array.reshape(shape)


def _take_spare() -> np.ndarray | None:
    try:
        return _shared.get("spares", _Spares()).pop()
    except IndexError:
        return None


def _give_back(memory: np.ndarray) -> None:
    _shared.get("spares", _Spares()).append(memory)
