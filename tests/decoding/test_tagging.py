"""Viterbi and tag probabilities meet enumeration in tests/losses/test_crf.py."""

import itertools
import re

import numpy as np
import pytest

from keras_seqlab.decoding import allowed_transitions, argmax, viterbi
from tests.helpers import MASK, masked, normal, with_filler


def test_argmax_gives_zeros_at_padding():
    logits = normal(*MASK.shape, 3)
    found = argmax(masked(with_filler(logits, MASK), MASK))
    np.testing.assert_array_equal(found, logits.argmax(axis=-1) * MASK)


@pytest.mark.parametrize(
    ("roles", "entity"),
    [("BI", r"B-(.)(I-\2)*"), ("BIES", r"S-.|B-(.)(I-\2)*E-\2"), ("BILU", r"U-.|B-(.)(I-\2)*L-\2")],
)
def test_the_allowed_sequences_are_those_of_the_schemes_grammar(roles, entity):
    tags = [f"{role}-{kind}" for role in roles for kind in "xy"] + ["O"]
    allowed = allowed_transitions(tags)
    for path in itertools.product(range(len(tags)), repeat=3):
        is_grammatical = re.fullmatch(f"(O|{entity})*", "".join(tags[tag] for tag in path)) is not None
        assert all(allowed[pair] for pair in itertools.pairwise((-1, *path, -1))) == is_grammatical


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (["O", "NOUN"], "'NOUN' is not an entity tag"),
        (["O", "B-x", "I-y"], r"\['I-y'\] could never be predicted"),
        ([0, 1], "Look up each id first"),
    ],
)
def test_bad_tags_are_named(tags, message):
    with pytest.raises((ValueError, TypeError), match=message):
        allowed_transitions(tags)


def test_scores_in_place_of_potentials_are_named():
    with pytest.raises(ValueError, match=r"\(batch, time, tags, tags\)"):
        viterbi(normal(2, 3, 3))
