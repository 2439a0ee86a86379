import functools

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from keras_seqlab.callbacks import LabellingMetrics
from keras_seqlab.data import BucketedDataset

TAGS = ["O", "B-a", "I-a"]
# Word `n` makes the model predict tag `n - 1`. It finds one of two entities, and invents three.
WORDS = [[2, 3, 1], [2], [2, 1, 2]]
TRUTH = [["B-a", "I-a", "O"], ["O"], ["O", "B-a", "I-a"]]


def fixed_model(loss, *more):
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), keras.layers.Embedding(4, 3, mask_zero=True), *more]
    )
    model.layers[0].set_weights([9 * np.eye(4, 3, -1)])
    model.compile(keras.optimizers.SGD(0.0), loss)
    return model


def logs_of(callback, model):
    callback.set_model(model)
    callback.on_epoch_end(0, logs := {})
    return logs


def test_scores_reach_the_history_and_stop_training():
    data = BucketedDataset(WORDS, TRUTH, labels=TAGS)
    scores = LabellingMetrics(data, [ksl.metrics.entity_scores, ksl.metrics.label_accuracy])
    stop = keras.callbacks.EarlyStopping("val_entity_f1", mode="max", patience=1)
    model = fixed_model(ksl.losses.CRF(), ksl.layers.CRF(3))
    logs = model.fit(data, epochs=9, callbacks=[scores, stop], verbose=0).history
    assert logs["val_entity_precision"] == logs["val_entity_precision_a"] == [1 / 4] * 2
    assert logs["val_entity_recall"] == [1 / 2] * 2
    assert logs["val_label_accuracy"] == [3 / 7] * 2


def test_scores_follow_the_weights_through_training():
    data = BucketedDataset(WORDS, [[3 - word for word in row] for row in WORDS])
    model = fixed_model(ksl.losses.TokenCrossentropy())
    model.compile(keras.optimizers.Adam(2.0), ksl.losses.TokenCrossentropy())
    scores = LabellingMetrics(data, {"right": ksl.metrics.label_accuracy}, prefix="")
    found = model.fit(data, epochs=4, callbacks=[scores], verbose=0).history["right"]
    assert (found[0], found[-1]) == (4 / 7, 1)


def test_padded_arrays_are_scored_at_real_steps():
    x, y = np.array([[0, 2, 0, 3], [2, 1, 0, 0]]), np.array([[2, 1, 2, 2], [0, 0, 1, 1]])
    scores = LabellingMetrics((x, y), [ksl.metrics.label_accuracy, ksl.metrics.entity_f1], labels=TAGS)
    assert logs_of(scores, fixed_model("mse")) == {"val_label_accuracy": 3 / 4, "val_entity_f1": 2 / 3}


def test_steps_of_weight_zero_are_not_scored():
    data = BucketedDataset([[2, 1, 3], [1]], [[1, -100, 0], [0]], [[1, 0, 1], [1]])
    scores = LabellingMetrics(data, [ksl.metrics.label_accuracy])
    assert logs_of(scores, fixed_model("mse")) == {"val_label_accuracy": 2 / 3}


def test_an_ignored_class_is_not_scored_and_other_strays_are_named():
    scores = LabellingMetrics(([[1, 3, 2]], [[0, -1, 0]]), [ksl.metrics.label_accuracy], labels=TAGS)
    model = fixed_model("mse")
    for loss in (ksl.losses.TokenCrossentropy, keras.losses.SparseCategoricalCrossentropy):
        model.compile(loss=loss(ignore_class=-1))
        assert logs_of(scores, model) == {"val_label_accuracy": 1 / 2}
    model.compile(loss="mse")
    with pytest.raises(ValueError, match="Sequence 0 of `data` has the id -1"):
        logs_of(scores, model)


def test_the_logged_names_do_not_depend_on_the_predictions():
    data = BucketedDataset([[2, 3]], [["B-a", "O"]], labels=["O", "B-a", "B-b"])
    logs = logs_of(LabellingMetrics(data, [ksl.metrics.entity_scores]), fixed_model("mse"))
    assert (logs["val_entity_precision"], logs["val_entity_precision_a"]) == (1 / 2, 1)
    assert "val_entity_precision_b" not in logs


def test_a_ctc_label_in_the_place_of_the_blank_is_named():
    scores = LabellingMetrics(BucketedDataset(WORDS, ["12", "1", "20"], labels=list("012")), [])
    scores.set_model(fixed_model(ksl.losses.CTC()))
    with pytest.raises(ValueError, match=r"Sequence 2 has the label '0'.*blank"):
        scores.on_train_begin()


@pytest.mark.parametrize(
    ("decode", "wanted"), [(None, 1 / 4), (ksl.decoding.ctc_beam_search, 1 / 4), (lambda rows: [[]] * 2, 1)]
)
def test_a_ctc_model_is_decoded_as_one(decode, wanted):
    x, y = np.array([[2, 2, 1, 2], [3, 3, 0, 0]]), np.array([[1, 1, 0], [2, 2, 0]])
    scores = LabellingMetrics((x, y), [ksl.metrics.label_error_rate], decode=decode)
    logs = logs_of(scores, fixed_model(ksl.losses.CTC()))
    assert logs == {"val_label_error_rate": wanted, "val_impossible_rows": 1}


@pytest.mark.parametrize(
    ("data", "metrics", "options", "message"),
    [
        (BucketedDataset(WORDS), [ksl.metrics.entity_f1], {}, "labels for each example"),
        (BucketedDataset(WORDS, [0, 1, 0]), [ksl.metrics.entity_f1], {}, "labels for each example"),
        (BucketedDataset(WORDS, WORDS), [ksl.metrics.entity_f1], {"labels": TAGS}, "its own `labels`"),
        ((WORDS, WORDS), ["f1"], {}, "must list functions"),
        ((WORDS, WORDS), [lambda *_: 0], {}, "name them in a dictionary"),
        ((WORDS, WORDS), [ksl.metrics.entity_f1], {}, "Entity scores need the tags' names"),
    ],
)
def test_bad_input_is_named_before_training(data, metrics, options, message):
    with pytest.raises(ValueError, match=message):
        LabellingMetrics(data, metrics, **options)


def test_label_scores_are_logged():
    scores = LabellingMetrics(BucketedDataset(WORDS, TRUTH, labels=TAGS), [ksl.metrics.label_scores])
    logs = logs_of(scores, fixed_model("mse"))
    assert (logs["val_label_accuracy"], logs["val_label_precision_B-a"]) == (3 / 7, 1 / 4)
    assert logs["val_macro_recall"] == pytest.approx((1 / 3 + 1 / 2 + 1 / 2) / 3)


@pytest.mark.parametrize("decode", [None, functools.partial(ksl.decoding.ctc_beam_search, num_beams=2)])
def test_the_blank_comes_from_the_loss(decode):
    x, y = np.array([[1, 1, 3, 1], [2, 2, 0, 0]]), np.array([[0, 0, -1], [1, 1, 2]])
    scores = LabellingMetrics((x, y), [ksl.metrics.label_error_rate], decode=decode)
    logs = logs_of(scores, fixed_model(ksl.losses.CTC(blank_index=-1)))
    assert logs == {"val_label_error_rate": 1 / 4, "val_impossible_rows": 1}


def test_the_label_0_needs_frames_under_another_blank():
    x, y = np.array([[1, 1, 0], [1, 3, 1]]), np.array([[0, 0], [0, 0]])  # two equal labels need three frames
    logs = logs_of(LabellingMetrics((x, y), []), fixed_model(ksl.losses.CTC(blank_index=-1)))
    assert logs == {"val_impossible_rows": 1}


def test_a_label_or_a_decoder_at_odds_with_the_last_class_as_blank_is_named():
    model = fixed_model(ksl.losses.CTC(blank_index=-1))
    scores = LabellingMetrics(BucketedDataset(WORDS, ["10", "1", "20"], labels=list("012")), [])
    with pytest.raises(ValueError, match=r"Sequence 2 has the label '2'.*blank"):
        logs_of(scores, model)
    data = BucketedDataset(WORDS, ["10", "1", "0"], labels=list("01"))
    with pytest.raises(ValueError, match="Give it `blank_index=-1`"):
        logs_of(LabellingMetrics(data, [], decode=lambda rows: ksl.decoding.ctc_greedy(rows)), model)
