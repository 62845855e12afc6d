"""A Trainer's model card, and its uploads to the Hub."""

import logging
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, run_as_future
from transformers import Trainer
from transformers.utils.hub import PushInProgress

from ..hub.staging import staged
from ..hub.upload import upload
from ..models.saving import write_card
from .checkpoints import copy_model
from .wrappers import core_model

logger = logging.getLogger(__name__)

CARD_FIELDS = {"language": "language", "license": "license", "finetuned_from": "base_model", "dataset_tags": "datasets"}
"""Keywords of the stock `create_model_card`, and the fields of the card's metadata that they fill."""
NOT_UPLOADED = ("_*", "checkpoint-*")


def output_folder(trainer: Trainer) -> Path:
    assert trainer.args.output_dir is not None  # `TrainingArguments` gives it a default.
    return Path(trainer.args.output_dir)


def write_trainer_card(trainer: Trainer, model_name: str | None, **details: Any) -> None:
    """Write the card in `output_dir`. `details` are the keywords of the stock `create_model_card`."""
    folder = output_folder(trainer)
    name = trainer.hub_model_id or model_name or str(folder)
    tags = _as_list(details.get("tags"))
    dataset = ", ".join(_as_list(details.get("dataset")))
    metadata = {field: details[keyword] for keyword, field in CARD_FIELDS.items() if details.get(keyword)}
    with staged(folder) as staging:
        write_card(core_model(trainer.model), staging, name, tags, dataset=dataset, **metadata)


def _as_list(value: str | list[str] | None) -> list[str]:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def push_checkpoint(trainer: Trainer, checkpoint: Path) -> None:
    """Upload a checkpoint's model in the background, and the checkpoint too if `hub_strategy` says so."""
    args = trainer.args
    is_uploading = trainer.push_in_progress is not None and not trainer.push_in_progress.is_done()
    if is_uploading and not args.hub_always_push:
        return

    trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    folder = output_folder(trainer)
    copy_model(checkpoint, folder)
    message = f"Training in progress, step {trainer.state.global_step}"
    job = queue_upload(trainer, folder, commit_message=message)
    job.add_done_callback(_warn_if_failed)

    if args.hub_strategy != "every_save":
        subfolder = "last-checkpoint" if args.hub_strategy == "checkpoint" else checkpoint.name
        job = queue_upload(trainer, checkpoint, subfolder=subfolder, commit_message=f"{message}, checkpoint")
        job.add_done_callback(_warn_if_failed)


def queue_upload(
    trainer: Trainer, folder: Path, token: str | None = None, revision: str | None = None, **options: Any
) -> Future[CommitInfo]:
    """Queue an upload. One thread takes them in turn, so only the last need be awaited."""
    if token is None:
        token = trainer.args.hub_token
    if not revision:
        revision = trainer.args.hub_revision
    job = run_as_future(upload, folder, trainer.hub_model_id, token, revision, ignore=NOT_UPLOADED, **options)
    trainer.push_in_progress = PushInProgress([job])  # type: ignore[assignment, arg-type]
    return job


def _warn_if_failed(job: Future[CommitInfo]) -> None:
    if not job.cancelled() and job.exception():
        logger.warning("A checkpoint did not reach the Hub, and training goes on: %s", job.exception())
