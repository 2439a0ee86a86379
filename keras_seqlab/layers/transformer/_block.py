"""What the encoder's and the decoder's blocks share."""

from typing import Any

import keras
from keras import activations, initializers

from keras_seqlab import _backend, _checks, _export, _limits
from keras_seqlab._config import clone, config_of
from keras_seqlab._types import Config, Shape, Tensor
from keras_seqlab.layers import _remat, _settings
from keras_seqlab.layers.transformer import _parts
from keras_seqlab.layers.transformer._dropout import Dropout
from keras_seqlab.layers.transformer._parts import project, run
from keras_seqlab.layers.transformer.attention import MultiHeadAttention


class Block(keras.Layer):
    """The options, the sublayers, and the norm before or after each."""

    rematerialized_call = _remat.rematerialized_call

    def __init__(
        self,
        intermediate_dim: int,
        num_heads: int,
        *,
        dropout: float = 0.0,
        attention_dropout: float | None = None,
        activation: Any = "relu",
        layer_norm_epsilon: float = 1e-5,
        normalize_first: bool = False,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        **kwargs: Any,
    ) -> None:
        settings = kwargs.pop("settings", None)
        super().__init__(**kwargs)
        self._settings = settings
        self.intermediate_dim = _checks.count("intermediate_dim", intermediate_dim)
        self.num_heads = _checks.count("num_heads", num_heads)
        self.dropout = _checks.rate("dropout", dropout)
        self.attention_dropout = _checks.rate(
            "attention_dropout", dropout if attention_dropout is None else attention_dropout
        )
        self.activation = activations.get(activation)
        self.layer_norm_epsilon = _checks.positive("layer_norm_epsilon", layer_norm_epsilon)
        self.normalize_first = normalize_first
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.supports_masking = True

    def _make_self_attention(self, inputs_shape: Shape) -> None:
        self._width = _checks.sequence_shape(self, inputs_shape)
        if self._width % self.num_heads:
            raise ValueError(
                f"`num_heads` must divide the width of the inputs. Received num_heads={self.num_heads} "
                f"and width {self._width}."
            )
        _limits.check_weights(self, 2 * self._width * (2 * self._width + self.intermediate_dim))
        self.self_attention = self._attention("self_attention", inputs_shape, inputs_shape)
        self.self_attention_norm = _parts.norm(self, "self_attention_norm", self._width)

    def _make_feed_forward(self) -> None:
        self.intermediate_dense = self._dense(
            "intermediate_dense", self._width, self.intermediate_dim, _export.activation(self.activation)
        )
        self.output_dense = self._dense("output_dense", self.intermediate_dim, self._width)
        self.feedforward_norm = _parts.norm(self, "feedforward_norm", self._width)
        self._residual_dropout = Dropout(self.dropout, dtype=self.dtype_policy, name="dropout")

    def _feed_forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Its results at padded steps mean nothing."""
        first, second = self.intermediate_dense, self.output_dense

        def network(steps: Tensor) -> Tensor:
            return project(self, second, project(self, first, steps))

        if mask is not None and all(_parts.maps_each_step(self, dense, x) for dense in (first, second)):
            return _backend.at_real_steps(network, x, mask)
        return network(x)

    def _before(self, norm: keras.Layer, x: Tensor) -> Tensor:
        return run(self, norm, x) if self.normalize_first else x

    def _after(self, norm: keras.Layer, x: Tensor, update: Tensor, training: bool) -> Tensor:
        x = x + run(self, self._residual_dropout, update, training=training)
        return x if self.normalize_first else run(self, norm, x)

    def _attention(self, name: str, query_shape: Shape, value_shape: Shape) -> MultiHeadAttention:
        attention = MultiHeadAttention(
            self.num_heads,
            self._width // self.num_heads,
            dropout=self.attention_dropout,
            kernel_initializer=clone(self.kernel_initializer),
            bias_initializer=clone(self.bias_initializer),
            dtype=self.dtype_policy,
            trainable=self.trainable,
            name=name,
        )
        attention.build(query_shape, value_shape)
        return attention

    def _dense(self, name: str, input_dim: int, units: int, activation: Any = None) -> keras.Layer:
        bias = clone(self.bias_initializer)
        return _parts.dense(self, name, input_dim, units, activation=activation, bias_initializer=bias)

    def get_config(self) -> Config:
        sizes = ("intermediate_dim", "num_heads", "dropout", "attention_dropout", "layer_norm_epsilon")
        others = ("activation", "normalize_first", "kernel_initializer", "bias_initializer")
        return super().get_config() | _settings.record(self) | config_of(self, *sizes, *others)
