"""Byte-level BPE, Unigram and other rows than BERT's, with `transformers` as the oracle."""

import itertools
import json
import pickle

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from keras_seqlab.data import Corpus, PretrainingDataset, Tokenizer, WordPieceTokenizer, read_conll
from tests.data import tiny_tokenizers
from tests.data.tiny_tokenizers import ENCODERS, SENTENCES
from tests.helpers import AS_RECENT_TRANSFORMERS

TEXTS = [
    *SENTENCES,
    *("", "  ", " a  b\n\nc\td ", "The <mask> sat [MASK] .", "<s> x</s>[SEP]", "Cafe\u0301\u00a0x\u200by 😀"),
    "covid covids anticovid COVID, née x",
]
PUBLISHED = [
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]


@pytest.fixture
def folder(kind, tmp_path):
    return tiny_tokenizers.save(kind, tmp_path / "theirs")


def assert_same_batches(ours, theirs, texts=TEXTS, lengths=(None, 11, 12)):
    for pairs, length in itertools.product((None, texts[::-1], texts[1:] + texts[:1]), lengths):
        batch = ours(texts, pairs, sequence_length=length, truncate=bool(length))
        options = {"padding": "max_length" if length else True, "truncation": bool(length)}
        expected = theirs(texts, pairs, max_length=length, return_tensors="np", **options)
        np.testing.assert_array_equal(batch["token_ids"], expected["input_ids"])
        np.testing.assert_array_equal(batch["segment_ids"], expected.get("token_type_ids", 0))
        np.testing.assert_array_equal(batch["padding_mask"], expected["attention_mask"])
    assert ours.vocabulary_size == len(theirs)
    for role in "pad", "unk", "cls", "sep", "mask":
        assert getattr(ours, f"{role}_token_id") == getattr(theirs, f"{role}_token_id")


def edit(path, **changes):
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(content | changes), encoding="utf-8")


def words_of(tokenizer, text):
    (pieces,) = tokenizer.tokenize([text])
    words = np.split(pieces.offsets, pieces.first_pieces[1:])
    return "|".join(text[word[0, 0] : word[:, 1].max()].strip() for word in words)


@pytest.mark.parametrize("kind", [*ENCODERS, "bert"])
def test_ids_agree_with_transformers_in_and_out_and_with_added_tokens(folder, tmp_path):
    ours, theirs = Tokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert_same_batches(ours, theirs)
    ours.tokenize(ours.vocabulary[-1:])  # which fills what is cached
    assert ours.add_tokens(["covid", "née x", "covid"]) == theirs.add_tokens(["covid", "née x"]) == 2
    assert ours.add_tokens(["covid", theirs.mask_token]) == 0
    assert ours.vocabulary[-2:] == ("covid", "née x")
    assert ours.tokenize(["covid"])[0].token_ids.tolist() == [len(theirs) - 2]
    ours.save_pretrained(tmp_path / "ours")
    assert_same_batches(ours, AutoTokenizer.from_pretrained(tmp_path / "ours"))
    for copy in ours, Tokenizer.from_pretrained(tmp_path / "ours"), pickle.loads(pickle.dumps(ours)):
        assert_same_batches(copy, theirs)


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "bert"])
def test_long_texts_are_cut_as_in_transformers(folder):
    texts = ["the cats " * 150, "dogs sat " * 170, "a" * 3000]
    ours, theirs = Tokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert_same_batches(ours, theirs, texts, lengths=(41, 42))


@pytest.mark.parametrize("kind", ["bert"])
def test_a_bert_folder_gives_what_the_wordpiece_class_gives(folder, tmp_path):
    WordPieceTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "bare")
    for name in "tokenizer.json", "tokenizer_config.json":
        (tmp_path / "bare" / name).unlink()
    for source in folder, tmp_path / "bare":
        ours, released = Tokenizer.from_pretrained(source), WordPieceTokenizer.from_pretrained(source)
        np.testing.assert_equal(ours(TEXTS, TEXTS[::-1]), released(TEXTS, TEXTS[::-1]))
        assert ours._identity() == released._identity()


@pytest.mark.parametrize(
    ("kind", "last_segment", "separators"), [("distilbert", 1, 2), ("mpnet", 0, 3)], ids=str
)
def test_the_wordpiece_class_keeps_berts_segments_and_takes_mpnets_row(folder, last_segment, separators):
    tokenizer = WordPieceTokenizer.from_pretrained(folder)
    batch = tokenizer("cat", "dog")
    assert batch["segment_ids"][0, -1] == last_segment
    assert (batch["token_ids"] == tokenizer.sep_token_id).sum() == separators
    assert ("template" in tokenizer._identity()) == (separators == 3)  # BERT's cache keys name none


@pytest.mark.parametrize(
    ("kind", "steps", "config"),
    [
        ("roberta", {"post_processor": None}, {"add_prefix_space": True}),
        ("xlm-roberta", {"pre_tokenizer": json.loads(pre_tokenizers.Metaspace().__getstate__())}, {}),
        (
            "xlm-roberta",
            {"normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"}},
            {},
        ),
        ("modernbert", {}, {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}),
        ("mpnet", {"post_processor": None}, {"do_lower_case": False}),
    ],
)
@AS_RECENT_TRANSFORMERS
def test_the_class_and_its_settings_overrule_the_file(folder, kind, steps, config):
    edit(folder / "tokenizer.json", **steps)
    edit(folder / "tokenizer_config.json", **config)
    assert_same_batches(Tokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "mpnet", "distilbert"])
@AS_RECENT_TRANSFORMERS
def test_older_models_name_only_their_architecture(folder, kind):
    (folder / "tokenizer_config.json").unlink()
    edit(folder / "config.json", model_type=kind)
    assert_same_batches(Tokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "mpnet"])
@AS_RECENT_TRANSFORMERS
def test_a_lone_tokenizer_json_opens(folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    (folder / "tokenizer_config.json").unlink()
    assert_same_batches(Tokenizer.from_pretrained(folder), theirs)


@pytest.mark.parametrize("kind", ["roberta"])
def test_vocab_json_and_merges_txt_open(folder):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit(folder / "special_tokens_map.json", mask_token={"content": "<mask>", "lstrip": True})
    theirs = AutoTokenizer.from_pretrained(folder)
    assert_same_batches(Tokenizer.from_pretrained(folder), theirs)
    merges = folder / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert_same_batches(Tokenizer.from_pretrained(folder), theirs)
    merges.write_text("no such\n")
    with pytest.raises(ValueError, match=r"merges\.txt are not a tokenizer"):
        Tokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["roberta"])
def test_a_file_that_its_class_would_misread_is_followed_and_told(folder):
    edit(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.warns(UserWarning, match="RobertaTokenizer, whose rules are not those"):
        tokenizer = Tokenizer.from_pretrained(folder)
    assert tokenizer.decode(tokenizer("The")["token_ids"][0]) == "<s>the</s>"


def test_any_template_is_followed(tmp_path):
    pipeline = tiny_tokenizers.byte_level(["<a:b>", "<c>", "<pad>"])
    tokens = [{"id": "S", "ids": [0, 0], "tokens": ["<a:b>"] * 2}, ("<c>", 1)]
    pipeline.post_processor = processors.TemplateProcessing("$A S <c>:2", "$A S $B:1 S:1 <c>:2", tokens)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer.from_pretrained(tmp_path)
    for texts in ["The cats"], ["The cats", "sat"]:
        batch, expected = ours(*texts), pipeline.encode(*texts)
        assert batch["token_ids"].tolist() == [expected.ids]
        assert batch["segment_ids"].tolist() == [expected.type_ids]
    pipeline.post_processor = processors.TemplateProcessing("$A", "$B $A")
    pipeline.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ValueError, match="swaps the input texts"):
        Tokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["gpt2"])
def test_a_missing_special_token_is_named_by_the_job_that_needs_it(folder):
    ours, theirs = Tokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert (ours.pad_token_id, ours.mask_token_id, ours.cls_token_id) == (None, None, None)
    assert ours("The cats", "sat")["token_ids"].tolist() == [theirs("The cats", "sat")["input_ids"]]
    with pytest.raises(ValueError, match=r"Padding.* needs a `pad_token`"):
        ours(TEXTS)
    with pytest.raises(ValueError, match="needs a `mask_token`"):
        PretrainingDataset(Corpus.from_texts(SENTENCES), ours, next_sentence=False)
    edit(folder / "tokenizer_config.json", pad_token="<|endoftext|>")
    assert_same_batches(Tokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))


def test_an_unknown_character_without_an_unknown_token_is_named(tmp_path):
    tokenizers.Tokenizer(models.Unigram([("b", -1.0)], None)).save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.from_pretrained(tmp_path)
    for call in tokenizer, tokenizer.tokenize:
        with pytest.raises(ValueError, match="no unknown token"):
            call(["bc"])


@pytest.mark.parametrize("kind", ["mpnet"])
def test_bad_tokens_are_named(folder):
    tokenizer = Tokenizer.from_pretrained(folder)
    with pytest.raises(ValueError, match="reads as nothing"):
        tokenizer.add_tokens(["fine", "\u200b"])
    with pytest.raises(TypeError, match=r"`tokens\[0\]` must be a string"):
        tokenizer.add_tokens([None])
    with pytest.warns(UserWarning, match=r"already has \['cat'\]"):
        assert tokenizer.add_tokens({"zz", "cat", "yy", "xx"}) == 3
    assert tokenizer.vocabulary[-3:] == ("xx", "yy", "zz")
    with pytest.raises(TypeError, match="from_pretrained"):
        Tokenizer(folder)


@pytest.mark.parametrize("kind", ENCODERS)
def test_words_end_at_spaces_and_punctuation_whatever_the_pieces(folder, kind):
    tokenizer = Tokenizer.from_pretrained(folder)
    cafe = "Cafe" if kind in ("mpnet", "distilbert") else "Cafe\u0301"  # BERT's rules drop the accent
    assert words_of(tokenizer, "\nThe  cats,\n\nCafe\u0301 (dogs 开门") == f"The|cats|,|{cafe}|(|dogs|开|门"
    tokenizer.add_tokens(["covid"])
    assert words_of(tokenizer, "covid covids, anticovid covid") == "covid|covids|,|anticovid|covid"
    for text, pieces in zip(TEXTS, tokenizer.tokenize(TEXTS), strict=True):
        assert all(text[start:stop] == text[start:stop].strip() for start, stop in pieces.offsets)
        assert (np.diff(pieces.offsets, axis=0) >= 0).all()
    assert tokenizer.tokenize([]) == tokenizer.tokenize_words([]) == []
    assert len(tokenizer.tokenize([""])[0]) == len(tokenizer.tokenize_words([[]])[0]) == 0


@pytest.mark.parametrize("kind", ENCODERS)
def test_typed_special_tokens_stay_text_in_pieces(folder):
    tokenizer, words = Tokenizer.from_pretrained(folder), ["<s>", "<mask>", "a</s>", "[x]"]
    for pieces in *tokenizer.tokenize([" ".join(words)]), *tokenizer.tokenize_words([words]):
        assert not np.isin(pieces.token_ids, tokenizer.special_token_ids).any()


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "mpnet"])
def test_words_are_encoded_as_with_a_prefix_space(folder):
    ours = Tokenizer.from_pretrained(folder)
    theirs = AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    sentences = [sentence.split() for sentence in (*SENTENCES, TEXTS[-1])]
    assert ours.add_tokens("covid") == theirs.add_tokens("covid")
    for words, pieces in zip(sentences, ours.tokenize_words(sentences), strict=True):
        expected = theirs(words, is_split_into_words=True, add_special_tokens=False)
        assert pieces.token_ids.tolist() == expected["input_ids"]
        assert pieces.word_ids.tolist() == expected.word_ids()
    (pieces,) = ours.tokenize_words([["", "cats", " ", "\u200b", ","]])
    assert pieces.word_ids[pieces.first_pieces].tolist() == [0, 1, 2, 3, 4]


def test_words_get_their_space_under_a_pattern_of_the_files_own(tmp_path):
    pipeline = tiny_tokenizers.byte_level([])
    pipeline.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(tokenizers.Regex(r" ?\w+| ?\W"), "isolated")
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([split, spell])
    pipeline.save(str(tmp_path / "tokenizer.json"))
    (pieces,) = Tokenizer.from_pretrained(tmp_path).tokenize_words([["cats", "so-so", ""]])
    assert pieces.token_ids.tolist() == pipeline.encode(" cats so-so ").ids


@pytest.mark.parametrize("kind", ["roberta", "modernbert"])
def test_byte_level_text_decodes_to_itself(folder):
    tokenizer, text = Tokenizer.from_pretrained(folder), " a   née x\n图书馆 😀"
    tokenizer.add_tokens(["née x"])
    assert (
        tokenizer.decode(tokenizer(text, sequence_length=40)["token_ids"][0], skip_special_tokens=True)
        == text
    )


def unmasked(batch):
    x, y, weights = batch
    ids, chosen, used = x["token_ids"].copy(), np.zeros_like(x["padding_mask"]), weights["mlm"] > 0
    places = used.nonzero()[0], x["mask_positions"][used]
    ids[places], chosen[places] = y["mlm"][used], True
    return ids, chosen


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.parametrize(
    "segmenter", [None, lambda text: ["开门"] * text.count("开门")], ids=["own", "given"]
)
def test_pretraining_keeps_the_spaces_and_masks_whole_words(folder, segmenter):
    tokenizer = Tokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["covid"])
    words = ["Dogs", " purring", ",", " anticovids", ".", " The", " covid", " cats", ".", " 开", "门", "。"]
    text = "".join(words)
    options = {"next_sentence": False, "short_sequence_rate": 0, "whole_words": segmenter or True}
    data = PretrainingDataset(
        Corpus.from_texts([text] * 200), tokenizer, batch_size=200, mask_rate=0.3, verbose=False, **options
    )
    ids, chosen = unmasked(data[0])
    assert (ids == tokenizer(text, sequence_length=128)["token_ids"]).all()
    ends = {len(tokenizer.tokenize(["".join(words[:count])])[0]) for count in range(len(words) + 1)}
    if segmenter:
        ends.remove(len(tokenizer.tokenize(["".join(words[:10])])[0]))
    assert set(np.diff(chosen).nonzero()[1]) == ends


@pytest.mark.parametrize("kind", ["roberta"])
def test_a_space_does_not_give_away_the_next_sentence(folder):
    tokenizer = Tokenizer.from_pretrained(folder)
    corpus = Corpus.from_texts(["The cats sat. The dogs sat. The mat sat."] * 64)
    batch = PretrainingDataset(corpus, tokenizer, batch_size=64, short_sequence_rate=0, verbose=False)[0]
    seconds = [tokenizer.decode(row).split("</s></s>")[1] for row in unmasked(batch)[0]]
    assert 20 < batch[1]["nsp"].sum() < 44
    assert not batch[0]["segment_ids"].any()
    assert all(second.startswith(" The") for second in seconds)


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "mpnet"])
def test_added_tokens_get_their_own_entries_in_a_cache(folder, tmp_path):
    for added in [], [], ["covid"], ["covid"]:
        tokenizer = Tokenizer.from_pretrained(folder)
        tokenizer.add_tokens(added)
        options = {"next_sentence": False, "cache": tmp_path / "cache", "verbose": False}
        data = PretrainingDataset(Corpus.from_texts(["the cat sat the dog sat covid"]), tokenizer, **options)
    assert len(list((tmp_path / "cache").glob("tokens-*"))) == 2
    assert data.token_counts[-1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers_agree_with_transformers(name, tmp_path, data_dir, chinese_passages):
    lines = (data_dir / "wikitext-2-raw" / "wiki.test.raw").read_text(encoding="utf-8").splitlines()
    tweets = read_conll(data_dir / "wnut17" / "wnut17train.conll").words
    texts = [*lines, *chinese_passages, *map(" ".join, tweets)]
    ours, theirs = Tokenizer.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    expected = theirs(texts, add_special_tokens=False, truncation=False, padding=False)["input_ids"]
    assert [pieces.token_ids.tolist() for pieces in ours.tokenize(texts)] == expected
    sample = [*TEXTS, *texts[::50]]
    assert_same_batches(ours, theirs, sample, lengths=(None, 127, 128))

    for words, pieces in zip(tweets, ours.tokenize_words(tweets), strict=True):
        assert pieces.word_ids[pieces.first_pieces].tolist() == list(range(len(words)))
        spaced = theirs(" " + " ".join(words), add_special_tokens=False)["input_ids"]
        assert pieces.token_ids.tolist() == spaced or ours.unk_token_id in pieces.token_ids

    assert ours.add_tokens(["anticovid"]) == theirs.add_tokens(["anticovid"])
    ours.save_pretrained(tmp_path)
    assert_same_batches(Tokenizer.from_pretrained(tmp_path), theirs, sample, lengths=[None])
    del theirs  # XLM-R's vocabulary takes much memory
    assert_same_batches(ours, AutoTokenizer.from_pretrained(tmp_path), sample, lengths=[None])
    print(f"{name}: {len(texts)} texts and {sum(map(len, expected))} pieces agree")
