"""Callbacks for `fit`."""

from keras_seqlab.callbacks.labelling import LabellingMetrics

__all__ = ["LabellingMetrics"]
