"""The sequential Jacobian against finite differences of the equations."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlab as ksl
from keras_seqlab.gradients import sequential_jacobian
from tests.helpers import MASK, array, assert_close, finite_differences, normal, randomize, with_filler
from tests.reference import recurrent

IDS = np.where(MASK, np.arange(25).reshape(5, 5) + 1, 0).astype("int32")  # no token stands twice


def test_a_linear_recurrence_halves_at_each_step_back():
    layer = ksl.layers.SimpleRNN(1, activation=None, use_bias=False, return_sequences=True)
    layer.build((None, None, 1))
    layer.set_weights([np.ones((1, 1)), np.full((1, 1), 0.5)])
    mask = np.array([[1, 1, 1, 1], [1, 1, 1, 1], [1, 0, 1, 1]], bool)
    found = sequential_jacobian(layer, with_filler(normal(3, 4, 1), mask), step=[-1, 1, 3], mask=mask)
    assert found[:, 0, :, 0].tolist() == [[0.125, 0.25, 0.5, 1], [0.5, 1, 0, 0], [0.25, 0, 0.5, 1]]


@pytest.mark.parametrize("bidirectional", [pytest.param(False, marks=pytest.mark.slow), True])
def test_it_equals_finite_differences(bidirectional):
    layer = ksl.layers.PeepholeLSTM(2, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 3)), ksl.layers.BRNN(layer) if bidirectional else layer])
    weights, x = randomize(model), normal(2, 5, 3).astype("float64")
    cell = partial(recurrent.lstm, peepholes="ifo")

    def output(row, k):
        outputs = (
            recurrent.bidirectional(cell, weights, x[row]) if bidirectional else cell(weights, x[row])[:1]
        )
        return np.hstack(outputs)[2, k]

    found = sequential_jacobian(model, x, step=2)
    assert found.shape == (2, 4 if bidirectional else 2, 5, 3)
    for row, k in np.ndindex(found.shape[:2]):
        assert_close(found[row, k], finite_differences(partial(output, row, k), [x[row]])[0])
    assert found[:, :, 3:].any() == bidirectional


def assert_moves_with_the_table(found, embedding, ids, predict):
    """Since no token stands twice, moving the table moves each step's vector alone."""
    table, change = array(embedding.embeddings), normal(*embedding.embeddings.shape, seed=5)
    sides = []
    for distance in (1e-3, -1e-3):
        embedding.embeddings.assign(table + distance * change)
        sides.append(array(predict()))
    assert np.abs(found).max() > 1e-2
    assert_close(np.einsum("bktf,btf->bk", found, change[ids]), (sides[0] - sides[1]) / 2e-3, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("table", [layers.Embedding, layers.ReversibleEmbedding])
def test_tokens_are_taken_at_the_embedding_and_rows_at_their_last_real_step(table):
    model = keras.Sequential([table(26, 4, mask_zero=True), ksl.layers.TransformerEncoder(4, 2)])
    model(IDS)
    randomize(model)
    found = sequential_jacobian(model, IDS[:4].astype("float32"), outputs=[3, 0])
    assert (found.any(axis=(1, 3)) == MASK[:4]).all()
    assert_moves_with_the_table(
        found,
        model.layers[0],
        IDS[:4],
        lambda: model.predict_on_batch(IDS)[range(4), [4, 2, 4, 3]][:, [3, 0]],
    )


@pytest.mark.slow
def test_bert():
    encoder = ksl.models.BertEncoder(26, 1, 2, 4, 4)
    randomize(encoder)
    for weight in encoder.weights:
        if weight.name == "gamma":
            weight.assign(weight + 1)  # three small gains in a row would leave little to measure
    x = {"token_ids": IDS[:4], "segment_ids": np.zeros_like(IDS[:4]), "padding_mask": MASK[:4]}
    found = sequential_jacobian(encoder, x, output_key="pooled_output")
    assert_moves_with_the_table(
        found, encoder.token_embedding, IDS[:4], lambda: encoder.predict_on_batch(x)["pooled_output"]
    )


@pytest.mark.slow
def test_one_table_for_two_equal_inputs():
    table, inputs = layers.Embedding(26, 2), [keras.Input((None,), dtype="int32") for _ in range(2)]
    model = keras.Model(inputs, table(inputs[0]) + 3 * table(inputs[1]))
    for key, factor in enumerate([1, 3]):
        found = sequential_jacobian(model, [IDS, IDS], step=1, input_key=key)
        assert_close(found[0, :, 1], factor * np.eye(2))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (normal(2, 5, 3), {"step": 5}, "from -5 to 4. Received: step=5"),
        (normal(2, 5, 3), {"step": 1.5}, "step=1.5"),
        (normal(2, 5, 3), {"step": [1, 2, 3]}, "each of 2 sequences"),
        (normal(2, 5, 3), {"outputs": [0, 3]}, r"outputs=\[0, 3\]"),
        (normal(2, 5, 3), {"outputs": []}, r"outputs=\[\]"),
        (normal(2, 5, 3), {"output_key": "tags"}, "output_key='tags'"),
        (normal(2, 5, 3), {"mask": np.ones((2, 4))}, r"\(2, 4\)"),
        (normal(2, 5), {"step": 1}, "without a time axis"),
        (normal(2), {}, r"\(batch, time, ...\)"),
        (IDS, {}, "int32, which has no derivative"),
        ({"a": IDS, "b": IDS}, {}, r"Choose one of \['a', 'b'\]"),
    ],
)
def test_bad_input_is_explained(x, options, message):
    with pytest.raises(ValueError, match=message):
        sequential_jacobian(layers.Identity(), x, **options)


def test_the_default_step_is_real_where_a_layer_drops_the_mask():
    class DropMask(keras.Layer):
        def call(self, x):
            return 2 * x

        def compute_mask(self, inputs, previous_mask):
            return None

    model = keras.Sequential([layers.Embedding(26, 1, mask_zero=True), DropMask()])
    assert sequential_jacobian(model, IDS[:3])[:, 0, :, 0].argmax(axis=1).tolist() == [4, 2, 4]
    with pytest.raises(ValueError, match="discard `mask`"):
        sequential_jacobian(model, IDS[:3], mask=MASK[:3])
