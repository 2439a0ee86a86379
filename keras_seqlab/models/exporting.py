"""A whole model as an ONNX file, and what every writer of one needs."""

import importlib
import warnings
from pathlib import Path
from typing import Any

import keras
from keras import tree

from keras_seqlab import _backend, _export, _internals
from keras_seqlab._files import PathLike, staged


def export_onnx(model: keras.Model, path: PathLike, *, input_signature: Any = None) -> None:
    """Writes a model as an ONNX file. It needs the TensorFlow backend and the extra `keras-seqlab[onnx]`.

    Recurrent layers become ONNX's own `LSTM`, `GRU` and `RNN` operators wherever those are exact, with any
    mask and initial state. A `BRNN` of two matching directions with the default activations becomes a single
    operator. Everything else becomes a loop, which is slower.

    | Becomes an operator | Becomes a loop |
    |---|---|
    | `LSTM`, `PeepholeLSTM`, `CoupledLSTM` | Subclasses that change the equations |
    | Both forms of `GRU`, and `SimpleRNN` | Other cells, and any dtype but float32 |
    | Diagonal peepholes on any gates | Full peepholes, layer norm, a projection, `cell_clip` and zoneout |
    | tanh, sigmoid, hard sigmoid, ReLU, leaky ReLU, ELU, softsign and linear | Other activations |
    | Coupled gates with a sigmoid | Coupled gates with another activation |
    | Keras's own layers after `replace_layers` | Keras's own layers as they are |

    `model.export(path, format="onnx")` writes the same operators, unless its `opset_version` is below 12.
    This function differs from it in these ways:

    - The model need not be called first, and a single unnamed output is named `output`.
    - It raises an error for an operation that ONNX lacks. `model.export` only logs it, and writes a file
      that ONNX Runtime cannot load.
    - It translates `activation="gelu"`, which `model.export` can do only in this library's Transformer
      blocks and heads.
    - It stores tensors that a layer keeps outside its weights, such as the mean and variance of Keras's
      `Normalization`. `model.export` turns them into further inputs.

    Args:
        model: Any model. The file's inputs have the names and the variable axes of its `keras.Input`s, and
            outputs in a dictionary keep their keys.
        path: The file to write.
        input_signature: As in `model.export`, for other sizes or for a model without a `keras.Input`, such
            as a subclassed one, whose length `model.export` would otherwise fix at that of its first call.
            An example is `[keras.InputSpec(dtype="int32", shape=(None, None), name="word_ids")]`.

    Example:
        ```python
        model = keras.Sequential([keras.Input((None, 3), name="frames"), ksl.layers.LSTM(8)])
        ksl.models.export_onnx(model, "model.onnx")
        ```
    """
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`model` must be a Keras model. A `Stream` has its own `export`. Received: {model!r}"
        )
    check_converter(model.name, "onnx", "tf2onnx")
    import onnx

    if stock := [layer for layer in _internals.layers_in(model) if isinstance(layer, keras.layers.RNN)]:
        warnings.warn(
            f"'{stock[0].name}' is one of Keras's own recurrent layers, and is exported as a slow loop. "
            "Export `ksl.models.replace_layers(model)` to get ONNX's operator.",
            stacklevel=2,
        )
    if input_signature is None and type(model).export is keras.Model.export:
        input_signature = [_signature_of(model)]
    path = Path(path).expanduser()
    with staged(path.parent) as folder, _backend.mended_tf2onnx():
        model.export(str(folder / path.name), "onnx", False, input_signature)
        exported = onnx.load(folder / path.name)
        _name_outputs(exported.graph)
        check_operators(model.name, exported)
        onnx.save(exported, folder / path.name)


def check_converter(name: str, *packages: str) -> None:
    """Raises unless this process can convert a model, and has these packages of the extra `onnx`."""
    if not _backend.HAS_CONVERTERS:
        raise ValueError(f"'{name}' can be exported on the TensorFlow backend only. {_export.ROUTE}")
    for package in packages:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"This export needs `{error.name}`. Install the extra `keras-seqlab[onnx]`.", name=error.name
            ) from error


def check_operators(name: str, exported: Any) -> None:
    """`tf2onnx` only logs an operation that it cannot translate, and leaves it in the file."""
    import onnx

    def unknown(graph: Any) -> set[str]:
        inner = (unknown(each.g) for node in graph.node for each in node.attribute if each.HasField("g"))
        own = {node.op_type for node in graph.node if not onnx.defs.has(node.op_type, domain=node.domain)}
        return own.union(*inner)

    if missing := sorted(unknown(exported.graph)):
        raise ValueError(
            f"'{name}' uses the TensorFlow operations {missing}, which have no translation to ONNX. Write "
            "those layers with other operations, or export a SavedModel."
        )


def _signature_of(model: keras.Model) -> Any:
    graph = _internals.graph_of(model)
    if graph is None:
        raise ValueError(
            f"'{model.name}' has no `keras.Input`, so its shapes are not known. Begin it with one, or pass "
            "`input_signature=[keras.InputSpec(dtype='float32', shape=(None, None, features), name='x')]`."
        )
    inputs = (
        model.inputs[0] if isinstance(model, keras.Sequential) and len(model.inputs) == 1 else graph.input
    )
    return tree.map_structure(lambda x: keras.InputSpec(x.dtype, x.shape, name=x.name), inputs)


def _name_outputs(graph: Any) -> None:
    """`tf2onnx` names outputs after their keys, and those without a key after TensorFlow's operations."""
    for index, output in enumerate(graph.output):
        if ":" in output.name:
            name = "output" if len(graph.output) == 1 else f"output_{index}"
            graph.node.add(op_type="Identity", name=name, input=[output.name], output=[name])
            output.name = name
