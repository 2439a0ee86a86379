"""The LSTM, with peepholes, coupled gates and its other options."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
from keras import constraints, initializers, ops, regularizers

from keras_seqlab import _backend, _checks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Nested, Tensor
from keras_seqlab.layers import _precision
from keras_seqlab.layers.recurrent import _loops, _lstm_training
from keras_seqlab.layers.recurrent._loops import Run, State
from keras_seqlab.layers.recurrent.base import Recurrent, common_options
from keras_seqlab.layers.recurrent.cell import Cell


@register
class LSTM(Recurrent):
    """Long short-term memory.

    Below, `h'` and `c'` are the previous time step's states, `*` is elementwise, and `a = x W + h' U + b` is
    split into four blocks:

        i = σ(a_i)    f = σ(a_f)    g = tanh(a_g)    o = σ(a_o)
        c = f*c' + i*g              h = o*tanh(c)

    It replaces `keras.layers.LSTM`, and has the same arguments and weights: `kernel` (features, 4 units),
    `recurrent_kernel` (units, 4 units) and `bias` (4 units,), with blocks in the order i, f, g, o. The states
    are `hidden` and `cell`, and a trace has the gates `input_gate`, `forget_gate`, `candidate` and
    `output_gate`. `Recurrent` describes the common arguments and the shapes.

    The options below can be combined freely. Their weights follow those three, in the order of the options.

    Args:
        unit_forget_bias: Start the forget gate's bias at 1.
        peepholes: The gates that also read the cell state, as in `PeepholeLSTM`. Pass True for all, or some
            of "input", "forget" and "output".
        peephole_mode: "diagonal" gives each gate a vector, as in `p*c`. "full" gives it a matrix of shape
            (units, units), as in `c V`.
        peephole_initializer, peephole_regularizer, peephole_constraint: For the weight `peepholes`.
        layer_norm: Use layer normalization, as in `a = LN(x W) + LN(h' U) + b` and `h = o*tanh(LN(c))`. The
            carried `c` is not normalized. The weights are `input_gain`, `recurrent_gain`, `cell_gain` and
            `cell_offset`.
        layer_norm_epsilon: Added to each variance.
        projection_dim: Multiply `h` by `projection`, (units, projection_dim), before it is output and
            fed back.
        cell_clip: Clip `c` to `[-cell_clip, cell_clip]` right after its update.
        cell_zoneout, hidden_zoneout: The probability that a unit of `c`, or of `h`, keeps its old value in
            training. It is drawn at each time step. Inference mixes the old and the new value in that
            proportion.

    Example:
        >>> output, hidden, cell = ksl.layers.LSTM(8, return_state=True)(np.ones((2, 5, 3)))
        >>> tuple(output.shape), tuple(cell.shape)
        ((2, 8), (2, 8))
    """

    _BLOCKS: tuple[str, ...] = ("input", "forget", "candidate", "output")

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        unit_forget_bias: bool = True,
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
        use_cudnn: bool | str = "auto",
        *,
        peepholes: bool | str | Sequence[str] = False,
        peephole_mode: str = "diagonal",
        peephole_initializer: Any = "zeros",
        peephole_regularizer: Any = None,
        peephole_constraint: Any = None,
        layer_norm: bool = False,
        layer_norm_epsilon: float = 1e-5,
        projection_dim: int | None = None,
        cell_clip: float | None = None,
        cell_zoneout: float = 0.0,
        hidden_zoneout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**common_options(locals()), **kwargs)
        self.unit_forget_bias = unit_forget_bias
        self._peephole_gates = self._gates_named(peepholes)
        self.peephole_mode = _checks.one_of("peephole_mode", peephole_mode, ("diagonal", "full"))
        self.peephole_initializer = initializers.get(peephole_initializer)
        self.peephole_regularizer = regularizers.get(peephole_regularizer)
        self.peephole_constraint = constraints.get(peephole_constraint)
        self.layer_norm = layer_norm
        self.layer_norm_epsilon = _checks.positive("layer_norm_epsilon", layer_norm_epsilon)
        self.projection_dim = (
            None if projection_dim is None else _checks.count("projection_dim", projection_dim)
        )
        self.cell_clip = None if cell_clip is None else _checks.positive("cell_clip", cell_clip)
        self.cell_zoneout = _checks.rate("cell_zoneout", cell_zoneout)
        self.hidden_zoneout = _checks.rate("hidden_zoneout", hidden_zoneout)

    def _gates_named(self, peepholes: bool | str | Sequence[str]) -> tuple[str, ...]:
        gates = tuple(block for block in self._BLOCKS if block != "candidate")
        if isinstance(peepholes, bool):
            return gates if peepholes else ()
        chosen = (
            [peepholes]
            if isinstance(peepholes, str) or not isinstance(peepholes, Sequence | set)
            else peepholes
        )
        if any(gate not in gates for gate in chosen):
            raise ValueError(
                f"`peepholes` must be True, False or some of the gates {list(gates)}. "
                f"Received: peepholes={peepholes!r}"
            )
        return tuple(gate for gate in gates if gate in chosen)

    @property
    def output_dim(self) -> int:
        return self.projection_dim or self.units

    def build_cell(self, input_dim: int) -> None:
        units, width = self.units, len(self._BLOCKS) * self.units
        forget = self._BLOCKS.index("forget") * units
        self.kernel = self.add_kernel((input_dim, width))
        self.recurrent_kernel = self.add_recurrent_kernel((self.output_dim, width))
        self.bias = self.add_bias(
            (width,), ones=slice(forget, forget + units) if self.unit_forget_bias else None
        )
        if self._peephole_gates:
            shape = (units, units) if self.peephole_mode == "full" else (units,)
            self.peepholes = self._add_weight_of_kind(
                "peephole", (len(self._peephole_gates), *shape), "peepholes"
            )
        if self.layer_norm:
            self.input_gain = self.add_weight(name="input_gain", shape=(width,), initializer="ones")
            self.recurrent_gain = self.add_weight(name="recurrent_gain", shape=(width,), initializer="ones")
            self.cell_gain = self.add_weight(name="cell_gain", shape=(units,), initializer="ones")
            self.cell_offset = self.add_weight(name="cell_offset", shape=(units,), initializer="zeros")
        if self.projection_dim:
            self.projection = self.add_kernel((units, self.projection_dim), name="projection")
        self.add_state("hidden", (self.output_dim,))
        self.add_state("cell", (units,))

    def step_weights(self) -> dict[str, Tensor]:
        weights = super().step_weights()
        rows = {
            f"{gate}_peephole": weights["peepholes"][row] for row, gate in enumerate(self._peephole_gates)
        }
        return weights | rows

    def project(self, inputs: Tensor, cell: Cell) -> Nested:
        weighted = self._normalize(ops.matmul(inputs, cell.kernel), cell, "input_gain")
        projected = {"weighted": weighted + cell.bias if self.use_bias else weighted}
        zoneouts = {"hidden": (self.hidden_zoneout, self.output_dim), "cell": (self.cell_zoneout, self.units)}
        for state, (rate, width) in zoneouts.items():
            if cell.training and rate:
                shape, seed = (*ops.shape(inputs)[:2], width), _backend.replayable_seed(self)
                draws = keras.random.uniform(shape, dtype="float32", seed=seed)
                projected[f"keep_{state}"] = ops.cast(draws < rate, self.compute_dtype)
        return projected

    def step(self, projected: Nested, state: State, cell: Cell) -> tuple[Tensor, State]:
        old_h, old_c = state
        a = self._weighted_inputs(projected, old_h, cell)
        f = self._gate("forget", a, old_c, cell)
        i = self._gate("input", a, old_c, cell) if "input" in a else 1 - f
        g = cell.gate("candidate", a["candidate"], self.activation)
        c = self._clipped(f * old_c + i * g)
        o = self._gate("output", a, c, cell)
        h = self._narrowed(o * self._squashed(c, cell), cell)
        h, c = self._zoned_out((h, c), state, projected)
        return h, (h, c)

    # The parts of the step, each with the option that changes it

    def _weighted_inputs(self, projected: Nested, old_h: Tensor, cell: Cell) -> dict[str, Tensor]:
        recalled = self._normalize(cell.drop(old_h) @ cell.recurrent_kernel, cell, "recurrent_gain")
        blocks = ops.split(projected["weighted"] + recalled, len(self._BLOCKS), axis=-1)
        return dict(zip(self._BLOCKS, blocks, strict=True))

    def _gate(self, name: str, a: dict[str, Tensor], c: Tensor, cell: Cell) -> Tensor:
        weighted = a[name]
        if name in self._peephole_gates:
            peephole = cell.weights[f"{name}_peephole"]
            weighted = weighted + (c @ peephole if self.peephole_mode == "full" else c * peephole)
        return cell.gate(f"{name}_gate", weighted, self.recurrent_activation)

    def _clipped(self, c: Tensor) -> Tensor:
        return ops.clip(c, -self.cell_clip, self.cell_clip) if self.cell_clip else c

    def _squashed(self, c: Tensor, cell: Cell) -> Tensor:
        return self.activation(
            self._normalize(c, cell, "cell_gain") + cell.cell_offset if self.layer_norm else c
        )

    def _narrowed(self, h: Tensor, cell: Cell) -> Tensor:
        return h @ cell.projection if self.projection_dim else h

    def _zoned_out(self, new: State, old: State, projected: Nested) -> State:
        """Training has drawn which units keep their old value, and inference keeps that fraction of each."""
        rates = {"keep_hidden": self.hidden_zoneout, "keep_cell": self.cell_zoneout}
        kept = (projected.get(name, rate) if rate else None for name, rate in rates.items())
        parts = zip(kept, old, new, strict=True)
        return tuple(now if keep is None else keep * before + (1 - keep) * now for keep, before, now in parts)

    def _normalize(self, x: Tensor, cell: Cell, gain: str) -> Tensor:
        if not self.layer_norm:
            return x
        x = _precision.widen(x)
        centred = x - ops.mean(x, axis=-1, keepdims=True)
        variance = ops.mean(ops.square(centred), axis=-1, keepdims=True)
        return (
            ops.cast(centred * ops.rsqrt(variance + self.layer_norm_epsilon), self.compute_dtype)
            * cell.weights[gain]
        )

    # Fast paths

    def _loop(self, run: Run) -> tuple[State, Tensor]:
        if (type(self).step, type(self).project) != (LSTM.step, LSTM.project) or not self._kernel_name():
            return _loops.plain(self, run)
        if not self._peephole_gates and run.mask is None and run.cell._dropout_scale is None:
            fused = self._fused_loop(run)
            if fused is not None:
                return fused
        # Outside training the loop stays plain, for export and for derivatives of every kind.
        if not run.cell.training or _backend.is_shape_probe(run.inputs):
            return _loops.plain(self, run)
        lstm = _lstm_training.Lstm(partial(_loops.plain, self, traced=True), self._BLOCKS, self.go_backwards)
        return _lstm_training.train(lstm, run)

    def _kernel_name(self) -> str | None:
        is_usual = (
            self._has_the_usual_activations()
            and (self.peephole_mode == "diagonal" or not self._peephole_gates)
            and not (self.layer_norm or self.projection_dim or self.cell_clip)
            and not (self.cell_zoneout or self.hidden_zoneout)
        )
        return ("lstm" if "input" in self._BLOCKS else "coupled_lstm") if is_usual else None

    def _with_input_gate(self, weight: Tensor) -> Tensor:
        """A weight as an LSTM with all four blocks would have it, since 1 - σ(a) = σ(-a)."""
        return (
            weight if "input" in self._BLOCKS else ops.concatenate([-weight[..., : self.units], weight], -1)
        )

    def _fused_loop(self, run: Run) -> tuple[State, Tensor] | None:
        kernel, recurrent_kernel = run.cell.kernel, run.cell.recurrent_kernel
        bias = run.cell.bias if self.use_bias else ops.zeros_like(kernel[0])
        weights = map(self._with_input_gate, (kernel, recurrent_kernel, bias))
        if not self.go_backwards:
            return _backend.fused_lstm(run.inputs, run.state, *weights)
        fused = _backend.fused_lstm(ops.flip(run.inputs, axis=0), run.state, *weights)
        return fused and (fused[0], ops.flip(fused[1], axis=0))

    def get_config(self) -> Config:
        peepholes = ("peephole_mode", "peephole_initializer", "peephole_regularizer", "peephole_constraint")
        cell = ("unit_forget_bias", "projection_dim", "cell_clip", "cell_zoneout", "hidden_zoneout")
        own = config_of(self, *peepholes, *cell, "layer_norm", "layer_norm_epsilon")
        return super().get_config() | own | {"peepholes": list(self._peephole_gates)}


@register
class PeepholeLSTM(LSTM):
    """The LSTM of Gers and Schmidhuber (2000) and Graves (2012), whose gates read the cell state:

        i = σ(a_i + p_i*c')    f = σ(a_f + p_f*c')    g = tanh(a_g)
        c = f*c' + i*g         o = σ(a_o + p_o*c)     h = o*tanh(c)

    It has the notation, the arguments and the gates of `LSTM`. After that layer's three weights comes the
    matrix `peepholes`, (3, units), whose rows are `p_i`, `p_f` and `p_o`. If only some gates have peepholes,
    it has only their rows.

    Example:
        >>> layer = ksl.layers.PeepholeLSTM(8, return_sequences=True)
        >>> tuple(layer(np.ones((2, 5, 3))).shape), tuple(layer.peepholes.shape)
        ((2, 5, 8), (3, 8))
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
        unit_forget_bias: bool = True,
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
        use_cudnn: bool | str = "auto",
        *,
        peepholes: bool | str | Sequence[str] = True,
        **kwargs: Any,
    ) -> None:
        options = common_options(locals())
        super().__init__(**options, unit_forget_bias=unit_forget_bias, peepholes=peepholes, **kwargs)


@register
class CoupledLSTM(LSTM):
    """An LSTM whose input gate is `i = 1 - f`, so that it has a quarter fewer weights:

        c = f*c' + (1 - f)*g

    It has the notation and the arguments of `LSTM`, and no `input_gate` in its trace. The weights hold the
    three blocks f, g, o. With `peepholes=True`, the matrix `peepholes` has the rows `p_f` and `p_o`.

    Example:
        >>> layer = ksl.layers.CoupledLSTM(8, peepholes=True)
        >>> tuple(layer(np.ones((2, 5, 3))).shape), tuple(layer.kernel.shape)
        ((2, 8), (3, 24))
    """

    _BLOCKS = ("forget", "candidate", "output")
