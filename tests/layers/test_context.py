"""`context=`, beyond what the contract checks of the documented cell with attention."""

import json

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlab as ksl
from keras_seqlab import layers
from tests.docs import AttentiveRNN, MinimalGatedUnit
from tests.helpers import (
    MASK,
    SLOW_WHERE_COMPILED,
    array,
    assert_close,
    derivative,
    finite_differences,
    gradients,
    masked,
    normal,
    quick_on_torch_only,
    randomize,
    with_filler,
)
from tests.reference import recurrent

X = normal(5, 5, 2)
MEMORY = normal(5, 4, 3, seed=1)
REAL = MASK[::-1, 1:].copy()  # the first sequence has an empty memory
PADDED = with_filler(MEMORY, REAL)
STEPS = {"return_sequences": True}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def attentive(kind=AttentiveRNN, **options):
    layer = kind(2, **STEPS, **options)
    layer.build(X.shape, MEMORY.shape)
    return layer, randomize(layer)


def expected(weights, x=X, mask=MASK, memory=MEMORY, real=REAL):
    outputs = np.zeros((*mask.shape, 2))
    for row, steps in enumerate(mask):
        outputs[row, steps] = recurrent.attentive(weights, x[row, steps], memory=memory[row, real[row]])[0]
    return outputs


def test_either_kind_of_mask_keeps_nan_out():
    layer, weights = attentive()
    assert_close(layer(X, mask=MASK, context=PADDED, context_mask=REAL.tolist()), expected(weights))
    assert_close(layer(masked(X, MASK), context=masked(PADDED, REAL)), expected(weights))
    whole = expected(weights, mask=np.ones_like(MASK), real=np.ones_like(REAL))
    assert_close(layer(X, context=MEMORY), whole)


@pytest.mark.parametrize(
    "way",
    [
        pytest.param("chunks", marks=SLOW_WHERE_COMPILED),
        pytest.param("remat", marks=SLOW_WHERE_COMPILED),
        pytest.param("inference", marks=pytest.mark.slow),
    ],
)
def test_gradients_reach_the_context_and_what_projects_it(way):
    mask = np.tile(MASK, 5)[:2, : 23 if way == "chunks" else 3]
    x, real, direction = normal(*mask.shape, 2), REAL[1:3], normal(*mask.shape, 2, seed=2)
    with keras.RematScope(mode="full" if way == "remat" else None):
        layer, weights = attentive()

    def total(memory):
        outputs = layer(x, mask=mask, context=memory, context_mask=real, training=way != "inference")
        return ops.sum(outputs * ops.array(direction))

    memory = MEMORY[1:3].astype("float64")
    slopes = finite_differences(
        lambda: (expected(weights, x, mask, memory, real) * direction).sum(), [memory, *weights]
    )
    assert_close(gradients(total, layer, PADDED[1:3], graph=True), slopes, 3e-5)


@pytest.mark.slow
def test_second_derivatives_for_the_context():
    layer, weights = attentive()
    direction = normal(*MEMORY.shape, seed=3)
    slope = derivative(lambda memory: ops.sum(layer(X, mask=MASK, context=memory, context_mask=REAL)))
    found = gradients(lambda memory: ops.sum(slope(memory) * ops.array(direction)), layer, PADDED)[0]
    totals = [
        expected(weights, memory=MEMORY + step * direction.astype("float64")).sum()
        for step in (-1e-4, 0, 1e-4)
    ]
    assert_close(np.sum(found * direction), np.diff(totals, 2)[0] / 1e-8, 1e-4)


@quick_on_torch_only
def test_a_stateful_layer_reads_each_calls_context():
    layer, weights = attentive(stateful=True)
    parts = [layer(X[:, at], mask=MASK[:, at], context=PADDED, context_mask=REAL) for at in np.s_[:2, 2:]]
    assert_close(ops.concatenate(parts, axis=1), expected(weights))


@quick_on_torch_only
def test_a_trace_shows_the_attention_weights_in_both_directions():
    layer = layers.BRNN(layers.WeightNoise(AttentiveRNN(2, **STEPS)))
    traces = layer.trace(X, mask=MASK, context=PADDED, context_mask=REAL)
    outputs = layer(X, mask=MASK, context=PADDED, context_mask=REAL)
    assert_close(ops.concatenate([trace["output"] for trace in traces.values()], axis=-1), outputs)
    for trace in traces.values():
        weights = array(trace["alignment"])[1:]
        assert_close(weights.sum(axis=-1), MASK[1:])
        assert not (weights * ~REAL[1:, None]).any()


@keras.saving.register_keras_serializable(package="tests")
class Conditioned(layers.SimpleRNN):
    """Adds the mean of a sequence and a vector to every step's input."""

    def build_cell(self, input_dim, context_shape):
        super().build_cell(input_dim)
        self.add_kernel((context_shape["words"][-1] + context_shape["style"][-1], self.units), "mixer")

    def project(self, inputs, cell):
        count = ops.sum(ops.cast(cell.context_mask["words"], inputs.dtype), axis=1, keepdims=True)
        mean = ops.sum(cell.context["words"], axis=1) / ops.maximum(count, 1)
        return super().project(inputs, cell) + ops.concatenate([mean, cell.context["style"]], -1) @ cell.mixer


@pytest.mark.parametrize("both_ways", [False, pytest.param(True, marks=SLOW_WHERE_COMPILED)])
def test_nested_tensors_with_their_own_masks_in_a_saved_model(both_ways, tmp_path):
    x, words, style = keras.Input((None, 2)), keras.Input((None, 3)), keras.Input((4,))
    layer = layers.BRNN(Conditioned(2, **STEPS)) if both_ways else Conditioned(2, **STEPS)
    context = {"words": keras.layers.Masking(9.0)(words), "style": style}
    model = keras.Model([x, words, style], layer(x, context=context))
    kernel, recurrent_kernel, bias, mixer = randomize(model)[:4]
    model.save(tmp_path / "model.keras")
    styles = normal(5, 4)  # as wide as the words are long
    found = keras.saving.load_model(tmp_path / "model.keras")([X, with_filler(MEMORY, REAL, 9), styles])
    for row, real in enumerate(REAL):
        shift = np.hstack([MEMORY[row, real].sum(0) / max(real.sum(), 1), styles[row]]) @ mixer
        assert_close(found[row, :, :2], recurrent.simple([kernel, recurrent_kernel, bias + shift], X[row])[0])
    given = {"words": PADDED, "style": styles}
    assert_close(layer(X, context=given, context_mask={"words": REAL, "style": None}), found)
    with pytest.raises(ValueError, match="must be nested like its `context`"):
        layer(X, context=given, context_mask=REAL)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, AttributeError, r"layer\(sequences, context=memory\)"),
        ({"context_mask": REAL}, ValueError, "without a `context`"),
        ({"context": [1.0, 2.0]}, ValueError, "must be a tensor"),
        ({"context": MEMORY[:1]}, ValueError, r"batch size of the sequences, 5.*\(1, 4, 3\)"),
        ({"context": MEMORY[..., :2]}, ValueError, r"built for a `context` of shape \(5, 4, 3\)"),
        ({"context": (MEMORY, MEMORY)}, ValueError, "built for a `context` of shape"),
        ({"context": MEMORY, "context_mask": MASK}, ValueError, r"shape \(5, 5\) for a context of shape"),
        ({"context": MEMORY, "context_mask": REAL.sum(axis=1)}, ValueError, r"shape \(5,\) for a context"),
        ({"context": MEMORY, "context_mask": np.where(REAL, 0, -1e9)}, ValueError, "negative values"),
    ],
)
def test_a_wrong_context_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        attentive()[0](X, **arguments)


def test_a_cell_that_needs_the_contexts_shape_says_so():
    with pytest.raises(ValueError, match="needs a context to make its weights"):
        AttentiveRNN(2)(X)


@pytest.mark.usefixtures("with_kernels")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.LSTM(2), "never reads `cell.context`"),
        (lambda: layers.BRNN(layers.GRU(2)), "never reads `cell.context`"),
        (lambda: layers.WeightNoise(MinimalGatedUnit(2)), "never reads `cell.context`"),
        (lambda: layers.BRNN(keras.layers.GRU(2)), "takes no `context`"),
    ],
)
def test_a_context_that_nothing_reads_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()(X, context=MEMORY, training=True)


def test_a_cell_that_overlooks_the_mask_is_told():
    class Averaging(layers.SimpleRNN):
        def step(self, projected, state, cell):
            return super().step(projected + ops.mean(cell.context, axis=1), state, cell)

    layer = Averaging(3)
    layer(X, context=MEMORY)
    with pytest.warns(UserWarning, match="never reads `cell.context_mask`"):
        layer(X, context=MEMORY, context_mask=REAL)


def test_a_weight_or_an_attribute_may_be_named_context():
    class Shifted(layers.SimpleRNN):
        def build_cell(self, input_dim):
            super().build_cell(input_dim)
            self.context, self.context_mask = self.add_bias((self.units,), "context"), "mine"

        def step(self, projected, state, cell):
            return super().step(projected + cell.context, state, cell)

    layer = Shifted(2, **STEPS)
    layer.build(X.shape)
    kernel, recurrent_kernel, bias, shift = randomize(layer)
    assert_close(layer(X)[0], recurrent.simple([kernel, recurrent_kernel, bias + shift], X[0])[0])
    with pytest.raises(ValueError, match="has a weight named 'context'"):
        layer(X, context=MEMORY)


class OwnCall:
    def call(self, inputs, mask=None, **kwargs):
        return super().call(inputs, mask=mask, **kwargs)


class OwnBuild:
    def build(self, input_shape):
        super().build(input_shape)


class OwnContext:
    """It took a `context` before the base class did."""

    def call(self, sequences, context=None, sequences_mask=None):
        return super().call(sequences + (0 if context is None else context), mask=sequences_mask)


@pytest.mark.parametrize("own", [OwnCall, OwnBuild, OwnContext])
@pytest.mark.parametrize("both_ways", [False, True])
def test_a_subclass_may_override_call_or_build(own, both_ways):
    base = layers.BRNN if both_ways else layers.SimpleRNN
    kind = type("Own", (own, base), {})
    layer, plain = (each(layers.SimpleRNN(2) if both_ways else 2) for each in (kind, base))
    found = layer(X - 1, context=np.ones_like(X)) if own is OwnContext else layer(X)
    plain.build(X.shape)
    plain.set_weights(layer.get_weights())
    assert_close(found, plain(X))
    stored = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    assert keras.saving.deserialize_keras_object(stored, {"Own": kind}).count_params() == layer.count_params()


def test_a_trace_builds_a_subclass_whose_build_takes_one_shape():
    class Shifted(OwnBuild, layers.SimpleRNN):
        def step(self, projected, state, cell):
            return super().step(projected + cell.context, state, cell)

    layer, shifts = Shifted(2), normal(5, 2, seed=5)
    found = layer.trace(X, context=shifts)["output"]
    kernel, recurrent_kernel, bias = layer.get_weights()
    assert_close(found[1], recurrent.simple([kernel, recurrent_kernel, bias + shifts[1]], X[1])[0])


def test_masks_pass_through_a_call_that_does_not_name_them():
    layer, weights = attentive(type("Own", (OwnCall, AttentiveRNN), {}))
    assert_close(layer(masked(X, MASK), context=masked(PADDED, REAL)), expected(weights))


def encoder_and_decoder():
    x, source = keras.Input((None, 2)), keras.Input((None, 3))
    memory = keras.layers.Dense(3, name="encoder")(keras.layers.Masking()(source))
    model = keras.Model([x, source], AttentiveRNN(2, name="decoder", **STEPS)(x, context=memory))
    return model, randomize(model), [X, with_filler(MEMORY, REAL, 0)], normal(5, 5, 2, seed=4)


def loss_at(weights, y):
    memory = MEMORY @ weights[0] + weights[1]
    return np.mean((expected(weights[2:], X, np.ones_like(MASK), memory) - y) ** 2)


@quick_on_torch_only
def test_the_gradient_tools_see_through_the_context_or_refuse():
    model, weights, x, y = encoder_and_decoder()
    slopes = finite_differences(lambda: loss_at(weights, y), weights)
    assert_close(ksl.gradients.bptt(model, x, y, loss="mse"), slopes)
    errors = ksl.gradients.deltas(model, x, y, loss="mse")
    assert_close(errors["encoder"].sum(axis=(0, 1)), slopes[1])
    assert errors["decoder"]["alignment"].shape == (5, 5, 4)
    with pytest.raises(ValueError, match="AttentiveRNN 'decoder' is given a `context`"):
        ksl.gradients.rtrl(model, x, y, loss="mse")


@pytest.mark.slow
@pytest.mark.parametrize("solver", [ksl.solvers.lbfgs, ksl.solvers.stochastic_meta_descent])
def test_a_solver_trains_the_encoder_through_the_context(solver):
    model, weights, x, y = encoder_and_decoder()
    length = {"max_iterations": 3} if solver is ksl.solvers.lbfgs else {"epochs": 3}
    solver(model, x, y, loss="mse", verbose=0, **length)
    trained = model.get_weights()
    assert loss_at(trained, y) < loss_at(weights, y)
    assert np.abs(trained[0] - weights[0]).max() > 1e-5
