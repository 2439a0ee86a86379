"""A CRF's forward algorithm, which sums over all sequences of tags.

Each step takes its largest `alpha` out, to keep long inputs precise. `log Z` is the sum of that `growth`,
(batch, time), and the log-sum of the last `alpha`, (batch, tags).
"""

import math
from collections.abc import Collection

from keras import ops

from keras_seqlab import _backend, _masks
from keras_seqlab._types import Named, Nested, Tensor
from keras_seqlab.losses._sequence import LOG_ZERO

# A sum above `exp(_FLOOR)` has lost nothing that float32 could show to its terms that underflowed.
_FLOOR = -60.0
# A pass over all potentials at once is quicker, but copies them, and so does its gradient. From this many
# entries on, all is done step by step.
_LARGE = 2**24
_USUAL_SIZE = 64  # for an axis that a graph leaves open


@_backend.holds_a_loop
def of_potentials(potentials: Tensor, pairs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`growth`, `alpha`, and each step's potential at the flat index that `pairs` gives."""
    num_tags = potentials.shape[-1]

    def step(alpha: Tensor, slices: Nested) -> tuple[Tensor, Tensor]:
        potential, real = slices
        return _lowered(ops.where(real, ops.logsumexp(alpha[:, :, None] + potential, axis=1), alpha))

    def whole_step(alpha: Tensor, slices: Nested) -> tuple[Tensor, Nested]:
        potential, chosen = _prepared(*slices)
        alpha, growth = step(alpha, (potential, slices[-1]))
        return alpha, (growth, chosen)

    # A sequence's first real step has the same scores after every tag, so start from tag 0.
    entry = ops.convert_to_tensor([0.0] + [LOG_ZERO] * (num_tags - 1), potentials.dtype)
    start = ops.zeros((ops.shape(mask)[0], num_tags), potentials.dtype) + entry
    sequences = tuple(ops.swapaxes(part, 0, 1) for part in (potentials, pairs[..., None], mask[..., None]))
    if math.prod(size if isinstance(size, int) else _USUAL_SIZE for size in potentials.shape) < _LARGE:
        finite, chosen = _prepared(*sequences)
        alpha, growth = _backend.scan(step, start, (finite, sequences[-1]))
    else:
        alpha, (growth, chosen) = _backend.lean_scan(whole_step, start, sequences)
    return ops.transpose(growth), alpha, ops.transpose(chosen)


def _prepared(potentials: Tensor, pairs: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Of one step or of all: the potentials without padding and minus infinity, and those at `pairs`."""
    replaced = ops.logical_or(ops.logical_not(real)[..., None], potentials < LOG_ZERO)
    potentials = ops.where(replaced, ops.cast(LOG_ZERO, potentials.dtype), potentials)
    flat = ops.reshape(potentials, (*ops.shape(pairs)[:-1], potentials.shape[-1] ** 2))
    return potentials, ops.take_along_axis(flat, pairs, axis=-1)[..., 0]


@_backend.holds_a_loop
def of_parts(scores: Tensor, mask: Tensor, transitions: Tensor, follows: Tensor) -> tuple[Tensor, Tensor]:
    """`growth` and `alpha`, for finite `_compact.Parts`. It keeps nothing larger than the scores.

    A step is a matrix product of exponentials. Where that would underflow, it adds logarithms instead.
    """
    tops = ops.stop_gradient(ops.max(transitions, axis=0))
    scores = scores + ops.cast(follows, scores.dtype)[..., None] * tops
    sequences = {"scores": scores, "mask": mask[..., None], "follows": follows[..., None]}
    inputs = {name: ops.swapaxes(tensor, 0, 1) for name, tensor in sequences.items()}
    growth, alpha = _backend.with_gradient(_forward, _backward, inputs | {"transitions": transitions - tops})
    return ops.transpose(ops.stop_gradient(growth)), alpha


def _lowered(alpha: Tensor) -> tuple[Tensor, Tensor]:
    growth = ops.stop_gradient(ops.max(alpha, axis=1))
    return alpha - growth[:, None], growth


def _forward(inputs: Named) -> tuple[tuple[Tensor, ...], Nested]:
    transitions = inputs["transitions"]
    factors = ops.exp(transitions)

    def step(before: Tensor, slices: Nested) -> tuple[Tensor, Nested]:
        scores, real, follows = slices
        sums = ops.where(follows, ops.matmul(ops.exp(before), factors), ops.ones_like(before))
        is_precise = sums > math.exp(_FLOOR)
        arriving = _backend.shortcut(
            ops.all(is_precise),
            lambda: ops.log(ops.where(is_precise, sums, ops.ones_like(sums))),
            lambda: _masks.zero_padding(ops.logsumexp(before[:, :, None] + transitions, axis=1), follows),
        )
        alpha, growth = _lowered(ops.where(real, arriving + scores, before))
        return alpha, (growth, before, arriving)

    sequences = inputs["scores"], inputs["mask"], inputs["follows"]
    alpha, (growth, *saved) = _backend.scan(step, ops.zeros_like(inputs["scores"][0]), sequences)
    return (growth, alpha), saved


def _backward(inputs: Named, saved: Nested, gradients: tuple[Tensor, ...], wanted: Collection[str]) -> Named:
    """Tag `j` gives tag `i` the fraction `exp(before[i] + A[i, j] - arriving[j])` of its gradient."""
    transitions = inputs["transitions"]
    factors = ops.exp(transitions)

    def step(carry: Nested, slices: Nested) -> tuple[Nested, Tensor]:
        (d_alpha, d_transitions), (before, arriving, real, follows) = carry, slices
        handed, is_precise = _masks.zero_padding(d_alpha, follows), arriving > _FLOOR

        def by_products() -> tuple[Tensor, Tensor]:
            sources, targets = ops.exp(before), handed * ops.exp(-_masks.zero_padding(arriving, is_precise))
            return (
                sources * ops.matmul(targets, ops.transpose(factors)),
                factors * ops.matmul(ops.transpose(sources), targets),
            )

        def by_logarithms() -> tuple[Tensor, Tensor]:
            flows = handed[:, None] * ops.softmax(before[:, :, None] + transitions, axis=1)
            return ops.sum(flows, axis=2), ops.sum(flows, axis=0)

        d_before, d_moves = _backend.shortcut(ops.all(is_precise), by_products, by_logarithms)
        carry = ops.where(real, d_before, d_alpha), d_transitions + d_moves
        return carry, _masks.zero_padding(d_alpha, real)

    start, sequences = (
        (gradients[1], ops.zeros_like(transitions)),
        (*saved, inputs["mask"], inputs["follows"]),
    )
    (_, d_transitions), d_scores = _backend.scan(step, start, sequences, reverse=True)
    return {"scores": d_scores, "transitions": d_transitions}
