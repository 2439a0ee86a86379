"""The lines of a text file, for readers that hold each one whole."""

from collections.abc import Iterator
from typing import TextIO

from keras_seqlab._files import PathLike


def bounded(stream: TextIO, path: PathLike, limit: int, remedy: str) -> Iterator[str]:
    """Yields each line with its ending. One of over `limit` characters raises before the rest is read."""
    for number, line in enumerate(iter(lambda: stream.readline(limit + 1), ""), start=1):
        if len(line) > limit and not line.endswith("\n"):
            raise ValueError(f"'{path}', line {number} has over {limit:,} characters, the limit. {remedy}")
        yield line


def unmarked(line: str) -> str:
    """Without a byte-order mark, which joined files have on later lines too, in whatever encoding."""
    return line.encode().decode("utf-8-sig")
