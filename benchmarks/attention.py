"""A training step of one self-attention layer over long sequences, against the built-in Keras layer.

A shape is (batch, tokens, heads, width).
"""

import functools

import keras
import numpy as np

import keras_seqlab as ksl
from benchmarks.race import Race, keras_contender


def model(kind: type, heads: int, width: int, padded: bool, causal: bool) -> keras.Model:
    inputs = keras.Input((None, width))
    x = keras.layers.Masking()(inputs) if padded else inputs
    return keras.Model(inputs, kind(heads, width // heads)(x, x, use_causal_mask=causal))


def whole(
    batch: int, tokens: int, heads: int, width: int, padded: bool = False, causal: bool = False
) -> Race:
    x, y = np.random.default_rng(0).normal(size=(2, batch, tokens, width)).astype("float32")
    if padded:
        x[-1, tokens * 3 // 4 :] = 0
    ours, stock = (
        keras_contender(
            functools.partial(model, kind, heads, width, padded, causal),
            x,
            y,
            optimizer=keras.optimizers.Adam(),
            loss="mse",
        )
        for kind in (ksl.layers.MultiHeadAttention, keras.layers.MultiHeadAttention)
    )
    flops = 6 * batch * tokens * width * (4 * width + tokens * (1 if causal else 2))
    return Race({"`MultiHeadAttention`": ours}, {"Keras's own": stock}, flops)


padded = functools.partial(whole, padded=True)
causal = functools.partial(whole, causal=True)
