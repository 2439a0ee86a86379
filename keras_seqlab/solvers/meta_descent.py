"""Gradient descent whose learning rates are learned by gradient descent."""

import collections
import math
import statistics
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_seqlab import _backend, _checks
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients._objective import Batch, Objective, Weights
from keras_seqlab.layers import Recurrent
from keras_seqlab.layers.recurrent.state import stateful_layers
from keras_seqlab.solvers._data import Data
from keras_seqlab.solvers._run import Run, constrained, validation
from keras_seqlab.solvers._total import as_float


def stochastic_meta_descent(
    model: keras.Model,
    x: Any,
    y: Nested = None,
    *,
    loss: Any = None,
    sample_weight: Nested = None,
    batch_size: int | None = None,
    epochs: int = 1,
    learning_rate: float = 0.1,
    meta_rate: float = 1.0,
    trace_decay: float = 0.9,
    curvature: str = "gauss_newton",
    shuffle: bool = True,
    validation_data: Any = None,
    callbacks: Any = None,
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Trains the model in place by stochastic meta-descent (Schraudolph 1999), one batch at a time.

    Each weight has its own learning rate `η`, and a trace `v` of how that learning rate has moved the weight.
    With the batch's gradient `g` and curvature matrix `C`, `μ = meta_rate` and `λ = trace_decay`:

        η = η*max(1/2, 1 - μ*g*v)        w = w - η*g        v = λ*v - η*(g + λ*C v)

    The product `C v` is exact, and `C` is never formed. A step costs as much as several gradients. If
    training diverges, lower `learning_rate`, `meta_rate` or `trace_decay`.

    The model runs as it does in `fit`, with dropout, noise, batch statistics and constraints. Stateful layers
    of `ksl.layers` carry their state from batch to batch, but cannot be combined with `validation_data`.
    Keras's own stateful layers raise an error.

    After NaN or an interruption, the model has the best weights so far. They are judged by the mean loss of
    the most recent batches, as many as make up an epoch.

    Args:
        x, y, sample_weight: Arrays, nested as for `fit`. `x` may also be a `keras.utils.PyDataset`, which is
            read again in each epoch.
        batch_size: The number of examples in a batch of arrays. The default is 32.
        learning_rate: The initial `η` of every weight.
        meta_rate: How fast the learning rates change. The default suits a loss near 1, so lower it for a
            larger loss. With 0, the method is plain gradient descent.
        trace_decay: How much of the trace is kept at each step, from 0 to 1.
        curvature: `"gauss_newton"` or `"hessian"`. The Gauss-Newton matrix has no negative curvature for a
            convex loss. If the model returns logits, it is the same matrix that Schraudolph uses.
        loss, epochs, shuffle, validation_data, callbacks, verbose: As for `fit` and `lbfgs`.

    Returns:
        A `History` of each epoch's mean loss, with a `stop_reason` as for `lbfgs`.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> x = np.linspace(-1, 1, 64)[:, None]
        >>> history = ksl.solvers.stochastic_meta_descent(model, x, 3 * x, loss="mse", epochs=20, verbose=0)
        >>> history.history["loss"][-1] < 0.01
        True
    """
    _checks.count("epochs", epochs)
    _checks.one_of("curvature", curvature, ["gauss_newton", "hessian"])
    learning_rate = _checks.positive("learning_rate", learning_rate)
    meta_rate = 0.0 if meta_rate == 0 else _checks.positive("meta_rate", meta_rate)
    if trace_decay != 0 and _checks.positive("trace_decay", trace_decay) > 1:
        raise ValueError(f"`trace_decay` must be from 0 to 1. Received: trace_decay={trace_decay!r}")
    if batch_size is None and not isinstance(x, keras.utils.PyDataset):
        batch_size = 32

    objective, data = Objective(model, loss, training=True), Data(x, y, sample_weight, batch_size)
    data.check_targets(model, loss)
    objective.batch(*next(data.batches()))
    for layer in stateful_layers(model):
        if not isinstance(layer, Recurrent):
            raise ValueError(
                f"The layer '{layer.name}' is stateful, and keeps its state where a solver cannot carry it. "
                "Use a layer of `ksl.layers`, or `stateful=False`."
            )
    held_out = validation(Objective(model, loss), validation_data, data)
    product = objective.hessian_product if curvature == "hessian" else objective.gauss_newton_product
    with Run(objective, held_out, callbacks, epochs=epochs, steps=len(data), verbose=verbose) as run:
        descent = _Descent(run, product, learning_rate, meta_rate, float(trace_decay), window=len(data))
        while run.goes_on:
            _train_one_epoch(run, descent, data, shuffle)
    return run.history


def _train_one_epoch(run: Run, descent: "_Descent", data: Data, shuffle: bool) -> None:
    run.callbacks.on_epoch_begin(run.epoch)
    total, rows = 0.0, 0
    for index, arrays in enumerate(data.epoch(shuffle)):
        run.callbacks.on_train_batch_begin(index)
        batch = run.objective.batch(*arrays)
        loss = descent.step(batch)
        if not math.isfinite(loss):
            run.stop_at_nan()
            return
        size = next(leaf.shape[0] for leaf in tree.flatten(batch.x.values) if leaf is not None)
        total, rows = total + size * loss, rows + size
        run.callbacks.on_train_batch_end(index, {"loss": total / rows})
        if run.model.stop_training:
            break
    run.end_epoch(total / rows)


class _Descent:
    """The weights, learning rates and traces, which stay on the backend's device."""

    def __init__(
        self, run: Run, product: Callable, rate: float, meta_rate: float, trace_decay: float, window: int
    ) -> None:
        self._run, self._product, self._meta_rate, self._decay = run, product, meta_rate, trace_decay
        self._weights = run.objective.weights()
        self._traces = [ops.zeros_like(weight) for weight in self._weights]
        self._rates = [trace + rate for trace in self._traces]
        self._latest_losses: collections.deque[float] = collections.deque(maxlen=window)
        self._compiled_update = _backend.without_gradients(_backend.compiled(self._update))

    def step(self, batch: Batch) -> float:
        """Updates the model and returns the batch's loss, or NaN if the update would not be finite."""
        run, before = self._run, self._weights
        loss, gradients, products = self._product(before, self._traces, batch)
        self._weights, self._rates, self._traces, finite = self._compiled_update(
            before, self._rates, self._traces, gradients, products
        )
        loss = as_float(loss)
        if not (math.isfinite(loss) and as_float(finite)):
            return math.nan
        if len(self._latest_losses) + 1 == self._latest_losses.maxlen:
            run.best_loss = math.inf  # the means so far were over fewer batches
        self._latest_losses.append(loss)  # one batch's loss alone is mostly luck
        run.remember(statistics.fmean(self._latest_losses), before)
        if run.objective.forward.fixed:
            run.objective.advance(before, batch)
        run.assign(self._weights)
        return loss

    def _update(self, *lists: Weights) -> tuple[list[Tensor], list[Tensor], list[Tensor], Tensor]:
        weights, rates, traces = [], [], []
        for weight, rate, trace, gradient, product in zip(*lists, strict=True):
            rate = rate * ops.maximum(1 - self._meta_rate * gradient * trace, 0.5)
            weights.append(weight - rate * gradient)
            rates.append(rate)
            traces.append(self._decay * trace - rate * (gradient + self._decay * product))
        finite = ops.all(ops.stack([ops.all(ops.isfinite(weight)) for weight in weights]))
        return constrained(self._run.objective.variables, weights), rates, traces, finite
