"""PyTorch's fused attention, with the second derivatives that its kernels lack."""

import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from keras_seqlab._backend._torch_shortcuts import with_higher_derivatives
from keras_seqlab._types import Named, Tensor

_WIDEST_VECTOR = 32


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, *, causal: bool, heads_first: bool
) -> Tensor | None:
    if not _can_fuse(queries, keys, values):
        return None
    queries = queries.transpose(1, 2)
    if not heads_first:
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    if allowed is not None and _may_give_nan_to_the_blind(allowed):
        allowed = allowed | ~allowed.any(-1, keepdim=True)
    elif allowed is None and keys.shape[2] < _WIDEST_VECTOR:  # the CPU's kernel would hide a NaN query
        allowed = queries.new_ones((queries.shape[2], keys.shape[2]), dtype=torch.bool)
        allowed, causal = allowed.tril() if causal else allowed, False

    def unfused(inputs: Named) -> Named:
        with sdpa_kernel(SDPBackend.MATH):
            return {"context": scaled_dot_product_attention(*inputs.values(), allowed, is_causal=causal)}

    context = scaled_dot_product_attention(queries, keys, values, allowed, is_causal=causal)
    if context.requires_grad and not torch.compiler.is_compiling():
        inputs = {"queries": queries, "keys": keys, "values": values}
        context = with_higher_derivatives({"context": context}, unfused, inputs)["context"]
    return context.transpose(1, 2)


def _may_give_nan_to_the_blind(allowed: Tensor) -> bool:
    """The CPU's kernel gives zeros for a query that sees no key. Not every accelerator's promises that."""
    return not allowed.is_cpu


def _can_fuse(*tensors: Tensor) -> bool:
    """The kernels have no rule for `torch.func`, forward derivatives or sharding. Exports gain nothing."""
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing() or torch.compiler.is_exporting():
        return False
    return forward_ad._current_level < 0 and all(
        type(x) is torch.Tensor and x.dtype == tensors[0].dtype for x in tensors
    )


def write_slots(slots: Tensor, index: Tensor, steps: Tensor, axis: int) -> Tensor:
    # Keras's `slice_update` would read the index back, and list the place of every single entry.
    places = torch.arange(steps.shape[axis], device=slots.device) + index
    return slots.index_copy(axis, places.clamp(0, slots.shape[axis] - 1), steps.to(slots.dtype))
