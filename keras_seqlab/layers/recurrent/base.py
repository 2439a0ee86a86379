"""The Keras layer around every cell: masks, direction, states and dropout."""

import dataclasses
import inspect
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import activations, constraints, initializers, ops, regularizers, tree

from keras_seqlab import _backend, _checks, _export, _limits, _masks
from keras_seqlab._config import clone, config_of
from keras_seqlab._types import Config, Nested, Shape, Tensor
from keras_seqlab.layers import _remat, _settings
from keras_seqlab.layers.recurrent import _context, _cudnn, _loops, paths
from keras_seqlab.layers.recurrent._loops import Batch, Run, State
from keras_seqlab.layers.recurrent.cell import CONTEXT_NAMES, Cell, check_weight_names
from keras_seqlab.layers.recurrent.state import Memory, StateSpec, check_state

_OPTIONS = (
    *("activation", "recurrent_activation"),
    *("kernel_initializer", "recurrent_initializer", "bias_initializer"),
    *("kernel_regularizer", "recurrent_regularizer", "bias_regularizer"),
    *("kernel_constraint", "recurrent_constraint", "bias_constraint"),
    *("units", "use_bias", "dropout", "recurrent_dropout", "seed"),
    *("return_sequences", "return_state", "go_backwards", "stateful", "learn_initial_state"),
    *("zero_output_for_mask", "unroll"),
)


def common_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a constructor's `locals()` that every recurrent layer takes."""
    names = (*_OPTIONS, "activity_regularizer", "use_cudnn")
    return {name: arguments[name] for name in names if name in arguments}


class Recurrent(keras.Layer):
    """The base class of every recurrent layer: `output, state = step(project(x), state)` at each time step.

    A subclass declares its weights and states in `build_cell` and writes its equations in `step`. This
    class runs the loop, and adds masking, both directions, initial states, `stateful` and dropout.

    At a padded time step the layer keeps its state and outputs zeros, wherever the padding is and whatever
    values it holds. A sequence that is all padding therefore outputs zeros and keeps its initial state.

    In mixed precision the inputs are projected in 16 bits, but the steps run in float32, because a state that
    gains 0.01 a step would stop at 4 in bfloat16. A stateful layer also carries float32 between calls. The
    outputs and the returned states have the compute dtype.

    Args:
        units: The width of the cell.
        activation, recurrent_activation: The functions for the candidate state and for the gates, which the
            cells' equations write as `tanh` and `σ`.
        use_bias, kernel_*, recurrent_*, bias_*: The initializers, regularizers and constraints of
            `keras.layers.LSTM`.
        dropout, recurrent_dropout: The fraction of the inputs, and of the fed-back outputs, to drop in
            training. A sequence uses the same dropout pattern at all its time steps.
        seed: Seeds the dropout.
        return_sequences: Return the output of every time step, and not only of the last non-padding one.
        return_state: Return the final states after the output.
        go_backwards: Read from the last time step to the first. The outputs and their mask are in that order.
        stateful: Start each batch element from the state in which it ended the previous call. This needs a
            fixed batch size. The carried state is not a weight, so it is not saved, and `set_weights` works
            between a stateful model and a plain one.
        learn_initial_state: Start from trainable weights, named `initial_<state>`, instead of zeros.
        zero_output_for_mask: If False, a padded time step repeats the previous output, as in Keras's layers.
        use_cudnn: False keeps the layer from using cuDNN. Otherwise it is used on a GPU whenever possible.
        unroll, implementation: Accepted for compatibility with Keras's layers. They have no effect.

    Call arguments:
        sequences: (batch, time, features).
        initial_state: One tensor for each state. It overrides a learned or carried initial state.
        mask: (batch, time), false at padding. By default, the mask that comes with `sequences`.
        context: A tensor of shape (batch, ...), or a tuple or dictionary of them, that every time step can
            read as `cell.context`. It may be a sequence to attend to, or one vector for each example.
            Gradients reach it, and `go_backwards` does not reverse it. Passing it to a cell that never reads
            it, such as a built-in one, raises an error.
        context_mask: (batch, steps), false at the context's padding. It overrides the masks that come with
            the context's tensors. Nest it like the context, with None for a tensor without padding, or pass
            one mask if all the tensors are (batch, steps, ...). The cell sees zeros at the padding. It must
            still keep them out of a softmax or a mean, so the layer warns if the cell never reads the mask.

    Returns:
        (batch, output_dim), or (batch, time, output_dim) with `return_sequences`. With `return_state` the
        states follow.

    Note: Smaller differences from Keras's recurrent layers
        - There is no `layer.cell`. The weights are attributes of the layer, such as `layer.kernel`.
        - `state_size` is a list of shapes instead of integers, and is known once the layer is built.
        - With `zero_output_for_mask=True` and without `return_sequences`, a sequence that ends in padding
          gives its last non-padding output. Keras gives zeros.
        - In Keras, the result for an all-padding sequence with an `initial_state` depends on the backend.
        - Where cuDNN cannot run, `use_cudnn=True` takes another path instead of raising an error.
        - The same seed gives other initial weights and dropout patterns, from the same distributions.
        - `SimpleRNN` applies its `activity_regularizer`, which Keras ignores.

    Example:
        >>> class Elman(ksl.layers.Recurrent):
        ...     def build_cell(self, input_dim):
        ...         self.add_kernel((input_dim, self.units))
        ...         self.add_recurrent_kernel((self.units, self.units))
        ...         self.add_state("hidden", (self.units,))
        ...
        ...     def step(self, projected, state, cell):
        ...         hidden = self.activation(projected + cell.drop(state[0]) @ cell.recurrent_kernel)
        ...         return hidden, (hidden,)
        >>> tuple(Elman(8)(np.ones((2, 5, 3))).shape)
        (2, 8)
    """

    rematerialized_call = _remat.rematerialized_call
    _path_taken = "not called yet"
    _built_for_context: Nested = None  # its shapes, if the weights depend on them

    def __init__(
        self,
        units: int,
        *,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        learn_initial_state: bool = False,
        zero_output_for_mask: bool = True,
        unroll: bool = False,
        use_cudnn: bool | str = "auto",
        implementation: int = 2,
        **kwargs: Any,
    ) -> None:
        settings = kwargs.pop("settings", None)
        super().__init__(**kwargs)
        self._settings = settings
        self.units = _checks.count("units", units)
        self.activation = activations.get(activation)
        self.recurrent_activation = activations.get(recurrent_activation)
        self.use_bias = use_bias
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.recurrent_initializer = initializers.get(recurrent_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.recurrent_regularizer = regularizers.get(recurrent_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.recurrent_constraint = constraints.get(recurrent_constraint)
        self.bias_constraint = constraints.get(bias_constraint)
        self.dropout = _checks.rate("dropout", dropout)
        self.recurrent_dropout = _checks.rate("recurrent_dropout", recurrent_dropout)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.return_sequences = return_sequences
        self.return_state = return_state
        self.go_backwards = go_backwards
        self.stateful = stateful
        self.learn_initial_state = learn_initial_state
        self.zero_output_for_mask = zero_output_for_mask
        self.unroll = unroll
        self.use_cudnn = _checks.one_of("use_cudnn", use_cudnn, ("auto", True, False))
        _checks.one_of("implementation", implementation, (0, 1, 2))
        self._state_specs: list[StateSpec] = []
        self._memory: Memory | None = None
        _context.suit_build_to_call(self, Recurrent)

    # What a cell defines

    def build_cell(self, input_dim: int) -> None:
        """Adds the weights and the states. Every subclass defines it.

        Use `add_kernel`, `add_recurrent_kernel`, `add_bias` or Keras's `add_weight` for the weights, and
        `add_state` for the states. If the weights depend on the context, add a second argument named
        `context_shape`. It receives the context's shapes, nested like the context.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `build_cell(self, input_dim)`.")

    def step(self, projected: Nested, state: State, cell: Cell) -> tuple[Tensor, State]:
        """Returns one time step's output, (batch, output_dim), and a tuple of the new states.

        Every subclass defines it. It must have no side effects, so read the weights from `cell`, and draw any
        random numbers in `project`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `step(self, projected, state, cell)`.")

    def project(self, inputs: Tensor, cell: Cell) -> Nested:
        """Does the work that needs no state, for all time steps at once: `inputs @ kernel + bias`.

        `inputs` is (time, batch, features). An override may return a tuple or dictionary of tensors whose
        first axis is time, and `step` receives one slice of each. Only the default is run in chunks, which
        saves memory in training.
        """
        projected = ops.matmul(inputs, cell.kernel)
        return projected + cell.bias if "bias" in cell.weights else projected

    def project_context(self, context: Nested, cell: Cell) -> Nested:
        """Does the work on the context that all time steps have in common, such as computing attention keys.

        It runs once per call. Its result, a tensor or nested tensors, becomes `cell.context`. The default
        returns the context unchanged.
        """
        return context

    def step_weights(self) -> dict[str, Tensor]:
        """Returns the tensors that `cell` holds. By default these are the layer's weights, by name.

        Extend it to split or mask a weight once, before the loop.
        """
        return {weight.name: ops.cast(weight, self.compute_dtype) for weight in self.weights}

    @property
    def output_dim(self) -> int:
        """The width of a time step's output. By default it is `units`."""
        return self.units

    def add_kernel(self, shape: Shape, name: str = "kernel") -> keras.Variable:
        """Adds a weight that uses the layer's `kernel_*` initializer, regularizer and constraint."""
        return self._add_weight_of_kind("kernel", shape, name)

    def add_recurrent_kernel(self, shape: Shape, name: str = "recurrent_kernel") -> keras.Variable:
        """Adds a weight that uses the layer's `recurrent_*` initializer, regularizer and constraint."""
        return self._add_weight_of_kind("recurrent", shape, name)

    def add_bias(
        self, shape: Shape, name: str = "bias", *, ones: slice | None = None
    ) -> keras.Variable | None:
        """Adds a weight that uses the layer's `bias_*` options, or nothing if `use_bias=False`.

        The entries in the slice `ones` start at 1, as a forget gate's usually do.
        """
        if not self.use_bias:
            return None
        if ones is None:
            return self._add_weight_of_kind("bias", shape, name)

        def initializer(shape: Shape, dtype: str | None = None) -> Any:
            start = clone(self.bias_initializer)(shape, dtype=dtype)
            column = ops.arange(shape[-1])
            return ops.where((column >= ones.start) & (column < ones.stop), 1, start)

        return self._add_weight_of_kind("bias", shape, name, initializer)

    def _add_weight_of_kind(
        self, kind: str, shape: Shape, name: str, initializer: Any = None
    ) -> keras.Variable:
        _limits.check_weights(
            self, sum(math.prod(each) for each in (shape, *(w.shape for w in self.weights)))
        )
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=initializer or clone(getattr(self, f"{kind}_initializer")),
            regularizer=getattr(self, f"{kind}_regularizer"),
            constraint=getattr(self, f"{kind}_constraint"),
        )

    def add_state(self, name: str, shape: Shape, dtype: str | None = None) -> None:
        """Declares the next state, whose `shape` leaves out the batch axis. It starts at zero.

        By default it has the dtype in which `step` computes, which is the layer's but at least float32. Give
        a counter `dtype="int32"`, because mixed precision returns a float state in 16 bits, and bfloat16
        counts only to 256.
        """
        self._state_specs.append(StateSpec(name, tuple(shape), dtype))

    # The layer

    def build(self, sequences_shape: Shape, context_shape: Nested = None) -> None:
        if self.built:
            return
        self._input_dim = _checks.sequence_shape(self, sequences_shape)
        self.build_cell(self._input_dim, **self._further_shapes(context_shape))
        if not self._state_specs:
            raise ValueError(f"{type(self).__name__}.build_cell must declare a state with `add_state`.")
        for spec in self._state_specs if self.learn_initial_state else ():
            if keras.backend.is_float_dtype(spec.dtype or self.compute_dtype):
                self.add_weight(name=f"initial_{spec.name}", shape=spec.shape, initializer="zeros")
        check_weight_names(type(self).__name__, [weight.name for weight in self.weights])
        for weight in self.weights:
            _backend.track(self, f"weight_{weight.name}", weight)
        if self.stateful:
            self._memory = Memory(self, self._state_specs, sequences_shape[0])
        self._stock_call = _cudnn.stock_call(self, paths.kernel_of(self), self._input_dim)
        _settings.restore(self)

    def _further_shapes(self, context_shape: Nested) -> Config:
        """What `build_cell` asks for beside the inputs' width."""
        asked = inspect.signature(self.build_cell).parameters.get("context_shape")
        if asked is None or (context_shape is None and asked.default is not asked.empty):
            return {}
        if context_shape is None:
            raise ValueError(
                f"{type(self).__name__} '{self.name}' needs a context to make its weights. Call it as "
                "`layer(sequences, context=memory)`, or pass `context_shape` to `build`. A subclass's own "
                "`call` must name `sequences` and `context`, and its own `build` must pass the shape on."
            )
        shapes = tree.map_shape_structure(tuple, context_shape)  # a saved file has them as lists
        self.__dict__["_built_for_context"] = shapes  # Keras would track the containers
        return {"context_shape": shapes}

    @_backend.holds_a_loop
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
    ) -> Tensor | tuple[Tensor, ...]:
        _export.check(self)
        # Beside a context, Keras gives no mask to a subclass's `call` that does not name `sequences_mask`.
        attached = None if context is None else _masks.attached_to(sequences)
        mask = _masks.resolve(sequences, mask, sequences_mask, attached)
        batch = self._prepare(sequences, initial_state, mask, training, context, context_mask)
        (state,), (outputs,) = paths.run([self], [batch])
        if self.return_sequences:
            if mask is not None and not self.zero_output_for_mask:
                outputs = _masks.repeat_last_real(outputs, mask, reverse=self.go_backwards)
            if self.go_backwards:
                outputs, mask = ops.flip(outputs, axis=1), None if mask is None else ops.flip(mask, axis=1)
            outputs = _masks.attach(outputs, mask)  # Keras overlooks a mask that is passed by position
        return (outputs, *self._as_returned(state)) if self.return_state else outputs

    def trace(
        self,
        sequences: Tensor,
        initial_state: Sequence[Tensor] | None = None,
        mask: Tensor | None = None,
        *,
        context: Nested = None,
        context_mask: Nested = None,
    ) -> dict[str, Tensor]:
        """Returns every gate, every state and the `"output"` at each time step, each as (batch, time, ...).

        Entry `t` belongs to the input's time step `t`, even with `go_backwards`, and is zero at padding. No
        dropout is applied, and a stateful layer's state does not change. Each cell's own description names
        its gates.

        Example:
            >>> sorted(ksl.layers.LSTM(8).trace(np.ones((2, 5, 3))))
            ['candidate', 'cell', 'forget_gate', 'hidden', 'input_gate', 'output', 'output_gate']
        """
        mask = _masks.attached_to(sequences) if mask is None else mask
        sequences = ops.cast(sequences, self.compute_dtype)
        _context.build_for(self, sequences, context)
        mask = _masks.resolve(sequences, mask)
        run = self._prepare(sequences, initial_state, mask, False, context, context_mask).time_major()
        _, trace = _loops.plain(self, run, traced=True)
        _context.check_read(self, run.cell._context)
        return {name: _loops.batch_major(values, run.mask) for name, values in trace.items()}

    @property
    def state_size(self) -> list[Shape]:
        """The shape of each state, without the batch axis. It is known once the layer is built."""
        return [spec.shape for spec in self._state_specs]

    @property
    def states(self) -> list[keras.Variable] | None:
        """The state variables of a built stateful layer, to read or assign. They are zeros after a reset."""
        return getattr(self, "_own_states", None) if self._memory is None else list(self._memory.parts)

    @states.setter
    def states(self, values: Sequence[Tensor]) -> None:
        if self._memory is None and not type(self).__module__.startswith("keras_seqlab."):
            self._own_states = values  # a user's cell may have an attribute of this name
            return
        if self._memory is None:
            raise ValueError(
                f"'{self.name}' has `states` only if it is built, with `stateful=True`. To start one call "
                "from given states, pass them as `initial_state`."
            )
        given = tree.flatten(values)
        check_state(f"`states` of '{self.name}'", given, self._state_specs, self._memory.batch_size)
        self._memory.write(given)

    def get_initial_state(self, batch_size: int) -> list[Tensor]:
        """Returns the states from which a built layer starts, which are zeros unless they are learned."""
        if not self.built:
            raise ValueError(f"'{self.name}' declares its states when it is built. Call or build it first.")
        return list(self._as_returned(self._fresh_state(batch_size, self.step_weights())))

    def reset_state(self) -> None:
        """Makes a stateful layer start its next call from the initial state."""
        if self._memory is not None:
            self._memory.reset()

    def reset_states(self) -> None:
        """An alias of `reset_state`, as in Keras's own layers."""
        self.reset_state()

    @property
    def variables(self) -> list[keras.Variable]:
        # `fit` on JAX carries only what this list holds from one batch to the next.
        memory = getattr(self, "_memory", None)
        return super().variables + ([*memory.parts, memory.in_use] if memory else [])

    @property
    def supports_jit(self) -> bool:
        # `compile` may ask before the layer is built, and a subclass sets its options after this class's.
        if _backend.COMPILES_CUDNN or self.recurrent_dropout or not paths.are_on():
            return self._allows_jit
        return self._allows_jit and _cudnn.cell_of(self, paths.kernel_of(self)) is None

    @supports_jit.setter
    def supports_jit(self, allowed: bool) -> None:
        self._allows_jit = allowed

    # The loop

    def _prepare(
        self,
        sequences: Tensor,
        initial_state: Sequence[Tensor] | None,
        mask: Tensor | None,
        training: bool,
        context: Nested = None,
        context_mask: Nested = None,
    ) -> Batch:
        _checks.sequence_shape(self, sequences.shape, self._input_dim)
        if self._memory is not None:
            sequences = self._memory.check_batch(sequences)
        weights = self.step_weights()
        state = self._start(sequences, initial_state, weights)
        if self._memory is not None and initial_state is None:
            state = self._memory.read(state)
        sequences = ops.cast(sequences, self.compute_dtype)
        inward = self._dropout_scale(sequences[:, 0], self.dropout) if training and self.dropout else None
        dropping = training and self.recurrent_dropout
        recurrent = self._dropout_scale(state[0], self.recurrent_dropout) if dropping else None
        given = _context.received(self, sequences, context, context_mask)
        cell = Cell(weights, bool(training), recurrent, _context=given)
        return Batch(sequences, mask, state, cell if given is None else self._projected(cell, given), inward)

    def _projected(self, cell: Cell, given: _context.Context) -> Cell:
        if clashes := [name for name in CONTEXT_NAMES if name in cell.weights]:
            raise ValueError(
                f"{type(self).__name__} '{self.name}' has a weight named '{clashes[0]}', so its cell "
                "cannot read the context under that name. Rename the weight."
            )
        if self._built_for_context is not None:
            _context.check_widths(self, given.values, self._built_for_context)
        values = self.project_context(given.values, cell)
        projected = dataclasses.replace(given, values=values, reads=given.reads - {"context"})
        return dataclasses.replace(cell, _context=projected)

    def _start(self, sequences: Tensor, given: Sequence[Tensor] | None, weights: dict[str, Tensor]) -> State:
        batch_size = ops.shape(sequences)[0]
        if given is None:
            return self._fresh_state(batch_size, weights)
        given, owner = tree.flatten(given), f"`initial_state` of '{self.name}'"
        check_state(owner, given, self._state_specs, sequences.shape[0])
        message = f"{owner} needs the same batch size as the sequences."
        return tuple(
            ops.cast(_backend.require_sizes(part, [batch_size], message), spec.carried_as(self.compute_dtype))
            for part, spec in zip(given, self._state_specs, strict=True)
        )

    def _fresh_state(self, batch_size: Any, weights: dict[str, Tensor]) -> State:
        start = []
        for spec in self._state_specs:
            zeros = ops.zeros((batch_size, *spec.shape), spec.carried_as(self.compute_dtype))
            learned = weights.get(f"initial_{spec.name}")
            start.append(zeros if learned is None else zeros + ops.cast(learned, zeros.dtype))
        return tuple(start)

    def _as_returned(self, state: State) -> State:
        return tuple(map(ops.cast, state, (spec.dtype or self.compute_dtype for spec in self._state_specs)))

    def _dropout_scale(self, like: Tensor, rate: float) -> Tensor:
        return keras.random.dropout(ops.ones_like(like), rate, seed=self.seed_generator)

    def _loop(self, run: Run) -> tuple[State, Tensor]:
        # A `project` of the cell's own may draw, or read other steps, so it must see them all.
        can_chunk = run.cell.training and type(self).project is Recurrent.project
        return (_loops.in_chunks if can_chunk else _loops.plain)(self, run)

    def _kernel_name(self) -> str | None:
        """The name that the compiled kernels have for this class's equations, with the layer's options."""
        return None

    def _has_the_usual_activations(self) -> bool:
        return (self.activation, self.recurrent_activation) == (activations.tanh, activations.sigmoid)

    # Shapes and masks for Keras

    def compute_output_shape(self, sequences_shape: Shape) -> Shape:
        batch, time, _ = sequences_shape
        output = (batch, time, self.output_dim) if self.return_sequences else (batch, self.output_dim)
        if not self.return_state:
            return output
        if not self.built:
            self.build(sequences_shape)  # the cell declares its states there
        return (output, *((batch, *spec.shape) for spec in self._state_specs))

    def compute_output_spec(
        self, sequences: Tensor, initial_state: Sequence[Tensor] | None = None, *args: Any, **kwargs: Any
    ) -> Nested:
        _checks.sequence_shape(self, sequences.shape, self._input_dim)
        if initial_state is not None:
            given = tree.flatten(initial_state)
            check_state(f"`initial_state` of '{self.name}'", given, self._state_specs, sequences.shape[0])
        shapes = self.compute_output_shape(sequences.shape)
        if not self.return_state:
            return keras.KerasTensor(shapes, self.compute_dtype)
        dtypes = [None, *(spec.dtype for spec in self._state_specs)]
        return tuple(
            keras.KerasTensor(shape, dtype or self.compute_dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        )

    def compute_mask(self, sequences: Tensor, previous_mask: Tensor | None) -> Nested:
        if previous_mask is None or not self.return_sequences:
            return None
        mask = ops.cast(previous_mask, "bool")
        mask = ops.flip(mask, axis=1) if self.go_backwards else mask
        return [mask, *[None] * len(self._state_specs)] if self.return_state else mask

    def get_config(self) -> Config:
        cudnn = {} if self.use_cudnn else {"use_cudnn": False}
        return super().get_config() | _settings.record(self) | config_of(self, *_OPTIONS) | cudnn
