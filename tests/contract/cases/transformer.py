from functools import partial

import keras

from keras_seqlab import layers
from tests.contract.cases.case import Case
from tests.reference import recurrent, transformer


def self_attention(**options):
    return lambda layer, x: layer(x, x, **options)


CASES = {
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
        slow=True,
    ),
    "encoder_gated_rotary": Case(
        lambda: layers.TransformerEncoder(
            5,
            2,
            normalize_first=True,
            activation="gelu",
            gated=True,
            rotary=True,
            sliding_window=3,
            use_bias=False,
        ),
        partial(transformer.gated_block, rotary_base=10_000, window=3),
    ),
    "decoder": Case(
        lambda: layers.TransformerDecoder(5, 2),
        lambda weights, xs: transformer.decoder_block(weights, xs, xs),
        call=self_attention(),
    ),
    "decoder_only_pre_norm": Case(
        lambda: layers.TransformerDecoder(5, 2, normalize_first=True),
        partial(transformer.encoder_block, normalize_first=True, causal=True),
        slow=True,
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
