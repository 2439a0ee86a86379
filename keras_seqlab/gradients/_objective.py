"""A model's loss as a pure function of its trainable weights, with its gradient and curvature."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients import _forward
from keras_seqlab.gradients._forward import Forward, Masked
from keras_seqlab.gradients._losses import Losses, Term, penalty

Weights = Sequence[Tensor]  # one tensor or array for each of `Objective.variables`


class Batch(NamedTuple):
    """What `Objective.batch` makes of the data."""

    x: Masked
    y: Nested
    sample_weight: Nested

    @property
    def rows(self) -> int:
        return next(leaf for leaf in tree.flatten(self.x.values) if leaf is not None).shape[0]


class Objective:
    """The loss that `fit` computes on one batch, as a compiled function of the trainable weights.

    Masks, sample weights, `loss_weights`, regularizers, `add_loss` and the model's own `compute_loss` all
    count. Only `advance` changes the model. Frozen weights are read anew at every call. Results are tensors
    of the backend, and each new shape of batch is traced once.

    A batch's loss is a mean, so the losses of unequal batches do not simply add up. With a `share` from
    `shares`, every method returns the batch's part in the result for all the data:

        objective = Objective(model, loss="mse")
        batches = [objective.batch(x, y) for x, y in data]
        shares = objective.shares(map(objective.counts, batches))
        parts = [objective.value_and_gradient(weights, *pair) for pair in zip(batches, shares)]

    Args:
        model: Any Keras model. The first batch builds it if need be.
        loss: Whatever `compile` takes. By default, the compiled loss with its `loss_weights`.
        training: Call the model as in training. Dropout and noise then repeat until `advance` is called.
    """

    def __init__(self, model: keras.Model, loss: Any = None, *, training: bool = False) -> None:
        self.model = model
        self.training = bool(training)
        self._losses = Losses(model, loss)
        self._built: Forward | None = None
        self._seed = random.getrandbits(31) if training else 0
        self._functions: dict[str, Callable] = {}
        self._is_mean: dict[int, bool] = {}

    def batch(self, x: Nested, y: Nested = None, sample_weight: Nested = None) -> Batch:
        """Arrays or tensors, nested as for `fit`, in the form that the other methods take."""
        self._losses.check_targets(y)
        batch = Batch(Masked.split(x), _forward.tensors(y), _forward.tensors(sample_weight))
        leaves = [leaf for leaf in tree.flatten([batch.x.values, *batch[1:]]) if leaf is not None]
        rows = {leaf.shape[0] if len(leaf.shape) else 0 for leaf in leaves}
        if len(rows) != 1 or 0 in rows:
            raise ValueError(
                "`x`, `y` and `sample_weight` must be arrays with the same number of examples, and at "
                f"least one. Received the shapes {[tuple(leaf.shape) for leaf in leaves][:8]}."
            )
        if self._built is None:
            self._built = Forward(self.model, batch.x.joined(), self.training)
        return batch

    @property
    def forward(self) -> Forward:
        if self._built is None:
            raise ValueError("Call `batch` first: it builds the model.")
        return self._built

    @property
    def variables(self) -> list[keras.Variable]:
        """The trainable weights, in the order of every argument and result."""
        return self.forward.trainable

    def weights(self) -> list[Tensor]:
        """A copy of what `variables` hold now."""
        return [ops.copy(ops.stop_gradient(value)) for value in _forward.values_of(self.variables)]

    def value(self, weights: Weights, batch: Batch, share: np.ndarray | None = None) -> Tensor:
        """The loss."""
        return self._run(self._value, weights, batch, share)

    def value_and_gradient(
        self, weights: Weights, batch: Batch, share: np.ndarray | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The loss and its gradient, which is dense, and zero for a weight that the loss does not use."""
        return self._run(self._value_and_gradient, weights, batch, share)

    def hessian_product(
        self, weights: Weights, vector: Weights, batch: Batch, share: np.ndarray | None = None
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The loss, its gradient, and the exact product of its Hessian with `vector`."""
        with _forward.twice_differentiable(self.model):
            return self._run(self._hessian_product, weights, batch, share, self._like_weights(vector))

    def gauss_newton_product(
        self, weights: Weights, vector: Weights, batch: Batch, share: np.ndarray | None = None
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The loss, its gradient, and `(Jᵀ H J + R) vector`.

        `J` is the Jacobian of the model's outputs, `H` the Hessian of the loss in those outputs, and `R` that
        of the weights' regularizers. Terms from `add_loss` bring no curvature. A final softmax counts as
        part of `J`, so Schraudolph's matrix needs a model that returns logits.
        """
        with _forward.twice_differentiable(self.model):
            return self._run(self._gauss_newton_product, weights, batch, share, self._like_weights(vector))

    def counts(self, batch: Batch) -> np.ndarray:
        """How much weight the batch has: its size, then the divisor of each output's loss.

        A divisor is the number of non-padding steps or examples, or the sum of their sample weights.
        """
        found = self._run(self._counts, _forward.values_of(self.variables), batch, None)
        return np.array(_forward.arrays(found), "float64")

    def shares(self, counts: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Each batch's `share`, given the `counts` of all.

        Regularizers, `add_loss` and whatever `compute_loss` adds are averaged over the examples.
        """
        table = np.stack(list(counts))
        shares = table / np.where(table.sum(axis=0) == 0, 1, table.sum(axis=0))
        shares[:, [1 + position for position, is_mean in self._is_mean.items() if not is_mean]] = 1
        return list(shares)

    def advance(self, weights: Weights, batch: Batch) -> None:
        """Keeps what a call on `batch` changes besides weights: seeds, moving averages and carried states."""
        values = self._run(self._fixed_afterwards, weights, batch, None)
        for variable, value in zip(self.forward.fixed, values, strict=True):
            variable.assign(value)
        self._seed += 1

    def _run(
        self, function: Callable, weights: Weights, batch: Batch, share: np.ndarray | None, *more: Nested
    ) -> Nested:
        if function.__name__ not in self._functions:
            # On TensorFlow, XLA cannot size the buffers of a loop's second derivative.
            xla = self.model.jit_compile is True and function in (self._value, self._value_and_gradient)
            self._functions[function.__name__] = _forward.compiled(function, xla)
        if share is not None:
            share = ops.convert_to_tensor(share, keras.config.floatx())
        arguments = (self._like_weights(weights), _forward.values_of(self.forward.fixed), batch, share, *more)
        if not self.training:
            return self._functions[function.__name__](*arguments)
        with _backend.own_randomness(self._seed):
            return self._functions[function.__name__](*arguments)

    def _like_weights(self, values: Weights) -> list[Tensor]:
        pairs = zip(values, self.variables, strict=True)
        return [ops.convert_to_tensor(value, variable.dtype) for value, variable in pairs]

    # Pure functions. Each starts with the trainable and the fixed variables' values.

    def outputs(self, weights: Weights, fixed: Weights, batch: Batch) -> tuple[Nested, list[Tensor]]:
        """The model's outputs, and the losses that its layers add on the way."""
        with self.forward.scope(weights, fixed) as scope:
            return self.forward(batch.x), list(scope.losses)

    def score(
        self,
        weights: Weights,
        fixed: Weights,
        batch: Batch,
        outputs: Nested,
        added: list[Tensor],
        term_value: Callable[[Term], Tensor] = Term.value,
    ) -> Tensor:
        """The loss, given the two results of `outputs`."""
        with self.forward.scope(weights, fixed):
            added = [*added, *penalty(self.variables, list(weights))]
            data = (batch.x.joined(), batch.y, outputs, batch.sample_weight)
            return self._losses.total(*data, added=added, training=self.training, score=term_value)

    def _shared_score(self, share: Tensor | None, *arguments: Any) -> Tensor:
        if share is None:
            return self.score(*arguments)

        def term_value(term: Term) -> Tensor:
            return term.value() * ops.cast(share[1 + term.position] / share[0], term.loss.dtype)

        value = self.score(*arguments, term_value=term_value)  # type: ignore[misc]
        return value * ops.cast(share[0], value.dtype)

    def _value(self, weights: Weights, fixed: Weights, batch: Batch, share: Tensor | None) -> Tensor:
        return self._shared_score(share, weights, fixed, batch, *self.outputs(weights, fixed, batch))

    def _value_and_gradient(self, weights: Weights, *rest: Any) -> tuple[Tensor, list[Tensor]]:
        return value_and_gradient(lambda weights: self._value(weights, *rest), weights)

    def _hessian_product(
        self, weights: Weights, fixed: Weights, batch: Batch, share: Tensor | None, vector: Weights
    ) -> Nested:
        return _hessian_product(lambda weights: self._value(weights, fixed, batch, share), weights, vector)

    def _gauss_newton_product(
        self, weights: Weights, fixed: Weights, batch: Batch, share: Tensor | None, vector: Weights
    ) -> Nested:
        structure: list[Nested] = []

        def features(weights: Weights) -> Nested:
            """Everything that the loss reads and that moves with the weights."""
            outputs, added = self.outputs(weights, fixed, batch)
            structure.append(tree.map_structure(lambda _: 0, outputs))
            leaves, masks = Masked.split(tree.flatten(outputs))
            moving = {index: leaf for index, leaf in enumerate(leaves) if _forward.is_float(leaf)}
            still = [None if index in moving else leaf for index, leaf in enumerate(leaves)]
            return (moving, added, list(weights)), (still, masks)

        point, pullback, (still, masks) = _backend.vjp(features, weights)

        def loss(point: Nested) -> Tensor:
            moving, added, weights = point
            leaves = [moving.get(index, leaf) for index, leaf in enumerate(still)]
            outputs = Masked(tree.pack_sequence_as(structure[0], leaves), masks).joined()
            return self._shared_score(share, weights, fixed, batch, outputs, added)

        # `u -> u J` is linear, so its own pullback, taken anywhere, is `v -> J v`.
        zeros = tree.map_structure(ops.zeros_like, point)
        _, pushforward, _ = _backend.vjp(lambda cotangents: (pullback(cotangents), ()), zeros)
        value, slope, product = _hessian_product(loss, point, pushforward(vector))
        return value, pullback(slope), pullback(product)

    def _counts(self, weights: Weights, fixed: Weights, batch: Batch, share: None) -> list[Tensor]:
        counts = {}

        def count(term: Term) -> Tensor:
            self._is_mean[term.position] = term.is_mean
            counts[term.position] = term.count()
            return term.value()

        self.score(weights, fixed, batch, *self.outputs(weights, fixed, batch), count)
        return [ops.convert_to_tensor(batch.rows), *(counts[position] for position in sorted(counts))]

    def _fixed_afterwards(self, weights: Weights, fixed: Weights, batch: Batch, share: None) -> list[Tensor]:
        with self.forward.scope(weights, fixed) as scope:
            self.forward(batch.x)
        return [scope.get_current_value(variable) for variable in self.forward.fixed]


def value_and_gradient(function: Callable[[Nested], Tensor], point: Nested) -> tuple[Tensor, Nested]:
    value, pullback, _ = _backend.vjp(lambda point: (function(point), ()), point)
    return value, pullback(ops.ones_like(value))


def _hessian_product(function: Callable[[Nested], Tensor], point: Nested, vector: Nested) -> Nested:
    # The Hessian is symmetric, so the gradient's pullback gives the product.
    gradient, pullback, value = _backend.vjp(lambda point: value_and_gradient(function, point)[::-1], point)
    return ops.stop_gradient(value), gradient, pullback(vector)
