"""Masks given by hand, sizes that do not fit, and class weights, under each loss."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import keras_seqlab as ksl
from tests.helpers import BACKEND, assert_close

# Each loss, its outputs for 2 rows of 4 steps and 3 classes, and its value at 2 real steps.
CASES = {
    "ctc": (ksl.losses.CTC, np.zeros((2, 4, 3), "float32"), np.log(9)),
    "crf": (ksl.losses.CRF, np.zeros((2, 4, 3, 3), "float32"), np.log(9)),
    "compact": (
        ksl.losses.CRF,
        ops.convert_to_numpy(ksl.layers.CRF(3, compact=True)(np.zeros((2, 4, 3)))),
        np.log(9),
    ),
    "tokens": (ksl.losses.TokenCrossentropy, np.zeros((2, 4, 3), "float32"), np.log(3)),
}
LABELS = np.array([[1, 2, 0, 0]] * 2, "int32")
each_loss = pytest.mark.parametrize(("kind", "outputs", "wanted"), CASES.values(), ids=CASES)


def with_free_axes(function, arguments, jit_compile):
    """Only TensorFlow has graphs whose sizes are open. The others see every size."""
    if BACKEND != "tensorflow":
        return function
    specs = [tf.TensorSpec([None, None, *x.shape[2:]][: x.ndim], x.dtype) for x in arguments]
    return tf.function(function, input_signature=specs, jit_compile=jit_compile, autograph=False)


@each_loss
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_given_mask_counts_and_no_size_is_broadcast(kind, outputs, wanted, jit_compile):
    good = [LABELS, outputs, np.ones(2, "float32"), LABELS > 0]
    loss = with_free_axes(lambda y, x, weights, mask: kind()(y, x, weights, mask=mask), good, jit_compile)
    assert_close(loss(*map(ops.array, good)), wanted)
    cuts = [(0, np.s_[:1]), (2, np.s_[:1]), (3, np.s_[:1]), (3, np.s_[:, :1])]
    for place, cut in cuts + [(0, np.s_[:, :1])] * (kind is not ksl.losses.CTC):
        bad = [ops.array(x[cut] if index == place else x) for index, x in enumerate(good)]
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"shape|leading axes"):
            loss(*bad)


@each_loss
def test_class_weights_for_sequences_of_labels_are_refused(kind, outputs, wanted):
    head = [ksl.layers.CRF(3, compact=outputs.shape[2] == 1)] * (kind is ksl.losses.CRF)
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(3), *head])
    model.compile("sgd", kind())
    with pytest.raises(ValueError, match=r"class_weight.*`sample_weight` for each step"):
        model.fit(np.ones((2, 4, 3)), LABELS, class_weight={0: 1, 1: 5}, verbose=0)


def test_class_weights_for_single_labels_work():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, bias_initializer="zeros")])
    model.set_weights([np.eye(2), np.zeros(2)])
    model.compile(keras.optimizers.SGD(0.0), ksl.losses.TokenCrossentropy())
    logs = model.fit(np.log([[0.2, 0.8]] * 2), np.array([0, 1]), class_weight={0: 1, 1: 5}, verbose=0).history
    assert_close(logs["loss"], [-(np.log(0.2) + 5 * np.log(0.8)) / 6])
