"""Measures the peak memory and the time of one gradient, by RTRL and by BPTT, on short and long sequences.

python -m benchmarks.rtrl

On TensorFlow, run it with TF_ENABLE_ONEDNN_OPTS=0, because oneDNN's memory pool hides the peak.
"""

import argparse
import ctypes
import functools
import sys
import time

import keras
import numpy as np

import keras_seqlab as ksl
from benchmarks.timing import Step, peak_megabytes

BACKEND = keras.backend.backend()
BATCH, FEATURES = 8, 8


def gradient_step(method: str, units: int, steps: int) -> Step:
    """One call, whose inputs and targets are in memory already."""
    model = keras.Sequential(
        [
            keras.Input((None, FEATURES)),
            ksl.layers.PeepholeLSTM(units, return_sequences=True),
            keras.layers.Dense(FEATURES),
        ]
    )
    x, y = np.random.default_rng(0).standard_normal((2, BATCH, steps, FEATURES), "float32")
    return functools.partial(getattr(ksl.gradients, method), model, x, y, loss="mse")


def measure(step: Step) -> tuple[float, float]:
    """Megabytes and CPU seconds, compiling included."""
    start = time.process_time()
    return peak_megabytes(step), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, nargs=2, default=(100, 10_000), metavar=("SHORT", "LONG"))
    parser.add_argument("--units", type=int, default=16)
    args = parser.parse_args()
    if sys.platform == "linux":
        # Freed memory goes back at once, so that no call hides in what glibc has kept.
        for trim_or_mmap_threshold in (-1, -3):
            ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, 1 << 16)
    short, long = args.steps
    print(f"| Method | Backend | MB, {short} : {long} steps | Ratio | CPU seconds |\n{'|---' * 5}|")
    for method in ("rtrl", "bptt"):
        for _ in range(2):  # the first calls also load code, and start threads
            gradient_step(method, args.units, short)()
        sizes, times = zip(
            *(measure(gradient_step(method, args.units, steps)) for steps in args.steps), strict=True
        )
        cells = (
            f"{sizes[0]:.1f} : {sizes[1]:.1f} | {sizes[1] / sizes[0]:.2f} | {times[0]:.1f} : {times[1]:.1f}"
        )
        print(f"| {method.upper()} | {BACKEND} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
