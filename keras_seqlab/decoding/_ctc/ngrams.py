"""An n-gram model of words, which KenLM holds and queries."""

import gzip
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MARKERS = {"<s>", "</s>", "<unk>", "<UNK>"}
# A model without `<unk>` gives it 1e-100, which no evidence in the frames could outweigh.
_LEAST_FOR_UNKNOWN = math.log(1e-10)


class NGrams:
    """Scores are natural logarithms, where the files hold those to base 10.

    Attributes:
        words: The vocabulary, or None for a binary file, whose words KenLM does not list.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"`language_model` must be the path of an ARPA file. Received: {path!r}.")
        self._path = path = Path(path).expanduser().absolute()
        with path.open("rb") as file:
            is_binary = file.read(7) == b"mmap lm"
        self.words: list[str] | None
        try:
            self.words, is_strict = (None, True) if is_binary else _vocabulary(path)
            if is_strict:
                self._model = _load(path)
            else:
                with tempfile.TemporaryDirectory() as folder:
                    with (copy := Path(folder, path.name)).open("w", encoding="utf-8", newline="") as text:
                        text.writelines(_strict_lines(path))
                    self._model = _load(copy)
        except (OSError, EOFError, ValueError) as error:
            cause = re.sub(
                r"(?s).* threw \w+( because `.*?'+)?\. (.*)\)$", r"\2", str(error)
            )  # without C++'s
            raise ValueError(
                f"'{path}' is not a complete n-gram model in UTF-8 ARPA or KenLM's binary format: {cause}"
            ) from None
        self._new_state = _kenlm().State

    def __reduce__(self) -> tuple:
        return NGrams, (self._path,)

    def __contains__(self, word: str) -> bool:
        return word in self._model

    def start(self) -> Any:
        """The context at the start of a sentence."""
        self._model.BeginSentenceWrite(context := self._new_state())
        return context

    def score(self, context: Any, word: str) -> tuple[float, Any]:
        """`log p(word | context)`, and the context after the word. None is no context."""
        if context is None:
            self._model.NullContextWrite(context := self._new_state())
        score = math.log(10) * self._model.BaseScore(context, word, after := self._new_state())
        return max(score, _LEAST_FOR_UNKNOWN) if word == "<unk>" else score, after


def _kenlm() -> Any:
    try:
        import kenlm
    except ImportError:
        raise ImportError('`language_model` needs KenLM: pip install "keras-seqlab[ngrams]"') from None
    return kenlm


def _load(path: Path) -> Any:
    kenlm = _kenlm()
    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    return kenlm.Model(str(path), config)


def _lines(path: Path) -> Iterator[str]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        yield from file


def _fields(line: str) -> list[str]:
    return re.findall(r"[^ \t\n]+", line)  # a word may hold other kinds of space


def _vocabulary(path: Path) -> tuple[list[str], bool]:
    """The words, and whether KenLM reads the file as it is: plain, with tabs, and with bigrams."""
    lines = filter(str.strip, _lines(path))
    is_strict = next(lines, "") == "\\data\\\n" and path.suffix != ".gz"
    if "\\1-grams:" not in map(str.strip, lines):
        raise ValueError("It has no line '\\1-grams:'.")
    words: list[str] = []
    for line in lines:
        if line.startswith("\\"):
            return [word for word in words if word not in _MARKERS], is_strict and "2" in line
        words += _fields(line)[1:2]
        is_strict = is_strict and " " not in line
    raise ValueError("It ends among the 1-grams.")


def _strict_lines(path: Path) -> Iterator[str]:
    """The same model as KenLM wants it. Other toolkits write a preamble, or spaces for tabs."""
    counts: list[str] = []
    order = 0
    for fields in filter(None, map(_fields, _lines(path))):
        if heading := re.fullmatch(r"\\(\d+)-grams:", fields[0]):
            if not order:
                yield from ("\\data\\\n", *counts, *["ngram 2=0\n"] * (len(counts) == 1))
            order = int(heading[1])
            yield f"\n{fields[0]}\n"
        elif order and fields[0] == "\\end\\":
            yield from (*["\n\\2-grams:\n"] * (len(counts) == 1), "\n\\end\\\n")
            return
        elif order:
            yield "\t".join([fields[0], " ".join(fields[1 : order + 1]), *fields[order + 1 :]]) + "\n"
        elif count := re.fullmatch(r"ngram(\d+=\d+)", "".join(fields)):
            counts.append(f"ngram {count[1]}\n")
