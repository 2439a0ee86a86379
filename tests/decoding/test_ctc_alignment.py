import numpy as np
import pytest
from keras import ops
from scipy.special import log_softmax, softmax

from keras_seqlab.decoding import ctc_align, ctc_beam_search
from keras_seqlab.decoding._ctc import paths
from tests.helpers import MASK, assert_close, masked, normal, with_filler
from tests.reference import ctc as reference

LOGITS = normal(*MASK.shape, 3)
TRANSCRIPTS = np.array([[1, 1, 2], [2, 1, 0], [2, 0, 0], [1, 2, 0], [0, 0, 0]])


@pytest.mark.parametrize("block", [1, 2, 1024])
def test_every_transcript_is_aligned_as_enumeration_does(monkeypatch, block):
    monkeypatch.setattr(paths, "_BLOCK", block)
    logits = normal(6, 3)
    best = {tuple(span[0] for span in spans): spans for _, spans in sorted(reference.paths(logits))}
    for found, spans in zip(ctc_align([logits] * len(best), list(best)), best.values(), strict=True):
        assert [(span.start, span.stop) for span in found] == [span[1:] for span in spans]
        for span, (label, start, stop) in zip(found, spans, strict=True):
            assert_close(span.probability, softmax(logits, axis=1)[start:stop, label].mean())


def test_long_sequences_get_the_best_alignment_too(monkeypatch):
    monkeypatch.setattr(paths, "_BLOCK", 16)
    monkeypatch.setattr(paths, "_REACH", np.array([-12, 12]))
    logits = 3 * normal(1, 150, 4)
    (found,) = ctc_beam_search(logits, return_details=True)
    wanted = reference.best_path(log_softmax(logits[0].astype("float64"), axis=1), found.label_ids)
    assert [span[:2] for span in ctc_align(logits, [found.label_ids])[0]] == wanted
    assert found.frames == [start for start, _ in wanted]
    astray = paths.best_spans(logits[0], paths.states_of(found.label_ids), [999] * len(wanted))
    assert list(map(tuple, astray)) == wanted


def test_padding_and_the_blanks_place_change_nothing():
    rows = [row[real] for row, real in zip(LOGITS, MASK, strict=True)]
    wanted = ctc_align(rows, [[1, 1, 2], [2, 1], [2], [1, 2], []])
    assert list(map(len, wanted)) == [3, 2, 1, 2, 0]
    assert ctc_align(masked(with_filler(LOGITS, MASK), MASK), ops.array(TRANSCRIPTS, "float32")) == wanted
    assert ctc_align(np.roll(LOGITS, -1, axis=-1), TRANSCRIPTS - 1, MASK, blank_index=-1) == wanted


@pytest.mark.parametrize(
    ("logits", "label_ids", "message"),
    [
        (LOGITS[:1], [1, 2], "a list of ids for each sequence"),
        (LOGITS[:1], ["ab"], "a list of ids for each sequence"),
        (LOGITS[:1], [[1.5]], "a list of ids for each sequence"),
        (LOGITS, [[1]], "1 transcripts for 5 sequences"),
        (LOGITS[:1], [[3]], "the id 3, but there are 3 classes"),
        (LOGITS[:1], [[1, -1]], "the id -1"),
        (LOGITS[:1], [[1, 1, 1, 2]], "needs 6 frames.*have 5"),
        (np.eye(3)[[[1, 0]]], [[2]], "probability 0"),
        (np.zeros((1, 200_000, 3)), [[1, 2] * 51_000], "over the limit of 20,000,000,000"),
    ],
)
def test_bad_input_is_named(logits, label_ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ctc_align(logits, label_ids)
