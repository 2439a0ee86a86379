"""The scores of a linear-chain conditional random field."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _compact, _export, _internals, _limits, _masks, _probabilities
from keras_seqlab._config import clone, config_of, register
from keras_seqlab._types import Config, Shape, Tensor
from keras_seqlab.layers import _remat


@register
class CRF(keras.Layer):
    """A linear-chain conditional random field (Lafferty, McCallum and Pereira 2001).

    The layer learns a score `A[i, j]` for tag `j` following tag `i`, and returns the log-potentials:

        out[t, i, j] = A[i, j] + scores[t, j]

    Padding is skipped wherever it is, and its outputs are zeros. At a sequence's first step, the start
    scores replace every row of `A`, and at its last step the end scores are added. The output thus holds all
    that `ksl.losses.CRF` and `ksl.decoding.viterbi` need. It is float32 under mixed precision. The weights
    are `transitions`, which is `A[from, to]`, then `start` and `end`.

    **The compact form.** With `compact=True`, the output holds the scores and the weights separately, so its
    size grows with `(time + num_tags) * num_tags` instead of `time * num_tags²`. The loss, the decoders,
    `TokenAccuracy`, `LabellingMetrics` and `BucketedDataset` give the same answers for either form. The
    weights are the same too, so one form loads those of the other. The compact form has these limits:

    - Pass the output on whole. If it is cut along time or put through a softmax, the loss raises an error, or
      is NaN in compiled code.
    - If you mask further steps after the layer, the start and end scores move to the first and last steps
      that remain. In the full potentials they stay where the layer put them.
    - Every sequence has a copy of the transitions, which takes 1 MB with 500 tags. For a large data set, call
      `BucketedDataset.predict(model, decode=...)`, which decodes one batch at a time, as `LabellingMetrics`
      does.
    - The loss multiplies matrices, but finding the best path compares all pairs of tags at each step. With
      hundreds of tags `TokenAccuracy` therefore slows training down, so use `LabellingMetrics` instead.
    - On JAX and under PyTorch's `forward_ad`, the loss has no forward-mode derivative. Second derivatives and
      `vmap` work.

    Args:
        num_tags: The number of tags.
        allowed_transitions: Booleans `[from, to]`. A transition that is false gets the score minus infinity,
            in training and in decoding. An extra last row and column may say which tags can start and end a
            sequence, as in the result of `ksl.decoding.allowed_transitions`.
        transitions_initializer, transitions_regularizer: They apply to all three weights.
        compact: Whether to return the compact form, which saves memory and time with many tags.

    Call arguments:
        scores: Logits, (batch, time, num_tags), usually from a `Dense(num_tags)`. The layer warns if they are
            probabilities.
        mask: (batch, time), false at padding. By default, the mask that comes with `scores`.

    Returns:
        (batch, time, num_tags, num_tags), or in the compact form
        (batch, time + num_tags + 2, 1, num_tags + 1). There, `out[:, :, 0, :-1]` holds along axis 1 each
        step's scores, then the rows of `A` with minus infinity where a transition is forbidden, then `start`
        and `end`. The last column, `out[:, :, 0, -1]`, is the mask, so the result of `model.predict` needs no
        other. It is positive at non-padding steps, 0 at padding, and negative beside the weights.

    Example:
        >>> layer = ksl.layers.CRF(3, allowed_transitions=ksl.decoding.allowed_transitions(["O", "B", "I"]))
        >>> ksl.decoding.viterbi(layer(np.array([[[3.0, 0, 0], [0, 1, 2]]]))).tolist()
        [[0, 1]]
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(
        self,
        num_tags: int,
        *,
        allowed_transitions: Any = None,
        transitions_initializer: Any = "zeros",
        transitions_regularizer: Any = None,
        compact: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.num_tags = _checks.count("num_tags", num_tags)
        _limits.check_weights(self, self.num_tags**2)
        self.allowed_transitions = _with_boundary(allowed_transitions, self.num_tags)
        self.transitions_initializer = keras.initializers.get(transitions_initializer)
        self.transitions_regularizer = keras.regularizers.get(transitions_regularizer)
        self.compact = bool(_checks.one_of("compact", compact, (True, False)))

    def build(self, scores_shape: Shape) -> None:
        self._check_shape(scores_shape)
        self.transitions, self.start, self.end = (
            self.add_weight(
                name=name,
                shape=(self.num_tags,) * rank,
                initializer=clone(self.transitions_initializer),
                regularizer=self.transitions_regularizer,
                autocast=False,
            )
            for name, rank in (("transitions", 2), ("start", 1), ("end", 1))
        )

    def call(
        self, scores: Tensor, mask: Tensor | None = None, *, scores_mask: Tensor | None = None
    ) -> Tensor:
        _export.check(self)
        self._check_shape(scores.shape)
        mask = _masks.resolve(scores, mask, scores_mask)
        scores = ops.cast(scores, self._output_dtype)
        if self.num_tags > 1 and _are_probabilities(scores, mask):
            self._warn_of_softmax()
        make = _compact.join if self.compact else _potentials
        outputs = make(scores, mask, *self._constrained_weights())
        # Keras overlooks a mask that is passed by position.
        return _masks.attach(outputs, self.compute_mask(scores, mask))

    def _warn_of_softmax(self) -> None:
        warnings.warn(
            f"CRF '{self.name}' is given probabilities, and reads them as logits, so its scores can differ "
            "by at most 1 and it will learn badly. Remove the softmax before it.",
            stacklevel=2,
        )

    def _constrained_weights(self) -> list[Tensor]:
        weights = [
            ops.cast(weight, self._output_dtype) for weight in (self.transitions, self.start, self.end)
        ]
        if (allowed := self.allowed_transitions) is None:
            return weights
        parts = allowed[:-1, :-1], allowed[-1, :-1], allowed[:-1, -1]
        return [
            ops.where(part, weight, ops.full_like(weight, -np.inf))
            for part, weight in zip(parts, weights, strict=True)
        ]

    @property
    def _output_dtype(self) -> str:
        return "float64" if self.compute_dtype == "float64" else "float32"

    def _check_shape(self, shape: Shape) -> None:
        if _checks.sequence_shape(self, shape, name="scores") != self.num_tags:
            raise ValueError(
                f"CRF '{self.name}' needs one score for each of its {self.num_tags} tags. Received shape "
                f"{tuple(shape)}. Put `keras.layers.Dense({self.num_tags})` before it."
            )

    def compute_output_shape(self, scores_shape: Shape) -> Shape:
        self._check_shape(scores_shape)
        return _compact.shape_for(scores_shape) if self.compact else (*scores_shape, self.num_tags)

    def compute_output_spec(self, scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if _ends_in_softmax(_internals.producer(scores)):
            self._warn_of_softmax()
        return keras.KerasTensor(self.compute_output_shape(scores.shape), self._output_dtype)

    def compute_mask(self, scores: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        if previous_mask is None:
            return None
        mask = ops.cast(previous_mask, "bool")
        return _compact.mask_for(mask, self.num_tags) if self.compact else mask

    def get_config(self) -> Config:
        allowed = None if self.allowed_transitions is None else self.allowed_transitions.tolist()
        own = config_of(self, "num_tags", "transitions_initializer", "transitions_regularizer", "compact")
        return super().get_config() | own | {"allowed_transitions": allowed}


def _potentials(
    scores: Tensor, mask: Tensor | None, transitions: Tensor, start: Tensor, end: Tensor
) -> Tensor:
    real = ops.ones_like(scores[:, :, 0], "int32") if mask is None else ops.cast(mask, "int32")
    seen = ops.cumsum(real, axis=1, dtype="int32")
    is_last = ops.equal(seen, seen[:, -1:])
    scores = _masks.zero_padding(scores + ops.where(is_last[..., None], end, ops.zeros_like(end)), mask)
    # Looking up each step's matrix (padding, first, later) makes fewer full-size arrays than selecting.
    zeros = ops.zeros_like(transitions)
    moves = ops.stack([zeros, zeros + start, transitions])
    return ops.take(moves, real * ops.minimum(seen, 2), axis=0) + scores[:, :, None]


def _are_probabilities(scores: Tensor, mask: Tensor | None) -> bool:
    """False too where the values cannot be seen, or no step is real."""
    found = _probabilities.found_in(scores, mask)
    return bool(_backend.values(found if mask is None else ops.logical_and(found, ops.any(mask))))


def _ends_in_softmax(operation: Any) -> bool:
    if isinstance(operation, keras.Model) and getattr(operation, "outputs", None):
        return len(operation.outputs) == 1 and _ends_in_softmax(_internals.producer(operation.outputs[0]))
    if isinstance(operation, keras.layers.Wrapper):
        return _ends_in_softmax(operation.layer)
    # The layer and the operation behind `keras.ops.softmax` share their name.
    return type(operation).__name__ == "Softmax" or (
        getattr(operation, "activation", None) is keras.activations.softmax
    )


def _with_boundary(given: Any, num_tags: int) -> np.ndarray | None:
    """The allowed transitions, with a last row for the start and a last column for the end."""
    if given is None:
        return None
    allowed = np.asarray(given)
    if allowed.shape not in [(num_tags,) * 2, (num_tags + 1,) * 2] or not np.isin(allowed, (0, 1)).all():
        raise ValueError(
            f"`allowed_transitions` must be booleans of shape {(num_tags,) * 2} or {(num_tags + 1,) * 2}. "
            f"Received {allowed.dtype} of shape {allowed.shape}. For a list of BIO or BIOES tags, pass "
            "`ksl.decoding.allowed_transitions(tags)`."
        )
    return np.pad(allowed.astype(bool), (0, num_tags + 1 - len(allowed)), constant_values=True)
