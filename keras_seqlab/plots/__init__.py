"""Plots of what a model computes. Each function draws on Matplotlib axes and returns them.

A plot shows the sequence of the batch whose index is `row`. The data, `mask` and `tokens` may each come with
or without the batch axis, except that a trace must keep it. Time steps where `mask` is false are left out.
Without `tokens`, the axis shows each step's index in the padded sequence. In a heat map, NaN is grey.

Tokens and names are drawn literally, so `$x$` is not read as a formula, `_a` is not dropped from a legend,
and a line break appears as its escape sequence. For characters that the default font lacks, any installed
font that has them is used.
"""

from keras_seqlab.plots.curves import training_curves
from keras_seqlab.plots.heads import alignment, attention
from keras_seqlab.plots.sequences import gates, jacobian, positional_encoding

__all__ = ["alignment", "attention", "gates", "jacobian", "positional_encoding", "training_curves"]
