"""Multi-head attention."""

import math
from typing import Any

import keras
from keras import constraints, initializers, ops, regularizers, tree

from keras_seqlab import _backend, _checks, _export, _limits, _masks
from keras_seqlab._config import clone, config_of, register
from keras_seqlab._types import Config, Named, Nested, Shape, Tensor
from keras_seqlab.layers import _precision, _remat, _settings
from keras_seqlab.layers.transformer import _cache, _sight
from keras_seqlab.layers.transformer._cache import Memory
from keras_seqlab.layers.transformer._dropout import Dropout
from keras_seqlab.layers.transformer._parts import project, run
from keras_seqlab.layers.transformer._rotary import USUAL_BASE, rotate
from keras_seqlab.layers.transformer._sight import Sight, Steps
from keras_seqlab.layers.transformer.position import one_for_each_step


@register
class MultiHeadAttention(keras.Layer):
    """Multi-head attention. Each head computes `softmax(Q Kᵀ / √key_dim) V`, and a projection joins them.

    It replaces `keras.layers.MultiHeadAttention` for inputs of rank 3, and has the same arguments and
    weights. If several masks are given, all of them apply. A query that may attend to no key gets zero
    attention weights, so its heads output zeros. A padded query outputs zeros, and the values at padded time
    steps never affect an output or a gradient.

    To decode step by step, call `layer(x, x, cache=cache, cache_index=t, use_causal_mask=True)`, which writes
    `x` into the cache from index `t` on, and returns the output and the new cache. To attend to a fixed
    sequence many times, compute `cache = layer.cache_of(memory)` once and call `layer(x, None, cache=cache)`.

    Args:
        num_heads: The number of heads.
        key_dim: The width of each head's queries and keys.
        value_dim: The width of each head's values. The default is `key_dim`.
        dropout: The fraction of attention weights to drop in training.
        output_shape: The output's width, or its last axes. The default is the query's width.
        attention_axes: None or 1, the time axis. No other axis is supported.
        sliding_window: If set, a query attends only to keys that are fewer than this many positions away.
            Padding does not count as a position.
        flash_attention: It has no effect. PyTorch's fused kernel is used wherever it gives the same result.
        use_bias, kernel_*, bias_*: Options of the query, key, value and output projections.
        activity_regularizer: A regularizer for the output of each projection, at non-padding time steps.
        use_gate: Whether to multiply each head's output by `σ(gate(query))`. `gate` is a fifth projection.
        seed: The random seed of the dropout.
        rotary, rotary_base: Whether to use the rotary positions of Su et al. (2021), and their base. At
            position `t`, channels `k` and `k + key_dim / 2` of a query or key are rotated by the angle `t /
            rotary_base^(2k / key_dim)`.

    Call arguments:
        query: (batch, queries, features).
        value, key: (batch, keys, features). Without `key`, `value` serves as both.
        query_mask, value_mask, key_mask: (batch, time), false at padding. The defaults are the Keras masks of
            the inputs.
        attention_mask: True where a query may attend to a key. Its shape is (queries, keys), (batch, queries,
            keys) or (batch, heads, queries, keys), and any axis may have size 1.
        use_causal_mask: Whether query `t` attends only to the keys up to index `t`.
        return_attention_scores: Whether to also return the attention weights from before dropout, (batch,
            heads, queries, keys).
        cache: Keys and values from `empty_cache`, `cache_of` or an earlier call. It also records which time
            steps were padding. The key axis of `attention_mask` and of the scores then has the cache's
            length. With `value=None`, the cache is only read.
        cache_index: The index in the cache at which the first time step of `value` is written. It is also the
            first query's index for the causal mask.
        attention_bias: A tensor to add to the scores before the softmax, shaped like an `attention_mask`.
        query_positions, key_positions: (batch or 1, time), for `rotary` and `sliding_window`. By default, a
            time step's position is the number of non-padding steps before it, including those in a cache.
            Pass them to number the steps yourself, as for several sequences packed into one.

    Returns:
        The output, (batch, queries, output width). It is followed by the scores if you asked for them, and
            then by the new cache if you passed `cache_index`.

    Example:
        >>> x = np.ones((2, 5, 16))
        >>> tuple(ksl.layers.MultiHeadAttention(4, 8)(x, x, use_causal_mask=True).shape)
        (2, 5, 16)
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Shape | None = None,
        attention_axes: int | Shape | None = None,
        sliding_window: int | None = None,
        flash_attention: bool | None = None,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        use_gate: bool = False,
        seed: int | None = None,
        *,
        rotary: bool = False,
        rotary_base: float = USUAL_BASE,
        **kwargs: Any,
    ) -> None:
        settings = kwargs.pop("settings", None)
        super().__init__(**kwargs)
        self._settings = settings
        if tree.flatten(attention_axes) not in ([None], [1], [-2]):
            raise ValueError(
                "Only the time axis, 1, is supported in `attention_axes`. Reshape the inputs to (batch, "
                "time, features), or use `keras.layers.MultiHeadAttention`. Received: "
                f"attention_axes={attention_axes!r}"
            )
        self.num_heads = _checks.count("num_heads", num_heads)
        self.key_dim = _checks.count("key_dim", key_dim)
        self.value_dim = self.key_dim if value_dim is None else _checks.count("value_dim", value_dim)
        self.dropout = _checks.rate("dropout", dropout)
        self.use_bias = use_bias
        sizes = [] if output_shape is None else tree.flatten(output_shape)
        self._output_axes = tuple(_checks.count("output_shape", size) for size in sizes)
        self.sliding_window = (
            None if sliding_window is None else _checks.count("sliding_window", sliding_window)
        )
        self.use_gate = use_gate
        self._rotary_base = _checks.positive("rotary_base", rotary_base) if rotary else None
        if not rotary and rotary_base != USUAL_BASE:
            raise ValueError("`rotary_base` applies to rotary positions. Pass `rotary=True` too.")
        if rotary and self.key_dim % 2:
            raise ValueError(
                f"`rotary` rotates pairs of channels, so `key_dim` must be even. Received: {key_dim}"
            )
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        # Under its public name, Keras would apply it to the scores and the cache too.
        self._activity_regularizer = regularizers.get(activity_regularizer)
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
        if self.use_gate:
            self.gate_dense = self._dense("gate", "btd,dhk->bthk", query_shape[2:], (heads, self.value_dim))
        self.value_dense = self._dense("value", "btd,dhk->bthk", value_shape[2:], (heads, self.value_dim))
        self._weights_dropout = Dropout(self.dropout, seed=self.seed, dtype=self.dtype_policy, name="dropout")
        axes = self._output_axes or (query_shape[-1],)
        equation = "bthk,hk{0}->bt{0}".format("defgij"[: len(axes)])
        self.output_dense = self._dense("attention_output", equation, (heads, self.value_dim), axes)
        _settings.restore(self)

    def _dense(self, name: str, equation: str, input_axes: Shape, output_axes: Shape) -> keras.Layer:
        _limits.check_weights(self, math.prod((*input_axes, *output_axes)))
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
        value: Tensor | None,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool = False,
        use_causal_mask: bool = False,
        cache: Named | None = None,
        cache_index: Tensor | None = None,
        *,
        attention_bias: Tensor | None = None,
        query_positions: Tensor | None = None,
        key_positions: Tensor | None = None,
    ) -> Nested:
        _export.check(self)
        self._check_inputs(query, value if key is None else key, value, cache, cache_index)
        if value is None and (value_mask is not None or key_mask is not None):
            raise ValueError("A cache holds its own mask. Pass the mask to `cache_of`, and not to this call.")
        query_mask = _masks.resolve(query, query_mask, name="query_mask")
        key_mask = _sight.all_of(
            _masks.resolve(value, value_mask, name="value_mask"),
            _masks.resolve(value, key_mask, name="key_mask"),
        )
        counted = [key_positions] if cache_index is None else [key_positions, query_positions]
        if cache is not None and any(positions is not None for positions in counted):
            raise ValueError(
                "A cache counts the positions of its own steps. Leave out `key_positions`, and when you "
                "write to it `query_positions` too."
            )
        asking = _steps("query_positions", query, query_mask, query_positions)
        offered = _steps("key_positions", value, key_mask, key_positions)
        missed = None
        if cache is not None and cache_index is not None:
            cache_index = cache_index if isinstance(cache_index, int) else ops.cast(cache_index, "int32")
            if self._rotary_base or self.sliding_window:
                asking, offered = (steps.following(cache["mask"], cache_index) for steps in (asking, offered))
            cache, missed = _cache.write(cache, cache_index, self._cache_of(offered, key))
        if cache is not None:
            offered = Steps(cache["mask"], cache["mask"])
        sight = _sight.of(
            asking,
            offered,
            attention_mask,
            num_heads=self.num_heads,
            causal=use_causal_mask,
            window=self.sliding_window,
            first=cache_index,
            among_themselves=_backend.is_same(value, query) and key_mask is query_mask,
        )
        given, query = query, _masks.zero_padding(query, sight.queries)
        if cache is not None:
            memory = _cache.read(cache)
        elif _backend.is_same(value, given) and key is None and sight.keys is sight.queries:
            memory = self._project(query, query, sight.keys, offered)  # its padding is zero already
        else:
            memory = self._project(*_without_filler(value, key, sight.keys), sight.keys, offered)
        queries = self._placed(self._map(self.query_dense, query, sight.real_queries), asking)
        bias = attention_bias
        if bias is not None:
            if not keras.backend.is_float_dtype(bias.dtype):
                raise ValueError(
                    "`attention_bias` is added to the scores, so it must hold floats. Received "
                    f"{bias.dtype}. Pass a mask as `attention_mask`."
                )
            bias = _sight.four_axes("attention_bias", bias, self.num_heads, query, offered.tensor)
        context, scores = self._attend(queries, memory, sight, bias, training, return_attention_scores)
        output = self._join(sight.blank_the_blind(context), query, sight.real_queries)

        output = output if missed is None else _checks.nan_where(missed, output)
        results = [_masks.attach(_masks.zero_padding(output, query_mask), query_mask)]
        results += [scores] if return_attention_scores else []
        results += [] if cache_index is None else [cache]
        return tuple(results) if results[1:] else results[0]

    def _attend(
        self,
        queries: Tensor,
        memory: Memory,
        sight: Sight,
        bias: Tensor | None,
        training: bool,
        with_scores: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Each head's context, (batch, queries, heads, depth), and on request its weights."""
        drops = training and self._weights_dropout.rate  # a kernel's own dropout would ignore the seed
        if bias is None and not (drops or with_scores):
            layout = {"causal": sight.only_causal, "heads_first": memory.axes == "bhkd"}
            context = _backend.fused_attention(queries, memory.keys, memory.values, sight.allowed, **layout)
            if context is not None:
                return context, None
        sight = sight.spelled_out(queries, memory.keys)
        scores = _precision.einsum(
            f"bqhd,{memory.axes}->bhqk", queries / math.sqrt(self.key_dim), memory.keys
        )
        if bias is not None:
            scores = scores + _masks.zero_padding(ops.cast(bias, scores.dtype), sight.pairs())
        weights = ops.cast(ops.softmax(sight.hide(scores), axis=-1), self.compute_dtype)
        dropped = run(self, self._weights_dropout, weights, training=training) if drops else weights
        context = ops.einsum(f"bhqk,{memory.axes}->bqhd", dropped, memory.values)
        return context, _masks.zero_padding(weights, sight.pairs()) if with_scores else None

    def _join(self, context: Tensor, query: Tensor, real: Tensor | None) -> Tensor:
        if self.use_gate:
            context = context * self._map(self.gate_dense, query, real, gate=True)
        return self._map(self.output_dense, context, real)

    def empty_cache(self, batch_size: int, length: int) -> Named:
        """Returns an empty cache with room for `length` time steps of each sequence."""
        self._require_built()
        shape = (batch_size, self.num_heads, length)
        return {
            "keys": ops.zeros((*shape, self.key_dim), self.compute_dtype),
            "values": ops.zeros((*shape, self.value_dim), self.compute_dtype),
            "mask": ops.zeros((batch_size, length), "bool"),
        }

    def cache_of(self, value: Tensor, key: Tensor | None = None, *, mask: Tensor | None = None) -> Named:
        """Returns a cache with the keys and values of a whole sequence, for many calls to read.

        `mask` is (batch, time) and false at padding. The default is the Keras mask of `value`.
        """
        self._require_built()
        value, key = ops.convert_to_tensor(value), None if key is None else ops.convert_to_tensor(key)
        _checks.sequence_shape(self, value.shape, self._widths["value"], name="`value`")
        mask = _masks.resolve(value, _masks.attached_to(value) if mask is None else mask)
        return self._cache_of(Steps(value, mask), key)

    def _cache_of(self, steps: Steps, key: Tensor | None) -> Named:
        value, mask, _ = steps
        keys, values, _ = self._project(*_without_filler(value, key, mask), mask, steps)
        return {
            "keys": ops.swapaxes(keys, 1, 2),
            "values": ops.swapaxes(values, 1, 2),
            "mask": ops.ones(ops.shape(value)[:2], "bool") if mask is None else mask,
        }

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError(f"'{self.name}' has no weights yet. Call or build it before making a cache.")

    def _project(self, value: Tensor, key: Tensor, real: Tensor | None, steps: Steps) -> Memory:
        keys = self._placed(self._map(self.key_dense, key, real), steps)
        return Memory(keys, self._map(self.value_dense, value, real), "bkhd")

    def _placed(self, heads: Tensor, steps: Steps) -> Tensor:
        return rotate(heads, steps.positions(), self._rotary_base) if self._rotary_base else heads

    def _map(self, dense: keras.Layer, sequences: Tensor, mask: Tensor | None, gate: bool = False) -> Tensor:
        mapped = project(self, dense, sequences)
        mapped = ops.sigmoid(mapped) if gate else mapped
        if self._activity_regularizer is not None:
            penalty = self._activity_regularizer(_masks.zero_padding(mapped, mask))
            self.add_loss(penalty / ops.cast(ops.shape(mapped)[0], penalty.dtype))
        return mapped

    def _check_inputs(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Named | None, cache_index: Tensor | None
    ) -> None:
        given = [
            name
            for name, part in [("value", value), ("cache", cache), ("cache_index", cache_index)]
            if part is not None
        ]
        if len(given) not in (1, 3) or given == ["cache_index"]:
            raise ValueError(
                "Pass `value` alone, `cache` alone to read it, or `value`, `cache` and `cache_index` to "
                f"write to it. Received: {given}."
            )
        _checks.sequence_shape(self, query.shape, self._widths["query"], name="`query`")
        if value is None:
            return
        for name, tensor in {"key": key, "value": value}.items():
            _checks.sequence_shape(self, tensor.shape, self._widths[name], name=f"`{name}`")
        if not _checks.shapes_agree(tuple(key.shape[:2]), tuple(value.shape[:2])):
            raise ValueError(
                f"`key` and `value` need the same batch and time axes. Received shapes {tuple(key.shape)} "
                f"and {tuple(value.shape)}."
            )

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape | None, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:2], *(self._output_axes or query_shape[-1:]))

    def compute_output_spec(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        *,
        return_attention_scores: bool = False,
        cache: Named | None = None,
        cache_index: Tensor | None = None,
        **kwargs: Any,
    ) -> Nested:
        self._check_inputs(query, value if key is None else key, value, cache, cache_index)
        results = [keras.KerasTensor(self.compute_output_shape(query.shape, None), self.compute_dtype)]
        if return_attention_scores:
            slots = (value if cache is None else cache["mask"]).shape[1]
            shape = (query.shape[0], self.num_heads, query.shape[1], slots)
            results.append(keras.KerasTensor(shape, self.compute_dtype))
        if cache is not None and cache_index is not None:
            results.append({name: keras.KerasTensor(part.shape, part.dtype) for name, part in cache.items()})
        return tuple(results) if results[1:] else results[0]

    def get_config(self) -> Config:
        axes = self._output_axes
        return {
            **super().get_config(),
            **_settings.record(self),
            **config_of(self, "num_heads", "key_dim", "value_dim", "dropout", "use_bias", "sliding_window"),
            **config_of(self, "seed", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
            **config_of(self, "use_gate", "bias_initializer", "bias_regularizer", "bias_constraint"),
            # Without them, the stock layer can take this config.
            **({"rotary": True, "rotary_base": self._rotary_base} if self._rotary_base else {}),
            "output_shape": [*axes] if len(axes) > 1 else next(iter(axes), None),
            "activity_regularizer": regularizers.serialize(self._activity_regularizer),
        }


def _steps(name: str, sequences: Tensor, mask: Tensor | None, positions: Tensor | None) -> Steps:
    if positions is not None:
        positions = _masks.zero_padding(one_for_each_step(positions, sequences, name), mask)
    return Steps(sequences, mask, positions)


def _without_filler(value: Tensor, key: Tensor | None, real: Tensor | None) -> tuple[Tensor, Tensor]:
    value = _masks.zero_padding(value, real)
    return value, value if key is None else _masks.zero_padding(key, real)
