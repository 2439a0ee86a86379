"""Finding the files of a pretrained model, in a folder or on the Hugging Face Hub."""

import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

from keras_seqlab._files import PathLike


def find_file(
    name_or_folder: PathLike, *filenames: str, revision: str | None = None, optional: bool = False
) -> Path | None:
    """Returns the local path of the first of `filenames` that a model has, or None if it has none of them.

    A folder that exists wins over a Hub name. Hub files go through the usual cache, which also serves them
    offline. The cache cannot always tell a file that the model lacks from one that was never fetched: out of
    reach of the Hub, that doubt is an error unless the file is `optional`.

    Raises:
        FileNotFoundError: There is no such folder, model or revision.
        PermissionError: The model is gated.
        ConnectionError: The Hub cannot be reached, and none of the files is cached.
    """
    name = os.fspath(name_or_folder)
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if revision is not None:
            raise ValueError(f"'{name}' is a local folder, which has no `revision` {revision!r}. Omit it.")
        return next((folder / filename for filename in filenames if (folder / filename).is_file()), None)
    if folder.is_file():
        raise NotADirectoryError(f"'{name}' is a file. Pass the folder that holds it: '{folder.parent}'.")
    if not isinstance(name_or_folder, str):
        raise FileNotFoundError(f"There is no folder '{name}'. Check the path; give a Hub name as a string.")

    doubt = None
    for filename in filenames:
        try:
            if path := _download(name, filename, revision):
                return path
        except ConnectionError as error:
            doubt = doubt or error
    if doubt and not optional:
        raise doubt
    return None


def read_json(path: Path | None) -> dict[str, Any]:
    """Reads a JSON object. A file that `find_file` did not find reads as an empty one."""
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"'{path}' is not valid JSON ({error}). Download or save it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"'{path}' must hold a JSON object, not a {type(content).__name__}. Save it again.")
    return content


def _download(name: str, filename: str, revision: str | None) -> Path | None:
    import huggingface_hub  # slow to import, and idle for local folders
    from huggingface_hub import errors

    unknown = f"'{name}' is neither a folder nor a model that you can read on the Hugging Face Hub."
    try:
        return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision))
    except errors.HFValidationError:
        raise FileNotFoundError(f"{unknown} Check the path, or give a name like 'owner/model'.") from None
    except errors.GatedRepoError as error:
        raise PermissionError(f"'{name}' is gated. Accept its terms on the Hub and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(f"{unknown} Check the spelling, or set HF_TOKEN if it is private.") from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(
            f"'{name}' has no `revision` {revision!r}. Give one of its branches, tags or commits."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        # Mirrors answer with a bare status, without the header by which the client tells the cases above.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == HTTPStatus.FORBIDDEN:
            raise FileNotFoundError(f"{unknown} Check the spelling, and the rights of HF_TOKEN.") from error
        # The cache remembers some of the files that a model lacks, and answers with a marker for those.
        marker = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision)
        if status == HTTPStatus.NOT_FOUND or marker is not None:
            return None
        raise ConnectionError(
            f"Cannot fetch '{filename}' of '{name}': it is not cached, and the Hugging Face Hub is out of "
            "reach. Check the network and HF_HUB_OFFLINE, or pass a local folder."
        ) from error
    except errors.EntryNotFoundError:
        return None
