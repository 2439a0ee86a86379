"""Copies a model, with this library's layers in place of Keras's built-in (stock) ones."""

import inspect
import tempfile
import warnings
from typing import Any

import keras
from keras import layers, tree

from keras_seqlab import _habits, _internals
from keras_seqlab.layers import BRNN, GRU, LSTM, MultiHeadAttention, SimpleRNN
from keras_seqlab.models._comparing import differences

_NAMESAKES = {
    layers.LSTM: LSTM,
    layers.GRU: GRU,
    layers.SimpleRNN: SimpleRNN,
    layers.MultiHeadAttention: MultiHeadAttention,
}
_OF_CELLS = {layers.LSTMCell: LSTM, layers.GRUCell: GRU, layers.SimpleRNNCell: SimpleRNN}
_STOCK = (layers.RNN, layers.Bidirectional, layers.MultiHeadAttention)


def replace_layers(model: keras.Model) -> keras.Model:
    """Returns a copy of the model, with this library's recurrent and attention layers in place of Keras's.

    `LSTM`, `GRU`, `SimpleRNN`, an `RNN` of one of their cells, `Bidirectional` and `MultiHeadAttention` are
    replaced, also in nested models and in `TimeDistributed`. The copy has the same names, weights, states and
    outputs. Shared layers stay shared, and frozen ones stay frozen. If the model is compiled, the copy is
    compiled with the same settings, including `jit_compile`, and a new optimizer.

    A warning names each built-in layer that cannot be replaced, such as one inside a custom layer. Both
    models are then run on a test batch, with and without padding, and another warning says if they differ.
    That happens where the original treats padding as data. A warning also names each `TimeDistributed` that
    drops a mask, as it does in Keras 3.16, because the copy then treats padding as data too.

    To convert a single layer without its weights, pass its config to `from_config`, as in
    `ksl.layers.LSTM.from_config(layer.get_config())`. That keeps Keras's `zero_output_for_mask=False`.

    Args:
        model: A Sequential or Functional model. It is not changed.

    Example:
        >>> both_ways = keras.layers.Bidirectional(keras.layers.GRU(8))
        >>> stock = keras.Sequential([keras.Input((None, 3)), both_ways])
        >>> model, x = ksl.models.replace_layers(stock), np.ones((2, 5, 3))
        >>> type(model.layers[0]).__name__, bool(keras.ops.max(abs(model(x) - stock(x))) < 1e-5)
        ('BRNN', True)
    """
    if not _has_a_graph(model):
        raise ValueError(
            "`model` must be a Sequential or Functional model. In a class of your own, use `ksl.layers` "
            f"in place of `keras.layers` and move the weights with `set_weights`. Received: {model!r}"
        )
    copier = _Copier()
    copy = copier(model)
    if len(copy.weights) != len(model.weights):
        raise ValueError(
            f"'{model.name}' has {len(model.weights)} weights, and its copy would have {len(copy.weights)}. "
            "A layer holds weights that belong to another, as with a shared cell, or has some that its "
            "`get_config` and `build` do not make. Use `ksl.layers` in place of `keras.layers` in the "
            "model's code."
        )
    # Comparing the models cannot find a mask that both of them lose.
    for note in copier.notes + _habits.lost_masks(copy) + differences(model, copy):
        warnings.warn(note, stacklevel=2)
    return copy


class _Copier:
    """Copies each layer once, however often it is used."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._copies: dict[int, keras.Layer] = {}

    def __call__(self, layer: Any) -> Any:
        if not isinstance(layer, keras.Layer):  # an operation of `keras.ops`, which holds nothing
            return layer
        if id(layer) not in self._copies:
            self._copies[id(layer)] = self._model(layer) if _has_a_graph(layer) else self._layer(layer)
        return self._copies[id(layer)]

    def _model(self, model: keras.Model) -> keras.Model:
        # `clone_model` would compile from a config, which fails for a loss that is not registered.
        if isinstance(model, keras.Sequential):
            inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name) for x in _inputs_of(model)]
            copy = keras.Sequential([*inputs, *map(self, model.layers)], name=model.name)
        else:
            uncompiled = keras.Model(model.input, model.output, name=model.name)
            copy = keras.models.clone_model(uncompiled, clone_function=self)
        _internals.set_own_trainable(copy, model.trainable)
        if model.compiled:
            try:
                arguments = tree.map_structure(_fresh, _internals.compile_arguments(model))
            except (NotImplementedError, TypeError, ValueError) as error:
                self.notes.append(
                    f"The copy of '{model.name}' is not compiled, since its optimizer or a metric cannot be "
                    f"made again from its config ({str(error).strip()[:200]}). Call `compile` on it."
                )
            else:
                copy.compile(**arguments)
                pairs = list(zip(model.weights, copy.weights, strict=False))
                _internals.copy_decay_exclusions(model.optimizer, copy.optimizer, pairs)
        return copy

    def _layer(self, layer: keras.Layer) -> keras.Layer:
        options = {"name": layer.name, "dtype": layer.dtype_policy}
        if type(layer) is layers.TimeDistributed:
            copy = layers.TimeDistributed(self(layer.layer), **options)
        elif type(layer) is layers.Bidirectional and not layer.forward_layer.go_backwards:
            forward, backward = self(layer.forward_layer), self(layer.backward_layer)
            copy = BRNN(forward, layer.merge_mode, backward_layer=backward, **options)
        else:
            copy = self._ours(layer) or self._same(layer)
            _build_like(copy, layer)
            _move_state(layer, copy)
        copy.activity_regularizer = layer.activity_regularizer
        if layer.supports_masking and not copy.supports_masking:  # the user has set it by hand
            copy.supports_masking = True
        _internals.set_own_trainable(copy, layer.trainable)
        return copy

    def _ours(self, layer: keras.Layer) -> keras.Layer | None:
        config, kind = layer.get_config() if isinstance(layer, _STOCK) else {}, _NAMESAKES.get(type(layer))
        if type(layer) is layers.RNN and (kind := _OF_CELLS.get(type(layer.cell))):
            del config["cell"]
            config = layer.cell.get_config() | config
        if kind is None or _differs(layer):
            return None
        with keras.saving.custom_object_scope(_own_objects(layer)):
            return kind(**config)

    def _same(self, layer: keras.Layer) -> keras.Layer:
        parts = [layer, *_internals.layers_in(layer)]
        if stock := next((part for part in parts if isinstance(part, _STOCK)), None):
            where = "" if stock is layer else f", inside '{layer.name}',"
            reason = _differs(stock) or "it can only be replaced by editing the code"
            self.notes.append(f"The {type(stock).__name__} '{stock.name}'{where} stays as it is: {reason}.")
        if isinstance(layer, layers.Lambda):  # from its config, the function would lose its globals
            return _internals.copy_of_lambda(layer)
        try:
            config, taken = layer.get_config(), inspect.signature(type(layer).__init__).parameters
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in taken.values()):
                config = {
                    k: v for k, v in config.items() if k in taken or k not in ("name", "trainable", "dtype")
                }
            with keras.saving.custom_object_scope(_own_objects(layer)):
                copy = type(layer).from_config(config)
        except (NotImplementedError, TypeError) as error:
            raise ValueError(
                f"The {type(layer).__name__} '{layer.name}' cannot be copied from its config. Give it a "
                "`get_config` that returns its constructor's arguments, or use `ksl.layers` in place of "
                "`keras.layers` in the model's code."
            ) from error
        copy.name = layer.name
        return copy


def _has_a_graph(model: Any) -> bool:
    is_made_of_layers = isinstance(model, keras.Sequential | keras.Function) and isinstance(
        model, keras.Model
    )
    return is_made_of_layers and type(model).__module__.startswith("keras.")


def _inputs_of(model: keras.Sequential) -> list[keras.KerasTensor]:
    return getattr(model, "inputs", [])  # it has none until it is built


def _differs(layer: keras.Layer) -> str | None:
    """Why our layer could not give this stock layer's outputs, if it could not."""
    if isinstance(layer, layers.MultiHeadAttention):
        if layer.built and len(layer.get_build_config()["shapes_dict"]["query_shape"]) != 3:
            return "its replacement takes inputs of shape (batch, time, features) only"
        if any(
            part.quantization_mode or getattr(part, "lora_enabled", False)
            for part in _internals.layers_in(layer)
        ):
            return "it is quantized, or has LoRA"
    if isinstance(layer, layers.RNN) and layer.zero_output_for_mask and not layer.return_sequences:
        return "with `zero_output_for_mask` it returns zeros for a padded sequence, unlike its replacement"
    if isinstance(layer, layers.Bidirectional) and layer.forward_layer.go_backwards:
        return "`BRNN` needs its forward layer first"
    return None


def _own_objects(owner: Any) -> dict[str, Any]:
    """The user's functions and classes that the owner's config names, and that may not be registered."""
    parts = [owner, *_internals.layers_in(owner)] if isinstance(owner, keras.Layer) else [owner]
    things = [*parts, *(value for part in parts for value in vars(part).values() if callable(value))]
    kinds = [thing if hasattr(thing, "__name__") else type(thing) for thing in things]
    return {kind.__name__: kind for kind in kinds if not str(kind.__module__).startswith("keras.")}


def _build_like(copy: keras.Layer, layer: keras.Layer) -> None:
    if not layer.built or copy.built:
        return
    config = layer.get_build_config()
    if type(copy) in _OF_CELLS.values():
        copy.build(config.get("input_shape") or config["shapes_dict"]["sequences_shape"])
    else:
        copy.build_from_config(config)


def _move_state(layer: keras.Layer, copy: keras.Layer) -> None:
    if type(copy) is type(layer):
        for old, new in zip(*([each, *_internals.layers_in(each)] for each in (layer, copy)), strict=False):
            _internals.set_own_trainable(new, old.trainable)
            if hasattr(old, "save_assets"):  # such as a vocabulary from `adapt`
                with tempfile.TemporaryDirectory() as folder:
                    old.save_assets(folder)
                    new.load_assets(folder)
    for old, new in zip(layer.weights, copy.weights, strict=False):
        new.assign(old.numpy())
        new.trainable = old.trainable
    for part in [copy, *_internals.layers_in(copy)]:
        if isinstance(part, layers.Normalization) and part.built:
            part.finalize_state()
    if isinstance(layer, layers.RNN) and layer.states:
        for old, new in zip(tree.flatten(layer.states), tree.flatten(copy.states), strict=True):
            new.assign(old.numpy())


def _fresh(argument: Any) -> Any:
    """An argument of `compile` without what it has learned or counted."""
    if isinstance(argument, keras.optimizers.Optimizer | keras.Metric):
        with keras.saving.custom_object_scope(_own_objects(argument)):
            return type(argument).from_config(argument.get_config())
    return argument
