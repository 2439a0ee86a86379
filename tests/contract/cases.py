"""Every layer, and every option that changes its equations, beside those equations in NumPy."""

import dataclasses
from collections.abc import Callable
from functools import partial

import keras
import numpy as np

from keras_seqlab import layers
from tests.helpers import AttachMask
from tests.reference import recurrent, transformer

FEATURES = 4


@dataclasses.dataclass
class Case:
    """`reference(weights, xs)` maps one unpadded row to its outputs: (steps, width), or (width,)."""

    make: Callable
    reference: Callable
    call: Callable = lambda layer, x: layer(x)
    output_mask: Callable = lambda mask: mask
    empty_row: Callable = lambda weights: 0  # for layers that return one vector a row
    output_dtype: Callable = lambda compute_dtype: compute_dtype
    always_compile: bool = False

    def make_model(self, inputs):
        """`inputs` is the sequences, or a list of the sequences and their mask."""
        return keras.Model(
            inputs, self.call(self.make(), AttachMask()(inputs) if isinstance(inputs, list) else inputs)
        )


def sequence_case(cell, reference, *, units=3, **options):
    return Case(
        lambda: cell(units, return_sequences=True, **options), lambda weights, xs: reference(weights, xs)[0]
    )


def lstm(**options):
    return partial(recurrent.lstm, **options)


def self_attention(**options):
    return lambda layer, x: layer(x, x, **options)


CASES = {
    "lstm": sequence_case(layers.LSTM, lstm()),
    "peephole": sequence_case(layers.PeepholeLSTM, lstm(peepholes="ifo")),
    "coupled": sequence_case(layers.CoupledLSTM, lstm(coupled=True)),
    "coupled_peephole_last_learned_start": Case(
        lambda: layers.CoupledLSTM(3, peepholes=True, learn_initial_state=True),
        lambda weights, xs: recurrent.lstm(weights, xs, coupled=True, peepholes="fo", learned=True)[0][-1],
    ),
    "lstm_backwards_without_bias": Case(
        lambda: layers.LSTM(3, return_sequences=True, go_backwards=True, use_bias=False),
        lambda weights, xs: recurrent.lstm(weights, xs[::-1], bias=False)[0],
        output_mask=lambda mask: mask[:, ::-1],
    ),
    "brnn": Case(
        lambda: layers.BRNN(layers.PeepholeLSTM(2, return_sequences=True)),
        lambda weights, xs: np.hstack(recurrent.bidirectional(lstm(peepholes="ifo"), weights, xs)),
        always_compile=True,
    ),
    "brnn_stock_last_sum": Case(
        lambda: layers.BRNN(keras.layers.LSTM(2), merge_mode="sum"),
        lambda weights, xs: (
            recurrent.lstm(weights[:3], xs)[0][-1] + recurrent.lstm(weights[3:], xs[::-1])[0][-1]
        ),
    ),
    "sinusoids": Case(layers.PositionalEncoding, lambda _, xs: xs + transformer.sinusoids(*xs.shape)),
    "learned_positions": Case(
        lambda: layers.LearnedPositionalEncoding(6), lambda weights, xs: xs + weights[0][: len(xs)]
    ),
    "causal_attention": Case(
        lambda: layers.MultiHeadAttention(2, 3, value_dim=2, output_shape=3),
        lambda weights, xs: transformer.attention(weights, xs, xs, causal=True),
        call=self_attention(use_causal_mask=True),
    ),
    "encoder": Case(lambda: layers.TransformerEncoder(5, 2), transformer.encoder_block),
    "encoder_pre_norm": Case(
        lambda: layers.TransformerEncoder(5, 2, normalize_first=True, activation="gelu"),
        partial(transformer.encoder_block, normalize_first=True, activation=transformer.gelu),
    ),
    "masked_lm_head": Case(
        lambda: layers.MaskedLMHead(keras.layers.ReversibleEmbedding(7, 5)), transformer.masked_lm_head
    ),
    "next_sentence_head": Case(
        layers.NextSentenceHead,
        lambda weights, xs: recurrent.lstm(weights[:3], xs)[0][-1] @ weights[3] + weights[4],
        call=lambda layer, x: layer(layers.LSTM(3)(x)),
        empty_row=lambda weights: weights[4],
    ),
}
