"""Cross-entropy that ignores padding."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend, _checks, _masks, _probabilities
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Tensor
from keras_seqlab.losses import _inputs


@register
class TokenCrossentropy(keras.losses.Loss):
    """The weighted mean of `-log softmax(logits)[label]` over all tokens that are not padding.

    A token is ignored if its sample weight is 0, if the mask marks it as padding, or if its label is
    `ignore_class`. If every token is ignored, the loss is 0. Any other label outside the classes raises an
    error, or gives NaN in compiled code. The logits must be finite, except where the mask marks padding.

    The labels are (batch, ...), and the logits are (batch, ..., classes). Sample weights and the call's
    `mask` match the leading axes of the labels. By default, the mask is the one that comes with the logits.

    Args:
        from_logits: True for logits, and False for a softmax's probabilities. By default, the outputs are
            read as probabilities if none is negative and they sum to 1 at every token that is not ignored.
        label_smoothing: The fraction of the target's probability that is spread evenly over all classes.
        ignore_class: A label that marks padding.

    Example:
        >>> loss = ksl.losses.TokenCrossentropy()
        >>> round(float(loss(np.array([[1, 0]]), np.zeros((1, 2, 4)), np.array([[1, 0]]))), 4)
        1.3863
    """

    def __init__(
        self,
        *,
        from_logits: bool | None = None,
        label_smoothing: float = 0.0,
        ignore_class: int | None = None,
        reduction: str | None = "mean_with_sample_weight",
        name: str = "token_crossentropy",
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction=reduction, name=name, **kwargs)
        self.from_logits = _probabilities.option(from_logits)
        self.label_smoothing = _checks.rate("label_smoothing", label_smoothing)
        self.ignore_class = ignore_class

    def __call__(
        self,
        y_true: Tensor,
        y_pred: Tensor,
        sample_weight: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        outputs, mask = _inputs.outputs_of(y_pred, mask)
        labels = _inputs.labels_of(y_true, -1 if self.ignore_class is None else self.ignore_class)
        labels, logits = ops.cast(labels, self.dtype), ops.cast(outputs, self.dtype)
        if len(labels.shape) == len(logits.shape) and labels.shape[-1] == 1:
            labels = labels[..., 0]
        if not _checks.shapes_agree(tuple(labels.shape), tuple(logits.shape[:-1])):
            raise ValueError(
                f"Logits of shape {tuple(logits.shape)} need class ids of shape {tuple(logits.shape[:-1])}. "
                f"Received labels of shape {tuple(labels.shape)}."
            )
        labels = _inputs.covering("y_true", labels, logits)
        mask = _inputs.step_mask(mask, labels)
        if sample_weight is not None:
            _inputs.refuse_class_weight(labels, _inputs.weights_of(sample_weight, self.dtype))
        weights = _inputs.step_weights(labels, sample_weight, mask, self.ignore_class, self.dtype)
        counted = ops.not_equal(weights, 0)
        logits = _probabilities.as_logits(_masks.zero_padding(logits, mask), counted, self.from_logits)
        return super().__call__(_masks.zero_padding(labels, counted), logits, weights)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        remedy = "Give padding a sample weight of 0, or name its label in `ignore_class`."
        labels, outside = _checks.indices(y_true, y_pred.shape[-1], "y_true", remedy)
        losses = _backend.crossentropy(y_pred, labels)
        if self.label_smoothing:
            uniform = -ops.mean(ops.log_softmax(y_pred, axis=-1), axis=-1)
            losses = (1 - self.label_smoothing) * losses + self.label_smoothing * uniform
        return _checks.nan_where(outside, losses)

    def get_config(self) -> Config:
        return super().get_config() | config_of(self, "from_logits", "label_smoothing", "ignore_class")
