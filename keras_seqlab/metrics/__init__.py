"""Scores for labelled sequences, and for search.

`TokenAccuracy` is for `compile`. The functions run on the host. Each compares references with predictions:
two lists of unpadded sequences of names or ids. `ksl.callbacks.LabellingMetrics` runs them after each epoch.
For `recall_at_k` and `mean_reciprocal_rank`, they are each query's relevant documents and its ranking.
"""

from keras_seqlab.metrics.rates import impossible_rows, label_accuracy, label_error_rate, sequence_accuracy
from keras_seqlab.metrics.reports import (
    EntityScores,
    LabelScores,
    entities,
    entity_f1,
    entity_scores,
    label_scores,
)
from keras_seqlab.metrics.retrieval import mean_reciprocal_rank, recall_at_k
from keras_seqlab.metrics.token_accuracy import TokenAccuracy

__all__ = [
    "EntityScores",
    "LabelScores",
    "TokenAccuracy",
    "entities",
    "entity_f1",
    "entity_scores",
    "impossible_rows",
    "label_accuracy",
    "label_error_rate",
    "label_scores",
    "mean_reciprocal_rank",
    "recall_at_k",
    "sequence_accuracy",
]
