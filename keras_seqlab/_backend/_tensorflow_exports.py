"""TensorFlow's converters to ONNX and to LiteRT. `_default` says what each function does."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_seqlab._internals import is_exporting_onnx_by_keras, replaced
from keras_seqlab._types import Named, Shape, Tensor

_MARK = "onnx_operator_"


def writes_onnx_operators() -> bool:
    # Any other trace may be the user's own function, which has to stay able to run.
    return not tf.executing_eagerly() and is_exporting_onnx_by_keras(least_opset=12)


def onnx_operator(
    kind: str, inputs: Sequence[Tensor | None], outputs: Sequence[tuple[Shape, str]], **attributes: Any
) -> list[Tensor]:
    # TensorFlow has no such operation. A call to Python stands for it, with a description for a function.
    _teach_tf2onnx()
    given = [tensor is not None for tensor in inputs]
    results = tf.raw_ops.PyFuncStateless(
        input=[tensor for tensor in inputs if tensor is not None],
        token=_MARK + json.dumps([kind, given, attributes]),
        Tout=[dtype for _, dtype in outputs],
        name=f"{_MARK}{kind}",
    )
    return [tf.ensure_shape(result, shape) for result, (shape, _) in zip(results, outputs, strict=True)]


@contextlib.contextmanager
def mended_tf2onnx() -> Iterator[None]:
    from tf2onnx import tf_loader

    # It would make an input of each tensor that the function has captured, such as a `Normalization`'s mean.
    def freeze(function: Any, input_names: list[str], *args: Any, **kwargs: Any) -> Any:
        captured = {tensor.name for tensor in function.graph.internal_captures}
        input_names[:] = [name for name in input_names if name not in captured]  # the caller reads it again
        return original(function, input_names, *args, **kwargs)

    _teach_tf2onnx()
    original = tf_loader.from_function
    with replaced(tf_loader, "from_function", freeze):
        yield


@functools.cache
def _teach_tf2onnx() -> None:
    from tf2onnx.handler import tf_op

    # It would warn of shapes that the next operation gives.
    logging.getLogger("tf2onnx.shape_inference").addFilter(lambda record: _MARK not in record.getMessage())

    @tf_op("PyFuncStateless")
    class Described:
        @classmethod
        def version_7(cls, graph: Any, node: Any, **unused: Any) -> None:
            token = node.get_attr_str("token")
            if not token.startswith(_MARK):
                raise ValueError(
                    f"'{node.name}' calls Python, which an ONNX file cannot do. Write it with `keras.ops`."
                )
            kind, given, attributes = json.loads(token.removeprefix(_MARK))
            names = iter(node.input)
            inputs = [next(names) if is_given else "" for is_given in given]
            _replace(graph, node, kind, inputs, attributes)

    @tf_op("Erfc")
    class Erfc:
        """The exact GELU has it, and ONNX does not."""

        @classmethod
        def version_9(cls, graph: Any, node: Any, **unused: Any) -> None:
            from tf2onnx import utils

            dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0]))
            one = graph.make_const(utils.make_name("one"), np.ones((), dtype))
            _replace(graph, node, "Sub", [one.output[0], graph.make_node("Erf", node.input).output[0]], {})


def _replace(graph: Any, node: Any, kind: str, inputs: list[str], attributes: dict[str, Any]) -> None:
    same = {"name": node.name, "outputs": node.output}
    same |= {"shapes": node.output_shapes, "dtypes": node.output_dtypes}
    graph.remove_node(node.name)
    graph.make_node(kind, inputs, attributes, **same)


def function_to_onnx(function: Callable[[Named], Named], inputs: dict[str, keras.InputSpec]) -> Any:
    import tf2onnx

    traced = tf.function(lambda *tensors: function(dict(zip(inputs, tensors, strict=True))), autograph=False)
    with mended_tf2onnx():
        return tf2onnx.convert.from_function(traced, _signature(inputs))[0]


def functions_to_litert(
    functions: dict[str, tuple[Callable[[Named], Named], dict[str, keras.InputSpec]]], int8: bool
) -> bytes:
    def traced(name: str, function: Callable[[Named], Named], inputs: dict[str, keras.InputSpec]) -> Any:
        def named(**tensors: Tensor) -> Named:
            return function(tensors)

        named.__name__ = name  # the converter takes it for the signature's
        specs = dict(zip(inputs, _signature(inputs), strict=True))
        return tf.function(named, autograph=False).get_concrete_function(**specs)

    concrete = [traced(name, *pair) for name, pair in functions.items()]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(concrete, tf.Module())
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    return converter.convert()


def _signature(inputs: dict[str, keras.InputSpec]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in inputs.items()]
