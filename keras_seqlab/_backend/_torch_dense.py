"""PyTorch's quickest forms of a dense layer, a layer norm and Adam's update."""

from collections.abc import Callable, Sequence

import torch
from torch.autograd.forward_ad import unpack_dual

from keras_seqlab._backend._torch_replay import is_recording
from keras_seqlab._types import AdamStep, Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
_WORTH_ONEDNN = 2**20  # multiplications. Under this, its fixed cost outweighs its gain.
_WORTH_GATHERING = 0.95  # the share of real steps
_PIECE = 2**20  # entries of a weight that are updated together, so that their copy stays in the cache


def affine(inputs: Tensor, kernel: Tensor, bias: Tensor | None, axes: int) -> Tensor:
    rows = inputs.flatten(-axes).flatten(0, -2)
    matrix = kernel.flatten(axes).flatten(0, -2).to(inputs.dtype)
    vector = None if bias is None else bias.flatten().to(inputs.dtype)
    if _suits_onednn(rows, matrix, vector):  # on AMD's processors, it is far faster than PyTorch's own choice
        outputs = torch.ops.mkldnn._linear_pointwise.default(rows, matrix.T, vector, "none", [], "")
    else:
        outputs = rows @ matrix if vector is None else torch.addmm(vector, rows, matrix)
    return outputs.view(inputs.shape[:-axes] + kernel.shape[axes:])


def _suits_onednn(rows: Tensor, matrix: Tensor, vector: Tensor | None) -> bool:
    """Its kernel has no derivatives, and no rule for `vmap` or `torch.autocast`."""
    return (
        _HAS_ONEDNN
        and not torch.is_grad_enabled()
        and rows.shape[0] * matrix.numel() >= _WORTH_ONEDNN
        and torch.backends.mkldnn.enabled
        and not (torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu"))
        and all(
            x is None or (_is_ordinary(x) and unpack_dual(x).tangent is None) for x in (rows, matrix, vector)
        )
    )


def at_real_steps(function: Callable[[Tensor], Tensor], sequences: Tensor, mask: Tensor) -> Tensor:
    steps = sequences.flatten(0, 1)
    # The mask has to be read, for which an accelerator would wait.
    if (
        not (mask.is_cpu and _is_ordinary(steps))
        or torch._C._are_functorch_transforms_active()
        or is_recording()
        or torch._C._len_torch_dispatch_stack()  # `make_fx` would keep this mask's number of real steps
    ):
        return function(sequences)
    places = mask.flatten().nonzero()[:, 0]
    if not 0 < len(places) <= _WORTH_GATHERING * len(steps):
        return function(sequences)
    results = function(steps.index_select(0, places)[None])[0]
    filled = results.new_zeros((len(steps), results.shape[-1])).index_copy_(0, places, results)
    return filled.view(*mask.shape, -1)


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.dtype == torch.float32
    )


def fused_norm(inputs: Tensor, gain: Tensor | None, offset: Tensor | None, epsilon: float) -> Tensor | None:
    if inputs.dtype != torch.float32:  # Keras computes 16 bits in float32
        return None
    return torch.nn.functional.layer_norm(inputs, inputs.shape[-1:], gain, offset, epsilon)


def fuses_adam(weight: Tensor, gradient: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return _is_ordinary(weight) and _is_ordinary(gradient) and weight.is_contiguous()


@torch.no_grad()
def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    pieces = [piece for tensor in tensors for piece in tensor.reshape(-1).split(_PIECE)]
    return torch.stack([piece @ piece for piece in pieces]).sum()


@torch.no_grad()
def fused_adam(step: AdamStep, weight: Tensor, gradient: Tensor, momentum: Tensor, velocity: Tensor) -> None:
    rate = float(step.rate)
    options = {"lr": rate, "beta1": step.beta_1, "beta2": step.beta_2, "eps": step.epsilon}
    options |= {"weight_decay": float(step.decay) / rate if rate and step.decay is not None else 0.0}
    late = torch.full((), 1e30, dtype=torch.float32, device="cpu")  # at this step, nothing is left to correct
    flat = weight.view(-1), gradient.reshape(-1), momentum.view(-1), velocity.view(-1)
    for w, g, m, v in zip(*(part.split(_PIECE) for part in flat), strict=True):
        g = g.contiguous() if step.scale is None else g * step.scale  # the kernel would scale in place
        torch._fused_adamw_([w], [g], [m], [v], [], [late], amsgrad=False, maximize=False, **options)
