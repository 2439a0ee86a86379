"""Quickprop: each weight jumps to the bottom of the parabola through its last two slopes."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _checks, _internals
from keras_seqlab._config import register
from keras_seqlab._types import Config, Tensor
from keras_seqlab.optimizers._dense import DenseOptimizer


@register
class Quickprop(DenseOptimizer):
    """Quickprop (Fahlman 1988) moves each weight to the minimum of a parabola fitted to its last two slopes.

    With the gradient `g`, the previous gradient `g'`, the previous step `s'` and `μ = max_growth`:

        s = μ*s'  where g/g' > μ/(1 + μ),  and  s = s'*g/(g' - g)  elsewhere
        s = s - learning_rate*g  where s' is zero or still points downhill
        w = w + s

    Every gradient must come from all the data, so pass `batch_size=len(x)` to `fit`, or accumulate gradients
    as described for `Rprop`. The loss often jumps up and down, so keep the best weights with a callback. For
    Fahlman's decay term, give the layers an L2 regularizer.

    The optimizer also takes the common arguments of `keras.optimizers.Optimizer`. Its state is saved in
    `.keras` files, so a loaded model resumes exactly.

    Args:
        max_growth: The largest factor by which a step may exceed the previous one.

    Example:
        >>> weight, optimizer = keras.Variable(1.0), ksl.optimizers.Quickprop(0.75)
        >>> for _ in range(2):  # the second step finds the bottom of the parabola w²
        ...     optimizer.apply([2 * weight], [weight])
        >>> bool(abs(weight.numpy()) < 1e-6)
        True
    """

    def __init__(self, learning_rate: Any = 0.1, *, max_growth: float = 1.75, **kwargs: Any) -> None:
        if not callable(learning_rate):
            learning_rate = _checks.positive("learning_rate", learning_rate)
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.max_growth = _checks.positive("max_growth", max_growth)

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._gradients, self._steps = self.add_optimizer_variables(variables, ["gradient", "step"])

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        index = _internals.index_of(self, variable)
        last_gradient, last_step = (
            ops.convert_to_tensor(kept[index]) for kept in (self._gradients, self._steps)
        )
        gradient = ops.cast(gradient, variable.dtype)

        # The test on g/g' without its division. It holds for 0/0 as well, which spares the secant from it.
        threshold = self.max_growth / (1 + self.max_growth)
        too_far = gradient * ops.sign(last_gradient) >= threshold * ops.abs(last_gradient)
        secant = gradient / ops.where(too_far, ops.ones_like(gradient), last_gradient - gradient)
        step = last_step * ops.where(too_far, self.max_growth * ops.ones_like(secant), secant)

        downhill = gradient * ops.sign(last_step) <= 0
        step = ops.where(downhill, step - ops.cast(learning_rate, variable.dtype) * gradient, step)
        self.assign_add(variable, step)
        self.assign(self._steps[index], step)
        self.assign(self._gradients[index], gradient)

    def get_config(self) -> Config:
        return {**super().get_config(), "max_growth": self.max_growth}
