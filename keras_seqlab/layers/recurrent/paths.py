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
    """Sets where recurrent layers may use a compiled CPU kernel or cuDNN instead of their loop.

    The setting holds for the whole process or, in a `with` statement, until the block ends. The environment
    variable `SEQLAB_KERNELS` (0, 1 or auto) gives the initial setting. A function that is already traced
    keeps its path, so compile a model again after a change. All paths give the same results, up to rounding.

    A layer falls back to its loop in an export, under `vmap`, for second and forward-mode derivatives, with
    `jit_compile=True` on TensorFlow, and in compiled steps under `keras.RematScope`. So does a subclass that
    changes the equations or the weights. The CPU kernels are also not used when there are several devices.

    Args:
        mode: "auto", the default, uses kernels in eager calls, and in `fit`, `evaluate`, `predict` and their
            `*_on_batch` forms. True also uses them in your own `tf.function`, `jax.jit` or `jax.grad`, and in
            your own `train_step` on JAX. Such a function cannot be saved, and on JAX it has only first
            derivatives in reverse mode. False turns the kernels off.

    Note: The CPU kernels
        - They are compiled on their first use on a machine. Numba caches the result beside the package, or
          else in the user's cache folder or `NUMBA_CACHE_DIR`. If none is writable, every process compiles.
        - They use every core that the process may use, or on PyTorch as many threads as PyTorch does. Set
          `OMP_NUM_THREADS` to limit that, especially in a container with a CPU quota.
        - Outputs do not depend on the number of threads, but the weights' gradients round differently. To
          repeat or resume a run bit for bit, use the same number of threads and the same path.
        - The memory for the saved gates is reused from one training step to the next. Inference frees it,
          and so does deleting the model.
        - On JAX, Ctrl-C stops the model at the end of the batch, so that it keeps its weights. A second
          Ctrl-C stops it at once.

    Note: cuDNN
        The GPU must be available when the layer is built. As with Keras's own layers, a layer that can use
        cuDNN turns `jit_compile` off on TensorFlow. To keep one layer from using it, pass `use_cudnn=False`.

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
    """Reports how each recurrent layer in `model` ran when it was last called or traced.

    Returns:
        A dictionary from each layer's `path` to "CPU kernel", "cuDNN", "ONNX operator", "loop, because ..."
        or "not called yet".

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
