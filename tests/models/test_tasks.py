"""The fine-tuning heads and the calls on strings, with `transformers` as the oracle."""

import keras
import numpy as np
import pytest
import torch

import keras_seqlab as ksl
from keras_seqlab import _inference
from keras_seqlab.models import BertClassifier, BertEncoder, BertPretrainer, BertSpanExtractor, BertTagger
from tests.helpers import assert_close, randomize
from tests.models.peers import (
    PAIRS,
    POSITIONS,
    REAL,
    TEXTS,
    TOKENIZER,
    X,
    assert_same_parameters,
    convert,
    load_quietly,
    make_peer,
    reopen,
    run_peer,
)

NAMES = {0: "pets", 1: "places", 2: "other"}
TAGS = {0: "O", 1: "B-x", 2: "I-x"}
SENTENCES = [["Unbelievable", "cats", "sat"], ["a", "\u200b", "b"], ["New York"]]
TRUE_TAGS = [["B-x", "I-x", "O"], ["O", "B-x", "O"], ["B-x"]]


def through_a_file(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def scores_of(model, x, y, logits, weights=None):
    """The default loss and metrics for these logits, without the cost of compiling a step."""
    x, y, logits = keras.tree.map_structure(keras.ops.convert_to_tensor, (x, y, logits))
    model.compile()
    loss = model.compute_loss(x, y, logits, weights)
    return {**model.compute_metrics(x, y, logits, weights), "loss": loss}


def test_sentence_vectors(tmp_path):
    peer = make_peer("BertModel")
    encoder = convert(peer, BertEncoder, tmp_path)
    hidden = [run_peer(peer, TOKENIZER(text)).last_hidden_state[0].numpy() for text in TEXTS]
    means = np.array([steps.mean(axis=0) for steps in hidden])
    assert_close(encoder.embed(TEXTS, TOKENIZER), means)
    assert_close(
        encoder.embed(iter(TEXTS), TOKENIZER, pooling="cls"), np.array([steps[0] for steps in hidden])
    )
    assert_close(
        encoder.embed(TEXTS, TOKENIZER, normalize=True), means / np.linalg.norm(means, axis=1)[:, None]
    )
    cut = encoder.embed(["a b a b", "a b", "a b"], TOKENIZER, max_length=4, truncate=True)
    assert_close(cut, means[[2, 2, 2]])
    assert encoder.embed([], TOKENIZER).shape == (0, 8)


def test_filling_masks(tmp_path):
    peer = make_peer("BertForMaskedLM", vocab_size=TOKENIZER.vocabulary_size + 2)
    model = convert(peer, BertPretrainer, tmp_path)
    texts = ["[MASK] sat.", "The [MASK] sat the [MASK].", "[MASK]"]
    for text, masks in zip(texts, model.fill_mask(texts, TOKENIZER, top_k=99), strict=True):
        x = TOKENIZER(text)
        expected = run_peer(peer, x).logits.softmax(-1).numpy()[x["token_ids"] == TOKENIZER.mask_token_id]
        for guesses, chances in zip(masks, expected[:, :-2], strict=True):
            order = np.argsort(-chances)
            assert [(g.token_id, g.token) for g in guesses] == [(i, TOKENIZER.vocabulary[i]) for i in order]
            assert_close([guess.probability for guess in guesses], chances[order])


def test_one_label_for_a_pair(tmp_path):
    peer = make_peer("BertForSequenceClassification", id2label=NAMES, classifier_dropout=0.25)
    model = through_a_file(convert(peer, BertClassifier, tmp_path / "theirs"), tmp_path)
    exported = reopen(model, tmp_path / "ours", "AutoModelForSequenceClassification")
    assert_same_parameters(peer, exported)
    assert (exported.config.id2label, exported.config.classifier_dropout) == (NAMES, 0.25)

    chances = run_peer(peer).logits.softmax(-1).numpy()
    assert_close(model.score(TEXTS, TOKENIZER, pairs=PAIRS), chances)
    labels = model.classify(TEXTS, TOKENIZER, pairs=PAIRS)
    assert [label.name for label in labels] == [NAMES[best] for best in chances.argmax(axis=1)]
    assert_close([label.probability for label in labels], chances.max(axis=1))
    ranked = model.classify(TEXTS, TOKENIZER, pairs=PAIRS, top_k=2)
    assert_close([[label.probability for label in row] for row in ranked], np.sort(chances)[:, :0:-1])


@pytest.mark.parametrize(
    ("problem", "targets", "expected"),
    [
        ("single_label_classification", ["other", 0, "places"], np.array([2, 0, 1])),
        ("multi_label_classification", [["other", "pets"], [], [0, 1, 0]], [[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        ("regression", [[1, 2, 3], [0.5, 0, -1], [4, 4, 4]], [[1, 2, 3], [0.5, 0, -1], [4, 4, 4]]),
        (None, [0.5, 2, -1], [[0.5], [2], [-1]]),
    ],
)
def test_each_task_has_the_loss_of_transformers(tmp_path, monkeypatch, problem, targets, expected):
    peer = make_peer(
        "BertForSequenceClassification", problem_type=problem, id2label=NAMES if problem else {0: "y"}
    )
    model = convert(peer, BertClassifier, tmp_path)
    model.save_pretrained(tmp_path)
    assert through_a_file(BertClassifier.from_pretrained(tmp_path), tmp_path).task == model.task
    x, y = model.make_dataset(["a", "a b", "a b b"], targets, TOKENIZER, shuffle=False)[0]
    np.testing.assert_array_equal(y, expected)
    outputs = run_peer(peer, x, labels=y if y.ndim == 2 else y.astype("int64"))
    logits = outputs.logits.numpy()
    scores = scores_of(model, x, y, logits)
    assert_close(scores["loss"], outputs.loss.item())

    monkeypatch.setattr(_inference, "outputs", lambda *_: np.array([[2.0, -1, 3]])[:, : model.num_classes])
    if model.task == "regression":
        assert_close(scores["mean_absolute_error"], np.abs(logits - y).mean())
        assert model.score("a", TOKENIZER).tolist() == [2, -1, 3][: model.num_classes]
    elif model.task == "multi_label":
        assert_close(scores["accuracy"], np.mean((logits > 0) == y))
        labels = model.classify("a", TOKENIZER)
        assert [(x.name, round(x.probability, 4)) for x in labels] == [("other", 0.9526), ("pets", 0.8808)]
        assert model.classify("a", TOKENIZER, threshold=0.99) == []
    else:
        assert_close(scores["accuracy"], np.mean(logits.argmax(axis=1) == y))
        assert model.classify("a", TOKENIZER).name == "other"


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")  # it has made no step yet
def test_the_tagger_reads_and_learns_each_words_first_piece(tmp_path):
    peer = make_peer("BertForTokenClassification", id2label=TAGS)
    model = convert(peer, BertTagger, tmp_path / "theirs")
    model.compile()
    model = through_a_file(model, tmp_path)
    assert_same_parameters(peer, reopen(model, tmp_path / "ours", "AutoModelForTokenClassification"))

    x, y = model.make_dataset(SENTENCES, TRUE_TAGS, TOKENIZER, lengths=[POSITIONS], shuffle=False)[0]
    firsts = x["word_mask"]
    assert [np.flatnonzero(row).tolist() for row in firsts] == [[1, 4, 6], [1, 2, 3], [1]]
    assert y[firsts].tolist() == [1, 2, 0, 0, 1, 0, 1]
    expected = run_peer(peer, x, labels=np.where(firsts, y, -100).astype("int64"))
    best = expected.logits.numpy().argmax(axis=-1)
    assert_close(model.predict_on_batch(x), expected.logits.numpy() * firsts[..., None])
    assert model.tag(SENTENCES, TOKENIZER) == [[TAGS[i] for i in best[r, firsts[r]]] for r in range(3)]

    model.compile(jit_compile=keras.backend.backend() != "torch")
    logs = model.train_on_batch(x, y, return_dict=True)
    assert_close(logs, {"accuracy": np.mean((best == y)[firsts]), "loss": expected.loss.item()})


@pytest.mark.parametrize(("row_weight", "expected"), [(None, 1 / 4), (np.array([6.0]), 6 / 9)])
def test_the_taggers_accuracy_counts_each_word_once_however_it_is_padded(models, row_weight, expected):
    model = BertTagger(models["encoder"], 2)
    model.compile()
    for words, tags, length, weight in ((["a"], [0], 3, row_weight), (["a"] * 3, [1] * 3, 12, None)):
        x, y = model.make_dataset([words], [tags], TOKENIZER, lengths=[length])[0]
        x, y, logits = keras.tree.map_structure(keras.ops.convert_to_tensor, (x, y, np.eye(2)[0 * y]))
        scores = model.compute_metrics(x, y, logits, weight)
    assert_close(scores["accuracy"], expected)


@pytest.mark.parametrize("crf", [False, True])
def test_the_taggers_metrics_take_the_result_of_predict(models, crf):
    model = BertTagger(models["encoder"], 2, crf=crf)
    model.compile()
    x, y = model.make_dataset([["a"] * 2, ["a"] * 3], [[0, 1], [1, 1, 0]], TOKENIZER, lengths=[9])[0]
    expected = model.test_on_batch(x, y, return_dict=True)["accuracy"]
    model.reset_metrics()
    assert_close(model.compute_metrics(x, y, model.predict_on_batch(x))["accuracy"], expected)


@pytest.mark.slow
def test_a_crf_on_the_tagger_sees_one_step_a_word(tmp_path):
    peer = make_peer("BertForTokenClassification", id2label=TAGS)
    tagger = convert(peer, BertTagger, tmp_path)
    data = tagger.make_dataset(SENTENCES, TRUE_TAGS, TOKENIZER, lengths=1)
    x, y = data[0]
    inputs = {key: keras.Input((None,), dtype=values.dtype.name, name=key) for key, values in x.items()}
    model = keras.Model(inputs, ksl.layers.CRF(3)(tagger(inputs)))
    model.compile(loss=ksl.losses.CRF())
    # While its transitions are zero, a CRF is a softmax for each word.
    mean = run_peer(peer, x, labels=np.where(x["word_mask"], y, -100).astype("int64")).loss.item()
    assert_close(model.test_on_batch(x, y), mean * 7 / 3)


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")  # it has made no step yet
def test_the_span_loss_equals_transformers_and_ignores_padding(tmp_path):
    peer = make_peer("BertForQuestionAnswering")
    model = through_a_file(convert(peer, BertSpanExtractor, tmp_path / "theirs"), tmp_path)
    assert_same_parameters(peer, reopen(model, tmp_path / "ours", "AutoModelForQuestionAnswering"))
    logits, expected = model.predict_on_batch(X), run_peer(peer)
    assert_close(logits["start"][REAL], expected.start_logits.numpy()[REAL])
    assert_close(logits["end"][REAL], expected.end_logits.numpy()[REAL])

    # Rows of 8 tokens for the peer; ours are padded. Position 9 is padding, and 40 lies past the batch.
    questions, passages = ["Who sat?", "a", "Who?"], ["The cat", "New York cafes", "a b a"]
    y = {"start": np.array([5, -1, 9]), "end": np.array([6, 40, 5])}
    expected = run_peer(
        peer, TOKENIZER(questions, passages), start_positions=y["start"], end_positions=y["end"]
    )
    model.compile()
    model = through_a_file(model, tmp_path)
    logs = model.test_on_batch(TOKENIZER(questions, passages, sequence_length=POSITIONS), y, return_dict=True)
    assert_close(logs["loss"], expected.loss.item())
    assert_close(logs["start_accuracy"], np.mean(expected.start_logits.argmax(1).numpy()[:2] == [5, 0]))


def test_span_targets_can_be_weighted():
    model = BertSpanExtractor(BertEncoder(TOKENIZER.vocabulary_size, 1, 2, 8, 12))
    logits = torch.randn(3, POSITIONS, generator=torch.Generator().manual_seed(0))
    y, weights = np.array([1, 2, 3]), np.array([1.0, 0, 3], "float32")
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(y), reduction="none").numpy()
    both = ("start", "end")
    scores = scores_of(model, X, dict.fromkeys(both, y), dict.fromkeys(both, logits.numpy()), weights)
    assert_close(scores["loss"], np.average(losses, weights=weights))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    encoder = convert(make_peer("BertModel"), BertEncoder, folder)
    return {
        "encoder": encoder,
        "mlm": load_quietly(BertPretrainer, folder),
        "one": BertClassifier(encoder, labels=["no", "yes"]),
        "many": BertClassifier(encoder, labels=["no", "yes"], task="multi_label"),
        "value": BertClassifier(encoder, 1),
        "tagger": BertTagger(encoder, 3),
        "span": BertSpanExtractor(encoder),
    }


LONG, T = "a " * 15, TOKENIZER


@pytest.mark.parametrize("targets", [np.array([True, False]), keras.ops.convert_to_tensor([1, 0])])
def test_class_ids_may_be_booleans_or_a_tensor(models, targets):
    assert models["one"].make_dataset(["a", "a b"], targets, T, shuffle=False)[0][1].tolist() == [1, 0]


def test_the_taggers_weights_follow_their_words_into_windows(models):
    sentences = [["a"], ["cats"] * 10]
    tags, given = [[0], [1] * 10], [0.5, range(1, 11)]
    x, y, weights = models["tagger"].make_dataset(sentences, tags, T, sample_weight=given, shuffle=False)[0]
    assert weights[x["word_mask"]].tolist() == [0.5, *range(1, 11)]
    logits = np.broadcast_to(np.log([0.5, 0.25, 0.25], dtype="float32"), (*y.shape, 3)).copy()
    scores = scores_of(models["tagger"], x, y, logits, keras.ops.convert_to_tensor(weights))
    assert_close(scores["loss"], np.average(np.log([2, 4]), weights=[0.5, 55]))
    assert_close(scores["accuracy"], 0.5 / 55.5)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("encoder", lambda m: m.embed(["a", LONG], T), "Text 1 takes 17 tokens.* 16.*truncate=True"),
        ("encoder", lambda m: m.embed(["a"] * 300 + [None], T), r"`texts\[300\]` must be a string"),
        ("encoder", lambda m: m.embed(T, "a"), "must be a `ksl.data.Tokenizer`. Received a str"),
        ("encoder", lambda m: m.embed("a", T, pooling="max"), "`pooling` must be one of"),
        ("encoder", lambda m: m.embed("a", T, max_length=17), "17, but the model has 16 positions"),
        ("encoder", lambda m: m.embed("a", T, batch_size=0), "`batch_size` must be"),
        ("encoder", lambda m: m.enable_lora(2, targets=["q"]), "`targets` must be one of.*'q'"),
        ("encoder", lambda m: BertClassifier(m), "Give `num_classes` a number"),
        ("encoder", lambda m: BertTagger(m, ["O", "B"]), "Give `num_tags` a number.*`labels=`"),
        ("encoder", lambda m: BertTagger(m, 3, labels=["O", "B"]), "2 names, and `num_tags` is 3"),
        ("encoder", lambda m: BertTagger(m, labels=["O", "O"]), r"repeats \['O'\]"),
        ("encoder", lambda m: BertTagger(m, labels={"O", "B"}), r"sorted\(labels\)"),
        ("encoder", lambda m: BertClassifier(m, 1, task="single_label"), "one class is always 1"),
        ("mlm", lambda m: m.fill_mask(["[MASK]", "a [mask]"], T), r"Text 1 has no \[MASK\]"),
        ("mlm", lambda m: m.fill_mask(LONG + "[MASK]", T), r"18 tokens.*Split it\.$"),
        ("one", lambda m: m.classify(LONG, T), "truncate=True"),
        ("one", lambda m: m.classify(["a", "b"], T, pairs=["a"]), "'texts': 2, 'pairs': 1"),
        ("one", lambda m: m.make_dataset(["a"], ["Yes"], T), r"`targets\[0\]` is 'Yes'.*\('no', 'yes'\)"),
        ("one", lambda m: m.make_dataset(["a"], [2], T), "is 2.*id under 2"),
        ("one", lambda m: m.make_dataset(["a"], [], T), "'texts': 1, 'targets': 0"),
        ("one", lambda m: m.make_dataset([], [], T), "no examples"),
        ("one", lambda m: m.make_dataset(["a", "b"], {0: 1, 1: 0}, T), "`targets` must be a list"),
        ("many", lambda m: m.make_dataset(["a"], [{"no": 0, "yes": 1}], T), "list of label names.*'no': 0"),
        ("many", lambda m: m.make_dataset(["a"], [{0, 1}], T), "list of label names.*{0, 1}"),
        ("many", lambda m: m.make_dataset(["a"], [[0, 2]], T), r"a 0 or 1 for each.*\[0, 2\]"),
        ("value", lambda m: m.make_dataset(["a"], [float("nan")], T), "finite number.*nan"),
        ("value", lambda m: m.classify("a", T), "Call `score`"),
        ("tagger", lambda m: m.tag(["a b"], T), r"`sentences\[0\]` must be a list"),
        ("tagger", lambda m: m.tag([LONG.split()], T, overlap=14), "`overlap` is 14.*14 tokens"),
        ("tagger", lambda m: m.find_entities("a", T), "tags such as 'O'.*LABEL_0"),
        ("tagger", lambda m: m.make_dataset([["a", "b"]], [[0]], T), "2 words and 1 tags"),
        ("tagger", lambda m: m.make_dataset([["a"]], [[0]], T, sample_weight=[[1, 1]]), "sentence's 1 words"),
        ("span", lambda m: m.answer(LONG, "a", T), "Question 0 takes 15 tokens"),
        ("span", lambda m: m.make_dataset(["a"], ["a b"], [(2, 9)], T), r"3 characters.*\(2, 9\)"),
        ("span", lambda m: m.make_dataset(["a"], ["a b"], [(1, 2)], T), "of some text"),
        ("span", lambda m: m.make_dataset(["a"], ["a b"], ["a"], T), r"`\(start, stop\)`"),
        ("span", lambda m: m.make_dataset(["a"], [LONG], [(0, 29)], T), r"\[0\] fit in no window"),
        ("span", lambda m: m.compute_loss(X, np.zeros((3, 2)), {}), "keys 'start' and 'end'.*ndarray"),
    ],
)
def test_bad_input_is_named(models, name, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(models[name])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
def test_padding_stays_out_of_the_losses_under_mixed_precision(tmp_path, dtype):
    make_peer("BertModel").save_pretrained(tmp_path)
    examples = {BertTagger: (SENTENCES, TRUE_TAGS), BertSpanExtractor: (TEXTS, PAIRS, [(0, 3), None, (0, 4)])}
    for kind, given in examples.items():
        options = {"labels": TAGS.values()} if kind is BertTagger else {}
        model = load_quietly(kind, tmp_path, dtype=dtype, **options)
        randomize(model)
        model.compile(ksl.optimizers.BertAdam(0.0))
        short, padded = (model.make_dataset(*given, TOKENIZER, lengths=[n])[0] for n in (13, POSITIONS))
        expected = model.test_on_batch(*short)
        model.reset_metrics()
        assert_close(np.array(model.train_on_batch(*padded)), np.array(expected), tolerance=0.02)


@pytest.mark.parametrize("blank", ["", " "])
def test_a_blank_label_from_an_empty_cell_draws_a_warning(blank):
    with pytest.warns(UserWarning, match="blank name"):
        model = BertClassifier(BertEncoder(5, 1, 1, 2, 2), labels=[blank, "pets"])
    assert model.labels == (blank, "pets")
