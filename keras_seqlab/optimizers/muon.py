"""Muon for a Transformer's matrices, and Adam for the rest."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_seqlab import _checks, _internals
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Tensor
from keras_seqlab.optimizers.bert import BertAdam

_INTO_HEADS = ("query", "key", "value", "gate")  # their kernels are (inputs, heads, depth)
_FEED_FORWARD = ("intermediate_dense", "gated_dense", "output_dense")


@register
class BertMuon(BertAdam):
    """Muon (Jordan et al. 2024) for a Transformer's weight matrices, and `BertAdam` for its other weights.

    Muon trains the matrices of attention layers and Transformer blocks, and the dense layer of BERT's masked
    language model head. For a matrix `w` with the gradient `g`:

        m = momentum*m + g
        w = w - learning_rate * (scale * √max(rows, columns) * orthogonalize(g + momentum*m) + weight_decay*w)

    `orthogonalize` brings a matrix's singular values close to 1. An attention kernel is treated as one matrix
    for all its heads, whereas `keras.optimizers.Muon` would skip it. Embeddings, biases, normalization
    weights and output layers are trained by `BertAdam`, whose arguments this class also takes.

    Args:
        momentum: The momentum of the matrices.
        scale: The approximate root mean square of a matrix's update, in units of the learning rate.

    Example:
        >>> optimizer = ksl.optimizers.BertMuon(1.5e-3)
    """

    def __init__(
        self,
        learning_rate: Any = 1.5e-3,
        *,
        momentum: float = 0.95,
        scale: float = 0.4,
        beta_2: float = 0.99,
        epsilon: float = 1e-8,
        bias_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, beta_2=beta_2, epsilon=epsilon, bias_correction=bias_correction, **kwargs
        )
        self.momentum = _checks.rate("momentum", momentum)
        self.scale = _checks.positive("scale", scale)

    def _add_moments(self, variables: list[keras.Variable]) -> None:
        self._rows = _matrix_rows(variables)
        self._momentums = self.add_optimizer_variables(variables, "momentum")
        self._velocities = [
            None if rows else self.add_variable_from_reference(variable, "velocity")
            for variable, rows in zip(variables, self._rows, strict=True)
        ]

    def _refuse_idle_options(self) -> None:
        super()._refuse_idle_options()
        if not any(self._rows):
            raise ValueError(
                "Muon applies to the matrices of attention layers and Transformer blocks, and this optimizer "
                "trains none. With LoRA or a frozen encoder, use `BertAdam`."
            )

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        index = _internals.index_of(self, variable)
        if not (rows := self._rows[index]):
            super().update_step(gradient, variable, learning_rate)
            return
        gradient, momentum = ops.cast(gradient, variable.dtype), self._momentums[index]
        total = momentum * self.momentum + gradient
        self.assign(momentum, total)
        matrix = ops.reshape(gradient + self.momentum * total, (rows, -1))
        size = self.scale * math.sqrt(max(matrix.shape)) * self._factor(variable)
        step = ops.cast(learning_rate, variable.dtype) * size * _orthogonalize(matrix)
        self.assign_sub(variable, ops.reshape(step, variable.shape))

    def get_config(self) -> Config:
        return super().get_config() | config_of(self, "momentum", "scale")


def _matrix_rows(variables: Sequence[keras.Variable]) -> tuple[int, ...]:
    """For each variable its rows as a matrix, or 0 if Adam trains it. The names of its layers tell."""
    paths = [["", "", *variable.path.split("/")] for variable in variables]
    blocks = [path[:-2] for path in paths if path[-2] == "intermediate_dense"]
    found = []
    for variable, (*owner, layer, name) in zip(variables, paths, strict=True):
        shape = tuple(variable.shape)
        is_inner = (layer in _FEED_FORWARD and owner in blocks) or [owner[-1], layer] == ["mlm_head", "dense"]
        if name != "kernel":
            found.append(0)
        elif is_inner or (layer in _INTO_HEADS and len(shape) == 3):
            found.append(shape[0])
        else:
            found.append(shape[0] * shape[1] if layer == "attention_output" and len(shape) > 2 else 0)
    return tuple(found)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, with the coefficients of Jordan et al. (2024)."""
    is_tall = matrix.shape[0] > matrix.shape[1]  # the products are smaller for a wide one
    x = ops.transpose(matrix) if is_tall else matrix
    x = x / (ops.sqrt(ops.sum(ops.square(x))) + 1e-7)
    for _ in range(5):
        square = ops.matmul(x, ops.transpose(x))
        x = 3.4445 * x + ops.matmul(-4.775 * square + 2.0315 * ops.matmul(square, square), x)
    return ops.transpose(x) if is_tall else x
