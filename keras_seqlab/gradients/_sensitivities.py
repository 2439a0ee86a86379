"""The recursion of real-time recurrent learning, for a model's whole state `s` and its weights `θ`.

    gradient of step t's loss = ∂L/∂θ + (∂L/∂s') M'          M = (∂s/∂s') M' + ∂s/∂θ

A prime marks the step before, and each sequence of the batch has its own `M`.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend, _checks, _masks
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients import _forward, _refusals
from keras_seqlab.gradients._forward import Forward, Masked
from keras_seqlab.gradients._losses import Losses, Term, penalty
from keras_seqlab.gradients._objective import value_and_gradient
from keras_seqlab.gradients._stepper import Kind, States, Step, Stepper
from keras_seqlab.losses._sequence import SequenceLoss

Variables = tuple[list[Tensor], list[Tensor]]  # the values of the trainable ones, and of the others


class Inputs(NamedTuple):
    """One step of each of the model's inputs, and the masks that came with them, by position."""

    values: list[Tensor]
    masks: dict[int, Tensor]


class Carry(NamedTuple):
    """All that passes from one step to the next."""

    state: Tensor  # `s`: every state that is a float, side by side: (batch, S)
    discrete: list[Tensor]  # clocks and flags, which have no derivatives
    sensitivities: list[Tensor]  # `M`, for each weight that a state depends on: (batch, S, weight's size)


class Part(NamedTuple):
    """One output's loss, or one activity penalty, before it is divided by its count."""

    total: Tensor
    count: Tensor
    weight: Tensor  # the sum of the sample weights at real steps
    gradient: list[Tensor]


class Scoring(NamedTuple):
    """How one part of the loss comes about."""

    kind: Kind
    factor: float = 1.0
    term: Term | None = None  # None for a penalty
    output: int = 0  # the positions among the leaves of the outputs, of `y` and of `sample_weight`
    y: int = 0
    sample_weight: int | None = None


class Recursion:
    """RTRL on one model, for batches like the one that `start` is given."""

    def __init__(
        self, model: keras.Model, loss: Any, per_step: Collection[keras.Layer], memory_limit: int
    ) -> None:
        self.model = model
        self.losses = Losses(model, loss)
        if self.losses.is_overridden:
            _refusals.refuse(f"'{model.name}' has its own `compute_loss`, which may score whole sequences")
        if not isinstance(per_step, Collection) or not all(
            isinstance(each, keras.Layer) for each in per_step
        ):
            raise ValueError(f"`per_step` must be a list of layers. Received: per_step={per_step!r}")
        self._memory_limit = _checks.positive("memory_limit", memory_limit)
        if not model.built:
            raise ValueError(f"'{model.name}' is not built. Give it a `keras.Input`, or call it on a batch.")
        self.stepper = Stepper(model, per_step)
        self.forward = Forward(model, None)
        weights = self.forward.trainable
        self._feeding = [place for place, weight in enumerate(weights) if id(weight) in self.stepper.feeding]
        self.dtype = "float64" if any(weight.dtype == "float64" for weight in model.weights) else "float32"
        self.scorings: list[Scoring] = []

    def start(self, x: Inputs) -> Carry:
        """The carry before the first step, `x`. It refuses sensitivities beyond the memory limit."""

        def first_step(variables: Variables, x: Inputs) -> Nested:
            step = self._run(variables, x, None)
            self._penalty_kinds = [kind for kind, _ in step.penalties]
            return step.outputs, step.states

        self._outputs, self._states = _forward.compiled(first_step)(self.forward.values(), x)
        state, discrete = self._split(self.stepper.carried(self._states))
        sizes = [math.prod(self.forward.trainable[place].shape) for place in self._feeding]
        rows, width = state.shape
        needed = rows * width * sum(sizes) * np.dtype(self.dtype).itemsize
        if needed > self._memory_limit:
            _refusals.refuse(
                f"its sensitivities would take {needed:,} bytes, for {rows} sequences x {width:,} states x "
                f"{sum(sizes):,} weights, and `memory_limit` is {self._memory_limit:,.0f}",
                "Use a smaller batch or fewer units, raise the limit, or use `gradients.bptt`.",
            )
        return Carry(state, discrete, [ops.zeros((rows, width, size), self.dtype) for size in sizes])

    def pair(self, y: Nested, sample_weight: Nested, one_step: bool) -> None:
        """Finds `scorings` as Keras pairs outputs, losses and targets. It comes after `start`."""
        self.losses.check_targets(y)
        # Keras hands the very arrays on, so their identities tell which leaf went where.
        y, sample_weight = tree.map_structure(
            lambda leaf: leaf if leaf is None else leaf.view(), (y, sample_weight)
        )
        outputs = self.stepper.graph.pack_outputs(self._outputs)
        terms: dict[int, Term] = {}

        def factor_of(position: int) -> float:
            def score(term: Term) -> Tensor:
                terms[term.position] = term
                return ops.convert_to_tensor(float(term.position == position))

            with keras.StatelessScope():
                zero = [ops.zeros(())]  # in place of the regularizers
                return float(self.losses.total(None, y, outputs, sample_weight, added=zero, score=score))

        def place(leaf: Any, nested: Nested) -> int:
            return next(index for index, other in enumerate(tree.flatten(nested)) if other is leaf)

        factor_of(0)
        if not terms:
            raise ValueError("The model has no loss. Pass one, as in `loss='mse'`, or compile the model.")
        scorings = []
        for term in list(terms.values()):
            output = place(term.y_pred, self._outputs)
            slot = self.stepper.graph.outputs[output]
            kind = self.stepper.kinds[slot]
            if kind is Kind.STEPS and isinstance(term.loss, SequenceLoss | keras.losses.CTC):
                _refusals.refuse(f"the loss '{term.loss.name}' scores whole sequences")
            if kind is Kind.STEPS:
                _refusals.check_loss(
                    term._replace(y=term.y[:, None]) if one_step else term, term.y_pred.shape
                )
            weight = None if term.sample_weight is None else place(term.sample_weight, sample_weight)
            bare = term._replace(y=None, y_pred=None, sample_weight=None)
            scorings.append(Scoring(kind, factor_of(term.position), bare, output, place(term.y, y), weight))
        self.scorings = scorings + [Scoring(kind) for kind in self._penalty_kinds]

    def restarted(self, carry: Carry, rows: Tensor) -> Carry:
        """`carry`, with the flagged `rows` back at their start."""
        return tree.map_structure(lambda values: _masks.zero_padding(values, ops.logical_not(rows)), carry)

    # Pure functions

    def advance(self, variables: Variables, carry: Carry, x: Inputs) -> Carry:
        """The state after the step `x`, and `M = (∂s/∂s') M' + ∂s/∂θ`."""
        weights, fixed = variables

        def transition(feeding: list[Tensor], state: Tensor, discrete: list[Tensor], x: Inputs) -> Nested:
            changed = dict(zip(self._feeding, feeding, strict=True))
            current = [changed.get(place, weight) for place, weight in enumerate(weights)]
            return self._split(self._run((current, fixed), x, self._joined(state, discrete), True).states)

        if not self._feeding:
            state, discrete = transition([], carry.state, carry.discrete, x)
            return Carry(state, discrete, [])

        def one_row(row: Nested) -> Nested:
            state, discrete, x = tree.map_structure(lambda values: values[None], row)
            point = ([weights[place] for place in self._feeding], state)
            state, pullback, discrete = _backend.vjp(
                lambda point: transition(point[0], point[1], discrete, x), point
            )
            # One backward pass through the step for each state gives both Jacobians, a row at a time.
            by_weights, by_state = _backend.vmap(pullback, ops.eye(state.shape[1], dtype=self.dtype)[:, None])
            return state[0], [values[0] for values in discrete], by_weights, by_state[:, 0]

        state, discrete, by_weights, by_state = _backend.vmap(one_row, (carry.state, carry.discrete, x))
        sensitivities = [
            ops.matmul(by_state, old) + ops.reshape(ops.cast(direct, self.dtype), old.shape)
            for old, direct in zip(carry.sensitivities, by_weights, strict=True)
        ]
        return Carry(state, discrete, sensitivities)

    def outputs(self, variables: Variables, carry: Carry, x: Inputs) -> list[Tensor]:
        return self._run(variables, x, self._joined(carry.state, carry.discrete)).outputs

    def parts(
        self, variables: Variables, carry: Carry, x: Inputs, targets: list[tuple[Tensor, Tensor | None]]
    ) -> tuple[list[Part], list[Tensor]]:
        """Each part of the loss at the step `x`, with `∂L/∂θ + (∂L/∂s') M'`, and the model's outputs."""
        weights, fixed = variables

        def totals(point: Nested) -> Nested:
            step = self._run((point[0], fixed), x, self._joined(point[1], carry.discrete))
            found, counts = [], []
            for scoring, (y, sample_weight) in zip(self.scorings, targets, strict=False):
                assert scoring.term is not None  # penalties have no targets
                term = scoring.term._replace(
                    y=y, y_pred=step.outputs[scoring.output], sample_weight=sample_weight
                )
                counts.append([term.count(), term.count(weighted=True)])
                found.append(term.value() * counts[-1][0] if term.is_mean else term.value())
            found += [value for _, value in step.penalties]
            counts += [[ops.zeros(())] * 2] * len(step.penalties)
            return ops.stack([ops.cast(value, self.dtype) for value in found]), (counts, step.outputs)

        values, pullback, (counts, outputs) = _backend.vjp(totals, (weights, carry.state))
        parts = []
        for index, pair in enumerate(counts):
            gradient, by_state = pullback(ops.eye(len(counts), dtype=self.dtype)[index])
            gradient = [ops.cast(part, self.dtype) for part in gradient]
            for place, old in zip(self._feeding, carry.sensitivities, strict=True):
                through_state = ops.matmul(
                    ops.reshape(by_state, (1, -1)), ops.reshape(old, (-1, old.shape[2]))
                )
                gradient[place] = gradient[place] + ops.reshape(through_state, gradient[place].shape)
            count, weight = (ops.cast(value, self.dtype) for value in pair)
            parts.append(Part(values[index], count, weight, gradient))
        return parts, list(map(ops.stop_gradient, outputs))

    def combined(self, weights: list[Tensor], parts: list[Part]) -> tuple[Tensor, list[Tensor]]:
        """The whole loss and its gradient: each part over its count, and the weights' regularizers."""

        def regularization(weights: list[Tensor]) -> Tensor:
            terms = penalty(self.forward.trainable, weights)
            return sum((ops.sum(ops.cast(term, self.dtype)) for term in terms), ops.zeros((), self.dtype))

        value, gradient = value_and_gradient(regularization, weights)
        for scoring, part in zip(self.scorings, parts, strict=True):
            scale = ops.convert_to_tensor(scoring.factor, self.dtype)
            if scoring.term is not None and scoring.term.is_mean:
                scale = ops.divide_no_nan(scale, part.count)
            value = value + scale * part.total
            pairs = zip(gradient, part.gradient, strict=True)
            gradient = [total + ops.cast(scale * more, total.dtype) for total, more in pairs]
        return value, gradient

    def _run(self, variables: Variables, x: Inputs, states: States | None, states_only: bool = False) -> Step:
        with self.forward.scope(*variables) as scope:
            inputs = Masked(list(x.values), [x.masks.get(place) for place in range(len(x.values))]).joined()
            return self.stepper(inputs, states, scope, states_only)

    def _split(self, states: States) -> tuple[Tensor, list[Tensor]]:
        leaves = tree.flatten(states)
        floats = [ops.reshape(leaf, (leaf.shape[0], -1)) for leaf in leaves if _forward.is_float(leaf)]
        floats = floats or [ops.zeros((leaves[0].shape[0], 1))]
        state = ops.concatenate([ops.cast(leaf, self.dtype) for leaf in floats], axis=1)
        return state, [leaf for leaf in leaves if not _forward.is_float(leaf)]

    def _joined(self, state: Tensor, discrete: list[Tensor]) -> States:
        leaves, remaining, start = [], iter(discrete), 0
        for like in tree.flatten(self._states):
            if not _forward.is_float(like):
                leaves.append(next(remaining))
                continue
            stop = start + math.prod(like.shape[1:])
            leaves.append(ops.cast(ops.reshape(state[:, start:stop], (-1, *like.shape[1:])), like.dtype))
            start = stop
        return tree.pack_sequence_as(self._states, leaves)
