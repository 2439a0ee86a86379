"""Resilient backpropagation: a step size for each weight, steered by the gradient's sign alone."""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_seqlab import _checks, _internals
from keras_seqlab._config import register
from keras_seqlab._types import Config, Tensor
from keras_seqlab.optimizers._dense import DenseOptimizer


@dataclasses.dataclass
class RpropRule:
    """The equations and their options, which `Rprop` shares with `solvers.rprop`."""

    variant: str
    increase: float
    decrease: float
    min_step: float
    max_step: float

    def __post_init__(self) -> None:
        _checks.one_of("variant", self.variant, ["rprop-", "irprop-", "rprop+", "irprop+"])
        for name in ("increase", "decrease", "min_step", "max_step"):
            setattr(self, name, _checks.positive(name, getattr(self, name)))
        if not self.decrease < 1 < self.increase:
            raise ValueError(
                "`decrease` must be under 1 and `increase` above 1. "
                f"Received: decrease={self.decrease}, increase={self.increase}"
            )

    def first_size(self, learning_rate: Any) -> float:
        if callable(learning_rate):
            raise ValueError(
                "Rprop's `learning_rate` is only the size of the first step, so a schedule would have no "
                f"effect. Pass a number. Received: learning_rate={learning_rate!r}"
            )
        if not self.min_step <= _checks.positive("learning_rate", learning_rate) <= self.max_step:
            raise ValueError(
                f"`learning_rate` must lie between min_step={self.min_step} and max_step={self.max_step}. "
                f"Received: learning_rate={learning_rate!r}"
            )
        return float(learning_rate)

    def step(
        self, gradient: Tensor, last_sign: Tensor, last_size: Tensor, loss_rose: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The change in the weights, and the signs and sizes to remember. Only iRprop+ reads `loss_rose`."""
        # PyTorch gives NaN the sign 0, which would hide the fault.
        sign = ops.where(ops.isnan(gradient), gradient, ops.sign(gradient))
        kept, flipped = sign * last_sign > 0, sign * last_sign < 0
        size = ops.where(kept, ops.minimum(last_size * self.increase, self.max_step), last_size)
        size = ops.where(flipped, ops.maximum(last_size * self.decrease, self.min_step), size)
        if self.variant != "rprop-":
            sign = ops.where(flipped, ops.zeros_like(sign), sign)
        change = -sign * size
        if self.variant.endswith("+"):
            undo = flipped if self.variant == "rprop+" else ops.logical_and(flipped, loss_rose)
            # Only an ordinary step leaves a sign that can flip, so that step need not be stored.
            change = ops.where(undo, last_sign * last_size, change)
        return change, sign, size


@register
class Rprop(DenseOptimizer):
    """Resilient backpropagation (Riedmiller and Braun 1993; Igel and Hüsken 2003).

    Each weight has its own step size `Δ`, and moves against the sign of its gradient `g`:

        Δ = min(increase*Δ, max_step)      where g keeps its sign
        Δ = max(decrease*Δ, min_step)      where g changes its sign
        w = w - sign(g)*Δ

    Every gradient must come from all the data, so pass `batch_size=len(x)` to `fit`. If that batch is too
    large, set `gradient_accumulation_steps` to the number of batches in an epoch, which is exact if all
    batches have the same number of non-padding time steps. `solvers.rprop` is exact for any batches.

    The optimizer also takes the common arguments of `keras.optimizers.Optimizer`. Its state is saved in
    `.keras` files, so a loaded model resumes exactly.

    Args:
        learning_rate: The initial `Δ`. Changing it later has no effect.
        variant: What a weight does when its gradient changes sign. With `"rprop-"` it steps as usual. With
            `"irprop-"` it does not move, as in `torch.optim.Rprop`. With `"rprop+"` it undoes its last step.
            The last two then forget the sign. For `"irprop+"`, use `solvers.rprop`, because that variant
            needs the loss, which `fit` does not give to an optimizer.

    Example:
        >>> weight, optimizer = keras.Variable(1.0), ksl.optimizers.Rprop(0.1)
        >>> for gradient in (3.0, 0.5, -2.0):
        ...     optimizer.apply([keras.ops.array(gradient)], [weight])
        ...     print(f"{weight.numpy():.2f}")
        0.90
        0.78
        0.78
    """

    def __init__(
        self,
        learning_rate: float = 0.01,
        *,
        variant: str = "irprop-",
        increase: float = 1.2,
        decrease: float = 0.5,
        min_step: float = 1e-6,
        max_step: float = 50.0,
        **kwargs: Any,
    ) -> None:
        rule = RpropRule(variant, increase, decrease, min_step, max_step)
        if variant == "irprop+":
            raise ValueError(
                "variant='irprop+' needs the loss, which `fit` does not give to an optimizer. "
                "Train with `ksl.solvers.rprop(model, x, y)` instead."
            )
        super().__init__(learning_rate=rule.first_size(learning_rate), **kwargs)
        self._rule = rule

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._signs, self.step_sizes = self.add_optimizer_variables(variables, ["sign", "step_size"])

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        index = _internals.index_of(self, variable)
        last_sign, last_size = (ops.convert_to_tensor(kept[index]) for kept in (self._signs, self.step_sizes))
        # Sizes are zero until the first step.
        size = ops.where(last_size > 0, last_size, ops.cast(learning_rate, variable.dtype))
        gradient = ops.cast(gradient, variable.dtype)
        change, sign, size = self._rule.step(gradient, last_sign, size)
        self.assign_add(variable, change)
        self.assign(self._signs[index], sign)
        self.assign(self.step_sizes[index], size)

    def get_config(self) -> Config:
        config = {**super().get_config(), **dataclasses.asdict(self._rule)}
        # Rounding to float32 may have taken it past a limit.
        config["learning_rate"] = min(max(config["learning_rate"], config["min_step"]), config["max_step"])
        return config
