"""Resetting stateful layers between sequences."""

from typing import Any

import keras

from keras_seqlab import _checks
from keras_seqlab.layers.recurrent.state import reset_states, stateful_layers

Logs = dict[str, Any] | None


class ResetStates(keras.callbacks.Callback):
    """Resets every stateful layer where new sequences begin, for truncated backpropagation through time.

    It resets before each epoch, and before each validation, `evaluate` or `predict` that it is passed to.
    Train with `shuffle=False`, so that each batch element continues the same element of the previous batch.

    Args:
        every: The number of chunks that each sequence was cut into. Pass it if new sequences begin in the
            middle of an epoch. The callback then resets before batches 0, `every`, `2·every`, and so on.

    Example:
        >>> inputs = keras.Input(batch_shape=(2, 5, 3))
        >>> model = keras.Sequential([inputs, ksl.layers.GRU(1, stateful=True)])
        >>> model.compile(loss="mse")
        >>> x, y, reset = np.ones((8, 5, 3)), np.ones((8, 1)), ksl.callbacks.ResetStates(every=2)
        >>> history = model.fit(x, y, batch_size=2, shuffle=False, callbacks=[reset], verbose=0)
    """

    def __init__(self, *, every: int | None = None) -> None:
        super().__init__()
        self.every = None if every is None else _checks.count("every", every)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._before(batch)

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._before(batch)

    def on_predict_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._before(batch)

    def _before(self, batch: int) -> None:
        if batch == 0:
            self._check_model()
        if batch == 0 or (self.every and batch % self.every == 0):
            reset_states(self.model)

    def _check_model(self) -> None:
        if self.model.built and not stateful_layers(self.model):
            raise ValueError(
                f"ResetStates found no stateful layer in '{self.model.name}'. Give the recurrent layers "
                "`stateful=True`, or leave the callback out."
            )
        steps = self.model.steps_per_execution
        if self.every and self.every % steps:
            raise ValueError(
                f"Callbacks run once in {steps} batches (`steps_per_execution`), so `every` must be a "
                f"multiple of {steps}. Received: every={self.every}"
            )
