"""JAX. What differs from `_default`, which says what each function does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from keras_seqlab._backend._jax_attention import fused_attention  # noqa: F401
from keras_seqlab._backend._jax_shortcuts import (  # noqa: F401
    call_host,
    device_type,
    has_cudnn,
    shortcut_obstacle,
)
from keras_seqlab._internals import Export
from keras_seqlab._types import Backward, Forward, Function, Named, Nested, ScanStep, Tensor


def compiled(function: Function, jit_compile: bool = False) -> Function:
    return jax.jit(function)


def compiled_reader(function: Callable, variables: Sequence[keras.Variable]) -> Callable:
    @jax.jit
    def pure(values: list[Tensor], *arguments: Nested) -> Nested:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*arguments)

    return lambda *arguments: pure([variable.value for variable in variables], *arguments)


def predictor(model: keras.Model) -> Callable[[Nested], Nested]:
    # Keras's own function donates the weights' buffers, which another thread may be about to read.
    model.make_predict_function()
    own = model.predict_function  # Keras drops it when the model changes, and this one goes with it
    if not hasattr(own, "reading_only"):

        def step(state: Nested, inputs: Nested) -> Nested:
            return model.predict_step(state, (inputs,))[0]

        own.reading_only = jax.jit(step) if model.jit_compile and not model.run_eagerly else step
    state = [[v.value for v in group] for group in (model.trainable_variables, model.non_trainable_variables)]
    return lambda inputs: jax.tree.map(np.array, own.reading_only(state, inputs))


def updater(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> Callable[[list[Tensor]], None]:
    stateless = jax.jit(optimizer.stateless_apply)

    def update(gradient: list[Tensor]) -> None:
        state, old = ([each.value for each in group] for group in (optimizer.variables, weights))
        new, state = stateless(state, gradient, old)
        for variable, value in zip([*weights, *optimizer.variables], [*new, *state], strict=True):
            variable.assign(value)

    return update


def vjp(function: Callable, primals: Nested) -> tuple[Nested, Callable, Nested]:
    outputs, pullback, extras = jax.vjp(function, primals, has_aux=True)
    return outputs, lambda cotangents: pullback(cotangents)[0], extras


def vmap(function: Callable, arguments: Nested) -> Nested:
    return jax.vmap(function)(arguments)


def scan(step: ScanStep, carry: Nested, sequences: Nested, reverse: bool = False) -> tuple[Nested, Nested]:
    return jax.lax.scan(step, carry, sequences, reverse=reverse)


def lean_scan(step: ScanStep, carry: Tensor, sequences: tuple[Tensor, ...]) -> tuple[Tensor, Nested]:
    return scan(keeping_products(step), carry, sequences)


def with_gradient(forward: Forward, backward: Backward, inputs: Named) -> tuple[Tensor, ...]:
    def save(inputs: Named) -> Nested:
        outputs, saved = forward(inputs)
        return outputs, (inputs, saved)

    def differentiate(kept: Nested, output_gradients: tuple[Tensor, ...]) -> tuple[Named]:
        inputs, saved = kept
        return (dict.fromkeys(inputs) | backward(inputs, saved, output_gradients, inputs),)

    function = jax.custom_vjp(lambda inputs: forward(inputs)[0])
    function.defvjp(save, differentiate)
    return function(inputs)


def keeping_products(step: ScanStep) -> ScanStep:
    return jax.checkpoint(step, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)


def gelu(x: Tensor) -> Tensor:
    if x.dtype != np.float32:  # in 16 bits, `1 + erf` would lose too many digits
        return keras.activations.gelu(x)
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))  # JAX's own takes `erfc`, which is far slower


def add_bias(logits: Tensor, bias: Tensor) -> Tensor:
    if jax.default_backend() != "cpu":
        return logits + bias
    # The bias's gradient is then a product too. XLA's CPU code takes far longer over a sum down the rows.
    return logits + jax.numpy.ones((*logits.shape[:-1], 1), bias.dtype) @ bias[None]


@jax.custom_jvp
def crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    chosen = jax.numpy.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return jax.nn.logsumexp(logits, axis=-1) - chosen


@crossentropy.defjvp
def _crossentropy_tangent(primals: Nested, tangents: Nested) -> tuple[Tensor, Tensor]:
    # A comparison fuses with the softmax. The gather's own gradient would be a scatter into another array.
    logits, labels = primals
    is_label = jax.numpy.arange(logits.shape[-1]) == labels[..., None]
    slopes = jax.numpy.exp(logits - jax.nn.logsumexp(logits, axis=-1, keepdims=True)) - is_label
    return crossentropy(logits, labels), (slopes * tangents[0]).sum(axis=-1)


def draws_slowly(tensor: Tensor) -> bool:
    return jax.default_backend() == "cpu"


def primal(tensor: Tensor) -> Tensor:
    return getattr(tensor, "primal", tensor)


def values(tensor: Tensor) -> np.ndarray | None:
    return None if isinstance(tensor, jax.core.Tracer) else np.asarray(tensor)


def is_shape_probe(tensor: Tensor) -> bool:
    return not all(isinstance(size, int) for size in tensor.shape)


def idle_step(logs: Named, batches: int) -> Callable[..., Any]:
    def step(state: Nested, iterator: Iterator) -> tuple[Named, Nested]:
        # Later releases stack the batches of one execution into one item.
        for _ in range(batches if keras.version().startswith("3.15.") else 1):
            next(iterator)
        return logs, state

    return step


def process() -> tuple[int, int]:
    return (jax.process_index(), jax.process_count()) if jax.distributed.is_initialized() else (0, 1)


def gather(octets: np.ndarray) -> np.ndarray:
    return multihost_utils.process_allgather(octets) if process()[1] > 1 else octets[None]


def export_fault(export: Export) -> str | None:
    return "to ONNX on JAX, whose converter fails on its operations" if export.format == "onnx" else None


def export_options(format: str, shapes: dict[str, str]) -> dict[str, Any]:
    # Keras would give each input a length of its own, and JAX could not combine them.
    return {"jax2tf_kwargs": {"polymorphic_shapes": [shapes]}} if format == "tf_saved_model" else {}
