"""A batch of scores as rows of real steps, whether it came padded or as a list."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_seqlab import _masks


def _array(values: Any) -> np.ndarray:
    return ops.convert_to_numpy(values) if ops.is_tensor(values) else np.asarray(values)


class Rows:
    """Iterates over each row's real steps in float64. `axes` names a step's axes."""

    def __init__(self, name: str, scores: Any, mask: Any, axes: tuple[str, ...]) -> None:
        self._name = name
        self._is_list = isinstance(scores, list | tuple) and mask is None
        if mask is None and ops.is_tensor(scores):
            mask = _masks.attached_to(scores)
        self._rows: Any
        if self._is_list:
            self._rows = [_array(row) for row in scores]
            shapes = [(len(scores), *row.shape) for row in self._rows]
        else:
            self._rows = _array(scores)
            shapes = [self._rows.shape]
        for shape in shapes:
            if len(shape) != 2 + len(axes) or len(set(shape[2:])) != 1:
                raise ValueError(
                    f"`{name}` must have the shape (batch, time, {', '.join(axes)}), or be a list of such "
                    f"rows. Received shape {shape}."
                )
        if not self._is_list:
            self._mask = np.ones(shapes[0][:2], bool) if mask is None else _array(mask).astype(bool)
            if self._mask.shape != shapes[0][:2]:
                raise ValueError(
                    f"`mask` needs the shape (batch, time), here {shapes[0][:2]}, and is true at real "
                    f"steps. Received shape {self._mask.shape}."
                )

    def __iter__(self) -> Iterator[np.ndarray]:
        for index, row in enumerate(self._rows):
            real = (row if self._is_list else row[self._mask[index]]).astype("float64")
            if not (real < np.inf).all():
                raise ValueError(
                    f"Row {index} of `{self._name}` holds NaN or infinity at a real step. Pass the mask if "
                    "that step is padding; otherwise the model has diverged."
                )
            yield real

    def like_input(self, results: Sequence[np.ndarray], dtype: str, *, per_tag: bool = False) -> Any:
        """Lays out one result a real step as the scores came: in a list, or with zeros at padding."""
        if self._is_list:
            return [result.astype(dtype) for result in results]
        padded = np.zeros(self._rows.shape[: 2 + per_tag], dtype)
        for row, real, result in zip(padded, self._mask, results, strict=True):
            row[real] = result
        return padded
