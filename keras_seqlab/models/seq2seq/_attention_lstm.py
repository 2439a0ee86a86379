"""The first layer of a recurrent decoder: an LSTM that reads the source through attention at every step."""

from typing import Any

from keras import ops

from keras_seqlab._types import Config, Tensor
from keras_seqlab.layers import Recurrent
from keras_seqlab.layers.recurrent._loops import State
from keras_seqlab.layers.recurrent.cell import Cell


class AttentionLSTM(Recurrent):
    """With a prime for the step before, and the context's `keys` and `values`, both (batch, steps, units):

        h, c = lstm(x, [h', r'], c')        r = Σ softmax(score)[j] values[j]        output = [h, r]

        score[j] = v · tanh(h W + keys[j])      "additive"
        score[j] = h · keys[j] / √units         "dot"

    The keys come projected, since a search calls the layer anew for each token.
    """

    def __init__(self, units: int, *, attention: str, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.attention = attention

    @property
    def output_dim(self) -> int:
        return 2 * self.units

    def build_cell(self, input_dim: int) -> None:
        units = self.units
        self.add_kernel((input_dim, 4 * units))
        self.add_recurrent_kernel((2 * units, 4 * units))
        self.add_bias((4 * units,), ones=slice(units, 2 * units))
        if self.attention == "additive":
            self.add_kernel((units, units), "query_kernel")
            self.add_kernel((units, 1), "score_kernel")
        for name in ("hidden", "cell", "read"):
            self.add_state(name, (units,))

    def step(self, projected: Tensor, state: State, cell: Cell) -> tuple[Tensor, State]:
        old_h, old_c, old_read = state
        recalled = ops.concatenate([cell.drop(old_h), old_read], axis=-1) @ cell.recurrent_kernel
        a_i, a_f, a_g, a_o = ops.split(projected + recalled, 4, axis=-1)
        i = cell.gate("input_gate", a_i, self.recurrent_activation)
        f = cell.gate("forget_gate", a_f, self.recurrent_activation)
        c = f * old_c + i * cell.gate("candidate", a_g, self.activation)
        h = cell.gate("output_gate", a_o, self.recurrent_activation) * self.activation(c)

        # An empty source gets even weights on its zeros, where minus infinity would give NaN.
        scores = ops.where(cell.context_mask["keys"], self._scores(h, cell.context["keys"], cell), -1e30)
        weights = cell.gate("alignment", scores, _softmax)
        read = (weights[:, None] @ cell.context["values"])[:, 0]
        return ops.concatenate([h, read], axis=-1), (h, c, read)

    def _scores(self, h: Tensor, keys: Tensor, cell: Cell) -> Tensor:
        if self.attention == "dot":
            return (keys @ h[..., None])[..., 0] * self.units**-0.5
        return (ops.tanh((h @ cell.query_kernel)[:, None] + keys) @ cell.score_kernel)[..., 0]

    def get_config(self) -> Config:
        return super().get_config() | {"attention": self.attention}


def _softmax(scores: Tensor) -> Tensor:
    """Keras's own warns of a source of one token."""
    powers = ops.exp(scores - ops.stop_gradient(ops.max(scores, axis=-1, keepdims=True)))
    return powers / ops.sum(powers, axis=-1, keepdims=True)
