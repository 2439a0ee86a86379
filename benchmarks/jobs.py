"""The jobs that people wait for, beside `transformers` and `sentence-transformers`, on a published model.

Each backend and the peer has a process of its own, and they take turns. A ratio above 1 means that ours is
faster. The texts are BANKING77's, from the folder $SEQLAB_DATA.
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
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import Step, Timing, seconds

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BACKENDS = ("jax", "tensorflow", "torch")
CLASSES, RATE = 77, 3e-5
PAUSE = 0.2  # seconds, for the last process's threads to stop spinning

# Each job's title, function, arguments and calls in a turn. Only the first job meets a new process.
JOBS = {
    "texts": ("`embed`, 500 short texts", "embedding", (500,), 1),
    "one-text": ("`embed`, one text", "embedding", (1,), 20),
    "step-16": ("A fine-tuning step, 32 x 16 tokens", "fine_tuning", (32, 16), 3),
    "step-64": ("A fine-tuning step, 32 x 64 tokens", "fine_tuning", (32, 64), 1),
}


def texts(count: int) -> Iterator[str | list[str]]:
    """The same 500 texts again and again, or a lone one of them at a time."""
    with Path(os.environ["SEQLAB_DATA"], "banking77", "test.csv").open(encoding="utf-8", newline="") as file:
        found = [row["text"] for row in csv.DictReader(file)][::6][:500]
    return itertools.cycle(found[:20]) if count == 1 else itertools.repeat(found[:count])


def batches(rows: int, tokens: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Random ids, masks and labels. Up to a quarter of a row is padding, as in batches grouped by length."""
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
    """Its default attention and fused AdamW, with the same clipping, decay and dropout."""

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
    os.environ["KERAS_BACKEND"] = side
    # The processes share a GPU, of which each would otherwise reserve all the memory.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_FORCE_GPU_ALLOW_GROWTH="true")
    _, function, arguments, _ = JOBS[job]
    return getattr(Peer if side == "peer" else Ours, function)(*arguments)


def turn(side: str, job: str, calls: int) -> list[float]:
    """The seconds of each call, in the side's own process."""
    step = step_of(side, job)
    time.sleep(PAUSE)
    return [seconds(step) for _ in range(calls)]


def measure(processes: dict[str, ProcessPoolExecutor], job: str, rounds: int) -> dict[str, Timing]:
    for loading in [process.submit(turn, side, job, 0) for side, process in processes.items()]:
        loading.result()
    calls = JOBS[job][-1]
    timings = {  # the other calls of this turn compile the other shapes
        side: Timing(process.submit(turn, side, job, calls).result()[0])
        for side, process in processes.items()
    }
    for _ in range(rounds):
        for side, process in processes.items():
            timings[side].later.append(statistics.mean(process.submit(turn, side, job, calls).result()))
    return timings


def report(jobs: Iterable[str], backends: Sequence[str], rounds: int) -> None:
    print("| Job | Backend | Ratio | Ours : peer, ms | First call, s |\n|---|---|---|---|---|")
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in (*backends, "peer")}
        for job in jobs:
            timings = measure(processes, job, rounds)
            for backend in backends:
                both = ours, peer = timings[backend], timings["peer"]
                later = " : ".join(f"{1000 * side.median:.1f} ±{side.spread:.0%}" for side in both)
                first = " : ".join(f"{side.first:.1f}" for side in both)
                ratio = peer.median / ours.median
                print(f"| {JOBS[job][0]} | {backend} | {ratio:.2f} | {later} | {first} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not os.environ.get("SEQLAB_DATA"):
        parser.error("SEQLAB_DATA must name a folder that holds banking77/test.csv")
    if args.rounds < 2:
        parser.error("a spread needs at least 2 rounds")
    report(args.jobs, args.backends, args.rounds)


if __name__ == "__main__":
    main()
