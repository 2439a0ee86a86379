"""On a GPU, LSTMs and GRUs go through the stock layer's public call, and so use cuDNN wherever that does.

cuDNN takes few masks, and only on TensorFlow. So it is given none: each sequence's real steps are gathered
to the front, in the order of reading, and the outputs are put back in their places.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend, _masks
from keras_seqlab._types import Named, Tensor
from keras_seqlab.layers import _precision
from keras_seqlab.layers.recurrent import _shortcuts
from keras_seqlab.layers.recurrent._loops import Batch, State

_CELLS = {"lstm": "lstm", "coupled_lstm": "lstm", "gru_reset_after": "gru"}
# An LSTM gets a further input that marks padding. It shuts the input gate and opens the forget gate, so
# that the last cell state is that of the last real step. Eight of them keep the width fit for tensor cores.
_MARKS, _SATURATING = 8, 1e4


def cell_of(layer: Any, kernel: str | None) -> str | None:
    """The stock cell, "lstm" or "gru", or None if cuDNN could never run this layer."""
    cell = _CELLS.get(kernel or "")
    fits = cell is not None and layer.use_cudnn and not getattr(layer, "_peephole_gates", None)
    return cell if fits and _backend.has_cudnn(str(cell)) else None


def stock_call(layer: Any, kernel: str | None, input_dim: int) -> Callable | None:
    """For `build`: a stock layer's `stateless_call`, if it could ever be used."""
    if (cell := cell_of(layer, kernel)) is None:
        return None
    with keras.RematScope(None):  # recomputed by itself, it would read its own weights and not ours
        stock = (keras.layers.LSTM if cell == "lstm" else keras.layers.GRU)(
            layer.units,
            return_sequences=True,
            return_state=True,
            kernel_initializer="zeros",
            recurrent_initializer="zeros",
            seed=0,
            dtype=_precision.at_least_float32(layer.compute_dtype),
            name=f"{layer.name}_stock",
        )
        stock.build((None, None, input_dim + _MARKS * (cell == "lstm")))
    # As a function, the stock layer is no part of ours to Keras, and is neither listed nor saved.
    return lambda weights, x, state: stock.stateless_call(
        weights, [variable.value for variable in stock.non_trainable_variables], x, initial_state=state
    )[0]


def obstacle(layer: Any, batch: Batch) -> str | None:
    if not layer.use_cudnn:
        return "it has `use_cudnn=False`"
    if layer._stock_call is None:
        return "cuDNN does not have its equations"
    return None if batch.cell._dropout_scale is None else "cuDNN has no recurrent dropout"


def run(layers: Sequence[Any], inputs: Named) -> Named:
    return _shortcuts.in_turn(_one_direction, layers, inputs)


def _one_direction(layer: Any, batch: Batch) -> tuple[State, Tensor]:
    x, mask = _precision.widen(batch.dropped()), batch.mask
    if layer.go_backwards:
        x, mask = ops.flip(x, axis=1), None if mask is None else ops.flip(mask, axis=1)
    if mask is None:
        y, *state = _through_stock(layer, batch, x, ops.zeros_like(x[..., :1]))
    else:
        lengths = ops.sum(ops.cast(mask, "int32"), axis=1, keepdims=True)
        is_padding = ops.cast(_masks.positions(x, None) >= lengths, x.dtype)[..., None]
        y, *state = _through_stock(layer, batch, _masks.real_first(x, mask), is_padding)
        last = _masks.gather_steps(y, ops.maximum(lengths - 1, 0))[:, 0]
        state[0] = ops.where(lengths > 0, last, batch.state[0])
        y = _masks.zero_padding(_masks.gather_steps(y, _masks.positions(x, mask)), mask)
    return tuple(state), ops.flip(y, axis=1) if layer.go_backwards else y


def _through_stock(layer: Any, batch: Batch, x: Tensor, is_padding: Tensor) -> Sequence[Tensor]:
    weights = _precision.widen(batch.cell.weights)
    kernel, recurrent_kernel = weights["kernel"], weights["recurrent_kernel"]
    bias = weights["bias"] if "bias" in weights else ops.zeros_like(kernel[0])
    if len(batch.state) == 1:
        biases = ops.stack([bias, weights.get("recurrent_bias", bias)])
        return layer._stock_call([kernel, recurrent_kernel, biases], x, list(batch.state))
    kernel, recurrent_kernel, bias = map(layer._with_input_gate, (kernel, recurrent_kernel, bias))
    block = ops.full((_MARKS, layer.units), _SATURATING, kernel.dtype)
    kernel = ops.concatenate([kernel, ops.concatenate([-block, block, 0 * block, 0 * block], axis=1)])
    x = ops.concatenate([x, *[is_padding] * _MARKS], axis=-1)
    return layer._stock_call([kernel, recurrent_kernel, bias], x, list(batch.state))
