"""Gives each training method the same CPU time on one task, and plots the loss against that time.

python examples/compare_optimizers.py

The task is the adding problem. A PeepholeLSTM reads random numbers, and must output the sum of the two that
are marked. The script needs the `plots` extra.

Each method tries three values of one option with one seed, and then runs the best value with other seeds.
Conjugate gradients have nothing to tune. SGD, Adam and meta-descent use batches of 32. SGD has a momentum of
0.9 and clips the gradient's norm to 1. All other options have their defaults.

The table shows the lowest training loss of the median run, and the loss of those weights on 512 held-out
sequences. The clock starts after the first update, so that compilation is left out, and it pauses while the
loss is measured.
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np

import keras_seqlab as ksl

# Settings
SETTINGS = {  # the one option that is searched, and its values
    "SGD with momentum": ("learning_rate", [0.03, 0.1, 0.3]),
    "Adam": ("learning_rate", [0.003, 0.01, 0.03]),
    "meta-descent": ("learning_rate", [0.1, 0.3, 1.0]),
    "iRprop-": ("learning_rate", [0.001, 0.01, 0.1]),
    "iRprop+": ("learning_rate", [0.001, 0.01, 0.1]),
    "Quickprop": ("learning_rate", [0.1, 0.3, 1.0]),
    "conjugate gradients": ("tolerance", [0]),  # it has nothing to tune
    "L-BFGS": ("memory", [10, 30, 100]),
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument(
    "--methods", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="the methods to run"
)
parser.add_argument("--seconds", type=float, default=3.0, help="the CPU time of each run")
parser.add_argument("--seeds", type=int, default=3, help="number of runs with the best setting")
parser.add_argument("--sequences", type=int, default=256, help="number of training sequences")
parser.add_argument("--steps", type=int, default=20, help="time steps in a sequence")
parser.add_argument("--units", type=int, default=8, help="units of the LSTM")
parser.add_argument(
    "--plot", type=Path, default=Path("output/compare_optimizers.png"), help="the plot's file"
)
args = parser.parse_args()
if min(args.seeds, args.sequences, args.units, args.steps - 1) < 1 or not 0 < args.seconds < np.inf:
    parser.error("--steps must be at least 2, and the other numbers above 0.")


# Data
def adding_problem(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    numbers = rng.uniform(-1, 1, (count, args.steps))
    marks = rng.permuted(np.tile(np.arange(args.steps) < 2, (count, 1)), axis=1)
    sums = (numbers * marks).sum(axis=1, keepdims=True)
    return np.stack([numbers, marks], axis=-1).astype("float32"), sums.astype("float32")


x, y = adding_problem(args.sequences, seed=0)
held_out_x, held_out_y = adding_problem(512, seed=1)
all_x, all_y = np.concatenate([x, held_out_x]), np.concatenate([y, held_out_y])


# Model
def build() -> keras.Model:
    layers = [ksl.layers.PeepholeLSTM(args.units), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((args.steps, 2)), *layers])


judge = build()  # scores every method's weights in the same way, on the training and held-out sequences


# Training
class Clock(keras.callbacks.Callback):
    """Records the loss against CPU time, without the time of the first update and of the measurements."""

    def on_train_begin(self, logs: dict | None = None) -> None:
        self.curve, self.origin = {"CPU seconds": [], "loss": [], "held out": []}, None

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        seconds = 0 if self.origin is None else time.process_time() - self.origin
        if seconds >= len(self.curve["loss"]) * args.seconds / 40 or seconds >= args.seconds:
            judge.set_weights(self.model.get_weights())
            errors = np.nan_to_num((judge.predict_on_batch(all_x) - all_y) ** 2, nan=np.inf)
            for name, value in zip(
                self.curve, (seconds, errors[: len(x)].mean(), errors[len(x) :].mean()), strict=True
            ):
                self.curve[name].append(value)
            self.model.stop_training = seconds >= args.seconds
            self.origin = time.process_time() - seconds


def train(method: str, setting: dict, seed: int) -> dict[str, list[float]]:
    keras.utils.set_random_seed(seed)
    model, clock, endless = build(), Clock(), 10**9
    common = {"callbacks": [clock], "verbose": 0}

    def fit(optimizer: keras.Optimizer, batch_size: int) -> None:
        model.compile(optimizer, "mse")
        model.fit(x, y, batch_size=batch_size, epochs=endless, **common)

    match method:
        case "SGD with momentum":
            fit(keras.optimizers.SGD(momentum=0.9, global_clipnorm=1.0, **setting), 32)
        case "Adam":
            fit(keras.optimizers.Adam(**setting), 32)
        case "meta-descent":
            ksl.solvers.stochastic_meta_descent(model, x, y, loss="mse", epochs=endless, **setting, **common)
        case "iRprop-":
            fit(ksl.optimizers.Rprop(**setting), len(x))
        case "iRprop+":
            ksl.solvers.rprop(model, x, y, loss="mse", max_iterations=endless, **setting, **common)
        case "Quickprop":
            fit(ksl.optimizers.Quickprop(**setting), len(x))
        case "conjugate gradients":
            ksl.solvers.conjugate_gradient(
                model, x, y, loss="mse", max_iterations=endless, **setting, **common
            )
        case "L-BFGS":
            ksl.solvers.lbfgs(model, x, y, loss="mse", max_iterations=endless, **setting, **common)
    return clock.curve


def lowest(curve: dict[str, list[float]]) -> float:
    return min(curve["loss"])


# Results
print("| Method | Setting | Training loss | Range over seeds | Held-out loss |\n|---|---|---:|---:|---:|")
medians = {}
for method in args.methods:
    option, values = SETTINGS[method]
    best = values[0]
    if len(values) > 1:
        best = min(values, key=lambda value: lowest(train(method, {option: value}, seed=0)))
    runs = sorted((train(method, {option: best}, seed) for seed in range(1, args.seeds + 1)), key=lowest)
    median = medians[method] = runs[len(runs) // 2]
    print(
        f"| {method} | `{option}={best}` | {lowest(median):.1e} "
        f"| {lowest(runs[0]):.1e} to {lowest(runs[-1]):.1e} "
        f"| {median['held out'][np.argmin(median['loss'])]:.1e} |",
        flush=True,
    )

ax = ksl.plots.training_curves(medians, against="CPU seconds", log_scale=True)
ax.set(title="The adding problem", ylabel="mean squared error on the training set")
ax.set_ylim(top=2)
args.plot.parent.mkdir(parents=True, exist_ok=True)
ax.figure.savefig(args.plot, dpi=110)
print(f"\nThe median runs are drawn in {args.plot}")
