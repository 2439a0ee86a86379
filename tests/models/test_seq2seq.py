"""`Transformer` against its equations, and what both sequence-to-sequence models promise."""

import functools
import pickle

import h5py
import keras
import numpy as np
import pytest
from scipy.special import log_softmax

from keras_seqlab import models, optimizers
from tests.helpers import BACKEND, NEXT_BACKEND, ReadMask, array, assert_close, randomize, run_python
from tests.reference import search, transformer

# Whole, padded on the right, on the left, and with holes.
SOURCE = np.array([[3, 4, 1, 2], [4, 3, 0, 0], [0, 0, 4, 3], [0, 2, 0, 4]])
TARGET = np.array([[1, 3, 4, 2], [1, 4, 2, 0], [1, 2, 0, 0], [1, 3, 3, 2]])
INPUTS = {"encoder_token_ids": SOURCE, "decoder_token_ids": TARGET[:, :-1]}
KINDS = {
    "autoregressive": models.Transformer,
    "learned": functools.partial(models.NonAutoregressiveTransformer, max_target_length=5),
    "fixed": functools.partial(models.NonAutoregressiveTransformer, max_target_length=5, length_mode="fixed"),
    "ctc": functools.partial(models.NonAutoregressiveTransformer, max_target_length=5, length_mode="ctc"),
}
slow = pytest.mark.slow


def tiny(kind="autoregressive", layers=1, **options):
    model = KINDS[kind](5, 5, layers, 2, 4, 6, **options)
    randomize(model, scale=0.8, seed=3)
    return model


@pytest.fixture(scope="module")
def model():
    return tiny(normalize_first=True, tie_embeddings="all")


def reference_logits(model, source, target):
    return transformer.encoder_decoder(model, source[source > 0], target[target > 0])[1]


def reference_search(model, max_length, num_beams):
    def best(source):
        def logits(prefix):
            return reference_logits(model, source, np.array([search.START, *prefix]))[-1]

        return search.beam_search(logits, max_length, num_beams)

    return [best(source) for source in SOURCE]


def assert_found(found, wanted):
    _, n_best, length = found.token_ids.shape
    assert found.token_ids.tolist() == [
        [search.padded(ids, length) for ids, _ in row[:n_best]] for row in wanted
    ]
    assert_close(found.log_probabilities, [[total for _, total in row[:n_best]] for row in wanted])


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"tie_embeddings": "target", "layers": 2, "num_decoder_layers": 3}, marks=slow),
        pytest.param({"tie_embeddings": "all", "normalize_first": True}, marks=slow),
    ],
)
def test_logits_follow_the_equations_and_never_see_a_later_token(options):
    model, target = tiny(**options), INPUTS["decoder_token_ids"]
    for weight in model.weights:  # large weights and small gains leave a deep model blind to its input
        weight.assign(weight / 3 + (weight.name == "gamma"))
    logits = model.predict_on_batch(INPUTS)
    for row, real in enumerate(target > 0):
        assert_close(logits[row, real], reference_logits(model, SOURCE[row], target[row]))
    assert not logits[target == 0].any()
    changed = model.predict_on_batch(INPUTS | {"decoder_token_ids": np.where([0, 0, 1], 1, target)})
    assert (changed[:, :2] == logits[:, :2]).all()
    assert (np.abs(changed - logits)[:, 2].max(axis=-1) > 1e-3).all()


def test_the_default_loss_and_accuracy_leave_padding_out(model):
    plain, weighted = (keras.metrics.SparseCategoricalAccuracy(name=name) for name in ("plain", "weighted"))
    model.compile(metrics=[plain], weighted_metrics=[weighted])
    given = model.test_on_batch(INPUTS, TARGET[:, 1:], return_dict=True)
    assert_close(float(given["plain"]), float(given["weighted"]))
    model.compile()
    labels, rows = TARGET[:, 1:], []
    for source, target, real in zip(SOURCE, TARGET[:, :-1], labels > 0, strict=True):
        rows.append(reference_logits(model, source, target[real]))
    scores, labels = log_softmax(np.concatenate(rows), axis=-1), labels[labels > 0]
    loss = -np.mean(0.9 * scores[np.arange(len(labels)), labels] + 0.1 * scores.mean(axis=-1))
    found = model.test_on_batch(INPUTS, TARGET[:, 1:], return_dict=True)
    assert_close(
        [float(found["loss"]), float(found["accuracy"])], [loss, np.mean(scores.argmax(-1) == labels)]
    )
    config = model.optimizer.get_config()
    assert (config["beta_1"], config["beta_2"], config["epsilon"]) == (0.9, 0.98, 1e-9)
    assert config["learning_rate"]["config"] == optimizers.TransformerSchedule(4).get_config()


def test_a_wide_cached_beam_equals_exhaustive_search(model):
    found = model.generate(SOURCE, max_length=3, num_beams=12, n_best=5, return_details=True)
    assert_found(found, reference_search(model, 3, None))


@slow
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("num_beams", [1, 3])
def test_cached_and_uncached_batches_equal_their_rows_alone(num_beams, use_cache):
    model = tiny(layers=2)
    options = {"num_beams": num_beams, "n_best": num_beams, "use_cache": use_cache, "return_details": True}
    wanted = reference_search(model, 6, num_beams)
    assert_found(model.generate(SOURCE, max_length=6, **options), wanted)
    rows = [row[row > 0].tolist() for row in SOURCE]
    assert_found(model.generate(rows, max_length=6, batch_size=1, **options), wanted)


def test_generate_reads_new_weights_without_a_new_trace(monkeypatch):
    model, traces = tiny(), []
    encode = model._encode
    monkeypatch.setattr(model, "_encode", lambda source: traces.append(1) or encode(source))
    for seed in (1, 2):
        randomize(model, seed=seed)
        found = model.generate(SOURCE, max_length=3, n_best=1, return_details=True)
        assert_found(found, reference_search(model, 3, 1))
    assert len(traces) == (2 if BACKEND == "torch" else 1)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_source_has_one_defined_output(kind):
    model = tiny(kind)
    alone = model.generate(np.zeros((1, 0), "int32"), max_length=5, return_details=True)
    among = model.generate([[3, 4], [], [0, 0]], max_length=5, return_details=True)
    assert among.token_ids[1:].tolist() == 2 * alone.token_ids.tolist()
    assert_close(among.scores[1:], alone.scores.repeat(2))


def test_a_dataset_adds_the_start_and_end_tokens(model):
    ((x, y),) = model.make_dataset([[3, 0, 4], [4, 4, 4]], [[1, 3, 2, 0], [4, 3]], shuffle=False, lengths=1)
    assert x["encoder_token_ids"].tolist() == [[3, 4, 0], [4, 4, 4]]
    assert x["decoder_token_ids"].tolist() == [[1, 3, 0], [1, 4, 3]]
    assert y.tolist() == [[3, 2, 0], [4, 3, 2]]


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_plain_fit_learns_to_reverse(kind):
    rng = np.random.default_rng(0)
    rows = [rng.integers(3, 7, rng.integers(0, 5)).tolist() for _ in range(3200)]
    model = KINDS[kind](7, 7, 1, 4, 32, 64, dropout=0, normalize_first=True)
    data = model.make_dataset(rows, [row[::-1] for row in rows], lengths=1)
    model.compile(keras.optimizers.Adam(optimizers.WarmupLinearDecay(0.01, warmup_steps=30, total_steps=600)))
    wanted = [search.padded([*row[::-1], 2], 5) for row in rows[:200]]
    assert (model.generate(rows[:200], max_length=5) == wanted).all(axis=1).mean() < 0.5
    model.fit(data, epochs=6, verbose=0)
    assert (model.generate(rows[:200], max_length=5) == wanted).all(axis=1).mean() > 0.95


RESUME = f"""
import keras, keras_seqlab, numpy as np
model = keras.saving.load_model("model.keras")
source, target = np.array({SOURCE.tolist()}), np.array({TARGET[:, 1:].tolist()})
found = model.generate(source, max_length=5, return_details=True)
loss = model.evaluate(model.make_dataset(source, target, lengths=1), verbose=0)
model.fit(model.make_dataset(source, target, lengths=1), verbose=0)
steps = model.optimizer.iterations.numpy()
np.savez("out.npz", ids=found.token_ids, scores=found.scores, loss=loss, steps=steps)
"""


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_used_model_is_pickled_and_resumes_on_another_backend(kind, tmp_path):
    model = tiny(kind, tie_embeddings="all", label_smoothing=0.2)
    data = model.make_dataset(SOURCE, TARGET, lengths=1)
    model.compile()
    model.fit(data, verbose=0)
    found = model.generate(SOURCE, max_length=5, return_details=True)
    copy = pickle.loads(pickle.dumps(model))
    assert copy.get_config() == model.get_config()
    assert [weight.name for weight in copy.weights].count("embeddings") == 1
    assert_close(copy.generate(SOURCE, max_length=5, return_details=True).scores, found.scores)
    model.save(tmp_path / "model.keras")
    run_python("-c", RESUME, backend=NEXT_BACKEND, cwd=tmp_path)
    with np.load(tmp_path / "out.npz") as there:
        assert (there["ids"].tolist(), there["steps"]) == (found.token_ids.tolist(), 2)
        assert_close(there["scores"], found.scores)
        assert_close(there["loss"], model.evaluate(data, verbose=0))


@slow
@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("kind", "policy"),
    [
        ("autoregressive", "bfloat16"),
        ("autoregressive", "float16"),
        ("learned", "bfloat16"),
        ("fixed", "float16"),
        ("ctc", "bfloat16"),
    ],
)
def test_mixed_precision_and_xla(kind, policy):
    exact, mixed = tiny(kind, normalize_first=True), tiny(kind, normalize_first=True, dtype=f"mixed_{policy}")
    mixed.compile(jit_compile=BACKEND != "torch")
    options = {"num_beams": 2} if kind == "autoregressive" else {"num_passes": 1}
    wanted, found = (m.generate(SOURCE, max_length=5, return_details=True, **options) for m in (exact, mixed))
    assert_close(found.scores, wanted.scores, 0.08 if policy == "bfloat16" else 0.01)
    assert np.isfinite(
        mixed.fit(mixed.make_dataset(SOURCE, TARGET, lengths=1), verbose=0).history["loss"]
    ).all()
    assert all(np.isfinite(array(weight)).all() for weight in mixed.weights)


@slow
def test_the_logits_carry_the_mask_inside_a_model_of_ones_own(model):
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in INPUTS}
    outer = keras.Model(inputs, ReadMask()(model(inputs)))
    assert_close(outer.predict_on_batch(INPUTS), INPUTS["decoder_token_ids"] > 0)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda _: tiny(start_token_id=0), "padding.*start_token_id=0"),
        (lambda _: tiny(start_token_id=2), "differ.*start_token_id=2, end_token_id=2"),
        (lambda _: tiny(end_token_id=5), "vocabulary of 5"),
        (lambda _: tiny(tie_embeddings=True), "tie_embeddings=True"),
        (lambda _: models.Transformer(5, 6, 1, 1, 2, 2, tie_embeddings="all"), "5 and 6"),
        (lambda model: model(SOURCE), "dictionary.*generate"),
        (lambda model: model(INPUTS | {"encoder_token_ids": SOURCE[:1]}), "equal batches"),
        (lambda model: model.generate([3, 4], max_length=3), "single sequence in a list"),
        (lambda model: model.generate(["cat"], max_length=3), "'cat'"),
        (lambda model: model.generate([], max_length=3), "no sequences"),
        (lambda model: model.generate([[3], [5]], max_length=3), r"sources\[1\]` holds 5"),
        (lambda model: model.generate([[1.5]], max_length=3), "holds 1.5"),
        (lambda model: model.make_dataset([[3]], [[3, 2, 4]]), r"targets\[0\].*end token"),
        (lambda model: model.make_dataset([[3]], [[3], [4]]), "1 and 2"),
    ],
)
def test_bad_input_is_named(model, action, message):
    with pytest.raises(ValueError, match=message):
        action(model)


def test_sample_weights_may_come_from_a_generator(model):
    ((_, _, weights),) = model.make_dataset([[3]], [[4]], sample_weight=iter([2.0]))
    assert weights.tolist() == [2]


def test_weights_are_saved_under_their_own_names(tmp_path):
    untied, tied = tiny(), models.Transformer(5, 5, 1, 2, 4, 6, tie_embeddings="target")
    untied.save_weights(tmp_path / "a.weights.h5")
    with h5py.File(tmp_path / "a.weights.h5") as file:
        assert {"source_embedding", "target_embedding", "output_dense"} <= set(file)
    tied.load_weights(tmp_path / "a.weights.h5")
    assert_close(tied.target_embedding.embeddings, untied.target_embedding.embeddings)


@pytest.mark.parametrize("kind", ["autoregressive", "learned"])
def test_generate_on_many_shapes_traces_few(kind, monkeypatch):
    model, shapes = tiny(kind), []
    whole = model.generate(SOURCE, max_length=14)
    encode = model._encode
    monkeypatch.setattr(model, "_encode", lambda source: shapes.append(source.shape) or encode(source))
    for index in range(22):
        rows, max_length = 2 + index % 3, 2 + index % 13
        source = np.pad(SOURCE[:rows], ((0, 0), (0, index)))
        found = model.generate(source.tolist() if index % 2 else source, max_length=max_length)
        assert found.tolist() == whole[:rows, :max_length].tolist()
    assert len(shapes) == (22 if BACKEND == "torch" else 1)


def test_seeded_samples_are_those_of_the_first_release(model):
    found = model.generate(SOURCE, max_length=5, temperature=50.0, seed=4)
    assert found.tolist() == [[4, 4, 4, 3, 4], [4, 4, 2, 0, 0], [2, 0, 0, 0, 0], [2, 0, 0, 0, 0]]
