"""Attention and the decoder block, a few steps at a time."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlab import layers
from tests.helpers import MASK, ReadMask, array, assert_close, masked, normal, randomize, with_filler
from tests.reference import transformer

X, MEMORY = with_filler(normal(5, 5, 4), MASK), normal(5, 5, 6, seed=1)
MEMORY_MASK = MASK[[3, 2, 1, 0, 0]]


def decoder(*memory_shape, **options):
    block = layers.TransformerDecoder(6, 2, **options)
    block.build(X.shape, *memory_shape)
    return block, randomize(block)


@pytest.fixture(scope="module")
def block():
    return decoder(MEMORY.shape)[0]


def test_a_prompt_and_then_single_steps_equal_the_equations():
    block, weights = decoder(MEMORY.shape)
    memory = block.cache_of(masked(with_filler(MEMORY, MEMORY_MASK), MEMORY_MASK))
    cache, outputs = block.empty_cache(5, 6), []
    for steps in (slice(0, 3), slice(3, 4), slice(4, 5)):
        x = masked(X[:, steps], MASK[:, steps])
        output, cache = block(x, cache=cache, cache_index=steps.start, memory_cache=memory)
        assert_close(ReadMask()(output), MASK[:, steps])
        outputs.append(array(output))
    outputs = np.concatenate(outputs, axis=1)
    assert not outputs[~MASK].any()
    for row in range(4):
        wanted = transformer.decoder_block(weights, X[row, MASK[row]], MEMORY[row, MEMORY_MASK[row]])
        assert_close(outputs[row, MASK[row]], wanted)


@pytest.mark.slow
def test_a_decoder_only_step_as_a_functional_model_with_its_scores(tmp_path):
    block, _ = decoder(normalize_first=True)
    cache = block.empty_cache(1, 5)
    slots = {name: keras.Input(part.shape[1:], dtype=ops.dtype(part)) for name, part in cache.items()}
    x, index = keras.Input((1, 4)), keras.Input((), dtype="int32")
    output, scores, new = block(x, cache=slots, cache_index=index[0], return_attention_scores=True)
    assert scores["self_attention"].shape == (None, 2, 1, 5)
    keras.Model([x, index, slots], [output, scores, new]).save(tmp_path / "step.keras")
    model = keras.saving.load_model(tmp_path / "step.keras")
    wanted, wanted_scores = block(X[:1], return_attention_scores=True)
    for step in range(5):
        output, scores, cache = model.predict_on_batch([X[:1, step : step + 1], np.array([step]), cache])
        assert_close(output[:, 0], array(wanted)[:, step])
        assert_close(scores["self_attention"][:, :, 0], array(wanted_scores["self_attention"])[:, :, step])
    if keras.backend.backend() != "torch":  # which runs it uncompiled, and raises
        assert np.isnan(model.predict_on_batch([X[:1, :1], np.array([5]), cache])[0]).all()


@pytest.mark.slow
def test_adjacent_rows_share_a_memory(block):
    x, mask, owners = X[:4], MASK[:4], [0, 0, 1, 1]
    options = {"mask": mask, "return_attention_scores": True, "use_causal_mask": False}
    shared = block(x, memory_cache=block.cache_of(MEMORY[:2], mask=MEMORY_MASK[:2]), **options)
    assert_close(shared, block(x, MEMORY[owners], memory_mask=MEMORY_MASK[owners], **options))


@pytest.mark.slow
def test_attention_reads_and_writes_a_cache_with_keys_of_their_own():
    layer, x, keys = layers.MultiHeadAttention(2, 3, value_dim=2), normal(5, 2, 4), normal(5, 5, 3, seed=2)
    allowed = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 0, 1]])
    wanted = layer(x, MEMORY, keys, attention_mask=allowed)
    assert_close(layer(x, None, cache=layer.cache_of(MEMORY, keys), attention_mask=allowed), wanted)
    found, cache = layer(
        x, MEMORY, keys, cache=layer.empty_cache(5, 5), cache_index=0, attention_mask=allowed
    )
    assert_close(found, wanted)
    assert_close(cache, layer.cache_of(MEMORY, keys))


def test_given_positions_replace_the_count():
    found = layers.PositionalEncoding()(np.zeros((1, 2, 4)), positions=np.array([[7, 3]]))
    assert_close(found[0], transformer.sinusoids(8, 4)[[7, 3]])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda block: block(X), "built with a memory"),
        (lambda block: decoder()[0](X, MEMORY), "built without a memory"),
        (lambda block: block(X, MEMORY, cache=block.empty_cache(5, 5)), "cache_index"),
        (lambda block: block(X, MEMORY, cache_index=0), "cache_index"),
        (lambda block: block(X, MEMORY, cache=block.empty_cache(5, 6), cache_index=2), "5 steps.*=2.*of 6"),
        (
            lambda block: block(X, MEMORY, cache=block.empty_cache(2, 6), cache_index=0),
            "batch size of 2. Received 5",
        ),
        (lambda block: block(X, memory_cache=block.cache_of(MEMORY[:2])), "2 sequences.*Received 5"),
        (lambda block: layers.TransformerDecoder(6, 2).empty_cache(1, 1), "no weights yet"),
    ],
)
def test_bad_input_is_named(block, action, message):
    with pytest.raises(ValueError, match=message):
        action(block)
