"""Tokenizers with other rows and other pieces than BERT's serve every job."""

import json

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers, processors

import keras_seqlab as ksl
from keras_seqlab import _inference
from keras_seqlab.data.tokenizers.base import Tokenizer
from keras_seqlab.models.bert import words
from tests.data import tiny_tokenizers
from tests.helpers import randomize

SPECIAL = {
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
TOKENS = [*SPECIAL.values(), "▁cat", "▁dog", "▁purr", "▁who", "s", "ing"]
S, PAD, END, _, MASK, CAT, DOG, PURR, WHO, PLURAL, ING = range(len(TOKENS))


class RobertaLike(Tokenizer):
    def __init__(self):
        pipeline = tokenizers.Tokenizer(tokenizers.models.Unigram([(token, -1.0) for token in TOKENS], 3))
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        pipeline.pre_tokenizer = pre_tokenizers.Sequence(steps)
        pipeline.post_processor = processors.RobertaProcessing(("</s>", END), ("<s>", S), trim_offsets=False)
        self._adopt(pipeline, SPECIAL)


TOKENIZER = RobertaLike()


def encoder():
    return ksl.models.BertEncoder(len(TOKENS), 1, 2, 8, 8, max_sequence_length=9, num_segments=1)


def test_rows_equal_those_of_the_saved_pipeline(tmp_path):
    TOKENIZER.save_pretrained(tmp_path)
    peer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    peer.enable_padding(length=8, pad_id=PAD)
    peer.enable_truncation(8)
    texts, pairs = ["who", "cats dogs"], ["dog", "purring cats"]
    for given in [texts], [texts, pairs]:
        x = TOKENIZER(*given, sequence_length=8, truncate=True)
        wanted = [peer.encode(*row) for row in zip(*given, strict=True)]
        assert x["token_ids"].tolist() == [row.ids for row in wanted]
        assert x["segment_ids"].tolist() == [row.type_ids for row in wanted]
        assert x["padding_mask"].tolist() == [row.attention_mask for row in wanted]


def test_a_pair_is_classified_with_one_segment_embedding():
    model = ksl.models.BertClassifier(encoder(), 2)
    randomize(model)
    row = [S, CAT, PLURAL, DOG, END, END, PURR, ING, END]
    logits = model.predict_on_batch({"token_ids": np.array([row])})[0]
    label = model.classify("cats dogs", TOKENIZER, pairs="purring dog", truncate=True)
    assert label.name == model.labels[logits.argmax()]
    assert label.probability == pytest.approx(np.exp(logits.max()) / np.exp(logits).sum(), abs=1e-5)


def test_words_are_tagged_across_windows(monkeypatch):
    monkeypatch.setattr(_inference, "outputs", lambda _, x: np.eye(len(TOKENS))[x["token_ids"]])
    tags = ksl.models.BertTagger(encoder(), labels=TOKENS).tag([["cats", "purring", "dog"] * 4], TOKENIZER)
    assert tags == [["▁cat", "▁purr", "▁dog"] * 4]


def test_an_answer_is_found_and_taught_across_windows(monkeypatch):
    def outputs(_, x):
        return {"start": 9.0 * (x["token_ids"] == PURR), "end": 9.0 * (x["token_ids"] == ING)}

    monkeypatch.setattr(_inference, "outputs", outputs)
    model, passage = ksl.models.BertSpanExtractor(encoder()), "cats dogs dog purring cats"
    answer = model.answer("who", passage, TOKENIZER)
    assert (answer.text, answer.start, answer.stop) == ("purring", 14, 21)
    x, y = model.make_dataset(["who"], [passage], [(14, 21)], TOKENIZER)[0]
    assert x["token_ids"][:, :4].tolist() == [[S, WHO, END, END]] * 4
    taught = {(row[i], row[j]) for row, i, j in zip(x["token_ids"], y["start"], y["end"], strict=True)}
    assert taught == {(S, S), (PURR, ING)}


@pytest.mark.parametrize("packed", [False, True])
def test_pretraining_rows_follow_the_template_and_mask_whole_words(packed, tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text("\n\n".join("cats purring\ndogs purring\n" * (1 + n % 3) for n in range(12)))
    options = {"sequence_length": 26, "mask_rate": 0.3, "whole_words": True, "packed": packed}
    x, y, weights = ksl.data.PretrainingDataset(path, TOKENIZER, verbose=False, **options)[0]
    assert not x["segment_ids"].any()
    assert (x["token_ids"][~x["padding_mask"]] == PAD).all()
    ids, chosen = x["token_ids"].copy(), weights["mlm"] > 0
    places = chosen.nonzero()[0], x["mask_positions"][chosen]
    ids[places] = y["mlm"][chosen]
    special = ids[np.isin(ids, (S, END)) & chosen.any(axis=1, keepdims=True)]
    assert special.tolist() == [S, END, END, END] * int(weights["nsp"].sum())
    assert set(map(tuple, y["mlm"][chosen].reshape(-1, 2))) == {(CAT, PLURAL), (DOG, PLURAL), (PURR, ING)}
    assert (np.diff(places[1].reshape(-1, 2)) == 1).all()


@pytest.fixture(params=["roberta", "modernbert", "xlm-roberta", "mpnet"])
def tokenizer(request, tmp_path):
    return Tokenizer.from_pretrained(tiny_tokenizers.save(request.param, tmp_path))


def encoder_for(tokenizer):
    return ksl.models.BertEncoder(tokenizer.vocabulary_size, 1, 2, 8, 8, num_segments=1)


def test_raw_text_is_encoded_as_its_training_words_were(tokenizer, monkeypatch):
    tokenizer.add_tokens(["New York", "covid"])
    text = "\nO'Brien  saw Anna's so-so covids (in\nParis). @anna, New York... :)"
    tagged = "O'Brien/B-who saw Anna/B-who 's so-so covids/B-what ( in Paris/B-where ) . @anna/B-who , "
    tagged += "New/B-where York/I-where ... :)"
    sentence, tags = zip(*((*word.split("/"), "O")[:2] for word in tagged.split()), strict=True)
    model = ksl.models.BertTagger(encoder_for(tokenizer), labels=sorted(set(tags)))
    x, y = model.make_dataset([sentence], [tags], tokenizer)[0][:2]
    length, taught = x["padding_mask"].sum(), np.where(x["word_mask"], y, model.labels.index("O"))

    def outputs(_, given):
        assert given["token_ids"][given["padding_mask"]].tolist() == x["token_ids"][0, :length].tolist()
        return 9.0 * np.eye(len(model.labels))[taught]

    monkeypatch.setattr(_inference, "outputs", outputs)
    found = [(entity.text, entity.label) for entity in model.find_entities(text, tokenizer)]
    assert found == [
        ("O'Brien", "who"),
        ("Anna", "who"),
        ("covids", "what"),
        ("Paris", "where"),
        ("@anna", "who"),
        ("New York", "where"),
    ]


@pytest.mark.parametrize(
    "habits", [set(), {"alone unspaced", "alone space"}, {"join . O", "run punctuation", "lead # B-x"}]
)
def test_every_word_of_any_text_has_a_first_piece(tokenizer, habits):
    rng = np.random.default_rng(0)
    parts = [*"  \n.#'s(\u0301\u200d\u200b😀图ภา한", "cats", ").", "Paris", "  "]
    texts = ["".join(rng.choice(parts, size)) for size in rng.integers(0, 9, 300)]
    for text, found in zip(texts, words.for_tagging(texts, tokenizer, habits, None), strict=True):
        assert len(found.spans) == len(found.pieces.first_pieces), text
        assert (np.diff([0, *np.ravel(found.spans), len(text)]) >= 0).all(), text
        assert all(start < stop for start, stop in found.spans), text


def test_an_answer_is_whole_words_without_white_space(tokenizer, monkeypatch):
    passage = "cats\n\n  Anna purrs 图 , "
    (pieces,) = tokenizer.tokenize([passage])
    model, found = ksl.models.BertSpanExtractor(encoder_for(tokenizer)), []
    for index in range(len(pieces)):
        place = tokenizer("Who", "")["token_ids"].shape[1] - 1 + index

        def outputs(_, x, place=place):
            return dict.fromkeys(("start", "end"), 9.0 * (np.indices(x["token_ids"].shape)[1] == place))

        monkeypatch.setattr(_inference, "outputs", outputs)
        found.append(model.answer("Who", passage, tokenizer).text)
    assert list(dict.fromkeys(found)) == ["cats", "Anna", "purrs", "图", ","]
    assert model.answer("Who", " \n ", tokenizer).text == ""
    x, y = model.make_dataset(["Who"], [passage], [(5, 19)], tokenizer)[0]
    taught = tokenizer.decode(x["token_ids"][0, y["start"][0] : y["end"][0] + 1])
    assert taught.strip().lower() == "anna purrs"


def test_a_tokenizer_of_a_far_smaller_vocabulary_is_told():
    model = ksl.models.BertEncoder(20_000, 1, 1, 2, 2)
    with pytest.warns(UserWarning, match="likely another model's"):
        model.embed(["cats"], TOKENIZER)


def test_answers_need_a_first_token(tmp_path):
    tokenizer = Tokenizer.from_pretrained(tiny_tokenizers.save("gpt2", tmp_path))
    with pytest.raises(ValueError, match=r"start with a token such as \[CLS\]"):
        ksl.models.BertSpanExtractor(encoder_for(tokenizer)).make_dataset(
            ["Who"], ["cats"], [None], tokenizer
        )


@pytest.mark.slow
def test_a_published_model_answers_as_in_transformers(data_dir):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    articles = json.loads((data_dir / "xquad" / "xquad.en.json").read_bytes())["data"][:20]
    passages = [article["paragraphs"][0]["context"] for article in articles]
    questions = [article["paragraphs"][0]["qas"][0]["question"] for article in articles]
    tokenizer, model = Tokenizer.from_pretrained(name), ksl.models.BertSpanExtractor.from_pretrained(name)
    given = transformers.AutoTokenizer.from_pretrained(name)(
        questions, passages, padding=True, return_tensors="pt"
    )
    peer = transformers.AutoModelForQuestionAnswering.from_pretrained(name).requires_grad_(False)
    expected = peer(given["input_ids"], given["attention_mask"])

    x = tokenizer(questions, passages)
    np.testing.assert_array_equal(x["token_ids"], given["input_ids"])
    logits, real = model.predict(x, verbose=0), x["padding_mask"]
    for key in "start", "end":
        np.testing.assert_allclose(logits[key][real], expected[f"{key}_logits"].numpy()[real], atol=1e-4)
    answers = model.answer(questions, passages, tokenizer, max_length=512)
    for row, answer in enumerate(answers):
        first, last = (int(expected[f"{key}_logits"][row].argmax()) for key in ("start", "end"))
        start, stop = given.token_to_chars(row, first).start, given.token_to_chars(row, last).end
        assert (answer.start, answer.stop) == (start, stop)
