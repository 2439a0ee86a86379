"""Training an embedder on pairs and triples: what a batch holds, and that a step equals the peer's."""

import collections
import itertools

import keras
import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import keras_seqlab as ksl
from keras_seqlab.data.batching._shares import Share
from keras_seqlab.models import BertEmbedder, BertEncoder
from tests.helpers import SLOW_WHERE_COMPILED, assert_close, quick_on_torch_only
from tests.models.peers import TOKENIZER
from tests.models.test_embedder import PROMPTS, save_peer

LETTERS = ["a", "b", "the", "cat", "dog", "sat", "who"]
TEXTS = [" ".join(words) for size in (1, 2, 3) for words in itertools.product(LETTERS, repeat=size)]


def fresh(**options):
    return BertEmbedder(BertEncoder(TOKENIZER.vocabulary_size, 1, 2, 16, 16, dropout=0), **options)


def examples_in(batch):
    """Each pair of a batch, and its negatives, read back from the arrays."""
    x, labels = batch
    texts = collections.defaultdict(list)
    for row, slot in zip(*np.nonzero(labels), strict=True):
        number = x["example_ids"][row, x["cls_positions"][row, slot]]
        own = x["padding_mask"][row] & (x["example_ids"][row] == number)
        texts[labels[row, slot]].append(TOKENIZER.decode(x["token_ids"][row, own], skip_special_tokens=True))
    pairs = [(*texts.pop(number), *texts.pop(-number)) for number in list(texts) if number > 0]
    return pairs, [text for rest in texts.values() for text in rest]


@pytest.mark.parametrize("distinct", [6, 9, 200])
def test_each_epoch_has_every_example_once_and_no_text_twice_in_a_batch(distinct):
    rng = np.random.default_rng(distinct)
    anchors = TEXTS[200:290]
    positives = [TEXTS[index] for index in rng.integers(distinct, size=90)]
    negatives = [[TEXTS[index] for index in rng.integers(230, 399, size=number % 3)] for number in range(90)]
    negatives = [sorted(set(texts) - {anchor}) for anchor, texts in zip(anchors, negatives, strict=True)]
    shouted = [text.upper() if index % 2 else text for index, text in enumerate(positives)]
    data, epochs = fresh().make_dataset(anchors, shouted, TOKENIZER, negatives, batch_size=6), []
    for epoch in range(4):
        data.epoch = epoch
        batches = [examples_in(data[index]) for index in range(len(data))]
        for pairs, others in batches:
            texts = [*itertools.chain(*pairs), *others]
            assert len(set(texts)) == len(texts)
            assert 1 <= len(pairs) <= 6
        assert sorted(p for pairs, _ in batches for p in pairs) == sorted(
            zip(anchors, positives, strict=True)
        )
        assert sorted(text for _, others in batches for text in others) == sorted(itertools.chain(*negatives))
        epochs.append(frozenset(frozenset(pairs) for pairs, _ in batches))
    assert len(set(epochs)) == 4
    assert len(data) <= 1.3 * max(15, *collections.Counter(positives).values())


def test_few_shapes_little_padding_and_a_fixed_order_on_request():
    anchors, positives = (
        TEXTS[:192],
        [f"{text} " * (1 + n % 7) + "." for n, text in enumerate(TEXTS[200:392])],
    )
    data = fresh().make_dataset(anchors, positives, TOKENIZER)
    masks = [data[index][0]["padding_mask"] for data.epoch in range(5) for index in range(len(data))]
    assert len(data) == 6
    assert len({mask.shape for mask in masks}) <= 2
    assert sum(mask.sum() for mask in masks) > 0.8 * sum(mask.size for mask in masks)

    fixed = fresh().make_dataset(anchors, positives, TOKENIZER, shuffle=False)
    first, fixed.epoch = examples_in(fixed[0]), 3
    assert examples_in(fixed[0]) == first


def test_an_example_may_repeat_its_anchor_but_not_in_a_negative():
    data = fresh().make_dataset(["a", "b"], ["a", "cat"], TOKENIZER, [["A", "dog", "dog"], "cat"])
    pairs, negatives = examples_in(data[0])
    assert (sorted(pairs), negatives) == ([("a", "a"), ("b", "cat")], ["dog"])


def test_a_blank_negative_is_none():
    data = fresh().make_dataset(TEXTS[:4], TEXTS[4:8], TOKENIZER, ["", None, "", [" ", "a a a"]])
    assert (len(data), examples_in(data[0])[1]) == (1, ["a a a"])


def test_each_device_gets_whole_examples(monkeypatch):
    monkeypatch.setattr("keras_seqlab.models.bert.pairs.current_share", lambda size: Share(replicas=2))
    data = fresh().make_dataset(TEXTS[:31], TEXTS[100:131], TOKENIZER)
    data.on_epoch_begin()
    halves = [keras.tree.map_structure(lambda part, k=k: np.split(part, 2)[k], data[0]) for k in range(2)]
    assert [(len(pairs), rest) for pairs, rest in map(examples_in, halves)] == [(16, []), (15, [])]
    assert len(examples_in(data[0])[0]) == 31


@pytest.mark.parametrize("columns", [pytest.param(2, marks=SLOW_WHERE_COMPILED), 3])
def test_a_step_of_fit_equals_the_peers(tmp_path, columns):
    after = [modules.Dense(16, 6), modules.Normalize()]
    peer = save_peer(tmp_path / "before", ("max", "mean"), after, include_prompt=False, prompts=PROMPTS)
    model = BertEmbedder.from_pretrained(tmp_path / "before")
    texts = [TEXTS[start:399:40] for start in range(columns)]
    prompts = {"anchor_prompt": "query", "positive_prompt": "document"}
    model.compile(keras.optimizers.SGD(0.1))
    history = model.fit(model.make_dataset(*texts[:2], TOKENIZER, *texts[2:], **prompts), verbose=0)

    features = [
        peer.preprocess(column, prompt=PROMPTS["document" if index else "query"])
        for index, column in enumerate(texts)
    ]
    loss = MultipleNegativesRankingLoss(peer)(features, None)
    loss.backward()
    torch.optim.SGD(peer.parameters(), 0.1).step()
    peer.save_pretrained(str(tmp_path / "after"), create_model_card=False)
    assert_close(history.history["loss"][0], loss.item())
    assert_close(model.get_weights(), BertEmbedder.from_pretrained(tmp_path / "after").get_weights())


@pytest.mark.slow
def test_a_compiled_step_equals_an_eager_one(compiler):
    model, results = fresh(pooling=["max", "mean"], normalize=True), []
    start, batch = model.get_weights(), model.make_dataset(TEXTS[:4], TEXTS[60:64], TOKENIZER)[0]
    for options in {"run_eagerly": True, "jit_compile": False}, {"jit_compile": True}:
        model.set_weights(start)
        model.compile(keras.optimizers.SGD(0.01), **options)
        results.append({"loss": model.train_on_batch(*batch), "weights": model.get_weights()})
    assert_close(*results)


@quick_on_torch_only
def test_it_learns_from_batches_of_several_widths():
    model, anchors, positives = fresh(normalize=True), TEXTS[7:56:4], TEXTS[60:399:27]
    positives[0] = "who " * 140
    data = model.make_dataset(anchors, positives, TOKENIZER, batch_size=5)
    assert len({x["token_ids"].shape[1] for x, _ in data}) == 2
    model.compile(keras.optimizers.Adam(0.01))
    losses = model.fit(data, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


@quick_on_torch_only
def test_it_resumes_validates_and_keeps_its_loss_in_a_file(tmp_path):
    def run(folder, *stops):
        for epochs in stops:
            keras.utils.set_random_seed(0)
            model = fresh()
            data = model.make_dataset(TEXTS[:12], TEXTS[20:32], TOKENIZER, batch_size=4)
            model.compile()
            resume = ksl.callbacks.Resume(tmp_path / folder, data, verbose=False)
            model.fit(data, epochs=epochs, callbacks=[resume], verbose=0)
        return model

    model = run("whole", 2)
    assert_close(run("broken", 1, 2).get_weights(), model.get_weights(), 1e-7)
    model.save(tmp_path / "model.keras")
    held_out = model.make_dataset(TEXTS[40:48], TEXTS[50:58], TOKENIZER, batch_size=4, shuffle=False)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.evaluate(held_out, verbose=0), model.evaluate(held_out, verbose=0))


def test_habits_that_would_mislead_are_refused():
    model = fresh()
    data = model.make_dataset(TEXTS[:4], TEXTS[4:8], TOKENIZER)
    for predict in lambda: model.predict(data, verbose=0), lambda: data.predict(model):
        with pytest.raises(ValueError, match=r"model\.embed"):
            predict()
    with pytest.raises(ValueError, match="recall_at_k"):
        model.compile(metrics=["accuracy"])
    model.compile(loss="sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match=r"Compile with `ksl\.losses\.MultipleNegativesRanking"):
        model.fit(data, verbose=0)
    with pytest.warns(UserWarning, match="occurs in 20 of the 40 examples.*about 2 examples, not 32"):
        model.make_dataset(TEXTS[10:50], ["a", "b"] * 20, TOKENIZER)


@pytest.mark.parametrize(
    ("anchors", "positives", "negatives", "message"),
    [
        ([], [], None, "no examples"),
        ("ab", "ba", None, "`anchors` must be a list"),
        (["a", "b"], ["cat"], None, "lengths differ"),
        (["a", "b"], ["cat", "dog"], ["sat"], "lengths differ.*negatives"),
        (["a", "b"], ["cat", None], None, r"`positives\[1\]` must be a string"),
        (["a", "b"], ["cat", "dog"], ["sat", 3.0], r"`negatives\[1\]` must be"),
        (["a", "b"], ["cat", "cat"], None, "Each batch would hold one pair"),
    ],
)
def test_bad_examples(anchors, positives, negatives, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fresh().make_dataset(anchors, positives, TOKENIZER, negatives)
