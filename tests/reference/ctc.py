"""CTC by enumeration, for one row of logits."""

import collections
import itertools

import numpy as np


def alignments(logits):
    """For each labelling, the probability and the labels' start frames of every alignment that spells it."""
    probabilities = np.exp(logits.astype("float64"))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    found = collections.defaultdict(list)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        starts = [
            frame for frame, label in enumerate(path) if label and (not frame or label != path[frame - 1])
        ]
        probability = np.prod([frame[label] for frame, label in zip(probabilities, path, strict=True)])
        found[tuple(path[frame] for frame in starts)].append((probability, starts))
    return found


def probabilities(logits):
    return {labels: sum(value for value, _ in found) for labels, found in alignments(logits).items()}
