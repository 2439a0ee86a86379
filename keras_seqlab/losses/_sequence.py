"""What the losses of whole sequences share."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _masks
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.losses import _inputs

# Stands for log 0. Minus infinity itself would turn gradients into NaN. The multiples of a power of two
# stay exact where Keras 3.15 rounds float64 to float32.
LOG_ZERO = -(2.0**100)


def is_log_zero(log_values: Tensor) -> Tensor:
    return log_values < LOG_ZERO / 2


def lifted(log_values: Tensor) -> Tensor:
    """The values, none below `LOG_ZERO`. Unlike `maximum`, this lets NaN through on every backend."""
    return ops.where(log_values < LOG_ZERO, ops.cast(LOG_ZERO, log_values.dtype), log_values)


class SequenceLoss(keras.losses.Loss):
    """One value for each sequence. The mask selects its steps, where Keras would use it as weights."""

    _shared_axes: int  # how many leading axes the labels share with the outputs
    _padding = -1  # what ragged labels are filled with

    def __init__(self, *, reduction: str | None, name: str, **kwargs: Any) -> None:
        super().__init__(reduction=reduction, name=name, **kwargs)
        if self.dtype not in ("float32", "float64"):
            raise ValueError(
                f"{type(self).__name__} sums over whole sequences, which {self.dtype} is too coarse for. "
                "Pass `dtype='float32'`."
            )

    def __call__(
        self,
        y_true: Tensor,
        y_pred: Tensor,
        sample_weight: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        labels, (outputs, mask) = _inputs.labels_of(y_true, self._padding), _inputs.outputs_of(y_pred, mask)
        if len(labels.shape) == 3 and labels.shape[-1] == 1:
            labels = labels[..., 0]
        self._check_shapes(tuple(labels.shape), tuple(outputs.shape))
        outputs, mask, *others = self._split(ops.cast(outputs, self.dtype), mask)
        labels = _inputs.covering("y_true", labels, outputs, self._shared_axes)
        if sample_weight is not None:
            sample_weight = _inputs.weights_of(sample_weight, self.dtype)
            if len(sample_weight.shape) > 1:
                raise ValueError(
                    f"{type(self).__name__} scores whole sequences, so it takes one sample weight for each "
                    f"sequence. Received shape {tuple(sample_weight.shape)}. Mark padding by a mask on the "
                    "model's output."
                )
            sample_weight = _inputs.covering("sample_weight", sample_weight, outputs)
            _inputs.refuse_class_weight(labels, sample_weight)
        mask = _masks.resolve(outputs, mask)
        return super().__call__(labels, self._row_losses(labels, outputs, mask, *others), sample_weight)

    def call(self, y_true: Tensor, row_losses: Tensor) -> Tensor:
        return row_losses  # Keras only weighs and reduces them

    def _check_shapes(self, labels: tuple, outputs: tuple) -> None:
        raise NotImplementedError

    def _split(self, outputs: Tensor, mask: Tensor | None) -> tuple[Nested, ...]:
        """What the outputs hold for each step, its mask, and any further arguments of `_row_losses`."""
        return outputs, mask

    def _row_losses(self, labels: Tensor, outputs: Tensor, mask: Tensor | None) -> Tensor:
        raise NotImplementedError
