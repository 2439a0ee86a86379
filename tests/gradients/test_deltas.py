"""The errors at the weighted inputs, against the backward pass in NumPy and against the gradients."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlab as ksl
from keras_seqlab.gradients import bptt, deltas
from tests.docs import MinimalGatedUnit
from tests.helpers import MASK, assert_close, normal, randomize, with_filler
from tests.reference import backward, recurrent

X = with_filler(normal(5, 5, 2), MASK, 0)
IDS = np.where(MASK, np.arange(25).reshape(5, 5) % 4 + 1, 0).astype("int32")


def test_peephole_deltas_follow_the_equations_in_both_directions():
    both = ksl.layers.BRNN(ksl.layers.PeepholeLSTM(3, return_sequences=True), merge_mode="sum", name="both")
    model = keras.Sequential(
        [keras.Input((None, 2)), layers.Masking(), both, layers.Dense(2, "tanh", name="top")]
    )
    *weights, kernel, bias = randomize(model)
    y = normal(5, 5, 2, seed=1)
    found = deltas(model, X, y, loss="mse")
    assert list(found) == ["both", "top"]
    assert not any(part[~MASK].any() for part in keras.tree.flatten(found))

    for row, real in enumerate(MASK[:4]):
        xs = X[row, real].astype("float64")
        hidden = sum(
            recurrent.bidirectional(lambda *args: recurrent.lstm(*args, peepholes="ifo"), weights, xs)
        )
        output = np.tanh(hidden @ kernel + bias)
        top = (output - y[row, real]) * (1 - output**2) / MASK.sum()
        assert_close(found["top"][row, real], top, 1e-6)
        for direction, own, order in [("forward", weights[:4], 1), ("backward", weights[4:], -1)]:
            expected = backward.peephole_deltas(own, xs[::order], (top @ kernel.T)[::order])
            gates = {name: gate[row, real][::order] for name, gate in found["both"][direction].items()}
            assert gates.keys() == expected.keys()
            assert_close(gates, expected, 1e-6)
    assert model.layers[-1].activation is keras.activations.tanh


@pytest.mark.slow
def test_deltas_add_up_to_the_gradients():
    ids, shared = keras.Input((5,), dtype="int32"), layers.Dense(2, "tanh", name="shared")
    x = shared(shared(layers.Embedding(5, 2, name="table")(ids)))
    x = ksl.layers.WeightNoise(MinimalGatedUnit(2, return_sequences=True), name="cell")(x)
    x = keras.Sequential([layers.Conv1D(2, 3, padding="same", activation="tanh", name="conv")], name="inner")(
        x
    )
    x = layers.GRU(2, return_sequences=True)(x)
    model = keras.Model(ids, layers.TimeDistributed(layers.Dense(3, "softmax"), name="top")(x))
    randomize(model)
    model.compile(loss="sparse_categorical_crossentropy")
    found = deltas(model, IDS, IDS % 3)
    table, _, dense, *_, cell, _, conv, _, _, _, _, top = bptt(model, IDS, IDS % 3)
    assert list(found) == ["table", "shared", "cell", "inner", "top"]
    assert_close(np.eye(5)[IDS.ravel()].T @ found["table"].reshape(-1, 2), table)
    assert_close(sum(found["shared"]).sum((0, 1)), dense)
    assert_close(np.concatenate([*found["cell"].values()], axis=-1).sum((0, 1)), cell)
    assert_close(found["inner"]["conv"].sum((0, 1)), conv)
    assert_close(found["top"].sum((0, 1)), top)
    assert_close(found["top"], (model.predict_on_batch(IDS) - np.eye(3)[IDS % 3]) / 25)


@pytest.mark.slow
def test_the_layers_of_a_transformer_keep_their_rows():
    block = ksl.layers.TransformerEncoder(4, 1, name="block")
    model = keras.Sequential([keras.Input((None, 2)), layers.Masking(), block])
    found = deltas(model, X, normal(5, 5, 2, seed=1), loss="mse")["block"]
    assert found["intermediate_dense"].shape == (5, 5, 4)
    assert (found["output_dense"].any(axis=-1) == MASK).all()


def test_bad_input_is_explained():
    model = keras.Sequential([keras.Input((None, 2)), layers.LayerNormalization()])
    with pytest.raises(ValueError, match="no layer with a weighted input"):
        deltas(model, X, X, loss="mse")
    for method in (bptt, deltas):
        with pytest.raises(ValueError, match="no loss"):
            method(model, X, X)
        with pytest.raises(ValueError, match=r"same number of examples.*\(4, 5, 2\)"):
            method(model, X, X[:4], loss="mse")
        with pytest.raises(ValueError, match="single layer"):
            method(ksl.layers.GRU(2), X, X, loss="mse")
