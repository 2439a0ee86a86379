"""From raw text to batches, in NumPy on the host."""

from keras_seqlab.data.batching import BucketedDataset
from keras_seqlab.data.conll import TaggedText, read_conll, read_conllu
from keras_seqlab.data.corpus import Corpus
from keras_seqlab.data.pretraining import PretrainingDataset
from keras_seqlab.data.tokenizer import Pieces, WordPieceTokenizer
from keras_seqlab.data.vocabulary import Vocabulary

__all__ = [
    "BucketedDataset",
    "Corpus",
    "Pieces",
    "PretrainingDataset",
    "TaggedText",
    "Vocabulary",
    "WordPieceTokenizer",
    "read_conll",
    "read_conllu",
]
