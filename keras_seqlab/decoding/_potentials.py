"""Either output of a CRF, as each sequence's scores and transitions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_seqlab import _compact, _host
from keras_seqlab.decoding._rows import Rows


class Chain(NamedTuple):
    """One sequence's real steps. Tag `j` at step `t` earns `scores[t, j]`, and `moves[t, i, j]` after `i`."""

    scores: np.ndarray
    moves: np.ndarray


def read(potentials: Any, mask: Any) -> tuple[Rows, Iterator[Chain]]:
    """The rows, which lay out the results, and the chain of each."""
    if _host.is_ragged(potentials) and mask is None:
        potentials = _host.fetch(potentials)
    is_list = isinstance(potentials, list | tuple) and len(potentials) > 0
    shape = (len(potentials), *np.shape(potentials[0])) if is_list else getattr(potentials, "shape", ())
    if _host.is_ragged(potentials) or not _compact.has_shape(tuple(shape)):
        rows = Rows("potentials", potentials, mask, ("tags", "tags"))
        return rows, map(_of_potentials, rows)
    if is_list and mask is None:
        parts = [_compact.split_row(_without_hidden_steps(_host.fetch(row))) for row in potentials]
        rows = Rows("potentials", [scores[real] for scores, real, _ in parts], None, ("tags",))
    else:
        mask = _host.mask_of("potentials", potentials, 2) if mask is None else _host.array("mask", mask)
        outputs = _host.array("potentials", potentials)
        parts = list(map(_compact.split_row, outputs))
        steps = outputs[:, : _compact.scores_shape(outputs.shape)[1], 0]
        real = steps[..., -1] > 0
        if mask is not None:
            mask = (mask[:, : real.shape[1]] if mask.shape == outputs.shape[:2] else mask).astype(bool)
            real = real & mask if mask.shape == real.shape else mask  # `Rows` names a wrong shape
        rows = Rows("potentials", steps[..., :-1], real, ("tags",))
    return rows, map(_of_parts, rows, (weights for *_, weights in parts))


def _of_potentials(row: np.ndarray) -> Chain:
    scores = np.zeros(row.shape[:2])
    scores[:1] = row[:1, 0]  # the first step has the same scores after every tag
    return Chain(scores, row)


def _of_parts(scores: np.ndarray, weights: np.ndarray) -> Chain:
    if not (weights < np.inf).all():
        raise ValueError("The CRF's weights hold NaN or infinity: the model has diverged.")
    scores[:1] += weights[-2]
    scores[-1:] += weights[-1]
    transitions = weights[:-2].astype("float64")
    return Chain(scores, np.broadcast_to(transitions, (len(scores), *transitions.shape)))


def _without_hidden_steps(row: Any) -> np.ndarray:
    return row.data[_host.mask_of("potentials", row, 1)] if np.ma.isMaskedArray(row) else np.asarray(row)
