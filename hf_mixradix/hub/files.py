"""Finding one of a model's files, in a folder or on the Hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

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


def weights_file(source: str, tensor_name: str, **hub: Any) -> str:
    """Say, for a message, which of a model's files holds a tensor. Its saved name may have another prefix."""
    for single, index_name in ((SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
        index = find_file(source, index_name, **hub)
        if index is not None:
            for saved_name, shard in json.loads(index.read_bytes())["weight_map"].items():
                if saved_name.endswith(tensor_name) or tensor_name.endswith(saved_name):
                    return f"{shard} in {source}"
        elif find_file(source, single, **hub):
            return f"{single} in {source}"
    return f"a weights file in {source}"
