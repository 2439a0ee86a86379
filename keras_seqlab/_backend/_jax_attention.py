"""Attention over long sequences on a CPU, where XLA has no fused kernel: a block of queries at a time."""

import functools

import jax
from jax import numpy as jnp

from keras_seqlab._internals import export_on_the_stack
from keras_seqlab._types import Nested, Tensor

_BLOCK = 128  # queries
_LONG = 1024  # steps. Under this, computing the scores twice costs more than keeping them.


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, *, causal: bool, heads_first: bool
) -> Tensor | None:
    lengths = queries.shape[1], keys.shape[2 if heads_first else 1]
    if not all(isinstance(length, int) and length >= _LONG for length in lengths):
        return None
    if jax.default_backend() != "cpu" or any(x.dtype != jnp.float32 for x in (queries, keys, values)):
        return None
    if export_on_the_stack() is not None:
        return None
    if not heads_first:
        keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    return _in_blocks(queries.swapaxes(1, 2), keys, values, allowed, causal, _BLOCK).swapaxes(1, 2)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _in_blocks(
    queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, causal: bool, size: int
) -> Tensor:
    """All have the axes (batch, heads, time, ...). It has derivatives of any order."""
    steps, depth = queries.shape[2:]
    varies = allowed is not None and allowed.shape[2] > 1

    def blocks(x: Tensor) -> Tensor:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -steps % size), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], x.shape[2] // size, size, x.shape[3]), 2, 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(block: Nested) -> Tensor:
        first, queries, own = block
        seen = own if varies else allowed
        if causal:
            seen = first + jnp.arange(size)[:, None] >= jnp.arange(keys.shape[2])
        scores = queries @ keys.mT
        scores = scores if seen is None else scores + jnp.where(seen, 0.0, -1e30)
        shares = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        sums = shares @ with_ones
        return sums[..., :-1] / sums[..., -1:]

    # The softmax's denominator comes out of the same product, which saves passes over the scores.
    with_ones = jnp.concatenate([values, jnp.ones_like(values[..., :1])], axis=-1)
    parts = jnp.arange(0, steps, size), blocks(queries * depth**-0.5), blocks(allowed) if varies else None
    context = jnp.moveaxis(jax.lax.map(attend, parts), 0, 2)
    return context.reshape(*context.shape[:2], context.shape[2] * size, context.shape[4])[:, :, :steps]
