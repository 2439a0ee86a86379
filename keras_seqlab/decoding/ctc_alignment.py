"""Forced alignment: where a CTC model finds the labels of a known transcript."""

import reprlib
from typing import Any, NamedTuple

import numpy as np

from keras_seqlab import _blank, _host
from keras_seqlab.decoding._ctc import paths
from keras_seqlab.decoding._ctc.frames import log_probabilities

_MOST_PAIRS = 20_000_000_000  # of a frame and a label; about 80 minutes of speech in letters


class LabelSpan(NamedTuple):
    """The frames of one label. The non-padding frames of the logits are counted from 0.

    Attributes:
        start: Its first frame.
        stop: One past its last frame.
        probability: The mean of its probability over those frames.
    """

    start: int
    stop: int
    probability: float


def ctc_align(
    logits: Any, label_ids: Any, mask: Any = None, *, from_logits: bool | None = None, blank_index: int = 0
) -> list[list[LabelSpan]]:
    """The frames of each label in the most probable alignment that spells `label_ids`.

    Viterbi's algorithm finds the exact maximum of `∏ p(path[t] | frame t)` over those alignments. Its time
    grows with the number of frames times the number of labels. That product may be at most 20,000,000,000.

    Args:
        logits: (batch, frames, classes), or a list of unpadded sequences.
        label_ids: The transcripts: (batch, labels), padded as for `ksl.losses.CTC`, or a list of lists.
        mask: (batch, frames), false at padding. By default, the mask that comes with a tensor.
        from_logits, blank_index: As for `ksl.losses.CTC`.

    Returns:
        For each sequence, a `LabelSpan` for each of its labels.

    Example:
        >>> logits = 9 * np.eye(3)[[[0, 1, 1, 0, 2]]]
        >>> [(span.start, span.stop) for span in ksl.decoding.ctc_align(logits, [[1, 2]])[0]]
        [(1, 3), (4, 5)]
    """
    rows, transcripts = (
        list(log_probabilities(logits, mask, from_logits, blank_index)),
        _transcripts(label_ids),
    )
    if len(transcripts) != len(rows):
        raise ValueError(
            f"`label_ids` has {len(transcripts)} transcripts for {len(rows)} sequences. Give one for each."
        )
    results = []
    for index, ((frames, ids), transcript) in enumerate(zip(rows, transcripts, strict=True)):
        labels = np.array(_blank.unpadded(transcript, blank_index, len(ids)), int)
        _check(index, labels, *frames.shape)
        columns = np.argsort(ids)[labels]
        try:
            spans = paths.best_spans(frames, paths.states_of(columns)).tolist()
        except paths.ImpossibleError:
            raise ValueError(
                f"Sequence {index} of `logits` gives every alignment of its labels the probability 0. Check "
                "the transcript, or pass the logits in place of their softmax, which rounds to 0."
            ) from None
        results.append(
            [
                LabelSpan(start, stop, float(np.exp(frames[start:stop, column]).mean()))
                for (start, stop), column in zip(spans, columns, strict=True)
            ]
        )
    return results


def _transcripts(label_ids: Any) -> list[list[int]]:
    given = _host.fetch(label_ids)
    if np.iterable(given) and not _host.is_sparse(label_ids):
        rows = [np.ma.asarray(_host.fetch(row)) for row in given]
        if all(
            row.ndim == 1 and row.dtype.kind in "iuf" and not (row.compressed() % 1).any() for row in rows
        ):
            return [row.compressed().astype(int).tolist() for row in rows]
    raise TypeError(
        "`label_ids` must hold a list of ids for each sequence, as in "
        f"`[[labels.index(character) for character in text]]`. Received: {reprlib.repr(label_ids)}."
    )


def _check(index: int, labels: np.ndarray, num_frames: int, num_classes: int) -> None:
    if labels.max(initial=0) >= num_classes:
        raise ValueError(
            f"Transcript {index} holds the id {labels.max()}, but there are {num_classes} classes. "
            + _blank.REMEDY
        )
    if (needed := len(labels) + (labels[1:] == labels[:-1]).sum()) > num_frames:
        raise ValueError(
            f"Transcript {index} needs {needed} frames, one for each label and one between equal "
            f"neighbours, but its logits have {num_frames}. Check that they belong together."
        )
    if len(labels) * num_frames > _MOST_PAIRS:
        raise ValueError(
            f"Sequence {index} has {num_frames:,} frames and {len(labels):,} labels, whose product is over "
            f"the limit of {_MOST_PAIRS:,}. Align it in parts."
        )
