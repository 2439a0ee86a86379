"""Saved and published tokenizers, with `transformers` as the oracle."""

import json
import pathlib
import string

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer, BertTokenizer

from keras_seqlab.data import Tokenizer, WordPieceTokenizer

TEXTS = ["The Café [MASK] unbelievable.", "a图书馆 cats\u3000COVID covids <ent> dog", ""]
PUBLISHED = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "dslim/bert-base-NER",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google/bert_uncased_L-2_H-128_A-2",
]


def assert_same_batches(ours, theirs, texts=TEXTS):
    for pairs in (None, texts[::-1]):
        batch, expected = ours(texts, pairs), theirs(texts, pairs, padding=True, return_tensors="np")
        np.testing.assert_array_equal(batch["token_ids"], expected["input_ids"])
        np.testing.assert_array_equal(batch["segment_ids"], expected["token_type_ids"])
        np.testing.assert_array_equal(batch["padding_mask"], expected["attention_mask"])
    assert ours.vocabulary_size == len(theirs)
    assert ours.special_token_ids == tuple(sorted(theirs.all_special_ids))


def write(folder, files):
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8", newline="")


@pytest.mark.parametrize("lowercase", [True, False])
def test_transformers_opens_what_we_save(tmp_path, vocabulary, lowercase):
    tokenizer = WordPieceTokenizer(vocabulary, lowercase=lowercase)
    tokenizer.save_pretrained(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_batches(tokenizer, theirs)
    assert_same_batches(WordPieceTokenizer.from_pretrained(tmp_path), theirs)
    (tmp_path / "tokenizer.json").unlink()
    assert_same_batches(WordPieceTokenizer.from_pretrained(tmp_path), theirs)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}],
    ids=str,
)
def test_we_open_what_transformers_saves_with_added_tokens(tmp_path, vocabulary, options):
    theirs = BertTokenizer({token: index for index, token in enumerate(vocabulary)}, **options)
    theirs.add_tokens(["covid"])
    theirs.add_special_tokens({"additional_special_tokens": ["<ent>"]})
    theirs(TEXTS, truncation=True, max_length=3, padding="max_length")  # these settings get saved too
    theirs.save_pretrained(tmp_path / "theirs")
    ours = WordPieceTokenizer.from_pretrained(tmp_path / "theirs")
    assert_same_batches(ours, theirs)
    assert ours.tokenize(["covid <ent>"])[0].token_ids.tolist() == [len(vocabulary), 1, 1, 1]
    ours.save_pretrained(tmp_path / "ours")
    assert_same_batches(ours, AutoTokenizer.from_pretrained(tmp_path / "ours"))


def test_the_files_of_older_releases(tmp_path, vocabulary):
    names = ["<pad>", "<unk>", *vocabulary[2:]]
    files = {
        "vocab.txt": "\n".join(names) + "\n",
        "tokenizer_config.json": {"do_lower_case": True, "tokenizer_class": "BertTokenizer"},
        "added_tokens.json": {"<ent>": len(names) + 1, "covid": len(names)},
        "special_tokens_map.json": {
            "pad_token": "<pad>",
            "unk_token": {"content": "<unk>"},
            "additional_special_tokens": ["<ent>"],
        },
    }
    write(tmp_path, files)
    assert_same_batches(WordPieceTokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


def test_saving_over_older_files_leaves_them_no_say(tmp_path, tokenizer):
    write(tmp_path, {"added_tokens.json": {"covid": 99}, "special_tokens_map.json": {"pad_token": "a"}})
    tokenizer.save_pretrained(tmp_path)
    assert_same_batches(tokenizer, AutoTokenizer.from_pretrained(tmp_path))
    assert_same_batches(WordPieceTokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


def test_a_vocabulary_saved_on_windows(tmp_path, vocabulary):
    tokens = [*vocabulary, "\u2028", "dog"]
    write(tmp_path, {"vocab.txt": "\ufeff" + " \r\n".join(tokens) + "\r\n\r\n"})
    cased = WordPieceTokenizer.from_pretrained(tmp_path, lowercase=False)
    assert cased.vocabulary == tuple(tokens)
    assert cased.decode(cased("The")["token_ids"][0]) == "[CLS] The [SEP]"
    with pytest.warns(UserWarning, match="lowercase=False"):
        uncased = WordPieceTokenizer.from_pretrained(tmp_path)
    assert uncased.decode(uncased("The")["token_ids"][0]) == "[CLS] the [SEP]"


def test_a_failed_save_leaves_the_earlier_files(tmp_path, tokenizer, vocabulary, monkeypatch):
    tokenizer.save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    write_text = pathlib.Path.write_text

    def fill_disk(path, *args, **kwargs):
        if path.name == "vocab.txt":
            raise OSError("No space left on device")
        write_text(path, *args, **kwargs)

    monkeypatch.setattr(pathlib.Path, "write_text", fill_disk)
    with pytest.raises(OSError, match="No space"):
        WordPieceTokenizer(vocabulary[::-1]).save_pretrained(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


SPECIAL = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "neither tokenizer.json nor vocab.txt"),
        ({"tokenizer.json": '{"version": "1.'}, r"tokenizer\.json' is not valid JSON"),
        ({"tokenizer.json": {}}, "is not a tokenizer"),
        ({"tokenizer.json": tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()}, "BPE tokenizer"),
        ({"vocab.txt": "a\nb\n"}, r"lacks the special tokens \['\[PAD\]'"),
        ({"vocab.txt": SPECIAL, "added_tokens.json": {"covid": 9}}, "'covid' with id 9"),
        ({"vocab.txt": SPECIAL, "tokenizer_config.json": []}, "must hold a JSON object"),
        (
            {"vocab.txt": SPECIAL, "tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}},
            "BertJapaneseTokenizer",
        ),
    ],
)
def test_unusable_files_are_named(tmp_path, files, message):
    write(tmp_path, files)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        WordPieceTokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("filename", "settings", "message"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "KoBertTokenizer"}, "KoBertTokenizer"),
        ("config.json", {"tokenizer_class": "KoBertTokenizer"}, "KoBertTokenizer"),
        ("config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("tokenizer_config.json", {"do_basic_tokenize": False}, "do_basic_tokenize"),
        ("tokenizer_config.json", {"never_split": ["a.b"]}, "never_split"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "auto_map"),
    ],
)
def test_a_tokenizer_of_another_kind_is_told(tmp_path, tokenizer, filename, settings, message):
    tokenizer.save_pretrained(tmp_path)
    write(tmp_path, {"tokenizer_config.json": {"do_lower_case": True}} | {filename: settings})
    with pytest.warns(UserWarning, match=f"{message}.*ids may differ"):
        WordPieceTokenizer.from_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    told = pytest.raises(ValueError, match=message) if "Bert" in message else pytest.warns(match=message)
    with told:
        WordPieceTokenizer.from_pretrained(tmp_path, lowercase=True)


def test_an_absurd_id_is_refused(tmp_path, tokenizer):
    tokenizer.save_pretrained(tmp_path)
    content = json.loads((tmp_path / "tokenizer.json").read_bytes())
    content["model"]["vocab"]["cat"] = 2**31
    write(tmp_path, {"tokenizer.json": content})
    with pytest.raises(ValueError, match=r"id 2,147,483,648.*limit"):
        WordPieceTokenizer.from_pretrained(tmp_path)


@pytest.fixture(scope="module")
def tweets(data_dir):
    tweets = [[]]
    for name in ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"):
        for line in [*(data_dir / "wnut17" / name).read_text(encoding="utf-8").split("\n"), ""]:
            if line.strip():
                tweets[-1].append(line.split("\t")[0])
            elif tweets[-1]:
                tweets.append([])
    return tweets[:-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers_agree_with_transformers(name, tmp_path, data_dir, chinese_passages, tweets):
    lines = (data_dir / "wikitext-2-raw" / "wiki.test.raw").read_text(encoding="utf-8").splitlines()
    texts = [*lines, *chinese_passages, *map(" ".join, tweets)]
    ours = WordPieceTokenizer.from_pretrained(name)
    ours.save_pretrained(tmp_path)
    pieces = ours.tokenize(texts)
    for theirs in (AutoTokenizer.from_pretrained(name), AutoTokenizer.from_pretrained(tmp_path)):
        assert_same_batches(ours, theirs, [*TEXTS, *texts[::50]])
        expected = theirs(texts, add_special_tokens=False, return_offsets_mapping=True)
        for index, text in enumerate(pieces):
            assert text.token_ids.tolist() == expected["input_ids"][index]
            assert list(map(tuple, text.offsets.tolist())) == expected["offset_mapping"][index]
            assert text.word_ids.tolist() == expected.word_ids(index)

    expected = theirs(tweets, is_split_into_words=True, add_special_tokens=False)
    for index, (words, text) in enumerate(zip(tweets, ours.tokenize_words(tweets), strict=True)):
        assert text.word_ids[text.first_pieces].tolist() == list(range(len(words)))
        visible = np.isin(text.word_ids, expected.word_ids(index))
        assert text.token_ids[visible].tolist() == expected["input_ids"][index]
    print(f"{name}: {len(texts)} texts and {sum(map(len, pieces))} pieces agree")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", [Tokenizer, WordPieceTokenizer])
def test_a_cased_tokenizer_without_capitals_warns_and_the_remedy_is_saved(tmp_path, cls):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    WordPieceTokenizer(tokens, lowercase=False).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no capital letters") as caught:
        assert cls.from_pretrained(tmp_path)("A a")["token_ids"].tolist() == [[2, 1, 5, 3]]
    assert caught[0].filename == __file__
    assert cls.from_pretrained(tmp_path, lowercase=False)("A a")["token_ids"].tolist() == [[2, 1, 5, 3]]

    cls.from_pretrained(tmp_path, lowercase=True).save_pretrained(tmp_path / "lowered")
    assert cls.from_pretrained(tmp_path / "lowered")("A a")["token_ids"].tolist() == [[2, 5, 5, 3]]
    assert AutoTokenizer.from_pretrained(tmp_path / "lowered")("A a")["input_ids"] == [2, 5, 5, 3]

    WordPieceTokenizer([*tokens, "A"], lowercase=False).save_pretrained(tmp_path / "cased")
    assert cls.from_pretrained(tmp_path / "cased")("A a")["token_ids"].tolist() == [[2, 31, 5, 3]]
