import keras
import numpy as np
import pytest
import torch
from keras import ops

from keras_seqlab import initializers, layers
from tests.helpers import (
    MASK,
    ReadMask,
    array,
    assert_close,
    gradients,
    masked,
    normal,
    randomize,
    with_filler,
)
from tests.reference import transformer

X = normal(5, 5, 4)
MEMORY, KEYS = normal(5, 7, 6, seed=1), normal(5, 7, 3, seed=2)
MEMORY_MASK = np.arange(7) < np.array([7, 5, 3, 1, 2])[:, None]


def attention(*shapes, **options):
    layer = layers.MultiHeadAttention(2, 3, **options)
    layer.build(*shapes)
    return layer, randomize(layer)


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("causal", [False, True])
def test_cross_attention_under_all_masks_equals_stock(causal, use_bias):
    options = {"value_dim": 5, "output_shape": 7, "use_bias": use_bias}
    ours, weights = attention(X.shape, MEMORY.shape, KEYS.shape, **options)
    stock = keras.layers.MultiHeadAttention(2, 3, **options)
    stock.build(X.shape, MEMORY.shape, KEYS.shape)
    stock.set_weights(weights)
    explicit = (normal(5, 5, 7, seed=3) > 0) | (np.arange(7) == 0)
    call = {
        "value_mask": MEMORY_MASK,
        "attention_mask": explicit,
        "use_causal_mask": causal,
        "return_attention_scores": True,
    }
    assert_close(ours(X, MEMORY, KEYS, **call), stock(X, MEMORY, KEYS, **call))


@pytest.mark.parametrize("explicit", [False, True])
def test_cross_attention_ignores_nan_on_both_sides(explicit):
    layer, weights = attention(X.shape, MEMORY.shape, KEYS.shape)
    real_keys = MEMORY_MASK[:, ::-1].copy()
    values, keys = with_filler(MEMORY, real_keys), with_filler(KEYS, real_keys)

    def run(x):
        if explicit:
            return layer(x, values, keys, attention_mask=MASK[:, :, None] & real_keys[:, None])
        return layer(x, masked(values, real_keys), keys, query_mask=MASK)

    output = run(with_filler(X, MASK))
    for row in range(4):
        wanted = transformer.attention(
            weights, X[row, MASK[row]], MEMORY[row, real_keys[row]], KEYS[row, real_keys[row]]
        )
        assert_close(array(output)[row, MASK[row]], wanted)
    assert explicit or (array(ReadMask()(output)) == MASK).all()
    assert all(
        np.isfinite(g).all() for g in gradients(lambda x: ops.sum(run(x)), layer, with_filler(X, MASK))
    )


@pytest.mark.parametrize("shape", [(5, 5), (1, 5, 5), (5, 2, 5, 5), (5, 1, 1, 5)])
def test_every_form_of_attention_mask(shape):
    layer, _ = attention(X.shape, X.shape)
    allowed = normal(*shape) > -0.5
    _, scores = layer(X, X, attention_mask=allowed, return_attention_scores=True)
    assert_close(
        array(scores) > 0, np.broadcast_to(allowed[:, None] if len(shape) == 3 else allowed, (5, 2, 5, 5))
    )


@pytest.mark.parametrize("return_scores", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_a_query_with_no_key(dtype, return_scores):
    layer, _ = attention(X.shape, MEMORY.shape, dtype=dtype, use_bias=True)

    def run(x):
        return keras.tree.flatten(
            layer(x, MEMORY, value_mask=np.zeros((5, 7), bool), return_attention_scores=return_scores)
        )

    output, *scores = run(X)
    assert_close(
        output, np.broadcast_to(array(ops.cast(layer.output_dense.bias, layer.compute_dtype)), X.shape)
    )
    assert not any(array(part).any() for part in scores)
    assert all(np.isfinite(g).all() for g in gradients(lambda x: ops.sum(run(x)[0]), layer, X))


def test_attention_dropout_is_unbiased_and_only_in_training():
    layer, _ = attention(X.shape, X.shape, dropout=0.25)
    x = np.repeat(X[:1], 4000, axis=0)
    clean, noisy = array(layer(x, x)), array(layer(x, x, training=True))
    assert clean.std(axis=0).max() < 1e-5 < noisy.std(axis=0).min()
    assert_close(noisy.mean(axis=0), clean[0], 0.05)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "make_positions", [layers.PositionalEncoding, lambda: layers.LearnedPositionalEncoding(2)]
)
def test_embedding_to_pooling_ignores_padding(make_positions):
    ids = keras.Input((None,), dtype="int32")
    x = make_positions()(keras.layers.Embedding(9, 4, mask_zero=True)(ids))
    x = layers.TransformerEncoder(8, 2)(layers.MultiHeadAttention(2, 2)(x, x))
    model = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(x))
    randomize(model)
    assert_close(
        model(np.array([[5, 6, 0, 0], [0, 0, 5, 6]])), np.repeat(array(model(np.array([[5, 6]]))), 2, axis=0)
    )


def test_sinusoids_in_bfloat16_and_at_odd_widths():
    output = array(layers.PositionalEncoding(dtype="bfloat16")(np.zeros((1, 258, 3))))
    assert_close(output[0, 256:, 0], [-0.9992, -0.5734], 1e-2)
    assert_close(layers.PositionalEncoding()(np.zeros((1, 9, 5)))[0], transformer.sinusoids(9, 5))
    assert_close(initializers.Sinusoids(0.5)((9, 5)), transformer.sinusoids(9, 5) / 2)


@pytest.mark.usefixtures("compiler")
def test_past_the_position_table_compiled_code_gives_nan():
    model = keras.Sequential(
        [keras.Input((None, 4)), keras.layers.Masking(), layers.LearnedPositionalEncoding(3)]
    )
    model.compile(jit_compile=True)
    with pytest.warns(UserWarning, match="5 steps are longer than the table of 3"):
        output = model.predict_on_batch(with_filler(X, MASK, 0))
    assert_close(np.isnan(output).any(axis=-1), MASK & (MASK.cumsum(axis=1) > 3))


def test_a_short_position_table_inside_a_layer_of_unknown_length():
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.positions = layers.LearnedPositionalEncoding(8)

        def call(self, x):
            return self.positions(x)

    assert Block()(keras.Input((None, 4))).shape == (None, None, 4)


def share_random_weights(ours, *modules):
    values = []
    for module in modules:
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        if isinstance(module, torch.nn.MultiheadAttention):
            pairs = zip(module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3), strict=True)
            values, module = values + [part for pair in pairs for part in pair], module.out_proj
        values += [module.weight, module.bias]
    pairs = zip(values, ours.weights, strict=True)
    ours.set_weights([value.detach().numpy().T.reshape(weight.shape) for value, weight in pairs])


@pytest.mark.parametrize("normalize_first", [False, True])
def test_the_decoder_block_equals_torch(normalize_first):
    peer = torch.nn.TransformerDecoderLayer(4, 2, 6, dropout=0, batch_first=True, norm_first=normalize_first)
    ours, memory = layers.TransformerDecoder(6, 2, normalize_first=normalize_first), MEMORY[:2, :, :4]
    ours.build(X.shape, memory.shape)
    attentions = (peer.self_attn, peer.norm1, peer.multihead_attn, peer.norm2)
    share_random_weights(ours, *attentions, peer.linear1, peer.linear2, peer.norm3)
    wanted = peer(
        torch.tensor(X[:2]),
        torch.tensor(memory),
        tgt_mask=torch.tensor(~np.tri(5, dtype=bool)),
        memory_key_padding_mask=torch.tensor(~MEMORY_MASK[:2]),
    )
    found = ours(X[:2], with_filler(memory, MEMORY_MASK[:2]), mask=MASK[:2], memory_mask=MEMORY_MASK[:2])
    assert_close(array(found)[MASK[:2]], wanted.detach().numpy()[MASK[:2]])


@pytest.mark.parametrize("normalize_first", [False, True])
def test_the_encoder_block_equals_torch(normalize_first):
    peer = torch.nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True, norm_first=normalize_first)
    ours = layers.TransformerEncoder(6, 2, normalize_first=normalize_first)
    ours.build(X.shape)
    share_random_weights(ours, peer.self_attn, peer.norm1, peer.linear1, peer.linear2, peer.norm2)
    wanted = peer(torch.tensor(X[:4]), src_key_padding_mask=torch.tensor(~MASK[:4])).detach().numpy()
    assert_close(array(ours(X[:4], mask=MASK[:4]))[MASK[:4]], wanted[MASK[:4]])


def test_the_encoder_block_takes_all_masks_together():
    layer = layers.TransformerEncoder(6, 2)
    layer.build(X.shape)
    weights = randomize(layer)
    output, scores = layer(
        masked(with_filler(X, MASK), MASK), attention_mask=np.tri(5), return_attention_scores=True
    )
    assert_close(array(output)[3, MASK[3]], transformer.encoder_block(weights, X[3, MASK[3]], causal=True))
    assert_close(output, layer(X, mask=MASK, use_causal_mask=True))
    assert_close(array(scores).sum(axis=-1), np.repeat(MASK[:, None], 2, axis=1))
    assert_close(ReadMask()(output), MASK)


@pytest.mark.parametrize("normalize_first", [False, True])
def test_the_encoder_block_computes_chosen_steps_alone(normalize_first):
    block = layers.TransformerEncoder(6, 2, normalize_first=normalize_first)
    block.build(X.shape)
    randomize(block)
    chosen = np.array([[4, 0], [1, 3], [2, 2], [3, 1], [0, 1]])
    some = block(masked(with_filler(X, MASK), MASK), output_positions=chosen)
    assert_close(some, np.take_along_axis(array(block(X, mask=MASK)), chosen[..., None], axis=1))
    assert_close(ReadMask()(some), np.take_along_axis(MASK, chosen, axis=1))
    assert block(keras.Input((None, 4)), output_positions=keras.Input((2,), dtype="int32")).shape == (
        None,
        2,
        4,
    )


def test_no_two_matrices_start_alike():
    layer = layers.TransformerEncoder(4, 1, kernel_initializer=keras.initializers.RandomNormal())
    layer.build(X.shape)
    assert len({array(weight).tobytes() for weight in layer.weights if weight.name == "kernel"}) == 6


def test_the_head_computes_chosen_positions_and_stays_tied_in_a_saved_model(tmp_path):
    ids, positions = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    embedding = keras.layers.ReversibleEmbedding(9, 4)
    head = layers.MaskedLMHead(embedding)
    model = keras.Model([ids, positions], head(embedding(ids), mask_positions=positions))
    randomize(model)
    x = [np.array([[1, 2, 3], [4, 5, 6]]), np.array([[2, 0], [1, 1]])]
    wanted = transformer.masked_lm_head(head.get_weights(), array(embedding.embeddings)[[[3, 1], [5, 5]]])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(x), wanted)
    assert len(loaded.weights) == len(model.weights)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: layers.LearnedPositionalEncoding(4)(X), "5 steps.*4 positions.*max_sequence_length"),
        (lambda: layers.LearnedPositionalEncoding(2)(X[1:], mask=MASK[1:]), "3 steps.*2 positions"),
        (lambda: layers.PositionalEncoding()(np.ones((2, 3))), r"\(2, 3\).*Embed"),
        (lambda: layers.TransformerEncoder(8, 3)(X), "num_heads=3 and width 4"),
        (lambda: layers.MultiHeadAttention(0, 2), "num_heads=0"),
        (lambda: attention(X.shape, X.shape)[0](X, MEMORY), "4 features. Received 6"),
        (lambda: layers.MultiHeadAttention(2, 2)(X, MEMORY, X), "same batch and time"),
        (lambda: layers.MultiHeadAttention(2, 2)(X, MEMORY, attention_mask=np.ones((5, 6))), r"\(5, 6\)"),
        (
            lambda: layers.MultiHeadAttention(2, 2)(
                X, X, attention_mask=np.triu(np.full((5, 5), -np.inf), 1)
            ),
            "mask == 0",
        ),
        (lambda: layers.MaskedLMHead(keras.layers.Dense(2)), "ReversibleEmbedding"),
        (
            lambda: layers.MaskedLMHead(keras.layers.ReversibleEmbedding(9, 4))(
                X, mask_positions=np.full((5, 1), 5)
            ),
            "holds 5",
        ),
        (lambda: layers.NextSentenceHead()(X[0, 0]), r"pooled.*\(4,\)"),
        (lambda: layers.TransformerEncoder(8, 2)(X, output_positions=np.full((5, 1), 5)), "holds 5"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.parametrize("make", [layers.PositionalEncoding, lambda: layers.LearnedPositionalEncoding(9)])
def test_given_positions_cover_every_step(make):
    layer, x, steps = make(), masked(X, MASK), np.arange(5)[None]
    assert_close(layer(x, positions=steps), layer(x, positions=steps.repeat(5, axis=0)))
    with pytest.raises(ValueError, match=r"`positions` needs the shape.*\(5, 1\)"):
        layer(x, positions=steps.T)
