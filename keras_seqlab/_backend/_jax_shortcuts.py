"""JAX's part in running a whole sequence through one kernel."""

import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from keras_seqlab._backend import _buffers
from keras_seqlab._internals import export_on_the_stack, is_called_from, is_traced_by_the_trainer
from keras_seqlab._types import Arrays, HostRoutine, Named, Nested, Shape, Tensor


def device_type(tensor: Tensor) -> str:
    return jax.default_backend() if _is_traced([tensor]) else next(iter(tensor.devices())).platform


def has_cudnn(cell: str) -> bool:
    return cell == "lstm" and jax.default_backend() == "gpu"


def shortcut_obstacle(tensors: Sequence[Tensor], asked: bool) -> str | None:
    if jax.device_count() > 1 and jax.default_backend() != "gpu":
        return "there are several devices"
    if not _is_traced(tensors):
        return None
    if not all(isinstance(size, int) for tensor in tensors for size in tensor.shape):
        return "the call is being traced for its shapes, or for an export"
    if export_on_the_stack() or is_called_from("jax._src.export."):
        return "the call is being traced for an export"
    if not (asked or is_traced_by_the_trainer("jax.")):
        return "it is traced outside Keras's own steps, where `use_kernels(True)` has to ask for a kernel"
    return None


def call_host(routine: HostRoutine, inputs: Named) -> Named:
    if not _is_traced(inputs.values()):
        arrays = {name: np.asarray(tensor, order="C") for name, tensor in inputs.items()}
        return jax.tree.map(jax.device_put, _buffers.forward(routine, False, arrays))

    # XLA would map fresh pages for `saved` at every step. So that stays on the host, and XLA passes a ticket
    # on. Only this call's latest is kept, and a backward pass that comes with another computes its own.
    latest: dict[int, np.ndarray] = {}
    tickets = itertools.count()

    def run_forward(inputs: Arrays, outputs: Arrays) -> None:
        keep = "ticket" in outputs
        latest.clear()
        found = _buffers.forward(routine, keep, inputs, outputs)
        if keep:
            outputs["ticket"][...] = ticket = next(tickets) % 2**31
            latest[ticket] = found["saved"]

    def run_backward(inputs: Arrays, gradients: Arrays) -> None:
        saved = latest.pop(int(inputs["ticket"]), None)
        saved = _buffers.forward(routine, True, inputs)["saved"] if saved is None else saved
        routine.backward(inputs | {"saved": saved}, gradients)

    shapes = _buffers.output_shapes(routine, inputs, keep=False)

    def save(primals: Named) -> tuple[Named, Nested]:
        inputs = {name: primal.value for name, primal in primals.items()}
        outputs = _staged(run_forward, shapes | {"ticket": ()}, inputs)
        wanted = [name for name in inputs if primals[name].perturbed and name not in routine.constants]
        return outputs, (inputs | {"ticket": outputs.pop("ticket")}, dict.fromkeys(wanted))

    def differentiate(kept: Nested, output_gradients: Named) -> tuple[Named]:
        inputs, wanted = kept
        given = {f"d_{name}": d for name, d in output_gradients.items() if not isinstance(d, SymbolicZero)}
        found = _staged(run_backward, {name: inputs[name].shape for name in wanted}, inputs | given)
        return ({name: found.get(name) for name in inputs if name != "ticket"},)

    function = jax.custom_vjp(lambda inputs: _staged(run_forward, shapes, inputs))
    function.defvjp(save, differentiate, symbolic_zeros=True)
    return function(inputs)


def _staged(fill: Callable[[Arrays, Arrays], None], shapes: dict[str, Shape], inputs: Named) -> Named:
    def callback(_: object, outputs: Named, inputs: Named) -> None:
        fill(*({name: np.asarray(buffer) for name, buffer in side.items()} for side in (inputs, outputs)))

    dtypes = dict.fromkeys(shapes, "float32") | {"ticket": "int32"}
    results = {name: jax.ShapeDtypeStruct(shape, dtypes[name]) for name, shape in shapes.items()}
    return buffer_callback(callback, results, vmap_method="sequential")(inputs)


def _is_traced(tensors: Nested) -> bool:
    return any(isinstance(tensor, jax.core.Tracer) for tensor in tensors)
