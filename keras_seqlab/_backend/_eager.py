"""The loop in plain Python, for frameworks that run one operation at a time."""

from collections.abc import Callable, Sequence

from keras import tree

from keras_seqlab._types import Nested, ScanStep, Tensor


def python_scan(
    step: ScanStep,
    carry: Nested,
    sequences: Nested,
    reverse: bool,
    unstack: Callable[[Tensor], Sequence[Tensor]],
    stack: Callable[[Sequence[Tensor]], Tensor],
) -> tuple[Nested, Nested]:
    # One unstack has one gradient; indexing would make a full-size gradient at every step.
    slices = list(zip(*map(unstack, tree.flatten(sequences)), strict=True))
    order = -1 if reverse else 1
    outputs = []
    for leaves in slices[::order]:
        carry, output = step(carry, tree.pack_sequence_as(sequences, leaves))
        outputs.append(output)
    return carry, tree.map_structure(lambda *leaves: stack(leaves), *outputs[::order])
