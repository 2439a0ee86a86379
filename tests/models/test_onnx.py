"""Recurrent layers become ONNX's own operators wherever those are exact, and loops elsewhere."""

import collections

import keras
import numpy as np
import onnx
import pytest
from keras import layers as stock

from keras_seqlab import layers, models
from tests import serve, serve_steps
from tests.helpers import BACKEND, MASK, assert_close, normal, promising, randomize, with_filler
from tests.reference import recurrent as reference

on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="the converter is TensorFlow's")
EVERYTHING = {"return_sequences": True, "return_state": True}
MASKS = [MASK, np.ones((1, 1), bool), np.zeros((2, 3), bool), np.arange(23) >= np.array([[3], [9], [22]])]


class Doubled(layers.GRU):
    def step(self, projected, state, cell):
        return super().step(2 * projected, state, cell)


# The layers, and the operators that they become.
GROUPS = {
    "lstm": lambda: (
        layers.LSTM(4, use_bias=False, **EVERYTHING),
        layers.PeepholeLSTM(4, go_backwards=True, zero_output_for_mask=False, **EVERYTHING),
        layers.BRNN(layers.CoupledLSTM(4, peepholes=True, **EVERYTHING)),
        layers.BRNN(
            layers.LSTM(4), "sum", backward_layer=layers.LSTM(4, go_backwards=True, peepholes="forget")
        ),
    ),
    "gru": lambda: (
        layers.BRNN(layers.GRU(4, **EVERYTHING), None),
        layers.GRU(4, reset_after=False, **EVERYTHING),
        layers.GRU(4, use_bias=False, go_backwards=True),
    ),
    "rnn": lambda: (layers.BRNN(layers.SimpleRNN(4, **EVERYTHING)), layers.SimpleRNN(4, go_backwards=True)),
    "activations": lambda: (
        layers.PeepholeLSTM(4, "softsign", "hard_sigmoid", **EVERYTHING),
        layers.CoupledLSTM(4, "linear", "hard_sigmoid", peepholes=True, **EVERYTHING),
        layers.LSTM(4, "relu", **EVERYTHING),
        layers.LSTM(4, "elu", "hard_sigmoid"),
        layers.LSTM(4, "leaky_relu"),
        layers.GRU(4, "relu", **EVERYTHING),
        layers.GRU(4, "elu"),
        layers.GRU(4, "leaky_relu", "hard_sigmoid"),
        layers.GRU(4, "linear", "hard_sigmoid", reset_after=False, **EVERYTHING),
        layers.GRU(4, "softsign", "hard_sigmoid", **EVERYTHING),
        *(
            layers.SimpleRNN(4, name)
            for name in ("relu", "linear", "softsign", "hard_sigmoid", "elu", "leaky_relu")
        ),
    ),
    "inexact": lambda: (
        layers.LSTM(4, cell_clip=0.3),
        layers.PeepholeLSTM(4, peephole_mode="full"),
        layers.CoupledLSTM(4, recurrent_activation="softsign"),
        Doubled(4),
    ),
}
OPERATORS = {
    "lstm": {"LSTM": 4},
    "gru": {"GRU": 3},
    "rnn": {"RNN": 2},
    "activations": {"LSTM": 5, "GRU": 5, "RNN": 6},
    "inexact": {"Loop": 4},
}


def operators(path):
    kinds = (node.op_type for node in onnx.load(path).graph.node)
    return collections.Counter(kind for kind in kinds if kind in ("LSTM", "GRU", "RNN", "Loop"))


@on_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(
    "case", promising([*GROUPS, "masked lstm", "masked gru", "masked rnn"], "masked gru")
)
def test_the_operators_equal_the_layers(case, tmp_path):
    is_masked, group = case.startswith("masked"), case.split()[-1]
    shapes = {"x": ((None, 3), "float32"), "start": ((4,), "float32"), "mask": ((None,), "bool")}
    inputs = {name: keras.Input(shape, dtype=dtype, name=name) for name, (shape, dtype) in shapes.items()}
    inputs = {name: x for name, x in inputs.items() if is_masked or name != "mask"}
    mask, outputs = inputs.get("mask"), []
    for layer in GROUPS[group]():
        is_double = isinstance(layer, layers.BRNN)
        count = (1 + is_double) * (1 + isinstance(layer.forward_layer if is_double else layer, layers.LSTM))
        start = [inputs["start"] * (1 - index / 3) for index in range(count)]
        outputs += keras.tree.flatten(layer(inputs["x"], initial_state=start, mask=mask))
    model = keras.Model(inputs, {f"y{index}": output for index, output in enumerate(outputs)})
    randomize(model, scale=0.3)
    models.export_onnx(model, tmp_path / "model.onnx")
    assert operators(tmp_path / "model.onnx") == OPERATORS[group]
    run = serve.load(tmp_path / "model.onnx")
    for real in MASKS:
        x = normal(*real.shape, 3)
        batch = {"x": with_filler(x, real) if is_masked else x, "start": normal(len(x), 4), "mask": real}
        batch = {name: batch[name] for name in inputs}
        with layers.use_kernels(False):
            assert_close(run(batch), model(batch))


def tagger(*recurrent, time=None):
    inputs = keras.Input((time,), dtype="int32", name="ids")
    model = keras.Sequential([inputs, stock.Embedding(9, 3, mask_zero=True), *recurrent])
    randomize(model)
    return model, (np.arange(25, dtype="int32").reshape(5, 5) % 8 + 1) * MASK


@on_tensorflow
def test_kerass_own_export_uses_them_too_and_leaves_the_model_as_it_was(tmp_path):
    blstm = layers.BRNN(layers.LSTM(2, learn_initial_state=True, return_sequences=True))
    model, ids = tagger(blstm, stock.Dense(2, "softmax"), time=5)
    expected = model(ids)
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    assert operators(tmp_path / "model.onnx") == {"LSTM": 1}
    assert_close(*serve.load(tmp_path / "model.onnx")({"ids": ids}).values(), expected)
    assert_close(model.predict_on_batch(ids), expected)


@on_tensorflow
def test_a_coupled_cell_with_peepholes_follows_its_equations(tmp_path):
    model = keras.Sequential([keras.Input((5, 3), name="x"), layers.CoupledLSTM(2, peepholes=True)])
    weights, x = randomize(model), normal(1, 5, 3)
    models.export_onnx(model, tmp_path / "model.onnx")
    assert operators(tmp_path / "model.onnx") == {"LSTM": 1}
    (found,) = serve.load(tmp_path / "model.onnx")({"x": x}).values()
    assert_close(found[0], reference.lstm(weights, x[0], coupled=True, peepholes="fo")[0][-1])


@on_tensorflow
@pytest.mark.slow
def test_an_old_set_of_operators_gets_the_loop(tmp_path):
    model, ids = tagger(layers.SimpleRNN(2, return_sequences=True))
    expected = model(ids)
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False, opset_version=11)
    assert operators(tmp_path / "model.onnx") == {"Loop": 1}
    assert_close(*serve.load(tmp_path / "model.onnx")({"ids": ids}).values(), expected)


@on_tensorflow
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_stock_layer_gets_advice_and_gelu_a_translation(tmp_path):
    model, ids = tagger(stock.GRU(2), stock.Dense(2, "gelu"))
    with pytest.warns(UserWarning, match="replace_layers"):
        models.export_onnx(model, tmp_path / "new" / "model.onnx")
    assert_close(serve.load(tmp_path / "new" / "model.onnx")({"ids": ids}), {"output": model(ids)})


@on_tensorflow
@pytest.mark.slow
def test_bert_with_a_blstm(tmp_path):
    encoder = models.BertEncoder(9, 1, 2, 4, 8, max_sequence_length=8)
    model = models.BertTagger(encoder, 3, recurrent=layers.BRNN(layers.LSTM(2, return_sequences=True)))
    randomize(model)
    models.export_onnx(model, tmp_path / "model.onnx")
    ids = tagger()[1]
    batch = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": MASK, "word_mask": MASK}
    assert operators(tmp_path / "model.onnx") == {"LSTM": 1}
    assert_close(serve.load(tmp_path / "model.onnx")(batch), {"logits": model(batch)})


@on_tensorflow
@pytest.mark.slow
def test_tensors_that_are_no_weights_stay_in_the_file(tmp_path):
    norm, table, x = stock.Normalization(), keras.ops.convert_to_tensor(normal(3, 200)), normal(1, 4, 3)
    product = stock.Lambda(lambda x: x @ table)
    model = keras.Sequential([keras.Input((None, 3), name="x"), norm, product, layers.GRU(2)])
    norm.adapt(3 * x + 1)
    models.export_onnx(model, tmp_path / "model.onnx")
    assert_close(serve.load(tmp_path / "model.onnx")({"x": x}), {"output": model(x)})
    for suffix in "onnx", "tflite":
        models.Stream(model, per_step=[product]).export(path := tmp_path / f"step.{suffix}")
        assert_close(serve_steps.run(path, {"x": x})["output"][3], model(x))


def test_what_cannot_be_written_is_refused(tmp_path):
    model = keras.Sequential([keras.Input((None, 3)), stock.Lambda(keras.ops.erfinv)])
    with pytest.raises(ValueError, match="Erfinv" if BACKEND == "tensorflow" else "KERAS_BACKEND=tensorflow"):
        models.export_onnx(model, tmp_path / "model.onnx")
    with pytest.raises(TypeError, match="`Stream` has its own `export`"):
        models.export_onnx(models.Stream(tagger()[0]), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
