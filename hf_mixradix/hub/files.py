"""Finding one of a model's files, in a folder or on the Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from .staging import finish_saves

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
"""The keyword arguments of `from_pretrained` that say where a model's files are."""


def find_file(source: str, name: str, subfolder: str | None = None, **options: Any) -> Path | None:
    """Return the path of a file in a folder or a Hub repository, downloading it if need be; None if there is none."""
    if Path(source).is_dir():
        folder = Path(source, subfolder or "")
        finish_saves(folder)
        path = folder / name
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(source, name, subfolder=subfolder, **options))
    except EntryNotFoundError:
        return None
    except HFValidationError:  # `source` is no Hub id, but the path of a folder that no longer exists.
        return None
