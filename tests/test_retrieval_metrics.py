"""Recall at k and MRR, beside the evaluator of sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from keras_seqlab.metrics import mean_reciprocal_rank, recall_at_k


@pytest.mark.parametrize("k", [1, 3, 20])
def test_they_equal_the_peers(k):
    rng = np.random.default_rng(0)
    scores, names = rng.random((30, 12)), [str(number) for number in range(30)]
    relevant = [set(rng.choice(12, rng.integers(1, 4)).tolist()) for _ in scores]
    peer = InformationRetrievalEvaluator(
        dict(zip(names, names, strict=True)),
        dict(zip(names[:12], names, strict=False)),
        {name: set(map(str, ids)) for name, ids in zip(names, relevant, strict=True)},
        mrr_at_k=[k],
        precision_recall_at_k=[k],
    )
    expected = peer.compute_metrics(
        [[{"corpus_id": str(index), "score": score} for index, score in enumerate(row)] for row in scores]
    )
    rankings = np.argsort(-scores)
    assert recall_at_k(relevant, rankings, k) == pytest.approx(expected["recall@k"][k])
    assert mean_reciprocal_rank(relevant, rankings, k) == pytest.approx(expected["mrr@k"][k])


def test_lone_ids_names_repeats_and_empty_rankings():
    assert recall_at_k(np.array([2, 0]), np.array([[2, 1], [1, 2]]), 2) == 0.5
    assert recall_at_k(["ab", ["ab", "c"]], [[], ["ab", "ab"]], 2) == 0.25
    assert mean_reciprocal_rank(np.array(["ab", "c"]), [["a", "b", "ab"], []]) == pytest.approx(1 / 6)


@pytest.mark.parametrize(
    ("references", "predictions", "message"),
    [
        ([0], [[0.0, 1.0]], r"`predictions\[0\]` must hold the ids.*argsort"),
        ([[True, False]], [[0, 1]], r"`references\[0\]` must hold the ids"),
        (["0"], [[0]], "names on both sides"),
        (["a"], ["ab"], "a list of ids for each query"),
        ([1, []], [[1], [1]], "Query 1 has no relevant document"),
        ([1, 2], [[1]], "2 references and 1 predictions"),
        (np.array([[0, 0, 1]]), [[0, 1, 2]], "repeats an id.*flatnonzero"),
        ([[2, -1]], [[0, 1, 2]], "has a negative one"),
        ([{"a": 1, "b": 0}], [["b"]], "without grades"),
        (["a"], [{"a": 0.5}], "sort a dictionary's keys"),
        ({"query": [1]}, [[1]], "Received a dict"),
    ],
)
def test_what_is_no_ranking_is_refused(references, predictions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        recall_at_k(references, predictions, 1)
