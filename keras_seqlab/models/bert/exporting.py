"""`export`, a method of every BERT class. Knowing its inputs, it needs no signature and no first call."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from keras_seqlab import _backend, _checks, _export
from keras_seqlab._files import PathLike, staged

# Each input's dtype, and the name of the axis after the batch.
_INPUTS = {
    "token_ids": ("int32", "time"),
    "segment_ids": ("int32", "time"),
    "padding_mask": ("bool", "time"),
    "word_mask": ("bool", "time"),
    "pooling_mask": ("bool", "time"),
    "mask_positions": ("int32", "positions"),
    "example_ids": ("int32", "time"),
    "cls_positions": ("int32", "examples"),
}
_FROM_THE_TOKENIZER = ("token_ids", "segment_ids", "padding_mask")


def export(
    self: keras.Model,
    filepath: PathLike,
    format: str = "tf_saved_model",
    verbose: bool | None = None,
    input_signature: Any = None,
    *,
    inputs: Iterable[str] | None = None,
    **kwargs: Any,
) -> None:
    """As `keras.Model.export`, with named inputs, and with batch and time axes of any size.

    In ONNX the outputs are named after the keys of the model's output dictionary. A single output is named
    `logits`, or `embeddings` for an embedder. ONNX needs the TensorFlow backend, and a SavedModel needs
    TensorFlow or JAX.

    Args:
        filepath, format, verbose, **kwargs: As in Keras.
        input_signature: As in Keras. If it is given, Keras's own export runs unchanged.
        inputs: The keys of the input dictionary. By default the tokenizer's: "token_ids",
            "segment_ids" and "padding_mask".
    """
    if input_signature is not None:
        if inputs is not None:
            raise ValueError(f"Give `inputs` or `input_signature`, not both. Received: inputs={inputs!r}")
        keras.Model.export(self, filepath, format, verbose, input_signature, **kwargs)
        return
    listed = _FROM_THE_TOKENIZER if inputs is None else [inputs] if isinstance(inputs, str) else inputs
    names = [_checks.one_of("inputs", name, _INPUTS) for name in listed]
    _export.check_format(self, format, fixed_length=False)
    specs = {name: keras.InputSpec(_INPUTS[name][0], (None, None), name=name) for name in names}
    if format == "onnx":
        _export_onnx(self, Path(filepath).expanduser(), verbose, specs, **kwargs)
        return
    shapes = {name: f"(batch, {_INPUTS[name][1]})" for name in names}
    for key, needed in _backend.export_options(format, shapes).items():
        kwargs[key] = needed | (kwargs.get(key) or {})
    keras.Model.export(self, filepath, format, verbose, [specs], **kwargs)


def _export_onnx(
    model: keras.Model, path: Path, verbose: bool | None, specs: dict[str, Any], **kwargs: Any
) -> None:
    try:
        import onnx
        import tf2onnx  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"ONNX export needs `{error.name}`. Install the extra `keras-seqlab[onnx]`.", name=error.name
        ) from error

    with staged(path.parent) as folder:
        keras.Model.export(model, str(folder / path.name), "onnx", False, [specs], **kwargs)
        exported = onnx.load(folder / path.name)
        _name(exported.graph, getattr(model, "_output_name", "logits"))
        onnx.save(exported, folder / path.name)
    if verbose is None or verbose:
        print(f"Saved artifact at '{path}'.")


def _name(graph: Any, lone_output: str) -> None:
    """Names the free axes, and a lone output."""
    for value in graph.input:
        batch, second = value.type.tensor_type.shape.dim
        batch.dim_param, second.dim_param = "batch", _INPUTS[value.name][1]
    for value in graph.output:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    # `tf2onnx` names outputs after their keys, and one without a key after a TensorFlow operation.
    output = graph.output[0]
    if ":" in output.name:
        graph.node.add(op_type="Identity", name=lone_output, input=[output.name], output=[lone_output])
        output.name = lone_output
