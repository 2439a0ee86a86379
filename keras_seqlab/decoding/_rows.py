"""A batch of scores as sequences without padding, whether it came padded, ragged or as a list."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_seqlab import _host


class Rows:
    """Iterates over each sequence's non-padding steps in float64. `axes` names a step's axes."""

    def __init__(self, name: str, scores: Any, mask: Any, axes: tuple[str, ...]) -> None:
        self._name = name
        self._is_list = (isinstance(scores, list | tuple) or _host.is_ragged(scores)) and mask is None
        self._rows: Any
        if self._is_list:
            self._rows = [
                row.data[_host.mask_of(name, row, 1)] if np.ma.isMaskedArray(row) else np.asarray(row)
                for row in map(_host.fetch, scores)
            ]
            shapes = [(len(self._rows), *row.shape) for row in self._rows]
        else:
            self._rows = _host.array(name, scores)
            shapes = [self._rows.shape]
        for shape in shapes:
            if len(shape) != 2 + len(axes) or len(set(shape[2:])) != 1:
                raise ValueError(
                    f"`{name}` must have the shape (batch, time, {', '.join(axes)}), or be a list of such "
                    f"sequences. Received shape {shape}."
                )
        self.num_classes: int = shapes[0][-1] if shapes else 1
        if not self._is_list:
            mask = _host.mask_of(name, scores, 2) if mask is None else mask
            self._mask = (
                np.ones(shapes[0][:2], bool) if mask is None else _host.array("mask", mask).astype(bool)
            )
            if self._mask.shape != shapes[0][:2]:
                raise ValueError(
                    f"`mask` needs the shape (batch, time), here {shapes[0][:2]}, and is false at "
                    f"padding. Received shape {self._mask.shape}."
                )

    def __iter__(self) -> Iterator[np.ndarray]:
        for index, row in enumerate(self._rows):
            real = (row if self._is_list else row[self._mask[index]]).astype("float64")
            if not (real < np.inf).all():
                raise ValueError(
                    f"Sequence {index} of `{self._name}` holds NaN or infinity at an unmasked time step. If "
                    "that step is padding, pass the mask. Otherwise the model has diverged."
                )
            yield real

    def like_input(self, results: Sequence[np.ndarray], dtype: str, *, per_tag: bool = False) -> Any:
        """Returns the results for each step in the form of the scores: as a list, or padded with zeros."""
        if self._is_list:
            return [result.astype(dtype) for result in results]
        padded = np.zeros(self._rows.shape[: 2 + per_tag], dtype)
        for row, real, result in zip(padded, self._mask, results, strict=True):
            row[real] = result
        return padded
