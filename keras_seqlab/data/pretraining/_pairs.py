"""Cutting documents into spans, and drawing BERT's sentence pairs from the spans.

Positions index a `TokenStore`. The draws work on a whole batch at once: each looks through a window of
`boundaries`, scores every position in it, and takes the best.
"""

from typing import NamedTuple

import numpy as np

from keras_seqlab.data.pretraining._store import DOCUMENT, SENTENCE, WORD, TokenStore
from keras_seqlab.data.text._cache import ArrayWriter

_CANDIDATES = 8  # passages tried for each random B


class Ranges(NamedTuple):
    """A stretch of tokens for each sequence."""

    starts: np.ndarray
    stops: np.ndarray


def cut_spans(store: TokenStore, room: int) -> np.ndarray:
    """Returns `(spans + 1,)` edges that share out every token, at most `room` to a span, within documents."""

    def write(edges: ArrayWriter) -> None:
        for start, stop in store.documents():
            while stop - start > room:
                edges.extend(start)
                start += _span_length(store.boundaries[start : start + room + 1].tobytes(), stop - start)
            edges.extend(start)
        edges.extend(len(store.ids))

    return store.entry.derive("spans", room=room).arrays(write, edges="<i8")["edges"]


def _span_length(boundaries: bytes, remaining: int) -> int:
    """Ends a span with a sentence if that fills half of it, else with a word, else inside a giant word."""
    room = len(boundaries) - 1
    length = boundaries.rfind(SENTENCE, (room + 1) // 2)
    if length < 0:
        # Stop early rather than leave a document's last word or two for a span of their own.
        reach = min(room, remaining - room // 4) + 1
        length = max(boundaries.rfind(unit, 1, reach) for unit in (WORD, SENTENCE))
    return length if length > 0 else room


def shorten(
    store: TokenStore, spans: Ranges, room: int, probability: float, rng: np.random.Generator
) -> Ranges:
    """Ends some spans with the sentence that reaches a random length, so the model meets short inputs."""
    starts, stops = spans
    targets = np.where(rng.random(len(starts)) < probability, rng.integers(2, room + 1, len(starts)), room)
    steps = np.arange(room + 1)
    ends = (_window(store, starts, steps) >= SENTENCE) & (steps >= targets[:, None])
    ends[:, room] = True
    return Ranges(starts, np.minimum(stops, starts + ends.argmax(axis=1)))


def draw_pairs(
    store: TokenStore, spans: Ranges, rooms: np.ndarray, reads_spaces: bool, rng: np.random.Generator
) -> tuple[Ranges, Ranges, np.ndarray]:
    """Splits each span into A and B, and swaps half the Bs for text from other documents.

    The split falls at a random sentence boundary or, in a lone sentence, at a random word boundary. A span of
    one word cannot be split, and gets an empty B. Each pair holds at most its entry of `rooms` tokens.
    `reads_spaces` says that a document's first token lacks the space that a true B starts with.

    Returns:
        A, B, and whether each B is random.
    """
    starts, stops = spans
    steps = np.arange(1, max(2, rooms.max()))
    units = _window(store, starts, steps) * (steps < (stops - starts)[:, None])
    paired = units.any(axis=1)
    splits = np.where(paired, starts + steps[(units + rng.random(units.shape)).argmax(axis=1)], stops)

    is_random = paired & (rng.random(len(starts)) < 0.5)
    second = Ranges(splits.copy(), stops.copy())
    if is_random.any():
        replaced = Ranges(splits[is_random], stops[is_random])
        free = (rooms - (splits - starts))[is_random]
        drawn = _draw_lookalikes(store, replaced, free, reads_spaces, rng)
        second.starts[is_random], second.stops[is_random] = drawn
    return Ranges(starts, splits), second, is_random


def _draw_lookalikes(
    store: TokenStore, true: Ranges, free: np.ndarray, reads_spaces: bool, rng: np.random.Generator
) -> Ranges:
    """Draws from other documents a passage of at most `free` tokens for each true B.

    It starts and ends at the same kinds of boundary as the true B, and is about as long. Otherwise a model
    could tell the label from a missing full stop or a short sequence, without reading.
    """
    rows = np.arange(len(free))
    start_unit, stop_unit = (np.clip(store.boundaries[edge], WORD, SENTENCE)[:, None, None] for edge in true)
    document = store.document_starts.searchsorted(true.starts, side="right")[:, None]
    own_start, own_stop = store.document_starts[document - 1], store.document_starts[document]
    anchors = rng.integers(len(store.ids) - (own_stop - own_start), size=(len(rows), _CANDIDATES))
    anchors += (anchors >= own_start) * (own_stop - own_start)

    # Walking back to the nearest boundary never leaves a document, since its start is every kind of boundary.
    lengths = np.arange(1, free.max() + 1)
    starts = anchors - np.minimum(_window(store, anchors, -np.arange(64)), start_unit).argmax(axis=-1)

    units = _window(store, starts, lengths)
    document_stops = store.document_starts[store.document_starts.searchsorted(starts, side="right")]
    fits = lengths <= np.minimum(free[:, None], document_stops - starts)[..., None]
    likeness = np.minimum(units, stop_unit) + np.minimum(store.boundaries[starts][..., None], start_unit)
    if reads_spaces:
        likeness = likeness * (store.boundaries[starts] != DOCUMENT)[..., None]
    misfit = np.abs(lengths - (true.stops - true.starts)[:, None, None])
    scores = np.where(fits, likeness - misfit / (len(lengths) + 1), -1)
    candidate, length = np.divmod(scores.reshape(len(rows), -1).argmax(axis=1), len(lengths))
    return Ranges(starts[rows, candidate], starts[rows, candidate] + lengths[length])


def _window(store: TokenStore, positions: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The boundaries at `steps` from each position. Past either end of the store they read as `DOCUMENT`."""
    return store.boundaries.take(positions[..., None] + steps, mode="clip")
