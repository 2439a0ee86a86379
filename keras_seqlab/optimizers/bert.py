"""The optimizer that BERT was trained with."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend, _checks, _internals
from keras_seqlab._config import config_of, register
from keras_seqlab._types import AdamStep, Config, Tensor
from keras_seqlab.optimizers._dense import DenseOptimizer
from keras_seqlab.optimizers.schedules import WarmupLinearDecay


@register
class BertAdam(DenseOptimizer):
    """Adam as in Devlin et al. (2019). With the gradient `g` clipped to a global norm:

        m = beta_1*m + (1 - beta_1)*g        v = beta_2*v + (1 - beta_2)*g²
        w = w - learning_rate * (m / (√v + epsilon) + weight_decay*w)

    Weights named `bias`, `gamma` or `beta` do not decay, also after the optimizer is saved and loaded.
    It takes the common arguments of `keras.optimizers.Optimizer`.

    Args:
        bias_correction: Scale the step as ordinary Adam does. BERT does not, so its early steps are up
            to six times larger; short fine-tuning runs are steadier with the correction.

    Example:
        >>> optimizer = ksl.optimizers.BertAdam(1e-4)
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
        **kwargs: Any,
    ) -> None:
        if not (kwargs.get("clipnorm") or kwargs.get("clipvalue")):
            kwargs.setdefault("global_clipnorm", 1.0)
        super().__init__(learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)
        self.beta_1 = _checks.rate("beta_1", beta_1)
        self.beta_2 = _checks.rate("beta_2", beta_2)
        self.epsilon = _checks.positive("epsilon", epsilon)
        self.bias_correction = bias_correction
        self.exclude_from_weight_decay()

    def exclude_from_weight_decay(
        self, var_list: list | None = None, var_names: list[str] | None = None
    ) -> None:
        """Spares these weights from decay, besides the biases and norms."""
        # Keras 3.15 on TensorFlow matches that framework's names, such as "dense/bias:0".
        super().exclude_from_weight_decay(var_list, ["(^|/)(bias|gamma|beta)(:0)?$", *(var_names or [])])

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._momentums, self._velocities = self.add_optimizer_variables(
                variables, ["momentum", "velocity"]
            )

    def apply(self, grads: list[Tensor | None], trainable_variables: list | None = None) -> None:
        gradients = [None if grad is None else _backend.dense(grad) for grad in grads]
        variables = None if trainable_variables is None else list(trainable_variables)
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
        _internals.ready_for(self, variables)
        scale, learning_rate = None, ops.cast(self.learning_rate, "float32")
        if self.global_clipnorm and self.global_clipnorm > 0:
            norm = ops.sqrt(_backend.sum_of_squares(gradients))
            # As in Keras, an infinite norm gives NaN.
            scale = ops.minimum(self.global_clipnorm / norm, 1.0) + (norm - norm)
        decay, rate = learning_rate * (self.weight_decay or 0.0), self._corrected(learning_rate, "float32")
        step = AdamStep(scale, decay, rate, self.beta_1, self.beta_2, self.epsilon)
        for gradient, variable in zip(gradients, variables, strict=True):
            index = _internals.index_of(self, variable)
            own = step if _internals.decays(self, variable) else step._replace(decay=None)
            moments = self._momentums[index].value, self._velocities[index].value
            _backend.fused_adam(own, variable.value, gradient, *moments)
        self.iterations.assign_add(1)

    def _corrected(self, learning_rate: Tensor, dtype: str) -> Tensor:
        rate = ops.cast(learning_rate, dtype)
        if not self.bias_correction:
            return rate
        step = ops.cast(self.iterations + 1, dtype)
        return rate * ops.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        index = _internals.index_of(self, variable)
        momentum, velocity = self._momentums[index], self._velocities[index]
        gradient, rate = ops.cast(gradient, variable.dtype), self._corrected(learning_rate, variable.dtype)
        self.assign_add(momentum, (gradient - momentum) * (1 - self.beta_1))
        self.assign_add(velocity, (ops.square(gradient) - velocity) * (1 - self.beta_2))
        self.assign_sub(variable, momentum * rate / (ops.sqrt(velocity) + self.epsilon))

    def get_config(self) -> Config:
        return super().get_config() | config_of(self, "beta_1", "beta_2", "epsilon", "bias_correction")


def bert_optimizer(
    learning_rate: float = 1e-4, *, total_steps: int, warmup_steps: int | None = None, **options: Any
) -> BertAdam:
    """`BertAdam` on BERT's schedule, `WarmupLinearDecay`.

    Args:
        learning_rate: The rate that the warm-up aims at.
        total_steps: The batches in the whole run: `epochs * len(data)`. The rate is 0 after them. Keras
            advances a schedule at every batch, even under `gradient_accumulation_steps`.
        warmup_steps: By default, a tenth of `total_steps`.
        **options: Passed to `BertAdam`.

    Example:
        >>> optimizer = ksl.optimizers.bert_optimizer(1e-4, total_steps=10_000)
    """
    if warmup_steps is None:
        warmup_steps = _checks.count("total_steps", total_steps) // 10
    return BertAdam(
        WarmupLinearDecay(learning_rate, warmup_steps=warmup_steps, total_steps=total_steps), **options
    )
