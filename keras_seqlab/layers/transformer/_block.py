"""What the encoder's and the decoder's blocks share."""

import dataclasses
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
from keras_seqlab.layers.transformer._rotary import USUAL_BASE
from keras_seqlab.layers.transformer.attention import MultiHeadAttention


@dataclasses.dataclass(frozen=True)
class _Form:
    """These are no attributes of the block, where a subclass's own of the same names would change it."""

    gated: bool = False
    rotary: bool = False
    rotary_base: float = USUAL_BASE
    sliding_window: int | None = None
    use_bias: bool = True
    use_attention_norm: bool = True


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
        gated: bool = False,
        rotary: bool = False,
        rotary_base: float = USUAL_BASE,
        sliding_window: int | None = None,
        use_bias: bool = True,
        use_attention_norm: bool = True,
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
        self._form = _Form(bool(gated), rotary, rotary_base, sliding_window, use_bias, use_attention_norm)
        self.supports_masking = True

    def _make_self_attention(self, inputs_shape: Shape) -> None:
        self._width = _checks.sequence_shape(self, inputs_shape)
        if self._width % self.num_heads:
            raise ValueError(
                f"`num_heads` must divide the width of the inputs. Received num_heads={self.num_heads} "
                f"and width {self._width}."
            )
        _limits.check_weights(self, 2 * self._width * (2 * self._width + self.intermediate_dim))
        by_position = config_of(self._form, "rotary", "rotary_base", "sliding_window")
        self.self_attention = self._attention("self_attention", inputs_shape, inputs_shape, **by_position)
        self.self_attention_norm = (
            self._norm("self_attention_norm") if self._form.use_attention_norm else None
        )

    def _make_feed_forward(self) -> None:
        width, inner = self._width, self.intermediate_dim
        self.intermediate_dense = self._dense(
            "intermediate_dense", width, inner, _export.activation(self.activation)
        )
        if self._form.gated:
            self.gated_dense = self._dense("gated_dense", width, inner)
        self.output_dense = self._dense("output_dense", inner, width)
        self.feedforward_norm = self._norm("feedforward_norm")
        self._residual_dropout = Dropout(self.dropout, dtype=self.dtype_policy, name="dropout")

    def _feed_forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Its results at padded steps mean nothing."""

        def network(steps: Tensor) -> Tensor:
            hidden = project(self, self.intermediate_dense, steps)
            if self._form.gated:
                hidden = hidden * project(self, self.gated_dense, steps)
            return project(self, self.output_dense, hidden)

        maps = [self.intermediate_dense, self.output_dense, *([self.gated_dense] if self._form.gated else [])]
        if mask is not None and all(_parts.maps_each_step(self, dense, x) for dense in maps):
            return _backend.at_real_steps(network, x, mask)
        return network(x)

    def _before(self, norm: keras.Layer | None, x: Tensor) -> Tensor:
        return run(self, norm, x) if self.normalize_first and norm is not None else x

    def _after(self, norm: keras.Layer | None, x: Tensor, update: Tensor, training: bool) -> Tensor:
        x = x + run(self, self._residual_dropout, update, training=training)
        return x if self.normalize_first or norm is None else run(self, norm, x)

    def _attention(
        self, name: str, query_shape: Shape, value_shape: Shape, **options: Any
    ) -> MultiHeadAttention:
        attention = MultiHeadAttention(
            self.num_heads,
            self._width // self.num_heads,
            dropout=self.attention_dropout,
            use_bias=self._form.use_bias,
            kernel_initializer=clone(self.kernel_initializer),
            bias_initializer=clone(self.bias_initializer),
            dtype=self.dtype_policy,
            trainable=self.trainable,
            name=name,
            **options,
        )
        attention.build(query_shape, value_shape)
        return attention

    def _dense(self, name: str, input_dim: int, units: int, activation: Any = None) -> keras.Layer:
        bias = {"use_bias": self._form.use_bias, "bias_initializer": clone(self.bias_initializer)}
        return _parts.dense(self, name, input_dim, units, activation=activation, **bias)

    def _norm(self, name: str) -> keras.Layer:
        return _parts.norm(self, name, self._width, self._form.use_bias)

    def get_config(self) -> Config:
        sizes = ("intermediate_dim", "num_heads", "dropout", "attention_dropout", "layer_norm_epsilon")
        others = ("activation", "normalize_first", "kernel_initializer", "bias_initializer")
        form = {name: value for name, value in vars(self._form).items() if value != getattr(_Form, name)}
        return super().get_config() | _settings.record(self) | config_of(self, *sizes, *others) | form
