"""Short sequences at the start of a pretraining run."""

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from tests.helpers import SLOW_WHERE_COMPILED, assert_close, quick_on_torch_only

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat"]
TOKENIZER = ksl.data.WordPieceTokenizer([*["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "."], *WORDS])


def dataset(**options):
    rng = np.random.default_rng(0)
    texts = [" ".join(" ".join(rng.choice(WORDS, 7)).capitalize() + "." for _ in range(8)) for _ in range(6)]
    options = {"sequence_length": 40, "batch_size": 2, "mask_rate": 0.3, "verbose": False} | options
    return ksl.data.PretrainingDataset(ksl.data.Corpus.from_texts(texts), TOKENIZER, **options)


def longest(x):
    return max(
        np.bincount(ids[real]).max(initial=0)
        for ids, real in zip(x["example_ids"], x["padding_mask"], strict=True)
    )


@pytest.mark.parametrize(
    "options", [{}, {"packed": True}, {"next_sentence": False}, {"max_predictions": 5}], ids=str
)
def test_all_batches_have_one_shape_and_the_first_ones_short_sequences(options):
    data = dataset(short_first=8, **options)
    batches = [data.batch(*divmod(step, len(data))) for step in range(2 * len(data))]
    assert len(data) == len(dataset(**options)) < 8
    assert (
        len({str(keras.tree.map_structure(lambda part: (part.shape, part.dtype), b)) for b in batches}) == 1
    )
    assert [longest(x) <= 16 for x, _, _ in batches] == [step < 8 for step in range(len(batches))]
    assert all(
        weights["mlm"].sum(axis=1).max() <= options.get("max_predictions", 12) for *_, weights in batches
    )


def test_the_losses_are_those_of_the_same_sequences_unpacked():
    data = dataset(short_first=1, short_sequence_rate=0)
    model = ksl.models.BertPretrainer(ksl.models.BertEncoder(14, 2, 2, 8, 12, architecture="modernbert"))
    model.set_weights([np.random.default_rng(0).normal(0, 0.5, w.shape) for w in model.get_weights()])
    model.compile()
    apart = data.with_options(sequence_length=16, batch_size=4), data.with_options(short_first=0)

    def loss(x, y, weights):
        return model.compute_loss(x, y, model(x), weights)

    for index, unpacked in enumerate(apart):
        assert_close(loss(*data[index]), loss(*unpacked[index]))


def test_the_short_examples_go_through_the_whole_corpus_although_that_takes_more_than_an_epoch():
    data, plain = dataset(short_first=99), dataset(sequence_length=16, batch_size=4)
    assert len(plain) > len(data)
    for step in range(len(plain)):
        found, wanted = data.batch(*divmod(step, len(data)))[0], plain.batch(0, step)[0]
        np.testing.assert_array_equal(*(x["token_ids"][x["padding_mask"]] for x in (found, wanted)))


class CountsLong(keras.Model):
    """Its loss is 1 for a batch with a long sequence."""

    def __init__(self):
        super().__init__()
        self.idle = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        first = keras.ops.logical_and(keras.ops.equal(x["example_ids"], 0), x["padding_mask"])
        return keras.ops.cast(keras.ops.max(keras.ops.sum(keras.ops.cast(first, "int32"), 1)) > 16, "float32")

    def compute_loss(self, x, y, y_pred, sample_weight, training=True):
        return y_pred + 0 * self.idle


@pytest.mark.parametrize("shuffle", [True, pytest.param(False, marks=SLOW_WHERE_COMPILED)])
def test_fit_gets_the_short_ones_first_in_any_order(shuffle):
    data, model, means = dataset(short_first=9, short_sequence_rate=0), CountsLong(), []
    model.compile("sgd")
    record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: means.append(logs["loss"]))
    model.fit(data, epochs=2, shuffle=shuffle, verbose=0, callbacks=[record])
    assert len(data) == 6
    assert_close(np.array(means), np.r_[np.zeros(9), 1 / 4, 2 / 5, 3 / 6])


def test_epochs_of_a_few_steps_do_not_end_the_short_part_early():
    data, model = dataset(short_first=18, short_sequence_rate=0, batch_size=1), CountsLong()
    model.compile("sgd")
    losses = model.fit(data, epochs=8, steps_per_epoch=3, verbose=0).history["loss"]
    assert losses == [0] * 6 + [1] * 2


def counting():
    model = CountsLong()
    model.compile("sgd")
    return model


def test_only_a_models_own_training_counts():
    data = dataset(short_first=12, short_sequence_rate=0)
    for model in (counting(), counting()):
        assert model.evaluate(data, verbose=0) == 1
        history = model.fit(data, epochs=3, validation_data=data, verbose=0).history
        assert (history["loss"], history["val_loss"]) == ([0, 0, 1], [1, 1, 1])


@quick_on_torch_only
@pytest.mark.parametrize("shares_a_history", [False, True])
def test_steps_on_another_dataset_count_too(shares_a_history):
    data, model = dataset(short_first=9, short_sequence_rate=0), counting()
    options = {"callbacks": [keras.callbacks.History()] * shares_a_history, "verbose": 0}
    model.fit(data, **options)
    model.fit(dataset(short_first=1), **options)
    assert model.fit(data, **options).history["loss"][-1] == 1  # steps 12 to 17


@pytest.mark.parametrize("resumes", [False, pytest.param(True, marks=SLOW_WHERE_COMPILED)])
def test_a_later_fit_goes_on_counting(tmp_path, resumes):
    data, model = dataset(short_first=9, short_sequence_rate=0, batch_size=1), counting()
    options = {"steps_per_epoch": 3, "verbose": 0}
    assert model.fit(data, epochs=2, **options).history["loss"] == [0, 0]
    data.epoch = 2
    callbacks = [ksl.callbacks.Resume(tmp_path, data, every=1)] * resumes
    assert model.fit(data, epochs=2, callbacks=callbacks, **options).history["loss"] == [0, 1]


@pytest.mark.parametrize("stop", [pytest.param(stop, marks=SLOW_WHERE_COMPILED) for stop in (1, 4)])
def test_a_resumed_run_turns_long_at_the_same_step(tmp_path, stop):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = int(self.model.optimizer.iterations.numpy()) == 7 + stop

    for others in ([Stop()], []):
        data = dataset(short_first=9, short_sequence_rate=0)
        callbacks = [*others, ksl.callbacks.Resume(tmp_path, data, every=1)]
        history = counting().fit(data, epochs=3, callbacks=callbacks, verbose=0).history
    assert history["loss"] == [0, 0.5, 1]


def test_held_out_text_and_short_rows_stay_as_they_are():
    data = dataset(short_first=5)
    assert "example_ids" in data.split(0.4)[0][0][0]
    for other in (data.split(0.4)[1], data.with_options(sequence_length=24)):
        np.testing.assert_equal(other[0], other.with_options(short_first=0)[0])


def test_bad_values_are_named():
    with pytest.raises((ValueError, TypeError), match="`short_first`"):
        dataset(short_first=0.5)
    with pytest.raises(ValueError, match="Leave out `use_multiprocessing`"):
        dataset(short_first=5, workers=2, use_multiprocessing=True)
