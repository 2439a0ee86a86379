"""What the contract needs to know about a layer."""

import dataclasses
from collections.abc import Callable

FEATURES = 4


@dataclasses.dataclass
class Case:
    """`reference(weights, xs)` maps one unpadded row to its outputs: (steps, width), or (width,)."""

    make: Callable
    reference: Callable
    call: Callable = lambda layer, x: layer(x)
    output_mask: Callable = lambda mask: mask
    empty_row: Callable = lambda weights: 0  # for layers that return one vector a row
    output_dtype: Callable = lambda compute_dtype: compute_dtype
    slow: bool = False  # an option of a layer that has a quick case too
    random_in_training: bool = False
    definition: str = ""  # what a new process must run to know a layer that is not the package's
