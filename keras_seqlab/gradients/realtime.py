"""Real-time recurrent learning: the gradient carried forward with the state, and learning from a stream."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients import _forward
from keras_seqlab.gradients._feed import InputSteps, TargetSteps, on_host
from keras_seqlab.gradients._sensitivities import Carry, Inputs, Part, Recursion, Variables
from keras_seqlab.gradients._stepper import Kind

_GIBIBYTE = 2**30


def rtrl(
    model: keras.Model,
    x: Nested,
    y: Nested,
    *,
    loss: Any = None,
    sample_weight: Nested = None,
    per_step: Collection[keras.Layer] = (),
    memory_limit: int = _GIBIBYTE,
) -> list[np.ndarray]:
    """Computes the same gradient as `bptt`, by real-time recurrent learning (Williams and Zipser 1989).

    Let `s` be the states of all recurrent layers and `θ` the weights, and let a prime mark the previous time
    step. Each sequence carries its sensitivities `M = ds/dθ` forward in time:

        M = (∂s/∂s') M' + ∂s/∂θ        ∇θ = Σ (∂L[t]/∂s) M + ∂L[t]/∂θ

    No time step is stored, so memory does not grow with the length. For `S` state values and `P` weights that
    affect them, `M` has `S P` numbers for each sequence. A time step takes `S² P` operations, where BPTT
    takes `P`. The derivatives come from each cell's own `project` and `step` methods.

    The model must be Sequential or Functional, and may be nested. Only its recurrent layers may connect the
    time steps. Anything else would give a wrong gradient, so it raises an error that gives the reason.

    - **Recurrent layers** may be those of `ksl.layers` or your own subclasses of `Recurrent`. They may be
      stacked, shared or wrapped in `WeightNoise`, with or without `return_sequences`. `BRNN`, `go_backwards`,
      a `context`, Keras's own recurrent layers and a `project` that reads other time steps are not supported.
    - **Initial states** may be zero, learned, carried by `stateful`, or computed from an input without a time
      axis. They may not be another layer's final state.
    - **Other layers** may be `Dense`, `Embedding`, `Masking`, `Standardize`, `TimeDistributed`,
      normalization, activations, dropout, merges and arithmetic on features. Attention, convolution or
      pooling over time, positional encodings and `CRF` are not supported. Your own layers, including
      `Lambda`, must be listed in `per_step`.
    - **Losses** must score each time step separately, or score an output without a time axis. Masks, sample
      weights, `loss_weights`, weight regularizers and L1 or L2 activity regularizers are supported. CTC and
      other losses of whole sequences, `add_loss` and a model's own `compute_loss` are not.

    Args:
        model, x, y, loss, sample_weight: As in `bptt`.
        per_step: Your own layers that treat each time step of each sequence independently. Listing a layer is
            your promise that it does.
        memory_limit: The most bytes that `M` may take. A larger `M` raises an error before the run starts. A
            time step needs a few times the size of `M`.

    Returns:
        One array for each of `model.trainable_weights`.

    Example:
        >>> model = keras.Sequential([ksl.layers.SimpleRNN(4)])
        >>> gradient = ksl.gradients.rtrl(model, np.ones((2, 5, 3)), np.ones((2, 4)), loss="mse")
        >>> [part.shape for part in gradient]
        [(3, 4), (4, 4), (4,)]
    """
    if isinstance(model, keras.Sequential) and not model.built and hasattr(x, "shape"):
        model.build((None, None, *x.shape[2:]))
    recursion = Recursion(model, loss, per_step, memory_limit)
    inputs = InputSteps(recursion, x)
    carry = recursion.start(inputs[0])
    y, sample_weight = on_host((y, sample_weight))
    recursion.pair(y, sample_weight, one_step=False)
    targets = TargetSteps(recursion, y, sample_weight, inputs.shape)

    @_forward.compiled
    def step(variables: Variables, carry: Carry, sums: list[Part], x: Inputs, targets: Nested) -> Nested:
        parts, _ = recursion.parts(variables, carry, x, targets)
        # An output without a time axis is scored once, so each step's part replaces the one before.
        sums = [
            tree.map_structure(ops.add, old, new) if scoring.kind is Kind.STEPS else new
            for scoring, old, new in zip(recursion.scorings, sums, parts, strict=True)
        ]
        return recursion.advance(variables, carry, x), sums

    variables = recursion.forward.values()
    zero = ops.zeros((), recursion.dtype)
    nothing = Part(zero, zero, zero, [ops.zeros(weight.shape, recursion.dtype) for weight in variables[0]])
    sums = [nothing] * len(recursion.scorings)
    for time in range(inputs.shape[1]):
        carry, sums = step(variables, carry, sums, inputs[time], targets[time])
    return _forward.arrays(_forward.compiled(recursion.combined)(variables[0], sums)[1])


class OnlineStep(NamedTuple):
    """The model's outputs at one time step, from before the update, and their loss if it had targets."""

    outputs: Nested
    loss: float | None


class OnlineTrainer:
    """Trains a model on an endless stream by RTRL, and updates the weights after every time step.

    The trainer carries each stream's state and sensitivities from one time step to the next. They were
    computed under earlier weights, so the gradient is exact only as the learning rate goes to zero. Dropout
    and noise are off, and `BatchNormalization` keeps its statistics.

    Args:
        model: The model to train in place. It must be built, and `rtrl` must support it.
        optimizer: A Keras optimizer, or its name. The default is the compiled optimizer.
        loss, per_step, memory_limit: As in `rtrl`.

    Example:
        >>> model = keras.Sequential([keras.Input((None, 3)), ksl.layers.SimpleRNN(4)])
        >>> trainer = ksl.gradients.OnlineTrainer(model, optimizer="sgd", loss="mse")
        >>> outputs, loss = trainer.step(np.zeros((2, 3)), np.ones((2, 4)))
        >>> outputs.shape, loss
        ((2, 4), 1.0)
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        optimizer: Any = None,
        loss: Any = None,
        per_step: Collection[keras.Layer] = (),
        memory_limit: int = _GIBIBYTE,
    ) -> None:
        self._recursion = Recursion(model, loss, per_step, memory_limit)
        self.model = model
        self.optimizer = keras.optimizers.get(
            getattr(model, "optimizer", None) if optimizer is None else optimizer
        )
        if self.optimizer is None:
            raise ValueError(
                "There is no optimizer. Pass one, as in `optimizer='adam'`, or compile the model."
            )
        weights = self._recursion.forward.trainable
        if not weights:
            raise ValueError(f"'{model.name}' has no trainable weights. Set `trainable=True` on a layer.")
        if not self.optimizer.built:
            self.optimizer.build(weights)
        self._update = _updater(self.optimizer, weights)
        self._learn, self._watch = (
            _forward.compiled(self._learning_step),
            _forward.compiled(self._watching_step),
        )
        self._carry: Carry | None = None
        self._first: dict[str, Any] = {}

    def step(self, x: Nested, y: Nested = None, sample_weight: Nested = None) -> OnlineStep:
        """Reads one time step of each stream, predicts, and then learns from `y`.

        Without `y`, no weight changes, but the sensitivities are carried on, so a later target still reaches
        this time step. No weight changes either if all outputs are masked or have a sample weight of 0. An
        output without a time axis has no mask.

        A time step that gives NaN or infinity raises `FloatingPointError` and changes nothing, so you can
        catch the error and continue.

        Args:
            x, y, sample_weight: As for `fit`, but without the time axis: (batch, features), (batch, outputs)
                and (batch,). Each batch element continues the same element of the previous call.

        Returns:
            The named tuple `(outputs, loss)`, both from before the update. The outputs have no time axis. The
                loss is None without `y`.
        """
        recursion = self._recursion
        inputs = InputSteps(recursion, x, one_step=True)
        first = inputs[0]
        self._check_like_the_first(
            "`x`", [inputs.shape[0], sorted(first.masks)], "batch size and masked inputs"
        )
        carry = recursion.start(first) if self._carry is None else self._carry
        variables = recursion.forward.values()
        if y is None:
            carry, outputs, is_finite = self._watch(variables, carry, first)
            loss, counts = None, False
        else:
            y, sample_weight = on_host((y, sample_weight))
            places = [path for path, leaf in tree.flatten_with_path(y) if leaf is not None]
            self._check_like_the_first("`y`", places, "keys")
            places = [path for path, leaf in tree.flatten_with_path(sample_weight) if leaf is not None]
            if not recursion.scorings or places != self._first.get("weights"):
                recursion.pair(y, sample_weight, one_step=True)
                self._first["weights"] = places
            targets = TargetSteps(recursion, y, sample_weight, inputs.shape, one_step=True)[0]
            carry, outputs, is_finite, loss, gradient, counts = self._learn(variables, carry, first, targets)
        if not is_finite:
            raise FloatingPointError(
                "This step gave NaN or infinity, so it was skipped. Check `x` and `y` for such values, "
                "lower the learning rate, or call `reset` if the sensitivities have grown without bound."
            )
        if counts:
            self._update(gradient)
        self._carry = carry
        graph, kinds = recursion.stepper.graph, recursion.stepper.kinds
        pairs = zip(_forward.arrays(outputs), graph.outputs, strict=True)
        outputs = [output[:, 0] if kinds[slot] is Kind.STEPS else output for output, slot in pairs]
        return OnlineStep(graph.pack_outputs(outputs), None if loss is None else float(loss))

    def reset(self, rows: Sequence[int] | np.ndarray | None = None) -> None:
        """Starts new sequences in some or all of the streams.

        Args:
            rows: The batch elements to reset, as indices or as one boolean for each. The default is all.
        """
        if self._carry is None:
            return
        flags = np.zeros(self._carry.state.shape[0], bool)
        try:
            flags[slice(None) if rows is None else [*rows]] = True
        except (IndexError, TypeError) as error:
            raise ValueError(
                f"`rows` must be indices under {len(flags)}, or one boolean for each stream. Received: "
                f"rows={rows!r}"
            ) from error
        self._carry = self._recursion.restarted(self._carry, ops.convert_to_tensor(flags))

    def _check_like_the_first(self, name: str, found: Any, what: str) -> None:
        if self._carry is None or name not in self._first:
            self._first[name] = found
        if found != self._first[name]:
            raise ValueError(
                f"{name} must keep the {what} of the first step, {self._first[name]}. Received {found}. "
                "Use a new trainer for another stream."
            )

    def _watching_step(self, variables: Variables, carry: Carry, x: Inputs) -> Nested:
        new = self._recursion.advance(variables, carry, x)
        return new, self._recursion.outputs(variables, carry, x), _all_finite([new.state, *new.sensitivities])

    def _learning_step(self, variables: Variables, carry: Carry, x: Inputs, targets: Nested) -> Nested:
        parts, outputs = self._recursion.parts(variables, carry, x, targets)
        loss, gradient = self._recursion.combined(variables[0], parts)
        new = self._recursion.advance(variables, carry, x)
        is_finite = _all_finite([loss, *gradient, new.state, *new.sensitivities])
        counts = ops.any(ops.stack([ops.not_equal(part.weight, 0) for part in parts]))
        return new, outputs, is_finite, loss, gradient, counts


def _all_finite(tensors: Sequence[Tensor]) -> Tensor:
    return ops.all(ops.stack([ops.isfinite(ops.sum(tensor)) for tensor in tensors]))


def _updater(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> Callable[[list[Tensor]], None]:
    update = _backend.updater(optimizer, weights)
    return lambda gradient: update([optimizer.scale_loss(part) for part in gradient])  # `apply` undoes it
