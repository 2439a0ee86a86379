"""The Transformer's equations in NumPy float64, for one unpadded sequence, (time, features)."""

import math

import numpy as np

from tests.reference.recurrent import standardize


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def relu(x):
    return np.maximum(x, 0)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x, gain, offset, epsilon=1e-5):
    return standardize(x, epsilon) * gain + offset


def sinusoids(length, width):
    table = np.zeros((length, width))
    for position, channel in np.ndindex(length, width):
        wave = math.cos if channel % 2 else math.sin
        table[position, channel] = wave(position / 10000 ** ((channel - channel % 2) / width))
    return table


def rotate(x, base):
    """As a product of complex numbers."""
    half = x.shape[1] // 2
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(
        1j * np.outer(range(len(x)), base ** -(np.arange(half) / half))
    )
    return np.concatenate([turned.real, turned.imag], axis=1)


def attention(weights, query, value, key=None, *, causal=False, rotary_base=None, window=None, bias=None):
    w_q, b_q, w_k, b_k, w_v, b_v, w_o, b_o = weights
    key = value if key is None else key
    output = b_o
    for head in range(w_q.shape[1]):
        q, k, v = (
            query @ w_q[:, head] + b_q[head],
            key @ w_k[:, head] + b_k[head],
            value @ w_v[:, head] + b_v[head],
        )
        if rotary_base:
            q, k = rotate(q, rotary_base), rotate(k, rotary_base)
        scores = q @ k.T / math.sqrt(q.shape[-1]) + (0 if bias is None else bias[head])
        if window:
            scores = np.where(
                np.abs(np.subtract.outer(range(len(q)), range(len(k)))) < window, scores, -np.inf
            )
        if causal:
            scores = np.where(np.tri(*scores.shape, dtype=bool), scores, -np.inf)
        output = output + softmax(scores) @ v @ w_o[head]
    return output


def encoder_block(weights, x, *, normalize_first=False, activation=relu, epsilon=1e-5, **options):
    w_1, b_1, w_2, b_2 = weights[10:14]
    sublayers = [
        (lambda y: attention(weights[:8], y, y, **options), weights[8:10]),
        (lambda y: activation(y @ w_1 + b_1) @ w_2 + b_2, weights[14:16]),
    ]
    return residual(sublayers, x, normalize_first, epsilon)


def gated_block(weights, x, **options):
    """Pre-norm and without biases."""
    *maps, first_gain, w, v, u, second_gain = weights
    with_biases = [part for kernel in maps for part in (kernel, np.zeros(kernel.shape[1:]))]
    x = x + attention([*with_biases[:-1], 0], *[layer_norm(x, first_gain, 0)] * 2, **options)
    y = layer_norm(x, second_gain, 0)
    return x + (gelu(y @ w) * (y @ v)) @ u


def decoder_block(weights, x, memory, *, normalize_first=False, causal=True):
    w_1, b_1, w_2, b_2 = weights[20:24]
    sublayers = [
        (lambda y: attention(weights[:8], y, y, causal=causal), weights[8:10]),
        (lambda y: attention(weights[10:18], y, memory), weights[18:20]),
        (lambda y: relu(y @ w_1 + b_1) @ w_2 + b_2, weights[24:26]),
    ]
    return residual(sublayers, x, normalize_first, 1e-5)


def residual(sublayers, x, normalize_first, epsilon):
    for sublayer, norm in sublayers:
        if normalize_first:
            x = x + sublayer(layer_norm(x, *norm, epsilon))
        else:
            x = layer_norm(x + sublayer(x), *norm, epsilon)
    return x


def encoder_decoder(model, source, target, causal=True):
    """The memory and the logits of a sequence-to-sequence model, from its weights and options."""

    def weights(layer):
        return [weight.astype("float64") for weight in layer.get_weights()]

    def embed(table, ids):
        return math.sqrt(table.shape[1]) * table[ids] + sinusoids(len(ids), table.shape[1])

    first, (table,) = model.normalize_first, weights(model.target_embedding)
    memory = embed(table if model.tie_embeddings == "all" else weights(model.source_embedding)[0], source)
    for block in model.encoder_blocks:
        memory = encoder_block(weights(block), memory, normalize_first=first)
    memory = layer_norm(memory, *weights(model.encoder_norm)) if first else memory
    x = embed(table, target)
    for block in model.decoder_blocks:
        x = decoder_block(weights(block), x, memory, normalize_first=first, causal=causal)
    x = layer_norm(x, *weights(model.decoder_norm)) if first else x
    kernel, bias = (table.T, 0) if model.tie_embeddings else weights(model.output_dense)
    return memory, x @ kernel + bias


def masked_lm_head(weights, x):
    bias, table, kernel, dense_bias, gain, offset = weights
    return layer_norm(gelu(x @ kernel + dense_bias), gain, offset, 1e-12) @ table.T + bias
