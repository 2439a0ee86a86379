"""Learns from an endless stream by real-time recurrent learning (RTRL), without storing past time steps.

python examples/online_rtrl.py

Random symbols arrive one at a time, and the network must repeat each one a few time steps later. The weights
are updated after every step. Halfway through the run, the delay grows by one, and the network has to adapt.
Each prediction is scored before the network learns from it, so no test set is needed.
"""

import argparse
import collections
import itertools
from collections.abc import Iterator

import keras
import numpy as np

import keras_seqlab as ksl

SYMBOLS, REPORTS = 4, 12

# Settings
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=2400, help="time steps in the run")
parser.add_argument(
    "--delay", type=int, default=3, help="initial time steps between a symbol and its repetition"
)
parser.add_argument("--units", type=int, default=16, help="units of the GRU")
parser.add_argument("--streams", type=int, default=8, help="independent streams in the batch")
args = parser.parse_args()
if min(args.delay, args.units, args.streams) < 1 or args.steps < REPORTS:
    parser.error(f"--delay, --units and --streams must each be at least 1, and --steps at least {REPORTS}.")
keras.utils.set_random_seed(0)


# Data
def stream() -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yields each stream's new symbol, the symbol that it must repeat now, and the delay."""
    rng = np.random.default_rng(0)
    recent = collections.deque(rng.integers(SYMBOLS, size=(args.delay + 2, args.streams)), args.delay + 2)
    for step in itertools.count():
        recent.appendleft(rng.integers(SYMBOLS, size=args.streams))
        delay = args.delay + (step >= args.steps // 2)
        yield recent[0], recent[delay], delay


# Model
model = keras.Sequential(
    [
        keras.Input((None, SYMBOLS)),
        ksl.layers.GRU(args.units, return_sequences=True),
        keras.layers.Dense(SYMBOLS),
    ]
)
trainer = ksl.gradients.OnlineTrainer(
    model, optimizer=keras.optimizers.Adam(1e-2), loss=ksl.losses.TokenCrossentropy()
)

# Training, with a report of the time steps since the previous one
print(f"Random guessing has an accuracy of {1 / SYMBOLS:.0%}.\n  step  delay   loss  accuracy")
recent_scores = []
for step, (symbols, due, delay) in enumerate(itertools.islice(stream(), args.steps), start=1):
    logits, loss = trainer.step(np.eye(SYMBOLS, dtype="float32")[symbols], due)
    recent_scores.append((loss, (logits.argmax(axis=-1) == due).mean()))
    if step % (args.steps // REPORTS) == 0:
        loss, accuracy = np.mean(recent_scores, axis=0)
        print(f"{step:6}  {delay:5}  {loss:5.3f}  {accuracy:8.1%}", flush=True)
        recent_scores.clear()
