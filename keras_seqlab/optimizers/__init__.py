"""Optimizers and learning rate schedules for `compile`."""

from keras_seqlab.optimizers.bert import BertAdam
from keras_seqlab.optimizers.muon import BertMuon
from keras_seqlab.optimizers.quickprop import Quickprop
from keras_seqlab.optimizers.rprop import Rprop
from keras_seqlab.optimizers.scheduled import bert_optimizer
from keras_seqlab.optimizers.schedules import TransformerSchedule, WarmupLinearDecay

__all__ = [
    "BertAdam",
    "BertMuon",
    "Quickprop",
    "Rprop",
    "TransformerSchedule",
    "WarmupLinearDecay",
    "bert_optimizer",
]
