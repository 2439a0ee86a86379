"""Checkpoints in and out, with `transformers` as the oracle."""

import json
import warnings

import keras
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import keras_seqlab as ksl
from keras_seqlab.models import BertClassifier, BertEncoder, BertPretrainer, BertSpanExtractor, BertTagger
from tests.helpers import array, assert_close, normal
from tests.models.peers import (
    POSITIONS,
    REAL,
    TOKENIZER,
    X,
    assert_same_parameters,
    convert,
    load_quietly,
    make_peer,
    reopen,
    run_peer,
)


@pytest.fixture(scope="module")
def peer():
    return make_peer("BertForPreTraining")


@pytest.fixture
def folder(peer, tmp_path):
    peer.save_pretrained(tmp_path / "theirs")
    return tmp_path / "theirs"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(change(tensors), folder / "model.safetensors")


def assert_same_weights(model, other):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_checkpoints_own_sizes_activation_and_epsilon(tmp_path):
    options = {"hidden_act": "gelu_new", "layer_norm_eps": 0.1, "num_hidden_layers": 2, "type_vocab_size": 8}
    peer = make_peer("BertForPreTraining", attention_probs_dropout_prob=0.2, **options)
    model = convert(peer, BertPretrainer, tmp_path / "theirs")
    assert (model.loading_report.fresh, model.loading_report.unused) == ((), ())
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    exported = reopen(model, tmp_path / "ours", "AutoModelForPreTraining")
    assert_same_parameters(peer, exported)
    assert exported.config.attention_probs_dropout_prob == 0.2
    logits = model.predict_on_batch(X)
    for expected in map(run_peer, (peer, exported)):
        assert_close(logits["mlm"][REAL], expected.prediction_logits.numpy()[REAL])
        assert_close(logits["nsp"], expected.seq_relationship_logits.numpy())


@pytest.mark.parametrize(
    "name",
    ["gelu", "gelu_python", "gelu_pytorch_tanh", "gelu_fast", "relu", "relu6", "swish", "mish", "tanh"],
)
def test_activations_keep_their_meaning(folder, name):
    edit_config(folder, hidden_act=name)
    encoder, x = load_quietly(BertEncoder, folder), 4 * normal(33)
    encoder.save_pretrained(folder)
    for spelled in (name, json.loads((folder / "config.json").read_text())["hidden_act"]):
        expected = transformers.activations.ACT2FN[spelled](torch.tensor(x)).numpy()
        assert_close(encoder.activation(keras.ops.convert_to_tensor(x)), expected)


def test_a_users_activation_is_exported_by_its_values_or_refused(tmp_path):
    BertEncoder(9, 1, 2, 8, 12, activation=lambda x: keras.ops.gelu(x, True)).save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).hidden_act == "gelu_new"
    with pytest.raises(ValueError, match=r"'softsign' is none of.*model\.save"):
        BertEncoder(9, 1, 2, 8, 12, activation="softsign").save_pretrained(tmp_path / "other")
    assert not (tmp_path / "other").exists()


def old_names(tensors):
    def old(key):
        return key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    return {old(key): values for key, values in tensors.items()}


def no_prefix(tensors):
    tensors["bert.embeddings.position_ids"] = np.arange(POSITIONS)[None]
    return {key.removeprefix("bert."): values for key, values in tensors.items()}


def tied_twice(tensors):
    tensors["cls.predictions.decoder.weight"] = tensors["bert.embeddings.word_embeddings.weight"].copy()
    return tensors | {"cls.predictions.decoder.bias": tensors["cls.predictions.bias"].copy()}


def tied_under_the_other_name(tensors):
    originals = ("bert.embeddings.word_embeddings.weight", "cls.predictions.bias")
    return {key: values for key, values in tied_twice(tensors).items() if key not in originals}


@pytest.mark.parametrize("change", [old_names, no_prefix, tied_twice, tied_under_the_other_name])
def test_every_spelling_gives_the_same_weights(folder, change):
    expected = BertPretrainer.from_pretrained(folder)
    edit_tensors(folder, change)
    edit_config(folder, architectures=None, model_type=None, hidden_act=None, layer_norm_eps=None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = BertPretrainer.from_pretrained(folder)
    assert_same_weights(model, expected)
    assert (model.encoder.activation, model.encoder.layer_norm_epsilon) == (keras.activations.gelu, 1e-12)


def test_of_two_output_biases_the_decoders_counts(folder):
    bias = normal(TOKENIZER.vocabulary_size)
    edit_tensors(folder, lambda tensors: tensors | {"cls.predictions.decoder.bias": bias})
    with pytest.warns(UserWarning, match=r"go unused: cls\.predictions\.bias\.$"):
        assert_close(BertPretrainer.from_pretrained(folder).mlm_head.bias, bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision_files(tmp_path, dtype):
    peer = make_peer("BertForPreTraining").to(dtype)
    peer.save_pretrained(tmp_path, max_shard_size="1KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 1
    model = BertPretrainer.from_pretrained(tmp_path)
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks.*{shards[1].name}"):
        BertPretrainer.from_pretrained(tmp_path)
    # The export goes over the stale shards, which must have no say.
    assert_same_parameters(peer, reopen(model, tmp_path, "AutoModelForPreTraining"))
    assert_same_weights(BertPretrainer.from_pretrained(tmp_path), model)


def test_fresh_and_unused_weights_are_listed(folder):
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if "pooler" not in k})
    with pytest.warns(
        UserWarning, match=r"randomly initialized.*qa_outputs\.weight.*unused: cls\.predictions\.bias"
    ):
        model = BertSpanExtractor.from_pretrained(folder)
    report = model.loading_report
    assert report.fresh == (
        "pooler.dense.weight",
        "pooler.dense.bias",
        "qa_outputs.weight",
        "qa_outputs.bias",
    )
    assert len(report.unused) == 7
    clone = BertEncoder.from_config(model.encoder.get_config())
    for drawn in (model.encoder.pooler.kernel, model.head.kernel, clone.token_embedding.embeddings):
        assert 0.01 < array(drawn).std() < 0.03


@pytest.mark.parametrize(
    ("architecture", "kind", "verdict"),
    [
        ("BertForTokenClassification", BertTagger, "do not depend on them"),
        ("BertForQuestionAnswering", BertSpanExtractor, "do not depend on them"),
        ("BertForMaskedLM", BertPretrainer, "do not depend on them"),
        ("BertForMaskedLM", BertEncoder, "before you rely on them"),
    ],
)
def test_a_fresh_pooler_needs_training_only_where_it_is_read(tmp_path, architecture, kind, verdict):
    make_peer(architecture).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=rf"randomly initialized.*{verdict}: pooler\.dense\.weight"):
        kind.from_pretrained(tmp_path)


def test_the_pooler_is_exported_with_next_sentence_off(folder, peer, tmp_path):
    model = load_quietly(BertPretrainer, folder, next_sentence=False)
    reopen(model, tmp_path / "ours", "AutoModelForMaskedLM", tokenizer=TOKENIZER)
    assert_same_parameters(peer.bert, transformers.AutoModel.from_pretrained(tmp_path / "ours"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert (tokenizer("cats")["input_ids"], tokenizer.model_max_length) == ([2, 8, 12, 3], POSITIONS)
    assert len({path.stat().st_mode for path in (tmp_path / "ours").iterdir()}) == 1
    assert not BertPretrainer.from_pretrained(tmp_path / "ours").next_sentence
    again = load_quietly(BertPretrainer, tmp_path / "ours", next_sentence=True)
    assert again.loading_report.fresh == ("cls.seq_relationship.weight", "cls.seq_relationship.bias")


def test_options_overrule_the_checkpoint(folder, peer, tmp_path):
    model = load_quietly(BertTagger, folder, num_tags=3, dropout=0.3, dtype="mixed_bfloat16", name="mine")
    assert (model.name, model.compute_dtype, model.encoder.compute_dtype) == ("mine", "bfloat16", "bfloat16")
    assert (model.head_dropout, model.encoder.attention_dropout) == (0.3, 0.3)
    assert_same_parameters(peer.bert, reopen(model.encoder, tmp_path / "ours", "AutoModel"))


def test_labels_decide_whether_the_head_is_kept(tmp_path):
    names = [f"class {index}" for index in range(11)]  # as text, "10" sorts before "2"
    peer = make_peer("BertForSequenceClassification", id2label=dict(enumerate(names)))
    kernel = peer.classifier.weight.detach().numpy().T
    assert convert(peer, BertClassifier, tmp_path).labels == tuple(names)
    assert BertClassifier.from_pretrained(tmp_path, num_classes=11).labels == tuple(names)
    rotated = BertClassifier.from_pretrained(tmp_path, labels=iter(names[1:] + names[:1]))
    assert_close(rotated.head.kernel, np.roll(kernel, -1, axis=1))
    with pytest.warns(UserWarning, match=r"trained for \('class 0'.*now named \('a'"):
        assert_close(BertClassifier.from_pretrained(tmp_path, labels=list("abcdefghijk")).head.kernel, kernel)
    # The tagger's head has the same name and shape, and another meaning.
    for kind, options in ((BertClassifier, {"labels": ["no", "yes"]}), (BertTagger, {"num_tags": 11})):
        with pytest.warns(UserWarning, match=r"randomly initialized.*classifier\.weight.*unused: classifier"):
            assert array(kind.from_pretrained(tmp_path, **options).head.kernel).std() < 0.05


def test_a_head_can_be_named_where_the_checkpoint_fails_to(tmp_path):
    rate = np.float32(0.25)
    BertClassifier(BertEncoder(9, 1, 2, 8, 12, attention_dropout=rate), 2).save_pretrained(tmp_path)
    for names in ({0: "x", 1: "x"}, {1: "x", 2: "y"}):
        edit_config(tmp_path, id2label=names)
        with pytest.raises(ValueError, match=r"`id2label` of.*Pass `labels=` to name its 2 outputs"):
            BertClassifier.from_pretrained(tmp_path)
    model = BertClassifier.from_pretrained(tmp_path, labels=["no", "yes"], dropout=0)
    assert (model.loading_report.fresh, model.head_dropout) == ((), 0)
    for options in ({"num_classes": 0}, {"labels": 2}):
        with pytest.raises((ValueError, TypeError), match=f"`{next(iter(options))}` must be"):
            BertClassifier.from_pretrained(tmp_path, **options)


def test_a_tokenizer_that_would_split_otherwise_is_refused(folder):
    (folder / "vocab.txt").write_text("\n".join(TOKENIZER.vocabulary), encoding="utf-8")
    edit_config(folder, tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(ValueError, match="belongs to a BertJapaneseTokenizer"):
        ksl.data.WordPieceTokenizer.from_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    content = json.loads((folder / "tokenizer.json").read_bytes()) | {"normalizer": {"type": "Lowercase"}}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="`lowercase` cannot change"):
        ksl.data.WordPieceTokenizer.from_pretrained(folder, lowercase=False)


def cut_off(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


def pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def index_pointing_elsewhere(folder):
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')


def untied(folder):
    edit_tensors(folder, tied_twice)
    edit_config(folder, tie_word_embeddings=False)


def tied_in_name_only(folder):
    matrix = normal(TOKENIZER.vocabulary_size, 8)
    edit_tensors(folder, lambda tensors: tensors | {"cls.predictions.decoder.weight": matrix})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: edit_config(f, model_type="albert"), "'albert' model.*not support.*'roberta'.*'mpnet'"),
        (lambda f: edit_config(f, model_type=None, architectures=["GPT2Model"]), "'GPT2Model' model"),
        (lambda f: edit_config(f, position_embedding_type="relative_key"), "'relative_key'.*differs from"),
        (lambda f: edit_config(f, is_decoder=True), "is_decoder=True"),
        (lambda f: edit_config(f, hidden_act="prelu"), "activation 'prelu'"),
        (lambda f: edit_config(f, intermediate_size=5), r"intermediate\.dense\.weight.*\(12, 8\).*\(5, 8\)"),
        (lambda f: (f / "config.json").unlink(), r"no config\.json"),
        (lambda f: (f / "config.json").write_text('{"hidden'), r"config\.json' is not valid JSON"),
        (cut_off, r"model\.safetensors' is cut off"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (pickled, r"pytorch_model\.bin are a pickle"),
        (index_pointing_elsewhere, "files beside it"),
        (untied, "tie_word_embeddings=False"),
        (tied_in_name_only, "output matrix of its own"),
        (lambda f: edit_tensors(f, lambda t: {f"x.{k}": v for k, v in t.items()}), r"none of.*'x\.bert"),
        (lambda f: edit_tensors(f, lambda t: {k: v.astype("int8") for k, v in t.items()}), "I8.*quantized"),
    ],
)
def test_unusable_checkpoints_are_named(folder, spoil, message):
    spoil(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        BertPretrainer.from_pretrained(folder)


@pytest.mark.parametrize(
    "changes",
    [
        *({key: 10**10} for key in ("vocab_size", "hidden_size", "num_hidden_layers", "type_vocab_size")),
        *({key: 99_999} for key in ("vocab_size", "hidden_size", "intermediate_size", "type_vocab_size")),
        {"max_position_embeddings": 99_999},
        {"num_hidden_layers": 999},
        {"hidden_size": "8"},
        {"id2label": {str(index): f"class {index}" for index in range(999)}},
    ],
    ids=lambda changes: str(changes)[:30],
)
def test_absurd_sizes_are_refused_before_a_model_is_made(tmp_path, monkeypatch, changes):
    make_peer("BertForSequenceClassification").save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    monkeypatch.delattr(BertEncoder, "_make_layers")
    with pytest.raises(ValueError, match=r"config\.json"):
        BertClassifier.from_pretrained(tmp_path)


def test_an_absurd_header_is_refused(folder):
    edit_tensors(folder, lambda tensors: tensors | {"classifier.weight": np.zeros((10**9, 0), "float32")})
    with pytest.raises(ValueError, match=r"model\.safetensors' stores classifier\.weight in the empty"):
        BertClassifier.from_pretrained(folder)


def test_a_file_cut_off_anywhere_is_named(folder):
    path = folder / "model.safetensors"
    whole = path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    cuts = [whole[:size] for size in (0, 1, 7, 8, 9, header - 1, header, header + 1, len(whole) - 1)]
    for content in (*cuts, (2**60).to_bytes(8, "little") + whole[8:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.safetensors' is cut off"):
            BertEncoder.from_pretrained(folder)


def test_a_checkpoints_own_code_is_named_and_not_run(folder):
    expected = BertPretrainer.from_pretrained(folder)
    (folder / "custom.py").write_text("raise SystemExit('the checkpoint ran its code')")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})
    with pytest.warns(UserWarning, match="code of its own.*never run") as caught:
        assert_same_weights(BertPretrainer.from_pretrained(folder), expected)
    assert caught.pop(UserWarning).filename == __file__


def test_a_failed_save_leaves_the_folder_as_it_was(folder, monkeypatch):
    model = load_quietly(BertEncoder, folder)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def fill_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_disk)
    for target in (folder, folder / "new"):
        with pytest.raises(OSError, match="No space"):
            model.save_pretrained(target, tokenizer=TOKENIZER)
    larger = ksl.data.WordPieceTokenizer([*TOKENIZER.vocabulary, "more"])
    with pytest.raises(ValueError, match="24 tokens, and the model only 23"):
        model.save_pretrained(folder, tokenizer=larger)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_quantized_model_is_not_exported(folder):
    encoder = load_quietly(BertEncoder, folder)
    encoder.pooler.quantize("int8")
    with pytest.raises(ValueError, match="'pooler' is quantized to int8"):
        encoder.save_pretrained(folder)


def test_a_frozen_encoder_stays_frozen_through_a_file(folder, tmp_path):
    model = load_quietly(BertClassifier, folder, num_classes=3)
    model.encoder.trainable = False
    model.save(tmp_path / "model.keras")
    for copy in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert [tuple(weight.shape) for weight in copy.trainable_weights] == [(8, 3), (3,)]


def test_lora_trains_alone_and_is_merged_on_export(folder, peer, tmp_path):
    model = load_quietly(BertClassifier, folder, num_classes=3)
    model.encoder.trainable = False
    model.encoder.enable_lora(2, lora_alpha=6, targets=["query", "value", "attention_output", "output"])
    with pytest.raises(ValueError, match="LoRA already"):
        model.encoder.enable_lora(2)
    model.compile(ksl.optimizers.BertAdam(0.05))
    model.train_on_batch(X, np.arange(3))
    logits = model.predict_on_batch(X)

    exported = reopen(model, tmp_path / "ours", "AutoModelForSequenceClassification")
    assert_close(logits, run_peer(exported).logits.numpy())
    before, after = peer.bert.state_dict(), exported.bert.state_dict()
    changed = {
        name.removeprefix("encoder.layer.0.") for name in before if not before[name].equal(after[name])
    }
    layers = ("attention.self.query", "attention.self.value", "attention.output.dense", "output.dense")
    assert changed == {f"{layer}.weight" for layer in layers}

    model.save(tmp_path / "model.keras")
    merged = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert_close(merged.get_weights(), BertClassifier.from_pretrained(tmp_path / "ours").get_weights())

    # Keras merges on saving and zeroes both factors on loading, after which neither has a gradient.
    model.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    assert_close(model.predict_on_batch(X), logits)
    model.train_on_batch(X, np.arange(3))
    assert array(model.encoder.blocks[0].output_dense.lora_kernel_a).all()


@pytest.mark.slow
def test_pretraining_goes_on_from_a_checkpoint_with_whole_words(folder, peer):
    corpus = ksl.data.Corpus.from_texts(["The cats sat. Unbelievable dogs sat.", "New York cafes. Who sat?"])
    options = {"sequence_length": POSITIONS, "batch_size": 2, "mask_rate": 0.3, "verbose": False}
    x, y, weights = ksl.data.PretrainingDataset(corpus, TOKENIZER, whole_words=True, **options)[0]
    labels = np.full(x["token_ids"].shape, -100)
    chosen = weights["mlm"] > 0
    labels[np.nonzero(chosen)[0], x["mask_positions"][chosen]] = y["mlm"][chosen]
    expected = run_peer(peer, x, labels=labels, next_sentence_label=y["nsp"].astype("int64")).loss
    model = BertPretrainer.from_pretrained(folder)
    model.compile(ksl.optimizers.BertAdam(1e-3))
    first, second = (model.train_on_batch(x, y, weights, return_dict=True)["loss"] for _ in range(2))
    assert_close(first, expected.item())
    assert second < first
