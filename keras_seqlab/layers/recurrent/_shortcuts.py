"""A layer's tensors on their way to a kernel that takes whole sequences, and back.

They go by name: `x`, any `mask`, and for each direction its weights, its states and any `input_scale` and
`recurrent_scale`, as in `0/kernel`. Back come the final states under the same names, and `y`, with all the
directions side by side, if the layers return sequences.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_seqlab import _backend, _masks
from keras_seqlab._backend._buffers import spare_memory
from keras_seqlab._types import Named, Tensor
from keras_seqlab.layers.recurrent import _loops
from keras_seqlab.layers.recurrent._loops import Batch, State
from keras_seqlab.layers.recurrent.cell import Cell

_PEEPHOLES = ("input_peephole", "forget_peephole", "output_peephole")
_WEIGHTS = ("kernel", "bias", "recurrent_bias", "gate_kernel", "candidate_kernel", *_PEEPHOLES)


def run(
    kernel: Callable[[Sequence[Any], Named], Named], layers: Sequence[Any], batches: Sequence[Batch]
) -> tuple[list[State], list[Tensor]]:
    inputs, mask = _named(layers, batches), batches[0].mask
    definition = functools.partial(in_turn, _looped, layers)
    outputs = _backend.with_higher_derivatives(kernel(layers, inputs), definition, inputs)
    states = [
        tuple(outputs[f"{direction}/{spec.name}"] for spec in layer._state_specs)
        for direction, layer in enumerate(layers)
    ]
    if layers[0].return_sequences:
        return states, [outputs["y"]]
    if mask is None:
        return states, [ops.copy(hidden) for hidden, *_ in states]
    return states, [_masks.zero_padding(hidden, ops.any(mask, axis=1)) for hidden, *_ in states]


def in_turn(one: Callable[[Any, Batch], tuple[State, Tensor]], layers: Sequence[Any], inputs: Named) -> Named:
    """The named outputs, from a function that takes one direction."""
    outputs: Named = {}
    sequences = []
    for direction, layer in enumerate(layers):
        prefix, names = f"{direction}/", [spec.name for spec in layer._state_specs]
        own = {name.removeprefix(prefix): x for name, x in inputs.items() if name.startswith(prefix)}
        state, scale = tuple(map(own.pop, names)), own.pop("input_scale", None)
        cell = Cell(own, False, own.pop("recurrent_scale", None))
        state, y = one(layer, Batch(inputs["x"], inputs.get("mask"), state, cell, scale))
        outputs |= {prefix + name: part for name, part in zip(names, state, strict=True)}
        sequences.append(y)
    return outputs | ({"y": ops.concatenate(sequences, axis=-1)} if layers[0].return_sequences else {})


def host_obstacle(layer: Any) -> str | None:
    if layer.compute_dtype != "float32":
        return f"it computes in {layer.compute_dtype}, and the CPU kernels in float32"
    return _without_numba()


def on_the_host(layers: Sequence[Any], inputs: Named) -> Named:
    from keras_seqlab.layers.recurrent.kernels import batch  # importing Numba takes a while

    first, backwards = layers[0], tuple(bool(layer.go_backwards) for layer in layers)
    vars(first)["_spare_memory"] = spare_memory()
    routine = batch.routine(first._kernel_name(), first.units, backwards, first.return_sequences)
    return _backend.call_host(routine, inputs)


@functools.cache
def _without_numba() -> str | None:
    try:
        from keras_seqlab.layers.recurrent.kernels import machine_code
    except Exception as error:  # another package may have brought a Numba that is old or broken
        return f"Numba does not import ({error}): install the extra `keras-seqlab[fast]`"
    return machine_code.obstacle()


def _named(layers: Sequence[Any], batches: Sequence[Batch]) -> Named:
    # The backward pass reads `x`, which on PyTorch a residual `x += layer(x)` would have changed by then.
    inputs = {"x": ops.copy(batches[0].sequences), "mask": batches[0].mask}
    for direction, (layer, batch) in enumerate(zip(layers, batches, strict=True)):
        weights = batch.cell.weights
        own = {name: weights.get(name) for name in _WEIGHTS}
        own["recurrent_kernel"] = None if "gate_kernel" in weights else weights["recurrent_kernel"]
        own |= {spec.name: part for spec, part in zip(layer._state_specs, batch.state, strict=True)}
        own |= {"input_scale": batch.input_scale, "recurrent_scale": batch.cell._dropout_scale}
        inputs |= {f"{direction}/{name}": tensor for name, tensor in own.items()}
    return {name: tensor for name, tensor in inputs.items() if tensor is not None}


def _looped(layer: Any, batch: Batch) -> tuple[State, Tensor]:
    run = batch.time_major()
    state, outputs = _loops.plain(layer, run)
    return state, _loops.batch_major(outputs, run.mask)
