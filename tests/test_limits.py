"""An absurd size is refused with its limit, before memory is taken."""

import re
import sys

import keras
import numpy as np
import pytest

from keras_seqlab import _limits, data, decoding, layers, models
from tests.examples.files import PIECES
from tests.helpers import ROOT, run_python

HUGE = 10**9
STEPS = keras.Input((None, 8))


def corpus():
    return data.Corpus.from_texts(["The cat sat. The dog sat."] * 4)


def tokenizer():
    return data.WordPieceTokenizer(PIECES.split())


def pretraining(**options):
    return data.PretrainingDataset(corpus(), tokenizer(), verbose=False, **options)


def translator(kind=models.Transformer, **options):
    return kind(9, 9, 1, 1, 4, 4, **options)


ABSURD = {
    "trained vocabulary": lambda: data.WordPieceTokenizer.train(corpus(), vocabulary_size=HUGE),
    "tokenizer's length": lambda: tokenizer()("cat", sequence_length=HUGE),
    "pretraining length": lambda: pretraining(sequence_length=HUGE),
    "pretraining batch": lambda: pretraining(batch_size=HUGE),
    "predictions": lambda: pretraining(max_predictions=10**6, batch_size=1000),
    "bucket": lambda: data.BucketedDataset([[1]], lengths=[HUGE]),
    "characters": lambda: data.Vocabulary([["a"]]).encode_characters([["a"]], width=HUGE),
    "encoder's vocabulary": lambda: models.BertEncoder.from_size("tiny", HUGE),
    "encoder's layers": lambda: models.BertEncoder(9, HUGE, 1, 4, 4),
    "encoder's positions": lambda: models.BertEncoder(9, 1, 1, 4, 4, max_sequence_length=HUGE),
    "encoder's weights": lambda: models.BertEncoder(9, 999, 1, 4096, 4096),
    "classes": lambda: models.BertClassifier(models.BertEncoder(9, 1, 1, 4, 4), HUGE),
    "LoRA": lambda: models.BertEncoder(9, 1, 1, 4, 4).enable_lora(HUGE),
    "translator's vocabulary": lambda: models.Transformer(9, HUGE, 1, 1, 4, 4),
    "translator's weights": lambda: models.Transformer(10**7, 9, 1, 1, 4096, 4),
    "beams": lambda: translator().generate([[3]], max_length=4, num_beams=HUGE),
    "output length": lambda: translator().generate([[3]], max_length=HUGE),
    "beams times length": lambda: translator().generate([[3]], max_length=10**6, num_beams=10**4),
    "target length": lambda: translator(models.NonAutoregressiveTransformer, max_target_length=HUGE),
    "CTC's beams": lambda: decoding.ctc_beam_search(np.zeros((1, 99, 9)), num_beams=HUGE),
    "CTC's beams times labels": lambda: decoding.ctc_beam_search(np.zeros((1, 5, 6000)), num_beams=10**5),
    "padding to a length": lambda: tokenizer()(["cat"] * 20_000, sequence_length=10**6),
    "padding to a text": lambda: tokenizer()(["cat"] * 10_000 + ["好" * 20_000]),
    "a head's weights": lambda: models.BertClassifier(models.BertEncoder(9, 1, 1, 512, 4), 10**7),
    "question": lambda: models.BertSpanExtractor(
        models.BertEncoder(tokenizer().vocabulary_size, 1, 1, 4, 4)
    ).answer("好" * 3_000_000, "cat", tokenizer()),
    "units": lambda: layers.LSTM(HUGE),
    "recurrent weights": lambda: layers.LSTM(10**5)(STEPS),
    "depth": lambda: layers.GridLSTM(2, depth=HUGE),
    "heads": lambda: layers.MultiHeadAttention(10**4, 10**5)(STEPS, STEPS),
    "attention's output": lambda: layers.MultiHeadAttention(1, 8, output_shape=HUGE)(STEPS, STEPS),
    "feed-forward": lambda: layers.TransformerEncoder(HUGE, 2),
    "tags": lambda: layers.CRF(10**6),
    "window": lambda: layers.Subsample(HUGE),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_size(name):
    with pytest.raises(ValueError, match=r"over the limit of \d"):
        ABSURD[name]()


# `ru_maxrss` would start from the peak of the process that runs the tests.
PEAK = """
import contextlib
from tests.test_limits import ABSURD
for call in ABSURD.values():
    with contextlib.suppress(ValueError):
        call()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is counted in Linux's kilobytes")
def test_no_refusal_takes_memory():
    assert int(run_python("-c", PEAK).stdout.split()[-1]) < 4_000_000


def test_the_manual_states_each_limit():
    page = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    stated = {
        name: int(limit.replace(",", ""))
        for names, limit in re.findall(r"^\| (`.*`) \| ([\d,]+) \|$", page, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", names)
    }
    assert stated == _limits.LIMITS
    assert all(f"| {limit:,} |" in page for limit in (_limits.WEIGHTS, _limits.TOKENS))


def test_a_count_that_only_caps_may_be_huge():
    assert len(data.BucketedDataset([[1], [2]], batch_size=HUGE)) == 1
    assert translator().generate([[3]], max_length=2, top_k=HUGE, batch_size=HUGE).shape == (1, 2)
