"""A packed batch trains as its examples would, each in a row of its own."""

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from tests.helpers import assert_close, randomize
from tests.packing import unpack

WORDS = list("abcdefgh")


def short_documents(next_sentence):
    rng = np.random.default_rng(0)
    texts = ["\n".join(" ".join(rng.choice(WORDS, rng.integers(1, 4))) for _ in range(2)) for _ in range(7)]
    tokenizer = ksl.data.WordPieceTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    options = {"sequence_length": 20, "batch_size": 5, "next_sentence": next_sentence, "verbose": False}
    return ksl.data.PretrainingDataset(ksl.data.Corpus.from_texts(texts), tokenizer, packed=True, **options)


@pytest.mark.filterwarnings("ignore:Padded sequences of 20 steps")
@pytest.mark.parametrize("next_sentence", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_losses_accuracies_and_gradients_equal_the_unpacked_ones(next_sentence):
    packed = short_documents(next_sentence)[0]
    assert packed[0]["example_ids"].max() >= 1
    assert not packed[0]["padding_mask"][-1].any()  # a filler row
    results = []
    for batch in (packed, unpack(*packed)):
        # The table is shorter than a packed row, so positions have to start again in each example.
        encoder = ksl.models.BertEncoder(13, 2, 2, 8, 8, dropout=0, max_sequence_length=10)
        model = ksl.models.BertPretrainer(encoder, next_sentence=next_sentence)
        randomize(model, scale=0.4)
        model.compile(keras.optimizers.SGD(1.0))
        results.append(
            {"logs": model.train_on_batch(*batch, return_dict=True), "weights": model.get_weights()}
        )
    assert_close(*results)


def test_each_example_is_encoded_as_if_alone():
    x, y, weights = short_documents(next_sentence=True)[0]
    encoder = ksl.models.BertEncoder(13, 1, 2, 8, 8)
    randomize(encoder)
    alone = unpack(x, y, weights)[0]
    together, apart = encoder.predict_on_batch(x), encoder.predict_on_batch(alone)
    assert_close(
        together["sequence_output"][x["padding_mask"]], apart["sequence_output"][alone["padding_mask"]]
    )
    assert_close(together["pooled_output"][weights["nsp"] > 0], apart["pooled_output"])
