"""One step of a stream as a file, with its state as inputs and outputs."""

import json
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend, _checks
from keras_seqlab._files import PathLike, staged
from keras_seqlab._types import Named
from keras_seqlab.layers import use_kernels
from keras_seqlab.models.exporting import check_converter, check_operators
from keras_seqlab.models.stream.plan import Plan, unique

_SUFFIXES = {".onnx": "onnx", ".tflite": "litert"}


def export(plan: Plan, path: PathLike, format: str | None, quantize: str | None, batch_size: int) -> None:
    path = Path(path).expanduser()
    format = _checks.one_of("format", format or _SUFFIXES.get(path.suffix.lower()), _SUFFIXES.values())
    int8 = _checks.one_of("quantize", quantize, (None, "int8")) is not None
    batch_size = _checks.count("batch_size", batch_size)
    check_converter(plan.name, *["onnx", "tf2onnx", *["onnxruntime"] * int8] if format == "onnx" else [])
    floats = {slot.dtype for slot in plan.kinds if keras.backend.is_float_dtype(slot.dtype)}
    if others := sorted(floats - {"float32"}):
        raise ValueError(
            f"'{plan.name}' computes in {others[0]}, and a step is exported in float32. Build the same "
            "model in float32, give it `set_weights(model.get_weights())`, and export its stream."
        )
    states = {name: np.zeros((batch_size, *shape), dtype) for name, (shape, dtype) in plan.specs.items()}
    step, inputs = _step(plan, states, batch_size)
    with staged(path.parent) as folder, use_kernels(False):
        (_write_onnx if format == "onnx" else _write_litert)(folder / path.name, step, inputs, states, int8)


def _step(plan: Plan, states: Named, batch_size: int) -> tuple[Callable[[Named], Named], Named]:
    """The function from named inputs to named outputs, and the inputs' specifications."""
    specs = {name: keras.InputSpec(str(zeros.dtype), zeros.shape) for name, zeros in states.items()}
    taken = {*specs, *(f"next_{name}" for name in specs)}

    def claimed(name: str) -> str:
        taken.add(name := unique(name, taken))
        return name

    inputs = list(map(claimed, plan.graph.input_names))
    for name, slot in zip(inputs, plan.graph.inputs, strict=True):
        later = (1, *slot.shape[2:]) if plan.is_sequence(slot) else slot.shape[1:]
        if None in later:
            raise ValueError(
                f"An exported step has fixed sizes, but the input '{name}' has the shape {slot.shape}. In "
                "its `keras.Input`, fix every size except those of the batch and time axes."
            )
        specs[name] = keras.InputSpec(slot.dtype, (batch_size, *later))
    places = tree.flatten_with_path(plan.graph.pack_outputs(plan.graph.outputs))
    outputs = [
        claimed("_".join(map(str, place if place and isinstance(place[0], str) else ("output", *place))))
        for place, _ in places
    ]
    flags = [claimed(f"{name}_ready") for name in outputs]
    present, final = claimed("is_present"), claimed("is_final")
    if plan.flushes:
        specs |= dict.fromkeys((present, final), keras.InputSpec("bool", (batch_size,)))

    def step(tensors: Named) -> Named:
        has_step, ends = (tensors[present][:, None], tensors[final]) if plan.flushes else (None, None)
        with keras.StatelessScope(weights):
            results, state = plan.run([tensors[name] for name in inputs], has_step, ends, tensors)
        named = {f"next_{name}": part for name, part in state.items()}
        for name, flag, slot, result in zip(outputs, flags, plan.graph.outputs, results, strict=True):
            named[name] = result.values
            if plan.clock(slot) and result.present is not None:
                named[flag] = result.present[:, 0]
        return named

    weights = [(variable, ops.convert_to_numpy(variable)) for variable in plan.variables]
    return step, {name: specs[name] for name in [*inputs, *specs]}


def _write_litert(path: Path, step: Callable, inputs: Named, states: Named, int8: bool) -> None:
    def initial_state(_: Named) -> Named:
        return {name: ops.convert_to_tensor(zeros) for name, zeros in states.items()}

    functions = {"step": (step, inputs)}
    if states:
        functions["initial_state"] = (initial_state, {})
    path.write_bytes(_backend.functions_to_litert(functions, int8))


def _write_onnx(path: Path, step: Callable, inputs: Named, states: Named, int8: bool) -> None:
    import onnx

    exported = _backend.function_to_onnx(step, inputs)
    check_operators(path.name, exported)
    described = {
        name: {"shape": zeros.shape, "dtype": str(zeros.dtype), "value": 0} for name, zeros in states.items()
    }
    exported.metadata_props.add(key="initial_state", value=json.dumps(described))
    if not int8:
        onnx.save(exported, path)
        return
    from onnxruntime.quantization import quantize_dynamic

    # With all 8 bits, the sums would overflow on x86 processors without VNNI.
    quantize_dynamic(exported, path, ["MatMul", "Conv", "Gather"], per_channel=True, reduce_range=True)
