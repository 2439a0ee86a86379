"""Strings in and out of the sequence-to-sequence models."""

import functools

import keras
import numpy as np
import pytest

from keras_seqlab import models
from keras_seqlab.data import Corpus, Tokenizer, WordPieceTokenizer
from keras_seqlab.decoding import Generated
from keras_seqlab.models.seq2seq import _text
from tests.data import tiny_tokenizers
from tests.helpers import assert_close, quick_on_torch_only, randomize

SOURCES = ["two red dogs run", "a dog", "a [PAD] cat [SEP]", "red", "cats run\t🐈"]
TARGETS = ["zwei rote Hunde", "ein Hund", "eine [SEP] Katze", "rot", " Katzen  laufen 🐈"]
SIZES = {"num_layers": 1, "num_heads": 2, "hidden_dim": 32, "intermediate_dim": 32, "dropout": 0.0}
KINDS = {
    "transformer": functools.partial(models.Transformer.from_tokenizer, **SIZES),
    "at once": functools.partial(
        models.NonAutoregressiveTransformer.from_tokenizer, **SIZES, max_target_length=12
    ),
    "recurrent": lambda tokenizer: models.RecurrentSeq2Seq.from_tokenizer(
        tokenizer, num_layers=1, hidden_dim=32, dropout=0.0
    ),
}
may_cut = pytest.mark.filterwarnings("ignore:.*translations were cut")


def train(texts, size=400):
    return Tokenizer.train(Corpus.from_texts(texts), vocabulary_size=size, verbose=False)


def ids_of(tokenizer, texts):
    return [pieces.token_ids.tolist() for pieces in tokenizer.tokenize(texts)]


@pytest.fixture(scope="module")
def tokenizer():
    return train(SOURCES + TARGETS)


@pytest.fixture(scope="module")
def model(tokenizer):
    model = KINDS["transformer"](tokenizer)
    randomize(model)
    return model


@pytest.fixture
def echo(tokenizer):
    """A model that repeats its source for as long as it may, and keeps the arguments of each call."""

    class Echo(models.Transformer):
        def generate(self, sources, *, max_length, **options):
            calls.append(options | {"sources": sources, "max_length": max_length})
            ids = np.array([np.resize(row, max_length) for row in sources])
            return Generated(ids, *[None] * 4)

    calls = []
    return Echo.from_tokenizer(tokenizer, **SIZES), calls


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS])
def test_every_model_learns_to_translate_and_does_so_after_loading(tokenizer, kind, tmp_path):
    keras.utils.set_random_seed(0)
    model = KINDS[kind](tokenizer)
    model.compile(keras.optimizers.Adam(3e-3))  # at 1e-2, the non-autoregressive model can get stuck
    model.fit(model.make_dataset(SOURCES, TARGETS, tokenizer=tokenizer, lengths=1), epochs=500, verbose=0)
    assert model.translate(SOURCES, tokenizer) == TARGETS
    model.save(tmp_path / "model.keras")
    tokenizer.save_pretrained(tmp_path)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.translate(SOURCES[1], Tokenizer.from_pretrained(tmp_path)) == TARGETS[1]


@pytest.mark.parametrize("kind", KINDS)
def test_strings_make_the_batches_of_their_ids(tokenizer, kind):
    model = KINDS[kind](tokenizer)
    assert model.tie_embeddings == "all"
    found = model.make_dataset(iter(SOURCES), np.array(TARGETS), tokenizer=tokenizer, shuffle=False)[0]
    ids = (ids_of(tokenizer, side) for side in (SOURCES, TARGETS))
    np.testing.assert_equal(found, model.make_dataset(*ids, shuffle=False)[0])
    assert [tokenizer.decode(row) for row in found[0]["encoder_token_ids"]] == SOURCES
    assert [tokenizer.decode(row, skip_special_tokens=True) for row in found[1]] == TARGETS


@may_cut
@quick_on_torch_only
@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "no_repeat_ngram_size": 1}])
def test_a_batch_equals_generating_from_each_text_alone(model, tokenizer, options):
    options = options | {"max_length": 5}
    alone = [model.generate([ids], **options)[0] for ids in ids_of(tokenizer, SOURCES)]
    wanted = [tokenizer.decode(ids, skip_special_tokens=True) for ids in alone]
    assert len(set(wanted)) > 1
    assert model.translate(SOURCES, tokenizer, batch_size=2, **options) == wanted


@quick_on_torch_only
@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_that_calling_a_tokenizer_adds_change_nothing(tokenizer, kind):
    model, texts = KINDS[kind](tokenizer), SOURCES[:2]
    randomize(model)
    wrapped = [tokenizer(side[:2])["token_ids"] for side in (SOURCES, TARGETS)]
    x, y = model.make_dataset(texts, TARGETS[:2], tokenizer, shuffle=False)[0]
    np.testing.assert_equal(model.make_dataset(*wrapped, shuffle=False)[0], (x, y))
    assert_close(model(x | {"encoder_token_ids": wrapped[0]}), model(x))
    given = wrapped[0], ids_of(tokenizer, texts)
    assert_close(*(model.generate(ids, max_length=3, return_details=True).scores for ids in given))


@may_cut
@quick_on_torch_only
def test_each_text_keeps_its_own_prefix(model, tokenizer):
    translate = functools.partial(model.translate, tokenizer=tokenizer, max_length=8)
    prefixes = ["zwei rote", "", "[SEP]", "🐈", "ein"]
    found = translate(SOURCES, prefix=prefixes, batch_size=2)
    assert all(map(str.startswith, found, prefixes))
    assert found == [translate(text, prefix=prefix) for text, prefix in zip(SOURCES, prefixes, strict=True)]
    assert found[1] == translate(SOURCES[1])
    assert translate(["a dog", " "], prefix="ein")[1] == ""
    assert found[4] == translate(SOURCES, prefix="ein ")[4]


@may_cut
@quick_on_torch_only
def test_the_best_few_and_samples(model, tokenizer):
    translate = functools.partial(model.translate, tokenizer=tokenizer, max_length=3)
    several = translate(["a dog", " ", "red"], num_beams=3, n_best=2)
    assert [texts[0] for texts in several] == translate(["a dog", "", "red"], num_beams=3)
    assert several[1] == ["", ""]
    assert [len(texts) for texts in several] == [2, 2, 2]
    samples = translate(["a dog"] * 4, temperature=9.0, seed=1, batch_size=2)
    assert len(set(samples)) == 4
    assert samples == translate(["a dog"] * 4, temperature=9.0, seed=1)


@may_cut
def test_seeded_samples_do_not_repeat_from_one_group_of_texts_to_the_next(model, tokenizer, monkeypatch):
    monkeypatch.setattr(_text, "_SEEDED_TOGETHER", 2)
    samples = model.translate(["a dog"] * 4, tokenizer, max_length=3, temperature=9.0, seed=1)
    assert len(set(samples)) == 4


@may_cut
@quick_on_torch_only
def test_bans_from_a_generator_hold_in_every_batch(model, tokenizer):
    translate = functools.partial(model.translate, ["a dog"] * 2, tokenizer, max_length=2, batch_size=1)
    first = model.generate(ids_of(tokenizer, ["a dog"]), max_length=2)[:, 0]
    wanted = translate(suppress_tokens=first)
    assert wanted != translate()
    assert translate(suppress_tokens=iter(first)) == wanted
    assert translate(bad_words_ids=([token] for token in first)) == wanted


@may_cut
def test_a_model_that_may_have_learned_to_read_start_and_end_tokens_is_told(echo, tokenizer):
    size = tokenizer.vocabulary_size
    with pytest.warns(UserWarning, match=r"ids from `tokenizer\(texts\)`"):
        assert type(echo[0])(size, size, **SIZES).translate("7", tokenizer, max_length=2) == "77"


@quick_on_torch_only
def test_a_cut_names_the_limit_that_made_it(tokenizer):
    model = KINDS["at once"](tokenizer, length_mode="fixed", tie_embeddings=None)
    model.output_dense.bias.assign(np.eye(tokenizer.vocabulary_size, dtype="float32")[9] * 99)
    with pytest.warns(UserWarning, match="at 12 tokens. Train with a higher `max_target_length`"):
        model.translate("a dog", tokenizer, max_length=50)
    with pytest.warns(UserWarning, match="at 5 tokens. Raise `max_length`"):
        model.translate("a dog", tokenizer, max_length=5)


def test_the_limit_on_length_is_each_texts_own_and_a_cut_is_told(echo, tokenizer):
    model, calls = echo
    texts = ["7" * 22, "1", "", "4" * 21, "22"]  # a token for each digit
    with pytest.warns(UserWarning, match=r"4 of 5 translations were cut.*\[0, 1, 3, 4\].*128 tokens"):
        found = model.translate(texts, tokenizer, batch_size=2)
    assert found == ["7" * 128, "1" * 64, "", "4" * 64, "2" * 64]
    assert [[*map(len, call["sources"])] for call in calls] == [[1, 2], [21], [22]]


@may_cut
def test_progress_shows_for_many_texts(echo, tokenizer, capsys):
    model, calls = echo
    assert model.translate([], tokenizer) == []
    model.translate(["1"] * 64, tokenizer)
    model.translate(["1"] * 65, tokenizer, verbose=False)
    assert not capsys.readouterr().out
    model.translate(["1"] * 65, tokenizer)
    assert "65/65" in capsys.readouterr().out
    assert [len(call["sources"]) for call in calls] == [64, 64, 1, 64, 1]


@may_cut
def test_wordpiece_gives_the_model_its_own_ids_and_shows_unknown_words(echo):
    pieces = WordPieceTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog"])
    model = type(echo[0]).from_tokenizer(pieces, **SIZES)
    assert model.make_dataset(["a"], ["dog"], pieces)[0][0]["decoder_token_ids"].tolist() == [[2, 6]]
    assert model.translate("A cat", pieces, max_length=2) == "a [UNK]"


def test_another_tokenizer_is_refused(model, tokenizer, tmp_path):
    size = tokenizer.vocabulary_size
    model.save(tmp_path / "model.keras")
    other = train([text[::-1] for text in SOURCES + TARGETS] + ["more words to merge"], size)
    cases = [
        (keras.saving.load_model(tmp_path / "model.keras"), other, "of this size with other tokens"),
        (models.Transformer(size, size, **SIZES, end_token_id=3), tokenizer, r"\(1, 2\).*\(1, 3\)"),
        (models.Transformer(size, 400, **SIZES), tokenizer, f"{size} tokens.*400 for targets"),
    ]
    for owner, given, message in cases:
        with pytest.raises(ValueError, match=message):
            owner.translate("a", given)
        with pytest.raises(ValueError, match=message):
            owner.make_dataset(["a"], ["b"], tokenizer=given)
    roberta = Tokenizer.from_pretrained(tiny_tokenizers.save("roberta", tmp_path / "roberta"))
    with pytest.raises(ValueError, match=r"pads with id 0.*are 1, 0 and 2"):
        KINDS["transformer"](roberta)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, t: model.make_dataset(SOURCES, TARGETS[:3], tokenizer=t), "Received 5 and 3"),
        (lambda model, t: model.make_dataset(SOURCES, TARGETS), "Pass `tokenizer=`"),
        (lambda model, t: model.make_dataset(iter(SOURCES), iter(TARGETS)), "Pass `tokenizer=`"),
        (lambda model, t: model.make_dataset([[5]], ["a"]), "`targets`.*Pass `tokenizer=`"),
        (lambda model, t: model.make_dataset("a.en", "a.de", tokenizer=t), "a list of strings"),
        (lambda model, t: model.make_dataset(["a"], [None], tokenizer=t), r"`targets\[0\]` must be a string"),
        (lambda model, t: model.generate(SOURCES, max_length=3), "Call `translate"),
        (lambda model, t: model.translate(t, SOURCES), "`tokenizer` must be"),
        (lambda model, t: model.translate({"a", "b"}, t), "no order"),
        (lambda model, t: model.translate(SOURCES, t, prefix=["a"]), "1 strings for 5 texts"),
        (lambda model, t: model.translate(["a", "b"], t, prefix=["", "123"], max_length=2), "text 1 has 3"),
        (lambda model, t: model.translate(["a", "1" * 4097], t), "Text 1 has 4,097 tokens"),
        (lambda model, t: model.translate("a", t, return_details=True), "call `generate`"),
    ],
)
def test_a_mistake_is_named(model, tokenizer, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model, tokenizer)
