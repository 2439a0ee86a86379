"""The recurrent equations in NumPy float64, for one unpadded sequence, (time, features).

Each function takes the weights in the layer's order, and returns the outputs and the final states.
"""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def standardize(x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def lstm(
    weights,
    xs,
    *,
    coupled=False,
    peepholes="",
    bias=True,
    layer_norm=False,
    projection=False,
    clip=np.inf,
    zoneout=(0, 0),
    learned=False,
    state=None,
    activation=np.tanh,
):
    """`peepholes` holds some of the letters i, f, o; `zoneout` is the cell's rate, then the output's."""
    weights = list(weights)
    kernel, recurrent = weights.pop(0), weights.pop(0)
    blocks = "fgo" if coupled else "ifgo"
    b = weights.pop(0) if bias else 0
    p = dict(zip(peepholes, weights.pop(0), strict=True)) if peepholes else {}
    if layer_norm:
        input_gain, recurrent_gain, cell_gain, cell_offset = (weights.pop(0) for _ in range(4))
    project = weights.pop(0) if projection else None
    h, c = np.zeros(len(recurrent)), np.zeros(kernel.shape[1] // len(blocks))
    if learned:
        h, c = weights.pop(0), weights.pop(0)
    if state is not None:
        h, c = state
    assert not weights

    def peep(gate, cell):
        if gate not in p:
            return 0
        return p[gate] * cell if p[gate].ndim == 1 else cell @ p[gate]

    outputs = []
    for x in xs:
        if layer_norm:
            total = (
                standardize(x @ kernel, 1e-5) * input_gain
                + standardize(h @ recurrent, 1e-5) * recurrent_gain
                + b
            )
        else:
            total = x @ kernel + h @ recurrent + b
        a = dict(zip(blocks, total.reshape(len(blocks), -1), strict=True))
        f = sigmoid(a["f"] + peep("f", c))
        i = 1 - f if coupled else sigmoid(a["i"] + peep("i", c))
        new_c = np.clip(f * c + i * activation(a["g"]), -clip, clip)
        o = sigmoid(a["o"] + peep("o", new_c))
        new_h = o * activation(standardize(new_c, 1e-5) * cell_gain + cell_offset if layer_norm else new_c)
        if projection:
            new_h = new_h @ project
        c = zoneout[0] * c + (1 - zoneout[0]) * new_c
        h = zoneout[1] * h + (1 - zoneout[1]) * new_h
        outputs.append(h)
    return np.reshape(outputs, (len(xs), len(h))), (h, c)


def lstm_update(total, c):
    """The new `(h, c)` from the pre-activations of i, f, g and o."""
    i, f, g, o = total.reshape(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def simple(weights, xs, *, bias=True, state=None):
    kernel, recurrent, b = weights if bias else (*weights, 0)
    hs = [np.zeros(len(recurrent)) if state is None else state[0]]
    for x in xs:
        hs.append(np.tanh(x @ kernel + hs[-1] @ recurrent + b))
    return np.array(hs)[1:], (hs[-1],)


def gru(weights, xs, *, reset_after=True, bias=True, state=None):
    (w_z, w_r, w_g), (u_z, u_r, u_g) = (np.split(weight, 3, axis=1) for weight in weights[:2])
    b = np.zeros((2, 3, len(u_z)))
    if bias:
        b[: 2 if reset_after else 1] = weights[2].reshape(-1, 3, len(u_z))
    (b_z, b_r, _), b_g, b_u = b.sum(0), b[0, 2], b[1, 2]
    hs = [np.zeros(len(u_z)) if state is None else state[0]]
    for x in xs:
        h = hs[-1]
        z, r = sigmoid(x @ w_z + h @ u_z + b_z), sigmoid(x @ w_r + h @ u_r + b_r)
        g = np.tanh(x @ w_g + b_g + (r * (h @ u_g + b_u) if reset_after else (r * h) @ u_g))
        hs.append(z * h + (1 - z) * g)
    return np.array(hs)[1:], (hs[-1],)


def minimal_gated_unit(weights, xs, *, bias=True, state=None):
    kernel, u_f, u_g, b = weights if bias else (*weights, 0)
    hs = [np.zeros(len(u_f)) if state is None else state[0]]
    for x in xs:
        h, (x_f, x_g) = hs[-1], np.split(x @ kernel + b, 2)
        f = sigmoid(x_f + h @ u_f)
        hs.append((1 - f) * h + f * np.tanh(x_g + (f * h) @ u_g))
    return np.array(hs)[1:], (hs[-1],)


def softmax(scores):
    powers = np.exp(scores - scores.max(initial=-np.inf))
    return powers / powers.sum()


def attentive(weights, xs, *, memory, state=None):
    """`memory` is unpadded too, and may be empty."""
    w, u, r, k, q, v, b = weights
    hs = [np.zeros(len(u)) if state is None else state[0]]
    for x in xs:
        alignment = softmax(np.array([v @ np.tanh(m @ k + hs[-1] @ q) for m in memory]))
        hs.append(np.tanh(x @ w + hs[-1] @ u + alignment @ memory @ r + b))
    return np.array(hs)[1:], (hs[-1],)


def clockwork(weights, xs, *, periods, bias=True, state=None):
    kernel, *blocks, b = weights if bias else (*weights, np.zeros(weights[0].shape[1]))
    h, clock = (np.zeros(len(b)), 0) if state is None else state
    modules = np.split(np.arange(len(b)), len(periods))
    hs = [h]
    for t, x in enumerate(xs, start=int(clock)):
        h = hs[-1].astype("float64")
        for own, period, block in zip(modules, periods, blocks, strict=True):
            if t % period == 0:
                sources = np.hstack([m for m, other in zip(modules, periods, strict=True) if other >= period])
                h[own] = np.tanh(x @ kernel[:, own] + hs[-1][sources] @ block + b[own])
        hs.append(h)
    return np.array(hs)[1:], (hs[-1], np.array(clock + len(xs)))


def depth_gated(weights, xs, *, depth, gate_inputs=False, bias=True, state=None):
    """A whole level at a time, where the layer takes a whole step at a time."""
    weights, n = list(weights), len(weights[1])
    hs, cs = np.zeros((2, depth, n)) if state is None else np.array(state, "float64")
    cells_below = xs @ weights.pop() if gate_inputs else None
    for level in range(depth):
        kernel, recurrent = weights.pop(0), weights.pop(0)
        weighted = xs @ kernel + (weights.pop(0) if bias else 0)
        p, q = (None, None) if cells_below is None else weights.pop(0)
        xs, cells = np.zeros((2, len(xs), n))
        for t, a in enumerate(weighted):
            i, f, g, o = (a[: 4 * n] + hs[level] @ recurrent).reshape(4, n)
            c = sigmoid(f) * cs[level] + sigmoid(i) * np.tanh(g)
            if cells_below is not None:
                c += sigmoid(a[4 * n :] + p * cs[level] + q * cells_below[t]) * cells_below[t]
            hs[level] = xs[t] = sigmoid(o) * np.tanh(c)
            cs[level] = cells[t] = c
        cells_below = cells
    assert not weights
    return xs, (hs, cs)


def grid(weights, xs, *, depth, tied=False, depth_priority=True, bias=True, state=None):
    weights = list(weights)
    h_up, c_up = np.split(xs @ weights.pop(0) + (weights.pop(0) if bias else 0), 2, axis=1)
    hs, cs = np.zeros((2, depth, h_up.shape[1])) if state is None else np.array(state, "float64")

    def transform():
        return np.vstack([weights.pop(0), weights.pop(0)]), weights.pop(0) if bias else 0

    for level in range(depth):
        if level == 0 or not tied:
            (w_time, b_time), (w_depth, b_depth) = transform(), transform()
        for t in range(len(xs)):
            both = np.hstack([h_up[t], hs[level]])
            hs[level], cs[level] = lstm_update(both @ w_time + b_time, cs[level])
            if depth_priority:
                both = np.hstack([h_up[t], hs[level]])
            h_up[t], c_up[t] = lstm_update(both @ w_depth + b_depth, c_up[t])
    assert not weights
    return h_up, (hs, cs)


def subsample(xs, factor, mode):
    """The shortened sequence alone: there are no weights and no states."""
    join = {
        "stack": lambda window: np.pad(window, ((0, factor - len(window)), (0, 0))).ravel(),
        "mean": lambda window: window.mean(0),
        "pick": lambda window: window[0],
    }[mode]
    return np.array([join(xs[start : start + factor]) for start in range(0, len(xs), factor)])


def bidirectional(cell, weights, xs):
    """The forward and the backward outputs, both in the input's order."""
    half = len(weights) // 2
    return cell(weights[:half], xs)[0], cell(weights[half:], xs[::-1])[0][::-1]


def seq2seq(model, source, target):
    """The logits of a `RecurrentSeq2Seq` for unpadded ids, and its attention weights at each step."""
    width, tied, attention = model.hidden_dim, model.tie_embeddings, model.attention
    weights = iter([weight.astype("float64") for weight in model.get_weights()])

    def take(count):
        return [next(weights) for _ in range(count)]

    def norm(x, gain, offset):
        return standardize(x, 1e-5) * gain + offset

    tables = take(1 if tied == "all" else 2)
    x, embedded, starts = tables[0][source] * width**0.5, tables[-1][target] * width**0.5, []
    for _ in range(model.num_layers):
        (forward, ends), (backward, beginnings) = lstm(take(3), x), lstm(take(3), x[::-1])
        starts.append([np.hstack(pair) for pair in zip(ends, beginnings, strict=True)])
        x = x + np.hstack([forward, backward[::-1]])

    reads, alignments = np.zeros((len(target), width if attention else 0)), []
    if attention:
        memory = norm(x, *take(2))
        keys = memory @ next(weights) + (next(weights) if attention == "additive" else 0)
        (kernel, recurrent, bias), scoring = take(3), take(2 * (attention == "additive"))
        (h, c), read, hs = starts[0], np.zeros(width), np.zeros((len(target), width))
        for t, token in enumerate(embedded):
            h, c = lstm_update(token @ kernel + h @ recurrent[:width] + read @ recurrent[width:] + bias, c)
            scores = np.tanh(keys + h @ scoring[0]) @ scoring[1][:, 0] if scoring else keys @ h / width**0.5
            alignments.append(softmax(scores))
            hs[t] = h
            reads[t] = read = alignments[-1] @ memory
    else:
        hs = lstm(take(3), embedded, state=starts[0])[0]
    for start in starts[1:]:
        hs = hs + lstm(take(3), np.hstack([hs, reads]), state=start)[0]

    y = norm(np.tanh(np.hstack([hs, reads, embedded]) @ next(weights) + next(weights)), *take(2))
    logits = y @ tables[-1].T if tied else y @ next(weights) + next(weights)
    assert next(weights, None) is None
    return logits, np.array(alignments)


def same_convolution(weights, xs, stride):
    """Zeros go before and after the steps, the odd one after, until the last window is full."""
    kernel, bias = weights
    starts = range(0, len(xs), stride)
    missing = max(starts[-1] + len(kernel) - len(xs), 0)
    xs = np.pad(xs, [(missing // 2, missing - missing // 2), (0, 0)])
    return np.array([np.tensordot(xs[start : start + len(kernel)], kernel) + bias for start in starts])
