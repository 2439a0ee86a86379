"""Runs exported steps of streams as a device would, in a process that cannot import Keras or TensorFlow.

The argument is a folder. Each `NAME.*.onnx` or `NAME.*.tflite` in it reads the sequences in `NAME.npz` twice
over, a step at a time, and its outputs go beside it, stacked, in a file that ends in `.npz`.
"""

import json
import sys
from pathlib import Path

import numpy as np


def load(path):
    """The step, the names of its inputs, and its initial state, all from the file alone."""
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        listed = json.loads(session.get_modelmeta().custom_metadata_map["initial_state"])
        state = {name: np.full(each["shape"], each["value"], each["dtype"]) for name, each in listed.items()}

        def step(**inputs):
            return dict(zip(names, session.run(None, inputs), strict=True))

        return step, [value.name for value in session.get_inputs()], state
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    step = interpreter.get_signature_runner("step")
    return step, list(step.get_input_details()), interpreter.get_signature_runner("initial_state")()


def run(path, sequences):
    """The first pass ends in a call without a step, and the second with its last step."""
    (step, names, initial), steps = load(path), []
    state, (batch, time) = initial, sequences["x"].shape[:2]
    flushes = "is_final" in names
    for at in [*range(time), *[None] * flushes, *range(time)]:
        inputs = {name: x if name == "speaker" else x[:, [at or 0]] for name, x in sequences.items()}
        if flushes:
            is_final = at is None or len(steps) == 2 * time
            inputs |= {"is_present": np.full(batch, at is not None), "is_final": np.full(batch, is_final)}
        elif at == 0:
            state = initial
        steps.append(step(**inputs, **state))
        state = {name: steps[-1][f"next_{name}"] for name in state}
    return {name: np.stack([outputs[name] for outputs in steps]) for name in steps[0]}


if __name__ == "__main__":
    sys.modules["keras"] = sys.modules["keras_seqlab"] = sys.modules["tensorflow"] = None
    folder = Path(sys.argv[1])
    for path in [*folder.glob("*.onnx"), *folder.glob("*.tflite")]:
        np.savez(f"{path}.npz", **run(path, dict(np.load(folder / f"{path.name.split('.')[0]}.npz"))))
