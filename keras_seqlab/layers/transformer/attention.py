"""Multi-head attention."""

import functools
import math
from typing import Any

import keras
from keras import constraints, initializers, ops, regularizers

from keras_seqlab import _checks, _masks
from keras_seqlab._config import clone, register
from keras_seqlab._types import Config, Nested, Shape, Tensor
from keras_seqlab.layers.transformer._parts import at_once

# Finite, so that a query with no key has a finite softmax, which is then discarded.
_HIDDEN_SCORE = -1e30


@register
class MultiHeadAttention(keras.Layer):
    """Attention in several heads: `softmax(Q Kᵀ / √key_dim) V` in each, joined by a linear map.

    The arguments, call and weights are those of `keras.layers.MultiHeadAttention`, for rank-3 inputs.
    All masks apply together. A query that may see no key has zero weights and a zero context, a padded
    query outputs zeros, and what padding holds never reaches an output or a gradient.

    Args:
        num_heads: The number of heads.
        key_dim, value_dim: The width of each head's queries and keys, and of its values (by default, the
            same).
        dropout: The share of attention weights to drop in training.
        output_shape: The output's width. By default, the query's.
        use_bias, kernel_*, bias_*: For the four linear maps: query, key, value and output.
        seed: Seeds the dropout.

    Call arguments:
        query: (batch, queries, features).
        value, key: (batch, keys, features). Without `key`, `value` serves as both.
        query_mask, value_mask, key_mask: (batch, time), true at real steps. By default, the masks that
            come with the inputs.
        attention_mask: True where a query may see a key: (queries, keys), (batch, queries, keys) or
            (batch, heads, queries, keys). Any axis may have size 1.
        use_causal_mask: Query `t` sees the keys up to index `t` only.
        return_attention_scores: Also return the weights before dropout, (batch, heads, queries, keys).

    Example:
        >>> x = np.ones((2, 5, 16))
        >>> tuple(ksl.layers.MultiHeadAttention(4, 8)(x, x, use_causal_mask=True).shape)
        (2, 5, 16)
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        *,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Shape | None = None,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(output_shape, tuple | list) and len(output_shape) == 1:
            (output_shape,) = output_shape
        self.num_heads = _checks.count("num_heads", num_heads)
        self.key_dim = _checks.count("key_dim", key_dim)
        self.value_dim = self.key_dim if value_dim is None else _checks.count("value_dim", value_dim)
        self.dropout = _checks.rate("dropout", dropout)
        self.use_bias = use_bias
        self.output_dim = None if output_shape is None else _checks.count("output_shape", output_shape)
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.bias_constraint = constraints.get(bias_constraint)
        self.seed = seed
        self.supports_masking = True

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        shapes = {"query": query_shape, "key": key_shape or value_shape, "value": value_shape}
        self._widths = {
            name: _checks.sequence_shape(self, shape, name=f"`{name}`") for name, shape in shapes.items()
        }
        heads = self.num_heads
        self.query_dense = self._dense("query", "btd,dhk->bthk", query_shape[2:], (heads, self.key_dim))
        self.key_dense = self._dense("key", "btd,dhk->bthk", shapes["key"][2:], (heads, self.key_dim))
        self.value_dense = self._dense("value", "btd,dhk->bthk", value_shape[2:], (heads, self.value_dim))
        self.weights_dropout = keras.layers.Dropout(
            self.dropout, seed=self.seed, dtype=self.dtype_policy, name="dropout"
        )
        width = self.output_dim or query_shape[-1]
        self.output_dense = self._dense(
            "attention_output", "bthk,hkd->btd", (heads, self.value_dim), (width,)
        )

    def _dense(self, name: str, equation: str, input_axes: Shape, output_axes: Shape) -> keras.Layer:
        dense = keras.layers.EinsumDense(
            equation,
            output_shape=(None, *output_axes),
            bias_axes=equation[-len(output_axes) :] if self.use_bias else None,
            kernel_initializer=clone(self.kernel_initializer),
            bias_initializer=clone(self.bias_initializer),
            kernel_regularizer=self.kernel_regularizer,
            bias_regularizer=self.bias_regularizer,
            kernel_constraint=self.kernel_constraint,
            bias_constraint=self.bias_constraint,
            dtype=self.dtype_policy,
            trainable=self.trainable,
            name=name,
        )
        dense.build((None, None, *input_axes))
        return dense

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool = False,
        use_causal_mask: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        self._check_inputs(query, value if key is None else key, value)
        query_mask = _masks.resolve(query, query_mask, name="query_mask")
        real_keys = _all_of(
            _masks.resolve(value, value_mask, name="value_mask"),
            _masks.resolve(value, key_mask, name="key_mask"),
        )
        allowed = _all_of(
            None if real_keys is None else real_keys[:, None, None, :],
            None if attention_mask is None else self._four_axes(attention_mask, query, value),
            _causal_mask(query, value) if use_causal_mask else None,
        )
        asking = query_mask
        if attention_mask is not None:
            # An explicit mask may be the only sign of padding.
            asking = _all_of(query_mask, ops.any(allowed, axis=(1, 3)))
            real_keys = ops.any(allowed, axis=(1, 2))

        value = _masks.zero_padding(value, real_keys)
        key = value if key is None else _masks.zero_padding(key, real_keys)
        queries = at_once(self.query_dense, _masks.zero_padding(query, asking))
        keys, values = at_once(self.key_dense, key), at_once(self.value_dense, value)
        context, weights = self._attend(queries, keys, values, allowed, training)
        output = _masks.attach(
            _masks.zero_padding(at_once(self.output_dense, context), query_mask), query_mask
        )
        if not return_attention_scores:
            return output
        allowed = _all_of(allowed, None if query_mask is None else query_mask[:, None, :, None])
        return output, _masks.zero_padding(weights, allowed)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, training: bool
    ) -> tuple[Tensor, Tensor]:
        """The context, (batch, queries, heads, value_dim), and the weights."""
        precise = keras.backend.result_type(self.compute_dtype, "float32")
        scores = ops.cast(ops.einsum("bqhd,bkhd->bhqk", queries / math.sqrt(self.key_dim), keys), precise)
        if allowed is not None:
            scores = scores + ops.cast(ops.logical_not(allowed), precise) * _HIDDEN_SCORE
        weights = ops.cast(ops.softmax(scores, axis=-1), self.compute_dtype)
        context = ops.einsum("bhqk,bkhd->bqhd", self.weights_dropout(weights, training=training), values)
        if allowed is not None:
            context = _masks.zero_padding(context, ops.swapaxes(ops.any(allowed, axis=-1), 1, 2))
        return context, weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        for name, tensor in {"query": query, "key": key, "value": value}.items():
            _checks.sequence_shape(self, tensor.shape, self._widths[name], name=f"`{name}`")
        if not _checks.shapes_agree(tuple(key.shape[:2]), tuple(value.shape[:2])):
            raise ValueError(
                f"`key` and `value` need the same batch and time axes. Received shapes {tuple(key.shape)} "
                f"and {tuple(value.shape)}."
            )

    def _four_axes(self, attention_mask: Tensor, query: Tensor, value: Tensor) -> Tensor:
        mask = _masks.as_booleans(attention_mask, "attention_mask")
        mask = {2: lambda: mask[None, None], 3: lambda: mask[:, None]}.get(len(mask.shape), lambda: mask)()
        full = (query.shape[0], self.num_heads, query.shape[1], value.shape[1])
        if not _checks.shapes_agree(tuple(None if size == 1 else size for size in mask.shape), full):
            raise ValueError(
                "`attention_mask` must be (queries, keys), (batch, queries, keys) or (batch, heads, queries, "
                f"keys), where the four sizes are {full}. Received shape {tuple(attention_mask.shape)}. "
                "Pass a padding mask as `value_mask`."
            )
        return mask

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:2], self.output_dim or query_shape[-1])

    def compute_output_spec(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        *,
        return_attention_scores: bool = False,
        **kwargs: Any,
    ) -> Nested:
        self._check_inputs(query, value if key is None else key, value)
        output = keras.KerasTensor(self.compute_output_shape(query.shape, value.shape), self.compute_dtype)
        scores_shape = (query.shape[0], self.num_heads, query.shape[1], value.shape[1])
        return (
            (output, keras.KerasTensor(scores_shape, self.compute_dtype))
            if return_attention_scores
            else output
        )

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "num_heads": self.num_heads,
            "key_dim": self.key_dim,
            "value_dim": self.value_dim,
            "dropout": self.dropout,
            "use_bias": self.use_bias,
            "output_shape": self.output_dim,
            "kernel_initializer": initializers.serialize(self.kernel_initializer),
            "bias_initializer": initializers.serialize(self.bias_initializer),
            "kernel_regularizer": regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": regularizers.serialize(self.bias_regularizer),
            "kernel_constraint": constraints.serialize(self.kernel_constraint),
            "bias_constraint": constraints.serialize(self.bias_constraint),
            "seed": self.seed,
        }


def _all_of(*masks: Tensor | None) -> Tensor | None:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(ops.logical_and, present) if present else None


def _causal_mask(query: Tensor, value: Tensor) -> Tensor:
    return (_masks.positions(query, None)[:, :, None] >= _masks.positions(value, None))[None]
