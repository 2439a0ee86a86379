"""Names for the types that Keras leaves unnamed, and for what the backends are handed."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

Tensor: TypeAlias = Any  # a tensor of the backend in use, or a symbolic one
Nested: TypeAlias = Any  # a tensor, or tuples and dictionaries of them
Shape: TypeAlias = tuple[Any, ...]  # sizes, None where unknown
Config: TypeAlias = dict[str, Any]
ScanStep: TypeAlias = Callable[[Nested, Nested], tuple[Nested, Nested]]
Named: TypeAlias = dict[str, Tensor]
Forward: TypeAlias = Callable[[Named], tuple[tuple[Tensor, ...], Nested]]
Backward: TypeAlias = Callable[[Named, Nested, tuple[Tensor, ...], Collection[str]], Named]
Function = TypeVar("Function", bound=Callable[..., Any])
Arrays: TypeAlias = dict[str, np.ndarray]


class AdamStep(NamedTuple):
    """One update of a weight `w` and its moments, from its gradient `g` times `scale`:

    m = beta_1*m + (1 - beta_1)*g    v = beta_2*v + (1 - beta_2)*g²    w -= decay*w + rate*m / (√v + epsilon)
    """

    scale: Tensor | None
    decay: Tensor | None
    rate: Tensor
    beta_1: float
    beta_2: float
    epsilon: float


class HostRoutine(NamedTuple):
    """A float32 function of named NumPy arrays, and its derivative. Each pass fills the arrays it is given.

    `forward(inputs, outputs)` gets one of them under the name `saved` only if a backward pass may follow.
    `backward(inputs, gradients)` then finds that among its inputs, and so the outputs' gradients, with `d_`
    before their names. One that is missing is zero. It fills the gradients of the inputs that are named.
    """

    shapes: Callable[[dict[str, Shape]], dict[str, Shape]]  # of the outputs and `saved`, from the inputs'
    forward: Callable[[Arrays, Arrays], None]
    backward: Callable[[Arrays, Arrays], None]
    constants: Collection[str]  # the inputs that have no gradient
