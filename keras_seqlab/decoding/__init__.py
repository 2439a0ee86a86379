"""From a model's scores to labels and sequences."""

from keras_seqlab.decoding._ctc.reading import Transcript, Word
from keras_seqlab.decoding.ctc import Hypothesis, ctc_beam_search, ctc_greedy
from keras_seqlab.decoding.ctc_alignment import LabelSpan, ctc_align
from keras_seqlab.decoding.ctc_decoder import CTCDecoder, CTCStream
from keras_seqlab.decoding.search import Generated, Search
from keras_seqlab.decoding.tagging import allowed_transitions, argmax, tag_probabilities, viterbi

__all__ = [
    "CTCDecoder",
    "CTCStream",
    "Generated",
    "Hypothesis",
    "LabelSpan",
    "Search",
    "Transcript",
    "Word",
    "allowed_transitions",
    "argmax",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy",
    "tag_probabilities",
    "viterbi",
]
