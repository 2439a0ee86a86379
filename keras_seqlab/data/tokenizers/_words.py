"""The characters and the word of each token, found from the text, where the tokens do not show them.

A word ends at white space. Each punctuation mark is a word, and so is each token in a script without spaces.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from keras_seqlab.data.tokenizers import _scripts

_LETTER, _MARK, _SPACE, _APART, _JOINER = range(5)
_KINDS = {"mark": _MARK, "space": _SPACE, "punctuation": _APART, "unspaced": _APART}


class Flat(NamedTuple):
    """The tokens of several texts, end to end. Text `i` has those from `edges[i]` to `edges[i + 1]`."""

    ids: np.ndarray
    offsets: np.ndarray
    starts_word: np.ndarray
    edges: np.ndarray


def locate(
    texts: Sequence[str], ids: np.ndarray, offsets: np.ndarray, owners: np.ndarray, marker_id: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each token's offsets without white space, and whether it starts a word.

    A token of white space alone gets empty offsets. If it is the marker that stands for the space before a
    word, it starts that word. Otherwise it ends the word before.

    Args:
        texts: The texts, in the order of their tokens.
        ids, offsets, owners: For each token, its id, its place in its text, and the index of that text.
        marker_id: The id of the token that is one space.
    """
    bases = np.cumsum([1, *(len(text) + 1 for text in texts)])[owners]
    kinds = _kinds("\n".join(["", *texts, ""]))
    raw_starts, raw_stops = offsets.T + bases
    solid = np.r_[0, np.flatnonzero(kinds != _SPACE), len(kinds)]
    starts, stops = solid[solid.searchsorted(raw_starts)], solid[solid.searchsorted(raw_stops) - 1] + 1
    is_marker = ids == marker_id
    shown = np.flatnonzero((starts < stops) & ~is_marker)
    first, stop = starts[shown], stops[shown]

    # `tokenizers` leaves out the marks that it composes with a letter.
    unmarked = np.flatnonzero(kinds != _MARK)
    following = np.r_[first[1:], len(kinds)][: len(first)]
    stop = np.clip(following, stop, unmarked[unmarked.searchsorted(stop)])

    before = np.r_[0, stop[:-1]][: len(stop)]
    spaces = np.r_[0, np.cumsum(kinds == _SPACE)]
    left, right = kinds[unmarked[np.maximum(unmarked.searchsorted(before) - 1, 0)]], kinds[first]
    is_bound = (right == _MARK) | (right == _JOINER) | (left == _JOINER)
    opens = (spaces[first] > spaces[before]) | (((left == _APART) | (right == _APART)) & ~is_bound)
    starts_word = np.zeros(len(ids), bool)
    starts_word[shown] = opens & (first >= before)  # or else it goes on with the bytes of a character

    # A marker that the tokenizer put before a word has the offsets of the word's first character.
    is_prefix = is_marker & (starts < stops)
    found = np.where(is_prefix, starts, raw_stops)[:, None].repeat(2, axis=1)
    found[shown] = np.c_[first, stop]

    opens_text = np.diff(owners, prepend=-1) != 0
    leads = np.flatnonzero(
        (is_marker[:-1] & starts_word[1:] & ~opens_text[1:]) & (kinds[raw_starts[1:]] != _SPACE)
    )
    starts_word[leads], starts_word[leads + 1] = True, False
    # White space at the start of a text has no word before it, and joins the first.
    words = np.flatnonzero(starts_word)
    starts_word[words[np.diff(owners[words], prepend=-1) != 0]] = False
    return found - bases[:, None], starts_word | opens_text


def _kinds(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
    table = np.zeros(int(codes.max()) + 1, np.uint8)
    for character in set(text):
        table[ord(character)] = (
            _JOINER if character == "\u200d" else _KINDS.get(_scripts.kind(character), _LETTER)
        )
    return table[codes]


def flatten(encodings: Sequence[tokenizers.Encoding], field: str) -> np.ndarray:
    """The `ids` or `word_ids` of all encodings end to end, or their `offsets` as `(tokens, 2)`."""
    values = itertools.chain.from_iterable(getattr(found, field) for found in encodings)
    if field == "offsets":
        return np.fromiter(itertools.chain.from_iterable(values), np.int32).reshape(-1, 2)
    return np.fromiter(values, np.int32)
