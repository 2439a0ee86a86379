"""Names for the types that Keras leaves unnamed."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias, TypeVar

Tensor: TypeAlias = Any  # a tensor of the backend in use, or a symbolic one
Nested: TypeAlias = Any  # a tensor, or tuples and dictionaries of them
Shape: TypeAlias = tuple[Any, ...]  # sizes, None where unknown
Config: TypeAlias = dict[str, Any]
ScanStep: TypeAlias = Callable[[Nested, Nested], tuple[Nested, Nested]]
Named: TypeAlias = dict[str, Tensor]
Forward: TypeAlias = Callable[[Named], tuple[tuple[Tensor, ...], Nested]]
Backward: TypeAlias = Callable[[Named, Nested, tuple[Tensor, ...], Collection[str]], Named]
Function = TypeVar("Function", bound=Callable[..., Any])
