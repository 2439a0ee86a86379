"""The loss with in-batch negatives, beside that of sentence-transformers."""

import keras
import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from keras_seqlab.losses import MultipleNegativesRanking
from tests.helpers import assert_close, derivative, normal


@pytest.mark.parametrize("columns", [2, 3])
def test_loss_and_gradient_equal_the_peers_in_any_order_and_with_padding(columns):
    vectors = torch.tensor(normal(columns, 4, 5), requires_grad=True)
    expected = MultipleNegativesRankingLoss(None).compute_loss_from_embeddings(list(vectors), None)
    expected.backward()

    order = np.random.default_rng(0).permutation(15)

    def scattered(values, filler):
        flat = values.reshape(4 * columns, -1)
        padded = np.concatenate([flat, np.full((15 - len(flat), flat.shape[1]), filler, flat.dtype)])
        return padded[order].reshape(3, 5, -1)

    labels = scattered(np.array([[1, 2, 3, 4], [-1, -2, -3, -4], [-9] * 4])[:columns], 0)[..., 0]
    outputs, loss = (
        keras.ops.convert_to_tensor(scattered(vectors.detach().numpy(), np.nan)),
        MultipleNegativesRanking(),
    )
    outputs = outputs.requires_grad_() if hasattr(outputs, "requires_grad_") else outputs
    assert_close(loss(labels, outputs), expected.item())
    assert_close(derivative(lambda x: loss(labels, x))(outputs), scattered(vectors.grad.numpy(), 0))


def test_scale_weights_and_config():
    vectors, labels = np.array([[1, 0], [0, 2], [1, 0], [1, 0]], "float32"), np.array([1, 2, -1, -2])
    loss = keras.saving.deserialize_keras_object(
        keras.saving.serialize_keras_object(MultipleNegativesRanking(3))
    )
    assert_close(loss(labels, vectors), np.log(2))
    vectors[3] = 0, 1
    vectors[1] = 1, 1
    each = [np.log1p(np.exp(-3)), np.log(2)]
    assert_close(loss(labels, vectors, np.array([3.0, 1, 7, 7])), np.average(each, weights=[3, 1]))
    assert_close(loss(0 * labels, vectors), 0.0)


def test_class_labels_are_refused():
    with pytest.raises(ValueError, match=r"labelled 1 needs one positive labelled -1.*make_dataset"):
        MultipleNegativesRanking()(np.array([0, 1, 1]), normal(3, 4))
    with pytest.raises(ValueError, match=r"need labels of shape \(3,\)"):
        MultipleNegativesRanking()(normal(3, 4), normal(3, 4))
