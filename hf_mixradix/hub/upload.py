"""The one way to the Hub, for the models and the Trainer alike."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import create_branch, hf_hub_download, upload_folder
from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers.utils import ADAPTER_CONFIG_NAME

from .adapters import BASE_FILE, name_as_own_base
from .card import CARD_FILE, is_edited
from .staging import REPLACED, STAGING, holds_weights


def upload(
    folder: Path,
    repo_id: str,
    token: Any = None,
    revision: str | None = None,
    subfolder: str | None = None,
    ignore: Sequence[str] = (),
    **options: Any,
) -> Any:
    """Make one commit of a saved model, in place of any earlier one, and return its `CommitInfo`.

    The branch is made if it is new. A card edited on the Hub is kept, unless the folder's is the user's own too.

    Args:
        ignore: Patterns of files to leave out.
        **options: `upload_folder`'s.
    """
    where: dict[str, Any] = {"repo_id": repo_id, "token": token, "revision": revision}
    if revision and not revision.startswith("refs/pr") and not options.get("create_pr"):
        create_branch(repo_id, branch=revision, token=token, exist_ok=True)
    ignore = [*ignore, f"{STAGING}*"]
    try:  # If the Hub is not reached the card may well exist, so that error is not caught.
        theirs = Path(hf_hub_download(filename=CARD_FILE, subfolder=subfolder, force_download=True, **where))
        ignore += [CARD_FILE] if is_edited(theirs) and not is_edited(folder / CARD_FILE) else []
    except RemoteEntryNotFoundError:
        pass
    options |= {"path_in_repo": subfolder, "ignore_patterns": ignore, **where}
    if holds_weights(folder):
        return upload_folder(folder_path=folder, delete_patterns=list(REPLACED), **options)
    if subfolder or not (folder / ADAPTER_CONFIG_NAME).exists():
        return upload_folder(folder_path=folder, **options)
    with tempfile.TemporaryDirectory() as copy:
        name_as_own_base(folder, Path(copy), repo_id)
        if options.get("allow_patterns"):
            options["allow_patterns"] = [*options["allow_patterns"], BASE_FILE]
        return upload_folder(folder_path=copy, **options)
