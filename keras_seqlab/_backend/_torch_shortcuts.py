"""PyTorch's part in running a whole sequence through one kernel."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch.autograd import forward_ad

from keras_seqlab._backend import _buffers, _threads
from keras_seqlab._backend._torch_replay import is_recording
from keras_seqlab._types import Arrays, HostRoutine, Named, Tensor

_OPENMP_TEAM = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def cores() -> int:
    return min(_threads.cores(), torch.get_num_threads())


def in_threads(count: int, work: Callable[[], None]) -> None:
    # PyTorch's own threads spin for some milliseconds after each operation, and would slow any others down.
    if count > 1 and _OPENMP_TEAM is not None:
        _OPENMP_TEAM(_TASK(lambda _: work()), None, torch.get_num_threads(), 0)
    else:
        _threads.in_threads(count, work)


def device_type(tensor: Tensor) -> str:
    return "gpu" if tensor.is_cuda else tensor.device.type


def has_cudnn(cell: str) -> bool:
    return torch.cuda.is_available() and torch.backends.cudnn.is_available()


def is_hooked(layer: keras.Layer) -> bool:
    return bool(
        torch.nn.modules.module._has_any_global_hook()
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or layer._compiled_call_impl
    )


def shortcut_obstacle(tensors: Sequence[Tensor], asked: bool) -> str | None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return "the call is being traced"
    if is_recording():
        return "a search is recording the step, to repeat it"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a transform of `torch.func`, or forward-mode differentiation, is active"
    if any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
        return "a tensor is distributed, or of another special class"
    return None


def call_host(routine: HostRoutine, inputs: Named) -> Named:
    if not _needs_gradients(inputs):
        return _tensors(_buffers.forward(routine, False, _arrays(inputs)))
    names = list(_buffers.output_shapes(routine, inputs, keep=False))
    return dict(zip(names, _OnHost.apply((routine, list(inputs), names), *inputs.values()), strict=True))


class _OnHost(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, plan: tuple, *tensors: Tensor) -> tuple[Tensor, ...]:
        routine, names, output_names = context.plan = plan
        outputs = _tensors(_buffers.forward(routine, True, _arrays(dict(zip(names, tensors, strict=True)))))
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors, outputs["saved"])
        return tuple(outputs[name] for name in output_names)

    @staticmethod
    @torch.compiler.disable  # a compiled training step would trace into NumPy and the threads
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        routine, names, output_names = context.plan
        pairs = zip(output_names, output_gradients, strict=True)
        if not (given := {f"d_{name}": gradient for name, gradient in pairs if gradient is not None}):
            return (None,) * (1 + len(names))
        given |= zip([*names, "saved"], context.saved_tensors, strict=True)
        wanted = [name for name, needed in zip(names, context.needs_input_grad[1:], strict=True) if needed]
        return (None, *map(_tensors(_buffers.backward(routine, wanted, _arrays(given))).get, names))


def with_higher_derivatives(outputs: Named, definition: Callable[[Named], Named], inputs: Named) -> Named:
    if not _needs_gradients(inputs):
        return outputs
    plan = definition, list(outputs), list(inputs)
    return dict(zip(outputs, _Switch.apply(plan, *outputs.values(), *inputs.values()), strict=True))


class _Switch(torch.autograd.Function):
    """Sends a gradient on to the kernel's outputs, or past the kernel, through its definition."""

    @staticmethod
    def forward(context: Any, plan: tuple, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.plan, count = plan, len(plan[1])
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors[count:])
        return tuple(output.detach() for output in tensors[:count])

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        definition, output_names, names = context.plan
        given = {name: each for name, each in zip(output_names, gradients, strict=True) if each is not None}
        nested = torch.is_grad_enabled()
        if not given or not (nested or any(map(is_vectorized, given.values()))):
            return (None, *gradients, *[None] * len(names))
        with torch.enable_grad():
            # Views, as one input may be made from another, or stand in two places.
            inputs = {name: x.view_as(x) for name, x in zip(names, context.saved_tensors, strict=True)}
            outputs = definition(inputs)
        sources = {name: x for name, x in inputs.items() if x.requires_grad}
        given = {name: gradient for name, gradient in given.items() if outputs[name].requires_grad}
        targets, options = [outputs[name] for name in given], {"create_graph": nested, "allow_unused": True}
        slopes = (
            torch.autograd.grad(targets, [*sources.values()], [*given.values()], **options) if given else ()
        )
        return (None, *[None] * len(gradients), *map(dict(zip(sources, slopes, strict=False)).get, names))


def is_vectorized(gradient: Tensor) -> bool:
    """Whether a backward pass is running for a whole batch of gradients at once."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or torch._C._are_functorch_transforms_active()


def _needs_gradients(inputs: Named) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.values())


def _arrays(tensors: Named) -> Arrays:
    return {name: tensor.detach().contiguous().numpy(force=True) for name, tensor in tensors.items()}


def _tensors(arrays: Arrays) -> Named:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
