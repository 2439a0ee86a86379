"""What all our models add to `keras.Model`: defaults in `compile`, and saving that can be trusted."""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_seqlab._files import PathLike, staged
from keras_seqlab._types import Config
from keras_seqlab.layers import _remat, _settings
from keras_seqlab.losses import TokenCrossentropy
from keras_seqlab.models import _logits


class Model(keras.Model):
    """A model that is built on construction, compiles to its own defaults, and saves atomically."""

    rematerialized_call = _remat.rematerialized_call
    _returns: _logits.Outputs = "steps"  # for `compile` to suit the loss and the metrics to

    def __init__(self, **kwargs: Any) -> None:
        settings = kwargs.pop("settings", None)
        # Ids may come as floats, as on several TensorFlow devices, and 16 bits would round them.
        super().__init__(**{"autocast": False} | kwargs)
        self._settings = settings

    def __dir__(self) -> list[str]:
        # Keras saves each layer under the first attribute, by alphabet, that leads to it. Through `layers`
        # that would be its class and rank, and one model's weights could load into another's wrong layer.
        return [name for name in super().__dir__() if name != "layers"]

    def build(self, input_shape: Any = None) -> None:
        """Makes nothing: `__init__` has made every weight, and calls this last."""
        if not (self.trainable or self.built):  # Keras does not pass the constructor's argument on
            for layer in self.layers:
                layer.trainable = False
        _settings.restore(self)

    def get_config(self) -> Config:
        return super().get_config() | _settings.record(self)

    def _compile_defaults(self) -> Config:
        """New objects for the arguments of `compile` that the user leaves out."""
        return {}

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`, with defaults for the optimizer, the loss and the metrics.

        The model returns logits, so Keras's losses and metrics are adapted to them:

        - A cross-entropy that is given by name or as a function gets `from_logits=True`.
        - A loss or metric object with `from_logits=False` is replaced by a copy with `from_logits=True`, with
          a warning.
        - "accuracy" becomes `ksl.metrics.TokenAccuracy` if the model has an output at each time step.
        - For a multi-label classifier, "accuracy" cuts the logits at 0. So do `Precision`, `Recall` and
          `BinaryAccuracy` at their default threshold.
        - Anything else of Keras's that needs probabilities, such as "kl_divergence" or
          `F1Score(threshold=0.5)`, gives a warning.

        A function of your own receives the logits. In a subclass with its own `call`, nothing is adapted.
        """
        kwargs = _by_name(keras.Model.compile, self, optimizer, loss, *args, **kwargs)
        del kwargs["optimizer"], kwargs["loss"]
        defaults = self._compile_defaults()
        if "metrics" in kwargs:
            defaults.pop("weighted_metrics", None)
        optimizer = defaults.pop("optimizer", "rmsprop") if optimizer is None else optimizer
        if loss is None and "loss_weights" in defaults:
            kwargs.setdefault("loss_weights", defaults["loss_weights"])
        loss = defaults.get("loss") if loss is None else loss
        if "weighted_metrics" in defaults:
            kwargs.setdefault("weighted_metrics", defaults["weighted_metrics"])
        if type(self).call.__module__.startswith("keras_seqlab."):  # a user's own may end in a softmax
            metrics = {key: kwargs.get(key) for key in ("metrics", "weighted_metrics")}
            loss, metrics = _logits.adapt(loss, metrics, self._returns)
            kwargs |= metrics
        else:
            for default in keras.tree.flatten(defaults.get("loss")):
                if isinstance(default, TokenCrossentropy):
                    default.from_logits = None  # it then tells logits from probabilities itself
        super().compile(optimizer, loss, **kwargs)
        self._jit_compile_asked = kwargs.get("jit_compile", "auto")

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`. A classifier and a tagger take `class_weight` by label name too."""
        return self._train(super().fit, _by_name(keras.Model.fit, self, *args, **kwargs))

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.train_on_batch`, with `class_weight` as in `fit`."""
        return self._train(
            super().train_on_batch, _by_name(keras.Model.train_on_batch, self, *args, **kwargs)
        )

    def _train(self, method: Callable[..., Any], arguments: Config) -> Any:
        if (class_weight := arguments.pop("class_weight", None)) is None:
            return method(**arguments)
        with self._class_weighted(class_weight, arguments) as weighted:
            return method(**weighted)

    def _class_weighted(
        self, class_weight: Any, arguments: Config
    ) -> contextlib.AbstractContextManager[Config]:
        """The other arguments of `fit`, with the class weights worked in."""
        raise ValueError(
            f"`class_weight` needs one class for each example, which a {type(self).__name__} does not have. "
            "Give the examples or their time steps a `sample_weight` instead."
        )

    def get_compile_config(self) -> Config:
        config = super().get_compile_config()
        if config:
            # Keras writes what "auto" meant on this backend, and on PyTorch the module of an optimizer
            # class that the other backends cannot import.
            config["jit_compile"] = self._jit_compile_asked
            _name_public_module(config["optimizer"])
        return config

    def compile_from_config(self, config: Config) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def save(
        self, filepath: PathLike, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """As `keras.Model.save`. If it fails, an earlier file at `filepath` stays intact.

        The file also keeps what you changed after making the model: `trainable` of any layer or single
        weight, a layer's dtype policy, quantization, regularizers, constraints, and the `rate`, `epsilon` or
        `activation` of a built-in Keras sublayer. On TensorFlow, `tf.train.Checkpoint` holds every weight
        too.

        If you freeze or quantize after `fit`, call `compile` again before you save. Otherwise, as in any
        Keras model, the optimizer has state for other weights, which loading skips with a warning.
        """
        _write_whole(super().save, filepath, overwrite, zipped=zipped, **kwargs)

    def save_weights(self, filepath: PathLike, overwrite: bool = True, **kwargs: Any) -> None:
        """As `keras.Model.save_weights`. If it fails, an earlier file at `filepath` stays intact."""
        _write_whole(super().save_weights, filepath, overwrite, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.load_weights`. Layers with LoRA can still be trained afterwards."""
        super().load_weights(*args, **kwargs)
        # Keras saves merged kernels and loads both factors as zeros, where neither has a gradient.
        for weight in self.weights:
            if weight.name in ("lora_kernel_a", "lora_embeddings_a") and not keras.ops.any(weight.value):
                weight.assign(keras.initializers.HeUniform()(weight.shape, weight.dtype))


def _by_name(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Config:
    arguments = inspect.signature(method).bind(*args, **kwargs).arguments
    return {name: value for name, value in arguments.items() if name != "self"}


def _name_public_module(optimizer: Any) -> None:
    if not isinstance(optimizer, dict):
        return
    if str(optimizer.get("module")).startswith("keras.") and hasattr(
        keras.optimizers, optimizer["class_name"]
    ):
        optimizer.update(module="keras.optimizers", registered_name=None)
    _name_public_module(optimizer["config"].get("inner_optimizer"))


def _write_whole(write: Callable[..., None], filepath: PathLike, overwrite: bool, **options: Any) -> None:
    path = Path(filepath).expanduser().resolve()
    # Keras itself handles remote stores, unzipped folders, and the question whether to overwrite.
    if "://" in str(filepath) or options.get("zipped") is False or (path.exists() and not overwrite):
        write(filepath, overwrite=overwrite, **options)
        return
    with staged(path.parent) as folder:
        write(folder / path.name, **options)
