"""Dropout with cheaper random bits."""

import keras
from keras import ops

from keras_seqlab import _backend
from keras_seqlab._types import Tensor
from keras_seqlab.layers import _remat

# The multipliers of a two-round integer hash with little bias, from Chris Wellons's Hash Prospector.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


class Dropout(keras.layers.Dropout):
    """On a CPU, it hashes each entry's index where the frameworks would run a far slower generator."""

    rematerialized_call = _remat.rematerialized_call

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and self.rate and _backend.draws_slowly(inputs)):
            return super().call(inputs, training=training)
        seed, calls = ops.unstack(ops.cast(_backend.dropout_seed(self), "int32"), 2)
        first_key = _hash(calls, seed, seed)
        indices = ops.reshape(ops.arange(ops.size(inputs), dtype="int32"), ops.shape(inputs))
        bits = _hash(indices, first_key, _hash(seed, first_key, calls))
        kept = bits >= int(self.rate * 2**32) - 2**31
        return inputs * (1 / (1 - self.rate)) * ops.cast(kept, inputs.dtype)  # a selection is far slower


def _hash(numbers: Tensor, first_key: Tensor, second_key: Tensor) -> Tensor:
    """Spreads int32 `numbers` evenly over that type's range. With one key, two draws could overlap."""
    mixed = numbers + first_key
    mixed = ops.bitwise_xor(mixed, ops.right_shift(mixed, 16)) * _MULTIPLIERS[0] + second_key
    return ops.bitwise_xor(mixed, ops.right_shift(mixed, 15)) * _MULTIPLIERS[1]
