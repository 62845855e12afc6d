"""Finding a file of a model, and moving a folder of them to the Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import create_branch, hf_hub_download, upload_folder
from huggingface_hub.errors import (
    EntryNotFoundError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from .card import CARD_FILE, is_edited

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
"""The keywords of `from_pretrained` that say where a model's files are."""


def find_file(source: str, name: str, subfolder: str | None = None, **options: Any) -> Path | None:
    """Return the path of a file in a folder or a Hub repository, downloading it if need be; None if there is none."""
    if Path(source).is_dir():
        return path if (path := Path(source, subfolder or "", name)).is_file() else None
    try:
        return Path(hf_hub_download(source, name, subfolder=subfolder, **options))
    except (EntryNotFoundError, HFValidationError):  # The second is for the path of a folder that has gone.
        return None


def would_replace_edited_card(folder: Path, repo_id: str, token: Any, revision: str | None) -> bool:
    """Whether the repository's card is the user's own, and the folder's is not."""
    try:  # If the Hub is not reached the card may well exist, so that error is not caught.
        theirs = Path(hf_hub_download(repo_id, CARD_FILE, token=token, revision=revision))
    except (RemoteEntryNotFoundError, RevisionNotFoundError):
        return False
    return is_edited(theirs) and not is_edited(folder / CARD_FILE)


def upload(folder: Path, repo_id: str, token: Any, revision: str | None, **options: Any) -> Any:
    """Commit a folder, making the branch if it is new. `options` are `upload_folder`'s."""
    if revision and not revision.startswith("refs/pr") and not options.get("create_pr"):
        create_branch(repo_id, branch=revision, token=token, exist_ok=True)
    if would_replace_edited_card(folder, repo_id, token, revision):
        options["ignore_patterns"] = [*options.get("ignore_patterns", ()), CARD_FILE]
    return upload_folder(repo_id=repo_id, folder_path=folder, token=token, revision=revision, **options)
