"""Resuming within one process. `tests/scaling` kills real ones."""

import errno
import json
import os
import shutil
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from keras_seqlab.callbacks import Resume
from tests.helpers import BACKEND

EPOCHS, BATCHES = 3, 4


class CrashError(Exception):
    pass


class Crash(keras.callbacks.Callback):
    """Raises after the step with these numbers."""

    def __init__(self, epoch, batch):
        super().__init__()
        self.place = epoch, batch

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        assert "loss" in logs
        if (self.epoch, batch) == self.place:
            raise CrashError


def dataset(rows=4 * BATCHES, shift=0.0, **options):
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(3, 2)) + shift for _ in range(rows)]
    options = {"batch_size": 4, "augment": lambda x, rng: x + rng.random(dtype="float32")} | options
    return ksl.data.BucketedDataset(x, [row.sum(keepdims=True)[0] for row in x], **options)


def network(units=3, rate=0.5, optimizer=None, metrics=("mae",), **options):
    """Not built, as `fit` often finds it. On PyTorch this dropout draws from the global generator."""
    layers = keras.layers
    model = keras.Sequential([layers.Flatten(), layers.Dense(units), layers.Dropout(rate), layers.Dense(1)])
    schedule = keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.9)
    model.compile(optimizer or keras.optimizers.SGD(schedule, 0.5), "mse", metrics=list(metrics), **options)
    return model


def run(folder, *callbacks, make=network, data=dataset, seed=0, every=3, **options):
    """What a script does from its first line."""
    keras.utils.set_random_seed(seed)
    model, rows = make(), data()
    callbacks = [*callbacks, Resume(folder, rows, every=every)] if folder else list(callbacks)
    model.fit(
        rows, **{"epochs": EPOCHS, "verbose": 0, "shuffle": bool(folder)} | options, callbacks=callbacks
    )
    return model, rows


def crash(folder, epoch, batch, *callbacks, **options):
    with pytest.raises(CrashError):
        run(folder, Crash(epoch, batch), *callbacks, **options)


def assert_same(model, expected):
    for got, wanted in zip(*([*m.variables, *m.optimizer.variables] for m in (model, expected)), strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())
    assert np.isfinite(model.history.history["loss"]).all()
    assert model.history.epoch == expected.history.epoch
    assert model.history.history == expected.history.history


def record(folder):
    with np.load(folder / "checkpoint.npz") as archive:
        return json.loads(archive["record"].tobytes())


@pytest.fixture(scope="module")
def unbroken():
    """Plain `fit(shuffle=False)`, without the callback."""
    return run(None)[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The checkpoint before step 2 of epoch 1."""
    folder = tmp_path_factory.mktemp("saved")
    crash(folder, 1, 3)
    return (folder / "checkpoint.npz").read_bytes()


@pytest.fixture
def folder(tmp_path, saved):
    (tmp_path / "checkpoint.npz").write_bytes(saved)
    return tmp_path


def test_a_run_goes_on_in_mid_epoch_and_then_stays_finished(folder, unbroken, capsys):
    epochs = []
    watch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epochs.append(epoch))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model, data = run(folder, watch, seed=1)  # another seed: nothing may come from the fresh start
    assert_same(model, unbroken)
    assert (epochs, data.epoch) == ([1, 2], EPOCHS)
    assert "epoch 2, after step 2" in capsys.readouterr().out

    written = (folder / "checkpoint.npz").read_bytes()
    model, data = run(folder, watch, seed=2)
    assert_same(model, unbroken)
    assert (epochs, data.epoch) == ([1, 2], EPOCHS)
    assert "is finished" in capsys.readouterr().out
    assert (folder / "checkpoint.npz").read_bytes() == written

    # Neither the model nor the data is left under the callback's control.
    assert model.fit(data, epochs=1, verbose=0).epoch == [0]
    assert int(model.optimizer.iterations.numpy()) == (EPOCHS + 1) * BATCHES


def test_a_full_disk_leaves_the_last_checkpoint(folder, saved, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*earlier checkpoint there is intact") as caught:
        run(folder)
    assert caught.value.errno == errno.ENOSPC
    assert [path.name for path in folder.iterdir()] == ["checkpoint.npz"]
    assert (folder / "checkpoint.npz").read_bytes() == saved


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"make": lambda: network(units=4)}, r"another model: .*units was 3 and is now 4"),
        ({"make": lambda: network(rate=0.1)}, r"another model: .*rate was 0.5 and is now 0.1"),
        ({"make": lambda: network(optimizer="rmsprop")}, "another optimizer: .*'SGD' and is now 'RMSprop'"),
        ({"data": lambda: dataset(seed=1)}, "another dataset: seed was 0 and is now 1"),
        ({"data": lambda: dataset(shift=0.1)}, "another dataset: digest of the rows"),
        ({"steps_per_epoch": 2}, "steps_per_epoch was 4 and is now 2"),
    ],
)
def test_another_runs_checkpoint_is_named(folder, saved, changes, message):
    with pytest.raises(ValueError, match=message):
        run(folder, **changes)
    assert (folder / "checkpoint.npz").read_bytes() == saved


@pytest.mark.parametrize("damage", ["empty", "cut off", "one bit", "version"])
def test_a_bad_file_is_named(folder, saved, damage):
    path, message = folder / "checkpoint.npz", r"checkpoint\.npz' is damaged"
    if damage == "version":
        text = json.dumps(record(folder) | {"format_version": 99})
        np.savez(path, record=np.frombuffer(text.encode(), np.uint8))
        message = "format version 99"
    else:
        with np.load(path) as archive:
            at = saved.index(archive["weights/0"].tobytes())
        flipped = saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :]
        path.write_bytes({"empty": b"", "cut off": saved[:at], "one bit": flipped}[damage])
    with pytest.raises(ValueError, match=message):
        run(folder)


def test_what_cannot_be_repeated_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"BucketedDataset.*ndarray"):
        Resume(tmp_path, np.ones(3))
    with pytest.raises(ValueError, match="every=0"):
        Resume(tmp_path, dataset(), every=0)
    with pytest.raises(ValueError, match="mounted file system"):
        Resume("store://bucket/run", dataset())
    with pytest.raises(ValueError, match="workers=2"):
        run(tmp_path, data=lambda: dataset(workers=2))
    with pytest.raises(ValueError, match=r"divide the 4 batches.*Received: 3"):
        run(tmp_path, steps_per_epoch=3)
    with pytest.raises(ValueError, match="not reading the dataset"):
        network().fit(dataset(), callbacks=[Resume(tmp_path, dataset())], verbose=0)
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        run(tmp_path / "file")


def test_other_text_is_another_dataset_and_a_cache_is_not(tmp_path):
    tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] a b".split())  # noqa: SIM905

    def identity(text, **options):
        corpus = ksl.data.Corpus.from_texts([text])
        data = ksl.data.PretrainingDataset(corpus, tokenizer, next_sentence=False, verbose=False, **options)
        return data._identity()

    assert identity("a b b") == identity("a b b", cache=tmp_path) == identity("a b b", cache=tmp_path)
    for other in (identity("b a b"), identity("a b b", seed=1), identity("a b b", mask_rate=0.2)):
        assert other != identity("a b b")


def halve_the_rate():
    return keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)


def stateful():
    inputs = keras.Input(batch_shape=(4, 3, 2))
    lstm = ksl.layers.LSTM(2, stateful=True, dropout=0.2, recurrent_dropout=0.2)
    outputs = keras.layers.Dense(1)(keras.layers.BatchNormalization()(lstm(inputs)))
    model = keras.Model(inputs, outputs)
    model.compile("adam", "mse")
    return model


def mixed():
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_float16")
    try:
        return network()
    finally:
        keras.config.set_dtype_policy(policy)


SGD = keras.optimizers.SGD
VARIANTS = {
    "validation": ({"validation_data": dataset(8, shuffle=False, augment=None)}, list),
    "accumulation": ({"make": lambda: network(optimizer=SGD(0.01, gradient_accumulation_steps=5))}, list),
    "average": ({"make": lambda: network(optimizer=SGD(0.01, use_ema=True, ema_momentum=0.5))}, list),
    "loss scale": ({"make": mixed}, list),
    "two steps at once": ({"make": lambda: network(steps_per_execution=2)}, list),
    "rate callback": ({"make": lambda: network(optimizer="sgd")}, lambda: [halve_the_rate()]),
    "stateful": ({"make": stateful}, lambda: [ksl.callbacks.ResetStates(every=2)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_crashes_in_and_between_epochs_change_nothing(tmp_path, name):
    options, callbacks = VARIANTS[name]
    for epoch, batch in [(0, 3), (1, 1), (2, 1)]:  # the checkpoints are in, at the start of, and in an epoch
        crash(tmp_path, epoch, batch, *callbacks(), every=4 if epoch == 1 else 3, **options)
    expected, _ = run(None, *callbacks(), **options)
    assert_same(run(tmp_path, *callbacks(), **options)[0], expected)
    assert_same(run(tmp_path, *callbacks(), **options)[0], expected)


@pytest.mark.slow
def test_short_epochs_walk_through_the_data(tmp_path, unbroken):
    options = {"steps_per_epoch": 2, "epochs": 2 * EPOCHS}
    crash(tmp_path, 1, 1, **options)
    model, data = run(tmp_path, **options)
    assert (model.history.epoch, data.epoch) == (list(range(2 * EPOCHS)), EPOCHS)
    assert np.isfinite(model.history.history["loss"]).all()
    if BACKEND != "torch":  # there short epochs draw other dropout than whole ones
        np.testing.assert_equal(model.get_weights(), unbroken.get_weights())
    np.testing.assert_equal(model.get_weights(), run(tmp_path / "whole", **options)[0].get_weights())


@pytest.mark.slow
def test_more_epochs_go_on_from_a_finished_run(tmp_path):
    options = {"make": lambda: network(optimizer="sgd")}
    run(tmp_path, halve_the_rate(), epochs=1, **options)
    assert_same(run(tmp_path, halve_the_rate(), **options)[0], run(None, halve_the_rate(), **options)[0])


@pytest.mark.slow
def test_the_same_objects_go_on_after_an_interruption(tmp_path, unbroken):
    model, data = network(), dataset()
    resume = Resume(tmp_path, data, every=3)
    with pytest.raises(CrashError):
        model.fit(data, epochs=EPOCHS, callbacks=[Crash(1, 3), resume], verbose=0)
    model.fit(data, epochs=EPOCHS, callbacks=[resume], verbose=0)
    assert_same(model, unbroken)


@pytest.mark.slow
def test_early_stopping_ends_the_run_with_its_best_weights(tmp_path):
    def stop():
        return keras.callbacks.EarlyStopping("loss", min_delta=1e3, patience=1, restore_best_weights=True)

    first, _ = run(tmp_path, stop())
    assert first.history.epoch == [0, 1]
    np.testing.assert_equal(first.get_weights(), run(None, epochs=1)[0].get_weights())
    assert_same(run(tmp_path, stop())[0], first)


@pytest.mark.slow
@pytest.mark.parametrize("last", [1, BATCHES - 1])
def test_a_stop_after_a_step_is_a_pause(tmp_path, unbroken, last):
    class TimeLimit(Crash):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = (self.epoch, batch) == self.place

    run(tmp_path, TimeLimit(1, last))
    assert_same(run(tmp_path)[0], unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("in_optimizer", [False, True])
def test_nan_never_replaces_a_checkpoint(folder, saved, in_optimizer):
    class Spoil(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            variable = (self.model.optimizer if in_optimizer else self.model).variables[-1]
            variable.assign(variable.numpy() * np.nan)

    with pytest.warns(UserWarning, match="hold NaN"):
        run(folder, Spoil(), epochs=2, every=100)
    assert (folder / "checkpoint.npz").read_bytes() == saved


@pytest.mark.slow
def test_a_new_schedule_or_metric_is_named_and_the_run_goes_on(folder):
    def make():
        schedule = keras.optimizers.schedules.ExponentialDecay(0.01, 2, 0.9)
        return network(optimizer=SGD(schedule, 0.5), metrics=())

    with pytest.warns(UserWarning, match="continues with a change") as caught:
        model, _ = run(folder, make=make)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "learning_rate.decay_steps was 1 and is now 2" in messages
    assert "change of metrics" in messages
    assert int(model.optimizer.iterations.numpy()) == EPOCHS * BATCHES


def rows_of_several_lengths(folder, *callbacks):
    """Two epochs of three steps, whose result depends on the order. The rows come unsorted."""
    x = [np.full((steps, 1), steps / 4) for steps in (4, 1, 2, 4, 4, 1)]
    data = ksl.data.BucketedDataset(x, [row**2 for row in x], batch_size=2, shuffle=False)
    model = keras.Sequential([keras.Input((None, 1)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.3), "mse")
    model.fit(data, epochs=2, verbose=0, callbacks=[*callbacks, Resume(folder, data, every=1)])
    return [weight.item() for weight in model.get_weights()], data


@pytest.mark.filterwarnings("ignore:.*change of backend")
def test_an_unshuffled_run_of_the_first_release_keeps_its_order_through_later_saves(tmp_path):
    """Release 0.1.0 wrote the file before the second step, and gave these weights when it ran unbroken."""
    unbroken = pytest.approx([1.0655851364135742, -0.09727327525615692], abs=1e-5)
    shutil.copy(Path(__file__).with_name("unshuffled-0.1.0.npz"), tmp_path / "checkpoint.npz")
    with pytest.raises(CrashError):
        rows_of_several_lengths(tmp_path, Crash(1, 1))
    assert (record(tmp_path)["epoch"], record(tmp_path)["step"]) == (1, 1)
    weights, data = rows_of_several_lengths(tmp_path)
    assert weights == unbroken
    assert data[0][0][:, 0, 0].tolist() == [1, 0.25]  # outside that run, the order given

    fresh, _ = rows_of_several_lengths(tmp_path / "fresh")
    assert fresh != unbroken
    with pytest.raises(CrashError):
        rows_of_several_lengths(tmp_path / "broken", Crash(0, 1))
    assert rows_of_several_lengths(tmp_path / "broken")[0] == pytest.approx(fresh, abs=1e-6)
