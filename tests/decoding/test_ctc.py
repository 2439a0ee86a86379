import numpy as np
import pytest

from keras_seqlab.decoding import ctc_beam_search, ctc_greedy
from tests.helpers import MASK, assert_close, masked, normal, with_filler
from tests.reference import ctc as reference

LOGITS = normal(*MASK.shape, 3)
both = pytest.mark.parametrize("decode", [ctc_greedy, ctc_beam_search])


@both
def test_a_blank_separates_repeats(decode):
    logits = 9 * np.eye(3)[[[1, 1, 0, 1]]]
    assert decode(logits) == [[1, 1]]
    assert decode(logits, return_details=True)[0].frames == [0, 3]


def test_the_beam_sums_alignments_that_greedy_decoding_misses():
    logits = np.log([[[0.6, 0.4], [0.6, 0.4]]])
    (greedy,), (beam,) = ctc_greedy(logits, return_details=True), ctc_beam_search(logits, return_details=True)
    assert (greedy.label_ids, beam.label_ids) == ([], [1])
    assert_close(np.exp([greedy.log_probability, beam.log_probability]), [0.36, 0.64])


def test_greedy_decoding_takes_the_best_alignment():
    for found, logits, real in zip(ctc_greedy(LOGITS, MASK, return_details=True), LOGITS, MASK, strict=True):
        probability, frames, labels = max(
            (*path, labels) for labels, paths in reference.alignments(logits[real]).items() for path in paths
        )
        assert (tuple(found.label_ids), found.frames) == (labels, frames)
        assert_close(found.log_probability, np.log(probability))


def test_a_wide_beam_ranks_every_labelling_as_enumeration_does():
    results = ctc_beam_search(LOGITS, MASK, num_beams=99, n_best=99, return_details=True)
    for found, logits, real in zip(results, LOGITS, MASK, strict=True):
        wanted, alignments = reference.probabilities(logits[real]), reference.alignments(logits[real])
        assert [tuple(one.label_ids) for one in found] == sorted(wanted, key=wanted.get, reverse=True)
        for one in found:
            assert_close(one.log_probability, np.log(wanted[tuple(one.label_ids)]))
            assert one.frames == max(alignments[tuple(one.label_ids)])[1]


@pytest.mark.parametrize("num_beams", [1, 2, 4])
def test_a_narrow_beam_gives_distinct_labellings_and_never_too_much_probability(num_beams):
    logits = normal(1, 7, 3, seed=3)
    wanted = reference.probabilities(logits[0])
    (found,) = ctc_beam_search(logits, num_beams=num_beams, n_best=num_beams, return_details=True)
    assert len({tuple(one.label_ids) for one in found}) == num_beams
    assert all(np.exp(one.log_probability) <= wanted[tuple(one.label_ids)] + 1e-12 for one in found)


@both
def test_a_mask_given_or_attached_equals_unpadded_rows(decode):
    wanted = decode([row[real] for row, real in zip(LOGITS, MASK, strict=True)], return_details=True)
    padded = with_filler(LOGITS, MASK)
    assert decode(padded, MASK, return_details=True) == wanted
    assert decode(masked(padded, MASK), return_details=True) == wanted


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((LOGITS[0],), {}, r"shape \(batch, time, classes\).*Received shape \(5, 3\)"),
        ((LOGITS, MASK[:2]), {}, r"`mask` needs the shape \(batch, time\), here \(5, 5\)"),
        ((with_filler(LOGITS, MASK),), {}, "Sequence 1 of `logits` holds NaN"),
        ((np.full((1, 2, 3), -np.inf),), {}, "Sequence 0 of `logits` rules out every class"),
        ((LOGITS,), {"num_beams": 0}, "`num_beams`"),
        ((LOGITS,), {"num_beams": 2, "n_best": 3}, "Raise `num_beams`"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ctc_beam_search(*arguments, **options)


@pytest.mark.parametrize("decode", [ctc_greedy, ctc_beam_search])
@pytest.mark.parametrize("blank_index", [-1, 1])
def test_any_class_can_be_the_blank(decode, blank_index):
    logits = np.random.default_rng(0).normal(size=(3, 7, 4))
    ids = [blank_index % 4, *np.delete(np.arange(4), blank_index)]
    found = decode(logits, blank_index=blank_index, return_details=True)
    for row, wanted in zip(found, decode(logits[..., ids], return_details=True), strict=True):
        assert row.label_ids == [ids[label] for label in wanted.label_ids]
        assert (row.frames, row.log_probability) == (wanted.frames, pytest.approx(wanted.log_probability))
    assert decode(9 * np.eye(3)[[[0, 0, 2, 0, 1]]], blank_index=-1) == [[0, 0, 1]]
