"""The options that shape a pretraining batch, and the sizes that follow from them."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_seqlab import _limits
from keras_seqlab.data import _checks
from keras_seqlab.data.tokenizers.base import Tokenizer

_LEAST_TEXT = 2  # tokens in a sequence
SHORT_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class Options:
    sequence_length: int
    batch_size: int
    seed: int
    next_sentence: bool
    mask_rate: float
    max_predictions: int | None
    whole_words: bool
    short_sequence_rate: float
    packed: bool
    fixed_masks: bool
    short_first: int
    tokenizer: dataclasses.InitVar[Tokenizer]

    def __post_init__(self, tokenizer: Tokenizer) -> None:
        if self.next_sentence:
            tokenizer._cls_position()  # which raises if there is no [CLS] token to predict it from
        special = tokenizer._num_special(2 if self.next_sentence else 1)
        _checks.count("sequence_length", self.sequence_length, minimum=special + _LEAST_TEXT)
        _checks.count("batch_size", self.batch_size, minimum=1)
        _limits.check_batch(batch_size=self.batch_size, sequence_length=self.sequence_length)
        _checks.count("seed", self.seed, minimum=0)
        _checks.probability("mask_rate", self.mask_rate, strict=True)
        _checks.probability("short_sequence_rate", self.short_sequence_rate)
        if self.max_predictions is not None:
            _checks.count("max_predictions", self.max_predictions, minimum=1)
            _limits.check_batch(batch_size=self.batch_size, max_predictions=self.max_predictions)
        _checks.count("short_first", self.short_first, minimum=0)
        for name in ("next_sentence", "whole_words", "packed", "fixed_masks"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"`{name}` must be True or False here. Received: {getattr(self, name)!r}.")

    @property
    def slots(self) -> int:
        return self.max_predictions or math.ceil(self.mask_rate * self.sequence_length)

    @property
    def short_per_row(self) -> int:
        return self.sequence_length // SHORT_LENGTH

    def shortened(self, tokenizer: Tokenizer) -> "Options":
        """The options for the short examples of `short_first`, before they are packed."""
        share = self.max_predictions and max(1, self.max_predictions // self.short_per_row)
        return dataclasses.replace(
            self,
            sequence_length=SHORT_LENGTH,
            batch_size=self.batch_size * self.short_per_row,
            max_predictions=share,
            packed=False,
            short_first=0,
            tokenizer=tokenizer,
        )

    def predictions(self, lengths: np.ndarray) -> np.ndarray:
        """How many tokens to predict in examples of these lengths, special tokens included."""
        return np.clip(np.round(self.mask_rate * lengths), 1, self.slots).astype(int)


def refuse_unknown(given: dict[str, Any], *other_names: str) -> None:
    names = [*(field.name for field in dataclasses.fields(Options)), *other_names]
    if unknown := sorted(given.keys() - names):
        raise TypeError(f"Unknown options {unknown}. Choose from {names}.")
