"""Times length buckets, the CRF and CTC on short and long sequences, and CTC beside Keras's own.

python -m benchmarks.labelling --conllu en_ewt-ud-train.conllu

The table `crf` measures the CRF's memory. On TensorFlow, read the memory of `lengths` from a second run with
TF_ENABLE_ONEDNN_OPTS=0, because oneDNN's memory pool hides it.
"""

import argparse
import ctypes
import functools
import multiprocessing
import re
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras
import numpy as np

import keras_seqlab as ksl
from benchmarks.timing import Step, interleave, peak_megabytes, seconds

BACKEND = keras.backend.backend()
BATCH, TAGS, LABELS, STEPS = 32, 17, 50, (200, 2000)
# Batch, frames, classes and labels: words in images, short and long speech in letters, speech in subwords.
CTC_SHAPES = [(64, 50, 80, 12), (32, 200, 30, 50), (16, 500, 32, 150), (16, 200, 1000, 40)]
JIT_SETTINGS = {"tensorflow": (False, True), "jax": (True,), "torch": (False,)}[BACKEND]


def tagging_epoch(text: ksl.data.TaggedText, lengths: int) -> Step:
    """An epoch of a word tagger. One length means that every sequence is padded to the longest."""
    vocabulary = ksl.data.Vocabulary(text.words)
    data = ksl.data.BucketedDataset(
        vocabulary.encode_words(text.words), text.tags, labels=text.labels, lengths=lengths
    )
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(vocabulary.num_words, 32, mask_zero=True),
            ksl.layers.BRNN(ksl.layers.PeepholeLSTM(32, return_sequences=True)),
            keras.layers.Dense(len(text.labels)),
        ]
    )
    model.compile("adam", ksl.losses.TokenCrossentropy())
    return functools.partial(model.fit, data, verbose=0)


def compare_buckets(path: Path, rounds: int) -> None:
    text = ksl.data.read_conllu(path)
    timings = interleave({"4 lengths": tagging_epoch(text, 4), "the longest": tagging_epoch(text, 1)}, rounds)
    print("| Sequences padded to | Epoch, s | First epoch, s |\n|---|---|---|")
    for name, timing in timings.items():
        print(f"| {name} | {timing.median:.1f} | {timing.first:.1f} |")
    print(f"| ratio | {timings['the longest'].median / timings['4 lengths'].median:.2f} | |\n", flush=True)


def loss_step(name: str, steps: int) -> Step:
    """A training step of a model that is little more than its loss."""
    rng = np.random.default_rng(0)
    model = keras.Sequential([keras.Input((steps, 8)), keras.layers.Masking()])
    if name == "CRF":
        model.add(keras.layers.Dense(TAGS))
        model.add(ksl.layers.CRF(TAGS))
        loss, y = ksl.losses.CRF(), rng.integers(0, TAGS, (BATCH, steps), "int32")
    else:
        model.add(keras.layers.Dense(30))
        loss, y = ksl.losses.CTC(), rng.integers(1, 30, (BATCH, LABELS), "int32")
    model.compile(keras.optimizers.SGD(0.0), loss, jit_compile=BACKEND != "torch")
    return functools.partial(model.train_on_batch, rng.normal(size=(BATCH, steps, 8)).astype("float32"), y)


def compare_lengths(rounds: int) -> None:
    losses = {name: {steps: loss_step(name, steps) for steps in STEPS} for name in ("CRF", "CTC")}
    timings = {name: interleave(steps, rounds) for name, steps in losses.items()}
    if sys.platform == "linux":
        # From here on glibc hands freed memory back at once, so that no step hides in what it has kept.
        for trim_or_mmap_threshold in (-1, -3):
            ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, 1 << 16)
    print(f"| Loss | Backend | ms, {STEPS[0]} : {STEPS[1]} steps | Ratio | MB | Ratio |\n{'|---' * 6}|")
    for name, steps in losses.items():
        times = [1000 * timing.median for timing in timings[name].values()]
        sizes = [max(peak_megabytes(step) for _ in range(2)) for step in steps.values()]
        cells = [f"{short:.1f} : {long:.1f} | {long / short:.1f}" for short, long in (times, sizes)]
        print(f"| {name} | {BACKEND} | {' | '.join(cells)} |", flush=True)


def ctc_step(loss: keras.Loss, jit: bool, batch: int, frames: int, classes: int, labels: int) -> Step:
    """Without a mask, which Keras's own loss cannot take. A sequence has half to all of `labels` labels."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(batch, frames, 8)), rng.integers(1, classes, (batch, labels), "int32")
    y[np.arange(labels) >= rng.integers(labels // 2, labels + 1, (batch, 1))] = 0
    model = keras.Sequential([keras.Input((frames, 8)), keras.layers.Dense(classes)])
    model.compile(keras.optimizers.SGD(0.0), loss, jit_compile=jit)
    return functools.partial(model.train_on_batch, x.astype("float32"), y)


def compare_ctc(rounds: int) -> None:
    """Each loss on its better `jit_compile` setting."""
    print(f"| Shape | Backend | Ours, ms | keras.losses.CTC, ms | Ratio |\n{'|---' * 5}|")
    kinds, ratios = (ksl.losses.CTC, keras.losses.CTC), []
    for shape in CTC_SHAPES:
        steps = {(kind, jit): ctc_step(kind(), jit, *shape) for kind in kinds for jit in JIT_SETTINGS}
        timings = interleave(steps, rounds)
        ours, stock = (min(1000 * timings[kind, jit].median for jit in JIT_SETTINGS) for kind in kinds)
        ratios.append(stock / ours)
        name = " x ".join(map(str, shape))
        print(f"| {name} | {BACKEND} | {ours:.1f} | {stock:.1f} | {ratios[-1]:.2f} |", flush=True)
    print(f"| geometric mean | {BACKEND} | | | {statistics.geometric_mean(ratios):.2f} |\n", flush=True)


def train_tagger(tags: int, compact: bool) -> tuple[float, float, float]:
    """The process's megabytes before training and at their peak, and the seconds of a step, on 32 x 100."""

    def megabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    rng = np.random.default_rng(0)
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(1000, 64, mask_zero=True),
            ksl.layers.BRNN(ksl.layers.PeepholeLSTM(64, return_sequences=True)),
            keras.layers.Dense(tags),
            ksl.layers.CRF(tags, compact=compact),
        ]
    )
    model.compile("adam", ksl.losses.CRF())
    x = rng.integers(1, 1000, (BATCH, 100)) * (np.arange(100) < rng.integers(50, 101, (BATCH, 1)))
    step = functools.partial(model.train_on_batch, x, rng.integers(tags, size=x.shape))
    before, times = megabytes("VmRSS"), [seconds(step) for _ in range(3)]
    return before, megabytes("VmHWM"), min(times)


def compare_crf_forms() -> None:
    """Each in a new process, on Linux."""
    print(f"| Tags | Compact | Backend | MB before training | Peak, MB | Step, s |\n{'|---' * 6}|")
    for tags, compact in ((170, False), (500, True)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            before, peak, time = pool.submit(train_tagger, tags, compact).result()
        print(f"| {tags} | {compact} | {BACKEND} | {before:.0f} | {peak:.0f} | {time:.2f} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--conllu", type=Path, help="a CoNLL-U file on which to time epochs with length buckets"
    )
    parser.add_argument("--rounds", type=int, default=7, help="timings of each training step")
    parser.add_argument("--epochs", type=int, default=3, help="timings of each epoch")
    tables = ("ctc", "crf", "lengths")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    args = parser.parse_args()
    if args.conllu:
        compare_buckets(args.conllu, args.epochs)
    if "ctc" in args.tables:
        compare_ctc(args.rounds)
    if "crf" in args.tables and sys.platform == "linux":
        compare_crf_forms()
    if "lengths" in args.tables:
        compare_lengths(args.rounds)  # last, since it changes how memory is allocated


if __name__ == "__main__":
    main()
