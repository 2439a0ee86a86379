"""The faster loops, which run where no kernel does, against the plain loop, which is the definition."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlab import layers
from keras_seqlab.layers.recurrent import _chunks, _loops
from tests.helpers import BACKEND, MASK, assert_close, derivative, gradients, normal, randomize, with_filler

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("without_kernels")]

CELLS = {
    "lstm": lambda: layers.LSTM(3, return_sequences=True, return_state=True),
    "coupled_backwards": lambda: layers.CoupledLSTM(3, return_state=True, go_backwards=True, use_bias=False),
    "peephole_dropout": lambda: layers.PeepholeLSTM(
        3, return_sequences=True, return_state=True, dropout=0.3, recurrent_dropout=0.3, seed=0
    ),
    "coupled_one_peephole_backwards": lambda: layers.CoupledLSTM(
        3, peepholes="forget", return_sequences=True, return_state=True, go_backwards=True
    ),
}


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    """Five steps then make two chunks of three, with one step to fill up."""
    monkeypatch.setattr(_chunks, "STEPS", 3)


def plain_twin(layer):
    twin = type(layer).from_config(layer.get_config())
    twin._loop = partial(_loops.plain, twin)
    twin.build((None, None, 4))
    twin.set_weights(layer.get_weights())
    return twin


def score(layer, x, mask):
    """A number that depends on every output and state, and through the initial state on `x` once more."""
    outputs = layer(x[..., :4], initial_state=[x[:, 0, 4:7], x[:, 0, 7:]], mask=mask, training=True)
    return sum(ops.sum(ops.sin(ops.multiply(output, normal(*output.shape)))) for output in outputs)


@pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])
@pytest.mark.parametrize("name", CELLS)
def test_gradients_equal_the_plain_loop(name, mask):
    layer = CELLS[name]()
    layer.build((None, None, 4))
    randomize(layer)
    x = normal(5, 5, 10)
    x[..., :4] = x[..., :4] if mask is None else with_filler(x[..., :4], mask)
    fast, plain = (
        gradients(lambda x, side=side: score(side, x, mask), side, x, graph=True)
        for side in (layer, plain_twin(layer))
    )
    assert_close(fast, plain)


@pytest.mark.parametrize(
    ("make", "mask"),
    [
        (lambda **options: layers.GRU(3, go_backwards=True, recurrent_dropout=0.3, seed=0, **options), MASK),
        (lambda **options: layers.ClockworkRNN(3, periods=(1, 2, 4), **options), None),
    ],
    ids=["gru", "clockwork"],
)
def test_other_cells_in_chunks_equal_the_plain_loop(make, mask):
    layer = make(return_sequences=True, return_state=True)
    layer.build((None, None, 4))
    randomize(layer)
    x = normal(5, 5, 4) if mask is None else with_filler(normal(5, 5, 4), mask)

    def run(side):
        def total(x):
            outputs = side(x, mask=mask, training=True)[:2]
            return sum(ops.sum(ops.sin(ops.multiply(part, normal(*part.shape)))) for part in outputs)

        return [*side(x, mask=mask, training=True), *gradients(total, side, x, graph=True)]

    assert_close(run(layer), run(plain_twin(layer)))


@pytest.mark.parametrize("name", ["lstm", "coupled_backwards"])
def test_inference_equals_the_plain_loop(name):
    layer = CELLS[name]()
    layer.build((None, None, 4))
    randomize(layer)
    assert_close(layer(normal(5, 5, 4)), plain_twin(layer)(normal(5, 5, 4)))


@pytest.mark.parametrize(
    "mask", [pytest.param(None, id="unmasked", marks=pytest.mark.slow), pytest.param(MASK, id="masked")]
)
def test_a_gradient_penalty_equals_the_plain_loop(mask):
    layer = CELLS["lstm"]()
    layer.build((None, None, 4))
    randomize(layer)

    def penalty(side):
        slope = derivative(lambda x: score(side, x, mask))
        return gradients(lambda x: ops.sum(ops.square(slope(x))), side, normal(5, 5, 10), graph=True)

    assert_close(penalty(layer), penalty(plain_twin(layer)))


def test_a_subclass_keeps_its_own_step():
    class Doubled(layers.LSTM):
        def step(self, projected, state, cell):
            output, state = super().step(projected, state, cell)
            return 2 * output, state

    x, plain, doubled = normal(2, 3, 4), layers.LSTM(3), Doubled(3)
    wanted = 2 * plain(x)
    doubled.build(x.shape)
    doubled.set_weights(plain.get_weights())
    assert_close(doubled(x, training=True), wanted)


@pytest.mark.parametrize("jit_compile", [False, True] if BACKEND == "tensorflow" else ["auto"])
@pytest.mark.parametrize("cell", [layers.PeepholeLSTM, pytest.param(layers.GRU, marks=pytest.mark.slow)])
def test_fit_with_changing_shapes_equals_the_plain_loop(cell, jit_compile):
    layer = cell(3, return_sequences=True, learn_initial_state=True)
    layer.build((None, None, 4))
    randomize(layer)
    sides = layer, plain_twin(layer)
    for side in sides:
        model = keras.Sequential([keras.Input((None, 4)), side])
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit_compile)
        for shape in ((2, 6), (3, 7)):  # the second makes TensorFlow trace with both sizes unknown
            model.train_on_batch(normal(*shape, 4), np.ones((*shape, 3)))
    assert_close(*(side.get_weights() for side in sides))


def test_the_steps_that_fill_up_a_chunk_leave_gradients_finite():
    class Normalized(layers.SimpleRNN):
        def step(self, projected, state, cell):
            length = ops.sqrt(ops.sum(projected * projected, axis=-1, keepdims=True))
            return super().step(projected / length, state, cell)

    layer = Normalized(3)
    layer.build((None, None, 4))
    fast, plain = (
        gradients(lambda x, side=side: ops.sum(side(x, training=True)), side, normal(2, 5, 4))
        for side in (layer, plain_twin(layer))
    )
    assert_close(fast, plain)
