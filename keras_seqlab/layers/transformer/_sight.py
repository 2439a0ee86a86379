"""Which keys each query may see: padding, causality, a sliding window and an explicit mask, together."""

import functools
from typing import NamedTuple

from keras import ops

from keras_seqlab import _checks, _masks
from keras_seqlab._types import Tensor

# Finite, so that a query with no key has a finite softmax, which is then discarded.
_HIDDEN_SCORE = -1e30


class Steps(NamedTuple):
    tensor: Tensor  # any with the axes (batch, time, ...)
    mask: Tensor | None
    given_positions: Tensor | None = None

    def positions(self) -> Tensor:
        """(batch or 1, time). Unless they are given, they count real steps."""
        given = self.given_positions
        return _masks.positions(self.tensor, self.mask) if given is None else given

    def following(self, cache_mask: Tensor, first: Tensor) -> "Steps":
        """These steps, when they come after the real ones that a cache holds before the slot `first`."""
        earlier = ops.logical_and(cache_mask, _masks.positions(cache_mask, None) < first)
        start = ops.sum(ops.cast(earlier, "int32"), axis=1, keepdims=True)
        return self._replace(given_positions=self.positions() + start)


class Sight(NamedTuple):
    """Each mask is None where it would be true throughout."""

    allowed: Tensor | None  # it broadcasts to (batch, heads, queries, keys)
    only_causal: bool  # a kernel needs no tensor for that mask, so `allowed` is None until `spelled_out`
    may_be_blind: bool  # whether a real query may have no key to see
    real_queries: Tensor | None
    queries: Tensor | None  # those whose content counts: (batch, queries)
    keys: Tensor | None  # likewise

    def spelled_out(self, queries: Tensor, keys: Tensor) -> "Sight":
        if not self.only_causal:
            return self
        return self._replace(allowed=_causal(queries, keys, None), only_causal=False)

    def hide(self, scores: Tensor) -> Tensor:
        if self.allowed is None:
            return scores
        return scores + ops.cast(ops.where(self.allowed, 0.0, _HIDDEN_SCORE), scores.dtype)

    def blank_the_blind(self, context: Tensor) -> Tensor:
        """Zeros in (batch, queries, heads, depth) for a query that may see no key."""
        if not self.may_be_blind:
            return context
        return _masks.zero_padding(context, ops.swapaxes(ops.any(self.allowed, axis=-1), 1, 2))

    def pairs(self) -> Tensor | None:
        """Where a real query sees a key."""
        real = None if self.real_queries is None else self.real_queries[:, None, :, None]
        return all_of(self.allowed, real)


def of(
    queries: Steps,
    keys: Steps,
    explicit: Tensor | None,
    *,
    num_heads: int,
    causal: bool,
    window: int | None,
    first: Tensor | None,
    among_themselves: bool,
) -> Sight:
    """`first` is the slot in a cache where the queries begin.

    With `among_themselves`, each real query is a real key too, and so has at least that one to see.
    """
    allowed = all_of(
        None if keys.mask is None else keys.mask[:, None, None, :],
        None if explicit is None else _explicit(explicit, num_heads, queries.tensor, keys.tensor),
        None if window is None else _within(window, queries, keys),
    )
    if allowed is None:
        return Sight(None, causal, False, queries.mask, queries.mask, None)
    allowed = all_of(allowed, _causal(queries.tensor, keys.tensor, first) if causal else None)
    if explicit is None:
        return Sight(allowed, False, not among_themselves, queries.mask, queries.mask, keys.mask)
    # An explicit mask may be the only sign of padding.
    asking = all_of(queries.mask, ops.any(allowed, axis=(1, 3)))
    return Sight(allowed, False, True, queries.mask, asking, ops.any(allowed, axis=(1, 2)))


def all_of(*masks: Tensor | None) -> Tensor | None:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(ops.logical_and, present) if present else None


def _causal(queries: Tensor, keys: Tensor, first: Tensor | None) -> Tensor:
    indices = _masks.positions(queries, None)
    indices = indices if first is None else indices + first
    return (indices[:, :, None] >= _masks.positions(keys, None))[None]


def _within(window: int, queries: Steps, keys: Steps) -> Tensor:
    # Comparing gives booleans at once, where subtracting would take four bytes for each pair.
    asking, offered = queries.positions()[:, None, :, None], keys.positions()[:, None, None]
    return ops.logical_and(asking < offered + window, offered < asking + window)


def _explicit(mask: Tensor, num_heads: int, query: Tensor, keys: Tensor) -> Tensor:
    return four_axes("attention_mask", _masks.as_booleans(mask, "attention_mask"), num_heads, query, keys)


def four_axes(name: str, given: Tensor, num_heads: int, query: Tensor, keys: Tensor) -> Tensor:
    """An argument with an entry for each query and key, as (batch, heads, queries, keys) or 1 for each."""
    pairs = {2: lambda: given[None, None], 3: lambda: given[:, None]}.get(len(given.shape), lambda: given)()
    full = (query.shape[0], num_heads, query.shape[1], keys.shape[1])
    if not _checks.shapes_agree(tuple(None if size == 1 else size for size in pairs.shape), full):
        raise ValueError(
            f"`{name}` must be (queries, keys), (batch, queries, keys) or (batch, heads, queries, "
            f"keys), where the four sizes are {full}. Received shape {tuple(given.shape)}. "
            "Pass a padding mask as `value_mask`."
        )
    return pairs
