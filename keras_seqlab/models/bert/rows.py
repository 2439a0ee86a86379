"""What the methods that take text share. A "row" here is one input sequence, before padding and batching."""

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_seqlab import _backend, _checks, _host, _inference
from keras_seqlab._types import Nested
from keras_seqlab.data import BucketedDataset
from keras_seqlab.data._checks import brief
from keras_seqlab.data.tokenizers.base import Tokenizer, as_list

Row: TypeAlias = dict[str, np.ndarray]  # the model's inputs for one text, without padding
Texts: TypeAlias = str | Iterable[str]

_TEXTS_AT_ONCE = 256  # so that a text that is too long is refused early
_MOST_SPARE_TOKENS = 10_000  # published models round their vocabulary up by far fewer
_SHORTEST_BATCH = 16
_FULL_BATCHES_UP_TO = 512  # tokens. Of longer rows, fewer run together.
_SHARED_ROW = 64  # tokens. In a longer one, attention would cost more than the padding that is saved.


@dataclasses.dataclass(frozen=True)
class Window:
    """The tokens `start:stop` of a text. Those in `own` have more context here than in any other window."""

    start: int
    stop: int
    own: range


def check_tokenizer(tokenizer: Any, vocabulary_size: int) -> None:
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(
            f"`tokenizer` must be a `ksl.data.Tokenizer`. Received a {type(tokenizer).__name__}. "
            "Load it with `Tokenizer.from_pretrained`, and pass it after the texts."
        )
    if tokenizer.vocabulary_size > vocabulary_size:
        raise ValueError(
            f"The tokenizer has {tokenizer.vocabulary_size} tokens, and the model only {vocabulary_size}. "
            "Use the tokenizer that this model was made for. After `add_tokens`, continue with "
            "`model = model.with_vocabulary(tokenizer)`."
        )
    if vocabulary_size > tokenizer.vocabulary_size + _MOST_SPARE_TOKENS:
        warnings.warn(
            f"The tokenizer has {tokenizer.vocabulary_size} tokens and the model {vocabulary_size}, so it is "
            "likely another model's. Load the tokenizer from the same checkpoint as the model.",
            stacklevel=4,
        )


def row_limit(encoder: Any, tokenizer: Any, max_length: int | None, *, segments: int = 1) -> int:
    """The most tokens in a row, once it is clear that the tokenizer and such rows suit the encoder."""
    check_tokenizer(tokenizer, encoder.vocabulary_size)
    if 0 < encoder.num_segments < tokenizer._num_segments(segments):  # one with none ignores segment ids
        raise ValueError("This model has one segment embedding, so it cannot read pairs of texts.")
    _warn_of_another_tokenizer(encoder, tokenizer, segments)
    limit, least = encoder.max_sequence_length, tokenizer._num_special(segments) + 1
    if max_length is not None and _checks.count("max_length", max_length, minimum=least) > limit:
        raise ValueError(f"`max_length` is {max_length}, but the model has {limit} positions. Lower it.")
    return max_length or limit


def _warn_of_another_tokenizer(encoder: Any, tokenizer: Tokenizer, segments: int) -> None:
    own, theirs = encoder._variant.pad_token_id, tokenizer.pad_token_id
    # Some published BERTs have another model's tokenizer, and kept BERT's id in their config.json.
    if None not in (own, theirs) and own != theirs and encoder._variant.architecture != "bert":
        warnings.warn(
            f"The tokenizer pads with token {theirs} and the model with {own}, so it is likely another "
            "model's. Load the tokenizer from the same checkpoint as the model.",
            stacklevel=4,
        )
    is_berts = tokenizer._pipeline.token_to_id("[CLS]") is not None
    if is_berts and tokenizer._num_segments(segments) < segments <= encoder.num_segments:
        warnings.warn(
            "This model can tell the two texts of a pair apart by their segment ids, but its tokenizer's "
            "files ask for none. If it was trained with them, use `WordPieceTokenizer.from_pretrained`.",
            stacklevel=4,
        )


def in_order(name: str, entries: Any) -> list:
    """One entry for each example. A dictionary would yield its keys, and a set has no order."""
    if isinstance(entries, Mapping | Set) or not isinstance(entries, Iterable):
        raise TypeError(
            f"`{name}` must be a list with an entry for each example. Received: {brief(entries)}."
        )
    return list(_host.fetch(entries))


def same_count(**lists: Sequence) -> None:
    counts = {name: len(entries) for name, entries in lists.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"These need one entry for each example, but their lengths differ: {counts}.")


def whole_texts(
    tokenizer: Tokenizer, texts: Texts, pairs: Texts | None, limit: int, truncate: bool | None
) -> list[Row]:
    """One row a text. `truncate` is None where cutting is not on offer."""
    first, second = as_list("texts", texts), None if pairs is None else as_list("pairs", pairs)
    if second is not None:
        same_count(texts=first, pairs=second)
    found: list[Row] = []
    for start in range(0, len(first), _TEXTS_AT_ONCE):
        part = slice(start, start + _TEXTS_AT_ONCE)
        for index, row in enumerate(tokenizer._encode(first[part], second and second[part], limit), start):
            if not tokenizer._length(row):
                raise ValueError(f"Text {index} is empty, and this tokenizer adds no special token. Drop it.")
            if tokenizer._length(row) > limit and not truncate:
                cut = "" if truncate is None else ", or pass `truncate=True` to drop its end"
                raise ValueError(
                    f"Text {index} takes {tokenizer._count(row, limit)}, but the limit is {limit}. "
                    f"Split it{cut}."
                )
            found.append(tokenizer._row(*tokenizer._shorten(row, limit)))
    return found


def windows(length: int, room: int, overlap: int | None) -> list[Window]:
    """Covers `length` tokens with full windows of `room`, of which neighbours share `overlap` or more."""
    shared = min(128, room // 2) if overlap is None else _checks.count("overlap", overlap, minimum=0)
    if length <= room:
        return [Window(0, length, range(length))]
    if shared >= room:
        raise ValueError(
            f"`overlap` is {shared}, but a window holds {room} tokens. Lower it, or raise `max_length`."
        )
    starts = [*range(0, length - room, room - shared), length - room]
    borders = [0, *((left + room + right) // 2 for left, right in itertools.pairwise(starts)), length]
    return [Window(start, start + room, range(*borders[k : k + 2])) for k, start in enumerate(starts)]


def dataset(rows: list[Row], targets: Any, **options: Any) -> BucketedDataset:
    if not rows:
        raise ValueError("There are no examples to make a dataset from. Pass at least one.")
    return BucketedDataset({key: [row[key] for row in rows] for key in rows[0]}, targets, **options)


def predict(model: keras.Model, rows: list[Row], batch_size: int, limit: int) -> Iterator[tuple[int, Nested]]:
    """Yields each row's index and its outputs in float32, which may run on into padding.

    Rows of similar length go together, in batches of a few shapes where each shape compiles anew.
    """
    batch_size = _checks.count("batch_size", batch_size)
    order = collections.deque(sorted(range(len(rows)), key=lambda index: -len(rows[index]["token_ids"])))
    while order:
        length = len(rows[order[0]]["token_ids"])
        # Attention's memory grows with the square of the length.
        most = max(1, batch_size * _FULL_BATCHES_UP_TO**2 // max(_FULL_BATCHES_UP_TO, _round_up(length)) ** 2)
        chosen = [order.popleft() for _ in range(min(most, len(order)))]
        height = len(chosen)
        if _backend.COMPILES_EACH_SHAPE or model.jit_compile:
            height = min(most, _round_up(height))
            length = min(limit, _round_up(max(_SHORTEST_BATCH, length)))
        batch = {}
        for key, sample in rows[chosen[0]].items():
            longest = max(len(rows[index][key]) for index in chosen)
            width = _round_up(longest) if key == "mask_positions" else length
            batch[key] = np.zeros((height, width), sample.dtype)
            for place, index in enumerate(chosen):
                batch[key][place, : len(rows[index][key])] = rows[index][key]
        outputs = _inference.outputs(model, batch)
        for place, index in enumerate(chosen):
            yield index, keras.tree.map_structure(lambda y, at=place: y[at].astype("float32"), outputs)


def sequence_outputs(
    encoder: keras.Model, rows: list[Row], batch_size: int, limit: int, share_rows: bool
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each row's index and the encoder's output at its tokens.

    With `share_rows`, short rows are packed. That leaves little padding, and few shapes to compile.
    """
    lengths = [len(row["token_ids"]) for row in rows]
    room = min(limit, _SHARED_ROW) if share_rows else 0
    long = [index for index, length in enumerate(lengths) if length > room]
    for place, outputs in predict(encoder, [rows[index] for index in long], batch_size, limit):
        yield long[place], outputs["sequence_output"][: lengths[long[place]]]

    groups = list(_groups(lengths, room))
    packed = [_packed([rows[index] for index in group]) for group in groups]
    for place, outputs in predict(encoder, packed, batch_size, limit):
        ends = np.cumsum([lengths[index] for index in groups[place]])
        yield from zip(groups[place], np.split(outputs["sequence_output"], ends)[:-1], strict=True)


def _groups(lengths: list[int], room: int) -> Iterator[list[int]]:
    """The indices of the lengths up to `room`, in groups that fill it: always with the longest that fits."""
    waiting = collections.defaultdict(list)
    for index, length in enumerate(lengths):
        waiting[length].append(index)
    while True:
        group, left = [], room
        for length in range(room, 0, -1):
            while waiting[length] and length <= left:
                group.append(waiting[length].pop())
                left -= length
        if not group:
            return
        yield group


def _packed(rows: list[Row]) -> Row:
    example_ids = np.repeat(np.arange(len(rows), dtype="int32"), [len(row["token_ids"]) for row in rows])
    return {key: np.concatenate([row[key] for row in rows]) for key in rows[0]} | {"example_ids": example_ids}


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _round_up(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    power = 1 << (size - 1).bit_length()
    return 3 * power // 4 if size <= 3 * power // 4 else power
