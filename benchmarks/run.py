"""Times training steps beside the peers', and prints one table. A ratio above 1 means that ours is faster."""

import argparse
import os
import statistics
import subprocess
import sys

from benchmarks.timing import Timing, interleave

RACES = {
    "brnn": (
        "masked `BRNN(PeepholeLSTM)` : `Bidirectional(LSTM)`",
        "masked_brnn",
        [(16, 400, 40, 64), (32, 200, 64, 128), (32, 50, 128, 128), (64, 100, 256, 256)],
    ),
    "bert": ("`BertPretrainer` : KerasHub `BertMaskedLM`", "bert", [(16, 128, 4, 256)]),
}
BACKENDS = ("jax", "tensorflow", "torch")


def describe(timing: Timing, jit: bool) -> str:
    return f"{1000 * timing.median:.0f} ± {timing.spread:.0%}{', jit' if jit else ''} | {timing.first:.1f}"


def race(name: str, backend: str, rounds: int) -> None:
    from benchmarks import contenders  # imports Keras, so only in the process that has its backend

    title, function, shapes = RACES[name]
    ratios = []
    for shape in shapes:
        timings = interleave(getattr(contenders, function)(*shape), rounds)
        ours, peer = (min((key for key in timings if key[0] == side), key=lambda key: timings[key].median) for side in ("ours", "peer"))
        ratios.append(timings[peer].median / timings[ours].median)
        sides = " | ".join(describe(timings[key], key[1]) for key in (ours, peer))
        print(f"| {title} | {backend} | {' x '.join(map(str, shape))} | {sides} | {ratios[-1]:.2f} |", flush=True)
        title = ""
    if len(ratios) > 1:
        print(f"| | {backend} | geometric mean | | | | | **{statistics.geometric_mean(ratios):.2f}** |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        race(args.races[0], args.backends[0], args.rounds)
        return

    print("| Ours : peer | Backend | Shape | Ours, ms | First step, s | Peer, ms | First step, s | Ratio |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    for name in args.races:
        for backend in args.backends:
            options = ["--child", "--races", name, "--backends", backend, "--rounds", str(args.rounds)]
            child = subprocess.run(
                [sys.executable, "-m", "benchmarks.run", *options],
                env=os.environ | {"KERAS_BACKEND": backend},
                stderr=subprocess.PIPE,  # the frameworks' start-up notes would break the table
                text=True,
                check=False,
            )
            if child.returncode:
                sys.exit(child.stderr)


if __name__ == "__main__":
    main()
