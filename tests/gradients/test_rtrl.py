"""RTRL against BPTT, and BPTT against finite differences of the equations and against `fit`."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlab as ksl
from keras_seqlab.gradients import bptt, rtrl
from tests.contract.cases.recurrent import lstm
from tests.docs import MinimalGatedUnit
from tests.helpers import (
    MASK,
    array,
    assert_close,
    finite_differences,
    masked,
    normal,
    quick_on_torch_only,
    randomize,
    with_filler,
)
from tests.reference import recurrent

IDS = np.where(MASK, np.arange(25).reshape(5, 5) % 4 + 1, 0).astype("int32")
X = with_filler(normal(5, 5, 2), MASK, 0)
EVERY_OPTION = {"peephole_mode": "full", "layer_norm": True, "projection_dim": 2, "cell_clip": 0.4}
CELLS = {
    "peephole": (
        partial(ksl.layers.PeepholeLSTM, 2, learn_initial_state=True),
        lstm(peepholes="ifo", learned=True),
    ),
    "simple": (partial(ksl.layers.SimpleRNN, 2), recurrent.simple),
    "lstm": (partial(ksl.layers.LSTM, 2), lstm()),
    "coupled": (partial(ksl.layers.CoupledLSTM, 2, peepholes=True), lstm(coupled=True, peepholes="fo")),
    "lstm_every_option": (
        partial(ksl.layers.PeepholeLSTM, 6, **EVERY_OPTION),
        lstm(peepholes="ifo", layer_norm=True, projection=True, clip=0.4),
    ),
    "gru": (partial(ksl.layers.GRU, 2), recurrent.gru),
    "gru_reset_before": (
        partial(ksl.layers.GRU, 2, reset_after=False),
        partial(recurrent.gru, reset_after=False),
    ),
    "clockwork": (
        partial(ksl.layers.ClockworkRNN, 2, periods=(1, 2)),
        partial(recurrent.clockwork, periods=(1, 2)),
    ),
    "depth_gated": (partial(ksl.layers.DepthGatedLSTM, 2), partial(recurrent.depth_gated, depth=2)),
    "grid": (partial(ksl.layers.GridLSTM, 2), partial(recurrent.grid, depth=2)),
    "users_cell": (partial(MinimalGatedUnit, 2), recurrent.minimal_gated_unit),
}
slow = pytest.mark.slow


def sequence(cell=ksl.layers.SimpleRNN, units=2, **options):
    return cell(units, return_sequences=True, **options)


def chain(*parts):
    return keras.Sequential([keras.Input((None, 2)), *parts])


def assert_agree(model, x, y, tolerance=1e-5, per_step=(), **options):
    expected = bptt(model, x, y, **options)
    assert all(part.any() for part in expected)
    assert_close(rtrl(model, x, y, per_step=per_step, **options), expected, tolerance)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "peephole")) for name in CELLS])
def test_rtrl_is_bptt_is_finite_differences_is_the_step_of_fit(name):
    cell, reference = CELLS[name]
    model, y = chain(layers.Masking(), cell(return_sequences=True)), normal(5, 5, 2, seed=1)
    weights = randomize(model)

    def loss():
        rows = [(X[row, real].astype("float64"), y[row, real]) for row, real in enumerate(MASK[:4])]
        return np.mean(np.concatenate([reference(weights, xs)[0] - ys for xs, ys in rows]) ** 2)

    gradient = bptt(model, X, y, loss="mse")
    assert_close(gradient, finite_differences(loss, weights))
    assert_close(rtrl(model, X, y, loss="mse"), gradient)
    assert not model.compiled
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(X, y, shuffle=False, verbose=0)
    assert_close([old - new for old, new in zip(weights, model.get_weights(), strict=True)], gradient)


@slow
def test_a_stack_with_every_kind_of_layer_around_it():
    ids, context = keras.Input((5,), dtype="int32", name="ids"), keras.Input((3,), name="context")
    x = layers.Dropout(0.5)(layers.Embedding(5, 2, mask_zero=True, embeddings_regularizer="l1")(ids))
    shared = sequence(ksl.layers.GRU, learn_initial_state=True, activity_regularizer="l1")
    x = layers.Add()([x, shared(x)])
    x = shared(chain(layers.Dense(4, "tanh"), layers.LayerNormalization(), layers.Dense(2))(x))
    top = ksl.layers.WeightNoise(ksl.layers.LSTM(2, return_state=True, hidden_zoneout=0.2))
    last, _, cell = top(x, initial_state=[layers.Dense(2)(context), 2 * context[:, :2]])
    tags = layers.Dense(3, activity_regularizer="l2")(
        layers.Concatenate()([x, layers.Dense(1, trainable=False)(x)])
    )
    size = layers.Dense(1, activity_regularizer="l2")(
        ops.concatenate([last, ops.tanh(cell), context], axis=-1)
    )
    model = keras.Model({"ids": ids, "context": context}, {"tags": tags, "size": size})
    randomize(model)
    model.compile(
        loss={"tags": ksl.losses.TokenCrossentropy(), "size": "mae"}, loss_weights={"tags": 2, "size": 0.5}
    )
    y = {"tags": np.where(MASK, IDS % 3, -1), "size": normal(5, 1)}
    weights = {"tags": np.abs(normal(5, 5)), "size": np.abs(normal(5))}
    assert_agree(model, {"ids": IDS, "context": normal(5, 3)}, y, sample_weight=weights)


@quick_on_torch_only
def test_layers_that_scale_each_feature():
    scaling = layers.Rescaling([2.0, -1.0], 0.5), layers.Normalization(axis=None, mean=1.0, variance=4.0)
    model = chain(*scaling, sequence(), layers.PReLU("ones", shared_axes=[1]), layers.Rescaling(3.0))
    randomize(model)
    assert_agree(model, normal(3, 4, 2), normal(3, 4, 2, seed=1), loss="mse")


@slow
def test_residual_operators_and_layers_of_ones_own():
    inputs, own = keras.Input((None, 2)), layers.Lambda(lambda x: ops.flip(x, axis=-1))
    x = inputs + 0.5 * sequence()(layers.Conv1D(2, 1)(inputs))
    x = sequence(ksl.layers.GRU)(own(layers.BatchNormalization()(x)))
    model = keras.Model(inputs, layers.TimeDistributed(layers.Dense(3, "softmax"))(x))
    assert_agree(model, normal(5, 5, 2), IDS % 3, loss="sparse_categorical_crossentropy", per_step=[own])


@slow
@pytest.mark.parametrize(
    ("loss", "weights"),
    [
        (keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=1), None),
        (keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum"), normal(5, 5)),
        (ksl.losses.TokenCrossentropy(reduction="mean"), normal(5)),
    ],
)
def test_each_way_to_reduce_a_loss(loss, weights):
    assert_agree(chain(layers.Masking(), sequence(units=3)), X, IDS % 3, loss=loss, sample_weight=weights)


@slow
def test_nan_as_filler_and_a_mask_that_comes_with_the_input():
    model = chain(sequence(), ksl.layers.GRU(2, learn_initial_state=True))
    randomize(model)
    y = normal(5, 2)
    expected = bptt(chain(layers.Masking(), *model.layers), X, y, loss="mse")
    for method in (bptt, rtrl):
        assert_close(method(model, masked(with_filler(X, MASK), MASK), y, loss="mse"), expected)


@slow
def test_a_stateful_layer_starts_from_its_state_and_keeps_it():
    layer = sequence(ksl.layers.ClockworkRNN, periods=(1, 2), stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(5, None, 2)), layer])
    fresh = bptt(model, X, X, loss="mse")
    model(normal(5, 3, 2))
    before = [array(variable) for variable in layer.variables]
    assert_agree(model, X, X, loss="mse")
    assert not np.allclose(bptt(model, X, X, loss="mse")[0], fresh[0])
    assert_close(layer.variables, before, 0)


@slow
def test_frozen_recurrent_layers_need_no_sensitivities():
    model = chain(sequence(trainable=False), layers.Dense(2))
    assert_close(rtrl(model, X, X, loss="mse", memory_limit=1), bptt(model, X, X, loss="mse"))


@slow
def test_an_unbuilt_model_with_a_list_of_losses_and_pooling_inside_each_step():
    model = keras.Sequential([layers.TimeDistributed(layers.GlobalMaxPooling1D()), sequence()])
    x = normal(5, 5, 3, 2)
    found = rtrl(model, x, X, loss=["mae"])
    assert_close(found, bptt(model, x, X, loss=["mae"]))


@slow
def test_mixed_precision():
    assert_agree(chain(sequence(ksl.layers.PeepholeLSTM, dtype="mixed_bfloat16")), X, X, 2e-2, loss="mse")


class LooksBack(ksl.layers.SimpleRNN):
    def project(self, inputs, cell):
        return super().project(ops.cumsum(inputs, axis=0), cell)


class ReadsOtherRows(ksl.layers.SimpleRNN):
    def step(self, projected, state, cell):
        return super().step(projected - ops.mean(projected, axis=0), state, cell)


class Reversing(layers.Dense):
    def call(self, x):
        return ops.flip(super().call(x), axis=1)


class Penalized(keras.Layer):
    def call(self, x):
        self.add_loss(ops.mean(x))
        return x

    def compute_output_shape(self, shape):
        return shape


class Subclassed(keras.Sequential):
    def call(self, x):
        return super().call(ops.flip(x, axis=1))


def functional(function, activity_regularizer=None):
    inputs = keras.Input((5, 2))
    model = keras.Model(inputs, function(sequence()(inputs)))
    model.activity_regularizer = keras.regularizers.get(activity_regularizer)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: chain(ksl.layers.BRNN(sequence())), "bidirectional"),
        (lambda: chain(chain(ksl.layers.WeightNoise(ksl.layers.BRNN(sequence())))), "bidirectional"),
        (lambda: chain(layers.Bidirectional(layers.GRU(2))), "bidirectional"),
        (lambda: chain(sequence(go_backwards=True)), "go_backwards"),
        (lambda: chain(layers.GRU(2)), "Keras's own"),
        (lambda: chain(layers.Dense(2)), "no recurrent layer"),
        (lambda: chain(layers.Conv1D(2, 3, padding="causal"), sequence()), "Conv1D .* time"),
        (lambda: chain(sequence(), layers.Softmax(axis=1)), "Softmax .* time"),
        (lambda: chain(sequence(), layers.Dense(2, partial(ops.softmax, axis=1))), "activation"),
        (lambda: chain(ksl.layers.PositionalEncoding(), sequence()), "PositionalEncoding .* not known"),
        (lambda: chain(sequence(), layers.GlobalAveragePooling1D()), "not known"),
        (lambda: chain(sequence(), Reversing(2)), "Reversing .* `per_step`"),
        (lambda: chain(sequence(), layers.TimeDistributed(Penalized())), "add_loss"),
        (lambda: chain(sequence(activity_regularizer="orthogonal_regularizer")), "activity"),
        (lambda: chain(sequence(LooksBack, kernel_initializer="zeros")), "`project`"),
        (lambda: chain(sequence(ReadsOtherRows)), "other sequences"),
        (lambda: functional(lambda x: layers.Attention()([x, x])), "Attention .* not known"),
        (lambda: functional(lambda x: x[:, ::-1]), "time"),
        (lambda: functional(layers.PReLU()), "PReLU .* time"),
        (lambda: functional(layers.Rescaling(np.arange(5.0)[:, None])), "Rescaling .* time"),
        (lambda: functional(layers.Normalization(axis=1)), "Normalization .* time"),
        (lambda: chain(sequence(), layers.Dense(2, partial(ops.flip, axis=1))), "activation"),
        (lambda: functional(lambda x: x * np.ones((5, 2), "float32")), "time"),
        (lambda: functional(lambda x: x - ops.mean(x, axis=0, keepdims=True)), "batch"),
        (lambda: functional(lambda x: layers.Dropout(0.5)(x, training=True)), "training=True"),
        (lambda: functional(lambda x: sequence()(x, initial_state=ksl.layers.GRU(2)(x))), "has ended"),
        (lambda: functional(lambda x: layers.Add()([x, ksl.layers.GRU(2)(x)])), "last step"),
        (lambda: functional(lambda x: x, activity_regularizer="l2"), "regularizer of its own"),
        (lambda: Subclassed([keras.Input((5, 2)), sequence()]), "`call` of its own"),
    ],
)
def test_a_model_that_it_cannot_follow_is_refused(make, reason):
    with pytest.raises(ValueError, match=f"RTRL cannot .*{reason}"):
        rtrl(make(), X, X, loss="mse")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": ksl.losses.CTC(), "y": IDS[:, :2]}, "whole sequences"),
        ({"loss": keras.losses.CosineSimilarity(axis=1)}, "for each sequence and time step"),
        (
            {"loss": lambda y, y_pred: ops.sum(ops.cumsum(y_pred, axis=1) * y, axis=-1)},
            "for each sequence and time step",
        ),
        (
            {"memory_limit": 399},
            "400 bytes, for 5 sequences x 2 states x 10 weights, and `memory_limit` is 399",
        ),
        ({"memory_limit": "1GB"}, "memory_limit='1GB'"),
        ({"per_step": ["dense"]}, "list of layers"),
        ({"loss": None}, "no loss"),
        ({"y": None}, "needs targets"),
        ({"y": X[:, :3]}, r"\(5, 5\).*\(5, 3, 2\)"),
        ({"x": X[:, :0]}, "no empty axis"),
        ({"x": normal(5, 5, 3)}, r"\(5, 5, 3\)"),
        ({"sample_weight": np.ones(4)}, r"sample_weight.*\(4,\)"),
        ({"sample_weight": np.ones(5)}, r"each sequence and time step.*\(5,\)"),
    ],
)
def test_bad_input_is_explained(changes, message):
    with pytest.raises(ValueError, match=message):
        rtrl(chain(sequence()), **{"x": X, "y": X, "loss": "mse"} | changes)
