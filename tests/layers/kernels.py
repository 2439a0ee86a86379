"""Random layers and batches, on which the compiled kernels are compared with the plain loop."""

from functools import partial

import numpy as np
from keras import ops

from keras_seqlab import layers
from tests.helpers import normal, randomize

CELLS = {
    "simple": layers.SimpleRNN,
    "lstm": layers.LSTM,
    "peephole": layers.PeepholeLSTM,
    "one_peephole": partial(layers.LSTM, peepholes="output"),
    "coupled": partial(layers.CoupledLSTM, peepholes=True),
    "gru": layers.GRU,
    "gru_reset_before": partial(layers.GRU, reset_after=False),
}


def built(layer, features=4, scale=0.4):
    layer.build((None, None, features))
    randomize(layer, scale)
    return layer


def score(outputs):
    """A number that depends on every entry of every output."""
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    return sum(ops.sum(ops.sin(ops.add(output, normal(*output.shape)))) for output in outputs)


def paths(model):
    return set(layers.paths_taken(model).values())


def random_case(seed):
    """A function that makes a layer, and its sequences and mask, in sizes around the kernels' edges."""
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    cell, units, features = (
        CELLS[list(CELLS)[seed % len(CELLS)]],
        choose(1, 5, 16, 17, 67),
        choose(1, 7, 33, 70),
    )
    batch, time = choose((1, 1), (1, 9), (3, 5), (7, 21), (70, 3), (135, 2))
    flags = ("return_sequences", "return_state", "use_bias", "learn_initial_state")
    options = {flag: choose(True, True, False) for flag in flags}
    options |= {"dropout": choose(0, 0.3), "recurrent_dropout": choose(0, 0.3), "seed": seed}
    merge = choose("forward", "backward", "concat", "concat", "sum", None)

    def make():
        layer = cell(units, go_backwards=merge == "backward", **options)
        layer = layer if merge in ("forward", "backward") else layers.BRNN(layer, merge)
        return built(layer, features, scale=1 / np.sqrt(features + units))

    x, mask = normal(batch, time, features, seed=seed), rng.random((batch, time)) < choose(0.3, 0.8, 1)
    return (make, x, None) if seed % 4 == 0 else (make, np.where(mask[..., None], x, np.float32("nan")), mask)
