"""Finding a complete checkpoint, and checking it before it is loaded."""

import json
import re
import shutil
import zipfile
from pathlib import Path

from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..hub.staging import staged
from ..models.checkpoint import check_weight_files, differences
from ..tasks.base import MixedRadixModel
from .negatives import FREQUENCIES_FILE

CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)")
RESUME_ONLY_FILES = ("*.pt", "*.pth", "*fsdp*", "optimizer*", FREQUENCIES_FILE, TRAINER_STATE_NAME)


def is_whole(checkpoint: Path) -> bool:
    """The Trainer writes its state file last, so a checkpoint is whole if that file is."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def mark_as_not_whole(checkpoint: Path) -> None:
    """Remove an earlier run's state file, which would vouch for the checkpoint while this run rewrites it."""
    (checkpoint / TRAINER_STATE_NAME).unlink(missing_ok=True)


def last_whole_checkpoint(output_dir: Path) -> Path:
    """Return the latest checkpoint whose save was not interrupted."""
    steps = {}
    for path in output_dir.glob("checkpoint-*"):
        match = CHECKPOINT_NAME.fullmatch(path.name)
        if match:
            steps[path] = int(match[1])
    for checkpoint in sorted(steps, key=lambda path: steps[path], reverse=True):
        if is_whole(checkpoint):
            return checkpoint
    raise ValueError(f"{output_dir} holds no whole checkpoint to resume from")


def copy_model(checkpoint: Path, folder: Path) -> None:
    """Copy a checkpoint's model into a folder, atomically, without the files that only resuming reads."""
    with staged(folder) as staging:
        shutil.copytree(checkpoint, staging, ignore=shutil.ignore_patterns(*RESUME_ONLY_FILES), dirs_exist_ok=True)


def check_checkpoint(model: MixedRadixModel, checkpoint: Path, with_optimizer: bool) -> None:
    """Raise a ValueError that names the file, if the checkpoint is damaged or is another model's."""
    if not is_whole(checkpoint):
        raise ValueError(f"{checkpoint / TRAINER_STATE_NAME} is missing or truncated, so the checkpoint is not whole")
    if with_optimizer:
        _check_optimizer_files(checkpoint)
    is_adapter = (checkpoint / ADAPTER_CONFIG_NAME).exists()
    is_sharded = not (checkpoint / CONFIG_NAME).exists()
    if is_adapter or is_sharded:
        return  # In both cases the head checks its own part as it loads.
    _check_same_model(model, checkpoint / CONFIG_NAME)
    if not hasattr(model, "hf_quantizer"):  # Quantised weights are stored in other shapes.
        check_weight_files(model, _weight_files(checkpoint))


def _check_optimizer_files(checkpoint: Path) -> None:
    for name in (OPTIMIZER_NAME, SCHEDULER_NAME):
        # `torch.save` writes a zip archive, whose directory comes last.
        if not zipfile.is_zipfile(checkpoint / name):
            raise ValueError(f"{checkpoint / name} is missing or truncated, so training cannot go on as it was")


def _check_same_model(model: MixedRadixModel, config_file: Path) -> None:
    saved = json.loads(config_file.read_bytes())
    changes = differences(model.config, saved)
    if saved.get("label_names_sha256") != model.config.label_names_sha256:
        changes.append("the label names differ")
    if changes:
        raise ValueError(f"{config_file} is another model's: {'; '.join(changes)}")


def _weight_files(checkpoint: Path) -> list[str]:
    """Return the files of weights. If there is none, return the usual name, for the error to report as missing."""
    files = sorted(checkpoint.glob("model*.safetensors"))
    if not files:
        files = [checkpoint / SAFE_WEIGHTS_NAME]
    return [str(file) for file in files]
