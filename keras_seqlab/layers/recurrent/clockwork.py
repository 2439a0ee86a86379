"""A plain recurrent network whose modules update at different periods."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import ops

from keras_seqlab import _checks
from keras_seqlab._config import register
from keras_seqlab._types import Config, Tensor
from keras_seqlab.layers.recurrent._loops import State
from keras_seqlab.layers.recurrent.base import Recurrent
from keras_seqlab.layers.recurrent.cell import Cell


@register
class ClockworkRNN(Recurrent):
    """The Clockwork RNN of Koutník et al. (2014), whose units form modules that update at different periods.

    At time step `t`, with `h'` for the previous state, module `k` of period `T_k` computes:

        h_k = tanh(x W_k + Σ_{j ≥ k} h_j' U_jk + b_k)    if t mod T_k = 0
        h_k = h_k'                                       otherwise

    So slow modules feed fast ones, and never the reverse. `t` counts the non-padding time steps from 0.

    The weights are `kernel` (features, units), a matrix `recurrent_kernel_<k>` for each module, and `bias`
    (units,). That matrix has a row for each unit of module `k` and of the slower modules. The states are
    `hidden` and `clock`, which is `t` as an int32 of shape (batch,). A trace shows the `tanh` as `candidate`.
    `Recurrent` describes the common arguments and the shapes.

    Args:
        periods: One for each module, in increasing order. The units are divided equally among the modules.

    Example:
        >>> layer = ksl.layers.ClockworkRNN(6, periods=(1, 2, 4))
        >>> tuple(layer(np.ones((2, 5, 3))).shape), [tuple(weight.shape) for weight in layer.weights]
        ((2, 6), [(3, 6), (6, 2), (4, 2), (2, 2), (6,)])
    """

    def __init__(self, units: int, *, periods: Iterable[int] = (1, 2, 4, 8), **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        listed = [_checks.count("periods", each) for each in periods] if np.iterable(periods) else []
        if not listed or listed != sorted(set(listed)):
            raise ValueError(
                f"`periods` must be increasing integers, such as (1, 2, 4, 8). Received: periods={periods!r}"
            )
        self.periods = tuple(listed)
        self._module_units, spare = divmod(self.units, len(listed))
        if spare:
            raise ValueError(
                f"{units} units do not divide among the {len(listed)} periods {tuple(listed)}. Use a "
                f"multiple of {len(listed)}, such as units={units - spare + len(listed)}."
            )

    def build_cell(self, input_dim: int) -> None:
        self.kernel = self.add_kernel((input_dim, self.units))
        for module in range(len(self.periods)):
            shape = (self.units - module * self._module_units, self._module_units)
            self.add_recurrent_kernel(shape, f"recurrent_kernel_{module}")
        self.bias = self.add_bias((self.units,))
        self.add_state("hidden", (self.units,))
        self.add_state("clock", (), "int32")

    def step_weights(self) -> dict[str, Tensor]:
        weights = super().step_weights()
        columns = [
            ops.pad(weights.pop(f"recurrent_kernel_{module}"), ((module * self._module_units, 0), (0, 0)))
            for module in range(len(self.periods))
        ]
        periods = ops.convert_to_tensor(np.repeat(self.periods, self._module_units), "int32")
        return weights | {"recurrent_kernel": ops.concatenate(columns, axis=1), "unit_periods": periods}

    def step(self, projected: Tensor, state: State, cell: Cell) -> tuple[Tensor, State]:
        old_h, clock = state
        g = cell.gate("candidate", projected + cell.drop(old_h) @ cell.recurrent_kernel, self.activation)
        h = ops.where(clock[:, None] % cell.unit_periods > 0, old_h, g)
        return h, (h, clock + 1)

    def get_config(self) -> Config:
        return {**super().get_config(), "periods": list(self.periods)}
