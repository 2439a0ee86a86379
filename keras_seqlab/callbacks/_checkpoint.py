"""The file that `Resume` keeps: a NumPy archive of arrays and one JSON record, replaced in a single step."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from keras_seqlab._files import staged

FORMAT_VERSION = 1
FILE_NAME = "checkpoint.npz"


@dataclasses.dataclass
class Checkpoint:
    """A run just before step `step` of epoch `epoch`."""

    epoch: int
    step: int
    position: int  # the batch that the epoch began with, counted through all passes over the data
    finished: int  # the `epochs` of a `fit` that is over, or 0
    logs: dict[str, Any]
    history: dict[str, Any]
    settings: dict[str, dict[str, Any]]
    arrays: dict[str, np.ndarray]


def prepare(folder: Path) -> None:
    """Removes what killed saves left, and fails now if nothing can be written."""
    folder.mkdir(parents=True, exist_ok=True)
    with staged(folder):
        pass


def write(folder: Path, checkpoint: Checkpoint) -> None:
    record = {"format_version": FORMAT_VERSION, **vars(checkpoint)}
    arrays = record.pop("arrays")
    text = json.dumps(record, default=_plain)
    with staged(folder) as staging, (staging / FILE_NAME).open("wb") as file:
        np.savez(file, record=np.frombuffer(text.encode(), np.uint8), **arrays)


def read(folder: Path) -> Checkpoint | None:
    path = folder / FILE_NAME
    if not path.exists():
        return None
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                arrays = dict(archive)  # reading a member checks its CRC
            record = json.loads(arrays.pop("record").tobytes())
            if (version := record.pop("format_version")) == FORMAT_VERSION:
                return Checkpoint(**record, arrays=arrays)
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"'{path}' is damaged, or is not a checkpoint of `Resume` ({error}). Restore a good copy, or "
                "delete it to start over."
            ) from error
    raise ValueError(
        f"'{path}' has format version {version!r}, and this release reads version {FORMAT_VERSION}. Finish "
        "the run with the release that began it, or delete the file to start over."
    )


def _plain(value: Any) -> Any:
    """Callbacks may log anything, and that must not stop a save."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
