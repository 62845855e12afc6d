"""The Trainer's data sets and DataLoaders: labels given by name, checks before the first step, and the order."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..backbones.batches import Example, Examples, is_table, row_count
from ..fitting.collator import LabelCollator
from ..fitting.dataset_labels import check_class_names, table_labels
from .wrappers import core_model


def training_set(trainer: Trainer) -> Examples | None:
    """Return the training set, unless there is none or it is known to be empty."""
    if trainer.train_dataset is None or row_count(trainer.train_dataset) == 0:
        return None
    return trainer.train_dataset


def evaluation_sets(trainer: Trainer) -> list[Examples]:
    if trainer.eval_dataset is None:
        return []
    if isinstance(trainer.eval_dataset, dict):
        return list(trainer.eval_dataset.values())
    return [trainer.eval_dataset]


def check_evaluation_labels(trainer: Trainer) -> None:
    """Raise now for a bad label in a `datasets.Dataset`, and not at the first evaluation, which may be hours away."""
    for dataset in evaluation_sets(trainer):
        if is_table(dataset):
            table_labels(core_model(trainer.model), dataset)


def loader_with_checked_labels(
    trainer: Trainer, stock_loader: Callable[[], DataLoader[Example]]
) -> DataLoader[Example]:
    """Make a stock DataLoader that takes labels by name and checks each batch's ids.

    The labels of a `datasets.Dataset` are all checked at once, here.
    """
    model = core_model(trainer.model)
    collator = trainer.data_collator
    trainer.data_collator = LabelCollator(collator, model)  # The stock methods take no collator as an argument.
    try:
        loader = stock_loader()
    finally:
        trainer.data_collator = collator
    check_class_names(model, loader.dataset)
    if is_table(loader.dataset):
        table_labels(model, loader.dataset)
    return loader


@contextlib.contextmanager
def sequential_sampling(args: TrainingArguments) -> Iterator[None]:
    """Keep a test set's order, which the stock Trainer gives up if training groups the examples by length."""
    strategy = args.train_sampling_strategy
    args.train_sampling_strategy = "sequential"
    try:
        yield
    finally:
        args.train_sampling_strategy = strategy


def encoding_batch_size(trainer: Trainer) -> int:
    """Return the batch size for running the backbone outside a training step, which is done on one device."""
    args = trainer.args
    per_process = trainer.get_total_train_batch_size(args) // (args.gradient_accumulation_steps * args.world_size)
    per_device = max(1, per_process // max(1, args.n_gpu))
    if args.auto_find_batch_size:  # Nothing larger is known to fit in memory.
        return per_device
    return max(per_device, args.per_device_eval_batch_size)


class EpochSeeding(TrainerCallback):
    """Seeds a length-grouped sampler from the epoch's number, so that a resumed epoch repeats its order.

    The stock sampler draws from the global generator, whose state is different after resuming.
    """

    def __init__(self) -> None:
        self._generator = torch.Generator()

    def attach(self, loader: DataLoader[Example]) -> None:
        """Give the generator to the loader's sampler, if that groups by length."""
        innermost: object = loader
        while (batch_sampler := getattr(innermost, "batch_sampler", None)) is not None:  # Accelerate nests them.
            innermost = batch_sampler
        sampler = getattr(innermost, "sampler", None)
        if isinstance(sampler, LengthGroupedSampler):
            sampler.generator = self._generator

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        seed = args.seed if args.data_seed is None else args.data_seed
        epoch = int(state.epoch or 0)
        self._generator.manual_seed(seed + epoch)
