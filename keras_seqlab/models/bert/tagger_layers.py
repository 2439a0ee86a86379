"""The layers that a tagger may run over its words: a recurrent one and a CRF, with their checks."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _compact, _internals, _masks, decoding, losses
from keras_seqlab._types import Config, Tensor
from keras_seqlab.layers import BRNN, CRF, Recurrent

_STOCK = (keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN)
_RECURRENT = (Recurrent, BRNN, *_STOCK, keras.layers.Bidirectional)
_WORD_BY_WORD = (keras.layers.Dropout, keras.layers.Dense, keras.layers.LayerNormalization)
_ONE_VECTOR_A_WORD = {
    "return_sequences": True,
    "return_state": False,
    "go_backwards": False,  # or the vectors come in reverse
    "stateful": False,
}
_EXAMPLE = "`ksl.layers.BRNN(ksl.layers.LSTM(128, return_sequences=True))`"


def build_recurrent(recurrent: Any, width: int) -> int:
    """Checks and builds the user's layer for vectors of this width, and returns the width of its output."""
    stack = _stack(recurrent)
    if not any(isinstance(layer, _RECURRENT) for layer in stack):
        raise ValueError(
            f"`recurrent` must be a recurrent layer, such as {_EXAMPLE}, or a `keras.Sequential` of them. "
            f"Received: {recurrent!r}. In place of `keras.layers.RNN`, subclass `ksl.layers.Recurrent`."
        )
    for layer in stack:
        if isinstance(layer, _RECURRENT):
            _check_recurrent(layer)
        elif not isinstance(layer, _WORD_BY_WORD):
            raise ValueError(
                f"`recurrent` holds a {type(layer).__name__}, which may mix words with the tokens between "
                "them. Stack recurrent layers, `Dropout`, `Dense` and `LayerNormalization` only."
            )
    for layer in (recurrent, *_internals.layers_in(recurrent)):
        if isinstance(layer, (*_STOCK, keras.layers.Bidirectional)):
            layer.supports_masking = True  # or Keras 3.16's own layers warn that they drop the mask
    if not recurrent.built:
        recurrent.build((None, None, width))
    return recurrent.compute_output_shape((None, None, width))[-1]


def run_recurrent(recurrent: keras.Layer, vectors: Tensor, words: Tensor, training: bool) -> Tensor:
    """Each layer of a stack is handed the mask, since a built-in Keras layer may not pass it on."""
    for layer in _stack(recurrent):
        options = {"mask": words} if isinstance(layer, _RECURRENT) else {}
        vectors = layer(vectors, training=training, **options)
    return vectors


def _stack(recurrent: Any) -> list:
    return recurrent.layers if type(recurrent) is keras.Sequential else [recurrent]


def _check_recurrent(layer: keras.Layer) -> None:
    for option, needed in _ONE_VECTOR_A_WORD.items():
        if bool(getattr(layer, option, needed)) != needed:
            raise ValueError(
                f"`recurrent` must give one vector for each word, in order, so '{layer.name}' needs "
                f"`{option}={needed}`, as in {_EXAMPLE}."
            )
    if getattr(layer, "merge_mode", "") is None:
        raise ValueError("`recurrent` must give one vector for each word. Use `merge_mode='concat'`.")
    for inner in _internals.layers_in(layer):
        if isinstance(inner, keras.layers.RNN) and not isinstance(inner, _STOCK):
            raise ValueError(
                f"`recurrent` holds a `{type(inner).__name__}`, whose output under a mask differs between "
                "backends. Write its cell as a subclass of `ksl.layers.Recurrent`."
            )


def make_crf(wanted: Any, labels: Sequence[str], allowed_transitions: Any, dtype: Any) -> CRF | None:
    if not isinstance(wanted, bool | np.bool_):
        raise ValueError(
            "`crf` must be True or False. The tagger makes the layer, and passes `allowed_transitions` on to "
            f"it. Received: crf={wanted!r}"
        )
    is_auto = isinstance(allowed_transitions, str) and allowed_transitions == "auto"
    if not wanted:
        if not is_auto and allowed_transitions is not None:
            raise ValueError("`allowed_transitions` are the rules of a CRF. Pass `crf=True` too.")
        return None
    allowed = _rules_of(labels) if is_auto else allowed_transitions
    crf = WindowCRF(len(labels), allowed_transitions=allowed, compact=True, dtype=dtype, name="crf")
    crf.build((None, None, len(labels)))
    return crf


def _rules_of(labels: Sequence[str]) -> np.ndarray | None:
    """The allowed transitions if the labels are entity tags, and otherwise None."""
    try:
        return decoding.allowed_transitions(labels)
    except ValueError as error:
        if any(label.startswith(("B-", "B_")) for label in labels):
            warnings.warn(
                f"The CRF allows every sequence of tags, since `labels` follow no known scheme. {error} "
                "Or pass `allowed_transitions` yourself: None allows all.",
                stacklevel=4,
            )
        return None


def check_legal(crf: CRF, labels: Sequence[str], sentences: list[list[int]]) -> None:
    """Refuses tags that the CRF forbids, for which compiled code could only give a loss of NaN."""
    if crf.allowed_transitions is None:
        return
    names = [*map(repr, labels), "the sentence boundary"]
    for index, ids in enumerate(sentences):
        path = [len(labels), *ids, len(labels)]
        if ids and not (allowed := crf.allowed_transitions[path[:-1], path[1:]]).all():
            word = int(allowed.argmin())
            raise ValueError(
                f"`tags[{index}]` goes from {names[path[word]]} to {names[path[word + 1]]} at word "
                f"{min(word, len(ids) - 1)}, which the CRF forbids. Correct the tags, for instance an entity "
                "that begins with I- (`ksl.metrics.entities` finds its span), or make the tagger with "
                "`allowed_transitions=None`."
            )


def check_scoring(compiled: Config, has_crf: bool) -> None:
    """Refuses a loss or metric that is known to take the other kind of output. A user's own may take any."""
    for loss in keras.tree.flatten(compiled["loss"]):
        if isinstance(loss, losses.CRF) and not has_crf:
            raise ValueError("`ksl.losses.CRF` needs a CRF's potentials. Make the tagger with `crf=True`.")
        if has_crf and (_is_stock(loss) or isinstance(loss, losses.TokenCrossentropy | losses.CTC)):
            raise ValueError(
                "With `crf=True` the tagger returns potentials, which the loss "
                f"'{getattr(loss, 'name', loss)}' does not take. Leave it out, or pass `ksl.losses.CRF()`."
            )
    for metric in keras.tree.flatten([compiled["metrics"], compiled["weighted_metrics"]]):
        if has_crf and _is_stock(metric) and type(metric) is not keras.metrics.MeanMetricWrapper:
            raise ValueError(
                "With `crf=True` the tagger returns potentials, which the metric "
                f"'{getattr(metric, 'name', metric)}' does not take. Pass 'accuracy', or score entities with "
                "`ksl.callbacks.LabellingMetrics`."
            )


def _is_stock(thing: Any) -> bool:
    return isinstance(thing, str) or getattr(thing, "__module__", "").startswith("keras.")


class WindowCRF(CRF):
    """A compact CRF whose inputs may be windows of a sentence, and so may begin or end inside an entity.

    `cut_before` and `cut_after`, (batch, time), mark the words whose neighbour is in another window. The
    start and end scores, and their rules, do not hold there. So they go into the scores of the sentence's
    true first and last words, and the windows of one sentence can be joined by `_compact.join_rows`.
    """

    def call(  # type: ignore[override]
        self, scores: Tensor, mask: Tensor, cut_before: Tensor | None = None, cut_after: Tensor | None = None
    ) -> Tensor:
        if cut_before is None and cut_after is None:
            return super().call(scores, mask)
        transitions, start, end = self._constrained_weights()
        scores, nothing = ops.cast(scores, self._output_dtype), ops.zeros_like(start)
        seen = ops.cumsum(ops.cast(mask, "int32"), axis=1, dtype="int32")
        for edge, rank, cut in ((start, 1, cut_before), (end, seen[:, -1:], cut_after)):
            is_edge = ops.equal(seen, rank)
            is_edge = is_edge if cut is None else ops.logical_and(is_edge, ops.logical_not(cut))
            scores = scores + _masks.select(is_edge, edge[None, None], nothing)
        outputs = _compact.join(scores, mask, transitions, nothing, nothing)
        return _masks.attach(outputs, self.compute_mask(scores, mask))
