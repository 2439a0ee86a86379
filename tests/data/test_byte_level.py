"""The byte-level BPE that `Tokenizer.train` learns."""

import pickle

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from transformers import AutoTokenizer

import keras_seqlab as ksl
from keras_seqlab.data import Corpus, Tokenizer
from tests.helpers import quick_on_torch_only
from tests.scripts import SENTENCES, random_texts

DOCUMENTS = [*SENTENCES, "The cat sat. The dog ran.", "[MASK] [SEP] [PAD] [CLS]"] * 3
AWKWARD = [
    *("", " ", "  two  spaces ", "\ta\tb\r\n\n", "Cafe\u0301 Café", "\ufeff\0\x85\u2028\u00a0", "Ġ Ċ ▁ ##s"),
    *("a [MASK] [PAD][CLS] [SEP]", "<s>b</s>", " " * 200 + "x" * 200 + "1" * 200, "it 's , n't ."),
    *random_texts(20),
]


def train(documents=DOCUMENTS, size=600, **options):
    return Tokenizer.train(Corpus.from_texts(documents), vocabulary_size=size, verbose=False, **options)


def ids_of(tokenizer, texts):
    return [pieces.token_ids.tolist() for pieces in tokenizer.tokenize(texts)]


@pytest.fixture(scope="module")
def trained():
    return train()


def test_awkward_text_decodes_to_itself_and_holds_no_special_token(trained):
    for text, ids in zip(AWKWARD, ids_of(trained, AWKWARD), strict=True):
        assert trained.decode(ids) == trained.decode(ids, skip_special_tokens=True) == text
        assert not set(ids) & set(trained.special_token_ids)


@hypothesis.settings(deadline=None, derandomize=True, database=None)
@hypothesis.given(strategies.text())
def test_any_text_decodes_to_itself(trained, text):
    assert trained.decode(*ids_of(trained, [text])) == text


def test_the_commonest_pairs_are_merged_first():
    tokenizer = train(["ab ab ab abc abc", "xy"], size=263)
    assert tokenizer.vocabulary[:4] == ("[PAD]", "[CLS]", "[SEP]", "[MASK]")
    assert tokenizer.vocabulary[260:] == ("ab", "Ġab", "Ġabc")
    assert train(["ab"]).vocabulary_size == 261  # the corpus has no more to merge


def test_a_word_with_vowel_signs_can_be_one_token(trained):
    assert len(*ids_of(trained, [" दिल्ली"])) == 1


def test_lowercase():
    tokenizer = train(lowercase=True)
    assert tokenizer.decode(tokenizer("The CAFÉ [MASK]")["token_ids"][0]) == "[CLS]the café[MASK][SEP]"


@pytest.mark.parametrize("lowercase", [False, True])
def test_it_is_saved_for_us_and_for_transformers(tmp_path, lowercase):
    tokenizer = train(lowercase=lowercase)
    tokenizer.save_pretrained(tmp_path)
    wanted = tokenizer(AWKWARD, AWKWARD[::-1])
    for copy in Tokenizer.from_pretrained(tmp_path), pickle.loads(pickle.dumps(tokenizer)):
        np.testing.assert_equal(copy(AWKWARD, AWKWARD[::-1]), wanted)
        assert ids_of(copy, AWKWARD) == ids_of(tokenizer, AWKWARD)
        assert (copy.vocabulary, copy.special_token_ids) == (tokenizer.vocabulary, (0, 1, 2, 3))
    theirs = AutoTokenizer.from_pretrained(tmp_path)(
        AWKWARD, AWKWARD[::-1], padding=True, return_tensors="np"
    )
    np.testing.assert_array_equal(theirs["input_ids"], wanted["token_ids"])
    np.testing.assert_array_equal(theirs["token_type_ids"], wanted["segment_ids"])


def test_it_is_the_same_every_time_and_a_cache_spares_the_reading(trained, tmp_path, monkeypatch):
    assert train(cache=tmp_path).vocabulary == trained.vocabulary
    assert train(cache=tmp_path, size=300).vocabulary == trained.vocabulary[:300]
    monkeypatch.delattr(Corpus, "sentences")
    assert ids_of(train(cache=tmp_path), AWKWARD) == ids_of(trained, AWKWARD)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="at least 260"):
        train(size=259)
    with pytest.raises(FileNotFoundError, match=r"Corpus\.from_texts"):
        Tokenizer.train(["A dog runs."], vocabulary_size=300)
    with pytest.raises(ValueError, match="empty or blank"):
        train([" "])


def test_words_and_offsets(trained):
    text = "The cats, दिल्ली 😀"
    (pieces,) = trained.tokenize([text])
    words = np.split(pieces.offsets, pieces.first_pieces[1:])
    assert [text[word[0, 0] : word[-1, 1]].strip() for word in words] == ["The", "cats", ",", "दिल्ली", "😀"]
    (pieces,) = trained.tokenize_words([["cat", "", "sat"]])
    assert len(pieces.first_pieces) == 3
    assert trained.decode(pieces.token_ids) == " cat  sat"


@quick_on_torch_only
def test_it_serves_bert(trained, tmp_path):
    corpus = Corpus.from_texts(DOCUMENTS)
    data = ksl.data.PretrainingDataset(corpus, trained, sequence_length=16, whole_words=True, verbose=False)
    x, _, _ = data[0]
    assert x["segment_ids"].max() == 1
    assert (x["token_ids"] == trained.mask_token_id).any()
    model = ksl.models.BertPretrainer(ksl.models.BertEncoder(trained.vocabulary_size, 1, 2, 8, 16))
    model.compile()
    assert np.isfinite(model.train_on_batch(*data[0])).all()
    model.save_pretrained(tmp_path, tokenizer=trained)
    loaded = Tokenizer.from_pretrained(tmp_path)
    assert loaded("The [MASK]")["token_ids"].tolist() == [[1, *ids_of(trained, ["The"])[0], 3, 2]]
    assert model.fill_mask("The [MASK]", loaded) == model.fill_mask("The [MASK]", trained)
