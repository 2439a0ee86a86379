"""Connectionist temporal classification."""

from typing import Any

from keras import ops

from keras_seqlab import _backend, _blank, _checks, _masks, _probabilities
from keras_seqlab._config import register
from keras_seqlab._types import Config, Nested, Shape, Tensor
from keras_seqlab.losses import _inputs
from keras_seqlab.losses._sequence import LOG_ZERO, SequenceLoss, is_log_zero, lifted


@register
class CTC(SequenceLoss):
    """Connectionist temporal classification (Graves et al. 2006), for labels that have no alignment.

    The loss of a sequence is `-log P(labels)`, where the probability is summed over all alignments of the
    labels to the frames. The losses are averaged over the batch, and are not divided by the sequences'
    lengths. This equals the mean of PyTorch's `ctc_loss(reduction="none", zero_infinity=True)`.

    The labels are (batch, labels), the logits are (batch, frames, classes), and sample weights are (batch,).
    Pad the labels with the blank's id. If the blank is not 0, negative ids are padding too. Any other id
    outside the classes raises an error, or gives NaN in compiled code. Frames are ignored where the call's
    `mask` is false. By default, that is the mask that comes with the logits.

    A sequence needs a frame for each label, and one more between two equal labels. With fewer frames it has
    no alignment, so its loss and gradient are 0. `ksl.metrics.impossible_rows` finds such sequences.

    Args:
        from_logits: True for logits, and False for a softmax's probabilities. By default, the outputs are
            read as probabilities if none is negative and they sum to 1 in every non-padding frame.
        blank_index: The class of the blank. A negative index counts from the end, so -1 is the last class.

    Example:
        >>> round(float(ksl.losses.CTC()(np.array([[1, 0]]), np.zeros((1, 2, 3)))), 4)
        1.0986
        >>> loss = ksl.losses.CTC(from_logits=False, blank_index=-1)
        >>> round(float(loss(np.array([[0, -1]]), np.array([[[0.9, 0.1], [0.9, 0.1]]]))), 4)
        0.0101
    """

    _shared_axes = 1

    def __init__(
        self,
        *,
        from_logits: bool | None = None,
        blank_index: int = 0,
        reduction: str | None = "sum_over_batch_size",
        name: str = "ctc",
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction=reduction, name=name, **kwargs)
        self.from_logits = _probabilities.option(from_logits)
        self.blank_index = _blank.option(blank_index)
        self._padding = -1 if self.blank_index else 0

    def get_config(self) -> Config:
        return {**super().get_config(), "from_logits": self.from_logits, "blank_index": self.blank_index}

    def _check_shapes(self, labels: Shape, outputs: Shape) -> None:
        if len(labels) != 2 or len(outputs) != 3 or not _checks.shapes_agree(labels[:1], outputs[:1]):
            raise ValueError(
                "CTC needs label ids of shape (batch, labels) and logits of shape (batch, frames, classes). "
                f"Received {labels} and {outputs}."
            )

    def _row_losses(self, labels: Tensor, outputs: Tensor, mask: Tensor | None) -> Tensor:
        blank = _blank.among(self.blank_index, outputs.shape[-1])
        if blank:
            _inputs.refuse_labels_filled_by_keras()
            labels = ops.cast(labels, "float32")  # a narrow dtype may not hold the blank's id
            labels = ops.where(labels < 0, float(blank), labels)
        labels, outside = _checks.indices(labels, outputs.shape[-1], "y_true", _blank.REMEDY)
        logits = _probabilities.as_logits(_masks.zero_padding(outputs, mask), mask, self.from_logits)
        logs = ops.log_softmax(logits, axis=-1)
        log_likelihood = _backend.fused_ctc(_forward, logs, _packed(labels, blank), mask, blank)
        losses = ops.where(is_log_zero(log_likelihood), ops.zeros_like(log_likelihood), -log_likelihood)
        return _checks.nan_where(ops.any(outside, axis=1), losses)


def _packed(labels: Tensor, blank: int) -> Tensor:
    """The labels moved to the left of their padding, with at least one blank after them."""
    labels = ops.pad(labels, ((0, 0), (0, 1)), constant_values=blank)
    width = ops.shape(labels)[1]
    places = ops.arange(width, dtype="int32") + width * ops.cast(ops.equal(labels, blank), "int32")
    return ops.take_along_axis(labels, ops.argsort(places, axis=1), axis=1)


def _log_add(first: Tensor, second: Tensor) -> Tensor:
    # On TensorFlow, `ops.logaddexp` has a wrong gradient where its arguments are equal.
    top = ops.stop_gradient(ops.maximum(first, second))
    return top + ops.log(ops.exp(first - top) + ops.exp(second - top))


@_backend.holds_a_loop
def _forward(log_probabilities: Tensor, labels: Tensor, mask: Tensor | None, blank_id: int) -> Tensor:
    """Each sequence's log-likelihood.

    `on_label[u]` sums the alignments so far that end on label `u`, and `on_blank[u]` those that end on the
    blank before it. Each step takes their maximum out, so that long inputs stay precise.
    """
    is_label = ops.not_equal(labels, blank_id)
    repeats = ops.equal(labels, ops.pad(labels, ((0, 0), (1, 0)), constant_values=blank_id)[:, :-1])
    # One gather for all frames: one a frame would have a full-size gradient each time.
    emitted = lifted(ops.take_along_axis(log_probabilities, labels[:, None], axis=2))
    emitted = ops.where(is_label[:, None], emitted, ops.cast(LOG_ZERO, emitted.dtype))
    nothing = ops.full_like(emitted[:, 0], LOG_ZERO)
    edge = nothing[:, :1]

    def ready_for_label(on_blank: Tensor, on_label: Tensor) -> Tensor:
        return _log_add(on_blank, ops.concatenate([edge, on_label[:, :-1]], axis=1))

    def step(carry: Nested, slices: Nested) -> tuple[Nested, Tensor]:
        (on_blank, on_label), (blank, label, real) = carry, slices
        ready = ready_for_label(on_blank, on_label)
        entering = ops.where(repeats, on_blank, ready)  # only a blank separates equal labels
        on_label = ops.where(real, _log_add(on_label, entering) + label, on_label)
        on_blank = ops.where(real, ready + blank, on_blank)
        growth = ops.stop_gradient(ops.max(ops.maximum(on_blank, on_label), axis=1, keepdims=True))
        return (on_blank - growth, on_label - growth), growth

    start = ops.concatenate([ops.zeros_like(edge), nothing[:, 1:]], axis=1), nothing
    mask = ops.ones(ops.shape(emitted)[:2], "bool") if mask is None else mask
    by_row = lifted(log_probabilities[..., blank_id : blank_id + 1]), emitted, mask[..., None]
    sequences = tuple(ops.swapaxes(tensor, 0, 1) for tensor in by_row)
    last, growth = _backend.scan(_backend.keeping_products(step), start, sequences)
    lengths = ops.sum(ops.cast(is_label, "int32"), axis=1, keepdims=True)
    return (ops.take_along_axis(ready_for_label(*last), lengths, axis=1) + ops.sum(growth, axis=0))[:, 0]
