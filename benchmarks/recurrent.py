"""Recurrent layers beside Keras's own and `torch.nn.LSTM`. A shape is (batch, steps, inputs, units)."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

import keras_seqlab as ksl
from benchmarks import torch_lstm
from benchmarks.race import JIT_SETTINGS, Contender, Race, keras_contender
from benchmarks.timing import Apart
from keras_seqlab._types import Nested, Shape, Tensor


class Rows:
    """A batch of random sequences and targets. Masked ones have lengths spread from half to full."""

    def __init__(self, shape: Shape, *, masked: bool, directions: int = 1, training: bool = True) -> None:
        batch, steps, self.inputs, self.units = shape
        rng = np.random.default_rng(0)
        self.masked, self.directions, self.training = masked, directions, training
        self.lengths = rng.permutation(np.linspace(steps, steps // 2 if masked else steps, batch).astype(int))
        real = np.arange(steps) < self.lengths[:, None]
        self.x = (rng.normal(size=(batch, steps, self.inputs)) * real[..., None]).astype("float32")
        self.y = rng.normal(size=(batch, steps, directions * self.units)).astype("float32")

    def flops(self, blocks: int) -> float:
        """Padding aside. Training repeats each product for the weights, and the recurrent one once more."""
        depth = 2 * self.inputs + 3 * self.units if self.training else self.inputs + self.units
        return 2 * self.directions * self.lengths.sum() * depth * blocks * self.units

    def keras(self, make_layer: Callable[[], keras.Layer], *, tuned: bool = True) -> Contender:
        """Unless it is `tuned`, the model runs on Keras's default for `jit_compile` alone."""

        def make() -> keras.Model:
            layer = make_layer()
            layer.supports_masking = True  # Keras 3.16's own layers would drop the mask
            masking = [keras.layers.Masking()] if self.masked else []
            return keras.Sequential([keras.Input(self.x.shape[1:]), *masking, layer])

        batch = (self.x, self.y) if self.training else (self.x,)
        settings = JIT_SETTINGS if tuned else JIT_SETTINGS[:1]
        compiling = {"optimizer": keras.optimizers.Adam(), "loss": "mse"}
        return keras_contender(make, *batch, jit_settings=settings, **compiling)

    def torch_lstm(self) -> Contender:
        y, dtype = self.y if self.training else None, keras.config.dtype_policy().compute_dtype
        return Contender({False: Apart(torch_lstm.step, self.x, y, self.units, self.directions, dtype)})


def both_ways(rows: Rows, cell: type, stock_cell: type, blocks: int) -> Race:
    ours = rows.keras(lambda: ksl.layers.BRNN(cell(rows.units, return_sequences=True)), tuned=False)
    stock = rows.keras(lambda: keras.layers.Bidirectional(stock_cell(rows.units, return_sequences=True)))
    return Race(
        {f"`BRNN({cell.__name__})`": ours},
        {f"Keras `Bidirectional({stock_cell.__name__})`": stock},
        rows.flops(blocks),
    )


def masked_blstm(*shape: int) -> Race:
    rows = Rows(shape, masked=True, directions=2)
    race = both_ways(rows, ksl.layers.PeepholeLSTM, keras.layers.LSTM, blocks=4)
    race.peers["`torch.nn.LSTM`"] = rows.torch_lstm()
    return race


def growth(*shape: int) -> Race:
    """Keras's own layer is left out, because on PyTorch each of its long steps takes many seconds."""
    rows, units = Rows(shape, masked=True, directions=2), shape[-1]
    cell = ksl.layers.PeepholeLSTM
    ours = rows.keras(lambda: ksl.layers.BRNN(cell(units, return_sequences=True)), tuned=False)
    return Race({"`BRNN(PeepholeLSTM)`": ours}, {"`torch.nn.LSTM`": rows.torch_lstm()}, rows.flops(blocks=4))


def masked_blstm_inference(*shape: int) -> Race:
    rows = Rows(shape, masked=True, directions=2, training=False)
    return both_ways(rows, ksl.layers.PeepholeLSTM, keras.layers.LSTM, blocks=4)


def masked_bgru(*shape: int) -> Race:
    return both_ways(Rows(shape, masked=True, directions=2), ksl.layers.GRU, keras.layers.GRU, blocks=3)


def unmasked_lstm(*shape: int) -> Race:
    rows, units = Rows(shape, masked=False), shape[-1]
    ours = {
        f"`{cell.__name__}`": rows.keras(lambda cell=cell: cell(units, return_sequences=True), tuned=False)
        for cell in (ksl.layers.LSTM, ksl.layers.CoupledLSTM)
    }
    return Race(ours, {"`torch.nn.LSTM`": rows.torch_lstm()}, rows.flops(blocks=4))


def minimal_gated_unit(projected: Tensor, hidden: Tensor, gate_kernel: Tensor, kernel: Tensor) -> Tensor:
    """The cell of Zhou et al. (2016), which neither library has."""
    to_gate, to_candidate = ops.split(projected, 2, axis=-1)
    gate = ops.sigmoid(to_gate + hidden @ gate_kernel)
    return (1 - gate) * hidden + gate * ops.tanh(to_candidate + (gate * hidden) @ kernel)


class OnRecurrent(ksl.layers.Recurrent):
    def build_cell(self, input_dim: int) -> None:
        self.add_kernel((input_dim, 2 * self.units))
        self.add_bias((2 * self.units,))
        self.add_recurrent_kernel((self.units, self.units), "gate_kernel")
        self.add_recurrent_kernel((self.units, self.units))
        self.add_state("hidden", (self.units,))

    def step(self, projected: Tensor, state: Nested, cell: Nested) -> tuple[Tensor, Nested]:
        hidden = minimal_gated_unit(projected, state[0], cell.gate_kernel, cell.recurrent_kernel)
        return hidden, (hidden,)


class InStockRnn(keras.Layer):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.state_size = units

    def build(self, shape: Shape) -> None:
        units = self.state_size
        self.kernel = self.add_weight((shape[-1], 2 * units))
        self.bias = self.add_weight((2 * units,), "zeros")
        self.recurrent_kernels = [self.add_weight((units, units), "orthogonal") for _ in range(2)]

    def call(self, inputs: Tensor, state: Nested) -> tuple[Tensor, Nested]:
        kernels = map(ops.convert_to_tensor, self.recurrent_kernels)
        hidden = minimal_gated_unit(ops.matmul(inputs, self.kernel) + self.bias, state[0], *kernels)
        return hidden, [hidden]


def own_cell(*shape: int) -> Race:
    rows, units = Rows(shape, masked=True), shape[-1]
    ours = rows.keras(lambda: OnRecurrent(units, return_sequences=True))
    stock = rows.keras(lambda: keras.layers.RNN(InStockRnn(units), return_sequences=True))
    return Race({"`Recurrent`": ours}, {"`keras.layers.RNN`": stock}, rows.flops(blocks=2))
