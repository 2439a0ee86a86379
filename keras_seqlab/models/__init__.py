"""Whole models, ready for `compile` and `fit`."""

from keras_seqlab.models.bert.encoder import BertEncoder
from keras_seqlab.models.bert.pretrainer import BertPretrainer

__all__ = ["BertEncoder", "BertPretrainer"]
