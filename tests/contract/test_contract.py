"""What every layer promises, on every backend."""

import contextlib
import functools
import json

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlab as ksl
from tests.contract.cases import CASES
from tests.contract.cases.case import FEATURES
from tests.helpers import (
    BACKEND,
    MASK,
    NEXT_BACKEND,
    ReadMask,
    array,
    assert_close,
    compiling,
    finite_differences,
    gradients,
    normal,
    randomize,
    run_python,
    with_filler,
)

pytestmark = pytest.mark.contract
every_case = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * case.slow) for name, case in CASES.items()]
)

X = normal(*MASK.shape, FEATURES)
PADDED = [with_filler(X, MASK), MASK]


def build(name, masking=True):
    """The layer in a model whose batch and time axes are unknown, and the model's random weights."""
    x, mask = keras.Input((None, FEATURES)), keras.Input((None,), dtype="bool")
    model = CASES[name].make_model([x, mask] if masking else x)
    return model, randomize(model)


def expected(name, weights, x, mask):
    """The reference on each row without its padding, laid out as the layer's output."""
    case = CASES[name]
    rows = {row: case.reference(weights, x[row, real]) for row, real in enumerate(mask) if real.any()}
    if rows[0].ndim == 1:
        return np.array([rows.get(row, 0 * rows[0] + case.empty_row(weights)) for row in range(len(x))])
    output_mask = case.output_mask(mask)
    output = np.zeros((*output_mask.shape, *rows[0].shape[1:]))
    output[output_mask] = np.concatenate(list(rows.values()))
    return output


@functools.cache
def expected_gradients(name):
    """A random direction in the outputs, and its gradients for the inputs and each trainable weight."""
    x, (model, weights) = X.astype("float64"), build(name)
    trained = [value for value, weight in zip(weights, model.weights, strict=True) if weight.trainable]
    direction = normal(*expected(name, weights, x, MASK).shape, seed=2)
    return direction, finite_differences(
        lambda: (expected(name, weights, x, MASK) * direction).sum(), [x, *trained]
    )


@contextlib.contextmanager
def dtype_policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def test_every_layer_has_a_case():
    covered = {type(case.make()) for case in CASES.values() if not case.slow}
    exported = {getattr(ksl.layers, name) for name in ksl.layers.__all__}
    assert {layer for layer in exported if isinstance(layer, type)} - covered == {ksl.layers.Recurrent}


@every_case
def test_outputs_without_a_mask(name):
    model, weights = build(name, masking=False)
    output = model(X)
    assert_close(output, expected(name, weights, X, np.ones_like(MASK)))
    assert all(size in (None, actual) for size, actual in zip(model.output.shape, output.shape, strict=True))


@every_case
@pytest.mark.filterwarnings("error::UserWarning")
def test_padding_changes_nothing_and_the_mask_goes_on(name):
    model, weights = build(name)
    output = model(PADDED)
    assert_close(output, expected(name, weights, X, MASK))
    if len(output.shape) > 2:
        assert_close(ReadMask()(output), CASES[name].output_mask(MASK))


@every_case
def test_gradients_with_nan_as_filler(name):
    model, _ = build(name)
    direction, wanted = expected_gradients(name)
    found = gradients(
        lambda x: ops.sum(ops.multiply(model([x, ops.array(MASK)]), direction)), model, PADDED[0]
    )
    assert_close(found, wanted)


def compiled_cases():
    """`torch.compile` needs a quarter of a minute for any Keras model, so there most cases are `slow`."""
    for name, case in CASES.items():
        is_slow = case.slow or (BACKEND == "torch" and not case.always_compile)
        yield pytest.param(name, False, id=name, marks=[pytest.mark.slow] * is_slow)
    for name in ("brnn", "encoder") if BACKEND == "torch" else ():
        yield pytest.param(name, True, id=f"{name}-generated-code", marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "generate_code"), list(compiled_cases()))
def test_compiled_fit_follows_the_gradient(name, generate_code):
    layer_model, weights = build(name)
    direction, (_, *wanted) = expected_gradients(name)
    model = keras.Model(layer_model.inputs, Scale()(layer_model.output))
    model.compile(keras.optimizers.SGD(1.0), DotProduct(), jit_compile=True)
    assert model.jit_compile
    with compiling(generate_code):
        model.fit(PADDED, direction, shuffle=False, verbose=0)
    pairs = zip([*weights, 1.0], model.weights, strict=True)
    steps = [old - array(weight) for old, weight in pairs if weight.trainable]
    assert_close(steps, [*wanted, (expected(name, weights, X, MASK) * direction).sum()])


@every_case
def test_unknown_batch_and_time_axes(name):
    model, weights = build(name)
    # The second call makes TensorFlow trace with both sizes unknown.
    for rows, steps in ((5, 5), (3, 4)):
        x, mask = PADDED[0][:rows, :steps], MASK[:rows, :steps]
        assert_close(model.predict_on_batch([x, mask]), expected(name, weights, x, mask))


class Scale(keras.Layer):
    """Gives the layers that have no weights something to train."""

    def build(self, shape):
        self.factor = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x * self.factor

    def compute_mask(self, inputs, previous_mask):
        return None

    def compute_output_shape(self, shape):
        return shape


class DotProduct(keras.losses.Loss):
    def call(self, direction, output):
        return ops.sum(direction * output)


@every_case
@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_bfloat16", 0.08), ("mixed_float16", 0.01)])
def test_mixed_precision(name, policy, tolerance):
    with dtype_policy(policy):
        model, weights = build(name)
    direction, wanted = expected_gradients(name)
    outputs = []

    def score(x):
        outputs.append(model([x, ops.array(MASK)]))
        return ops.sum(ops.multiply(ops.cast(outputs[-1], "float32"), direction))

    found = np.concatenate([gradient.ravel() for gradient in gradients(score, model, PADDED[0])])
    wanted = np.concatenate([gradient.ravel() for gradient in wanted])
    assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)
    assert keras.backend.standardize_dtype(outputs[0].dtype) == model.output.dtype
    assert model.output.dtype == CASES[name].output_dtype(policy.removeprefix("mixed_"))
    assert {weight.dtype for weight in model.weights} <= {"float32"}
    assert_close(model.predict_on_batch(PADDED), expected(name, weights, X, MASK), tolerance)


@every_case
def test_config_and_file_round_trip(name, tmp_path):
    layer = CASES[name].make()
    config = layer.get_config()
    assert type(layer).from_config(json.loads(json.dumps(config))).get_config() == config

    model, weights = build(name)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(PADDED), expected(name, weights, X, MASK))


LOAD_AND_RUN = """
import pathlib, sys
import keras, keras_seqlab, numpy as np
folder = pathlib.Path(sys.argv[1])
for path in folder.glob("*.keras"):
    model = keras.saving.load_model(path)
    np.save(path.with_suffix(".npy"), model.predict_on_batch(np.load(folder / "x.npy")))
"""


@pytest.mark.parametrize("slow", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_files_load_on_another_backend(slow, tmp_path):
    cases = {name: case for name, case in CASES.items() if case.slow == slow}
    np.save(tmp_path / "x.npy", with_filler(X, MASK, 0))
    wanted = {}
    for name, case in cases.items():
        x = keras.Input((None, FEATURES))
        model = keras.Model(x, case.call(case.make(), keras.layers.Masking()(x)))
        wanted[name] = expected(name, randomize(model), X, MASK)
        model.save(tmp_path / f"{name}.keras")
    definitions = "".join(case.definition for case in cases.values())
    run_python("-c", definitions + LOAD_AND_RUN, tmp_path, backend=NEXT_BACKEND)
    assert_close({name: array(np.load(tmp_path / f"{name}.npy")) for name in cases}, wanted)
