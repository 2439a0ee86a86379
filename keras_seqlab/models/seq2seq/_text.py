"""Strings in and out of a sequence-to-sequence model."""

import hashlib
import itertools
import json
import warnings
from collections.abc import Iterator, Set
from typing import Any

import keras
import numpy as np

from keras_seqlab import _checks
from keras_seqlab._types import Config
from keras_seqlab.data._checks import brief, strings
from keras_seqlab.data.tokenizers.base import Tokenizer

MAX_SOURCE = 4096  # tokens
_TEXTS_AT_ONCE = 4096  # an encoding takes far more memory than its ids
_BATCH_TOKENS = 4096  # a default batch's sequences times their limit on length
_SEEDED_TOGETHER = 1024


def end_ids(tokenizer: Any) -> tuple[int, int]:
    """The ids that start and end an output, once it is clear that such a model can use the tokenizer."""
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(
            f"`tokenizer` must be a `ksl.data.Tokenizer`. Received: {brief(tokenizer)}. Get one from "
            "`Tokenizer.train` or `Tokenizer.from_pretrained`."
        )
    ids = tokenizer._special_ids
    start, end = ids.get("bos_token", tokenizer.cls_token_id), ids.get("eos_token", tokenizer.sep_token_id)
    if tokenizer.pad_token_id != 0 or start is None or end is None or len({0, start, end}) < 3:
        raise ValueError(
            "A sequence-to-sequence model pads with id 0, and needs two other ids to start and end an "
            f"output. This tokenizer's are {tokenizer.pad_token_id}, {start} and {end}. Make one with "
            "`Tokenizer.train`."
        )
    return start, end


def fingerprint(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(json.dumps(tokenizer.vocabulary).encode()).hexdigest()[:16]


def check_tokenizer(model: Any, tokenizer: Any) -> None:
    remedy = "Use the tokenizer that the model was made for, or make a model with `from_tokenizer`."
    if (theirs := end_ids(tokenizer)) != (own := (model.start_token_id, model.end_token_id)):
        raise ValueError(
            f"The tokenizer's start and end tokens have the ids {theirs}, and the model's {own}. {remedy}"
        )
    if {model.source_vocabulary_size, model.target_vocabulary_size} != {tokenizer.vocabulary_size}:
        raise ValueError(
            f"The tokenizer has {tokenizer.vocabulary_size} tokens, and the model "
            f"{model.source_vocabulary_size} for sources and {model.target_vocabulary_size} for targets. "
            + remedy
        )
    if model._tokenizer_fingerprint not in (None, fingerprint(tokenizer)):
        raise ValueError(f"The model was made for a tokenizer of this size with other tokens. {remedy}")


def in_order(name: str, texts: Any) -> list[str]:
    if isinstance(texts, Set):
        raise TypeError(f"`{name}` must be a list of strings. Received a set, which has no order.")
    return strings(name, texts)


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Each text's ids, without special tokens. The name of one in a text is treated as text."""
    tokenizer._warn_of(texts)
    parts = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
    return [ids for part in parts for ids in tokenizer._cutter.ids(part)]


def labels(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Each token's text. One that holds only some of a character's bytes shares the text of the next."""
    found: list[str] = []
    for stop in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[len(found) : stop])
        if stop == len(ids) or not text.endswith("\N{REPLACEMENT CHARACTER}"):
            found += [text] * (stop - len(found))
    return found


def translate(
    model: Any,
    texts: list[str],
    tokenizer: Tokenizer,
    prefixes: list[str],
    max_length: int | None,
    batch_size: int | None,
    verbose: bool,
    options: Config,
) -> list[Any]:
    """`Seq2Seq.translate` for a list of texts."""
    if options.pop("return_details", False):
        raise ValueError("`translate` returns strings. For scores, call `generate` on the texts' ids.")
    # Every batch needs the bans, and a generator of them would serve only the first.
    options = {name: list(each) if isinstance(each, Iterator) else each for name, each in options.items()}
    sources = encode(tokenizer, texts)
    # A space belongs to the token after it, so a prefix that ended in one would bar every whole word.
    forced = encode(tokenizer, [prefix.rstrip(" ") for prefix in prefixes])
    rooms = {}
    for index, (text, ids, prefix) in enumerate(zip(texts, sources, forced, strict=True)):
        _check_lengths(index, len(ids), len(prefix), max_length)
        if text.strip():
            rooms[index] = model._room_for(len(ids), len(prefix))
    order = sorted(rooms, key=lambda index: (rooms[index], len(sources[index])))
    seed, n_best = options.get("seed"), options.get("n_best")

    outputs = [[""] * _checks.count("n_best", 1 if n_best is None else n_best) for _ in texts]
    cut: dict[int, int] = {}
    progress, done = keras.utils.Progbar(len(order), unit_name="text"), 0
    for part, size in _parts(order, rooms, batch_size, is_seeded=seed is not None):
        limit = rooms[part[0]] if max_length is None else max_length
        if seed is not None:  # with one seed, every part would draw the same numbers
            options["seed"] = _checks.count("seed", seed, minimum=0) + (done << 32)
        if any(forced):
            options["prefix"] = [forced[index] for index in part]
        found = model.generate(
            [sources[index] for index in part],
            max_length=limit,
            batch_size=size,
            return_details=True,
            **options,
        )
        for index, rows in zip(part, found.token_ids.reshape(len(part), -1, limit), strict=True):
            rows = rows[rows[:, 0] != 0]  # fewer than `n_best` outputs may be possible
            outputs[index] = [_decode(tokenizer, row) for row in rows]
            if not (rows == model.end_token_id).any(axis=1).all():
                cut[index] = int(np.count_nonzero(rows, axis=1).max())
        done += len(part)
        if verbose:
            progress.update(done)
    if cut:
        length = cut[min(cut)]
        is_widest = length == getattr(model, "max_target_length", None)
        remedy = "Train with a higher `max_target_length`" if is_widest else "Raise `max_length`"
        warnings.warn(
            f"{len(cut)} of {len(texts)} translations were cut off before their end token. They belong to "
            f"the texts {brief(sorted(cut))}, and the first was cut at {length} tokens. {remedy}, unless "
            "the model is repeating itself, which is a sign of too little training.",
            stacklevel=3,
        )
    return outputs if n_best is not None else ["".join(best) for best in outputs]


def _check_lengths(index: int, source: int, prefix: int, max_length: int | None) -> None:
    if source > MAX_SOURCE:
        raise ValueError(
            f"Text {index} has {source:,} tokens, which is over the limit of {MAX_SOURCE:,}. Split it into "
            "sentences."
        )
    if max_length is not None and prefix > max_length:
        raise ValueError(
            f"The prefix of text {index} has {prefix} tokens, but `max_length` is {max_length}. Increase it."
        )


def _parts(
    order: list[int], rooms: dict[int, int], batch_size: int | None, is_seeded: bool
) -> Iterator[tuple[list[int], int]]:
    """The texts for each call of `generate`, and its batch size.

    The texts of a call have the same default limit on length, so that none gets its limit from another. With
    a seed, the calls do not depend on the batch size, so the samples do not either.
    """
    for room, members in itertools.groupby(order, rooms.__getitem__):
        group = list(members)
        size = max(_BATCH_TOKENS // room, 1) if batch_size is None else batch_size
        step = _SEEDED_TOGETHER if is_seeded else size
        for start in range(0, len(group), step):
            yield group[start : start + step], size


def _decode(tokenizer: Tokenizer, ids: np.ndarray) -> str:
    """Of the special tokens only `[UNK]` shows, since it stands for a word."""
    hidden = [index for index in tokenizer.special_token_ids if index != tokenizer.unk_token_id]
    return tokenizer.decode(ids[~np.isin(ids, hidden)])
