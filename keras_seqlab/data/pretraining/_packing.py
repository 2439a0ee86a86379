"""Packing several examples into one sequence, which is one row of the batch's arrays."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from keras_seqlab.data.pretraining._masking import into_slots
from keras_seqlab.data.text._cache import ArrayWriter, Entry
from keras_seqlab.data.tokenizers._template import Batch
from keras_seqlab.data.tokenizers.base import Tokenizer

_OPEN_ROWS = 32  # more would pack under a percent tighter


class Size(NamedTuple):
    tokens: int
    predictions: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """Row `r` holds the examples `members[edges[r] : edges[r + 1]]`."""

    members: np.ndarray
    edges: np.ndarray
    most_examples: int

    def examples_in(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The examples of these rows, in order, and how many each row holds."""
        groups = [self.members[self.edges[row] : self.edges[row + 1]] for row in rows.tolist()]
        return np.concatenate(groups), np.array([len(group) for group in groups])


@dataclasses.dataclass(order=True)
class _OpenRow:
    free_tokens: int
    free_predictions: int
    members: list[int] = dataclasses.field(default_factory=list, compare=False)


def plan(examples: Iterable[tuple[int, Size]], capacity: Size, entry: Entry) -> Plan:
    """Puts each numbered example into the fullest row that has room. Few rows are open, to bound memory."""

    def write(members: ArrayWriter, edges: ArrayWriter, most_examples: ArrayWriter) -> None:
        open_rows: list[_OpenRow] = []
        most = 0

        def close(row: _OpenRow) -> None:
            members.extend(row.members)
            edges.extend(members.size)

        edges.extend(0)
        for number, (tokens, predictions) in examples:
            roomy = [r for r in open_rows if r.free_tokens >= tokens and r.free_predictions >= predictions]
            if not roomy:
                if len(open_rows) == _OPEN_ROWS:
                    close(open_rows.pop(open_rows.index(min(open_rows))))
                roomy = [_OpenRow(*capacity)]
                open_rows += roomy
            row = min(roomy)
            row.free_tokens -= tokens
            row.free_predictions -= predictions
            row.members.append(number)
            most = max(most, len(row.members))
        for row in open_rows:
            close(row)
        most_examples.extend(most)

    arrays = entry.arrays(write, members="<i8", edges="<i8", most_examples="<i8")
    return Plan(arrays["members"], arrays["edges"], int(arrays["most_examples"][0]))


def pack(
    batch: tuple[Batch, Batch, Batch], counts: np.ndarray, row: Size, most_examples: int, tokenizer: Tokenizer
) -> tuple[Batch, Batch, Batch]:
    """Packs an unpacked batch into `len(counts)` rows of one size, with `counts` examples each."""
    x, y, weights = batch
    real, chosen = x["padding_mask"], weights["mlm"] > 0
    row_of = np.arange(len(counts)).repeat(counts)
    first_of_row = (counts.cumsum() - counts)[row_of]
    lengths = real.sum(axis=1)
    starts = lengths.cumsum() - lengths
    starts = (starts - starts[first_of_row]).astype(np.int32)
    example_ids = (np.arange(len(row_of)) - first_of_row).astype(np.int32)

    def join(values: np.ndarray, used: np.ndarray) -> np.ndarray:
        totals = np.bincount(row_of, used.sum(axis=1), len(counts))
        return into_slots(
            np.broadcast_to(values, used.shape)[used], totals, row.tokens if used is real else row.predictions
        )

    padding_mask = join(real, real)
    packed_x = {
        "token_ids": np.where(padding_mask, join(x["token_ids"], real), tokenizer.pad_token_id or 0),
        "segment_ids": join(x["segment_ids"], real),
        "padding_mask": padding_mask,
        "example_ids": join(example_ids[:, None], real),
        "mask_positions": join(x["mask_positions"] + starts[:, None], chosen),
    }
    packed_y, packed_weights = ({"mlm": join(part["mlm"], chosen)} for part in (y, weights))
    if "nsp" in y:
        pooled = starts + tokenizer._cls_position()
        packed_x["cls_positions"], packed_y["nsp"], packed_weights["nsp"] = (
            into_slots(values, counts, most_examples) for values in (pooled, y["nsp"], weights["nsp"])
        )
    return packed_x, packed_y, packed_weights
