"""`layer_decay` and `head_rate_factor`."""

import keras
import numpy as np
import pytest

from keras_seqlab import _backend
from keras_seqlab.callbacks import Resume
from keras_seqlab.data import BucketedDataset
from keras_seqlab.models import BertClassifier, BertEncoder
from keras_seqlab.optimizers import BertAdam, bert_optimizer
from tests.helpers import array, assert_close, normal, quick_on_torch_only, randomize

OPTIONS = {"layer_decay": 0.5, "head_rate_factor": 3}
X, Y = {"token_ids": np.array([[2, 5, 3], [2, 6, 3]])}, np.array([0, 1])


def classifier(**options):
    model = BertClassifier(BertEncoder(8, 2, 1, 4, 4, max_sequence_length=4, dropout=0, **options), 2)
    randomize(model)
    return model


def factors(model, encoder):
    """Of each trainable weight under `OPTIONS`."""
    top = [encoder.blocks[1], encoder.final_norm, encoder.pooler]
    parts = [(model, 3), (encoder, 0.25), (encoder.blocks[0], 0.5), *((layer, 1) for layer in top if layer)]
    found = {id(weight): factor for layer, factor in parts for weight in layer.weights}
    return [found[id(weight)] for weight in model.trainable_weights]


def assert_one_step(model, encoder, optimizer, repeats=1):
    """With its bias corrected, Adam's first step is the rate times the gradient's sign."""
    weights = model.trainable_weights
    before = [array(weight) for weight in weights]
    signs = [np.sign(normal(*weight.shape)) for weight in weights]
    for _ in range(repeats):
        optimizer.apply([keras.ops.array(sign) for sign in signs], weights)
    for weight, old, sign, factor in zip(weights, before, signs, factors(model, encoder), strict=True):
        decay = 0 if weight.name in ("bias", "gamma", "beta") else 0.3
        assert_close(array(weight), old - 0.1 * factor * (sign + decay * old))


def adam(**options):
    plain = {"weight_decay": 0.3, "bias_correction": True, "epsilon": 1e-12, "global_clipnorm": None}
    return BertAdam(0.1, **plain | OPTIONS | options)


@pytest.mark.contract
@pytest.mark.parametrize("path", ["fused", "plain", "accumulated"])
def test_each_weight_moves_and_decays_at_its_own_rate(path, monkeypatch):
    if path == "plain":
        monkeypatch.setattr(_backend, "fuses_adam", lambda *_: False)
    model, steps = classifier(), 2 if path == "accumulated" else None
    assert_one_step(model, model.encoder, adam(gradient_accumulation_steps=steps), steps or 1)


@quick_on_torch_only
@pytest.mark.parametrize(
    "options",
    [
        {"architecture": "electra", "embedding_dim": 2},
        {"architecture": "mpnet"},
        {"architecture": "modernbert"},
    ],
    ids=lambda options: options["architecture"],
)
def test_the_layers_of_other_architectures(options):
    model = classifier(**options)
    assert_one_step(model, model.encoder, adam())


def test_lora_and_a_frozen_top_keep_their_depth():
    model = classifier()
    model.encoder.enable_lora(2)
    model.encoder.blocks[1].trainable = False
    assert set(factors(model, model.encoder)) == {0.5, 3}
    assert_one_step(model, model.encoder, adam())


def test_an_encoder_inside_a_model_of_ones_own():
    encoder, ids = classifier().encoder, keras.Input((3,), dtype="int32")
    namesake = keras.layers.Dense(2, name="block_0")
    model = keras.Model(ids, namesake(encoder({"token_ids": ids})["pooled_output"]))
    assert_one_step(model, encoder, adam())


def test_a_loaded_model_keeps_the_rates(tmp_path):
    model = classifier()
    model.compile(adam())
    model.optimizer.build(model.trainable_weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_one_step(loaded, loaded.encoder, loaded.optimizer)


@quick_on_torch_only
@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_under_fit(dtype):
    def moves(**options):
        model = classifier(dtype=dtype)
        before, optimizer = model.get_weights(), bert_optimizer(0.01, total_steps=9, **options)
        if dtype == "mixed_float16":  # at Keras's own first scale, this step would overflow
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=8.0)
        model.compile(optimizer)
        model.fit(X, Y, shuffle=False, verbose=0)
        return model, [new - old for new, old in zip(model.get_weights(), before, strict=True)]

    (model, scaled), (_, plain) = moves(**OPTIONS), moves()
    assert abs(plain[0]).max() > 0.01
    assert_close(scaled, [move * f for move, f in zip(plain, factors(model, model.encoder), strict=True)])


@quick_on_torch_only
def test_a_resumed_run_equals_an_unbroken_one_and_notices_other_rates(tmp_path):
    def run(folder, epochs, **options):
        model, data = classifier(), BucketedDataset(X, Y, batch_size=1)
        model.compile(adam(epsilon=1e-3, **options))
        model.fit(data, epochs=epochs, callbacks=[Resume(tmp_path / folder, data)], verbose=0)
        return model.get_weights()

    run("broken", 1)
    assert_close(run("broken", 2), run("whole", 2))
    with pytest.warns(UserWarning, match=r"layer_decay was 0\.5"):
        run("broken", 3, layer_decay=0.9)


def test_an_option_that_matches_no_weight_is_an_error(tmp_path):
    def step(weights, **options):
        BertAdam(**options).apply([keras.ops.ones(weight.shape) for weight in weights], weights)

    model = classifier()
    with pytest.raises(ValueError, match=r"head_rate_factor=3.0.*trains none"):
        step(model.encoder.trainable_weights, head_rate_factor=3)
    model.compile(adam())
    model.encoder.trainable = False
    with pytest.raises(ValueError, match=r"layer_decay=0.5.*trains none"):
        step(model.trainable_weights, layer_decay=0.5)
    model.optimizer.build(model.trainable_weights)
    model.save(tmp_path / "frozen.keras")
    assert keras.saving.load_model(tmp_path / "frozen.keras").optimizer.get_config()["layer_decay"] == 0.5


@pytest.mark.parametrize("option", [{"layer_decay": 0}, {"layer_decay": 1.1}, {"head_rate_factor": -1}])
def test_bad_values(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        BertAdam(**option)
