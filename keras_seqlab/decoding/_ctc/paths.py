"""The alignments of known labels with the frames.

An alignment walks through *states*: a blank, the first label, a blank, the second label, and so on to a last
blank. From one frame to the next it stays, moves on, or skips a blank between two different labels.
"""

from collections.abc import Sequence

import numpy as np

_BLOCK = 1024  # frames whose scores are in memory at once
_REACH = np.array([-256, 256])  # states by which an alignment may trail or lead the search that found it


class ImpossibleError(ValueError):
    """Every alignment has probability 0."""


def states_of(labels: Sequence[int] | np.ndarray) -> np.ndarray:
    """The column of the frames that each state reads."""
    states = np.zeros(2 * len(labels) + 1, int)
    states[1::2] = labels
    return states


def best_spans(frames: np.ndarray, states: np.ndarray, found_at: Sequence[int] | None = None) -> np.ndarray:
    """Each label's start and stop in the best alignment, (labels, 2).

    The time grows with the frames times the labels. It is linear with `found_at`, the frame at which a search
    first reached each label, since states far from there are then passed over.
    """
    if len(states) == 1:
        return np.zeros((0, 2), int)
    skips = _skips(states)

    # Forward, only the scores at the start of each block are kept. Backward, each block is computed again.
    blocks, low, scores = [], 0, np.zeros(1)
    for begin in range(0, len(frames), _BLOCK):
        end, first, last = min(begin + _BLOCK, len(frames)), 0, len(states)
        if found_at is not None:
            first, last = np.clip(2 * np.searchsorted(found_at, [begin, end]) + _REACH, 0, len(states))
        low, scores = first, _window(scores, low, first, last)
        blocks.append((begin, end, low, scores))
        for frame in frames[begin:end]:
            scores = _step(scores, frame[states[first:last]], skips[first:last])
    endings = _window(scores, low, len(states) - 2, len(states))
    if not blocks or endings.max() == -np.inf:
        if found_at is None:
            raise ImpossibleError
        return best_spans(frames, states)

    path, state = np.empty(len(frames), int), len(states) - 2 + int(endings.argmax())
    for begin, end, low, scores in reversed(blocks):
        first, last = max(low, state - 2 * (end - begin)), state + 1
        table = [_window(scores, low, first, last)]
        for frame in frames[begin : end - 1]:
            table.append(_step(table[-1], frame[states[first:last]], skips[first:last]))
        for time in range(end - 1, begin - 1, -1):
            path[time], place = state, state - first
            sources = table[time - begin][max(0, place - (1 if skips[state] else 2)) : place + 1]
            state -= int(sources[::-1].argmax())
    label_states = np.arange(1, len(states), 2)
    return np.stack([np.searchsorted(path, label_states, side) for side in ("left", "right")], axis=1)


def log_probability(frames: np.ndarray, states: np.ndarray) -> float:
    """The sum over all alignments."""
    scores, skips = _window(np.zeros(1), 0, 0, len(states)), _skips(states)
    for frame in frames:
        scores = _step(scores, frame[states], skips, np.logaddexp)
    return float(np.logaddexp.reduce(scores[-2:]))


def _skips(states: np.ndarray) -> np.ndarray:
    """0 for a state that can be reached from two states back, and minus infinity for the others."""
    skips = np.full(len(states), -np.inf)
    skips[3::2][states[3::2] != states[1:-2:2]] = 0
    return skips


def _step(
    scores: np.ndarray, emitted: np.ndarray, skips: np.ndarray, join: np.ufunc = np.maximum
) -> np.ndarray:
    joined = scores.copy()
    join(joined[1:], scores[:-1], out=joined[1:])
    join(joined[2:], scores[:-2] + skips[2:], out=joined[2:])
    return joined + emitted


def _window(scores: np.ndarray, low: int, first: int, last: int) -> np.ndarray:
    """The scores of the states from `first` to `last`, given those from `low` on."""
    shared = scores[first - low : max(0, last - low)]
    return np.concatenate([shared, np.full(last - first - len(shared), -np.inf)])
