"""The search over a decoder that is a table, against plain Python."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import ops
from scipy.special import softmax

from keras_seqlab import _backend
from keras_seqlab.decoding import Search
from tests.helpers import assert_close, normal
from tests.reference import search as reference

SIZE, LENGTH, STATES = 5, 4, 31
# The logits of each input's states. Padding and the start token would often win if they could.
TABLES = 1.5 * normal(6, STATES, SIZE)


def after(state, token):
    return (7 * state + token) % STATES


def logits_of(table):
    def logits(prefix):
        state = 0
        for token in (reference.START, *prefix):
            state = after(state, token)
        return table[state].astype("float64")

    return logits


def table_search():
    def start(tables, max_length):
        return {"at": [ops.zeros(tables.shape[:1], "int32")]}, tables

    def step(token_ids, index, state, tables):
        at = after(state["at"][0], token_ids)
        return ops.take_along_axis(tables, at[:, None, None], axis=1)[:, 0], {"at": (at,)}

    return Search(start, step)


@pytest.fixture(scope="module")
def search():
    return table_search()


@pytest.fixture
def compilations(monkeypatch):
    """A weak reference to each function that is handed to the compiler."""
    made, compiled = [], _backend.compiled

    def watched(function, **options):
        made.append(weakref.ref(function))
        return compiled(function, **options)

    monkeypatch.setattr(_backend, "compiled", watched)
    return made


def assert_best(found, num_beams, length_penalty, n_best):
    for row, table in enumerate(TABLES):
        wanted = reference.beam_search(logits_of(table), LENGTH, num_beams, length_penalty)[:n_best]
        assert found.token_ids[row].tolist() == [reference.padded(ids, LENGTH) for ids, _ in wanted]
        assert found.lengths[row].tolist() == [len(ids) for ids, _ in wanted]
        assert found.finished[row].tolist() == [ids[-1] == reference.END for ids, _ in wanted]
        assert_close(found.log_probabilities[row], np.array([total for _, total in wanted]))
        assert_close(found.scores[row], np.array([reference.score(*pair, length_penalty) for pair in wanted]))


def test_greedy_search_takes_each_likeliest_token_and_marks_what_was_cut(search):
    found = search(TABLES, max_length=LENGTH, n_best=1, return_details=True)
    assert_best(found, 1, 0.6, 1)
    assert set(found.finished.flat) == {True, False}
    assert search(TABLES, max_length=LENGTH).tolist() == found.token_ids[:, 0].tolist()


@pytest.mark.parametrize("length_penalty", [0, 0.6, 4, -2])
@pytest.mark.parametrize(
    ("num_beams", "reference_beams", "n_best"),
    [(24, None, 3), (2, 2, 2), pytest.param(24, None, 1, marks=pytest.mark.slow)],
    ids=["wide", "narrow", "wide-best"],
)
def test_beams_equal_a_search_that_never_stops_early(
    search, num_beams, reference_beams, n_best, length_penalty
):
    options = {"num_beams": num_beams, "n_best": n_best, "length_penalty": length_penalty}
    found = search(TABLES, max_length=LENGTH, return_details=True, **options)
    assert_best(found, reference_beams, length_penalty, n_best)


def test_the_empty_output_can_win_and_spare_places_stay_empty(search):
    tables = np.full_like(TABLES, -np.inf)
    tables[:, :, 2:4] = np.log([0.9, 0.1])
    tables[:, after(0, 1), 2:4] = np.log([0.6, 0.4])
    options = {"max_length": LENGTH, "num_beams": 2, "n_best": 2, "length_penalty": 0, "return_details": True}
    found = search(tables, **options)
    assert found.token_ids[0].tolist() == [[2, 0, 0, 0], [3, 2, 0, 0]]
    assert_close(np.exp(found.scores[0]), [0.6, 0.36])
    tables[:, :, 3] = -np.inf
    found = search(tables, **options)
    assert found.token_ids[0].tolist() == [[2, 0, 0, 0], [0, 0, 0, 0]]
    assert found.scores[0].tolist() == [0, -np.inf]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"temperature": 2, "seed": 1}])
def test_the_batch_size_changes_nothing(search, options):
    whole = search(TABLES, max_length=LENGTH, **options).tolist()
    assert search(TABLES, max_length=LENGTH, batch_size=1, **options).tolist() == whole
    assert search(TABLES, max_length=LENGTH, batch_size=4, **options).tolist() == whole


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        pytest.param({"temperature": 2.0}, 4, marks=pytest.mark.slow),
        pytest.param({"temperature": 1e-60}, 1, marks=pytest.mark.slow),
        pytest.param({"top_k": 2}, 2, marks=pytest.mark.slow),
        pytest.param({"top_k": 99}, 4, marks=pytest.mark.slow),
        pytest.param({"top_p": 0.75}, 3, marks=pytest.mark.slow),
        ({"top_k": 3, "top_p": 0.75}, 2),
        ({"top_k": 3, "top_p": 0.75, "temperature": 3.0}, 3),
        ({"top_k": 3, "top_p": 1e-9}, 1),
    ],
)
def test_samples_follow_the_distribution(options, kept):
    chances, order = np.array([5, 5, 0.2, 0.4, 0.1, 0.3]), [3, 5, 2, 4]
    search = Search(lambda logits, _: ((), logits), lambda ids, index, state, logits: (logits, state))
    logits = np.tile(np.log(chances, dtype="float32"), (4000, 1))
    found = search(logits, max_length=1, seed=0, return_details=True, **options)
    wanted = np.zeros(6)
    wanted[order[:kept]] = softmax(np.log(chances[order[:kept]]) / options.get("temperature", 1))
    shares = np.bincount(found.token_ids[:, 0], minlength=6) / 4000
    assert np.abs(shares - wanted).max() < 0.025  # three standard deviations
    assert not shares[wanted == 0].any()
    assert_close(found.log_probabilities, np.log(chances / chances.sum())[found.token_ids[:, 0]])


def test_seeds_fix_samples_and_no_number_compiles_anew(compilations):
    search = table_search()

    def sample(temperature=3, **options):
        return search(TABLES, max_length=LENGTH, temperature=temperature, **options).tolist()

    first = sample(seed=1)
    assert sample(seed=1) == first != sample(seed=2)
    assert sample(0.1, seed=1) != first
    keras.utils.set_random_seed(5)
    unseeded = [sample(), sample()]
    keras.utils.set_random_seed(5)
    assert sample() == unseeded[0] != unseeded[1]
    assert len(compilations) == 1


def test_the_least_recent_compilations_are_freed(compilations):
    search = Search(lambda logits, _: ((), logits), lambda ids, index, state, logits: (logits, state))
    logits = normal(1, 14)
    for size in (3, 4, 5, 6, 7, 8, 9, 10, 3, 11, 3):
        search(logits[:1, :size], max_length=1)
    gc.collect()
    assert [function() is not None for function in compilations] == [True, False] + [True] * 7


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "n_best": 2}])
def test_a_diverged_model_is_named(search, options):
    tables = TABLES.copy()
    tables[4] = np.nan
    with pytest.raises(ValueError, match="NaN for input 4"):
        search(tables, max_length=LENGTH, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 0}, "max_length=0"),
        ({"num_beams": 0}, "num_beams=0"),
        ({"num_beams": 2, "n_best": 3}, "n_best=3"),
        ({"num_beams": 2, "top_k": 3}, "beam search or sampling"),
        ({"length_penalty": None}, "length_penalty=None"),
        ({"temperature": 0}, "temperature=0"),
        ({"top_k": 0}, "top_k=0"),
        ({"top_p": 1.5}, "top_p=1.5"),
        ({"seed": 1}, "Only sampling"),
        ({"batch_size": 0}, "batch_size=0"),
    ],
)
def test_bad_options_are_named(search, options, message):
    with pytest.raises(ValueError, match=message):
        search(TABLES, **{"max_length": LENGTH} | options)


@pytest.mark.parametrize(
    ("state", "step", "message"),
    [
        (np.zeros(3, "float32"), None, r"first axis of size 6,.*\(3,\)"),
        (None, None, r"\(\) stands for no state"),
        ((), lambda ids, index, state, _: (ops.zeros((6, 1, 5)), state), r"\(6, vocabulary\).*\(6, 1, 5\)"),
        (np.zeros((6, 1), "float32"), lambda *_: (ops.zeros((6, 5)), ops.zeros((6, 2))), "state's shapes"),
    ],
)
def test_a_wrong_decoder_is_named(state, step, message):
    with pytest.raises(ValueError, match=message):
        Search(lambda *_: (state, ()), step)(TABLES, max_length=2, batch_size=6)


def test_an_unbuilt_model_is_named():
    with pytest.raises(ValueError, match="'scores' is not built"):
        Search(None, None, model=keras.layers.Dense(5, name="scores"))(TABLES, max_length=2)


@pytest.mark.contract
def test_the_keys_of_a_nested_state_may_come_back_in_another_order():
    def start(inputs, max_length):
        return {"own": {"step": ops.ones((1,), "int32"), "next": ops.full((1,), 3, "int32")}}, ()

    def step(token_ids, index, state, context):
        own = state["own"]
        return 9 * ops.one_hot(own["next"], 9), {
            "own": {"next": own["next"] + own["step"], "step": own["step"]}
        }

    assert Search(start, step, from_logits=True)(np.zeros(1), max_length=4).tolist() == [[3, 4, 5, 6]]
