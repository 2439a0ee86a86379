"""Exports give what `predict` gives, without Keras and at any size, or else they raise an error.

The models are tiny and have random weights. A process that cannot import Keras runs each export at 1 x 1,
5 x 5 and 3 x 23 (batch x time), and its outputs must equal those of `predict` to 1e-5.
"""

import functools
import sys
import types
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest

import keras_seqlab as ksl
from keras_seqlab import _backend, _internals
from tests import serve
from tests.docs import AttentiveRNN, MinimalGatedUnit, code_blocks, run_blocks
from tests.helpers import BACKEND, MASK, assert_close, normal, promising, randomize, run_python, with_filler
from tests.models.streams import one_way_cells

layers, models = ksl.layers, ksl.models
FORMATS = {"tensorflow": ["onnx", "tf_saved_model"], "jax": ["tf_saved_model"], "torch": []}[BACKEND]
ROUTE = r'model\.save\("model\.keras"\).*KERAS_BACKEND=tensorflow'
STEPS = {"return_sequences": True}
TOKENIZER_KEYS = ("token_ids", "segment_ids", "padding_mask")
# Every kind of padding and an empty row; one step of one row; and longer rows, padded on the left.
MASKS = [MASK, np.ones((1, 1), bool), np.arange(23) >= np.array([[0], [9], [22]])]


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"tests the exporters of {backends}")


def inputs_for(mask):
    """Everything that a model here may take, by name."""
    batch, time = mask.shape
    generator = np.random.default_rng(time)
    x = normal(batch, time, 3)
    return {
        "x": with_filler(x, mask, 0),
        "spoilt": with_filler(x, mask, np.where(np.arange(3) == 0, np.inf, np.nan)),
        "state": normal(batch, 4),
        "token_ids": (generator.integers(1, 9, mask.shape) * mask).astype("int32"),
        "segment_ids": generator.integers(0, 2, mask.shape, "int32"),
        "padding_mask": mask,
        "word_mask": mask & (np.arange(time) % 3 != 1),
        "mask_positions": generator.integers(0, time, (batch, 1 + time // 3), "int32"),
        "example_ids": np.tile(np.arange(time, dtype="int32") // 4, (batch, 1)),
        "cls_positions": np.tile(np.arange(0, time, 4, dtype="int32"), (batch, 1)),
    }


def open_input(name, time=None):
    example = inputs_for(MASK)[name]
    shape = example.shape[1:] if name == "state" else (time, *example.shape[2:])
    return keras.Input(shape, dtype=str(example.dtype), name=name)


def side_by_side(name, first, branches, time=None):
    """A user's own model, with an output for each branch. A branch is a layer, or a list of them."""
    inputs = open_input(name, time)
    start, outputs = first(inputs), {}
    for key, branch in branches.items():
        outputs[key] = functools.reduce(lambda x, layer: layer(x), keras.tree.flatten(branch), start)
    return keras.Model({name: inputs}, outputs)


def embedding():
    return keras.layers.Embedding(9, 4, mask_zero=True)


def crf():
    return layers.CRF(3, allowed_transitions=ksl.decoding.allowed_transitions(["O", "B", "I"]))


def backwards():
    """The cells share their loop, so two stand for all: one with two states, and one that counts steps."""
    branches = {name: one_way_cells(go_backwards=True)[name] for name in ("LSTM", "ClockworkRNN")}
    return side_by_side("token_ids", embedding(), branches)


def wrapped():
    options = {"layer_norm": True, "projection_dim": 3, "cell_clip": 0.5, "cell_zoneout": 0.2, "dropout": 0.5}
    branches = {
        "noisy": layers.WeightNoise(layers.BRNN(layers.GRU(4, reset_after=False))),
        "options": layers.PeepholeLSTM(4, peephole_mode="full", learn_initial_state=True, **options),
        "stack": [layers.Subsample(2), layers.SimpleRNN(4, go_backwards=True, **STEPS)],
        "mean": layers.Subsample(3, mode="mean"),
        "pick": [layers.Standardize(), layers.Subsample(2, mode="pick")],
    }
    return side_by_side("x", keras.layers.Masking(), branches)


def unmasked():
    branches = {"brnn": layers.BRNN(layers.LSTM(4)), "mean": layers.Subsample(2, mode="mean"), "crf": crf()}
    return side_by_side("x", keras.layers.Identity(), branches)


def explicit():
    """A mask and a state as inputs, with NaN and infinity as filler."""
    inputs = {name: open_input(name) for name in ("spoilt", "padding_mask", "state")}
    x, mask, state = inputs.values()
    steps, final = layers.GRU(4, return_state=True, **STEPS)(x, initial_state=state, mask=mask)
    return keras.Model(inputs, {"steps": steps, "final": final})


def crf_tagger():
    brnn = layers.BRNN(layers.PeepholeLSTM(4, **STEPS))
    return keras.Sequential([open_input("token_ids"), embedding(), brnn, keras.layers.Dense(3), crf()])


def convolutions():
    stack = [keras.layers.Conv1D(4, 3, padding="same"), keras.layers.AveragePooling1D(2, padding="same")]
    return side_by_side("x", keras.layers.Masking(), {"features": list(map(layers.Masked, stack))})


def attention():
    """Axes of size 1, whose transposes `tf2onnx` turns into reshapes, in a causal block with a memory."""
    inputs = {name: open_input(name) for name in ("token_ids", "x")}
    target = layers.PositionalEncoding()(embedding()(inputs["token_ids"]))
    memory = keras.layers.Masking()(inputs["x"])
    outputs = {
        "one_head": layers.TransformerDecoder(4, 1)(target, memory),
        "narrow_heads": layers.MultiHeadAttention(2, 1)(memory, memory),
    }
    return keras.Model(inputs, outputs)


def context():
    inputs = {name: open_input(name) for name in ("token_ids", "spoilt", "padding_mask")}
    ids, memory, mask = inputs.values()
    layer = layers.BRNN(AttentiveRNN(4, **STEPS))
    return keras.Model(inputs, {"steps": layer(embedding()(ids), context=memory, context_mask=mask)})


def recurrent_seq2seq():
    ids = open_input("token_ids")
    model = models.RecurrentSeq2Seq(9, 9, 2, 4, tie_embeddings="all")
    return keras.Model(
        {"token_ids": ids}, {"logits": model({"encoder_token_ids": ids, "decoder_token_ids": ids})}
    )


def encoder(num_heads=2, num_layers=1, **options):
    return models.BertEncoder(9, num_layers, num_heads, 4, 8, max_sequence_length=32, dropout=0.0, **options)


MODELS = {
    "cells": lambda: side_by_side("x", keras.layers.Masking(), one_way_cells(**STEPS)),
    "backwards": backwards,
    "wrapped": wrapped,
    "unmasked": unmasked,
    "explicit": explicit,
    "crf_tagger": crf_tagger,
    "convolutions": convolutions,
    "attention": attention,
    "context": context,
    "recurrent_seq2seq": recurrent_seq2seq,
    "encoder": encoder,
    "pretrainer": lambda: models.BertPretrainer(encoder()),
    "packed": lambda: models.BertPretrainer(encoder()),
    "classifier": lambda: models.BertClassifier(encoder(num_heads=1), 3),
    "tagger": lambda: models.BertTagger(encoder(), 3),
    "span_extractor": lambda: models.BertSpanExtractor(encoder()),
    "distilbert": lambda: models.BertClassifier(encoder(architecture="distilbert"), 3),
    "roberta": lambda: models.BertClassifier(encoder(architecture="roberta"), 3),
    "electra": lambda: models.BertPretrainer(encoder(architecture="electra", embedding_dim=6)),
    "mpnet": lambda: encoder(architecture="mpnet"),
    "mpnet_classifier": lambda: models.BertClassifier(encoder(architecture="mpnet"), 3),
    "modernbert": lambda: models.BertClassifier(
        encoder(1, 2, architecture="modernbert", local_attention=2), 3, pooling="mean"
    ),
    "modernbert_pretrainer": lambda: models.BertPretrainer(encoder(architecture="modernbert")),
}
OPTIONS = {
    "packed": {"inputs": (*TOKENIZER_KEYS, "mask_positions", "example_ids", "cls_positions")},
    "modernbert_pretrainer": {"inputs": (*TOKENIZER_KEYS, "mask_positions")},
    "tagger": {"inputs": (*TOKENIZER_KEYS, "word_mask")},
}


def to_onnx(model, folder):
    """Exports with the model's own signature. Left to find that itself, Keras would want a call first."""
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    specs = keras.tree.map_structure(lambda x: keras.InputSpec(x.dtype, x.shape, name=x.name), inputs)
    model.export(str(folder / "model.onnx"), format="onnx", verbose=False, input_signature=[specs])


def input_names(name, model):
    if isinstance(model, models.BertEncoder) or hasattr(model, "encoder"):
        return OPTIONS.get(name, {}).get("inputs", TOKENIZER_KEYS)
    return [tensor.name for tensor in model.inputs]


def one_length_on_jax(model):
    """What the manual asks of a user's model whose inputs share their time axis."""
    if BACKEND != "jax" or len(getattr(model, "inputs", ())) < 2:
        return {}
    shapes = {x.name: "(batch, time, ...)" if x.shape[1] is None else "(batch, ...)" for x in model.inputs}
    return {"jax2tf_kwargs": {"polymorphic_shapes": [shapes]}}


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """The folder in which one process has run every export, and what `predict` gives for each request."""
    folder, expected = tmp_path_factory.mktemp("exports"), {}
    own = [test for test in request.session.items if test.path == request.path]
    chosen = [test.callspec.params["name"] for test in own if "served" in test.fixturenames]
    for name in dict.fromkeys(chosen):
        model = MODELS[name]()
        randomize(model)
        model.run_eagerly = BACKEND == "tensorflow"  # a trace for each size would take most of the time
        for index, mask in enumerate(MASKS):
            inputs = {key: inputs_for(mask)[key] for key in input_names(name, model)}
            np.savez(folder / f"{name}.{index}.request.npz", **inputs)
            alone = isinstance(model, keras.Sequential)
            expected[name, index] = model.predict_on_batch(inputs["token_ids"] if alone else inputs)
        for format in FORMATS:
            options = OPTIONS.get(name, {}) | one_length_on_jax(model)
            model.export(str(folder / f"{name}.{format}"), format=format, verbose=False, **options)
    run_python(serve.__file__, folder)
    return folder, expected


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", promising(MODELS, "crf_tagger", "classifier"))
def test_an_export_equals_predict_at_new_sizes_without_keras(served, name, format):
    folder, expected = served
    for index in range(len(MASKS)):
        outputs = dict(np.load(folder / f"{name}.{format}.{index}.npz"))
        wanted = expected[name, index]
        if isinstance(wanted, dict):
            assert outputs.keys() == wanted.keys()
        assert_close(keras.tree.flatten(outputs), keras.tree.flatten(wanted), 1e-5)


def test_every_recurrent_layer_is_among_those_exported():
    public = {name: getattr(layers, name) for name in layers.__all__}
    recurrent = {name for name, value in public.items() if layers.Recurrent in getattr(value, "__mro__", ())}
    assert recurrent - one_way_cells().keys() == {"Recurrent"}


@only_on("tensorflow")
def test_a_masked_brnn_in_onnx_keeps_its_order_and_keeps_filler_out(tmp_path):
    inputs = {name: open_input(name) for name in ("spoilt", "padding_mask")}
    layer = layers.BRNN(layers.SimpleRNN(4, "softplus", **STEPS))  # a loop, and not ONNX's operator
    model = keras.Model(inputs, {"steps": layer(inputs["spoilt"], mask=inputs["padding_mask"])})
    to_onnx(model, tmp_path)
    run = serve.load(tmp_path / "model.onnx")
    for mask in MASKS:
        batch = {name: inputs_for(mask)[name] for name in inputs}
        assert_close(run(batch), model(batch))


@only_on("tensorflow")
def test_a_compact_crf_in_onnx_decodes_without_a_mask(tmp_path):
    inputs = {"token_ids": open_input("token_ids")}
    scores = keras.layers.Embedding(9, 3, mask_zero=True)(inputs["token_ids"])
    layer = layers.CRF(3, allowed_transitions=crf().allowed_transitions, compact=True)
    model = keras.Model(inputs, {"potentials": layer(scores)})
    randomize(model)
    to_onnx(model, tmp_path)
    run = serve.load(tmp_path / "model.onnx")
    for mask in MASKS:
        batch = {"token_ids": inputs_for(mask)["token_ids"]}
        found, wanted = run(batch)["potentials"], model(batch)["potentials"]
        assert_close(found, wanted)
        assert_close(ksl.decoding.tag_probabilities(found).sum(axis=-1), mask)


@only_on("tensorflow", "jax")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["crf_tagger", "classifier"])
def test_an_export_and_training_leave_each_other_alone(name, tmp_path):
    model = MODELS[name]()
    start = randomize(model)
    batch = {key: inputs_for(MASK)[key] for key in input_names(name, model)}
    tags = batch["token_ids"] % 2
    x, y, loss = (
        (batch["token_ids"], tags, ksl.losses.CRF()) if name == "crf_tagger" else (batch, tags[:, 0], None)
    )

    def train_and_predict():
        model.set_weights(start)
        model.compile(keras.optimizers.SGD(0.1), loss)  # which drops Keras's traces
        model.fit(x, y, shuffle=False, verbose=0)
        return model.predict(x, verbose=0)

    trained = train_and_predict()
    assert not np.allclose(model.get_weights()[0], start[0])
    np.savez(tmp_path / "model.0.request.npz", **batch)
    for format in FORMATS:
        model.export(str(tmp_path / f"model.{format}"), format=format, verbose=False)
    run_python(serve.__file__, tmp_path)
    for format in FORMATS:
        assert_close(*np.load(tmp_path / f"model.{format}.0.npz").values(), trained)
    assert_close(model.predict(x, verbose=0), trained)
    assert_close(train_and_predict(), trained)


@only_on("tensorflow")
@pytest.mark.slow
def test_bert_in_onnx_has_names_and_gives_nan_for_what_it_cannot_look_up(tmp_path):
    model = models.BertClassifier(encoder(), 3)
    randomize(model)
    model.export(tmp_path / "new" / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "new" / "model.onnx")
    shapes = {value.name: value.shape for value in session.get_inputs() + session.get_outputs()}
    assert shapes == {name: ["batch", "time"] for name in TOKENIZER_KEYS} | {"logits": ["batch", 3]}

    batch = {name: inputs_for(np.arange(40) < np.array([[32], [33], [5]]))[name] for name in TOKENIZER_KEYS}
    batch["token_ids"][2, 1] = 9
    (logits,) = session.run(None, batch)
    assert_close(logits[:1], model({name: rows[:1] for name, rows in batch.items()}))
    assert np.isnan(logits[1:]).all()


@only_on("tensorflow")
def test_training_graphs_are_free_of_the_spellings_for_export():
    import tensorflow as tf

    block, layer = layers.TransformerEncoder(4, 1, activation="gelu"), layers.SimpleRNN(4, go_backwards=True)
    function = tf.function(lambda x: layer(block(x, mask=x[..., 0] > 0), training=True), autograph=False)
    graph = function.get_concrete_function(tf.TensorSpec((2, 5, 3)))
    assert not {operation.type for operation in graph.graph.get_operations()} & {"IsNan", "Erf", "ReverseV2"}


def test_a_call_outside_an_export_does_not_search_the_stack_at_each_step(monkeypatch):
    layer, x, searches = layers.SimpleRNN(4, go_backwards=True), normal(5, 5, 3), []
    layer.build(x.shape)
    frames = types.SimpleNamespace(currentframe=lambda: searches.append(None))
    monkeypatch.setattr(_internals, "inspect", frames)
    layer(x, mask=MASK)
    assert len(searches) == (BACKEND == "jax")  # which has no public sign that it is tracing


@pytest.mark.contract
@pytest.mark.parametrize("time", [5, None])
@pytest.mark.parametrize("format", sorted({"onnx", *FORMATS}))
def test_an_export_is_recognized_in_this_release_of_keras(format, time, converter, tmp_path):
    """It is found by the names of Keras's private modules, and its signature by that of an argument."""
    found = []

    class Witness(keras.layers.Identity):
        def call(self, inputs):
            found.append(_backend.running_export())
            raise NotImplementedError("seen enough")

    model, signature = (
        keras.Sequential([open_input("x"), Witness()]),
        [keras.InputSpec("float32", (None, time, 3))],
    )
    with pytest.raises(NotImplementedError, match="seen enough"):
        model.export(str(tmp_path / "model"), format, input_signature=signature)
    assert set(found) == {(format.removeprefix("tf_"), time is not None)}


# Refusals

ONE_OF_EACH_KIND = {
    "LSTM": lambda: layers.LSTM(4),
    "own_cell": lambda: MinimalGatedUnit(4),
    "BRNN": lambda: layers.BRNN(layers.GRU(4)),
    "WeightNoise": lambda: layers.WeightNoise(layers.GRU(4)),
    "Subsample": lambda: layers.Subsample(2),
    "CRF": crf,
    "PositionalEncoding": layers.PositionalEncoding,
    "TransformerEncoder": lambda: layers.TransformerEncoder(4, 1),
}


@pytest.fixture
def converter(monkeypatch):
    """On JAX, a stand-in for the large `jax2onnx`, which traces the model as that does."""
    if BACKEND == "jax":
        import jax

        def to_onnx(function, inputs, **options):
            sizes = [[size if isinstance(size, int) else 2 for size in spec.shape] for spec in inputs]
            jax.eval_shape(function, *map(np.ones, sizes, [spec.dtype for spec in inputs]))

        monkeypatch.setitem(sys.modules, "jax2onnx", types.SimpleNamespace(to_onnx=to_onnx))


@only_on("jax", "torch")
@pytest.mark.parametrize("kind", ONE_OF_EACH_KIND)
def test_onnx_is_refused_for_our_layer_in_a_plain_model(kind, converter, tmp_path):
    model = keras.Sequential([open_input("x"), keras.layers.Masking(), ONE_OF_EACH_KIND[kind]()])
    with pytest.raises(ValueError, match=ROUTE):
        to_onnx(model, tmp_path)
    assert not list(tmp_path.iterdir())


@only_on("jax", "torch")
def test_bert_refuses_what_the_backend_cannot_write(tmp_path):
    model = models.BertTagger(encoder(), 3)
    for format in {"onnx", "tf_saved_model"} - set(FORMATS):
        with pytest.raises(ValueError, match=ROUTE):
            model.export(tmp_path / "model", format=format)
    assert not list(tmp_path.iterdir())


@only_on("torch")
@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "torch"])
def test_pytorch_goes_by_the_signature_and_not_by_the_length_that_was_built(format, tmp_path):
    model = keras.Sequential([open_input("x", time=5), layers.GRU(4)])
    signature = [keras.InputSpec("float32", (None, None, 3))]
    with pytest.raises((ValueError, RuntimeError), match=ROUTE):  # Keras wraps the error for its own format
        model.export(str(tmp_path / "model.pt2"), format=format, input_signature=signature)


@only_on("torch")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_pytorch_exports_a_fixed_length_with_a_free_batch(tmp_path):
    branches = one_way_cells(**STEPS) | {
        "brnn": layers.BRNN(layers.LSTM(4, learn_initial_state=True)),
        "positions": [layers.PositionalEncoding(), layers.LearnedPositionalEncoding(8)],
    }
    model = side_by_side("x", keras.layers.Masking(), dict(sorted(branches.items())))
    randomize(model)
    signature = [{"x": keras.InputSpec("float32", (None, 5, 3), name="x")}]
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False, input_signature=signature)
    batch = {"x": inputs_for(MASK)["x"]}
    outputs = serve.load(tmp_path / "model.onnx")(batch)
    assert_close(list(outputs.values()), keras.tree.flatten(model.predict_on_batch(batch)))


def stateful_model():
    return keras.Sequential([keras.Input(batch_shape=(5, 5, 3), name="x"), layers.GRU(4, stateful=True)])


def test_a_stateful_layer_is_refused_where_its_state_would_stand_still(converter, tmp_path):
    with pytest.raises(ValueError, match=r"is stateful.*return_state=True"):
        to_onnx(stateful_model(), tmp_path)


@only_on("tensorflow")
@pytest.mark.slow
def test_a_saved_model_carries_the_state(tmp_path):
    model, x = stateful_model(), inputs_for(MASK)["x"]
    model.export(str(tmp_path / "model"), verbose=False)
    run = serve.load(tmp_path / "model")
    for _ in range(2):
        assert_close(run({"x": x})["output_0"], model(x))


@only_on("tensorflow")
def test_onnx_in_bfloat16_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"bfloat16.*float32"):
        to_onnx(keras.Sequential([open_input("x"), layers.GRU(4, dtype="mixed_bfloat16")]), tmp_path)


@only_on("tensorflow")
def test_a_missing_converter_is_explained(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(ModuleNotFoundError, match=r"keras-seqlab\[onnx\]"):
        encoder().export(tmp_path / "model.onnx", format="onnx")


def test_berts_inputs_are_checked(tmp_path):
    model = encoder()
    with pytest.raises(ValueError, match="Received: inputs='input_ids'"):
        model.export(tmp_path / "model", inputs=["input_ids"])
    with pytest.raises(ValueError, match="not both"):
        model.export(tmp_path / "model", inputs=["token_ids"], input_signature=[{}])


@pytest.mark.slow
def test_the_manuals_route_from_any_backend(tmp_path, monkeypatch):
    """This backend saves the models, TensorFlow exports them, and ONNX Runtime serves them."""
    monkeypatch.chdir(tmp_path)
    saving, exporting, serving, own_model, decoding, saved_model, one_length = code_blocks("export.md")
    names = run_blocks(saving)
    randomize(names["model"])
    names["model"].save("model.keras")
    script = [exporting, own_model, saved_model, "import numpy; numpy.save('served', logits)"]
    run_python("-c", "\n".join(script), backend="tensorflow", cwd=tmp_path)
    assert_close(np.load("served.npy"), names["model"].predict_on_batch(names["tokenizer"](["a cat"])))

    without_keras = 'import sys; sys.modules["keras"] = None'
    run_python("-c", f"{without_keras}\n{serving}\nnp.save('logits', logits)", cwd=tmp_path)
    batch = names["tokenizer"](["A cat sat.", "A cat."])
    assert_close(np.load("logits.npy"), names["model"].predict_on_batch(batch))

    names = run_blocks("import numpy as np, onnxruntime", decoding)
    decoded = ksl.decoding.viterbi(names["potentials"], names["word_ids"] != 0)
    assert names["tags"] == decoded[0, names["word_ids"][0] != 0].tolist()
    if BACKEND == "jax":
        run_blocks("import keras, keras_seqlab as ksl", one_length)
        assert Path("masked", "saved_model.pb").exists()
