"""Reads CMUdict or tab-separated pairs, numbers their symbols, and scores predictions against them."""

import argparse
import re
import sys
import time
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rapidfuzz.distance import Levenshtein

import keras_seqlab as ksl

START, END, UNKNOWN, FIRST_SYMBOL = 1, 2, 3, 4
MAX_FILE = 1_000_000_000  # bytes
Symbols = tuple[str, ...]
Entries = dict[Symbols, list[Symbols]]  # each source, with all the targets listed for it


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pairs", type=Path, help="CMUdict's *.dict, or a source, a tab and a target on each line"
    )
    parser.add_argument(
        "--units",
        nargs=2,
        choices=("letters", "spaced"),
        default=("letters", "spaced"),
        help="whether sources, and targets, are read letter by letter or split at spaces",
    )
    parser.add_argument("--columns", type=int, nargs=2, help="source and target columns, from 1")
    parser.add_argument("--header", action="store_true", help="the first line names the columns")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--score", choices=("dev", "test"), default="test", help="each is 5%% of the sources")


def read(args: argparse.Namespace) -> tuple[Entries, Entries]:
    """The entries to train on and those to score. A source's hash decides, so it is never in both."""
    try:
        if args.pairs.stat().st_size > MAX_FILE:
            sys.exit(f"{args.pairs} has over {MAX_FILE:,} bytes, the limit. Pass a part of it.")
        text = unicodedata.normalize("NFC", args.pairs.read_text(args.encoding))
    except (OSError, UnicodeError, LookupError) as error:
        sys.exit(f"Cannot read {args.pairs}: {error}. Check the path and --encoding.")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    widths = [line.strip().count("\t") for _, line in lines[:2]]
    if args.header and widths != sorted(widths, reverse=True):
        sys.exit(f"Line {lines[0][0]} names too few columns. Remove any title above the header.")
    lines = lines[args.header :]
    pairs = (
        cmudict_pairs(lines)
        if args.pairs.suffix.lower() == ".dict"
        else tab_separated_pairs(lines, args.columns)
    )
    splits: dict[str, Entries] = {"train": {}, "dev": {}, "test": {}}
    for pair in pairs:
        source, target = (
            tuple(side if unit == "letters" else side.split())
            for side, unit in zip(pair, args.units, strict=True)
        )
        name = {0: "test", 1: "dev"}.get(zlib.crc32(pair[0].encode()) % 20, "train")
        if target not in (targets := splits[name].setdefault(source, [])):
            targets.append(target)
    train, scored = splits["train"], splits[args.score]
    if not train or not scored:
        sys.exit(
            f"{args.pairs} has too few pairs: {len(train)} sources to train on and {len(scored)} to score."
        )
    return train, scored


def cmudict_pairs(lines: list[tuple[int, str]]) -> Iterator[tuple[str, str]]:
    """Drops comments, the numbers of variants and the stress marks."""
    for number, line in lines:
        if not (entry := re.fullmatch(r"(\S+?)(?:\(\d+\))?\s+([^#\s][^#]*)(?:#.*)?", line.strip())):
            sys.exit(f"Line {number} is not a word and its phonemes: {line[:80]!r}")
        yield entry[1], re.sub(r"\d", "", entry[2])


def tab_separated_pairs(lines: list[tuple[int, str]], columns: list[int] | None) -> Iterator[tuple[str, str]]:
    for number, line in lines:
        # Spreadsheets quote whole cells. Any other quotation mark is text, which `csv` would drop.
        cells = [
            cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell
            for cell in line.rstrip().split("\t")
        ]
        if columns:
            cells = [cells[column - 1] for column in columns if 0 < column <= len(cells)]
        sides = [" ".join(cell.split()) for cell in cells]
        if len(sides) != 2 or not all(sides):
            sys.exit(
                f"Line {number} is not a source, a tab and a target: {line[:80]!r}. Among more columns, "
                "choose two with --columns."
            )
        yield sides[0], sides[1]


class Alphabet:
    """Ids for the symbols of the training data. 0 is padding."""

    def __init__(self, sequences: Iterable[Symbols]) -> None:
        symbols = sorted({symbol for sequence in sequences for symbol in sequence})
        self.names = dict(enumerate(symbols, start=FIRST_SYMBOL))
        self.ids = {symbol: index for index, symbol in self.names.items()}
        self.size = FIRST_SYMBOL + len(symbols)

    def encode(self, sequences: Iterable[Symbols]) -> list[list[int]]:
        return [[self.ids.get(symbol, UNKNOWN) for symbol in sequence] for sequence in sequences]

    def decode(self, rows: Iterable[Iterable[int]]) -> list[Symbols]:
        return [tuple(self.names.get(index, "?") for index in row if index not in (0, END)) for row in rows]


def error_rates(entries: Entries, predictions: list[Symbols]) -> tuple[float, float]:
    """The fraction of wrong outputs, and the edits per symbol. The nearest listed target counts."""
    nearest = [
        min(targets, key=lambda target, found=found: Levenshtein.distance(target, found))
        for targets, found in zip(entries.values(), predictions, strict=True)
    ]
    wrong = 1 - ksl.metrics.sequence_accuracy(nearest, predictions)
    return wrong, ksl.metrics.label_error_rate(nearest, predictions)


def compare(decoders: dict[str, Callable], entries: Entries, letters: Alphabet, sounds: Alphabet) -> None:
    """Prints a line for each function from a list of source ids to output ids."""
    words = letters.encode(entries)
    print(f"{'Decoder':20} {'Word errors':>12} {'Symbol errors':>14} {'Words a second':>15}")
    for name, decode in decoders.items():
        decode(words)  # compiles
        began = time.perf_counter()
        ids = decode(words)
        speed = len(words) / (time.perf_counter() - began)
        word_errors, symbol_errors = error_rates(entries, sounds.decode(ids))
        print(f"{name:20} {word_errors:12.2%} {symbol_errors:14.2%} {speed:15.0f}")
