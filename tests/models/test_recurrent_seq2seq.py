"""`RecurrentSeq2Seq` against its equations."""

import pickle

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from tests.helpers import (
    BACKEND,
    NEXT_BACKEND,
    SLOW_WHERE_COMPILED,
    array,
    assert_close,
    finite_differences,
    quick_on_torch_only,
    randomize,
    run_python,
)
from tests.reference import recurrent, search

# Whole, padded on the right, on the left, with holes, and empty.
SOURCE = np.array([[3, 4, 1, 2], [4, 3, 0, 0], [0, 0, 4, 3], [0, 2, 0, 4], [0, 0, 0, 0]])
TARGET = np.array([[1, 3, 4], [1, 4, 0], [0, 1, 3], [1, 0, 3], [1, 3, 3]])
INPUTS = {"encoder_token_ids": SOURCE, "decoder_token_ids": TARGET}
PAIRS = [[3, 4, 4], [4], [3, 3]], [[4], [3, 4, 3], []]
KINDS = {
    "additive": {"num_layers": 2, "tie_embeddings": "all"},
    "dot": {"attention": "dot", "hidden_dim": 3},
    "none": {"attention": None, "num_layers": 2, "tie_embeddings": "target"},
}
slow = pytest.mark.slow
every_kind = pytest.mark.parametrize(
    "kind", ["additive", *(pytest.param(kind, marks=SLOW_WHERE_COMPILED) for kind in ("dot", "none"))]
)


def tiny(kind="additive", **options):
    model = ksl.models.RecurrentSeq2Seq(5, 5, **{"hidden_dim": 4} | KINDS[kind] | options)
    randomize(model, scale=0.8, seed=3)
    return model


def reference(model, source, target):
    source, target = np.array(source, int), np.array(target)
    return recurrent.seq2seq(model, source[source > 0], target[target > 0])


@every_kind
def test_logits_follow_the_equations_whatever_the_padding(kind):
    model = tiny(kind)
    logits = model.predict_on_batch(INPUTS)
    for row, real in enumerate(TARGET > 0):
        assert_close(logits[row, real], reference(model, SOURCE[row], TARGET[row])[0])
    assert not logits[TARGET == 0].any()


@every_kind
@pytest.mark.parametrize("num_beams", [pytest.param(1, marks=SLOW_WHERE_COMPILED), 3])
def test_decoding_by_steps_equals_whole_passes_over_each_source_alone(kind, num_beams):
    model = tiny(kind)
    found = model.generate(SOURCE, max_length=5, num_beams=num_beams, n_best=num_beams, return_details=True)
    for row, source in enumerate(SOURCE):
        wanted = search.beam_search(
            lambda prefix, source=source: reference(model, source, [1, *prefix])[0][-1], 5, num_beams
        )[:num_beams]
        assert found.token_ids[row].tolist() == [search.padded(ids, 5) for ids, _ in wanted]
        assert_close(found.log_probabilities[row], np.array([total for _, total in wanted]))


@quick_on_torch_only
def test_a_source_alone_gives_what_it_gives_in_a_batch():
    model, sources = tiny("dot"), [[3, 4, 4], [4], []]
    together = model.generate(sources, max_length=6, return_details=True)
    for row, source in enumerate(sources):
        alone = model.generate([source], max_length=6, return_details=True)
        assert alone.token_ids[0].tolist() == together.token_ids[row].tolist()
        assert_close(alone.scores[0], together.scores[row])


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_of_fit_follows_the_equations_gradient(kind, monkeypatch):
    model = tiny(kind, dropout=0, label_smoothing=0, num_layers=1, hidden_dim=3)
    weights, labels = randomize(model), np.where(TARGET > 0, 4 - TARGET % 3, 0)

    def loss():
        logits = np.vstack([reference(model, *pair)[0] for pair in zip(SOURCE, TARGET, strict=True)])
        return np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), labels[labels > 0]])

    model.compile(keras.optimizers.SGD(1.0))
    model.train_on_batch(INPUTS, labels)
    steps = [old - array(new) for old, new in zip(weights, model.weights, strict=True)]
    monkeypatch.setitem(vars(model), "get_weights", lambda: weights)
    assert_close(steps, finite_differences(loss, weights), 5e-5)


@pytest.mark.parametrize("kind", ["additive", pytest.param("dot", marks=slow)])
def test_alignments_follow_the_equations(kind):
    model, targets = tiny(kind), [[3, 4, 2, 0], [], [4], [1, 3], [4, 4]]
    found = model.align(SOURCE, targets)
    assert [each.source for each in found] == [[3, 4, 1, 2], [4, 3], [4, 3], [2, 4], []]
    assert [each.target for each in found] == [[3, 4, 2], [2], [4, 2], [3, 2], [4, 4, 2]]
    for weights, source, target in found:
        assert_close(weights, reference(model, source, [1, *target[:-1]])[1])


@quick_on_torch_only
def test_strings_are_translated_and_aligned():
    texts = ["A dog runs for $5.", "Ein Hund läuft."]
    tokenizer = ksl.data.Tokenizer.train(
        ksl.data.Corpus.from_texts(texts), vocabulary_size=275, verbose=False
    )
    model = ksl.models.RecurrentSeq2Seq.from_tokenizer(tokenizer, num_layers=1, hidden_dim=16, dropout=0)
    model.compile(keras.optimizers.Adam(0.05))
    model.fit(model.make_dataset(texts, texts[::-1], tokenizer, lengths=1), epochs=30, verbose=0)
    assert model.translate(texts, tokenizer) == texts[::-1]
    weights, source, target = model.align(texts[0], "A dog.", tokenizer)
    assert ("".join(source), "".join(target[:-1])) == (texts[0], "A dog.")
    assert_close(weights.sum(axis=1), np.ones(len(target)))
    _, source, target = model.align("狗A", "é", tokenizer)  # a token for each byte
    assert (source, target) == (["狗", "狗", "狗", "A"], ["é", "é", "[SEP]"])


@slow
@pytest.mark.parametrize("attention", ["additive", "dot"])
def test_the_defaults_learn_to_reverse_and_attend_to_the_mirrored_token(attention):
    rng = np.random.default_rng(0)
    sources = [rng.integers(3, 13, rng.integers(1, 7)).tolist() for _ in range(3400)]
    model = ksl.models.RecurrentSeq2Seq(13, 13, hidden_dim=32, attention=attention, dropout=0)
    model.compile()
    data = model.make_dataset(sources[200:], [ids[::-1] for ids in sources[200:]], lengths=1)
    model.fit(data, epochs=10, verbose=0)
    outputs = model.generate(sources[:200], max_length=7)
    assert (outputs == [search.padded([*ids[::-1], 2], 7) for ids in sources[:200]]).all(axis=1).mean() > 0.95
    mirrored = [
        weights[:-1].argmax(axis=1) == np.arange(len(source))[::-1]
        for weights, source, _ in model.align(sources[:200], [ids[::-1] for ids in sources[:200]])
    ]
    assert np.concatenate(mirrored).mean() > 0.8


RESUME = f"""
import tests.conftest, keras, keras_seqlab, numpy as np
model = keras.saving.load_model("model.keras")
found = model.generate({PAIRS[0]}, max_length=5, return_details=True)
model.fit(model.make_dataset(*{PAIRS}, lengths=1), verbose=0)
np.savez("out.npz", found.token_ids, found.scores, *model.get_weights())
"""


@slow
def test_a_used_model_is_pickled_and_resumes_on_another_backend(tmp_path):
    model = tiny(dropout=0, label_smoothing=0.2)
    data = model.make_dataset(*PAIRS, lengths=1)
    model.compile()
    model.fit(data, verbose=0)
    found = model.generate(PAIRS[0], max_length=5, return_details=True)
    assert pickle.loads(pickle.dumps(model)).get_config() == model.get_config()
    model.save(tmp_path / "model.keras")
    run_python("-c", RESUME, backend=NEXT_BACKEND, cwd=tmp_path)
    model.fit(data, verbose=0)
    with np.load(tmp_path / "out.npz") as there:
        assert_close(list(there.values()), [found.token_ids, found.scores, *model.get_weights()])


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_model_keeps_its_options_and_weights(kind, tmp_path):
    model = tiny(kind, dropout=0.3, start_token_id=3)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_config() == model.get_config()
    assert_close(loaded.get_weights(), model.get_weights())


@slow
@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(("kind", "policy"), [("additive", "bfloat16"), ("dot", "float16")])
def test_mixed_precision_and_xla(kind, policy):
    exact, mixed, tolerance = tiny(kind), tiny(kind, dtype=f"mixed_{policy}"), 0.08 if "b" in policy else 0.01
    mixed.compile(jit_compile=BACKEND != "torch")
    wanted, found = (
        m.generate(SOURCE, max_length=5, num_beams=2, return_details=True) for m in (exact, mixed)
    )
    assert_close(found.scores, wanted.scores, tolerance)
    assert_close(mixed.align(*PAIRS)[0].weights, exact.align(*PAIRS)[0].weights, tolerance)
    assert np.isfinite(mixed.fit(mixed.make_dataset(*PAIRS, lengths=1), verbose=0).history["loss"]).all()
    assert all(np.isfinite(array(weight)).all() for weight in mixed.weights)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: tiny(attention="luong"), "'additive', 'dot', None"),
        (lambda: tiny(hidden_dim=1), "hidden_dim=1"),
        (lambda: ksl.models.RecurrentSeq2Seq(5, 6, tie_embeddings="all"), "5 and 6"),
        (lambda: tiny("dot")(SOURCE), "dictionary.*generate"),
        (lambda: tiny("dot")(INPUTS | {"encoder_token_ids": SOURCE + 1}), "holds 5"),
        (lambda: tiny("none").align(*PAIRS), "attention=None"),
        (lambda: tiny("dot").align([[3]], [[3], [4]]), "1 and 2"),
        (lambda: tiny("dot").align("a dog", "ein Hund"), "tokenizer"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()
