"""Plots the inputs that a trained bidirectional LSTM depends on, in a task where they are known.

python examples/blstm_context.py

Each time step holds a random value and a flag. One value is flagged before the middle of the sequence, and
one after it. At the middle step, the network must output the first minus the second. So the derivative of
that output, its sequential Jacobian, should be 1 for the first value, -1 for the second and 0 for all others.

The script needs the `plots` extra.
"""

import argparse
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_seqlab as ksl

# Settings
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--length", type=int, default=31, help="time steps in a sequence")
parser.add_argument("--rows", type=int, default=4096, help="number of training sequences")
parser.add_argument("--epochs", type=int, default=10, help="passes over the training sequences")
parser.add_argument("--output", type=Path, default=Path("output/blstm_context.png"), help="the plot's file")
args = parser.parse_args()
if args.length < 3 or min(args.rows, args.epochs) < 1:
    parser.error("--length must be at least 3, and --rows and --epochs at least 1.")
keras.utils.set_random_seed(0)
rng, middle = np.random.default_rng(0), args.length // 2


# Data
def draw(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the inputs, (count, time, 2), each sequence's answer, and each value's sign in that answer."""
    values, signs = rng.uniform(-1, 1, (count, args.length)), np.zeros((count, args.length))
    signs[np.arange(count), rng.integers(middle, size=count)] = 1
    signs[np.arange(count), rng.integers(middle + 1, args.length, count)] = -1
    return np.stack([values, abs(signs)], axis=-1).astype("float32"), (values * signs).sum(axis=1), signs


test_x, test_answers, signs = draw(256)
x, answers, _ = draw(args.rows)
# Only the middle time step is scored, so the others get a sample weight of 0.
is_middle = np.tile(np.arange(args.length) == middle, (args.rows, 1)).astype("float32")
y = (answers[:, None] * is_middle)[..., None]

# Model
blstm = ksl.layers.BRNN(ksl.layers.PeepholeLSTM(8, return_sequences=True))
model = keras.Sequential([keras.Input((args.length, 2)), blstm, keras.layers.Dense(1)])
jacobians = {"before training": ksl.gradients.sequential_jacobian(model, test_x, step=middle)}

# Training
loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
model.compile(keras.optimizers.Adam(2e-2, global_clipnorm=1.0), loss)
model.fit(x, y, sample_weight=is_middle, batch_size=64, epochs=args.epochs, verbose=2)
jacobians["after training"] = ksl.gradients.sequential_jacobian(model, test_x, step=middle)

# Results
error = np.abs(model.predict_on_batch(test_x)[:, middle, 0] - test_answers).mean()
print(f"Mean absolute error on the test sequences: {error:.3f}")
print("Mean derivative of the answer with respect to each value:")
for name, jacobian in jacobians.items():
    by_value = jacobian[:, 0, :, 0]
    first, second, others = by_value[signs == 1], by_value[signs == -1], np.abs(by_value[signs == 0])
    print(
        f"  {name}: first {first.mean():.2f}, second {second.mean():.2f}, "
        f"others {others.mean():.3f} (absolute)"
    )

figure, axes = plt.subplots(3, figsize=(9, 7), layout="constrained")
tokens = np.where(signs[0] == 0, "", "flag")
for name, jacobian in jacobians.items():
    ksl.plots.jacobian(jacobian[..., :1], step=middle, tokens=tokens, label=name, ax=axes[0])
axes[0].set_title("How much the answer in the middle depends on each value")
ksl.plots.gates(blstm.trace(test_x[:1]), names="input_gate", tokens=tokens, ax=axes[1:])
args.output.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output, dpi=120)
print(f"The picture of one sequence is in {args.output}")
