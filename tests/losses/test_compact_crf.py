"""What only the compact CRF can get wrong. `test_crf.py` checks both forms against enumeration."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlab as ksl
from keras_seqlab import _backend
from tests.helpers import (
    MASK,
    SLOW_WHERE_COMPILED,
    array,
    assert_close,
    derivative,
    finite_differences,
    gradients,
    normal,
    quick_on_torch_only,
    randomize,
    with_filler,
)
from tests.losses.test_crf import BIO, SCORES, TAGS, build, row_losses

X = with_filler(SCORES, MASK, 0)
# B is too unlikely for float32 to hold its probability, and then I, which needs that B, pays it back.
UNDERFLOWING = SCORES + np.array(
    [[0, -128, -128], [0, -128, 128], [0, 0, 0], [0, -64, 0], [0, 0, 0]], "float32"
)


def tagger(compact, dtype=None):
    layers = [
        keras.layers.Masking(),
        keras.layers.Dense(3, dtype=dtype),
        ksl.layers.CRF(3, allowed_transitions=BIO, compact=compact, dtype=dtype),
    ]
    model = keras.Sequential([keras.Input((None, 3)), *layers])
    randomize(model)
    model.compile(keras.optimizers.SGD(0.1), ksl.losses.CRF(), metrics=[ksl.metrics.TokenAccuracy()])
    return model


def hard_case(name):
    layer, weights = build(None if name == "wide transitions" else BIO, compact=True)
    scores = UNDERFLOWING.copy()
    if name == "wide transitions":
        weights[0][:, 2] = -128, 0, -128
        layer.set_weights(weights)
    elif name == "ruled-out tags":
        scores = np.where(np.eye(3, dtype=bool)[(TAGS + 1) % 3], -np.inf, SCORES)
    return layer, weights, scores


@pytest.mark.parametrize(
    "name",
    [
        "wide scores",
        *(pytest.param(name, marks=SLOW_WHERE_COMPILED) for name in ("wide transitions", "ruled-out tags")),
    ],
)
def test_where_a_product_of_exponentials_underflows(name):
    layer, weights, scores = hard_case(name)
    allowed, exact = layer.allowed_transitions, np.maximum(scores, -1e3).astype("float64")
    losses = ksl.losses.CRF(reduction=None)(TAGS, layer(scores, mask=MASK))
    assert_close(losses, row_losses(weights, exact, allowed))
    found = gradients(
        lambda x: ksl.losses.CRF()(TAGS, layer(x, mask=ops.array(MASK))), layer, scores, graph=True
    )
    assert_close(
        found, finite_differences(lambda: row_losses(weights, exact, allowed).mean(), [exact, *weights])
    )


@quick_on_torch_only
@pytest.mark.parametrize("scores", [SCORES, UNDERFLOWING], ids=["usual", "underflowing"])
def test_second_derivatives(scores):
    (layer, weights), direction = build(BIO, compact=True), normal(*SCORES.shape, seed=2)
    slope = derivative(lambda x: ksl.losses.CRF()(TAGS, layer(x, mask=ops.array(MASK))))
    found = gradients(lambda x: ops.sum(slope(x) * ops.array(direction)), layer, scores, graph=True)
    exact = scores.astype("float64")

    def along():
        above, below = (row_losses(weights, exact + sign * 1e-3 * direction, BIO) for sign in (1, -1))
        return (above - below).mean() / 2e-3

    assert_close(found, finite_differences(along, [exact, *weights], 1e-3))


@quick_on_torch_only
def test_vmap():
    layer, weights = build(BIO, compact=True)
    found = _backend.vmap(
        lambda x: ksl.losses.CRF(reduction=None)(TAGS, layer(x, mask=ops.array(MASK))),
        ops.array(np.stack([SCORES, UNDERFLOWING])),
    )
    assert_close(found, np.stack([row_losses(weights, x, BIO) for x in (SCORES, UNDERFLOWING)]))


def test_predict_over_several_batches_keeps_the_transitions_and_the_mask():
    found, wanted = (tagger(compact).predict(X, batch_size=2, verbose=0) for compact in (True, False))
    assert found.shape == (5, 5 + 3 + 2, 1, 3 + 1)
    best = ksl.decoding.viterbi(wanted, MASK)
    np.testing.assert_array_equal(ksl.decoding.viterbi(found), best)
    np.testing.assert_array_equal(np.concatenate(ksl.decoding.viterbi(list(found))), best[MASK])
    assert_close(ksl.decoding.tag_probabilities(found), ksl.decoding.tag_probabilities(wanted, MASK))
    assert_close(ksl.losses.CRF()(TAGS, found), ksl.losses.CRF()(TAGS, wanted, mask=MASK))
    assert (found.argmax(-1)[:, :5][MASK] == 3).all()  # no tag, so that looking up its name fails


def test_a_mask_may_come_after_the_layer():
    layer, weights = build(BIO, compact=True)
    outputs, best = layer(SCORES), ksl.decoding.viterbi(build(BIO)[0](SCORES, mask=MASK))
    assert_close(ksl.losses.CRF(reduction=None)(TAGS, outputs, mask=MASK), row_losses(weights, SCORES, BIO))
    np.testing.assert_array_equal(ksl.decoding.viterbi(outputs, MASK), best)
    accuracy = ksl.metrics.TokenAccuracy()
    accuracy.update_state(best, outputs, mask=MASK)
    assert_close(accuracy.result(), 1.0)
    for refusing in ksl.decoding.viterbi, lambda x, mask: ksl.losses.CRF()(TAGS, x, mask=mask):
        with pytest.raises(ValueError, match=r"`mask` needs the shape \(batch, time\), here \(5, 5\)"):
            refusing(outputs, np.ones((5, 6), bool))


@quick_on_torch_only
@pytest.mark.parametrize("dtype", [None, "mixed_float16"])
def test_buckets_metrics_and_the_callback_agree_with_the_potentials(dtype):
    lengths, results = [5, 3, 4, 2], []
    x, y = (
        [row[:length] for row, length in zip(part, lengths, strict=False)] for part in (X, TAGS.clip(0, 1))
    )
    for compact in (True, False):
        data, model = ksl.data.BucketedDataset(x, y, batch_size=2, lengths=2, seed=0), tagger(compact, dtype)
        callback = ksl.callbacks.LabellingMetrics(data, [ksl.metrics.label_accuracy])
        logs = model.fit(data, callbacks=[callback], shuffle=False, verbose=0).history
        results.append((logs, data.predict(model, decode=ksl.decoding.viterbi)))
    assert_close(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


@quick_on_torch_only
def test_a_dataset_finds_the_steps_of_a_model_without_a_mask():
    model = keras.Sequential([keras.Input((None, 3)), build(BIO, compact=True)[0]])
    rows = [SCORES[0], SCORES[1, :3]]
    wanted = [ksl.decoding.viterbi(build(BIO)[0](row[None]))[0].tolist() for row in rows]
    data = ksl.data.BucketedDataset(rows, wanted, lengths=1)
    assert data.predict(model, decode=ksl.decoding.viterbi) == wanted
    callback = ksl.callbacks.LabellingMetrics(data, [ksl.metrics.label_accuracy])
    callback.set_model(model)
    model.compile(loss=ksl.losses.CRF())
    callback.on_epoch_end(0, logs := {})
    assert logs == {"val_label_accuracy": 1.0}


@quick_on_torch_only
def test_a_dataset_counts_the_steps_behind_subsampling():
    stack = [keras.layers.Masking(), ksl.layers.Subsample(2, mode="mean"), ksl.layers.CRF(3, compact=True)]
    model = keras.Sequential([keras.Input((None, 3)), *stack])
    model.compile(loss=ksl.losses.CRF())
    x = [normal(6, 3), normal(4, 3)]
    assert model.evaluate(ksl.data.BucketedDataset(x, [[0, 1, 2], [1, 0]], lengths=1), verbose=0) > 0
    with pytest.raises(ValueError, match="has 1 targets, but the model gives that sequence 2 steps"):
        model.evaluate(ksl.data.BucketedDataset(x, [[0, 1, 2], [1]], lengths=1), verbose=0)


@quick_on_torch_only
def test_gradients_and_solvers_agree_with_the_potentials():
    def results(model):
        found = ksl.gradients.bptt(model, X, TAGS)
        ksl.solvers.stochastic_meta_descent(model, X, TAGS, epochs=1, verbose=0)
        return [*map(array, keras.tree.flatten(found)), *model.get_weights()]

    assert_close(results(tagger(True)), results(tagger(False)))


READERS = {
    "loss": lambda x: ksl.losses.CRF()(np.zeros((5, max(x.shape[1] - 5, 1))), x),
    "accuracy": lambda x: ksl.metrics.TokenAccuracy()(np.zeros((5, max(x.shape[1] - 5, 1))), x),
    "viterbi": ksl.decoding.viterbi,
    "rows": lambda x: ksl.decoding.tag_probabilities(list(x)),
}


@pytest.mark.parametrize("reader", READERS)
def test_an_output_that_was_cut_or_normalized_is_refused(reader):
    outputs = ops.convert_to_numpy(build(compact=True)[0](SCORES, mask=MASK))
    for changed in outputs[:, :3], outputs[:, :8], ops.convert_to_numpy(ops.softmax(outputs)):
        with pytest.raises(ValueError, match="Pass that output whole"):
            READERS[reader](changed)


def test_the_outputs_of_two_layers_are_decoded_each_with_its_own_but_not_scored_together():
    parts = [array(build(allowed, compact=True)[0](UNDERFLOWING)) for allowed in (None, BIO)]
    wanted = np.concatenate([ksl.decoding.viterbi(part) for part in parts])
    np.testing.assert_array_equal(ksl.decoding.viterbi(np.concatenate(parts)), wanted)
    with pytest.raises(ValueError, match="have different transitions"):
        ksl.losses.CRF()(wanted, np.concatenate(parts))
    score = _backend.compiled(lambda x: ksl.losses.CRF()(wanted, x))
    if _backend.COMPILES_EACH_SHAPE:
        assert np.isnan(array(score(ops.array(np.concatenate(parts), "float32"))))


@pytest.mark.parametrize(
    "reader",
    [
        ksl.decoding.argmax,
        ksl.decoding.ctc_greedy,
        lambda x: ksl.losses.TokenCrossentropy()(TAGS, x),
        lambda x: ksl.losses.CTC()(TAGS, x),
        lambda x: keras.losses.SparseCategoricalCrossentropy(from_logits=True)(TAGS, x),
    ],
)
def test_it_does_not_pass_for_logits(reader):
    with pytest.raises(ValueError, match="shape"):
        reader(build(compact=True)[0](SCORES))
