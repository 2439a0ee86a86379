"""What keeps an export right: the refusals, and other spellings for what `tf2onnx` mistranslates.

The spellings go into a SavedModel too, since it may be converted later. Training and `predict` never use
them.
"""

import math
from collections.abc import Callable

import keras
from keras import ops

from keras_seqlab import _backend
from keras_seqlab._internals import Export
from keras_seqlab._types import Tensor

ROUTE = (
    'Call `model.save("model.keras")`. Then, in a process with KERAS_BACKEND=tensorflow, import '
    "keras_seqlab, load the file with `keras.saving.load_model` and export it there."
)


def check(layer: keras.Layer) -> None:
    """Raises if `layer` is being traced for an export that would be wrong. Each `call` begins with it."""
    if (export := _backend.running_export()) is not None:
        check_format(layer, export.format, export.fixed_length)


def check_format(layer: keras.Layer, format: str, fixed_length: bool) -> None:
    export, owner = Export(format, fixed_length), f"{type(layer).__name__} '{layer.name}'"
    if getattr(layer, "stateful", False) and not _backend.exports_state(export):
        raise ValueError(
            f"{owner} is stateful, and only a SavedModel written on TensorFlow can carry its state from one "
            "call to the next. For other exports, copy the weights into a layer with `return_state=True`, "
            "and make its `initial_state` an input of the model."
        )
    if fault := _backend.export_fault(export):
        raise ValueError(f"{owner} cannot be exported {fault}. {ROUTE}")
    if format == "onnx" and layer.compute_dtype == "bfloat16":
        raise ValueError(
            f"{owner} computes in bfloat16, and ONNX Runtime could not load the export. Build the same model "
            "in float32, give it `set_weights(model.get_weights())`, and export that."
        )


def selecting(mask: Tensor) -> Tensor:
    """The same mask, as the condition of a `where` that has to keep NaN and infinity out.

    `tf2onnx` turns a selection into two products and a sum, unless its condition tests for NaN.
    """
    return ops.isnan(ops.where(mask, float("nan"), 0.0)) if _backend.may_reach_tf2onnx() else mask


def activation(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The same activation, in a form that can be exported."""
    return _gelu if function is keras.activations.gelu else function


def _gelu(x: Tensor) -> Tensor:
    # TensorFlow's own uses `erfc`. ONNX has no such operator, and `tf2onnx` would write it all the same.
    if _backend.may_reach_tf2onnx():
        return 0.5 * x * (1 + ops.erf(x / math.sqrt(2)))
    return _backend.gelu(x)
