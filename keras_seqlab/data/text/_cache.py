"""Arrays in memory-mapped files: temporary ones, or entries of a cache that later runs find again.

docs/cache-format.md describes the stored format. An entry's files are written to a staging folder, flushed to
disk and renamed into place, so a killed process or a full disk leaves nothing that a later run would use. The
next run clears what was left, and builds the entry from its beginning. When several processes need the same
entry, one builds it under a `filelock` while the others wait, and if it dies the next takes over.
"""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
from numpy.typing import ArrayLike

from keras_seqlab._files import staged

# Stored caches must stay in use, so a key holds nothing that varies with the machine or a library's release.
# The version is part of every key: raising it orphans every entry. When only one kind gets new rules, add a
# key to that kind's recipe. A new option enters a recipe only where it is not at its default.
FORMAT_VERSION = 1

MAX_MANIFEST = 1_000_000  # bytes

_MANIFEST = "manifest.json"
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14  # how much of a file its checksum covers
# What a missing file raises, or one that ends in mid-number, or a garbled manifest.
_NOT_WHOLE = (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError)

Arrays = dict[str, np.ndarray]


class ArrayWriter:
    """Appends to a one-dimensional array in a file."""

    def __init__(self, file: IO[bytes], dtype: str) -> None:
        self.size = 0
        self._file, self._dtype = file, np.dtype(dtype)

    def extend(self, values: ArrayLike) -> None:
        array = np.asarray(values, self._dtype)
        self._file.write(array.tobytes())
        self.size += array.size


@dataclasses.dataclass
class Entry:
    """The place of some arrays that take long to compute.

    Attributes:
        cache: The cache's folder. With None, the arrays go to temporary files that are deleted with them.
        kind: What they hold, in a word.
        recipe: Everything that they depend on, as JSON values.
        verbose: Whether to print a message while waiting for another process.
        content: A hash of the arrays, once they have been opened in a cache.
    """

    cache: Path | None = None
    kind: str = ""
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    verbose: bool = False
    content: str = dataclasses.field(default="", init=False)

    @property
    def name(self) -> str:
        return f"{self.kind}-{digest([FORMAT_VERSION, self.recipe])[:32]}"

    def derive(self, kind: str, **recipe: Any) -> "Entry":
        """The place of arrays that are computed from these."""
        # By content, since a rebuilt entry may differ: through a newer splitter, or a reused fingerprint.
        return Entry(self.cache, kind, recipe | {"source": self.content}, self.verbose)

    def arrays(self, write: Callable[..., None], /, **dtypes: str) -> Arrays:
        """Maps the named arrays. If they are not there, it first calls `write` with a writer for each."""
        if self.cache is None:
            with contextlib.ExitStack() as stack:
                files = {name: stack.enter_context(tempfile.TemporaryFile()) for name in dtypes}
                return _fill(files, dtypes, write)
        folder = self.cache / self.name
        # A whole entry needs no lock, so that a cache may be read-only. Windows denies access to files
        # that another process is moving or deleting.
        with contextlib.suppress(*_NOT_WHOLE, PermissionError):
            return self._open(folder, dtypes)
        with self._locked(folder):
            try:
                return self._open(folder, dtypes)
            except _NOT_WHOLE as error:
                if (folder / _MANIFEST).exists():
                    message = f"The cache entry '{folder}' is damaged, so it will be rebuilt: {error}."
                    warnings.warn(message, stacklevel=2)
            # By now the error has let go of its maps, as Windows demands before it deletes their files.
            self._build(folder, dtypes, write)
            return self._open(folder, dtypes)

    def _open(self, folder: Path, dtypes: Mapping[str, str]) -> Arrays:
        """Maps the arrays if they are what the manifest promises. Keys that it does not know are ignored."""
        if (folder / _MANIFEST).stat().st_size > MAX_MANIFEST:
            raise ValueError(f"its manifest has over {MAX_MANIFEST:,} bytes, the limit")
        manifest, arrays = json.loads((folder / _MANIFEST).read_bytes()), {}
        if digest([manifest["format"], manifest["recipe"]]) != digest([FORMAT_VERSION, self.recipe]):
            raise ValueError("it holds another entry")
        for name, dtype in dtypes.items():
            with (folder / f"{name}.bin").open("rb") as file:
                arrays[name] = _map(file, dtype)
            if any(manifest["arrays"][name][key] != value for key, value in _describe(arrays[name]).items()):
                raise ValueError(f"{name}.bin has changed since it was written")
        self.content = digest({name: manifest["arrays"][name]["sha256"] for name in dtypes})
        return arrays

    def _build(self, folder: Path, dtypes: Mapping[str, str], write: Callable[..., None]) -> None:
        if folder.exists():
            shutil.rmtree(folder)  # with whatever a killed process left in it
        folder.mkdir()
        try:
            with staged(folder) as stage, contextlib.ExitStack() as stack:
                files = {name: stack.enter_context((stage / f"{name}.bin").open("w+b")) for name in dtypes}
                (stage / _MANIFEST).write_bytes(self._manifest(_fill(files, dtypes, write)))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _manifest(self, arrays: Arrays) -> bytes:
        described = {
            name: _describe(array) | {"sha256": hashlib.sha256(array.data).hexdigest()}
            for name, array in arrays.items()
        }
        libraries = {name: importlib.metadata.version(name) for name in ("numpy", "sentencex", "tokenizers")}
        manifest = {"format": FORMAT_VERSION, "recipe": self.recipe, "arrays": described}
        return _json(manifest | {"written_with": libraries}, indent=2) + b"\n"

    @contextlib.contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        """Lets one process build while the others wait. The system frees the lock of one that dies."""
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
            try:
                held = lock.acquire(timeout=1)
            except filelock.Timeout:
                if self.verbose:
                    print(f"Waiting for another process to write '{folder}'", flush=True)
                held = lock.acquire()
            with held:
                yield
        except OSError as error:
            error.add_note(
                f"The cache entry '{folder}' was not written. The other entries are intact. If the cache "
                "is read-only or its disk is full, copy it to a writable folder with enough free space."
            )
            raise


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value."""
    return hashlib.sha256(_json(value)).hexdigest()


def _json(value: Any, indent: int | None = None) -> bytes:
    # A NumPy scalar must give the key that the plain number gives.
    return json.dumps(value, indent=indent, sort_keys=True, default=np.generic.item).encode()


def _fill(files: Mapping[str, IO[bytes]], dtypes: Mapping[str, str], write: Callable[..., None]) -> Arrays:
    write(**{name: ArrayWriter(file, dtypes[name]) for name, file in files.items()})
    return {name: _map(file, dtypes[name]) for name, file in files.items()}


def _map(file: IO[bytes], dtype: str) -> np.ndarray:
    if not file.seek(0, os.SEEK_END):  # which flushes it too
        return np.empty(0, dtype)
    # A plain view indexes faster than `np.memmap`, and keeps the mapping alive all the same.
    return np.asarray(np.memmap(file, dtype, mode="r"))


def _describe(array: np.ndarray) -> dict[str, Any]:
    """What each start checks. The CRC-32 is of blocks spread from end to end: reading all would be slow."""
    content, checksum = array.view(np.uint8), 0
    last = max(len(content) - _SAMPLE_BYTES, 0)
    for start in sorted({last * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)}):
        checksum = zlib.crc32(content[start : start + _SAMPLE_BYTES].data, checksum)
    return {"dtype": array.dtype.str, "length": len(array), "checksum": checksum}
