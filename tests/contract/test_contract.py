"""What every layer promises, on every backend. A failure names its case as a subtest."""

import json

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlab as ksl
from tests.contract.cases import CASES
from tests.contract.cases.case import FEATURES
from tests.contract.models import (
    PADDED,
    X,
    connect,
    expected,
    expected_probe,
    masked_inputs,
    probed,
    side_by_side,
    strictly,
)
from tests.helpers import (
    BACKEND,
    MASK,
    NEXT_BACKEND,
    SLOW_ON_TORCH,
    ReadMask,
    array,
    assert_close,
    compiling,
    gradients,
    randomize,
    run_python,
    with_filler,
)

pytestmark = pytest.mark.contract

LAYERS = [name for name, case in CASES.items() if not case.slow]
OPTIONS = [name for name, case in CASES.items() if case.slow]
every_case = pytest.mark.parametrize(
    "names", [pytest.param(LAYERS, id="layers"), pytest.param(OPTIONS, id="options", marks=pytest.mark.slow)]
)


def test_every_layer_has_a_quick_case():
    model = side_by_side(LAYERS, *masked_inputs())
    exported = {getattr(ksl.layers, name) for name in ksl.layers.__all__}
    covered = {type(layer) for layer in model._flatten_layers()}
    classes = {layer for layer in exported if isinstance(layer, type) and issubclass(layer, keras.Layer)}
    assert classes - covered == {ksl.layers.Recurrent}


@every_case
def test_outputs_without_a_mask(names, subtests):
    x = keras.Input((None, FEATURES))
    model = side_by_side(names, x, x)
    outputs = model.predict_on_batch(X)
    for name in names:
        with subtests.test(name):
            assert_close(outputs[name], expected(name, X, np.ones_like(MASK)))
            sizes = zip(model.output[name].shape, outputs[name].shape, strict=True)
            assert all(promised in (None, actual) for promised, actual in sizes)


@every_case
def test_padding_and_masks_at_unknown_sizes_after_saving(names, subtests, tmp_path):
    side_by_side(names, *masked_inputs(), report_masks=True).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras", {"ReadMask": ReadMask})
    # The second call makes TensorFlow trace with both sizes unknown.
    for rows, steps in ((5, 5), (3, 4)):
        x, mask = PADDED[:rows, :steps], MASK[:rows, :steps]
        with strictly():
            outputs = model.predict_on_batch([x, mask])
        for name in names:
            with subtests.test(name, shape=x.shape):
                assert_close(outputs[name], expected(name, x, mask))
                if outputs[name].ndim > 2:
                    assert_close(outputs[f"{name}_mask"], CASES[name].output_mask(mask))


@every_case
def test_between_stock_layers(names, subtests):
    ids = keras.Input((None,), dtype="int32")
    embedding, dense = keras.layers.Embedding(6, 3, mask_zero=True), keras.layers.Dense(FEATURES)
    x = keras.layers.Dropout(0.5)(dense(embedding(ids)))
    table, kernel, bias = (*randomize(embedding), *randomize(dense))
    outputs = {}
    for name in names:
        with strictly():
            y = CASES[name].call(CASES[name].make(), x)
            own = keras.Layer()
            own.parts = keras.Model(ids, y).layers[4:]  # those after the dropout
            randomize(own)
            y = keras.layers.Activation("softplus")(y)
            y = keras.layers.Dense(1, kernel_initializer="ones")(keras.layers.Add()([y, y]))
            outputs[name] = keras.layers.GlobalAveragePooling1D()(y) if len(y.shape) == 3 else y
    # The stock pooling divides by zero on an empty row.
    mask = MASK[:-1]
    given = mask * np.arange(1, 6)
    with strictly():
        found = keras.Model(ids, outputs).predict_on_batch(given)
    for name in names:
        with subtests.test(name):
            y = 2 * np.logaddexp(0, expected(name, table[given] @ kernel + bias, mask)).sum(-1, keepdims=True)
            real = CASES[name].output_mask(mask)[..., None]
            assert_close(found[name], y.mean(axis=1, where=real) if y.ndim == 3 else y)


class Total(keras.losses.Loss):
    """The sum of the scores, with a gradient of 1 that is computed from them, as a real loss's is.

    Given a constant gradient, TensorFlow's graph optimizer can drop the order between reading a probe's
    `direction` and updating it, with Keras's own layers too.
    The backward pass then sometimes reads the updated value.
    """

    def call(self, _, scores):
        total = ops.sum(scores)
        return total * ops.where(ops.isnan(total), float("nan"), 1.0)


def fit_runs():
    """`torch.compile` traces Keras for many seconds a layer, so there the compiled runs are slow."""
    slow, promise = pytest.mark.slow, pytest.mark.promise
    if BACKEND == "torch":
        yield pytest.param(LAYERS, False, False, id="layers-uncompiled")
        yield pytest.param(OPTIONS, False, False, id="options-uncompiled", marks=slow)
        yield pytest.param(["brnn", "encoder"], True, True, id="generated-code", marks=slow)
    yield pytest.param(LAYERS, True, False, id="layers", marks=SLOW_ON_TORCH)
    yield pytest.param(OPTIONS, True, False, id="options", marks=slow)
    if BACKEND != "torch":
        yield pytest.param(["brnn", "encoder", "crf"], True, True, id="optimized", marks=[slow, promise])


@pytest.mark.parametrize(("names", "jit_compile", "generate_code"), list(fit_runs()))
def test_outputs_and_gradients_under_fit(names, jit_compile, generate_code, subtests):
    assert check_a_step_of_fit(names, jit_compile, generate_code, subtests).jit_compile == jit_compile


def check_a_step_of_fit(names, jit_compile, generate_code, subtests):
    model, probes = probed(names)
    before = [[array(weight) for weight in probe.trainable_weights] for probe in probes]
    model.compile(keras.optimizers.SGD(1.0), Total(), jit_compile=jit_compile)
    with compiling(generate_code):
        model.fit([PADDED, MASK], np.zeros(len(X)), shuffle=False, verbose=0)
    for probe, olds in zip(probes, before, strict=True):
        with subtests.test(probe.name):
            steps = [old - array(new) for old, new in zip(olds, probe.trainable_weights, strict=True)]
            assert_close(steps, expected_probe(probe.name))
    return model


@pytest.mark.usefixtures("with_kernels")
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(
            ["brnn", "coupled_peephole_last_learned_start", "simple", "gru", "weight_noise"], id="layers"
        ),
        pytest.param(
            ["lstm_backwards_without_bias", "forget_peephole"], id="options", marks=pytest.mark.slow
        ),
    ],
)
def test_the_kernels_under_fit(names, subtests):
    model = check_a_step_of_fit(names, "auto", False, subtests)
    assert set(ksl.layers.paths_taken(model).values()) == {"CPU kernel"}


def differentiated(names, training):
    """Each probe, with the gradients that the framework itself finds for its weights."""
    model, probes = probed(names)
    found = gradients(lambda x: ops.sum(model([x, ops.array(MASK)], training=training)), model, PADDED)
    by_weight = dict(zip(map(id, model.trainable_weights), found[1:], strict=True))
    return [(probe, [by_weight[id(weight)] for weight in probe.trainable_weights]) for probe in probes]


@pytest.mark.slow
def test_outputs_and_gradients_outside_training(subtests):
    for probe, found in differentiated(CASES, training=False):
        with subtests.test(probe.name):
            assert_close(found, expected_probe(probe.name))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_eager_call(name):
    model = connect(name, *masked_inputs())
    with strictly():
        output = model([PADDED, MASK])
    assert_close(output, expected(name, X, MASK))
    if len(output.shape) > 2:
        assert_close(ReadMask()(output), CASES[name].output_mask(MASK))


@pytest.fixture
def half_precision(request):
    keras.config.set_dtype_policy(f"mixed_{request.param}")
    yield request.param
    keras.config.set_dtype_policy("float32")


@every_case
@pytest.mark.parametrize(
    ("half_precision", "tolerance"),
    [("bfloat16", 0.08), pytest.param("float16", 0.01, marks=pytest.mark.slow)],
    indirect=["half_precision"],
)
def test_mixed_precision(names, half_precision, tolerance, subtests):
    for probe, (output, *found) in differentiated(names, training=True):
        with subtests.test(probe.name):
            wanted_output, *wanted = expected_probe(probe.name)
            assert_close(output, wanted_output, tolerance)
            found, wanted = (np.concatenate([part.ravel() for part in parts]) for parts in (found, wanted))
            assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)
            assert probe.output_dtype == probe.model.output.dtype
            assert probe.output_dtype == CASES[probe.name].output_dtype(half_precision)
            assert {weight.dtype for weight in probe.weights} == {"float32"}


@pytest.mark.parametrize("name", CASES)
def test_config_round_trip(name):
    layer = CASES[name].make()
    config = layer.get_config()
    assert type(layer).from_config(json.loads(json.dumps(config))).get_config() == config


LOAD_AND_RUN = """
import keras, keras_seqlab, numpy as np
np.savez("outputs.npz", **keras.saving.load_model("model.keras").predict_on_batch(np.load("x.npy")))
"""


@every_case
def test_a_file_loads_on_another_backend(names, subtests, tmp_path):
    x = keras.Input((None, FEATURES))
    side_by_side(names, x, keras.layers.Masking()(x)).save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", with_filler(X, MASK, 0))
    definitions = "".join(CASES[name].definition for name in names)
    quick_compilers = "import tests.conftest\n"
    run_python("-c", quick_compilers + definitions + LOAD_AND_RUN, backend=NEXT_BACKEND, cwd=tmp_path)
    with np.load(tmp_path / "outputs.npz") as outputs:
        for name in names:
            with subtests.test(name):
                assert_close(outputs[name], expected(name, X, MASK))
