"""Choosing the tokens that BERT predicts, and hiding them."""

import numpy as np


def choose_positions(
    word_starts: np.ndarray, allowed: np.ndarray, counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Takes words in random order, skipping any that would carry a sequence past its count.

    Args:
        word_starts: `(rows, length)`, true where a word starts, as one must in column 0. Where it is true
            throughout, single tokens are chosen.
        allowed: `(rows, length)`, true at the tokens that may be chosen. A word needs all of its own.
        counts: `(rows,)`, how many tokens to choose.

    Returns:
        `(rows, length)`, true at the chosen tokens.
    """
    firsts = np.flatnonzero(word_starts)
    word_sizes = np.diff(firsts, append=word_starts.size)
    sizes = np.zeros(word_starts.shape, np.int64)  # of each open word, at its first token
    sizes.flat[firsts] = word_sizes * np.logical_and.reduceat(allowed.ravel(), firsts)

    order = np.arange(len(sizes))[:, None], rng.random(sizes.shape).argsort(axis=1)
    sizes, left = sizes[order], counts[:, None]
    taken = np.zeros(sizes.shape, bool)
    # Each round takes words up to the first that does not fit. Single tokens need only one round.
    while (sizes := sizes * (~taken & (sizes <= left))).any():
        taken |= (sizes > 0) & (sizes.cumsum(axis=1) <= left)
        left = left - (sizes * taken).sum(axis=1, keepdims=True)

    chosen = np.empty_like(taken)
    chosen[order] = taken
    return chosen.ravel()[firsts].repeat(word_sizes).reshape(chosen.shape)


def corrupt(ids: np.ndarray, mask_id: int, ordinary_ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turns 80% of `ids` into `[MASK]` and 10% into random ordinary tokens, and leaves 10%."""
    draws = rng.random(len(ids))
    random_ids = ordinary_ids[rng.integers(len(ordinary_ids), size=len(ids))]
    return np.where(draws < 0.8, mask_id, np.where(draws < 0.9, random_ids, ids))


def into_slots(values: np.ndarray, counts: np.ndarray, slots: int) -> np.ndarray:
    """Deals `counts[row]` of the flat `values` to each row of a `(rows, slots)` array padded with zeros."""
    array = np.zeros((len(counts), slots), values.dtype)
    array[np.arange(slots) < counts[:, None]] = values
    return array
