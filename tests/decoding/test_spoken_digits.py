"""A published speech model on the 300 test recordings of the Free Spoken Digit Dataset."""

import numpy as np
import pytest
from scipy import signal
from scipy.io import wavfile

import keras_seqlab as ksl
from tests.helpers import BACKEND

NAME = "facebook/wav2vec2-base-960h"
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def hear(paths):
    """The model's labels, its logits for each recording, and its own greedy transcripts."""
    import torch
    import transformers

    processor = transformers.Wav2Vec2Processor.from_pretrained(NAME)
    model, logits = transformers.Wav2Vec2ForCTC.from_pretrained(NAME), []
    for path in paths:
        rate, samples = wavfile.read(path)
        sound = signal.resample_poly(samples.astype("float32"), 16000, rate)
        with torch.no_grad():
            logits.append(
                model(**processor(sound, sampling_rate=16000, return_tensors="pt")).logits[0].numpy()
            )
    return processor.tokenizer.get_vocab(), logits, [processor.decode(row.argmax(axis=1)) for row in logits]


def word_errors(words, texts):
    rate = ksl.metrics.label_error_rate([[word] for word in words], [text.lower().split() for text in texts])
    return round(rate * len(words))


def check(words, labels, logits, greedy):
    decoder = ksl.decoding.CTCDecoder(labels, lexicon=DIGITS, word_bonus=10)  # chosen on takes 5 and 6
    before, after = word_errors(words, greedy), word_errors(words, decoder(logits))
    (joined,) = decoder([np.concatenate(logits)])
    in_one = round(len(words) * ksl.metrics.label_error_rate([words], [joined.split()]))
    print(f"Word errors in {len(words)}: greedy {before}, with the lexicon {after}, as one sequence {in_one}")
    assert max(after, in_one) <= 0.6 * before


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="the decoder is NumPy, so one backend is enough")
def test_a_lexicon_cuts_the_word_errors(data_dir):
    paths = sorted(data_dir.glob("fsdd/recordings/*_[0-4].wav"))
    assert len(paths) == 300
    check([DIGITS[int(path.name[0])] for path in paths], *hear(paths))
