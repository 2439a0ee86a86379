import keras
import numpy as np
import pytest

from keras_seqlab.data import BucketedDataset
from keras_seqlab.layers import Standardize
from tests.helpers import MASK, ReadMask, assert_close, masked, normal, with_filler

X = normal(5, 5, 4) * [1, 10, 0.1, 3] + [0, 5, -2, 100]
PADDED = with_filler(X, MASK)


def adapted(*arguments, **options):
    layer = Standardize(**options)
    layer.adapt(*arguments)
    return layer


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (PADDED, MASK),
        lambda: (masked(PADDED, MASK),),
        lambda: ((row[real] for row, real in zip(X, MASK, strict=True)),),
        lambda: ([PADDED[:2], PADDED[2:]], [MASK[:2], MASK[2:]]),
    ],
    ids=["batch", "implicit_mask", "generator_of_rows", "batches"],
)
def test_adapt_counts_real_steps_only(arguments):
    assert_close(adapted(*arguments()).get_weights(), [X[MASK].mean(0), X[MASK].std(0)])


def test_a_mask_passed_by_position_goes_on():
    assert_close(ReadMask()(Standardize()(PADDED, MASK)), MASK)


def test_a_dataset_is_refused():
    with pytest.raises(TypeError, match="Pass the list of sequences"):
        adapted(BucketedDataset(X, X))


def test_constant_tiny_and_far_off_features_under_mixed_precision():
    x = np.array([[0.1, 1e-9, 1e6 + 1], [0.1, -1e-9, 1e6 - 1]] * 3)[None]
    assert_close(adapted(x, dtype="mixed_float16")(x), [[[0, 1, 1], [0, -1, -1]] * 3])


def test_adapt_reaches_a_model_that_has_already_predicted():
    model = keras.Sequential([keras.Input((None, 4)), Standardize()])
    assert_close(model.predict_on_batch(X), X)
    model.layers[0].adapt(X)
    assert_close(model.predict_on_batch(X), (X - X.mean((0, 1))) / X.std((0, 1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PADDED,), "Item 0.*nan in feature 0.*`mask`"),
        ((X, MASK & False), "no data outside the padding"),
        (([],), "no data outside the padding"),
        ((X, MASK[:2]), r"\(5, 5\).*\(2, 5\)"),
        (([X[0], X[0, :, :3]],), "4 features. Received 3"),
        ((np.ones(7),), r"\(7,\)"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(arguments, message):
    layer = adapted(X)
    with pytest.raises(ValueError, match=message):
        layer.adapt(*arguments)
    assert_close(layer.mean, X.mean((0, 1)))
