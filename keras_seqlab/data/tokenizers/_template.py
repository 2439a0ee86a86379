"""Where the special tokens stand in a sequence of one text or two, and the segment of each position."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers
from tokenizers import models, processors

Batch = dict[str, np.ndarray]
Segment = Sequence[int] | np.ndarray  # the tokens of one text, of which a sequence holds one or two


class Slot(NamedTuple):
    token_id: int | None  # None where a text goes
    segment_id: int


class Template(NamedTuple):
    single: tuple[Slot, ...]
    pair: tuple[Slot, ...]

    def slots(self, texts: int) -> tuple[Slot, ...]:
        return self.single if texts == 1 else self.pair

    @property
    def token_ids(self) -> set[int]:
        return {slot.token_id for slot in self.single + self.pair if slot.token_id is not None}

    def without_segments(self) -> "Template":
        return Template(*(tuple(slot._replace(segment_id=0) for slot in row) for row in self))


def of_bert(cls_id: int, sep_id: int) -> Template:
    """`[CLS] text [SEP] pair [SEP]`, with the pair as the second segment."""
    single = Slot(cls_id, 0), Slot(None, 0), Slot(sep_id, 0)
    return Template(single, (*single, Slot(None, 1), Slot(sep_id, 1)))


def of_roberta(cls_id: int, sep_id: int) -> Template:
    """`<s> text </s> </s> pair </s>`, all one segment."""
    single = Slot(cls_id, 0), Slot(None, 0), Slot(sep_id, 0)
    return Template(single, (*single, Slot(sep_id, 0), *single[1:]))


def read(pipeline: tokenizers.Tokenizer) -> Template:
    """What the pipeline's post-processor, of whatever kind, does with texts of one token."""
    probe = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    probe.post_processor = pipeline.post_processor
    rows = []
    for texts in ["a"], ["a", "b"]:
        row = probe.encode(*texts)
        slots = [
            Slot(index if is_special else None, segment_id)
            for index, segment_id, is_special in zip(
                row.ids, row.type_ids, row.special_tokens_mask, strict=True
            )
        ]
        if [token for token, slot in zip(row.tokens, slots, strict=True) if slot.token_id is None] != texts:
            raise ValueError(
                "This tokenizer's post-processor drops, repeats or swaps the input texts, which is not "
                "supported. Give it a template with $A, and for pairs $A and then $B."
            )
        rows.append(tuple(slots))
    return Template(*rows)


def write(template: Template, pipeline: tokenizers.Tokenizer) -> None:
    """Gives the pipeline this template. A post-processor that has it stays, for the sake of its offsets."""
    if read(pipeline) == template:
        return
    # The names stand for the tokens, whose own spelling may hold the notation's colon or dollar sign.
    tokens = [
        {"id": f"token{index}", "ids": [index], "tokens": [pipeline.id_to_token(index)]}
        for index in sorted(template.token_ids)
    ]

    def spell(slots: tuple[Slot, ...]) -> list[str]:
        texts = iter(("$A", "$B"))
        return [f"{next(texts) if index is None else f'token{index}'}:{segment}" for index, segment in slots]

    pipeline.post_processor = processors.TemplateProcessing(*map(spell, template), special_tokens=tokens)


def lay_out(
    template: Template, rows: Sequence[Sequence[Segment]], length: int, padding: int, fill: int | None
) -> Batch:
    """Arrays of shape `(rows, length)`. A `fill` stands in for every special token."""
    token_ids = np.full((len(rows), length), padding, np.int32)
    segment_ids = np.zeros((len(rows), length), np.int32)
    padding_mask = np.zeros((len(rows), length), bool)
    for index, row in enumerate(rows):
        start, texts = 0, iter(row)
        for token_id, segment_id in template.slots(len(row)):
            if token_id is None:
                text = next(texts)
                stop = start + len(text)
                token_ids[index, start:stop] = text
            else:
                stop = start + 1
                token_ids[index, start] = token_id if fill is None else fill
            if segment_id:
                segment_ids[index, start:stop] = segment_id
            start = stop
        padding_mask[index, :start] = True
    return {"token_ids": token_ids, "segment_ids": segment_ids, "padding_mask": padding_mask}
