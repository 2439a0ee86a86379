"""One step of each cell, forward and backward. The layers' `step` methods define what these compute.

Every array is (sequences, blocks, units), with the units filled up to a multiple of LANES:

- `record` starts with the weighted inputs, which the forward step replaces by the gates. The states before
  the step are its last blocks.
- `state` holds the hidden state, then any other, and is updated in place. So is `d_state`, its gradient,
  though without what reaches the hidden state through the recurrent weights.
- `extra`, with one row and three blocks, holds the peepholes of an LSTM or the recurrent bias of a GRU.
- `deltas` receives the gradients of the weighted inputs.

A GRU weighs the hidden state for its candidate in a second product. That one's input is block 1 of `fed`,
whose block 0 is the hidden state after dropout, and its result is block 3 of the record.
"""

from numpy import ndarray

from keras_seqlab.layers.recurrent.kernels.products import add_product, columns
from keras_seqlab.layers.recurrent.kernels.vectors import LANES, add, load, routine, sigmoid, store, tanh

SIMPLE, LSTM, COUPLED_LSTM, GRU_RESET_AFTER, GRU_RESET_BEFORE = range(5)
# For each: the blocks that the first recurrent product adds to, the blocks of deltas, and the states.
SIZES = ((1, 1, 1), (4, 4, 2), (3, 3, 2), (2, 4, 1), (2, 4, 1))


@routine
def step(cell: int, record: ndarray, state: ndarray, extra: ndarray, fed: ndarray, second: ndarray) -> None:
    if cell == SIMPLE:
        _simple(record, state)
    elif cell in (LSTM, COUPLED_LSTM):
        _lstm(cell == COUPLED_LSTM, record, state, extra)
    else:
        _gru(cell == GRU_RESET_AFTER, record, state, extra, fed, second)


@routine
def step_back(
    cell: int,
    record: ndarray,
    extra: ndarray,
    fed: ndarray,
    second: ndarray,
    d_state: ndarray,
    deltas: ndarray,
    d_extra: ndarray,
    d_fed: ndarray,
) -> None:
    if cell == SIMPLE:
        _simple_back(record, d_state, deltas)
    elif cell in (LSTM, COUPLED_LSTM):
        _lstm_back(cell == COUPLED_LSTM, record, extra, d_state, deltas, d_extra)
    else:
        _gru_back(cell == GRU_RESET_AFTER, record, fed, second, d_state, deltas, d_extra, d_fed)


@routine
def _simple(record: ndarray, state: ndarray) -> None:
    for n in range(len(record)):
        for j in range(0, record.shape[2], LANES):
            h = tanh(load(record, n, 0, j))
            store(record, n, 0, j, h)
            store(state, n, 0, j, h)


@routine
def _simple_back(record: ndarray, d_state: ndarray, deltas: ndarray) -> None:
    for n in range(len(record)):
        for j in range(0, record.shape[2], LANES):
            h = load(record, n, 0, j)
            store(deltas, n, 0, j, load(d_state, n, 0, j) * (1 - h * h))
        d_state[n, 0] = 0


@routine
def _lstm(coupled: bool, record: ndarray, state: ndarray, peepholes: ndarray) -> None:
    forget, candidate, output = (0, 1, 2) if coupled else (1, 2, 3)
    for n in range(len(record)):
        # Two short loops, as the CPU can then overlap more of their long chains of operations.
        for j in range(0, record.shape[2], LANES):
            old_c = load(state, n, 1, j)
            f = sigmoid(load(record, n, forget, j) + load(peepholes, 0, 1, j) * old_c)
            if coupled:
                i = 1 - f
            else:
                i = sigmoid(load(record, n, 0, j) + load(peepholes, 0, 0, j) * old_c)
                store(record, n, 0, j, i)
            g = tanh(load(record, n, candidate, j))
            store(record, n, forget, j, f)
            store(record, n, candidate, j, g)
            store(state, n, 1, j, f * old_c + i * g)
        for j in range(0, record.shape[2], LANES):
            c = load(state, n, 1, j)
            o = sigmoid(load(record, n, output, j) + load(peepholes, 0, 2, j) * c)
            store(record, n, output, j, o)
            store(state, n, 0, j, o * tanh(c))


@routine
def _lstm_back(
    coupled: bool,
    record: ndarray,
    peepholes: ndarray,
    d_state: ndarray,
    deltas: ndarray,
    d_peepholes: ndarray,
) -> None:
    forget, candidate, output = (0, 1, 2) if coupled else (1, 2, 3)
    for n in range(len(record)):
        for j in range(0, record.shape[2], LANES):
            f, g, o = load(record, n, forget, j), load(record, n, candidate, j), load(record, n, output, j)
            i = 1 - f if coupled else load(record, n, 0, j)
            old_c = load(record, n, output + 2, j)
            c = f * old_c + i * g
            squashed, d_h = tanh(c), load(d_state, n, 0, j)
            d_o = d_h * squashed * o * (1 - o)
            d_c = (
                load(d_state, n, 1, j) + d_h * o * (1 - squashed * squashed) + d_o * load(peepholes, 0, 2, j)
            )
            d_f = d_c * (old_c - g if coupled else old_c) * f * (1 - f)
            store(d_state, n, 1, j, d_c * f + d_f * load(peepholes, 0, 1, j))
            if not coupled:
                d_i = d_c * g * i * (1 - i)
                store(deltas, n, 0, j, d_i)
                add(d_state, n, 1, j, d_i * load(peepholes, 0, 0, j))
                add(d_peepholes, 0, 0, j, d_i * old_c)
            store(deltas, n, forget, j, d_f)
            store(deltas, n, candidate, j, d_c * i * (1 - g * g))
            store(deltas, n, output, j, d_o)
            add(d_peepholes, 0, 1, j, d_f * old_c)
            add(d_peepholes, 0, 2, j, d_o * c)
        d_state[n, 0] = 0


@routine
def _gru(after: bool, record: ndarray, state: ndarray, bias: ndarray, fed: ndarray, second: ndarray) -> None:
    for n in range(len(record)):
        for j in range(0, record.shape[2], LANES):
            z = sigmoid(load(record, n, 0, j) + load(bias, 0, 0, j))
            r = sigmoid(load(record, n, 1, j) + load(bias, 0, 1, j))
            store(record, n, 0, j, z)
            store(record, n, 1, j, r)
            store(record, n, 3, j, load(bias, 0, 2, j))
            store(fed, n, 1, j, load(fed, n, 0, j) if after else r * load(fed, n, 0, j))
    add_product(columns(fed, 1, 2), second, columns(record, 3, 4))
    for n in range(len(record)):
        for j in range(0, record.shape[2], LANES):
            z, r, recalled = load(record, n, 0, j), load(record, n, 1, j), load(record, n, 3, j)
            g = tanh(load(record, n, 2, j) + (r * recalled if after else recalled))
            store(record, n, 2, j, g)
            store(state, n, 0, j, z * load(state, n, 0, j) + (1 - z) * g)


@routine
def _gru_back(
    after: bool,
    record: ndarray,
    fed: ndarray,
    transposed_second: ndarray,
    d_state: ndarray,
    deltas: ndarray,
    d_bias: ndarray,
    d_fed: ndarray,
) -> None:
    for n in range(len(record)):
        for j in range(0, record.shape[2], LANES):
            z, r, g = load(record, n, 0, j), load(record, n, 1, j), load(record, n, 2, j)
            old_h, d_h = load(record, n, 4, j), load(d_state, n, 0, j)
            d_g = d_h * (1 - z) * (1 - g * g)
            store(deltas, n, 0, j, d_h * (old_h - g) * z * (1 - z))
            store(deltas, n, 2, j, d_g)
            store(deltas, n, 3, j, d_g * r if after else d_g)
            store(d_state, n, 0, j, d_h * z)
    add_product(columns(deltas, 3, 4), transposed_second, columns(d_fed, 0, 1))
    for n in range(len(record)):
        for j in range(0, record.shape[2], LANES):
            r, fed_back, d_second = load(record, n, 1, j), load(fed, n, 0, j), load(d_fed, n, 0, j)
            d_r = load(deltas, n, 2, j) * load(record, n, 3, j) if after else d_second * fed_back
            store(deltas, n, 1, j, d_r * r * (1 - r))
            store(d_fed, n, 0, j, d_second if after else d_second * r)
            store(fed, n, 1, j, fed_back if after else r * fed_back)
            add(d_bias, 0, 0, j, load(deltas, n, 0, j))
            add(d_bias, 0, 1, j, load(deltas, n, 1, j))
            add(d_bias, 0, 2, j, load(deltas, n, 3, j))
