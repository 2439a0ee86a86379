"""Gaussian noise on another layer's weights, in training."""

import copy
import numbers
import operator
from typing import Any, Self

import keras
from keras import ops, tree

from keras_seqlab import _backend
from keras_seqlab._config import register
from keras_seqlab._types import Config, Nested, Shape, Tensor
from keras_seqlab.layers import _remat, _settings
from keras_seqlab.layers._overlay import Overlay


def _of_the_layer(name: str) -> property:
    return property(operator.attrgetter(f"layer.{name}"), doc=f"The wrapped layer's `{name}`.")


@register
class WeightNoise(keras.Layer):
    """Trains a layer at noisy weights (Graves 2012): `y = layer(x; θ + ε)`, with `ε ~ N(0, stddev²)`.

    Each training call draws `ε` once for the whole batch and all its time steps. Every trainable weight gets
    noise, including the biases, and frozen weights get none. The gradient at the noisy weights updates the
    clean `θ`, which is what regularizers, inference and saved files see. Weights can grow until a fixed noise
    hardly matters, so add weight decay (`keras.optimizers.AdamW`) if the model still overfits.

    The weights, the outputs and their masks are the wrapped layer's, and call arguments such as
    `initial_state` and `context` are passed on. `set_weights` therefore works between a model with noise and
    one without, so you can train without noise first and add it in a second phase.

    Args:
        layer: Any layer or model. `WeightNoise(BRNN(layer))` and `BRNN(WeightNoise(layer))` train alike.
        stddev: The standard deviation of the noise. 0 turns it off.
        seed: Seeds the noise.

    Example:
        >>> layer = ksl.layers.WeightNoise(ksl.layers.BRNN(ksl.layers.PeepholeLSTM(8)))
        >>> tuple(layer(np.ones((2, 5, 3)), training=True).shape)
        (2, 16)
    """

    # What a bidirectional wrapper asks of a recurrent layer.
    go_backwards = _of_the_layer("go_backwards")
    return_sequences = _of_the_layer("return_sequences")
    return_state = _of_the_layer("return_state")
    stateful = _of_the_layer("stateful")
    state_size = _of_the_layer("state_size")
    reset_state = _of_the_layer("reset_state")
    reset_states = _of_the_layer("reset_states")
    states = _of_the_layer("states")
    trace = _of_the_layer("trace")

    rematerialized_call = _remat.rematerialized_call

    def __init__(
        self, layer: keras.Layer, *, stddev: float = 0.075, seed: int | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"`layer` must be a layer, such as `ksl.layers.LSTM(64)`. Received: {layer!r}")
        if not isinstance(stddev, float | numbers.Real) or not 0 <= float(stddev) < float("inf"):
            raise ValueError(f"`stddev` must be a number of at least 0. Received: stddev={stddev!r}")
        super().__init__(**{"dtype": layer.dtype_policy, "autocast": False} | kwargs)
        self.layer = layer
        if not self.trainable:  # Keras does not pass the constructor's argument on
            layer.trainable = False
        self.stddev = float(stddev)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def __call__(self, *args: Any, **kwargs: Any) -> Nested:
        if not self.layer.built:
            # The noise needs the weights, and only a call tells a layer with several inputs all their shapes.
            symbolic_args, symbolic_kwargs = tree.map_structure(_symbolic, (args, kwargs))
            with keras.name_scope(self.name):
                self._delegate(self.layer, *symbolic_args, **symbolic_kwargs)
        # Keras refuses tensors beside plain values in `**kwargs`, so the plain ones travel apart.
        for name in sorted(kwargs.keys() - {"mask", "training", "options"}):
            if not any(map(_is_array, tree.flatten(kwargs[name]))):
                kwargs["options"] = {**kwargs.get("options", {}), name: kwargs.pop(name)}
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Shape) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)

    def call(
        self,
        inputs: Nested,
        *args: Any,
        mask: Nested = None,
        training: bool = False,
        options: Config | None = None,
        **kwargs: Any,
    ) -> Nested:
        kwargs |= {"mask": mask, "training": training, "options": options}
        if not training or not self.stddev:
            return self._delegate(self.layer, inputs, *args, **kwargs)
        with Overlay((weight, self._noisy(weight)) for weight in self.layer.trainable_weights) as overlay:
            outputs = self._delegate(self.layer, inputs, *args, **kwargs)
        overlay.pass_on(self)
        return outputs

    def _noisy(self, weight: keras.Variable) -> Tensor:
        shape, seed = tuple(weight.shape), _backend.replayable_seed(self)
        noise = keras.random.normal(shape, stddev=self.stddev, dtype=weight.dtype, seed=seed)
        return ops.add(weight, noise)

    def _delegate(self, method: Any, *args: Any, options: Config | None = None, **kwargs: Any) -> Nested:
        for name in ("mask", "training"):
            if kwargs.get(name) is None or name not in self.layer.call_signature_parameters:
                kwargs.pop(name, None)
        return method(*args, **kwargs, **options or {})

    @property
    def compute_dtype(self) -> str:
        # The noise joins the weights at their full precision. The wrapped layer does its own casting.
        return self.variable_dtype

    @property
    def supports_masking(self) -> bool:
        return self.layer.supports_masking

    @supports_masking.setter
    def supports_masking(self, value: bool) -> None:
        self.layer.supports_masking = value

    def compute_mask(self, inputs: Nested, previous_mask: Nested) -> Nested:
        return self.layer.compute_mask(inputs, previous_mask)

    def compute_output_shape(self, *shapes: Shape) -> Nested:
        return self.layer.compute_output_shape(*shapes)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Nested:
        return self._delegate(self.layer.compute_output_spec, *args, **kwargs)

    def get_config(self) -> Config:
        layer = keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": layer, "stddev": self.stddev, "seed": self.seed}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config = copy.deepcopy(config)
        if "go_backwards" in config:  # how a bidirectional wrapper asks for its second direction
            inner = config["layer"]["config"]
            inner |= {"go_backwards": config.pop("go_backwards"), "name": f"{inner['name']}_backward"}
        return _settings.wrapper_from(cls, config, "layer")


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _symbolic(value: Any) -> Any:
    return keras.KerasTensor(tuple(value.shape), value.dtype) if _is_array(value) else value
