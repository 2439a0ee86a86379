"""PyTorch. The package's docstring says what each function does."""

import numpy as np
import torch

from keras_seqlab._backend._eager import python_scan
from keras_seqlab._types import Function, Nested, ScanStep, Tensor


def holds_a_loop(function: Function) -> Function:
    # `torch.compile` would unroll the loop, and compile for minutes at every new length.
    return torch.compiler.disable(function)


@holds_a_loop
def scan(step: ScanStep, carry: Nested, sequences: Nested, reverse: bool = False) -> tuple[Nested, Nested]:
    return python_scan(step, carry, sequences, reverse, torch.unbind, torch.stack)


def values(tensor: Tensor) -> np.ndarray | None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or tensor.is_meta:
        return None
    return tensor.detach().cpu().numpy()


def is_shape_probe(tensor: Tensor) -> bool:
    return tensor.is_meta


def require_batch_size(tensor: Tensor, size: int, message: str) -> Tensor:
    return tensor
