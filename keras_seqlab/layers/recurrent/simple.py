"""The plain recurrent network."""

from typing import Any

from keras_seqlab._config import register
from keras_seqlab._types import Tensor
from keras_seqlab.layers.recurrent._loops import State
from keras_seqlab.layers.recurrent.base import Recurrent, common_options
from keras_seqlab.layers.recurrent.cell import Cell


@register
class SimpleRNN(Recurrent):
    """Elman's network, which has no gates. With `h'` for the previous time step's state:

        h = tanh(x W + h' U + b)

    It replaces `keras.layers.SimpleRNN`, and has the same arguments and weights: `kernel` (features, units),
    `recurrent_kernel` (units, units) and `bias` (units,). The state is `hidden`, which a trace also shows as
    `candidate`. `Recurrent` describes the arguments and the shapes.

    Example:
        >>> tuple(ksl.layers.SimpleRNN(8)(np.ones((2, 5, 3))).shape)
        (2, 8)
    """

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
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
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**common_options(locals()), **kwargs)

    def build_cell(self, input_dim: int) -> None:
        self.kernel = self.add_kernel((input_dim, self.units))
        self.recurrent_kernel = self.add_recurrent_kernel((self.units, self.units))
        self.bias = self.add_bias((self.units,))
        self.add_state("hidden", (self.units,))

    def step(self, projected: Tensor, state: State, cell: Cell) -> tuple[Tensor, State]:
        h = cell.gate("candidate", projected + cell.drop(state[0]) @ cell.recurrent_kernel, self.activation)
        return h, (h,)

    def _kernel_name(self) -> str | None:
        return "simple" if self._has_the_usual_activations() else None
