"""From a model's scores to labels, in NumPy on the host."""

from keras_seqlab.decoding.ctc import Hypothesis, ctc_beam_search, ctc_greedy
from keras_seqlab.decoding.tagging import allowed_transitions, argmax, tag_probabilities, viterbi

__all__ = [
    "Hypothesis",
    "allowed_transitions",
    "argmax",
    "ctc_beam_search",
    "ctc_greedy",
    "tag_probabilities",
    "viterbi",
]
