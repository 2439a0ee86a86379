"""Rotary positions and a bias on the scores, against their equations."""

import numpy as np
import pytest

from keras_seqlab import layers
from tests.helpers import MASK, array, assert_close, normal, randomize, with_filler
from tests.reference import transformer

X = with_filler(normal(5, 5, 8), MASK)


def built(layer, *shapes):
    layer.build(*shapes)
    return layer, randomize(layer)


def test_a_prompt_and_then_single_steps_go_on_counting_real_steps():
    block, weights = built(layers.TransformerDecoder(6, 2, rotary=True, rotary_base=9), X.shape)
    cache, outputs = block.empty_cache(5, 6), []
    for steps in (slice(0, 3), slice(3, 4), slice(4, 5)):
        output, cache = block(X[:, steps], mask=MASK[:, steps], cache=cache, cache_index=steps.start)
        outputs.append(array(output))
    outputs = np.concatenate(outputs, axis=1)
    for row in range(4):
        wanted = transformer.encoder_block(weights, X[row, MASK[row]], causal=True, rotary_base=9)
        assert_close(outputs[row, MASK[row]], wanted)


def test_a_step_that_overwrites_a_slot_takes_that_slots_position():
    x = normal(1, 5, 8)
    block, weights = built(layers.TransformerDecoder(6, 2, rotary=True, rotary_base=9), x.shape)
    _, cache = block(x, cache=block.empty_cache(1, 5), cache_index=0)
    found, _ = block(x[:, 4:], cache=cache, cache_index=2)
    wanted = transformer.encoder_block(weights, x[0, [0, 1, 4]], causal=True, rotary_base=9)
    assert_close(found[0], wanted[2:])


def test_chosen_steps_keep_their_positions_and_their_window():
    block, _ = built(layers.TransformerEncoder(6, 2, rotary=True, sliding_window=2), X.shape)
    chosen, rows = np.array([[4, 1]] * 5), np.arange(5)[:, None]
    for options in ({"mask": MASK}, {"mask": MASK, "positions": np.array([[0, 1, 5, 6, 8]])}):
        assert_close(block(X, output_positions=chosen, **options), array(block(X, **options))[rows, chosen])
    x = normal(5, 5, 8)
    assert_close(block(x, output_positions=chosen), array(block(x))[rows, chosen])


def test_a_query_alone_reads_a_cache_from_its_own_position():
    x = normal(2, 5, 8)
    layer, weights = built(layers.MultiHeadAttention(2, 4, rotary=True), x.shape, x.shape)
    found = layer(x[:, 3:4], None, cache=layer.cache_of(x), query_positions=np.array([[3]]))
    assert_close(found[1, 0], transformer.attention(weights, x[1], x[1], rotary_base=10_000)[3])
    with pytest.raises(ValueError, match="A cache counts the positions"):
        layer(x, x, cache=layer.empty_cache(2, 5), cache_index=0, query_positions=np.arange(5)[None])
    with pytest.raises(ValueError, match=r"`key_positions` needs the shape \(batch or 1, time\)"):
        layer(x, x, key_positions=np.zeros((2, 1), "int32"))


def test_a_bias_is_added_to_the_scores_of_real_steps_only():
    layer, weights = built(layers.MultiHeadAttention(2, 3), X.shape, X.shape)
    bias = np.where(MASK[:, None, :, None] & MASK[:, None, None], normal(5, 2, 5, 5), np.nan).astype(
        "float32"
    )
    found = array(layer(X, X, query_mask=MASK, value_mask=MASK, attention_bias=bias))
    assert not found[~MASK].any()
    for row in range(4):
        x, own = X[row, MASK[row]], bias[row][:, MASK[row]][:, :, MASK[row]]
        assert_close(found[row, MASK[row]], transformer.attention(weights, x, x, bias=own))
    with pytest.raises(ValueError, match=r"`attention_bias` must be \(queries, keys\)"):
        layer(X, X, attention_bias=np.zeros((5, 4), "float32"))
    with pytest.raises(ValueError, match="Pass a mask as `attention_mask`"):
        layer(X, X, attention_bias=np.tri(5, dtype=bool))


def test_a_layer_made_from_a_config_keeps_the_base():
    x, config = normal(1, 5, 8), layers.MultiHeadAttention(2, 4, rotary=True, rotary_base=9).get_config()
    layer, weights = built(layers.MultiHeadAttention.from_config(config), x.shape, x.shape)
    assert_close(layer(x, x)[0], transformer.attention(weights, x[0], x[0], rotary_base=9))


def test_rotary_needs_pairs_of_channels():
    with pytest.raises(ValueError, match="`key_dim` must be even"):
        layers.MultiHeadAttention(2, 3, rotary=True)
    with pytest.raises(ValueError, match="Pass `rotary=True` too"):
        layers.MultiHeadAttention(2, 4, rotary_base=500)
