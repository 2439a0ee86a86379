"""Tokenizers for text in many scripts, with `unicodedata` and `transformers` as the oracles."""

import json
import pickle
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoTokenizer, BertConfig

from keras_seqlab.data import Corpus, WordPieceTokenizer
from tests.scripts import SENTENCES, random_texts, train

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TEXTS = random_texts(200)


def ids(tokenizer, *texts):
    return [tuple(pieces.token_ids.tolist()) for pieces in tokenizer.tokenize(texts)]


@pytest.mark.parametrize("words", ["कल कुल केल", "ปา ป่า ป้า ปี", "は ば ぱ", "امن أمن آمن", "мои мой", "가 각"])
def test_marks_that_spell_a_word_survive_and_latin_accents_do_not(words):
    tokenizer = train([words, "Café für İ"])
    rows = ids(tokenizer, *words.split())
    assert len(set(rows)) == len(rows)
    assert tokenizer.unk_token_id not in np.concatenate(rows)
    assert ids(tokenizer, *unicodedata.normalize("NFD", words).split()) == rows
    assert ids(tokenizer, "Café für İ") == ids(tokenizer, "cafe fur i")
    assert all(unicodedata.is_normalized("NFC", token) for token in tokenizer.vocabulary)


@pytest.mark.parametrize("other", ["", "कुल"])
def test_accents_can_be_kept(tmp_path, other):
    kept = train([f"Schön schon {other}"], strip_accents=False)
    kept.save_pretrained(tmp_path / "kept")
    listed = WordPieceTokenizer(kept.vocabulary, strip_accents=False)
    for tokenizer in (kept, listed, WordPieceTokenizer.from_pretrained(tmp_path / "kept")):
        assert [tokenizer.decode(row) for row in ids(tokenizer, "SCHÖN", "schon")] == ["schön", "schon"]
    stripping = WordPieceTokenizer.from_pretrained(tmp_path / "kept", strip_accents=True)
    assert ids(stripping, "Schön", other) == ids(kept, "schon", other)


def test_a_list_of_tokens_whose_marks_would_be_lost_is_told():
    with pytest.warns(UserWarning, match="strip_accents=False"):
        WordPieceTokenizer([*SPECIAL, "कुल"])


def test_a_long_run_is_spelled_out_or_told():
    run = "ภาษาไทยที่ひらがな" * 50
    tokenizer = train([run])
    assert tokenizer.decode(ids(tokenizer, run)[0]).replace(" ", "") == run
    with pytest.warns(UserWarning, match="over 100 letters without a space"):
        assert ids(WordPieceTokenizer(SPECIAL), run) == [(1,)]


@pytest.mark.parametrize("options", [{}, {"lowercase": False}, {"strip_accents": False}], ids=str)
def test_the_ids_are_the_same_after_saving_and_in_transformers(tmp_path, options):
    tokenizer = train(TEXTS, 400, **options)
    tokenizer.save_pretrained(tmp_path / "alone")
    tokenizer.save_pretrained(tmp_path / "beside")
    BertConfig().save_pretrained(tmp_path / "beside")
    texts = [*TEXTS, *SENTENCES, "a [MASK]"]
    expected = tokenizer(texts, texts[::-1])
    for folder in ("alone", "beside"):
        theirs = AutoTokenizer.from_pretrained(tmp_path / folder)(texts, texts[::-1], padding=True)
        assert theirs["input_ids"] == expected["token_ids"].tolist()
        assert theirs["token_type_ids"] == expected["segment_ids"].tolist()
    for copy in (
        WordPieceTokenizer.from_pretrained(tmp_path / "beside"),
        pickle.loads(pickle.dumps(tokenizer)),
    ):
        np.testing.assert_array_equal(copy(texts, texts[::-1])["token_ids"], expected["token_ids"])


@pytest.mark.parametrize("lowercase", [True, False])
def test_offsets_cut_out_each_tokens_characters(lowercase):
    def spelled(text):
        kept, is_latin = [], False
        for c in unicodedata.normalize("NFD", text.lower() if lowercase else text):
            if c == "\u200d" or (lowercase and (c == "\ufe0f" or (is_latin and unicodedata.combining(c)))):
                continue
            kept.append(c)
            is_latin = unicodedata.name(c).startswith("LATIN")
        return "".join(kept)

    tokenizer = train(TEXTS, 600, lowercase=lowercase)
    for text, pieces in zip(TEXTS, tokenizer.tokenize(TEXTS), strict=True):
        cut = [text[start:stop] for start, stop in pieces.offsets]
        tokens = [tokenizer.vocabulary[index].removeprefix("##") for index in pieces.token_ids]
        assert list(map(spelled, cut)) == list(map(spelled, tokens))
        assert spelled("".join(cut)) == spelled("".join(text.split()))


def test_a_cached_vocabulary_keeps_the_rules_that_it_was_learned_by(tmp_path):
    corpus = Corpus.from_texts(["कल कुल केल"])
    options = {"vocabulary_size": 30, "cache": tmp_path, "verbose": False}
    for _ in range(2):
        assert len(set(ids(WordPieceTokenizer.train(corpus, **options), "कल", "कुल", "केल"))) == 3
    old = [*SPECIAL, "##क", "##ल", "क", "ल", "कल"]  # as release 0.1.0 learns and stores it
    options["cache"] = tmp_path / "old"
    entry = corpus._entry(options["cache"], "vocabulary", verbose=False, size=30, lowercase=True)
    entry.arrays(lambda tokens: tokens.extend(list(json.dumps(old).encode())), tokens="u1")
    with pytest.warns(UserWarning, match="`any_script=True`"):
        assert ids(WordPieceTokenizer.train(corpus, **options), "कल", "कुल") == [(9,), (9,)]


def test_the_rules_can_be_chosen(tmp_path):
    corpus = Corpus.from_texts(["कल कुल केल"])
    options = {"vocabulary_size": 30, "cache": tmp_path, "verbose": False}
    for any_script, different in [(None, 3), (False, 1), (True, 3)] * 2:
        tokenizer = WordPieceTokenizer.train(corpus, any_script=any_script, **options)
        assert len(set(ids(tokenizer, "कल", "कुल", "केल"))) == different
    as_released = [*SPECIAL, "##क", "##ल", "क", "ल", "कल"]
    assert list(WordPieceTokenizer.train(corpus, any_script=False, **options).vocabulary) == as_released
    english = WordPieceTokenizer.train(Corpus.from_texts(["a cat"]), any_script=True, **options)
    assert len(english.tokenize(["ปา ป"])[0].token_ids) == 3  # BERT's own rules see two words


def test_only_the_start_of_a_huge_text_is_read(tokenizer, monkeypatch):
    read = []
    monkeypatch.setattr(WordPieceTokenizer, "_warn_of", lambda _, texts: read.extend(map(len, texts)))
    huge = " " * 3000 + "unbelievable [MASK] cats " * 100_000
    batch = tokenizer(["a", huge], [huge, huge], sequence_length=11, truncate=True)
    with pytest.raises(ValueError, match="Text 1 takes at least"):
        tokenizer(["a", huge], sequence_length=11)
    assert max(read) < 10_000
    assert [tokenizer.decode(row) for row in batch["token_ids"]] == [
        "[CLS] a [SEP] unbelievable [MASK] cats un [SEP]",
        "[CLS] unbelievable [MASK] [SEP] unbelievable [MASK] [SEP]",
    ]


def test_threads_share_a_tokenizer():
    def work(tokenizer, text):
        row = tokenizer(f"{text} [MASK]", sequence_length=9, truncate=True)["token_ids"][0]
        words = tokenizer.tokenize_words([text.split()])[0].offsets.tolist()
        return tokenizer.decode(row), ids(tokenizer, f"[MASK] {text}"), words, tokenizer.id_to_token(row[1])

    tokenizer = train(TEXTS, 400)
    fresh = pickle.loads(pickle.dumps(tokenizer))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(work, [fresh] * 400, TEXTS * 2))
    assert found == [work(tokenizer, text) for text in TEXTS] * 2
