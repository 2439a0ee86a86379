"""Losses and metrics as `compile` is given them, in the forms that suit logits."""

import warnings
from typing import Any, Literal

import keras

from keras_seqlab._types import Config, Nested
from keras_seqlab.metrics import TokenAccuracy

# Logits of a softmax at each step or for each example, logits of sigmoids, or other values
Outputs = Literal["steps", "softmax", "sigmoid", "values"]

_CLASSES = {
    "binary_crossentropy": "BinaryCrossentropy",
    "binary_focal_crossentropy": "BinaryFocalCrossentropy",
    "categorical_crossentropy": "CategoricalCrossentropy",
    "categorical_focal_crossentropy": "CategoricalFocalCrossentropy",
    "sparse_categorical_crossentropy": "SparseCategoricalCrossentropy",
}
_NEED_PROBABILITIES = {
    *("kl_divergence", "KLDivergence", "poisson", "Poisson", "dice", "Dice", "tversky", "Tversky"),
    *("Accuracy", "binary_focal_crossentropy", "categorical_focal_crossentropy"),
}


def adapt(loss: Nested, metrics: Config, outputs: Outputs) -> tuple[Nested, Config]:
    """The loss, and the `metrics` and `weighted_metrics`, each in the structure that it came in."""
    loss = keras.tree.map_structure(lambda given: given and _loss(given, outputs), loss)
    if outputs == "values":
        if not any(_config(part).get("from_logits") for part in keras.tree.flatten(loss)):
            return loss, metrics
        outputs = "sigmoid"
    return loss, keras.tree.map_structure(lambda given: given and _metric(given, outputs), metrics)


def _loss(given: Any, outputs: Outputs) -> Any:
    if isinstance(given, str) and given.lower() in ("crossentropy", "ce"):
        given = (
            "sparse_categorical_crossentropy" if outputs in ("steps", "softmax") else "binary_crossentropy"
        )
    loss = keras.losses.get(given)
    if (name := _stock_name(loss)) in _CLASSES:
        return getattr(keras.losses, _CLASSES[name])(from_logits=True)
    if _config(loss).get("from_logits") is False:
        return _changed(loss, given, from_logits=True)
    if name in _NEED_PROBABILITIES and outputs != "values":
        _warn_of_probabilities(name)
    return given


def _metric(given: Any, outputs: Outputs) -> Any:
    if isinstance(given, str) and given.lower() in ("accuracy", "acc"):
        if outputs == "sigmoid":
            return keras.metrics.BinaryAccuracy(given, threshold=0.0)
        return TokenAccuracy(given) if outputs == "steps" else given
    metric = keras.metrics.get(given)
    kind, config = _stock_name(metric), _config(metric)
    name = given if isinstance(given, str) else config.get("name", kind)
    if kind in ("sparse_categorical_accuracy", "categorical_accuracy") and outputs == "steps":
        return TokenAccuracy(name)
    if kind == "binary_accuracy":
        return keras.metrics.BinaryAccuracy(name, threshold=0.0)
    if hasattr(keras.metrics, _CLASSES.get(kind, "")):
        return getattr(keras.metrics, _CLASSES[kind])(name, from_logits=True)

    ranks_by_sigmoid = "num_thresholds" in config
    if config.get("from_logits") is False and (outputs == "sigmoid" or not ranks_by_sigmoid):
        return _changed(metric, given, name=name, from_logits=True)
    if ranks_by_sigmoid:
        if not config.get("from_logits"):
            _warn_of_probabilities(kind or name)
        return given
    # `Precision` and the like cut at 0.5 unless they are given a `top_k`. `F1Score` takes the largest output.
    key = "thresholds" if "thresholds" in config else "threshold"
    cut = 0.5 if config.get("thresholds", 0) is None and not config.get("top_k") else config.get(key)
    if cut == 0.5 and outputs == "sigmoid" and not isinstance(metric, keras.metrics.FBetaScore):
        return _changed(metric, given, name=name, **{key: 0.0})
    if cut or kind in _NEED_PROBABILITIES:
        _warn_of_probabilities(kind or name)
    return given


def _stock_name(thing: Any) -> str:
    """The name of a function, or of an instance's class, that Keras provides."""
    named = thing if hasattr(thing, "__name__") else type(thing)
    return named.__name__ if named.__module__.startswith("keras.") else ""


def _config(thing: Any) -> Config:
    return thing.get_config() if isinstance(thing, keras.Loss | keras.Metric) else {}


def _changed(thing: Any, given: Any, **changes: Any) -> Any:
    if thing is given:
        option = ", ".join(f"{key}={value}" for key, value in changes.items() if key != "name")
        warnings.warn(
            f"This model returns logits, so `compile` uses a copy of your `{type(thing).__name__}` with "
            f"`{option}`. Pass that yourself to keep your own object.",
            stacklevel=2,
        )
    return type(thing).from_config(thing.get_config() | changes)


def _warn_of_probabilities(name: str) -> None:
    warnings.warn(
        f"`{name}` expects probabilities, but this model returns logits, so its result will be "
        "wrong. Wrap it so that it sees their softmax or sigmoid, or score the predicted labels "
        "with a function from `ksl.metrics`.",
        stacklevel=2,
    )
