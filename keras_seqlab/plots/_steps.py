"""One sequence of a batch as NumPy, and its non-padding steps as the axis of a plot."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_seqlab._types import Tensor
from keras_seqlab.plots import _axes, _text

_MOST_LABELS = 128


def as_array(values: Any) -> np.ndarray:
    return ops.convert_to_numpy(values) if hasattr(values, "shape") else np.asarray(values)


def index(name: str, value: Any, size: int) -> int:
    """An index among `size` entries. Negative ones count from the end."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not -size <= int(value) < size:
        raise ValueError(f"`{name}` must be an index among {size} entries. Received: {name}={value!r}")
    return int(value) % size


def indices(name: str, values: Any, size: int) -> list[int]:
    """One index or several, or all of them for None."""
    chosen = range(size) if values is None else np.ravel(as_array(values)).tolist()
    if not chosen:
        raise ValueError(f"`{name}` must hold at least one index. Received: {name}={values!r}")
    return [index(name, value, size) for value in chosen]


def one_row(name: str, values: Tensor, row: int, axes: Sequence[str]) -> np.ndarray:
    """One sequence of (batch, *axes). Without the batch axis, `values` are that sequence already."""
    array = as_array(values)
    if array.ndim not in (len(axes), len(axes) + 1) or array.size == 0 or array.dtype == object:
        received = f"shape {array.shape}" if array.dtype != object else f"a {type(values).__name__}"
        raise ValueError(
            f"`{name}` needs the shape (batch, {', '.join(axes)}), with or without the batch axis. "
            f"Received {received}."
        )
    return (array if array.ndim == len(axes) else array[index("row", row, len(array))]).astype("float64")


@dataclasses.dataclass(frozen=True)
class Steps:
    """The non-padding steps of a sequence, which a plot draws side by side at 0, 1, 2 and so on."""

    real: np.ndarray  # their indices in the padded sequence
    tokens: list[str] | None

    @classmethod
    def of(cls, length: int, row: int, mask: Tensor | None, tokens: Any, prefix: str = "") -> "Steps":
        """`prefix` starts the names of the user's two arguments."""
        real = np.arange(length)
        if mask is not None:
            flags = one_row(f"{prefix}mask", mask, row, ["time"])
            if len(flags) != length or not flags.any():
                raise ValueError(
                    f"`{prefix}mask` must cover {length} steps, and be true at one or more of them. Received "
                    f"{len(flags)} steps, of which {np.count_nonzero(flags)} are true."
                )
            real = np.flatnonzero(flags)
        if tokens is None:
            return cls(real, None)
        tokens = list(as_array(tokens) if hasattr(tokens, "shape") else tokens)
        if tokens and np.ndim(tokens[0]) > 0:
            tokens = list(tokens[index("row", row, len(tokens))])
        if len(tokens) not in (length, len(real)):
            raise ValueError(
                f"`{prefix}tokens` needs one token for each of the {length} steps or, with a mask, for each "
                f"non-padding step. Received {len(tokens)} tokens for {len(real)} non-padding steps."
            )
        tokens = [tokens[step] for step in real] if len(tokens) == length else tokens
        return cls(real, [*map(_text.visible, tokens)])

    def inches(self, least: float) -> float:
        """The length of an axis that has room for the labels."""
        return max(least, 0.16 * min(len(self.tokens or ()), _MOST_LABELS) + self.margin())

    def margin(self) -> float:
        """The inches that the longest label takes."""
        return 0.08 * max(map(len, self.tokens or [""]))

    def label(self, axis: Any) -> None:
        """Marks the axis with the tokens, or else with each step's index in the padded sequence."""
        if self.tokens is None:
            _axes.whole_numbers(axis)
            names = dict(enumerate(self.real))
            axis.set_major_formatter(lambda place, _: str(names.get(round(place), "")))
            return
        every = math.ceil(len(self.tokens) / _MOST_LABELS)
        tokens = self.tokens[::every]
        upright = axis.axis_name == "y" or max(map(len, tokens)) < 2
        axis.set_ticks(
            range(0, len(self.tokens), every),
            tokens,
            rotation=0 if upright else 90,
            fontsize="small",
            **_text.style(*tokens),
        )
