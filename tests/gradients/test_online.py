"""Learning from a stream, one step at a time."""

import sys

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from keras_seqlab.gradients import OnlineTrainer, bptt
from tests.helpers import ROOT, array, assert_close, normal, randomize, run_python

X, Y = normal(2, 4, 2), normal(2, 4, 2, seed=1)


def build(**options):
    layer = ksl.layers.SimpleRNN(2, learn_initial_state=True, **{"return_sequences": True} | options)
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.Masking(), layer])
    randomize(model)
    return model


def test_an_update_follows_the_gradient_through_all_earlier_steps():
    model = build(recurrent_regularizer="l2")
    before, predicted = model.get_weights(), array(model(X))
    only_last = np.tile(np.float32([0, 0, 0, 4]), (2, 1))
    expected = bptt(model, X, Y, loss="mse", sample_weight=only_last)
    trainer = OnlineTrainer(model, optimizer=keras.optimizers.SGD(1.0), loss="mse")
    for t in range(3):
        assert_close(trainer.step(X[:, t], Y[:, t], np.zeros(2)).outputs, predicted[:, t])

    # Neither a step of NaN nor a masked one leaves a trace.
    with pytest.raises(FloatingPointError, match="was skipped"):
        trainer.step(X[:, 3] * np.nan, Y[:, 3], np.ones(2))
    trainer.step(np.zeros((2, 2), "float32"), Y[:, 3], np.ones(2))
    assert_close(model.get_weights(), before, 0)

    loss = trainer.step(X[:, 3], Y[:, 3], np.ones(2)).loss
    assert_close(loss, np.square(predicted - Y)[:, 3].mean() + 0.01 * np.square(before[1]).sum())
    assert_close([old - new for old, new in zip(before, model.get_weights(), strict=True)], expected)
    with pytest.raises(ValueError, match="must keep the batch size"):
        trainer.step(X[:1, 0], Y[:1, 0])
    with pytest.raises(ValueError, match="no time axis"):
        trainer.step(X, Y)
    with pytest.raises(ValueError, match=r"rows=\[2\]"):
        trainer.reset([2])


@pytest.mark.slow
def test_a_reset_row_starts_a_new_sequence():
    model = build(return_sequences=False)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    before, shortened = model.get_weights(), X.copy()
    shortened[1, :2] = 0
    expected = bptt(model, shortened, Y[:, 3])
    trainer = OnlineTrainer(model)
    for t in range(3):
        trainer.reset([1] if t == 2 else [])
        assert trainer.step(X[:, t]).loss is None
    trainer.step(X[:, 3], Y[:, 3])
    assert_close([old - new for old, new in zip(before, model.get_weights(), strict=True)], expected)
    trainer.reset()
    assert_close(trainer.step(X[:, 0]).outputs, array(model(X[:, :1])))


def test_what_a_trainer_lacks_is_named():
    with pytest.raises(ValueError, match="no optimizer"):
        OnlineTrainer(build(), loss="mse")
    with pytest.raises(ValueError, match="not built"):
        OnlineTrainer(keras.Sequential([ksl.layers.GRU(2)]), optimizer="sgd", loss="mse")
    with pytest.raises(ValueError, match="bidirectional"):
        OnlineTrainer(
            keras.Sequential([keras.Input((None, 2)), ksl.layers.BRNN(ksl.layers.GRU(2))]), loss="mse"
        )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_memory_does_not_grow_with_the_length(monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    table = run_python("-m", "benchmarks.rtrl", "--steps", 100, 2000, cwd=ROOT).stdout
    forward, backward = (float(row.split("|")[4]) for row in table.splitlines()[2:])
    assert forward < 1.1 < backward
