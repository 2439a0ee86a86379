"""A loop whose backward pass runs each step again, and writes its gradient straight into one array.

PyTorch's own would hold each step's intermediate values, then each step's gradient, and then their stack.
"""

from typing import Any

import torch

from keras_seqlab._backend._eager import python_scan
from keras_seqlab._types import Nested, ScanStep, Tensor


class LeanScan(torch.autograd.Function):
    """Gives the last carry and then the outputs, in one tuple."""

    @staticmethod
    def forward(context: Any, step: ScanStep, carry: Tensor, *sequences: Tensor) -> tuple[Tensor, ...]:
        def recording(before: Tensor, slices: Nested) -> tuple[Tensor, Nested]:
            after, outputs = step(before, slices)
            return after, (before, *outputs)

        last, carries, *outputs = _scan(recording, carry, sequences)
        context.step = step
        context.save_for_backward(carries, *sequences)
        return last, *outputs

    @staticmethod
    def backward(context: Any, d_carry: Tensor, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        carries, large, *others = context.saved_tensors
        seeds = d_carry, *d_outputs
        is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, seeds))
        if torch.is_grad_enabled() or is_batched or torch._C._are_functorch_transforms_active():
            with torch.enable_grad():
                results = _scan(context.step, carries[0], (large, *others))
            (d_large,) = _pulled_back(results, (large,), seeds)
        else:
            d_large = torch.empty_like(large)
            for time in reversed(range(len(large))):
                before, part = (tensor[time].detach().requires_grad_() for tensor in (carries, large))
                with torch.enable_grad():
                    after, outputs = context.step(before, (part, *(other[time] for other in others)))
                seeds = d_carry, *(d_output[time] for d_output in d_outputs)
                d_carry, d_large[time] = _pulled_back((after, *outputs), (before, part), seeds)
        return None, None, d_large, *[None] * len(others)


def _scan(step: ScanStep, carry: Tensor, sequences: Nested) -> tuple[Tensor, ...]:
    last, outputs = python_scan(step, carry, sequences, False, torch.unbind, torch.stack)
    return last, *outputs


def _pulled_back(results: Nested, sources: Nested, seeds: Nested) -> tuple[Tensor, ...]:
    pairs = [pair for pair in zip(results, seeds, strict=True) if pair[0].requires_grad]
    results, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(results, sources, seeds, create_graph=torch.is_grad_enabled())
