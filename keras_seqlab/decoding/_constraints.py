"""A forced prefix and bans, as arrays for a compiled search and as a wrapper around its `advance`."""

from typing import Any

import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _host
from keras_seqlab._types import Named, Nested, Tensor
from keras_seqlab.decoding import _ids
from keras_seqlab.decoding._loops import Advance
from keras_seqlab.decoding._runner import rounded


def prefixes(given: Any, count: int, max_length: int, start_id: int, end_id: int) -> dict[str, np.ndarray]:
    """The `prefix` of each of `count` inputs, (count, longest), then 0, unless all are empty."""
    given = [] if given is None else _host.fetch(given)
    items = [*map(_host.fetch, given)] if _ids.is_collection(given) else given
    is_shared = not isinstance(items, list) or not any(map(_ids.is_collection, items))
    if is_shared:
        rows = [_ids.flat("prefix", given if np.ma.isMaskedArray(given) else items)]
    elif len(rows := _ids.rows("prefix", items)) != count:
        raise ValueError(
            f"`prefix` needs a list of ids for each of the {count} inputs, or one flat list for all. "
            f"Received {len(rows)} lists."
        )
    for index, row in enumerate(rows):
        name, ids = "prefix" if is_shared else f"prefix[{index}]", row[row != 0]
        rows[index] = ids = ids[1:] if ids[:1].tolist() == [start_id] else ids
        if start_id in ids or end_id in ids[:-1]:
            raise ValueError(
                f"In `{name}`, the start token, {start_id}, can only come first and the end token, {end_id}, "
                f"only last. Received: {row.tolist()}."
            )
        if len(ids) > max_length:
            raise ValueError(
                f"`{name}` has {len(ids)} tokens, but it is a part of the output, and `max_length` is "
                f"{max_length}. Raise `max_length`."
            )
    table = _padded(rows, len(rows), max(map(len, rows)))
    return {"prefix": np.broadcast_to(table, (count, table.shape[1]))} if table.size else {}


def words(given: Any, max_length: int, start_id: int) -> list[np.ndarray]:
    """Those of `bad_words_ids` that an output has room for."""
    given = [] if given is None else _host.fetch(given)
    items = [*map(_host.fetch, given)] if _ids.is_collection(given) else [given]
    if not all(map(_ids.is_collection, items)):
        raise ValueError(
            "`bad_words_ids` must be a list of id lists, each of which is banned as a sequence. For a flat "
            "list of ids, use `suppress_tokens`."
        )
    found = [row[row != 0] for row in _ids.rows("bad_words_ids", items)] if items else []
    for index, word in enumerate(found):
        if not word.size or start_id in word:
            raise ValueError(
                f"`bad_words_ids[{index}]` needs a word's own tokens, without the start token, {start_id}. "
                f"Encode it without special tokens. Received: {word.tolist()}."
            )
    return [word for word in found if len(word) <= max_length]


def bans(
    suppress_tokens: Any, bad_words: list[np.ndarray], no_repeat_ngram_size: Any, width: int
) -> dict[str, np.ndarray]:
    """Each ban that is in use, with the words backwards. Zeros round shapes up: padding is banned anyway."""
    found = {}
    if suppress_tokens is not None and (ids := np.unique(_ids.flat("suppress_tokens", suppress_tokens))).size:
        found["suppress_tokens"] = _padded([ids], 1, rounded(len(ids)))
    if bad_words:
        shape = rounded(len(bad_words)), min(rounded(max(map(len, bad_words)), least=4), width)
        found["bad_words_ids"] = _padded([word[::-1] for word in bad_words], *shape)
    if no_repeat_ngram_size is not None and _checks.count("no_repeat_ngram_size", no_repeat_ngram_size, 0):
        found["no_repeat_ngram_size"] = np.array(min(no_repeat_ngram_size, width + 1), "int32")
    return found


def _padded(rows: list[np.ndarray], count: int, width: int) -> np.ndarray:
    table = np.zeros((count, width), "int32")
    for padded, row in zip(table, rows, strict=False):
        padded[: len(row)] = row
    return table


def constrain(
    advance: Advance, state: Nested, numbers: Named, shape: tuple[int, int, int]
) -> tuple[Advance, Nested]:
    """`advance` and its state, under the prefix and the bans in `numbers`. `shape` is (rows, beams, width).

    The tokens that remain keep their log-probabilities. What a ban has to remember joins the state, and so
    follows its beam.
    """
    rows, beams, width = shape
    looks_back = "bad_words_ids" in numbers or "no_repeat_ngram_size" in numbers
    if not (looks_back or "suppress_tokens" in numbers or "prefix" in numbers):
        return advance, state

    def constrained(token_ids: Tensor, index: Tensor, state: Nested) -> tuple[Tensor, Nested]:
        log_probabilities, own = advance(token_ids, index, state["own"])
        size, state = log_probabilities.shape[-1], state | {"own": own}
        banned = ops.zeros((1, size), "bool")
        if "suppress_tokens" in numbers:
            banned = _flags(numbers["suppress_tokens"], size)
        if looks_back:
            state |= _remember(token_ids, state["past"], state["matches"])
            banned = ops.logical_or(
                banned, _flags(_completions(state["past"], state["matches"], numbers), size)
            )
        if "prefix" in numbers:
            forced = ops.take(ops.take(numbers["prefix"], index, axis=1), np.arange(rows * beams) // beams)
            others = ops.not_equal(ops.arange(size, dtype="int32"), forced[:, None])
            banned = ops.where(forced[:, None] > 0, others, banned)
        # Adding keeps a NaN in sight, even at a banned token.
        return log_probabilities + ops.where(banned, -np.inf, ops.zeros((), "float32")), state

    blank = {name: ops.zeros((rows * beams, width), "int32") for name in ("past", "matches") if looks_back}
    return constrained, {"own": state} | blank


def _remember(token_ids: Tensor, past: Tensor, matches: Tensor) -> Named:
    """`past` holds the tokens so far, the newest first. For `matches[k]` tokens, it equals `past[k + 1:]`."""
    return {
        "past": ops.concatenate([token_ids[:, None], past[:, :-1]], axis=1),
        "matches": (matches + 1) * ops.cast(ops.equal(past, token_ids[:, None]), "int32"),
    }


def _completions(past: Tensor, matches: Tensor, numbers: Named) -> Tensor:
    """For each output, the ids that would complete a repeated n-gram or a bad word, among zeros."""
    found = []
    if "no_repeat_ngram_size" in numbers:
        found.append(past * ops.cast(matches >= numbers["no_repeat_ngram_size"] - 1, "int32"))
    if "bad_words_ids" in numbers:
        words = numbers["bad_words_ids"]
        agree = ops.logical_or(ops.equal(words[:, 1:], past[:, None, : words.shape[1] - 1]), words[:, 1:] < 1)
        found.append(words[:, 0] * ops.cast(ops.all(agree, axis=-1), "int32"))
    return ops.concatenate(found, axis=1)


def _flags(ids: Tensor, size: int) -> Tensor:
    # An id outside the vocabulary is an error, which the caller raises once it knows the size.
    return _backend.flags(ids * ops.cast(ids < size, "int32"), size)
