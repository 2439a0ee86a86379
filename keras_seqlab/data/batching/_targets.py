"""Whether a dataset's targets mean to the running loss what they mean to the user."""

import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend, _compact, _internals, _masks
from keras_seqlab._types import Nested
from keras_seqlab.data.batching._buckets import Column


class Targets:
    """Checks one target under `model`.

    Args:
        column: The target.
        steps: The number of steps in each sequence's inputs.
        inputs: Gives the padded inputs of some sequences, and the length that they are padded to.
        model: The model that is to learn the target.
        key: The target's key, if there are several.
    """

    def __init__(
        self,
        column: Column,
        steps: np.ndarray,
        inputs: Callable[[np.ndarray], tuple[Nested, int]],
        model: keras.Model,
        key: str | None,
    ) -> None:
        self._column, self._steps, self._inputs, self._model, self._key = column, steps, inputs, model, key
        self._lengths = column.shapes[:, 0]

    def check_ctc(self, blank: int, labels: list[str] | None) -> None:
        column = self._column
        if (self._lengths < column.width).any() and (column.padding >= 0 if blank else column.padding != 0):
            raise ValueError(
                f"CTC with the blank at {blank} does not take {column.padding} as padding. Give the dataset "
                f"`label_padding={-1 if blank else 0}`."
            )
        if blank < 0:
            if (output := self._output(np.zeros(1, int))) is None:
                return
            blank += output[0][-1]
        # Targets of one length may be padded already, which is usual for ids.
        is_padded = blank == 0 and not np.ptp(self._lengths)
        for index, row in enumerate(column.rows):
            if blank in (np.trim_zeros(row, "b") if is_padded and labels is None else row):
                message = (
                    f"`{column.name}[{index}]` has the label {labels[blank] if labels else blank!r}, but for "
                    f"CTC id {blank} stands for the blank, so that label would vanish. Keep the id free, as "
                    "with '<blank>' at that place in `labels`, and give the model one more class."
                )
                if not is_padded or (labels is not None and blank in np.trim_zeros(row, "b")):
                    raise ValueError(message)
                warnings.warn(message, stacklevel=2)  # the zero may be padding too, which can stand anywhere
                return

    def find_mismatch(self, ignored: int | None) -> str | None:
        """Only the model knows how many steps it makes of a row, so it is asked about the oddest two."""
        lengths, steps = self._lengths, self._steps
        if not np.ptp(lengths) and lengths[0] != steps.max():
            return None  # nothing is padded, so the loss itself sees any mismatch
        surplus = lengths - steps * (lengths.sum() / max(steps.sum(), 1))
        rows = np.array([surplus.argmin(), surplus.argmax()])
        if (output := self._output(rows)) is None:
            return None
        shape, mask, padded = output
        if mask is None and (shape[1:2] != (padded,) or not np.ptp(lengths)):
            return None  # a vector for each sequence, or steps that cannot be told from padding
        for place, row in enumerate(rows):
            least = steps[row] if mask is None else np.flatnonzero(mask[place]).max(initial=-1) + 1
            most = max(least, steps[row] * shape[1] // padded)  # the inputs may be padded already
            is_short = lengths[row] < least and ignored != self._column.padding
            fillers = [ignored] if np.ptp(lengths) else [ignored, self._column.padding]  # if padded already
            if is_short or not np.isin(self._column.rows[row][most:], np.array(fillers, float)).all():
                return (
                    f"`{self._column.name}[{row}]` has {lengths[row]} targets, but the model gives that "
                    f"sequence {least} steps, and the loss needs a target for each. Correct the targets. To "
                    "leave a step out, give it a sample weight of 0, or the loss's `ignore_class` as its "
                    "label."
                )
        return None

    def _output(self, rows: np.ndarray) -> tuple[tuple[int, ...], np.ndarray | None, int] | None:
        """The shape and mask of this target's output, and the inputs' length. None if no output is for it."""
        x, padded = self._inputs(rows)
        with keras.StatelessScope():  # stateful layers stay as they are
            call = _backend.without_gradients(lambda x: self._model(x, training=False))
            output = _of_key(call(tree.map_structure(ops.convert_to_tensor, x)), self._key)
        if output is None or tree.is_nested(output):
            return None
        mask = _masks.attached_to(output)
        mask = ops.convert_to_numpy(mask) if mask is not None and len(mask.shape) == 2 else None
        shape = tuple(output.shape)
        if _compact.has_shape(shape) and _compact.count_weights(ops.convert_to_numpy(output)):
            shape = _compact.scores_shape(shape)
            mask = None if mask is None else mask[:, : shape[1]]
        return shape, mask, padded


def check(
    parts: tuple[Nested, ...],
    labels: list[str] | None,
    steps: np.ndarray,
    inputs: Callable[[np.ndarray], tuple[Nested, int]],
    model: keras.Model,
    losses: Nested,
) -> None:
    """Refuses labels that CTC would drop, and padding that would stand in for a target or its weight."""
    x, y, *weights = parts
    for key, column in _sequences(y):
        loss = _of_key(losses, key)
        targets = Targets(column, steps, inputs, model, key)
        if (blank := _blank(loss)) is not None:
            if column.shapes.shape[1] == 1:
                targets.check_ctc(blank, labels)
            continue
        for _, weight in _sequences(_of_key(weights, key)):
            _check_weights(weight, column)
        follows_an_input = any((part.shapes[:, 0] == column.shapes[:, 0]).all() for _, part in _sequences(x))
        if follows_an_input:
            continue
        if _is_known(loss):
            config = loss.get_config() if isinstance(loss, keras.Loss) else {}
            if mismatch := targets.find_mismatch(config.get("ignore_class")):
                raise ValueError(mismatch)
        elif np.mean(column.shapes[:, 0] == steps) >= 0.5 and (mismatch := targets.find_mismatch(None)):
            warnings.warn(f"{mismatch} Ignore this if your loss aligns them itself.", stacklevel=2)


def check_class_weight(y: Nested, class_weight: Any) -> None:
    """`fit` takes a sequence's class to be the argmax of its targets, and knows no names."""
    for _, column in _sequences(y):
        is_vector = column.shapes.shape[1] == 1 and not np.ptp(column.shapes)
        if not is_vector or not all(row.size == 1 or np.isclose(row.sum(), 1) for row in column.rows):
            raise ValueError(
                "`fit(class_weight=...)` needs one class for each sequence, but these sequences have "
                "several targets. To weight each step by its label, pass `class_weight` to the dataset "
                "instead."
            )
    if not all(isinstance(key, numbers.Real) for key in class_weight):
        raise ValueError(
            f"This model's `fit` takes class weights by id. Received the keys {list(class_weight)}. To give "
            "them by name, pass `class_weight` to the dataset instead."
        )


def has_fixed_batch(model: keras.Model) -> bool:
    declared = any(tensor.shape[0] for tensor in tree.flatten(getattr(model, "inputs", None) or []))
    return declared or any(getattr(layer, "stateful", False) for layer in _internals.layers_in(model))


def _check_weights(weights: Column, targets: Column) -> None:
    given, wanted = weights.shapes[:, 0], targets.shapes[:, 0]
    if (given != 1).any() and (wrong := np.flatnonzero(given != wanted)).size:
        row = wrong[0]
        raise ValueError(
            f"`{weights.name}[{row}]` has {given[row]} weights for {wanted[row]} targets. Give one number "
            "for the sequence, or one for each target."
        )


def _sequences(part: Nested) -> Iterator[tuple[str | None, Column]]:
    """The columns whose rows are more than a number, with their keys."""
    for key, column in part.items() if isinstance(part, Mapping) else [(None, part)]:
        if column is not None and column.shapes.size:
            yield key, column


def _of_key(structure: Nested, key: str | None) -> Any:
    """The loss, output or weights that go with the target of this key, if that is plain."""
    if isinstance(structure, list | tuple):
        return _of_key(structure[0], key) if len(structure) == 1 else None
    if not isinstance(structure, Mapping):
        return structure
    return _of_key(list(structure.values()), None) if key is None else structure.get(key)


def _blank(loss: Any) -> int | None:
    """The blank's id, if the loss is CTC."""
    is_stock = isinstance(loss, keras.losses.CTC) or loss in (keras.losses.ctc, "ctc", "CTC")
    return 0 if is_stock else getattr(loss, "blank_index", None)


def _is_known(loss: Any) -> bool:
    """CTC aside, Keras's losses and ours pair each step with a target. A user's own may align them."""
    return isinstance(loss, str) or getattr(loss, "__module__", "").startswith(("keras.", "keras_seqlab."))
