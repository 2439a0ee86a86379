import keras
import numpy as np
import pytest

from keras_seqlab.layers import Subsample
from tests.helpers import ReadMask, assert_close, masked

# The real steps are 1, 2, 4, 8 and 16.
X = np.array([np.nan, 1, np.nan, 2, 4, 8, 16], "float32").reshape(1, 7, 1)
REAL = ~np.isnan(X[..., 0])


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [
        ("stack", [[1, 2, 4], [8, 16, 0], [0, 0, 0]]),
        ("mean", [[7 / 3], [12], [0]]),
        ("pick", [[1], [8], [0]]),
    ],
)
def test_windows_count_real_steps(mode, wanted):
    layer, wanted = Subsample(3, mode=mode), np.array([wanted])
    output = layer(masked(X, REAL))
    assert_close([output, ReadMask()(output)], [wanted, np.array([[1, 1, 0]])])
    assert_close(layer(X[:, REAL[0]]), wanted[:, :2])
    assert layer(keras.Input(batch_shape=X.shape)).shape == wanted.shape


def test_a_mask_passed_by_position_goes_on():
    assert_close(ReadMask()(Subsample(3)(X, REAL)), [[1, 1, 0]])


def test_a_window_may_be_longer_than_the_sequence():
    assert_close(Subsample(9, mode="mean")(X, mask=REAL), [[[31 / 5]]])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Subsample(0), "factor=0"),
        (lambda: Subsample(2, mode="max"), "'pick'.*'max'"),
        (lambda: Subsample(2)(np.ones((2, 3))), r"\(batch, time, features\).*\(2, 3\)"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()
