"""Reads WAV files and their transcripts, for `dictate_digits.py`."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.io import wavfile

TEXT_TITLES = ["transcript", "transcription", "text", "sentence", "words", "label"]
SPEAKER_TITLES = ["speaker", "speaker_id", "client_id"]
OTHER_TITLES = [*SPEAKER_TITLES, "file", "filename", "file_name", "path", "wav", "audio", "id"]

Row = tuple[int, list[str]]  # the line's number and its cells


class Recording(NamedTuple):
    path: Path
    words: tuple[str, ...]
    speaker: str
    is_test: bool  # unless a speaker is held out


def open_wav(path: Path) -> tuple[int, np.ndarray]:
    """The sample rate and the samples, (time, channels), which stay on the disk until they are used."""
    try:
        try:
            rate, samples = wavfile.read(path, mmap=True)
        except ValueError:  # samples of 24 bits cannot be mapped
            rate, samples = wavfile.read(path)
    except Exception as error:  # SciPy has no one error for a damaged header
        raise ValueError(f"'{path}' is not a readable WAV file: {error}") from None
    if not len(samples):
        raise ValueError(f"'{path}' holds no sound. Remove it.")
    return rate, samples.reshape(len(samples), -1)


def read_folder(folder: Path) -> list[Recording]:
    """One word in each file, as in the Free Spoken Digit Dataset. Takes 0 to 4 are for testing."""
    recordings = []
    for path in sorted(folder.glob("*.[wW][aA][vV]")):
        if not (name := re.fullmatch(r"([^_]+)_(.+)_(\d+)", path.stem)):
            raise ValueError(
                f"'{path}' is not named like 7_jane_12.wav: word, speaker and take. Rename it, or pass a "
                "list of the files with their transcripts."
            )
        recordings.append(Recording(path, tuple(name[1].split()), name[2], int(name[3]) < 5))
    return recordings


def read_list(path: Path, encoding: str) -> list[Recording]:
    """A WAV file and its transcript on each line. A random tenth of them is for testing."""
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"'{path}' is not {encoding} text ({error}). Name its --encoding.") from None
    header, rows, column, separator = _table(text, path)
    speaker = next((header.index(title) for title in SPEAKER_TITLES if title in header), None)
    said = [header.index(title) for title in TEXT_TITLES if title in header]
    said = said or [at for at, cell in enumerate(rows[0][1]) if cell and at not in (column, speaker)]
    if not said or (len(said) > 1 and not set(header) & set(TEXT_TITLES)):
        raise ValueError(
            f"'{path}', line {rows[0][0]}: which of {rows[0][1]} is the transcript? Name the columns in a "
            f"first line, such as file{separator}transcript{separator}speaker."
        )
    width = max(len(header), said[0] + 1, column + 1)
    ranks, recordings = np.random.default_rng(0).permutation(len(rows)), []
    for (line, cells), rank in zip(rows, ranks, strict=True):
        cells += [""] * width
        if any(cells[width:]):
            raise ValueError(
                f"'{path}', line {line} has too many cells. Quote a text that holds {separator!r}."
            )
        if not (file := _find(cells[column], path.parent)):
            raise ValueError(
                f"'{path}', line {line}: there is no file '{cells[column]}' in '{path.parent}'. Correct the "
                "path. If the line is a header, name its columns 'file' and 'transcript'."
            )
        if not (words := _words(cells[said[0]])):
            raise ValueError(f"'{path}', line {line} has no transcript. Add it, or remove the line.")
        recordings.append(Recording(file, words, "" if speaker is None else cells[speaker], rank % 10 == 0))
    return recordings


def _table(text: str, path: Path) -> tuple[list[str], list[Row], int, str]:
    """The header, the numbered rows, the files' column, and the separator that sets a file's name apart."""
    for separator in "\t|;, ":
        if separator in ",;":
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            table = [(reader.line_num, cells) for cells in reader]
        else:  # quotation marks are text here, and a space sets only the name apart
            split = (x.split(None, 1) if separator == " " else x.split(separator) for x in text.split("\n"))
            table = list(enumerate(split, start=1))
        rows = [(line, [cell.strip() for cell in cells]) for line, cells in table if "".join(cells).strip()]
        for top, (_, cells) in enumerate(rows[:20]):
            for column, cell in enumerate(cells):
                if len(cells) > 1 and _find(cell, path.parent):
                    return *_below_header(rows, top), column, separator
    raise ValueError(
        f"'{path}' names no WAV file beside a transcript, as in 'one.wav,hello world'. Paths start from the "
        f"list's folder. It begins {text[:80]!r}."
    )


def _below_header(rows: list[Row], top: int) -> tuple[list[str], list[Row]]:
    """Above the first file that exists stand titles, a header, or rows whose files are missing."""
    while top and sum(map(bool, cells := rows[top - 1][1])) > 1:
        header = [cell.lower() for cell in cells]
        if {*header} & {*TEXT_TITLES, *OTHER_TITLES} and ".wav" not in "".join(header):
            return header, rows[top:]
        top -= 1
    return [], rows[top:]


def _find(name: str, folder: Path) -> Path | None:
    name = name.strip('"').replace("\\", "/")
    file = folder / (name if name.lower().endswith(".wav") else f"{name}.wav")
    return file if max(len(part.encode()) for part in file.parts) < 256 and file.is_file() else None


def _words(transcript: str) -> tuple[str, ...]:
    """The words without capitals and punctuation, because those cannot be heard."""
    words = (word.strip('.,;:!?"“”„«»…') for word in unicodedata.normalize("NFC", transcript).lower().split())
    return tuple(word.replace("’", "'") for word in words if word)
