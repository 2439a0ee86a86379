"""Whether a model and its copy give the same answers, tried on a made-up batch."""

import warnings

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend, _host, _internals
from keras_seqlab._types import Nested

_FREE_SIZES = (8, 128)  # the second is for models that shorten their input a lot

Outputs = list[tuple[np.ndarray, np.ndarray | None]]  # each with its mask


def differences(model: keras.Model, copy: keras.Model) -> list[str]:
    """A message for what differs."""
    if not getattr(model, "inputs", None):
        return []
    for size in _FREE_SIZES:
        batches = [_batch(model, size, padded) for padded in (False, True)]
        try:
            whole, again, padded = (_outputs(model, batch) for batch in (batches[0], *batches))
            break
        except Exception:  # each framework has its own for an input that does not fit
            continue
    else:
        return [f"'{model.name}' does not run on a test batch. Compare it with its copy on your own data."]
    tolerance = (
        1e-3 if all(layer.compute_dtype == "float32" for layer in _internals.layers_in(model)) else 0.1
    )
    if not _agree(whole, again, tolerance):  # it draws random numbers even outside training
        return []
    if not _agree(whole, _outputs(copy, batches[0]), tolerance):
        return [
            f"The copy of '{model.name}' gives other outputs, even without padding. A layer has a setting "
            "that its `get_config` lacks. Set it on the copy too."
        ]
    if not _agree(padded, _outputs(copy, batches[1]), tolerance):
        return [
            f"On padded sequences the copy of '{model.name}' gives other outputs or another loss, because "
            "the original counts padding. Usually a built-in layer drops the mask, as the recurrent ones do "
            "in Keras 3.16, while its replacement passes it on. It also happens when a layer that ignores "
            "masks follows attention, which here outputs zeros at padding. Evaluate the copy on your own "
            "data, and wrap any convolutions and poolings in `ksl.layers.Masked`."
        ]
    return []


def _batch(model: keras.Model, free_size: int, padded: bool) -> Nested:
    """Ones, which are valid ids too. With `padded`, the sequences end or begin with padding, in turn."""
    maskings = [layer for layer in _internals.layers_in(model) if isinstance(layer, keras.layers.Masking)]

    def values(tensor: keras.KerasTensor) -> np.ndarray:
        rows, *sizes = tensor.shape
        x = np.ones((rows or 2, *(size or free_size for size in sizes)))
        if padded and sizes:
            filler = maskings[0].mask_value if maskings and keras.backend.is_float_dtype(tensor.dtype) else 0
            x[::2, (x.shape[1] + 1) // 2 :] = x[1::2, : x.shape[1] // 2] = filler
        return x.astype(str if tensor.dtype == "string" else tensor.dtype)

    return tree.map_structure(values, model.inputs[0] if isinstance(model, keras.Sequential) else model.input)


def _outputs(model: keras.Model, batch: Nested) -> Outputs:
    with keras.StatelessScope(), warnings.catch_warnings(action="ignore"):  # stateful layers stay as they are
        outputs = _backend.without_gradients(lambda x: model(x))(
            tree.map_structure(ops.convert_to_tensor, batch)
        )
    return [(_host.array("outputs", y), _host.mask_of("outputs", y, 2)) for y in tree.flatten(outputs)]


def _agree(first: Outputs, second: Outputs, tolerance: float) -> bool:
    for (wanted, mask), (found, other_mask) in zip(first, second, strict=True):
        if mask is None and other_mask is not None and not other_mask.all():
            return False
        if wanted.dtype.kind in "SUO":
            continue
        wanted, found = (y.astype("float32")[... if mask is None else mask] for y in (wanted, found))
        scale = np.abs(np.nan_to_num(wanted)).max(initial=0)
        if not np.allclose(found, wanted, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True):
            return False
    return True
