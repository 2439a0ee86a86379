"""Transformer blocks."""

from typing import Any

import keras
from keras import activations, initializers

from keras_seqlab import _checks, _masks
from keras_seqlab._config import clone, register
from keras_seqlab._types import Config, Nested, Shape, Tensor
from keras_seqlab.layers.transformer._parts import at_once
from keras_seqlab.layers.transformer.attention import MultiHeadAttention


@register
class TransformerEncoder(keras.Layer):
    """One encoder block: self-attention, then a feed-forward network, each wrapped as

        x = LN(x + dropout(sublayer(x)))        or, with `normalize_first`,
        x = x + dropout(sublayer(LN(x)))

    Inputs and outputs are (batch, time, features), and padded steps output zeros.

    Args:
        intermediate_dim: The inner width of the feed-forward network.
        num_heads: The number of attention heads. It must divide the inputs' width.
        dropout: The share of each sublayer's output to drop in training.
        attention_dropout: The share of attention weights to drop. By default, `dropout`.
        activation: The feed-forward network's activation.
        layer_norm_epsilon: Added to each variance.
        normalize_first: Use the pre-norm form. A stack of such blocks needs a layer norm at its end.
        kernel_initializer, bias_initializer: For every linear map.

    Call arguments:
        inputs: (batch, time, features).
        mask: (batch, time), true at real steps. By default, the mask that comes with `inputs`.
        attention_mask, use_causal_mask, return_attention_scores: As in `MultiHeadAttention`.
        output_positions: (batch, positions), indices into the time axis. Only these steps are computed and
            returned, and they are the queries of `attention_mask`. It saves time in a model's last block.

    Example:
        >>> tuple(ksl.layers.TransformerEncoder(64, 4)(np.ones((2, 5, 16))).shape)
        (2, 5, 16)
    """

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
        super().__init__(**kwargs)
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

    def build(self, inputs_shape: Shape) -> None:
        self._width = _checks.sequence_shape(self, inputs_shape)
        if self._width % self.num_heads:
            raise ValueError(
                f"`num_heads` must divide the width of the inputs. Received num_heads={self.num_heads} "
                f"and width {self._width}."
            )
        self.self_attention = self._attention("self_attention", inputs_shape, inputs_shape)
        self.self_attention_norm = self._norm("self_attention_norm")
        self.intermediate_dense = self._dense(
            "intermediate_dense", self._width, self.intermediate_dim, self.activation
        )
        self.output_dense = self._dense("output_dense", self.intermediate_dim, self._width)
        self.feedforward_norm = self._norm("feedforward_norm")
        self.residual_dropout = keras.layers.Dropout(self.dropout, dtype=self.dtype_policy, name="dropout")

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        output_positions: Tensor | None = None,
        training: bool = False,
        inputs_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        _checks.sequence_shape(self, inputs.shape, self._width)
        mask = _masks.resolve(inputs, mask, inputs_mask)
        x = _masks.zero_padding(inputs, mask)

        y = memory = self._before(self.self_attention_norm, x)
        query_mask, outside = mask, None
        if output_positions is not None:
            if use_causal_mask:
                raise ValueError("With `output_positions`, give the causal mask as `attention_mask`.")
            steps, outside = _masks.check_steps(inputs, output_positions, "output_positions")
            x, y = _masks.gather_steps(x, steps), _masks.gather_steps(y, steps)
            query_mask = None if mask is None else _masks.gather_steps(mask, steps)

        y = self.self_attention(
            y,
            memory,
            query_mask=query_mask,
            value_mask=mask,
            attention_mask=attention_mask,
            use_causal_mask=use_causal_mask,
            return_attention_scores=return_attention_scores,
            training=training,
        )
        y, scores = y if return_attention_scores else (y, None)
        x = self._after(self.self_attention_norm, x, y, training)

        y = at_once(self._feed_forward, self._before(self.feedforward_norm, x))
        x = _masks.zero_padding(self._after(self.feedforward_norm, x, y, training), query_mask)
        x = _masks.attach(x if outside is None else _checks.nan_where(outside, x), query_mask)
        return (x, scores) if return_attention_scores else x

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.output_dense(self.intermediate_dense(x))

    def _before(self, norm: keras.Layer, x: Tensor) -> Tensor:
        return norm(x) if self.normalize_first else x

    def _after(self, norm: keras.Layer, x: Tensor, update: Tensor, training: bool) -> Tensor:
        x = x + self.residual_dropout(update, training=training)
        return x if self.normalize_first else norm(x)

    def _shared_options(self, name: str) -> Config:
        return {
            "kernel_initializer": clone(self.kernel_initializer),
            "bias_initializer": clone(self.bias_initializer),
            "dtype": self.dtype_policy,
            "trainable": self.trainable,
            "name": name,
        }

    def _attention(self, name: str, query_shape: Shape, value_shape: Shape) -> MultiHeadAttention:
        head_dim = self._width // self.num_heads
        attention = MultiHeadAttention(
            self.num_heads, head_dim, dropout=self.attention_dropout, **self._shared_options(name)
        )
        attention.build(query_shape, value_shape)
        return attention

    def _dense(self, name: str, input_dim: int, units: int, activation: Any = None) -> keras.Layer:
        dense = keras.layers.Dense(units, activation=activation, **self._shared_options(name))
        dense.build((None, None, input_dim))
        return dense

    def _norm(self, name: str) -> keras.Layer:
        norm = keras.layers.LayerNormalization(
            epsilon=self.layer_norm_epsilon, dtype=self.dtype_policy, trainable=self.trainable, name=name
        )
        norm.build((None, None, self._width))
        return norm

    def compute_output_shape(self, inputs_shape: Shape, output_positions_shape: Shape | None = None) -> Shape:
        return (*(output_positions_shape or inputs_shape)[:2], inputs_shape[-1])

    def compute_output_spec(
        self,
        inputs: Tensor,
        *args: Any,
        return_attention_scores: bool = False,
        output_positions: Tensor | None = None,
        **kwargs: Any,
    ) -> Nested:
        shape = self.compute_output_shape(inputs.shape, getattr(output_positions, "shape", None))
        return self.self_attention.compute_output_spec(
            keras.KerasTensor(shape), inputs, return_attention_scores=return_attention_scores
        )

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "intermediate_dim": self.intermediate_dim,
            "num_heads": self.num_heads,
            "dropout": self.dropout,
            "attention_dropout": self.attention_dropout,
            "activation": activations.serialize(self.activation),
            "layer_norm_epsilon": self.layer_norm_epsilon,
            "normalize_first": self.normalize_first,
            "kernel_initializer": initializers.serialize(self.kernel_initializer),
            "bias_initializer": initializers.serialize(self.bias_initializer),
        }
