"""A recurrent layer's `context`: tensors that every step may read, such as the memory of an attention."""

import dataclasses
import inspect
import reprlib
import warnings
from typing import Any

import keras
from keras import ops, tree

from keras_seqlab import _backend, _checks, _internals, _masks
from keras_seqlab._types import Nested, Tensor


@dataclasses.dataclass(frozen=True)
class Context:
    """What a cell offers as `context` and `context_mask`. Copies share the record of whether it was read."""

    values: Nested
    masks: Nested
    is_masked: bool  # False where all the masks were made up
    reads: set[str] = dataclasses.field(default_factory=set)

    def read(self, name: str) -> Nested:
        self.reads.add(name)
        return self.values if name == "context" else self.masks


def received(layer: keras.Layer, sequences: Tensor, context: Nested, context_mask: Nested) -> Context | None:
    """The checked arguments of a call, with zeros at padding and a mask for each tensor."""
    owner = f"{type(layer).__name__} '{layer.name}'"
    if context is None:
        if context_mask is not None:
            raise ValueError(f"{owner} received a `context_mask` without a `context`. Pass both, or neither.")
        return None
    tensors = tree.flatten(context)
    if not tensors or not all(hasattr(tensor, "shape") for tensor in tensors):
        raise ValueError(
            f"`context` of {owner} must be a tensor, or a tuple or dictionary of tensors. Received: "
            f"{reprlib.repr(context)}"
        )
    given = [
        _masks.attached_to(tensor) if mask is None else ops.convert_to_tensor(mask)
        for tensor, mask in zip(tensors, _mask_for_each(owner, context, context_mask), strict=True)
    ]
    pairs = [
        _with_mask(owner, sequences, tensor, mask, layer.compute_dtype)
        for tensor, mask in zip(tensors, given, strict=True)
    ]
    values, masks = (tree.pack_sequence_as(context, parts) for parts in zip(*pairs, strict=True))
    return Context(values, masks, any(mask is not None for mask in given))


def _mask_for_each(owner: str, context: Nested, masks: Nested) -> list[Tensor | None]:
    tensors = tree.flatten(context)
    # A matrix beside sequences may be (batch, features), and the mask could fit it by chance.
    is_for_all = hasattr(masks, "shape") and all(len(tensor.shape) > 2 for tensor in tensors)
    if masks is None or is_for_all or not tree.is_nested(context):
        return [masks] * len(tensors)
    if _paths(masks) != _paths(context):
        raise ValueError(
            f"`context_mask` of {owner} must be nested like its `context`, of shapes {shapes_of(context)}, "
            "with None for a tensor that has no mask. A single mask works only if every tensor has the shape "
            "(batch, steps, ...)."
        )
    return tree.flatten(masks)


def _with_mask(owner: str, sequences: Tensor, tensor: Tensor, mask: Any, dtype: str) -> tuple[Tensor, Tensor]:
    tensor = ops.convert_to_tensor(tensor)
    tensor = ops.cast(tensor, dtype) if keras.backend.is_float_dtype(tensor.dtype) else tensor
    shape, message = tuple(tensor.shape), f"`context` of {owner} needs the batch size of the sequences"
    if not _checks.shapes_agree(shape[:1], tuple(sequences.shape[:1])):
        raise ValueError(f"{message}, {sequences.shape[0]}, as its first axis. Received shape {shape}.")
    tensor = _backend.require_sizes(tensor, ops.shape(sequences)[:1], f"{message}.")
    if mask is None:
        return tensor, ops.ones(ops.shape(tensor)[:2], "bool")
    rank, message = len(mask.shape), f"`context_mask` of {owner} must cover the first axes of the context"
    least = 2 if len(shape) > 2 else 1  # lengths would pass for a mask that is true for every sequence
    if rank < least or not _checks.shapes_agree(tuple(mask.shape), shape[:rank]):
        raise ValueError(
            f"{message}, as (batch, steps) does, and is false at padding. Received shape "
            f"{tuple(mask.shape)} for a context of shape {shape}."
        )
    mask = _masks.as_booleans(mask, "context_mask")
    mask = _backend.require_sizes(mask, ops.shape(tensor)[:rank], f"{message}.")
    return _masks.zero_padding(tensor, mask), mask


def check_read(layer: Any, context: Context | None) -> None:
    """For use after the loop, which has called or traced `step` at least once on every backend."""
    if context is None:
        return
    owner = f"{type(layer).__name__} '{layer.name}'"
    if "context" not in context.reads:
        raise ValueError(
            f"{owner} was given a `context`, and its cell never reads `cell.context`, so it would have no "
            "effect. Leave it out, or read it in a subclass's `step`."
        )
    if context.is_masked and "context_mask" not in context.reads:
        warnings.warn(
            f"The `context` of {owner} has a mask, and its cell never reads `cell.context_mask`. The cell "
            "sees zeros at the padding, which would still count in a softmax or a mean. Keep them out, as in "
            "`ops.where(cell.context_mask, scores, -1e9)`.",
            stacklevel=2,
        )


def shapes_of(context: Nested) -> Nested:
    def shape_of(x: Tensor) -> tuple[int | None, ...]:
        # In an export JAX has symbols for the open sizes, and `tree` would not take those for a shape.
        return tuple(size if isinstance(size, int) else None for size in x.shape)

    return tree.map_structure(lambda x: shape_of(x) if hasattr(x, "shape") else None, context)


def build_for(layer: keras.Layer, sequences: Tensor, context: Nested) -> None:
    """Builds the layer as a call would. A subclass's own `build` may take one shape alone."""
    if not layer.built:
        is_asked = context is not None and "context_shape" in inspect.signature(type(layer).build).parameters
        layer.build(tuple(sequences.shape), *([shapes_of(context)] if is_asked else []))


def check_widths(layer: keras.Layer, context: Nested, built_for: Nested) -> None:
    """The number of steps may change from call to call, but not the nesting, a rank or a sequence's width."""

    def widths(shapes: Nested) -> Nested:
        return tree.map_shape_structure(lambda shape: str((len(shape), shape[2:])), shapes)

    found, expected = widths(shapes_of(context)), widths(built_for)
    is_known = not any("None" in width for width in tree.flatten((found, expected)))
    if _paths(found) != _paths(expected) or (is_known and tree.flatten(found) != tree.flatten(expected)):
        raise ValueError(
            f"{type(layer).__name__} '{layer.name}' was built for a `context` of shape {built_for}. Received "
            f"{shapes_of(context)}. Use a separate layer for each width."
        )


def suit_build_to_call(layer: keras.Layer, base: type[keras.Layer]) -> None:
    """Keras refuses a `build` of two shapes unless `call` names both tensors, as a subclass's may not."""
    names = inspect.signature(layer.call).parameters
    if type(layer).build is base.build and not ("sequences" in names and "context" in names):
        _internals.build_from_first_shape(layer)


def _paths(nested: Nested) -> list[tuple]:
    return [path for path, _ in tree.flatten_with_path(nested)]
