"""The CRF's layer, loss and decoders together, against enumeration."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlab as ksl
from keras_seqlab import _backend
from keras_seqlab.losses import _partition
from tests.helpers import (
    MASK,
    AttachMask,
    ReadMask,
    array,
    assert_close,
    derivative,
    finite_differences,
    gradients,
    masked,
    normal,
    quick_on_torch_only,
    randomize,
    with_filler,
)
from tests.reference import crf as reference

SCORES = normal(*MASK.shape, 3)
TAGS = np.where(MASK, [[0, 1, 2, 2, 0], [1, 2, 1, 0, 0], [0, 0, 1, 2, 0], [0, 1, 0, 2, 0], [0] * 5], -100)
BIO = ksl.decoding.allowed_transitions(["O", "B", "I"])
with_and_without_rules = pytest.mark.parametrize("allowed", [None, BIO], ids=["free", "BIO"])
in_both_forms = pytest.mark.parametrize("compact", [False, True], ids=["potentials", "compact"])


def build(allowed=None, compact=False):
    layer = ksl.layers.CRF(3, allowed_transitions=allowed, compact=compact)
    layer.build(SCORES.shape)
    return layer, randomize(layer)


def enumerated(weights, scores, allowed):
    """The log-probability of every path, for each row."""
    if allowed is not None:
        rules = allowed[:-1, :-1], allowed[-1, :-1], allowed[:-1, -1]
        weights = [np.where(rule, weight, -np.inf) for rule, weight in zip(rules, weights, strict=True)]
    return [reference.log_probabilities(weights, row[real]) for row, real in zip(scores, MASK, strict=True)]


def row_losses(weights, scores, allowed=None):
    paths = enumerated(weights, scores, allowed)
    return np.array([-row[tuple(tags[real])] for row, tags, real in zip(paths, TAGS, MASK, strict=True)])


@in_both_forms
@with_and_without_rules
def test_values_and_gradients_with_nan_as_filler(allowed, compact):
    layer, weights = build(allowed, compact)
    scores, padded = SCORES.astype("float64"), with_filler(SCORES, MASK)
    assert_close(
        ksl.losses.CRF(reduction=None)(TAGS, layer(masked(padded, MASK))),
        row_losses(weights, scores, allowed),
    )
    found = gradients(lambda x: ksl.losses.CRF()(TAGS, layer(x, mask=ops.array(MASK))), layer, padded)
    assert_close(
        found, finite_differences(lambda: row_losses(weights, scores, allowed).mean(), [scores, *weights])
    )


def test_the_loop_for_large_potentials_equals_enumeration(monkeypatch):
    monkeypatch.setattr(_partition, "_LARGE", 0)
    test_values_and_gradients_with_nan_as_filler(BIO, compact=False)


@pytest.mark.slow
def test_the_loop_for_large_potentials_in_fit(jit_compile, monkeypatch):
    monkeypatch.setattr(_partition, "_LARGE", 0)
    test_fit_in_sequential_equals_enumeration(jit_compile, compact=False)


@quick_on_torch_only
def test_the_loop_for_large_potentials_has_the_same_higher_derivatives(monkeypatch):
    layer, seeds = build(BIO)[0], ops.array(normal(2, len(MASK)))

    def losses(x):
        return ksl.losses.CRF(reduction=None)(TAGS, layer(x, mask=ops.array(MASK)))

    @_backend.without_gradients
    def rows_of_the_jacobian(x):
        return _backend.vmap(_backend.vjp(lambda x: (losses(x), ()), x)[1], seeds)

    def results():
        slope = derivative(lambda x: ops.sum(losses(x) * seeds[0]))
        second = gradients(lambda x: ops.sum(slope(x) ** 2), layer, with_filler(SCORES, MASK))
        return *second, rows_of_the_jacobian(ops.array(SCORES))

    wanted = results()
    monkeypatch.setattr(_partition, "_LARGE", 0)
    assert_close(results(), wanted)


@in_both_forms
@with_and_without_rules
def test_paths_and_probabilities(allowed, compact):
    layer, weights = build(allowed, compact)
    potentials = layer(masked(with_filler(SCORES, MASK), MASK))
    tags, scores = ksl.decoding.viterbi(potentials, return_log_probabilities=True)
    probabilities = ksl.decoding.tag_probabilities(potentials)
    for row, (paths, real) in enumerate(zip(enumerated(weights, SCORES, allowed), MASK, strict=True)):
        assert tuple(tags[row, real]) == max(paths, key=paths.get)
        assert_close(scores[row], max(paths.values()))
        assert_close(probabilities[row, real], reference.tag_probabilities(paths, 3))
    assert not tags[~MASK].any()
    assert not probabilities[~MASK].any()

    rows = [row[real] for row, real in zip(array(potentials), array(ReadMask()(potentials)) > 0, strict=True)]
    assert [path.tolist() for path in ksl.decoding.viterbi(rows)] == [
        row[real].tolist() for row, real in zip(tags, MASK, strict=True)
    ]
    assert_close(np.concatenate(ksl.decoding.tag_probabilities(rows)), probabilities[MASK])


@in_both_forms
def test_a_mask_passed_by_position_reaches_the_loss(compact):
    layer, weights = build(compact=compact)
    assert_close(ksl.losses.CRF(reduction=None)(TAGS, layer(SCORES, MASK)), row_losses(weights, SCORES))


@in_both_forms
def test_fit_in_sequential_equals_enumeration(jit_compile, compact):
    crf = ksl.layers.CRF(3, allowed_transitions=BIO, compact=compact)
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), keras.layers.Dense(3), crf])
    weights = randomize(model)

    def loss():
        return row_losses(weights[2:], SCORES @ weights[0] + weights[1], BIO).mean()

    x = with_filler(SCORES, MASK, 0)
    model.compile(keras.optimizers.SGD(1.0), ksl.losses.CRF(), jit_compile=jit_compile)
    assert model.jit_compile == jit_compile
    assert_close(model.fit(x, TAGS, shuffle=False, verbose=0).history["loss"], [loss()])
    weights = [old - step for old, step in zip(weights, finite_differences(loss, weights), strict=True)]
    assert_close(model.get_weights(), weights)

    potentials = model.predict(x, verbose=0)
    tags, probabilities = (
        ksl.decoding.viterbi(potentials, MASK),
        ksl.decoding.tag_probabilities(potentials, MASK),
    )
    for row, paths in enumerate(enumerated(weights[2:], SCORES @ weights[0] + weights[1], BIO)):
        assert tuple(tags[row, MASK[row]]) == max(paths, key=paths.get)
        assert_close(probabilities[row, MASK[row]], reference.tag_probabilities(paths, 3))


@in_both_forms
@pytest.mark.parametrize("steps", [1, 200])
def test_without_transitions_it_is_a_softmax_at_each_step(steps, compact):
    scores = 10 * normal(1, steps, 3)
    tags = np.random.default_rng(0).integers(3, size=(1, steps))
    logs = scores - np.logaddexp.reduce(scores.astype("float64"), axis=-1, keepdims=True)
    potentials = ksl.layers.CRF(3, compact=compact)(scores)
    assert_close(ksl.losses.CRF()(tags, potentials), -np.take_along_axis(logs, tags[..., None], -1).sum())
    assert_close(ksl.decoding.tag_probabilities(potentials), np.exp(logs))
    np.testing.assert_array_equal(ksl.decoding.viterbi(potentials), scores.argmax(axis=-1))


def test_known_answers():
    assert_close(ksl.losses.CRF()(np.zeros((1, 3)), ksl.layers.CRF(2)(np.zeros((1, 3, 2)))), 2.079442)

    layer = ksl.layers.CRF(2)
    layer.build((1, 2, 2))
    layer.transitions.assign([[np.log(3), 0], [0, 0]])
    assert_close(ksl.decoding.tag_probabilities(layer(np.zeros((1, 2, 2))))[0, :, 0], [0.666667] * 2)

    scores = np.array([[[3.0, 0, 0], [0, 1, 2]]])
    assert ksl.decoding.viterbi(ksl.layers.CRF(3)(scores)).tolist() == [[0, 2]]
    assert ksl.decoding.viterbi(ksl.layers.CRF(3, allowed_transitions=BIO[:3, :3])(scores)).tolist() == [
        [0, 1]
    ]


@in_both_forms
def test_the_rules_and_the_loss_are_saved(tmp_path, compact):
    layer, weights = build(BIO, compact)
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), layer])
    model.compile("sgd", ksl.losses.CRF(reduction="sum"))
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.layers[-1].compact == compact
    assert_close(
        model.test_on_batch(with_filler(SCORES, MASK, 0), TAGS), row_losses(weights, SCORES, BIO).sum()
    )


@pytest.mark.slow
def test_on_top_of_bert_with_one_tag_a_word():
    """The CRF sees only each word's first piece, so its transitions join words."""
    dtypes = {"token_ids": "int32", "padding_mask": "bool", "word_mask": "bool"}
    inputs = {name: keras.Input((None,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
    tagger = ksl.models.BertTagger(ksl.models.BertEncoder(9, 1, 1, 4, 4), 3)
    model = keras.Model(inputs, ksl.layers.CRF(3)(tagger(inputs)))
    weights = randomize(model)[-3:]
    x = {"token_ids": np.arange(25).reshape(5, 5) % 9, "padding_mask": np.ones_like(MASK), "word_mask": MASK}
    model.compile("sgd", ksl.losses.CRF())
    assert_close(model.test_on_batch(x, TAGS), row_losses(weights, tagger.predict_on_batch(x)).mean())


@in_both_forms
@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (TAGS + 1, "holds 3, outside the range 0 to 2"),
        (np.full_like(TAGS, 2), "tag 2 at step 0 of sequence 0, where `allowed_transitions` forbids"),
        (TAGS[:, :4], r"need tag ids of shape \(5, 5\)"),
    ],
)
def test_bad_tags_are_named(tags, message, compact):
    with pytest.raises(ValueError, match=message):
        ksl.losses.CRF()(tags, build(BIO, compact)[0](AttachMask()([SCORES, MASK])))


def test_bad_shapes_and_rules_are_named():
    with pytest.raises(ValueError, match=r"End the model with `ksl\.layers\.CRF`"):
        ksl.losses.CRF()(TAGS, SCORES)
    with pytest.raises(ValueError, match=r"Put `keras.layers.Dense\(4\)` before it"):
        ksl.layers.CRF(4)(SCORES)
    with pytest.raises(ValueError, match="For a list of BIO or BIOES tags"):
        ksl.layers.CRF(3, allowed_transitions=["O", "B", "I"])
    with pytest.raises(ValueError, match="Every path of 5 tags is forbidden"):
        ksl.decoding.viterbi(ksl.layers.CRF(3, allowed_transitions=np.zeros((3, 3)))(SCORES))
