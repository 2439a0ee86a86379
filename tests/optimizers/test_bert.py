import keras
import numpy as np
import pytest

from keras_seqlab import _backend
from keras_seqlab.optimizers import BertAdam, TransformerSchedule, WarmupLinearDecay, bert_optimizer
from tests.helpers import BACKEND, array, assert_close, normal, randomize


def test_the_schedule():
    schedule = WarmupLinearDecay(2.0, warmup_steps=10, total_steps=100)
    assert_close([array(schedule(step)).item() for step in (0, 5, 10, 55, 100, 120)], [0, 1, 1.8, 0.9, 0, 0])
    assert bert_optimizer(total_steps=50).get_config()["learning_rate"]["config"]["warmup_steps"] == 5
    with pytest.raises(ValueError, match=r"at least 11.*total_steps=10"):
        WarmupLinearDecay(1.0, warmup_steps=10, total_steps=10)


def test_the_transformer_schedule():
    schedule = TransformerSchedule.from_config(TransformerSchedule(512).get_config())
    rates = [array(schedule(update - 1)).item() for update in (1, 4000, 16000)]
    np.testing.assert_allclose(rates, [1.746928e-7, 6.987712e-4, 3.493856e-4], rtol=1e-5)


@pytest.mark.contract
@pytest.mark.parametrize("bias_correction", [False, True])
def test_steps_follow_the_equations_after_a_round_trip(bias_correction):
    names = ["kernel", "bias", "gamma", "beta", "embeddings"]
    decay = np.array([0.3, 0, 0, 0, 0.3])[:, None]
    w, m, v = normal(5, 3).astype("float64"), 0, 0
    variables = [keras.Variable(row, dtype="float32", name=name) for name, row in zip(names, w, strict=True)]
    optimizer = BertAdam.from_config(
        BertAdam(0.01, weight_decay=0.3, bias_correction=bias_correction).get_config()
    )
    for step in range(1, 6):
        g = normal(5, 3, seed=step) / step**2
        optimizer.apply([keras.ops.array(row) for row in g], variables)
        g = g / max(1, np.linalg.norm(g))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        scale = np.sqrt(1 - 0.999**step) / (1 - 0.9**step) if bias_correction else 1
        w = w - 0.01 * (scale * m / (np.sqrt(v) + 1e-6) + decay * w)
        assert_close([array(variable) for variable in variables], list(w))


def three_steps(optimizer, gradients, constraint=None):
    """The weights and the optimizer's variables. The table is larger than a piece of the fused update."""
    shapes = {"embeddings": (1100, 1000), "kernel": (3, 2, 5), "bias": (5,)}
    weights = [keras.Variable(normal(*shape), name=name) for name, shape in shapes.items()]
    weights[1].constraint = constraint
    for step in range(3):
        given = [keras.ops.swapaxes(gradients(step, weight.shape[::-1]), 0, -1) for weight in weights]
        before = [array(gradient) for gradient in given]
        optimizer.apply(given, weights)
        np.testing.assert_equal([array(gradient) for gradient in given], before)
    return [array(variable) for variable in (*weights, *optimizer.variables)]


@pytest.mark.skipif(BACKEND == "jax", reason="its compiler fuses the plain update")
@pytest.mark.parametrize(
    ("options", "constraint", "is_fused"),
    [
        ({}, None, True),
        ({"global_clipnorm": None, "weight_decay": None}, None, True),
        ({"global_clipnorm": 1e6, "bias_correction": True}, None, True),
        ({"learning_rate": WarmupLinearDecay(0.1, warmup_steps=2, total_steps=9)}, None, True),
        ({"clipvalue": 0.5}, None, False),
        ({"gradient_accumulation_steps": 2}, None, False),
        ({"use_ema": True}, None, False),
        ({"loss_scale_factor": 8}, None, False),
        ({}, keras.constraints.NonNeg(), False),
    ],
)
def test_the_fused_update_equals_the_plain_one(options, constraint, is_fused, monkeypatch):
    def results():
        optimizer = BertAdam(**{"learning_rate": 0.1, "weight_decay": 0.3} | options)
        return three_steps(optimizer, lambda step, shape: normal(*shape, seed=step), constraint=constraint)

    calls, fused_adam = [], _backend.fused_adam
    monkeypatch.setattr(_backend, "fused_adam", lambda *parts: calls.append(fused_adam(*parts)))
    found = results()
    assert bool(calls) == is_fused
    monkeypatch.setattr(_backend, "fuses_adam", lambda *_: False)
    assert_close(found, results())


@pytest.mark.parametrize("value", [0, np.inf])
def test_a_gradient_of_zero_is_harmless_and_an_infinite_one_shows(value):
    bias = three_steps(BertAdam(), lambda _, shape: np.full(shape, value if shape[2:] else 0, "float32"))[2]
    np.testing.assert_array_equal(bias, normal(5) * (np.nan if value else 1))


@pytest.mark.skipif(BACKEND == "tensorflow", reason="its optimizers have no stateless form")
def test_a_stateless_update_changes_nothing():
    bias, optimizer = keras.Variable([1.0], name="bias"), BertAdam(0.1, weight_decay=None)
    optimizer.build([bias])
    with keras.StatelessScope() as scope:
        optimizer.apply([keras.ops.ones(1)], [bias])
    assert array(scope.get_current_value(bias)) < array(bias) == 1


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only its graphs may not know a tensor's rank")
def test_a_gradient_of_unknown_rank():
    import tensorflow as tf

    found, wanted = (keras.Variable(normal(3, 2)) for _ in range(2))
    BertAdam(0.1).apply([keras.ops.ones((3, 2))], [wanted])
    optimizer = BertAdam(0.1)
    optimizer.build([found])
    step = tf.function(lambda g: optimizer.apply([g], [found]), [tf.TensorSpec(None)], autograph=False)
    step(keras.ops.ones((3, 2)))
    assert_close(array(found), array(wanted))


@pytest.mark.slow
@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(("jit_compile", "scaled"), [(False, False), (True, False), (False, True)])
def test_the_fused_update_under_fit(jit_compile, scaled, monkeypatch):
    def trained():
        model, optimizer = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]), BertAdam(0.1)
        randomize(model)
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
        model.compile(optimizer, "mse", jit_compile=jit_compile)
        model.fit(normal(6, 3), normal(6, 2), batch_size=2, shuffle=False, verbose=0)
        return [*model.get_weights(), *map(array, optimizer.variables)]

    found = trained()
    monkeypatch.setattr(_backend, "fuses_adam", lambda *_: False)
    assert_close(found, trained())


def test_embedding_rows_move_like_dense_ones():
    ids, targets = np.array([[1, 1], [2, 1], [0, 3], [3, 3]]), normal(4, 2, 3)
    lookup = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(5, 3)])
    product = keras.Sequential([keras.Input((2, 5)), keras.layers.Dense(3, use_bias=False)])
    product.set_weights(lookup.get_weights())
    for model, x in ((lookup, ids), (product, np.eye(5)[ids])):
        model.compile(BertAdam(0.01, global_clipnorm=0.1), "mse")
        model.fit(x, targets, batch_size=2, epochs=2, shuffle=False, verbose=0)
    assert_close(lookup.get_weights(), product.get_weights())
