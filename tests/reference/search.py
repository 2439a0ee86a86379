"""Decoding in plain Python, for one row. `logits(prefix)` scores the token after a tuple of ids."""

import numpy as np
from scipy.special import log_softmax

START, END = 1, 2


def score(ids, log_probability, length_penalty):
    return log_probability / ((5 + len(ids)) / 6) ** length_penalty


def allows(output, prefix=(), suppress_tokens=(), bad_words_ids=(), no_repeat_ngram_size=0):
    """Whether the last token of the tuple `output` may follow the others."""
    if len(output) <= len(prefix):
        return output[-1] == prefix[len(output) - 1]
    size = no_repeat_ngram_size
    earlier = [output[first : first + size] for first in range(len(output) - size)] if size else []
    banned = [*earlier, *map(tuple, bad_words_ids), *zip(suppress_tokens)]
    return not any(output[-len(word) :] == word for word in banned)


def beam_search(logits, max_length, num_beams=None, length_penalty=0.6, **constraints):
    """Every `(ids, log-probability)` that ends, best first. Without `num_beams`, it is exhaustive."""
    live, ended = [((), 0.0)], []
    for length in range(1, max_length + 1):
        longer = [
            ((*ids, token), total + value)
            for ids, total in live
            for token, value in enumerate(log_softmax(logits(ids)))
            if token >= END and value > -np.inf and allows((*ids, token), **constraints)
        ]
        kept = sorted(longer, key=lambda pair: -pair[1])[:num_beams]
        ended += [pair for pair in kept if pair[0][-1] == END or length == max_length]
        live = [pair for pair in kept if pair[0][-1] != END]
    return sorted(ended, key=lambda pair: -score(*pair, length_penalty))


def mask_predict(logits, width, num_passes, may_end, suppress_tokens=()):
    """`logits(ids)` scores every step. Returns the ids, without a learned length's end, and their total."""
    ids, scores = np.full(width, START), np.zeros(width)

    def length():
        return ids.tolist().index(END) + 1 if END in ids else width

    for index in range(num_passes):
        count = max(1, length() * (num_passes - index) // num_passes)
        hidden = [*np.argsort(scores[: length()], kind="stable")[:count], *range(length(), width)]
        ids[hidden] = START
        first = END if may_end else END + 1
        choices = log_softmax(logits(ids), axis=-1)
        choices[:, list(suppress_tokens)] = -np.inf
        choices = choices[hidden, first:]
        ids[hidden], scores[hidden] = first + choices.argmax(axis=-1), choices.max(axis=-1)
    return ids[: length()].tolist(), scores[: length()].sum()


def padded(ids, length):
    return [*ids, *[0] * (length - len(ids))]
