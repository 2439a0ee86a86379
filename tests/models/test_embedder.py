"""`BertEmbedder` in and out, with sentence-transformers as the oracle."""

import gc
import json
import shutil
import warnings

import keras
import numpy as np
import onnxruntime
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import keras_seqlab as ksl
from keras_seqlab.models import BertClassifier, BertEmbedder, BertEncoder
from keras_seqlab.models.bert.checkpoints.sentence_transformers import ACTIVATIONS
from keras_seqlab.models.bert.pooling import MODES
from tests import serve
from tests.helpers import (
    BACKEND,
    MASK,
    SLOW_WHERE_COMPILED,
    array,
    assert_close,
    promising,
    quick_on_torch_only,
    randomize,
    run_python,
)
from tests.models.peers import RELATIVES, TOKENIZER, WORDS, make_peer, make_relative

TEXTS = ["The cats sat.", "Who?", "", " a b ", "the dog sat in New York . " * 4, "a [MASK] 图书", "b"]
PROMPTS = {"query": "who ? ", "document": "the "}


def save_peer(
    folder, pooling="mean", after=(), base=None, tokenizer=TOKENIZER, include_prompt=True, **options
):
    (make_peer("BertModel") if base is None else base).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    first = modules.Transformer(str(folder / "base"), max_seq_length=12)
    pooled = modules.Pooling(8, pooling, include_prompt=include_prompt)
    peer = SentenceTransformer(modules=[first, pooled, *after], device="cpu", **options)
    peer.save_pretrained(str(folder), create_model_card=False)
    return peer


def open_peer(folder):
    return SentenceTransformer(str(folder), device="cpu")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tiny(**options):
    model = BertEmbedder(
        BertEncoder(TOKENIZER.vocabulary_size, 1, 2, 8, 12, max_sequence_length=16), **options
    )
    randomize(model)
    return model


@pytest.mark.parametrize(
    "pooling",
    [
        *(pytest.param(mode, marks=SLOW_WHERE_COMPILED) for mode in MODES),
        ("weightedmean", "cls", "lasttoken"),
    ],
)
def test_every_pooling_with_and_without_a_pooled_prompt(tmp_path, pooling):
    peer = save_peer(tmp_path / "theirs", pooling, include_prompt=False, prompts=PROMPTS)
    model = BertEmbedder.from_pretrained(tmp_path / "theirs")
    assert_close(model.embed(TEXTS, TOKENIZER), peer.encode(TEXTS))
    expected = peer.encode(TEXTS, prompt_name="query")
    assert_close(model.embed(TEXTS, TOKENIZER, prompt="query"), expected)
    model.save_pretrained(tmp_path / "ours", tokenizer=TOKENIZER)
    assert_close(open_peer(tmp_path / "ours").encode(TEXTS, prompt_name="query"), expected)


def test_projections_normalizing_and_prompts_come_in_and_go_out(tmp_path):
    after = [modules.Dense(16, 6), modules.Dense(6, 5, False, None), modules.Normalize()]
    settings = {"prompts": PROMPTS, "default_prompt_name": "document", "similarity_fn_name": "dot"}
    peer = save_peer(tmp_path / "theirs", ("max", "mean"), after, truncate_dim=4, **settings)
    model = BertEmbedder.from_pretrained(tmp_path / "theirs")
    assert (model.max_length, model.output_dim) == (12, 4)
    assert_close(model.embed(TEXTS, TOKENIZER), peer.encode(TEXTS))
    for prompt in "", "a b ":
        assert_close(model.embed(TEXTS, TOKENIZER, prompt=prompt), peer.encode(TEXTS, prompt=prompt))

    for _ in range(2):  # the second time over the first
        model.save_pretrained(tmp_path / "ours", tokenizer=TOKENIZER)
    reopened = open_peer(tmp_path / "ours")
    assert (reopened.similarity_fn_name, reopened.prompts) == ("dot", PROMPTS)
    assert_close(reopened.encode(TEXTS), peer.encode(TEXTS))
    again = BertEmbedder.from_pretrained(tmp_path / "ours")
    assert_close(again.projection_layers[0].get_weights(), model.projection_layers[0].get_weights())
    model.save(tmp_path / "model.keras")
    for copy in again, keras.saving.load_model(tmp_path / "model.keras"):
        assert_close(copy(TOKENIZER(TEXTS[:2])), peer.encode(TEXTS[:2], prompt=""))
        assert (copy.max_length, copy.default_prompt, dict(copy.prompts)) == (12, "document", PROMPTS)


@quick_on_torch_only
def test_every_activation(tmp_path):
    for activation in ACTIVATIONS:
        model = tiny(projections=[{"units": 40, "activation": activation}])
        model.projection_layers[0].kernel.assign(model.projection_layers[0].kernel * 8)
        model.save_pretrained(tmp_path, tokenizer=TOKENIZER)
        assert_close(model.embed("a cat", TOKENIZER), open_peer(tmp_path).encode("a cat"), 1e-4)
        assert BertEmbedder.from_pretrained(tmp_path).projections[0]["activation"] == activation


@quick_on_torch_only
def test_the_older_layout_with_lowercasing_and_the_encoder_in_a_subfolder(tmp_path):
    cased = ksl.data.WordPieceTokenizer([*WORDS.split()[:-1], "σσ"], lowercase=False)
    make_peer("BertModel").save_pretrained(tmp_path / "0_Transformer")
    cased.save_pretrained(tmp_path / "0_Transformer")
    (tmp_path / "1_Pooling").mkdir()
    flags = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_cls_token": True,
        "pooling_mode_max_tokens": False,
    }
    contents = {
        "modules.json": [
            {
                "idx": index,
                "name": str(index),
                "path": f"{index}_{kind}",
                "type": f"sentence_transformers.models.{kind}",
            }
            for index, kind in enumerate(["Transformer", "Pooling", "Normalize"])
        ],
        "0_Transformer/sentence_bert_config.json": {"max_seq_length": 9, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": 8, **flags},
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(json.dumps(content))
    model, texts = BertEmbedder.from_pretrained(tmp_path), [*TEXTS, "ΣΣ"]
    expected = open_peer(tmp_path).encode(texts)
    assert_close(model.embed(texts, cased), expected)
    model.save_pretrained(tmp_path / "ours", tokenizer=cased)
    assert_close(open_peer(tmp_path / "ours").encode(texts), expected)
    with pytest.warns(UserWarning, match="lowercased text"):
        model.encoder.embed("Cat", cased)


@quick_on_torch_only
def test_a_plain_checkpoint_gets_mean_pooling_and_its_tokenizers_length(tmp_path):
    peer = make_peer("BertModel")
    peer.pooler = None
    peer.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    for length in 1e30, 7:
        edit(tmp_path / "tokenizer_config.json", model_max_length=int(length))
        with pytest.warns(UserWarning, match="outputs do not depend on them: pooler"):
            model = BertEmbedder.from_pretrained(tmp_path)
        assert_close(model.embed(TEXTS, TOKENIZER), open_peer(tmp_path).encode(TEXTS))
    assert model.embed([], TOKENIZER).shape == (0, 8)


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=SLOW_WHERE_COMPILED) for name in RELATIVES]
)
def test_every_architecture(tmp_path, architecture):
    tokenizer = ksl.data.WordPieceTokenizer(["[UNK]", "[PAD]", *WORDS.split()[2:]])  # RoBERTa pads with 1
    peer = save_peer(tmp_path / "theirs", base=make_relative(architecture, "Model"), tokenizer=tokenizer)
    model = BertEmbedder.from_pretrained(tmp_path / "theirs")
    assert_close(model.embed(TEXTS, tokenizer), peer.encode(TEXTS))
    model.compile(keras.optimizers.SGD(0.01))
    model.fit(model.make_dataset(TEXTS[:3], TEXTS[3:6], tokenizer), verbose=0)
    model.save_pretrained(tmp_path / "ours", tokenizer=tokenizer)
    assert_close(model.embed(TEXTS, tokenizer), open_peer(tmp_path / "ours").encode(TEXTS))


def test_padding_never_changes_a_vector():
    model, ids = tiny(pooling=MODES, normalize=True), np.arange(25).reshape(5, 5) % 17 + 1
    together = array(model.predict_on_batch({"token_ids": ids, "padding_mask": MASK}))
    on_the_right = np.take_along_axis(ids, np.argsort(~MASK, kind="stable"), axis=1)
    real = np.arange(5) < MASK.sum(axis=1, keepdims=True)
    assert_close(together, model.predict_on_batch({"token_ids": on_the_right, "padding_mask": real}))
    assert_close(together[3:4], model({"token_ids": ids[3:4, MASK[3]]}))
    assert not together[-1].any()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    save_peer(folder, after=[modules.Dense(8, 4), modules.Normalize()])
    return folder


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, r"pools by \['attention'\]"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual=True"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "the activation 'mine.Tanh'"),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name="),
        ("sentence_bert_config.json", {"query_length": 4}, "query_length=4"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task="),
        ("tokenizer_config.json", {"truncation_side": "left"}, "cuts the start"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "is a SparseEncoder"),
        ("modules.json", ("dense.Dense", "layer_norm.LayerNorm"), "has the modules.*'LayerNorm'"),
        ("modules.json", ("sentence_transformers.base.modules.dense", "own"), "'own.Dense'"),
        ("modules.json", ('"2_Dense"', '"../2_Dense"'), "outside the checkpoint"),
        ("modules.json", ('"2_Dense"', '"absent"'), "has no config.json"),
        ("modules.json", ("]", ""), "must list modules in JSON"),
    ],
)
def test_what_we_lack_is_an_error_but_the_encoder_loads(saved, tmp_path, file, changes, message):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    if isinstance(changes, dict):
        edit(tmp_path / file, **changes)
    else:
        (tmp_path / file).write_text((tmp_path / file).read_text().replace(*changes))
    with pytest.raises(ValueError, match=message):
        BertEmbedder.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=f"BertEmbedder.*{message}"):
        BertEncoder.from_pretrained(tmp_path).embed([], TOKENIZER)


def test_a_projection_is_never_unpickled_nor_misfitted(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"\(4, 8\).*needs.*\(4, 16\).*overrode `pooling`"):
        BertEmbedder.from_pretrained(tmp_path, pooling=["cls", "mean"])
    (tmp_path / "2_Dense" / "model.safetensors").unlink()
    torch.save({}, tmp_path / "2_Dense" / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"2_Dense' has no model.safetensors.*never opened"):
        BertEmbedder.from_pretrained(tmp_path)
    assert BertEmbedder.from_pretrained(tmp_path, projections=[], max_length=16).output_dim == 8


@quick_on_torch_only
def test_the_encoder_warns_only_where_it_differs(tmp_path):
    peer = save_peer(
        tmp_path / "a", "cls", [modules.Normalize()], prompts=PROMPTS, default_prompt_name="document"
    )
    encoder, right = BertEncoder.from_pretrained(tmp_path / "a"), {"pooling": "cls", "normalize": True}
    long = "the " + "a " * 12
    with warnings.catch_warnings(action="error", category=UserWarning):
        vectors = encoder.embed(["the cat", long], TOKENIZER, max_length=12, truncate=True, **right)
    assert_close(vectors, peer.encode(["cat", long[4:]]))
    for text, options, wish in [
        ("the cat", {"pooling": "mean"}, "'cls' pooling"),
        ("the cat", {"normalize": False}, r"vectors of length 1 \(`normalize=True`\)"),
        ("cat", {}, "the prompt 'the '"),
        (long, {}, "at most 12 tokens of a text"),
    ]:
        with pytest.warns(UserWarning, match=f"asks for {wish}, so.*BertEmbedder") as caught:
            encoder.embed(text, TOKENIZER, **right | options)
        assert caught[0].filename == __file__


def test_dropping_the_modules_by_another_route_warns(tmp_path):
    save_peer(tmp_path / "a", "cls", [modules.Normalize()])
    encoder = BertEncoder.from_pretrained(tmp_path / "a")
    with pytest.warns(UserWarning, match=r"asks for pooling=\['cls'\], normalize=True, max_length=12\. "):
        BertEmbedder(encoder)
    with pytest.warns(UserWarning, match="does not write.*BertEmbedder"):
        encoder.save_pretrained(tmp_path / "b")
    with warnings.catch_warnings(action="error", category=UserWarning):
        BertEmbedder(encoder, pooling="cls", normalize=True, max_length=12)
        model = BertEmbedder.from_pretrained(tmp_path / "a", pooling="mean")
        model.save_pretrained(tmp_path / "c", tokenizer=TOKENIZER)


@quick_on_torch_only
def test_rank_warns_of_a_cross_encoders_prompt_and_length(tmp_path):
    make_peer("BertForSequenceClassification", num_labels=1).save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")
    peer = CrossEncoder(str(tmp_path / "base"), max_length=12, prompts=PROMPTS, default_prompt_name="query")
    peer.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    model, passages = BertClassifier.from_pretrained(tmp_path / "saved"), ["a b " * 5, "dog"]
    with pytest.warns(UserWarning, match=r"put 'who \? ' before the query and pass `max_length=12, truncate"):
        model.rank("cat", passages, TOKENIZER)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.rank("who ? cat", passages[1:], TOKENIZER)
        matches = model.rank("who ? cat", passages, TOKENIZER, max_length=12, truncate=True)
    expected = peer.rank("cat", passages, activation_fn=torch.nn.Identity())
    assert_close([match.score for match in matches], [float(match["score"]) for match in expected])


@quick_on_torch_only
def test_a_setting_that_is_changed_later_works_or_is_refused():
    model = tiny(prompts=PROMPTS)
    expected = model.embed(TEXTS, TOKENIZER, prompt="query", max_length=6)
    model.max_length, model.default_prompt = 6, "query"
    assert_close(model.embed(TEXTS, TOKENIZER), expected)
    for name, value in {"normalize": True, "truncate_dim": 4, "pooling": "cls", "projections": [3]}.items():
        with pytest.raises(AttributeError, match=f"is fixed.*Pass `{name}="):
            setattr(model, name, value)
    with pytest.raises(AttributeError, match="Set `max_length` instead"):
        model.max_seq_length = 4


def test_the_encoder_warns_of_a_projection(saved):
    with pytest.warns(UserWarning, match="asks for a dense projection, so"):
        BertEncoder.from_pretrained(saved).embed([], TOKENIZER, normalize=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tiny(pooling="sum"), "`pooling` must be one of"),
        (lambda: tiny(projections=[keras.layers.Dense(3)]), "a number of units, or a dictionary"),
        (lambda: tiny(max_length=17), "17, but the model has 16 positions"),
        (lambda: tiny(default_prompt="query"), "`default_prompt` must be one of"),
        (lambda: tiny().embed(TEXTS, TOKENIZER, truncate=False), "Text 4 takes"),
        (lambda: tiny().embed("a", TOKENIZER, prompt="query"), "no prompt named 'query'.*'query: '"),
        (lambda: tiny().embed("a", TOKENIZER, prompt="a " * 14), "The prompt fills all 16 tokens"),
        (lambda: tiny()(["a"]), "dictionary|tensor"),
        (lambda: tiny()({"token_ids": MASK * 1, "example_ids": MASK * 1}), "need both"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_saving_warns_without_a_tokenizer_and_a_failure_leaves_nothing(tmp_path):
    model = tiny(projections=[3])
    with pytest.raises(TypeError, match="`tokenizer` must be"):
        model.save_pretrained(tmp_path / "model", tokenizer="name")
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="holds no tokenizer"):
        model.save_pretrained(tmp_path / "model")


@quick_on_torch_only
def test_lora_trains_and_is_merged(tmp_path):
    model = tiny(projections=[4])
    before, frozen = model.embed(TEXTS, TOKENIZER), array(model.encoder.token_embedding.embeddings)
    model.encoder.enable_lora(2)
    model.compile(keras.optimizers.SGD(0.1))
    model.fit(model.make_dataset(TEXTS[:3], TEXTS[3:6], TOKENIZER), epochs=2, verbose=0)
    assert len(model.trainable_weights) == 2 * 2 + 2
    assert_close(model.encoder.token_embedding.embeddings, frozen, 0)
    after = model.embed(TEXTS, TOKENIZER)
    assert np.abs(after - before).max() > 0.01
    model.save_pretrained(tmp_path, tokenizer=TOKENIZER)
    assert_close(open_peer(tmp_path).encode(TEXTS), after)


@quick_on_torch_only
@pytest.mark.filterwarnings("ignore:.*do not support quantization")
def test_quantizing(tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "collect", int)  # Keras collects for each layer that it quantizes
    model = tiny(projections=[4], normalize=True)
    before = model.embed(TEXTS, TOKENIZER)
    model.quantize("int8")
    after = model.embed(TEXTS, TOKENIZER)
    assert model.projection_layers[0].quantization_mode == "int8"
    assert 0 < np.abs(after - before).max() < 0.05
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras").embed(TEXTS, TOKENIZER), after)
    with pytest.raises(ValueError, match="quantized to int8"):
        model.save_pretrained(tmp_path / "out", tokenizer=TOKENIZER)


@quick_on_torch_only
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(saved, policy):
    exact, model = (BertEmbedder.from_pretrained(saved, dtype=dtype) for dtype in ("float32", policy))
    x = TOKENIZER(TEXTS[:3])
    assert keras.backend.standardize_dtype(model(x).dtype) == "float32"
    assert_close(model(x), exact(x), 0.05)
    model.compile()
    history = model.fit(model.make_dataset(TEXTS[:3], TEXTS[3:6], TOKENIZER), verbose=0)
    assert np.isfinite(history.history["loss"]).all()


@quick_on_torch_only
def test_in_a_functional_model_and_with_added_tokens():
    model, x = tiny(projections=[4]), TOKENIZER(TEXTS[:3])
    inputs = {key: keras.Input((None,), dtype=str(steps.dtype), name=key) for key, steps in x.items()}
    outer = keras.Model(inputs, model(inputs))
    assert outer.output_shape == (None, 4)
    assert_close(outer.predict(x, verbose=0), model.embed(TEXTS[:3], TOKENIZER))
    assert_close(model.with_vocabulary(TOKENIZER)(x), model(x))


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="tests the exporters of TensorFlow and JAX")
def test_exports_serve_any_shape(tmp_path):
    projections = [{"units": 6, "activation": "gelu"}, {"units": 5, "use_bias": False}]
    model = tiny(pooling=MODES, projections=projections, normalize=True, truncate_dim=4)
    masks = [MASK, np.ones((1, 1), bool), np.arange(13) < np.array([[13], [4]])]
    batches = [
        {"token_ids": np.cumsum(m, 1, "int32"), "segment_ids": np.zeros(m.shape, "int32"), "padding_mask": m}
        for m in masks
    ]
    for number, batch in enumerate(batches):
        np.savez(tmp_path / f"model.{number}.request.npz", **batch)
    formats = ["tf_saved_model", "onnx"][: 1 + (BACKEND == "tensorflow")]
    for format in formats:
        model.export(tmp_path / f"model.{format}", format=format, verbose=False)
    run_python(serve.__file__, tmp_path)
    for number, batch in enumerate(batches):
        for format in formats:
            assert_close(*np.load(tmp_path / f"model.{format}.{number}.npz").values(), model(batch))
    if "onnx" in formats:
        batch = batches[2] | {"pooling_mask": np.tile(np.arange(13) > 1, (2, 1))}
        model.export(tmp_path / "prompted.onnx", format="onnx", inputs=batch, verbose=False)
        assert_close(
            *onnxruntime.InferenceSession(tmp_path / "prompted.onnx").run(["embeddings"], batch), model(batch)
        )


PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", promising(PUBLISHED, PUBLISHED[0]))
def test_published_embeddings_equal_the_peers_and_again_after_saving(name, tmp_path):
    long = " ".join(f"Train {number} leaves Zürich at noon." for number in range(120))
    texts = ["My card is lost.", "", "  Où est la  bibliothèque ?\n", "图书馆在哪里？ 🙂", long, long[:400]]
    tokenizer, model, peer = (
        ksl.data.Tokenizer.from_pretrained(name),
        BertEmbedder.from_pretrained(name),
        open_peer(name),
    )
    assert model.max_length == peer.max_seq_length < len(tokenizer.tokenize([long])[0])
    expected = peer.encode(texts, batch_size=1)
    vectors = model.embed(texts, tokenizer, batch_size=2)
    print(f"{name}: {np.abs(vectors - expected).max():.1e}")
    np.testing.assert_allclose(vectors, expected, rtol=0, atol=1e-4)
    prompted = model.embed(texts[:4], tokenizer, prompt="query: ")
    np.testing.assert_allclose(prompted, peer.encode(texts[:4], prompt="query: "), rtol=0, atol=1e-4)
    model.save_pretrained(tmp_path, tokenizer=tokenizer)
    np.testing.assert_allclose(open_peer(tmp_path).encode(texts, batch_size=1), expected, rtol=0, atol=1e-4)
