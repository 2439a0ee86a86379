"""The recurrent layers beside Keras's, PyTorch's and ONNX Runtime's."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from keras_seqlab import layers
from tests.helpers import array, assert_close, gradients, normal, randomize

X = normal(3, 6, 4)
LENGTHS = np.array([6, 4, 1])
MASK = np.arange(6) < LENGTHS[:, None]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {}),
        pytest.param("LSTM", {"go_backwards": True, "use_bias": False}, marks=pytest.mark.slow),
        pytest.param(
            "LSTM", {"activation": "relu", "recurrent_activation": "hard_sigmoid"}, marks=pytest.mark.slow
        ),
        ("SimpleRNN", {"activation": "relu"}),
        ("GRU", {}),
        ("GRU", {"reset_after": False, "go_backwards": True, "recurrent_activation": "hard_sigmoid"}),
    ],
)
def test_equal_to_the_stock_layer(name, options):
    stock, ours = (
        getattr(module, name)(5, return_sequences=True, return_state=True, **options)
        for module in (keras.layers, layers)
    )
    stock.supports_masking, stock.zero_output_for_mask = True, True
    stock.build(X.shape), ours.build(X.shape)
    ours.set_weights(randomize(stock))
    assert_close(ours(X, mask=MASK), stock(X, mask=MASK))
    assert_close(
        *(gradients(lambda x, layer=layer: keras.ops.sum(layer(x)[0]), layer, X) for layer in (ours, stock))
    )


@pytest.mark.parametrize("projection", [0, 3])
def test_brnn_equals_packed_torch_lstm(projection):
    peer = torch.nn.LSTM(4, 5, bidirectional=True, batch_first=True, proj_size=projection)
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(X), LENGTHS, batch_first=True)
    with torch.no_grad():
        output, (h, c) = peer(packed)
    weights = []
    for kernel, recurrent, bias, second_bias, *projected in (
        [w.detach().numpy() for w in side] for side in peer.all_weights
    ):
        weights += [kernel.T, recurrent.T, bias + second_bias, *(w.T for w in projected)]
    ours = layers.BRNN(
        layers.LSTM(5, projection_dim=projection or None, return_sequences=True, return_state=True)
    )
    ours.build(X.shape)
    ours.set_weights(weights)
    output = torch.nn.utils.rnn.pad_packed_sequence(output, batch_first=True)[0]
    assert_close(ours(X, mask=MASK), [part.numpy() for part in (output, h[0], c[0], h[1], c[1])])


def onnx_lstm(directions, coupled):
    """ONNX orders the gates i, o, f, g. With `input_forget` it learns `i`, which is our `f` negated."""

    def reorder(weight, ours, theirs):
        blocks = dict(zip(ours.replace("i", "") if coupled else ours, weight, strict=True))
        blocks.setdefault("i", -blocks["f"])
        return np.concatenate([blocks[gate] for gate in theirs])

    def gates(weight):
        return reorder(np.split(weight.T, 3 if coupled else 4), "ifgo", "iofg")

    inputs = {
        "X": X.transpose(1, 0, 2),
        "W": [gates(weights[0]) for weights in directions],
        "R": [gates(weights[1]) for weights in directions],
        "B": [np.concatenate([gates(weights[2]), np.zeros(20)]) for weights in directions],
        "P": [
            reorder(weights[3], "ifo", "iof") if len(weights) > 3 else np.zeros(15) for weights in directions
        ],
    }
    inputs = {name: np.array(value, "float32") for name, value in inputs.items()} | {
        "L": LENGTHS.astype("int32")
    }
    node = onnx.helper.make_node(
        "LSTM",
        [*"XWRBL", "", "", "P"],
        ["Y", "H", "C"],
        hidden_size=5,
        direction="bidirectional",
        input_forget=int(coupled),
    )
    graph = onnx.helper.make_graph(
        [node],
        "lstm",
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "YHC"],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
    y, h, c = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    return y.transpose(2, 0, 1, 3).reshape(3, 6, 10), h[0], c[0], h[1], c[1]


@pytest.mark.parametrize(("coupled", "peepholes"), [(False, True), (True, False), (True, True)])
def test_peepholes_and_coupled_gates_equal_onnx_runtime(coupled, peepholes):
    kind = layers.CoupledLSTM if coupled else layers.PeepholeLSTM
    ours = layers.BRNN(kind(5, peepholes=peepholes, return_sequences=True, return_state=True))
    ours.build(X.shape)
    weights = randomize(ours)
    half = len(weights) // 2
    assert_close(
        [array(part) for part in ours(X, mask=MASK)], onnx_lstm([weights[:half], weights[half:]], coupled)
    )
