"""Pictures of what a model computes. Each function takes and returns Matplotlib axes."""

from keras_seqlab.plots.curves import training_curves
from keras_seqlab.plots.heads import alignment, attention
from keras_seqlab.plots.sequences import gates, jacobian, positional_encoding

__all__ = ["alignment", "attention", "gates", "jacobian", "positional_encoding", "training_curves"]
