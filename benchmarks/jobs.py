"""Times embedding and fine-tuning on a published model, beside `sentence-transformers` and `transformers`.

Each backend has a process of its own, as does the baseline, and they take turns. The texts are BANKING77's,
from the folder $SEQLAB_DATA. `make bench` runs these benchmarks too.
"""

import argparse
import contextlib
import csv
import functools
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report, results
from benchmarks.catalog import BACKENDS, BENCHMARKS, JOBS
from benchmarks.timing import SHARED_GPU, Step, Timing, seconds

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES, RATE = 77, 3e-5
PAUSE = 0.2  # seconds, for the last process's threads to stop spinning
CALLS = {"texts": 1, "one-text": 20, "step-16": 3, "step-64": 1}  # in a turn
# Ours and the baseline, as the results name them.
NAMES = {
    "jobs.embedding": ("`embed`", "`sentence-transformers`"),
    "jobs.fine_tuning": ("`BertClassifier`", "`transformers`"),
}


def banking77(name: str) -> Path:
    return Path(os.environ.get("SEQLAB_DATA", ""), "banking77", name)


def texts(count: int) -> Iterator[str | list[str]]:
    """The same 500 texts again and again, or one of them at a time."""
    with banking77("test.csv").open(encoding="utf-8", newline="") as file:
        found = [row["text"] for row in csv.DictReader(file)][::6][:500]
    return itertools.cycle(found[:20]) if count == 1 else itertools.repeat(found[:count])


def batches(rows: int, tokens: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Random ids, masks and labels. Up to a quarter of a sequence is padding, as in length buckets."""
    rng = np.random.default_rng(0)
    while True:
        real = np.arange(tokens) < rng.integers(3 * tokens // 4, tokens + 1, (rows, 1))
        ids = rng.integers(1000, 30000, (rows, tokens), "int32") * real
        yield ids, real, rng.integers(0, CLASSES, rows, "int32")


class Ours:
    """The package with its defaults."""

    @staticmethod
    @functools.cache
    def encoder() -> tuple[Any, Any]:
        import keras_seqlab as ksl

        tokenizer = ksl.data.WordPieceTokenizer.from_pretrained(MODEL)
        return ksl.models.BertEncoder.from_pretrained(MODEL), tokenizer

    @staticmethod
    def embedding(count: int) -> Step:
        (encoder, tokenizer), inputs = Ours.encoder(), texts(count)
        return lambda: encoder.embed(next(inputs), tokenizer, normalize=True)

    @staticmethod
    def fine_tuning(rows: int, tokens: int) -> Step:
        import keras_seqlab as ksl

        data = batches(rows, tokens)
        model = ksl.models.BertClassifier.from_pretrained(MODEL, num_classes=CLASSES)
        model.compile(ksl.optimizers.BertAdam(RATE, bias_correction=True))

        def step() -> object:
            ids, real, labels = next(data)
            return model.train_on_batch(
                {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": real}, labels
            )

        return step


class Peer:
    """The baseline, with its default attention and fused AdamW, and our clipping, decay and dropout."""

    @staticmethod
    def embedding(count: int) -> Step:
        import sentence_transformers

        model, inputs = sentence_transformers.SentenceTransformer(MODEL), texts(count)
        return lambda: model.encode(next(inputs))

    @staticmethod
    def fine_tuning(rows: int, tokens: int) -> Step:
        from benchmarks.transformers_loop import classifier, optimizer_for, train_step

        model, data = classifier(MODEL, CLASSES), batches(rows, tokens)
        optimizer = optimizer_for(model, RATE)
        return lambda: train_step(model, optimizer, *next(data))


@functools.cache
def step_of(side: str, job: str) -> Step:
    os.environ.update(SHARED_GPU, KERAS_BACKEND=side)
    function, (shape,) = BENCHMARKS[job].function.removeprefix("jobs."), BENCHMARKS[job].shapes
    return getattr(Peer if side == "peer" else Ours, function)(*shape)


def turn(side: str, job: str, calls: int) -> list[float]:
    """The seconds of each call, in the side's own process."""
    step = step_of(side, job)
    time.sleep(PAUSE)
    return [seconds(step) for _ in range(calls)]


def measure(processes: dict[str, ProcessPoolExecutor], job: str, rounds: int) -> dict[str, Timing]:
    for loading in [process.submit(turn, side, job, 0) for side, process in processes.items()]:
        loading.result()
    calls = CALLS[job]
    timings = {  # the other calls of this turn compile the other shapes
        side: Timing(process.submit(turn, side, job, calls).result()[0])
        for side, process in processes.items()
    }
    for _ in range(rounds):
        for side, process in processes.items():
            timings[side].later.append(statistics.mean(process.submit(turn, side, job, calls).result()))
    return timings


def run(path: Path, jobs: Sequence[str], backends: Sequence[str], rounds: int) -> None:
    """Adds each job's results to the file."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in (*backends, "peer")}
        for job in jobs:
            print(f"Measuring {job} on {', '.join(backends)}", flush=True)
            timings = measure(processes, job, rounds)
            (ours, baseline), (shape,) = NAMES[BENCHMARKS[job].function], BENCHMARKS[job].shapes
            for backend in backends:
                result = functools.partial(results.Result, job, backend, shape)
                results.append(
                    path, [result(ours, False, timings[backend]), result(baseline, True, timings["peer"])]
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, help="the benchmarks to run")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--rounds", type=int, default=results.ROUNDS, help="timings, whose median counts")
    args = parser.parse_args()
    if not banking77("test.csv").is_file():
        parser.error("SEQLAB_DATA must name a folder that holds banking77/test.csv")
    if args.rounds < 2:
        parser.error("--rounds must be at least 2, so that the timings have a spread")

    path = results.start(results.current_settings("float32", args.rounds))
    print(f"The raw measurements go to {path}", flush=True)
    run(path, args.jobs, args.backends, args.rounds)
    report.show(*results.read(path))


if __name__ == "__main__":
    main()
