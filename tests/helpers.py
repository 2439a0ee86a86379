"""Small tools for the tests, which use nothing of the package."""

import contextlib
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

BACKEND = keras.backend.backend()
# Each run of the suite hands its files to the next backend, so the three runs close the circle.
NEXT_BACKEND = {"tensorflow": "jax", "jax": "torch", "torch": "tensorflow"}[BACKEND]
SLOW_ON_TORCH = [pytest.mark.slow] * (BACKEND == "torch")  # `torch.compile` traces Keras slowly
SLOW_WHERE_COMPILED = [pytest.mark.slow] * (BACKEND != "torch")  # at tiny sizes, compiling takes the time
# The lower bounds of `make test-floors` allow only an old `transformers`, which behaves otherwise in places.
AS_RECENT_TRANSFORMERS = pytest.mark.skipif(
    importlib.metadata.version("transformers").startswith("5.0."),
    reason="it compares with a later transformers",
)
ROOT = Path(__file__).parent.parent
EXAMPLES = sorted(
    path.stem for path in (ROOT / "examples").glob("*.py") if "ArgumentParser(" in path.read_text("utf-8")
)

# Whole, padded on the right, on the left, with holes, and empty.
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]], bool)


def array(tensor):
    if not isinstance(tensor, np.ndarray | float | int | list | np.generic):
        tensor = ops.convert_to_numpy(tensor)
    return np.asarray(tensor, "float64")


def assert_close(actual, expected, tolerance=1e-5):
    """Equal structures, shapes and values. NaN equals nothing."""
    if isinstance(expected, dict) or (isinstance(expected, list | tuple) and hasattr(expected[0], "shape")):
        actual, expected = keras.tree.flatten(actual), keras.tree.flatten(expected)
    else:
        actual, expected = [actual], [expected]
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            array(got), array(wanted), rtol=tolerance, atol=tolerance, equal_nan=False, strict=True
        )


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def randomize(layer, scale=0.5, seed=1):
    """Sets every weight at random, since zeros and ones hide mistakes, and returns them in float64."""
    generator = np.random.default_rng(seed)
    layer.set_weights(
        [generator.normal(0, scale, weight.shape).astype("float32") for weight in layer.weights]
    )
    return [weight.astype("float64") for weight in layer.get_weights()]


def with_filler(x, mask, filler=np.nan):
    return np.where(mask[..., None], x, filler).astype("float32")


@keras.saving.register_keras_serializable(package="tests")
class AttachMask(keras.Layer):
    """Gives `[x, mask]` back as `x` with an implicit mask, as `Embedding(mask_zero=True)` would."""

    def call(self, inputs):
        return inputs[0] * 1

    def compute_mask(self, inputs, previous_mask):
        return ops.cast(inputs[1], "bool")

    def compute_output_shape(self, shapes):
        return shapes[0]


def masked(x, mask):
    return AttachMask()([x, mask])


class ReadMask(keras.Layer):
    """Returns the mask that reaches it, or all false."""

    def call(self, x, mask=None):
        return ops.zeros(ops.shape(x)[:2], "bool") if mask is None else ops.copy(mask)

    def compute_mask(self, inputs, previous_mask):
        return None

    def compute_output_spec(self, x, mask=None):
        return keras.KerasTensor(x.shape[:2], "bool")


def gradients(function, layer, x, graph=False):
    """The gradients of the scalar `function(x)` for `x` and the layer's weights, by the framework itself.

    With `graph`, TensorFlow builds a graph, as it does under `fit`.
    """
    x, weights = ops.convert_to_tensor(x), layer.trainable_weights
    if BACKEND == "jax":
        import jax

        def pure(x, values):
            mapping = [*zip(weights, values, strict=True)]
            with keras.StatelessScope(mapping):
                return function(x)

        found = keras.tree.flatten(jax.jit(jax.grad(pure, (0, 1)))(x, [weight.value for weight in weights]))
    elif BACKEND == "torch":
        import torch

        x = x.detach().requires_grad_()
        found = torch.autograd.grad(
            function(x), [x, *(weight.value for weight in weights)], materialize_grads=True
        )
    else:
        import tensorflow as tf

        def taped(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                value = function(x)
            sources = [x, *(weight.value for weight in weights)]
            return [*map(tf.convert_to_tensor, tape.gradient(value, sources, unconnected_gradients="zero"))]

        found = (tf.function(taped, autograph=False) if graph else taped)(x)
    return [array(gradient) for gradient in found]


def derivative(function):
    """The gradient of a scalar function, itself differentiable."""
    if BACKEND == "jax":
        import jax

        return jax.grad(function)
    if BACKEND == "torch":
        import torch

        return lambda x: torch.autograd.grad(function(x), x, create_graph=True)[0]
    import tensorflow as tf

    def taped(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(x)
        return tape.gradient(value, x)

    return taped


def finite_differences(function, arrays, step=1e-6):
    """Central differences of `function()` for every entry of the float64 `arrays`, which it reads."""
    found = [np.zeros_like(values) for values in arrays]
    for values, gradient in zip(arrays, found, strict=True):
        for index in np.ndindex(values.shape):
            kept = values[index]
            values[index] = kept + step
            above = function()
            values[index] = kept - step
            gradient[index] = (above - function()) / (2 * step)
            values[index] = kept
    return found


@contextlib.contextmanager
def compiling(generate_code):
    """On PyTorch, generating C++ takes minutes, so most tests capture the graphs and run them as they are."""
    if BACKEND != "torch":
        yield
        return
    import torch

    # Past its limit of recompilations, it would silently stop compiling.
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(recompile_limit=32),
        torch.compiler.set_stance(force_backend=None if generate_code else "eager"),
    ):
        yield


def quick_on_torch_only(test):
    return test if BACKEND == "torch" else pytest.mark.slow(test)


def promising(names, *chosen):
    """The names as a test's parameters, of which CI runs the chosen ones although the test is slow."""
    assert set(chosen) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.promise] * (name in chosen)) for name in names]


def run_python(*arguments, backend=BACKEND, check=True, cwd=None):
    """Runs a new Python process, which finds the package but not the tests' own classes."""
    environment = os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, check=False)
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result
