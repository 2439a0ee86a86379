"""The parts of a benchmark. A contender is one implementation: a Keras model or a plain PyTorch module."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import keras
import torch

from benchmarks.timing import Step, interleave

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# JAX is far slower without compiling. `torch.compile` unrolls Keras's own loop and takes many minutes.
JIT_SETTINGS = {
    "tensorflow": (False, True),
    "jax": (True,),
    "torch": (False, True) if os.environ.get("BENCH_TORCH_COMPILE") else (False,),
}[keras.backend.backend()]
# Where our Transformers are compared with themselves, TensorFlow needs only its faster setting.
OWN_JIT_SETTINGS = (True,) if keras.backend.backend() == "tensorflow" else JIT_SETTINGS


@dataclasses.dataclass
class Contender:
    steps: dict[bool, Step]  # by `jit_compile` setting
    work: float = 1  # what a step gets done, where the contenders differ in that


@dataclasses.dataclass
class Race:
    """A benchmark on one shape. Each of `ours` is compared with each baseline in `peers`."""

    ours: dict[str, Contender]
    peers: dict[str, Contender]
    flops: float  # in the matrix products that the first of ours needs for a step


def keras_contender(
    make: Callable[[], keras.Model],
    *batch: Any,
    jit_settings: tuple[bool, ...] = JIT_SETTINGS,
    **compiling: Any,
) -> Contender:
    """Trains on `batch` with a copy of `compiling["optimizer"]`, or predicts if there are no targets."""

    def step(jit: bool) -> Step:
        model, optimizer = make(), compiling["optimizer"]
        optimizer = type(optimizer).from_config(optimizer.get_config())
        model.compile(**compiling | {"optimizer": optimizer}, jit_compile=jit)
        return functools.partial(model.train_on_batch if batch[1:] else model.predict_on_batch, *batch)

    return Contender({jit: step(jit) for jit in jit_settings})


def torch_contender(
    compute: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer | None = None
) -> Contender:
    """Minimises the loss `compute()`, or only computes it if there is no optimizer."""
    dtype = getattr(torch, keras.config.dtype_policy().compute_dtype)

    def step() -> object:
        with (
            torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32),
            torch.set_grad_enabled(optimizer is not None),
        ):
            result = compute()
        if optimizer is not None:
            optimizer.zero_grad()
            result.backward()
            optimizer.step()
        return result.detach().cpu()  # waits for a GPU

    return Contender({False: step})


def matrix_multiply_rate() -> float:
    """The best floating-point operations a second in a large product, in the policy's compute dtype."""
    size = 8192 if DEVICE == "cuda" else 2048
    dtype = getattr(torch, keras.config.dtype_policy().compute_dtype)
    matrix = torch.randn(size, size, device=DEVICE, dtype=dtype)
    timing = interleave({"product": lambda: (matrix @ matrix)[0, 0].item()}, rounds=5)["product"]
    return 2 * size**3 / min(timing.later)
