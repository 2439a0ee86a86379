"""Models that hold many cases side by side, since tracing and compiling cost far more than running."""

import contextlib
import functools
import warnings

import keras
import numpy as np
from keras import ops

from tests.contract.cases import CASES
from tests.contract.cases.case import FEATURES
from tests.helpers import MASK, AttachMask, ReadMask, finite_differences, normal, randomize, with_filler

X = normal(*MASK.shape, FEATURES)
PADDED = with_filler(X, MASK)


@contextlib.contextmanager
def strictly():
    """Keras only warns when a layer drops its mask."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def connect(name, inputs, x):
    """The case, with random weights, as a model of its own. `x` is `inputs` after any masking."""
    with strictly():
        model = keras.Model(inputs, CASES[name].call(CASES[name].make(), x))
    randomize(model)
    return model


def masked_inputs():
    inputs = [keras.Input((None, FEATURES)), keras.Input((None,), dtype="bool")]
    return inputs, AttachMask()(inputs)


def side_by_side(names, inputs, x, report_masks=False):
    """One model with each case's output under its name, and on request its mask under `<name>_mask`."""
    outputs = {name: connect(name, inputs, x).output for name in names}
    if report_masks:
        outputs |= {f"{name}_mask": ReadMask()(y) for name, y in outputs.items() if len(y.shape) > 2}
    return keras.Model(inputs, outputs)


@functools.cache
def weights_of(name):
    """The weights that `connect` gives a case, in float64, and whether each is trained."""
    model = connect(name, *masked_inputs())
    return randomize(model), [weight.trainable for weight in model.weights]


def expected(name, x, mask):
    """The reference on each row without its padding, laid out as the layer's output."""
    case, (weights, _) = CASES[name], weights_of(name)
    rows = {row: case.reference(weights, x[row, real]) for row, real in enumerate(mask) if real.any()}
    if rows[0].ndim == 1:
        return np.array([rows.get(row, 0 * rows[0] + case.empty_row(weights)) for row in range(len(x))])
    output_mask = case.output_mask(mask)
    output = np.zeros((*output_mask.shape, *rows[0].shape[1:]))
    output[output_mask] = np.concatenate(list(rows.values()))
    return output


def direction_of(name):
    return normal(*expected(name, X, MASK).shape, seed=2)


@functools.cache
def expected_probe(name):
    """What a `Probe` must find: the output, then the gradients for the inputs and each trainable weight."""
    x, direction = X.astype("float64"), direction_of(name)
    trained = [weight for weight, trainable in zip(*weights_of(name), strict=True) if trainable]
    slopes = finite_differences(lambda: (expected(name, x, MASK) * direction).sum(), [x, *trained])
    return [expected(name, x, MASK), *slopes]


class Probe(keras.Layer):
    """Computes `sum(direction * case(x + offset))`, with `offset` at zero.

    The gradient for `direction` is the case's output, and the one for `offset` is the inputs' gradient. So
    one training step shows everything, through the weights alone.
    """

    def __init__(self, name):
        super().__init__(name=name, dtype="float32")
        direction = direction_of(name)
        self.direction = self.add_weight(shape=direction.shape, initializer="zeros")
        self.direction.assign(direction)
        self.offset = self.add_weight(shape=X.shape, initializer="zeros")
        self.model = connect(name, *masked_inputs())
        self.built = True

    def call(self, inputs, training=False):
        training = training and not CASES[self.name].random_in_training
        output = self.model([inputs[0] + self.offset, inputs[1]], training=training)
        self.output_dtype = keras.backend.standardize_dtype(output.dtype)
        return ops.sum(ops.cast(output, "float32") * self.direction)[None]

    def compute_output_spec(self, inputs, training=False):
        return keras.KerasTensor((1,))


def probed(names):
    """A model whose outputs are the cases' probes, and the probes."""
    inputs, probes = masked_inputs()[0], [Probe(name) for name in names]
    return keras.Model(inputs, keras.layers.Concatenate(dtype="float32")([p(inputs) for p in probes])), probes
