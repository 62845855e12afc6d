"""One pass of a Trainer over an evaluation or test set, which keeps each example's best few labels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..fitting.metrics import as_top_k, example_sums, summarise
from ..fitting.set_metrics import LARGEST_SET, set_metrics
from ..heads.head import MixedRadixClassificationHead
from ..heads.label_sets import joined_labels
from ..heads.labels import IGNORED, checked_labels
from ..tasks.language_checks import routes_to_experts
from .arguments import option
from .callbacks import core_model

DENSE_LABELS = 1024
DENSE_SCORES = 2**24
"""Within both limits, `compute_metrics` and `predict` get ordinary logits."""
USUAL_POSITIONS = 256


class Evaluation:
    """Does the work of a `MixedRadixTrainer`'s `evaluation_loop` and `prediction_step`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.dense = trainer, False
        self.totals: Tensor | None = None
        self.sets: list[tuple[Tensor, ...]] = []
        """For a multi-label model, each batch's arguments of `set_metrics` and its losses."""
        self.added_metrics: set[str] = set()
        """The names that the stock Trainer would not have reported."""

    def run(self, stock_loop: Callable[[], EvalLoopOutput], dataset: Any, prefix: str) -> EvalLoopOutput:
        """Run the stock loop, and add the metrics that its steps summed."""
        trainer, core = self.trainer, core_model(self.trainer.model)
        labels, compute_metrics = core.head.num_labels, trainer.compute_metrics
        k = min(option(trainer.args, "eval_top_k"), labels)
        rows = len(dataset) if dataset is not None and hasattr(dataset, "__len__") else DENSE_SCORES
        small = labels <= DENSE_LABELS and rows * labels * USUAL_POSITIONS**core.is_per_position <= DENSE_SCORES
        dense = small or trainer.args.batch_eval_metrics or trainer.preprocess_logits_for_metrics is not None
        self.dense, self.totals, self.sets = dense, None, []
        if compute_metrics is not None and not dense:
            trainer.compute_metrics = lambda found: compute_metrics(
                EvalPrediction(as_top_k(found.predictions, labels), found.label_ids, found.inputs, found.losses)
            )
        try:
            output = stock_loop()
        finally:
            trainer.compute_metrics = compute_metrics

        metrics = output.metrics or {}
        if self.totals is not None or self.sets:
            with trainer.compute_loss_context_manager():
                own = {f"{prefix}_{name}": value for name, value in self._summary(core.head, k).items()}
            # The stock loss is a mean of batch means, and counts the examples that pad the processes' last batch.
            adds_terms = trainer.has_own_loss or (core.can_generate() and routes_to_experts(core))
            exact = {} if adds_terms else {name: own[name] for name in own if name == f"{prefix}_loss"}
            self.added_metrics |= own.keys() - metrics.keys()
            metrics = own | metrics | exact
        predictions = output.predictions if dense else as_top_k(output.predictions, labels)
        return output._replace(predictions=predictions, metrics=metrics)

    def _summary(self, head: MixedRadixClassificationHead, k: int) -> dict[str, float]:
        if self.totals is not None:
            return summarise(head, self.totals, k)
        top, log_probs, labels, losses = map(joined_labels, zip(*self.sets, strict=True))
        metrics, self.sets = set_metrics(top, log_probs, labels, k, head.label_counts.cpu()), []
        return metrics if losses.isnan().all() else metrics | {"loss": float(losses.double().mean())}

    def step(self, model: nn.Module, inputs: dict[str, Any], loss_only: bool) -> tuple[Any, Any, Any]:
        """Return one batch's loss, predictions and labels."""
        trainer, core, device = self.trainer, core_model(self.trainer.model), self.trainer.args.device
        inputs, k = send_to_device(inputs, device), min(option(trainer.args, "eval_top_k"), core.head.num_labels)
        labels, keeps_logits = inputs.get("labels"), self.dense and not loss_only
        multi_label = core.head.plan.multi_label
        most = min(max(k, LARGEST_SET), core.head.num_labels) if multi_label and labels is not None else k
        if not (keeps_logits or trainer.has_own_loss):
            inputs = {**inputs, "top_k": most}
        count = None
        if trainer.has_own_loss and labels is not None:
            count = len(labels) if multi_label else Trainer.get_batch_samples(trainer, iter([inputs]), 1, device)[1]
        with torch.no_grad(), trainer.compute_loss_context_manager():
            if labels is None:
                loss, output = None, model(**inputs)
            else:
                loss, output = trainer.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=count)
        scores, top = (output.top_log_probs, output.top_labels) if output.logits is None else output.logits.topk(most)
        scores = F.logsigmoid(scores) if multi_label and output.logits is not None else scores

        if multi_label and labels is not None:
            self._keep_sets(top, scores, core.checked_labels(labels, top.shape[:1]), output, inputs)
        elif labels is not None:
            targets = inputs["shift_labels"] if "shift_labels" in inputs else core.targets(labels)
            ids = checked_labels(targets, top.shape[:-1], core.head.plan.shape)
            losses, weights = output.label_losses, core.target_weights(inputs.get("sample_weights"), ids.shape)
            losses = losses if losses is None or weights is None else losses * weights.unsqueeze(-1)
            sums = trainer.accelerator.gather_for_metrics(example_sums(core.head, ids, top, losses))
            self.totals = sums.cpu().double().sum(0) + (0 if self.totals is None else self.totals)
        loss = None if loss is None else loss.detach().mean()
        if loss_only:
            return loss, None, None
        return loss, output.logits if keeps_logits else (top[..., :k], scores[..., :k]), labels

    def _keep_sets(self, top: Tensor, log_probs: Tensor, labels: Tensor, output: Any, inputs: dict[str, Any]) -> None:
        accelerator, weights = self.trainer.accelerator, core_model(self.trainer.model).head.axis_weights
        losses = log_probs[:, :1] * torch.nan if output.label_losses is None else output.label_losses
        losses = (losses if weights is None else losses * weights.to(losses)).sum(1) * inputs.get("sample_weights", 1)
        labels = accelerator.pad_across_processes(labels, 1, IGNORED)
        self.sets.append(tuple(part.cpu() for part in accelerator.gather_for_metrics((top, log_probs, labels, losses))))
