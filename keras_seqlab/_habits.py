"""Wrong answers of Keras's own training, mended or told for the models that hold something of ours.

No layer, loss or metric sees enough to do it alone, so importing this module wraps methods of `keras.Model`.
Other models are left as they are.
"""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend, _internals, _masks
from keras_seqlab._types import Nested


def _is_ours(part: Any) -> bool:
    return any(kind.__module__.startswith("keras_seqlab.") for kind in type(part).__mro__)


def _holds_ours(model: keras.Model) -> bool:
    parts = [model, *_internals.layers_in(model), *tree.flatten(_internals.compile_arguments(model))]
    return any(map(_is_ours, parts))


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


def _given_a_mask(model: keras.Layer, is_masked: bool = False) -> Iterator[keras.Layer]:
    """The model's layers that are known to get a mask. `is_masked` says that the model itself gets one."""
    graph = _internals.graph_of(model)
    if isinstance(model, keras.Sequential) and (graph is None or is_masked):  # no `Input`, or no mask on it
        for layer in model.layers:
            if is_masked:
                yield layer
                yield from _given_a_mask(layer, is_masked)
            makes_one = isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
            is_masked = makes_one or (is_masked and layer.supports_masking)
    elif graph is not None:
        for layer, args, kwargs, _ in _internals.calls_in(graph):
            if any(map(_internals.has_symbolic_mask, tree.flatten([args, kwargs]))):
                yield layer
                yield from _given_a_mask(layer, is_masked=True)


def lost_masks(model: keras.Model) -> list[str]:
    """If the model loses its mask in a `TimeDistributed`, as in Keras 3.16, a message for each of those."""
    parts = _internals.layers_in(model)
    dropping = [part for part in parts if type(part) is keras.layers.TimeDistributed]
    dropping = [layer for layer in dropping if not layer.supports_masking]
    masked = [layer for part in [model, *parts] for layer in _given_a_mask(part)]
    # Those after the first would get the mask once that one is mended.
    dropping = list(itertools.dropwhile(lambda layer: layer not in masked, dropping))
    return [
        f"The TimeDistributed '{layer.name}' drops the mask, so the later layers, the loss and the metrics "
        "count padding. A `Dense` treats each time step alone anyway, so use it without the wrapper, which "
        "has no weights of its own. For another layer, set `supports_masking = True` on the wrapper, and "
        "again after each `load_model`. If the mask has a further axis, such as the characters of each "
        "word, give the next layer a `mask=` of shape (batch, time) instead."
        for layer in dropping
    ]


def _warn_of_lost_masks(model: keras.Model, _: dict[str, Any]) -> None:
    is_first_since_compile = getattr(model, "train_function", None) is None
    if is_first_since_compile and _holds_ours(model):
        for message in lost_masks(model):
            warnings.warn(message, stacklevel=3)


def _warn_of_a_spent_schedule(model: keras.Model, arguments: dict[str, Any]) -> None:
    schedule = _internals.schedule_of(getattr(model, "optimizer", None))
    if not _is_ours(schedule) or (total := getattr(schedule, "total_steps", None)) is None:
        return
    # A resumed run repeats the whole call, so the batches that are done are among those planned.
    kinds = [kind for each in tree.flatten(arguments.get("callbacks")) for kind in type(each).__mro__]
    resumes = any(kind.__name__ in ("Resume", "BackupAndRestore") for kind in kinds)
    done = 0 if resumes else _internals.batches_done(model.optimizer)
    if done >= total or done + _batches_planned(arguments) > 1.1 * total:
        warnings.warn(
            f"The learning rate is 0 after `total_steps={total}` batches, and this training goes on beyond "
            "them without learning anything. Compile with a new optimizer whose `total_steps` counts the "
            "batches of all epochs, such as `epochs * len(data)`.",
            stacklevel=3,
        )


def _batches_planned(arguments: dict[str, Any]) -> float:
    """About how many batches a call of `fit` trains on, or 0 if that is unknown."""
    x: Any = arguments.get("x")
    epochs = arguments.get("epochs", 1) - arguments.get("initial_epoch", 0)
    if steps := arguments.get("steps_per_epoch"):
        return epochs * steps
    if not tree.is_nested(x) and not hasattr(x, "shape"):  # it yields batches
        with contextlib.suppress(TypeError, NotImplementedError):
            return epochs * len(x)
    shape: Any = getattr(next(iter(tree.flatten(x)), None), "shape", ())
    if "epochs" not in arguments or not len(shape):  # `train_on_batch` takes any number of examples
        return 0
    examples = (shape[0] or 0) * (1 - (arguments.get("validation_split") or 0))
    return epochs * examples / (arguments.get("batch_size") or 32)


def _warn_of_accuracy_on_a_crf(model: keras.Model, _: dict[str, Any]) -> None:
    """Keras's accuracy fails on a CRF's potentials, except in a batch of one, where it means nothing."""
    given = _internals.compile_arguments(model)
    if not _is_ours(loss := given.get("loss")) or type(loss).__name__ != "CRF":
        return
    for metric in tree.flatten([given.get("metrics"), given.get("weighted_metrics")]):
        name = metric if isinstance(metric, str) else type(metric).__name__
        is_of_keras = isinstance(metric, str) or type(metric).__module__.startswith("keras.")
        if is_of_keras and name.lower().endswith(("acc", "accuracy")):
            warnings.warn(
                f"Keras's metric '{name}' cannot read the output of a CRF, which scores whole sequences of "
                "tags. Compile with `metrics=[ksl.metrics.TokenAccuracy()]` instead.",
                stacklevel=3,
            )


_internals.after_each_loss_on_jax(_keep_masks_for_the_metrics)
_internals.before_training(
    _warn_of_accuracy_on_a_crf,
    _warn_of_class_weights_on_sequences,
    _warn_of_lost_masks,
    _warn_of_a_spent_schedule,
)
