"""A contrastive loss, for which the other texts of a batch are the negatives."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend, _checks, _masks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Tensor
from keras_seqlab.losses import _inputs
from keras_seqlab.losses._sequence import LOG_ZERO


@register
class MultipleNegativesRanking(keras.losses.Loss):
    """A contrastive loss for training embeddings, which uses the other texts of the batch as negatives.

    An anchor is a text such as a query, and its positive is the text that it should find. The candidates are
    all the positives and negatives in the batch:

        loss = mean over anchors of -log softmax(scale * cos(anchor, candidates))[positive]

    The outputs, (batch, ..., features), hold a vector for every text. The labels, (batch, ...), give each
    text its role. `k > 0` marks an anchor, `-k` its positive, any other negative number a negative, and 0
    padding. `BertEmbedder.make_dataset` makes such batches.

    An anchor without exactly one positive raises an error, or gives NaN in compiled code. Sample weights
    match the leading axes of the labels, and only those of the anchors are used.

    Args:
        scale: Multiplies the cosines. It is one over the softmax's temperature.

    Example:
        >>> vectors = np.array([[1.0, 0.0], [3.0, 0.0], [0.0, 1.0]])  # an anchor, its positive, a negative
        >>> round(float(ksl.losses.MultipleNegativesRanking(1.0)(np.array([1, -1, -2]), vectors)), 4)
        0.3133
    """

    def __init__(
        self,
        scale: float = 20.0,
        *,
        reduction: str | None = "mean_with_sample_weight",
        name: str = "multiple_negatives_ranking",
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction=reduction, name=name, **kwargs)
        self.scale = _checks.positive("scale", scale)
        if self.dtype not in ("float32", "float64"):
            raise ValueError(f"{self.dtype} would round the numbers of the pairs. Pass `dtype='float32'`.")

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        labels, vectors = ops.cast(y_true, self.dtype), ops.cast(y_pred, self.dtype)
        if len(labels.shape) == len(vectors.shape) and labels.shape[-1] == 1:
            labels = labels[..., 0]
        if not _checks.shapes_agree(tuple(labels.shape), tuple(vectors.shape[:-1])):
            raise ValueError(
                f"Vectors of shape {tuple(vectors.shape)} need labels of shape {tuple(vectors.shape[:-1])}, "
                f"as `BertEmbedder.make_dataset` gives them. Received labels of shape {tuple(labels.shape)}."
            )
        weights = _inputs.step_weights(labels, sample_weight, labels > 0, None, self.dtype)
        return super().__call__(labels, _masks.zero_padding(vectors, ops.not_equal(labels, 0)), weights)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels = ops.reshape(y_true, (-1,))
        vectors = unit_length(ops.reshape(y_pred, (-1, y_pred.shape[-1])))
        scores = self.scale * ops.matmul(vectors, ops.transpose(vectors))
        is_positive = ops.cast(ops.equal(labels[:, None], -labels[None]), scores.dtype)
        unpaired = ops.logical_and(labels > 0, ops.not_equal(ops.sum(is_positive, axis=1), 1))
        if (seen := _backend.values(unpaired)) is not None and seen.any():
            number = ops.convert_to_numpy(labels)[seen][0]
            raise ValueError(
                f"The anchor labelled {number:g} needs one positive labelled {-number:g} in its batch. These "
                "labels mark pairs and are not classes. Train on `model.make_dataset(anchors, positives, "
                "tokenizer)`."
            )
        all_candidates = ops.logsumexp(ops.where(labels[None] < 0, scores, LOG_ZERO), axis=1)
        losses = _masks.zero_padding(all_candidates - ops.sum(scores * is_positive, axis=1), labels > 0)
        return ops.reshape(_checks.nan_where(unpaired, losses), ops.shape(y_true))

    def get_config(self) -> Config:
        return super().get_config() | config_of(self, "scale")


def unit_length(vectors: Tensor) -> Tensor:
    """Each vector over its length. One of zeros stays so, and has a finite gradient."""
    squared = ops.sum(ops.square(vectors), axis=-1, keepdims=True)
    return vectors * ops.rsqrt(ops.where(squared < 1e-24, 1.0, squared))
