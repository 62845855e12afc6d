"""Finding a whole checkpoint, and checking it before it is loaded."""

import json
import re
import shutil
import zipfile
from pathlib import Path

from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..hub.staging import staged
from ..models.checkpoint import check_weight_files, differences
from ..tasks.base import MixedRadixModel


def is_whole(checkpoint: Path) -> bool:
    """The Trainer writes its state last, so a checkpoint is whole if that file is."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def last_whole_checkpoint(output_dir: str) -> str:
    found = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for checkpoint in sorted(found, key=lambda path: int(path.name.split("-")[1]), reverse=True):
        if is_whole(checkpoint):
            return str(checkpoint)
    raise ValueError(f"{output_dir} holds no whole checkpoint to resume from")


def copy_model(checkpoint: Path, folder: Path) -> None:
    """Put a checkpoint's model into a folder, all or nothing, without the files that only resuming reads."""
    with staged(folder) as staging:
        resuming = shutil.ignore_patterns("*.pt", "*.pth", "*fsdp*", "optimizer*", TRAINER_STATE_NAME)
        shutil.copytree(checkpoint, staging, ignore=resuming, dirs_exist_ok=True)


def check_checkpoint(model: MixedRadixModel, checkpoint: Path, with_optimizer: bool) -> None:
    """Raise a ValueError that names the file, if the checkpoint is damaged or is another model's."""
    if not is_whole(checkpoint):
        raise ValueError(f"{checkpoint / TRAINER_STATE_NAME} is missing or truncated, so the checkpoint is not whole")
    for name in (OPTIMIZER_NAME, SCHEDULER_NAME) if with_optimizer else ():
        if not zipfile.is_zipfile(checkpoint / name):
            raise ValueError(f"{checkpoint / name} is missing or truncated, so training cannot go on as it was")
    if (checkpoint / ADAPTER_CONFIG_NAME).exists() or not (checkpoint / CONFIG_NAME).exists():
        return  # The head of an adapter or of a sharded checkpoint checks its own part.
    saved = json.loads((checkpoint / CONFIG_NAME).read_bytes())
    changes = differences(model.config, saved)
    if saved.get("label_names_sha256") != model.config.label_names_sha256:
        changes.append("the label names differ")
    if changes:
        raise ValueError(f"{checkpoint / CONFIG_NAME} is another model's: {'; '.join(changes)}")
    files = sorted(checkpoint.glob("model*.safetensors")) or [checkpoint / "model.safetensors"]
    if not hasattr(model, "hf_quantizer"):
        check_weight_files(model, [str(file) for file in files])
