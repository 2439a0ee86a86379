"""Two recurrent layers reading one sequence from both ends."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
from keras import ops, tree

from keras_seqlab import _backend, _checks, _export, _internals, _masks
from keras_seqlab._config import register
from keras_seqlab._types import Config, Nested, Shape, Tensor
from keras_seqlab.layers import _remat, _settings
from keras_seqlab.layers.recurrent import _context, paths
from keras_seqlab.layers.recurrent.base import Recurrent

_MERGES: dict[str | None, Callable[[Tensor, Tensor], tuple[Tensor, ...]]] = {
    "concat": lambda forward, backward: (ops.concatenate([forward, backward], axis=-1),),
    "sum": lambda forward, backward: (forward + backward,),
    "mul": lambda forward, backward: (forward * backward,),
    "ave": lambda forward, backward: ((forward + backward) / 2,),
    None: lambda forward, backward: (forward, backward),
}
_SHARED_OPTIONS = ("return_sequences", "return_state", "stateful")


@register
class BRNN(keras.Layer):
    """A bidirectional network (Schuster and Paliwal 1997): `y[t] = merge(forward[t], backward[t])`.

    It replaces `keras.layers.Bidirectional`. The weights are the forward layer's, then the backward layer's.
    Padding does not affect the result and outputs zeros, even if the wrapped layer is one of Keras's own.

    Args:
        layer: The forward layer, either a `Recurrent` or a built-in one such as `keras.layers.GRU`. Unlike
            `Bidirectional`, `BRNN` uses this layer itself instead of a copy, and it must read forwards.
        merge_mode: "concat", "sum", "mul", "ave", or None to return the two outputs separately.
        weights: Raises an error if given, where `Bidirectional` ignores it. Call `set_weights` instead.
        backward_layer: A layer with `go_backwards=True`. By default it is made from `layer.get_config()`, as
            in `Bidirectional`. A `seed` on the layer or on an initializer then gives both directions the same
            dropout patterns or initial weights. For repeatable runs in which they differ, leave those seeds
            out and call `keras.utils.set_random_seed`, or pass a backward layer with its own seeds.

    Call arguments:
        sequences: (batch, time, features).
        initial_state: The forward layer's states, then the backward layer's.
        mask: (batch, time), false at padding. By default, the mask that comes with `sequences`.
        context, context_mask: As for `Recurrent`. Both directions read the same context.

    Returns:
        The merged output, in the input's time order. With `return_state` the forward states follow, then
        the backward ones.

    Note:
        `BRNN.from_config` reads the config of a `Bidirectional`, but keeps Keras's layers inside. Use
        `models.replace_layers` to convert those too.

    Example:
        >>> layer = ksl.layers.BRNN(ksl.layers.PeepholeLSTM(8, return_sequences=True))
        >>> tuple(layer(np.ones((2, 5, 3))).shape)
        (2, 5, 16)
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(
        self,
        layer: keras.Layer,
        merge_mode: str | None = "concat",
        weights: None = None,
        backward_layer: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        _check_recurrent("layer", layer)
        if weights is not None:
            raise ValueError(
                "`weights` is not supported, and `keras.layers.Bidirectional` ignores it. Build the layer, "
                "then call `set_weights`."
            )
        kwargs.setdefault("dtype", layer.dtype_policy)
        super().__init__(**kwargs)
        self.merge_mode = _checks.one_of("merge_mode", merge_mode, _MERGES)
        self.forward_layer = layer
        self.backward_layer = _reversed_copy(layer) if backward_layer is None else backward_layer
        _check_recurrent("backward_layer", self.backward_layer)
        if layer.go_backwards or not self.backward_layer.go_backwards:
            raise ValueError(
                "`layer` needs `go_backwards=False` and `backward_layer` needs `go_backwards=True`. "
                f"Received: {layer.go_backwards} and {self.backward_layer.go_backwards}"
            )
        for option in _SHARED_OPTIONS:
            forward, backward = getattr(layer, option), getattr(self.backward_layer, option)
            if forward != backward:
                raise ValueError(
                    f"Give both directions the same `{option}`. Received: {forward} and {backward}"
                )
            setattr(self, option, forward)
        for direction in self._directions:
            direction.supports_masking = True  # or Keras 3.16's own layers warn that they drop the mask
            if not self.trainable:  # Keras does not pass the constructor's argument on
                direction.trainable = False
        _context.suit_build_to_call(self, BRNN)

    @property
    def _directions(self) -> tuple[keras.Layer, keras.Layer]:
        return self.forward_layer, self.backward_layer

    def build(self, sequences_shape: Shape, context_shape: Nested = None) -> None:
        _checks.sequence_shape(self, sequences_shape)
        widths, state_counts = [], []
        for direction in self._directions:
            if not direction.built and context_shape is not None and _takes_context(direction):
                context = tree.map_shape_structure(keras.KerasTensor, context_shape)
                direction(keras.KerasTensor(sequences_shape), context=context)  # reaches through a wrapper
            elif not direction.built:
                direction.build(sequences_shape)
            shapes = direction.compute_output_shape(sequences_shape)
            widths.append((shapes[0] if self.return_state else shapes)[-1])
            state_counts.append(len(direction.state_size))
        if self.merge_mode not in ("concat", None) and widths[0] != widths[1]:
            raise ValueError(
                f"merge_mode='{self.merge_mode}' needs outputs of one width. Received {widths[0]} forward "
                f"and {widths[1]} backward. Use merge_mode='concat', or equal widths."
            )
        self._state_counts = tuple(state_counts)

    def call(
        self,
        sequences: Tensor,
        initial_state: Sequence[Tensor] | None = None,
        mask: Tensor | None = None,
        training: bool = False,
        *,
        sequences_mask: Tensor | None = None,
        context: Nested = None,
        context_mask: Nested = None,
    ) -> Nested:
        shared = self._shared(context, context_mask)
        mask = _masks.resolve(
            sequences, mask, sequences_mask, _masks.attached_to(sequences) if shared else None
        )
        run = self._as_one if not shared and self._may_run_as_one(sequences) else self._in_turn
        outputs, states = run(sequences, self._split(initial_state), mask, training, **shared)
        if self.return_sequences:
            outputs = [_masks.attach(output, mask) for output in outputs]
        return _unwrap(*outputs, *states)

    def _shared(self, context: Nested, context_mask: Nested) -> Config:
        """Those of the two that are given, by name. A direction that is given none need not know them."""
        if context is None and context_mask is None:
            return {}
        for direction in self._directions:
            if not _takes_context(direction):
                raise ValueError(
                    f"'{direction.name}' ({type(direction).__name__}) in '{self.name}' takes no `context`. "
                    "Write its cell as a subclass of `ksl.layers.Recurrent`, and name `context` in any "
                    "`call` of its own."
                )
        return {"context": context} | ({} if context_mask is None else {"context_mask": context_mask})

    def _in_turn(
        self, sequences: Tensor, starts: Nested, mask: Tensor | None, training: bool, **shared: Nested
    ) -> Nested:
        sequences = _masks.zero_padding(sequences, mask)
        forward, backward = (
            tree.flatten(direction(sequences, initial_state=state, mask=mask, training=training, **shared))
            for direction, state in zip(self._directions, starts, strict=True)
        )
        if self.return_sequences:
            backward[0] = ops.flip(backward[0], axis=1)
        elif mask is not None:
            mask = ops.any(mask, axis=1)
        outputs = [_masks.zero_padding(output, mask) for output in self._merge(forward[0], backward[0])]
        return outputs, [*forward[1:], *backward[1:]]

    @_backend.holds_a_loop
    def _as_one(self, sequences: Tensor, starts: Nested, mask: Tensor | None, training: bool) -> Nested:
        """The same from one call of a kernel, which gives each direction a core and joins their outputs."""
        batches = []
        for direction, start in zip(self._directions, starts, strict=True):
            _export.check(direction)
            start = start and [ops.convert_to_tensor(part) for part in start]
            batches.append(direction._prepare(sequences, start, mask, training))
        states, outputs = paths.run(self._directions, batches)
        if not outputs[1:] and self.merge_mode != "concat":
            outputs = [ops.copy(half) for half in ops.split(outputs[0], 2, axis=-1)]  # views take no `+=`
        outputs = [*self._merge(*outputs)] if outputs[1:] else outputs
        pairs = zip(self._directions, states, strict=True) if self.return_state else ()
        return outputs, [part for direction, state in pairs for part in direction._as_returned(state)]

    def _may_run_as_one(self, sequences: Tensor) -> bool:
        """Whether one kernel fits both directions, and nothing is lost if they are not called as layers."""
        forward, backward = self._directions
        is_plain = all(
            type(direction).__module__.startswith(__package__)
            and isinstance(direction, Recurrent)
            and not vars(direction).keys() & {"call", "_loop"}
            and direction.return_sequences == self.return_sequences
            and _internals.needs_no_wrapping(direction, self, sequences)
            and not _backend.is_hooked(direction)
            for direction in self._directions
        )
        kernel = is_plain and paths.kernel_of(forward)
        return bool(kernel) and (kernel, forward.units) == (paths.kernel_of(backward), backward.units)

    def trace(
        self,
        sequences: Tensor,
        initial_state: Sequence[Tensor] | None = None,
        mask: Tensor | None = None,
        *,
        context: Nested = None,
        context_mask: Nested = None,
    ) -> dict[str, dict[str, Tensor]]:
        """Returns each direction's trace under "forward" and "backward", both in the input's time order."""
        for direction in self._directions:
            if not hasattr(direction, "trace"):
                raise TypeError(
                    f"Only the recurrent layers of `ksl.layers` record their gates, and '{direction.name}' "
                    f"({type(direction).__name__}) has no such cell. Copy its weights into one to trace it."
                )
        sequences = ops.convert_to_tensor(sequences)
        _context.build_for(self, sequences, context)
        forward, backward = (
            direction.trace(sequences, state, mask, **self._shared(context, context_mask))
            for direction, state in zip(self._directions, self._split(initial_state), strict=True)
        )
        return {"forward": forward, "backward": backward}

    @property
    def states(self) -> tuple[keras.Variable, ...] | None:
        """The state variables of a stateful layer: the forward layer's, then the backward layer's."""
        forward, backward = (direction.states for direction in self._directions)
        return (*forward, *backward) if forward and backward else None

    def reset_states(self) -> None:
        """An alias of `reset_state`, as in Keras's own layers."""
        self.reset_state()

    def reset_state(self) -> None:
        """Makes both directions, if they are stateful, start their next call from the initial state."""
        for direction in self._directions:
            direction.reset_state()

    def _merge(self, forward: Tensor, backward: Tensor) -> tuple[Tensor, ...]:
        return _MERGES[self.merge_mode](*(ops.cast(y, self.compute_dtype) for y in (forward, backward)))

    def _split(self, initial_state: Sequence[Tensor] | None) -> tuple[Nested, Nested]:
        if initial_state is None:
            return None, None
        states = tree.flatten(initial_state)
        forward, backward = self._state_counts
        if len(states) != forward + backward:
            raise ValueError(
                f"`initial_state` of '{self.name}' must hold the {forward} forward states, then the "
                f"{backward} backward ones. Received {len(states)} tensors."
            )
        return states[:forward], states[forward:]

    def compute_output_spec(
        self, sequences: Tensor, initial_state: Sequence[Tensor] | None = None, *args: Any, **kwargs: Any
    ) -> Nested:
        forward, backward = (
            tree.flatten(direction.compute_output_spec(sequences, initial_state=state))
            for direction, state in zip(self._directions, self._split(initial_state), strict=True)
        )
        specs = (*self._merge(forward[0], backward[0]), *forward[1:], *backward[1:])
        return _unwrap(*(keras.KerasTensor(spec.shape, spec.dtype) for spec in specs))

    def compute_output_shape(self, sequences_shape: Shape) -> Nested:
        if not self.built:
            self.build(sequences_shape)
        specs = self.compute_output_spec(keras.KerasTensor(sequences_shape))
        return _unwrap(*(spec.shape for spec in tree.flatten(specs)))

    def compute_mask(self, sequences: Tensor, previous_mask: Tensor | None) -> Nested:
        if previous_mask is None or not self.return_sequences:
            return None
        masks = [ops.cast(previous_mask, "bool")] * (1 if self.merge_mode else 2)
        return _unwrap(*masks, *[None] * (sum(self._state_counts) if self.return_state else 0))

    def get_config(self) -> Config:
        forward, backward = map(keras.saving.serialize_keras_object, self._directions)
        own = {"layer": forward, "backward_layer": backward, "merge_mode": self.merge_mode}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return _settings.wrapper_from(cls, config, "layer", "backward_layer")


def _check_recurrent(name: str, layer: Any) -> None:
    if not isinstance(layer, keras.Layer) or not hasattr(layer, "go_backwards"):
        raise ValueError(
            f"`{name}` must be a recurrent layer, such as `ksl.layers.LSTM(64)`. Received: {layer!r}"
        )


def _takes_context(layer: keras.Layer) -> bool:
    """Whether its `call` names a context, or passes on whatever it is given."""
    parameters = inspect.signature(layer.call).parameters.values()
    return any(each.name == "context" or each.kind is each.VAR_KEYWORD for each in parameters)


def _reversed_copy(layer: keras.Layer) -> keras.Layer:
    config = layer.get_config() | {"go_backwards": True, "name": f"{layer.name}_backward"}
    return type(layer).from_config(config)


def _unwrap(*results: Any) -> Any:
    return results[0] if len(results) == 1 else results
