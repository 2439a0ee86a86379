"""Finding the files of a pretrained model, in a folder or on the Hugging Face Hub."""

import contextlib
import dataclasses
import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

from keras_seqlab._files import PathLike

_LARGEST_TEXT = 1 << 28  # bytes; the largest published tokenizers take an eighth of it


class OfflineError(ConnectionError):
    """There is no network, or none may be used, and the cache does not know whether a model has a file."""


@dataclasses.dataclass(frozen=True)
class Source:
    """A folder, or a model on the Hub, with the options of `hf_hub_download`. A folder that exists wins."""

    name: PathLike
    revision: str | None = None
    subfolder: str | None = None
    token: str | bool | None = dataclasses.field(default=None, repr=False)
    cache_dir: PathLike | None = None
    local_files_only: bool = False

    def __str__(self) -> str:
        return os.fspath(self.name) + (f"/{self.subfolder}" if self.subfolder else "")

    def find(self, *filenames: str) -> Path | None:
        """Returns the local path of the first of `filenames` that the model has, or None if it has none.

        Hub files go through the usual cache, which also serves them offline. A file is absent only if the
        Hub says so, or once said so.

        Raises:
            FileNotFoundError: There is no such folder, model or revision.
            PermissionError: The model is gated.
            ConnectionError: The Hub fails to answer, or we are offline and none of the files is cached.
        """
        name = os.fspath(self.name)
        folder = Path(name).expanduser()
        if name and folder.is_dir():
            if self.revision is not None:
                raise ValueError(
                    f"'{name}' is a local folder, which has no `revision` {self.revision!r}. Omit it."
                )
            paths = (folder / (self.subfolder or "") / filename for filename in filenames)
            return next(filter(Path.is_file, paths), None)
        if folder.is_file():
            raise NotADirectoryError(f"'{name}' is a file. Pass the folder that holds it: '{folder.parent}'.")
        if not isinstance(self.name, str):
            raise FileNotFoundError(
                f"There is no folder '{name}'. Check the path. For a model on the Hub, pass its name as a "
                "string."
            )

        doubt = None
        for filename in filenames:
            try:
                if path := self._download(name, Path(self.subfolder or "", filename).as_posix()):
                    return path
            except OfflineError as error:
                doubt = doubt or error
        if doubt:
            raise doubt
        return None

    def _download(self, name: str, filename: str) -> Path | None:
        import huggingface_hub  # slow to import, and idle for local folders
        from huggingface_hub import constants, errors

        cache = Path(self.cache_dir or constants.HF_HUB_CACHE).expanduser()
        place: dict[str, Any] = {"revision": self.revision, "cache_dir": cache}
        unknown = f"'{name}' is neither a folder nor a model that you can read on the Hugging Face Hub."
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    name, filename, token=self.token, local_files_only=self.local_files_only, **place
                )
            )
        except errors.HFValidationError:
            raise FileNotFoundError(f"{unknown} Check the path, or give a name like 'owner/model'.") from None
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"'{name}' is gated. Accept its terms on the Hub, and set HF_TOKEN or pass `token`."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{unknown} Check the spelling. If it is private, set HF_TOKEN or pass `token`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"'{name}' has no `revision` {self.revision!r}. Give one of its branches, tags or commits."
            ) from error
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__  # the client gives this one error for nearly every failure
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            cause = error

        # Mirrors answer with a bare status, without the header by which the client tells the cases above.
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise FileNotFoundError(
                f"{unknown} Check the spelling, and the permissions of your token."
            ) from cause
        if status == HTTPStatus.NOT_FOUND:
            self._record_absence(cache / "--".join(["models", *name.split("/")]), filename)
            return None
        if huggingface_hub.try_to_load_from_cache(name, filename, **place) is not None:
            return None  # what it found is the record of an absence
        failure = f"Cannot fetch '{filename}' of '{name}': it is not cached, and the Hugging Face Hub is out"
        if status or "Timeout" in type(cause).__name__:  # the client's HTTP library varies by release
            raise ConnectionError(
                f"{failure} of reach ({status or 'timed out'}). Try again later, or pass a local folder."
            ) from cause
        raise OfflineError(
            f"{failure} of reach. Check the network, HF_HUB_OFFLINE and `local_files_only`, or pass a local "
            "folder."
        ) from cause

    def _record_absence(self, storage: Path, filename: str) -> None:
        """Leaves the record that the client leaves after the Hub's own 404, but not after a mirror's."""
        revision = self.revision or "main"
        reference = storage / "refs" / revision
        commit = reference.read_text() if reference.is_file() else revision
        if (storage / "snapshots" / commit).is_dir():
            with contextlib.suppress(OSError):  # a cache may be read-only
                record = storage / ".no_exist" / commit / filename
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()


def read_bytes(path: Path) -> bytes:
    """The content of a file of settings or tokens."""
    if (size := path.stat().st_size) > _LARGEST_TEXT:
        raise ValueError(
            f"'{path}' has {size:,} bytes, which is over the limit of {_LARGEST_TEXT:,}. Download or save it "
            "again."
        )
    return path.read_bytes()


def read_json(path: Path | None) -> dict[str, Any]:
    """Reads a JSON object. A file that was not found reads as an empty one."""
    if path is None:
        return {}
    data = read_bytes(path)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"'{path}' is not valid JSON ({error}). Download or save it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"'{path}' must hold a JSON object, not a {type(content).__name__}. Save it again.")
    return content
