"""What every solver does around its steps: callbacks, validation, and keeping the best weights."""

import math
import warnings
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _checks
from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients._objective import Objective, Weights
from keras_seqlab.layers.recurrent.state import stateful_layers
from keras_seqlab.solvers._data import Data
from keras_seqlab.solvers._total import TotalLoss

_FOR_OPTIMIZERS = (
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.SwapEMAWeights,
)


class Run:
    """One call of a solver. Leaving its `with` block by an exception puts the best weights in the model.

    Args:
        objective: The training loss, which has seen a batch.
        validation: The loss on the validation data, and that data.
        steps: The updates in an epoch.
    """

    def __init__(
        self,
        objective: Objective,
        validation: tuple[TotalLoss, Data] | None,
        callbacks: Any,
        *,
        epochs: int,
        steps: int,
        verbose: int | str,
    ) -> None:
        self.objective, self.model, self._validation = objective, objective.model, validation
        if not objective.variables:
            raise ValueError(
                f"The model '{self.model.name}' has no trainable weights. Set `trainable=True` on a layer."
            )
        if not hasattr(self.model, "optimizer"):
            self.model.optimizer = None  # as after `compile(optimizer=None)`; TensorBoard reads it
        self.epoch, self._epochs = 0, epochs
        self.best_loss = math.inf
        self.best_weights: Weights = []
        self._best_fixed: list[tuple[keras.Variable, Tensor]] = []
        self._stop_reason: str | None = None
        self._verbose = _checks.one_of("verbose", verbose, ["auto", 0, 1, 2])
        self.callbacks = keras.callbacks.CallbackList(
            _checked(callbacks),
            add_history=True,
            add_progbar=verbose != 0,
            model=self.model,
            verbose=verbose,
            epochs=epochs,
            steps=steps,
        )
        self.history = self.model.history

    def __enter__(self) -> "Run":
        self.model.stop_training = False
        self._logs: dict[str, float] = {}
        self.callbacks.on_train_begin()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self.stop("interrupted")
        self.history.stop_reason = self._stop_reason or ("callback" if self.model.stop_training else "limit")
        self.history.history.setdefault("loss", [])
        self.model.history = self.history
        self.callbacks.on_train_end(self._logs)
        if self._verbose and self._stop_reason:
            print(f"Stopped after {self.epoch} of {self._epochs} epochs: {self._stop_reason}.")

    @property
    def goes_on(self) -> bool:
        return self.epoch < self._epochs and not self.model.stop_training and self._stop_reason is None

    def assign(self, weights: Weights) -> None:
        for variable, value in zip(self.objective.variables, weights, strict=True):
            variable.assign(value)

    def remember(self, loss: float, weights: Weights) -> None:
        """Keeps the weights if they are the best so far, with any moving averages that training changes."""
        if loss < self.best_loss:
            changing = self.objective.forward.fixed if self.objective.training else []
            fixed = [(variable, ops.copy(ops.stop_gradient(variable.value))) for variable in changing]
            self.best_loss, self.best_weights, self._best_fixed = loss, weights, fixed

    def end_epoch(self, loss: float) -> None:
        """Reports the weights that the model holds."""
        self._logs = {"loss": loss}
        if self._validation is not None:
            total, data = self._validation
            self._logs["val_loss"] = total.value(self.objective.weights())
            if _has_metrics(self.model):
                self._logs = self._logs | {
                    f"val_{name}": value
                    for name, value in data.evaluate(self.model).items()
                    if name != "loss"
                }
        self.callbacks.on_epoch_end(self.epoch, self._logs)
        self.epoch += 1

    def stop(self, reason: str) -> None:
        """Ends the run at the best weights."""
        self._stop_reason = reason
        if self.best_weights:
            self.assign(self.best_weights)
        for variable, value in self._best_fixed:
            variable.assign(value)

    def stop_at_nan(self) -> None:
        if not self.best_weights:
            raise ValueError(
                "The loss or its gradient is NaN or infinite at the starting weights. Look for NaN in the "
                "data and the weights, and for labels outside the model's classes."
            )
        self.stop("not finite")
        warnings.warn(
            f"The loss or its gradient became NaN or infinite in epoch {self.epoch + 1}. The model has the "
            f"best weights so far, whose loss is {self.best_loss:.6g}.",
            RuntimeWarning,
            stacklevel=2,
        )


class FullBatchRun(Run):
    """A run whose every iteration sees all the data. To callbacks, that is an epoch of one batch."""

    def __init__(
        self,
        model: keras.Model,
        arrays: tuple[Any, Nested, Nested],
        *,
        loss: Any,
        batch_size: int | None,
        max_iterations: int,
        validation_data: Any,
        callbacks: Any,
        verbose: int | str,
    ) -> None:
        epochs = _checks.count("max_iterations", max_iterations)
        objective, data = Objective(model, loss), Data(*arrays, batch_size)
        data.check_targets(model, loss)
        refuse_stateful(model, "each pass over the data would start from different states")
        self.total = TotalLoss(objective, data)
        held_out = validation(objective, validation_data, data)
        super().__init__(objective, held_out, callbacks, epochs=epochs, steps=1, verbose=verbose)
        self._begun = -1

    def evaluate(self, weights: Weights) -> tuple[float, np.ndarray] | None:
        """The loss and its flat gradient, or None if either is not finite."""
        self._begin_iteration()
        loss, gradient = self.total.value_and_gradient(weights)
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            return None
        self.remember(loss, weights)
        return loss, gradient

    def end_iteration(self, loss: float, weights: Weights) -> None:
        self._begin_iteration()
        self.assign(weights)
        self.callbacks.on_train_batch_end(0, {"loss": loss})
        self.end_epoch(loss)

    def _begin_iteration(self) -> None:
        if self._begun < self.epoch:  # SciPy says when an iteration ends, but not when one begins
            self._begun = self.epoch
            self.callbacks.on_epoch_begin(self.epoch)
            self.callbacks.on_train_batch_begin(0)


def validation(objective: Objective, validation_data: Any, training: Data) -> tuple[TotalLoss, Data] | None:
    if validation_data is None:
        return None
    refuse_stateful(objective.model, "`validation_data` would start from the states of the training data")
    data = Data.for_validation(validation_data, training.batch_size)
    return TotalLoss(objective, data), data


def refuse_stateful(model: keras.Model, reason: str) -> None:
    if layers := stateful_layers(model):
        raise ValueError(f"The layer '{layers[0].name}' is stateful, so {reason}. Use `stateful=False`.")


def constrained(variables: Sequence[keras.Variable], weights: Weights) -> list[Tensor]:
    pairs = zip(variables, weights, strict=True)
    return [value if variable.constraint is None else variable.constraint(value) for variable, value in pairs]


def _has_metrics(model: keras.Model) -> bool:
    return model.loss is not None and any(metric.name == "compile_metrics" for metric in model.metrics)


def _checked(callbacks: Any) -> list[keras.callbacks.Callback]:
    listed = tree.flatten(callbacks) if callbacks else []
    for callback in listed:
        if not isinstance(callback, keras.callbacks.Callback):
            raise ValueError(f"`callbacks` must list Keras callbacks. Received: {callback!r}")
        if isinstance(callback, _FOR_OPTIMIZERS):
            raise ValueError(
                f"{type(callback).__name__} adjusts the model's optimizer, which a solver does not use. "
                "Remove it from `callbacks`."
            )
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise ValueError("A solver cannot resume from BackupAndRestore. Use `ModelCheckpoint`.")
    return listed
