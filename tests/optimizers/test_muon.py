import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from keras_seqlab.optimizers import BertMuon, bert_optimizer
from tests.helpers import SLOW_WHERE_COMPILED, array, assert_close, normal, randomize

X = {"token_ids": np.array([[2, 4, 7, 3], [2, 5, 4, 3]]), "mask_positions": np.array([[1], [2]])}
Y = {"mlm": np.array([[6], [8]]), "nsp": np.array([0, 1])}


def pretrainer(architecture="modernbert", **options):
    encoder = ksl.models.BertEncoder(9, 1, 2, 8, 12, dropout=0, architecture=architecture, **options)
    return ksl.models.BertPretrainer(encoder)


def orthogonalized(matrix):
    """Newton-Schulz steps act on the singular values alone."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.contract
@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_steps_follow_the_equations_after_a_round_trip(architecture):
    model = pretrainer(architecture)
    block, variables = model.encoder.blocks[0], model.trainable_variables
    attention = [
        getattr(block.self_attention, f"{name}_dense") for name in ("query", "key", "value", "output")
    ]
    inner = [block.intermediate_dense, getattr(block, "gated_dense", None), model.mlm_head.dense]
    rows = {id(layer.kernel): 8 for layer in (*attention, *inner) if layer} | {
        id(block.output_dense.kernel): 12
    }
    randomize(model)
    weights, m, v = [array(variable) for variable in variables], [0] * len(variables), [0] * len(variables)
    optimizer = BertMuon.from_config(BertMuon(0.01, weight_decay=0.3, momentum=0.8, scale=0.3).get_config())
    for step in range(1, 4):
        gradients = [normal(*w.shape, seed=100 * step + i) / step for i, w in enumerate(weights)]
        optimizer.apply([keras.ops.array(g) for g in gradients], variables)
        norm = np.sqrt(sum(np.square(g).sum() for g in gradients))
        for i, (variable, g) in enumerate(zip(variables, gradients, strict=True)):
            g = g / max(1, norm)
            if id(variable) in rows:
                m[i] = 0.8 * m[i] + g
                matrix = (g + 0.8 * m[i]).reshape(rows[id(variable)], -1)
                change = 0.3 * np.sqrt(max(matrix.shape)) * orthogonalized(matrix).reshape(g.shape)
            else:
                m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.99 * v[i] + 0.01 * g**2
                change = np.sqrt(1 - 0.99**step) / (1 - 0.9**step) * m[i] / (np.sqrt(v[i]) + 1e-8)
            decay = 0.3 * (variable.name not in ("bias", "gamma", "beta"))
            weights[i] = weights[i] - 0.01 * (change + decay * weights[i])
        assert_close([array(variable) for variable in variables], weights)
    assert len(optimizer.variables) == 2 + 2 * len(variables) - len(rows)  # a matrix needs no second moment


@pytest.mark.parametrize("dtype", ["float32", pytest.param("mixed_float16", marks=SLOW_WHERE_COMPILED)])
def test_a_saved_model_goes_on_as_the_unbroken_one(tmp_path, dtype):
    model = pretrainer(dtype=dtype)
    model.compile(bert_optimizer(0.01, total_steps=20, muon=True))
    losses = [model.train_on_batch(X, Y, return_dict=True)["loss"] for _ in range(8)]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.train_on_batch(X, Y)
    assert_close(loaded.get_weights(), model.get_weights())


def test_layer_decay_and_the_heads_factor_apply_to_the_matrices():
    model = ksl.models.BertPretrainer(ksl.models.BertEncoder(9, 2, 2, 4, 4))
    inner = [block.intermediate_dense for block in model.encoder.blocks]
    kernels, gradient = [layer.kernel for layer in (*inner, model.mlm_head.dense)], normal(4, 4)
    change = 0.1 * 0.4 * np.sqrt(4) * orthogonalized(array(gradient))
    wanted = [array(kernel) - factor * change for kernel, factor in zip(kernels, (0.5, 1, 3), strict=True)]
    optimizer = BertMuon(0.1, weight_decay=None, layer_decay=0.5, head_rate_factor=3)
    optimizer.apply([keras.ops.array(gradient)] * 3, kernels)
    assert_close([array(kernel) for kernel in kernels], wanted)


def test_an_output_layer_is_left_to_adam_and_stock_attention_is_not():
    stock = keras.layers.MultiHeadAttention(2, 3)
    stock.build((None, None, 4), (None, None, 4))
    translator = ksl.models.Transformer(9, 7, 1, 2, 4, 3, tie_embeddings=None)
    for layer, matrices in ((stock, 4), (translator, 16)):
        optimizer = BertMuon()
        optimizer.build(layer.trainable_variables)
        assert len(optimizer.variables) == 2 + 2 * len(layer.trainable_variables) - matrices


def test_the_recipe_decays_more_with_muon_unless_told_otherwise():
    choices = ({}, {"muon": True}, {"muon": True, "weight_decay": 0.02})
    assert [bert_optimizer(total_steps=9, **each).weight_decay for each in choices] == [0.01, 0.1, 0.02]


def test_without_a_matrix_it_says_so():
    model = pretrainer()
    model.encoder.enable_lora(2)
    variables = model.encoder.trainable_variables
    with pytest.raises(ValueError, match=r"Muon applies to.*use `BertAdam`"):
        BertMuon().apply([keras.ops.ones(variable.shape) for variable in variables], variables)
