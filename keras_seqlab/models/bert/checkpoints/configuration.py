"""config.json to the encoder's arguments, and back."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_seqlab._hub import Source
from keras_seqlab._types import Config
from keras_seqlab.models.bert.activation import gelu_tanh
from keras_seqlab.models.bert.checkpoints.architecture import Architecture
from keras_seqlab.models.bert.checkpoints.bert import BERT
from keras_seqlab.models.bert.checkpoints.distilbert import DISTILBERT
from keras_seqlab.models.bert.checkpoints.electra import ELECTRA
from keras_seqlab.models.bert.checkpoints.modernbert import MODERNBERT
from keras_seqlab.models.bert.checkpoints.mpnet import MPNET
from keras_seqlab.models.bert.checkpoints.roberta import ROBERTA, XLM_ROBERTA

ARCHITECTURES = {
    table.model_type: table for table in (BERT, DISTILBERT, ROBERTA, XLM_ROBERTA, ELECTRA, MPNET, MODERNBERT)
}

# An export uses the first name of each function.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), keras.activations.gelu),
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), gelu_tanh
    ),
    **{
        name: keras.activations.get(name)
        for name in ("relu", "relu6", "silu", "swish", "mish", "tanh", "sigmoid", "linear")
    },
}


def architecture_of(config: Config, source: Source) -> Architecture:
    """The table for a checkpoint, once it is clear that our encoder computes what `config` describes."""
    # The oldest files name neither a type nor an architecture.
    kind = config.get("model_type") or (config.get("architectures") or [BERT.model_type])[0]
    for table in ARCHITECTURES.values():
        if kind == table.model_type or str(kind).startswith(table.class_prefixes):
            break
    else:
        raise ValueError(
            f"'{source}' is a {kind!r} model, and this library does not support that architecture. "
            f"Choose a checkpoint whose config.json has one of the model types {list(ARCHITECTURES)}."
        )
    config = table.reading(config)
    for key, plain in table.required.items():
        if config.get(key) not in (None, plain):
            raise ValueError(
                f"'{source}' has {key}={config[key]!r}, so its architecture differs from the plain "
                f"{table.model_type!r} encoder. Choose a checkpoint with {key}={plain!r}."
            )
    for name in _activation_arguments(table):
        if (activation := config.get(*table.keys[name])) not in list(_ACTIVATIONS):
            raise ValueError(
                f"'{source}' has the activation {activation!r}. Choose a checkpoint with one of "
                f"{list(_ACTIVATIONS)}."
            )
    if config.get("auto_map"):
        warnings.warn(
            f"'{source}' comes with code of its own (`auto_map`), which is never run. It loads as a plain "
            f"{table.model_type!r} model, so its outputs may differ from its authors'.",
            stacklevel=4,
        )
    return table


def encoder_arguments(table: Architecture, config: Config) -> Config:
    config = table.reading(config)
    arguments = {name: config.get(key, default) for name, (key, default) in table.keys.items()}
    arguments |= {name: _ACTIVATIONS[arguments[name]] for name in _activation_arguments(table)}
    pad_token_id = config.get("pad_token_id")
    if not isinstance(pad_token_id, int) or pad_token_id < 0:
        pad_token_id = None
    if isinstance(arguments["max_sequence_length"], int):  # `weights.check_sizes` reports any other
        arguments["max_sequence_length"] -= table.unused_positions(pad_token_id)
    variant = {"architecture": table.model_type, "pad_token_id": pad_token_id}
    return {"num_segments": 0, **variant, **table.fixed, **arguments}


def of_encoder(table: Architecture, encoder: Any, pad_token_id: int | None) -> Config:
    for name, value in table.fixed.items():
        if getattr(encoder, name) != value:
            raise ValueError(
                f"A {table.model_type!r} checkpoint always has {name}={value}, and this encoder has "
                f"{getattr(encoder, name)}. `model.save` keeps any value."
            )
    first = table.unused_positions(pad_token_id)
    if first and pad_token_id != first - 1:
        warnings.warn(
            f"In this {table.model_type!r} checkpoint `transformers` treats token {first - 1} as padding, "
            "and gives it no position. Its outputs will differ on texts in which that token means something "
            "else. " + "Pass `tokenizer=` to record the right one." * (pad_token_id is None),
            stacklevel=3,
        )
    own = vars(encoder._variant)
    values = {name: own[name] if name in own else getattr(encoder, name) for name in table.keys}
    values |= {name: activation_name(values[name]) for name in _activation_arguments(table)}
    values["max_sequence_length"] += first
    config = {table.keys[name][0]: value for name, value in values.items()}
    config["pad_token_id"] = table.pad_token_id if pad_token_id is None else pad_token_id
    return table.writing({"model_type": table.model_type, **config, "dtype": "float32"})


def _activation_arguments(table: Architecture) -> list[str]:
    return [name for name in table.keys if name.endswith("activation")]


def activation_name(activation: Any) -> str:
    """What `transformers` calls this function. It is known by its values, since it may be a user's lambda."""
    x = keras.ops.convert_to_tensor(np.linspace(-8, 8, 33, dtype="float32"))
    values = keras.ops.convert_to_numpy(activation(x))
    for name, known in _ACTIVATIONS.items():
        if np.allclose(values, keras.ops.convert_to_numpy(known(x)), atol=1e-5):
            return name
    raise ValueError(
        f"The activation {getattr(activation, '__name__', activation)!r} is none of {list(_ACTIVATIONS)}, so "
        "only Keras can store it. `model.save` keeps any activation."
    )
