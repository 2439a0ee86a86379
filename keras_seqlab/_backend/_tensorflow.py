"""TensorFlow. What differs from `_default`, which says what each function does."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops.gradients_util import (
    POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER,
    PossibleTapeGradientTypes,
)

from keras_seqlab._backend._eager import python_scan
from keras_seqlab._backend._tensorflow_allocator import after_opening_a_dataset  # noqa: F401
from keras_seqlab._backend._tensorflow_exports import (  # noqa: F401
    function_to_onnx,
    functions_to_litert,
    mended_tf2onnx,
    onnx_operator,
    writes_onnx_operators,
)
from keras_seqlab._backend._tensorflow_shortcuts import (  # noqa: F401
    call_host,
    custom_gradient,
    device_type,
    has_cudnn,
    shortcut_obstacle,
    with_higher_derivatives,
)
from keras_seqlab._internals import Export, export_on_the_stack, is_called_from
from keras_seqlab._types import AdamStep, Backward, Forward, Function, Named, Nested, ScanStep, Tensor

COMPILES_CUDNN = False
HAS_CONVERTERS = True
KEEPS_RAGGED_TARGETS = True


def compiled(function: Function, jit_compile: bool = False) -> Function:
    return tf.function(function, jit_compile=jit_compile, autograph=False)


def compiled_reader(function: Callable, variables: Sequence[keras.Variable]) -> Callable:
    return compiled(function)


def updater(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> Callable[[list[Tensor]], None]:
    def update(gradient: list[Tensor]) -> None:
        optimizer.apply(gradient, weights)

    return compiled(update)


def vjp(function: Callable, primals: Nested) -> tuple[Nested, Callable, Nested]:
    primals = tf.nest.map_structure(tf.identity, primals)  # one tensor may stand in two places
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(primals)
        outputs, extras = function(primals)

    def pullback(cotangents: Nested) -> Nested:
        found = tape.gradient(
            tf.nest.flatten(outputs), primals, tf.nest.flatten(cotangents), unconnected_gradients="zero"
        )
        return tf.nest.map_structure(dense, found)

    return outputs, pullback, extras


def vmap(function: Callable, arguments: Nested) -> Nested:
    return tf.vectorized_map(function, arguments, warn=False)


def scan(step: ScanStep, carry: Nested, sequences: Nested, reverse: bool = False) -> tuple[Nested, Nested]:
    first = tf.nest.flatten(sequences)[0]
    if tf.executing_eagerly() or first.shape[0] == 1:  # an exported step then holds no loop
        return python_scan(step, carry, sequences, reverse, tf.unstack, tf.stack)
    if reverse and running_export():  # `tf2onnx` stacks outputs as they come, whatever index they are given
        carry, outputs = scan(step, carry, _reversed(sequences))
        return carry, _reversed(outputs)

    steps = first.shape[0] or tf.shape(first)[0]

    def array_of(element: Tensor) -> tf.TensorArray:
        return tf.TensorArray(element.dtype, size=steps, element_shape=element.shape)

    # This step only shows the outputs' structure. Nothing reads it, so it is pruned.
    _, sample = step(carry, tf.nest.map_structure(lambda x: x[0], sequences))
    if is_called_from("tensorflow.python.ops.parallel_for."):
        # `tf.vectorized_map` cannot convert the gradient of a list that is read. This one is slower.
        readers = tf.nest.map_structure(lambda x: partial(tf.gather, x), sequences)
    else:
        readers = tf.nest.map_structure(lambda x: array_of(x[0]).unstack(x).read, sequences)

    def body(count: Tensor, old: Nested, arrays: Nested) -> tuple[Tensor, Nested, Nested]:
        time = steps - 1 - count if reverse else count
        new, outputs = step(old, tf.nest.map_structure(lambda read: read(time), readers))
        for before, after in zip(tf.nest.flatten(old), tf.nest.flatten(new), strict=True):
            after.set_shape(before.shape)
        return count + 1, new, tf.nest.map_structure(lambda array, y: array.write(time, y), arrays, outputs)

    def stack(array: tf.TensorArray) -> Tensor:
        stacked = array.stack()
        stacked.set_shape(first.shape[:1].concatenate(array.element_shape))
        return stacked

    _, carry, arrays = tf.while_loop(
        lambda count, *_: count < steps,
        body,
        (0, carry, tf.nest.map_structure(array_of, sample)),
        maximum_iterations=steps,  # XLA sizes the gradient's buffers from it
    )
    return carry, tf.nest.map_structure(stack, arrays)


def lean_scan(step: ScanStep, carry: Tensor, sequences: tuple[Tensor, ...]) -> tuple[Tensor, Nested]:
    return scan(step, carry, sequences)


def _reversed(sequences: Nested) -> Nested:
    return tf.nest.map_structure(lambda x: tf.reverse(x, [0]), sequences)


def with_gradient(forward: Forward, backward: Backward, inputs: Named) -> tuple[Tensor, ...]:
    if tf.executing_eagerly():
        return forward(inputs)[0]  # a tape would miss the saved tensors, and get second derivatives wrong

    def function(*tensors: Tensor) -> Nested:
        named = dict(zip(inputs, tensors, strict=True))
        outputs, saved = forward(named)

        def differentiate(*output_gradients: Tensor) -> list[Tensor | None]:
            dense = tuple(
                tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
                for output, gradient in zip(outputs, output_gradients, strict=True)
            )
            return list(map(backward(named, saved, dense, named).get, named))

        return outputs, differentiate

    return tuple(custom_gradient(function, [*map(tf.convert_to_tensor, inputs.values())]))


def fuses_adam(weight: Tensor, gradient: Tensor) -> bool:
    is_alone = not (tf.distribute.has_strategy() or isinstance(weight, tf.distribute.DistributedValues))
    is_dense = isinstance(gradient, tf.Tensor) and gradient.shape.is_fully_defined()
    return is_alone and is_dense and weight.dtype == gradient.dtype == tf.float32


def fused_adam(step: AdamStep, weight: Tensor, gradient: Tensor, momentum: Tensor, velocity: Tensor) -> None:
    if step.decay is not None:
        weight.assign(weight * (1 - step.decay), read_value=False)
    tf.raw_ops.ResourceApplyAdam(
        var=weight.handle,
        m=momentum.handle,
        v=velocity.handle,
        beta1_power=0.0,  # nothing is left to correct
        beta2_power=0.0,
        lr=step.rate,
        beta1=step.beta_1,
        beta2=step.beta_2,
        epsilon=step.epsilon,
        grad=gradient if step.scale is None else gradient * step.scale,
    )


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    return 2 * tf.add_n([tf.nn.l2_loss(tensor) for tensor in tensors])


def crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def draws_slowly(tensor: Tensor) -> bool:
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def needs_one_loop(tensors: Sequence[Tensor]) -> bool:
    if tf.executing_eagerly() or tf.__internal__.get_enclosing_xla_context() is None:
        return False
    return PossibleTapeGradientTypes(list(tensors)) == POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER


def dense(gradient: Tensor) -> Tensor:
    return tf.convert_to_tensor(gradient)


def values(tensor: Tensor) -> np.ndarray | None:
    return None if tf.is_symbolic_tensor(tensor) else np.asarray(tensor)


def running_export() -> Export | None:
    return None if tf.executing_eagerly() else export_on_the_stack()


def require_sizes(tensor: Tensor, sizes: Sequence[Any], message: str) -> Tensor:
    known, count = [size if isinstance(size, int) else None for size in sizes], len(sizes)
    if not tf.is_symbolic_tensor(tensor) or None not in (*known, *tensor.shape[:count]):
        return tensor
    if None in known and may_reach_tf2onnx():  # it merges adjacent reshapes wrongly
        return tensor
    shape, wanted = tf.shape(tensor), tf.stack(list(sizes))
    with tf.control_dependencies([tf.debugging.assert_equal(shape[:count], wanted, message=message)]):
        # XLA drops assertions, but refuses a reshape that does not fit. If Grappler could read that one's
        # sizes, it would take them for the tensor's, and drop the assertion too.
        unreadable = tf.maximum(wanted, -shape[:count])
        sized = tf.reshape(tensor, tf.concat([unreadable, shape[count:]], axis=0))
    sized.set_shape([old if new is None else new for old, new in zip_longest(tensor.shape, known)])
    return sized


def track(layer: keras.Layer, name: str, part: Any) -> None:
    # Keras would count a bare variable among the layer's weights.
    layer._track_trackable(tf.train.Checkpoint(part=part), name, overwrite=True)


def forget_shapes(model: keras.Model) -> None:
    # From its second shape on, the step is traced with free sizes, and then gets other kernels.
    model.make_train_function(force=True)


def process() -> tuple[int, int]:
    if isinstance(tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy):
        raise NotImplementedError(
            "Keras's `fit` does not work under `MultiWorkerMirroredStrategy`. Use `MirroredStrategy` on one "
            "host, or JAX or PyTorch on several."
        )
    return 0, 1


def mirrored_replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def builds_in_the_first_step(model: keras.Model) -> bool:
    return model.distribute_strategy.num_replicas_in_sync == 1


def exports_state(export: Export) -> bool:
    return export.format == "saved_model"


def may_reach_tf2onnx() -> bool:
    return running_export() is not None
