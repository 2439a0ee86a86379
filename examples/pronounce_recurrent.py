"""Trains a recurrent encoder and decoder with attention to turn spellings into pronunciations.

python examples/pronounce_recurrent.py cmudict.dict
python examples/pronounce_recurrent.py cmudict.dict --attention additive --plot alignment.png

It reads the same files as pronounce.py, and prints the errors and speed of greedy search and beam search.
--plot needs the extra `plots`.
"""

import argparse
from functools import partial
from pathlib import Path

import keras
import word_pairs

import keras_seqlab as ksl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
word_pairs.add_options(parser)
parser.add_argument("--attention", choices=("additive", "dot", "none"), default="dot")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--plot", type=Path, help="draw the longest scored word's alignment in this image file")
args = parser.parse_args()
if args.plot and (args.attention == "none" or not args.plot.parent.is_dir()):
    parser.error(f"--plot needs attention, and a file in a folder that exists. Received: {args.plot}")
keras.utils.set_random_seed(0)

# Data
train, scored = word_pairs.read(args)
sources, targets = zip(*((source, target) for source in train for target in train[source]), strict=True)
letters, sounds = word_pairs.Alphabet(sources), word_pairs.Alphabet(targets)

# Model and training
attention = None if args.attention == "none" else args.attention
model = ksl.models.RecurrentSeq2Seq(
    letters.size, sounds.size, args.layers, args.width, attention=attention, dropout=0, label_smoothing=0
)
data = model.make_dataset(
    letters.encode(sources), sounds.encode(targets), batch_size=args.batch_size, lengths=6
)
steps = args.epochs * len(data)
rate = ksl.optimizers.WarmupLinearDecay(5e-3, warmup_steps=steps // 20, total_steps=steps)
model.compile(keras.optimizers.Adam(rate, beta_2=0.98))
model.fit(data, epochs=args.epochs, verbose=2)

# Results
greedy = partial(model.generate, max_length=max(map(len, targets)) + 1, batch_size=256)
word_pairs.compare({"greedy": greedy, "4 beams": partial(greedy, num_beams=4)}, scored, letters, sounds)

if args.plot:
    word = max(scored, key=len)
    source = letters.encode([word])
    (alignment,) = model.align(source, greedy(source))
    labels = [*sounds.decode([alignment.target])[0], "(end)"]
    ksl.plots.alignment((alignment.weights, word, labels)).figure.savefig(args.plot)
