"""Whatever takes scores gives one answer for logits and for their softmax, or says what is wrong."""

import inspect
import warnings

import keras
import numpy as np
import pytest
from keras import ops
from scipy.special import softmax

import keras_seqlab as ksl
from keras_seqlab import _backend
from tests.helpers import MASK, AttachMask, array, assert_close, gradients, masked, normal, with_filler

pytestmark = pytest.mark.contract

LOGITS = normal(5, 5, 4)
CHANCES = softmax(LOGITS, axis=-1)
TAGS = np.random.default_rng(0).integers(4, size=(5, 5))
TRANSCRIPTS = np.array([[1, 1], [3, 2], [2, 0], [3, 3], [0, 0]])


def accuracy(scores):
    with keras.StatelessScope():
        return metric(TAGS, scores)


def searched(scores, mask, **options):
    search = ksl.decoding.Search(
        lambda table, _: ((), table),
        lambda ids, index, state, table: (ops.take(table, index, axis=1), state),
        **options,
    )
    found = search(scores[:1], max_length=4, return_details=True)
    return [*found.token_ids[0], *found.log_probabilities]


def hypotheses(decode):
    def run(scores, mask, **options):
        found = decode(scores, mask, return_details=True, **options)
        return [number for row in found for number in (*row.label_ids, row.log_probability)]

    return run


def transcripts(scores, mask, **options):
    found = ksl.decoding.CTCDecoder("_ ab", **options)(scores, mask, return_details=True)
    return [number for row in found for number in (len(row.text), row.score)]


def spans(scores, mask, **options):
    found = ksl.decoding.ctc_align(scores, TRANSCRIPTS[:, :1], mask, **options)
    return [number for row in found for span in row for number in span]


metric = ksl.metrics.TokenAccuracy()
ON_TENSORS = {
    "losses.CTC": lambda scores, **options: ksl.losses.CTC(**options)(TRANSCRIPTS, scores),
    "losses.TokenCrossentropy": lambda scores, **options: ksl.losses.TokenCrossentropy(
        label_smoothing=0.1, **options
    )(TAGS, scores),
    "metrics.TokenAccuracy": accuracy,
}
ON_THE_HOST = {
    "decoding.CTCDecoder": transcripts,
    "decoding.Search": searched,
    "decoding.argmax": ksl.decoding.argmax,
    "decoding.ctc_align": spans,
    "decoding.ctc_beam_search": hypotheses(ksl.decoding.ctc_beam_search),
    "decoding.ctc_greedy": hypotheses(ksl.decoding.ctc_greedy),
    "metrics.impossible_rows": lambda scores, mask: ksl.metrics.impossible_rows(TRANSCRIPTS, scores, mask),
}
# These take a CRF's potentials or decoded labels, and so refuse scores.
REFUSING = {
    "losses.CRF": lambda scores: ksl.losses.CRF()(TAGS, scores),
    "decoding.viterbi": ksl.decoding.viterbi,
    "decoding.tag_probabilities": ksl.decoding.tag_probabilities,
} | {
    f"metrics.{name}": lambda scores, name=name: getattr(ksl.metrics, name)(TAGS, scores)
    for name in (
        "entity_f1",
        "entity_scores",
        "label_accuracy",
        "label_error_rate",
        "label_scores",
        "sequence_accuracy",
    )
}
WITHOUT_SCORES = {
    *("losses.MultipleNegativesRanking", "metrics.mean_reciprocal_rank", "metrics.recall_at_k"),
    *("decoding.CTCStream", "decoding.LabelSpan", "decoding.Transcript", "decoding.Word"),
    "decoding.Generated",
    "decoding.Hypothesis",
    "decoding.allowed_transitions",
    "metrics.EntityScores",
    "metrics.LabelScores",
    "metrics.entities",
}
LOSSES = [name for name in ON_TENSORS if name.startswith("losses")]
EXPORTED = {
    f"{space}.{name}": getattr(getattr(ksl, space), name)
    for space in ("losses", "metrics", "decoding")
    for name in getattr(ksl, space).__all__
}
DECODERS = [name for name in ON_THE_HOST if "from_logits" in inspect.signature(EXPORTED[name]).parameters]


def test_nothing_exported_is_left_out():
    assert set(EXPORTED) == {*ON_TENSORS, *ON_THE_HOST, *REFUSING, *WITHOUT_SCORES}


def compiled(name, scores, **options):
    run = _backend.compiled(lambda x, mask: ON_TENSORS[name](masked(x, mask), **options), jit_compile=True)
    return array(run(ops.array(with_filler(scores, MASK)), ops.array(MASK)))


@pytest.mark.parametrize("name", ON_TENSORS)
def test_tensors_give_one_answer_eagerly_and_compiled(name):
    wanted = ON_TENSORS[name](masked(LOGITS, MASK), **({"from_logits": True} if name in LOSSES else {}))
    for scores in (LOGITS, CHANCES):
        assert_close(ON_TENSORS[name](masked(with_filler(scores, MASK), MASK)), wanted)
        assert_close(compiled(name, scores), wanted)


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_the_host_gives_one_answer(name):
    wanted = np.array(ON_THE_HOST[name](LOGITS, MASK))
    assert_close(ON_THE_HOST[name](with_filler(CHANCES, MASK), MASK), wanted)


@pytest.mark.parametrize("name", REFUSING)
def test_the_others_refuse_scores(name):
    with pytest.raises((TypeError, ValueError), match=r"\(batch, time, tags, tags\)|Decode a model's scores"):
        REFUSING[name](CHANCES)


@pytest.mark.parametrize("name", LOSSES + DECODERS)
def test_from_logits_is_obeyed(name):
    def run(scores, **options):
        if name in LOSSES:
            return array(ON_TENSORS[name](masked(scores, MASK), **options))
        return np.array(ON_THE_HOST[name](scores, MASK, **options))

    assert_close(run(CHANCES, from_logits=False), run(LOGITS))
    assert_close(run(CHANCES, from_logits=True), run(CHANCES + 1))
    with pytest.raises(ValueError, match="pass `from_logits=True`"):
        run(LOGITS, from_logits=False)


@pytest.mark.parametrize("name", LOSSES)
def test_compiled_code_that_cannot_raise_gives_nan(name, monkeypatch):
    monkeypatch.setattr(_backend, "values", lambda tensor: None)  # as under `torch.compile`
    assert np.isnan(compiled(name, LOGITS, from_logits=False))


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_pass_the_softmax_and_stay_finite_at_zero(name):
    def gradient(function, x):
        return gradients(lambda x: ON_TENSORS[name](function(x)), AttachMask(), x, graph=True)[0]

    assert_close(gradient(ops.softmax, LOGITS), gradient(lambda x: x, LOGITS))
    assert np.isfinite(gradient(lambda x: x, np.eye(4, dtype="float32")[TAGS.T])).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_softmax_in_16_bits_is_known_after_a_cast(dtype):
    chances = ops.cast(ops.softmax(ops.cast(LOGITS, dtype)), "float32")
    assert_close(ksl.losses.CTC()(TRANSCRIPTS, chances), ksl.losses.CTC()(TRANSCRIPTS, ops.log(chances)))
    run = ON_THE_HOST["decoding.ctc_greedy"]
    assert_close(run(chances, MASK), np.array(run(ops.log(chances), MASK)))


def test_a_softmax_head_gives_the_right_loss_in_fit():
    model = keras.Sequential(
        [keras.Input((None, 2)), keras.layers.Masking(), keras.layers.Dense(2, "softmax")]
    )
    model.set_weights([np.eye(2), np.zeros(2)])
    model.compile(keras.optimizers.SGD(0.0), ksl.losses.CTC())
    x = np.log([[[0.1, 0.9], [0.1, 0.9], [1, 1]]])
    assert_close(model.fit(x, np.array([[1]]), verbose=0).history["loss"], [0.010050])


@pytest.mark.parametrize(
    "head",
    [
        lambda x: keras.layers.Dense(4, "softmax")(x),
        lambda x: keras.layers.TimeDistributed(keras.layers.Dense(4, "softmax"))(x),
        lambda x: keras.Sequential([keras.layers.Softmax()])(x),
        ops.softmax,
    ],
)
def test_the_crf_layer_warns_of_a_softmax_as_the_model_is_made(head):
    with pytest.warns(UserWarning, match="Remove the softmax"):
        ksl.layers.CRF(4)(head(keras.Input((5, 4))))


def test_the_crf_layer_warns_of_probabilities_alone():
    layer = ksl.layers.CRF(4)
    with pytest.warns(UserWarning, match="Remove the softmax"):
        potentials = layer(with_filler(CHANCES, MASK), mask=MASK)
    assert_close(potentials[0, :, 0], CHANCES[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        layer(LOGITS, mask=MASK)
        layer(LOGITS, mask=np.zeros_like(MASK))
        layer(keras.layers.Dense(4)(keras.Input((5, 4))))
