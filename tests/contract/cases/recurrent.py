import dataclasses
from functools import partial

import keras
import numpy as np

from keras_seqlab import layers
from tests.contract.cases.case import Case
from tests.docs import CUSTOM_CELL, AttentiveRNN, MinimalGatedUnit
from tests.reference import recurrent


def sequence_case(cell, reference, *, units=3, **options):
    return Case(
        lambda: cell(units, return_sequences=True, **options),
        lambda weights, xs: reference(weights, xs)[0],
        random_in_training="cell_zoneout" in options,
    )


def lstm(**options):
    return partial(recurrent.lstm, **options)


def cell_case(cell, reference, *, units=3, **options):
    """For a cell whose reference takes the same options."""
    return sequence_case(cell, partial(reference, **options), units=units, **options)


def brnn_case(make_cell, reference):
    return Case(
        lambda: layers.BRNN(make_cell(2, return_sequences=True)),
        lambda weights, xs: np.hstack(recurrent.bidirectional(reference, weights, xs)),
    )


def subsample_case(factor, mode):
    return Case(
        lambda: layers.Subsample(factor, mode=mode),
        lambda weights, xs: recurrent.subsample(xs, factor, mode),
        output_mask=lambda mask: np.arange(0, mask.shape[1], factor) < mask.sum(1, keepdims=True),
    )


def attention_case(make, reference, **options):
    """The memory is the same sequence in pairs of steps, so it has its own length, width and mask."""

    def with_memory(weights, xs):
        return reference(
            partial(recurrent.attentive, memory=recurrent.subsample(xs, 2, "stack")), weights, xs
        )

    def call(layer, x):
        return layer(x, context=layers.Subsample(2, mode="stack")(x))

    return Case(make, with_memory, call, definition=CUSTOM_CELL, **options)


CASES = {
    "coupled_peephole_last_learned_start": Case(
        lambda: layers.CoupledLSTM(3, peepholes=True, learn_initial_state=True),
        lambda weights, xs: recurrent.lstm(weights, xs, coupled=True, peepholes="fo", learned=True)[0][-1],
    ),
    "brnn": Case(
        lambda: layers.BRNN(layers.PeepholeLSTM(2, return_sequences=True)),
        lambda weights, xs: np.hstack(recurrent.bidirectional(lstm(peepholes="ifo"), weights, xs)),
    ),
    "lstm_every_option": sequence_case(
        layers.LSTM,
        lstm(peepholes="io", layer_norm=True, projection=True, clip=0.4, zoneout=(0.3, 0.2)),
        units=6,
        peepholes=["output", "input"],
        peephole_mode="full",
        layer_norm=True,
        projection_dim=3,
        cell_clip=0.4,
        cell_zoneout=0.3,
        hidden_zoneout=0.2,
    ),
    "simple": cell_case(layers.SimpleRNN, recurrent.simple),
    "gru": cell_case(layers.GRU, recurrent.gru),
    "clockwork": cell_case(layers.ClockworkRNN, recurrent.clockwork, periods=(1, 2, 3)),
    "depth_gated": cell_case(layers.DepthGatedLSTM, recurrent.depth_gated, depth=2),
    "grid": cell_case(layers.GridLSTM, recurrent.grid, depth=2, tied=True),
    "documented_cell": dataclasses.replace(
        cell_case(MinimalGatedUnit, recurrent.minimal_gated_unit), definition=CUSTOM_CELL
    ),
    "documented_attention": attention_case(
        lambda: AttentiveRNN(3, return_sequences=True), lambda cell, weights, xs: cell(weights, xs)[0]
    ),
    # The noise takes its whole path in training, and is too faint to show.
    "weight_noise": Case(
        lambda: layers.WeightNoise(layers.GRU(3, reset_after=False, return_sequences=True), stddev=1e-9),
        lambda weights, xs: recurrent.gru(weights, xs, reset_after=False)[0],
    ),
    "subsample": subsample_case(2, "stack"),
    "masked_convolution": Case(
        lambda: layers.Masked(keras.layers.Conv1D(3, 3, strides=2, padding="same")),
        lambda weights, xs: recurrent.same_convolution(weights, xs, stride=2),
        output_mask=subsample_case(2, "pick").output_mask,
    ),
    "standardize": Case(layers.Standardize, lambda weights, xs: (xs - weights[0]) / weights[1]),
}

# The options one at a time, and each cell in both directions.
FURTHER_CASES = {
    "lstm": sequence_case(layers.LSTM, lstm()),
    "peephole": sequence_case(layers.PeepholeLSTM, lstm(peepholes="ifo")),
    "coupled": sequence_case(layers.CoupledLSTM, lstm(coupled=True)),
    "lstm_backwards_without_bias": Case(
        lambda: layers.LSTM(3, return_sequences=True, go_backwards=True, use_bias=False),
        lambda weights, xs: recurrent.lstm(weights, xs[::-1], bias=False)[0],
        output_mask=lambda mask: mask[:, ::-1],
    ),
    "brnn_stock_last_sum": Case(
        lambda: layers.BRNN(keras.layers.LSTM(2), merge_mode="sum"),
        lambda weights, xs: (
            recurrent.lstm(weights[:3], xs)[0][-1] + recurrent.lstm(weights[3:], xs[::-1])[0][-1]
        ),
    ),
    "full_peepholes": sequence_case(layers.PeepholeLSTM, lstm(peepholes="ifo"), peephole_mode="full"),
    "forget_peephole": sequence_case(layers.LSTM, lstm(peepholes="f"), peepholes="forget"),
    "layer_norm": sequence_case(layers.LSTM, lstm(layer_norm=True), units=6, layer_norm=True),
    "projection": sequence_case(layers.LSTM, lstm(projection=True), projection_dim=2),
    "cell_clip": sequence_case(layers.LSTM, lstm(clip=0.3), cell_clip=0.3),
    "zoneout": sequence_case(layers.LSTM, lstm(zoneout=(0.5, 0.1)), cell_zoneout=0.5, hidden_zoneout=0.1),
    "depth_gated_inputs": cell_case(layers.DepthGatedLSTM, recurrent.depth_gated, depth=3, gate_inputs=True),
    "grid_untied": cell_case(layers.GridLSTM, recurrent.grid, depth=2),
    "grid_without_priority": cell_case(layers.GridLSTM, recurrent.grid, depth=2, depth_priority=False),
    "masked_average": dataclasses.replace(
        subsample_case(2, "mean"),
        make=lambda: layers.Masked(keras.layers.AveragePooling1D(2, padding="same")),
    ),
    "masked_global_max": Case(
        lambda: layers.Masked(keras.layers.GlobalMaxPooling1D()), lambda _, xs: xs.max(axis=0)
    ),
    "subsample_mean": subsample_case(2, "mean"),
    "subsample_pick": subsample_case(3, "pick"),
    "brnn_simple": brnn_case(layers.SimpleRNN, recurrent.simple),
    "brnn_noisy_gru": brnn_case(
        lambda *args, **options: layers.WeightNoise(layers.GRU(*args, **options), stddev=1e-9), recurrent.gru
    ),
    "brnn_noisy_attention": attention_case(
        lambda: layers.BRNN(layers.WeightNoise(AttentiveRNN(2, return_sequences=True), stddev=1e-9)),
        lambda *arguments: np.hstack(recurrent.bidirectional(*arguments)),
    ),
    "attention_backwards_last": attention_case(
        lambda: AttentiveRNN(3, go_backwards=True), lambda cell, weights, xs: cell(weights, xs[::-1])[0][-1]
    ),
    "brnn_clockwork": brnn_case(
        partial(layers.ClockworkRNN, periods=(1, 2)), partial(recurrent.clockwork, periods=(1, 2))
    ),
    "brnn_depth_gated": brnn_case(layers.DepthGatedLSTM, partial(recurrent.depth_gated, depth=2)),
    "brnn_grid": brnn_case(
        partial(layers.GridLSTM, tied=True, depth_priority=False),
        partial(recurrent.grid, depth=2, tied=True, depth_priority=False),
    ),
}
CASES |= {name: dataclasses.replace(case, slow=True) for name, case in FURTHER_CASES.items()}
