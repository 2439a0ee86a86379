"""Scores for labelled sequences, and for search.

`TokenAccuracy` is a Keras metric, for `compile`. The others are plain Python functions that compare
references (the true labels) with predictions. Each argument is a list of unpadded sequences of names or ids,
or a ragged tensor. `ksl.callbacks.LabellingMetrics` runs these functions after each epoch.

For `recall_at_k` and `mean_reciprocal_rank`, the references are each query's relevant documents, and the
predictions are its search results in order.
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
