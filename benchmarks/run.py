"""Times our steps beside the peers', and prints one table. A ratio above 1 means that ours is faster."""

import argparse
import collections
import importlib
import itertools
import os
import statistics
import subprocess
import sys
from typing import NamedTuple

from benchmarks.timing import Timing, interleave, peak_megabytes

RECURRENT = [(16, 400, 40, 64), (32, 200, 64, 128), (32, 50, 128, 128), (64, 100, 256, 256)]
BERT = [(16, 128, 4, 256)]
ATTENTION = [(1, 2048, 4, 256)]
DECODING = [(1, 64, 3, 256)]
RACES = {
    "brnn": ("recurrent.masked_blstm", RECURRENT),
    "gru": ("recurrent.masked_bgru", RECURRENT),
    "lstm": ("recurrent.unmasked_lstm", RECURRENT),
    "own-cell": ("recurrent.own_cell", RECURRENT),
    "brnn-inference": ("recurrent.masked_blstm_inference", [(32, *shape[1:]) for shape in RECURRENT]),
    "brnn-one-row": ("recurrent.masked_blstm_inference", [(1, *shape[1:]) for shape in RECURRENT]),
    "growth": ("recurrent.masked_blstm", [(16, 200, 40, 64), (16, 2000, 40, 64)]),
    "bert": ("bert.pretraining", BERT),
    "bert-inference": ("bert.inference", BERT),
    "packing": ("bert.packing", BERT),
    "pipeline": ("bert.pipeline", BERT),
    "attention": ("attention.whole", [*ATTENTION, (1, 5120, 4, 256)]),
    "attention-padded": ("attention.padded", ATTENTION),
    "attention-causal": ("attention.causal", ATTENTION),
    "generate": ("decoding.against_jax", DECODING),
    "cache": ("decoding.cache", DECODING),
    "one-pass": ("decoding.one_pass", DECODING),
}
NEED_DATA = ("packing", "pipeline")
BACKENDS = ("jax", "tensorflow", "torch")
COLUMNS = (
    "Ours : peer",
    "Backend",
    "Shape",
    "Ratio",
    "Step, ms",
    "First step, s",
    "Peak, MB",
    "Share of rate",
)


class Result(NamedTuple):
    timing: Timing
    jit: bool
    megabytes: float
    work: float

    def describe(self) -> tuple[str, str, str]:
        time = f"{1000 * self.timing.median:.{1 if self.timing.median < 0.1 else 0}f}"
        step = f"{time} ±{self.timing.spread:.0%}{' jit' if self.jit else ''}"
        return step, f"{self.timing.first:.1f}", f"{self.megabytes:.0f}"


def measure(contenders: dict, rounds: int) -> dict[str, Result]:
    """Each contender's result on its better `jit_compile` setting."""
    from keras_seqlab._backend._buffers import spare_memory  # only in the process that has its backend

    steps = {(name, jit): step for name, side in contenders.items() for jit, step in side.steps.items()}
    timings, results = interleave(steps, rounds), {}
    for name, side in contenders.items():
        jit = min(side.steps, key=lambda jit, name=name: timings[name, jit].median)
        spare_memory().clear()  # or the recurrent kernels' saved gates would not count
        results[name] = Result(timings[name, jit], jit, peak_megabytes(side.steps[jit]), side.work)
    return results


def run_backend(args: argparse.Namespace) -> None:
    import keras  # only in the process that has its backend

    from benchmarks.race import matrix_multiply_rate

    keras.config.set_dtype_policy(args.policy)
    backend, rate = keras.backend.backend(), matrix_multiply_rate()
    for name in args.races:
        module, function = RACES[name][0].split(".")
        rows, ratios = collections.defaultdict(list), collections.defaultdict(list)
        for shape in RACES[name][1]:
            race = getattr(importlib.import_module(f"benchmarks.{module}"), function)(*shape)
            results = measure(race.ours | race.peers, args.rounds)
            for pair in itertools.product(race.ours, race.peers):
                ours, peer = (results[side] for side in pair)
                ratios[pair].append(peer.timing.median / peer.work / (ours.timing.median / ours.work))
                both = map(" : ".join, zip(ours.describe(), peer.describe(), strict=True))
                counted = race.flops and pair[0] == next(iter(race.ours))
                share = f"{race.flops / ours.timing.median / rate:.0%} of {rate / 1e9:.0f}" if counted else ""
                rows[pair].append([" x ".join(map(str, shape)), f"{ratios[pair][-1]:.2f}", *both, share])
        for pair, lines in rows.items():
            if len(lines) > 2:
                lines.append(
                    ["geometric mean", f"**{statistics.geometric_mean(ratios[pair]):.2f}**", *[""] * 4]
                )
            for index, line in enumerate(lines):
                print_row(*(("", "") if index else (" : ".join(pair), backend)), *line)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    has_data = bool(os.environ.get("SEQLAB_DATA"))
    possible = [name for name in RACES if has_data or name not in NEED_DATA]
    parser.add_argument("--races", nargs="+", choices=RACES, default=possible)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--policy", choices=("float32", "mixed_bfloat16", "mixed_float16"), default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not set(args.races) <= set(possible):
        parser.error(
            f"the races {NEED_DATA} need SEQLAB_DATA to name a folder that holds banking77/train.csv"
        )
    if args.rounds < 2:
        parser.error("a spread needs at least 2 rounds")
    if args.child:
        run_backend(args)
        return

    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    # The peers share a GPU with the backend, which would otherwise reserve all of its memory.
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    for backend in args.backends:
        child = subprocess.run(
            [sys.executable, "-m", "benchmarks.run", *sys.argv[1:], "--child"],
            env=os.environ | sharing | {"KERAS_BACKEND": backend},
            stderr=subprocess.PIPE,  # the frameworks' start-up notes would break the table
            text=True,
            check=False,
        )
        if child.returncode:
            sys.exit(child.stderr)
    if not has_data:
        print(f"\nWithout SEQLAB_DATA, the races {NEED_DATA} were left out.")


if __name__ == "__main__":
    main()
