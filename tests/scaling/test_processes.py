"""Real processes, on the loopback address: killed, out of disk, and side by side."""

import contextlib
import os
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest

from keras_seqlab import _backend
from keras_seqlab.optimizers import WarmupLinearDecay
from tests.helpers import BACKEND, NEXT_BACKEND, ROOT
from tests.scaling import job

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples" / "pretrain_bert.py"
PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def start(*arguments, script=job.__file__, backend=BACKEND, check=True):
    """Runs the script with a time limit, and leaves none of its workers behind."""
    inherited = {name: value for name, value in os.environ.items() if name not in PLACE}
    inherited = {name: value for name, value in inherited.items() if not name.lower().endswith("_proxy")}
    if backend != BACKEND:
        inherited.pop("XLA_FLAGS", None)  # each backend's XLA knows other flags
    with subprocess.Popen(
        [sys.executable, script, *map(str, arguments)],
        env=inherited | {"KERAS_BACKEND": backend, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=900)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert (process.returncode == 0) == check, output[-6000:]
    return process.returncode, output


def result(folder, replica=0):
    with np.load(folder / f"replica-{replica}.npz") as archive:
        return dict(archive)


def flat(weights):
    return np.concatenate([weight.ravel() for weight in weights])


@pytest.mark.parametrize("workers", [1, 2])
def test_kills_and_a_full_disk_change_nothing(tmp_path, workers, capsys):
    options, path = (tmp_path, "--workers", workers), tmp_path / "run" / "checkpoint.npz"

    def finish(*flags):
        if workers > 1:
            return start(*options, *flags)[1]
        job.main([*map(str, options), *flags])  # here, to spare an import
        return capsys.readouterr().out

    finish("--plain")
    unbroken = result(tmp_path)

    status, _ = start(*options, "--kill-after", 7, "--cache", check=False)  # only some runs have a cache
    assert workers > 1 or status == -signal.SIGKILL
    good = path.read_bytes()

    _, output = start(*options, "--kill-in-save", check=False)
    assert "at epoch 2, after step 1" in output
    (partial,) = path.parent.glob(".saving-*/new/checkpoint.npz")
    assert 0 < partial.stat().st_size < len(good)
    assert path.read_bytes() == good

    if workers > 1:  # the one that does not write must stop too
        _, output = start(*options, "--file-limit", len(good) // 2, check=False)
        assert "Any earlier checkpoint there is intact" in output
        assert path.read_bytes() == good

    assert "at epoch 2, after step 1" in finish("--cache")
    assert list(path.parent.iterdir()) == [path]
    for replica in range(workers):
        resumed = result(tmp_path, replica)
        np.testing.assert_array_equal(resumed["weights"], unbroken["weights"])
        for name, values in unbroken.items():
            np.testing.assert_allclose(resumed[name], values, rtol=1e-6, err_msg=name)


@pytest.mark.promise
def test_two_workers_match_one_process(tmp_path):
    start(tmp_path, "--workers", 2, "--dropout", 0, "--validate")
    first, second = result(tmp_path, 0), result(tmp_path, 1)
    np.testing.assert_equal(first, second)

    # On JAX the loss is the whole batch's. Elsewhere it is the mean of each half's, as under accumulation.
    parts = 1 if BACKEND == "jax" else 2
    data = job.dataset()
    assert len(data) == 5
    clipping = {"global_clipnorm": None} if BACKEND == "tensorflow" else {}
    model = job.bert(0.0, gradient_accumulation_steps=None if parts == 1 else parts, **clipping)
    if BACKEND == "tensorflow":
        clip_each_part(model.optimizer, parts)
    model.optimizer.learning_rate = ByUpdate(parts)
    initial = flat(model.get_weights())
    for epoch, index, part in np.ndindex(job.EPOCHS, len(data), parts):
        model.train_on_batch(*part_of(data.batch(epoch, index), part, parts))
    expected = flat(model.get_weights())
    print("moved", np.abs(expected - initial).max(), "differs", np.abs(expected - first["weights"]).max())
    assert np.abs(expected - initial).max() > 1e-2
    np.testing.assert_allclose(first["weights"], expected, atol=1e-5, rtol=0)

    held_out = job.dataset(fixed_masks=True)
    pieces = (part_of(batch, part, parts) for batch in held_out for part in range(parts))
    scores = model.evaluate(pieces, steps=len(held_out) * parts, return_dict=True, verbose=0)
    for name in ("loss", "mlm_accuracy", "nsp_accuracy"):
        np.testing.assert_allclose(first[f"val_{name}"][-1], scores[name], rtol=1e-5, err_msg=name)


class ByUpdate(keras.optimizers.schedules.LearningRateSchedule):
    """The job's schedule. Keras would advance it at each part of an accumulated update."""

    def __init__(self, parts):
        self.parts = parts

    def __call__(self, step):
        return WarmupLinearDecay(3e-3, warmup_steps=2, total_steps=20)(step // self.parts)


def clip_each_part(optimizer, parts):
    """Makes the accumulated gradient the sum of `clip(gradient / parts)`, to a norm of 1 each."""
    apply = optimizer.apply

    def clipped(gradients, variables):
        terms = [_backend.dense(gradient) / parts for gradient in gradients]
        norm = keras.ops.sqrt(sum(keras.ops.sum(term * term) for term in terms))
        apply([parts * term / keras.ops.maximum(norm, 1) for term in terms], variables)

    optimizer.apply = clipped


def part_of(batch, part, parts):
    return keras.tree.map_structure(lambda array: np.split(array, parts)[part], batch)


def test_a_run_goes_on_with_other_workers_and_another_backend(tmp_path):
    start(tmp_path, "--workers", 2, "--kill-after", 7, check=False)
    _, output = start(tmp_path, backend=NEXT_BACKEND)
    assert "at epoch 2, after step 1" in output
    assert f"the backend was '{BACKEND}' and is now '{NEXT_BACKEND}'" in output
    assert len(result(tmp_path)["loss"]) == job.EPOCHS


MULTI_WORKER = """
import tensorflow as tf
from tests.scaling import job
tf.distribute.experimental_set_strategy(tf.distribute.MultiWorkerMirroredStrategy())
job.bert(0.0).fit(job.dataset())
"""


def test_what_would_hang_is_refused_at_once(tmp_path):
    start(tmp_path, "--workers", 2, "--mistakes")
    if BACKEND == "tensorflow":
        assert "multiple of 2" in (tmp_path / "errors-0.txt").read_text()
        _, output = start(MULTI_WORKER, script="-c", check=False)
        assert "Use `MirroredStrategy` on one host" in output
        return
    for rank in range(2):
        errors = (tmp_path / f"errors-{rank}.txt").read_text().splitlines()
        expected = ["multiple of 2", "auto_shard_dataset", "datasets differ", "different checkpoints"]
        assert all(part in error for part, error in zip(expected, errors, strict=True)), errors


ORPHANS = """
import os, signal, sys, time
sys.path.append(sys.argv[1])
import workers

def connect(rank, count):
    if rank == count - 1:
        os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(300)
    sys.exit("outlived the launcher")

workers.connect_jax = connect
workers.join(2)
"""


def test_workers_end_with_a_killed_launcher():
    status, output = start(ORPHANS, EXAMPLE.parent, script="-c", backend="jax", check=False)
    assert status == -signal.SIGKILL
    assert "outlived" not in output


@pytest.mark.parametrize(
    ("workers", "precision", "accumulate", "tensorflow_cannot"),
    [
        (1, "mixed_float16", 2, None),
        (2, "mixed_bfloat16", 1, None),
        (2, "mixed_float16", 2, "scale the loss"),
        (2, "float32", 2, "accumulate"),
    ],
)
def test_the_example(tmp_path, workers, precision, accumulate, tensorflow_cannot):
    flags = ("--workers", workers, "--precision", precision, "--accumulate", accumulate)
    if BACKEND == "tensorflow" and tensorflow_cannot:
        assert f"Keras cannot {tensorflow_cannot}" in start(*flags, script=EXAMPLE, check=False)[1]
        return
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("The cat sat down. Then it slept.\n\nRain fell all day. It was cold.\n\n" * 15)
    sizes = ("--vocabulary-size", 80, "--sequence-length", 32, "--tokens-per-batch", 128, "--steps", 4)
    arguments = ("--corpus", corpus, "--output", tmp_path, "--resume", "--save-every", 1, *sizes, *flags)
    _, first = start(*arguments, "--cache", tmp_path / "cache", script=EXAMPLE)
    trained = keras.saving.load_model(tmp_path / "model.keras").get_weights()
    assert first.count("Done in") == 1
    assert [len(list(tmp_path.glob(f"cache/{kind}-*"))) for kind in ("vocabulary", "tokens")] == [1, 1]
    assert np.isfinite(flat(trained)).all()

    for is_finished in (True, False):  # without its checkpoint it runs again, here without the cache
        _, output = start(*arguments, script=EXAMPLE)
        assert ("is finished" in output) == is_finished
        np.testing.assert_equal(keras.saving.load_model(tmp_path / "model.keras").get_weights(), trained)
        (tmp_path / "checkpoint" / "checkpoint.npz").unlink()
