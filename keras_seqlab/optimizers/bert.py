"""The optimizer that BERT was trained with."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend, _checks, _internals
from keras_seqlab._config import config_of, register
from keras_seqlab._types import AdamStep, Config, Tensor
from keras_seqlab.optimizers import _depths
from keras_seqlab.optimizers._dense import DenseOptimizer


@register
class BertAdam(DenseOptimizer):
    """Adam with weight decay, as used for BERT (Devlin et al. 2019).

    The gradient `g` is first clipped to a global norm, which is 1 by default. Then:

        m = beta_1*m + (1 - beta_1)*g        v = beta_2*v + (1 - beta_2)*g²
        w = w - factor * learning_rate * (m / (√v + epsilon) + weight_decay*w)

    Weights named `bias`, `gamma` or `beta` do not decay, even after the optimizer is saved and loaded. The
    optimizer also takes the common arguments of `keras.optimizers.Optimizer`.

    `factor` is 1 unless you set `layer_decay` or `head_rate_factor`. It multiplies the learning rate under
    any schedule, and so the weight decay too. Both options are saved with the optimizer. An option that
    applies to no trainable weight, such as `layer_decay` with a frozen encoder, raises an error at the first
    step.

    Args:
        bias_correction: Whether to scale the step as ordinary Adam does. BERT does not, so its early steps
            are up to six times larger. Short fine-tuning runs are steadier with the correction.
        layer_decay: Layer-wise learning rate decay (Sun et al. 2019). In a `BertEncoder`, a block with `n`
            blocks above it has the factor `layer_decay ** n`, and so have its LoRA weights. The pooler and
            ModernBERT's final normalization have the factor 1. The embeddings, their normalization and
            projection, and MPNet's relative bias have `layer_decay ** num_layers`.
        head_rate_factor: The factor of every weight outside a `BertEncoder`, such as a task's head.

    Example:
        >>> optimizer = ksl.optimizers.BertAdam(3e-5, layer_decay=0.9, head_rate_factor=30)
    """

    def __init__(
        self,
        learning_rate: Any = 1e-4,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: float | None = 0.01,
        bias_correction: bool = False,
        layer_decay: float = 1.0,
        head_rate_factor: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if not (kwargs.get("clipnorm") or kwargs.get("clipvalue")):
            kwargs.setdefault("global_clipnorm", 1.0)
        super().__init__(learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)
        self.beta_1 = _checks.rate("beta_1", beta_1)
        self.beta_2 = _checks.rate("beta_2", beta_2)
        self.epsilon = _checks.positive("epsilon", epsilon)
        self.bias_correction = bias_correction
        self._layer_decay = _checks.positive("layer_decay", layer_decay)
        if self._layer_decay > 1:
            raise ValueError(
                "`layer_decay` multiplies the learning rate from each block to the one below, so it must "
                f"be at most 1, such as 0.9. Received: layer_decay={layer_decay!r}"
            )
        self._head_rate_factor = _checks.positive("head_rate_factor", head_rate_factor)
        self.exclude_from_weight_decay()

    def exclude_from_weight_decay(
        self, var_list: list | None = None, var_names: list[str] | None = None
    ) -> None:
        """Excludes these weights from decay, in addition to biases and normalization weights."""
        # Keras 3.15 on TensorFlow matches that framework's names, such as "dense/bias:0".
        super().exclude_from_weight_decay(var_list, ["(^|/)(bias|gamma|beta)(:0)?$", *(var_names or [])])

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._add_moments(variables)
            self._depths = tuple(_depths.of(variables))

    def _add_moments(self, variables: list[keras.Variable]) -> None:
        self._momentums, self._velocities = self.add_optimizer_variables(variables, ["momentum", "velocity"])

    def _factor(self, variable: keras.Variable) -> float:
        depth = self._depths[_internals.index_of(self, variable)]
        return self._head_rate_factor if depth is None else self._layer_decay**depth

    def _refuse_idle_options(self) -> None:
        """Not in `build`, where it would keep a model from loading that was frozen after its training."""
        if self._layer_decay != 1 and all(depth is None for depth in self._depths):
            raise ValueError(
                f"`layer_decay={self._layer_decay}` applies to the weights of a `BertEncoder`, and this "
                "optimizer trains none. Leave it out, or make the encoder trainable and compile again."
            )
        if self._head_rate_factor != 1 and None not in self._depths:
            raise ValueError(
                f"`head_rate_factor={self._head_rate_factor}` applies to the weights outside the "
                "`BertEncoder`, and this optimizer trains none. Compile with an optimizer without it."
            )

    def apply(self, grads: list[Tensor | None], trainable_variables: list | None = None) -> None:
        gradients = [None if grad is None else _backend.dense(grad) for grad in grads]
        variables = None if trainable_variables is None else list(trainable_variables)
        if variables:
            _internals.ready_for(self, variables)
        if self.built:
            self._refuse_idle_options()
        if variables and self._may_fuse(gradients, variables):
            self._apply_fused(gradients, variables)
        else:
            super().apply(gradients, variables)

    def _may_fuse(self, gradients: list[Tensor], variables: list) -> bool:
        """Whether clipping by the global norm, decay and `update_step` are all that Keras would do."""
        extras = (self.clipnorm, self.clipvalue, self.gradient_accumulation_steps, self.loss_scale_factor)
        if type(self) is not BertAdam or self.use_ema or any(extras) or len(gradients) != len(variables):
            return False
        are_plain = all(
            isinstance(variable, keras.Variable)
            and _backend.fuses_adam(variable.value, gradient)
            and tuple(gradient.shape) == tuple(variable.shape)
            and variable.constraint is None
            and not variable.overwrite_with_gradient
            for gradient, variable in zip(gradients, variables, strict=True)
        )
        return are_plain and not _internals.in_stateless_scope()

    def _apply_fused(self, gradients: list[Tensor], variables: list[keras.Variable]) -> None:
        """Keras would pass over each weight a dozen times, and make a new array in most."""
        scale, learning_rate = None, ops.cast(self.learning_rate, "float32")
        if self.global_clipnorm and self.global_clipnorm > 0:
            norm = ops.sqrt(_backend.sum_of_squares(gradients))
            # As in Keras, an infinite norm gives NaN.
            scale = ops.minimum(self.global_clipnorm / norm, 1.0) + (norm - norm)
        decay, rate = learning_rate * (self.weight_decay or 0.0), self._corrected(learning_rate, "float32")
        steps = {
            factor: AdamStep(scale, decay * factor, rate * factor, self.beta_1, self.beta_2, self.epsilon)
            for factor in dict.fromkeys(map(self._factor, variables))
        }
        for gradient, variable in zip(gradients, variables, strict=True):
            index, step = _internals.index_of(self, variable), steps[self._factor(variable)]
            own = step if _internals.decays(self, variable) else step._replace(decay=None)
            moments = self._momentums[index].value, self._velocities[index].value
            _backend.fused_adam(own, variable.value, gradient, *moments)
        self.iterations.assign_add(1)

    def _apply_weight_decay(self, variables: list[keras.Variable]) -> None:
        """Overrides Keras's step, which knows only one learning rate."""
        groups: dict[float, list[keras.Variable]] = {}
        for variable in variables:
            if _internals.decays(self, variable):
                groups.setdefault(self._factor(variable), []).append(variable)
        for factor, group in groups.items():
            _internals.decay_weights(self, group, factor)

    def _corrected(self, learning_rate: Tensor, dtype: str) -> Tensor:
        rate = ops.cast(learning_rate, dtype)
        if not self.bias_correction:
            return rate
        step = ops.cast(self.iterations + 1, dtype)
        return rate * ops.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        index = _internals.index_of(self, variable)
        momentum, velocity = self._momentums[index], self._velocities[index]
        gradient = ops.cast(gradient, variable.dtype)
        rate = self._corrected(learning_rate, variable.dtype) * self._factor(variable)
        self.assign_add(momentum, (gradient - momentum) * (1 - self.beta_1))
        self.assign_add(velocity, (ops.square(gradient) - velocity) * (1 - self.beta_2))
        self.assign_sub(variable, momentum * rate / (ops.sqrt(velocity) + self.epsilon))

    def get_config(self) -> Config:
        factors = {"layer_decay": self._layer_decay, "head_rate_factor": self._head_rate_factor}
        adam = config_of(self, "beta_1", "beta_2", "epsilon", "bias_correction")
        return super().get_config() | adam | {name: factor for name, factor in factors.items() if factor != 1}
