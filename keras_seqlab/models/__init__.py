"""Whole models, ready for `compile` and `fit`."""

from keras_seqlab.models.bert.checkpoints.weights import LoadingReport
from keras_seqlab.models.bert.classifier import BertClassifier, Label, Match
from keras_seqlab.models.bert.embedder import BertEmbedder
from keras_seqlab.models.bert.encoder import BertEncoder
from keras_seqlab.models.bert.pretrainer import BertPretrainer, Guess
from keras_seqlab.models.bert.span_extractor import Answer, BertSpanExtractor
from keras_seqlab.models.bert.tagger import BertTagger, Entity
from keras_seqlab.models.exporting import export_onnx
from keras_seqlab.models.replacing import replace_layers
from keras_seqlab.models.seq2seq.non_autoregressive import NonAutoregressiveTransformer
from keras_seqlab.models.seq2seq.recurrent import Alignment, RecurrentSeq2Seq
from keras_seqlab.models.seq2seq.transformer import Transformer
from keras_seqlab.models.stream.stream import Stream

__all__ = [
    "Alignment",
    "Answer",
    "BertClassifier",
    "BertEmbedder",
    "BertEncoder",
    "BertPretrainer",
    "BertSpanExtractor",
    "BertTagger",
    "Entity",
    "Guess",
    "Label",
    "LoadingReport",
    "Match",
    "NonAutoregressiveTransformer",
    "RecurrentSeq2Seq",
    "Stream",
    "Transformer",
    "export_onnx",
    "replace_layers",
]
