"""What RTRL can follow: layers and losses that treat each step of each sequence independently."""

from typing import NoReturn

import keras
import numpy as np
from keras import layers

from keras_seqlab._types import Nested, Shape, Tensor
from keras_seqlab.gradients import _forward
from keras_seqlab.gradients._losses import Term
from keras_seqlab.layers import Recurrent, _stepwise
from keras_seqlab.layers._graph import Call
from keras_seqlab.layers._stepwise import ROWS, STEPS, described, random_values, treats_alone


def refuse(reason: str, remedy: str = "Use `gradients.bptt`.") -> NoReturn:
    raise ValueError(f"RTRL cannot give this gradient: {reason}. {remedy}")


def check_direction(layer: keras.Layer) -> None:
    if fault := _stepwise.fault_of_direction(layer):
        refuse(fault)
    if isinstance(layer, layers.RNN):
        refuse(
            f"{described(layer)} is one of Keras's own recurrent layers, which do not expose their step "
            "function",
            "Use the layer of the same name in `ksl.layers`, which takes the same weights.",
        )


def check_call(call: Call, leading: int) -> None:
    """Refuses a call that may mix entries along its tensors' `leading` axes: batch, or batch and time."""
    if not _stepwise.is_known(call):
        refuse(
            f"{described(call.operation)} is not known to treat each time step independently. Attention, "
            "convolutions, pooling and positional encodings do not",
            "If this layer does, list it in `per_step`. Otherwise use `gradients.bptt`.",
        )
    if fault := _stepwise.fault_of_call(call, leading):
        refuse(fault)


def check_cell(layer: Recurrent) -> None:
    if fault := _stepwise.fault_of_cell(layer):
        refuse(fault)


def check_loss(term: Term, output_shape: Shape) -> None:
    """Refuses the loss of an output over time, unless it scores each step alone."""
    y = np.random.default_rng(0).integers(2, size=(ROWS, STEPS, *term.y.shape[2:])).astype(term.y.dtype)
    y_pred = random_values((ROWS, STEPS, *output_shape[2:]), term.loss.dtype)

    def losses(pair: Nested) -> Tensor:
        return term._replace(y=pair[0], y_pred=pair[1], sample_weight=None).unreduced()

    try:
        is_per_step = treats_alone(losses, (_forward.tensors(y), y_pred), 2, rows_too=False)
    except Exception as error:  # each framework has its own for shapes that do not fit
        raise ValueError(
            f"RTRL cannot give this gradient: the loss '{term.loss.name}' fails on single steps, with "
            f"targets of shape {term.y.shape} for outputs of shape {tuple(output_shape)}."
        ) from error
    if not is_per_step:
        refuse(
            f"the loss '{term.loss.name}' does not give a separate value for each sequence and time step",
            f"The targets have the shape {term.y.shape}; if they lack the outputs' last axis, add it. "
            "For a loss of whole sequences use `gradients.bptt`.",
        )
