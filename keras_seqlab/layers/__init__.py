"""Layers to drop into any Keras model."""

from keras_seqlab.layers.crf import CRF
from keras_seqlab.layers.masked import Masked
from keras_seqlab.layers.recurrent.base import Recurrent
from keras_seqlab.layers.recurrent.brnn import BRNN
from keras_seqlab.layers.recurrent.cell import Cell
from keras_seqlab.layers.recurrent.clockwork import ClockworkRNN
from keras_seqlab.layers.recurrent.depth_gated import DepthGatedLSTM
from keras_seqlab.layers.recurrent.grid import GridLSTM
from keras_seqlab.layers.recurrent.gru import GRU
from keras_seqlab.layers.recurrent.lstm import LSTM, CoupledLSTM, PeepholeLSTM
from keras_seqlab.layers.recurrent.paths import paths_taken, use_kernels
from keras_seqlab.layers.recurrent.simple import SimpleRNN
from keras_seqlab.layers.recurrent.state import reset_states
from keras_seqlab.layers.standardize import Standardize
from keras_seqlab.layers.subsample import Subsample
from keras_seqlab.layers.transformer.attention import MultiHeadAttention
from keras_seqlab.layers.transformer.blocks import TransformerDecoder, TransformerEncoder
from keras_seqlab.layers.transformer.heads import MaskedLMHead, NextSentenceHead
from keras_seqlab.layers.transformer.position import LearnedPositionalEncoding, PositionalEncoding
from keras_seqlab.layers.weight_noise import WeightNoise

__all__ = [
    "BRNN",
    "CRF",
    "GRU",
    "LSTM",
    "Cell",
    "ClockworkRNN",
    "CoupledLSTM",
    "DepthGatedLSTM",
    "GridLSTM",
    "LearnedPositionalEncoding",
    "Masked",
    "MaskedLMHead",
    "MultiHeadAttention",
    "NextSentenceHead",
    "PeepholeLSTM",
    "PositionalEncoding",
    "Recurrent",
    "SimpleRNN",
    "Standardize",
    "Subsample",
    "TransformerDecoder",
    "TransformerEncoder",
    "WeightNoise",
    "paths_taken",
    "reset_states",
    "use_kernels",
]
