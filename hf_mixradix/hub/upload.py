"""Uploading a saved model to the Hub. The models, the Trainer and the command all go through here."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, create_branch, hf_hub_download, upload_folder
from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers.utils import ADAPTER_CONFIG_NAME

from .adapters import BASE_FILE, copy_with_repo_as_base
from .card import CARD_FILE, is_edited
from .staging import REPLACED_PATTERNS, STAGING_PREFIX, holds_weights


def upload(
    folder: Path,
    repo_id: str,
    token: str | bool | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    ignore: Sequence[str] = (),
    **options: Any,
) -> CommitInfo:
    """Upload a saved model in one commit, replacing any earlier model in the repository.

    A card that was edited on the Hub is kept, unless the folder's card was edited too.

    Args:
        revision: A branch, which is made if it is new, or a pull request.
        ignore: Patterns of files to leave out.
        **options: Passed to `upload_folder`.
    """
    if revision and not revision.startswith("refs/pr") and not options.get("create_pr"):
        create_branch(repo_id, branch=revision, token=token, exist_ok=True)

    ignore_patterns = [*ignore, f"{STAGING_PREFIX}*"]
    if _has_edited_card(repo_id, token, revision, subfolder) and not is_edited(folder / CARD_FILE):
        ignore_patterns.append(CARD_FILE)
    options.update(
        repo_id=repo_id, token=token, revision=revision, path_in_repo=subfolder, ignore_patterns=ignore_patterns
    )

    if holds_weights(folder):
        return upload_folder(folder_path=folder, delete_patterns=list(REPLACED_PATTERNS), **options)
    if not subfolder and (folder / ADAPTER_CONFIG_NAME).exists():
        return _upload_adapter(folder, **options)
    return upload_folder(folder_path=folder, **options)


def _has_edited_card(repo_id: str, token: str | bool | None, revision: str | None, subfolder: str | None) -> bool:
    try:
        card = hf_hub_download(
            repo_id, CARD_FILE, subfolder=subfolder, revision=revision, token=token, force_download=True
        )
    except RemoteEntryNotFoundError:  # If the Hub is not reached the card may well exist, so that error is not caught.
        return False
    return is_edited(Path(card))


def _upload_adapter(folder: Path, repo_id: str, **options: Any) -> CommitInfo:
    if options.get("allow_patterns"):
        options["allow_patterns"] = [*options["allow_patterns"], BASE_FILE]
    with tempfile.TemporaryDirectory() as copy:
        copy_with_repo_as_base(folder, Path(copy), repo_id)
        return upload_folder(folder_path=copy, repo_id=repo_id, **options)
