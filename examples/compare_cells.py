"""Trains each recurrent cell, at about equal size, to predict the next chord of Bach's chorales.

python examples/compare_cells.py jsb-chorales-quarter.json     # from github.com/czhuang/JSB-Chorales-dataset

It prints a table of losses and plots the learning curves, which needs the extra `plots`.

Data: the JSB chorales of Allan and Williams at quarter notes, in the split of Boulanger-Lewandowski and
others (229, 76 and 77 chorales). Nothing is added or transposed.

Model: one recurrent layer and a dense one, as wide as 100,000 weights allow. The cell has weight noise 0.075
and recurrent dropout 0.3, and its outputs have dropout 0.3.

Training: up to 50 epochs of AdamW in batches of 8, with a learning rate that falls from 0.01 along a cosine,
weight decay 0.1, gradients clipped to norm 1, and seed 0. These defaults were chosen for the LSTM on the
validation set. The epoch with the best validation loss is scored on the test set.

Loss: the negative log-likelihood in nats, summed over the 88 piano keys and averaged over every time step
except each chorale's first.
"""

import argparse
import bisect
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_seqlab as ksl

CELLS = {
    "simple": ksl.layers.SimpleRNN,
    "clockwork": ksl.layers.ClockworkRNN,
    "gru": ksl.layers.GRU,
    "lstm": ksl.layers.LSTM,
    "peephole": ksl.layers.PeepholeLSTM,
    "coupled": ksl.layers.CoupledLSTM,
    "depth-gated": partial(ksl.layers.DepthGatedLSTM, depth=2),
    "grid": partial(ksl.layers.GridLSTM, depth=2, tied=True),
}
KEYS = range(21, 109)  # the piano, in MIDI numbers

# Settings
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument(
    "pieces",
    type=Path,
    help='a JSON file whose "train", "valid" and "test" each hold a list of pieces of music;\n'
    "a piece is a list of chords, and a chord is a list of MIDI note numbers",
)
parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS), help="the cells to train")
parser.add_argument("--weights", type=int, default=100_000, help="the most weights that a model may have")
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--learning-rate", type=float, default=1e-2)
parser.add_argument("--weight-noise", type=float, default=0.075)
parser.add_argument("--weight-decay", type=float, default=0.1)
parser.add_argument("--recurrent-dropout", type=float, default=0.3)
parser.add_argument("--output-dropout", type=float, default=0.3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default=Path("output/compare_cells.png"), help="the plot's file")
args = parser.parse_args()
if min(args.weights, args.epochs) < 1:
    parser.error("--weights and --epochs must each be at least 1.")


def piano_roll(piece: list[list[int]]) -> np.ndarray:
    """(time, 89): the keys that sound, then a flag for silence, which `Masking` must not take for padding."""
    if strays := {note for chord in piece for note in chord if note not in KEYS}:
        parser.error(f"{args.pieces} holds the notes {strays}. A note is a MIDI number from 21 to 108.")
    return np.array([[*(key in chord for key in KEYS), not chord] for chord in piece], "float32")


def batches(rolls: list[np.ndarray], **options: int) -> ksl.data.BucketedDataset:
    return ksl.data.BucketedDataset([r[:-1] for r in rolls], [r[1:, :-1] for r in rolls], **options)


def nats(keys: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Each time step's negative log-likelihood, summed over the keys."""
    return keras.ops.sum(keras.ops.binary_crossentropy(keys, logits, from_logits=True), axis=-1)


def build(cell: Callable, units: int) -> keras.Model:
    layer = cell(units, return_sequences=True, recurrent_dropout=args.recurrent_dropout)
    return keras.Sequential(
        [
            keras.Input((None, len(KEYS) + 1)),
            keras.layers.Masking(),
            ksl.layers.WeightNoise(layer, stddev=args.weight_noise),
            keras.layers.Dropout(args.output_dropout),
            keras.layers.Dense(len(KEYS)),
        ]
    )


def widest(cell: Callable) -> int:
    """The largest multiple of 4 units that stays within the number of weights."""

    def size(units: int) -> int:
        with keras.StatelessScope(initialize_variables=False):
            return build(cell, units).count_params()

    return 4 * max(1, bisect.bisect(range(4, 2 * int(args.weights**0.5), 4), args.weights, key=size))


# Data
try:
    pieces = json.loads(args.pieces.read_bytes())
    rolls = {part: [piano_roll(p) for p in pieces[part] if len(p) > 1] for part in ("train", "valid", "test")}
except (OSError, ValueError, KeyError, TypeError) as error:
    parser.error(f'{args.pieces} must be JSON with "train", "valid" and "test" lists of pieces: {error!r}')
if empty := [part for part in rolls if not rolls[part]]:
    parser.error(f"{args.pieces} has no piece of at least two chords in {empty}.")
# One batch each, so that all time steps count equally. Keras weights a batch by its number of sequences.
valid, test = (batches(rolls[part], batch_size=len(rolls[part]), lengths=1) for part in ("valid", "test"))
# Starting from how often each key sounds saves the first epochs.
frequencies = np.clip(np.concatenate(rolls["train"])[:, :-1].mean(axis=0), 1e-4, 1 - 1e-4)

# Train and score each cell
figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
print("| Cell | Units | Weights | Best epoch | Valid | Test | CPU seconds |\n|---|" + "---:|" * 6)
for name in args.cells:
    units = widest(CELLS[name])
    started = time.process_time()
    keras.utils.set_random_seed(args.seed)
    train = batches(rolls["train"], batch_size=8, lengths=2, seed=args.seed)
    model = build(CELLS[name], units)
    model.layers[-1].bias.assign(np.log(frequencies / (1 - frequencies)))
    rate = keras.optimizers.schedules.CosineDecay(args.learning_rate, args.epochs * len(train))
    optimizer = keras.optimizers.AdamW(rate, weight_decay=args.weight_decay, global_clipnorm=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, nats)
    stop = keras.callbacks.EarlyStopping(patience=15, restore_best_weights=True)
    history = model.fit(train, validation_data=valid, epochs=args.epochs, callbacks=[stop], verbose=0).history

    curve, score = history["val_loss"], model.evaluate(test, verbose=0)
    print(
        f"| {name} | {units} | {model.count_params():,} | {stop.best_epoch + 1} | {min(curve):.3f} "
        f"| {score:.3f} | {time.process_time() - started:.0f} |",
        flush=True,
    )
    axes.plot(range(1, len(curve) + 1), curve, label=f"{name}: {min(curve):.2f}")

# Plot the learning curves
axes.set(title="Validation loss", xlabel="epoch", ylabel="nats per time step")
axes.set_ylim(top=min(axes.get_ylim()[1], axes.dataLim.ymin + 1.5), bottom=axes.dataLim.ymin - 0.05)
axes.legend()
args.plot.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.plot, dpi=120)
print(f"\nThe learning curves are in {args.plot}")
