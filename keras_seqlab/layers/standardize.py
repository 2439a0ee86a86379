"""Inputs with mean 0 and standard deviation 1, measured without the padding."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _checks, _export, _host, _masks
from keras_seqlab._config import register
from keras_seqlab._types import Shape, Tensor
from keras_seqlab.layers import _remat


@register
class Standardize(keras.Layer):
    """Standardizes each feature, `y = (x - mean) / deviation`, and outputs zeros at padding.

    Call `adapt` to measure the mean and the standard deviation, which are 0 and 1 until then. Both are
    non-trainable weights of shape (features,), so they are saved with the model. Unlike the `adapt` of
    `keras.layers.Normalization`, this one does not count padding.

    Call arguments:
        sequences: (batch, time, features).
        mask: (batch, time), false at padding. By default, the mask that comes with `sequences`.

    Returns:
        (batch, time, features).

    Example:
        >>> layer = ksl.layers.Standardize()
        >>> layer.adapt([np.array([[1.0], [1.0], [5.0]]), np.array([[5.0]])])
        >>> [weight.tolist() for weight in layer.get_weights()]
        [[3.0], [2.0]]
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(self, **kwargs: Any) -> None:
        # Raw inputs may not fit into 16 bits, so only the result is cast.
        super().__init__(**{"autocast": False} | kwargs)
        self.supports_masking = True

    def build(self, sequences_shape: Shape) -> None:
        shape = (_checks.sequence_shape(self, sequences_shape),)
        fixed = {"shape": shape, "trainable": False, "autocast": False}
        self.mean = self.add_weight(name="mean", initializer="zeros", **fixed)
        self.deviation = self.add_weight(name="deviation", initializer="ones", **fixed)

    def adapt(self, sequences: Tensor | Iterable[Tensor], mask: Tensor | None = None) -> None:
        """Sets `mean` and `deviation` from the non-padding time steps.

        A constant feature gets the deviation 1. A NaN or an infinity outside the padding raises an error.

        Args:
            sequences: A batch, (batch, time, features), or any iterable of single sequences,
                (time, features), or of batches. It is read once, so a generator will do. A batch may be
                ragged.
            mask: False at padding. Pass an array for a batch, or an iterable with a mask for each item.
                By default, the mask that comes with a tensor or a NumPy masked array.
        """
        width = self.mean.shape[0] if self.built else None
        count, mean, squares, first = 0, 0.0, 0.0, None
        for index, steps in enumerate(_real_steps(sequences, mask)):
            width = _checks.sequence_shape(self, (None, None, steps.shape[-1]), width)
            if not np.isfinite(steps).all():
                step, feature = np.argwhere(~np.isfinite(steps))[0]
                raise ValueError(
                    f"Item {index} of `sequences` holds {steps[step, feature]} in feature {feature}. Fill "
                    "the gap, or pass a `mask` that is false at that step."
                )
            if len(steps):
                # Measured from the first step, a constant feature has a deviation of exactly 0.
                first = steps[0] if first is None else first
                steps = steps - first
                shift, total = steps.mean(axis=0) - mean, count + len(steps)
                squares = squares + len(steps) * (steps.var(axis=0) + shift**2 * count / total)
                count, mean = total, mean + shift * len(steps) / total
        if first is None:
            raise ValueError(
                "`adapt` found no data outside the padding. A mask must be false only at padding."
            )
        if not self.built:
            self.build((None, None, width))
        self.mean.assign(first + mean)
        self.deviation.assign(np.where(np.greater(squares, 0), np.sqrt(squares / count), 1))

    def call(self, sequences: Tensor, mask: Tensor | None = None) -> Tensor:
        _export.check(self)
        _checks.sequence_shape(self, sequences.shape, self.mean.shape[0])
        standardized = (ops.cast(sequences, self.variable_dtype) - self.mean) / self.deviation
        mask = _masks.resolve(sequences, mask)
        outputs = ops.cast(_masks.zero_padding(standardized, mask), self.compute_dtype)
        return _masks.attach(outputs, mask)  # Keras overlooks a mask that is passed by position

    def compute_output_shape(self, sequences_shape: Shape) -> Shape:
        return sequences_shape


def _real_steps(sequences: Tensor | Iterable[Tensor], mask: Tensor | None) -> Iterator[np.ndarray]:
    """Each item's real steps in float64: (steps, features)."""
    if isinstance(sequences, keras.utils.PyDataset):
        raise TypeError(
            "`adapt` cannot tell a dataset's inputs from its targets and padding. Pass the list of "
            "sequences that the dataset was made from."
        )
    if not _host.is_ragged(sequences) and (ops.is_tensor(sequences) or isinstance(sequences, np.ndarray)):
        sequences, mask = [sequences], None if mask is None else [mask]
    pairs = ((item, None) for item in sequences) if mask is None else zip(sequences, mask, strict=True)
    for item, real in pairs:
        if _host.is_ragged(item) and real is None:
            values = np.vstack([row for row in _host.fetch(item) if len(row)]).astype("float64")
        else:
            values = _host.array("sequences", item).astype("float64")
        if values.ndim not in (2, 3):
            raise ValueError(
                "`adapt` needs sequences of shape (time, features) or batches of shape (batch, time, "
                f"features). Received shape {values.shape}. Give a single feature an axis of its own."
            )
        real = _host.mask_of("sequences", item, values.ndim - 1) if real is None else real
        real = np.ones(values.shape[:-1], bool) if real is None else _host.array("mask", real).astype(bool)
        if real.shape != values.shape[:-1]:
            raise ValueError(
                f"`mask` needs the shape {values.shape[:-1]}, and is false at padding. "
                f"Received shape {real.shape}."
            )
        yield values[real]
