"""The order of the data: shuffling without a table, and following Keras's epochs."""

import numpy as np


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


class EpochCounter:
    """Counts epochs from a `PyDataset`'s hooks, alike on every backend.

    `fit` calls `on_epoch_end` once before it trains. On JAX and PyTorch, a model that is not fully built also
    gets an `on_epoch_begin` and a batch or so before that. So a first, short pass is no epoch. Later short
    passes are: they come from `steps_per_epoch`, or from batches that other processes serve.
    """

    def __init__(self, epoch: int = 0) -> None:
        self.epoch = epoch
        self._served: int | None = None  # None between passes
        self._short_passes_count = False

    def begin(self) -> None:
        self._served = 0

    def serve(self) -> int:
        if (served := self._served) is not None:
            self._served = served + 1
        return self.epoch

    def end(self, num_batches: int) -> None:
        whole = self._served is not None and self._served >= max(num_batches, 2)
        if whole or (self._served is not None and self._short_passes_count):
            self.epoch += 1
        self._served, self._short_passes_count = None, not whole
