"""Spans in raw text of any script. Most scores come from a rule, so the right answers are known."""

import unicodedata

import keras
import numpy as np
import pytest

from keras_seqlab import _inference
from keras_seqlab.data import WordPieceTokenizer
from keras_seqlab.models import BertEncoder, BertPretrainer, BertSpanExtractor, BertTagger
from tests.helpers import quick_on_torch_only
from tests.scripts import SENTENCES, random_texts, train

TAGS = ["O", "B-org", "I-org", "B-loc", "I-loc", "B-per"]


def encoder(tokenizer):
    return BertEncoder(tokenizer.vocabulary_size, 1, 2, 16, 16, max_sequence_length=64, dropout=0)


def by_letter(texts, **options):
    """A tokenizer without merges."""
    letters = sorted(set(" ".join(texts).replace(" ", "")))
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return WordPieceTokenizer([*special, *letters, *(f"##{c}" for c in letters)], lowercase=False, **options)


def taught(monkeypatch, tokenizer, words, tags):
    """A tagger that knows each training word's first piece, and takes any other piece for a person."""
    model = BertTagger(encoder(tokenizer), labels=TAGS)
    x, y = model.make_dataset([words], [tags], tokenizer)[0]
    known = np.full(tokenizer.vocabulary_size, TAGS.index("B-per"))
    known[x["token_ids"][x["word_mask"]]] = y[x["word_mask"]]
    monkeypatch.setattr(_inference, "outputs", lambda _, batch: np.eye(len(TAGS))[known[batch["token_ids"]]])
    return model


def texts_of(entities):
    return [entity.text for entity in entities]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a Rolls-Royce, a Rolls-Royce.", ["Rolls-Royce"] * 2),
        ("(U.S.), a U.S. a Paris.", ["U.S.", "U.S.", "Paris"]),
        ("Neil's a Neil'Hara, Rolls-Royce's", ["Neil", "s", "Neil'Hara", "Rolls-Royce", "s"]),
        ("Neil\u2019Hara, Neil\u2019s", ["Neil\u2019Hara", "Neil", "\u2019", "s"]),
        ("@user, #tag.", ["@user", "#tag"]),
        ("a http://x.org/y.", ["http://x.org/y"]),
        ("Paris-London, Paris/London", ["Paris", "London"] * 2),
        ("a-Royce (Paris)", ["Paris"]),
        ("C++, C#. C+ Yahoo! Paris! Inc..", ["C++", "C#", "C", "Yahoo!", "Paris", "Inc."]),
    ],
)
def test_raw_text_is_cut_as_the_training_words_were(monkeypatch, text, expected):
    known = dict.fromkeys(["a", "a-b", "(a", *",.()-/'+!"], "O")
    known |= dict.fromkeys(["Rolls-Royce", "#tag", "http://x.org/y", "C++", "C#", "Yahoo!", "Inc."], "B-org")
    known |= {"U.S.": "B-loc", "Paris": "B-loc", "London": "B-loc", "Neil'Hara": "B-per", "@user": "B-per"}
    tokenizer = by_letter([*known, text])
    model = taught(monkeypatch, tokenizer, list(known), list(known.values()))
    assert texts_of(model.find_entities(text, tokenizer)) == expected


@quick_on_torch_only
def test_a_trained_tagger_keeps_a_word_whole_also_after_saving(tmp_path):
    keras.utils.set_random_seed(0)
    sentences = [["Rolls-Royce", "sells", "cars", "."], ["We", "like", "Rolls-Royce", ",", "too"]]
    tags = [["B-org", "O", "O", "O"], ["O", "O", "B-org", "O", "O"]]
    tokenizer = train(list(map(" ".join, sentences)))
    model = BertTagger(encoder(tokenizer), labels=["O", "B-org"])
    batch = model.make_dataset(sentences, tags, tokenizer)[0]
    model.compile(keras.optimizers.Adam(0.01))
    for _ in range(30):
        model.train_on_batch(*batch)
    model.save_pretrained(tmp_path / "tagger")
    model.save(tmp_path / "tagger.keras")
    loaded = BertTagger.from_pretrained(tmp_path / "tagger")
    assert texts_of(loaded.find_entities("We like Rolls-Royce, too", tokenizer)) == ["Rolls-Royce"]
    assert keras.saving.load_model(tmp_path / "tagger.keras").word_habits == model.word_habits


@pytest.mark.parametrize("make", [by_letter, train])
@pytest.mark.parametrize(
    ("before", "name", "after"),
    [
        ("我住", "北京", "了"),
        ("わたしは", "パリ", "にいる"),
        ("나는", "서울 역", "에도"),
        ("ฉันไป", "กรุงเทพ", "มา"),
        ("我买", "iPad", "2"),
    ],
)
def test_a_tagger_trained_a_character_at_a_time(monkeypatch, make, before, name, after):
    text = before + name + after
    tags = ["O"] * len(before) + ["B-loc"] + ["I-loc"] * (len(name) - 1) + ["O"] * len(after)
    tokenizer = make([text])
    model = taught(monkeypatch, tokenizer, list(text), tags)
    assert texts_of(model.find_entities(text, tokenizer)) == [name]


@pytest.mark.parametrize("words", [["我们", "在", "北京"], ["철수", "는", "서울"]])
def test_a_tagger_trained_on_segmented_words_needs_the_segmenter(monkeypatch, words):
    tokenizer, text = train(words), "".join(words)
    model = taught(monkeypatch, tokenizer, words, ["O", "O", "B-loc"])
    assert texts_of(model.find_entities(text, tokenizer, split=lambda _: words)) == words[2:]
    with pytest.warns(UserWarning, match="segmenter as `split`"):
        model.find_entities(text, tokenizer)
    with pytest.raises(ValueError, match=f"`split` gave '{words[0]}'"):
        model.find_entities(words[2], tokenizer, split=lambda _: words)


@pytest.mark.parametrize("text", ["ありがとう ございます", "ขอบคุณมาก"])
def test_a_trained_vocabulary_under_berts_rules_is_told(text):
    with pytest.warns(UserWarning, match="no token that continues them"):
        WordPieceTokenizer(train([text]).vocabulary, lowercase=False)


@pytest.mark.parametrize(
    ("passage", "first", "last", "expected"),
    [
        ("ฉันไปกรุงเทพมา", "##ก", "##พ", "กรุงเทพ"),
        ("ฉันไปที่มา", "##ท", "##ท", "ที่"),
        ("わたしはパリにいる", "##パ", "##リ", "パリ"),
        ("나는 부산에서 왔다", "부", "##산", "부산"),
        ("나는 BTS의 팬", "B", "##T", "BTS"),
        ("वह दिल्ली में", "##ल", "##ल", "दिल्ली"),
    ],
)
def test_an_answer_ends_where_the_model_says(monkeypatch, passage, first, last, expected):
    tokenizer = by_letter([passage])
    ends = {"start": tokenizer.token_to_id(first), "end": tokenizer.token_to_id(last)}
    monkeypatch.setattr(
        _inference, "outputs", lambda _, x: {key: 9.0 * (x["token_ids"] == at) for key, at in ends.items()}
    )
    assert BertSpanExtractor(encoder(tokenizer)).answer("?", passage, tokenizer).text == expected


@pytest.mark.parametrize("trained", [True, False])
def test_entities_cut_out_whole_letters_and_lose_none(monkeypatch, trained):
    texts = random_texts(100)
    tokenizer = train(texts, 400)
    if not trained:  # BERT's own rules, which decompose Hangul and drop marks
        decomposed = unicodedata.normalize("NFD", " ".join(SENTENCES).lower())
        tokenizer = WordPieceTokenizer(by_letter([decomposed]).vocabulary, strip_accents=True)
    model = BertTagger(encoder(tokenizer), labels=["O", "B-x", "I-x"])
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        _inference, "outputs", lambda _, x: rng.random((*x["token_ids"].shape, 3)) * [0, 1, 1]
    )
    for text, entities in zip(texts, model.find_entities(texts, tokenizer), strict=True):
        assert texts_of(entities) == [text[entity.start : entity.stop] for entity in entities]
        assert "".join("".join(texts_of(entities)).split()) == "".join(text.split())
        for found in texts_of(entities):
            assert found == found.strip()
            assert unicodedata.category(found[0])[0] != "M"
            assert not unicodedata.name(found[0]).startswith(("HANGUL JUNG", "HANGUL JONG", "EMOJI MOD"))


def test_masks_are_filled_in_any_script():
    tokenizer = train(SENTENCES, 400)
    counts = [99 * (token == "ที่") for token in tokenizer.vocabulary]
    model = BertPretrainer(encoder(tokenizer), token_counts=counts)
    found = model.fill_mask([f"{text}[MASK]" for text in SENTENCES], tokenizer, top_k=1)
    assert [guess.token for ((guess,),) in found] == ["ที่"] * len(SENTENCES)
