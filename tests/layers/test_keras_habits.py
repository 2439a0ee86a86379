"""Arguments that Keras takes but does not pass on by itself."""

import pytest

from keras_seqlab import layers
from tests.helpers import MASK, ReadMask, assert_close, normal

X = normal(5, 5, 4)


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda **options: layers.TransformerEncoder(4, 2, **options), [X.shape]),
        (lambda **options: layers.MultiHeadAttention(2, 2, **options), [X.shape, X.shape]),
        (lambda **options: layers.NextSentenceHead(**options), [(5, 4)]),
        (lambda **options: layers.BRNN(layers.LSTM(2), **options), [X.shape]),
    ],
)
def test_a_layer_made_frozen_freezes_its_parts(make, shapes):
    layer = make(trainable=False)
    layer.build(*shapes)
    assert layer.weights
    assert not any(weight.trainable for weight in layer.weights)
    layer.trainable = True
    assert all(weight.trainable for weight in layer.weights)


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (lambda: layers.PositionalEncoding()(X, MASK), MASK),
        (lambda: layers.LearnedPositionalEncoding(5)(X, MASK), MASK),
        (lambda: layers.TransformerEncoder(4, 2)(X, MASK), MASK),
        (lambda: layers.SimpleRNN(2, return_sequences=True, go_backwards=True)(X, None, MASK), MASK[:, ::-1]),
        (lambda: layers.BRNN(layers.SimpleRNN(2, return_sequences=True))(X, None, MASK), MASK),
    ],
)
def test_a_mask_passed_by_position_reaches_the_next_layer(call, wanted):
    assert_close(ReadMask()(call()), wanted)
