"""A layer's call under `keras.RematScope`, which computes it again in the backward pass.

Keras hands the call to the framework as it is. JAX would then trace its flags, masks would be lost, and the
second run would draw other random numbers. So the call is made a pure function of tensors first.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_seqlab import _internals, _masks
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.layers._overlay import Overlay


def rematerialized_call(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Callable:
    """Takes the place of the layer's method of this name, which Keras calls with the arguments at hand."""
    if keras.Layer.rematerialized_call(layer, call, *args, **kwargs) is call:
        return call
    if _internals.remat_mode(layer) == "activations":  # a cell's gates are too small to be worth it
        return call
    for part in _internals.layers_in(layer):
        if type(part).rematerialized_call is not rematerialized_call:
            _internals.cancel_remat(part)  # it is computed again with this layer
    return lambda *args, **kwargs: _recomputed(layer, call, (args, kwargs))


def _recomputed(layer: keras.Layer, call: Callable, arguments: Nested) -> Nested:
    # By the second run the seeds and states have moved on, and any noise on the weights is gone.
    # The reshape reads a variable without a copy. TensorFlow would otherwise add its gradient twice.
    values = [ops.reshape(each, each.shape) if each.trainable else ops.copy(each) for each in layer.variables]
    inputs, with_inputs = _apart((values, arguments))
    # TensorFlow takes floats alone. The others need no derivative, so the function may close over them.
    floats = {at: tensor for at, tensor in enumerate(inputs) if keras.backend.is_float_dtype(tensor.dtype)}
    found: dict[str, Any] = {}

    def pure(*tensors: Tensor) -> list[Tensor]:
        given = dict(enumerate(inputs)) | dict(zip(floats, tensors, strict=True))
        values, (args, kwargs) = with_inputs(given.values())
        with Overlay(zip(layer.variables, values, strict=True)) as overlay:
            outputs = call(*args, **kwargs)
        found["updated"] = list(overlay.updated.values())
        updates = list(map(overlay.get_current_value, found["updated"]))
        results, found["with_results"] = _apart((outputs, updates, overlay.losses))
        return results

    results = keras.remat(pure)(*floats.values())
    outputs, updates, losses = found["with_results"](results)
    for variable, value in zip(found["updated"], updates, strict=True):
        variable.assign(value)
    layer.add_loss(losses)
    return outputs


def _apart(nested: Nested) -> tuple[list[Tensor], Callable[[Any], Nested]]:
    """The tensors in `nested` and their masks, and a function that puts others in their places."""
    leaves = tree.flatten(nested)
    masks = [_masks.attached_to(leaf) if ops.is_tensor(leaf) else None for leaf in leaves]

    def together(tensors: Any) -> Nested:
        given = iter(tensors)
        filled = [next(given) if ops.is_tensor(leaf) else leaf for leaf in leaves]
        for index, mask in enumerate(masks):
            if mask is not None:
                filled[index] = _masks.attach(filled[index], next(given))
        return tree.pack_sequence_as(nested, filled)

    return [leaf for leaf in [*leaves, *masks] if ops.is_tensor(leaf)], together
