"""The dataset under Keras's own loops."""

import keras
import numpy as np
import pytest

from keras_seqlab.data import Corpus, PretrainingDataset


@pytest.fixture
def data(tokenizer):
    corpus = Corpus.from_texts(["The cat sat. The unbelievable cats sat. The cafe."] * 18)
    return PretrainingDataset(corpus, tokenizer, sequence_length=20, batch_size=4, verbose=False)


class Checksum(keras.Model):
    """A model whose loss is a checksum of its batch, so that the history tells which batches it saw."""

    def __init__(self):
        super().__init__()
        self.idle = self.add_weight(shape=(), initializer="zeros")
        self.compile(optimizer=keras.optimizers.SGD(0.0), jit_compile=False)

    def call(self, x):
        return keras.ops.cast(keras.ops.sum(x["token_ids"] * x["token_ids"]), "float32") + self.idle

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return y_pred


def checksums(data, epochs, steps=None):
    indices = range(steps or len(data))
    return pytest.approx(
        [np.mean([(data.batch(e, i)[0]["token_ids"] ** 2).sum() for i in indices]) for e in epochs]
    )


def fit(model, data, **options):
    return model.fit(data, verbose=0, **options).history["loss"]


def test_fit_draws_each_epoch_in_turn(data):
    model = Checksum()
    assert fit(model, data, epochs=3) == checksums(data, [0, 1, 2])
    assert fit(model, data, epochs=1) == checksums(data, [3])
    assert fit(Checksum(), data, epochs=1) == checksums(data, [4])
    assert data.epoch == 5


def test_a_run_resumes_at_the_epoch_that_is_set(data):
    data.epoch = 7
    assert fit(Checksum(), data, initial_epoch=7, epochs=9) == checksums(data, [7, 8])


def test_a_callback_can_set_the_epoch(data):
    follow = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(data, "epoch", epoch))
    assert fit(Checksum(), data, initial_epoch=4, epochs=6, callbacks=[follow]) == checksums(data, [4, 5])


def test_a_dataset_of_one_batch(data):
    data = data.with_options(batch_size=32)
    assert fit(Checksum(), data, epochs=3) == checksums(data, [0, 1, 2])


def test_short_runs_do_not_replay_their_masks(data):
    model = Checksum()
    for epoch in range(3):
        assert fit(model, data, steps_per_epoch=2, shuffle=False) == checksums(data, [epoch], steps=2)


def test_worker_threads(data):
    # Building a model makes Keras's workers fetch ahead, and it feeds those batches to the first epoch too.
    model = Checksum()
    fit(model, data)
    data.workers = 2
    assert fit(model, data, epochs=2) == checksums(data, [1, 2])


def test_held_out_scores_repeat(data):
    train, held_out = data.split(0.3)
    history = Checksum().fit(train, validation_data=held_out, epochs=2, verbose=0).history
    assert history["loss"] == checksums(train, [0, 1])
    assert history["val_loss"] == checksums(held_out, [0, 0])
