"""Takes some sequences of a batch through all their steps in one direction, on one thread.

The real steps are listed step by step, longest sequence first. Padding then costs nothing wherever it
stands, and the sequences that a step still has are next to each other. Work that needs no state is done for
a chunk of steps at once, while it is in the cache.

The arguments are float32 and contiguous, and `width` is the units filled up to a multiple of LANES:

    rows            the sequences' places in the batch, longest first
    x, d_x          (batch, time, features)
    y, d_y          (batch, time, directions, units), or empty
    kernel          (features, blocks, width)
    recurrent       (width, blocks, width)
    bias, extra     (1, blocks, width) and (1, 3, width)
    input_scale     (rows, 1, features), for dropout
    fed_scale       (rows, 1, width), for recurrent dropout
    state, d_state  (rows, states, width), updated in place
    records         (real steps, blocks of deltas + states, width), or empty if no backward pass follows
"""

import numpy as np
from numpy import ndarray

from keras_seqlab.layers.recurrent.kernels.cells import SIZES, step, step_back
from keras_seqlab.layers.recurrent.kernels.products import (
    add_product,
    columns,
    empty,
    pack,
    packed,
    packed_transpose,
    room_to_pack,
    zeros,
)
from keras_seqlab.layers.recurrent.kernels.vectors import LANES, add, flushed, inlined, load, routine, store

_BAND = 66  # sequences that go through their steps together
_CHUNK = 132  # real steps at most, so that a chunk fits the second-level cache
_VANISHED = 1e-30  # smaller gradients would soon be subnormal, which many CPUs compute very slowly


def forward(
    cell: int,
    backwards: bool,
    direction: int,
    rows: ndarray,
    mask: ndarray,
    x: ndarray,
    kernel: ndarray,
    recurrent: ndarray,
    bias: ndarray,
    extra: ndarray,
    input_scale: ndarray,
    fed_scale: ndarray,
    state: ndarray,
    y: ndarray,
    records: ndarray,
) -> None:
    (features, blocks, width), (first_blocks, gates, states) = kernel.shape, SIZES[cell]
    places, starts, chunks = _schedule(mask, rows, backwards)
    inward = packed(kernel, 0, blocks)
    first, second = packed(recurrent, 0, first_blocks), packed(recurrent, first_blocks, blocks)
    room = min(len(places), _CHUNK)
    inputs, fed = zeros(room, 1, features), zeros(min(len(rows), _BAND), 2, width)
    scratch = empty(0 if len(records) else room, gates + states, width)

    for chunk in range(len(chunks) - 1):
        begin, end = starts[chunks[chunk]], starts[chunks[chunk + 1]]
        kept = records[begin:end] if len(records) else scratch[: end - begin]
        _gather(x, input_scale, places[begin:end], inputs)
        for n in range(end - begin):
            for block in range(blocks):
                for j in range(0, width, LANES):
                    store(kept, n, block, j, load(bias, 0, block, j))
        add_product(columns(inputs[: end - begin], 0, 1), inward, columns(kept, 0, blocks))

        for t in range(chunks[chunk], chunks[chunk + 1]):
            count, rank = starts[t + 1] - starts[t], places[starts[t], 0]
            record, now = kept[starts[t] - begin : starts[t + 1] - begin], state[rank : rank + count]
            for n in range(count):
                for j in range(0, width, LANES):
                    store(fed, n, 0, j, load(now, n, 0, j) * load(fed_scale, rank + n, 0, j))
                    for part in range(states):
                        store(record, n, gates + part, j, load(now, n, part, j))
            add_product(columns(fed[:count], 0, 1), first, columns(record, 0, first_blocks))
            step(cell, record, now, extra, fed[:count], second)
            for n in range(count if len(y) else 0):
                _, row, time = places[starts[t] + n]
                _copy(now[n, 0], y[row, time, direction])

    for row in rows[: len(rows) if len(y) else 0]:
        for time in range(mask.shape[1]):
            if not mask[row, time]:
                y[row, time, direction] = 0


def backward(
    cell: int,
    backwards: bool,
    direction: int,
    rows: ndarray,
    mask: ndarray,
    x: ndarray,
    kernel: ndarray,
    recurrent: ndarray,
    extra: ndarray,
    input_scale: ndarray,
    fed_scale: ndarray,
    records: ndarray,
    d_y: ndarray,
    d_state: ndarray,
    d_x: ndarray,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The gradients of `kernel`, `recurrent`, `bias` and `extra`. It fills `d_x` unless that is empty."""
    (features, blocks, width), (first_blocks, gates, states) = kernel.shape, SIZES[cell]
    places, starts, chunks = _schedule(mask, rows, backwards)
    outward = packed_transpose(kernel[: features if len(d_x) else 0], 0, blocks)
    first = packed_transpose(recurrent, 0, first_blocks)
    second = packed_transpose(recurrent, first_blocks, blocks)
    room, filled = min(len(places), _CHUNK), (features + LANES - 1) // LANES * LANES
    # These two are read down their columns. Rows a power of two apart would crowd a few sets of the cache.
    inputs, fed = zeros(room, 1, filled | LANES), zeros(room, 2, width + LANES)
    deltas, panels = zeros(room, gates, width), room_to_pack(room, blocks * width)
    d_inputs, d_fed = zeros(room, 1, filled), zeros(min(len(rows), _BAND), 1, width)
    d_kernel, d_recurrent = zeros(features, blocks, width), zeros(width, blocks, width)
    d_bias, d_extra, chunk_sums = zeros(1, blocks, width), zeros(1, 3, width), zeros(1, 3, width)

    for chunk in range(len(chunks) - 2, -1, -1):
        begin, end = starts[chunks[chunk]], starts[chunks[chunk + 1]]
        for t in range(chunks[chunk + 1] - 1, chunks[chunk] - 1, -1):
            count, rank, here = starts[t + 1] - starts[t], places[starts[t], 0], starts[t] - begin
            record, d_now = records[starts[t] : starts[t + 1]], d_state[rank : rank + count]
            fed_now, deltas_now = fed[here : here + count], deltas[here : here + count]
            for n in range(count):
                if len(d_y):
                    _, row, time = places[starts[t] + n]
                    _add(d_y[row, time, direction], d_now[n, 0])
                for j in range(0, width, LANES):
                    store(fed_now, n, 0, j, load(record, n, gates, j) * load(fed_scale, rank + n, 0, j))
            d_fed[:count] = 0
            step_back(cell, record, extra, fed_now, second, d_now, deltas_now, chunk_sums, d_fed[:count])
            add_product(columns(deltas_now, 0, first_blocks), first, columns(d_fed[:count], 0, 1))
            for n in range(count):
                for j in range(0, width, LANES):
                    add(d_now, n, 0, j, load(d_fed, n, 0, j) * load(fed_scale, rank + n, 0, j))
                    for part in range(states):
                        store(d_now, n, part, j, flushed(load(d_now, n, part, j), _VANISHED))

        done, size = deltas[: end - begin], end - begin
        _gather(x, input_scale, places[begin:end], inputs)
        pack(done, 0, blocks, panels)
        add_product(inputs[:size, 0, :features].T, panels, columns(d_kernel, 0, blocks))
        add_product(fed[:size, 0, :width].T, panels, columns(d_recurrent, 0, first_blocks))
        if first_blocks < blocks:
            pack(done, blocks, gates, panels)
            add_product(fed[:size, 1, :width].T, panels, columns(d_recurrent, first_blocks, blocks))
        _add_rows(done, d_bias)
        _add_rows(chunk_sums, d_extra)  # summing by chunks loses less to rounding
        chunk_sums[:] = 0
        if len(d_x):
            d_inputs[:size] = 0
            add_product(columns(done, 0, blocks), outward, columns(d_inputs[:size], 0, 1))
            for n in range(size):
                rank, row, time = places[begin + n]
                _scale(d_inputs[n, 0], input_scale[rank, 0], d_x[row, time])

    for row in rows[: len(rows) if len(d_x) else 0]:
        for time in range(mask.shape[1]):
            if not mask[row, time]:
                d_x[row, time] = 0
    return d_kernel, d_recurrent, d_bias, d_extra


@routine
def _schedule(mask: ndarray, rows: ndarray, backwards: bool) -> tuple[ndarray, ndarray, ndarray]:
    """Each real step's rank in `rows`, row and time; where each step starts; and each chunk's first step."""
    time = mask.shape[1]
    most = (len(rows) + _BAND - 1) // _BAND * time + 1
    places, read = np.zeros((len(rows) * time, 3), np.intp), np.zeros(len(rows), np.intp)
    starts, chunks = np.zeros(most, np.intp), np.zeros(most, np.intp)
    count = steps = chunk = 0
    for band in range(0, len(rows), _BAND):
        for _ in range(time):
            for rank in range(band, min(band + _BAND, len(rows))):
                while read[rank] < time:
                    at = time - 1 - read[rank] if backwards else read[rank]
                    read[rank] += 1
                    if mask[rows[rank], at]:
                        places[count, 0], places[count, 1], places[count, 2] = rank, rows[rank], at
                        count += 1
                        break
            if count == starts[steps]:
                break
            if chunk == 0 or count - starts[chunks[chunk - 1]] > _CHUNK:
                chunks[chunk] = steps
                chunk += 1
            steps += 1
            starts[steps] = count
    chunks[chunk] = steps
    return places[:count], starts[: steps + 1], chunks[: chunk + 1]


@routine
def _gather(x: ndarray, input_scale: ndarray, places: ndarray, inputs: ndarray) -> None:
    for n in range(len(places)):
        rank, row, time = places[n]
        _scale(x[row, time], input_scale[rank, 0], inputs[n, 0])


@routine
def _add_rows(array: ndarray, total: ndarray) -> None:
    for block in range(total.shape[1]):
        for j in range(0, total.shape[2], LANES):
            found = load(array, 0, block, j)
            for n in range(1, len(array)):
                found = found + load(array, n, block, j)
            add(total, 0, block, j, found)


# Between the caller's arrays and the filled-up ones. Numba's own slice assignment is many times slower.


@inlined
def _copy(source: ndarray, target: ndarray) -> None:
    for j in range(len(target)):
        target[j] = source[j]


@inlined
def _add(source: ndarray, target: ndarray) -> None:
    for j in range(len(source)):
        target[j] += source[j]


@inlined
def _scale(source: ndarray, factors: ndarray, target: ndarray) -> None:
    for j in range(len(factors)):
        target[j] = source[j] * factors[j]
