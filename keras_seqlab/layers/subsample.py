"""Shortening sequences, and their masks with them."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _checks, _export, _masks
from keras_seqlab._config import register
from keras_seqlab._types import Config, Shape, Tensor
from keras_seqlab.layers import _remat
from keras_seqlab.layers.recurrent.state import warn_of_cut_windows


@register
class Subsample(keras.Layer):
    """Merges every `factor` time steps into one: `y[k] = join(x[k·factor], ..., x[k·factor + factor - 1])`.

    Padding is skipped, wherever it is. A sequence of `n` non-padding time steps gives `ceil(n / factor)`
    at the start of the output. Zeros follow them, and the mask is shortened to match.

    Args:
        factor: The number of time steps in a window.
        mode: "stack" concatenates the window's features, and pads a short last window with zeros. "mean"
            averages the time steps that the window has, and "pick" takes the first. With `factor=2`, the
            sequence 1, 2, 3, 4, 5 has the means 1.5, 3.5, 5 and the picks 1, 3, 5.

    Call arguments:
        sequences: (batch, time, features).
        mask: (batch, time), false at padding. By default, the mask that comes with `sequences`.

    Returns:
        (batch, ceil(time / factor), features), with `factor` times the features for "stack".

    Example:
        >>> steps = np.arange(1.0, 6.0).reshape(1, 5, 1)
        >>> keras.ops.convert_to_numpy(ksl.layers.Subsample(2)(steps)).tolist()
        [[[1.0, 2.0], [3.0, 4.0], [5.0, 0.0]]]
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(self, factor: int, *, mode: str = "stack", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.factor = _checks.count("factor", factor)
        self.mode = _checks.one_of("mode", mode, ("stack", "mean", "pick"))

    def call(self, sequences: Tensor, mask: Tensor | None = None) -> Tensor:
        _export.check(self)
        _checks.sequence_shape(self, sequences.shape)
        mask = _masks.resolve(sequences, mask)
        warn_of_cut_windows(self, self.factor, sequences, mask)
        joined = self._join(ops.cast(sequences, self.compute_dtype), mask)
        # Keras overlooks a mask that is passed by position.
        return _masks.attach(joined, self.compute_mask(sequences, mask))

    def _join(self, sequences: Tensor, mask: Tensor | None) -> Tensor:
        (batch, time), features = ops.shape(sequences)[:2], sequences.shape[-1]
        lengths = time
        if mask is not None:
            sequences, lengths = _masks.real_first(sequences, mask), _lengths(mask)
        if self.mode == "pick":
            return sequences[:, :: self.factor]

        count = (time + self.factor - 1) // self.factor
        filled = ops.pad(sequences, ((0, 0), (0, self.factor - 1), (0, 0)))[:, : count * self.factor]
        if self.mode == "stack":
            return ops.reshape(filled, (batch, count, self.factor * features))
        windows = ops.reshape(filled, (batch, count, self.factor, features))
        sizes = ops.clip(lengths - ops.arange(count, dtype="int32")[None] * self.factor, 1, self.factor)
        # Dividing first keeps the sum within float16's range.
        return ops.sum(windows / ops.cast(sizes, self.compute_dtype)[..., None, None], axis=2)

    def compute_mask(self, sequences: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        if previous_mask is None:
            return None
        mask = ops.cast(previous_mask, "bool")
        with keras.RematScope(mode=None):  # Keras 3.15 cannot recompute a slice on TensorFlow
            starts = mask[:, :: self.factor]
        windows = ops.cumsum(ops.ones_like(starts, dtype="int32"), axis=1, dtype="int32") - 1
        return ops.less(windows * self.factor, _lengths(mask))

    def compute_output_shape(self, sequences_shape: Shape) -> Shape:
        features = _checks.sequence_shape(self, sequences_shape)
        batch, time, _ = sequences_shape
        count = None if time is None else (time + self.factor - 1) // self.factor
        return batch, count, features * self.factor if self.mode == "stack" else features

    def get_config(self) -> Config:
        return {**super().get_config(), "factor": self.factor, "mode": self.mode}


def _lengths(mask: Tensor) -> Tensor:
    return ops.sum(ops.cast(mask, "int32"), axis=1, keepdims=True)
