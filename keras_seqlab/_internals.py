"""What Keras does not promise: its private attributes, its call stack, and the methods that are patched.

`tests/test_internals.py` has a test for each, which fails when a new Keras changes it.
"""

import contextlib
import functools
import inspect
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import keras
from keras import tree

_TRAINER_METHODS = ("fit", "evaluate", "predict")
_BATCH_METHODS = ("train_on_batch", "test_on_batch", "predict_on_batch")
_DATA_ADAPTERS = "keras.src.trainers.data_adapters"
_KERAS_EXPORTERS = "keras.src.export."
_OTHER_EXPORTERS = {
    "tf2onnx.": "onnx",
    "jax2onnx.": "onnx",
    "torch.onnx.": "onnx",
    "tensorflow.python.saved_model.save": "saved_model",
}
_EXPORTERS = (_KERAS_EXPORTERS, *_OTHER_EXPORTERS)


# The call stack


class TrainerCall(NamedTuple):
    """A call of `fit`, `evaluate` or `predict` that has not returned yet."""

    method: str
    model: keras.Model
    x: Any
    y: Any
    class_weight: Any
    is_reading_shapes: bool  # TensorFlow is taking a dataset's shapes from its first two batches


def trainer_call() -> TrainerCall | None:
    """The innermost such call in this thread. Keras tells a dataset or a loss nothing of what it is for."""
    frame, is_reading_shapes = inspect.currentframe(), False
    while frame is not None:
        name = frame.f_code.co_name
        if name in (*_TRAINER_METHODS, "get_tf_dataset") and frame.f_globals["__name__"].startswith("keras."):
            if name in _TRAINER_METHODS and isinstance(model := frame.f_locals.get("self"), keras.Model):
                x, y, class_weight = map(frame.f_locals.get, ("x", "y", "class_weight"))
                return TrainerCall(name, model, x, y, class_weight, is_reading_shapes)
            is_reading_shapes |= name == "get_tf_dataset"
        frame = frame.f_back
    return None


class Export(NamedTuple):
    format: str  # "onnx", "saved_model", "torch" and so on
    fixed_length: bool  # whether the signature is known to leave nothing but the batch size open


def export_on_the_stack() -> Export | None:
    """Keras tells a layer nothing of an export, and the model around the layer may be the user's own."""
    outermost, frame = None, inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_EXPORTERS):
            outermost = frame
        frame = frame.f_back
    if outermost is None:
        return None
    module = outermost.f_globals["__name__"]
    for prefix, name in _OTHER_EXPORTERS.items():
        if module.startswith(prefix):
            return Export(name, fixed_length=False)
    name = module.removeprefix(_KERAS_EXPORTERS).removesuffix("_export_archive")
    shapes = [getattr(x, "shape", None) for x in tree.flatten(outermost.f_locals.get("input_signature"))]
    return Export(name, all(shape is not None and None not in tuple(shape)[1:] for shape in shapes))


def is_exporting_onnx_by_keras(least_opset: int) -> bool:
    """Whether `model.export` is writing ONNX, and was not asked for an older set of operators."""
    return any(
        (frame.f_locals.get("opset_version") or least_opset) >= least_opset
        for frame, _ in traceback.walk_stack(None)
        if (frame.f_globals.get("__name__"), frame.f_code.co_name)
        == (f"{_KERAS_EXPORTERS}onnx", "export_onnx")
    )


def is_called_from(package: str) -> bool:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(module).startswith(package) for module in callers)


def is_traced_by_the_trainer(framework: str) -> bool:
    """Whether `fit` or one of its like is running, and nothing but Keras's trainer has called the framework.

    Any other call into that package may be a transform, or a trace that is kept for some other use.
    """
    is_inside = False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        is_trainer = module.startswith("keras.src.backend.") and module.endswith(".trainer")
        if is_trainer and frame.f_code.co_name in (*_TRAINER_METHODS, *_BATCH_METHODS):
            return True
        if is_inside and not (is_trainer or module.startswith((framework, "contextlib"))):
            return False
        is_inside = module.startswith((framework, "contextlib"))
    return False


# Private attributes


def layers_in(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """`Model.layers` stops at the first level, and plain layers have no public list of their own."""
    return layer._flatten_layers(include_self=False, recursive=recursive)


def needs_no_wrapping(layer: keras.Layer, owner: keras.Layer, inputs: Any) -> bool:
    """From inside `owner.call`: whether `layer(inputs)` adds only masks and `training` to `layer.call`."""
    policy = layer.dtype_policy
    return (
        layer.built
        and policy.name == owner.dtype_policy.name
        and ((owner.autocast and layer.autocast) or policy.compute_dtype == policy.variable_dtype)
        and policy.compute_dtype == keras.backend.standardize_dtype(inputs.dtype)
        and policy.quantization_mode is None
        and layer.activity_regularizer is None
        and not layer._remat_mode
        and not is_calibrated(layer)
        and keras.distribution.distribution() is None
    )


def set_mask(tensor: Any, mask: Any) -> Any:
    """What a layer does with its output's mask, for a PyTorch tensor. A mask that is there already stays."""
    if getattr(tensor, "_keras_mask", None) is None:
        tensor._keras_mask = mask
    return tensor


def is_calibrated(layer: keras.Layer) -> bool:
    """Whether a quantizer is recording the layer's inputs. Keras 3.15 replaces `call` for that."""
    return getattr(layer, "_calibration_capture", None) is not None


def outermost_layer(layer: keras.Layer) -> keras.Layer:
    """From inside `layer.call`: the model whose call has led here, or else `layer`."""
    context = layer._get_call_context()
    if context.entry_layer is layer:
        layer._maybe_reset_call_context()  # the line above has made one, if `call` was called directly
    return context.entry_layer


def producer(tensor: Any) -> Any:
    """The layer or operation that made a symbolic tensor, or None."""
    history = getattr(tensor, "_keras_history", None)
    return None if history is None else history.operation


def is_implicit_mask(mask: Any, tensor: Any) -> bool:
    """Whether a symbolic mask is the tensor's own. Keras 3.15 records that one as an argument of the call."""
    return mask is not None and mask is getattr(tensor, "_keras_mask", None)


def has_symbolic_mask(tensor: Any) -> bool:
    """Whether a tensor of a Functional model's graph comes with a mask."""
    return getattr(tensor, "_keras_mask", None) is not None


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What `compile` was given, as objects. `get_compile_config` would serialize them."""
    return dict(model._compile_config.config) if model.compiled else {}


def remat_mode(layer: keras.Layer) -> str:
    """The mode of the `keras.RematScope` in which the layer was made."""
    return layer._remat_mode.mode


def cancel_remat(layer: keras.Layer) -> None:
    layer._remat_mode = None


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Sets the layer's flag, and leaves those of its weights and sublayers as they are."""
    layer._trainable = trainable


def copy_of_lambda(layer: keras.layers.Lambda) -> keras.layers.Lambda:
    options = {"name": layer.name, "dtype": layer.dtype_policy}
    return keras.layers.Lambda(layer.function, layer._output_shape, layer.mask, layer.arguments, **options)


def graph_of(model: Any) -> Any:
    """The Functional model that does all of `model`'s work, or None."""
    if isinstance(model, keras.Sequential):
        return model._functional if type(model).call is keras.Sequential.call else None
    is_functional = isinstance(model, keras.Model) and isinstance(model, keras.Function)
    return model if is_functional and type(model).call.__module__.startswith("keras.") else None


def calls_in(graph: keras.Model) -> Iterator[tuple[Any, tuple, dict[str, Any], list[keras.KerasTensor]]]:
    """Each operation of a Functional model with its arguments and outputs, in an order that can run."""
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in graph._nodes_by_depth[depth]:
            if node.operation and not node.is_input:
                yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def compiled_loss(model: keras.Model, loss: Any) -> keras.Loss | None:
    """A new object that pairs `loss`, or else the compiled one and its weights, with the model's outputs."""
    given = compile_arguments(model) if loss is None else {"loss": loss}
    stand_in = keras.Model(name="stand_in")
    stand_in.output_names = list(getattr(model, "output_names", None) or ()) or None
    stand_in.compile(None, given.get("loss"), given.get("loss_weights"), jit_compile=False)
    return stand_in._compile_loss


def scoring_with(model: keras.Model, compiled: Any, score: Callable[..., Any], added: list) -> keras.Model:
    """A stand-in for the model, with `added` for its layers' losses and `compiled` from `compiled_loss`.

    Its `compute_loss` calls `score(position, loss, y, y_pred, sample_weight)` for each output's part.
    """

    def adopt() -> None:
        entries = [
            entry._replace(loss=functools.partial(score, position, entry.loss))
            for position, entry in enumerate(compiled._flat_losses)
        ]
        vars(scoring).update(vars(compiled), _flat_losses=entries, _metrics=[None] * len(entries))

    def build(y: Any, y_pred: Any) -> None:
        compiled.build(y, y_pred)  # on its first call Keras pairs the losses with the outputs
        adopt()

    scoring = None if compiled is None else stand_in_for(compiled, build=build)
    if compiled is not None and compiled.built:
        adopt()
    return stand_in_for(model, _compile_loss=scoring, _losses_override=added)


def as_if_in(layer: Any, dtype: str) -> Any:
    return stand_in_for(layer, _dtype_policy=keras.DTypePolicy(dtype))


def with_sorted_keys(nested: Any) -> Any:
    """On PyTorch, Keras 3.15 flattens a dictionary inside another in the order in which it was written."""
    return tree.traverse(lambda _: None, nested)


def batches_done(optimizer: Any) -> int:
    """The count that a schedule sees. The public `iterations` leaves out the batches that accumulate."""
    return int(keras.ops.convert_to_numpy(getattr(optimizer, "inner_optimizer", optimizer)._iterations))


def schedule_of(optimizer: Any) -> Any:
    """The schedule, if the optimizer has one. The public `learning_rate` is its present value."""
    return getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)


def copy_decay_exclusions(optimizer: Any, copy: Any, variables: list[tuple[Any, Any]]) -> None:
    """`exclude_from_weight_decay` leaves no trace in a config. `variables` pairs old weights and new."""
    optimizer, copy = (getattr(each, "inner_optimizer", each) for each in (optimizer, copy))
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    if keys or pattern:
        excluded = [new for old, new in variables if optimizer._var_key(old) in keys]
        copy.exclude_from_weight_decay(excluded, pattern and [pattern.pattern])


def index_of(optimizer: keras.Optimizer, variable: Any) -> int:
    """The variable's place in the list that the optimizer was built for."""
    return optimizer._get_variable_index(variable)


def ready_for(optimizer: keras.Optimizer, variables: list[keras.Variable]) -> None:
    """Builds the optimizer as `apply` would, and refuses variables that it was not built for."""
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
    optimizer._check_variables_are_known(variables)


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    return optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)


def decay_weights(optimizer: keras.Optimizer, variables: list[keras.Variable], factor: float) -> None:
    """Keras's own step of weight decay, `factor` times as strong. It knows each backend's distribution."""
    if factor != 1:
        optimizer = stand_in_for(optimizer, weight_decay=optimizer.weight_decay * factor)
    keras.Optimizer._apply_weight_decay(optimizer, variables)


def in_stateless_scope() -> bool:
    with keras.StatelessScope(initialize_variables=False) as probe:
        return probe.original_scope is not None


def in_symbolic_scope() -> bool:
    """Whether Keras only wants shapes. On PyTorch it may find them by a call on tensors of ones."""
    with keras.SymbolicScope() as probe:
        return probe.original_scope is not None


def start_at_epoch(model: keras.Model, epoch: int | None) -> None:
    """From a callback, tells `fit` where to start, as Keras's own `BackupAndRestore` does."""
    model._initial_epoch = epoch


# Patched methods


def stand_in_for(original: Any, kind: type | None = None, **attributes: Any) -> Any:
    """An object that shares the original's attributes but these. `copy.copy` would save and load it."""
    stand_in: Any = object.__new__(kind or type(original))
    vars(stand_in).update(vars(original), **attributes)
    return stand_in


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while, unseen by the tracking of Keras and of the frameworks."""
    attributes, absent = vars(owner), object()
    before = attributes.get(name, absent)
    attributes[name] = value
    try:
        yield
    finally:
        if before is absent:
            del attributes[name]
        else:
            attributes[name] = before


def build_from_first_shape(layer: keras.Layer) -> None:
    """Makes a call give `build` the first tensor's shape alone, whatever else it may be given by hand."""
    signature = inspect.signature(layer.build)
    vars(layer)["build"].__signature__ = signature.replace(parameters=[*signature.parameters.values()][:1])


def replace_next_step(model: keras.Model, step: Callable[..., Any]) -> None:
    """From a callback, makes `fit` call `step` once in place of `model.train_function`."""
    train = model.train_function

    def once(*arguments: Any) -> Any:
        model.train_function = train
        return step(*arguments)

    model.train_function = once


def before_training(*watchers: Callable[[keras.Model, dict[str, Any]], None]) -> None:
    """Shows them each model that `fit` or `train_on_batch` is called on, and the arguments by name."""

    def watched(method: Callable) -> Callable:
        names = list(inspect.signature(method).parameters)[1:]

        @functools.wraps(method)
        def train(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
            for watch in watchers:
                watch(model, dict(zip(names, args, strict=False)) | kwargs)
            return method(model, *args, **kwargs)

        return train

    keras.Model.fit, keras.Model.train_on_batch = map(watched, (keras.Model.fit, keras.Model.train_on_batch))


def after_each_loss_on_jax(watch: Callable[[keras.Model, Any], None]) -> None:
    """Shows `watch` each model and its outputs, from inside the derivative of JAX's training step."""
    compute = getattr(keras.Model, "compute_loss_and_updates", None)
    if compute is None:
        return

    @functools.wraps(compute)
    def watched(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        loss, (unscaled_loss, outputs, *rest) = compute(model, *args, **kwargs)
        watch(model, outputs)
        return loss, (unscaled_loss, outputs, *rest)

    keras.Model.compute_loss_and_updates = watched


def defer_interrupts_on_jax(applies: Callable[[keras.Model], bool]) -> None:
    """Makes Ctrl-C wait for the end of the batch, while `fit` or one of its like runs such a model.

    A step that calls the host runs to its end before it returns. It has used up the old weights by then, so
    an interrupt in its course would leave the model with none. A second Ctrl-C does not wait.
    """

    def patient(method: Callable) -> Callable:
        @functools.wraps(method)
        def run(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
            is_main = threading.current_thread() is threading.main_thread()
            if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
                return method(model, *args, **kwargs)
            handler = _Interrupt(model, applies)
            signal.signal(signal.SIGINT, handler)
            try:
                result = method(model, *args, **kwargs)
            finally:
                if signal.getsignal(signal.SIGINT) is handler:
                    signal.signal(signal.SIGINT, signal.default_int_handler)
            if handler.is_waiting:
                raise KeyboardInterrupt
            return result

        return run

    if keras.backend.backend() == "jax":
        for name in (*_TRAINER_METHODS, *_BATCH_METHODS):
            setattr(keras.Model, name, patient(getattr(keras.Model, name)))


class _Interrupt:
    def __init__(self, model: keras.Model, applies: Callable[[keras.Model], bool]) -> None:
        self.model, self.applies, self.is_waiting = model, applies, False

    def __call__(self, number: int, interrupted: FrameType | None) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(interrupted)]
        modules = [str(frame.f_globals.get("__name__")) for frame in frames]
        between_steps = any(name.startswith(("keras.src.callbacks", _DATA_ADAPTERS)) for name in modules)
        if self.is_waiting or between_steps or not self.applies(self.model):
            raise KeyboardInterrupt
        self.is_waiting = True
        for frame, module in zip(frames, modules, strict=True):
            is_trainer = module.startswith("keras.") and frame.f_code.co_name in _TRAINER_METHODS
            if is_trainer and isinstance(
                found := frame.f_locals.get("callbacks"), keras.callbacks.CallbackList
            ):
                for stage in ("train", "test", "predict"):
                    setattr(found, f"on_{stage}_batch_end", functools.partial(self._stop, found))

    def _stop(self, callbacks: keras.callbacks.CallbackList, *_: Any) -> None:
        for each in ("train", "test", "predict"):  # the list may be the user's own
            vars(callbacks).pop(f"on_{each}_batch_end", None)
        self.model.jax_state_sync()
        raise KeyboardInterrupt
