"""A forced prefix and bans, against plain Python, enumeration and `transformers`."""

import collections
import itertools
import warnings

import numpy as np
import pytest
from keras import ops
from scipy.special import log_softmax, softmax

from keras_seqlab import _backend, models
from keras_seqlab.decoding import Search
from tests.decoding.test_search import TABLES, logits_of, table_search
from tests.helpers import BACKEND, assert_close, quick_on_torch_only, randomize
from tests.reference import search as reference
from tests.reference import transformer

LENGTH = 5
# Empty, short, with a banned token, repeating itself, closed by the end token, and as long as an output.
PREFIXES = [[], [3], [4, 3], [3, 3, 3], [4, 2], [3, 4, 3, 4, 3]]
BANS = [
    {"suppress_tokens": [4], "bad_words_ids": [[3, 3, 3]], "no_repeat_ngram_size": 3},
    {"suppress_tokens": [0, 1], "bad_words_ids": [[4, 2], [3, 4, 4], [3] * 9], "no_repeat_ngram_size": 2},
    {"suppress_tokens": [2], "bad_words_ids": [[4, 4, 4, 4]], "no_repeat_ngram_size": 2},
    {"suppress_tokens": [1], "bad_words_ids": [[4], [3, 3, 3]], "no_repeat_ngram_size": 1},
]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def search():
    return table_search()


def quietly(function, *args, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The search found no output")
        return function(*args, return_details=True, **options)


def assert_found(found, wanted):
    _, n_best, length = found.token_ids.shape
    wanted = [(row + [((), -np.inf)] * n_best)[:n_best] for row in wanted]
    assert found.token_ids.tolist() == [[reference.padded(ids, length) for ids, _ in row] for row in wanted]
    assert_close(np.exp(found.log_probabilities), [[np.exp(total) for _, total in row] for row in wanted])
    assert_close(np.exp(found.scores), [[np.exp(reference.score(*p, 0.6)) for p in row] for row in wanted])


def enumerated(logits, **constraints):
    """Every output that keeps the constraints, with its log-probability, best first."""
    found = []
    for length in range(1, LENGTH + 1):
        for ids in itertools.product([2, 3, 4], repeat=length):
            is_whole = 2 not in ids[:-1] and (ids[-1] == 2 or length == LENGTH)
            if is_whole and all(reference.allows(ids[: i + 1], **constraints) for i in range(length)):
                found.append((ids, sum(log_softmax(logits(ids[:i]))[ids[i]] for i in range(length))))
    return sorted(found, key=lambda pair: -reference.score(*pair, 0.6))


@pytest.mark.parametrize("bans", BANS)
@pytest.mark.parametrize("num_beams", [1, 2])
def test_greedy_and_beam_search_equal_plain_python(search, num_beams, bans):
    options = {"max_length": LENGTH, "num_beams": num_beams, "n_best": num_beams}
    found = quietly(search, TABLES, prefix=PREFIXES, **options, **bans)
    wanted = [
        reference.beam_search(logits_of(table), LENGTH, num_beams, prefix=prefix, **bans)
        for table, prefix in zip(TABLES, PREFIXES, strict=True)
    ]
    assert_found(found, wanted)


@quick_on_torch_only
@pytest.mark.parametrize(
    "options",
    [
        *({**bans, "prefix": [3]} for bans in BANS),
        {"prefix": [4, 4]},
        {"suppress_tokens": [3]},
        {"bad_words_ids": [[3]]},
        {"bad_words_ids": [[3, 4, 3, 4, 2], [4, 4]]},
        *({"no_repeat_ngram_size": size} for size in (0, 1, 2, 3, 4, 99)),
    ],
)
def test_a_wide_beam_equals_enumeration(search, options):
    found = quietly(search, TABLES, max_length=LENGTH, num_beams=48, n_best=48, **options)
    assert_found(found, [enumerated(logits_of(table), **options)[:48] for table in TABLES])


@quick_on_torch_only
@pytest.mark.parametrize("sampling", [{"temperature": 2.0}, {"temperature": 2.0, "top_k": 2}])
def test_samples_follow_the_distribution_of_what_is_allowed(search, sampling):
    options, logits = (
        {"prefix": [3], "bad_words_ids": [[4, 2]], "no_repeat_ngram_size": 2},
        logits_of(TABLES[0]),
    )
    tables = np.tile(TABLES[:1], (4000, 1, 1))
    found = quietly(search, tables, max_length=LENGTH, seed=0, **sampling, **options)
    counts, expected = collections.Counter(map(tuple, found.token_ids.tolist())), {}
    for ids, _ in enumerated(logits, **options):
        chance = 1.0
        for i, token in enumerate(ids):
            kept = [t for t in (2, 3, 4) if reference.allows((*ids[:i], t), **options)]
            kept = sorted(kept, key=lambda t, scores=logits(ids[:i]): -scores[t])[: sampling.get("top_k")]  # noqa: B008
            chance *= softmax(logits(ids[:i])[kept] / 2)[kept.index(token)] if token in kept else 0
        expected[tuple(reference.padded(ids, LENGTH))] = chance
    expected[(0,) * LENGTH] = 1 - sum(expected.values())  # the dead ends
    assert len(counts) > 2
    assert all(expected[ids] > 1e-9 for ids in counts)
    assert max(abs(counts[ids] / 4000 - chance) for ids, chance in expected.items()) < 0.025


@slow
def test_bans_mean_what_they_do_in_transformers():
    torch, peer = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(8, 9, 9)).astype("float32") - 9 * (np.arange(9) <= 2)
    search = Search(
        lambda tables, _: ((), tables),
        lambda ids, index, state, tables: (ops.take_along_axis(tables, ids[:, None, None], 1)[:, 0], state),
    )
    prefix, words = [5, 6, 5, 6], [[3, 4], [6, 7, 5], [4, 4]]
    for size in (2, 3, 4):
        processors = peer.LogitsProcessorList([peer.NoRepeatNGramLogitsProcessor(size)])
        processors += [peer.NoBadWordsLogitsProcessor(words), peer.SuppressTokensLogitsProcessor([0, 1, 8])]
        ids = torch.tensor([[1, *prefix]] * 8)
        for _ in range(16):
            logits = torch.tensor(tables[range(8), ids[:, -1].numpy()])
            chosen = processors(ids, logits).argmax(dim=-1) * ~(ids == 2).any(dim=-1)
            ids = torch.cat([ids, chosen[:, None]], dim=1)
        bans = {"suppress_tokens": [8], "bad_words_ids": words, "no_repeat_ngram_size": size}
        assert search(tables, max_length=20, prefix=prefix, **bans).tolist() == ids[:, 1:].tolist()


@pytest.fixture(scope="module")
def model():
    model = models.Transformer(5, 5, 1, 2, 4, 6, normalize_first=True)
    randomize(model, scale=0.8, seed=3)
    return model


SOURCES = [[3, 4, 1, 2], [4], [4, 3, 3], [2] * 18, [3, 3], [1, 4]]


@quick_on_torch_only
@pytest.mark.parametrize(
    ("num_beams", "use_cache", "batch_size"),
    [(1, True, None), (1, False, 4), (3, True, 4), (3, True, 1), (3, False, None)],
)
def test_each_prefix_stays_with_its_source_however_they_are_batched(model, num_beams, use_cache, batch_size):
    def best(source, prefix):
        def logits(ids):
            return transformer.encoder_decoder(model, np.array(source), np.array([1, *ids]))[1][-1]

        return reference.beam_search(logits, 7, num_beams, prefix=prefix, **BANS[1])

    options = {"num_beams": num_beams, "n_best": num_beams, "use_cache": use_cache, "batch_size": batch_size}
    found = quietly(model.generate, SOURCES, max_length=7, prefix=PREFIXES, **options, **BANS[1])
    assert_found(found, list(map(best, SOURCES, PREFIXES)))


def test_a_prefix_may_come_in_any_usual_form(search):
    def run(prefix):
        return quietly(
            search, TABLES, max_length=LENGTH, n_best=1, prefix=prefix, **BANS[1]
        ).token_ids.tolist()

    started = np.array([reference.padded([1, *ids], 7) for ids in PREFIXES])
    wanted = run(PREFIXES)
    for form in (started, ops.convert_to_tensor(started), np.ma.masked_equal(started + 9 * (started < 1), 9)):
        assert run(form) == wanted
    assert run(iter(PREFIXES)) == wanted
    wanted = run([[4, 3]] * 6)
    assert all(run(form) == wanted for form in ((4, 3), np.array([1, 4, 3, 0]), ops.array([4, 3])))


@slow
def test_other_prefixes_and_bans_compile_nothing(model, monkeypatch):
    made, compiled = [], _backend.compiled
    monkeypatch.setattr(
        _backend, "compiled", lambda *args, **kwargs: made.append(1) or compiled(*args, **kwargs)
    )
    for index, bans in enumerate(BANS):
        quietly(
            model.generate, SOURCES[:3], max_length=5 + index, num_beams=2, prefix=[3] * (index + 1), **bans
        )
    assert len(made) == (4 if BACKEND == "torch" else 1)


@quick_on_torch_only
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"top_p": 0.9, "seed": 0}])
def test_a_dead_end_gives_an_empty_output_and_a_warning(search, options):
    prefixes = [[3, 2], [], [3], [4] * 5, [2], []]
    with pytest.warns(UserWarning, match="no output for 3 of the 6 inputs, the first being input 1"):
        found = search(
            TABLES, max_length=5, prefix=prefixes, suppress_tokens=[2, 3, 4], return_details=True, **options
        )
    assert found.lengths.tolist() == [2, 0, 0, 5, 1, 0]
    assert found.finished.tolist() == [True, False, False, False, True, False]
    assert np.isneginf(found.scores).tolist() == (found.lengths == 0).tolist()


@quick_on_torch_only
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"top_k": 2}])
def test_no_ban_hides_a_diverged_model(search, options):
    tables = TABLES.copy()
    tables[4] = np.nan
    with pytest.raises(ValueError, match="NaN for input 4"):
        search(tables, max_length=LENGTH, prefix=[3], suppress_tokens=[2], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": [3] * 6}, "6 tokens.*`max_length` is 5"),
        ({"prefix": [[3], [4]]}, "each of the 6 inputs.*2 lists"),
        ({"prefix": [[3]] * 5 + [[3, 2, 4]]}, r"prefix\[5\].*only last"),
        ({"prefix": [3, 1]}, "only come first"),
        ({"prefix": "Der"}, "list of token ids.*'Der'"),
        ({"prefix": ["Der"] * 6}, "list of token ids.*'Der'"),
        ({"prefix": 3}, "list of token ids.*3"),
        ({"prefix": [-1]}, "holds -1"),
        ({"suppress_tokens": 3}, "list of token ids"),
        ({"suppress_tokens": [[3], [4, 4]]}, "list of token ids"),
        ({"suppress_tokens": [True, False]}, "list of token ids"),
        ({"suppress_tokens": [3.5]}, "holds 3.5"),
        ({"bad_words_ids": [3, 4]}, "use `suppress_tokens`"),
        ({"bad_words_ids": [[3], []]}, r"bad_words_ids\[1\]"),
        ({"bad_words_ids": [[1, 3, 2]]}, "without special tokens"),
        ({"no_repeat_ngram_size": -1}, "no_repeat_ngram_size=-1"),
        ({"no_repeat_ngram_size": True}, "no_repeat_ngram_size=True"),
        (BANS[0] | {"n_best": 1, "prefix": [5]}, "`prefix` holds 5.*0 to 4"),
        (BANS[0] | {"n_best": 1, "prefix": [3], "suppress_tokens": [9]}, "`suppress_tokens` holds 9"),
        (BANS[0] | {"n_best": 1, "prefix": [3], "bad_words_ids": [[3, 7]]}, "`bad_words_ids` holds 7"),
    ],
)
def test_bad_constraints_are_named(search, options, message):
    with pytest.raises(ValueError, match=message):
        search(TABLES, max_length=LENGTH, **options)
