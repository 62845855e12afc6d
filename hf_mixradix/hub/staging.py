"""Saving into a folder all or nothing, whatever else the folder holds.

The new files are written to a hidden folder inside it, and then renamed into place, config.json first. That first
rename is the commit. Before it the old model is whole; after it, whoever next reads or writes the folder can finish.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from .card import CARD_FILE, is_edited

STAGING = ".saving-"
PLAN, LOCK = ".plan.json", ".lock"
WEIGHTS = ("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json")
REPLACED = (*WEIGHTS, "label_names.json", "label_texts.json", ADAPTER_CONFIG_NAME)
"""Files of an earlier model that loading would take for part of a new one."""


def holds_weights(folder: Path) -> bool:
    """Whether the folder has a whole model's weights, and not only an adapter's."""
    return any(any(folder.glob(pattern)) for pattern in WEIGHTS)


def destination(folder: Path) -> Path:
    """Return the folder where files written into this one will end up."""
    return destination(folder.parent) if folder.name.startswith(STAGING) else folder


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give an empty folder, whose files all take their places in `folder` if the block ends without an error."""
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.glob(f"{STAGING}*"):
        with contextlib.suppress(Timeout):  # Another process is saving.
            _close(left, wait=False)
    staging = Path(tempfile.mkdtemp(prefix=STAGING, dir=folder))
    try:
        with FileLock(staging / LOCK):
            yield staging
            _commit(staging, folder)
    finally:
        _close(staging, wait=True)


def finish_saves(folder: Path) -> None:
    """Complete a save into this folder that was killed after its commit."""
    for staging in filter(_is_committed, folder.glob(f"{STAGING}*")):
        _close(staging, wait=True)


def _is_committed(staging: Path) -> bool:
    return (staging / PLAN).exists() and not (staging / CONFIG_NAME).exists()


def _commit(staging: Path, folder: Path) -> None:
    if is_edited(folder / CARD_FILE):
        (staging / CARD_FILE).unlink(missing_ok=True)
    old = [path.name for pattern in REPLACED for path in folder.glob(pattern)] if holds_weights(staging) else []
    if ADAPTER_CONFIG_NAME in old:  # The adapter is set aside, and not deleted: this may be a save of its base.
        shutil.copy(folder / ADAPTER_CONFIG_NAME, staging / f"replaced_{ADAPTER_CONFIG_NAME}")
    files = [str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file() and path.name != LOCK]
    (staging / f"{PLAN}.part").write_text(json.dumps({"move": files, "delete": sorted({*old} - {*files})}))
    for name in (*files, f"{PLAN}.part"):
        with open(staging / name, "rb+") as file:
            os.fsync(file.fileno())  # Some file systems report a full disk only now.
    os.replace(staging / f"{PLAN}.part", staging / PLAN)
    if CONFIG_NAME in files:
        os.replace(staging / CONFIG_NAME, folder / CONFIG_NAME)


def _close(staging: Path, wait: bool) -> None:
    """Carry out a committed plan, or drop one that is not, and remove the staging folder."""
    with FileLock(staging / LOCK, timeout=-1 if wait else 0):
        if _is_committed(staging):
            plan = json.loads((staging / PLAN).read_bytes())
            for name in (*plan["move"], *plan["delete"]):
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise ValueError(f"{staging / PLAN} names {name}, which is outside the model; delete {staging}")
            for name in (name for name in plan["move"] if (staging / name).exists()):
                (staging.parent / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(staging / name, staging.parent / name)
            for name in plan["delete"]:
                (staging.parent / name).unlink(missing_ok=True)
        (staging / PLAN).unlink(missing_ok=True)  # First, or a half-removed folder could pass for a committed one.
    shutil.rmtree(staging, ignore_errors=True)
