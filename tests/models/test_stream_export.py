"""An exported step, run again and again without Keras, gives what the whole sequence would give."""

import keras
import numpy as np
import pytest

from keras_seqlab import layers
from keras_seqlab.models import Stream
from tests import serve_steps
from tests.docs import code_blocks, run_blocks
from tests.helpers import BACKEND, assert_close, normal, promising, quick_on_torch_only, run_python
from tests.models import streams

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="the converters are TensorFlow's")
SUFFIXES, TIME = ["onnx", "tflite"], 19


@pytest.fixture(scope="module", params=[1, 2])  # the converters treat axes of size 1 otherwise
def served(request, tmp_path_factory):
    """The folder in which one process has run every export, and the models' outputs for each sequence."""
    folder, expected, batch_size = tmp_path_factory.mktemp("steps"), {}, request.param
    own = [test for test in request.session.items if test.path == request.path]
    chosen = [test.callspec.params["name"] for test in own if "served" in test.fixturenames]
    for name in [name for name in streams.MODELS if name in chosen]:
        model, generator = streams.made(name), np.random.default_rng(0)
        rows = [streams.sequence(model, generator, TIME) for _ in range(batch_size)]
        expected[name] = [streams.whole(model, row) for row in rows], [model(row) for row in rows]
        batch = keras.tree.map_structure(lambda *parts: np.concatenate(parts), *rows)
        np.savez(folder / f"{name}.npz", **(batch if isinstance(batch, dict) else {"x": batch}))
        for suffix in SUFFIXES:
            Stream(model).export(folder / f"{name}.{suffix}", batch_size=batch_size)
    run_python(serve_steps.__file__, folder)
    return folder, expected


@on_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", promising(streams.MODELS, "graph"))
def test_exported_steps_equal_the_whole(served, name, suffix):
    folder, expected = served
    steps = dict(np.load(folder / f"{name}.{suffix}.npz"))
    for calls in (slice(None, -TIME), slice(-TIME, None)):
        for row, (real_steps, all_steps) in enumerate(zip(*expected[name], strict=True)):
            for key, wanted in real_steps.items():
                found = steps[key][calls, row]
                if wanted.ndim == 2:
                    assert_close(found[-1:], wanted)
                elif f"{key}_ready" in steps:
                    assert_close(found[steps[f"{key}_ready"][calls, row]].swapaxes(0, 1), wanted)
                else:
                    assert_close(found[:TIME].swapaxes(0, 1), all_steps[key])


@on_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_int8_weights_are_small_and_close(suffix, tmp_path):
    front = keras.layers.Conv1D(64, 9, padding="causal", activation="gelu")
    stack = [
        front,
        layers.LSTM(128, **streams.STEPS),
        layers.GRU(128, **streams.STEPS),
        keras.layers.Dense(8),
    ]
    model, x = keras.Sequential([keras.Input((None, 64), name="x"), *stack]), normal(1, 100, 64)
    expected, sizes = model.predict_on_batch(x), {}
    for quantize, tolerance in [(None, 1e-5), ("int8", 0.05 * np.abs(expected).max())]:
        path = tmp_path / f"{quantize}.{suffix}"
        Stream(model).export(path, quantize=quantize)
        found = serve_steps.run(path, {"x": x})["output"][:100, 0].swapaxes(0, 1)
        assert found.shape == expected.shape
        assert np.abs(found - expected).max() < tolerance
        sizes[quantize] = path.stat().st_size
    assert sizes["int8"] < 0.32 * sizes[None]


def small(**options):
    return keras.Sequential([keras.Input((None, 3), name="x"), layers.LSTM(2, name="lstm", **options)])


@on_tensorflow
def test_the_states_have_names(tmp_path):
    model, x = small(**streams.STEPS), normal(1, 3, 3)
    Stream(model).export(tmp_path / "new" / "step", format="litert")
    step, names, state = serve_steps.load(tmp_path / "new" / "step")
    assert sorted(names) == ["lstm_cell", "lstm_hidden", "x"]
    outputs = step(x=x[:, :1], **state)
    assert sorted(outputs) == ["next_lstm_cell", "next_lstm_hidden", "output"]
    assert_close(outputs["output"], model(x[:, :1]))


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match=r"`format` must be one of \['onnx', 'litert'\]"):
        Stream(small()).export(tmp_path / "step.bin")
    with pytest.raises(ValueError, match="`quantize` must be one of"):
        Stream(small()).export(tmp_path / "step.onnx", quantize="int4")
    remedy = "bfloat16.*float32" if BACKEND == "tensorflow" else r"model\.save.*KERAS_BACKEND=tensorflow"
    with pytest.raises(ValueError, match=remedy):
        Stream(small(dtype="mixed_bfloat16")).export(tmp_path / "step.tflite")
    assert not list(tmp_path.iterdir())


@quick_on_torch_only
def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    streaming, exporting, serving, halving, litert, clients = code_blocks("streaming.md")
    names = run_blocks(streaming)
    model, x = names["model"], names["x"]
    expected = model.predict_on_batch(x)
    assert_close(np.concatenate(names["parts"], axis=1), expected)
    names = run_blocks(clients, **names)
    assert_close(names["first"], expected[0, :4])
    assert_close(names["second"], model(x[:, 4:7])[0])
    if BACKEND != "tensorflow":
        return

    names = run_blocks(exporting, serving, halving, litert)
    assert_close(np.concatenate(names["halved"], axis=1), names["halving"](x))
    assert_close(np.concatenate(names["from_litert"], axis=1), expected)
    without_keras = 'import sys; sys.modules["keras"] = None'
    run_python("-c", f"{without_keras}\n{serving}\nnp.save('served', np.hstack(from_onnx))", cwd=tmp_path)
    assert_close(np.load("served.npy"), expected)
