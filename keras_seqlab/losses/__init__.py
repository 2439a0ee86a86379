"""Losses that ignore padding. They read the mask that comes with the model's output.

**Logits and probabilities.** `CTC` and `TokenCrossentropy` take `from_logits`, and so do `Search`,
`ctc_align` and the CTC decoders in `ksl.decoding`.

- With `None`, the default, the outputs are read as probabilities if, at every non-padding step of the batch,
  none is negative and they sum to 1. Otherwise they are read as logits. The sum may differ from 1 by 1e-4, or
  by 0.02 after a softmax in 16 bits.
- With `True`, they are logits or log-probabilities. Nothing is checked, which saves a few passes over a large
  vocabulary.
- With `False`, they must be probabilities. Anything else raises an error, or gives a NaN loss in compiled
  code.

The losses count a probability of 0 as 1e-30.

**Sample weights.** `TokenCrossentropy` takes a weight for each sequence or each time step, and `CTC` and
`CRF` take one for each sequence. Keras's `fit(class_weight=...)` needs a single label for each sequence, so
these losses raise an error if it is used with sequences of labels. Pass a weight for each step instead, or
give `class_weight` to a `ksl.data.BucketedDataset`.

**Ragged labels.** The labels of those three losses may be a ragged tensor or a NumPy masked array, but not a
sparse tensor. On JAX and PyTorch, `fit` and `evaluate` pad ragged labels with zeros before the loss sees
them. `CTC` therefore raises an error for them if its blank is not 0. Pad them yourself with
`labels.to_tensor(-1)`.

**Custom training loops.** A tensor loses its mask when it leaves a compiled function, such as a `tf.function`
or `jax.jit`. Compute the loss inside that function, or pass the `mask` yourself. `CTC`, `CRF`,
`TokenCrossentropy` and `ksl.metrics.TokenAccuracy` all take one.

Example:
    >>> logits = np.zeros((1, 4, 3), "float32")  # without a mask, as a compiled function returns them
    >>> mask = np.array([[True, True, False, False]])  # two frames, counted after any subsampling
    >>> round(float(ksl.losses.CTC()(np.array([[1, 2]]), logits, mask=mask)), 4)
    2.1972
"""

from keras_seqlab.losses.crf import CRF
from keras_seqlab.losses.crossentropy import TokenCrossentropy
from keras_seqlab.losses.ctc import CTC
from keras_seqlab.losses.ranking import MultipleNegativesRanking

__all__ = ["CRF", "CTC", "MultipleNegativesRanking", "TokenCrossentropy"]
