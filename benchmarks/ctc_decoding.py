"""Times CTC's decoders on a short and a long sequence, and measures their memory.

python -m benchmarks.ctc_decoding

The logits are made up: noisy letters of a random text, about one for three frames, as in speech.
"""

import argparse
import functools
import string
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

import keras_seqlab as ksl
from benchmarks.timing import Step, seconds

LABELS = ["<blank>", " ", *string.ascii_lowercase]
rng = np.random.default_rng(0)
WORDS = sorted({"".join(rng.choice(LABELS[2:], rng.integers(2, 9))) for _ in range(20_000)})


def make_logits(frames: int) -> np.ndarray:
    ids = [LABELS.index(letter) for letter in " ".join(rng.choice(WORDS, frames))[: frames // 3]]
    logits = rng.normal(size=(frames, len(LABELS)))
    path = np.zeros(frames, int)
    path[1 : 3 * len(ids) : 3] = ids
    logits[np.arange(frames), path] += 6
    return logits[None]


def write_bigrams(path: Path) -> Path:
    pairs = dict.fromkeys(map(" ".join, rng.choice(WORDS, (100_000, 2))))
    singles = [f"-4.3\t{word}\t-0.3" for word in ("<unk>", "<s>", "</s>", *WORDS)]
    lines = ["\\data\\", f"ngram 1={len(singles)}", f"ngram 2={len(pairs)}", "", "\\1-grams:", *singles]
    path.write_text("\n".join([*lines, "", "\\2-grams:", *(f"-1\t{x}" for x in pairs), "", "\\end\\", ""]))
    return path


def in_chunks(decoder: ksl.decoding.CTCDecoder, logits: np.ndarray) -> None:
    stream = decoder.stream()
    for start in range(0, logits.shape[1], 10):
        stream(logits[:, start : start + 10])
    stream.finish()


def megabytes(step: Step) -> float:
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--frames", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--rounds", type=int, default=2, help="timings, of which the best counts")
    parser.add_argument("--memory", action="store_true", help="measure peak memory in place of time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bigrams = write_bigrams(Path(folder, "2gram.arpa"))
        decoder = ksl.decoding.CTCDecoder(LABELS, lexicon=WORDS, language_model=bigrams, num_beams=16)
    decoders: dict[str, Callable] = {
        "`ctc_beam_search`": ksl.decoding.ctc_beam_search,
        "with `return_details`": functools.partial(ksl.decoding.ctc_beam_search, return_details=True),
        "`CTCDecoder` with a lexicon and bigrams": decoder,
        "with word times": functools.partial(decoder, return_details=True),
        "as a stream of 10 frames a chunk": functools.partial(in_chunks, decoder),
    }
    sequences = [make_logits(frames) for frames in args.frames]
    print("| 16 beams |", *(f"{frames:,} frames |" for frames in args.frames))
    print("|---" * (1 + len(sequences)) + "|")
    for name, decode in decoders.items():
        steps = [functools.partial(decode, logits) for logits in sequences]
        if args.memory:
            cells = [f"{megabytes(step):.1f} MB |" for step in steps]
        else:
            cells = [f"{min(seconds(step) for _ in range(args.rounds)):.2f} s |" for step in steps]
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    main()
