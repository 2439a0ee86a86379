"""How the corpus cache scales, and its speed beside `tokenizers` alone. Linux only.

python -m benchmarks.corpus growth wiki.valid.raw wiki.test.raw --megabytes 100 1000
python -m benchmarks.corpus rate wiki.valid.raw wiki.test.raw --megabytes 20

The text is made from the given files, in a temporary folder: their lines, drawn at random, with
one word in fifty replaced by a made-up one, so that the number of distinct words keeps growing.
"""

import argparse
import multiprocessing
import random
import re
import string
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tokenizers

import keras_seqlab as ksl


def write_text(path: Path, samples: list[Path], megabytes: float) -> None:
    rng = random.Random(0)
    lines = [line.split(" ") for sample in samples for line in sample.read_text("utf-8").splitlines()]
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            words = list(rng.choice(lines))
            for _ in range(len(words) // 50):
                words[rng.randrange(len(words))] = "".join(rng.choices(string.ascii_lowercase, k=6))
            file.write(" ".join(words).encode() + b"\n")


def heap_megabytes() -> float:
    """Anonymous resident memory: all that Python and Rust allocate, and no page of a mapped file."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


class Start(NamedTuple):
    tokens: int
    cpu: float
    wall: float
    heap_of_imports: float
    peak_heap: float


def start(text: Path) -> Start:
    """Goes from a file and a saved tokenizer to the first batch of a split."""
    before = peak = heap_megabytes()
    finished = threading.Event()

    def watch() -> None:  # Linux keeps no high-water mark for this kind of memory
        nonlocal peak
        while not finished.wait(0.02):
            peak = max(peak, heap_megabytes())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    cpu, wall = time.process_time(), time.perf_counter()
    tokenizer = ksl.data.WordPieceTokenizer.from_pretrained(text.parent)
    data = ksl.data.PretrainingDataset(text, tokenizer, cache=text.with_suffix(".cache"), verbose=False)
    train, _ = data.split(0.01)
    train.batch(0, 0)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    finished.set()
    watcher.join()
    return Start(int(data.token_counts.sum()), cpu, wall, before, max(peak, heap_megabytes()))


def growth(text: Path) -> Start:
    """Starts twice, each time in a new process, and returns the first."""
    starts = []
    for name in ("first start", "second start"):
        began = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            starts.append(run := fresh.submit(start, text).result())
        print(
            f"  {name}: {run.tokens:,} tokens, {run.cpu:.2f} CPU seconds, {run.wall:.2f} of wall time "
            f"({time.perf_counter() - began:.1f} with the imports), peak heap {run.peak_heap:.0f} MB "
            f"({run.peak_heap - run.heap_of_imports:.1f} after the imports)",
            flush=True,
        )
    for entry in sorted(text.with_suffix(".cache").glob("[!.]*")):
        print(f"  {entry.name}: {sum(file.stat().st_size for file in entry.iterdir()) / 1e6:.1f} MB")
    return starts[0]


def rate(text: Path) -> None:
    """The bare library gets its fastest call and lines already in memory, and its ids are thrown away."""
    tokenizer = ksl.data.WordPieceTokenizer.from_pretrained(text.parent)
    pipeline = tokenizers.Tokenizer.from_file(str(text.with_name("tokenizer.json")))
    lines = text.read_text("utf-8").splitlines()

    def bare() -> None:
        for first in range(0, len(lines), 1000):
            pipeline.encode_batch_fast(lines[first : first + 1000], add_special_tokens=False)

    def ours() -> None:
        with tempfile.TemporaryDirectory(dir=text.parent) as cache:
            ksl.data.PretrainingDataset(text, tokenizer, cache=cache, verbose=False)

    seconds = {bare: 0.0, ours: 0.0}
    for contender in (bare, ours, ours, bare):
        cpu, wall = time.process_time(), time.perf_counter()
        contender()
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        speed = text.stat().st_size / 1e6 / wall
        print(f"  {contender.__name__}: {speed:.2f} MB/s, {cpu / wall:.2f} cores busy", flush=True)
        seconds[contender] += wall
    print(f"  ours has {seconds[bare] / seconds[ours]:.2f} times the throughput of `tokenizers` alone")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["growth", "rate"], help="time and memory, or throughput")
    parser.add_argument("samples", nargs="+", type=Path, help="UTF-8 text files")
    parser.add_argument("--megabytes", nargs="+", type=float, default=[10])
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased", help="a Hub name or a folder")
    args = parser.parse_args()

    tokenizer, firsts = ksl.data.WordPieceTokenizer.from_pretrained(args.tokenizer), []
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{megabytes:g} MB", flush=True)
            tokenizer.save_pretrained(folder)  # so that no start waits for the Hub
            write_text(text := Path(folder, "corpus.txt"), args.samples, megabytes)
            if args.measure == "rate":
                rate(text)
            else:
                firsts.append(growth(text))
    if len(firsts) > 1:
        small, large = firsts[0], firsts[-1]
        own = (large.peak_heap - large.heap_of_imports) / (small.peak_heap - small.heap_of_imports)
        print(
            f"From the first size to the last: time x {large.wall / small.wall:.2f}, "
            f"peak heap {large.peak_heap / small.peak_heap - 1:+.1%} ({own - 1:+.1%} without the imports)"
        )


if __name__ == "__main__":
    main()
