"""A stack of LSTMs whose cells are joined by gates."""

from typing import Any

from keras import ops

from keras_seqlab import _checks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Nested, Tensor
from keras_seqlab.layers.recurrent._loops import State
from keras_seqlab.layers.recurrent.base import Recurrent
from keras_seqlab.layers.recurrent.cell import Cell


@register
class DepthGatedLSTM(Recurrent):
    """The depth-gated LSTM of Yao et al. (2015), a stack in which each level also reads the cell state below.

    At each level, `x` and `c↓` are the output and the cell state of the level below at the same time step.
    `c'`, `i`, `f`, `g` and `o` are as in `LSTM`:

        d = σ(x W_d + p_d*c' + q_d*c↓ + b_d)    c = d*c↓ + f*c' + i*g    h = o*tanh(c)

    The output is the top level's `h`. Level `l` has the weights `kernel_<l>` (features or units, 5 units),
    `recurrent_kernel_<l>` (units, 4 units) and `bias_<l>` (5 units,), in the order i, f, g, o, d, and
    `depth_peepholes_<l>` with the rows `p_d` and `q_d`. Level 0 is a plain LSTM, without `d`. The states,
    `hidden` and `cell`, are (batch, depth, units).

    A trace has the gates of `LSTM` and `depth_gate`, each followed by its level, as in `depth_gate_1`.
    `Recurrent` describes the common arguments and the shapes.

    Args:
        depth: The number of levels.
        gate_inputs: Give level 0 a depth gate too, whose `c↓` is `x` times one more weight, `input_map`.
        unit_forget_bias: Start the forget gates' biases at 1.

    Example:
        >>> layer = ksl.layers.DepthGatedLSTM(8, depth=3, return_state=True)
        >>> output, hidden, cell = layer(np.ones((2, 5, 4)))
        >>> tuple(output.shape), tuple(cell.shape)
        ((2, 8), (2, 3, 8))
    """

    def __init__(
        self,
        units: int,
        *,
        depth: int = 2,
        gate_inputs: bool = False,
        unit_forget_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        self.depth = _checks.count("depth", depth)
        self.gate_inputs = gate_inputs
        self.unit_forget_bias = unit_forget_bias

    def build_cell(self, input_dim: int) -> None:
        units = self.units
        forget = slice(units, 2 * units) if self.unit_forget_bias else None
        for level in range(self.depth):
            gated = level > 0 or self.gate_inputs
            width = (5 if gated else 4) * units
            self.add_kernel((units if level else input_dim, width), f"kernel_{level}")
            self.add_recurrent_kernel((units, 4 * units), f"recurrent_kernel_{level}")
            self.add_bias((width,), f"bias_{level}", ones=forget)
            if gated:
                self.add_weight(name=f"depth_peepholes_{level}", shape=(2, units), initializer="zeros")
        if self.gate_inputs:
            self.add_kernel((input_dim, units), "input_map")
        self.add_state("hidden", (self.depth, units))
        self.add_state("cell", (self.depth, units))

    def project(self, inputs: Tensor, cell: Cell) -> Nested:
        below = {"cell": ops.matmul(inputs, cell.input_map)} if self.gate_inputs else {}
        return {"weighted": self._weigh(inputs, 0, cell), **below}

    def step(self, projected: Nested, state: State, cell: Cell) -> tuple[Tensor, State]:
        fed_back, old_cs = ops.unstack(cell.drop(state[0]), axis=1), ops.unstack(state[1], axis=1)
        weighted, c = projected["weighted"], projected.get("cell")
        hs: list[Tensor] = []
        cs: list[Tensor] = []
        for level in range(self.depth):
            weighted = self._weigh(hs[-1], level, cell) if level else weighted
            h, c = self._level(level, weighted, fed_back[level], old_cs[level], c, cell)
            hs.append(h)
            cs.append(c)
        return h, (ops.stack(hs, axis=1), ops.stack(cs, axis=1))

    def _weigh(self, x: Tensor, level: int, cell: Cell) -> Tensor:
        weighted = ops.matmul(x, cell.weights[f"kernel_{level}"])
        return weighted + cell.weights[f"bias_{level}"] if self.use_bias else weighted

    def _level(
        self, level: int, weighted: Tensor, old_h: Tensor, old_c: Tensor, c_below: Tensor | None, cell: Cell
    ) -> tuple[Tensor, Tensor]:
        if c_below is not None:
            weighted, a_d = ops.split(weighted, [4 * self.units], axis=-1)
        a_i, a_f, a_g, a_o = ops.split(weighted + old_h @ cell.weights[f"recurrent_kernel_{level}"], 4, -1)
        i = cell.gate(f"input_gate_{level}", a_i, self.recurrent_activation)
        f = cell.gate(f"forget_gate_{level}", a_f, self.recurrent_activation)
        g = cell.gate(f"candidate_{level}", a_g, self.activation)
        o = cell.gate(f"output_gate_{level}", a_o, self.recurrent_activation)
        c = f * old_c + i * g
        if c_below is not None:
            p_d, q_d = ops.unstack(cell.weights[f"depth_peepholes_{level}"])
            d = cell.gate(f"depth_gate_{level}", a_d + p_d * old_c + q_d * c_below, self.recurrent_activation)
            c = c + d * c_below
        return o * self.activation(c), c

    def get_config(self) -> Config:
        return super().get_config() | config_of(self, "depth", "gate_inputs", "unit_forget_bias")
