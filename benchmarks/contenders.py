"""Training steps of our models and their peers, on the same data."""

import functools
from collections.abc import Callable

import keras
import numpy as np

import keras_seqlab as ksl
from benchmarks.timing import Step

# JAX is far slower without compiling. `torch.compile` unrolls the stock loop and compiles for many minutes.
JIT_SETTINGS = {"tensorflow": (False, True), "jax": (True,), "torch": (False,)}[keras.backend.backend()]
VOCABULARY, CHOSEN = 30522, 20


def keras_steps(name: str, make: Callable[[bool], keras.Model], *batch: object) -> dict[tuple[str, bool], Step]:
    return {(name, jit): functools.partial(make(jit).train_on_batch, *batch) for jit in JIT_SETTINGS}


def masked_brnn(batch: int, steps: int, inputs: int, units: int) -> dict[tuple[str, bool], Step]:
    rng = np.random.default_rng(0)
    real = np.arange(steps) < np.linspace(steps // 2, steps, batch).round()[rng.permutation(batch), None]
    x = (rng.normal(size=(batch, steps, inputs)) * real[..., None]).astype("float32")
    y = rng.normal(size=(batch, steps, 2 * units)).astype("float32")

    def ours() -> keras.Layer:
        return ksl.layers.BRNN(ksl.layers.PeepholeLSTM(units, return_sequences=True))

    def stock() -> keras.Layer:
        layer = keras.layers.Bidirectional(keras.layers.LSTM(units, return_sequences=True))
        layer.supports_masking = True  # Keras 3.16 would drop the mask
        return layer

    def model(layer: Callable[[], keras.Layer], jit: bool) -> keras.Model:
        result = keras.Sequential([keras.Input((steps, inputs)), keras.layers.Masking(), layer()])
        result.compile("adam", "mse", jit_compile=jit)
        return result

    return keras_steps("ours", functools.partial(model, ours), x, y) | keras_steps("peer", functools.partial(model, stock), x, y)


def bert(batch: int, steps: int, layers: int, width: int) -> dict[tuple[str, bool], Step]:
    import keras_hub

    rng = np.random.default_rng(0)
    x = {
        "token_ids": rng.integers(5, VOCABULARY, (batch, steps), "int32"),
        "segment_ids": np.tile(np.arange(steps) >= steps // 2, (batch, 1)).astype("int32"),
        "padding_mask": np.ones((batch, steps), bool),
        "mask_positions": np.sort(rng.random((batch, steps)).argsort()[:, :CHOSEN]).astype("int32"),
    }
    y = {"mlm": rng.integers(5, VOCABULARY, (batch, CHOSEN), "int32"), "nsp": rng.integers(0, 2, batch, "int32")}
    weights = {task: np.ones(labels.shape, "float32") for task, labels in y.items()}
    sizes = (VOCABULARY, layers, width // 64, width, 4 * width)

    def ours(jit: bool) -> keras.Model:
        model = ksl.models.BertPretrainer(ksl.models.BertEncoder(*sizes, dropout=0.1))
        model.compile(keras.optimizers.AdamW(1e-4), jit_compile=jit)
        return model

    def peer(jit: bool) -> keras.Model:
        model = keras_hub.models.BertMaskedLM(keras_hub.models.BertBackbone(*sizes, dropout=0.1), preprocessor=None)
        model.compile(keras.optimizers.AdamW(1e-4), jit_compile=jit)
        return model

    return keras_steps("ours", ours, x, y, weights) | keras_steps("peer", peer, x, y["mlm"], weights["mlm"])
