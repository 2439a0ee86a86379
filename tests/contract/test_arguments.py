"""Every constructor argument of every registered class comes back from a config.

A new argument fails here with a `KeyError` until `VALUES` has a value for it other than its default.
"""

import inspect
import json

import keras
import pytest

import keras_seqlab as ksl
from keras_seqlab import layers, models
from tests.helpers import quick_on_torch_only

CLASSES = {
    name.partition(">")[2]: kind
    for name, kind in keras.saving.get_custom_objects().items()
    if name.startswith("keras_seqlab>") and inspect.isclass(kind)
}
# They change no result, give initial weights, or follow from `labels`.
NOT_STORED = {"implementation", "flash_attention", "attention_axes", "weights", "token_counts", "num_classes"}

# By an argument's name, or else its last word. A flag needs no entry, since it takes its other value.
VALUES = (
    {"activation": "softsign", "initializer": keras.initializers.Constant(0.5), "name": "other"}
    | {"regularizer": keras.regularizers.L2(0.5), "constraint": keras.constraints.MaxNorm(3)}
    | {"units": 4, "dropout": 0.25, "recurrent_dropout": 0.125, "attention_dropout": 0.375, "seed": 7}
    | {"use_cudnn": False, "periods": [1, 3], "depth": 3, "merge_mode": "sum", "epsilon": 0.01}
    | {"peepholes": ["output"], "peephole_mode": "full", "projection_dim": 3, "cell_clip": 2.0}
    | {"cell_zoneout": 0.25, "hidden_zoneout": 0.5, "factor": 3, "mode": "mean", "stddev": 0.5}
    | {"num_heads": 2, "key_dim": 4, "value_dim": 3, "output_shape": 5, "sliding_window": 3}
    | {"rotary_base": 9.0, "local_rotary_base": 7.0, "local_attention": 4, "global_every": 2}
    | {"hidden_dim": 8, "intermediate_dim": 6, "num_layers": 2, "num_decoder_layers": 1, "embedding_dim": 4}
    | {"vocabulary_size": 9, "source_vocabulary_size": 9, "target_vocabulary_size": 9, "num_segments": 3}
    | {"max_sequence_length": 16, "max_target_length": 12, "max_length": 10, "pad_token_id": 3}
    | {"start_token_id": 3, "end_token_id": 4, "tie_embeddings": "all", "label_smoothing": 0.25}
    | {"length_mode": "ctc", "steps_per_token": 5, "attention": "dot", "head_dropout": 0.375}
    | {"num_tags": 2, "labels": ["a", "b"], "allowed_transitions": [[True, False, True]] + [[True] * 3] * 2}
    | {"task": "multi_label", "word_habits": ["run letter"], "truncate_dim": 3, "similarity": "dot"}
    | {"prompts": {"query": "q: "}, "default_prompt": "query", "amplitude": 0.5, "dtype": "float64"}
    | {"projections": [{"units": 4, "activation": "tanh", "use_bias": False}]}
    | {"from_logits": False, "blank_index": -1, "ignore_class": 1, "reduction": "sum", "scale": 0.75}
    | {"learning_rate": 0.25, "beta_1": 0.5, "beta_2": 0.75, "weight_decay": 0.125, "momentum": 0.625}
    | {"layer_decay": 0.5, "head_rate_factor": 3.0, "max_growth": 2.5, "warmup_steps": 3, "total_steps": 9}
    | {"variant": "rprop+", "increase": 1.5, "decrease": 0.25, "min_step": 0.125, "max_step": 2.0}
)
PARTS = {
    "layer": lambda: layers.GRU(2, name="forward_gru"),
    "backward_layer": lambda: layers.SimpleRNN(2, go_backwards=True, name="backward_rnn"),
    "recurrent": lambda: layers.GRU(2, return_sequences=True),
    "token_embedding": lambda: keras.layers.ReversibleEmbedding(9, 4),
    "encoder": lambda: models.BertEncoder(9, 1, 1, 4, 4, architecture="modernbert"),
}
OMIT = object()
OF_MODERNBERT = ("head_activation", "local_attention", "global_every", "rotary_base", "local_rotary_base")
# What differs for a class. Options that exclude one another take several cases.
CASES = {
    "BertEncoder": [
        {"architecture": "modernbert", "embedding_dim": OMIT, "num_segments": OMIT},
        {"architecture": "electra"} | dict.fromkeys(OF_MODERNBERT, OMIT),
    ],
    "Masked": [{"layer": keras.layers.MaxPooling1D(3, name="pooling")}],
    "BertClassifier": [{"pooling": "mean"}],
    "BertEmbedder": [{"pooling": ["max", "cls"]}],
}


def defaults(kind):
    """The arguments, with those that `**kwargs` passes on to the library's base classes."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith(ksl.__name__) and "__init__" in vars(base):
            _, *parameters = inspect.signature(base.__init__).parameters.values()
            found |= {each.name: each.default for each in parameters if each.kind != each.VAR_KEYWORD}
    left_out = NOT_STORED | ({"num_tags"} if "labels" in found else set())
    return {name: default for name, default in found.items() if name not in left_out}


def other_value(name, default):
    if name in PARTS:
        return PARTS[name]()
    if name not in VALUES and isinstance(default, bool):
        return not default
    return VALUES[name if name in VALUES else name.split("_")[-1]]


def as_json(value):
    return json.loads(json.dumps(keras.saving.serialize_keras_object(value)))


def essence(stored):
    """Without the records of how a part was built, which its owner may add."""
    return (
        (stored["class_name"], stored["config"])
        if isinstance(stored, dict) and "config" in stored
        else stored
    )


@quick_on_torch_only
@pytest.mark.parametrize("name", CLASSES)
def test_every_argument_survives_away_from_its_default(name):
    kind, tried = CLASSES[name], set()
    for case in CASES.get(name, [{}]):
        given = {
            key: case[key] if key in case else other_value(key, old) for key, old in defaults(kind).items()
        }
        given = {key: value for key, value in given.items() if value is not OMIT}
        tried |= {key for key, value in given.items() if value != defaults(kind)[key]}
        config = keras.saving.deserialize_keras_object(as_json(kind(**given))).get_config()
        found = {key: essence(json.loads(json.dumps(config.get(key)))) for key in given}
        assert found == {key: essence(as_json(value)) for key, value in given.items()}
    assert tried == set(defaults(kind))
