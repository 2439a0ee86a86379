"""The compiled CPU kernels equal the plain loop, and leave nothing behind."""

import gc
import os
import shutil
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlab import _backend, layers
from keras_seqlab._backend import _buffers
from keras_seqlab.layers.recurrent.kernels import batch
from tests.helpers import (
    BACKEND,
    MASK,
    ROOT,
    array,
    assert_close,
    gradients,
    normal,
    quick_on_torch_only,
    run_python,
    with_filler,
)
from tests.layers.kernels import CELLS, built, paths, random_case, score

pytestmark = pytest.mark.usefixtures("with_kernels")

QUICK_CASES = 70 if BACKEND == "torch" else 2  # the others compile the plain loop for each


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(batch, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(_backend, "cores", lambda: 3)
    if BACKEND != "torch":
        yield
        return
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def check_a_random_case(seed):
    make, x, mask = random_case(seed)
    found = {}
    for mode in (True, False):
        with layers.use_kernels(mode):
            trained, layer = make(), make()
            slopes = gradients(
                lambda x, own=trained: score(own(x, mask=mask, training=True)), trained, x, True
            )
            found[mode] = [*map(array, keras.tree.flatten(layer(x, mask=mask, training=True))), *slopes]
            assert (paths(layer) | paths(trained) == {"CPU kernel"}) == mode
    for fast, plain in zip(found[True], found[False], strict=True):
        scale = max(1, np.abs(plain).max())  # a weight's gradient is a sum over hundreds of steps
        assert_close(fast / scale, plain / scale)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK_CASES)) for seed in range(70)]
)
def test_random_layers_equal_the_plain_loop(seed, request):
    if seed % 3:
        request.getfixturevalue("three_threads")
    check_a_random_case(seed)


@pytest.mark.parametrize("size", [1e-6, 30, 1e6])
@quick_on_torch_only
def test_tiny_and_saturating_inputs(size):
    layer, x = built(layers.PeepholeLSTM(5, return_sequences=True, use_bias=False)), size * normal(3, 4, 4)
    fast = array(layer(x))
    with layers.use_kernels(False):
        np.testing.assert_allclose(fast, array(layer(x)), rtol=1e-4, atol=1e-5 * min(size, 1))


@pytest.mark.parametrize("name", CELLS)
def test_nan_at_a_real_step_stays_in_its_row_and_shows(name):
    x = normal(3, 4, 4)
    x[1, 2, 0] = np.nan
    is_nan = np.isnan(array(built(CELLS[name](5, return_sequences=True))(x))).all(axis=-1)
    assert is_nan.tolist() == [[False] * 4, [False, False, True, True], [False] * 4]


@pytest.mark.parametrize("name", CELLS)
def test_an_infinite_feature_only_saturates_the_gates(name):
    x = normal(2, 3, 4)
    x[0, 1, 0] = -np.inf
    layer = built(CELLS[name](5, return_sequences=True))
    assert_close(layer(x), layer(np.maximum(x, -1e30)))


def test_an_empty_batch_and_an_empty_mask():
    layer = built(layers.BRNN(layers.GRU(3, return_sequences=True)))
    assert tuple(layer(np.zeros((0, 5, 4), "float32")).shape) == (0, 5, 6)
    with layers.use_kernels(True):
        found = gradients(lambda x: score(layer(x, mask=np.zeros_like(MASK))), layer, normal(5, 5, 4))
    assert paths(layer) == {"CPU kernel"}
    assert not any(gradient.any() for gradient in found)


def test_sizes_are_checked_before_the_machine_code_runs():
    inputs = {"x": normal(2, 3, 2), "0/kernel": normal(4, 3)}
    with pytest.raises(ValueError, match="for 4 features"):
        _buffers.forward(batch.routine("simple", 3, (False,), True), False, inputs)


def test_a_layer_that_is_used_twice_and_adds_to_its_input():
    layer, x = built(layers.GRU(4, return_sequences=True)), normal(2, 3, 4)

    def twice(x):
        x = x * 1
        x += layer(x)
        y = layer(x)
        y *= 2
        return score(y)

    with layers.use_kernels(True):
        fast = gradients(twice, layer, x, graph=True)
    with layers.use_kernels(False):
        assert_close(fast, gradients(twice, layer, x, graph=True))


def test_several_backward_passes_after_several_forward_ones():
    layer, inputs = built(layers.LSTM(3)), [ops.array(normal(2, 3, 4, seed=seed)) for seed in range(2)]

    def pulled():
        function = _backend.compiled(layer) if BACKEND == "jax" else layer
        pullbacks = [_backend.vjp(lambda x: (function(x), ()), x)[1] for x in inputs]
        return [pull(ops.array(normal(2, 3, seed=seed))) for seed in range(2) for pull in pullbacks]

    with layers.use_kernels(True):
        fast = _backend.without_gradients(pulled)()
    assert paths(layer) == {"CPU kernel"}
    with layers.use_kernels(False):
        layer = built(layers.LSTM(3))
        assert_close(fast, _backend.without_gradients(pulled)())


@pytest.mark.usefixtures("three_threads")
def test_the_work_is_spread_over_threads(monkeypatch):
    meeting, weights = threading.Barrier(3, timeout=60), batch._Layout.weights

    def after_meeting(layout):
        meeting.wait()
        return weights(layout)

    monkeypatch.setattr(batch._Layout, "weights", after_meeting)
    assert np.isfinite(array(built(layers.LSTM(3))(normal(6, 3, 4)))).all()


@pytest.mark.usefixtures("three_threads")
def test_a_thread_s_error_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(batch._Layout, "scales", lambda layout: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        built(layers.LSTM(3))(normal(6, 3, 4))


@pytest.mark.parametrize(("setting", "most"), [("1", 1), ("1,4", 1), ("999", 999), ("", 999)])
def test_omp_num_threads_is_a_limit(setting, most, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert _backend._default.cores() == min(most, 6)


@pytest.mark.usefixtures("three_threads")
def test_callers_on_several_threads():
    layer = built(layers.BRNN(layers.LSTM(17, return_sequences=True)))
    inputs = [normal(5, 20 + seed % 3, 4, seed=seed) for seed in range(12)]

    def run(x):
        return [array(layer(x)), *gradients(lambda x: score(layer(x)), layer, x)]

    with layers.use_kernels(True), ThreadPoolExecutor(4) as pool:
        for together, alone in zip(pool.map(run, inputs), map(run, inputs), strict=True):
            assert_close(together, alone, 0)


def trainable_model():
    layer = layers.BRNN(layers.LSTM(16, return_sequences=True))
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Masking(), layer])
    model.compile("sgd", "mse")
    return model


def test_memory_is_used_again_and_goes_with_the_model():
    gc.collect()
    _buffers.spare_memory().clear()
    model, x, y = trainable_model(), normal(8, 200, 4), normal(8, 200, 32)
    saved = 2 * 8 * 200 * 6 * 16 * 4
    model.train_on_batch(x, y)
    tracemalloc.start()
    try:
        for _ in range(5):
            model.train_on_batch(x, y)
        assert tracemalloc.get_traced_memory()[1] < saved
    finally:
        tracemalloc.stop()
    assert paths(model) == {"CPU kernel"}
    (spare,) = map(weakref.ref, _buffers.spare_memory())
    model.predict_on_batch(x)
    assert spare() is None
    model.train_on_batch(x, y)
    layer = weakref.ref(model.layers[-1].forward_layer)
    del model
    gc.collect()
    assert layer() is None


def test_forward_passes_without_a_backward_one_leave_nothing():
    layer, x = built(layers.LSTM(16, return_sequences=True)), ops.array(normal(8, 200, 4))
    function = _backend.compiled(layer) if BACKEND == "jax" else layer

    def held_after(calls):
        for _ in range(calls):
            array(_backend.vjp(lambda x: (function(x), ()), x)[0])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with layers.use_kernels(True):
        held_after(1)
        tracemalloc.start()
        try:
            assert -held_after(2) + held_after(10) < 8 * 200 * 6 * 16 * 4
        finally:
            tracemalloc.stop()
    assert paths(layer) == {"CPU kernel"}


FORKING = """
import multiprocessing, sys, numpy as np, torch
import keras_seqlab as ksl

layer, x = ksl.layers.BRNN(ksl.layers.LSTM(64)), np.ones((16, 50, 64), "float32")
wanted = layer(x).detach()

def work():
    torch.set_num_threads(1)  # as a DataLoader does. PyTorch itself would hang without it
    found = layer(x)
    found.sum().backward()
    sys.exit(not (found.equal(wanted) and set(ksl.layers.paths_taken(layer).values()) == {"CPU kernel"}))

worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
worker.start()
worker.join(100)
sys.exit(worker.exitcode != 0)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_worker(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    run_python("-c", FORKING, backend="torch")  # the other two frameworks do not survive a fork


GUARDED = """
import numpy as np
from keras_seqlab._backend import _buffers
from keras_seqlab.layers.recurrent.kernels import batch
from tests.layers.test_kernels import check_a_random_case

GUARD, fences = np.float32(-777), []

def fenced(shape, reuse=False):
    memory = np.full(int(np.prod(shape)) + 2048, GUARD)
    memory[1024:-1024] = np.nan
    fences.extend([memory[:1024], memory[-1024:]])
    return memory[1024:-1024].reshape(shape)

_buffers._empty, batch._WORTH_A_THREAD = fenced, 1
for seed in range(70):
    check_a_random_case(seed)
assert fences and all((fence == GUARD).all() for fence in fences)
"""
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="the machine code is the same on every backend")
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"NUMBA_BOUNDSCHECK": "1"}, id="bounds-checks"),
        pytest.param({"NUMBA_CPU_NAME": "generic"}, id="generic"),
        pytest.param(AVX2, id="avx2"),
    ],
)
def test_other_machine_code_stays_inside_its_buffers(settings, monkeypatch, tmp_path):
    from llvmlite.binding import get_host_cpu_features

    if settings is AVX2 and not get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU has no AVX2")
    for name, value in (settings | {"NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "2"}).items():
        monkeypatch.setenv(name, value)
    run_python("-c", GUARDED)


CALL = """
import numpy as np, keras_seqlab as ksl
from keras_seqlab.layers.recurrent.kernels import machine_code
layer = ksl.layers.GRU(2, name="gru")
layer(np.ones((1, 2, 3)))
hits = len(machine_code.forward().stats.cache_hits)
print(ksl.__file__, ksl.layers.paths_taken(layer)["gru"], "hits:", hits)
"""


@pytest.mark.slow
def test_a_second_process_finds_the_machine_code_on_disk():
    built(layers.GRU(2))(with_filler(normal(5, 5, 4), MASK), mask=MASK)
    assert "CPU kernel hits: 1" in run_python("-c", CALL).stdout


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="the machine code is the same on every backend")
def test_an_install_where_nothing_can_be_written(monkeypatch, tmp_path):
    copy = shutil.copytree(
        ROOT / "keras_seqlab", tmp_path / "keras_seqlab", ignore=shutil.ignore_patterns("__pycache__")
    )
    # Files in the places of the caches' folders stop a superuser too.
    (copy / "layers/recurrent/kernels/__pycache__").touch()
    (tmp_path / "cache").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    assert f"{copy / '__init__.py'} CPU kernel hits: 0" in run_python("-c", CALL, cwd=tmp_path).stdout
