"""In an export, LSTMs, GRUs and plain networks become ONNX's own operators wherever those are exact.

The operators take lengths and no mask. So each sequence's real steps are gathered to the front, and the
outputs, which are zeros after those, are put back in their places.
"""

from collections.abc import Sequence
from typing import Any

from keras import activations, ops

from keras_seqlab import _backend, _masks
from keras_seqlab._types import Named, Tensor
from keras_seqlab.layers.recurrent._loops import Batch, State

_OPERATORS = {
    "lstm": "LSTM",
    "coupled_lstm": "LSTM",
    "gru_reset_after": "GRU",
    "gru_reset_before": "GRU",
    "simple": "RNN",
}
# Each one's name in ONNX, and any alpha and beta.
_ACTIVATIONS: dict[Any, tuple[str, list[float], list[float]]] = {
    activations.tanh: ("Tanh", [], []),
    activations.sigmoid: ("Sigmoid", [], []),
    activations.relu: ("Relu", [], []),
    activations.leaky_relu: ("LeakyRelu", [0.2], []),
    activations.elu: ("Elu", [1.0], []),
    activations.softsign: ("Softsign", [], []),
    activations.hard_sigmoid: ("HardSigmoid", [1 / 6], [0.5]),
    activations.linear: ("Affine", [1.0], [0.0]),
}
_SYMMETRIC = (activations.sigmoid, activations.hard_sigmoid)  # 1 - σ(a) = σ(-a)


def fits(layer: Any, kernel: str | None, batch: Batch) -> bool:
    """`kernel` names the layer's equations, whatever its activations."""
    return (
        kernel in _OPERATORS
        and layer.compute_dtype == "float32"
        and all(function in _ACTIVATIONS for function in _activations(layer, str(kernel)))
        and (kernel != "coupled_lstm" or layer.recurrent_activation in _SYMMETRIC)
        and not batch.cell.training
        and batch.cell._context is None
    )


def run(layers: Sequence[Any], kernel: str, batches: Sequence[Batch]) -> tuple[list[State], list[Tensor]]:
    """What `paths.run` gives, for one layer, or for a forward and a backward one."""
    first, (x, mask), kind = layers[0], (batches[0].sequences, batches[0].mask), _OPERATORS[kernel]
    lengths = order = None
    if mask is not None:
        real = ops.cast(mask, "int32")
        lengths, order = ops.sum(real, axis=1), _ranking(real, largest=True)
        x = _gathered(x, order)

    each = [_weights(layer, kind, batch.cell.weights) for layer, batch in zip(layers, batches, strict=True)]
    kernels, recurrent_kernels, biases, *peepholes = map(ops.stack, zip(*each, strict=True))
    has_peepholes = any(name.endswith("_peephole") for batch in batches for name in batch.cell.weights)
    starts = [ops.stack(parts) for parts in zip(*(batch.state for batch in batches), strict=True)]
    shape = (len(layers), x.shape[0], first.units)
    y, *ends = _backend.onnx_operator(
        kind,
        [
            ops.swapaxes(x, 0, 1),
            kernels,
            recurrent_kernels,
            biases,
            lengths,
            *starts,
            *peepholes * has_peepholes,
        ],
        [((x.shape[1], *shape), "float32"), *[(shape, "float32")] * len(starts)],
        **_attributes(layers, kernel),
    )

    states = [tuple(end[direction] for end in ends) for direction in range(len(layers))]
    if first.return_sequences:
        y = ops.reshape(ops.transpose(y, (2, 0, 1, 3)), (*ops.shape(x)[:2], len(layers) * first.units))
        outputs = [y if order is None else _gathered(y, _ranking(order, largest=False))]
    else:
        outputs = [
            _masks.zero_padding(state[0], None if lengths is None else lengths > 0) for state in states
        ]
    if lengths is not None:  # the operators give an empty sequence zeros, and not its initial state
        states = [
            tuple(_masks.select(lengths > 0, *pair) for pair in zip(state, batch.state, strict=True))
            for state, batch in zip(states, batches, strict=True)
        ]
    return states, outputs


# `tf2onnx` makes dozens of nodes of `argsort` and `take`, which a single sequence would feel.


def _ranking(values: Tensor, largest: bool) -> Tensor:
    """The steps in the order of their (batch, time) values. Equal ones keep their order."""
    count, shape = ops.cast(ops.stack([ops.shape(values)[1]]), "int64"), tuple(values.shape)
    outputs = [(shape, values.dtype), (shape, "int64")]
    return _backend.onnx_operator("TopK", [values, count], outputs, largest=int(largest))[1]


def _gathered(sequences: Tensor, steps: Tensor) -> Tensor:
    inputs, outputs = [sequences, ops.expand_dims(steps, -1)], [(tuple(sequences.shape), "float32")]
    return _backend.onnx_operator("GatherND", inputs, outputs, batch_dims=1)[0]


def _activations(layer: Any, kernel: str) -> list[Any]:
    gate, candidate = layer.recurrent_activation, layer.activation
    return {"LSTM": [gate, candidate, candidate], "GRU": [gate, candidate], "RNN": [candidate]}[
        _OPERATORS[kernel]
    ]


def _attributes(layers: Sequence[Any], kernel: str) -> dict[str, Any]:
    direction = "bidirectional" if len(layers) == 2 else "reverse" if layers[0].go_backwards else "forward"
    functions = [_ACTIVATIONS[function] for layer in layers for function in _activations(layer, kernel)]
    attributes = {
        "hidden_size": layers[0].units,
        "direction": direction,
        "activations": [name for name, _, _ in functions],
        "activation_alpha": [value for _, alpha, _ in functions for value in alpha],
        "activation_beta": [value for _, _, beta in functions for value in beta],
        "linear_before_reset": int(kernel == "gru_reset_after"),
    }
    return {name: value for name, value in attributes.items() if value}


def _weights(layer: Any, kind: str, weights: Named) -> list[Tensor]:
    """One direction's W, R and B, and an LSTM's P."""
    zeros = ops.zeros(weights["kernel"].shape[1:])
    biases = (weights.get("bias", zeros), weights.get("recurrent_bias", zeros))
    parts, peepholes = [weights["kernel"], weights["recurrent_kernel"], *biases], []
    if kind == "LSTM":
        # A coupled cell gets an input gate of its own, since few runtimes have the attribute `input_forget`.
        blocks = (ops.split(layer._with_input_gate(part), 4, axis=-1) for part in parts)
        parts = [ops.concatenate([i, o, f, g], axis=-1) for i, f, g, o in blocks]
        p_i, p_o, p_f = (
            weights.get(f"{gate}_peephole", ops.zeros((layer.units,)))
            for gate in ("input", "output", "forget")
        )
        peepholes = [ops.concatenate([p_i if "input" in layer._BLOCKS else -p_f, p_o, p_f])]
    return [ops.transpose(parts[0]), ops.transpose(parts[1]), ops.concatenate(parts[2:]), *peepholes]
