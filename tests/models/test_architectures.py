"""BERT's relatives in and out, with tiny random models of `transformers` as the oracle."""

import gc
import json
import warnings

import keras
import numpy as np
import pytest
import transformers

import keras_seqlab as ksl
from keras_seqlab.models import BertClassifier, BertEncoder, BertPretrainer, BertSpanExtractor, BertTagger
from tests.data import tiny_tokenizers
from tests.helpers import AS_RECENT_TRANSFORMERS, SLOW_WHERE_COMPILED, array, assert_close
from tests.models.peers import (
    PAIRS,
    RELATIVES,
    TEXTS,
    TOKENIZER,
    WORDS,
    convert,
    load_quietly,
    make_relative,
    reopen,
    run_peer,
)
from tests.models.test_checkpoints import edit_config

HEADS = {
    "Model": BertEncoder,
    "ForMaskedLM": BertPretrainer,
    "ForSequenceClassification": BertClassifier,
    "ForTokenClassification": BertTagger,
    "ForQuestionAnswering": BertSpanExtractor,
}
# RoBERTa's positions depend on the id of padding, which is 1 there.
PADS_WITH_ONE = ksl.data.WordPieceTokenizer(["[UNK]", "[PAD]", *WORDS.split()[2:]])
X = PADS_WITH_ONE(TEXTS, PAIRS, sequence_length=16)
REAL = X["padding_mask"]
DISTINCT = ["distilbert", "roberta", "electra", "mpnet", "modernbert"]


def every(*quick):
    """JAX and TensorFlow compile each model, so they get only these in the quick suite."""
    return [name if name in quick else pytest.param(name, marks=SLOW_WHERE_COMPILED) for name in DISTINCT]


def comparable(outputs):
    """Ours or theirs, as a list of arrays without padding."""
    names = (
        "sequence_output",
        "last_hidden_state",
        "mlm",
        "logits",
        "start",
        "end",
        "start_logits",
        "end_logits",
    )
    found = [outputs[name] for name in names if name in outputs] if isinstance(outputs, dict) else [outputs]
    return [values[REAL] if values.shape[:2] == REAL.shape else values for values in map(array, found)]


@pytest.mark.parametrize("head", [pytest.param(head, marks=SLOW_WHERE_COMPILED) for head in HEADS])
@pytest.mark.parametrize("architecture", RELATIVES)
def test_every_head_comes_in_and_goes_out(tmp_path, architecture, head):
    peer = make_relative(architecture, head)
    peer.save_pretrained(tmp_path / "theirs")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = HEADS[head].from_pretrained(tmp_path / "theirs")
    expected = comparable(run_peer(peer, X))
    assert_close(comparable(model.predict_on_batch(X)), expected)

    exported = reopen(model, tmp_path / "ours", "AutoModel" + head.removeprefix("Model"))
    assert type(exported) is type(peer)
    assert_close(comparable(run_peer(exported, X)), expected)
    again = HEADS[head].from_pretrained(tmp_path / "ours")
    assert (again.loading_report.fresh, again.loading_report.unused) == ((), ())
    assert_close(again.get_weights(), model.get_weights())


@pytest.mark.parametrize("architecture", every("mpnet", "modernbert"))
def test_gradients_equal_those_of_transformers(tmp_path, architecture):
    peer = make_relative(architecture, "ForSequenceClassification")
    model, labels = convert(peer, BertClassifier, tmp_path / "theirs", head_dropout=0), np.array([2, 0, 1])
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile(keras.optimizers.SGD(1.0))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Gradients do not exist")
        model.train_on_batch(X, labels)
    run_peer(peer, X, with_gradients=True, labels=labels).loss.backward()
    stepped = reopen(model, tmp_path / "ours", "AutoModelForSequenceClassification").state_dict()
    for name, weight in peer.named_parameters():
        first = 2 if "position_embeddings" in name and architecture in ("roberta", "mpnet") else 0
        assert_close(stepped[name].numpy()[first:], (weight - weight.grad).detach().numpy()[first:])


@pytest.mark.parametrize("architecture", every())
@AS_RECENT_TRANSFORMERS
def test_hidden_states_scores_and_the_pooler(tmp_path, architecture):
    peer = make_relative(architecture, "Model", attn_implementation="eager")
    ours = convert(peer, BertEncoder, tmp_path)(X, return_hidden_states=True, return_attention_scores=True)
    theirs = run_peer(peer, X, output_hidden_states=True, output_attentions=True)
    for states, expected in zip(ours["hidden_states"], theirs.hidden_states, strict=True):
        assert_close(states, expected.numpy() * REAL[..., None])
    for scores, expected in zip(ours["attention_scores"], theirs.attentions, strict=True):
        assert_close(scores, expected.numpy() * REAL[:, None, :, None])
    assert_close(ours["pooled_output"], theirs.get("pooler_output", theirs.last_hidden_state[:, 0]).numpy())
    np.testing.assert_array_equal(array(ksl._masks.attached_to(ours["sequence_output"])), REAL)


@pytest.mark.parametrize("architecture", every("modernbert"))
def test_padding_packing_and_chosen_positions_change_nothing(tmp_path, architecture):
    peer = make_relative(architecture, "ForMaskedLM")
    model, expected = convert(peer, BertPretrainer, tmp_path), comparable(run_peer(peer, X))[0]
    # One row holds all three examples, shuffled into each other and among padding.
    rng, count = np.random.default_rng(0), REAL.sum()
    owners = rng.permutation(np.r_[np.nonzero(REAL)[0], [3] * 9])
    places = np.argsort(owners, kind="stable")[:count]
    packed = {key: np.zeros((1, len(owners)), values.dtype) for key, values in X.items()}
    for key, values in X.items():
        packed[key][0, places] = values[REAL]
    packed |= {"example_ids": owners[None] % 3, "mask_positions": places[None]}
    assert_close(model.predict_on_batch(packed)["mlm"][0], expected)
    holes = {key: packed[key] for key in X} | {"padding_mask": owners[None] == 0}
    assert_close(model.predict_on_batch(holes)["mlm"][0, owners == 0], expected[: REAL[0].sum()])


@pytest.mark.parametrize("architecture", ["mpnet", "modernbert"])
@pytest.mark.parametrize("length", [pytest.param(300, marks=SLOW_WHERE_COMPILED)])
def test_long_distances(tmp_path, architecture, length):
    peer = make_relative(architecture, "Model", max_position_embeddings=length + 2)
    x = PADS_WITH_ONE.assemble([np.random.default_rng(0).integers(5, 23, length - 2)])
    ours = convert(peer, BertEncoder, tmp_path).predict_on_batch(x)["sequence_output"]
    assert_close(ours, run_peer(peer, x).last_hidden_state.numpy())


def test_modernberts_mean_pooling_and_own_activation(tmp_path):
    options = {"classifier_pooling": "mean", "classifier_activation": "silu", "classifier_dropout": 0.25}
    peer = make_relative("modernbert", "ForSequenceClassification", **options)
    convert(peer, BertClassifier, tmp_path / "theirs").save(tmp_path / "model.keras")
    model, expected = keras.saving.load_model(tmp_path / "model.keras"), run_peer(peer, X).logits.numpy()
    assert_close(model.predict_on_batch(X), expected)
    packed = {key: values[REAL][None] for key, values in X.items()} | {
        "example_ids": np.nonzero(REAL)[0][None]
    }
    starts = np.r_[0, REAL.sum(axis=1).cumsum()[:-1]]
    assert_close(model.predict_on_batch(packed | {"cls_positions": starts[None]})[0], expected)
    config = reopen(model, tmp_path / "ours", "AutoModelForSequenceClassification").config
    assert {key: getattr(config, key) for key in options} == options
    with pytest.raises(ValueError, match=r"`pooling` must be one of \['cls'\]"):
        BertClassifier(BertEncoder(9, 1, 2, 8, 12), 2, pooling="mean")


def test_both_spellings_of_modernberts_configuration(tmp_path):
    new = convert(make_relative("modernbert", "Model"), BertEncoder, tmp_path)
    assert [new.get_config()[key] for key in ("global_every", "rotary_base", "local_rotary_base")] == [
        2,
        50,
        7,
    ]
    old = {"global_attn_every_n_layers": 2, "global_rope_theta": 50, "local_rope_theta": 7}
    edit_config(tmp_path, rope_parameters=None, layer_types=None, name_or_path="x", **old)
    assert BertEncoder.from_pretrained(tmp_path, name=new.name).get_config() == new.get_config()
    path = tmp_path / "config.json"  # given null, `transformers` 4 uses the global base in every layer
    path.write_text(json.dumps(json.loads(path.read_text()) | {"local_rope_theta": None}))
    assert BertEncoder.from_pretrained(tmp_path).get_config()["local_rotary_base"] == 50


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("modernbert", {"attention_bias": True}),
        ("modernbert", {"decoder_bias": False}),
        ("modernbert", {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}),
        ("modernbert", {"classifier_activation": "prelu"}),
        ("mpnet", {"relative_attention_num_buckets": 64}),
        ("roberta", {"position_embedding_type": "rotary"}),
        ("electra", {"is_decoder": True}),
    ],
    ids=str,
)
def test_variants_that_we_lack_are_refused(tmp_path, architecture, changes):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": architecture} | changes))
    with pytest.raises(ValueError, match="Choose a checkpoint with"):
        BertEncoder.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "head", "kind"),
    [
        ("modernbert", "ForSequenceClassification", BertSpanExtractor),
        ("modernbert", "ForQuestionAnswering", BertTagger),
        ("distilbert", "ForTokenClassification", BertClassifier),
        ("distilbert", "ForSequenceClassification", BertTagger),
    ],
)
def test_another_tasks_head_of_the_same_name_starts_fresh(tmp_path, architecture, head, kind):
    model = convert(make_relative(architecture, head, num_labels=2), kind, tmp_path)
    assert "classifier.weight" in set(model.loading_report.fresh) & set(model.loading_report.unused)


def test_electras_discriminator_gives_its_encoder(tmp_path):
    peer = make_relative("electra", "ForPreTraining", embedding_size=8)
    encoder = convert(peer, BertEncoder, tmp_path)
    assert (encoder.loading_report.fresh, encoder.embedding_projection) == ((), None)
    assert_close(comparable(encoder.predict_on_batch(X)), comparable(run_peer(peer.electra, X)))


@pytest.mark.parametrize("architecture", every())
@pytest.mark.parametrize("tokenizer", [None, TOKENIZER], ids=["alone", "with_tokenizer"])
def test_a_new_model_is_written_for_transformers(tmp_path, architecture, tokenizer):
    encoder = BertEncoder.from_size("tiny", TOKENIZER.vocabulary_size, architecture=architecture)
    model = BertPretrainer(encoder)
    with pytest.warns(UserWarning, match="no next-sentence head") as caught:
        peer = reopen(model, tmp_path, "AutoModelForMaskedLM", tokenizer=tokenizer)
    is_told = any("treats token 1" in str(warning.message) for warning in caught)
    assert is_told == (architecture == "mpnet" or (architecture == "roberta" and tokenizer is None))
    x = TOKENIZER(TEXTS, PAIRS, sequence_length=16)
    assert_close(comparable(model.predict_on_batch(x)), comparable(run_peer(peer, x)))
    assert_close(load_quietly(BertEncoder, tmp_path).get_weights(), encoder.get_weights())


def test_options_of_another_architecture_are_refused(tmp_path):
    for options in (
        {"local_attention": 8},
        {"embedding_dim": 4},
        {"architecture": "mpnet", "num_segments": 3},
    ):
        with pytest.raises(ValueError, match="encoder has no"):
            BertEncoder(9, 1, 2, 8, 12, **options)
    with pytest.raises(ValueError, match=r"`architecture` must be one of.*'modernbert'"):
        BertEncoder.from_size("tiny", 9, architecture="ModernBERT")
    distilled = BertEncoder(9, 1, 2, 8, 12, architecture="distilbert", layer_norm_epsilon=0.1)
    with pytest.raises(ValueError, match="always has layer_norm_epsilon=1e-12"):
        distilled.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Only a BERT"):
        distilled.to_keras_hub()


@pytest.mark.parametrize("architecture", every())
def test_lora_is_merged_and_quantizing_stays_close(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(gc, "collect", int)  # Keras collects for each layer that it quantizes
    peer = make_relative(architecture, "ForSequenceClassification")
    model = convert(peer, BertClassifier, tmp_path / "theirs")
    model.encoder.enable_lora(2, targets=["query", "value", "intermediate"])
    assert all(weight.name.startswith("lora_") for weight in model.encoder.trainable_weights)
    model.compile(ksl.optimizers.BertAdam(0.01))
    model.train_on_batch(X, np.arange(3))
    assert all(array(weight).any() for weight in model.encoder.trainable_weights)
    logits = model.predict_on_batch(X)
    assert_close(
        run_peer(reopen(model, tmp_path / "ours", "AutoModelForSequenceClassification"), X).logits, logits
    )

    small = load_quietly(BertClassifier, tmp_path / "ours")
    small.quantize("int8")
    rounded = small.predict_on_batch(X)
    assert 0 < np.abs(rounded - logits).max() < 0.1
    small.save(tmp_path / "small.keras")
    assert_close(keras.saving.load_model(tmp_path / "small.keras").predict_on_batch(X), rounded)


@pytest.mark.parametrize("architecture", every())
@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(tmp_path, architecture, dtype):
    peer = make_relative(architecture, "ForSequenceClassification")
    model = convert(peer, BertClassifier, tmp_path, dtype=dtype)
    assert np.abs(model.predict_on_batch(X).astype("float32") - run_peer(peer, X).logits.numpy()).max() < 0.15
    model.compile()
    model.train_on_batch(X | {"padding_mask": REAL & (np.arange(3) < 2)[:, None]}, np.arange(3))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_added_tokens_start_from_their_parts(tmp_path):
    peer = make_relative("roberta", "ForMaskedLM")
    model = convert(peer, BertPretrainer, tmp_path / "theirs")
    tokenizer = ksl.data.WordPieceTokenizer(PADS_WITH_ONE.vocabulary)
    tokenizer.add_tokens(["Unbelievable", "cats"])
    with pytest.raises(ValueError, match="with_vocabulary"):
        model.fill_mask("cats [MASK]", tokenizer)
    grown = model.with_vocabulary(tokenizer)
    table = array(model.encoder.token_embedding.embeddings)
    parts = [[tokenizer.token_to_id(t) for t in word.split()] for word in ("un ##believ ##able", "cat ##s")]
    assert_close(
        grown.encoder.token_embedding.embeddings, np.r_[table, [table[ids].mean(0) for ids in parts]]
    )
    assert_close(grown.predict_on_batch(X)["mlm"][..., : len(table)], model.predict_on_batch(X)["mlm"])
    x = tokenizer(TEXTS, PAIRS, sequence_length=16)
    theirs = run_peer(reopen(grown, tmp_path / "ours", "AutoModelForMaskedLM", tokenizer=tokenizer), x)
    assert_close(
        grown.predict_on_batch(x)["mlm"][x["padding_mask"]], theirs.logits.numpy()[x["padding_mask"]]
    )

    with pytest.raises(ValueError, match="does not come from `add_tokens`"):
        model.with_vocabulary(ksl.data.WordPieceTokenizer([*PADS_WITH_ONE.vocabulary, "other"]))
    model.encoder.enable_lora(2)
    with pytest.raises(ValueError, match="before `enable_lora`"):
        model.with_vocabulary(tokenizer)


def test_rank_orders_passages_by_the_cross_encoders_scores(tmp_path):
    peer = make_relative("electra", "ForSequenceClassification", num_labels=1)
    model, passages = convert(peer, BertClassifier, tmp_path), [*PAIRS, "cafe"]
    scores = run_peer(peer, PADS_WITH_ONE(["Who sat?"] * 4, passages)).logits.numpy()[:, 0]
    found = model.rank("Who sat?", iter(passages), PADS_WITH_ONE)
    assert [match.index for match in found] == np.argsort(-scores, kind="stable").tolist()
    assert [match.text for match in found] == [passages[match.index] for match in found]
    assert_close(np.array([match.score for match in found]), -np.sort(-scores))
    assert model.rank("Who sat?", passages, PADS_WITH_ONE, top_k=2) == found[:2]
    assert model.rank("Who sat?", [], PADS_WITH_ONE) == []
    with pytest.raises(TypeError, match="one query as a string, and then a list"):
        model.rank("Who sat?", "cafe", PADS_WITH_ONE)

    two = BertClassifier(model.encoder, labels=["no", "yes"])
    two._head_dense.set_weights(model._head_dense.get_weights())
    two.head.kernel.assign(array(model.head.kernel) * [-1, 1])
    with pytest.raises(ValueError, match="Pass `label=`"):
        two.rank("Who sat?", passages, PADS_WITH_ONE)
    yes, no = (two.rank("Who sat?", PAIRS, PADS_WITH_ONE, label=name) for name in ("yes", 0))
    assert [m.index for m in yes] == [m.index for m in no[::-1]] == np.argsort(-scores[:3]).tolist()

    two.head.bias.assign([0, 30])  # every probability is now 1
    sure = two.rank("Who sat?", PAIRS, PADS_WITH_ONE, label="yes")
    assert [(match.index, match.score) for match in sure] == [(match.index, 1) for match in yes]


def test_rank_weighs_a_label_against_all_the_others(monkeypatch):
    model = BertClassifier(BertEncoder(PADS_WITH_ONE.vocabulary_size, 1, 1, 2, 2), 3)
    # The first passage leads its nearest rival by most, and yet it is the least probable.
    probabilities = np.array([[0.3, 0.4, 0.3], [0.5, 0.45, 0.05], [0.01, 0.5, 0.49]])
    monkeypatch.setattr(BertClassifier, "_text_logits", lambda *_: np.log(probabilities))
    found = model.rank("Who sat?", PAIRS, PADS_WITH_ONE, label=1)
    assert [match.index for match in found] == [2, 1, 0]
    assert_close([match.score for match in found], [0.5, 0.45, 0.4])


def test_a_tokenizer_that_does_not_suit_the_model_draws_a_warning(tmp_path):
    encoder = convert(make_relative("mpnet", "Model"), BertEncoder, tmp_path)
    with pytest.warns(UserWarning, match="pads with token 0 and the model with 1"):
        encoder.embed("cats", TOKENIZER)
    TOKENIZER.save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_input_names": ["input_ids"]}))
    model = BertClassifier(BertEncoder(TOKENIZER.vocabulary_size, 1, 2, 8, 12), 2)
    with pytest.warns(UserWarning, match="by their segment ids"):
        model.score("cats", ksl.data.Tokenizer.from_pretrained(tmp_path), pairs="dogs")


def test_a_next_sentence_head_that_no_checkpoint_holds_is_listed(tmp_path):
    make_relative("roberta", "ForMaskedLM").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"before you rely on them: pooler\.dense\.weight.*nsp_head"):
        BertPretrainer.from_pretrained(tmp_path, next_sentence=True)


def test_a_saved_tagger_tells_transformers_to_read_words_as_it_did(tmp_path):
    tokenizer = ksl.data.Tokenizer.from_pretrained(tiny_tokenizers.save("roberta", tmp_path / "tokenizer"))
    encoder = BertEncoder(tokenizer.vocabulary_size, 1, 2, 8, 12, architecture="roberta")
    model, words = BertTagger(encoder, 2), [["the", "cat", "sat"]]
    model.save_pretrained(tmp_path, tokenizer=tokenizer)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(words, is_split_into_words=True)
    for ours in (tokenizer, ksl.data.Tokenizer.from_pretrained(tmp_path)):
        assert model.make_dataset(words, None, ours)[0][0]["token_ids"].tolist() == theirs["input_ids"]


def test_fewer_long_texts_run_together(monkeypatch):
    encoder, shapes = BertEncoder(23, 1, 1, 2, 2, architecture="modernbert", max_sequence_length=2048), []

    def outputs(model, batch):
        shapes.append(batch["token_ids"].shape)
        return {"sequence_output": np.zeros((*shapes[-1], 2))}

    monkeypatch.setattr(ksl._inference, "outputs", outputs)
    encoder.embed(["a " * 2046] * 3 + ["a " * 510] * 33, TOKENIZER)
    assert shapes == [(2, 2048), (2, 2048), (32, 512)]


def test_a_subclass_keeps_its_own_attributes_of_the_names_that_options_have():
    class Encoder(BertEncoder):
        def build(self, input_shape=None):
            self.architecture, self.rotary_base = "mine", 3
            self.embedding_projection = self.relative_bias = self.final_norm = keras.layers.Rescaling(2)

    class Block(ksl.layers.TransformerEncoder):
        gated = rotary = property(lambda self: True)

    class Attention(ksl.layers.MultiHeadAttention):
        rotary = property(lambda self: True)

    x = np.linspace(-1, 1, 24, dtype="float32").reshape(1, 3, 8)
    for kind, sizes, inputs in (
        (Encoder, (23, 1, 2, 8, 12), [X]),
        (Block, (4, 2), [x]),
        (Attention, (2, 4), [x, x]),
    ):
        mine, plain = kind(*sizes), kind.__base__(*sizes)
        mine(*inputs), plain(*inputs)
        mine.set_weights(plain.get_weights())
        assert_close(keras.tree.flatten(mine(*inputs)), keras.tree.flatten(plain(*inputs)))
    grown = ksl.data.WordPieceTokenizer(TOKENIZER.vocabulary)
    grown.add_tokens(["cats"])
    assert type(BertClassifier(Encoder(23, 1, 2, 8, 12), 2).with_vocabulary(grown).encoder) is Encoder
