"""One pass of a Trainer over an evaluation or test set, which keeps each example's best few labels."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..heads.labels import checked_labels
from ..models.language_checks import routes_to_experts
from .arguments import option
from .callbacks import core_model
from .metrics import as_top_k, example_sums, summarise

DENSE_LABELS = 1024
DENSE_SCORES = 2**24
"""Within both limits, `compute_metrics` and `predict` get ordinary logits."""
USUAL_POSITIONS = 256


class Evaluation:
    """Does the work of a `MixedRadixTrainer`'s `evaluation_loop` and `prediction_step`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.dense = trainer, False
        self.totals: Tensor | None = None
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
        self.dense, self.totals = dense, None
        if compute_metrics is not None and not dense:
            trainer.compute_metrics = lambda found: compute_metrics(
                EvalPrediction(as_top_k(found.predictions, labels), found.label_ids, found.inputs, found.losses)
            )
        try:
            output = stock_loop()
        finally:
            trainer.compute_metrics = compute_metrics

        metrics = output.metrics or {}
        if self.totals is not None:
            with trainer.compute_loss_context_manager():
                own = {f"{prefix}_{name}": value for name, value in summarise(core.head, self.totals, k).items()}
            # The stock loss is a mean of batch means, and counts the examples that pad the processes' last batch.
            adds_terms = trainer.has_own_loss or (core.can_generate() and routes_to_experts(core))
            exact = {} if adds_terms else {name: own[name] for name in own if name == f"{prefix}_loss"}
            self.added_metrics |= own.keys() - metrics.keys()
            metrics = own | metrics | exact
        predictions = output.predictions if dense else as_top_k(output.predictions, labels)
        return output._replace(predictions=predictions, metrics=metrics)

    def step(self, model: nn.Module, inputs: dict[str, Any], loss_only: bool) -> tuple[Any, Any, Any]:
        """Return one batch's loss, predictions and labels."""
        trainer, core, device = self.trainer, core_model(self.trainer.model), self.trainer.args.device
        inputs, k = send_to_device(inputs, device), min(option(trainer.args, "eval_top_k"), core.head.num_labels)
        labels, keeps_logits = inputs.get("labels"), self.dense and not loss_only
        if not (keeps_logits or trainer.has_own_loss):
            inputs = {**inputs, "top_k": k}
        count = Trainer.get_batch_samples(trainer, iter([inputs]), 1, device)[1] if trainer.has_own_loss else None
        with torch.no_grad(), trainer.compute_loss_context_manager():
            if labels is None:
                loss, output = None, model(**inputs)
            else:
                loss, output = trainer.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=count)
        scores, top = (output.top_log_probs, output.top_labels) if output.logits is None else output.logits.topk(k)

        if labels is not None:
            targets = inputs["shift_labels"] if "shift_labels" in inputs else core.targets(labels)
            ids = checked_labels(targets, top.shape[:-1], core.head.plan.shape)
            losses, weights = output.label_losses, core.target_weights(inputs.get("sample_weights"), ids.shape)
            losses = losses if losses is None or weights is None else losses * weights.unsqueeze(-1)
            sums = trainer.accelerator.gather_for_metrics(example_sums(core.head, ids, top, losses))
            self.totals = sums.cpu().double().sum(0) + (0 if self.totals is None else self.totals)
        loss = None if loss is None else loss.detach().mean()
        if loss_only:
            return loss, None, None
        return loss, output.logits if keeps_logits else (top, scores), labels
