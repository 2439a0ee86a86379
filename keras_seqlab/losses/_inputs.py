"""The labels, outputs, masks and sample weights of a loss or a metric, as tensors that fit each other."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _host, _internals, _masks
from keras_seqlab._types import Tensor


def labels_of(y_true: Any, padding: int) -> Tensor:
    """The labels as one tensor. Short sequences, and what a masked array hides, are filled with `padding`."""
    if _host.is_sparse(y_true):
        raise ValueError(
            f"The labels cannot be sparse, because a gap would be read as the id 0. Pad them with {padding}, "
            f"as in `tf.sparse.to_dense(labels, default_value={padding})`."
        )
    if hasattr(y_true, "row_splits") and ops.is_tensor(y_true):  # TensorFlow's own may be part of a graph
        return y_true.to_tensor(padding)
    if _host.is_ragged(y_true):
        rows = [np.asarray(row) for row in _host.fetch(y_true)]
        y_true = np.full((len(rows), max(map(len, rows)), *rows[0].shape[1:]), padding, "float32")
        for padded, row in zip(y_true, rows, strict=True):
            padded[: len(row)] = row
    elif np.ma.isMaskedArray(y_true):
        y_true = np.ma.filled(y_true.astype("float32"), padding)
    return ops.convert_to_tensor(y_true)


def outputs_of(y_pred: Any, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The outputs, and `mask` or else the one that comes with them."""
    _host.refuse_ragged("y_pred", y_pred)
    if np.ma.isMaskedArray(y_pred):
        mask = _host.mask_of("y_pred", y_pred, min(y_pred.ndim - 1, 2)) if mask is None else mask
        y_pred = y_pred.data
    outputs = ops.convert_to_tensor(y_pred)
    return outputs, _masks.attached_to(outputs) if mask is None else mask


def covering(name: str, tensor: Tensor, other: Tensor, rank: int | None = None) -> Tensor:
    """`tensor`, whose axes, or first `rank` axes, must be the leading ones of `other`. None is broadcast."""
    rank = len(tensor.shape) if rank is None else rank
    wanted = tuple(other.shape[:rank])
    if not _checks.shapes_agree(tuple(tensor.shape[:rank]), wanted):
        raise ValueError(
            f"`{name}` must match the leading axes of the outputs, {wanted}. Received shape "
            f"{tuple(tensor.shape)}."
        )
    message = f"`{name}` must match the leading axes of the outputs."
    return _backend.require_sizes(tensor, ops.shape(other)[:rank], message) if rank else tensor


def weights_of(sample_weight: Any, dtype: str) -> Tensor:
    """Sample weights without a last axis of size 1."""
    _host.refuse_ragged("sample_weight", sample_weight)
    weights = ops.cast(
        sample_weight.filled(0) if np.ma.isMaskedArray(sample_weight) else sample_weight, dtype
    )
    return weights[..., 0] if len(weights.shape) > 1 and weights.shape[-1] == 1 else weights


def step_weights(
    labels: Tensor, sample_weight: Tensor | None, mask: Tensor | None, ignore_class: int | None, dtype: str
) -> Tensor:
    """Each label's sample weight, and 0 where the mask or `ignore_class` leaves it out."""
    weights = ops.ones_like(labels, dtype)
    if sample_weight is not None:
        given = weights_of(sample_weight, dtype)
        if len(given.shape) > 1 and given.shape[0] == 1:  # a weight for each position, in every sequence
            given = ops.broadcast_to(given, (ops.shape(labels)[0], *ops.shape(given)[1:]))
        given = covering("sample_weight", given, labels)
        weights = weights * given[(..., *[None] * (len(labels.shape) - len(given.shape)))]
    if ignore_class is not None:
        weights = _masks.zero_padding(weights, ops.not_equal(labels, ignore_class))
    return _masks.zero_padding(weights, mask)


def step_mask(mask: Tensor | None, labels: Tensor) -> Tensor | None:
    return None if mask is None else covering("mask", ops.cast(mask, "bool"), labels)


def refuse_labels_filled_by_keras() -> None:
    """For a loss to which 0 is a label. Outside TensorFlow, Keras fills ragged targets up with zeros."""
    if _backend.KEEPS_RAGGED_TARGETS or (call := _internals.trainer_call()) is None:
        return
    batch = getattr(call.x, "element_spec", None)
    targets = batch[1] if isinstance(batch, tuple) and len(batch) > 1 else call.y
    if any(hasattr(part, "ragged_rank") for part in keras.tree.flatten(targets)):
        raise ValueError(
            f"`{call.method}` fills ragged labels with 0, which is a label under this `blank_index`. Pad "
            "them yourself, with `labels.to_tensor(-1)`."
        )


def refuse_class_weight(labels: Tensor, sample_weight: Tensor | None) -> None:
    """Keras takes a sequence of ids for one one-hot label, and weighs it by the place of its largest id."""
    if (
        sample_weight is None
        or len(labels.shape) < 2
        or labels.shape[1] == 1
        or len(sample_weight.shape) != 1
    ):
        return
    call = _internals.trainer_call()
    if call is not None and call.method == "fit" and call.class_weight:
        raise ValueError(
            "`fit(class_weight=...)` needs one label for each sequence, and would weight these sequences of "
            "labels by the position of their largest id. Pass a `sample_weight` for each step, or "
            "`BucketedDataset(class_weight=...)`. With CTC or a CRF, pass one `sample_weight` for each "
            "sequence."
        )
