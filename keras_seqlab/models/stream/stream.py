"""A trained model, run on a sequence as that arrives."""

import functools
import threading
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _host, _internals
from keras_seqlab._files import PathLike
from keras_seqlab._types import Named, Nested, Tensor
from keras_seqlab.layers._graph import Slot
from keras_seqlab.models.stream import exporting
from keras_seqlab.models.stream.plan import Output, Plan

_PLANNING = threading.Lock()


class Stream:
    """Runs a unidirectional model on a sequence that arrives in chunks of any size:

        concatenate([stream(x[:, :a]), stream(x[:, a:b]), stream(x[:, b:]), stream.finish()], 1) = model(x)

    An output without a time axis, such as a classifier's, describes the sequence so far. A layer that needs
    later time steps raises an error that names it. The other layers work as follows:

    - Recurrent layers carry their states from chunk to chunk, so they need no `stateful=True`.
    - Convolutions and poolings carry their last time steps, and give an output when its window is full. They
      may have "causal" or "valid" padding, any stride and dilation, a `Masked` wrapper, and a
      `ZeroPadding1D((n, 0))` before them.
    - `Subsample` holds an unfinished window until the next chunk or `finish()`.
    - Positional encodings continue counting.
    - 1-D global poolings and `x[:, -1]` summarize the sequence so far.
    - `Dense`, `Embedding`, `Masking`, `Standardize`, normalization, dropout, activations, merges, arithmetic,
      `TimeDistributed` and a `Reshape` of each time step need no state.
    - Nested models and `WeightNoise` are opened, and their layers follow these rules.

    Branches that shorten the sequence can be joined only if their windows end at the same time steps, under
    the same mask. A layer that shortens a masked sequence puts padding at the end of the whole output, and a
    stream leaves that padding out. A later layer that ignores masks, such as `GlobalMaxPooling1D`, therefore
    reads it in `predict` but not in a stream. Wrap such a layer in `Masked` before training, and both agree.

    Streams are independent of one another and do not change the model, so a server can hold one for each
    client, on any threads. The streams of one model share their compiled code and use its current weights.
    Other changes, such as quantizing or adapting a `Normalization`, take effect once all sequences are
    finished or reset. On TensorFlow and JAX a chunk is padded to a power of 2, and the first chunk of each
    such length and batch size takes a moment to compile.

    Args:
        model: A Sequential or Functional model. It may have a fixed batch size and length.
        per_step: Your own layers, such as a `Lambda`, that treat each time step of each sequence alone. They
            are tested once on random numbers.

    Example:
        >>> gru = ksl.layers.GRU(8, return_sequences=True)
        >>> model = keras.Sequential([keras.Input((None, 3)), ksl.layers.Subsample(2), gru])
        >>> stream = ksl.models.Stream(model)
        >>> stream(np.ones((1, 5, 3))).shape, stream(np.ones((1, 2, 3))).shape, stream.finish().shape
        ((1, 2, 8), (1, 1, 8), (1, 1, 8))
    """

    def __init__(self, model: keras.Model, *, per_step: Collection[keras.Layer] = ()) -> None:
        self._current_plan = functools.partial(_plan_for, model, per_step)
        self._plan = self._current_plan()
        self._state: Named | None = None
        self._latest = [_no_steps(slot, self._plan.is_sequence(slot)) for slot in self._plan.graph.inputs]

    def __call__(self, chunk: Nested, mask: Tensor | None = None) -> Nested:
        """Reads the next time steps, and returns the outputs that they complete.

        Args:
            chunk: (batch, time, ...), nested like the model's inputs. The first chunk sets the batch size.
                Pass an input without a time axis, such as an initial state, in full with every chunk.
            mask: (batch, time), false where a sequence has no time step, as when another sequence's chunk is
                longer. Every layer skips those. By default, the mask of the tensor or masked array.

        Returns:
            NumPy arrays, nested like the model's outputs. A sequence is (batch, new steps, ...), and may have
            no steps. If it holds padding, from `mask` or a `Masking` layer, it is a `numpy.ma.MaskedArray`,
            whose mask the decoders read. Join those with `np.ma.concatenate`, because `np.concatenate` drops
            the mask.
        """
        if self._state is None:
            self._plan = self._current_plan()
        inputs, present = self._read(chunk, mask)
        outputs = self._advance(inputs, present, None)
        self._latest = [
            x[:, :0].copy() if self._plan.is_sequence(slot) else x.copy()
            for slot, x in zip(self._plan.graph.inputs, inputs, strict=True)
        ]
        return outputs

    def finish(self, rows: Any = None) -> Nested:
        """Ends the sequences and resets them. Returns the outputs that were held back, as a call does.

        Args:
            rows: The batch indices of the sequences that end, or a boolean for each sequence. By default, all
                of them end.
        """
        rows = None if self._state is None else rows  # before the first chunk, the batch size is still open
        final = self._chosen(rows)
        outputs = self._advance(self._latest, np.zeros((len(final), 0), bool), final)
        if rows is None:
            self._state = None
        return outputs

    def reset(self, rows: Any = None) -> None:
        """Discards the sequences and any outputs held back. After resetting all, the batch size may change.

        Args:
            rows: The sequences to reset, as in `finish`.
        """
        if rows is None:
            self._state = None
        elif self._state is not None:
            self.finish(rows)

    def export(
        self, path: PathLike, format: str | None = None, *, quantize: str | None = None, batch_size: int = 1
    ) -> None:
        """Writes one time step of the stream for ONNX Runtime or LiteRT. It needs the TensorFlow backend.

        The file takes the model's inputs by name, each sequence as (batch_size, 1, ...), and each state, such
        as `lstm_hidden`. It returns `output`, or the keys of the model's dictionary, and each next state,
        such as `next_lstm_hidden`.

        All states start at zero, even for a layer with a learned initial state. ONNX lists their names,
        shapes and values in the metadata `initial_state`. LiteRT returns them from a signature of that name,
        beside the signature `step`. A model without any state has only LiteRT's default signature.

        If a layer shortens the sequence, a flag such as `output_ready` says whether a call completed an
        output. With `Subsample`, two more inputs hold a boolean for each sequence. `is_present` says that the
        call holds a time step, and `is_final` ends and resets the sequence, as `finish` does.

        Args:
            path: The file to write.
            format: "onnx", which needs the extra `keras-seqlab[onnx]`, or "litert", which uses only built-in
                operators. By default, the suffix `.onnx` or `.tflite` decides.
            quantize: "int8" stores the matrices as 8-bit integers. Inputs, outputs and states do not change.
            batch_size: The number of sequences that a call takes.
        """
        exporting.export(self._current_plan(), path, format, quantize, batch_size)

    def _chosen(self, rows: Any) -> np.ndarray:
        size = len(self._latest[0])
        given = np.arange(size) if rows is None else np.atleast_1d(_host.array("rows", rows))
        if given.dtype == bool and given.shape == (size,):
            return given
        if given.size and (given.dtype.kind not in "iu" or not (-size <= given.min() <= given.max() < size)):
            raise ValueError(
                f"`rows` must hold indices in the batch of {size}, or a boolean for each. "
                f"Received: rows={rows!r}"
            )
        return np.isin(np.arange(size), given % size)

    def _read(self, chunk: Nested, mask: Tensor | None) -> tuple[list[np.ndarray], np.ndarray]:
        """The inputs as arrays, and where they have steps."""
        graph, inputs, masks = self._plan.graph, [], []
        is_one_array = len(graph.inputs) == 1 and not isinstance(chunk, dict)
        if is_one_array and isinstance(chunk, list | tuple) and len(chunk) == 1:
            chunk = chunk[0] if np.ndim(chunk[0]) == graph.inputs[0].rank else chunk
        given = [chunk] if is_one_array else graph.flatten_inputs(chunk)
        for slot, values in zip(graph.inputs, given, strict=True):
            inputs.append(_checked(_host.array("chunk", values), slot, self._plan.is_sequence(slot)))
            if mask is None and self._plan.is_sequence(slot):
                masks.append(_host.mask_of("chunk", values, 2))
        sizes = {
            x.shape[:2] for slot, x in zip(graph.inputs, inputs, strict=True) if self._plan.is_sequence(slot)
        }
        if len(sizes) > 1 or len(set(map(len, inputs))) > 1:
            raise ValueError(
                "The inputs of a chunk need one batch size, and its sequences one length. Received shapes "
                f"{[x.shape for x in inputs]}."
            )
        if self._state is not None and len(inputs[0]) != len(self._latest[0]):
            raise ValueError(
                f"This stream carries a batch of {len(self._latest[0])} sequences. Received "
                f"{len(inputs[0])}. Mark idle sequences with `mask`, or call `finish` or `reset` first."
            )
        present = np.ones(sizes.pop(), bool)
        for real in masks if mask is None else [_host.array("mask", mask)]:
            if real is not None and real.shape != present.shape:
                raise ValueError(
                    f"`mask` needs the shape (batch, time), here {present.shape}, and is false at padding. "
                    f"Received shape {real.shape}."
                )
            present = present if real is None else present & real.astype(bool)
        return inputs, present

    def _advance(self, inputs: list[np.ndarray], present: np.ndarray, final: np.ndarray | None) -> Nested:
        plan, (batch, time) = self._plan, present.shape
        # Where each shape is compiled, a few lengths stand for all.
        length = 1 << max(time - 1, 0).bit_length() if _backend.COMPILES_EACH_SHAPE else max(time, 1)
        inputs = [
            _lengthened(x, length) if plan.is_sequence(slot) else x
            for slot, x in zip(plan.graph.inputs, inputs, strict=True)
        ]
        flags = [_lengthened(present, length), final]
        if not _backend.COMPILES_EACH_SHAPE:
            flags[0] = None if time and present.all() else flags[0]
            flags = [None if flag is None else ops.convert_to_tensor(flag) for flag in flags]
        state = self._state
        if state is None:
            state = {name: ops.zeros((batch, *shape), dtype) for name, (shape, dtype) in plan.specs.items()}
        outputs, self._state = plan.compiled(inputs, *flags, state)
        return plan.graph.pack_outputs(
            [
                _fetched(output, None if plan.clock(slot) else time)
                if plan.is_sequence(slot)
                else ops.convert_to_numpy(output.values)
                for slot, output in zip(plan.graph.outputs, outputs, strict=True)
            ]
        )


class _Plans:
    """Those of one model, which holds them and so frees them. Keras does not look inside when it saves."""

    def __init__(self) -> None:
        self.made: dict[frozenset[int], tuple[list, Plan]] = {}


def _plan_for(model: keras.Model, per_step: Collection[keras.Layer]) -> Plan:
    graph = _internals.graph_of(model)
    if graph is None:
        raise ValueError(
            "`model` must be a Sequential or Functional model that begins with a `keras.Input`, since a "
            "stream has to see its layers. For a subclassed model, call its layers on a `keras.Input` to "
            f"build a Functional one. Received: {model!r}"
        )
    if not isinstance(per_step, Collection) or not all(isinstance(each, keras.Layer) for each in per_step):
        raise ValueError(f"`per_step` must be a list of layers. Received: per_step={per_step!r}")
    key, parts = frozenset(map(id, per_step)), _compiled_in(model)
    with _PLANNING:
        plans = vars(graph).setdefault("_seqlab_stream_plans", _Plans()).made
        if key not in plans or [*map(id, plans[key][0])] != [*map(id, parts)]:
            plans[key] = parts, Plan(model, per_step)
        return plans[key][1]


def _compiled_in(model: keras.Model) -> list:
    """What compiled code holds on to, and quantizing, LoRA, `adapt` or the user may replace in a model."""
    layers = _internals.layers_in(model)
    means = [layer.mean for layer in layers if isinstance(layer, keras.layers.Normalization)]  # no variables
    return [*model.variables, *means, *(vars(layer).get("activation") for layer in layers)]


def _no_steps(slot: Slot, is_sequence: bool) -> np.ndarray:
    later = (0, *slot.shape[2:]) if is_sequence else slot.shape[1:]
    return np.zeros((1, *(1 if size is None else size for size in later)), slot.dtype)


def _checked(x: np.ndarray, slot: Slot, is_sequence: bool) -> np.ndarray:
    later = ("time", *slot.shape[2:]) if is_sequence else slot.shape[1:]
    fits = all(
        not isinstance(size, int) or size == found for size, found in zip(later, x.shape[1:], strict=False)
    )
    if x.ndim != slot.rank or not fits or not len(x):
        raise ValueError(
            f"The stream needs an input of shape ({', '.join(map(str, ('batch', *later)))}). Received shape "
            f"{x.shape}. Keep the batch and time axes, even if their size is 1."
        )
    return x.astype(slot.dtype, copy=False)


def _lengthened(x: np.ndarray, length: int) -> np.ndarray:
    longer = np.zeros((len(x), length, *x.shape[2:]), x.dtype)
    longer[:, : x.shape[1]] = x
    return longer


def _fetched(output: Output, time: int | None) -> np.ndarray:
    """The first `time` steps of a sequence, or without that all that are complete, which stand first."""
    values, present, mask = (None if part is None else ops.convert_to_numpy(part) for part in output)
    assert values is not None
    present = np.ones(values.shape[:2], bool) if present is None else present
    time = int(present.sum(axis=1).max()) if time is None else time
    values, present = values[:, :time], present[:, :time]
    real = present if mask is None else present & mask[:, :time]
    if real.all():
        return values
    steps = (..., *[None] * (values.ndim - 2))
    values = np.where(present[steps], values, np.zeros((), values.dtype))
    return np.ma.MaskedArray(values, np.broadcast_to(~real[steps], values.shape).copy())
