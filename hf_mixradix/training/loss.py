"""What a Trainer decides about the loss: its settings, and the divisor that makes it a mean over a whole step.

The model returns its summed loss divided by `num_items_in_batch`. That divisor covers all of a step's accumulated
batches on all processes, so the gradient equals that of one large batch.
"""

import contextlib
from collections.abc import Iterator, MutableMapping, Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments

from ..backbones.batches import Batch
from ..heads.labels import IGNORED, checked_labels
from ..tasks.base import MixedRadixModel
from .arguments import option
from .wrappers import core_model


@contextlib.contextmanager
def loss_settings(model: MixedRadixModel, args: TrainingArguments, has_own_loss: bool) -> Iterator[None]:
    """Apply the arguments that shape the loss. They belong to one Trainer, so they are undone afterwards."""
    with contextlib.ExitStack() as undo:

        def override(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if args.label_smoothing_factor:
            override(model.head, "label_smoothing", args.label_smoothing_factor)
        axis_weights = option(args, "axis_weights")
        if axis_weights is not None:
            override(model.head, "axis_weights", axis_weights)
        if has_own_loss:
            override(model, "training_returns_logits", True)
        override(model, "hints_at_trainer", False)
        override(model, "has_stock_divisor", False)
        yield


class RepeatMasker:
    """Takes out of the loss the examples that Accelerate repeats to give every process a full last batch.

    Call it on each batch as that is fetched: only then does Accelerate's state say whether it is the last.
    """

    def __init__(self, trainer: Trainer, has_own_loss: bool) -> None:
        self._trainer = trainer
        self._has_own_loss = has_own_loss
        self.zero_weighted = 0
        """The number of multi-label examples that were given a weight of 0, which the divisor must leave out."""

    def __call__(self, batch: MutableMapping[str, Tensor]) -> MutableMapping[str, Tensor]:
        args = self._trainer.args
        state = self._trainer.accelerator.gradient_state
        is_padded = args.world_size > 1 and state.end_of_dataloader and state.remainder > 0
        if not is_padded or "labels" not in batch:
            return batch

        # The processes' batches, laid end to end, begin with `remainder` real examples.
        labels = batch["labels"]
        size = len(labels)
        real = min(size, max(0, state.remainder - args.process_index * size))
        positions = torch.arange(size, device=labels.device)
        model = core_model(self._trainer.model)
        if self._has_own_loss and model.are_soft(labels):  # Such a loss knows no way to skip a soft label.
            return batch
        if not model.head.plan.multi_label:
            batch["labels"] = labels.index_fill(0, positions[real:], IGNORED)
        elif not self._has_own_loss:
            # A multi-label example counts even if it has no label, so only a weight can take it out.
            is_real = positions < real
            batch["sample_weights"] = batch.get("sample_weights", 1.0) * is_real
            self.zero_weighted = size - real
        return batch


def loss_divisor(
    trainer: Trainer, batches: Sequence[Batch], stock_count: Tensor | int, zero_weighted: int, device: torch.device
) -> Tensor | int:
    """Return `num_items_in_batch` for the batches of one optimizer step. Call it on all processes.

    Args:
        stock_count: The stock Trainer's divisor: the number of entries in `labels` that are not ignored.
        zero_weighted: See `RepeatMasker`.
    """
    model = core_model(trainer.model)
    head = model.head
    if head.plan.multi_label:  # The loss is a mean over examples, however many labels each has.
        examples = sum(len(batch["labels"]) for batch in batches)
        return _sum_over_processes(trainer, torch.tensor(examples - zero_weighted, device=device))

    one_entry_per_label = len(head.plan.shape) == 1
    uses_class_weights = head.class_weights is not None and trainer.compute_loss_func is None
    if uses_class_weights or not one_entry_per_label:
        return _sum_over_processes(trainer, _total_label_weight(model, batches, device))
    # A collator may mix only some batches, so another process may have soft labels even if this one has none.
    if trainer.args.world_size == 1 and not any(model.are_soft(batch["labels"]) for batch in batches):
        return stock_count
    return cast(Tensor, count_examples(trainer, batches, device))


def count_examples(trainer: Trainer, batches: Sequence[Batch], device: torch.device) -> Tensor | int | None:
    """Return the stock Trainer's divisor, but with a soft label counted once. Call it on all processes."""
    model = core_model(trainer.model)
    with_one_entry = []
    for batch in batches:
        firsts = {name: batch[name][..., 0] for name in ("labels", "shift_labels") if model.are_soft(batch.get(name))}
        with_one_entry.append({**batch, **firsts})
    _, count = Trainer.get_batch_samples(trainer, iter(with_one_entry), len(batches), device)
    return count


def _total_label_weight(model: MixedRadixModel, batches: Sequence[Batch], device: torch.device) -> Tensor:
    """Return the number of labels that are not ignored, each id counted by its class weight."""
    total = torch.zeros((), device=device)
    for batch in batches:
        labels = model.targets(batch["labels"]).to(device)
        if model.are_soft(labels):  # As in `F.cross_entropy`, class weights leave their divisor alone.
            total += (labels[..., 0] != IGNORED).sum()
            continue
        leading_shape = labels.shape[:2] if model.is_per_position else labels.shape[:1]
        ids = checked_labels(labels, leading_shape, model.head.plan.shape)
        total += model.head.example_weights(ids).sum()
    return total


def _sum_over_processes(trainer: Trainer, count: Tensor) -> Tensor:
    """Treat a process's scalar count as the stock Trainer treats its own."""
    args = trainer.args
    if args.average_tokens_across_devices:
        count = trainer.accelerator.reduce(count, "sum")
    if args.n_gpu > 1:  # DataParallel splits every input along its first dimension.
        return count.expand(args.n_gpu, 1)
    return count
