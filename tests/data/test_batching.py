import itertools
import pickle

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from keras_seqlab.data import BucketedDataset
from tests.helpers import assert_close, randomize

STEPS = [3, 1, 7, 2, 2, 12, 3, 1, 6, 3, 11]
ROWS = [[index + 1] * steps for index, steps in enumerate(STEPS)]  # each row holds its own number


def served(data):
    """The rows' numbers in each batch."""
    return [keras.tree.flatten(data[index][0])[0][:, 0].tolist() for index in range(len(data))]


def embedding(*more, mask_zero=True):
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), keras.layers.Embedding(12, 3, mask_zero=mask_zero), *more]
    )
    return model, randomize(model)[0]


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_holds_every_row_once_with_its_target_and_weight(shuffle):
    y, weights = [[-value for value in row] for row in ROWS], [row[0] / 2 for row in ROWS]
    data = BucketedDataset(ROWS, y, weights, batch_size=3, lengths=[3, 8, 12], shuffle=shuffle)
    found = []
    for x, targets, weight in data:
        assert x.shape[1] in (3, 8, 12)
        assert (x.dtype, targets.dtype, weight.dtype) == ("int32", "int32", "float32")
        np.testing.assert_array_equal(targets, -x)
        np.testing.assert_array_equal(weight, x[:, 0] / 2)
        found += [np.trim_zeros(row, "b").tolist() for row in x]
    assert sorted(found) == ROWS
    assert sorted(map(len, served(data))) == [2, 3, 3, 3]


def test_class_weights_multiply_the_weights_of_sequences_and_of_steps():
    rows, options = [[1, 2, 1], [2, 1]], {"class_weight": {2: 10}, "shuffle": False}
    assert BucketedDataset(rows, rows, [2, 3], **options)[0][2].tolist() == [[2, 20, 2], [30, 3, 0]]
    weights = [[1, 2, 3], [4, 5]]
    assert BucketedDataset(rows, rows, weights, **options)[0][2].tolist() == [[1, 20, 3], [40, 5, 0]]


@pytest.mark.parametrize("count", [1, 2, 3, 20])
def test_the_chosen_lengths_pad_least(count):
    def cost(lengths):
        return sum(min(length for length in lengths if length >= steps) for steps in STEPS)

    chosen = BucketedDataset(ROWS, lengths=count).lengths
    rivals = itertools.combinations(range(1, 12), min(count, 12) - 1)
    assert len(chosen) <= count
    assert cost(chosen) == min(cost([*shorter, 12]) for shorter in rivals)


def test_seed_and_epoch_fix_the_batches():
    def batches(seed, epoch):
        data = BucketedDataset(ROWS, ROWS, batch_size=2, lengths=2, seed=seed)
        data.epoch = epoch
        return served(pickle.loads(pickle.dumps(data)))

    assert batches(0, 1) == batches(0, 1)
    assert batches(0, 0) != batches(0, 1) != batches(1, 1)


@pytest.mark.parametrize("y", [[1, 0, 1], ["lost card", "fee", "lost card"]])
def test_dictionary_inputs_with_one_label_a_row(y):
    x = {
        "token_ids": [[5, 6, 7], [8], [9, 4]],
        "padding_mask": [[True] * 3, [True], [True] * 2],
        "topic": np.ones((3, 9)),
    }
    data = BucketedDataset(x, y, labels=None if y[0] == 1 else ["fee", "lost card"], shuffle=False)
    batch, labels = data[0]
    assert data.lengths == (1, 2, 3)
    assert batch["token_ids"].tolist() == [[5, 6, 7], [8, 0, 0], [9, 4, 0]]
    np.testing.assert_array_equal(batch["padding_mask"], batch["token_ids"] != 0, strict=True)
    assert batch["topic"].shape == (3, 9)
    assert labels.tolist() == [1, 0, 1]


def test_targets_of_their_own_length_keep_one_shape_a_bucket():
    frames = [np.ones((steps, 2)) for steps in (4, 4, 4, 0, 9, 9)]
    data = BucketedDataset(
        frames, ["a", "ab", "b", "", "aab", "b"], labels=["-", "a", "b"], batch_size=2, lengths=2
    )
    assert {(x.shape, y.shape) for x, y in data} == {((2, 4, 2), (2, 2)), ((2, 9, 2), (2, 3))}
    assert [1, 1, 2] in [row.tolist() for _, y in data for row in y]


def test_fit_meets_every_length_and_new_batches_each_epoch():
    """TensorFlow fails here unless the first two batches show that both axes vary."""
    drawn = set()

    def note(x, rng):
        drawn.add((tuple(x[:, 0]), rng.random()))
        return x

    data = BucketedDataset(
        ROWS, [[0] * steps for steps in STEPS], batch_size=3, lengths=[3, 12], augment=note
    )
    model, table = embedding()
    model.compile(keras.optimizers.SGD(0.0), ksl.losses.TokenCrossentropy(reduction="sum"))
    losses = model.fit(data, epochs=2, verbose=0).history["loss"]
    assert data.epoch == 2
    assert len(drawn) == 2 * len(data)
    assert np.isfinite(losses).all()
    # The model that was just trained serves for predictions, too.
    assert_close(data.predict(model), [table[row] for row in ROWS])


@pytest.mark.parametrize("mask_zero", [True, False])
def test_predictions_come_in_order_without_padding(mask_zero):
    model, table = embedding(mask_zero=mask_zero)
    rows = [*ROWS, []]
    data = BucketedDataset(
        rows, labels=["a", "b", "c"], batch_size=6, lengths=2, augment=lambda x, rng: 0 * x
    )
    assert_close(data.predict(model), [table[row] for row in rows])
    wanted = [["abc"[table[word].argmax()] for word in row] for row in rows]
    assert data.predict(model, decode=ksl.decoding.argmax) == wanted

    table = randomize(model, seed=5)[0]
    assert_close(data.predict(model), [table[row] for row in rows])
    with pytest.raises(TypeError, match="must give label ids"):
        data.predict(model, decode=list)
    with pytest.raises(ValueError, match="predicts id 3, but `labels` has only 3"):
        data.predict(model, decode=lambda outputs: [[3]] * len(outputs))


def test_predictions_of_one_vector_a_row():
    model, table = embedding(keras.layers.GlobalAveragePooling1D())
    data = BucketedDataset(ROWS, labels=["a", "b", "c"], lengths=1)
    assert_close(data.predict(model), [table[row[0]] for row in ROWS])
    found = data.predict(model, decode=lambda outputs: np.argmax(outputs, axis=1))
    assert found == ["abc"[table[row[0]].argmax()] for row in ROWS]


def test_predictions_follow_the_mask_of_a_model_that_shortens_rows():
    model, _ = embedding(ksl.layers.Subsample(2))
    outputs = BucketedDataset(ROWS, lengths=1).predict(model)
    assert [len(row) for row in outputs] == [-(-steps // 2) for steps in STEPS]

    unmasked, _ = embedding(keras.layers.MaxPooling1D(2), mask_zero=False)
    with pytest.raises(ValueError, match="turns 12 steps into 6 and gives them no mask"):
        BucketedDataset(ROWS, lengths=1).predict(unmasked)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([],), {}, "`x` is empty"),
        (([1, 2],), {}, "each of its items is one number"),
        (([["a"]],), {}, r"`x\[0\]` must hold numbers.*Vocabulary"),
        (([[[1, 2], [3]]],), {}, r"steps of `x\[0\]` differ"),
        (([np.ones((2, 3)), np.ones((2, 4))],), {}, r"`x\[1\]` has the shape \(2, 4\)"),
        (([[1], [2**32 + 5]],), {}, r"`x\[1\]` holds 4294967301"),
        (([[1], [2]], [0]), {}, "same number of sequences"),
        (([[1]], None, [1.0]), {}, "there is no `y`"),
        (([[1], [1, 2, 3]],), {"lengths": [2]}, "Sequence 1 has 3 steps"),
        (([[1]],), {"batch_size": 0}, "`batch_size`"),
        (([[1], [2]], [["a"], ["z"]]), {"labels": ["a"]}, r"`y\[1\]` holds 'z'"),
        (([[1], [2]], ["fee", "fie"]), {"labels": ["fee"]}, r"`y\[1\]` holds 'fie'"),
        (([[1]], [0]), {"labels": ["fee"]}, r"`y\[0\]` holds 0"),
        (([[1]],), {"labels": ["a", "a"]}, "each name once"),
        (([[1]],), {"lengths": 0}, "`lengths`"),
        (([[1]],), {"class_weight": {0: 2}}, "there is no `y`"),
        (([[1]], ["a"]), {"labels": ["a"], "class_weight": {"b": 2}}, "the key 'b'"),
        (([[1]], [1]), {"class_weight": {-1: 2}}, "the key -1"),
        (([[1]], [1]), {"class_weight": {1: -2}}, "0 or more"),
        (([[1]], [[0.5]]), {"class_weight": {0: 2}}, "a label for each sequence or step"),
        (([[1, 1]], [[0, 0]], [[1]]), {"class_weight": {0: 2}}, "one for each target"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BucketedDataset(*arguments, **options)
