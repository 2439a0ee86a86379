"""One-way models of every kind, and sequences cut at random, for the tests of streams and their exports."""

import functools

import keras
import numpy as np
from keras import layers as stock

from keras_seqlab import layers
from tests.docs import MinimalGatedUnit
from tests.helpers import randomize

STEPS = {"return_sequences": True}


def chain(x, *steps):
    return functools.reduce(lambda x, layer: layer(x), steps, x)


def branches(first, **named):
    """A model with an output for each layer, or list of layers, after the `first`."""
    inputs = keras.Input((None, 3), name="x")
    start = first(inputs)
    return keras.Model(inputs, {key: chain(start, *keras.tree.flatten(named[key])) for key in named})


def one_way_cells(**options):
    return {
        "SimpleRNN": layers.SimpleRNN(4, **options),
        "LSTM": layers.LSTM(4, **options),
        "PeepholeLSTM": layers.PeepholeLSTM(4, **options),
        "CoupledLSTM": layers.CoupledLSTM(4, **options),
        "GRU": layers.GRU(4, **options),
        "ClockworkRNN": layers.ClockworkRNN(4, periods=(1, 3), **options),
        "DepthGatedLSTM": layers.DepthGatedLSTM(4, depth=2, **options),
        "GridLSTM": layers.GridLSTM(4, depth=2, **options),
        "own_cell": MinimalGatedUnit(4, **options),
    }


def options():
    unusual = {"layer_norm": True, "projection_dim": 3, "cell_clip": 0.5, "cell_zoneout": 0.2, "dropout": 0.5}
    return branches(
        stock.Masking(),
        unusual=layers.LSTM(4, learn_initial_state=True, **unusual, **STEPS),
        repeating=[layers.GRU(4, zero_output_for_mask=False, **STEPS), stock.GlobalMaxPooling1D()],
        noisy=[layers.WeightNoise(layers.GRU(4, reset_after=False)), stock.Dense(2, "softmax")],
        positions=[layers.PositionalEncoding(), stock.GlobalAveragePooling1D()],
        highest=[layers.LearnedPositionalEncoding(40), layers.Masked(stock.GlobalMaxPooling1D())],
        last=[layers.SimpleRNN(2, **STEPS), lambda x: x[:, -1, :]],
    )


def windows():
    def masked(*arguments, kind=stock.Conv1D, **options):
        return layers.Masked(kind(*arguments, **options))

    return branches(
        stock.Masking(),
        causal=[masked(2, 3, padding="causal", dilation_rate=2), layers.GRU(2, **STEPS)],
        strided=[masked(2, 3, padding="causal", strides=2), masked(2, 2)],
        skipping=masked(2, 2, strides=3),
        pooled=[masked(3, 2, kind=stock.MaxPooling1D), masked(2, kind=stock.AveragePooling1D)],
        twice=[layers.Subsample(2), layers.GRU(2, **STEPS), layers.Subsample(3, mode="mean")],
        picked=[layers.Subsample(3, mode="pick"), masked(2, 2, padding="causal"), layers.LSTM(2)],
    )


def stock_layers():
    cells = [stock.GRUCell(3), stock.SimpleRNNCell(2)]
    return branches(
        stock.BatchNormalization(),
        lstm=[stock.Conv1D(2, 3, padding="causal"), stock.LSTM(3, **STEPS), stock.GRU(2)],
        stacked=[stock.RNN(cells, **STEPS), stock.TimeDistributed(stock.Dense(2))],
        depthwise=[stock.ZeroPadding1D((2, 0)), stock.DepthwiseConv1D(3), stock.PReLU(shared_axes=[1])],
        image=[stock.Reshape((-1, 3, 1)), stock.Conv2D(2, (3, 2), strides=(2, 1)), stock.Reshape((-1, 4))],
    )


def graph():
    """Two inputs and a fixed one, a nested model that is used twice, and branches that join again."""
    inputs = {
        "x": keras.Input((None, 3), name="x"),
        "ids": keras.Input((None,), dtype="int32", name="ids"),
        "speaker": keras.Input((2,), name="speaker"),
    }
    block = keras.Sequential([keras.Input((None, 3)), layers.GRU(3, **STEPS), stock.LayerNormalization()])
    x = inputs["x"] * inputs["speaker"][:, None, :1]
    x = stock.Add()([stock.Masking()(x), stock.Embedding(9, 3, mask_zero=True)(inputs["ids"])])
    x = stock.Add()([x, block(block(x))])
    x = stock.Concatenate()([layers.Subsample(2, mode=mode)(x) for mode in ("mean", "pick")])
    x, final = layers.GRU(2, return_state=True, **STEPS)(x, initial_state=inputs["speaker"])
    return keras.Model(inputs, {"steps": x, "final": final})


MODELS = {
    "cells": lambda: branches(stock.Masking(), **one_way_cells(**STEPS)),
    "options": options,
    "windows": windows,
    "stock": stock_layers,
    "graph": graph,
}


def made(name):
    model = MODELS[name]()
    randomize(model)
    for weight in model.weights:
        if weight.name == "moving_variance":
            weight.assign(keras.ops.abs(weight) + 0.5)
    return model


def sequence(model, generator, time):
    """One sequence with gaps of zeros, which the models with a mask skip."""
    real = np.isin(np.arange(time), generator.choice(time, max(12, time - 5), replace=False))[None]
    inputs = {
        "x": (generator.normal(size=(1, time, 3)) * real[..., None]).astype("float32"),
        "ids": (generator.integers(1, 9, (1, time)) * real).astype("int32"),
        "speaker": generator.normal(size=(1, 2)).astype("float32"),
    }
    return inputs if len(model.inputs) > 1 else inputs["x"]


def cut(inputs, start, stop):
    if not isinstance(inputs, dict):
        return inputs[:, start:stop]
    return {name: x if name == "speaker" else x[:, start:stop] for name, x in inputs.items()}


def whole(model, inputs):
    """The model's outputs for one sequence, with the real steps alone of each that has a time axis."""

    def real_steps(output):
        mask, values = getattr(output, "_keras_mask", None), keras.ops.convert_to_numpy(output)
        return values if mask is None else values[keras.ops.convert_to_numpy(mask)][None]

    return {key: real_steps(output) for key, output in model(inputs).items()}


def joined(parts, row=0):
    """One sequence's real steps from all chunks, or the last of the outputs that have no time axis."""
    if parts[0].ndim == 2:
        return parts[-1][row : row + 1]
    real = [np.ma.getdata(part)[row][~np.ma.getmaskarray(part)[row, :, 0]] for part in parts]
    return np.concatenate(real)[None]
