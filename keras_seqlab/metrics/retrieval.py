"""Scores for search: how near the top of each query's ranking its relevant documents stand."""

import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any

from keras_seqlab import _checks
from keras_seqlab.metrics._pairs import Sequences, items_of, paired


def recall_at_k(references: Iterable[Any], predictions: Sequences, k: int) -> float:
    """The fraction of a query's relevant documents among its first `k` results, averaged over queries.

    Args:
        references: For each query, the id of its relevant document, or a list or set of ids. An id is an
            integer or a string.
        predictions: For each query, the ids that were found, the best first.
        k: How many of them count.

    Example:
        >>> ksl.metrics.recall_at_k([7, {1, 2}], [[7, 3, 5], [4, 2, 1]], k=2)
        0.75
    """
    queries = _queries(references, predictions, _checks.count("k", k))
    return sum(len(relevant.intersection(found)) / len(relevant) for relevant, found in queries) / len(
        queries
    )


def mean_reciprocal_rank(references: Iterable[Any], predictions: Sequences, k: int | None = None) -> float:
    """The mean over queries of `1 / rank` of the first relevant document, or of 0 if none was found.

    Args:
        references, predictions: As in `recall_at_k`.
        k: Only the first `k` predictions count, as in MRR@10. By default, all do.

    Example:
        >>> ksl.metrics.mean_reciprocal_rank([7, {1, 2}], [[7, 3, 5], [4, 2, 1]])
        0.75
    """
    queries = _queries(references, predictions, None if k is None else _checks.count("k", k))
    return sum(
        next((1 / rank for rank, document in enumerate(found, 1) if document in relevant), 0.0)
        for relevant, found in queries
    ) / len(queries)


def _queries(references: Iterable[Any], predictions: Sequences, k: int | None) -> list[tuple[set, list]]:
    """Each query's relevant ids, and the first `k` that were found."""
    for name, given in ("references", references), ("predictions", predictions):
        if isinstance(given, str | Set | dict):
            raise TypeError(
                f"`{name}` must be a list with an entry for each query, in order. Received a "
                f"{type(given).__name__}."
            )
    rankings = items_of("predictions", predictions)
    if not all(isinstance(row, Iterable) and not isinstance(row, str | Set | Mapping) for row in rankings):
        raise TypeError(
            "`predictions` must hold a list of ids for each query, the best first. Put a single id in a "
            "list, and sort a dictionary's keys by their scores."
        )
    pairs = paired([_listed(entry) for entry in items_of("references", references)], rankings)
    for index, pair in enumerate(pairs):
        if not pair[0]:
            raise ValueError(f"Query {index} has no relevant document, so it has no score. Leave it out.")
        for name, ids in zip(("references", "predictions"), pair, strict=True):
            if odd := [x for x in ids if isinstance(x, bool) or not isinstance(x, numbers.Integral | str)]:
                raise TypeError(
                    f"`{name}[{index}]` must hold the ids of documents, as integers or strings. Received "
                    f"{odd[0]!r}. Rank scores with `np.argsort(-scores)`, and take the `index` of a `Match`."
                )
        if len(set(pair[0])) < len(pair[0]) or any(not isinstance(x, str) and x < 0 for x in pair[0]):
            raise ValueError(
                f"`references[{index}]` repeats an id or has a negative one: {pair[0][:8]}. List each "
                "relevant id once, without padding. For a vector of zeros and ones, pass "
                "`np.flatnonzero(vector)`."
            )
    return [(set(relevant), found[:k]) for relevant, found in pairs]


def _listed(entry: Any) -> Any:
    if isinstance(entry, Mapping):
        raise TypeError(
            "A reference lists the relevant ids, without grades. Pass "
            "`[document for document, grade in grades.items() if grade > 0]`."
        )
    if isinstance(entry, Set):
        return list(entry)
    is_lone = isinstance(entry, str) or not isinstance(entry, Iterable) or getattr(entry, "ndim", 1) == 0
    return [entry.item() if hasattr(entry, "item") else entry] if is_lone else entry
