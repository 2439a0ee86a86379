"""Times exported models on one thread: a stream's step in each runtime, and a BLSTM beside PyTorch's export.

KERAS_BACKEND=tensorflow python -m benchmarks.exports    # another backend times its own step only
"""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import torch

import keras_seqlab as ksl
from benchmarks.catalog import RECURRENT
from benchmarks.tables import row
from benchmarks.timing import Step, interleave

FEATURES, UNITS, LABELS = 40, 256, 32


def print_row(*cells: str) -> None:
    print(row(cells), flush=True)


def session_of(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def exported_step(path: Path, frame: np.ndarray) -> Step:
    """One step from Python, which includes passing the state on."""
    if path.suffix == ".onnx":
        session = session_of(path)
        names = [value.name for value in session.get_outputs()]
        state = {x.name: np.zeros(x.shape, "float32") for x in session.get_inputs() if x.name != "x"}

        def run(**inputs: np.ndarray) -> dict[str, np.ndarray]:
            return dict(zip(names, session.run(None, inputs), strict=True))
    else:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path), num_threads=1)
        run, state = (
            interpreter.get_signature_runner("step"),
            interpreter.get_signature_runner("initial_state")(),
        )

    def step() -> np.ndarray:
        outputs = run(x=frame, **state)
        state.update({name: outputs[f"next_{name}"] for name in state})
        return outputs["output"]

    return step


def time_a_step(folder: Path, rounds: int) -> None:
    stack = [ksl.layers.LSTM(UNITS, return_sequences=True) for _ in range(2)]
    model = keras.Sequential([keras.Input((None, FEATURES), name="x"), *stack, keras.layers.Dense(LABELS)])
    frame = np.random.default_rng(0).normal(size=(1, 1, FEATURES)).astype("float32")
    stream, own = ksl.models.Stream(model), f"Keras on {keras.backend.backend()}"
    files, steps = {own: folder / "model.keras"}, {own: functools.partial(stream, frame)}
    model.save(files[own])
    runtimes = {"ONNX Runtime": "onnx", "LiteRT": "tflite"} if keras.backend.backend() == "tensorflow" else {}
    for runtime, suffix in runtimes.items():
        for quantize in (None, "int8"):
            name = f"{runtime}, {quantize or 'float32'}"
            files[name] = folder / f"{quantize}.{suffix}"
            stream.export(files[name], quantize=quantize)
            steps[name] = exported_step(files[name], frame)
    outputs = {name: np.array([step() for _ in range(200)]) for name, step in steps.items()}
    print_row(
        "Runtime", "Step, µs", "File, kB", f"Largest error (outputs up to {abs(outputs[own]).max():.2f})"
    )
    print_row(*["---"] * 4)
    for name, timing in interleave(steps, rounds).items():
        size, error = files[name].stat().st_size / 1000, abs(outputs[name] - outputs[own]).max()
        print_row(name, f"{1e6 * timing.median:.0f} ±{timing.spread:.0%}", f"{size:,.0f}", f"{error:.0e}")


def race_pytorch(folder: Path, rounds: int) -> None:
    """No step is padding, so all do the same work. A ratio above 1 means that ours is faster."""
    print()
    print_row(
        "Batch x time steps x features x units",
        "PyTorch's, ms",
        "Speed-up without a mask",
        "Speed-up with `Masking`",
    )
    print_row(*["---"] * 4)
    for batch, time, features, units in RECURRENT:
        x = np.random.default_rng(0).normal(size=(batch, time, features)).astype("float32")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                torch.nn.LSTM(features, units, batch_first=True, bidirectional=True),
                (torch.as_tensor(x[:1]),),
                folder / "torch.onnx",
                input_names=["x"],
                dynamic_axes={"x": {0: "batch", 1: "time"}},
                dynamo=False,  # the newer exporter fixes the length
            )
        for name, first in {"plain": [], "masked": [keras.layers.Masking()]}.items():
            blstm = ksl.layers.BRNN(ksl.layers.LSTM(units, return_sequences=True))
            model = keras.Sequential([keras.Input((None, features), name="x"), *first, blstm])
            ksl.models.export_onnx(model, folder / f"{name}.onnx")
        sessions = {name: session_of(folder / f"{name}.onnx") for name in ("torch", "plain", "masked")}
        for rows in (batch, 1):
            steps = {
                name: functools.partial(each.run, None, {"x": x[:rows]}) for name, each in sessions.items()
            }
            peer, *ours = (timing.median for timing in interleave(steps, rounds).values())
            ratios = (f"{peer / seconds:.2f}" for seconds in ours)
            print_row(f"{rows} x {time} x {features} x {units}", f"{1000 * peer:.2f}", *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7, help="timings, whose median counts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        time_a_step(Path(folder), args.rounds)
        if keras.backend.backend() == "tensorflow":
            race_pytorch(Path(folder), args.rounds)


if __name__ == "__main__":
    main()
