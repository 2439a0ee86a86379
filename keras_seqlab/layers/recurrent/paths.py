"""Which way a recurrent layer goes through a sequence: a CPU kernel, cuDNN, an ONNX operator or a loop."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, Literal

import keras
from keras import activations, ops

from keras_seqlab import _backend, _checks, _internals
from keras_seqlab._types import Tensor
from keras_seqlab.layers.recurrent import _context, _cudnn, _loops, _onnx, _shortcuts
from keras_seqlab.layers.recurrent._loops import Batch, State

Mode = bool | Literal["auto"]

_MODES: dict[str, Mode] = {"0": False, "false": False, "1": True, "true": True, "auto": "auto", "": "auto"}
_CELL_METHODS = ("build_cell", "step_weights", "project", "step")
_mode = _MODES[_checks.one_of("SEQLAB_KERNELS", os.environ.get("SEQLAB_KERNELS", "").lower(), _MODES)]


def use_kernels(mode: Mode) -> contextlib.AbstractContextManager:
    """Says where recurrent layers may hand a whole sequence to a compiled CPU kernel or to cuDNN.

    The setting holds for the process, or in a `with` statement until that ends. The environment variable
    `SEQLAB_KERNELS` gives the first one: 0, 1 or auto. A function that is already traced keeps its path, so
    compile a model again after a change. Results are the same on every path, up to rounding.

    Args:
        mode: "auto", the default, uses them in eager calls, and in `fit`, `evaluate`, `predict` and their
            `*_on_batch` forms. True adds your own `jax.jit`, `jax.grad` and `tf.function`. Such a function
            cannot be saved, and on JAX has first derivatives in reverse mode only. False turns them off.

    Example:
        >>> layer = ksl.layers.GRU(8, name="gru")
        >>> with ksl.layers.use_kernels(False):
        ...     _ = layer(np.ones((2, 5, 3)))
        >>> ksl.layers.paths_taken(layer)
        {'gru': 'loop, because the kernels are turned off'}
    """
    global _mode
    undo, before = contextlib.ExitStack(), _mode
    _mode = _checks.one_of("mode", mode, ("auto", True, False))
    undo.callback(use_kernels, before)
    return undo


def paths_taken(model: keras.Layer) -> dict[str, str]:
    """How each recurrent layer in `model` ran, when it was last called or traced.

    Returns:
        For each layer's `path`: "CPU kernel", "cuDNN", "ONNX operator", "loop, because ..." or "not called
        yet".

    Example:
        >>> layer = ksl.layers.LSTM(8, layer_norm=True, name="lstm")
        >>> _ = layer(np.ones((2, 5, 3)))
        >>> ksl.layers.paths_taken(layer)
        {'lstm': 'loop, because no kernel has its equations'}
    """
    layers = [model, *_internals.layers_in(model)]
    return {layer.path or layer.name: layer._path_taken for layer in layers if hasattr(layer, "_path_taken")}


def are_on() -> bool:
    return bool(_mode)


def run(layers: Sequence[Any], batches: Sequence[Batch]) -> tuple[list[State], list[Tensor]]:
    """Each layer's final state, and outputs that are the layers' own or all of those joined in one tensor.

    The layers read the same sequences, and have the same `kernel_of` and `return_sequences`. An output is in
    the input's time order and zero at padding, or else that of the last real step.
    """
    if _backend.device_type(batches[0].sequences) == "meta" and kernel_of(layers[0]):
        return [batch.state for batch in batches], list(map(_shaped_like_outputs, layers, batches))
    path = _choose(layers, batches)
    for layer in layers:
        vars(layer)["_path_taken"] = path  # Keras takes longer to set an attribute than a short sequence does
    if path == "CPU kernel":
        states, outputs = _shortcuts.run(_shortcuts.on_the_host, layers, batches)
    elif path == "cuDNN":
        states, outputs = _shortcuts.run(_cudnn.run, layers, batches)
    elif path == "ONNX operator":
        states, outputs = _onnx.run(layers, str(_equations_of(layers[0])), batches)
    else:
        states, outputs = map(list, zip(*map(_loops.run, layers, batches), strict=True))
    for layer, state, batch in zip(layers, states, batches, strict=True):
        _context.check_read(layer, batch.cell._context)
        if layer._memory is not None:
            layer._memory.write(state)
    return states, [ops.cast(output, layers[0].compute_dtype) for output in outputs]


def kernel_of(layer: Any) -> str | None:
    """The name of the layer's equations, if a kernel has them and no subclass has changed them."""
    owner = next(kind for kind in type(layer).__mro__ if "_kernel_name" in vars(kind))
    is_own = all(
        getattr(getattr(layer, name), "__func__", 0) is getattr(owner, name) for name in _CELL_METHODS
    )
    return layer._kernel_name() if is_own else None


def _equations_of(layer: Any) -> str | None:
    """The same, whatever the activations."""
    usual = {"activation": activations.tanh, "recurrent_activation": activations.sigmoid}
    return kernel_of(_internals.stand_in_for(layer, **usual))


def _shaped_like_outputs(layer: Any, batch: Batch) -> Tensor:
    """On PyTorch, Keras infers shapes from tensors without values, and a loop over those takes seconds."""
    outputs = ops.repeat(batch.sequences[..., :1], layer.units, axis=-1)
    return outputs if layer.return_sequences else outputs[:, 0]


def _choose(layers: Sequence[Any], batches: Sequence[Batch]) -> str:
    layer, tensors = layers[0], [tensor for batch in batches for tensor in batch.tensors()]
    if _backend.writes_onnx_operators() and _onnx.fits(layer, _equations_of(layer), batches[0]):
        return "ONNX operator"
    if not _mode:
        return "loop, because the kernels are turned off"
    if kernel_of(layer) is None:
        return "loop, because no kernel has its equations"
    if "_loop" in vars(layer):
        return "loop, because a training method needs its steps"
    if obstacle := _backend.shortcut_obstacle(tensors, asked=_mode != "auto"):
        return f"loop, because {obstacle}"
    device = _backend.device_type(tensors[0])
    if device == "gpu":
        path, obstacle = "cuDNN", next(filter(None, map(_cudnn.obstacle, layers, batches)), None)
    elif device == "cpu":
        path, obstacle = "CPU kernel", _shortcuts.host_obstacle(layer)
    else:
        obstacle = f"no kernel runs on a device of the kind '{device}'"
    return f"loop, because {obstacle}" if obstacle else path


def _calls_the_host(model: keras.Model) -> bool:
    return "CPU kernel" in paths_taken(model).values()


_internals.defer_interrupts_on_jax(_calls_the_host)
