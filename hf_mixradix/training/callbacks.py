"""The callbacks that keep a run's statistics: each axis's loss for the log, and what the model card shows."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..backbones.batches import row_count
from .wrappers import core_model

SPEED_METRICS = ("runtime", "_per_second", "preparation_time")
"""The endings of the stock metrics that measure time, and say nothing of the model's quality."""


class AxisLosses(TrainerCallback):
    """Sums each axis's training loss over the steps since the loss was last logged."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None
        self._steps = 0

    def add(self, losses: Tensor) -> None:
        """Add one batch's `[axes]` losses."""
        self._sums = losses if self._sums is None else self._sums + losses

    def means(self, trainer: Trainer) -> dict[str, float]:
        """Return the entries for the log, which add up to its `loss`. Call it on all processes."""
        if self._sums is None:
            return {}
        # If the loss's divisor counts all processes' labels, each process holds only its share of the mean.
        reduction = "sum" if trainer.args.average_tokens_across_devices else "mean"
        sums = trainer.accelerator.reduce(self._sums, reduction)
        steps = max(1, self._steps)
        return {f"axis_{axis}_loss": total / steps for axis, total in enumerate(sums.tolist())}

    def _reset(self) -> None:
        self._sums = None
        self._steps = 0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._reset()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._steps += 1

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            self._reset()


class CardRecorder(TrainerCallback):
    """Gives the model what its card shows: the run's hyperparameters, and the metrics of its current weights.

    Recording metrics in the model fingerprints its weights, which reads them all. So during training the metrics
    wait here, until the model is saved or training ends.
    """

    def __init__(self) -> None:
        self.is_training = False
        self.metrics: dict[str, float] = {}
        """The evaluation metrics that were logged since the last step."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.is_training = True
        self.metrics = {}
        model = core_model(kwargs["model"])
        model.drop_calibration()
        model.trained_with = {
            "training rows": row_count(kwargs["train_dataloader"]) or "a stream",
            "steps": state.max_steps,
            "batch size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            "learning rates": _distinct_learning_rates(kwargs["optimizer"]),
            "seed": args.seed,
        }

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.metrics = {}  # They were measured on other weights.

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        metrics = _evaluation_metrics(kwargs["logs"])
        if self.is_training:
            self.metrics |= metrics
        elif metrics:
            model = core_model(kwargs["model"])
            model.record_metrics({**model.fitted.metrics, **metrics})

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self.metrics = _metrics_of_best_step(state)
        core_model(kwargs["model"]).record_metrics(self.metrics)


def _distinct_learning_rates(optimizer: Optimizer) -> str:
    """List the groups' rates as they were before the scheduler scaled them."""
    rates = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
    return ", ".join(dict.fromkeys(f"{rate:.2g}" for rate in rates))


def _metrics_of_best_step(state: TrainerState) -> dict[str, float]:
    logs: dict[str, float] = {}
    for entry in state.log_history:
        if entry["step"] == state.best_global_step:
            logs |= entry
    return _evaluation_metrics(logs)


def _evaluation_metrics(logs: Mapping[str, object]) -> dict[str, float]:
    """Return a log entry's measures of quality, without their `eval_` prefix."""
    metrics: dict[str, float] = {}
    for name, value in logs.items():
        measures_quality = name.startswith("eval_") and not name.endswith(SPEED_METRICS)
        if measures_quality and isinstance(value, int | float):
            metrics[name.removeprefix("eval_")] = value
    return metrics
