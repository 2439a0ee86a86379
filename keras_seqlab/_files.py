"""Saving so that a failure leaves what was there before."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def staged(folder: PathLike) -> Iterator[Path]:
    """Yields an empty folder whose files replace their namesakes in `folder` once all are written.

    If the block raises, `folder` stays as it was, and is not created. Other files in it are kept.
    """
    folder = Path(folder).expanduser().resolve()
    # A rename is atomic only within one file system, so stage as near to the target as possible.
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"Cannot save into '{folder}': '{nearest}' is a file. Choose a folder.")
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=nearest) as name:
        yield Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        for written in sorted(Path(name).iterdir()):
            written.replace(folder / written.name)
