"""A `BucketedDataset` under `fit`, `evaluate` and `predict`: its order, and the checks of its targets."""

import warnings

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from keras_seqlab.data import BucketedDataset
from tests.data.test_batching import ROWS, embedding, served
from tests.helpers import BACKEND, assert_close

SPARSE = keras.losses.SparseCategoricalCrossentropy


def evaluate(data, loss, *more, **options):
    model, _ = embedding(*more, **options)
    model.compile("sgd", loss, run_eagerly=BACKEND == "tensorflow")
    return model.evaluate(data, verbose=0)


@pytest.mark.parametrize("options", [{}, {"y": ROWS, "shuffle": False}])
def test_rows_keep_the_order_given(options):
    data = BucketedDataset(ROWS, batch_size=4, **options)
    assert served(data) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11]]


class SumsItsInputs(keras.Model):
    """It trains without targets, as a model with `add_loss` does."""

    def __init__(self):
        super().__init__()
        self.idle = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        first = keras.ops.cast(x[:, 0], "float32")
        self.add_loss(keras.ops.sum(first) ** 2 + 0 * self.idle)
        return first


@pytest.mark.filterwarnings("ignore:`predict` returns")
@pytest.mark.parametrize("shuffle", [True, False])
def test_fit_shuffles_sequences_without_targets(shuffle):
    rows = [[index] * (1 + index % 2) for index in range(1, 17)]
    data, model = BucketedDataset(rows, batch_size=4, shuffle=shuffle), SumsItsInputs()
    with_targets = BucketedDataset(rows, np.zeros(16), batch_size=4, shuffle=shuffle)
    model.compile("sgd")
    losses = model.fit(data, epochs=3, verbose=0).history["loss"]
    for epoch, loss in enumerate(losses):
        with_targets.epoch = epoch
        assert_close(loss, np.mean([x[:, 0].sum() ** 2 for x, _ in with_targets]))
    assert (len(set(losses)) > 1) == shuffle
    assert model.predict(data, verbose=0).tolist() == list(range(1, 17))


def test_ordered_batches_may_agree_at_first_and_then_differ_on_any_axis():
    shapes = [(4, 2)] * 4 + [(3, 1), (2, 1), (5, 3)]
    x = [np.full(shape, index + 1) for index, shape in enumerate(shapes)]
    data = BucketedDataset(x, np.zeros(7), batch_size=2, shuffle=False)
    assert [batch.shape for batch, _ in data] == [(2, 4, 2), (2, 4, 2), (2, 3, 1), (1, 5, 3)]
    inputs = keras.Input((None, None))
    total = keras.ops.sum(inputs, axis=(1, 2))[:, None]
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(total))
    model.compile(keras.optimizers.SGD(0.0), "mae")
    sums = np.array([row.sum() for row in x])
    assert_close(model.fit(data, verbose=0).history["loss"][0], np.mean(sums))
    assert_close(model.predict(data, verbose=0)[:, 0], sums)


@pytest.mark.parametrize("workers", [1, 2])
def test_predict_serves_a_shuffled_dataset_in_order_and_leaves_it_as_it_was(workers):
    model, table = embedding()
    data = BucketedDataset(ROWS, ROWS, batch_size=4, augment=lambda x, rng: x // 2, workers=workers)
    before = served(data)
    with pytest.warns(UserWarning, match="order given.*shuffle=False"):
        outputs = model.predict(data, verbose=0)
    assert_close(outputs, table[keras.utils.pad_sequences(ROWS, padding="post")])
    assert (data.epoch, served(data)) == (0, before)


@pytest.mark.filterwarnings("ignore:`predict` returns")
def test_a_failed_predict_leaves_the_dataset_as_it_was():
    data = BucketedDataset(ROWS, ROWS, batch_size=4)
    before = served(data)
    fail = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda batch, logs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        embedding()[0].predict(data, verbose=0, callbacks=[fail])
    assert served(data) == before


@pytest.mark.parametrize(
    ("y", "options", "loss", "message"),
    [
        (["102", "1"], {"labels": list("012")}, ksl.losses.CTC(), "label '0'.*blank"),
        (["01", "11"], {"labels": list("012")}, keras.losses.CTC(), "label '0'.*blank"),
        ([[1, 0], [1]], {}, ksl.losses.CTC(), "label 0.*blank"),
        ([[1, 2], [0]], {"label_padding": -1}, ksl.losses.CTC(blank_index=-1), "label 2.*blank"),
        ([[1, 0], [0]], {}, ksl.losses.CTC(blank_index=-1), "label_padding=-1"),
        ([[1, 1], [1]], {"label_padding": -1}, keras.losses.CTC(), "label_padding=0"),
        ([[1, 1, 1], [1, 1]], {}, ksl.losses.TokenCrossentropy(), r"`y\[1\]` has 2 targets.* 3 steps"),
        ([[1, 1, 1], [1, 1]], {}, SPARSE(True, ignore_class=-1), r"`y\[1\]` has 2 targets"),
        ([np.ones((2, 3)), np.ones((3, 3))], {}, "mse", r"`y\[0\]` has 2 targets"),
        ([[1] * 3] * 2, {"sample_weight": [[1] * 3, [1] * 2]}, SPARSE(True), "2 weights for 3 targets"),
    ],
)
def test_targets_that_the_loss_would_misread_are_refused(y, options, loss, message):
    with pytest.raises(ValueError, match=message):
        evaluate(BucketedDataset([[1, 2, 3], [4, 5, 6]], y, **options), loss)


def test_too_many_targets_are_refused_in_fit():
    model, _ = embedding()
    model.compile("sgd", SPARSE(True))
    with pytest.raises(ValueError, match=r"`y\[1\]` has 3 targets.* 2 steps"):
        model.fit(BucketedDataset([[1, 2, 3], [4, 5]], [[1, 1, 1], [1, 1, 2]]), verbose=0)


def test_a_model_that_subsamples_sets_the_number_of_targets():
    x, loss = [[1] * 5, [2] * 3, [3] * 2], ksl.losses.TokenCrossentropy()

    def scored(*counts):
        y = [[1] * count for count in counts]
        table = keras.layers.Embedding(4, 3, embeddings_initializer="zeros", mask_zero=True)
        model = keras.Sequential([table, ksl.layers.Subsample(2)])  # not built, as `fit` often finds it
        model.compile("sgd", loss)
        return model.fit(BucketedDataset(x, y, lengths=1), verbose=0).history["loss"][0]

    assert_close(scored(3, 2, 1), np.log(6))  # two steps' three features, side by side
    for counts in ((3, 1, 1), (3, 2, 2)):
        with pytest.raises(ValueError, match="needs a target for each"):
            scored(*counts)


def test_targets_of_other_lengths_that_are_right():
    _, table = embedding()
    logs = table - np.log(np.exp(table).sum(axis=1, keepdims=True))
    loss, expected = ksl.losses.TokenCrossentropy, -np.mean(logs[[1, 2, 3, 4], [1, 2, 0, 1]])
    y = [[1, 2, 0], [1]]
    assert_close(evaluate(BucketedDataset([[1, 2, 3], [4, 0, 0]], y), loss()), expected)
    ignoring = BucketedDataset([[1, 2, 3], [4, 5, 6]], y, label_padding=-1)
    assert_close(evaluate(ignoring, loss(ignore_class=-1)), expected)
    vectors = BucketedDataset([[1, 1, 1], [2]], np.zeros((2, 3)))
    assert_close(evaluate(vectors, "mse", keras.layers.GlobalAveragePooling1D()), np.mean(table[1:3] ** 2))


def test_a_zero_before_a_label_in_a_padded_array_is_told_and_taken_as_padding():
    x, loss = [[1, 2, 3], [4, 5, 6]], ksl.losses.CTC()
    with pytest.warns(UserWarning, match="label 0.*blank"):
        found = evaluate(BucketedDataset(x, [[0, 1], [1, 2]]), loss)
    assert_close(found, evaluate(BucketedDataset(x, [[1], [1, 2]]), loss))


def test_names_that_may_be_padded_with_the_blank_are_told():
    with pytest.warns(UserWarning, match="label '_'.*blank"):
        evaluate(BucketedDataset([[1, 2, 3]] * 2, ["a_", "ab"], labels=list("_ab")), ksl.losses.CTC())


def test_targets_may_be_padded_already():
    x, loss = [[1, 2, 3], [1]], ksl.losses.TokenCrossentropy()
    padded, plain = (BucketedDataset(x, y, lengths=1) for y in ([[1, 1, 1], [1, 0, 0]], [[1, 1, 1], [1]]))
    assert_close(evaluate(padded, loss), evaluate(plain, loss))


def test_a_missing_target_is_told_under_a_loss_of_the_user():
    with pytest.warns(UserWarning, match=r"`y\[1\]` has 2 targets"):
        evaluate(BucketedDataset([[1, 2, 3]] * 2, [[1, 1, 1], [1, 1]]), lambda y, p: SPARSE(True).call(y, p))


def test_ctc_with_the_blank_last_keeps_label_zero():
    _, table = embedding()
    p = np.exp(table) / np.exp(table).sum(axis=1, keepdims=True)
    data = BucketedDataset([[1, 2], [3]], ["10", "0"], labels=list("01"), label_padding=-1)
    expected = -np.log([p[1, 1] * p[2, 0], p[3, 0]]).mean()
    assert_close(evaluate(data, ksl.losses.CTC(blank_index=-1)), expected)


def test_class_weights_become_sample_weights():
    options = {"labels": ["a", "b", "c"], "class_weight": {"b": 5, 2: 0.5}, "shuffle": False}
    x = [[1, 2, 3], [4]]
    assert BucketedDataset(x, ["b", "a"], **options)[0][2].tolist() == [5, 1]
    assert BucketedDataset(x, ["abc", "b"], [2, 3], **options)[0][2].tolist() == [[2, 10, 1], [15, 0, 0]]
    assert BucketedDataset(x, ["abc", "b"], [[1, 0, 4], [1]], **options)[0][2].tolist() == [
        [1, 0, 2],
        [5, 0, 0],
    ]


def test_the_class_weight_of_fit_is_for_one_class_a_row():
    model, _ = embedding()
    model.compile("sgd", SPARSE(True))
    with pytest.raises(ValueError, match="pass `class_weight` to the dataset"):
        model.fit(BucketedDataset([[1, 2], [3, 4]], [[1, 2], [0, 1]]), class_weight={1: 5}, verbose=0)

    model, table = embedding(keras.layers.GlobalAveragePooling1D())
    model.compile(keras.optimizers.SGD(0.0), SPARSE(True))
    data = BucketedDataset([[1], [2, 2]], ["1", "0"], labels=["1", "0"])
    with pytest.raises(ValueError, match="pass `class_weight` to the dataset"):
        model.fit(data, class_weight={"1": 5}, verbose=0)
    losses = np.log(np.exp(table[1:3]).sum(axis=1)) - table[[1, 2], [0, 1]]
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = model.fit(data, class_weight={1: 5}, verbose=0).history["loss"][0]
    assert_close(found, np.mean(losses * [1, 5]))


def test_ragged_tensors_give_rows_without_filler():
    rows = [[1, 2, 3], [4]]
    if BACKEND == "tensorflow":
        import tensorflow as tf

        ragged = tf.ragged.constant(rows)
    elif BACKEND == "torch":
        import torch

        ragged = torch.nested.nested_tensor([*map(torch.tensor, rows)], layout=torch.jagged)
    else:
        ragged = np.array([*map(np.array, rows)], object)
    data = BucketedDataset(ragged, ragged, batch_size=1, label_padding=-1, shuffle=False)
    assert [(x.tolist(), y.tolist()) for x, y in data] == [([row], [row]) for row in rows]
