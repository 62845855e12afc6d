"""Saving a model into a folder atomically, whatever else the folder holds.

1. The new files are written to a hidden staging folder inside it.
2. A plan of the files to move and to delete is written there too.
3. config.json is renamed into place. This is the commit: until now, the old model was whole.
4. The plan is carried out. If the process dies here, whoever next reads or writes the folder finishes it.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from .card import CARD_FILE, is_edited

STAGING_PREFIX = ".saving-"
PLAN_FILE = ".plan.json"
LOCK_FILE = ".lock"
WEIGHT_PATTERNS = ("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json")
REPLACED_PATTERNS = (*WEIGHT_PATTERNS, "label_names.json", "label_texts.json", ADAPTER_CONFIG_NAME)
"""Files of an earlier model that must go, because loading would take them for part of the new one."""


def holds_weights(folder: Path) -> bool:
    """Whether the folder has a whole model's weights, and not only an adapter's."""
    return any(any(folder.glob(pattern)) for pattern in WEIGHT_PATTERNS)


def destination(folder: Path) -> Path:
    """Return the folder where files written into this one will end up. Staging folders may be nested."""
    while folder.name.startswith(STAGING_PREFIX):
        folder = folder.parent
    return folder


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty staging folder, whose files all move into `folder` if the block ends without an error."""
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f"{STAGING_PREFIX}*"):
        with contextlib.suppress(Timeout):  # It is locked, so another process is still saving.
            _close(leftover, wait=False)
    # `tempfile` would close it to other users, who must look into it to load the model during a save.
    staging = folder / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        with FileLock(staging / LOCK_FILE):
            yield staging
            _commit(staging, folder)
    finally:
        _close(staging, wait=True)


def apply_umask(files: Iterable[Path], folder: Path) -> None:
    """Give files the mode of a new file in `folder`. Safetensors makes its own readable by their owner alone."""
    # Reading the umask would change it for a moment in every thread, and would miss the folder's default ACL.
    probe = folder / f".mode-{uuid.uuid4().hex}"
    probe.touch()
    try:
        for file in files:
            with contextlib.suppress(OSError):  # Some mounted file systems have no modes, and refuse any change.
                shutil.copymode(probe, file)
    finally:
        probe.unlink()


def finish_saves(folder: Path) -> None:
    """Complete any save into this folder that was killed after its commit."""
    for staging in folder.glob(f"{STAGING_PREFIX}*"):
        if not _is_committed(staging):
            continue
        try:
            _close(staging, wait=True)
        except FileNotFoundError:
            if _is_committed(staging):  # Otherwise its own process has just finished it.
                raise


@contextlib.contextmanager
def reading_one_model(folder: Path) -> Iterator[None]:
    """Raise an error if a save into the folder commits in the block, which may then have read parts of two models."""
    before = _last_commit(folder)
    finish_saves(folder)
    try:
        yield
    finally:
        if _last_commit(folder) != before:
            raise OSError(f"a model was saved into {folder} while it was being read; load it again")


def _last_commit(folder: Path) -> tuple[int, int] | None:
    config = folder / CONFIG_NAME
    if not config.is_file():
        return None
    status = config.stat()
    return status.st_ino, status.st_mtime_ns


def _is_committed(staging: Path) -> bool:
    return (staging / PLAN_FILE).exists() and not (staging / CONFIG_NAME).exists()


def _commit(staging: Path, folder: Path) -> None:
    """Write the plan, flush everything to disk, and move config.json into place."""
    if is_edited(folder / CARD_FILE):
        (staging / CARD_FILE).unlink(missing_ok=True)

    old_files: set[str] = set()
    if holds_weights(staging):
        old_files = {path.name for pattern in REPLACED_PATTERNS for path in folder.glob(pattern)}
    if ADAPTER_CONFIG_NAME in old_files:  # The adapter is set aside, and not deleted: this may be a save of its base.
        shutil.copy(folder / ADAPTER_CONFIG_NAME, staging / f"replaced_{ADAPTER_CONFIG_NAME}")

    new_paths = [path for path in staging.rglob("*") if path.is_file() and path.name != LOCK_FILE]
    apply_umask(new_paths, staging)
    new_files = [str(path.relative_to(staging)) for path in new_paths]
    plan = {"move": new_files, "delete": sorted(old_files.difference(new_files))}
    draft_plan = staging / f"{PLAN_FILE}.part"
    draft_plan.write_text(json.dumps(plan))
    for path in (*new_paths, draft_plan):
        with open(path, "rb+") as file:
            os.fsync(file.fileno())  # Some file systems report a full disk only now.

    os.replace(draft_plan, staging / PLAN_FILE)
    if CONFIG_NAME in new_files:
        os.replace(staging / CONFIG_NAME, folder / CONFIG_NAME)


def _close(staging: Path, wait: bool) -> None:
    """Carry out the plan if it was committed, and remove the staging folder.

    Args:
        wait: Whether to wait for another process's lock on the folder. Otherwise that raises `Timeout`.
    """
    with FileLock(staging / LOCK_FILE, timeout=-1 if wait else 0):
        if _is_committed(staging):
            _apply_plan(staging)
        # The plan goes first, or a half-removed folder could pass for a committed one.
        (staging / PLAN_FILE).unlink(missing_ok=True)
    shutil.rmtree(staging, ignore_errors=True)


def _apply_plan(staging: Path) -> None:
    """Move and delete the files that the plan names. An interrupted call can be repeated."""
    plan_file = staging / PLAN_FILE
    plan = json.loads(plan_file.read_bytes())
    for name in (*plan["move"], *plan["delete"]):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{plan_file} names {name}, which is outside the model; delete {staging}")

    folder = staging.parent
    for name in plan["move"]:
        if (staging / name).exists():
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(staging / name, target)
    for name in plan["delete"]:
        (folder / name).unlink(missing_ok=True)
