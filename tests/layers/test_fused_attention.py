"""Attention's fused kernel against the plain equations, which run whenever the scores are asked for."""

import keras
import numpy as np
import pytest
import torch
from keras import ops

from keras_seqlab import _backend, layers
from tests.helpers import (
    BACKEND,
    MASK,
    array,
    assert_close,
    derivative,
    gradients,
    normal,
    randomize,
    with_filler,
)

X = normal(5, 5, 4)
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="the kernel and these calls are PyTorch's")


@pytest.fixture(autouse=True)
def _every_sequence_is_long(monkeypatch):
    if BACKEND == "jax":
        monkeypatch.setattr("keras_seqlab._backend._jax_attention._LONG", 1)
        monkeypatch.setattr("keras_seqlab._backend._jax_attention._BLOCK", 2)


def both_ways(layer, call):
    """`call(attend, x)` as a function of `x`, without the scores and with them."""

    def way(scored):
        def attend(*inputs, **options):
            found = layer(*inputs, **options, return_attention_scores=scored)
            return found[0] if isinstance(found, tuple) else found

        return lambda x: call(attend, x)

    return way(False), way(True)


def self_attention(masks=None, **options):
    layer = layers.MultiHeadAttention(2, 4, **options)
    layer.build(X.shape, X.shape)
    randomize(layer)
    masks = {"query_mask": MASK, "value_mask": MASK} if masks is None else masks
    return layer, *both_ways(layer, lambda attend, x: attend(x, x, **masks))


def equations(weights, x, memory, allowed):
    """The layer in NumPy, for inputs without NaN and every mask as one (batch, heads, queries, keys)."""
    q, k, v = (
        np.einsum("btd,dhk->bhtk", inputs, weights[at]) + weights[at + 1][:, None]
        for at, inputs in [(0, x), (2, memory), (4, memory)]
    )
    shares = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1])) * allowed
    context = shares / np.maximum(shares.sum(axis=-1, keepdims=True), 1e-300) @ v
    return np.einsum("bhtk,hkd->btd", context, weights[6]) + weights[7]


QUICK, ALL = {"torch": (200, 200), "jax": (3, 20), "tensorflow": (3, 6)}[BACKEND]  # the last has one path


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(ALL)]
)
def test_both_paths_equal_the_equations_under_any_masks(seed):
    generator = np.random.default_rng(seed)

    def perhaps(value):
        return value if generator.random() < 0.5 else None

    shared, causal, window = perhaps(True), bool(perhaps(True)), perhaps(perhaps(2))
    steps = 5 if shared else int(generator.choice([2, 5, 7]))
    query_mask = perhaps(MASK)
    key_mask = query_mask if shared else perhaps(generator.random((5, steps)) < 0.5)
    explicit = perhaps(generator.random([perhaps(size) or 1 for size in (5, 2, 5, steps)]) < 0.7)
    asking, real = (
        np.ones((5, n), bool) if m is None else m for m, n in [(query_mask, 5), (key_mask, steps)]
    )
    allowed = real[:, None, None] & (True if explicit is None else explicit)
    allowed = allowed & (np.tri(5, steps, dtype=bool) | (not causal))
    if window:
        allowed = allowed & (abs(asking.cumsum(1)[:, :, None] - real.cumsum(1)[:, None]) < window)[:, None]

    memory = X if shared else normal(5, steps, 4, seed=1)
    layer = layers.MultiHeadAttention(2, 4, value_dim=perhaps(perhaps(3)), sliding_window=window)
    layer.build(X.shape, memory.shape)
    wanted = equations(randomize(layer), X, memory, allowed) * asking[..., None]
    query_mask = None if query_mask is None else ops.convert_to_tensor(query_mask)
    key_mask, route = (
        query_mask if shared else key_mask,
        generator.choice(["direct", "direct", "read", "write"]),
    )

    def call(attend, x):
        value = x if shared else with_filler(memory, real)
        options = {"query_mask": query_mask, "attention_mask": explicit, "use_causal_mask": causal}
        if route == "read":
            return attend(x, None, cache=layer.cache_of(value, mask=key_mask), **options)
        if route == "write":
            options |= {"cache": layer.empty_cache(5, steps), "cache_index": 0}
        return attend(x, value, value_mask=key_mask, **options)

    x, ways, slopes = (
        with_filler(X, asking),
        both_ways(layer, call),
        ops.convert_to_tensor(normal(5, 5, 4, seed=2)),
    )
    for way in ways:
        assert_close(way(ops.convert_to_tensor(x)), wanted)
    if BACKEND == "tensorflow":  # it has one path, and so no second gradient to compare
        return
    assert_close(*(gradients(lambda x, way=way: ops.sum(way(x) * slopes), layer, x) for way in ways))


@pytest.mark.parametrize("steps", [3, 40, 515] if BACKEND == "torch" else [3])  # its kernel works in blocks
@pytest.mark.parametrize("mask", [None, "value_mask", "use_causal_mask"])
def test_nan_at_a_real_step_is_not_hidden(mask, steps):
    query, value, key = (normal(4, steps, 4, seed=seed) for seed in range(3))
    query[0, 1] = value[1, 0] = key[2, 0] = key[3] = np.nan
    masks = {None: {}, "value_mask": {mask: np.ones((4, steps), bool)}}.get(mask, {mask: True})
    wanted = np.ones((4, steps, 4), bool)
    wanted[0] = np.arange(steps)[:, None] == 1
    assert_close(np.isnan(array(layers.MultiHeadAttention(2, 4)(query, value, key, **masks))), wanted)


@pytest.mark.parametrize("causal", [False, True])
def test_long_sequences_without_padding(causal):
    x, (layer, *ways) = normal(1, 40, 4), self_attention({"use_causal_mask": causal})
    assert_close(ways[0](x), equations(layer.get_weights(), x, x, np.tri(40, dtype=bool) | (not causal)))
    assert_close(*(gradients(lambda x, way=way: ops.mean(way(x) ** 2), layer, x) for way in ways))


@pytest.mark.parametrize("masks", [None, {"use_causal_mask": True}], ids=["padded", "causal"])
def test_second_derivatives_need_no_preparation(masks):
    _, *ways = self_attention(masks)

    def curvature(way):
        x = ops.convert_to_tensor(X)
        slope = derivative(lambda x: ops.sum(ops.sin(way(x))))
        second = _backend.compiled(derivative(lambda x: ops.sum(slope(x) ** 2)))
        return second(x.requires_grad_() if BACKEND == "torch" else x)

    assert_close(*map(curvature, ways), 1e-4)


def forward_derivative(function, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(
            function(torch.autograd.forward_ad.make_dual(x, x))
        ).tangent


def recomputed_penalty(function, x):
    output = torch.utils.checkpoint.checkpoint(function, x.requires_grad_(), use_reentrant=False)
    (slope,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


@on_torch
@pytest.mark.parametrize(
    "transform",
    [
        forward_derivative,
        recomputed_penalty,
        lambda f, x: torch.func.vmap(f)(torch.stack([x, -x])),
        lambda f, x: torch.func.hessian(lambda x: f(x).sin().sum())(x),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.autograd.functional.hessian(lambda x: f(x).sin().sum(), x, vectorize=True),
        lambda f, x: torch.autograd.functional.jvp(f, x, x)[1],
    ],
)
def test_pytorchs_own_transforms(transform):
    _, *ways = self_attention()
    assert_close(*(transform(way, torch.tensor(X)) for way in ways), 1e-4)


@on_torch
@pytest.mark.parametrize("masks", [None, {}, {"use_causal_mask": True}], ids=["padded", "whole", "causal"])
def test_no_scores_are_kept_unless_the_kernel_is_turned_off(masks):
    def keeps_scores(way):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
            way(torch.tensor(X))
        return (5, 2, 5, 5) in shapes

    _, fused, plain = self_attention(masks)
    assert keeps_scores(plain)
    assert not keeps_scores(fused)
    with _backend.plain_kernels():
        assert keeps_scores(fused)


@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
def test_both_paths_agree_in_16_bits(dtype):
    _, *ways = self_attention(dtype=keras.DTypePolicy(dtype))
    assert_close(*(ops.cast(way(X), "float32") for way in ways), 0.05)


@on_torch
def test_an_accelerators_kernel_never_gets_a_query_without_a_key(monkeypatch):
    from keras_seqlab._backend import _torch_attention

    def giving_nan(queries, keys, values, allowed, is_causal):
        scores = (queries @ keys.mT / queries.shape[-1] ** 0.5).masked_fill(~allowed, -np.inf)
        return scores.softmax(-1) @ values

    monkeypatch.setattr(_torch_attention, "scaled_dot_product_attention", giving_nan)
    monkeypatch.setattr(_torch_attention, "_may_give_nan_to_the_blind", lambda allowed: True)
    layer, *ways = self_attention({"value_mask": MASK, "use_causal_mask": True})
    assert_close(*(gradients(lambda x, way=way: ops.sum(way(x) ** 2), layer, X) for way in ways), 1e-4)


@pytest.mark.skipif(BACKEND != "jax", reason="it asks JAX's compiler")
def test_jax_needs_less_memory_than_the_scores_take(monkeypatch):
    import jax

    monkeypatch.undo()
    _, fused, _ = self_attention({"use_causal_mask": True})
    step = jax.jit(jax.grad(lambda x: ops.sum(fused(x)))).lower(normal(1, 2000, 4)).compile()
    assert step.memory_analysis().temp_size_in_bytes < 2 * 2000 * 2000 * 4 / 2
