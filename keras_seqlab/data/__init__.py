"""From raw text to batches, in NumPy on the host."""

from keras_seqlab.data.corpus import Corpus
from keras_seqlab.data.pretraining import PretrainingDataset
from keras_seqlab.data.tokenizer import Pieces, WordPieceTokenizer

__all__ = ["Corpus", "Pieces", "PretrainingDataset", "WordPieceTokenizer"]
