"""How each kind of layer that remembers earlier steps goes on from one chunk to the next.

A stage is a pure function of a chunk and its states. Its shapes depend on the chunk's shape alone, so that it
can be compiled and exported. Every state starts at zero, so that any caller can make or reset it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops, tree

from keras_seqlab import _backend, _masks
from keras_seqlab._internals import stand_in_for
from keras_seqlab._types import Named, Nested, Shape, Tensor
from keras_seqlab.layers import Masked, Recurrent, Subsample
from keras_seqlab.layers._graph import Slot
from keras_seqlab.layers._precision import at_least_float32

Specs = dict[str, tuple[Shape, str]]  # each state's shape, without the batch axis, and dtype


class Chunk(NamedTuple):
    steps: Tensor  # (batch, time, ...)
    present: Tensor | None  # (batch, time): where the sequence has a step at all. None is everywhere
    mask: Tensor | None  # (batch, time): the mask that the layer would read in the whole model
    final: Tensor | None  # (batch,): the sequences that end with this chunk, which then has one step

    @property
    def real(self) -> Tensor | None:
        """The steps that the layer reads."""
        if self.present is None or self.mask is None:
            return self.mask if self.present is None else self.present
        return ops.logical_and(self.present, self.mask)


class Result(NamedTuple):
    outputs: Nested
    state: Named
    present: Tensor | None = None  # from a layer that changes the length: which outputs are complete


class Stage(NamedTuple):
    run: Callable[..., Result]  # of a chunk, the states and the call's other arguments
    specs: Specs


class Window(NamedTuple):
    """Output `k` reads `span` steps from step `k * stride` on, after `front` zeros are put first."""

    span: int
    stride: int
    front: int = 0
    flushes: bool = False  # whether the end of the sequence completes a window that has begun

    @property
    def first_end(self) -> int:
        return self.span - 1 - self.front

    @property
    def keeps_the_length(self) -> bool:
        """Whether each step keeps its place. `Subsample(1)` moves the real ones to the front."""
        return self.stride == 1 and self.first_end == 0 and not self.flushes


def recurrent(layer: Recurrent, is_masked: bool, has_a_start: bool) -> Stage:
    # It returns the states as they are carried, in at least float32, and leaves those of `stateful` alone.
    stepping = stand_in_for(
        layer,
        return_state=True,
        stateful=False,
        autocast=False,
        zero_output_for_mask=True,
        _memory=None,
        _as_returned=lambda state: state,
    )
    own = {spec.name: (spec.shape, spec.carried_as(layer.compute_dtype)) for spec in layer._state_specs}
    repeats = layer.return_sequences and is_masked and not layer.zero_output_for_mask

    def run(chunk: Chunk, state: Named, initial_state: Nested = None, **arguments: Any) -> Result:
        start = [state[name] for name in own]
        if initial_state is None and layer.learn_initial_state:
            initial_state = layer.get_initial_state(chunk.steps.shape[0])
        start, new = _starting(chunk, state, start, initial_state)
        outputs, *ends = stepping(ops.copy(chunk.steps), initial_state=start, mask=chunk.real, **arguments)
        new |= dict(zip(own, ends, strict=True))
        if repeats:
            new["_output"], outputs = _held(state["_output"], outputs, chunk.real)
        elif not layer.return_sequences:
            new["_output"] = _where(_any(chunk.real), outputs, state["_output"])
            outputs = ops.cast(new["_output"], layer.compute_dtype)
        outputs = _with_mask(outputs, chunk.mask) if layer.return_sequences else outputs
        return Result((outputs, *layer._as_returned(tuple(ends))) if layer.return_state else outputs, new)

    specs = dict(own)
    if repeats or not layer.return_sequences:
        specs["_output"] = ((layer.output_dim,), at_least_float32(layer.compute_dtype))
    return Stage(run, specs | _STARTED if has_a_start or layer.learn_initial_state else specs)


def stock_recurrent(layer: layers.RNN, output: Slot, is_masked: bool, has_a_start: bool) -> Stage:
    """Keras's own layer cannot be told its last output, which a masked step repeats. This runs its cell."""
    fresh = layer.get_initial_state(1)
    parts = [ops.convert_to_numpy(part) for part in tree.flatten(fresh)]
    names = ["hidden", "cell"] if isinstance(layer.cell, layers.LSTMCell) else ["hidden"]
    names = names if len(names) == len(parts) else [f"state_{index}" for index in range(len(parts))]
    is_zero = not any(part.any() for part in parts)

    def run(chunk: Chunk, state: Named, initial_state: Nested = None, **unused: Any) -> Result:
        if initial_state is None and not is_zero:
            initial_state = layer.get_initial_state(chunk.steps.shape[0])
        start, new = _starting(chunk, state, [state[name] for name in names], initial_state)

        def step(old: list[Tensor], slices: Named) -> tuple[list[Tensor], Tensor]:
            output, now = layer.cell(slices["steps"], tree.pack_sequence_as(fresh, old))
            pairs = zip(tree.flatten(now), old, strict=True)
            return [_where(slices.get("real"), *pair) for pair in pairs], output

        ends, outputs = _scan(step, start, steps=chunk.steps, real=chunk.real)
        new |= dict(zip(names, ends, strict=True))
        outputs, counted = ops.cast(outputs, layer.compute_dtype), chunk.real
        if layer.zero_output_for_mask:
            outputs, counted = _masks.zero_padding(outputs, chunk.mask), chunk.present
        if "_output" in state:
            new["_output"], outputs = _held(state["_output"], outputs, counted)
        if not layer.return_sequences:
            outputs = outputs[:, -1]
        elif layer.supports_masking:  # in Keras 3.16 it does not
            mask = _masks.attached_to(chunk.steps) if chunk.mask is None else chunk.mask
            outputs = _with_mask(outputs, mask)
        ends = [ops.cast(end, layer.compute_dtype) for end in ends]
        return Result((outputs, *ends) if layer.return_state else outputs, new)

    dtype = layer.cell.compute_dtype
    specs: Specs = {name: (part.shape[1:], dtype) for name, part in zip(names, parts, strict=True)}
    if not layer.return_sequences or (is_masked and not layer.zero_output_for_mask):
        specs["_output"] = (output.shape[2 if layer.return_sequences else 1 :], dtype)
    return Stage(run, specs | _STARTED if has_a_start or not is_zero else specs)


_STARTED: Specs = {"_started": ((), "int32")}


def _starting(chunk: Chunk, state: Named, carried: list[Tensor], start: Nested) -> tuple[list[Tensor], Named]:
    """The carried states, or `start` for a sequence that has had no step yet; and the new flag for that."""
    if start is None:
        return carried, {}
    started = state["_started"]
    pairs = zip(carried, tree.flatten(start), strict=True)
    chosen = [_masks.select(started > 0, old, ops.cast(first, old.dtype)) for old, first in pairs]
    return chosen, {"_started": _where(_any(chunk.present), ops.ones_like(started), started)}


def sliding(layer: keras.Layer, window: Window, source: Slot) -> Stage:
    """A convolution, a pooling or `Subsample`, which sees the last `span - 1` steps again.

    The state `phase` is by how many steps the next window is nearer to its end than the first one was.
    """
    span, stride = window.span, window.stride
    inner = layer.layer if isinstance(layer, Masked) else layer
    if getattr(inner, "padding", None) == "causal":
        inner = stand_in_for(inner, padding="valid")

    def run(chunk: Chunk, state: Named) -> Result:
        real, time = chunk.real, chunk.steps.shape[1]
        steps = _real_first(ops.cast(chunk.steps, at_least_float32(source.dtype)), real)
        count = time if real is None else ops.sum(ops.cast(real, "int32"), axis=1, keepdims=True)
        new = {}
        if span > 1:
            steps = ops.concatenate([state["history"], steps], axis=1)
            if real is None or time == 1:  # LiteRT's converter fails on the general form for one step
                new["history"] = _where(_any(real), steps[:, time:], state["history"])
            else:
                new["history"] = _masks.gather_steps(steps, count + _range(span - 1))
        if window.keeps_the_length:
            outputs = inner(steps)
            if real is not None and time > 1:
                outputs = _masks.gather_steps(outputs, _masks.positions(steps, real))
            return Result(_with_mask(_masks.zero_padding(outputs, chunk.mask), chunk.mask), new)

        slots = -(-time // stride)
        wait = window.first_end - state["phase"][:, None]
        ends = wait + _range(slots) * stride
        complete = ends < count
        done = ops.sum(ops.cast(complete, "int32"), axis=1, keepdims=True)
        new["phase"] = state["phase"] + (count - done * stride)[:, 0]
        places = wait + _range((slots - 1) * stride + span)
        aligned = _masks.gather_steps(steps, ops.minimum(places, span - 2 + time))
        outputs = inner(_masks.zero_padding(aligned, places < count + span - 1))
        if window.flushes and chunk.final is not None:
            sizes = ops.minimum(count - (ends - span + 1), span)
            complete = ops.logical_or(complete, ops.logical_and(chunk.final[:, None], sizes > 0))
            if isinstance(layer, Subsample) and layer.mode == "mean":
                outputs = outputs * (span / ops.cast(ops.maximum(sizes, 1), outputs.dtype))[..., None]
        return Result(outputs, new, complete)

    history: Specs = {"history": ((span - 1, *source.shape[2:]), at_least_float32(source.dtype))}
    phase: Specs = {} if window.keeps_the_length else {"phase": ((), "int32")}
    return Stage(run, (history if span > 1 else {}) | phase)


def positional(layer: keras.Layer) -> Stage:
    def run(chunk: Chunk, state: Named) -> Result:
        positions = state["count"][:, None] + _masks.positions(chunk.steps, chunk.real)
        outputs = layer(ops.copy(chunk.steps), mask=chunk.real, positions=positions)
        return Result(_with_mask(outputs, chunk.mask), {"count": state["count"] + _count(chunk)})

    return Stage(run, {"count": ((), "int32")})


def reshaping(output: Slot) -> Stage:
    """A `Reshape` of each step, which may name the length that the model was built for."""

    def run(chunk: Chunk, state: Named) -> Result:
        steps = _masks.zero_padding(ops.cast(chunk.steps, output.dtype), chunk.mask)
        return Result(_with_mask(ops.reshape(steps, (*steps.shape[:2], *output.shape[2:])), chunk.mask), {})

    return Stage(run, {})


def unmasking() -> Stage:
    """Padding at the front, whose zeros are the first history of the window that follows."""
    return Stage(lambda chunk, state: Result(ops.copy(chunk.steps), {}), {})


def pooling(is_maximum: bool, source: Slot, output: Slot) -> Stage:
    """The mean or the maximum of the steps so far, or zeros before the first."""
    dtype = at_least_float32(output.dtype)

    def run(chunk: Chunk, state: Named) -> Result:
        steps, count = ops.cast(chunk.steps, dtype), state["count"] + _count(chunk)
        if is_maximum:
            lowest = ops.cast(np.finfo("float32").min, dtype)
            before = _masks.select(state["count"] > 0, state["pooled"], lowest)
            pooled = ops.maximum(before, ops.max(_where(chunk.real, steps, lowest), axis=1))
            outputs = _masks.zero_padding(pooled, count > 0)
        else:
            pooled = state["pooled"] + ops.sum(_masks.zero_padding(steps, chunk.real), axis=1)
            outputs = pooled / ops.cast(ops.maximum(count, 1), dtype)[:, None]
        outputs = ops.cast(outputs[:, None] if output.rank == 3 else outputs, output.dtype)
        return Result(outputs, {"pooled": pooled, "count": count})

    return Stage(run, {"pooled": (source.shape[2:], dtype), "count": ((), "int32")})


def last_step(source: Slot, key: tuple) -> Stage:
    """`sequences[:, -1, ...]`."""

    def run(chunk: Chunk, state: Named) -> Result:
        last, held = _held(state["last"], chunk.steps, chunk.present)
        return Result(held[key], {"last": last})

    return Stage(run, {"last": (source.shape[2:], at_least_float32(source.dtype))})


def _scan(step: Callable, carry: Nested, **sequences: Tensor | None) -> tuple[Nested, Tensor]:
    """`_backend.scan` along the second axis."""
    given = {name: ops.swapaxes(values, 0, 1) for name, values in sequences.items() if values is not None}
    carry, outputs = _backend.scan(step, carry, given)
    return carry, ops.swapaxes(outputs, 0, 1)


def _held(last: Tensor, steps: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The last real step, and the steps with the last real one in place of each that is not."""

    def hold(before: Tensor, slices: Named) -> tuple[Tensor, Tensor]:
        now = _where(slices.get("real"), slices["steps"], before)
        return now, now

    last, held = _scan(hold, last, steps=steps, real=real)
    return last, ops.cast(held, steps.dtype)


def _where(real: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    new = ops.cast(new, old.dtype)
    return new if real is None else _masks.select(real, new, old)


def _any(real: Tensor | None) -> Tensor | None:
    return None if real is None else ops.any(real, axis=1)


def _count(chunk: Chunk) -> Any:
    return chunk.steps.shape[1] if chunk.real is None else ops.sum(ops.cast(chunk.real, "int32"), axis=1)


def _range(size: int) -> Tensor:
    return ops.arange(size, dtype="int32")[None]


def _real_first(steps: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return ops.copy(steps)  # without the mask that the layer ignores
    return _masks.zero_padding(steps, real) if steps.shape[1] == 1 else _masks.real_first(steps, real)


def _with_mask(steps: Tensor, mask: Tensor | None) -> Tensor:
    """The steps with this mask and no other. For images it covers each pixel."""
    for size in steps.shape[2:-1] if mask is not None else ():
        mask = ops.repeat(ops.expand_dims(mask, -1), size, axis=-1)
    return _masks.attach(ops.copy(steps), mask)
