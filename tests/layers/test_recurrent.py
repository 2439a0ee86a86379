"""The engine: masks, states, direction, dropout and errors."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlab.layers import BRNN, LSTM, CoupledLSTM, PeepholeLSTM, Recurrent
from tests.helpers import (
    MASK,
    SLOW_ON_TORCH,
    ReadMask,
    array,
    assert_close,
    masked,
    normal,
    randomize,
    with_filler,
)
from tests.reference import recurrent

X = normal(5, 5, 4)


def built(layer, shape=X.shape):
    layer.build(shape)
    return layer, randomize(layer)


class Echo(Recurrent):
    """Outputs its input, and counts steps in its state."""

    def build_cell(self, input_dim):
        self.add_state("count", (), "int32")

    def project(self, inputs, cell):
        return inputs

    def step(self, projected, state, cell):
        return projected, (state[0] + 1,)


class Feedback(Recurrent):
    """Outputs what recurrent dropout leaves of its unchanging state."""

    def build_cell(self, input_dim):
        self.add_state("hidden", (self.units,))

    def project(self, inputs, cell):
        return inputs

    def step(self, projected, state, cell):
        return cell.drop(state[0]), state


def test_the_output_gate_sees_the_new_cell():
    layer = PeepholeLSTM(1, return_state=True)
    layer.build((1, 1, 1))
    layer.set_weights([np.zeros((1, 4)), np.zeros((1, 4)), np.array([0, 0, 1, 0]), np.array([[1], [2], [3]])])
    _, h, c = layer(np.zeros((1, 1, 1)), initial_state=[np.zeros((1, 1)), np.ones((1, 1))])
    assert_close([c, h], [np.array([[1.437567]]), np.array([[0.881399]])])


def test_the_coupled_cell_learns_the_forget_gate():
    layer = CoupledLSTM(1, return_state=True, kernel_initializer="zeros", recurrent_initializer="zeros")
    assert_close(
        layer(np.zeros((1, 1, 1)), initial_state=[np.zeros((1, 1)), np.ones((1, 1))])[2], [[0.731059]]
    )


def test_default_weights():
    layer = PeepholeLSTM(2, bias_initializer=keras.initializers.Constant(0.25))
    layer.build((None, None, 3))
    assert [(w.name, w.shape) for w in layer.weights] == [
        ("kernel", (3, 8)),
        ("recurrent_kernel", (2, 8)),
        ("bias", (8,)),
        ("peepholes", (3, 2)),
    ]
    assert_close(layer.bias, [0.25, 0.25, 1, 1, 0.25, 0.25, 0.25, 0.25])


@pytest.mark.parametrize("with_state", [False, True])
def test_padding_through_two_stacked_brnns(with_state):
    first = BRNN(PeepholeLSTM(2, return_sequences=True, return_state=True))
    second = BRNN(CoupledLSTM(2, return_sequences=True, return_state=True))
    built(first), built(second)
    state = [normal(3, 2, seed=seed) for seed in range(4)] if with_state else None

    def run(x):
        y, *first_state = first(x, initial_state=state)
        y, *second_state = second(y, initial_state=state)
        return array(y), first_state + second_state

    mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]], bool)
    padded = np.full((3, 5, 4), np.nan, "float32")
    padded[mask] = X[:3, :3].reshape(9, 4)
    (output, final), (wanted, wanted_final) = run(masked(padded, mask)), run(X[:3, :3])
    assert_close([output[mask].reshape(3, 3, 4), *final], [wanted, *wanted_final])
    assert not output[~mask].any()


@pytest.mark.parametrize("go_backwards", [False, True])
def test_given_state_last_output_and_the_empty_row(go_backwards):
    layer, weights = built(
        PeepholeLSTM(3, return_state=True, go_backwards=go_backwards, learn_initial_state=True)
    )
    start = [normal(5, 3, seed=1), normal(5, 3, seed=2)]
    output, h, c = map(array, layer(with_filler(X, MASK), initial_state=start, mask=MASK))
    for row, real in enumerate(MASK):
        xs = X[row, real][:: -1 if go_backwards else 1]
        ys, state = recurrent.lstm(weights[:4], xs, peepholes="ifo", state=(start[0][row], start[1][row]))
        assert_close([output[row], h[row], c[row]], [ys[-1] if real.any() else np.zeros(3), *state])


def test_an_explicit_mask_wins_and_goes_on():
    layer, _ = built(LSTM(3, return_sequences=True))
    output = layer(masked(X, ~MASK), mask=MASK.astype("int32"))
    assert_close([output, ReadMask()(output)], [layer(masked(X, MASK)), MASK])


def test_backwards_the_mask_is_reversed_with_the_output():
    layer, x = LSTM(3, return_sequences=True, go_backwards=True), masked(X, MASK)
    assert_close(ReadMask()(layer(x)), MASK[:, ::-1])
    assert_close(layer.compute_mask(x, MASK), MASK[:, ::-1])  # what a wrapper, such as `WeightNoise`, asks


def test_the_last_output_is_no_state():
    output, count = Echo(1, return_state=True)(np.array([[[10.0], [20], [30]]]), mask=np.array([[1, 1, 0]]))
    assert_close([output, count], [np.array([[20]]), np.array([2])])


def test_a_counter_passes_256_in_bfloat16():
    assert_close(Echo(1, return_state=True, dtype="mixed_bfloat16")(np.ones((1, 300, 1)))[1], [300])


@pytest.mark.parametrize("padding", [0, 1, 6])
def test_the_mask_reaches_the_loss_and_the_metrics(padding):
    model = keras.Sequential([keras.Input((None, 1)), keras.layers.Masking(), Echo(1, return_sequences=True)])
    model.compile(loss="mae", metrics=["mae"])
    x = np.array([2.0, 4.0] + [0.0] * padding).reshape(1, -1, 1)
    assert_close(model.evaluate(x, np.where(x == 0, 100, 0), verbose=0), [3, 3])


def stateful_model(layer):
    model = keras.Sequential([keras.Input(batch_shape=(2, None, 4)), layer])
    return model, randomize(model)


@pytest.mark.parametrize("method", ["__call__", "predict_on_batch"])
def test_stateful_chunks_equal_the_whole(method):
    layer = PeepholeLSTM(3, return_sequences=True, stateful=True, learn_initial_state=True)
    model, weights = stateful_model(layer)
    x, run = normal(2, 8, 4), getattr(model, method)
    wanted = np.array([recurrent.lstm(weights, row, peepholes="ifo", learned=True)[0] for row in x])
    for _ in range(2):
        assert_close(np.hstack([array(run(x[:, :3])), array(run(x[:, 3:]))]), wanted)
        layer.reset_state()


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=SLOW_ON_TORCH)])
def test_fit_carries_the_state_from_batch_to_batch(jit_compile):
    model, weights = stateful_model(LSTM(3, return_sequences=True, stateful=True))
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=jit_compile)
    x = normal(2, 8, 4)
    chunks = np.concatenate(np.split(x[:, :6], 3, axis=1))
    model.fit(chunks, np.zeros((6, 2, 3)), batch_size=2, shuffle=False, verbose=0)
    wanted = np.array([recurrent.lstm(weights, row)[0] for row in x])
    assert_close(model.predict(x[:, 6:], verbose=0), wanted[:, 6:])


def test_weights_move_between_stateful_and_stock_layers():
    stock, weights = built(keras.layers.LSTM(3))
    layer = LSTM(3, stateful=True)
    layer.build(X.shape)
    layer.set_weights(weights)
    assert_close(layer(X), stock(X))


def test_a_stateful_layer_names_a_changed_batch_size():
    layer = LSTM(3, stateful=True)
    layer(X)
    with pytest.raises(ValueError, match=r"batch of 1 sequences.*batches of 5 sequences"):
        layer(X[:1])
    model = keras.Sequential([layer])
    model.predict(X, verbose=0)
    with pytest.raises(Exception, match="batches of 5 sequences"):  # TensorFlow finds out as the graph runs
        model.predict(X[:1], verbose=0)


@pytest.mark.usefixtures("compiler")
def test_compiled_losses_equal_eager_ones_at_two_lengths():
    model = keras.Sequential(
        [keras.Input((None, 4)), keras.layers.Masking(), BRNN(PeepholeLSTM(2, return_sequences=True))]
    )
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=True)
    for steps in (5, 3):
        x, y, mask = with_filler(X, MASK, 0)[:, :steps], normal(5, steps, 4, seed=3), MASK[:, :steps]
        eager = np.square(array(model(x)) - y)[mask].mean()
        model.reset_metrics()
        assert_close(model.train_on_batch(x, y), eager)


def test_input_dropout_keeps_one_pattern_for_a_sequence():
    layer, x = Echo(500, return_sequences=True, dropout=0.2), np.ones((2, 3, 500))
    first, second = array(layer(x, training=True)), array(layer(x, training=True))
    assert set(np.unique(first)) == {0, 1.25}
    assert abs((first == 0).mean() - 0.2) < 0.05
    assert (first == first[:, :1]).all()
    assert (first[0] != first[1]).any()
    assert (first != second).any()
    assert_close(layer(x), x)


def test_recurrent_dropout_spares_the_carried_state():
    layer = Feedback(500, return_sequences=True, return_state=True, recurrent_dropout=0.5)
    output, state = map(array, layer(np.ones((2, 3, 1)), initial_state=np.ones((2, 500)), training=True))
    assert set(np.unique(output)) == {0, 2}
    assert (output == output[:, :1]).all()
    assert_close(state, np.ones((2, 500)))


def test_dropout_is_drawn_anew_under_fit():
    model = keras.Sequential([keras.Input((None, 4)), BRNN(PeepholeLSTM(8, recurrent_dropout=0.5))])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    losses = model.fit(X, np.zeros((5, 16)), epochs=3, shuffle=False, verbose=0).history["loss"]
    assert len(set(losses)) == 3


def test_regularizers_and_constraints_reach_their_own_weights():
    kinds = {"kernel": 1.0, "recurrent": 2.0, "bias": 3.0, "peephole": 4.0}
    options = {f"{kind}_regularizer": keras.regularizers.L1(factor) for kind, factor in kinds.items()}
    layer, weights = built(PeepholeLSTM(3, peephole_constraint="non_neg", **options))
    assert_close(
        sum(layer.losses),
        sum(factor * np.abs(w).sum() for factor, w in zip(kinds.values(), weights, strict=True)),
    )
    assert [weight.constraint is not None for weight in layer.weights] == [False, False, False, True]


def test_keras_own_bidirectional_takes_our_layers():
    stock, weights = built(keras.layers.Bidirectional(PeepholeLSTM(2, return_sequences=True)))
    ours, _ = built(BRNN(PeepholeLSTM(2, return_sequences=True)))
    ours.set_weights(weights)
    assert_close(stock(X), ours(X))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: LSTM(0), "units=0"),
        (lambda: LSTM(2, dropout=1.5), "dropout=1.5"),
        (lambda: LSTM(2, peephole=True), "peephole"),
        (lambda: LSTM(2, peepholes=["input", "outptu"]), "outptu"),
        (lambda: CoupledLSTM(2, peepholes="input"), r"\['forget', 'output'\]"),
        (lambda: LSTM(2)(np.ones((2, 3))), r"\(batch, time, features\).*\(2, 3\)"),
        (lambda: LSTM(2)(np.ones((2, 0, 3))), "at least one step"),
        (lambda: built(LSTM(2))[0](np.ones((2, 3, 7))), "4 features. Received 7"),
        (lambda: built(LSTM(2))[0](keras.Input((3, 7))), "4 features. Received 7"),
        (lambda: LSTM(2)(X, mask=np.ones((5, 4))), r"\(5, 5\).*\(5, 4\)"),
        (lambda: LSTM(2)(X, initial_state=[np.ones((5, 2))]), r"'cell': \(5, 2\).*\[\(5, 2\)\]"),
        (lambda: LSTM(2)(X, initial_state=[np.ones((5, 2)), np.ones((5, 3))]), r"\(5, 3\)"),
        (lambda: LSTM(2, stateful=True)(keras.Input((3, 4))), "batch_shape"),
        (lambda: Echo(3)(X), r"`output_dim` \(3\).*\(5, 4\)"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_a_cell_names_a_weight_that_it_lacks():
    class Misspelt(Echo):
        def step(self, projected, state, cell):
            return ops.matmul(projected, cell.kernal), state

    with pytest.raises(AttributeError, match="kernal"):
        Misspelt(4)(X)


@pytest.mark.parametrize("name", ["kernel", "training", "gate", "weights"])
def test_a_weight_that_the_step_could_not_reach_is_refused(name):
    class Clashing(LSTM):
        def build_cell(self, input_dim):
            super().build_cell(input_dim)
            self.add_kernel((1, 1), name=name)

    with pytest.raises(ValueError, match=rf"\['{name}'\]"):
        Clashing(2).build((None, None, 3))


def test_a_gate_is_not_hidden_by_a_state_of_its_name():
    class Clashing(LSTM):
        def step(self, projected, state, cell):
            cell.gate("hidden", state[0], ops.tanh)
            return super().step(projected, state, cell)

    with pytest.raises(ValueError, match=r"\['hidden'\]"):
        Clashing(2).trace(normal(1, 2, 3))
