"""Needs KerasHub, which imports on Keras 3.15 only: `make test-keras315`."""

import warnings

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


TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "##s", "."]
TEXTS = ["The cats sat.", "Cat"]


@pytest.fixture
def backbone(keras_hub):
    backbone = keras_hub.models.BertBackbone(len(TOKENS), 2, 2, 8, 12, max_sequence_length=8, dropout=0.2)
    backbone.enable_lora(2)
    randomize(backbone)
    return backbone


def test_a_backbone_converts_both_ways_and_its_preprocessor_feeds_us(keras_hub, backbone):
    tokenizer = keras_hub.models.BertTokenizer(TOKENS, lowercase=True)
    x = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)(TEXTS)
    real, expected = array(x["padding_mask"]) > 0, backbone.predict_on_batch(x)
    encoder = ksl.models.BertEncoder.from_keras_hub(backbone)
    outputs = encoder.predict_on_batch(x)
    assert_close(outputs["sequence_output"][real], expected["sequence_output"][real])
    assert_close(outputs["pooled_output"], expected["pooled_output"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*GELU")
        returned = encoder.to_keras_hub()
    assert returned.dropout == 0.2
    assert_close(returned.predict_on_batch(x), expected)


def test_its_masked_batches_train_our_pretrainer(keras_hub):
    tokenizer = keras_hub.models.BertTokenizer(TOKENS, lowercase=True)
    options = {"sequence_length": 8, "mask_selection_rate": 0.5, "mask_selection_length": 4}
    x, y, weights = keras_hub.models.BertMaskedLMPreprocessor(tokenizer, **options)(TEXTS)
    encoder = ksl.models.BertEncoder(len(TOKENS), 1, 2, 8, 12, dropout=0)
    model = ksl.models.BertPretrainer(encoder, next_sentence=False)
    randomize(model)
    logits = array(model.predict_on_batch(x)["mlm"])
    true = np.take_along_axis(logits, array(y).astype(int)[..., None], axis=-1)[..., 0]
    model.compile()
    loss = model.train_on_batch(x, y, weights, return_dict=True)["loss"]
    assert_close(loss, np.average(np.logaddexp.reduce(logits, axis=-1) - true, weights=array(weights)))


def test_what_keras_hub_cannot_hold_is_named(keras_hub):
    with pytest.warns(UserWarning, match="the exact GELU and epsilon 1e-05"):
        ksl.models.BertEncoder(9, 1, 2, 8, 12, layer_norm_epsilon=1e-5).to_keras_hub()
    with pytest.raises(ValueError, match=r"always uses GELU.*relu"):
        ksl.models.BertEncoder(9, 1, 2, 8, 12, activation="relu").to_keras_hub()
    with pytest.raises(TypeError, match="Received a TransformerEncoder"):
        ksl.models.BertEncoder.from_keras_hub(keras_hub.layers.TransformerEncoder(4, 2))
