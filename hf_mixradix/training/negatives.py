"""Making a run's shared negatives the same in every process, in every micro-batch of a step, and after resuming."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils import CONFIG_NAME

from ..backbones.batches import Examples, is_read_once
from ..fitting.sampling import count_labels
from ..fitting.vocabulary import drop_hard_negatives
from ..heads.tree.negatives import smoothed_counts
from ..tasks.base import MixedRadixModel
from .wrappers import core_model

FREQUENCIES_FILE = "label_frequencies.safetensors"


class NegativeSeeding(TrainerCallback):
    """Seeds the sample from the step's number."""

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        _seed(kwargs["model"], args.seed + state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        _seed(kwargs["model"], None)


def _seed(model: nn.Module, step: int | None) -> None:
    head = core_model(model).head
    if head.plan.has_rows and head.tree.sampler is not None:
        head.tree.sampler.seed(step)


def save_negatives(model: MixedRadixModel, checkpoint: Path) -> None:
    """Only training needs the labels' frequencies, so a checkpoint holds them and a saved model does not."""
    head = model.head
    if head.plan.has_rows and head.tree.sampler is not None:
        save_file({"frequencies": head.tree.sampler.frequencies}, checkpoint / FREQUENCIES_FILE)


def count_negatives(model: MixedRadixModel, dataset: Examples | None) -> None:
    """Count the labels of a classifier that was placed in an earlier run, since its saved form has no frequencies."""
    head = model.head
    if not head.plan.routed or not head.is_placed or head.tree.sampler is not None or model.can_generate():
        return
    if dataset is not None and not is_read_once(dataset):
        counts = count_labels(model, dataset)[:-1]
        if counts.any():  # Otherwise only the collator knows them.
            head.tree.sample_by(smoothed_counts(counts))


def restore_negatives(model: MixedRadixModel, checkpoint: Path) -> None:
    """Choose negatives as the run that wrote the checkpoint did. The stock Trainer restores only the weights."""
    config = checkpoint / CONFIG_NAME
    if config.exists() and json.loads(config.read_text()).get("hard_negatives") is False:
        drop_hard_negatives(model)
    if (checkpoint / FREQUENCIES_FILE).exists():
        model.head.tree.sample_by(load_file(checkpoint / FREQUENCIES_FILE)["frequencies"])
