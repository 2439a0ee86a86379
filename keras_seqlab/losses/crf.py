"""The likelihood of tags under a linear-chain conditional random field."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _compact, _masks
from keras_seqlab._types import Nested, Shape, Tensor
from keras_seqlab.losses import _partition
from keras_seqlab.losses._sequence import SequenceLoss, is_log_zero, lifted


# Under its own name it would take the place of the layer in Keras's registry.
@keras.saving.register_keras_serializable(package="keras_seqlab", name="CRFLoss")
class CRF(SequenceLoss):
    """The negative log-likelihood of the true tags, for a model that ends with `ksl.layers.CRF`.

    The loss of a sequence is `log Z - score(tags)`, where `Z` sums `exp(score)` over all possible sequences
    of tags. The losses are averaged over the batch, and an empty sequence has the loss 0.

    The tags are (batch, time), and sample weights are (batch,). The potentials are (batch, time, tags, tags),
    or the layer's compact form. An id outside the tags, or a forbidden transition among the true tags, raises
    an error, or gives NaN in compiled code.

    Steps that the mask marks as padding are ignored, whatever tag they hold. The call takes a `mask`,
    (batch, time), in place of the one that comes with the potentials. In the compact form, a step that the
    layer treated as padding is always ignored.

    Example:
        >>> round(float(ksl.losses.CRF()(np.array([[0, 1, 0]]), np.zeros((1, 3, 2, 2)))), 4)
        2.0794
    """

    _shared_axes = 2

    def __init__(
        self, *, reduction: str | None = "sum_over_batch_size", name: str = "crf", **kwargs: Any
    ) -> None:
        super().__init__(reduction=reduction, name=name, **kwargs)

    def _check_shapes(self, labels: Shape, outputs: Shape) -> None:
        is_compact = _compact.has_shape(outputs)
        if not is_compact and (len(outputs) != 4 or outputs[2] != outputs[3]):
            raise ValueError(
                f"The CRF loss needs potentials of shape (batch, time, tags, tags). Received {outputs}. "
                "End the model with `ksl.layers.CRF`, and put no softmax before it."
            )
        steps = _compact.scores_shape(outputs)[:2] if is_compact else outputs[:2]
        if not _checks.shapes_agree(labels, steps):
            raise ValueError(f"Potentials of shape {outputs} need tag ids of shape {steps}, not {labels}.")

    def _split(self, outputs: Tensor, mask: Tensor | None) -> tuple[Nested, ...]:
        return _compact.split(outputs, mask) if _compact.has_shape(outputs.shape) else (outputs, mask)

    def _row_losses(
        self,
        labels: Tensor,
        outputs: Tensor,
        mask: Tensor | None,
        transitions: Tensor | None = None,
        follows: Tensor | None = None,
    ) -> Tensor:
        num_tags = outputs.shape[-1]
        mask = ops.ones(ops.shape(outputs)[:2], "bool") if mask is None else mask
        remedy = "Number the tags from 0, and mask the padding, as `Embedding(mask_zero=True)` does."
        tags, outside = _checks.indices(_masks.zero_padding(labels, mask), num_tags, "y_true", remedy)
        # The tag at the real step before each, and 0 before the first.
        earlier = ops.pad(_masks.real_first(tags, mask), ((0, 0), (1, 0)))
        pairs = _masks.gather_steps(earlier, _masks.positions(tags, mask)) * num_tags + tags
        if transitions is None:
            growth, alpha, true_scores = _partition.of_potentials(outputs, pairs, mask)
        else:
            scores, transitions = lifted(outputs), lifted(transitions)
            growth, alpha = _partition.of_parts(scores, mask, transitions, follows)
            moves = _masks.zero_padding(ops.take(ops.reshape(transitions, (-1,)), pairs), follows)
            true_scores = moves + ops.take_along_axis(scores, tags[..., None], axis=2)[..., 0]
        true_scores = _masks.zero_padding(true_scores, mask)
        forbidden = is_log_zero(true_scores)
        _refuse_forbidden(forbidden, tags)
        rest = _masks.zero_padding(ops.logsumexp(alpha, axis=1), ops.any(mask, axis=1))
        losses = ops.sum(growth - true_scores, axis=1) + rest
        return _checks.nan_where(ops.any(ops.logical_or(outside, forbidden), axis=1), losses)


def _refuse_forbidden(forbidden: Tensor, tags: Tensor) -> None:
    seen = _backend.values(forbidden)
    if seen is not None and seen.any():
        row, step = np.argwhere(seen)[0]
        raise ValueError(
            f"`y_true` has tag {ops.convert_to_numpy(tags)[row, step]} at step {step} of sequence {row}, "
            "where `allowed_transitions` forbids it. Correct the tags, for instance an entity that begins "
            "with I- (`ksl.metrics.entities` finds its span), or allow the transition."
        )
