"""Under `keras.RematScope` a model learns what it learns without."""

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from keras_seqlab import layers
from tests.helpers import BACKEND, MASK, assert_close, gradients, normal, randomize, with_filler

X = with_filler(normal(5, 5, 4), MASK, 0)
SEQUENCES = {"return_sequences": True, "seed": 1}


def recurrent(x):
    x = layers.Masked(keras.layers.Conv1D(4, 2, padding="same"))(x)
    x = layers.Subsample(1)(layers.Standardize()(x))
    x = layers.BRNN(layers.LSTM(2, cell_zoneout=0.5, dropout=0.3, **SEQUENCES))(x)
    gru = layers.GRU(4, recurrent_dropout=0.3, stateful=True, activity_regularizer="l2", **SEQUENCES)
    return layers.WeightNoise(gru, seed=2)(x)


def attention(x):
    x = layers.LearnedPositionalEncoding(5)(layers.PositionalEncoding()(x))
    x = layers.MultiHeadAttention(2, 2, dropout=0.3, seed=3)(x, x, use_causal_mask=True)
    y, _ = layers.TransformerEncoder(3, 2)(x, return_attention_scores=True)
    y = layers.TransformerDecoder(3, 2)(y, x)
    return layers.MaskedLMHead(keras.layers.ReversibleEmbedding(4, 2))(y)


def functional(middle):
    inputs = keras.Input(batch_shape=X.shape)
    with keras.RematScope(mode=None):  # Keras can recompute neither a mask nor, on TensorFlow, a whole model
        masked = keras.layers.Masking()(inputs)
    outputs = middle(masked)
    with keras.RematScope(mode=None):
        return keras.Model(inputs, outputs), X, normal(5, 5, 4, seed=1), "mse"


def tagger():
    model = ksl.models.BertTagger(ksl.models.BertEncoder(9, 1, 2, 4, 4, dropout=0), num_tags=2)
    return model, {"token_ids": MASK * 5, "padding_mask": MASK}, np.eye(5, dtype="int32"), None


def translator():
    model, ids = ksl.models.Transformer(9, 9, 1, 2, 4, 4, dropout=0), MASK * 5
    return model, {"encoder_token_ids": ids, "decoder_token_ids": ids}, ids, None


@pytest.mark.parametrize("mode", ["full", pytest.param("activations", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: functional(recurrent), id="recurrent"),
        pytest.param(lambda: functional(attention), id="attention"),
        tagger,
        pytest.param(translator, marks=pytest.mark.slow),
    ],
)
def test_two_steps_of_training(make, mode):
    results = []
    for each in None, mode:
        with keras.RematScope(mode=each):
            model, x, y, loss = make()
        randomize(model)
        model.compile(keras.optimizers.SGD(0.1), loss, metrics=[])
        losses = [np.ravel(model.train_on_batch(x, y))[:1] for _ in range(2)]
        results.append([*losses, *model.get_weights()])
    assert_close(*results)


@pytest.mark.skipif(BACKEND != "torch", reason="only there can Keras recompute a whole model that draws")
@pytest.mark.parametrize(
    "make", [lambda: layers.LSTM(4, cell_zoneout=0.5), lambda: layers.WeightNoise(layers.GRU(4), stddev=0.5)]
)
def test_a_whole_model_draws_the_same_numbers_again(make):
    results = []
    for mode in None, "full":
        with keras.RematScope(mode=mode):
            model = keras.Sequential([keras.Input((5, 4)), make()])
        randomize(model)
        model.compile(keras.optimizers.SGD(1.0), "mse")
        keras.utils.set_random_seed(0)
        model.train_on_batch(X, normal(5, 4))
        results.append(model.get_weights())
    assert_close(*results)


@pytest.mark.parametrize("make", [lambda: layers.LSTM(3), lambda: layers.TransformerEncoder(3, 2)])
def test_gradients_outside_a_compiled_step(make):
    def found(mode):
        with keras.RematScope(mode):
            layer = make()
            layer.build(X.shape)
        randomize(layer)
        return gradients(lambda x: keras.ops.sum(keras.ops.sin(layer(x))), layer, X)

    assert_close(found("full"), found(None))
