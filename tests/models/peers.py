"""Tiny random BERTs from `transformers`, and a tokenizer for them."""

import copy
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
_ROTARY = {"full_attention": {"rope_theta": 50}, "sliding_attention": {"rope_theta": 7}}
_OFFSET = {"max_position_embeddings": POSITIONS + 2}
# For each of BERT's relatives, how the names of its classes begin, and what its configuration needs.
RELATIVES = {
    "distilbert": ("DistilBert", {"hidden_dim": 12, "dropout": 0.0, "attention_dropout": 0.0}),
    "roberta": ("Roberta", _OFFSET | {"layer_norm_eps": 0.01, "hidden_act": "relu"}),
    "xlm-roberta": ("XLMRoberta", _OFFSET),
    "electra": ("Electra", {"embedding_size": 6, "hidden_act": "relu"}),
    "mpnet": ("MPNet", _OFFSET),
    "modernbert": (
        "ModernBert",
        {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 4}
        | {"rope_parameters": _ROTARY}
        | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
    ),
}


def make_peer(architecture, **config):
    return _random(getattr(transformers, architecture), config)


def make_relative(architecture, head, **config):
    name, own = RELATIVES[architecture]
    labels = {"num_labels": 3} if "Classification" in head else {}
    usual = {"num_hidden_layers": 2, "pad_token_id": 1} | labels
    return _random(getattr(transformers, name + head), usual | copy.deepcopy(own) | config)


def _random(kind, config):
    torch.manual_seed(0)
    peer = kind(kind.config_class(**SIZES | config)).eval()
    for parameter in peer.parameters():  # zeros and ones would hide mistakes
        torch.nn.init.normal_(parameter, std=0.5)
    return peer


def run_peer(peer, x=X, with_gradients=False, **arguments):
    names = {"token_ids": "input_ids", "padding_mask": "attention_mask"}
    if hasattr(peer.base_model.embeddings, "token_type_embeddings"):
        names["segment_ids"] = "token_type_ids"
    given = {name: x[key].astype("int64") for key, name in names.items()} | arguments
    with torch.set_grad_enabled(with_gradients):
        return peer(**{k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in given.items()})


def load_quietly(kind, source, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(randomly initialized|go unused)")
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
