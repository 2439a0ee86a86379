"""A recurrent layer's states: their shapes, and the memory that `stateful=True` keeps."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _internals
from keras_seqlab._types import Shape, Tensor
from keras_seqlab.layers import _precision

# Whether a stateful layer has a state. Only the `Resume` checkpoints of 0.1.0 hold 0, for "ignore it".
_CARRYING, _RESET = 1.0, -1.0


class StateSpec(NamedTuple):
    name: str
    shape: Shape  # without the batch axis
    dtype: str | None  # None follows the layer's compute dtype

    def carried_as(self, compute_dtype: str) -> str:
        return _precision.at_least_float32(self.dtype or compute_dtype)


def check_state(owner: str, state: Sequence[Tensor], specs: Sequence[StateSpec], batch: int | None) -> None:
    expected = {spec.name: (batch, *spec.shape) for spec in specs}
    received = [tuple(part.shape) for part in state]
    if len(received) != len(expected) or not all(map(_checks.shapes_agree, received, expected.values())):
        raise ValueError(f"{owner} must hold one tensor for each of {expected}. Received shapes {received}.")


class Memory:
    """The state that a stateful layer carries from one call to the next.

    Its variables are not weights: `get_weights`, `set_weights` and saved files leave them out, so weights
    move freely between a stateful layer and a plain one.
    """

    def __init__(self, layer: keras.Layer, specs: Sequence[StateSpec], batch_size: int | None) -> None:
        if batch_size is None:
            raise ValueError(
                f"The stateful layer '{layer.name}' keeps a state for each batch element, so it needs a "
                "fixed batch size. Received None. Use `keras.Input(batch_shape=(batch, time, features))`."
            )

        def zeros(name: str, shape: Shape, dtype: str) -> keras.Variable:
            return keras.Variable("zeros", shape, dtype, trainable=False, autocast=False, name=name)

        self.batch_size = batch_size
        self.advice = (
            f"The stateful layer '{layer.name}' was built for batches of {batch_size} sequences. Keep that "
            "size, in the last batch too, or copy the weights into a layer built for the new size."
        )
        self.parts = [
            zeros(f"carried_{spec.name}", (batch_size, *spec.shape), spec.carried_as(layer.variable_dtype))
            for spec in specs
        ]
        # A flag, rather than a copy of the start, lets gradients reach a learned initial state.
        # TensorFlow would keep an int32 on the CPU, where a step that is compiled for a GPU cannot reach it.
        self.in_use = keras.Variable(
            _RESET, dtype="float32", trainable=False, autocast=False, name="carrying"
        )
        for variable in (*self.parts, self.in_use):
            _backend.track(layer, variable.name, variable)

    def check_batch(self, sequences: Tensor) -> Tensor:
        if sequences.shape[0] is None:
            return _backend.require_sizes(sequences, [self.batch_size], self.advice)
        if isinstance(sequences.shape[0], int) and sequences.shape[0] != self.batch_size:
            raise ValueError(f"Received a batch of {sequences.shape[0]} sequences. {self.advice}")
        return sequences

    def has_state(self) -> Tensor:
        """False before the first call and after a reset, unless the user has assigned a state since."""
        is_assigned = ops.any(ops.stack([ops.any(ops.not_equal(part, 0)) for part in self.parts]))
        return ops.where(ops.equal(self.in_use, _RESET), is_assigned, ops.equal(self.in_use, _CARRYING))

    def read(self, start: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The carried state, or `start` if there is none."""
        in_use = self.has_state()
        return tuple(
            ops.where(in_use, ops.cast(part, fresh.dtype), fresh)
            for part, fresh in zip(self.parts, start, strict=True)
        )

    def write(self, state: Sequence[Tensor]) -> None:
        for part, value in zip(self.parts, state, strict=True):
            part.assign(ops.stop_gradient(ops.cast(value, part.dtype)))
        self.in_use.assign(_CARRYING)

    def reset(self) -> None:
        for part in self.parts:
            part.assign(ops.zeros(part.shape, part.dtype))
        self.in_use.assign(_RESET)


def stateful_layers(model: keras.Layer) -> list[keras.Layer]:
    """Every built layer in `model`, at any depth, that carries a state from one call to the next."""
    return [
        layer
        for layer in [model, *_internals.layers_in(model)]
        if layer.built and getattr(layer, "stateful", False) and hasattr(layer, "reset_state")
    ]


def warn_of_cut_windows(layer: keras.Layer, stride: int, sequences: Tensor, mask: Tensor | None) -> None:
    """For a layer that makes one step of `stride`, and starts its windows anew in each chunk of a stream."""
    if stride == 1 or _backend.is_shape_probe(sequences):
        return
    if not (stateful := stateful_layers(_internals.outermost_layer(layer))):
        return
    real, time = None if mask is None else _backend.values(mask), sequences.shape[1]
    if time is None or np.any((time if real is None else real.sum(axis=1)) % stride):
        warnings.warn(
            f"'{layer.name}' reduces every {stride} time steps to one and keeps none for the next call, but "
            f"'{stateful[0].name}' is stateful. Feed a multiple of {stride} non-padding time steps in each "
            "chunk but the last, or the outputs will differ from those of the whole sequence.",
            stacklevel=2,
        )


def reset_states(model: keras.Layer) -> None:
    """Makes every stateful layer in `model` start its next call from the initial state.

    That includes nested layers and Keras's own recurrent layers. To reset during `fit`, use
    `callbacks.ResetStates`.

    Example:
        >>> inputs = keras.Input(batch_shape=(2, None, 3))
        >>> model = keras.Sequential([inputs, ksl.layers.GRU(8, stateful=True)])
        >>> first = model(np.ones((2, 5, 3)))
        >>> ksl.layers.reset_states(model)
        >>> bool(keras.ops.all(model(np.ones((2, 5, 3))) == first))
        True
    """
    for layer in stateful_layers(model):
        layer.reset_state()
