"""Learning rates that warm up."""

import keras
from keras import ops

from keras_seqlab import _checks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Tensor


@register
class WarmupLinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """BERT's learning rate schedule, a linear warm-up and a linear decay. At step `t`, counted from 0:

        learning_rate * t / warmup_steps           while t < warmup_steps
        learning_rate * (1 - t / total_steps)      from then on, and 0 after total_steps

    Example:
        >>> schedule = ksl.optimizers.WarmupLinearDecay(1.0, warmup_steps=4, total_steps=16)
        >>> [float(schedule(step)) for step in (0, 2, 4, 8, 16)]
        [0.0, 0.5, 0.75, 0.5, 0.0]
    """

    def __init__(self, learning_rate: float, *, warmup_steps: int, total_steps: int) -> None:
        self.learning_rate = _checks.positive("learning_rate", learning_rate)
        self.warmup_steps = _checks.count("warmup_steps", warmup_steps, minimum=0)
        self.total_steps = _checks.count("total_steps", total_steps, minimum=self.warmup_steps + 1)

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        rising, falling = step / max(self.warmup_steps, 1), ops.relu(1 - step / self.total_steps)
        return self.learning_rate * ops.where(step < self.warmup_steps, rising, falling)

    def get_config(self) -> Config:
        return config_of(self, "learning_rate", "warmup_steps", "total_steps")


@register
class TransformerSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """The learning rate schedule of Vaswani et al. (2017). At update `t`, counted from 1:

        min(1 / √t, t / warmup_steps^1.5) / √hidden_dim

    Example:
        >>> schedule = ksl.optimizers.TransformerSchedule(64, warmup_steps=4)
        >>> [round(float(schedule(step)), 4) for step in (0, 3, 15)]
        [0.0156, 0.0625, 0.0312]
    """

    def __init__(self, hidden_dim: int, *, warmup_steps: int = 4000) -> None:
        self.hidden_dim = _checks.count("hidden_dim", hidden_dim)
        self.warmup_steps = _checks.count("warmup_steps", warmup_steps)

    def __call__(self, step: Tensor) -> Tensor:
        update = ops.cast(step, "float32") + 1  # Keras counts from 0
        return ops.minimum(ops.rsqrt(update), update * self.warmup_steps**-1.5) * self.hidden_dim**-0.5

    def get_config(self) -> Config:
        return {"hidden_dim": self.hidden_dim, "warmup_steps": self.warmup_steps}
