"""Adapting the stock Trainer's optimizer: separate learning rates, and `RowAdamW` for large tables."""

from torch import Tensor
from torch.optim import Optimizer
from transformers import Trainer

from ..tasks.base import MixedRadixModel
from .arguments import option
from .optimizer import ParamGroup, RowAdamW, head_learning_rate, ngram_learning_rate, ngram_tables, row_tables
from .scratch import classifies_from_scratch

# Tuned on Omniglot's validation images, at 16 x 16 pixels.
SCRATCH_RATE_FACTOR = 2.5
"""A small tree's rate is this much higher from scratch, where its rows start near zero and not from class means."""

REPLACEABLE_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")
"""The values of `optim` that `RowAdamW` can stand in for."""


def adapt_optimizer(trainer: Trainer, model: MixedRadixModel, optimizer: Optimizer) -> Optimizer:
    """Give the n-grams and the head their own groups in a new stock optimizer. Return it, or a `RowAdamW` of them."""
    is_adam = "adam" in type(optimizer).__name__.lower()  # The default rates suit no other family.
    ngram_weights: set[Tensor] = {table.weight for table in ngram_tables(model)}
    groups = optimizer.param_groups
    groups[:] = _split_groups(
        groups,
        [
            (ngram_weights, _ngram_rate(trainer, is_adam)),
            (set(model.head.parameters()), _head_rate(trainer, model, is_adam)),
        ],
    )
    if not _uses_row_updates(trainer, model):
        return optimizer
    assert trainer.model is not None
    # Every group has its own rate, but a schedule with a floor scales that floor by the optimizer's default rate.
    return RowAdamW(trainer.model, groups, lr=trainer.args.learning_rate)


def _ngram_rate(trainer: Trainer, is_adam: bool) -> float | None:
    """Return the n-grams' learning rate, or None for the backbone's."""
    given = option(trainer.args, "ngram_learning_rate")
    if given is not None or not is_adam:
        return given
    return ngram_learning_rate(trainer.get_total_train_batch_size(trainer.args))


def _head_rate(trainer: Trainer, model: MixedRadixModel, is_adam: bool) -> float | None:
    """Return the head's learning rate, or None for the backbone's."""
    head = model.head
    given = option(trainer.args, "head_learning_rate")
    if given is not None or not is_adam:
        return given
    if head.adopted:  # Rows taken over from a model's output layer are part of that model, and learn at its rate.
        return None
    rate = head_learning_rate(head, trainer.get_total_train_batch_size(trainer.args))
    if not head.plan.routed and classifies_from_scratch(model):
        return SCRATCH_RATE_FACTOR * rate
    if head.plan.has_rows:  # A tree normalises its features, so its rate does not depend on the backbone's.
        return rate
    return max(rate, trainer.args.learning_rate)


def _split_groups(groups: list[ParamGroup], parts: list[tuple[set[Tensor], float | None]]) -> list[ParamGroup]:
    """Split parameter groups so that each part has its own, after those of the remaining parameters.

    Args:
        parts: Each is a set of parameters and their learning rate, or None to keep the group's.
    """
    remaining = {parameter for group in groups for parameter in group["params"]}
    for parameters, _ in parts:
        remaining -= parameters

    split = []
    for parameters, rate in [(remaining, None), *parts]:
        for group in groups:
            members = [parameter for parameter in group["params"] if parameter in parameters]
            if not members:
                continue
            new_group = {**group, "params": members}
            if rate is not None:
                new_group["lr"] = rate
            split.append(new_group)
    return split


def _uses_row_updates(trainer: Trainer, model: MixedRadixModel) -> bool:
    args = trainer.args
    is_stock_adamw = args.optim in REPLACEABLE_OPTIMIZERS and trainer.optimizer_cls_and_kwargs is None
    needs_dense_gradients = trainer.is_fsdp_enabled or args.n_gpu > 1  # The second means DataParallel.
    return option(args, "row_updates") and is_stock_adamw and not needs_dense_gradients and bool(row_tables(model))


def row_optimizer(trainer: Trainer) -> RowAdamW | None:
    """Return the Trainer's `RowAdamW` from inside Accelerate's wrappers, or None if it has another optimizer."""
    optimizer: object = trainer.optimizer
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer if isinstance(optimizer, RowAdamW) else None
