"""Corpora, tokenizers and datasets. They turn raw data into batches of NumPy arrays, on any backend."""

from keras_seqlab.data.batching.dataset import BucketedDataset
from keras_seqlab.data.conll.reading import TaggedText, read_conll, read_conllu
from keras_seqlab.data.pretraining.dataset import PretrainingDataset
from keras_seqlab.data.text.corpus import Corpus
from keras_seqlab.data.tokenizers.base import Pieces, Tokenizer
from keras_seqlab.data.tokenizers.wordpiece import WordPieceTokenizer
from keras_seqlab.data.vocabulary import Vocabulary

__all__ = [
    "BucketedDataset",
    "Corpus",
    "Pieces",
    "PretrainingDataset",
    "TaggedText",
    "Tokenizer",
    "Vocabulary",
    "WordPieceTokenizer",
    "read_conll",
    "read_conllu",
]
