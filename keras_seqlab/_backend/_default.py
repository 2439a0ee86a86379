"""The contract of a backend: each function, with what serves wherever a framework needs nothing else.

Those that raise `NotImplementedError` have no default.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np

from keras_seqlab._backend._threads import cores, in_threads  # noqa: F401
from keras_seqlab._internals import Export, export_on_the_stack
from keras_seqlab._types import (
    AdamStep,
    Backward,
    Forward,
    Function,
    HostRoutine,
    Named,
    Nested,
    ScanStep,
    Shape,
    Tensor,
)

COMPILES_EACH_SHAPE = True
COMPILES_CUDNN = True  # whether a model that calls it can still have `jit_compile=True`
HAS_CONVERTERS = False  # to ONNX and LiteRT, for any function
KEEPS_RAGGED_TARGETS = False  # whether `fit` hands them to the loss as they are, and not filled with zeros


# Loops and derivatives


def scan(step: ScanStep, carry: Nested, sequences: Nested, reverse: bool = False) -> tuple[Nested, Nested]:
    """Runs `carry, outputs = step(carry, slices)` along the first axis of the nested `sequences`.

    It returns the last carry and the stacked outputs. `reverse` walks from the end and stacks in place.
    """
    raise NotImplementedError


def lean_scan(step: ScanStep, carry: Tensor, sequences: tuple[Tensor, ...]) -> tuple[Tensor, Nested]:
    """`scan`, holding few arrays as large as the first sequence, which alone may need a gradient.

    The step's outputs are a tuple of tensors.
    """
    raise NotImplementedError


def with_gradient(forward: Forward, backward: Backward, inputs: Named) -> tuple[Tensor, ...]:
    """The `outputs` of `outputs, saved = forward(inputs)`, with first derivatives from `backward`.

    `backward(inputs, saved, output_gradients, wanted)` returns the gradients of the named `inputs`, and may
    leave out the names that are not `wanted`.
    """
    raise NotImplementedError


def vjp(function: Callable, primals: Nested) -> tuple[Nested, Callable, Nested]:
    """`outputs, pullback, extras` for `outputs, extras = function(primals)`, all nested.

    `pullback(u)` is `u J`, shaped like `primals`. It may be called often, and be differentiated by another
    `vjp`. The outermost one belongs inside `without_gradients`.
    """
    raise NotImplementedError


def vmap(function: Callable, arguments: Nested) -> Nested:
    """The stacked results of `function` for each slice along the first axis of `arguments`, at once."""
    raise NotImplementedError


def without_gradients(function: Function) -> Function:
    """The function, keeping nothing for a backward pass."""
    return function


def plain_kernels() -> AbstractContextManager:
    """Keeps the framework to kernels that have second derivatives."""
    return nullcontext()


def needs_one_loop(tensors: Sequence[Tensor]) -> bool:
    """Whether a second derivative for them is coming, from a compiler that cannot take it in nested loops."""
    return False


def primal(tensor: Tensor) -> Tensor:
    """The tensor as it is known outside the derivative that is being taken."""
    return tensor


def dense(gradient: Tensor) -> Tensor:
    """The gradient as an ordinary tensor, where the framework gave it as a row for each lookup."""
    return gradient


# Compiling


def compiled(function: Function, jit_compile: bool = False) -> Function:
    """The pure function, traced once for each set of shapes where that pays. The flag asks for XLA."""
    return function


def compiled_reader(function: Callable, variables: Sequence[keras.Variable]) -> Callable:
    """The same without gradients, for a function that reads the variables as they are at each call."""
    raise NotImplementedError


def holds_a_loop(function: Function) -> Function:
    """Keeps a function away from a compiler that would unroll its loop."""
    return function


def replayed_loop(goes_on: Callable[..., Tensor], turn: Callable[..., Nested], state: tuple) -> Nested:
    """`ops.while_loop` without gradients, for pure functions of `keras.ops`. Their Python may run once."""
    return keras.ops.while_loop(goes_on, turn, state)


def flags(ids: Tensor, size: int) -> Tensor:
    """(rows, size), true at each row's `ids`, (rows, count). A replayed loop can repeat it."""
    rows = ids.shape[0]
    places = keras.ops.reshape(ids + size * keras.ops.arange(rows, dtype="int32")[:, None], (-1, 1))
    counts = keras.ops.scatter(places, keras.ops.ones_like(places[:, 0]), (rows * size,))
    return keras.ops.reshape(counts > 0, (rows, size))


def predictor(model: keras.Model) -> Callable[[Nested], Nested]:
    """`model.predict_on_batch`, in a form that several threads may call. One at a time may ask for it."""
    model.make_predict_function()
    return model.predict_on_batch


def updater(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> Callable[[list[Tensor]], None]:
    """`optimizer.apply` for these weights, compiled."""
    raise NotImplementedError


def values(tensor: Tensor) -> np.ndarray | None:
    """The tensor as a NumPy array, or None inside compiled code, where it has no values yet."""
    raise NotImplementedError


def is_shape_probe(tensor: Tensor) -> bool:
    """Whether Keras made the tensor up, sizes included, to infer shapes."""
    return False


def require_sizes(tensor: Tensor, sizes: Sequence[Any], message: str) -> Tensor:
    """The tensor, with a check at run time of those leading `sizes` that compiled code leaves open."""
    return tensor


# Faster forms


def fused_lstm(inputs: Tensor, state: Nested, *weights: Tensor) -> tuple[Nested, Tensor] | None:
    """The final state and time-major outputs of a plain LSTM from the vendor's kernel, if there is one."""
    return None


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, *, causal: bool, heads_first: bool
) -> Tensor | None:
    """`softmax(Q Kᵀ / √depth) V` from a kernel that holds no scores, or None where there is none to use.

    All are (batch, time, heads, depth), except that `heads_first` keys and values have time and heads
    swapped. `allowed` broadcasts to (batch, heads, queries, keys), and is None if `causal`. A query that may
    see no key gets some finite result.
    """
    return None


def write_slots(slots: Tensor, index: Tensor, steps: Tensor, axis: int) -> Tensor:
    """`slots` with `steps` from `index` on along the axis. Steps that do not fit may land anywhere."""
    start = [index if at == axis else 0 for at in range(len(slots.shape))]
    return keras.ops.slice_update(slots, start, steps)


def keeping_products(step: ScanStep) -> ScanStep:
    """The step. Where that pays, its backward pass keeps the matrix products and computes the rest."""
    return step


def add_bias(logits: Tensor, bias: Tensor) -> Tensor:
    """`logits + bias` in few passes, for a very wide last axis. It may overwrite `logits`."""
    return logits + bias


def fused_ctc(plain: Callable, logs: Tensor, labels: Tensor, mask: Tensor | None, blank: int) -> Tensor:
    """CTC's log-likelihoods, as `plain` gives them for the other arguments, or a quicker equal."""
    return plain(logs, labels, mask, blank)


def shortcut(applies: Tensor, quick: Callable[[], Nested], general: Callable[[], Nested]) -> Nested:
    """`general()`, or `quick()` where the boolean scalar says that it gives the same."""
    return keras.ops.cond(applies, quick, general)


def crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    """`-log softmax(logits)[label]` along the last axis, in few passes over the logits."""
    raise NotImplementedError


def pays_for_each_call(layer: keras.Layer, inputs: Tensor) -> bool:
    """Whether Keras's Python runs anew at each call of the layer, and no hook or tracer waits for that."""
    return False


def may_bypass(layer: keras.Layer, inputs: Tensor) -> bool:
    """Whether no hook or exporter of the framework would miss the layer's own call and operations."""
    return keras.ops.is_tensor(inputs) and export_on_the_stack() is None


def affine(inputs: Tensor, kernel: Tensor, bias: Tensor | None, axes: int) -> Tensor:
    """`tensordot(inputs, kernel, axes) + bias` in the dtype of `inputs`, as one product of matrices."""
    ops, width = keras.ops, math.prod(kernel.shape[:axes])
    matrix = ops.cast(ops.reshape(kernel, (width, -1)), inputs.dtype)
    outputs = ops.matmul(ops.reshape(inputs, (-1, width)), matrix)
    if bias is not None:
        outputs = ops.add(outputs, ops.cast(ops.reshape(bias, (-1,)), inputs.dtype))
    return ops.reshape(outputs, (*ops.shape(inputs)[:-axes], *kernel.shape[axes:]))


def at_real_steps(function: Callable[[Tensor], Tensor], sequences: Tensor, mask: Tensor) -> Tensor:
    """`function(sequences)`, for a function that maps each step alone. Padded steps may get zeros instead."""
    return function(sequences)


def gelu(x: Tensor) -> Tensor:
    """The exact form."""
    return keras.activations.gelu(x)


def fused_norm(inputs: Tensor, gain: Tensor | None, offset: Tensor | None, epsilon: float) -> Tensor | None:
    """The layer norm over the last axis from one kernel, or None where there is none to use."""
    return None


def fuses_adam(weight: Tensor, gradient: Tensor) -> bool:
    """Whether `fused_adam` and `sum_of_squares` take a variable's value and this gradient of its shape."""
    return False


def fused_adam(step: AdamStep, weight: Tensor, gradient: Tensor, momentum: Tensor, velocity: Tensor) -> None:
    """Changes the weight and its moments in place, in few passes. The gradient stays as it is."""


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Of all their entries."""
    return sum(keras.ops.sum(keras.ops.square(tensor)) for tensor in tensors)


def is_same(first: Tensor, second: Tensor) -> bool:
    """`first is second`, except where a layer that is computed again might find otherwise."""
    return first is second


def is_plainly_full(mask: Tensor) -> bool:
    """Whether the mask is true throughout. It says False wherever finding out would cost time."""
    return False


# A whole sequence in one kernel


def device_type(tensor: Tensor) -> str:
    """Where the tensor is, or will be once it is computed: "cpu", "gpu" or another kind of device."""
    raise NotImplementedError


def has_cudnn(cell: str) -> bool:
    """Whether Keras's own "lstm" or "gru" would run on cuDNN in this process."""
    raise NotImplementedError


def is_hooked(layer: keras.Layer) -> bool:
    """Whether the framework waits to see the layer called as a whole."""
    return False


def shortcut_obstacle(tensors: Sequence[Tensor], asked: bool) -> str | None:
    """Why a kernel with first derivatives only cannot take these tensors, as a clause, or None.

    Nothing tells what will be done with a trace. So only Keras's own steps qualify, unless the user `asked`.
    """
    raise NotImplementedError


def call_host(routine: HostRoutine, inputs: Named) -> Named:
    """The routine's outputs. They have first derivatives, and what is saved for those goes when they do."""
    raise NotImplementedError


def with_higher_derivatives(outputs: Named, definition: Callable[[Named], Named], inputs: Named) -> Named:
    """A kernel's `outputs`, which equal `definition(inputs)`.

    Where a backward pass turns out to be differentiated or vectorized itself, it takes the definition.
    """
    return outputs


# Random numbers


def draws_slowly(tensor: Tensor) -> bool:
    """Whether the framework's own random numbers cost more than a hash, where the tensor lives."""
    raise NotImplementedError


def dropout_seed(layer: Any) -> Tensor:
    """Two integers for the layer's next draw, from where Keras's own dropout would take them."""
    return layer.seed_generator.next()


def replayable_seed(layer: Any) -> Any:
    """The `seed` for a draw of `keras.random` that has to come out the same if the model is recomputed."""
    return layer.seed_generator


def own_randomness(seed: int) -> AbstractContextManager:
    """Seeds, and then restores, the framework's global generators that layers draw from."""
    return nullcontext()


def generator_states() -> dict[str, np.ndarray]:
    """Those generators' states, by name."""
    return {}


def set_generator_states(states: dict[str, np.ndarray]) -> None:
    """Restores what `generator_states` gave."""


def reseed_generators(key: int) -> None:
    """Seeds those generators from their last seed and `key`, whatever was drawn in between."""


# Resuming, and several workers


def builds_in_the_first_step(model: keras.Model) -> bool:
    """Whether `fit` leaves variables unmade until its first step, and a callback may make them sooner."""
    return False


def forget_shapes(model: keras.Model) -> None:
    """Makes `model.train_function` round as if it had seen no batch yet."""


def idle_step(logs: Named, batches: int) -> Callable[..., Any]:
    """A `model.train_function` that takes that many batches, changes nothing and gives `logs`."""

    def step(iterator: Iterator) -> Named:
        for _ in range(batches):
            next(iterator)
        return logs

    return step


def process() -> tuple[int, int]:
    """This process's number and the number of processes. It refuses where Keras cannot train on several."""
    raise NotImplementedError


def after_opening_a_dataset() -> None:
    """Undoes what the framework does to the whole process when it begins to read a `PyDataset`."""


def mirrored_replicas() -> int:
    """The number of devices in the `tf.distribute` scope that is open, or 1."""
    return 1


def gather(octets: np.ndarray) -> np.ndarray:
    """Every process's vector of bytes, stacked. Each must call it, with the same length."""
    return octets[None]


# Checkpoints and export


def track(layer: keras.Layer, name: str, part: Any) -> None:
    """Shows a variable or a layer that is no attribute of `layer` to the framework's own checkpoints."""


def running_export() -> Export | None:
    """The export that is tracing this call, or None."""
    return export_on_the_stack()


def export_fault(export: Export) -> str | None:
    """The end of a sentence that says why a sequence layer cannot be exported so, or None."""
    return None


def exports_state(export: Export) -> bool:
    """Whether such an export carries a stateful layer's state from one call to the next."""
    return False


def may_reach_tf2onnx() -> bool:
    """Whether this call is being traced for an export that `tf2onnx` converts, now or later."""
    return False


def export_options(format: str, shapes: dict[str, str]) -> dict[str, Any]:
    """Further arguments of `export`, for inputs whose free axes are named in `shapes`."""
    return {}


def writes_onnx_operators() -> bool:
    """Whether this call is being traced for an export that takes `onnx_operator`."""
    return False


_NO_CONVERTERS = "ONNX and LiteRT files are written on the TensorFlow backend."


def onnx_operator(
    kind: str, inputs: Sequence[Tensor | None], outputs: Sequence[tuple[Shape, str]], **attributes: Any
) -> list[Tensor]:
    """The outputs of an ONNX operator, with these shapes and dtypes. They have values in the file only."""
    raise RuntimeError(_NO_CONVERTERS)


def mended_tf2onnx() -> AbstractContextManager:
    """Inside it, `tf2onnx` knows further operations, and keeps constants out of a file's inputs.

    Only with `HAS_CONVERTERS`, like the next two.
    """
    raise RuntimeError(_NO_CONVERTERS)


def function_to_onnx(function: Callable[[Named], Named], inputs: dict[str, keras.InputSpec]) -> Any:
    """An `onnx.ModelProto` whose inputs and outputs have the names of the function's."""
    raise RuntimeError(_NO_CONVERTERS)


def functions_to_litert(
    functions: dict[str, tuple[Callable[[Named], Named], dict[str, keras.InputSpec]]], int8: bool
) -> bytes:
    """A LiteRT file of built-in operators, with a signature for each function. They may read no variable."""
    raise RuntimeError(_NO_CONVERTERS)
