"""The cells: identities between them, their traces, zoneout and dropout."""

from functools import partial

import numpy as np
import pytest
from keras import ops

from keras_seqlab.layers import (
    BRNN,
    GRU,
    LSTM,
    ClockworkRNN,
    CoupledLSTM,
    DepthGatedLSTM,
    GridLSTM,
    PeepholeLSTM,
    SimpleRNN,
)
from tests.docs import MinimalGatedUnit
from tests.helpers import MASK, array, assert_close, gradients, masked, normal, randomize, with_filler

X = normal(5, 5, 4)


def built(cell, weights=None, **options):
    layer = cell(3, return_sequences=True, **options)
    layer.build(X.shape)
    if weights is None:
        return layer, randomize(layer)
    layer.set_weights(weights)
    return layer, weights


def test_zero_peepholes_give_the_lstm():
    plain, weights = built(LSTM)
    assert_close(built(PeepholeLSTM, [*weights, np.zeros((3, 3))])[0](X), plain(X))


def test_diagonal_matrices_give_the_diagonal_form():
    diagonal, (*weights, peepholes) = built(PeepholeLSTM)
    full, _ = built(PeepholeLSTM, [*weights, peepholes[:, None] * np.eye(3)], peephole_mode="full")
    assert_close(full(X), diagonal(X))


def test_a_coupled_cell_equals_its_expanded_lstm():
    coupled, (*weights, peepholes) = built(CoupledLSTM, peepholes=True)
    expanded = [np.concatenate([-weight[..., :3], weight], axis=-1) for weight in weights]
    plain, _ = built(PeepholeLSTM, [*expanded, np.vstack([-peepholes[:1], peepholes])])
    assert_close(coupled(X), plain(X))
    shared, apart = (gradients(lambda x, f=f: ops.sum(f(x)), f, X)[1] for f in (coupled, plain))
    assert_close(shared[:, :3], apart[:, 3:6] - apart[:, :3])


def test_a_clockwork_with_one_period_is_the_simple_rnn():
    simple, weights = built(SimpleRNN)
    assert_close(built(ClockworkRNN, weights, periods=[1])[0](X), simple(X))


def test_a_depth_gated_stack_with_shut_gates_is_a_stack_of_lstms():
    _, (*lower, kernel, recurrent, bias, peepholes) = built(DepthGatedLSTM)
    bias[12:] = -50
    stack, _ = built(DepthGatedLSTM, [*lower, kernel, recurrent, bias, peepholes])
    upper = LSTM(3, return_sequences=True)
    upper.build((5, 5, 3))
    upper.set_weights([kernel[:, :12], recurrent, bias[:12]])
    assert_close(stack(X), upper(built(LSTM, lower)[0](X)))


def test_a_tied_grid_is_an_untied_one_with_equal_levels():
    tied, weights = built(GridLSTM, tied=True)
    assert_close(built(GridLSTM, weights + weights[2:])[0](X), tied(X))


def test_slow_modules_feed_fast_ones_and_not_the_reverse():
    layer, _ = built(ClockworkRNN, periods=(1, 2, 4))
    # Row 0 starts at zero, and row k with module k - 1 nudged.
    start = [np.eye(5, 3, -1), np.zeros(5, "int32")]
    outputs = array(layer(np.zeros_like(X), initial_state=start))[:, 0]
    assert_close(outputs[1:4] != outputs[0], np.tri(3))


def test_the_clock_counts_real_steps_beyond_256_in_bfloat16():
    layer = ClockworkRNN(2, periods=(1, 2), return_state=True, dtype="mixed_bfloat16")
    assert_close(layer(np.ones((1, 260, 1)), mask=np.arange(260)[None] > 0)[2], [259])


def traced(layer):
    """The trace of a padded batch at its real steps, and each entry at the real step before."""
    x = masked(with_filler(X, MASK), MASK)
    trace = {name: array(values) for name, values in layer.trace(x).items()}
    assert_close(trace["output"], layer(x))
    assert not any(values[~MASK].any() for values in trace.values())
    now = {name: values[MASK] for name, values in trace.items()}
    before = {name: np.roll(values, 1, axis=0) for name, values in now.items()}
    for values in before.values():
        values[MASK.cumsum(axis=1)[MASK] == 1] = 0
    return now, before


def test_the_lstm_trace_satisfies_its_equations():
    now, before = traced(built(PeepholeLSTM)[0])
    assert {values.shape[1:] for values in now.values()} == {(3,)}
    assert_close(now["cell"], now["forget_gate"] * before["cell"] + now["input_gate"] * now["candidate"])
    assert_close(now["hidden"], now["output_gate"] * np.tanh(now["cell"]))


@pytest.mark.parametrize(
    ("cell", "share_of_new"),
    [
        (GRU, lambda now: 1 - now["update_gate"]),
        (MinimalGatedUnit, lambda now: now["forget_gate"]),
        (partial(ClockworkRNN, periods=(1, 2, 3)), lambda now: (now["clock"][:, None] - 1) % [1, 2, 3] == 0),
    ],
    ids=["gru", "documented", "clockwork"],
)
def test_traces_mix_the_old_state_and_the_candidate(cell, share_of_new):
    now, before = traced(built(cell)[0])
    share = share_of_new(now)
    assert_close(now["hidden"], (1 - share) * before["hidden"] + share * now["candidate"])


def test_the_depth_gated_trace_satisfies_its_equations():
    now, before = traced(built(DepthGatedLSTM)[0])
    kept = now["forget_gate_1"] * before["cell"][:, 1] + now["depth_gate_1"] * now["cell"][:, 0]
    assert_close(now["cell"][:, 1], kept + now["input_gate_1"] * now["candidate_1"])


def test_the_grid_trace_satisfies_its_equations():
    now, before = traced(built(GridLSTM, tied=True)[0])
    written = now["time_input_gate_1"] * now["time_candidate_1"]
    assert_close(now["cell"][:, 1], now["time_forget_gate_1"] * before["cell"][:, 1] + written)


def test_both_directions_are_traced_in_the_order_of_the_input():
    layer, x = BRNN(GRU(3, return_sequences=True)), masked(X, MASK)
    output, trace = layer(x), layer.trace(x)
    assert_close(ops.concatenate([trace["forward"]["output"], trace["backward"]["output"]], -1), output)


def test_a_trace_leaves_a_stateful_layer_where_it_was():
    layer, _ = built(GRU, stateful=True)
    layer(X)
    assert_close(layer.trace(X)["output"], layer(X))


@pytest.mark.parametrize("state", ["hidden", "cell"])
def test_zoneout_keeps_units_at_random_in_training(state):
    zoned, plain = (LSTM(100, return_state=True, **{f"{state}_zoneout": rate}) for rate in (0.3, 0))
    zoned.build(X.shape), plain.build(X.shape)
    plain.set_weights(randomize(zoned, scale=0.1))
    index, start = ["hidden", "cell"].index(state), [normal(5, 100, seed=1), normal(5, 100, seed=2)]

    def final(layer, steps):
        return array(layer(X[:, :steps], initial_state=start, training=True)[1 + index])

    after_one = final(zoned, 1)
    kept = after_one == start[index]
    assert abs(kept.mean() - 0.3) < 0.06
    assert_close(after_one[~kept], final(plain, 1)[~kept])
    assert abs((final(zoned, 2) == start[index]).mean() - 0.3**2) < 0.04  # drawn anew at each step


@pytest.mark.parametrize(
    "cell",
    [
        SimpleRNN,
        GRU,
        partial(GRU, reset_after=False),
        partial(ClockworkRNN, periods=(1, 2, 3)),
        DepthGatedLSTM,
        partial(GridLSTM, depth_priority=False),
    ],
    ids=["simple", "gru", "gru_reset_before", "clockwork", "depth_gated", "grid"],
)
def test_recurrent_dropout_cuts_the_recurrent_kernels_and_nothing_else(cell):
    layer, weights = built(cell, recurrent_dropout=1 - 1e-6)
    dropped = layer(X, training=True)
    layer.set_weights([w * ("recurrent" not in v.name) for w, v in zip(weights, layer.weights, strict=True)])
    assert_close(dropped, layer(X))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ClockworkRNN(10), r"10 units.*4 periods \(1, 2, 4, 8\).*units=12"),
        (lambda: ClockworkRNN(4, periods=(2, 1)), r"increasing.*\(2, 1\)"),
        (lambda: ClockworkRNN(4, periods=()), r"increasing.*\(\)"),
        (lambda: ClockworkRNN(4, periods=2), "increasing.*periods=2"),
        (lambda: ClockworkRNN(4, periods=(0, 1)), "periods=0"),
        (lambda: ClockworkRNN(4)(X, initial_state=np.ones((5, 4))), r"'clock': \(5,\).*\[\(5, 4\)\]"),
        (lambda: GridLSTM(2, depth=0), "depth=0"),
        (lambda: DepthGatedLSTM(2, depth=1.5), "depth=1.5"),
        (lambda: GridLSTM(3)(X, initial_state=[np.ones((5, 3))] * 2), r"\(5, 2, 3\).*\(5, 3\)"),
        (lambda: LSTM(2, peepholes=True, peephole_mode="dense"), "'full'.*'dense'"),
        (lambda: LSTM(2, cell_clip=-1), "cell_clip=-1"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()
