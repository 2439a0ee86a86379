"""BERT's shortcuts give what plain calls of its layers give, and step aside for anyone who watches."""

import contextlib
import math

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlab as ksl
from keras_seqlab import _backend, _inference
from keras_seqlab.models import BertClassifier, BertEncoder
from tests.examples.files import PIECES
from tests.helpers import (
    BACKEND,
    MASK,
    ReadMask,
    array,
    assert_close,
    gradients,
    normal,
    quick_on_torch_only,
    randomize,
    with_filler,
)

IDS = np.random.default_rng(0).integers(1, 15, MASK.shape, "int32")
X = {"token_ids": np.where(MASK, IDS, -7), "padding_mask": MASK}
PACKED = {"example_ids": np.tile([0, 0, 0, 1, 1], (5, 1)), "cls_positions": np.tile([0, 3], (5, 1))}
TOKENIZER = ksl.data.WordPieceTokenizer(PIECES.split())


@contextlib.contextmanager
def plainly():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("may_bypass", "pays_for_each_call", "is_plainly_full"):
            patch.setattr(_backend, name, lambda *_: False)
        patch.setattr(BertEncoder, "_is_unobserved", lambda *_: False)
        yield


def encoder(kind=BertEncoder, layers=1, **options):
    model = kind(TOKENIZER.vocabulary_size, layers, 2, 8, 12, **{"max_sequence_length": 80} | options)
    randomize(model, scale=0.3)
    return model


def outputs_and_gradients(call, layer, x):
    return [call(x), *gradients(lambda x: ops.sum(ops.sin(call(x))), layer, x, graph=True)]


@pytest.mark.parametrize("normalize_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_block_under_every_mask(normalize_first):
    block, x = ksl.layers.TransformerEncoder(12, 2, normalize_first=normalize_first), normal(5, 5, 8)
    block.build(x.shape)
    randomize(block)
    found = outputs_and_gradients(lambda x: block(x, mask=MASK), block, with_filler(x, MASK))
    with plainly():
        assert_close(found, outputs_and_gradients(lambda x: block(x, mask=MASK), block, x), 2e-5)


@pytest.mark.parametrize("extra", [{}, pytest.param(PACKED, marks=pytest.mark.slow)])
def test_a_classifier_under_every_mask(extra):
    model = BertClassifier(encoder(), 3)
    randomize(model, scale=0.3)
    found = outputs_and_gradients(lambda scale: scale * model(X | extra), model, np.float32(1))
    with plainly():
        assert_close(
            found, outputs_and_gradients(lambda scale: scale * model(X | extra), model, np.float32(1))
        )


def test_gelu_far_from_zero_too():
    x = np.concatenate([np.linspace(-9, 9, 181), [-1e4, 1e4]]).astype("float32")
    assert_close(
        _backend.gelu(ops.array(x)), [0.5 * v * math.erfc(-v / math.sqrt(2)) for v in x.tolist()], 2e-6
    )


def test_pooled_only():
    model = encoder()
    found = model(X | PACKED, pooled_only=True)
    assert list(found) == ["cls_output", "pooled_output"]
    assert_close(model.pooler(found["cls_output"]), found["pooled_output"])
    assert_close(found["pooled_output"], model(X | PACKED)["pooled_output"])
    with pytest.raises(ValueError, match="need `pooled_only=False`"):
        model(X, pooled_only=True, return_hidden_states=True)


def test_a_mask_that_hides_nothing_still_comes_out():
    outputs = encoder()({"token_ids": IDS, "padding_mask": np.ones_like(MASK)}, return_hidden_states=True)
    assert array(ReadMask()(outputs["sequence_output"])).all()
    assert array(ReadMask()(outputs["hidden_states"][1])).all()


@pytest.mark.skipif(BACKEND != "torch", reason="only there do large products take another kernel")
def test_large_products_without_gradients_follow_the_weights():
    block, x = ksl.layers.TransformerEncoder(512, 4, activation="gelu"), normal(5, 5, 256)
    block.build(x.shape)
    for seed in range(2):
        randomize(block, scale=0.1, seed=seed)
        found = _backend.without_gradients(block)(with_filler(x, MASK), mask=MASK)
        with plainly():
            assert_close(found, block(x, mask=MASK))


@quick_on_torch_only
@pytest.mark.filterwarnings("ignore:.*do not support quantization")
@pytest.mark.parametrize("change", ["lora", "int8", "mixed_bfloat16", "remat"])
def test_changed_layers(change):
    with keras.RematScope("full" if change == "remat" else None):
        model = BertClassifier(encoder(layers=2, dtype=change if "mixed" in change else None), 3)
    if change == "lora":
        model.encoder.enable_lora(2, targets=["query", "output"])
    randomize(model, scale=0.3)
    if change == "int8":
        model.quantize("int8")
    found = model(X)
    with plainly():
        wanted = model(X)
    assert found.dtype == wanted.dtype
    assert_close(found, wanted, 2e-2 if "mixed" in change else 1e-5)  # a bias is rounded once, not twice


def test_float32_attention_makes_its_cache_in_float32_inside_a_mixed_model():
    attention, x = ksl.layers.MultiHeadAttention(2, 4), normal(2, 3, 8)
    attention.build(x.shape, x.shape)

    class Mixed(keras.Layer):
        def call(self, _):
            return attention.cache_of(x)["keys"]

    assert_close(Mixed(dtype="mixed_bfloat16")(x), attention.cache_of(x)["keys"])


@quick_on_torch_only
def test_a_float32_table_in_a_mixed_model_is_read_in_float32():
    model = encoder(dtype="mixed_bfloat16")
    model.token_embedding.dtype_policy = "float32"
    found = model(X)["sequence_output"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_backend, "pays_for_each_call", lambda *_: False)
        assert_close(found, model(X)["sequence_output"])


@pytest.mark.skipif(BACKEND != "torch", reason="`make_fx` is PyTorch's")
def test_a_traced_graph_takes_another_mask():
    from torch.fx.experimental.proxy_tensor import make_fx

    def call(mask):
        return model({"token_ids": ids, "padding_mask": mask})["sequence_output"]

    model, ids, mask = encoder(), ops.array(IDS), ops.array(MASK)
    assert_close(make_fx(call)(mask)(~mask), call(~mask))


@quick_on_torch_only
@pytest.mark.parametrize("watcher", ["call", "subclass", "penalty", *["hook"] * (BACKEND == "torch")])
def test_whoever_watches_the_last_block_sees_every_step(watcher):
    seen = []

    def note(x):
        seen.append(int(np.prod(x.shape[:-1])))
        return x

    class Watching(BertEncoder):
        def call(self, inputs, training=False):
            outputs = super().call(inputs, training)
            note(outputs["sequence_output"])
            return outputs

    model = BertClassifier(encoder(Watching if watcher == "subclass" else BertEncoder), 3)
    dense = model.encoder.blocks[-1].output_dense
    if watcher == "call":
        dense.call = lambda inputs, training=None: note(keras.layers.Dense.call(dense, inputs))
    elif watcher == "penalty":
        dense.activity_regularizer = lambda outputs: ops.sum(note(outputs))
    elif watcher == "hook":
        dense.register_forward_hook(lambda _, inputs, outputs: note(outputs))
    model(X)
    assert seen == [MASK.size]


@quick_on_torch_only
@pytest.mark.parametrize(("pooling", "max_length"), [("mean", None), ("cls", 20)])
def test_texts_that_share_a_row_get_the_vectors_that_they_get_alone(pooling, max_length, monkeypatch):
    model, texts = encoder(layers=2), ["The cats sat. " * count for count in (1, 0, 15, 3, 2, 1, 9, 3, 4)]
    options = {"pooling": pooling, "max_length": max_length, "truncate": True}
    batches, outputs = [], _inference.outputs
    monkeypatch.setattr(_inference, "outputs", lambda model, x: batches.append(x) or outputs(model, x))
    together = model.embed(texts, TOKENIZER, batch_size=2, **options)
    assert max(batch["example_ids"].max() for batch in batches if "example_ids" in batch) > 0
    assert max(len(batch["token_ids"]) for batch in batches) == 2
    for text, vector in zip(texts, together, strict=True):
        with plainly():
            tokens = array(model(TOKENIZER([text], **_cut(text, max_length)))["sequence_output"])[0]
        assert_close(vector, tokens.mean(axis=0) if pooling == "mean" else tokens[0])


def _cut(text, max_length):
    is_long = max_length and TOKENIZER([text])["token_ids"].shape[1] > max_length
    return {"sequence_length": max_length, "truncate": True} if is_long else {}
