"""Which step of training a batch is for."""

import itertools
from collections.abc import Iterator

from keras_seqlab import _internals


class StepCounter:
    """Counts the batches that `fit` reads, from its optimizer's own count on, as a schedule does.

    Neither the epoch nor the index would do: `fit` asks for indices in any order, `steps_per_epoch` cuts
    epochs short, and the dataset may serve `evaluate` or another model in between.
    """

    def __init__(self) -> None:
        self.method: str | None = None  # of the model, in which the latest pass began
        self._run: list[int] | None = None
        self._steps: Iterator[int] = itertools.count()

    def begin(self) -> None:
        call = _internals.trainer_call()
        self.method = call and call.method
        if call is not None and call.method == "fit":
            done = _internals.batches_done(call.model.optimizer)
            # Each `fit` starts a new list of epochs, so the list tells runs apart without holding the model.
            run = getattr(getattr(call.model, "history", None), "epoch", [])
            # Within a run the optimizer lags behind the batches that have been read ahead.
            if run is not self._run or not done:
                self._run, self._steps = run, itertools.count(done)

    def next(self) -> int:
        return next(self._steps)
