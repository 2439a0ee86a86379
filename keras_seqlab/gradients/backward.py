"""Backpropagation through time: the weights' gradients, and the errors that they are made of."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_seqlab._types import Nested, Tensor
from keras_seqlab.gradients import _forward
from keras_seqlab.gradients._objective import Batch, Objective, value_and_gradient
from keras_seqlab.gradients._taps import ACTIVATED, Taps
from keras_seqlab.layers import BRNN, Recurrent, WeightNoise

Path = tuple[str, ...]


def bptt(
    model: keras.Model, x: Nested, y: Nested = None, *, loss: Any = None, sample_weight: Nested = None
) -> list[np.ndarray]:
    """Computes the gradient of the loss on one batch, by backpropagation through time (BPTT).

    This is the gradient that `fit` follows, so it includes masks, sample weights, regularizers, `add_loss`
    and the model's own `compute_loss`. However, the model runs as it does in `evaluate`, without dropout or
    noise and with the moving statistics of `BatchNormalization`. The model is not changed.

    Args:
        model: Any Keras model.
        x, y, sample_weight: One batch, nested as for `fit`.
        loss: Any loss that `compile` accepts. The default is the compiled loss with its `loss_weights`.

    Returns:
        One array for each of `model.trainable_weights`.

    Example:
        >>> model = keras.Sequential([ksl.layers.SimpleRNN(4)])
        >>> gradient = ksl.gradients.bptt(model, np.ones((2, 5, 3)), np.ones((2, 4)), loss="mse")
        >>> [part.shape for part in gradient]
        [(3, 4), (4, 4), (4,)]
    """
    objective = Objective(model, loss)
    batch = objective.batch(x, y, sample_weight)
    return _forward.arrays(objective.value_and_gradient(objective.weights(), batch)[1])


def deltas(
    model: keras.Model, x: Nested, y: Nested = None, *, loss: Any = None, sample_weight: Nested = None
) -> dict[str, Any]:
    """Computes `δ = ∂L/∂a` for every layer or gate that outputs `f(a)` for a weighted input `a = x W + b`.

    Backpropagation computes each layer's delta from that of the layer above, and the gradients from the
    deltas:

        δ = f'(a) * (δ_above W_aboveᵀ)        ∇W = Σ xᵀ δ        ∇b = Σ δ

    The sums run over the batch and the time steps. The weighted input of a gate includes its recurrent and
    peephole terms. The arguments are those of `bptt`.

    Returns:
        A dictionary by layer name, nested as the layers are.

            - A dense, convolutional or embedding layer has an array shaped like its output. So has a
              `TimeDistributed` around a dense or convolutional layer.
            - A subclass of `Recurrent` has a dictionary of its gates, named as in its `trace`. Each is
              (batch, time, units), and zero at padding.
            - A `BRNN` has two of those, "forward" and "backward", both in the input's time order.
            - A layer that is called several times has a list, in the order of the calls.
            - Other layers have no entry, including normalization layers and Keras's own recurrent layers.

    Example:
        >>> model = keras.Sequential([ksl.layers.GRU(4, name="gru")])
        >>> errors = ksl.gradients.deltas(model, np.ones((2, 5, 3)), np.ones((2, 4)), loss="mse")
        >>> list(errors["gru"]), errors["gru"]["reset_gate"].shape
        (['update_gate', 'reset_gate', 'candidate'], (2, 5, 4))
    """
    objective = Objective(model, loss)
    batch = objective.batch(x, y, sample_weight)
    places: dict[int, tuple[Path, keras.Layer, keras.Layer]] = {}
    for path, layer, owner in _inside(model, ()):
        places.setdefault(id(layer), (path, layer, owner))
    layers = [layer for _, layer, _ in places.values()]
    survey = Taps(layers)

    def errors(weights: list[Tensor], fixed: list[Tensor], batch: Batch) -> dict[int, Nested]:
        def value(nudges: dict[int, Nested]) -> Tensor:
            with Taps(layers, nudges).installed():
                outputs = objective.outputs(weights, fixed, batch)
            return objective.score(weights, fixed, batch, *outputs)

        survey.calls.clear()  # TensorFlow may trace twice
        with survey.installed():
            objective.outputs(weights, fixed, batch)
        if not survey.calls:
            raise ValueError(
                f"'{model.name}' has no layer with a weighted input, so it has no deltas. Use dense, "
                "convolutional or embedding layers, or the recurrent layers of `ksl.layers`."
            )
        return value_and_gradient(value, {place: call.zeros for place, call in enumerate(survey.calls)})[1]

    found = _forward.arrays(_forward.compiled(errors)(*objective.forward.values(), batch))
    by_path: dict[Path, list[Nested]] = {}
    for place, (layer, zeros, _) in enumerate(survey.calls):
        path, _, owner = places[id(layer)]
        error = found[place]
        if isinstance(layer, Recurrent):
            error = {gate: error[gate].swapaxes(0, 1) for gate in zeros}
        elif len(error) == 1 and error.ndim > 2 and type(owner).__module__.startswith("keras_seqlab."):
            error = error.reshape(batch.rows, -1, *error.shape[2:])  # `at_once` has joined the sequences
        by_path.setdefault(path, []).append(error)

    nested: dict[str, Any] = {}
    for path, calls in by_path.items():
        parent = nested
        for name in path[:-1]:
            parent = parent.setdefault(name, {})
        parent[path[-1]] = calls[0] if len(calls) == 1 else calls
    return nested


def _inside(owner: keras.Layer, path: Path) -> Iterator[tuple[Path, keras.Layer, keras.Layer]]:
    """Every layer that has a weighted input, with the names that lead to it and the layer that owns it."""
    named = {layer.name: layer for layer in _forward.layers_in(owner, recursive=False)}
    if isinstance(owner, BRNN):
        named = {"forward": owner.forward_layer, "backward": owner.backward_layer}
    for name, layer in named.items():
        while isinstance(layer, WeightNoise):
            layer = layer.layer
        if isinstance(layer, keras.layers.TimeDistributed):
            if isinstance(layer.layer, ACTIVATED):
                yield (*path, name), layer, owner
        elif isinstance(layer, (*ACTIVATED, keras.layers.Embedding, Recurrent)):
            yield (*path, name), layer, owner
        elif not isinstance(layer, keras.layers.RNN):  # its cell runs inside a loop that is not ours
            yield from _inside(layer, (*path, name))
