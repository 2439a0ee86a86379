"""Sequences of different lengths, and the few shapes that they are padded to.

In this package, `rows` are a dataset's examples, or their indices.
"""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_seqlab import _host
from keras_seqlab._types import Nested
from keras_seqlab.data import _checks


class Column:
    """One input or target: an array for each example."""

    def __init__(self, name: str, rows: Iterable[Any], padding: int = 0) -> None:
        self.name, self.padding = name, padding
        self.rows = [_numbers(f"{name}[{index}]", row) for index, row in enumerate(_host.fetch(rows))]
        if not self.rows:
            raise ValueError(f"`{name}` is empty. Pass a list of sequences.")
        filled = [row for row in self.rows if row.size] or self.rows  # `[]` has no dtype or rank of its own
        sample = filled[0]
        self.rows = [row if row.size else np.zeros((0, *sample.shape[1:])) for row in self.rows]
        for index, row in enumerate(self.rows):
            if row.ndim != sample.ndim or (row.dtype.kind == "f" and row.shape[1:] != sample.shape[1:]):
                raise ValueError(
                    f"`{name}[{index}]` has the shape {row.shape}, but another sequence has {sample.shape}. "
                    "Give every step the same features, with time as the first axis."
                )
        kinds = {row.dtype.kind for row in filled}
        self.dtype = keras.config.floatx() if "f" in kinds else "bool" if kinds == {"b"} else "int32"
        for index, row in enumerate(self.rows if self.dtype == "int32" else ()):
            if (wrapped := row[row != row.astype("int32")]).size:
                raise ValueError(
                    f"`{name}[{index}]` holds {wrapped[0]}, which does not fit in int32. Number ids from 0, "
                    "and pass measurements as floats."
                )
        self.shapes = np.array([row.shape for row in self.rows], int)

    def choose_shapes(self, steps: np.ndarray, buckets: np.ndarray, lengths: tuple[int, ...]) -> None:
        """Fixes one padded shape a bucket, large enough for rows that join it from shorter ones."""
        self._padded = np.array(
            [self.shapes[buckets <= bucket].max(axis=0, initial=1) for bucket in range(len(lengths))]
        )
        if self.shapes.size and (self.shapes[:, 0] == steps).all():
            self._padded[:, 0] = lengths

    @property
    def width(self) -> int:
        """The most steps that a row is padded to."""
        return self._padded[-1, 0]

    def padded(self, rows: np.ndarray, bucket: int) -> np.ndarray:
        batch = np.full((len(rows), *self._padded[bucket]), self.padding, self.dtype)
        for place, row in enumerate(rows):
            batch[place, ...][tuple(map(slice, self.rows[row].shape))] = self.rows[row]
        return batch


def columns(name: str, part: Any, padding: int = 0) -> Nested:
    """A `Column`, or a dictionary of them for a dictionary."""
    if isinstance(part, Mapping):
        return {key: Column(f"{name}[{key!r}]", rows, padding) for key, rows in part.items()}
    return Column(name, part, padding)


def _numbers(name: str, row: Any) -> np.ndarray:
    try:
        array = np.asarray(_host.fetch(row))
    except ValueError:
        raise ValueError(f"The steps of `{name}` differ in size. Pad them to one size.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"`{name}` must hold numbers. Received: {_checks.brief(row)}. Turn words into ids with a "
            "`Vocabulary`, and list the names of targets in `labels`."
        )
    return array


def label_ids(y: Any, labels: list[str]) -> Any:
    """The names in `y` as ids. Strings are one label a row if all are listed, and else a label a letter."""
    if isinstance(y, Mapping):
        raise ValueError("`labels` names the labels of one target, but `y` is a dictionary. Pass ids in it.")
    ids = {label: index for index, label in enumerate(labels)}
    rows = list(y)
    if all(isinstance(row, str) and row in ids for row in rows):
        return [ids[row] for row in rows]
    spelled = any(len(label) == 1 for label in labels)
    results = []
    for index, row in enumerate(rows):
        is_sequence = spelled if isinstance(row, str) else isinstance(row, Iterable)
        names = list(row) if is_sequence else [row]
        if unknown := [name for name in names if name not in ids]:
            raise ValueError(
                f"`y[{index}]` holds {unknown[0]!r}, which is not in `labels`. Add or correct it."
            )
        results.append([ids[name] for name in names])
    return results


def row_steps(inputs: list[Column]) -> np.ndarray:
    """How many steps each row has: those of its longest input."""
    sizes = [column.shapes[:, 0] for column in inputs if column.shapes.size]
    if not sizes:
        raise ValueError(
            "`x` must hold sequences, but each of its items is one number. Put a single sequence in a list."
        )
    # Beside inputs that vary, one of constant size is a vector that describes the whole row.
    return np.max([size for size in sizes if np.ptp(size)] or sizes, axis=0)


def bucket_lengths(steps: np.ndarray, lengths: int | Iterable[int]) -> tuple[int, ...]:
    if isinstance(lengths, numbers.Number) or not isinstance(lengths, Iterable):
        return _least_padding(np.maximum(steps, 1), _checks.count("lengths", lengths, minimum=1))
    chosen = sorted({_checks.count("lengths", length, minimum=1) for length in lengths})
    if not chosen or steps.max() > chosen[-1]:
        raise ValueError(
            f"Sequence {steps.argmax()} has {steps.max()} steps, which fit none of `lengths`, {chosen}. Add "
            "a longer length, or split the sequence."
        )
    return tuple(chosen)


def _least_padding(steps: np.ndarray, count: int) -> tuple[int, ...]:
    """At most `count` lengths that make the padded rows shortest in all, by dynamic programming."""
    sizes = np.unique(steps)
    sizes = np.append(0, sizes[:: -(len(sizes) // 1000 + 1)][::-1])  # thinned, to bound the table
    covered = np.searchsorted(np.sort(steps), sizes, side="right")
    # What a bucket costs that takes the rows above `sizes[i]`, up to `sizes[j]`
    cost = np.where(sizes[:, None] <= sizes, (covered - covered[:, None]) * sizes, np.inf)
    best, splits = cost[0], []
    for _ in range(min(count, len(sizes)) - 1):
        totals = best[:, None] + cost
        best = totals.min(axis=0)
        splits.append(totals.argmin(axis=0))
    chosen = [len(sizes) - 1]
    for split in reversed(splits):
        chosen.append(split[chosen[-1]])
    return tuple(sorted({int(sizes[index]) for index in chosen} - {0}))
