"""Takes down spoken strings of digits: spectral features, `Subsample`, `BRNN(PeepholeLSTM)` and CTC.

python examples/dictate_digits.py recordings --transcribe my_number.wav

The folder holds one word a file, named `<word>_<speaker>_<take>.wav` as in the Free Spoken Digit Dataset.
Recordings of one speaker are joined into strings, so the network never learns where a word begins.
"""

import argparse
import re
from pathlib import Path

import keras
import numpy as np
from scipy import signal
from scipy.io import wavfile

import keras_seqlab as ksl

RATE, WINDOW, HOP, BANDS = 8000, 256, 80, 32  # 100 frames a second

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("recordings", type=Path, help="a folder of WAV files")
parser.add_argument("--test-speaker", help="test on this speaker, rather than on everyone's takes 0 to 4")
parser.add_argument("--copies", type=int, default=20, help="training strings that each recording joins")
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--transcribe", type=Path, nargs="+", default=[], help="WAV files to take down")
args = parser.parse_args()
keras.utils.set_random_seed(0)


def read_sound(path: Path) -> np.ndarray:
    try:
        rate, samples = wavfile.read(path)
    except (OSError, ValueError) as error:
        parser.error(f"'{path}' is no readable WAV file: {error}")
    if not len(samples):
        parser.error(f"'{path}' holds no sound. Remove it.")
    mono = samples.reshape(len(samples), -1).mean(axis=1)
    sound = signal.resample_poly(mono - mono.mean(), RATE, rate)
    return sound / max(sound.std(), 1e-9)


mels = np.linspace(*np.log1p(np.array([60, 3800]) / 700), BANDS + 2)
bins = np.log1p(np.fft.rfftfreq(WINDOW, 1 / RATE) / 700)
FILTERS = np.maximum(0, 1 - abs(bins[:, None] - mels[1:-1]) / (mels[1] - mels[0]))


def features(sound: np.ndarray) -> np.ndarray:
    """Log mel energies, less each band's mean, which belongs to the microphone: (frames, BANDS)."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, WINDOW // 2), WINDOW)[::HOP]
    energies = np.log(abs(np.fft.rfft(frames * np.hanning(WINDOW))) ** 2 @ FILTERS + 0.01)
    return ((energies - energies.mean(axis=0)) / 2.5).astype("float32")


def join(recordings: list[tuple], copies: int, vary: bool = False) -> tuple[list, list]:
    """Features and words of strings of about five recordings. `vary` changes speed, loudness and noise."""
    rng, x, y = np.random.default_rng(0), [], []
    for speaker in sorted({speaker for _, speaker, _ in recordings}) * copies:
        spoken = [(word, sound) for word, who, sound in recordings if who == speaker]
        cuts = np.cumsum(rng.integers(3, 8, len(spoken)))
        for string in np.split(rng.permutation(len(spoken)), cuts[cuts < len(spoken)]):
            words, sounds = zip(*(spoken[index] for index in string), strict=True)
            if vary:
                sounds = [sound * np.exp(rng.normal(0, 0.3)) for sound in sounds]
            sound = np.concatenate([np.pad(sound, (0, rng.integers(RATE // 10))) for sound in sounds])
            if vary:
                steps = np.arange(len(sound))
                sound = np.interp(np.arange(0, len(sound), rng.uniform(0.85, 1.15)), steps, sound)
                sound += rng.normal(0, 10 ** rng.uniform(-3, -0.8), len(sound))
            x.append(features(sound))
            y.append(words)
    return x, y


def hide_bands(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    centres, widths = rng.uniform(0, BANDS, (len(x), 1, 1)), rng.uniform(0, 4, (len(x), 1, 1))
    return x * (abs(np.arange(BANDS) - centres) > widths)


train, test = [], []
for path in sorted(args.recordings.glob("*.[wW][aA][vV]")):
    if not (name := re.fullmatch(r"([^_]+)_(.+)_(\d+)", path.stem)):
        parser.error(f"'{path}' is not named like 7_jane_12.wav: word, speaker and take. Rename it.")
    is_test = name[2] == args.test_speaker if args.test_speaker else int(name[3]) < 5
    (test if is_test else train).append((name[1], name[2], read_sound(path)))
if len(train) < 2 or not test:
    parser.error(
        f"'{args.recordings}' has {len(train)} recordings to train on and {len(test)} to test on. "
        "Number the takes from 0 to above 4, or name a `--test-speaker` that it has."
    )
dictated = [features(read_sound(path)) for path in args.transcribe]
labels = ["<blank>", *sorted({word for word, _, _ in train + test})]
order = np.random.default_rng(0).permutation(len(train))
dev, train = ([train[index] for index in part] for part in np.split(order, [len(train) // 25 + 1]))

train_data = ksl.data.BucketedDataset(
    *join(train, args.copies, vary=True), labels=labels, batch_size=16, augment=hide_bands
)
dev_data = ksl.data.BucketedDataset(*join(dev, 5), labels=labels, lengths=1)

model = keras.Sequential([keras.Input((None, BANDS)), keras.layers.Masking(), ksl.layers.Subsample(4)])
model.add(keras.layers.Dense(128, "relu"))
for _ in range(2):
    model.add(keras.layers.Dropout(0.1))
    model.add(
        ksl.layers.WeightNoise(
            ksl.layers.BRNN(ksl.layers.PeepholeLSTM(112, return_sequences=True)), stddev=0.03
        )
    )
model.add(keras.layers.Dense(len(labels)))

rate = keras.optimizers.schedules.CosineDecay(4e-3, args.epochs * len(train_data))
model.compile(keras.optimizers.Adam(rate, global_clipnorm=5), ksl.losses.CTC())
scores = ksl.callbacks.LabellingMetrics(dev_data, [ksl.metrics.label_error_rate])
model.fit(train_data, epochs=args.epochs, callbacks=[scores], verbose=2)

x, references = join(test, 5)
data = ksl.data.BucketedDataset(x + dictated, labels=labels, lengths=1)
predictions = data.predict(model, decode=ksl.decoding.ctc_beam_search)
print(f"Test label error rate: {ksl.metrics.label_error_rate(references, predictions[: len(x)]):.2%}")
print(
    f"Test strings without an error: {ksl.metrics.sequence_accuracy(references, predictions[: len(x)]):.2%}"
)
for path, words in zip(args.transcribe, predictions[len(x) :], strict=True):
    print(f"{path}:", *words)
