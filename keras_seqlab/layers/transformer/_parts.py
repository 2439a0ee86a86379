"""Ways to use sublayers and tables that are quick, and behave alike on every backend."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend, _internals
from keras_seqlab._config import clone
from keras_seqlab._types import Nested, Tensor

_STOCK = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.LayerNormalization)
_MAP_OF_EACH_STEP = re.compile(r"bt(\w+),\1(\w+)->bt\2")


def dense(owner: keras.Layer, name: str, input_dim: int, units: int, **options: Any) -> keras.Layer:
    """A built sublayer of `owner`, with a copy of its `kernel_initializer`."""
    options |= {"kernel_initializer": clone(owner.kernel_initializer), "trainable": owner.trainable}
    layer = keras.layers.Dense(units, dtype=owner.dtype_policy, name=name, **options)
    layer.build((None, input_dim))
    return layer


def norm(owner: keras.Layer, name: str, width: int, use_bias: bool = True) -> keras.Layer:
    options = {"center": use_bias, "dtype": owner.dtype_policy, "trainable": owner.trainable, "name": name}
    layer = keras.layers.LayerNormalization(epsilon=owner.layer_norm_epsilon, **options)
    layer.build((None, None, width))
    return layer


def run(owner: keras.Layer, layer: keras.Layer, inputs: Tensor, *args: Any, **kwargs: Any) -> Nested:
    """`layer(inputs, ...)` for a sublayer of `owner`, without Keras's bookkeeping where that changes nothing.

    On PyTorch it takes longer than a small layer's arithmetic. Pass tensors, and every mask and `training`
    that the layer takes. The output of a stock layer may come without a mask.
    """
    if not _may_bypass(owner, layer, inputs):
        return layer(inputs, *args, **kwargs)
    is_norm = type(layer) is keras.layers.LayerNormalization and not layer.rms_scaling
    if is_norm and layer.axis in ([-1], [len(inputs.shape) - 1]):
        gain, offset = (None if weight is None else weight.value for weight in (layer.gamma, layer.beta))
        if (outputs := _backend.fused_norm(inputs, gain, offset, layer.epsilon)) is not None:
            return outputs
    return layer.call(inputs, *args, **kwargs)


def project(owner: keras.Layer, dense: keras.Layer, sequences: Tensor) -> Tensor:
    """`dense(sequences)` for a sublayer of `owner`, as one product of matrices. It may drop the mask."""
    axes = _summed_axes(dense) if _may_bypass(owner, dense, sequences) else 0
    if not axes:
        return at_once(dense, sequences)
    kernel, bias = dense.kernel, None if dense.bias is None else dense.bias.value
    kernel = kernel.value if isinstance(kernel, keras.Variable) else kernel  # with LoRA, it is a sum already
    # `cache_of` runs outside its layer's call, where weights read in the dtype of whoever called it.
    if (kernel if bias is None else bias).dtype != sequences.dtype:
        return at_once(dense, sequences)
    outputs = _backend.affine(sequences, kernel, bias, axes)
    return outputs if dense.activation is None else dense.activation(outputs)


def maps_each_step(owner: keras.Layer, dense: keras.Layer, sequences: Tensor) -> bool:
    """Whether nobody would notice if `project` were given only some of the steps."""
    activation = getattr(dense, "activation", None)
    is_stock = inspect.isfunction(activation) and activation.__module__.startswith(
        ("keras.", "keras_seqlab.")
    )
    return is_stock and _may_bypass(owner, dense, sequences)


def _may_bypass(owner: keras.Layer, layer: keras.Layer, inputs: Tensor) -> bool:
    return (
        _is_as_made(layer)
        and _backend.may_bypass(layer, inputs)
        and _internals.needs_no_wrapping(layer, owner, inputs)
    )


def is_unobserved(layer: keras.Layer) -> bool:
    """Whether only the layer's output counts, since nobody's code or penalty sees what goes on inside."""
    return all(
        _is_as_made(part)
        and not (_backend.is_hooked(part) or _internals.is_calibrated(part))
        and part.activity_regularizer is None
        and vars(part).get("_activity_regularizer") is None  # attention keeps its own there
        for part in (layer, *_internals.layers_in(layer))
    )


def _is_as_made(layer: keras.Layer) -> bool:
    """Whether its code is Keras's or ours, and neither a user nor `gradients` has put anything in."""
    is_known = type(layer) in _STOCK or type(layer).__module__.startswith(__package__)
    return is_known and vars(layer).keys().isdisjoint(("call", "forward", "_watch_lookup"))


def _summed_axes(layer: keras.Layer) -> int:
    """For a layer that is `activation(tensordot(inputs, kernel, axes) + bias)`, `axes`. Otherwise 0."""
    if type(layer) is keras.layers.EinsumDense and (found := _MAP_OF_EACH_STEP.fullmatch(layer.equation)):
        return len(found[1]) if layer.bias_axes in (found[2], None) else 0
    return int(type(layer) is keras.layers.Dense)


def at_once(function: Callable[[Tensor], Tensor], sequences: Tensor) -> Tensor:
    """`function(sequences)`, for a function that maps each step alone, run on the sequences joined into one.

    TensorFlow would otherwise do a matrix product for each sequence, and add up as many kernel gradients.
    """
    if _backend.may_reach_tf2onnx():  # it merges adjacent reshapes wrongly, as with one attention head
        return function(sequences)
    joined = function(ops.reshape(sequences, (1, -1, *sequences.shape[2:])))
    return ops.reshape(joined, (*ops.shape(sequences)[:2], *joined.shape[2:]))


def as_matrix(function: Callable[[Tensor], Tensor], sequences: Tensor) -> Tensor:
    """`at_once` for a function that takes (steps, features) too, such as the product with a vocabulary.

    On a CPU, XLA copies the outputs' gradient to transpose it if they have a third axis.
    """
    if _backend.may_reach_tf2onnx():
        return function(sequences)
    joined = function(ops.reshape(sequences, (-1, sequences.shape[2])))
    return ops.reshape(joined, (*ops.shape(sequences)[:2], joined.shape[1]))


class _Lookup(keras.Layer):
    """Inside a layer without `autocast`, weights read in their own dtype."""

    def call(self, ids: Tensor, owner: keras.Layer) -> Tensor:
        table = owner.embeddings
        # TensorFlow would give the gradient as a row for each lookup, and Keras's optimizers square and clip
        # those without adding up the rows of a repeated id. The reshape makes it add them.
        return ops.take(ops.reshape(table, table.shape), ids, axis=0)


_LOOKUP = _Lookup(name="lookup", autocast=False, dtype="float32")


def look_up(owner: keras.Layer, ids: Tensor) -> Tensor:
    """`owner.embeddings[ids]`. It casts last: in 16 bits, a frequent id's gradient would stop adding up."""
    is_plain = owner.compute_dtype == owner.variable_dtype and _backend.pays_for_each_call(_LOOKUP, ids)
    rows = _LOOKUP.call(ids, owner=owner) if is_plain else None
    # A model in mixed precision casts even the table of a float32 layer.
    if rows is None or keras.backend.standardize_dtype(rows.dtype) != owner.variable_dtype:
        rows = _LOOKUP(ids, owner=owner)
    if watch := vars(owner).get("_watch_lookup"):  # `gradients` takes derivatives for the rows
        rows = watch(rows, ids)
    return ops.cast(rows, owner.compute_dtype)
