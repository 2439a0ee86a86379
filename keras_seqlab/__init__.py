"""Recurrent networks, Transformers and BERT for Keras 3."""

# The backend comes first: it explains a framework that is missing.
from keras_seqlab import _backend  # noqa: F401  # isort: skip
from keras_seqlab import (
    _habits,  # noqa: F401
    callbacks,
    data,
    decoding,
    gradients,
    initializers,
    layers,
    losses,
    metrics,
    models,
    optimizers,
    plots,
    solvers,
)

__version__ = "0.2.0"
__all__ = [
    "callbacks",
    "data",
    "decoding",
    "gradients",
    "initializers",
    "layers",
    "losses",
    "metrics",
    "models",
    "optimizers",
    "plots",
    "solvers",
]
