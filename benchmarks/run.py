"""Times keras_seqlab beside other libraries, and prints a table for each benchmark.

A full run also writes docs/benchmark-results.md and docs/images/speed.png. It has all the benchmarks and
backends and the default settings, so it needs BANKING77 in the folder $SEQLAB_DATA.
Every run keeps its raw measurements in output/benchmarks/.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import jobs, report, results
from benchmarks.catalog import BACKENDS, BENCHMARKS, JOBS, NEED_DATA
from benchmarks.timing import SHARED_GPU


def run_backend(path: Path, backend: str, names: Sequence[str]) -> bool:
    """Whether all the benchmarks ran."""
    child = subprocess.run(
        [sys.executable, "-m", "benchmarks.measure", path, *names],
        env=os.environ | SHARED_GPU | {"KERAS_BACKEND": backend},
        stderr=subprocess.PIPE,  # the frameworks' start-up notes matter only after a failure
        text=True,
        check=False,
    )
    if child.returncode:
        print(f"{child.stderr}\nThe process for {backend} ended with {child.returncode}.", file=sys.stderr)
    return not child.returncode


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--benchmarks",
        "--races",
        nargs="+",
        choices=BENCHMARKS,
        metavar="NAME",
        help="the benchmarks to run, by default all that can run: %(choices)s",
    )
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    policies = ("float32", "mixed_bfloat16", "mixed_float16")
    parser.add_argument("--policy", choices=policies, default=results.POLICY, help="Keras's dtype policy")
    parser.add_argument("--rounds", type=int, default=results.ROUNDS, help="timings, whose median counts")
    parser.add_argument(
        "--report",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="measure nothing, and report earlier runs as one. A later file fills the gaps of an earlier one",
    )
    args = parser.parse_args()
    if args.report:
        try:
            earlier = results.read(*args.report)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        report.publish(*earlier)
        return
    if args.rounds < 2:
        parser.error("--rounds must be at least 2, so that the timings have a spread")

    obstacles = {}
    if args.policy != "float32":
        obstacles |= dict.fromkeys(JOBS, "runs in float32 only")
    if not all(jobs.banking77(name).is_file() for name in ("train.csv", "test.csv")):
        reason = "needs SEQLAB_DATA to name a folder that holds banking77/train.csv and test.csv"
        obstacles |= dict.fromkeys(NEED_DATA, reason)
    for name, reason in obstacles.items():
        if not args.benchmarks:
            print(f"Leaving out {name}, which {reason}.")
        elif name in args.benchmarks:
            parser.error(f"the benchmark {name} {reason}")
    names = [name for name in args.benchmarks or BENCHMARKS if name not in obstacles]

    path = results.start(results.current_settings(args.policy, args.rounds))
    print(f"The raw measurements go to {path}", flush=True)
    others, succeeded = [name for name in names if name not in JOBS], []
    try:
        for backend in args.backends:
            if chosen := [name for name in others if args.benchmarks or backend in BENCHMARKS[name].backends]:
                succeeded.append(run_backend(path, backend, chosen))
        jobs.run(path, [name for name in JOBS if name in names], args.backends, args.rounds)
    finally:
        report.publish(*results.read(path))
    if not all(succeeded):
        sys.exit("Some benchmarks failed. Their errors are printed before the tables.")


if __name__ == "__main__":
    main()
