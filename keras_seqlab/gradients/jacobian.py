"""How much each input step matters to the outputs at one step."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _masks
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients import _forward
from keras_seqlab.gradients._forward import Forward, Masked
from keras_seqlab.gradients._objective import value_and_gradient
from keras_seqlab.gradients._taps import Taps

Key = str | int | None


def sequential_jacobian(
    model: keras.Layer,
    x: Nested,
    *,
    step: int | Sequence[int] | None = None,
    outputs: int | Sequence[int] | None = None,
    input_key: Key = None,
    output_key: Key = None,
    mask: Tensor | None = None,
) -> np.ndarray:
    """Computes how much the outputs at one time step depend on the inputs at every time step.

    This is the sequential Jacobian of Graves (2012). For sequence `b` of the batch:

        J[b, k, u, j] = ∂y[b, step, k] / ∂x[b, u, j]

    If the input holds token ids, `x[b, u]` stands for the vector that the model's `Embedding` looks up. The
    model runs as it does in `predict`, and is not changed. Each output takes one backward pass for the whole
    batch.

    Args:
        model: Any Keras model or layer over sequences.
        x: One batch of its inputs.
        step: The time step of the output, or one for each sequence. The default is each sequence's last
            non-padding step. Leave it out for an output without a time axis.
        outputs: The indices on the output's last axis to differentiate. The default is all of them.
        input_key, output_key: The key or position of the input and of the output, if the model has several,
            as in `input_key="encoder_token_ids"`. An input named "token_ids" is chosen by default.
        mask: (batch, time), false at padding. It is for an input of features, if the model makes no mask of
            its own.

    Returns:
        An array of shape (batch, outputs, time, features).

    Example:
        >>> layer = ksl.layers.GRU(4, return_sequences=True)
        >>> jacobian = ksl.gradients.sequential_jacobian(layer, np.ones((2, 5, 3)), step=2)
        >>> jacobian.shape, bool(jacobian[:, :, 3:].any())
        ((2, 4, 5, 3), False)
    """
    if input_key is None and isinstance(x, Mapping) and "token_ids" in x:
        input_key = "token_ids"
    inputs = Masked.split(x)
    place = _place(inputs.values, input_key, "input")
    chosen = tree.flatten(inputs.values)[place]
    if len(chosen.shape) < 2 or 0 in chosen.shape:
        raise ValueError(
            f"`x` needs the shape (batch, time, ...), with no empty axis. Received {tuple(chosen.shape)}."
        )
    if mask is not None:
        inputs.masks[place] = _masks.resolve(chosen, mask)
    forward = Forward(model, inputs.joined())
    values = forward.values()
    embeddings = [
        each for each in [model, *_forward.layers_in(model)] if isinstance(each, keras.layers.Embedding)
    ]

    def call(values: Nested, inputs: Masked, taps: Taps) -> Tensor:
        with forward.scope(*values), taps.installed():
            results = forward(inputs)
        return tree.flatten(results)[_place(results, output_key, "output")]

    @_forward.compiled
    def survey(values: Nested, inputs: Masked) -> Nested:
        taps = Taps(embeddings)
        output = Masked.split(call(values, inputs, taps))
        return output, {index: each[1:] for index, each in enumerate(taps.calls) if each.ids is not None}

    (output, (output_mask,)), lookups = survey(values, inputs)
    ids = ops.convert_to_numpy(chosen)
    readers: list[int] = []
    if lookups and (ids == np.round(ids)).all():
        other_ids = np.where(ids > 1, ids - 1, ids == 0).astype(ids.dtype)
        other_lookups = survey(values, _with_leaf(inputs, place, ops.convert_to_tensor(other_ids)))[1]
        readers = _readers(ids, lookups, other_ids, other_lookups)
    if not readers and not _forward.is_float(chosen):
        raise ValueError(
            f"The input holds {ids.dtype}, which has no derivative, and no `keras.layers.Embedding` of the "
            "model reads it. Choose another input, or pass features as floats."
        )
    if readers and mask is not None:
        raise ValueError("An embedding would discard `mask`. Build it with `mask_zero=True`, and pad with 0.")
    if output_mask is None and tuple(output.shape[:2]) == ids.shape[:2]:  # Keras's own layers may drop it
        zero_is_padding = readers and any(each.mask_zero for each in embeddings)
        output_mask = ops.not_equal(chosen, 0) if zero_is_padding else inputs.masks[place]
    steps = _steps(step, tuple(output.shape), output_mask)
    width = int(np.prod(output.shape[1 if steps is None else 2 :]))
    wanted = _indices("outputs", range(width) if outputs is None else outputs, width).reshape(-1)

    @_forward.compiled
    def derivative(
        values: Nested, inputs: Masked, point: Nested, steps: Tensor | None, seed: Tensor
    ) -> Nested:
        def value(point: Nested) -> Tensor:
            if readers:
                output = call(values, inputs, Taps(embeddings, point))
            else:
                output = call(values, _with_leaf(inputs, place, point), Taps([]))
            output = output if steps is None else _masks.gather_steps(output, steps[:, None])
            # Sequences do not affect each other, so their sum gives each one's own derivatives.
            return ops.sum(ops.take(ops.reshape(output, (-1, width)), seed, axis=1))

        return value_and_gradient(value, point)[1]

    point = {index: lookups[index][0] for index in readers} if readers else chosen
    columns = []
    for index in wanted:
        found = derivative(values, inputs, point, *_forward.tensors([steps, np.array([index], "int32")]))
        columns.append(
            np.concatenate([np.atleast_3d(part) for part in tree.flatten(_forward.arrays(found))], -1)
        )
    return np.stack(columns, axis=1).astype("float64" if model.variable_dtype == "float64" else "float32")


def _place(nested: Nested, key: Key, role: str) -> int:
    """Where among the leaves of `nested` the one under `key` stands."""
    paths = [path for path, _ in tree.flatten_with_path(nested)]
    if key is None and len(paths) == 1:
        return 0
    if (key,) not in paths:
        keys = [path[0] for path in paths if len(path) == 1]
        remedy = f"Choose one of {keys}" if keys else "Leave it out"
        raise ValueError(
            f"`{role}_key` must name one array among the model's {role}s. {remedy}. "
            f"Received: {role}_key={key!r}"
        )
    return paths.index((key,))


def _with_leaf(inputs: Masked, place: int, leaf: Tensor) -> Masked:
    leaves = tree.flatten(inputs.values)
    leaves[place] = leaf
    return Masked(tree.pack_sequence_as(inputs.values, leaves), inputs.masks)


def _indices(name: str, given: Any, size: int) -> np.ndarray:
    indices = np.asarray(
        given if isinstance(given, numbers.Number | Sequence) else ops.convert_to_numpy(given)
    )
    whole = indices.dtype.kind in "iu" and indices.ndim <= 1 and indices.size
    if not whole or indices.min() < -size or indices.max() >= size:
        raise ValueError(
            f"`{name}` must hold integers from {-size} to {size - 1}. Received: {name}={given!r}"
        )
    return (indices.astype("int64") % size).astype("int32")


def _steps(step: Any, shape: tuple[int, ...], mask: Tensor | None) -> np.ndarray | None:
    """The output step of each sequence, or None for an output without a time axis."""
    if len(shape) < 3:
        if step is not None:
            raise ValueError(
                f"The output has the shape {shape}, without a time axis. Leave `step` out, or use "
                f"`return_sequences=True`. Received: step={step!r}"
            )
        return None
    if step is None and mask is not None:
        step = (np.arange(shape[1]) * ops.convert_to_numpy(mask).reshape(*shape[:2], -1).any(-1)).max(axis=1)
    steps = _indices("step", -1 if step is None else step, shape[1])
    if steps.shape not in [(), shape[:1]]:
        raise ValueError(
            f"`step` must be one integer, or one for each of {shape[0]} sequences. Received: step={step!r}"
        )
    return np.broadcast_to(steps, shape[:1])


def _readers(ids: np.ndarray, lookups: Nested, other_ids: np.ndarray, other_lookups: Nested) -> list[int]:
    """The lookups that read the input: they change when it does, and hold its ids, or 0 at padding."""
    readers, derived = [], False
    for index in sorted(lookups):
        first, second = (ops.convert_to_numpy(found[index][1]) for found in (lookups, other_lookups))
        if np.array_equal(first, second):
            continue
        derived = True
        pairs = [(first, ids), (second, other_ids)]
        if first.size == ids.size and first.shape[:2] == ids.shape[:2]:
            pairs = [(seen.reshape(ids.shape), given) for seen, given in pairs]
            if all(((seen == given) | (seen == 0)).all() for seen, given in pairs):
                readers.append(index)
    if derived and not readers:
        raise ValueError(
            "The model changes the input's ids before an embedding reads them, so the vectors cannot be "
            "matched with its steps. Pass the part of the model that starts at the embedding."
        )
    return readers
