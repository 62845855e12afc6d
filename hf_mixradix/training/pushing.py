"""A Trainer's card, and its uploads to the Hub."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import run_as_future
from transformers import Trainer
from transformers.utils.hub import PushInProgress

from ..hub.staging import staged
from ..hub.upload import upload
from ..models.saving import write_card
from .callbacks import core_model
from .checkpoints import copy_model

logger = logging.getLogger(__name__)

CARD_FIELDS = {"language": "language", "license": "license", "finetuned_from": "base_model", "dataset_tags": "datasets"}


def write_trainer_card(trainer: Trainer, model_name: str | None, **details: Any) -> None:
    """Write the card in `output_dir`. `details` are the keywords of the stock `create_model_card`."""
    tags, dataset = ([v] if isinstance(v := details.get(name), str) else v or [] for name in ("tags", "dataset"))
    metadata = {key: details[name] for name, key in CARD_FIELDS.items() if details.get(name)}
    with staged(folder := Path(str(trainer.args.output_dir))) as staging:
        name = trainer.hub_model_id or model_name or str(folder)
        write_card(core_model(trainer.model), staging, name, tags, dataset=", ".join(dataset), **metadata)  # type: ignore[arg-type]


def push_checkpoint(trainer: Trainer, checkpoint: Path) -> None:
    """Upload a checkpoint's model in the background, and the checkpoint too if `hub_strategy` says so."""
    args, folder = trainer.args, Path(str(trainer.args.output_dir))
    if args.hub_always_push or trainer.push_in_progress is None or trainer.push_in_progress.is_done():
        trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
        copy_model(checkpoint, folder)
        message = f"Training in progress, step {trainer.state.global_step}"
        queue_upload(trainer, folder, commit_message=message).add_done_callback(_warn_if_failed)
        if args.hub_strategy != "every_save":
            inner = "last-checkpoint" if args.hub_strategy == "checkpoint" else checkpoint.name
            job = queue_upload(trainer, checkpoint, subfolder=inner, commit_message=f"{message}, checkpoint")
            job.add_done_callback(_warn_if_failed)


def queue_upload(
    trainer: Trainer, folder: Path, token: str | None = None, revision: str | None = None, **options: Any
) -> Any:
    """Queue an upload, and return its future. One thread takes them in turn, so only the last need be awaited."""
    token, revision = trainer.args.hub_token if token is None else token, revision or trainer.args.hub_revision
    job = run_as_future(upload, folder, trainer.hub_model_id, token, revision, ignore=["_*", "checkpoint-*"], **options)
    trainer.push_in_progress = PushInProgress([job])  # type: ignore[assignment, arg-type]
    return job


def _warn_if_failed(job: Any) -> None:
    if not job.cancelled() and job.exception():
        logger.warning("A checkpoint did not reach the Hub, and training goes on: %s", job.exception())
