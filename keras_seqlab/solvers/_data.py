"""Arrays or a `PyDataset`, as batches."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _checks, _host, _masks
from keras_seqlab._types import Nested
from keras_seqlab.data import BucketedDataset

Rows = tuple[Nested, Nested, Nested]  # x, y and sample_weight


class Data:
    """The data arguments of `fit`. Arrays without a `batch_size` are one batch."""

    def __init__(self, x: Any, y: Nested, sample_weight: Nested, batch_size: int | None) -> None:
        self._batch_size = None if batch_size is None else _checks.count("batch_size", batch_size)
        self._dataset = x if isinstance(x, keras.utils.PyDataset) else None
        if self._dataset is None:
            self._arrays = tree.map_structure(_as_array, (x, y, sample_weight))
            self._rows = _count_rows(self._arrays)
            return
        others = {"y": y, "sample_weight": sample_weight, "batch_size": batch_size}
        if given := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"A `PyDataset` makes its own batches, with their targets. Leave out {given}.")
        if not x.num_batches:
            raise ValueError(
                f"The `PyDataset` must be finite and not empty. It has num_batches={x.num_batches}."
            )

    @classmethod
    def for_validation(cls, data: Any, batch_size: int | None) -> "Data":
        if isinstance(data, keras.utils.PyDataset):
            return cls(data, None, None, None)
        if not isinstance(data, tuple | list) or not 1 <= len(data) <= 3:
            raise ValueError(
                "`validation_data` must be `(x, y)`, `(x, y, sample_weight)` or a `keras.utils.PyDataset`. "
                f"Received a {type(data).__name__}."
            )
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        return cls(x, y, sample_weight, batch_size)

    def check_targets(self, model: keras.Model, loss: Any) -> None:
        """Refuses what `fit` would: targets of our dataset that do not suit the loss."""
        if isinstance(self._dataset, BucketedDataset):
            self._dataset._check_targets(model, getattr(model, "loss", None) if loss is None else loss)

    def __len__(self) -> int:
        return -(-self._rows // self.batch_size) if self._dataset is None else self._dataset.num_batches

    @property
    def batch_size(self) -> int:
        """The examples in a batch. For a dataset, in its first."""
        if self._dataset is not None:
            return _count_rows(next(self.batches()))
        return self._batch_size or self._rows

    def batches(self, shuffle: bool = False) -> Iterator[Rows]:
        """Shuffles as `fit` does: the examples of arrays, and the batches of a dataset."""
        arrange = np.random.permutation if shuffle else np.arange
        if self._dataset is not None:
            for index in arrange(len(self)).tolist():
                yield keras.utils.unpack_x_y_sample_weight(self._dataset[index])
            return
        for rows in np.split(arrange(self._rows), range(self.batch_size, self._rows, self.batch_size)):
            yield tree.map_structure(
                lambda array, rows=rows: array if array is None else array[rows], self._arrays
            )

    def epoch(self, shuffle: bool) -> Iterator[Rows]:
        """The batches, between the hooks by which a dataset knows to draw new ones."""
        if self._dataset is not None:
            self._dataset.on_epoch_begin()
        yield from self.batches(shuffle)
        if self._dataset is not None:
            self._dataset.on_epoch_end()

    def evaluate(self, model: keras.Model) -> dict[str, float]:
        if self._dataset is not None:
            return model.evaluate(self._dataset, return_dict=True, verbose=0)
        x, y, sample_weight = self._arrays
        return model.evaluate(x, y, self.batch_size, sample_weight=sample_weight, return_dict=True, verbose=0)


def _as_array(leaf: Any) -> np.ndarray | None:
    if leaf is None:
        return None
    if _host.is_ragged(leaf):
        raise ValueError(
            "The data is ragged. Put its sequences in a `ksl.data.BucketedDataset`, which pads them."
        )
    if not hasattr(leaf, "shape"):
        raise ValueError(
            "The data must be arrays, alone or in lists or dictionaries, or a `keras.utils.PyDataset`. "
            f"Received a {type(leaf).__name__}."
        )
    if not ops.is_tensor(leaf):
        return np.asarray(leaf)
    if _masks.attached_to(leaf) is not None:
        raise ValueError("Batches would lose the mask on this tensor. Put `Masking` inside the model.")
    return ops.convert_to_numpy(leaf)


def _count_rows(arrays: Rows) -> int:
    shapes = [tuple(array.shape) for array in tree.flatten(arrays) if array is not None]
    counts = {shape[0] if shape else 0 for shape in shapes}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            "`x`, `y` and `sample_weight` must have the same number of examples, and at least one. "
            f"Received the shapes {shapes[:8]}."
        )
    return counts.pop()
