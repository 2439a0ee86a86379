"""Resuming an interrupted `fit` exactly where it stopped."""

import json
import warnings
import zlib
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_seqlab import _backend, _checks, _internals
from keras_seqlab._files import PathLike
from keras_seqlab.callbacks import _checkpoint, _settings, _snapshot
from keras_seqlab.callbacks._checkpoint import Checkpoint
from keras_seqlab.data import BucketedDataset, PretrainingDataset
from keras_seqlab.data.batching._order import MakeBatch, Playlist

Logs = dict[str, Any] | None

_UPGRADE = (
    " To continue a run that release 0.1.0 began, train the tokenizer with `any_script=False`, and give "
    "`Corpus` a CSV or TSV file with `table=False`."
)


class Resume(keras.callbacks.Callback):
    """Saves a training run at regular steps, and continues from the last save when the script runs again.

    The checkpoint holds the weights, the optimizer's variables, the random seeds, PyTorch's global generator,
    the state of stateful layers, the running metrics, the history and the position in the data. However often
    the run is killed, on a CPU it ends with the weights of an uninterrupted `fit(shuffle=False)`.

    Put this callback last in the list, so that it saves what other callbacks change. Give each `fit` its own
    folder.

    | What happened | What follows |
    |---|---|
    | A kill, or a callback that stops after a step, as for a time limit | The next run continues |
    | A full disk | `fit` raises `OSError` on every worker, and the last checkpoint is kept |
    | The weights or the optimizer's variables became NaN | A warning, and the last checkpoint is kept |
    | The run finished, or `EarlyStopping` ended it | The next run only loads the final weights and history |
    | You increased `epochs` | A finished run continues |
    | Another model, dataset or optimizer class | An error that names the difference |
    | Other optimizer settings, loss, metrics, backend or number of workers | A warning. The run continues |
    | A damaged file, or another format version | An error that names the file |
    | Workers with different data or checkpoints | An error |

    A constant learning rate is a variable, so the saved value replaces the one in the script. A schedule
    comes from the script. You may add or remove the dataset's `cache` at any restart. A corpus is recognized
    by its token counts and a sample of 4,096 tokens, so a small reordering can go unnoticed.

    Keras cannot start in the middle of an epoch, so the steps that are already done pass again without
    training or drawing batches. Other callbacks see these steps, with the saved logs.

    `steps_per_epoch` must divide `len(data)`, unless the run ends within one pass over the data. The short
    epochs then go through the data in turn. On PyTorch, their dropout differs from that of a run without
    this callback.

    TensorFlow traces the first batch shape separately from later ones, and the traces can round differently.
    So on TensorFlow, a `BucketedDataset` with several lengths resumes up to rounding, and not bit for bit.

    Release 0.1.0 sorted the sequences of a `BucketedDataset` by length, even without shuffling. A run that
    was started with that release continues in that order.

    Args:
        folder: Where to keep the checkpoint, `checkpoint.npz`. Every worker reads it, and the first one
            writes it.
        data: The dataset that `fit` trains on, which is a `PretrainingDataset` or a `BucketedDataset`.
        every: The number of steps between saves.
        verbose: Whether to print where the run continues from, or that it has already finished.

    Example:
        ```python
        model.fit(data, epochs=40, callbacks=[ksl.callbacks.Resume("checkpoints", data, every=1000)])
        ```
    """

    # `on_train_batch_end` only reads a flag, so `fit` need not wait for the device after each step.
    async_safe = True

    def __init__(
        self,
        folder: PathLike,
        data: PretrainingDataset | BucketedDataset,
        *,
        every: int = 1000,
        verbose: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(data, PretrainingDataset | BucketedDataset):
            raise TypeError(
                "`data` must be the `PretrainingDataset` or `BucketedDataset` that `fit` trains on. Put "
                f"arrays in a `BucketedDataset`. Received: {type(data).__name__}."
            )
        if "://" in str(folder):
            raise ValueError(f"`folder` must be on a mounted file system. Received: {folder!r}.")
        self.folder = Path(folder).expanduser()
        self.every = _checks.count("every", every)
        self.verbose = verbose
        self._data = data
        data.epoch = data.epoch  # drops the playlist of a `fit` that was interrupted in this process

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        # On JAX, reading `self.model` copies the step's state back into the variables. A save or a restore
        # needs that, but it is too slow for every step.
        self._unsynced = model

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._data.workers > 1 or self._data.use_multiprocessing:
            raise ValueError(
                "Keras's data workers carry batches from one epoch into the next, so a run with them cannot "
                f"be repeated. Leave out `workers` and `use_multiprocessing`. Received: {self._data.workers=}"
            )
        _backend.forget_shapes(self._unsynced)  # a resumed script skips its earlier, finished calls of `fit`
        self._steps: int = self.params["steps"]
        self._epoch: int | None = None
        self._position = self._data.epoch * len(self._data)
        self._playlist: Playlist | None = None
        self._make_batch: MakeBatch | None = None
        self._stopped_in_a_step = False
        self._settings = {"dataset": self._describe_data()}
        if self.model.built:
            self._settings["model"] = _settings.of_object(self.model)

        self._pending = saved = _checkpoint.read(self.folder)  # until the step that it stands before
        self._check_workers_agree(saved)
        if _backend.process()[0] == 0:
            _checkpoint.prepare(self.folder)
        if saved is None:
            return
        self._follow_order(saved)
        self._check_belongs(saved)
        _snapshot.restore(self.model, saved.arrays)  # early too, for the callbacks that look meanwhile
        self._position, epochs = saved.position, self.params["epochs"]
        is_over = max(saved.finished, saved.epoch) >= epochs
        _internals.start_at_epoch(self.model, epochs if is_over else saved.epoch)
        if self.verbose and _backend.process()[0] == 0:
            print(
                f"The run in '{self.folder}' is finished. Its weights are loaded, and nothing is trained."
                if is_over
                else f"Resuming from '{self.folder}' at epoch {saved.epoch + 1}, after step {saved.step}."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._epoch is None:
            _internals.start_at_epoch(self.model, None)
            self._check_epochs(epoch)
            self._first_epoch = epoch
            if self._pending is not None and self._pending.finished:
                # It stands between two epochs, so what other callbacks have done since must stay.
                self._restore_history(self._pending)
                self._pending = None
            self._last_saved = epoch * self._steps + (self._pending.step if self._pending else 0)
            self._steps_before = max(0, _internals.batches_done(self.model.optimizer) - self._last_saved)
        self._epoch, size = epoch, len(self._data)
        # Under `steps_per_epoch`, one pass over the data spans several epochs.
        if self._playlist is None or (epoch - self._first_epoch) * self._steps % size == 0:
            skipped = self._pending.step if self._pending else 0
            first_step = self._steps_before + epoch * self._steps
            self._playlist = Playlist(self._position, size, skipped, self._make_batch, first_step)
        self._data._epochs.play(self._playlist, self._position // size)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # Saving and restoring both happen here, where all else that comes before a step has happened.
        assert self._epoch is not None
        if batch:
            self._check_data_is_read()
        elif self._epoch and self._steps != len(self._data):
            # PyTorch takes a number from dropout's generator for each pass, and a resumed run's passes begin
            # at other epochs.
            _backend.reseed_generators(self._position)
        if self._pending is not None and batch < self._pending.step:
            self._skip_step(self._pending.logs)
        elif self._pending is not None:
            self._restore(self._pending)
        elif (done := self._epoch * self._steps + batch) // self.every > self._last_saved // self.every:
            self._save(self._epoch, batch)
            self._last_saved = done

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._stopped_in_a_step = self._unsynced.stop_training

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._check_data_is_read()
        self._position += self._steps

    def on_train_end(self, logs: Logs = None) -> None:
        _internals.start_at_epoch(self.model, None)
        self._data.epoch = -(-self._position // len(self._data))
        if self._pending is not None:
            self._restore(self._pending)
        # A stop after a step, as for a time limit or a NaN, is an interruption. `EarlyStopping` is an end.
        elif self._epoch is not None and not self._stopped_in_a_step:
            self._save(self._epoch + 1, 0, finished=self.params["epochs"])

    def _follow_order(self, saved: Checkpoint) -> None:
        """Release 0.1.0 always sorted by length. A run that it began keeps that order, as do its saves."""
        if isinstance(self._data, BucketedDataset) and not saved.settings["dataset"].get("keeps order"):
            self._settings["dataset"]["keeps order"] = False
            self._make_batch = self._data._batch_by_length

    def _skip_step(self, logs: dict[str, Any]) -> None:
        """`fit` cannot start in mid-epoch, so the steps that are done already pass without training."""
        idle = _backend.idle_step(logs, self._unsynced.steps_per_execution)
        _internals.replace_next_step(self._unsynced, idle)

    def _save(self, epoch: int, step: int, finished: int = 0) -> None:
        model = self.model
        logs = model.get_metrics_result() if step else {}
        history = {"epoch": model.history.epoch, "history": model.history.history}
        arrays, failure = _snapshot.take(model), None
        checkpoint = Checkpoint(
            epoch, step, self._position, finished, _numbers(logs), history, self._describe(), arrays
        )
        if _snapshot.has_diverged(arrays):
            warnings.warn(
                f"The weights or the optimizer hold NaN, so this step is not saved into '{self.folder}'.",
                stacklevel=2,
            )
        elif _backend.process()[0] == 0:
            try:
                _checkpoint.write(self.folder, checkpoint)
            except OSError as error:
                failure = error
        # The other workers must stop too, or they would wait for the first in their next step.
        if _snapshot.gathered(np.array(failure is not None)).any():
            raise OSError(
                getattr(failure, "errno", None),
                f"Cannot save into '{self.folder}': {failure or 'the first worker failed'}. Any earlier "
                "checkpoint there is intact. Fix the cause, and run the script again.",
            ) from failure

    def _restore(self, saved: Checkpoint) -> None:
        _snapshot.restore(self.model, saved.arrays)
        self._restore_history(saved)
        self._pending = None

    def _restore_history(self, saved: Checkpoint) -> None:
        history = self.model.history
        history.epoch, history.history = saved.history["epoch"], saved.history["history"]

    def _describe_data(self) -> _settings.Settings:
        steps = {"steps_per_epoch": self._steps, "steps_per_execution": self.model.steps_per_execution}
        return _settings.of_values({"": type(self._data).__name__} | self._data._identity() | steps)

    def _describe(self) -> dict[str, _settings.Settings]:
        model = self.model
        if "model" not in self._settings:  # TensorFlow had not built it when `fit` began
            self._settings["model"] = _settings.of_object(model)
        groups = _snapshot.variables(model)
        return self._settings | {
            **{group: _snapshot.shapes(group, members) for group, members in groups.items()},
            "optimizer class": {
                "": type(getattr(model.optimizer, "inner_optimizer", model.optimizer)).__name__
            },
            "optimizer": _settings.of_object(model.optimizer),
            "loss": _settings.of_object(model.loss),
            "machinery": {"the backend": keras.backend.backend(), "workers": _backend.process()[1]},
        }

    def _check_belongs(self, saved: Checkpoint) -> None:
        """Raises for another run's checkpoint, and warns of the changes that a run can continue with."""

        def refuse(part: str, found: str) -> None:
            if found:
                is_of_text = part == "dataset" and isinstance(self._data, PretrainingDataset)
                raise ValueError(
                    f"The checkpoint in '{self.folder}' is from another {part}: {found}. Choose another "
                    f"folder, or delete this one to start over.{_UPGRADE * is_of_text}"
                )

        refuse("dataset", _settings.differences(saved.settings["dataset"], self._settings["dataset"]))
        if _backend.builds_in_the_first_step(self.model):
            _snapshot.build(self.model, self._data[0])
        found = {
            part: _settings.differences(saved.settings[part], now) for part, now in self._describe().items()
        }
        refuse("model", found["model"] or found["weights"] or found["seeds and states"])
        refuse("optimizer", found["optimizer class"] or found["optimizer variables"])
        if found["metrics"]:  # they count from here on
            saved.arrays = {name: array for name, array in saved.arrays.items() if "metrics/" not in name}
        for part in ("optimizer", "loss", "metrics", "machinery"):
            if found[part]:
                changed = "backend or number of workers" if part == "machinery" else part  # a stored key
                warnings.warn(
                    f"The run in '{self.folder}' continues with a change of {changed}: {found[part]}.",
                    stacklevel=2,
                )

    def _check_workers_agree(self, saved: Checkpoint | None) -> None:
        place = (saved.epoch, saved.step) if saved else (-1, -1)
        data = zlib.crc32(json.dumps(self._settings["dataset"]).encode())
        everyone = _snapshot.gathered(np.array([data, *place], np.int64))
        if (everyone[:, 0] != data).any():
            raise ValueError("The workers' datasets differ. Give each the same text, options and seed.")
        if (everyone[:, 1:] != place).any():
            raise ValueError(
                f"The workers see different checkpoints in '{self.folder}'. Use a folder that all share."
            )

    def _check_epochs(self, first: int) -> None:
        if self._pending is not None and first != self._pending.epoch:
            raise ValueError(
                f"The checkpoint in '{self.folder}' is at epoch {self._pending.epoch}, but `fit` starts at "
                f"{first}. Leave out `initial_epoch` and `BackupAndRestore`."
            )
        # Keras cuts an epoch short where its pass over the data ends, and a resumed pass ends elsewhere.
        steps, size, together = self._steps, len(self._data), self.model.steps_per_execution
        runs_out = (self.params["epochs"] - first) * steps > size
        if steps != size and ((runs_out and size % steps) or steps % together):
            raise ValueError(
                f"To be resumed exactly, `steps_per_epoch` must be a multiple of `steps_per_execution` and "
                f"divide the {size} batches of `data`, unless the run ends within them. Received: {steps}."
            )

    def _check_data_is_read(self) -> None:
        if self._playlist is None or not self._playlist.has_begun:
            raise ValueError("`fit` is not reading the dataset that `Resume` has. Give both the same object.")


def _numbers(logs: dict[str, Any]) -> dict[str, Any]:
    return keras.tree.map_structure(lambda value: keras.ops.convert_to_numpy(value).tolist(), logs)
