"""Losses that leave padding out. All take logits."""

from keras_seqlab.losses.crf import CRF
from keras_seqlab.losses.crossentropy import TokenCrossentropy
from keras_seqlab.losses.ctc import CTC

__all__ = ["CRF", "CTC", "TokenCrossentropy"]
