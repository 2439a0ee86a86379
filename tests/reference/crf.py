"""A linear-chain CRF by enumeration. `weights` are the transitions, start and end; `xs` is one row."""

import itertools

import numpy as np


def potentials(weights, xs):
    transitions, start, end = weights
    result = np.array([transitions + scores for scores in xs])
    result[0] = start + xs[0]
    result[-1] += end
    return result


def score(weights, xs, path):
    transitions, start, end = weights
    if not len(path):
        return 0.0
    emitted = sum(scores[tag] for scores, tag in zip(xs, path, strict=True))
    return (
        start[path[0]] + emitted + sum(transitions[pair] for pair in itertools.pairwise(path)) + end[path[-1]]
    )


def log_probabilities(weights, xs):
    """Of every path."""
    scores = {
        path: score(weights, xs, path) for path in itertools.product(range(xs.shape[1]), repeat=len(xs))
    }
    log_z = np.logaddexp.reduce(list(scores.values()))
    return {path: value - log_z for path, value in scores.items()}


def tag_probabilities(log_probabilities, num_tags):
    """From those of every path."""
    return sum(np.exp(value) * np.eye(num_tags)[list(path)] for path, value in log_probabilities.items())
