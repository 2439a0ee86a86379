"""Trains a tagger for words, such as one for parts of speech, and prints its test accuracy.

python examples/tag_words.py train.conllu dev.conllu test.conllu

The model embeds each word and its characters, and has two bidirectional LSTM layers and a CRF. The weights of
the epoch with the best accuracy on the second file are kept.
"""

import argparse
from pathlib import Path

import keras
import numpy as np

import keras_seqlab as ksl

SPELLING = 12  # ids kept for each word's characters, including a boundary id at either end

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for split in ("train", "dev", "test"):
    parser.add_argument(split, type=Path, help="a *.conllu file, or a word and its tag on each line")
parser.add_argument(
    "--epochs", type=int, help="passes over the data (default: 10, or 6 with --no-characters)"
)
parser.add_argument("--no-characters", action="store_true", help="embed only whole words")
parser.add_argument("--no-crf", action="store_true", help="choose each word's tag independently")
parser.add_argument("--tags", nargs="+", help="all the tags, if the training file lacks some")
parser.add_argument("--encoding", default="utf-8", help="the text encoding of the three files")
parser.add_argument("--output", type=Path, help="write the test file here, with the predicted tags")
args = parser.parse_args()
keras.utils.set_random_seed(0)


# Data
def read(path: Path, known: list[str] | None) -> ksl.data.TaggedText:
    reader = ksl.data.read_conllu if path.suffix.lower() == ".conllu" else ksl.data.read_conll
    return reader(path, labels=known, encoding=args.encoding)


train = read(args.train, args.tags)
tags = args.tags or train.labels
dev, test = read(args.dev, tags), read(args.test, tags)
vocabulary = ksl.data.Vocabulary(train.words, lowercase=not args.no_characters)


def encode(text: ksl.data.TaggedText) -> dict[str, list]:
    spelling = (
        {} if args.no_characters else {"characters": vocabulary.encode_characters(text.words, width=SPELLING)}
    )
    return {"words": vocabulary.encode_words(text.words), **spelling}


def hide_rare_words(x: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    return x | {"words": vocabulary.hide_rare(x["words"], rng, strength=1.5)}


train_data = ksl.data.BucketedDataset(
    encode(train), train.tags, labels=tags, lengths=5, augment=hide_rare_words
)
dev_data = ksl.data.BucketedDataset(encode(dev), dev.tags, labels=tags, lengths=2)

# Model
inputs = {"words": keras.Input((None,), dtype="int32", name="words")}
x = keras.layers.Embedding(vocabulary.num_words, 100)(inputs["words"])
if not args.no_characters:
    inputs["characters"] = keras.Input((None, SPELLING), dtype="int32", name="characters")
    spelling = keras.layers.Embedding(vocabulary.num_characters, 24, "random_normal")(inputs["characters"])
    spelling = keras.ops.max(keras.layers.Conv2D(128, (1, 4))(spelling), axis=2)
    spelling = keras.layers.Dense(128, "tanh")(spelling)
    x = keras.layers.Concatenate()([x, spelling])
for _ in range(2):
    x = keras.layers.Dropout(0.3)(x)
    x = ksl.layers.BRNN(ksl.layers.PeepholeLSTM(100, return_sequences=True))(x, mask=inputs["words"] > 0)
x = keras.layers.Dropout(0.3)(x)
x = keras.layers.Dense(len(tags))(x)
model = keras.Model(inputs, x if args.no_crf else ksl.layers.CRF(len(tags))(x))

# Training
epochs = args.epochs or (6 if args.no_characters else 10)
learning_rate = keras.optimizers.schedules.CosineDecay(4e-3, epochs * len(train_data))
model.compile(
    keras.optimizers.AdamW(learning_rate, weight_decay=0.1, beta_2=0.99),
    ksl.losses.TokenCrossentropy() if args.no_crf else ksl.losses.CRF(),
)
scores = ksl.callbacks.LabellingMetrics(dev_data, [ksl.metrics.label_accuracy])
keep_best = keras.callbacks.EarlyStopping(
    "val_label_accuracy", mode="max", patience=6, restore_best_weights=True
)
model.fit(train_data, epochs=epochs, callbacks=[scores, keep_best], verbose=2)

# Result
decode = ksl.decoding.argmax if args.no_crf else ksl.decoding.viterbi
predictions = ksl.data.BucketedDataset(encode(test), labels=tags, lengths=2).predict(model, decode=decode)
print(f"Test accuracy: {ksl.metrics.label_accuracy(test.tags, predictions):.2%} of the words, ", end="")
print(f"{ksl.metrics.sequence_accuracy(test.tags, predictions):.2%} of the sentences")
if args.output:
    test.write(args.output, predictions)
