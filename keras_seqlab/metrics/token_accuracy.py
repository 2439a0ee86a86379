"""An accuracy for `compile` that gives every non-padding step the same weight."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _compact, _masks
from keras_seqlab._config import register
from keras_seqlab._types import Config, Nested, Tensor
from keras_seqlab.losses import _inputs


@register
class TokenAccuracy(keras.metrics.SparseCategoricalAccuracy):
    """`Σ weight [prediction = label] / Σ weight` over the non-padding time steps of all batches.

    Keras's own accuracy weights a step by one over its batch's padded length, so it depends on the padding.
    Here every step counts equally. A step is ignored if the mask marks it as padding, or if its label is
    `ignore_class`, negative, or a one-hot vector of zeros. Any other label outside the classes raises an
    error, or gives NaN in compiled code.

    The outputs are logits or probabilities, (batch, time, classes) or (batch, classes). They may also be the
    potentials of `ksl.layers.CRF` in either form, and then the most probable sequence of tags is scored. The
    labels are ids or one-hot vectors. Sample weights are given for each sequence or each step, and Keras
    passes them only to the `weighted_metrics` of `compile`.

    Args:
        ignore_class: A label that marks padding.

    Example:
        >>> accuracy = ksl.metrics.TokenAccuracy(ignore_class=0)
        >>> float(accuracy(np.array([[1, 2, 0, 0]]), np.eye(3)[[[1, 1, 0, 0]]]))
        0.5
    """

    def __init__(
        self, name: str = "token_accuracy", dtype: Any = None, *, ignore_class: int | None = None
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.ignore_class = ignore_class

    def update_state(
        self,
        y_true: Tensor,
        y_pred: Tensor,
        sample_weight: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> None:
        """Adds a batch. `mask`, (batch, time), is by default the one that comes with `y_pred`."""
        outputs, mask = _inputs.outputs_of(y_pred, mask)
        parts = None
        if _compact.has_shape(outputs.shape):
            parts = _compact.split(ops.stop_gradient(ops.cast(outputs, "float32")), mask)
            outputs, mask = parts.scores, parts.mask
        labels = _ids(ops.cast(_inputs.labels_of(y_true, -1), "float32"), outputs)
        mask = _inputs.step_mask(mask, labels)
        weights = _inputs.step_weights(labels, sample_weight, mask, self.ignore_class, self.dtype)
        weights = _masks.zero_padding(weights, ops.logical_not(labels < 0))
        labels, outside = _checks.indices(
            _masks.zero_padding(labels, ops.not_equal(weights, 0)),
            outputs.shape[-1] or ops.shape(outputs)[-1],
            "y_true",
            "Mask the padding, or name its label in `TokenAccuracy(ignore_class=...)`.",
        )
        if parts is not None:
            predictions = _viterbi_of_parts(parts)
            outside = ops.logical_or(outside, ops.isnan(outputs[..., 0]))
        elif len(outputs.shape) == 4:
            real = ops.ones_like(labels, "bool") if mask is None else mask
            predictions = _viterbi(ops.stop_gradient(ops.cast(outputs, "float32")), real)
        else:
            predictions = _best(outputs, -1)
        hits = _checks.nan_where(outside, ops.cast(ops.equal(predictions, labels), self.dtype))
        keras.metrics.Mean.update_state(self, ops.reshape(hits, (-1,)), ops.reshape(weights, (-1,)))

    def get_config(self) -> Config:
        return {**super().get_config(), "ignore_class": self.ignore_class}


def _ids(labels: Tensor, outputs: Tensor) -> Tensor:
    """One id for each step of `outputs`. A one-hot vector of zeros gives -1."""
    given, shape = tuple(labels.shape), tuple(outputs.shape)
    is_crf = len(shape) == 4 and shape[2] == shape[3]
    if (len(shape) not in (2, 3) and not is_crf) or shape[-1] == 1:
        raise ValueError(
            "TokenAccuracy needs scores for two classes or more, (batch, time, classes) or (batch, "
            f"classes), or a CRF's potentials. Received shape {shape}. For one score, use `BinaryAccuracy`."
        )
    steps = shape[: 2 if is_crf else -1]
    if _checks.shapes_agree(given, (*steps, 1)) and given[-1] == 1:
        labels = labels[..., 0]
    elif _checks.shapes_agree(given, (*steps, shape[-1])):
        labels = _inputs.covering("y_true", labels, outputs)
        labels = ops.where(ops.any(labels > 0, axis=-1), ops.cast(_best(labels, -1), "float32"), -1.0)
    elif not _checks.shapes_agree(given, steps):
        raise ValueError(
            f"Outputs of shape {shape} need ids of shape {steps}, or one-hot labels. Received labels of "
            f"shape {given}. Score a CTC model with `ksl.callbacks.LabellingMetrics`."
        )
    return _inputs.covering("y_true", labels, outputs)


def _best(scores: Tensor, axis: int) -> Tensor:
    return ops.cast(ops.argmax(scores, axis=axis), "int32")


@_backend.holds_a_loop
def _viterbi(potentials: Tensor, mask: Tensor) -> Tensor:
    """The tags that `ksl.decoding.viterbi` gives at real steps, in code that compiles."""
    num_tags = potentials.shape[-1]

    def forward(alpha: Tensor, slices: Nested) -> tuple[Tensor, Tensor]:
        potential, real = slices
        paths = alpha[:, :, None] + potential
        alpha = _masks.select(real, ops.max(paths, axis=1), alpha)
        sources = _masks.select(real, _best(paths, 1), ops.arange(num_tags, dtype="int32"))
        return alpha - ops.max(alpha, axis=1, keepdims=True), sources

    def backward(tag: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        return _masks.gather_steps(sources, tag[:, None])[:, 0], tag

    # A sequence's first real step has the same scores after every tag, so start from tag 0.
    entry = ops.convert_to_tensor([0.0] + [-np.inf] * (num_tags - 1), "float32")
    sequences = ops.swapaxes(potentials, 0, 1), ops.swapaxes(mask, 0, 1)
    alpha, sources = _backend.scan(forward, ops.zeros_like(potentials[:, 0, 0]) + entry, sequences)
    return ops.transpose(_backend.scan(backward, _best(alpha, 1), sources, reverse=True)[1])


@_backend.holds_a_loop
def _viterbi_of_parts(parts: _compact.Parts) -> Tensor:
    """`_viterbi` for the compact form. Only the tags on the best path look for their best source."""
    scores, mask, follows = (ops.swapaxes(part, 0, 1) for part in (parts.scores, parts.mask, parts.follows))
    into = ops.transpose(parts.transitions)

    def forward(before: Tensor, slices: Nested) -> tuple[Tensor, Tensor]:
        score, real, follows = slices
        arriving = _masks.zero_padding(ops.max(before[:, :, None] + parts.transitions, axis=1), follows)
        alpha = _masks.select(real, arriving + score, before)
        return alpha - ops.max(alpha, axis=1, keepdims=True), before

    def backward(tag: Tensor, slices: Nested) -> tuple[Tensor, Tensor]:
        before, follows = slices
        return ops.where(follows, _best(before + ops.take(into, tag, axis=0), 1), tag), tag

    alpha, earlier = _backend.scan(forward, ops.zeros_like(scores[0]), (scores, mask, follows))
    return ops.transpose(_backend.scan(backward, _best(alpha, 1), (earlier, follows), reverse=True)[1])
