"""`NonAutoregressiveTransformer` against its equations."""

import functools
import itertools

import keras
import numpy as np
import pytest
from scipy.special import log_softmax

from keras_seqlab import models
from tests.helpers import ReadMask, array, assert_close, quick_on_torch_only, randomize
from tests.reference import search, transformer

SOURCE = np.array([[3, 4, 1, 2], [4, 3, 0, 0], [0, 0, 5, 3], [0, 2, 0, 4]])
# With an end token, without, with holes, and empty.
TARGET = np.array([[3, 4, 5, 2], [4, 5, 0, 0], [0, 5, 0, 3], [2, 0, 0, 0]])
INPUTS = {"encoder_token_ids": SOURCE, "decoder_token_ids": TARGET}
slow = pytest.mark.slow


def make(length, size=6, **options):
    options |= {"length_mode": length, "max_target_length": size, "dropout": 0, "normalize_first": True}
    model = models.NonAutoregressiveTransformer(6, 6, 1, 2, 8, 6, seed=0, **options)
    randomize(model, seed=4)
    return model


tiny = functools.cache(make)


def token_logits(model, source, ids):
    return transformer.encoder_decoder(model, source[source > 0], np.array(ids), causal=False)[1]


def length_scores(model, source):
    memory, _ = transformer.encoder_decoder(model, source[source > 0], [1])
    kernel, bias = model.length_dense.get_weights()
    own, by_offset = np.split(memory.mean(axis=0) @ kernel + bias, [model.max_target_length])
    return log_softmax([score + by_offset[len(own) + n - len(memory)] for n, score in enumerate(own)])


def candidates(model, source, num_passes, num_lengths, banned=()):
    logits = functools.partial(token_logits, model, source)
    if model.length_mode == "fixed":
        return [search.mask_predict(logits, model.max_target_length, num_passes, True, banned)]
    scores, found = length_scores(model, source), []
    for length in np.argsort(-scores)[:num_lengths]:
        ids, total = search.mask_predict(logits, length, num_passes, False, banned) if length else ([], 0)
        found.append(([*ids, search.END], total + scores[length]))
    return sorted(found, key=lambda pair: -pair[1] / len(pair[0]))


def assert_generates(model, num_lengths, passes, banned=()):
    size = model.max_target_length
    for num_passes in passes:
        options = {"num_passes": num_passes, "num_lengths": num_lengths, "n_best": num_lengths}
        found = model.generate(SOURCE, return_details=True, suppress_tokens=banned, **options)
        wanted = [candidates(model, source, num_passes, num_lengths, banned) for source in SOURCE]
        assert found.token_ids.tolist() == [[search.padded(ids, size) for ids, _ in row] for row in wanted]
        assert_close(found.scores, [[total / len(ids) for ids, total in row] for row in wanted])
    return found, options


@pytest.mark.parametrize(("length", "num_lengths"), [("learned", 6), pytest.param("fixed", 1, marks=slow)])
def test_mask_predict_follows_the_paper(length, num_lengths):
    model = tiny(length)
    found, options = assert_generates(model, num_lengths, (1, 2, 4, 9))
    cut = model.generate(SOURCE, max_length=2, return_details=True, **options)
    assert cut.token_ids.tolist() == found.token_ids[..., :2].tolist()
    assert cut.finished.tolist() == (found.finished & (found.lengths <= 2)).tolist()
    commonest = np.bincount(found.token_ids.ravel(), minlength=6)[3:].argmax() + 3
    assert commonest not in assert_generates(model, num_lengths, [2], [commonest])[0].token_ids
    longer = model.generate(SOURCE, max_length=8, **options | {"n_best": None})
    assert longer.tolist() == [search.padded(row, 8) for row in found.token_ids[:, 0].tolist()]


@slow
@pytest.mark.parametrize("length", ["fixed", "ctc"])
def test_a_diverged_model_is_named(length):
    model = make(length)
    model.output_dense.bias.assign(np.full(6, np.nan, "float32"))
    with pytest.raises(ValueError, match="NaN for input 0"):
        model.generate(SOURCE)


@slow
def test_every_width_of_the_decoder_gives_the_same():
    model = make("learned", 64)
    for length in (8, 9, 22, 23, 63):
        model.length_dense.bias.assign(99 * (np.arange(192) == length).astype("float32"))
        assert (assert_generates(model, 1, [2])[0].lengths == length + 1).all()


@pytest.mark.parametrize("length", [pytest.param("learned", marks=slow), "fixed"])
def test_evaluate_scores_the_first_pass(length):
    model, row_weights = tiny(length), np.array([1, 2, 0.5, 3], "float32")
    losses, right, weights, length_losses = [], [], [], []
    for source, target, weight in zip(SOURCE, TARGET, row_weights, strict=True):
        labels = target[target > 2].tolist()
        if length == "learned":
            length_losses.append(-length_scores(model, source)[len(labels)])
        else:
            labels.append(search.END)
        if labels:
            hidden = [1] * (len(labels) if length == "learned" else 6)
            for scores, label in zip(
                log_softmax(token_logits(model, source, hidden), -1), labels, strict=False
            ):
                losses.append(-0.9 * scores[label] - 0.1 * scores.mean())
                right.append(scores.argmax() == label)
                weights.append(weight)
    loss = np.average(losses, weights=weights)
    loss += 0.1 * np.average(length_losses, weights=row_weights) if length_losses else 0
    model.compile()
    found = model.test_on_batch(INPUTS, TARGET, row_weights, return_dict=True)
    assert_close(found["loss"], loss)
    assert_close(found["tokens_accuracy"], np.average(right, weights=weights))


@slow
@pytest.mark.parametrize("length", ["learned", "fixed"])
def test_training_hides_a_uniform_count_and_shows_the_rest(length):
    model = tiny(length)
    inputs = {name: np.tile(ids[:1], (1200, 1)) for name, ids in INPUTS.items()}
    logits = model(inputs, training=True)["tokens"]
    hidden, labels = array(ReadMask()(logits)) > 0, [3, 4, 5] if length == "learned" else [3, 4, 5, 2]
    count = len(labels)
    assert not hidden[:, count:].any()
    assert_close(np.bincount(hidden.sum(axis=1)) / 1200, [0, *[1 / count] * count], 0.04)
    assert_close(hidden[:, :count].mean(axis=0), [(count + 1) / 2 / count] * count, 0.04)
    for row in range(6):
        ids = np.where(hidden[row, :count], 1, labels).tolist() + [1] * (2 if length == "fixed" else 0)
        steps = np.flatnonzero(hidden[row])
        assert_close(array(logits)[row, steps], token_logits(model, SOURCE[0], ids)[steps])


@slow
@pytest.mark.parametrize("length", ["learned", "fixed"])
def test_fit_draws_anew_at_each_step_and_counts_hidden_tokens_alone(length):
    model, twin = make(length), make(length)
    model.compile(keras.optimizers.SGD(0.0))
    history = model.fit(INPUTS, TARGET, epochs=3, shuffle=False, verbose=0).history
    assert len(set(history["loss"])) == 3
    labels = np.array([[3, 4, 5, 2], [4, 5, 2, 0], [5, 3, 2, 0], [2, 0, 0, 0]])
    if keras.backend.backend() == "torch":  # where `fit` builds by running the model once
        twin.seed_generator.state.assign(model.seed_generator.state - np.array([0, 3], "int32"))
    for accuracy in history["tokens_accuracy"]:
        logits = twin(INPUTS, training=True)["tokens"]
        hidden = array(ReadMask()(logits))[:, :4] > 0
        assert_close(accuracy, (array(logits)[:, :4].argmax(axis=-1) == labels)[hidden].mean())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: tiny("guessed"), "length_mode='guessed'"),
        (lambda: tiny("fixed", 0), "max_target_length=0"),
        (lambda: tiny("fixed").generate(SOURCE, num_passes=0), "num_passes=0"),
        (lambda: tiny("fixed").generate(SOURCE, max_length=0), "max_length=0"),
        (lambda: tiny("fixed").generate(SOURCE, num_lengths=2), "at most 1.*num_lengths=2"),
        (lambda: tiny("ctc").generate(SOURCE, num_lengths=2), "at most 1.*num_lengths=2"),
        (lambda: tiny("ctc").generate(SOURCE, suppress_tokens=[6]), "suppress_tokens` holds 6"),
        (lambda: tiny("ctc").generate(SOURCE, suppress_tokens=[2]), "allow the end token"),
        (lambda: tiny("learned").generate(SOURCE, suppress_tokens={3, 4, 5}), "one ordinary token"),
        (lambda: make("ctc").compile(loss="sparse_categorical_crossentropy"), "Leave `loss` out"),
        (lambda: make("ctc").compile(loss="ctc"), "Keras's own CTC"),
        (lambda: make("ctc").compile(loss={"tokens": keras.losses.CTC()}), "Keras's own CTC"),
        (lambda: make("ctc", steps_per_token=0), "steps_per_token=0"),
        (lambda: make("learned", steps_per_token=2), "needs length_mode='ctc'"),
        (lambda: tiny("learned").generate(SOURCE, n_best=2), "n_best=2"),
        (lambda: tiny("learned").make_dataset([[3]], [[3] * 6]), r"targets\[0\]` takes 7.*max_target_length"),
        (
            lambda: tiny("fixed")(INPUTS | {"decoder_token_ids": np.full((4, 6), 3)}),
            "holds 6.*max_target_length",
        ),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.parametrize("option", ["prefix", "bad_words_ids", "no_repeat_ngram_size", "num_beams"])
def test_options_that_need_an_order_are_refused(option):
    with pytest.raises(TypeError, match=f"no option `{option}`.*`Transformer`"):
        tiny("learned").generate(SOURCE, **{option: 2})


@functools.cache
def varied(steps_per_token):
    """A model for CTC whose choice changes from step to step."""
    model = make("ctc", 4, steps_per_token=steps_per_token)
    for weight in model.weights:
        scale = 4 if "split_dense" in weight.path else 1 / 3
        weight.assign(weight * scale * (weight.name not in ("bias", "beta")) + (weight.name == "gamma"))
    return model


def ctc_scores(model, source):
    """Each decoder step's log-probabilities."""

    def weights(layer):
        return [weight.astype("float64") for weight in layer.get_weights()]

    memory, _ = transformer.encoder_decoder(model, source[source > 0], [1])
    kernel, bias = weights(model.split_dense)
    x = (memory @ kernel + bias).reshape(-1, 8) + 8**0.5 * weights(model.target_embedding)[0][search.START]
    x, (block,) = x + transformer.sinusoids(len(x), 8), model.decoder_blocks
    x = transformer.decoder_block(weights(block), x, memory, normalize_first=True, causal=False)
    kernel, bias = weights(model.output_dense)
    return log_softmax(transformer.layer_norm(x, *weights(model.decoder_norm)) @ kernel + bias, axis=-1)


def collapsed(path):
    return [token for token, _ in itertools.groupby(path) if token]


@pytest.mark.parametrize("steps_per_token", [2, pytest.param(3, marks=slow)])
def test_ctc_writes_its_likeliest_alignment(steps_per_token):
    model, sources = varied(steps_per_token), np.random.default_rng(0).integers(0, 6, (8, 4))
    sources[:, 1] = np.maximum(sources[:, 1], 1)
    sources[::2, 2:] = 0
    for banned in ([], [4]):
        found = model.generate(sources, suppress_tokens=banned, batch_size=4, return_details=True)
        scores = [
            np.where(np.isin(range(6), [1, 2, *banned]), -np.inf, ctc_scores(model, s)) for s in sources
        ]
        wanted = [[*collapsed(steps.argmax(axis=-1)), search.END][:4] for steps in scores]
        assert found.token_ids.tolist() == [search.padded(ids, 4) for ids in wanted]
        assert_close(found.log_probabilities, np.array([steps.max(axis=-1).sum() for steps in scores]))
        assert banned or set(found.finished) == {True, False}


@quick_on_torch_only
def test_the_ctc_loss_sums_every_alignment():
    model, row_weights = varied(2), np.array([1, 2, 0.5, 3], "float32")
    sources = np.array([[3, 4, 0], [0, 5, 0], [4, 0, 3], [5, 0, 0]])
    targets = np.array([[3, 3, 5, 2], [1, 4, 5, 0], [0, 5, 0, 3], [4, 4, 2, 0]])  # the last has no alignment
    losses, right, weights = [], [], []
    for source, target, weight in zip(sources, targets, row_weights, strict=True):
        scores, labels = ctc_scores(model, source), target[target > 2].tolist()
        paths = [p for p in itertools.product(range(6), repeat=len(scores)) if collapsed(p) == labels]
        losses.append(-np.log(sum(np.exp(scores[range(len(p)), p].sum()) for p in paths)) if paths else 0)
        written = search.padded(collapsed(scores.argmax(axis=-1)), 4)
        right += [found == label for found, label in zip(written, labels, strict=False)]
        weights += [weight] * len(labels)
    model.compile()
    inputs = {"encoder_token_ids": sources, "decoder_token_ids": targets}
    found = model.test_on_batch(inputs, targets, row_weights, return_dict=True)
    assert_close(found["loss"], np.mean(row_weights * losses))
    assert 0 < found["tokens_accuracy"] < 1
    assert_close(found["tokens_accuracy"], np.average(right, weights=weights))


def test_targets_that_ctc_cannot_write_are_reported():
    with pytest.warns(UserWarning, match=r"2 of the 3 targets.*targets\[1\].*steps_per_token"):
        tiny("ctc").make_dataset([[3], [3], [3]], [[4, 5], [4, 4], [3, 4, 5]])


def test_a_start_token_is_no_part_of_the_target():
    model, started = tiny("learned"), np.pad(TARGET, [(0, 0), (1, 0)], constant_values=1)
    logits = model(INPUTS | {"decoder_token_ids": started})["tokens"]
    assert_close(logits[:, :4], model(INPUTS)["tokens"])


def test_weights_for_each_token_must_cover_the_end_token():
    with pytest.raises(ValueError, match=r"sample_weight\[0\].*or 3.*Received 2"):
        tiny("learned").make_dataset([[3]], [[4, 5]], sample_weight=[[1.0, 1.0]])
