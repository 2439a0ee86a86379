from functools import partial

import keras
import numpy as np

from keras_seqlab import layers
from tests.contract.cases.case import Case
from tests.reference import recurrent


def sequence_case(cell, reference, *, units=3, **options):
    return Case(
        lambda: cell(units, return_sequences=True, **options), lambda weights, xs: reference(weights, xs)[0]
    )


def lstm(**options):
    return partial(recurrent.lstm, **options)


CASES = {
    "lstm": sequence_case(layers.LSTM, lstm()),
    "peephole": sequence_case(layers.PeepholeLSTM, lstm(peepholes="ifo")),
    "coupled": sequence_case(layers.CoupledLSTM, lstm(coupled=True)),
    "coupled_peephole_last_learned_start": Case(
        lambda: layers.CoupledLSTM(3, peepholes=True, learn_initial_state=True),
        lambda weights, xs: recurrent.lstm(weights, xs, coupled=True, peepholes="fo", learned=True)[0][-1],
    ),
    "lstm_backwards_without_bias": Case(
        lambda: layers.LSTM(3, return_sequences=True, go_backwards=True, use_bias=False),
        lambda weights, xs: recurrent.lstm(weights, xs[::-1], bias=False)[0],
        output_mask=lambda mask: mask[:, ::-1],
    ),
    "brnn": Case(
        lambda: layers.BRNN(layers.PeepholeLSTM(2, return_sequences=True)),
        lambda weights, xs: np.hstack(recurrent.bidirectional(lstm(peepholes="ifo"), weights, xs)),
        always_compile=True,
    ),
    "brnn_stock_last_sum": Case(
        lambda: layers.BRNN(keras.layers.LSTM(2), merge_mode="sum"),
        lambda weights, xs: (
            recurrent.lstm(weights[:3], xs)[0][-1] + recurrent.lstm(weights[3:], xs[::-1])[0][-1]
        ),
    ),
}
