"""The loops of greedy search, sampling and beam search: pure `keras.ops`, at fixed shapes.

`advance(token_ids, index, state)` gives the next token's log-probabilities, (rows, vocabulary), with minus
infinity at the ids that may not come, and the new state. A loop returns `token_ids` and `log_probabilities`.
It stops after `max_length` tokens, a number that may lie under the width in its `shape`. Where no token may
come, the output is empty and its log-probability minus infinity.
"""

from collections.abc import Callable

import numpy as np
from keras import ops, tree

from keras_seqlab import _checks, _masks
from keras_seqlab._types import Named, Nested, Tensor

Advance = Callable[[Tensor, Tensor, Nested], tuple[Tensor, Nested]]
Choose = Callable[[Tensor, Tensor], Tensor]
Loop = Callable[..., Nested]  # with the arguments of `ops.while_loop`


def length_divisor(lengths: Tensor, length_penalty: Tensor) -> Tensor:
    return ((5 + lengths) / 6) ** length_penalty


def likeliest(log_probabilities: Tensor, index: Tensor) -> Tensor:
    return ops.cast(ops.argmax(log_probabilities, axis=-1), "int32")


def sampler(draws: Tensor, temperature: Tensor, top_k: int | None, top_p: Tensor | None) -> Choose:
    """Picks the token at which the running sum of probabilities reaches the step's draw from [0, 1]."""

    def choose(log_probabilities: Tensor, index: Tensor) -> Tensor:
        scores, ids, size = log_probabilities, None, log_probabilities.shape[-1]
        if top_k is not None or top_p is not None:
            scores, ids = ops.top_k(scores, min(top_k or size, size))
        # The best score comes off first, or a tiny temperature would overflow.
        chances = ops.softmax((scores - ops.max(scores, axis=-1, keepdims=True)) / temperature)
        sums, kept = ops.cumsum(chances, axis=-1), chances > 0
        if top_p is not None:
            kept = ops.logical_and(kept, sums - chances < top_p)
        threshold = ops.take(draws, index, axis=1) * ops.max(_masks.zero_padding(sums, kept), axis=-1)
        place = likeliest(ops.cast(ops.logical_and(kept, sums >= threshold[:, None]), "int32"), index)
        return place if ids is None else ops.cast(_pick(ids, place), "int32")

    return choose


def follow(
    loop: Loop,
    advance: Advance,
    state: Nested,
    choose: Choose,
    shape: tuple[int, int],
    max_length: Tensor,
    start_id: int,
    end_id: int,
) -> Named:
    """One output for each input, whose tokens `choose` picks. `shape` is (rows, width)."""
    rows = shape[0]

    def goes_on(index: Tensor, live: Tensor, *_: Nested) -> Tensor:
        return ops.logical_and(index < max_length, ops.any(live))

    def extend(index: Tensor, live: Tensor, last: Tensor, ids: Tensor, sums: Tensor, state: Nested) -> Nested:
        log_probabilities, state = advance(last, index, state)
        last = choose(log_probabilities, index)
        # Among NaNs, some backends choose an id that is banned, and so has a number.
        gain = _checks.nan_where(ops.isnan(log_probabilities[:, end_id]), _pick(log_probabilities, last))
        sums = sums + _masks.zero_padding(gain, live)
        ids = _put(ids, index, _masks.zero_padding(last, live))
        live = ops.logical_and(live, ops.logical_and(ops.not_equal(last, end_id), sums > -np.inf))
        return index + 1, live, last, ids, sums, state

    index, live, last = (
        ops.zeros((), "int32"),
        ops.ones((rows,), "bool"),
        ops.full((rows,), start_id, "int32"),
    )
    first = (index, live, last, ops.zeros(shape, "int32"), ops.zeros((rows,), "float32"), state)
    *_, ids, sums, _ = loop(goes_on, extend, first)
    return {"token_ids": _masks.zero_padding(ids, sums > -np.inf), "log_probabilities": sums}


def beam_search(
    loop: Loop,
    advance: Advance,
    state: Nested,
    shape: tuple[int, int, int],
    max_length: Tensor,
    n_best: int,
    length_penalty: Tensor,
    start_id: int,
    end_id: int,
) -> Named:
    """The `n_best` outputs of each input. `shape` is (rows, beams, width), and `state` has one entry a beam.

    A step keeps the likeliest extensions of the live beams. Those that end move to the list of the best, and
    leave their places to the next step's extensions, so that one beam is exactly greedy search.
    """
    rows, beams, width = shape

    def divisor(length: Tensor) -> Tensor:
        return length_divisor(ops.cast(length, "float32"), length_penalty)

    def goes_on(index: Tensor, live: Named, best: Named, *_: Nested) -> Tensor:
        # A log-probability can only fall, so this is the highest score that a live beam may yet reach.
        hope = ops.max(live["sums"], axis=1) / ops.maximum(divisor(index + 1), divisor(max_length))
        return ops.logical_and(index < max_length, ops.any(hope > best["scores"][:, -1]))

    def extend(index: Tensor, live: Named, best: Named, broken: Tensor, state: Nested) -> Nested:
        log_probabilities, state = advance(ops.reshape(live["last"], (-1,)), index, state)
        size = log_probabilities.shape[-1]
        sums = live["sums"][..., None] + ops.reshape(log_probabilities, (rows, beams, size))
        sums = _masks.select(live["sums"] > -np.inf, sums, -np.inf)
        broken = ops.logical_or(broken, ops.any(ops.isnan(sums[..., end_id]), axis=1))
        sums, places = ops.top_k(ops.reshape(sums, (rows, beams * size)), beams)
        parents, last = ops.cast(places // size, "int32"), ops.cast(places % size, "int32")
        ids = _put(_masks.gather_steps(live["ids"], parents), index, last)

        ends = ops.logical_or(ops.equal(last, end_id), ops.equal(index + 1, max_length))
        ended = {"ids": ids, "sums": sums, "scores": ops.where(ends, sums / divisor(index + 1), -np.inf)}
        pool = {name: ops.concatenate([best[name], ended[name]], axis=1) for name in best}
        _, winners = ops.top_k(pool["scores"], n_best)
        best = {name: _masks.gather_steps(part, winners) for name, part in pool.items()}

        parents = ops.reshape(parents + beams * ops.arange(rows, dtype="int32")[:, None], (-1,))
        state = tree.map_structure(lambda part: ops.take(part, parents, axis=0), state)
        live = {"ids": ids, "sums": ops.where(ends, -np.inf, sums), "last": last}
        return index + 1, live, best, broken, state

    only_first = np.where(np.arange(beams) == 0, 0, -np.inf)  # the others would repeat it
    live = {
        "ids": ops.zeros(shape, "int32"),
        "sums": ops.convert_to_tensor(np.tile(only_first, (rows, 1)), "float32"),
        "last": ops.full((rows, beams), start_id, "int32"),
    }
    nothing = ops.full((rows, n_best), -np.inf, "float32")
    best = {"ids": ops.zeros((rows, n_best, width), "int32"), "sums": nothing, "scores": nothing}
    first = (ops.zeros((), "int32"), live, best, ops.zeros((rows,), "bool"), state)
    _, _, best, broken, _ = loop(goes_on, extend, first)
    found = best["scores"] > -np.inf
    return {
        "token_ids": _masks.zero_padding(best["ids"], found),
        "log_probabilities": _checks.nan_where(broken, ops.where(found, best["sums"], -np.inf)),
    }


def _pick(values: Tensor, places: Tensor) -> Tensor:
    return _masks.gather_steps(values, places[:, None])[:, 0]


def _put(ids: Tensor, index: Tensor, last: Tensor) -> Tensor:
    return ops.where(ops.equal(ops.arange(ids.shape[-1], dtype="int32"), index), last[..., None], ids)
