"""An LSTM along time and another along depth."""

from typing import Any

from keras import ops

from keras_seqlab import _checks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Tensor
from keras_seqlab.layers.recurrent._loops import State
from keras_seqlab.layers.recurrent.base import Recurrent
from keras_seqlab.layers.recurrent.cell import Cell


@register
class GridLSTM(Recurrent):
    """The two-dimensional Grid LSTM of Kalchbrenner et al. (2015), over time and depth.

    Each level takes `(h_T', c_T')` from the previous time step and `(h_D, c_D)` from the level below:

        h_T, c_T = LSTM_T([h_D, h_T'], c_T')     on to the next time step
        h_D, c_D = LSTM_D([h_D, h_T ], c_D )     up to the next level

    At the bottom, `[h_D, c_D] = x W + b`. The output is the top level's `h_D`.

    The first weights are `kernel` (features, 2 units) and `bias`. Each level `l` then has three weights for
    `LSTM_T`, laid out as in `LSTM`. They are `time_kernel_<l>`, which multiplies `h_D`,
    `time_recurrent_kernel_<l>`, which multiplies `h_T`, and `time_bias_<l>`. The same three follow for
    `LSTM_D`, with `depth` in their names. The states `hidden` and `cell` are `h_T` and `c_T`, each of shape
    (batch, depth, units).

    A trace names each gate of `LSTM` with its axis and level, as in `time_forget_gate_0` and
    `depth_candidate_1`. `Recurrent` describes the common arguments and the shapes.

    Args:
        depth: The number of levels.
        tied: All levels use the weights of level 0. `LSTM_T` and `LSTM_D` stay distinct.
        depth_priority: `LSTM_D` reads the new `h_T`. If False, it reads `h_T'`.
        unit_forget_bias: Start the forget gates' biases at 1.

    Example:
        >>> layer = ksl.layers.GridLSTM(8, depth=3, tied=True)
        >>> tuple(layer(np.ones((2, 5, 4))).shape), len(layer.weights)
        ((2, 8), 8)
    """

    def __init__(
        self,
        units: int,
        *,
        depth: int = 2,
        tied: bool = False,
        depth_priority: bool = True,
        unit_forget_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        self.depth = _checks.count("depth", depth)
        self.tied = tied
        self.depth_priority = depth_priority
        self.unit_forget_bias = unit_forget_bias

    def build_cell(self, input_dim: int) -> None:
        units = self.units
        forget = slice(units, 2 * units) if self.unit_forget_bias else None
        self.kernel = self.add_kernel((input_dim, 2 * units))
        self.bias = self.add_bias((2 * units,))
        for level in range(1 if self.tied else self.depth):
            for axis in ("time", "depth"):
                self.add_kernel((units, 4 * units), f"{axis}_kernel_{level}")
                self.add_recurrent_kernel((units, 4 * units), f"{axis}_recurrent_kernel_{level}")
                self.add_bias((4 * units,), f"{axis}_bias_{level}", ones=forget)
        self.add_state("hidden", (self.depth, units))
        self.add_state("cell", (self.depth, units))

    def step(self, projected: Tensor, state: State, cell: Cell) -> tuple[Tensor, State]:
        fed_back, old_cs = ops.unstack(cell.drop(state[0]), axis=1), ops.unstack(state[1], axis=1)
        h_depth, c_depth = ops.split(projected, 2, axis=-1)
        hs, cs = [], []
        for level in range(self.depth):
            h_time, c_time = self._lstm("time", level, h_depth, fed_back[level], old_cs[level], cell)
            beside = h_time if self.depth_priority else fed_back[level]
            h_depth, c_depth = self._lstm("depth", level, h_depth, beside, c_depth, cell)
            hs.append(h_time)
            cs.append(c_time)
        return h_depth, (ops.stack(hs, axis=1), ops.stack(cs, axis=1))

    def _lstm(
        self, axis: str, level: int, h_depth: Tensor, h_time: Tensor, old_c: Tensor, cell: Cell
    ) -> tuple[Tensor, Tensor]:
        def weight(name: str) -> Tensor:
            return cell.weights[f"{axis}_{name}_{0 if self.tied else level}"]

        weighted = h_depth @ weight("kernel") + h_time @ weight("recurrent_kernel")
        a_i, a_f, a_g, a_o = ops.split(weighted + weight("bias") if self.use_bias else weighted, 4, axis=-1)
        i = cell.gate(f"{axis}_input_gate_{level}", a_i, self.recurrent_activation)
        f = cell.gate(f"{axis}_forget_gate_{level}", a_f, self.recurrent_activation)
        g = cell.gate(f"{axis}_candidate_{level}", a_g, self.activation)
        o = cell.gate(f"{axis}_output_gate_{level}", a_o, self.recurrent_activation)
        c = f * old_c + i * g
        return o * self.activation(c), c

    def get_config(self) -> Config:
        return super().get_config() | config_of(self, "depth", "tied", "depth_priority", "unit_forget_bias")
