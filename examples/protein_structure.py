"""Predicts the secondary structure of each residue in a protein, and prints the test accuracy.

python examples/protein_structure.py chains.train chains.test

Each line of the files holds a residue (an amino acid) and its class. A blank line, `<>`, `end` or `<end>`
separates the chains. The model is a small bidirectional LSTM with weight noise, followed by a CRF.
"""

import argparse
from pathlib import Path

import keras

import keras_seqlab as ksl

SEPARATORS = ("<>", "end", "<end>")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("train", type=Path, help="the chains to train on")
parser.add_argument("test", type=Path, help="the chains to test on")
parser.add_argument("--epochs", type=int, default=60, help="passes over the training chains (default: 60)")
parser.add_argument("--output", type=Path, help="write the test file here, with the predicted classes")
args = parser.parse_args()
keras.utils.set_random_seed(0)

# Data
train = ksl.data.read_conll(args.train, separators=SEPARATORS)
classes = train.labels
test = ksl.data.read_conll(args.test, separators=SEPARATORS, labels=classes)
vocabulary = ksl.data.Vocabulary(train.words, lowercase=True)
train_data = ksl.data.BucketedDataset(
    vocabulary.encode_words(train.words), train.tags, labels=classes, batch_size=4, lengths=2
)

# Model. It is small and noisy, because a larger one would soon overfit a hundred chains.
model = keras.Sequential(
    [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(
            vocabulary.num_words, 12, keras.initializers.RandomNormal(0, 0.3), mask_zero=True
        ),
        keras.layers.Dropout(0.2),
        ksl.layers.WeightNoise(
            ksl.layers.BRNN(ksl.layers.PeepholeLSTM(16, return_sequences=True)), stddev=0.075
        ),
        keras.layers.Dense(len(classes)),
        ksl.layers.CRF(len(classes)),
    ]
)

# Training
learning_rate = keras.optimizers.schedules.CosineDecay(1e-2, args.epochs * len(train_data))
model.compile(keras.optimizers.Adam(learning_rate), ksl.losses.CRF())
model.fit(train_data, epochs=args.epochs, verbose=2)

# Result
test_data = ksl.data.BucketedDataset(vocabulary.encode_words(test.words), labels=classes, lengths=1)
# The score counts residues, so take each one's likeliest class rather than the likeliest whole path.
predictions = test_data.predict(
    model, decode=lambda potentials: ksl.decoding.argmax(ksl.decoding.tag_probabilities(potentials))
)
print(f"Test accuracy (Q{len(classes)}): {ksl.metrics.label_accuracy(test.tags, predictions):.2%}")
if args.output:
    test.write(args.output, predictions)
