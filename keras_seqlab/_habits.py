"""Two wrong answers of Keras's own training, mended or told for the models that hold something of ours.

No layer, loss or metric sees enough to do it alone, so importing this module wraps methods of `keras.Model`.
Other models are left as they are.
"""

import warnings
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


_internals.after_each_loss_on_jax(_keep_masks_for_the_metrics)
_internals.before_training(_warn_of_class_weights_on_sequences)
