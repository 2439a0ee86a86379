"""The gated recurrent unit, in both its forms."""

from typing import Any

from keras import ops

from keras_seqlab._config import register
from keras_seqlab._types import Config, Tensor
from keras_seqlab.layers.recurrent._loops import State
from keras_seqlab.layers.recurrent.base import Recurrent, common_options
from keras_seqlab.layers.recurrent.cell import Cell


@register
class GRU(Recurrent):
    """The gated recurrent unit of Cho et al. (2014). With `h'` for the previous time step's state:

        z = σ(x W_z + h' U_z + b_z)    r = σ(x W_r + h' U_r + b_r)    h = z*h' + (1 - z)*g

        g = tanh(x W_g + b_g + r*(h' U_g + b_u))     reset after, as in cuDNN and PyTorch
        g = tanh(x W_g + (r*h') U_g + b_g)           reset before, as in the paper

    It replaces `keras.layers.GRU`, and has the same arguments and weights: `kernel` (features, 3 units),
    `recurrent_kernel` (units, 3 units) and `bias`, with blocks in the order z, r, g. The state is `hidden`,
    and a trace has the gates `update_gate`, `reset_gate` and `candidate`. `Recurrent` describes the common
    arguments and the shapes.

    Args:
        reset_after: Apply `r` after the product with `U_g`. Then `bias` is (2, 3 units), with one row for
            each product. Otherwise it is (3 units,). Weights cannot be converted between the two forms.

    Example:
        >>> layer = ksl.layers.GRU(8)
        >>> tuple(layer(np.ones((2, 5, 3))).shape), tuple(layer.bias.shape)
        ((2, 8), (2, 24))
    """

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        reset_after: bool = True,
        use_cudnn: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**common_options(locals()), **kwargs)
        self.reset_after = reset_after

    def build_cell(self, input_dim: int) -> None:
        width = 3 * self.units
        self.kernel = self.add_kernel((input_dim, width))
        self.recurrent_kernel = self.add_recurrent_kernel((self.units, width))
        self.bias = self.add_bias((2, width) if self.reset_after else (width,))
        self.add_state("hidden", (self.units,))

    def step_weights(self) -> dict[str, Tensor]:
        weights = super().step_weights()
        if not self.reset_after:
            blocks = ops.split(weights["recurrent_kernel"], [2 * self.units], axis=1)
            weights["gate_kernel"], weights["candidate_kernel"] = blocks
        elif self.use_bias:
            weights["bias"], weights["recurrent_bias"] = ops.unstack(weights["bias"])
        return weights

    def step(self, projected: Tensor, state: State, cell: Cell) -> tuple[Tensor, State]:
        (old_h,) = state
        fed_back = cell.drop(old_h)
        x_z, x_r, x_g = ops.split(projected, 3, axis=-1)
        if self.reset_after:
            weighted = fed_back @ cell.recurrent_kernel
            h_z, h_r, h_g = ops.split(weighted + cell.recurrent_bias if self.use_bias else weighted, 3, -1)
        else:
            h_z, h_r = ops.split(fed_back @ cell.gate_kernel, 2, axis=-1)

        z = cell.gate("update_gate", x_z + h_z, self.recurrent_activation)
        r = cell.gate("reset_gate", x_r + h_r, self.recurrent_activation)
        recalled = r * h_g if self.reset_after else (r * fed_back) @ cell.candidate_kernel
        g = cell.gate("candidate", x_g + recalled, self.activation)
        h = z * old_h + (1 - z) * g
        return h, (h,)

    def _kernel_name(self) -> str | None:
        name = "gru_reset_after" if self.reset_after else "gru_reset_before"
        return name if self._has_the_usual_activations() else None

    def get_config(self) -> Config:
        return {**super().get_config(), "reset_after": self.reset_after}
