"""Runs a pure decoding function on a model's current weights, compiled, and batch by batch."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend, _checks, _host
from keras_seqlab._types import Named, Nested
from keras_seqlab.decoding import _ids

_KEPT = 8  # compiled functions, of some megabytes each
_WIDTH_STEP = 8
_CHOOSING = threading.Lock()


def rounded(size: int, least: int = 16) -> int:
    """The next power of 2, so that few shapes are compiled. PyTorch compiles none, so it pads none."""
    return max(least, 1 << (size - 1).bit_length()) if _backend.COMPILES_EACH_SHAPE else size


class Runner:
    """Calls `function(inputs, numbers, *settings)`, whose named results have an entry for each input.

    It compiles once for each choice of settings and shapes, and keeps what it used last. The weights and the
    `numbers` are arguments of the compiled code, so they may change for free. Keras does not look into this
    object when it saves. With `pads_freely`, the inputs are ids that `function` takes with any padding,
    and in any number.
    """

    def __init__(self, function: Callable[..., Named], model: keras.Layer | None, pads_freely: bool) -> None:
        self._function, self._model, self._pads_freely = function, model, pads_freely
        self._compiled: dict[Hashable, Callable[..., Named]] = {}

    def __call__(
        self,
        inputs: Nested,
        batch_size: int | None,
        numbers: Callable[[np.ndarray], dict[str, Any]],
        *settings: Hashable,
        check: Callable[[dict[str, np.ndarray]], None] = lambda results: None,
    ) -> dict[str, np.ndarray]:
        """`inputs` comes from `as_inputs`, and `numbers(rows)` gives the numbers for a batch's indices.

        `check` sees each batch's results, and so can raise early what compiled code cannot.
        """
        weights = [weight.value for weight in self._weights()]
        order, parts = [], []
        for rows, count, batch in _batches(inputs, batch_size, self._pads_freely):
            arguments = tree.map_structure(ops.convert_to_tensor, (batch, numbers(rows)))
            found = self._compile(settings, arguments)(weights, *arguments)
            parts.append({name: ops.convert_to_numpy(part)[:count] for name, part in found.items()})
            check(parts[-1])
            order.append(rows[:count])
        places = np.argsort(np.concatenate(order))
        return {name: np.concatenate([part[name] for part in parts])[places] for name in parts[0]}

    def _weights(self) -> list[keras.Variable]:
        if self._model is not None and not self._model.built:
            raise ValueError(f"The model '{self._model.name}' is not built. Call, build or train it first.")
        return [] if self._model is None else self._model.weights

    def _compile(self, settings: tuple[Hashable, ...], arguments: Nested) -> Callable[..., Named]:
        # A function for each set of shapes: one for all would keep every trace for as long as it lives.
        xla = getattr(self._model, "jit_compile", False) is True
        key = settings, xla, str(tree.map_structure(lambda x: f"{x.dtype}{x.shape}", arguments))
        with _CHOOSING:
            function = self._compiled.pop(key, None) or _backend.compiled(
                _backend.without_gradients(functools.partial(self._pure, settings)), jit_compile=xla
            )
            self._compiled[key] = function  # last in the order of use
            for stale in list(self._compiled)[:-_KEPT]:
                del self._compiled[stale]
        return function

    def _pure(self, settings: tuple[Hashable, ...], weights: Nested, inputs: Nested, numbers: Named) -> Named:
        variables = self._weights()
        with keras.StatelessScope(list(zip(variables, weights, strict=True))):
            return self._function(inputs, numbers, *settings)


def as_inputs(inputs: Any) -> tuple[Nested, int]:
    """A list or a ragged batch as sequences of ids, or else arrays with one batch axis; and their number."""
    if isinstance(inputs, list) or _host.is_ragged(inputs):
        rows = _ids.rows("inputs", inputs)
        return rows, len(rows)
    if any(np.ma.is_masked(part) and part.dtype.kind not in "iu" for part in tree.flatten(inputs)):
        raise ValueError(
            "Only ids can come in a masked array. Fill it, and pass its mask as a further input."
        )
    arrays = tree.map_structure(
        lambda x: x.filled(0) if np.ma.isMaskedArray(x) else _host.array("inputs", x), inputs
    )
    shapes = [array.shape for array in tree.flatten(arrays)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in [(), (0,)]:
        raise ValueError(f"`inputs` needs one batch size, above 0. Received shapes {shapes}.")
    return arrays, shapes[0][0]


def _batches(
    inputs: Nested, batch_size: int | None, pads_freely: bool
) -> Iterator[tuple[np.ndarray, int, Nested]]:
    """Each batch's indices, how many of them count, and its inputs. Repeats fill it up to its size."""
    inputs = list(inputs) if pads_freely else inputs
    ragged = isinstance(inputs, list)
    if ragged:  # sequences of similar length go together
        order = np.argsort([len(row) for row in inputs], kind="stable")
    else:
        order = np.arange(len(tree.flatten(inputs)[0]))
    size = rounded(len(order), least=8) if pads_freely and len(order) > 1 else len(order)
    size = size if batch_size is None else min(_checks.count("batch_size", batch_size), size)
    for first in range(0, len(order), size):
        real = order[first : first + size]
        rows = np.resize(real, size)
        if ragged:
            # A user's function may have a limit, such as a table of positions, so it gets little padding.
            longest = max(len(inputs[real[-1]]), 2)  # Keras warns of a softmax over one step
            width = rounded(longest) if pads_freely else -(-longest // _WIDTH_STEP) * _WIDTH_STEP
            batch = np.zeros((size, width), "int32")
            for padded, row in zip(batch, rows, strict=True):
                padded[: len(inputs[row])] = inputs[row]
        else:
            batch = tree.map_structure(lambda array, rows=rows: array[rows], inputs)
        yield rows, len(real), batch
