"""One vector for a text from those of its tokens, in the ways that sentence-transformers knows."""

from collections.abc import Sequence

from keras import ops

from keras_seqlab import _backend, _masks
from keras_seqlab._types import Tensor

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def pool(modes: Sequence[str], tokens: Tensor, owned: Tensor, counted: Tensor | None) -> Tensor:
    """Each mode's vector, joined: (batch, texts, modes * features). A text without tokens gives zeros.

    Args:
        modes: Some of `MODES`.
        tokens: (batch, time, features), finite at padding too.
        owned: (batch, texts, time), true at each text's tokens.
        counted: (batch, time), false at tokens that have a position but are not pooled, as a prompt's.
    """
    chosen = owned if counted is None else ops.logical_and(owned, counted[:, None])
    flags = ops.cast(owned, tokens.dtype), ops.cast(chosen, tokens.dtype)
    vectors = [
        _largest(tokens, chosen) if mode == "max" else ops.matmul(_weights(mode, *flags), tokens)
        for mode in modes
    ]
    return ops.concatenate(vectors, axis=-1)


def _weights(mode: str, owned: Tensor, chosen: Tensor) -> Tensor:
    """Every mode but the maximum is a weighted sum of the tokens."""
    if mode == "weightedmean":
        chosen = chosen * ops.cumsum(owned, axis=-1)
    total = ops.maximum(ops.sum(chosen, axis=-1, keepdims=True), 1)
    if mode in ("cls", "lasttoken"):
        rank = ops.cumsum(chosen, axis=-1)
        return chosen * ops.cast(ops.equal(rank, 1 if mode == "cls" else total), chosen.dtype)
    return chosen / (ops.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


def _largest(tokens: Tensor, chosen: Tensor) -> Tensor:
    penalty = ops.cast(ops.logical_not(chosen), tokens.dtype) * 1e30
    candidates = ops.expand_dims(tokens, 1) - ops.expand_dims(penalty, -1)
    if _backend.may_reach_tf2onnx():  # it cannot translate Keras's `argmax` of floats
        return _masks.zero_padding(ops.max(candidates, axis=2), ops.any(chosen, axis=-1))
    # The gradient of `ops.max` compares with values that XLA computes again and may round differently.
    (batch, time), width = ops.shape(tokens)[:2], tokens.shape[-1]
    row_starts = ops.reshape(ops.arange(batch, dtype="int32") * time, (-1, 1, 1))
    steps = row_starts + ops.cast(ops.argmax(candidates, axis=2), "int32")
    largest = ops.take(ops.reshape(tokens, (-1,)), steps * width + ops.arange(width, dtype="int32"), axis=0)
    return _masks.zero_padding(largest, ops.any(chosen, axis=-1))
