"""A model's loss taken apart: one term for each output, and the number that each term is divided by."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_seqlab import _internals, _masks
from keras_seqlab._internals import stand_in_for
from keras_seqlab._types import Nested, Tensor


class Term(NamedTuple):
    """One output's part in the loss: `loss(y, y_pred, sample_weight)`, before `loss_weights`."""

    position: int
    loss: keras.losses.Loss
    y: Tensor
    y_pred: Tensor
    sample_weight: Tensor | None

    @property
    def is_mean(self) -> bool:
        return self.loss.reduction not in ("sum", "none", None)

    def value(self) -> Tensor:
        return ops.sum(self._scored_by(self.loss))

    def unreduced(self) -> Tensor:
        return self._scored_by(stand_in_for(self.loss, reduction="none"))

    def count(self, weighted: bool = False) -> Tensor:
        """What a mean loss divides its sum by: non-padding steps or examples, or their summed weights.

        With `weighted` it is always the latter.
        """
        weighted = weighted or self.loss.reduction == "mean_with_sample_weight"
        kind: Any = type(self.loss)
        counter = stand_in_for(self.loss, _counting(kind), counts=[], weighted=weighted)
        self._scored_by(counter)
        # A loss that goes its own way, past Keras's reduction, is taken for a mean over the batch.
        return ops.cast(counter.counts[0] if counter.counts else ops.shape(self.y_pred)[0], self.loss.dtype)

    def _scored_by(self, loss: keras.losses.Loss) -> Tensor:
        # On PyTorch, Keras 3.15 multiplies the mask into the very weights that it is given.
        return loss(self.y, self.y_pred, None if self.sample_weight is None else ops.copy(self.sample_weight))


class Losses:
    """`model.compute_loss` under `loss`, or under the compiled loss and its `loss_weights`."""

    def __init__(self, model: keras.Model, loss: Any = None) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(
                "`model` must be a `keras.Model`. Put a single layer in a `keras.Sequential`. "
                f"Received: model={model!r}"
            )
        self.model = model
        self.is_overridden = type(model).compute_loss is not keras.Model.compute_loss
        self._compiled = _internals.compiled_loss(model, loss)

    def check_targets(self, y: Nested) -> None:
        if self.is_overridden:
            return
        if self._compiled is None and y is not None:
            raise ValueError(
                "There are targets but no loss. Pass one, as in `loss='mse'`, or compile the model."
            )
        if self._compiled is not None and y is None:
            raise ValueError("The loss needs targets. Received: y=None")

    def total(
        self,
        x: Nested,
        y: Nested,
        y_pred: Nested,
        sample_weight: Nested,
        *,
        added: list[Tensor],
        training: bool = False,
        score: Callable[[Term], Tensor] = Term.value,
    ) -> Tensor:
        """The loss, with `score(term)` for each term, and with `added` from regularizers and `add_loss`."""
        if self._compiled is None and not self.is_overridden and not added:
            raise ValueError("The model has no loss. Pass one, as in `loss='mse'`, or compile the model.")

        model = _internals.scoring_with(self.model, self._compiled, lambda *term: score(Term(*term)), added)
        takes_training = "training" in inspect.signature(model.compute_loss).parameters
        options = {"training": training} if takes_training else {}
        return ops.sum(model.compute_loss(x, y, y_pred, sample_weight, **options))


def penalty(weights: list[keras.Variable], values: list[Tensor]) -> list[Tensor]:
    """Each regularized weight's penalty at the given value."""
    pairs = zip(weights, values, strict=True)
    return [weight.regularizer(value) for weight, value in pairs if weight.regularizer is not None]


class _Counter(keras.losses.Loss):
    """Stands between a loss and Keras's reduction, where it sees the final masks and weights."""

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        def ones(y_true: Tensor, y_pred: Tensor) -> Tensor:
            values = self.call(y_true, y_pred)
            return _masks.attach(ops.ones_like(values), _masks.attached_to(values))

        weights = sample_weight if self.weighted else None
        summed = stand_in_for(self, call=ones, reduction="sum")
        self.counts.append(keras.losses.Loss.__call__(summed, y_true, y_pred, weights))
        return self.counts[-1]


@functools.cache
def _counting(kind: type) -> type:
    return type(kind.__name__, (kind, _Counter), {})
