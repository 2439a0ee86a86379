"""Decoding a CTC model's outputs into label ids."""

import dataclasses
from typing import Any

import numpy as np

from keras_seqlab import _checks, _limits
from keras_seqlab.decoding._ctc import paths
from keras_seqlab.decoding._ctc.beam import Beam, check_n_best
from keras_seqlab.decoding._ctc.frames import log_probabilities


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """One decoding of a sequence, from `ctc_greedy` or `ctc_beam_search` with `return_details=True`.

    Attributes:
        label_ids: The label ids, without blanks.
        frames: The frame at which each label starts in the most probable alignment. The non-padding frames of
            the logits are counted from 0.
        log_probability: In greedy decoding, that of the best alignment. In beam search, the sum over all
            alignments of these labels that stayed in the beam.
    """

    label_ids: list[int]
    frames: list[int]
    log_probability: float


def ctc_greedy(
    logits: Any,
    mask: Any = None,
    *,
    from_logits: bool | None = None,
    blank_index: int = 0,
    return_details: bool = False,
) -> list:
    """Takes each frame's best class, merges repeats and drops blanks.

    Args:
        logits: (batch, frames, classes), or a list of unpadded sequences.
        mask: (batch, frames), false at padding. By default, the mask that comes with a tensor.
        from_logits, blank_index: As for `ksl.losses.CTC`.
        return_details: Whether to return a `Hypothesis` for each sequence, instead of a list of label ids.

    Example:
        >>> logits = 9 * np.eye(3)[[[1, 1, 0, 1]]]
        >>> ksl.decoding.ctc_greedy(logits), ksl.decoding.ctc_greedy(logits, return_details=True)[0].frames
        ([[1, 1]], [0, 3])
    """
    results = []
    for row, ids in log_probabilities(logits, mask, from_logits, blank_index):
        path = row.argmax(axis=1)
        frames = np.flatnonzero((path != 0) & (np.diff(path, prepend=0) != 0))
        results.append(Hypothesis(ids[path[frames]].tolist(), frames.tolist(), float(row.max(axis=1).sum())))
    return results if return_details else [result.label_ids for result in results]


def ctc_beam_search(
    logits: Any,
    mask: Any = None,
    *,
    from_logits: bool | None = None,
    blank_index: int = 0,
    num_beams: int = 16,
    n_best: int | None = None,
    return_details: bool = False,
) -> list:
    """Prefix beam search (Hannun et al. 2014), which sums a labelling's probability over its alignments.

    It returns a list of label ids for each sequence. Time and memory are linear in the number of frames. To
    get text, or to use a lexicon or a language model, use `CTCDecoder`.

    Args:
        logits, mask, from_logits, blank_index, return_details: As for `ctc_greedy`.
        num_beams: How many prefixes are kept after each frame.
        n_best: If given, each sequence gets a list of up to this many results, with the best first.

    Example:
        >>> logits = np.log([[[0.6, 0.4], [0.6, 0.4]]])
        >>> ksl.decoding.ctc_beam_search(logits, n_best=2)
        [[[1], []]]
        >>> (best,) = ksl.decoding.ctc_beam_search(logits, return_details=True)
        >>> round(float(np.exp(best.log_probability)), 2)
        0.64
    """
    num_beams = _checks.count("num_beams", num_beams)
    check_n_best(n_best, num_beams)
    results = []
    for row, ids in log_probabilities(logits, mask, from_logits, blank_index):
        _limits.check_batch(num_beams=num_beams, labels=row.shape[1])
        beam, found = Beam(num_beams), list[Any]()
        beam.advance(row)
        for prefix, score in zip(beam.prefixes[: n_best or 1], beam.log_probabilities, strict=False):
            labels, found_at = prefix.unwind()
            if return_details:
                starts = paths.best_spans(row, paths.states_of(labels), found_at)[:, 0]
                found.append(Hypothesis(ids[labels].tolist(), starts.tolist(), score))
            else:
                found.append(ids[labels].tolist())
        results.append(found if n_best else found[0])
    return results
