"""Tiny random BERTs from `transformers`, and a tokenizer for them."""

import warnings

import numpy as np
import torch
import transformers

from keras_seqlab.data import WordPieceTokenizer

WORDS = (
    "[PAD] [UNK] [CLS] [SEP] [MASK] a b the cat dog sat who ##s un ##believ ##able cafe new york . ? 图 书"
)
TOKENIZER = WordPieceTokenizer(WORDS.split())
POSITIONS = 16
SIZES = {
    "vocab_size": TOKENIZER.vocabulary_size,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": POSITIONS,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
# Three texts take this shape in the calls on strings too, so that a model compiles once.
TEXTS, PAIRS = ["The cats sat.", "Who?", "a b"], ["Unbelievable dogs", "New York", "cafe"]
X = TOKENIZER(TEXTS, PAIRS, sequence_length=POSITIONS)
REAL = X["padding_mask"]


def make_peer(architecture, **config):
    torch.manual_seed(0)
    peer = getattr(transformers, architecture)(transformers.BertConfig(**SIZES | config)).eval()
    for parameter in peer.parameters():  # zeros and ones would hide mistakes
        torch.nn.init.normal_(parameter, std=0.5)
    return peer


def run_peer(peer, x=X, **arguments):
    names = {"token_ids": "input_ids", "segment_ids": "token_type_ids", "padding_mask": "attention_mask"}
    given = {name: x[key].astype("int64") for key, name in names.items()} | arguments
    with torch.no_grad():
        return peer(**{k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in given.items()})


def load_quietly(kind, source, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(start fresh|go unused)")
        return kind.from_pretrained(source, **options)


def convert(peer, kind, folder, **options):
    peer.save_pretrained(folder)
    return load_quietly(kind, folder, **options)


def reopen(model, folder, auto_class, **options):
    """Our export as `transformers` loads it, which must miss no weight."""
    model.save_pretrained(folder, **options)
    peer, report = getattr(transformers, auto_class).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    assert all("pooler" in key for key in report["unexpected_keys"])
    return peer.eval()


def assert_same_parameters(peer, other):
    theirs, ours = peer.state_dict(), other.state_dict()
    assert list(ours) == list(theirs)
    for name, values in theirs.items():
        np.testing.assert_array_equal(ours[name].numpy(), values.float().numpy(), err_msg=name)
