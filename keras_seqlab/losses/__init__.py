"""Losses that leave padding out. They take logits, and tell them from a softmax's probabilities."""

from keras_seqlab.losses.crf import CRF
from keras_seqlab.losses.crossentropy import TokenCrossentropy
from keras_seqlab.losses.ctc import CTC
from keras_seqlab.losses.ranking import MultipleNegativesRanking

__all__ = ["CRF", "CTC", "MultipleNegativesRanking", "TokenCrossentropy"]
