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


def paths(logits):
    """Every alignment's probability, and its labels with their start and stop frames."""
    chances = np.exp(logits.astype("float64"))
    chances /= chances.sum(axis=1, keepdims=True)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        runs = [(label, list(run)) for label, run in itertools.groupby(range(len(path)), path.__getitem__)]
        spans = [(label, run[0], run[-1] + 1) for label, run in runs if label]
        yield np.prod(chances[np.arange(len(path)), list(path)]), spans


def texts(logits, written):
    """Each text's probability, where label `i` writes `written[i]`."""
    found = collections.defaultdict(float)
    for labels, probability in probabilities(logits).items():
        found[" ".join("".join(written[label] for label in labels).split())] += probability
    return found


def best_path(log_probabilities, labels):
    """Each label's start and stop by Viterbi's algorithm, in plain Python and with the whole table."""
    states = [0, *(state for label in labels for state in (label, 0))]
    best = {0: (0.0, ())}
    for frame in log_probabilities:
        reached = collections.defaultdict(list)
        for at, (score, path) in best.items():
            for to in range(at, min(at + 3, len(states))):
                if to < at + 2 or states[to] != states[at]:
                    reached[to].append((score + frame[states[to]], (*path, to)))
        best = {to: max(ways) for to, ways in reached.items()}
    _, path = max(best[at] for at in (len(states) - 2, len(states) - 1) if at in best)
    return [(path.index(at), path.index(at) + path.count(at)) for at in range(1, len(states), 2)]


def sentence_log10(ngrams, words):
    """Katz's back-off, where `ngrams` has each n-gram's log-probability and back-off weight."""

    def given(history, word):
        if (*history, word) in ngrams:
            return ngrams[*history, word][0]
        return ngrams.get(history, (0, 0))[1] + given(history[1:], word)

    words = ["<s>", *(word if (word,) in ngrams else "<unk>" for word in words), "</s>"]
    return sum(given(tuple(words[:place]), words[place]) for place in range(1, len(words)))
