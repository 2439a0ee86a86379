"""Needs KerasHub, which imports on Keras 3.15 only: `make test-keras315`."""

import numpy as np
import pytest

import keras_seqlab as ksl
from tests.helpers import array, assert_close, normal, randomize

pytestmark = pytest.mark.keras_hub


@pytest.fixture
def keras_hub():
    import keras_hub

    return keras_hub


@pytest.mark.parametrize("normalize_first", [False, True])
def test_the_encoder_block_takes_its_weights(keras_hub, normalize_first):
    x, mask = normal(2, 5, 8), np.arange(5) < np.array([[5], [3]])
    peer, ours = (
        kind(12, 2, normalize_first=normalize_first)
        for kind in (keras_hub.layers.TransformerEncoder, ksl.layers.TransformerEncoder)
    )
    peer.build(x.shape), ours.build(x.shape)
    weights = randomize(peer)
    ours.set_weights(weights[:10] + weights[12:] + weights[10:12])  # it makes the second norm earlier
    assert_close(array(ours(x, mask=mask))[mask], array(peer(x, padding_mask=mask))[mask])


def test_the_sinusoids_agree(keras_hub):
    x = np.zeros((1, 40, 8), "float32")
    assert_close(ksl.layers.PositionalEncoding()(x), keras_hub.layers.SinePositionEncoding()(x))
