"""Transformer blocks."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _checks, _export, _masks
from keras_seqlab._config import register
from keras_seqlab._types import Named, Nested, Shape, Tensor
from keras_seqlab.layers import _settings
from keras_seqlab.layers.transformer._block import Block
from keras_seqlab.layers.transformer._parts import run
from keras_seqlab.layers.transformer.position import one_for_each_step


@register
class TransformerEncoder(Block):
    """A Transformer encoder block, which applies self-attention and then a feed-forward network.

    With `LN` for layer normalization, each of these two sublayers is applied as

        x = LN(x + dropout(sublayer(x)))        or, with `normalize_first`,
        x = x + dropout(sublayer(LN(x)))

    Inputs and outputs are (batch, time, features), and padded time steps output zeros.

    Args:
        intermediate_dim: The inner width of the feed-forward network.
        num_heads: The number of attention heads. It must divide the inputs' width.
        dropout: The fraction of each sublayer's output to drop in training.
        attention_dropout: The fraction of attention weights to drop. The default is `dropout`.
        activation: The feed-forward network's activation.
        layer_norm_epsilon: The number added to the variance in layer normalization.
        normalize_first: Whether to normalize before each sublayer. A stack of such blocks needs a layer
            normalization at its end.
        kernel_initializer, bias_initializer: The initializers of every dense layer and projection.
        gated: Whether to use the gated feed-forward network of Shazeer (2020), `(activation(x W) * x V) U`.
            With two thirds of the `intermediate_dim`, it has as many weights as the plain network.
        rotary, rotary_base, sliding_window: Options of the self-attention, as in `MultiHeadAttention`.
        use_bias: Whether the dense layers, projections and layer normalizations add a bias.
        use_attention_norm: Whether self-attention has a layer normalization. With `normalize_first`, a
            model's first block does not need one if its inputs are already normalized.

    Call arguments:
        inputs: (batch, time, features).
        mask: (batch, time), false at padding. The default is the Keras mask of `inputs`.
        attention_mask, attention_bias, use_causal_mask, return_attention_scores: As in `MultiHeadAttention`.
        positions: (batch or 1, time), for `rotary` and `sliding_window`. By default, positions count the
            non-padding time steps. Pass them if several sequences are packed into one.
        output_positions: (batch, positions), indices into the time axis. Only these time steps are computed
            and returned, which saves time in a model's last block. They are then the queries of
            `attention_mask` and `attention_bias`.

    Example:
        >>> tuple(ksl.layers.TransformerEncoder(64, 4)(np.ones((2, 5, 16))).shape)
        (2, 5, 16)
    """

    def build(self, inputs_shape: Shape) -> None:
        self._make_self_attention(inputs_shape)
        self._make_feed_forward()
        _settings.restore(self)

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        output_positions: Tensor | None = None,
        training: bool = False,
        *,
        inputs_mask: Tensor | None = None,
        positions: Tensor | None = None,
        attention_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        _export.check(self)
        _checks.sequence_shape(self, inputs.shape, self._width)
        mask = _masks.resolve(inputs, mask, inputs_mask)
        x = _masks.zero_padding(inputs, mask)

        y = memory = self._before(self.self_attention_norm, x)
        query_mask, steps, outside = mask, None, None
        if output_positions is not None:
            if use_causal_mask:
                raise ValueError("With `output_positions`, give the causal mask as `attention_mask`.")
            steps, outside = _masks.check_steps(inputs, output_positions, "output_positions")
            x, y = _masks.gather_steps(x, steps), _masks.gather_steps(y, steps)
            query_mask = None if mask is None else _masks.gather_steps(mask, steps)

        y = run(
            self,
            self.self_attention,
            y,
            memory,
            query_mask=query_mask,
            value_mask=mask,
            attention_mask=attention_mask,
            use_causal_mask=use_causal_mask,
            return_attention_scores=return_attention_scores,
            training=training,
            **self._positions(inputs, mask, positions, steps),
            **({} if attention_bias is None else {"attention_bias": attention_bias}),
        )
        y, scores = y if return_attention_scores else (y, None)
        x = self._after(self.self_attention_norm, x, y, training)

        y = self._feed_forward(self._before(self.feedforward_norm, x), query_mask)
        x = _masks.zero_padding(self._after(self.feedforward_norm, x, y, training), query_mask)
        x = _masks.attach(x if outside is None else _checks.nan_where(outside, x), query_mask)
        return (x, scores) if return_attention_scores else x

    def _positions(
        self, inputs: Tensor, mask: Tensor | None, given: Tensor | None, queries: Tensor | None
    ) -> Named:
        """What attention has to be told, where it cannot count its steps' positions itself."""
        if not (self._form.rotary or self._form.sliding_window) or (given is None and queries is None):
            return {}
        keys = _masks.positions(inputs, mask) if given is None else one_for_each_step(given, inputs)
        return {"query_positions": _masks.positions_at(keys, queries), "key_positions": keys}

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


@register
class TransformerDecoder(Block):
    """A Transformer decoder block: causal self-attention, attention to a `memory` and a feed-forward network.

        x = LN(x + self_attention(x))    x = LN(x + cross_attention(x, memory))    y = LN(x + feedforward(x))

    It takes the arguments of `TransformerEncoder`, and applies dropout in the same places. A block that is
    built without a memory has no cross-attention, as in a decoder-only model. Padded time steps output zeros.

    Call arguments:
        inputs: (batch, time, features).
        memory: (batch, source time, any features), usually an encoder's output.
        mask, memory_mask: (batch, time) and (batch, source time), false at padding. The defaults are the
            Keras masks of `inputs` and `memory`.
        attention_mask, memory_attention_mask: The `attention_mask` of self-attention and of cross-attention.
        use_causal_mask: Whether time step `t` attends only to the steps up to `t`. Turn it off for a decoder
            that predicts all time steps at once.
        return_attention_scores: Whether to also return a dictionary with the weights of `self_attention` and
            `cross_attention`, each (batch, heads, time, keys).
        cache: The keys and values of earlier time steps, from `empty_cache` or the previous call. The new
            cache is returned last.
        cache_index: The index in the cache of the first time step of `inputs`.
        memory_cache: The result of `cache_of(memory)`, passed instead of `memory`. The batch of `inputs` may
            be `k` times as large, as in beam search. Each `k` adjacent sequences then share one memory.

    Example:
        >>> block, x, memory = ksl.layers.TransformerDecoder(64, 4), np.ones((2, 5, 16)), np.ones((2, 7, 16))
        >>> tuple(block(x, memory).shape)
        (2, 5, 16)
        >>> first, cache = block(x[:, :1], memory, cache=block.empty_cache(2, 5), cache_index=0)
    """

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self._reads_memory = memory_shape is not None
        self._make_self_attention(inputs_shape)
        if memory_shape is not None:
            self.cross_attention = self._attention("cross_attention", inputs_shape, memory_shape)
            self.cross_attention_norm = self._norm("cross_attention_norm")
        self._make_feed_forward()
        _settings.restore(self)

    def call(
        self,
        inputs: Tensor,
        memory: Tensor | None = None,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        memory_attention_mask: Tensor | None = None,
        use_causal_mask: bool = True,
        return_attention_scores: bool = False,
        cache: Named | None = None,
        cache_index: Tensor | None = None,
        memory_cache: Named | None = None,
        training: bool = False,
        *,
        inputs_mask: Tensor | None = None,
    ) -> Nested:
        _export.check(self)
        self._check_inputs(inputs, memory, memory_cache)
        mask = _masks.resolve(inputs, mask, inputs_mask)
        x = _masks.zero_padding(inputs, mask)
        options, scores = {"return_attention_scores": return_attention_scores, "training": training}, {}

        y = self._before(self.self_attention_norm, x)
        y = run(
            self,
            self.self_attention,
            y,
            y,
            query_mask=mask,
            value_mask=mask,
            attention_mask=attention_mask,
            use_causal_mask=use_causal_mask,
            cache=cache,
            cache_index=cache_index,
            **options,
        )
        y, *extras = y if isinstance(y, tuple) else (y,)
        if return_attention_scores:
            scores["self_attention"], extras[0] = extras[0], scores
        x = self._after(self.self_attention_norm, x, y, training)

        if self._reads_memory:
            y, query_mask = self._before(self.cross_attention_norm, x), mask
            shared = False
            if memory_cache is not None and (shared := _is_shared(memory_cache, x)):
                rows = ops.shape(memory_cache["mask"])[0]  # beams of one memory become its queries
                y = ops.reshape(y, (rows, -1, self._width))
                query_mask = None if mask is None else ops.reshape(mask, (rows, -1))
            y = run(
                self,
                self.cross_attention,
                y,
                memory,
                query_mask=query_mask,
                value_mask=memory_mask,
                attention_mask=memory_attention_mask,
                cache=memory_cache,
                **options,
            )
            if return_attention_scores:
                y, weights = y
                scores["cross_attention"] = _rows_apart(weights, x) if shared else weights
            y = ops.reshape(y, ops.shape(x)) if shared else y
            x = self._after(self.cross_attention_norm, x, y, training)

        y = self._feed_forward(self._before(self.feedforward_norm, x), mask)
        x = _masks.attach(_masks.zero_padding(self._after(self.feedforward_norm, x, y, training), mask), mask)
        return (x, *extras) if extras else x

    def empty_cache(self, batch_size: int, length: int) -> Named:
        """Returns an empty `cache` with room for `length` time steps of each sequence."""
        self._require_built()
        return self.self_attention.empty_cache(batch_size, length)

    def cache_of(self, memory: Tensor, *, mask: Tensor | None = None) -> Named:
        """Returns the `memory_cache`, which holds the memory's keys and values for all decoding steps."""
        self._require_built()
        self._check_memory(["memory"])
        return self.cross_attention.cache_of(memory, mask=mask)

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError(f"'{self.name}' has no weights yet. Call or build it before making a cache.")

    def _check_inputs(self, inputs: Tensor, memory: Tensor | None, memory_cache: Named | None) -> None:
        _checks.sequence_shape(self, inputs.shape, self._width)
        parts = {"memory": memory, "memory_cache": memory_cache}
        self._check_memory([name for name, part in parts.items() if part is not None])

    def _check_memory(self, given: list[str]) -> None:
        if len(given) != self._reads_memory:
            built = (
                "with a memory, and needs one" if self._reads_memory else "without a memory, and takes none"
            )
            raise ValueError(
                f"TransformerDecoder '{self.name}' was built {built} of `memory` and `memory_cache`. "
                f"Received: {given}."
            )

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape

    def compute_output_spec(
        self,
        inputs: Tensor,
        memory: Tensor | None = None,
        *args: Any,
        return_attention_scores: bool = False,
        cache: Named | None = None,
        cache_index: Tensor | None = None,
        memory_cache: Named | None = None,
        **kwargs: Any,
    ) -> Nested:
        self._check_inputs(inputs, memory, memory_cache)
        output, weights, *caches = self.self_attention.compute_output_spec(
            inputs, inputs, return_attention_scores=True, cache=cache, cache_index=cache_index
        )
        scores = {"self_attention": weights}
        if self._reads_memory:
            _, scores["cross_attention"] = self.cross_attention.compute_output_spec(
                inputs, memory, return_attention_scores=True, cache=memory_cache
            )
        extras = [scores, *caches] if return_attention_scores else caches
        return (output, *extras) if extras else output


def _is_shared(memory_cache: Named, x: Tensor) -> bool:
    rows, memories = x.shape[0], memory_cache["mask"].shape[0]
    if not (isinstance(rows, int) and isinstance(memories, int)):
        return True  # it may be, and the reshapes do no harm if it is not
    if rows % memories:
        raise ValueError(
            f"A `memory_cache` of {memories} sequences needs a batch size that is a multiple of that. "
            f"Received {rows}."
        )
    return rows != memories


def _rows_apart(weights: Tensor, x: Tensor) -> Tensor:
    """(memories, heads, k * time, keys) as (memories * k, heads, time, keys)."""
    _, heads, _, keys = ops.shape(weights)
    return ops.swapaxes(ops.reshape(ops.swapaxes(weights, 1, 2), (*ops.shape(x)[:2], heads, keys)), 1, 2)
