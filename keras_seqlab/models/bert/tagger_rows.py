"""Turns sentences into a tagger's input sequences (`Row`s), several for a long one, and back into words."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_seqlab.data import Pieces
from keras_seqlab.data._checks import brief
from keras_seqlab.data.tokenizers.base import Tokenizer
from keras_seqlab.models.bert import rows

# What a row says of the rest of its sentence: the first tokens of the words that it holds but does not tag,
# and its own first and last word if the sentence goes on beyond them.
NEIGHBOUR_KEYS = ("context_mask", "cut_before", "cut_after")


@dataclasses.dataclass(frozen=True)
class Windows:
    """The rows of all sentences in order, and for each row its sentence and the words that it tags."""

    inputs: list[rows.Row]
    sentences: list[int]
    words: list[slice]

    def spread(self, values: list, dtype: str) -> list[np.ndarray]:
        """For each row, its words' values at their first subword tokens."""
        found = [np.zeros(len(row["word_mask"]), dtype) for row in self.inputs]
        for spread, row, sentence, words in zip(found, self.inputs, self.sentences, self.words, strict=True):
            spread[row["word_mask"]] = values[sentence][words]
        return found

    def one_a_row(self, weights: list[np.ndarray]) -> list[float]:
        """For each row, the weight that the words of its sentence share."""
        for index, own in enumerate(weights):
            if (own != own[:1]).any():
                raise ValueError(
                    f"`sample_weight[{index}]` differs from word to word, but a CRF scores the tags of a "
                    "sentence together. Give one number for each sentence, or make the tagger without `crf`."
                )
        return [float(weights[index][:1].sum()) for index in self.sentences]

    def rows_of_sentences(self) -> list[range]:
        starts = np.flatnonzero(np.diff(self.sentences, prepend=-1))
        return [range(*ends) for ends in itertools.pairwise([*starts, len(self.sentences)])]

    def by_sentence(self, outputs: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, list]]:
        """From rows and their outputs in any order, each sentence's outputs as soon as all are there."""
        groups, waiting = self.rows_of_sentences(), {}
        for row, output in outputs:
            waiting[row], sentence = output, self.sentences[row]
            if all(other in waiting for other in reversed(groups[sentence])):
                yield sentence, [waiting.pop(other) for other in groups[sentence]]


def windows(
    texts: list[Pieces], tokenizer: Tokenizer, limit: int, overlap: int | None, with_neighbours: bool
) -> Windows:
    """`with_neighbours` adds the `NEIGHBOUR_KEYS` to every row, if any sentence takes several."""
    found, room = Windows([], [], []), limit - tokenizer._num_special(1)
    with_neighbours = with_neighbours and any(len(pieces) > room for pieces in texts)
    for index, pieces in enumerate(texts):
        firsts = pieces.first_pieces
        for window in rows.windows(len(pieces), room, overlap):
            bounds = (window.start, window.own.start, window.own.stop, window.stop)
            first, start, stop, last = np.searchsorted(firsts, bounds)
            own = firsts[start:stop]
            marked = {"word_mask": own}
            if with_neighbours:
                marked["context_mask"] = np.concatenate([firsts[first:start], firsts[stop:last]])
                marked["cut_before"] = own[:1] if start > 0 else own[:0]
                marked["cut_after"] = own[-1:] if stop < len(firsts) else own[:0]
            row = tokenizer._row(pieces.token_ids[window.start : window.stop])
            for key, places in marked.items():
                row[key] = np.zeros_like(row["padding_mask"])
                row[key][tokenizer._start() + places - window.start] = True
            found.inputs.append(row)
            found.sentences.append(index)
            found.words.append(slice(start, stop))
    return found


def word_weights(given: Any, texts: list[Pieces]) -> list[np.ndarray]:
    """A `sample_weight` as one number for each word."""
    weights = [np.asarray(weight) for weight in rows.in_order("sample_weight", given)]
    rows.same_count(sentences=texts, sample_weight=weights)
    for index, weight in enumerate(weights):
        count = len(texts[index].first_pieces)
        if weight.dtype.kind not in "biuf" or weight.shape not in ((), (count,)):
            raise ValueError(
                f"`sample_weight[{index}]` must be a number, or one for each of the sentence's {count} "
                f"words. Received: {brief(weight.tolist())}."
            )
        weights[index] = np.broadcast_to(weight, count)
    return weights


def with_words(pieces: Pieces, kept: list[int]) -> Pieces:
    """The same pieces, where each word that is not `kept` has become a part of the one before."""
    word_ids = np.searchsorted(kept, pieces.word_ids, side="right") - 1
    return dataclasses.replace(pieces, word_ids=word_ids.astype("int32"))
