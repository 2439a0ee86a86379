"""The order of the data: shuffling without a table, and following Keras's epochs."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable

import numpy as np

from keras_seqlab import _backend, _internals
from keras_seqlab._types import Nested
from keras_seqlab.data.batching._shares import Share, addable, current_share

MakeBatch = Callable[[int, int], Nested]  # from an epoch and an index


class Permutation:
    """A random permutation of `range(size)` that is computed item by item, and so takes no memory."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self._size = size
        self._bits = max(size.bit_length(), 4)
        self._keys = rng.integers(1 << self._bits, size=(4, 2)).tolist()

    def __call__(self, index: int) -> int:
        # Each step permutes the integers of this many bits. Repeating them until the result is in range again
        # permutes the range ("cycle walking").
        while True:
            for multiplier, offset in self._keys:
                index = (index * (multiplier | 1) + offset) % (1 << self._bits)
                index ^= index >> (self._bits // 2)
            if index < self._size:
                return index


class Playlist:
    """One pass of `fit` over a dataset, from any place and in the dataset's own order.

    `fit(shuffle=True)` asks for the indices in an order that a second run cannot repeat, so the n-th index
    that it asks for gets the n-th batch. Reading ahead changes nothing.

    Args:
        start: The first batch, counted through all epochs.
        num_batches: Batches in an epoch.
        skipped: How many batches at the start nothing will train on. One stands in for them all.
        make: Makes the batches, in place of the dataset's usual way.
        first_step: How many batches the model has trained on before the first.
    """

    def __init__(
        self,
        start: int,
        num_batches: int,
        skipped: int = 0,
        make: MakeBatch | None = None,
        first_step: int = 0,
    ) -> None:
        self._first_step = first_step
        self._start, self._num_batches, self._skipped, self._make = start, num_batches, skipped, make
        self._turns: dict[int, int] = {}
        self._stand_in: Nested = None

    @property
    def has_begun(self) -> bool:
        return bool(self._turns)

    def step(self, epoch: int, index: int) -> int:
        """How many batches the model has trained on before this one."""
        return self._first_step + epoch * self._num_batches + index - self._start

    def fetch(self, make: MakeBatch, index: int) -> Nested:
        make = self._make or make
        turn = self._turns.setdefault(index % self._num_batches, len(self._turns))
        if turn >= self._skipped:
            return make(*divmod(self._start + turn, self._num_batches))
        if self._stand_in is None:
            self._stand_in = make(*divmod(self._start, self._num_batches))
        return self._stand_in


class EpochCounter:
    """Follows `fit` by a `PyDataset`'s hooks, alike on every backend, and so knows what an index stands for.

    `fit` calls `on_epoch_end` once before it trains. On JAX and PyTorch, a model that is not fully built also
    gets an `on_epoch_begin` and a batch or so before that. So a first, short pass is no epoch. Later short
    passes are: they come from `steps_per_epoch`, or from batches that other processes serve.

    Under `tf.distribute` that first pass reads ahead, and may reach the end of a small dataset. It is known
    by what comes before it: `fit` reads a batch outside any pass, in the strategy's scope.

    A pass of `predict` leaves all this as it is, even in the middle of an epoch.
    """

    def __init__(self, epoch: int = 0) -> None:
        self.epoch = epoch
        self._served: int | None = None  # None between passes
        self._short_passes_count = False
        self._trial_is_next = False
        self._share = Share()
        self._playlist: Playlist | None = None
        self._playlist_is_next = False
        self._prediction: tuple[tuple[int, int], Share] | None = None  # the thread that is in `predict`

    @property
    def is_predicting(self) -> bool:
        """Threads that read for `predict` cannot see it. Its own can, and so knows if it has failed."""
        prediction = self._prediction
        return prediction is not None and (prediction[0] != _this_thread() or _in_predict())

    @property
    def playlist(self) -> Playlist | None:
        return self._playlist

    @property
    def is_in_a_pass(self) -> bool:
        """Also between the epochs of `steps_per_epoch`, where TensorFlow reads on."""
        return self._served is not None or self._short_passes_count

    def play(self, playlist: Playlist, epoch: int) -> None:
        """Serves the coming epoch from `playlist`. It lapses then, even if `fit` ends in an error."""
        self._playlist, self._playlist_is_next, self.epoch = playlist, True, epoch

    def begin(self, batch_size: int) -> None:
        self._prediction = (_this_thread(), current_share(batch_size)) if _in_predict() else None
        if self._prediction is not None:
            return
        self._served, self._share = 0, current_share(batch_size)
        if not self._playlist_is_next:
            self._playlist = None

    def serve(self, make: MakeBatch, index: int) -> Nested:
        _backend.after_opening_a_dataset()
        if (prediction := self._prediction) is not None and self.is_predicting:
            return addable(prediction[1].of(make(self.epoch, index)))
        if (served := self._served) is not None:
            self._served = served + 1
        elif _backend.mirrored_replicas() > 1 and not _in_predict():
            self._trial_is_next = True
        playlist = self._playlist
        batch = make(self.epoch, index) if playlist is None else playlist.fetch(make, index)
        return addable(self._share.of(batch))

    def end(self, num_batches: int) -> None:
        self._prediction = None
        if _in_predict():
            return
        if self._trial_is_next:
            self._served, self._trial_is_next = None, False
        whole = self._served is not None and self._served >= max(num_batches, 2)
        if whole or (self._served is not None and self._short_passes_count):
            self.epoch += 1
        self._served, self._short_passes_count = None, not whole
        self._playlist_is_next = False
        # Under `steps_per_epoch`, TensorFlow reads on between epochs, and those batches must divide too.
        if whole or self._share.workers > 1:
            self._share = Share()


def _in_predict() -> bool:
    return (call := _internals.trainer_call()) is not None and call.method == "predict"


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def digest(arrays: Iterable[np.ndarray]) -> str:
    """A short name for the arrays' shapes and values, whatever their dtypes."""
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(repr(array.shape).encode() + array.astype("<f8").tobytes())
    return hashed.hexdigest()[:16]
