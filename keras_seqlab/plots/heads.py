"""Attention weights, head by head or between a source and its translation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_seqlab._types import Tensor
from keras_seqlab.plots import _axes, _steps

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def attention(
    scores: Tensor,
    *,
    row: int = 0,
    heads: int | Sequence[int] | None = None,
    mask: Tensor | None = None,
    tokens: Any = None,
    key_mask: Tensor | None = None,
    key_tokens: Any = None,
    ax: Any = None,
) -> np.ndarray:
    """Draws a heat map of queries against keys for each head, and returns their axes as a flat array.

    The panels share one colour scale, from zero to the largest weight drawn.

    Args:
        scores: (batch, heads, queries, keys), as returned with `return_attention_scores=True`.
        row: The index in the batch of the sequence to draw.
        heads: The heads to draw. By default, all.
        mask: (batch, queries), false at padding, which is left out of the plot.
        tokens: A label for each query, or for each non-padding query.
        key_mask, key_tokens: The same for the keys, in cross-attention. If neither is given and there are as
            many keys as queries, self-attention is assumed, and `mask` and `tokens` apply to the keys too.
        ax: One axes for each head. By default, a new figure is made.

    Example:
        >>> axes = ksl.plots.attention(np.full((1, 2, 3, 3), 1 / 3), tokens=["a", "$x$", "_b"])
        >>> [label.get_text() for label in axes[1].get_xticklabels()]
        ['a', '$x$', '_b']
    """
    values = _steps.one_row("scores", scores, row, ["heads", "queries", "keys"])
    chosen = _steps.indices("heads", heads, len(values))
    queries = keys = _steps.Steps.of(values.shape[1], row, mask, tokens)
    if values.shape[1] != values.shape[2] or key_mask is not None or key_tokens is not None:
        keys = _steps.Steps.of(values.shape[2], row, key_mask, key_tokens, prefix="key_")
    values = values[np.ix_(np.array(chosen), queries.real, keys.real)]

    columns = math.ceil(len(chosen) / math.ceil(len(chosen) / 4))
    size = (keys.inches(2.2) + queries.margin(), queries.inches(2.2) + keys.margin())
    panels = _axes.panels(ax, len(chosen), size, columns)
    signed, limit = bool((values < 0).any()), _axes.largest(values)
    for place, (panel, head, weights) in enumerate(zip(panels, chosen, values, strict=True)):
        image = _axes.heat_map(panel, weights, signed=signed, limit=limit)
        panel.set_title(f"head {head}", fontsize="medium")
        if ax is not None or place >= len(panels) - columns:
            panel.set_xlabel("key")
        if ax is not None or place % columns == 0:
            panel.set_ylabel("query")
        queries.label(panel.yaxis)
        keys.label(panel.xaxis)
    panels[-1].figure.colorbar(image, ax=[*panels], label="attention weight", pad=0.02)
    return panels


def alignment(alignment: tuple[Tensor, Any, Any], *, ax: Axes | None = None) -> Axes:
    """Draws a heat map of the source tokens that a decoder attended to, with a row for each target token.

    Args:
        alignment: One result of `RecurrentSeq2Seq.align`, or a tuple `(weights, source_tokens,
            target_tokens)` whose weights have the shape (target length, source length).
        ax: The axes to draw on. By default, a new figure is made.

    Example:
        >>> ax = ksl.plots.alignment((np.eye(2), ["a", "dog"], ["ein", "Hund"]))
        >>> [label.get_text() for label in ax.get_xticklabels()]
        ['a', 'dog']
    """
    if not isinstance(alignment, tuple) or len(alignment) != 3:
        raise ValueError(
            "`alignment` must be a tuple of the weights, the source tokens and the target tokens. Received "
            f"a {type(alignment).__name__}. `align` returns a list, so pass one entry of it."
        )
    weights, source, target = _steps.as_array(alignment[0]), *alignment[1:]
    if weights.shape != (len(target), len(source)) or not weights.size:
        raise ValueError(
            "An alignment needs weights of shape (target length, source length), and at least one token on "
            f"each side. Received shape {weights.shape} for {len(target)} target and {len(source)} source "
            "tokens."
        )
    (panel,) = attention(weights[None], tokens=target, key_tokens=source, ax=ax)
    panel.set(title="", xlabel="source", ylabel="target")
    return panel
