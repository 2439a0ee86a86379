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


def bidirectional(cell, weights, xs):
    """The forward and the backward outputs, both in the input's order."""
    half = len(weights) // 2
    return cell(weights[:half], xs)[0], cell(weights[half:], xs[::-1])[0][::-1]
