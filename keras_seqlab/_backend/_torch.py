"""PyTorch. What differs from `_default`, which says what each function does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import numpy as np
import torch
from keras import tree
from torch.autograd.forward_ad import unpack_dual
from torch.nn.attention import SDPBackend, sdpa_kernel

from keras_seqlab._backend import _torch_ctc, _torch_lean_scan
from keras_seqlab._backend._eager import python_scan
from keras_seqlab._backend._torch_attention import fused_attention, write_slots  # noqa: F401
from keras_seqlab._backend._torch_dense import (  # noqa: F401
    affine,
    at_real_steps,
    fused_adam,
    fused_norm,
    fuses_adam,
    sum_of_squares,
)
from keras_seqlab._backend._torch_replay import is_recording, replayed_loop  # noqa: F401
from keras_seqlab._backend._torch_shortcuts import (  # noqa: F401
    call_host,
    cores,
    device_type,
    has_cudnn,
    in_threads,
    is_hooked,
    is_vectorized,
    shortcut_obstacle,
    with_higher_derivatives,
)
from keras_seqlab._internals import Export, export_on_the_stack
from keras_seqlab._types import Backward, Forward, Function, Named, Nested, ScanStep, Tensor

COMPILES_EACH_SHAPE = False


def compiled_reader(function: Callable, variables: Sequence[keras.Variable]) -> Callable:
    return without_gradients(function)


def updater(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> Callable[[list[Tensor]], None]:
    return without_gradients(lambda gradient: optimizer.apply(gradient, weights))


def without_gradients(function: Function) -> Function:
    return torch.no_grad()(function)


def vjp(function: Callable, primals: Nested) -> tuple[Nested, Callable, Nested]:
    if torch._C._are_functorch_transforms_active():  # `torch.func` is slower, but the only way inside `vmap`
        outputs, pull, extras = torch.func.vjp(function, primals, has_aux=True)
        return outputs, lambda cotangents: pull(cotangents)[0], extras

    nested = torch.is_grad_enabled()
    sources = [
        x.view_as(x) if nested and x.requires_grad else x.detach().requires_grad_()
        for x in tree.flatten(primals)
    ]
    with torch.enable_grad():
        outputs, extras = function(tree.pack_sequence_as(primals, sources))

    def pullback(cotangents: Nested) -> Nested:
        pairs = zip(tree.flatten(outputs), tree.flatten(cotangents), strict=True)
        connected = [pair for pair in pairs if pair[0].requires_grad]
        if not connected or not sources:
            return tree.map_structure(torch.zeros_like, primals)
        targets, seeds = zip(*connected, strict=True)
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "materialize_grads": True}
        return tree.pack_sequence_as(primals, torch.autograd.grad(targets, sources, seeds, **options))

    return outputs if nested else tree.map_structure(torch.detach, outputs), pullback, extras


def vmap(function: Callable, arguments: Nested) -> Nested:
    return torch.func.vmap(function)(arguments)


def plain_kernels() -> AbstractContextManager:
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    before = generator_states()
    torch.manual_seed(seed)
    try:
        yield
    finally:
        set_generator_states(before)


def holds_a_loop(function: Function) -> Function:
    # `torch.compile` would unroll the loop, and compile for minutes at every new length.
    return torch.compiler.disable(function)


@holds_a_loop
def scan(step: ScanStep, carry: Nested, sequences: Nested, reverse: bool = False) -> tuple[Nested, Nested]:
    return python_scan(step, carry, sequences, reverse, torch.unbind, torch.stack)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: Nested, *tensors: Tensor) -> tuple[Tensor, ...]:
        forward, _, names = context.passes = passes
        outputs, saved = forward(dict(zip(names, tensors, strict=True)))
        context.structure = tree.map_structure(lambda _: 0, saved)
        context.save_for_backward(*tensors, *tree.flatten(saved))
        return tuple(output.clone() for output in outputs)  # the caller may change them in place

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        forward, backward, names = context.passes
        tensors = context.saved_tensors
        inputs = {name: tensors[at] for at, name in enumerate(names)}  # PyTorch 2.9 cannot compile `zip` here
        if torch.is_grad_enabled():  # second derivatives need the saved tensors' own history
            saved = forward(inputs)[1]
        else:
            saved = tree.pack_sequence_as(context.structure, tensors[len(names) :])
        wanted = [name for name, needed in zip(names, context.needs_input_grad[1:], strict=True) if needed]
        found = backward(inputs, saved, output_gradients, wanted)
        return (None, *(found.get(name) if name in wanted else None for name in names))


def with_gradient(forward: Forward, backward: Backward, inputs: Named) -> tuple[Tensor, ...]:
    if torch._C._are_functorch_transforms_active():  # `torch.func` differentiates the loop itself
        return forward(inputs)[0]
    return _WithGradient.apply((forward, backward, list(inputs)), *inputs.values())


def fused_lstm(inputs: Tensor, state: Nested, *weights: Tensor) -> tuple[Nested, Tensor] | None:
    # cuDNN rounds to TensorFloat-32 by default, which would break the agreement between backends.
    if not inputs.is_cpu or inputs.dtype != torch.float32 or torch._C._are_functorch_transforms_active():
        return None
    kernel, recurrent_kernel, bias = weights
    outputs, *final = torch.lstm(
        inputs.contiguous(),
        [part[None] for part in state],
        [kernel.T.contiguous(), recurrent_kernel.T.contiguous(), bias, torch.zeros_like(bias)],
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=False,
    )
    return tuple(part[0] for part in final), outputs


def flags(ids: Tensor, size: int) -> Tensor:
    # Keras's `scatter` writes in place, which a replay cannot repeat.
    return torch.zeros((len(ids), size), dtype=torch.bool, device=ids.device).scatter(1, ids.long(), True)


@holds_a_loop
def fused_ctc(plain: Callable, logs: Tensor, labels: Tensor, mask: Tensor | None, blank: int) -> Tensor:
    if _is_transformed(logs) or not logs.numel():
        return plain(logs, labels, mask, blank)
    return _torch_ctc.LogLikelihood.apply(plain, logs, labels, mask, blank)


@holds_a_loop
def lean_scan(step: ScanStep, carry: Tensor, sequences: tuple[Tensor, ...]) -> tuple[Tensor, Nested]:
    if not sequences[0].requires_grad or _is_transformed(sequences[0]):
        return scan(step, carry, sequences)
    last, *outputs = _torch_lean_scan.LeanScan.apply(step, carry, *sequences)
    return last, tuple(outputs)


def _is_transformed(tensor: Tensor) -> bool:
    """Whether a tracer, `torch.func` or a derivative in forward mode has to see each operation."""
    is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
    return is_traced or torch._C._are_functorch_transforms_active() or unpack_dual(tensor).tangent is not None


def shortcut(applies: Tensor, quick: Callable[[], Nested], general: Callable[[], Nested]) -> Nested:
    return quick() if values(applies) else general()  # `vmap` cannot branch


def add_bias(logits: Tensor, bias: Tensor) -> Tensor:
    return logits + bias if torch._C._are_functorch_transforms_active() else logits.add_(bias)


class _Crossentropy(torch.autograd.Function):
    """Its backward pass makes one array the size of the logits, where PyTorch's own makes two."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        log_chances = torch.log_softmax(logits, dim=-1)
        context.set_materialize_grads(False)
        context.save_for_backward(log_chances, labels)
        return -log_chances.gather(-1, labels), log_chances  # as an output, it has second derivatives

    @staticmethod
    def backward(context: Any, d_losses: Tensor, d_log_chances: Tensor) -> tuple[Tensor, None]:
        log_chances, labels = context.saved_tensors
        chances = log_chances.exp()
        if d_log_chances is None and not torch.is_grad_enabled() and not is_vectorized(d_losses):
            return chances.mul_(d_losses).scatter_add_(-1, labels, -d_losses), None
        reaching = torch.zeros_like(chances) if d_log_chances is None else d_log_chances
        reaching = reaching if d_losses is None else reaching.scatter_add(-1, labels, -d_losses)
        return reaching - chances * reaching.sum(-1, keepdim=True), None


def crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    labels = labels.long()[..., None]
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return -torch.log_softmax(logits, dim=-1).gather(-1, labels)[..., 0]
    return _Crossentropy.apply(logits, labels)[0][..., 0]


def draws_slowly(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def dropout_seed(layer: Any) -> Tensor:
    # Checkpointing restores PyTorch's own generator before it computes a layer again, and no other.
    return torch.randint(2**31, (2,)) if layer.seed is None else layer.seed_generator.next()


def replayable_seed(layer: Any) -> Any:
    return int(torch.randint(2**31, (), device="cpu")) if layer.seed is None else layer.seed_generator


def values(tensor: Tensor) -> np.ndarray | None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or tensor.is_meta:
        return None
    if torch._C._are_functorch_transforms_active() or is_recording():
        return None
    return tensor.detach().cpu().numpy()


def pays_for_each_call(layer: keras.Layer, inputs: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return isinstance(inputs, torch.Tensor) and not (is_traced or is_hooked(layer))


def may_bypass(layer: keras.Layer, inputs: Tensor) -> bool:
    return pays_for_each_call(layer, inputs)


def is_same(first: Tensor, second: Tensor) -> bool:
    # A checkpoint, which works through these hooks, gives each argument back as an object of its own.
    return first is second and (
        torch.compiler.is_compiling() or torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )


def is_plainly_full(mask: Tensor) -> bool:
    traced = (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    )
    traced = traced or is_recording() or torch._C._len_torch_dispatch_stack()  # as under `make_fx`
    return mask.is_cpu and not traced and bool(mask.all())


def is_shape_probe(tensor: Tensor) -> bool:
    return tensor.is_meta


def running_export() -> Export | None:
    if torch.compiler.is_dynamo_compiling():  # it cannot read the stack without breaking its graph
        return None
    return export_on_the_stack() if torch.jit.is_tracing() or torch.compiler.is_exporting() else None


def _generators() -> dict[str, Any]:
    accelerators = {"cuda": torch.cuda, "mps": torch.mps}
    return {"cpu": torch} | {name: module for name, module in accelerators.items() if module.is_available()}


def generator_states() -> dict[str, np.ndarray]:
    return {name: module.get_rng_state().numpy() for name, module in _generators().items()}


def set_generator_states(states: dict[str, np.ndarray]) -> None:
    for name, module in _generators().items():
        if name in states:
            module.set_rng_state(torch.tensor(states[name], device="cpu"))


def reseed_generators(key: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence([torch.initial_seed(), key]).generate_state(1)[0]))


def idle_step(logs: Named, batches: int) -> Callable[..., Any]:
    return lambda _: logs  # `fit` has taken the batches already


def process() -> tuple[int, int]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0, 1
    if torch.distributed.get_world_size() > 1 and keras.version().startswith("3.15."):
        raise NotImplementedError(
            f"On PyTorch, Keras {keras.version()} would train each process separately. Install Keras 3.16."
        )
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def gather(octets: np.ndarray) -> np.ndarray:
    if (count := process()[1]) == 1:
        return octets[None]
    own = keras.ops.convert_to_tensor(octets.copy())  # on the device that the processes talk through
    parts = [torch.empty_like(own) for _ in range(count)]
    torch.distributed.all_gather(parts, own)
    return torch.stack(parts).cpu().numpy()


def export_fault(export: Export) -> str | None:
    fault = "with a variable-length time axis on PyTorch, whose exporters freeze the length or fail"
    return None if export.fixed_length else fault
