"""TensorFlow's part in running a whole sequence through one kernel."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.framework.ops import _gradient_registry
from tensorflow.python.ops.gradients_util import PossibleTapeGradientTypes

from keras_seqlab._backend import _buffers
from keras_seqlab._internals import export_on_the_stack, is_called_from, is_traced_by_the_trainer
from keras_seqlab._types import Arrays, HostRoutine, Named, Shape, Tensor


def device_type(tensor: Tensor) -> str:
    if tensor.device and (own := tf.DeviceSpec.from_string(tensor.device).device_type):
        return own.lower()
    others = {device.device_type for device in tf.config.get_visible_devices()} - {"CPU"}
    return min(others, default="CPU").lower()


def has_cudnn(cell: str) -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def shortcut_obstacle(tensors: Sequence[Tensor], asked: bool) -> str | None:
    if tf.distribute.has_strategy() and device_type(tensors[0]) != "gpu":
        return "there are several devices"
    if pack_tangents(list(tensors))[1]:
        return "forward-mode differentiation is active"
    if tf.executing_eagerly():
        return None
    if _is_compiled():
        return "XLA compiles the call: leave out `jit_compile=True`"
    if export_on_the_stack() or is_called_from("tensorflow.python.ops.parallel_for."):
        return "the call is being traced for an export, or for `tf.vectorized_map`"
    if not (asked or is_traced_by_the_trainer("tensorflow.")):
        return "it is traced outside Keras's own steps, where `use_kernels(True)` has to ask for a kernel"
    return None


def call_host(routine: HostRoutine, inputs: Named) -> Named:
    inputs = {name: tf.convert_to_tensor(tensor) for name, tensor in inputs.items()}
    wanted = [name for name in inputs if name not in routine.constants and _is_taped([inputs[name]])]

    def forward(inputs: Named) -> Named:
        shapes = _buffers.output_shapes(routine, inputs, keep=bool(wanted))
        # This call copies its inputs and not its outputs. The backward pass's does the reverse.
        return _staged(tf.numpy_function, partial(_buffers.forward, routine, bool(wanted)), shapes, inputs)

    if not wanted:
        return forward(inputs)
    names = list(_buffers.output_shapes(routine, inputs, keep=False))

    def function(*tensors: Tensor) -> tuple[list[Tensor], Callable]:
        named = dict(zip(inputs, tensors, strict=True))
        outputs = forward(named)
        saved = outputs.pop("saved")

        def differentiate(*gradients: Tensor) -> list[Tensor | None]:
            pairs = zip(names, gradients, strict=True)
            given = {f"d_{name}": tf.convert_to_tensor(each) for name, each in pairs if each is not None}
            run, shapes = partial(_buffers.backward, routine, wanted), {n: named[n].shape for n in wanted}
            return list(
                map(_staged(tf.py_function, run, shapes, named | given | {"saved": saved}).get, named)
            )

        return list(outputs.values()), differentiate

    return dict(zip(names, custom_gradient(function, list(inputs.values())), strict=True))


def _staged(
    stage: Callable, run: Callable[[Arrays], Arrays], shapes: dict[str, Shape], inputs: Named
) -> Named:
    names = list(inputs)

    # TensorFlow keeps this function for as long as the process runs, so it must hold no tensor or layer.
    def on_host(*tensors: Tensor) -> list[np.ndarray]:
        return [*run({n: np.asarray(x, order="C") for n, x in zip(names, tensors, strict=True)}).values()]

    if tf.executing_eagerly():
        return dict(zip(shapes, map(tf.convert_to_tensor, on_host(*inputs.values())), strict=True))
    outputs = stage(on_host, list(inputs.values()), [tf.float32] * len(shapes))
    for output, shape in zip(outputs, shapes.values(), strict=True):
        output.set_shape(shape)
    return dict(zip(shapes, outputs, strict=True))


def with_higher_derivatives(outputs: Named, definition: Callable[[Named], Named], inputs: Named) -> Named:
    output_names, names = list(outputs), list(inputs)
    sources, graph = [tf.convert_to_tensor(tensor) for tensor in inputs.values()], _graph()
    if graph is None and not _is_taped(sources):
        return outputs

    def differentiate(*gradients: Tensor) -> list[Tensor | None]:
        given = {name: each for name, each in zip(output_names, gradients, strict=True) if each is not None}
        # A tape that still records wants a second derivative. `tf.gradients` and a later trace may.
        if not (
            _is_taped([*sources, *map(tf.convert_to_tensor, given.values())])
            or _graph() is not graph
            or is_called_from("tensorflow.python.ops.gradients_util")
        ):
            return [*gradients, *[None] * len(names)]
        # `tape.jacobian` is tracing by now, and can vectorize an eager loop's gradient only.
        with (
            eager_mode() if graph is None else nullcontext(),
            tf.GradientTape(watch_accessed_variables=False) as tape,
        ):
            apart = dict(zip(names, map(tf.identity, sources), strict=True))
            tape.watch(floats := {name: x for name, x in apart.items() if x.dtype.is_floating})
            defined = definition(apart)
        found = tape.gradient([defined[name] for name in given], floats, list(given.values()))
        return [*[None] * len(gradients), *map(found.get, names)]

    def switch(*tensors: Tensor) -> tuple[list[Tensor], Callable]:
        return list(tensors[: len(output_names)]), differentiate

    return dict(zip(outputs, custom_gradient(switch, [*outputs.values(), *sources]), strict=True))


def custom_gradient(function: Callable, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`tf.custom_gradient` alone would leave the graph and all its weights in a global registry."""
    outputs = list(tf.custom_gradient(function)(*tensors))
    if not tf.executing_eagerly():
        operation = outputs[0].op
        entry = _gradient_registry._registry[operation.get_attr("_gradient_op_type").decode()]
        graph = operation.graph
        graph.seqlab_gradients = [*getattr(graph, "seqlab_gradients", ()), entry["type"]]
        entry["type"] = weakref.proxy(entry["type"])
    return outputs


def _graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _is_compiled() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def _is_taped(tensors: Sequence[Tensor]) -> bool:
    return bool(PossibleTapeGradientTypes(list(tensors)))
