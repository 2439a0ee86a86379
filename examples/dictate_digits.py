"""Trains a small speech recognizer, prints its error rate on held-out recordings, and transcribes WAV files.

python examples/dictate_digits.py recordings --transcribe my_number.wav
python examples/dictate_digits.py my_list.csv --live --transcribe my_number.wav

The recordings may have any sample rate and number of channels. Give them in one of two forms:

- A folder with one word in each file, named `<word>_<speaker>_<take>.wav` as in the Free Spoken Digit
  Dataset. Takes 0 to 4 are held out for testing.
- A list with a WAV file and its transcript on each line, separated by a comma, semicolon, tab, `|` or space.
  Paths start from the list's folder. With more than two columns, name them in a first line, such as
  `file,transcript,speaker`. Capitals and the punctuation around words are dropped. A tenth of the list is
  held out for testing.

If every recording is one word, those of each speaker are joined into strings of words, so the model is never
told where a word begins. It reads augmented mel features with convolutions and an LSTM, and is trained with
CTC. The accuracy of --live and --letters has not been measured on real speech.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers
from recordings import open_wav, read_folder, read_list
from scipy import signal
from speech_features import BANDS, RATE, LiveFeatures, features, vary_features, vary_sounds

import keras_seqlab as ksl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("recordings", type=Path, help="a folder of WAV files, or a list of them with transcripts")
parser.add_argument("--test-speaker", help="test on this speaker alone, and train on the others")
parser.add_argument("--copies", type=int, default=20, help="augmented copies of each recording (default: 20)")
parser.add_argument("--epochs", type=int, default=6, help="passes over all the copies (default: 6)")
parser.add_argument("--transcribe", type=Path, nargs="+", default=[], help="WAV files to transcribe")
parser.add_argument(
    "--live",
    action="store_true",
    help="train a unidirectional model, read those files 0.25 s at a time, and print the text as it grows",
)
parser.add_argument(
    "--letters",
    action="store_true",
    help="learn letters instead of whole words, which suits more than a few dozen words",
)
parser.add_argument(
    "--language-model",
    type=Path,
    help="decode with this ARPA file instead of a lexicon of the training words",
)
parser.add_argument(
    "--word-bonus", type=float, help="the decoder's word_bonus: raise it from 0 if words go missing"
)
parser.add_argument("--encoding", default="utf-8", help="the text encoding of the list")
args = parser.parse_args()
keras.utils.set_random_seed(0)


def read_sound(path: Path) -> np.ndarray:
    rate, samples = open_wav(path)
    mono = samples.mean(axis=1, dtype="float64")
    sound = signal.resample_poly(mono - mono.mean(), RATE, rate)
    return sound / max(sound.std(), 1e-9)


def join(recordings: list[tuple], copies: int, vary: bool = False) -> tuple[list, list]:
    """Features and labels of strings of about five single words, or of each longer recording alone."""
    rng, x, y = np.random.default_rng(0), [], []
    for speaker in sorted({speaker for _, speaker, _ in recordings}) * copies:
        spoken = [(words, sound) for words, who, sound in recordings if who == speaker]
        cuts = np.cumsum(rng.integers(*((3, 8) if are_single_words else (1, 2)), len(spoken)))
        for string in np.split(rng.permutation(len(spoken)), cuts[cuts < len(spoken)]):
            transcripts, sounds = zip(*(spoken[index] for index in string), strict=True)
            sounds = vary_sounds(sounds, rng) if vary else sounds
            sound = np.concatenate([np.pad(sound, (0, rng.integers(RATE // 10))) for sound in sounds])
            if vary and args.live:  # a microphone is open before the first word
                sound = np.pad(sound, (rng.integers(RATE // 2), 0))
                if rng.random() < 0.8:  # the others begin with exact silence, as edited recordings do
                    sound += rng.normal(0, 10 ** rng.uniform(-3.5, -1.3), len(sound))
            x.append(LiveFeatures(RATE)(sound) if args.live else features(sound))
            y.append(labels_of([word for words in transcripts for word in words]))
    return x, y


def labels_of(words: list[str]) -> list[str]:
    return list(" ".join(words)) if args.letters else words


# Data
train, test = [], []
try:
    source = args.recordings
    listed = read_folder(source) if source.is_dir() else read_list(source, args.encoding)
    for path, words, speaker, is_test in listed:
        is_test = speaker == args.test_speaker if args.test_speaker else is_test
        (test if is_test else train).append((words, speaker, read_sound(path)))
    dictated = [features(read_sound(path)) for path in args.transcribe]
    if len(train) < 2 or not test:
        raise ValueError(
            f"'{source}' has {len(train)} recordings to train on and {len(test)} to test on. Add more, "
            "number a folder's takes from 0 to above 4, or name a `--test-speaker` that it has."
        )
    vocabulary = sorted({word for recording in listed for word in recording.words})
    labels = ["<blank>", *sorted({*labels_of(vocabulary), *" " * args.letters})]
    decoder = ksl.decoding.CTCDecoder(
        labels,
        separator=" " if args.letters else "",
        lexicon=None if args.language_model else sorted({word for words, _, _ in train for word in words}),
        language_model=args.language_model,
        word_bonus=args.word_bonus,
    )
except (OSError, ValueError) as error:
    parser.error(str(error))
print(f"{len(train)} recordings to train on and {len(test)} to test on, with {len(vocabulary)} words")

are_single_words = all(len(recording.words) == 1 for recording in listed)
order = np.random.default_rng(0).permutation(len(train))
dev, train = ([train[index] for index in part] for part in np.split(order, [len(train) // 25 + 1]))
train_data = ksl.data.BucketedDataset(
    *join(train, args.copies, vary=True), labels=labels, batch_size=16, augment=vary_features
)
dev_data = ksl.data.BucketedDataset(*join(dev, 5), labels=labels, lengths=1)

# Model
stride = 2 if args.letters else 3  # the model gives a frame for every 2 * stride frames of features
if args.live:
    front = [layers.Conv1D(96, 8, strides=stride, padding="causal", activation="relu")]
    recurrent = ksl.layers.PeepholeLSTM(128, return_sequences=True)
else:  # pooling over frequency helps with voices whose resonances are higher or lower
    front = [
        layers.Reshape((-1, BANDS, 1)),
        layers.Conv2D(16, 5, padding="same", activation="relu"),
        layers.MaxPooling2D((1, 2)),
        layers.Conv2D(32, 3, strides=(stride, 1), padding="same", activation="relu"),
        layers.MaxPooling2D((1, 3)),
        layers.Reshape((-1, BANDS // 6 * 32)),
    ]
    recurrent = ksl.layers.BRNN(ksl.layers.PeepholeLSTM(64, return_sequences=True))
# A live model starts out predicting blanks, or it may settle for guessing words before it has heard them.
first_bias = keras.initializers.Constant([4.0 * args.live] + [0.0] * (len(labels) - 1))
model = keras.Sequential(
    [
        keras.Input((None, BANDS)),
        layers.Masking(),
        ksl.layers.Subsample(2, mode="mean"),
        *map(ksl.layers.Masked, front),
        layers.LayerNormalization(),
        layers.Dropout(0.1),
        recurrent,
        layers.Dropout(0.1),
        layers.Dense(len(labels), bias_initializer=first_bias),
    ]
)

# Training
steps = args.epochs * len(train_data)
learning_rate = keras.optimizers.schedules.CosineDecay(
    0.0, steps, warmup_target=5e-3, warmup_steps=min(30, steps // 10)
)
model.compile(
    keras.optimizers.AdamW(learning_rate, weight_decay=0.05, beta_2=0.98, global_clipnorm=5), ksl.losses.CTC()
)
scores = ksl.callbacks.LabellingMetrics(dev_data, [ksl.metrics.label_error_rate])
model.fit(train_data, epochs=args.epochs, callbacks=[scores], verbose=2)

# Result
x, references = join(test, 5 if are_single_words else 1)
texts = decoder(ksl.data.BucketedDataset(x + dictated * (not args.live), lengths=1).predict(model))
predictions = [labels_of(text.split()) for text in texts[: len(x)]]
print(f"Test label error rate: {ksl.metrics.label_error_rate(references, predictions):.2%}")
print(f"Test strings without an error: {ksl.metrics.sequence_accuracy(references, predictions):.2%}")


def listen(path: Path) -> str:
    """Reads a quarter of a second at a time, as a microphone would give it, and prints each new text."""
    rate, samples = open_wav(path)
    to_features, to_logits, to_text = LiveFeatures(rate), ksl.models.Stream(model), decoder.stream()
    shown = ""
    for start in range(0, len(samples), rate // 4):
        chunk = samples[start : start + rate // 4].mean(axis=1, dtype="float64")
        (text,) = to_text(to_logits(to_features(chunk)[None]))
        if text != shown:
            print(f"{(start + len(chunk)) / rate:7.2f} s  {(shown := text)}", flush=True)
    to_text(to_logits.finish())
    return to_text.finish()[0]


transcripts = map(listen, args.transcribe) if args.live else texts[len(x) :]
for path, text in zip(args.transcribe, transcripts, strict=True):
    print(f"{path}: {text}")
