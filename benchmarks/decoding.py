"""Greedy decoding with a cache and without, against the same on JAX, and one non-autoregressive pass.

A shape is (batch, tokens, layers, width). Sources and outputs both have that many tokens.
"""

import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import keras
import numpy as np

import keras_seqlab as ksl
from benchmarks.race import OWN_JIT_SETTINGS, Contender, Race
from benchmarks.timing import Apart, Step

VOCABULARY = 1000


def sizes(layers: int, width: int) -> tuple[int, ...]:
    return VOCABULARY, VOCABULARY, layers, width // 64, width, 4 * width


def flops(batch: int, tokens: int, layers: int, width: int) -> float:
    """An encoder's and a decoder's pass, with each token computed once."""
    return 2 * batch * tokens * width * (layers * (28 * width + 6 * tokens) + VOCABULARY)


def favour(layer: keras.layers.Dense, unit: int, bias: float) -> None:
    layer.bias.assign(bias * (np.arange(layer.units) == unit).astype("float32"))


def autoregressive(tokens: int, *size: int) -> ksl.models.Transformer:
    model = ksl.models.Transformer(*sizes(*size))
    favour(model.output_dense, model.end_token_id, -1e4)  # random weights must not end an output early
    return model


def non_autoregressive(tokens: int, *size: int) -> ksl.models.NonAutoregressiveTransformer:
    model = ksl.models.NonAutoregressiveTransformer(*sizes(*size), max_target_length=tokens + 1)
    favour(model.length_dense, tokens, 1e4)
    return model


def generating(
    make: Callable[..., keras.Model], batch: int, tokens: int, *size: int, **options: object
) -> Contender:
    source, steps = np.random.default_rng(0).integers(3, VOCABULARY, (batch, tokens), "int32"), {}
    for jit in OWN_JIT_SETTINGS:
        model = make(tokens, *size)
        model.compile(jit_compile=jit)
        steps[jit] = functools.partial(model.generate, source, max_length=tokens, **options)
    return Contender(steps)


def cache(*shape: int) -> Race:
    return Race(
        {"cached": generating(autoregressive, *shape)},
        {"uncached": generating(autoregressive, *shape, use_cache=False)},
        flops(*shape),
    )


class OnJax(Apart):
    @staticmethod
    @functools.cache
    def _process() -> ProcessPoolExecutor:
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, KERAS_BACKEND="jax"):
            process.submit(int).result()  # the first task starts it
        return process


def compiled_greedy(*shape: int) -> Step:
    return generating(autoregressive, *shape).steps[True]


def against_jax(*shape: int) -> Race:
    return Race(
        {"`generate`": generating(autoregressive, *shape)},
        {"the same on JAX": Contender({True: OnJax(compiled_greedy, *shape)})},
        flops(*shape),
    )


def one_pass(*shape: int) -> Race:
    return Race(
        {"one pass": generating(non_autoregressive, *shape, num_passes=1)},
        {"greedy": generating(autoregressive, *shape)},
        flops(*shape),
    )
