"""What holds for any cell, with any options, shapes and padding. `hypothesis` draws them, from one seed."""

import dataclasses
from collections.abc import Callable
from functools import partial

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from keras import ops

from keras_seqlab import layers
from tests.docs import MinimalGatedUnit
from tests.helpers import BACKEND, array, assert_close, gradients, normal, randomize, with_filler
from tests.reference import recurrent


@st.composite
def lstms(draw):
    coupled, layer_norm = draw(st.booleans()), draw(st.booleans())
    gates = [gate for gate in ("input", "forget", "output")[coupled:] if draw(st.booleans())]
    projection, clip = draw(st.sampled_from([None, 2])), draw(st.sampled_from([None, 0.4]))
    zoneout = draw(st.sampled_from([0, 0.3])), draw(st.sampled_from([0, 0.2]))
    make = partial(
        layers.CoupledLSTM if coupled else layers.LSTM,
        # Normalizing one or two numbers is too ill-conditioned to compare in float32.
        draw(st.integers(4, 6) if layer_norm else st.integers(1, 4)),
        peepholes=gates,
        peephole_mode=draw(st.sampled_from(["diagonal", "full"])),
        layer_norm=layer_norm,
        projection_dim=projection,
        cell_clip=clip,
        cell_zoneout=zoneout[0],
        hidden_zoneout=zoneout[1],
    )
    return make, partial(
        recurrent.lstm,
        coupled=coupled,
        peepholes=[gate[0] for gate in gates],
        layer_norm=layer_norm,
        projection=bool(projection),
        clip=clip or np.inf,
        zoneout=zoneout,
    )


@st.composite
def cells(draw, layer, reference, **strategies):
    options = {name: draw(strategy) for name, strategy in strategies.items()}
    units = draw(st.integers(1, 3)) * len(options.get("periods", [1]))
    return partial(layer, units, **options), partial(reference, **options)


FLAG, DEPTH = st.booleans(), st.integers(1, 3)
PERIODS = st.sets(st.integers(1, 4), min_size=1, max_size=3).map(sorted)
CELLS = {
    "lstm": lstms(),
    "simple": cells(layers.SimpleRNN, recurrent.simple),
    "gru": cells(layers.GRU, recurrent.gru, reset_after=FLAG),
    "clockwork": cells(layers.ClockworkRNN, recurrent.clockwork, periods=PERIODS),
    "depth_gated": cells(layers.DepthGatedLSTM, recurrent.depth_gated, depth=DEPTH, gate_inputs=FLAG),
    "grid": cells(layers.GridLSTM, recurrent.grid, depth=DEPTH, tied=FLAG, depth_priority=FLAG),
    "documented": cells(MinimalGatedUnit, recurrent.minimal_gated_unit),
}


@dataclasses.dataclass
class Problem:
    make: Callable
    reference: Callable
    mask: np.ndarray
    features: int
    cut: int
    start: str
    bias: bool
    backwards: bool
    seed: int

    def __post_init__(self):
        self.x = normal(*self.mask.shape, self.features, seed=self.seed)
        self.layer = self.build()
        self.weights = randomize(self.layer, seed=self.seed)
        self.state = None
        if self.start == "given":
            rows = len(self.x)
            self.state = [
                normal(rows, *shape, seed=self.seed + 1 + k) if shape else np.arange(rows, dtype="int32")
                for k, shape in enumerate(self.layer.state_size)
            ]

    def build(self, **options):
        layer = self.make(
            return_sequences=True,
            return_state=True,
            use_bias=self.bias,
            go_backwards=self.backwards,
            learn_initial_state=self.start == "learned",
            **options,
        )
        layer.build(self.x.shape)
        return layer

    def expected(self, x, weights):
        """The outputs and final states of the equations, which see each row alone and without padding."""
        order = -1 if self.backwards else 1
        outputs, finals = np.zeros((*self.mask.shape, self.layer.output_dim)), []
        for row, real in enumerate(self.mask):
            own, state = weights, self.state and [part[row] for part in self.state]
            if self.start == "learned":
                learned = sum(map(bool, self.layer.state_size))  # a clock is not learned
                own, state = weights[:-learned], [*weights[-learned:], 0][: len(self.layer.state_size)]
            ys, final = self.reference(own, x[row, real][::order], bias=self.bias, state=state)
            outputs[row, real[::order]] = ys
            finals.append(final)
        return [outputs, *map(np.array, zip(*finals, strict=True))]


@st.composite
def problems(draw, cells):
    rows, steps = draw(st.integers(1, 3)), draw(st.integers(2, 6))
    # Not yet built: Keras would draw its seeds in the middle of hypothesis's own drawing.
    return partial(
        Problem,
        *draw(cells),
        mask=~draw(arrays(bool, (rows, steps), fill=st.nothing())),
        features=draw(st.integers(1, 3)),
        cut=draw(st.integers(1, steps - 1)),
        start=draw(st.sampled_from(["zeros", "given", "learned"])),
        bias=not draw(FLAG),
        backwards=draw(FLAG),
        seed=draw(st.integers(0, 99)),
    )


def padding_changes_nothing(p):
    found = p.layer(with_filler(p.x, p.mask), initial_state=p.state, mask=p.mask)
    assert_close(found, p.expected(p.x.astype("float64"), p.weights))


def chunking_changes_nothing(p):
    layer = p.build(stateful=True)
    layer.set_weights(p.weights)
    first, second = [np.s_[:, : p.cut], np.s_[:, p.cut :]][:: -1 if p.backwards else 1]
    early, *_ = layer(p.x[first], initial_state=p.state, mask=p.mask[first])
    late, *final = layer(p.x[second], mask=p.mask[second])
    assert_close([np.hstack([array(early), array(late)]), *final], p.expected(p.x, p.weights))


def gradients_equal_finite_differences(p):
    """Along a random direction in the inputs, and in each weight."""
    point = [p.x.astype("float64"), *p.weights]
    aims = [normal(*part.shape, seed=k) for k, part in enumerate(p.expected(p.x, p.weights))]

    def score(x):
        parts = p.layer(x, initial_state=p.state, mask=p.mask)
        return sum(
            ops.sum(ops.cast(y, "float32") * ops.array(aim)) for y, aim in zip(parts, aims, strict=True)
        )

    def moved(index, offset):
        x, *weights = (part + offset if k == index else part for k, part in enumerate(point))
        return sum((y * aim).sum() for y, aim in zip(p.expected(x, weights), aims, strict=True))

    for index, gradient in enumerate(gradients(score, p.layer, with_filler(p.x, p.mask))):
        step = 1e-6 * normal(*gradient.shape, seed=index).astype("float64")
        slope = (moved(index, step) - moved(index, -step)) / 2e-6
        assert abs((gradient * step).sum() / 1e-6 - slope) <= 1e-5 * (1 + np.abs(gradient).sum())


def check(cells, examples):
    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(problems(cells))
    def run(make_problem):
        problem = make_problem()
        padding_changes_nothing(problem)
        chunking_changes_nothing(problem)
        gradients_equal_finite_differences(problem)

    run()


def test_a_few_draws():
    check(st.one_of(*CELLS.values()), 3)


# All the draws take seconds on PyTorch, and minutes on JAX, which compiles for each.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (BACKEND != "torch")) for name in CELLS]
)
def test_many_draws(name):
    check(CELLS[name], 30 if name == "lstm" else 10)
