"""Wrong answers of Keras's own training, mended or told for the models that hold something of ours.

No layer, loss or metric sees enough to do it alone, so importing this module wraps methods of `keras.Model`.
Other models are left as they are.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend, _internals, _masks
from keras_seqlab._types import Nested


def _holds_ours(model: keras.Model) -> bool:
    parts = [model, *_internals.layers_in(model), *tree.flatten(_internals.compile_arguments(model))]
    return any(kind.__module__.startswith("keras_seqlab.") for part in parts for kind in type(part).__mro__)


def _keep_masks_for_the_metrics(model: keras.Model, outputs: Nested) -> None:
    """JAX hands the metrics the outputs' plain values, which would come without their masks."""
    for output in filter(ops.is_tensor, tree.flatten(outputs)) if _holds_ours(model) else ():
        if (mask := _masks.attached_to(output)) is not None:
            _masks.attach(_backend.primal(output), _backend.primal(mask))


def _warn_of_class_weights_on_sequences(model: keras.Model, arguments: dict[str, Any]) -> None:
    y = arguments.get("y")
    if not arguments.get("class_weight") or len(getattr(y, "shape", ())) != 2 or not _holds_ours(model):
        return
    y = ops.convert_to_numpy(y) if ops.is_tensor(y) else np.asarray(y)
    if y.shape[1] > 1 and not np.allclose(y.sum(axis=1), 1, atol=1e-3):
        warnings.warn(
            "`class_weight` needs one label for each example, but these targets have a label for each time "
            "step. Keras would weight each sequence by the index of its largest label. Pass a "
            "`sample_weight` with a number for each label instead, such as `np.array([1, 5])[y]`, or use "
            "`BucketedDataset(class_weight=...)`.",
            stacklevel=3,
        )


def _given_a_mask(model: keras.Layer) -> Iterator[keras.Layer]:
    """Those of the model's own layers that are known to get a mask."""
    if (graph := _internals.graph_of(model)) is not None:
        for layer, args, kwargs, _ in _internals.calls_in(graph):
            if any(map(_internals.has_symbolic_mask, tree.flatten([args, kwargs]))):
                yield layer
    elif isinstance(model, keras.Sequential):  # without an `Input`, it has no graph before its first batch
        is_masked = False
        for layer in model.layers:
            if is_masked:
                yield layer
            makes_one = isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
            is_masked = makes_one or (is_masked and layer.supports_masking)


def lost_masks(model: keras.Model) -> list[str]:
    """A message for each `TimeDistributed` that is given a mask and drops it, as it does in Keras 3.16."""
    masked = (layer for part in [model, *_internals.layers_in(model)] for layer in _given_a_mask(part))
    return [
        f"The TimeDistributed '{layer.name}' drops the mask, so the later layers, the loss and the metrics "
        "count padding. A `Dense` treats each time step alone anyway, so use it without the wrapper, which "
        "has no weights of its own. For another layer, set `supports_masking = True` on the wrapper, and "
        "again after each `load_model`."
        for layer in dict.fromkeys(masked)
        if type(layer) is keras.layers.TimeDistributed and not layer.supports_masking
    ]


def _warn_of_lost_masks(model: keras.Model, _: dict[str, Any]) -> None:
    is_first_since_compile = getattr(model, "train_function", None) is None
    if is_first_since_compile and _holds_ours(model):
        for message in lost_masks(model):
            warnings.warn(message, stacklevel=3)


_internals.after_each_loss_on_jax(_keep_masks_for_the_metrics)
_internals.before_training(_warn_of_class_weights_on_sequences)
_internals.before_training(_warn_of_lost_masks)
