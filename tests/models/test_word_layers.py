"""`BertTagger` with a recurrent layer and a CRF."""

import itertools
import warnings

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from keras_seqlab.layers import BRNN, GRU, LSTM
from keras_seqlab.models import BertEncoder, BertTagger
from tests.helpers import (
    BACKEND,
    NEXT_BACKEND,
    SLOW_WHERE_COMPILED,
    array,
    assert_close,
    quick_on_torch_only,
    randomize,
    run_python,
)
from tests.reference import crf as reference

PIECES = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat sat new york ##s -"
TOKENIZER = ksl.data.WordPieceTokenizer(PIECES.split())
BIO, BIOES = ["O", "B-x", "I-x"], ["O", "B-x", "I-x", "E-x", "S-x"]
SENTENCES = [["catss", "sat", "news", "york"], [], ["a"]]
TAGS = [["O", "O", "B-x", "I-x"], [], ["B-x"]]
LONG, LONG_TAGS = ["a", "new", "yorks", "cat", "york", "sat"], ["O", "B-x", "I-x", "I-x", "I-x", "O"]
WINDOWS = {"max_length": 6, "overlap": 2}  # three for LONG, of which the second has no word of its own
stock = keras.layers


def blstm(**options):
    return BRNN(LSTM(2, **{"return_sequences": True} | options))


def tagger(labels=BIO, seed=1, dtype=None, **options):
    encoder = BertEncoder(
        TOKENIZER.vocabulary_size, 1, 1, 4, 4, max_sequence_length=16, dropout=0, dtype=dtype
    )
    model = BertTagger(encoder, labels=labels, **options)
    randomize(model, scale=1, seed=seed)
    return model


def batch(model, sentences=SENTENCES, tags=TAGS, **options):
    return model.make_dataset(sentences, tags, TOKENIZER, shuffle=False, **options)[0]


def word_scores(model, x, read=None):
    """For each row, the head's scores at its words, from the layers run on the words of `read` alone."""
    tokens = {key: x[key] for key in ("token_ids", "padding_mask")}
    vectors, found = array(model.encoder(tokens)["sequence_output"]).astype("float32"), []
    for row, own, seen in zip(vectors, x["word_mask"], x["word_mask"] if read is None else read, strict=True):
        if not own.any():
            found.append(np.zeros((0, model.num_tags)))
            continue
        words = row[None, seen] if model.recurrent is None else model.recurrent(row[None, seen])
        found.append(array(model.head(words))[0, own[seen]])
    return found


def is_legal(tags, labels):
    """Whether writing the entities out again gives the same tags."""
    written = ["O"] * len(tags)
    for _, start, stop in ksl.metrics.entities(tags):
        written[start:stop] = ["B-x"] + ["I-x"] * (stop - start - 1)
        if labels == BIOES:
            written[stop - 1] = "E-x" if stop - start > 1 else "S-x"
    return written == tags


def legal_paths(model, scores):
    """The log-probability of each, by enumeration."""
    weights, labels = model.crf.get_weights(), list(model.labels)
    paths = {
        path: reference.score(weights, scores, path)
        for path in itertools.product(range(len(labels)), repeat=len(scores))
        if is_legal([labels[tag] for tag in path], labels)
    }
    log_z = np.logaddexp.reduce(list(paths.values()))
    return {path: score - log_z for path, score in paths.items()}


def lstm(**options):
    return stock.LSTM(2, **{"return_sequences": True} | options)


LAYERS = {
    "ours": blstm,
    "forward": lambda: GRU(3, return_sequences=True),
    "stock": lstm,
    "stock in ours": lambda: BRNN(stock.GRU(2, return_sequences=True)),
    "stock in stock": lambda: stock.Bidirectional(lstm()),
    "ours in stock": lambda: stock.Bidirectional(LSTM(2, return_sequences=True)),
    "stack": lambda: keras.Sequential(
        [lstm(), stock.Dropout(0.5), stock.Dense(3), stock.Bidirectional(lstm())]
    ),
}


@pytest.mark.filterwarnings("error:.*mask")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "ours" else SLOW_WHERE_COMPILED) for name in LAYERS]
)
def test_the_recurrent_layer_reads_words_alone(name, tmp_path):
    model = tagger(recurrent=LAYERS[name]())
    x, _ = batch(model)
    logits = model.predict_on_batch(x)
    assert_close(logits[x["word_mask"]], np.concatenate(word_scores(model, x)))
    assert not logits[~x["word_mask"]].any()
    model.save(tmp_path / "tagger.keras")
    assert_close(keras.saving.load_model(tmp_path / "tagger.keras").predict_on_batch(x), logits)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: blstm(return_sequences=False), "return_sequences=True"),
        (lambda: stock.Bidirectional(stock.LSTM(2)), "return_sequences=True"),
        (lambda: keras.Sequential([blstm(), stock.GRU(2)]), "return_sequences=True"),
        (lambda: lstm(go_backwards=True), "go_backwards=False"),
        (lambda: blstm(return_state=True), "return_state=False"),
        (lambda: blstm(stateful=True), "stateful=False"),
        (lambda: BRNN(lstm(), merge_mode=None), "merge_mode"),
        (lambda: BRNN(stock.RNN(stock.GRUCell(2), return_sequences=True)), "differs between backends"),
        (lambda: keras.Sequential([blstm(), stock.Conv1D(2, 3, padding="same")]), "Conv1D"),
        (lambda: True, "must be a recurrent layer"),
    ],
)
def test_a_layer_that_would_go_wrong_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        tagger(recurrent=make())


@pytest.mark.parametrize("recurrent", [pytest.param(False, marks=SLOW_WHERE_COMPILED), True])
def test_the_default_loss_and_accuracy_are_those_of_the_legal_paths(recurrent):
    model, weights = tagger(recurrent=blstm() if recurrent else None, crf=True), [2.0, 1.0, 0.5]
    x, y, row_weights = batch(model, sample_weight=weights)
    losses, hits = [], []
    for scores, tags in zip(word_scores(model, x), TAGS, strict=True):
        paths, truth = legal_paths(model, scores), tuple(map(BIO.index, tags))
        losses.append(-paths[truth])
        hits.append(np.equal(max(paths, key=paths.get), truth).sum())
    model.compile()
    found = model.test_on_batch(x, y, row_weights, return_dict=True)
    assert_close(found["loss"], np.dot(losses, weights) / 3, 1e-4)
    assert_close(found["accuracy"], np.dot(hits, weights) / 8.5)


@quick_on_torch_only
@pytest.mark.parametrize(("labels", "seed"), [(BIO, 2), (BIO, 3), (BIOES, 4)])
def test_one_pass_decodes_the_whole_sentence_across_windows(labels, seed):
    model = tagger(labels, seed, recurrent=blstm(), crf=True)
    model.head.bias.assign(4 * np.eye(len(labels))[2])  # alone, every word would be I-x
    (x,) = batch(model, [LONG], None, **WINDOWS)
    assert len(x["word_mask"]) == 3
    starts_word = x["token_ids"] > TOKENIZER.vocabulary.index("[MASK]")
    starts_word &= x["token_ids"] != TOKENIZER.vocabulary.index("##s")
    paths = legal_paths(model, np.concatenate(word_scores(model, x, starts_word)))
    best = max(paths, key=paths.get)
    tags = [labels[tag] for tag in best]
    assert model.tag([[], LONG], TOKENIZER, batch_size=2, **WINDOWS) == [[], tags]

    marginals = reference.tag_probabilities(paths, len(labels))[range(len(best)), best]
    found = model.find_entities(" ".join(LONG), TOKENIZER, **WINDOWS)
    spans = [slice(start, stop) for _, start, stop in ksl.metrics.entities(tags)]
    assert [entity.text for entity in found] == [" ".join(LONG[span]) for span in spans]
    assert_close([entity.probability for entity in found], [marginals[span].mean() for span in spans], 1e-4)
    assert max(span.stop - span.start for span in spans) > 3  # so it spans windows

    data, seen = model.make_dataset([LONG, [], LONG], [tags, [], tags], TOKENIZER, **WINDOWS), []
    assert [*itertools.chain(*data.predict(model, decode=ksl.decoding.viterbi))] == tags * 2
    callback = ksl.callbacks.LabellingMetrics(data, {"seen": lambda *pair: seen.extend(pair) or 0})
    model.compile()
    callback.set_model(model)
    callback.on_epoch_end(0, {})
    assert seen == [[tags, [], tags]] * 2


@quick_on_torch_only
def test_a_window_may_begin_inside_an_entity_but_a_sentence_may_not():
    model = tagger(crf=True)
    x, y = batch(model, [LONG], [LONG_TAGS], max_length=5, overlap=0)
    transitions, start, end = map(np.float64, model.crf.get_weights())
    transitions[0, 2] = start[2] = -np.inf
    edges = [(start, 0 * end), (0 * end, 0 * end), (0 * end, end)]
    truths = [tuple(row[own]) for row, own in zip(y, x["word_mask"], strict=True)]
    assert truths[1][0] == BIO.index("I-x")
    wanted = [
        -reference.log_probabilities([transitions, *edge], scores)[truth]
        for edge, scores, truth in zip(edges, word_scores(model, x), truths, strict=True)
    ]
    assert_close(ksl.losses.CRF(reduction=None)(y, model(x)), np.array(wanted), 1e-4)


@pytest.mark.parametrize("overlap", [0, 2, 3])
def test_only_the_ends_of_a_sentence_are_not_cut_although_other_windows_see_them(overlap):
    (x,) = batch(tagger(crf=True), [["a", "cat", "sat", "new", "yorks"]], None, max_length=6, overlap=overlap)
    for key, end in ("cut_before", 0), ("cut_after", -1):
        wanted = np.zeros_like(x["word_mask"])
        for row, own in zip(wanted, x["word_mask"], strict=True):
            row[np.flatnonzero(own)[end]] = True
        wanted[end] = False
        np.testing.assert_array_equal(x[key], wanted)


@quick_on_torch_only
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_it_learns_through_windows_and_empty_sentences(dtype):
    keras.utils.set_random_seed(0)
    encoder = BertEncoder(TOKENIZER.vocabulary_size, 1, 1, 16, 8, num_segments=1, dropout=0, dtype=dtype)
    model = BertTagger(encoder, labels=BIO, recurrent=BRNN(LSTM(8, return_sequences=True)), crf=True)
    data = model.make_dataset([LONG, []], [LONG_TAGS, []], TOKENIZER, **WINDOWS)
    model.compile(ksl.optimizers.BertAdam(3e-3, head_rate_factor=10))
    scores = ksl.callbacks.LabellingMetrics(data, [ksl.metrics.entity_f1])
    history = model.fit(data, epochs=12, callbacks=[scores], verbose=0).history
    assert (history["accuracy"][-1], history["val_entity_f1"][-1]) == (1, 1)
    assert model.tag([LONG], TOKENIZER, **WINDOWS) == [LONG_TAGS]


@quick_on_torch_only
def test_a_word_with_a_hyphen_is_one_step_in_raw_text_too():
    model, words = tagger(recurrent=blstm(), crf=True), ["new-york", "cat"]
    model.head.bias.assign([-5.0, 0, 1])
    x, _ = batch(model, [words], [["B-x", "I-x"]])
    paths = legal_paths(model, word_scores(model, x)[0])
    best = max(paths, key=paths.get)
    found = model.find_entities("new-york cat", TOKENIZER)
    assert [entity.text for entity in found] == ["new-york cat"]
    assert_close(found[0].probability, reference.tag_probabilities(paths, 3)[[0, 1], best].mean(), 1e-4)


def test_the_rules_follow_the_labels():
    assert tagger(["NOUN", "VERB"], crf=True).crf.allowed_transitions is None
    with pytest.warns(UserWarning, match="no known scheme.*'X'"):
        assert tagger([*BIO, "X"], crf=True).crf.allowed_transitions is None
    iob1 = [["a", "cat"]], [["O", "I-x"]]
    with pytest.raises(ValueError, match=r"tags\[0\]` goes from 'O' to 'I-x' at word 1.*allowed_transitions"):
        batch(tagger(crf=True), *iob1)
    free = BertTagger.from_config(tagger(crf=True, allowed_transitions=None).get_config())
    assert batch(free, *iob1)[1].tolist() == [[0, 0, 2, 0]]


def test_what_suits_no_crf_is_told(tmp_path):
    model = tagger(crf=True)
    for loss in ("sparse_categorical_crossentropy", "mse", ksl.losses.TokenCrossentropy()):
        with pytest.raises(ValueError, match=r"returns potentials.*ksl\.losses\.CRF"):
            model.compile(loss=loss)
    with pytest.raises(ValueError, match="Pass 'accuracy'"):
        model.compile(metrics=[keras.metrics.SparseCategoricalAccuracy()])
    with pytest.raises(ValueError, match="crf=True"):
        tagger().compile(loss=ksl.losses.CRF())
    model.compile(loss=lambda y, potentials: ksl.losses.CRF()(y, potentials), metrics=["accuracy"])
    with pytest.raises(ValueError, match="`class_weight` weighs each word"):
        batch(model, class_weight={"O": 0.5})
    with pytest.raises(ValueError, match="`class_weight` weighs each word"):
        model.fit(*batch(model), class_weight={"O": 0.5})
    with pytest.raises(ValueError, match=r"sample_weight\[0\]` differs from word to word"):
        batch(model, sample_weight=[[1, 1, 2, 2], 1, 1])
    with pytest.raises(ValueError, match="needs 'word_mask'"):
        model(TOKENIZER(["a cat"]))
    with pytest.raises(ValueError, match=r"no place for crf.*model\.save"):
        model.save_pretrained(tmp_path / "tagger")
    assert not (tmp_path / "tagger").exists()
    with pytest.raises(ValueError, match="True or False"):
        tagger(crf=ksl.layers.CRF(3))
    with pytest.raises(ValueError, match="Pass `crf=True` too"):
        tagger(allowed_transitions=np.ones((3, 3)))


def test_only_the_default_optimizer_gets_a_faster_head():
    def factor(model, *optimizer):
        model.compile(*optimizer)
        return model.optimizer.get_config().get("head_rate_factor", 1)

    assert [factor(tagger(crf=True)), factor(tagger(recurrent=blstm())), factor(tagger())] == [30, 30, 1]
    assert factor(tagger(crf=True), ksl.optimizers.BertAdam()) == 1


def test_a_published_head_is_kept_under_a_crf_and_not_over_a_recurrent_layer(tmp_path):
    plain = tagger()
    plain.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="randomly initialized.*crf"):
        model = BertTagger.from_pretrained(tmp_path, crf=True)
    assert_close(model.head.get_weights(), plain.head.get_weights())
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        model = BertTagger.from_pretrained(tmp_path, recurrent=blstm())  # as wide as the encoder
    assert any("reads `recurrent`, so it is randomly initialized" in str(warning.message) for warning in told)
    assert {"classifier.weight", "recurrent"} <= set(model.loading_report.fresh)
    assert model.labels == plain.labels
    assert not array(model.head.bias).any()
    assert_close(model.encoder.get_weights(), plain.encoder.get_weights())


@keras.saving.register_keras_serializable(package="tests")
class ByHand(BertTagger):
    def build(self, input_shape=None):
        self.recurrent, self.crf = GRU(3, return_sequences=True), ksl.layers.CRF(3)
        for layer in (self.recurrent, self.crf):
            layer.build((None, None, 3))
        super().build(input_shape)

    def call(self, inputs, training=False):
        return self.crf(self.recurrent(super().call(inputs, training)))


@quick_on_torch_only
def test_a_subclass_may_have_layers_of_its_own_under_the_same_names(tmp_path):
    plain = tagger()
    plain.save_pretrained(tmp_path)
    model, (x, _) = ByHand.from_pretrained(tmp_path), batch(plain)
    model.compile(loss=ksl.losses.CRF())
    model.save(tmp_path / "own.keras")
    assert_close(keras.saving.load_model(tmp_path / "own.keras")(x), model.crf(model.recurrent(plain(x))))


@quick_on_torch_only
def test_a_larger_vocabulary_keeps_the_layers():
    model, tokenizer = tagger(recurrent=blstm(), crf=True), ksl.data.WordPieceTokenizer(PIECES.split())
    tokenizer.add_tokens(["catnip"])
    x, _ = batch(model)
    assert_close(model.with_vocabulary(tokenizer)(x), model(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(LoRA is saved|quantize)")
def test_lora_and_quantize(tmp_path):
    model = tagger(recurrent=blstm(), crf=True)
    model.encoder.enable_lora(2)
    (x, y), before = batch(model), [array(weight) for weight in model.trainable_weights]
    model.compile()
    model.train_on_batch(x, y)
    moves = [abs(array(new) - old).max() for new, old in zip(model.trainable_weights, before, strict=True)]
    np.testing.assert_allclose([max(moves[:4]), min(moves[4:])], [3e-5, 9e-4], rtol=0.1)

    model.save(tmp_path / "merged.keras")
    model = keras.saving.load_model(tmp_path / "merged.keras", compile=False)
    wanted = ksl.decoding.tag_probabilities(model.predict_on_batch(x))
    model.quantize("int8")
    model.save(tmp_path / "small.keras")
    small = keras.saving.load_model(tmp_path / "small.keras")
    assert small.head.quantization_mode == "int8"
    assert_close(ksl.decoding.tag_probabilities(small.predict_on_batch(x)), wanted, 0.05)


@pytest.mark.slow
def test_training_goes_on_in_another_process_on_another_backend(tmp_path):
    model = tagger(recurrent=blstm(), crf=True)
    x, y = batch(model, [LONG], [LONG_TAGS], **WINDOWS)
    model.compile(ksl.optimizers.BertAdam(1e-3, epsilon=1e-3, layer_decay=0.5, head_rate_factor=10))
    model.train_on_batch(x, y)
    model.save(tmp_path / "tagger.keras")
    np.savez(tmp_path / "batch.npz", y=y, **x)
    script = """
import keras, numpy as np, keras_seqlab
x, model = dict(np.load("batch.npz")), keras.saving.load_model("tagger.keras")
y = x.pop("y")
model.train_on_batch(x, y)
np.savez("weights.npz", *model.get_weights())
"""
    run_python("-c", script, backend=NEXT_BACKEND, cwd=tmp_path)
    model.train_on_batch(x, y)
    assert_close(list(np.load(tmp_path / "weights.npz").values()), model.get_weights())


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="ONNX is written on TensorFlow")
def test_onnx_takes_the_word_mask_and_gives_the_potentials(tmp_path):
    import onnxruntime

    model = tagger(recurrent=blstm(), crf=True)
    model.export(tmp_path / "tagger.onnx", "onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "tagger.onnx")
    for sentences in SENTENCES, [LONG]:
        (x,) = batch(model, sentences, None)
        assert_close(session.run(None, x)[0], model.predict_on_batch(x), 1e-4)
