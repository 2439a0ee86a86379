"""Layers that add an encoding of each time step's position."""

import warnings
from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend, _checks, _export, _limits, _masks
from keras_seqlab._config import clone, config_of, register
from keras_seqlab._types import Config, Shape, Tensor
from keras_seqlab.initializers import sinusoids
from keras_seqlab.layers import _remat
from keras_seqlab.layers.transformer._parts import look_up

_TOO_LONG = "Shorten or split the sequence, or raise `max_sequence_length`."


@register
class PositionalEncoding(keras.Layer):
    """Adds the sinusoids of Vaswani et al. (2017). At position `t`, for `d` features:

        y[2k] = x[2k] + sin(t / 10000^(2k/d))        y[2k+1] = x[2k+1] + cos(t / 10000^(2k/d))

    Inputs and outputs are (batch, time, features). Padding does not count as a position, and padded time
    steps output zeros.

    Call arguments:
        inputs: (batch, time, features).
        mask: (batch, time), false at padding. The default is the Keras mask of `inputs`.
        positions: (batch or 1, time), the position of each time step. The default is the number of
            non-padding steps before it. Pass it when you decode step by step.

    Example:
        >>> y = ksl.layers.PositionalEncoding()(np.zeros((1, 2, 2)))
        >>> keras.ops.convert_to_numpy(y)[0, 1].round(2)
        array([0.84, 0.54], dtype=float32)
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, inputs_shape: Shape) -> None:
        _checks.sequence_shape(self, inputs_shape)

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        *,
        inputs_mask: Tensor | None = None,
    ) -> Tensor:
        _export.check(self)
        width = _checks.sequence_shape(self, inputs.shape)
        mask = _masks.resolve(inputs, mask, inputs_mask)
        if positions is None:
            table = sinusoids(ops.arange(ops.shape(inputs)[1]), width, self.compute_dtype)
            encoding = ops.take(table, _masks.positions(inputs, mask), axis=0)
        else:
            encoding = sinusoids(one_for_each_step(positions, inputs), width, self.compute_dtype)
        return _masks.attach(_masks.zero_padding(ops.cast(inputs, self.compute_dtype) + encoding, mask), mask)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape


@register
class LearnedPositionalEncoding(keras.Layer):
    """Adds a trained vector for each position: `y[t] = x[t] + embeddings[t]`.

    Inputs and outputs are (batch, time, features). Padding does not count as a position, and padded time
    steps output zeros. A sequence with more than `max_sequence_length` non-padding steps raises an error.
    Compiled code cannot raise one, so it outputs NaN for the steps beyond the table.

    Args:
        max_sequence_length: The number of positions. `embeddings` is (max_sequence_length, features).
        initializer: The initializer of `embeddings`.

    Call arguments:
        inputs: (batch, time, features).
        mask: (batch, time), false at padding. The default is the Keras mask of `inputs`.
        positions: (batch or 1, time), the position of each time step. The default is the number of
            non-padding steps before it. Pass it when you decode step by step.

    Example:
        >>> tuple(ksl.layers.LearnedPositionalEncoding(128)(np.zeros((2, 5, 16))).shape)
        (2, 5, 16)
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(
        self, max_sequence_length: int, *, initializer: Any = "glorot_uniform", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.max_sequence_length = _checks.count("max_sequence_length", max_sequence_length)
        self.initializer = keras.initializers.get(initializer)
        self.supports_masking = True

    def build(self, inputs_shape: Shape) -> None:
        shape = (self.max_sequence_length, _checks.sequence_shape(self, inputs_shape))
        _limits.check_weights(self, shape[0] * shape[1])
        self.embeddings = self.add_weight(name="embeddings", shape=shape, initializer=clone(self.initializer))

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        *,
        inputs_mask: Tensor | None = None,
    ) -> Tensor:
        _export.check(self)
        _checks.sequence_shape(self, inputs.shape, self.embeddings.shape[1])
        mask = _masks.resolve(inputs, mask, inputs_mask)
        if positions is None:
            self._check_length(inputs, mask)
            positions = _masks.positions(inputs, mask)
        else:
            positions = _masks.zero_padding(one_for_each_step(positions, inputs), mask)
        positions, outside = _checks.indices(positions, self.max_sequence_length, "positions", _TOO_LONG)
        encoding = _checks.nan_where(outside, look_up(self, positions))
        return _masks.attach(_masks.zero_padding(ops.cast(inputs, self.compute_dtype) + encoding, mask), mask)

    def _check_length(self, inputs: Tensor, mask: Tensor | None) -> None:
        length, limit = inputs.shape[1], self.max_sequence_length
        if not isinstance(length, int) or length <= limit or _backend.is_shape_probe(inputs):
            return
        if mask is not None:
            real = _backend.values(mask)
            if real is None:
                warnings.warn(
                    f"Padded sequences of {length} steps are longer than the table of {limit} positions. "
                    f"Those with more than {limit} non-padding steps will give NaN. {_TOO_LONG}",
                    stacklevel=2,
                )
                return
            length = real.sum(axis=1).max(initial=0)
        if length > limit:
            raise ValueError(
                f"A sequence of {length} steps is longer than the table of {limit} positions. {_TOO_LONG}"
            )

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape

    def get_config(self) -> Config:
        return super().get_config() | config_of(self, "max_sequence_length", "initializer")


def one_for_each_step(positions: Tensor, inputs: Tensor, name: str = "positions") -> Tensor:
    """Any other shape would broadcast, and give many steps one position."""
    shape, (batch, time) = tuple(positions.shape), inputs.shape[:2]
    if not any(_checks.shapes_agree(shape, (rows, time)) for rows in (batch, 1)):
        raise ValueError(
            f"`{name}` needs the shape (batch or 1, time), for inputs of shape {tuple(inputs.shape)}. "
            f"Received shape {shape}."
        )
    return positions
