"""Rprop with the loss at hand, which iRprop+ needs."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients._objective import Weights
from keras_seqlab.optimizers.rprop import RpropRule
from keras_seqlab.solvers._run import FullBatchRun, constrained


def rprop(
    model: keras.Model,
    x: Any,
    y: Nested = None,
    *,
    loss: Any = None,
    sample_weight: Nested = None,
    batch_size: int | None = None,
    max_iterations: int = 100,
    learning_rate: float = 0.01,
    variant: str = "irprop+",
    increase: float = 1.2,
    decrease: float = 0.5,
    min_step: float = 1e-6,
    max_step: float = 50.0,
    validation_data: Any = None,
    callbacks: Any = None,
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Trains the model in place by any of the four Rprop variants, on the loss over all the data.

    When a weight's gradient changes sign, the default variant, `"irprop+"`, undoes that weight's last step if
    the loss rose, and otherwise leaves the weight unchanged. `optimizers.Rprop` describes the other variants
    and the step sizes.

    The remaining arguments and the result are those of `lbfgs`. Unlike `lbfgs`, this solver supports weight
    constraints, which it applies after each step.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> x = np.array([[-1.0], [0.0], [1.0]])
        >>> history = ksl.solvers.rprop(model, x, 3 * x + 1, loss="mse", max_iterations=60, verbose=0)
        >>> history.history["loss"][-1] < 1e-4
        True
    """
    rule = RpropRule(variant, increase, decrease, min_step, max_step)
    first_size = rule.first_size(learning_rate)
    run = FullBatchRun(
        model,
        (x, y, sample_weight),
        loss=loss,
        batch_size=batch_size,
        max_iterations=max_iterations,
        validation_data=validation_data,
        callbacks=callbacks,
        verbose=verbose,
    )

    def update(weights: Weights, gradients: Weights, signs: Weights, sizes: Weights, rose: Tensor) -> Nested:
        steps = [rule.step(*parts, rose) for parts in zip(gradients, signs, sizes, strict=True)]
        changes, signs, sizes = map(list, zip(*steps, strict=True))
        return constrained(run.objective.variables, [*map(ops.add, weights, changes)]), signs, sizes

    step = _backend.without_gradients(_backend.compiled(update))
    with run:
        weights = run.objective.weights()
        signs = [ops.zeros_like(weight) for weight in weights]
        sizes = [sign + first_size for sign in signs]
        found, rose = run.evaluate(weights), False
        while found is not None and run.goes_on:
            last_loss, gradients = found[0], run.total.unflatten(found[1])
            weights, signs, sizes = step(weights, gradients, signs, sizes, ops.convert_to_tensor(rose))
            if (found := run.evaluate(weights)) is not None:
                rose = found[0] > last_loss
                run.end_iteration(found[0], weights)
        if found is None:
            run.stop_at_nan()
    return run.history
