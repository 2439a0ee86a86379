"""Derivatives of a Keras model as NumPy arrays: BPTT, RTRL, deltas and the sequential Jacobian."""

from keras_seqlab.gradients.backward import bptt, deltas
from keras_seqlab.gradients.jacobian import sequential_jacobian
from keras_seqlab.gradients.realtime import OnlineStep, OnlineTrainer, rtrl

__all__ = ["OnlineStep", "OnlineTrainer", "bptt", "deltas", "rtrl", "sequential_jacobian"]
