"""The parts of `MixedRadixTrainer` that only follow its events."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from ..backbones.batches import row_count
from ..tasks.base import MixedRadixModel

SPEED_METRICS = ("runtime", "_per_second", "preparation_time")


def core_model(model: nn.Module) -> MixedRadixModel:
    """Return the mixed-radix model inside any wrappers."""
    found = next((module for module in model.modules() if isinstance(module, MixedRadixModel)), None)
    if found is None:
        raise ValueError(
            f"MixedRadixTrainer needs a mixed-radix model, but got a {type(model).__name__}; "
            "load it with a MixedRadixFor... class, or use the stock Trainer"
        )
    return found


class EpochOrder(TrainerCallback):
    """Seeds a sampler's `generator` from the epoch's number, so that a resumed epoch has the order that it had."""

    def __init__(self) -> None:
        self.generator = torch.Generator()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        seed = args.seed if args.data_seed is None else args.data_seed
        self.generator.manual_seed(seed + int(state.epoch or 0))


class Records(TrainerCallback):
    """Sums each axis's loss over the `steps` since the last log, and gives the model what its card shows."""

    axis_losses: Tensor | int = 0
    steps = 0
    is_training = False

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}
        """Those since the last step. Tying them to the weights reads those, so training does it only to save."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.axis_losses = self.steps = 0
        self.is_training = True
        self.metrics = {}
        core_model(kwargs["model"]).drop_calibration()
        rates = (group.get("initial_lr", group["lr"]) for group in kwargs["optimizer"].param_groups)
        rows = row_count(kwargs["train_dataloader"])
        core_model(kwargs["model"]).trained_with = {
            "training rows": rows or "a stream",
            "steps": state.max_steps,
            "batch size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            "learning rates": ", ".join(dict.fromkeys(f"{float(rate):.2g}" for rate in rates)),
            "seed": args.seed,
        }

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.steps += 1
        self.metrics = {}  # They were measured on other weights.

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            self.axis_losses = self.steps = 0
        metrics = _results(kwargs["logs"])
        if self.is_training:
            self.metrics |= metrics
        elif metrics:
            model = core_model(kwargs["model"])
            model.record_metrics({**model.fitted.metrics, **metrics})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            best = (entry for entry in state.log_history if entry["step"] == state.best_global_step)
            self.metrics = _results({name: entry[name] for entry in best for name in entry})
        core_model(kwargs["model"]).record_metrics(self.metrics)


def _results(logs: dict[str, Any]) -> dict[str, float]:
    names = (name for name in logs if name.startswith("eval_") and not name.endswith(SPEED_METRICS))
    return {name.removeprefix("eval_"): logs[name] for name in names if isinstance(logs[name], int | float)}
