"""Inputs and targets for RTRL, which stay in NumPy and are handed over one step at a time."""

import numpy as np
from keras import ops, tree

from keras_seqlab import _checks, _masks
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients import _forward
from keras_seqlab.gradients._sensitivities import Inputs, Recursion
from keras_seqlab.gradients._stepper import Kind
from keras_seqlab.losses import TokenCrossentropy


def on_host(nested: Nested) -> Nested:
    def convert(leaf: Tensor) -> np.ndarray | None:
        if leaf is None:
            return None
        return ops.convert_to_numpy(leaf) if ops.is_tensor(leaf) else np.asarray(leaf)

    return tree.map_structure(convert, nested)


class InputSteps:
    """`steps[t]` is step `t` of `x`. With `one_step`, `x` is a single step and has no time axis.

    Attributes:
        shape: (batch, time).
    """

    def __init__(self, recursion: Recursion, x: Nested, one_step: bool = False) -> None:
        graph, kinds = recursion.stepper.graph, recursion.stepper.kinds
        self._timed = [kinds[slot] is Kind.STEPS for slot in graph.inputs]
        self._values, self._masks = [], {}
        for place, (slot, leaf) in enumerate(zip(graph.inputs, graph.flatten_inputs(x), strict=True)):
            timed, values = self._timed[place], np.asarray(on_host(leaf))
            mask = _masks.attached_to(leaf) if ops.is_tensor(leaf) else None
            expected = (
                (None, *slot.shape[1:]) if not timed else (None, *[None] * (not one_step), *slot.shape[2:])
            )
            if values.ndim == len(expected) - 1 and expected[-1] == 1:  # as Keras allows
                values = values[..., None]
            if not _checks.shapes_agree(values.shape, expected) or not values.size:
                advice = " A step has no time axis." if one_step else ""
                raise ValueError(
                    f"`x` needs the shape {expected}, with no empty axis. Received {values.shape}.{advice}"
                )
            self._values.append(values[:, None] if timed and one_step else values)
            if mask is not None:
                self._masks[place] = on_host(mask)[:, None] if timed and one_step else on_host(mask)
        shapes = [values.shape[: 1 + timed] for values, timed in zip(self._values, self._timed, strict=True)]
        self.shape = max(shapes, key=len)
        if any(shape != self.shape[: len(shape)] for shape in shapes):
            raise ValueError(f"The inputs must agree in their batch size and time steps. Received {shapes}.")

    def __getitem__(self, time: int) -> Inputs:
        def cut(place: int, values: np.ndarray) -> Tensor:
            return _forward.tensors(values[:, time : time + 1] if self._timed[place] else values)

        masks = {place: cut(place, mask) for place, mask in self._masks.items()}
        return Inputs([cut(place, values) for place, values in enumerate(self._values)], masks)


class TargetSteps:
    """`steps[t]` holds the targets and sample weights of step `t`, for each output that has a loss."""

    def __init__(
        self,
        recursion: Recursion,
        y: Nested,
        sample_weight: Nested,
        shape: tuple[int, ...],
        one_step: bool = False,
    ) -> None:
        self._terms = []
        for scoring in recursion.scorings:
            if scoring.term is None:
                continue
            timed, targets = scoring.kind is Kind.STEPS, tree.flatten(y)[scoring.y]
            weights = (
                None if scoring.sample_weight is None else tree.flatten(sample_weight)[scoring.sample_weight]
            )
            leading = shape if timed and not one_step else shape[:1]
            if targets.shape[: len(leading)] != leading:
                raise ValueError(
                    f"`y` must start with the shape {leading}, as `x` does. Received {targets.shape}."
                )
            if weights is not None and (timed or weights.shape[:1] != leading):
                weights = _for_each_step(weights, shape, scoring.term.loss)
            self._terms.append((timed, targets[:, None] if timed and one_step else targets, weights))

    def __getitem__(self, time: int) -> list[tuple[Tensor, Tensor | None]]:
        def cut(timed: bool, values: np.ndarray | None) -> Tensor:
            return _forward.tensors(values[:, time : time + 1] if timed and values is not None else values)

        return [(cut(timed, targets), cut(timed, weights)) for timed, targets, weights in self._terms]


def _for_each_step(weights: np.ndarray, shape: tuple[int, ...], loss: object) -> np.ndarray:
    if weights.shape in (shape, (*shape, 1)):
        return weights.reshape(shape)
    # Keras would divide by the sum of the sequences' weights, and not by that of the steps' weights.
    is_ambiguous = getattr(loss, "reduction", None) == "mean_with_sample_weight" and shape[1] > 1
    # Keras's own losses would match a flat array with the time axis.
    is_ambiguous = is_ambiguous or (weights.ndim == 1 and shape[1] > 1)
    if weights.shape in (shape[:1], (shape[0], 1)) and (
        isinstance(loss, TokenCrossentropy) or not is_ambiguous
    ):
        return np.broadcast_to(weights.reshape(-1, 1), shape)
    raise ValueError(
        f"`sample_weight` needs a weight for each sequence and time step, {shape}. Received shape "
        f"{weights.shape}."
    )
