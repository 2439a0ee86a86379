import pickle

import keras
import numpy as np
import pytest

from keras_seqlab.data import Corpus, WordPieceTokenizer


def spell(tokenizer, ids):
    return " ".join(tokenizer.id_to_token(index) for index in ids)


def train(texts, size, **options):
    return WordPieceTokenizer.train(Corpus.from_texts(texts), vocabulary_size=size, verbose=False, **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The [MASK] sat.", "the [MASK] sat ."),
        ("Café", "cafe"),
        ("a\u00a0b\u3000cats", "a b cat ##s"),
        ("a图书馆b", "a 图 书 馆 b"),
        ("unbelievable dog", "un ##believ ##able [UNK]"),
    ],
)
def test_uncased_text(tokenizer, text, expected):
    assert spell(tokenizer, tokenizer(text)["token_ids"][0]) == f"[CLS] {expected} [SEP]"


def test_cased_text(vocabulary):
    cased = WordPieceTokenizer(vocabulary, lowercase=False)
    assert spell(cased, cased("The Café the")["token_ids"][0]) == "[CLS] The Café the [SEP]"


def test_a_batch_of_pairs(tokenizer):
    batch = tokenizer(["a", ""], ["b b", "a"])
    assert {key: (array.dtype.name, array.tolist()) for key, array in batch.items()} == {
        "token_ids": ("int32", [[2, 5, 3, 6, 6, 3], [2, 3, 5, 3, 0, 0]]),
        "segment_ids": ("int32", [[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0]]),
        "padding_mask": ("bool", [[True] * 6, [True] * 4 + [False] * 2]),
    }
    np.testing.assert_equal(tokenizer.assemble([[5], []], [np.array([6, 6]), [5]]), batch)
    np.testing.assert_equal(tokenizer(np.array(["a", ""]), iter(["b b", "a"])), batch)


def test_padding_uses_the_vocabularys_own_id(vocabulary):
    tokenizer = WordPieceTokenizer(vocabulary[::-1])
    batch = tokenizer(["a [PAD]"], sequence_length=6)
    assert spell(tokenizer, batch["token_ids"][0]) == "[CLS] a [PAD] [SEP] [PAD] [PAD]"
    assert batch["padding_mask"].tolist() == [[True] * 4 + [False] * 2]
    assert tokenizer([], sequence_length=6)["token_ids"].shape == (0, 6)


def test_text_is_cut_only_on_request(tokenizer):
    with pytest.raises(ValueError, match=r"Text 1 takes 5 tokens.* is 4.*truncate=True"):
        tokenizer(["a", "a b a"], sequence_length=4)
    assert tokenizer(["a b a"], sequence_length=4, truncate=True)["token_ids"].tolist() == [[2, 5, 6, 3]]


@pytest.mark.parametrize("length", [3, 7, 8])
def test_a_pair_loses_the_back_of_its_longer_side(tokenizer, length):
    for sizes in np.ndindex(7, 7):
        first, second = list(range(5, 5 + sizes[0])), list(range(12, 12 + sizes[1]))
        batch = tokenizer.assemble([first], [second], sequence_length=length, truncate=True)
        while len(first) + len(second) > length - 3:
            (first if len(first) > len(second) else second).pop()
        assert batch["token_ids"][batch["padding_mask"]].tolist() == [2, *first, 3, *second, 3]


def test_pieces_have_offsets_and_words(tokenizer):
    text = "😀 Unbelievable  Cafés."
    pieces, empty = tokenizer.tokenize([text, ""])
    assert spell(tokenizer, pieces.token_ids) == "[UNK] un ##believ ##able cafe ##s ."
    assert "|".join(text[start:stop] for start, stop in pieces.offsets) == "😀|Un|believ|able|Café|s|."
    assert pieces.word_ids.tolist() == [0, 1, 1, 1, 2, 2, 3]
    assert pieces.first_pieces.tolist() == [0, 1, 4, 6]
    assert (len(empty), empty.offsets.shape) == (0, (0, 2))


def test_special_tokens_stay_text_in_pieces(tokenizer):
    for pieces in (*tokenizer.tokenize(["[MASK] [SEP]"]), *tokenizer.tokenize_words([["[MASK]", "[SEP]"]])):
        assert spell(tokenizer, pieces.token_ids) == "[ mask ] [ sep ]"


def test_every_supplied_word_has_a_piece(tokenizer):
    pieces, empty = tokenizer.tokenize_words([["a", "\u200b", "b", "the cats.", "", " "], []])
    assert spell(tokenizer, pieces.token_ids) == "a [UNK] b the cat ##s . [UNK] [UNK]"
    assert pieces.word_ids.tolist() == [0, 1, 2, 3, 3, 3, 3, 4, 5]
    assert pieces.offsets.tolist() == [[0, 1]] * 3 + [[0, 3], [4, 7], [7, 8], [8, 9], [0, 0], [0, 1]]
    assert pieces.first_pieces.tolist() == [0, 1, 2, 3, 7, 8]
    assert len(empty) == 0


def test_decoding_and_lookups(tokenizer, vocabulary):
    ids = tokenizer("The cats [MASK].", sequence_length=9)["token_ids"][0]
    assert tokenizer.decode(ids) == "[CLS] the cats [MASK]. [SEP]"
    assert tokenizer.decode(keras.ops.convert_to_tensor(ids), skip_special_tokens=True) == "the cats."
    assert (tokenizer.token_to_id("b"), tokenizer.id_to_token(np.int32(6))) == (6, "b")
    assert (tokenizer.vocabulary, tokenizer.vocabulary_size) == (tuple(vocabulary), len(vocabulary))
    assert tokenizer.special_token_ids == (0, 1, 2, 3, 4)


def test_pickling_keeps_both_readings_of_a_special_token(tokenizer):
    tokenizer.tokenize(["a"])
    copy = pickle.loads(pickle.dumps(tokenizer))
    assert copy("[MASK]")["token_ids"].tolist() == [[2, 4, 3]]
    assert spell(copy, copy.tokenize(["[MASK]"])[0].token_ids) == "[ mask ]"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t(["a", None]), TypeError, r"`texts\[1\]` must be a string. Received: None"),
        (lambda t: t([("a", "b")]), TypeError, r"`texts\[0\]` must be a string"),
        (lambda t: t(np.array([["a"], ["b"]])), TypeError, "`texts` must be a list of strings"),
        (lambda t: t("a\ud83d"), ValueError, "surrogate pair.* character 1"),
        (lambda t: t(["a", "b"], ["a"]), ValueError, "1 entries for 2 texts"),
        (lambda t: t("a", truncate=True), ValueError, "needs a `sequence_length`"),
        (lambda t: t("a", "b", sequence_length=2), ValueError, "at least 3. Received: 2"),
        (lambda t: t.tokenize("a b"), TypeError, "list of strings"),
        (lambda t: t.tokenize_words(["the", "cat"]), TypeError, r"`sentences\[0\]` must be a list"),
        (lambda t: t.assemble([[5, 99]]), ValueError, "Id 99 is outside"),
        (lambda t: t.id_to_token(-1), ValueError, "Id -1 is outside"),
        (lambda t: t.decode([[5]]), ValueError, r"one sequence.*\(1, 1\)"),
        (lambda t: t.token_to_id("dog"), KeyError, "'dog' is not a token"),
        (lambda t: WordPieceTokenizer(t.vocabulary[:4]), ValueError, r"lacks.*\[MASK\]"),
        (lambda t: WordPieceTokenizer([*t.vocabulary, "a"]), ValueError, r"repeats \['a'\]"),
        (lambda t: train(["a"], 0), ValueError, "`vocabulary_size` must be.*Received: 0"),
        (lambda t: train(["abcdef"], 10), ValueError, "`vocabulary_size` 10.*at least 17"),
        (lambda t: train(["\u200b"], 10), ValueError, "only invisible"),
    ],
)
def test_bad_input_is_named(tokenizer, call, error, message):
    with pytest.raises(error, match=message):
        call(tokenizer)


def test_training_learns_the_most_frequent_merges():
    tokenizer = train(["Ab ab ab. Ba 图 [MASK]", "ba ba ba"], 21)
    assert tokenizer.vocabulary == (
        *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        *("##a", "##b", "##k", "##m", "##s", ".", "[", "]", "a", "b", "k", "m", "s", "图"),
        *("ba", "ab"),
    )
    assert "Ab" in train(["Ab ab"], 100, lowercase=False).vocabulary


def test_training_breaks_ties_the_same_way_every_time():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghijklmnop"), 5)) for _ in range(300)]
    vocabularies = {train([" ".join(rng.permutation(words))], 200).vocabulary for _ in range(5)}
    assert [len(vocabulary) for vocabulary in vocabularies] == [200]


def test_rare_characters_leave_room_for_merges():
    rare = "".join(map(chr, range(0x4E00, 0x4E00 + 40)))
    tokenizer = train(["the cat sat " * 5000, rare], 40)
    assert tokenizer.vocabulary_size == 40
    assert spell(tokenizer, tokenizer("the cat sat")["token_ids"][0]) == "[CLS] the cat sat [SEP]"
    assert rare[0] in tokenizer.vocabulary


def test_progress_is_shown_unless_silenced(tmp_path, capsys):
    (tmp_path / "c.txt").write_text("The cat sat.\n" * 200)
    WordPieceTokenizer.train(tmp_path, vocabulary_size=40, verbose=False)
    assert capsys.readouterr() == ("", "")
    WordPieceTokenizer.train(tmp_path, vocabulary_size=40)
    assert capsys.readouterr().out.count("3/3") == 2
