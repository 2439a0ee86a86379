"""Losses that leave padding out. All take logits."""

from keras_seqlab.losses.crossentropy import TokenCrossentropy

__all__ = ["TokenCrossentropy"]
