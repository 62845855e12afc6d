"""The Trainer's pass over an evaluation or test set, which keeps only each example's top-k labels."""

from collections.abc import Callable, Sized
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..backbones.batches import Batch
from ..fitting.metrics import LARGEST_SET, Rankings, accuracy_counts, accuracy_metrics, matching_axes
from ..heads.head import MixedRadixClassificationHead
from ..heads.label_sets import joined_labels
from ..heads.labels import IGNORED, checked_labels
from ..heads.scorer import TopK
from ..tasks.base import MixedRadixModel
from ..tasks.language_checks import routes_to_experts
from .arguments import option
from .loss import count_examples
from .predictions import as_top_k
from .wrappers import core_model

# Chosen by hand. Within both limits, `compute_metrics` and `predict` get ordinary logits.
DENSE_LABELS = 1024
DENSE_SCORES = 2**24
ASSUMED_POSITIONS = 256
"""The length of a sequence, when estimating the scores of a model that labels each position."""

Predictions = Tensor | tuple[Tensor, Tensor]
"""Logits, or the top-k labels and their log-probabilities."""


class _MultiLabelBatch(NamedTuple):
    top: Tensor
    log_probs: Tensor
    labels: Tensor
    losses: Tensor
    """`[n]` weighted losses; NaN if the model gave none."""


class Evaluation:
    """Does the work of a `MixedRadixTrainer`'s `evaluation_loop` and `prediction_step`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.added_metrics: set[str] = set()
        """The names that the stock Trainer would not have reported."""
        self._keeps_logits = False
        self._totals: Tensor | None = None
        """For a single-label model, the running sum of `_example_sums`."""
        self._batches: list[_MultiLabelBatch] = []

    @property
    def _model(self) -> MixedRadixModel:
        return core_model(cast(nn.Module, self.trainer.model))

    @property
    def _head(self) -> MixedRadixClassificationHead:
        return self._model.head

    @property
    def _top_k(self) -> int:
        return min(option(self.trainer.args, "eval_top_k"), self._head.num_labels)

    @property
    def _excludes_seen(self) -> bool:
        return option(self.trainer.args, "eval_exclude_seen")

    @property
    def _has_own_loss(self) -> bool:
        return self.trainer.has_own_loss  # type: ignore[attr-defined]  # MixedRadixTrainer imports this module.

    def run(self, stock_loop: Callable[[], EvalLoopOutput], dataset: object, prefix: str) -> EvalLoopOutput:
        """Run the stock loop, and add the metrics that its steps collected."""
        if self._excludes_seen and (self._needs_logits() or self._has_own_loss or not self._model.can_generate()):
            raise ValueError(
                "eval_exclude_seen is for a language model, without a custom loss, batch_eval_metrics or "
                "preprocess_logits_for_metrics, which take every logit"
            )
        self._keeps_logits = self._needs_logits() or (self._logits_are_small(dataset) and not self._excludes_seen)
        self._totals = None
        self._batches = []
        output = stock_loop() if self._keeps_logits else self._run_on_top_k(stock_loop)
        return output._replace(metrics=self._with_own_metrics(output.metrics or {}, prefix))

    def _needs_logits(self) -> bool:
        """These options hand each batch's logits to a function of the user's, which reduces them."""
        return self.trainer.args.batch_eval_metrics or self.trainer.preprocess_logits_for_metrics is not None

    def _logits_are_small(self, dataset: object) -> bool:
        if not isinstance(dataset, Sized):
            return False
        positions = ASSUMED_POSITIONS if self._model.is_per_position else 1
        num_labels = self._head.num_labels
        return num_labels <= DENSE_LABELS and len(dataset) * positions * num_labels <= DENSE_SCORES

    def _run_on_top_k(self, stock_loop: Callable[[], EvalLoopOutput]) -> EvalLoopOutput:
        """Run the loop so that `compute_metrics` and the caller get `TopKPredictions` in place of logits."""

        def like_logits(gathered: Any) -> np.ndarray:
            return cast(np.ndarray, as_top_k(gathered, self._head.num_labels))

        compute_metrics = self.trainer.compute_metrics
        if compute_metrics is not None:
            self.trainer.compute_metrics = lambda found: compute_metrics(
                EvalPrediction(like_logits(found.predictions), found.label_ids, found.inputs, found.losses)
            )
        try:
            output = stock_loop()
        finally:
            self.trainer.compute_metrics = compute_metrics
        return output._replace(predictions=like_logits(output.predictions))

    def _with_own_metrics(self, stock: dict[str, float], prefix: str) -> dict[str, float]:
        with self.trainer.compute_loss_context_manager():
            own = {f"{prefix}_{name}": value for name, value in self._own_metrics().items()}
        self.added_metrics |= own.keys() - stock.keys()
        metrics = own | stock

        # The stock loss is a mean of batch means, and counts the examples that pad the processes' last batch. The
        # exact one replaces it, unless the loss has terms that the head knows nothing of.
        model = self._model
        has_other_terms = self._has_own_loss or (model.can_generate() and routes_to_experts(model))
        loss_name = f"{prefix}_loss"
        if loss_name in own and not has_other_terms:
            metrics[loss_name] = own[loss_name]
        return metrics

    def _own_metrics(self) -> dict[str, float]:
        if self._totals is not None:
            return _single_label_metrics(self._head, self._totals, self._top_k, self._excludes_seen)
        if not self._batches:
            return {}
        whole = _MultiLabelBatch(*(joined_labels(parts) for parts in zip(*self._batches, strict=True)))
        self._batches = []
        return _multi_label_metrics(self._head, whole, self._top_k)

    def step(
        self, model: nn.Module, inputs: dict[str, Any], loss_only: bool
    ) -> tuple[Tensor | None, Predictions | None, Tensor | None]:
        """Return one batch's loss, predictions and labels, and collect what the metrics need."""
        inputs = send_to_device(inputs, self.trainer.args.device)
        labels = inputs.get("labels")  # Now, since a loss of the user's may pop them.
        multi_label = self._head.plan.multi_label
        returns_logits = self._keeps_logits and not loss_only
        k = self._top_k
        ranked = k
        if multi_label and labels is not None:  # F1 needs all of an example's chosen labels.
            ranked = min(max(k, LARGEST_SET), self._head.num_labels)
        if not returns_logits and not self._has_own_loss:
            inputs = {**inputs, "top_k": ranked}
        if self._excludes_seen:
            inputs["exclude_seen"] = True

        loss, output = self._run_model(model, inputs)
        if output.logits is None:
            best = TopK(output.top_log_probs, output.top_labels)
        else:
            scores, top = output.logits.topk(ranked)
            best = TopK(F.logsigmoid(scores) if multi_label else scores, top)

        if labels is not None:
            collect = self._collect_multi_label if multi_label else self._collect_single_label
            collect(inputs, labels, best, output.label_losses)
        if loss_only:
            return loss, None, None
        if returns_logits:
            return loss, output.logits, labels
        return loss, (best.labels[..., :k], best.log_probs[..., :k]), labels

    def _run_model(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor | None, Any]:
        """Return the batch's mean loss, if it has labels, and the output of whichever task's model this is."""
        trainer = self.trainer
        count = self._items_in_batch(inputs)
        with torch.no_grad(), trainer.compute_loss_context_manager():
            if inputs.get("labels") is None:
                return None, model(**inputs)
            loss, output = trainer.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=count)
        return loss.detach().mean(), output

    def _items_in_batch(self, inputs: Batch) -> Tensor | int | None:
        """Return the count that a user's own loss divides by."""
        if not self._has_own_loss or inputs.get("labels") is None:
            return None
        if self._head.plan.multi_label:
            return len(inputs["labels"])
        return count_examples(self.trainer, [inputs], self.trainer.args.device)

    def _collect_single_label(self, inputs: Batch, labels: Tensor, best: TopK, losses: Tensor | None) -> None:
        model = self._model
        targets = inputs["shift_labels"] if "shift_labels" in inputs else model.targets(labels)
        labels = checked_labels(targets, best.labels.shape[:-1], model.head.plan.shape)
        sample_weights = model.target_weights(inputs.get("sample_weights"), labels.shape)
        if losses is not None and sample_weights is not None:
            losses = losses * sample_weights.unsqueeze(-1)
        weights = model.head.example_weights(labels)
        if model.are_soft(targets):  # Its loss has the mean of its labels' class weights, and it counts once.
            if losses is not None and model.head.class_weights is not None:
                mean_weights = (targets * model.head.class_weights.to(targets.device)).sum(-1, keepdim=True)
                losses = losses * mean_weights
            weights = (labels != IGNORED).float()
        sums = _example_sums(model.head, labels, weights, best.labels, losses)
        sums = self.trainer.accelerator.gather_for_metrics(sums)
        total = sums.cpu().double().sum(0)
        self._totals = total if self._totals is None else self._totals + total

    def _collect_multi_label(self, inputs: Batch, labels: Tensor, best: TopK, losses: Tensor | None) -> None:
        model = self._model
        accelerator = self.trainer.accelerator
        labels = model.checked_labels(labels, best.labels.shape[:1])
        labels = accelerator.pad_across_processes(labels, 1, IGNORED)
        if losses is None:
            losses = torch.full_like(best.log_probs[:, :1], torch.nan)
        if model.head.axis_weights is not None:
            losses = losses * model.head.axis_weights.to(losses)
        losses = losses.sum(1) * inputs.get("sample_weights", 1)
        gathered = accelerator.gather_for_metrics((best.labels, best.log_probs, labels, losses))
        self._batches.append(_MultiLabelBatch(*(part.cpu() for part in gathered)))


def _example_sums(
    head: MixedRadixClassificationHead, labels: Tensor, weights: Tensor, top: Tensor, losses: Tensor | None
) -> Tensor:
    """Return `[examples, columns]` sums over each example's labelled positions.

    The columns are the weight in the loss, each axis's weighted loss, the discounted gain, and then those of
    `accuracy_counts`. Examples stay apart so that those which pad the processes' last batch can be dropped.

    Args:
        labels, weights: `[examples, ...]` ids, and their weights in the loss.
        top: `[examples, ..., k]` predicted ids.
        losses: `[examples, ..., axes]`.
    """
    axis_hits = matching_axes(head, top[..., 0], labels)
    hits = top == labels.unsqueeze(-1)
    counts = accuracy_counts(hits, axis_hits)
    discounts = torch.arange(2, 2 + top.shape[-1], device=top.device).log2()
    gains = (hits / discounts).sum(-1, keepdim=True)
    weights = weights.unsqueeze(-1)
    if losses is None:
        losses = torch.full_like(axis_hits, torch.nan, dtype=torch.float32)
    columns = torch.cat([weights, losses * weights, gains, counts], -1)
    columns = columns.masked_fill((labels == IGNORED).unsqueeze(-1), 0)
    return columns.reshape(len(labels), -1, columns.shape[-1]).sum(1)


def _single_label_metrics(
    head: MixedRadixClassificationHead, totals: Tensor, k: int, recommends: bool
) -> dict[str, float]:
    """Return the accuracies, the losses and a recommender's metrics, from the sum of `_example_sums`."""
    axes = len(head.radices)
    weight = float(totals[0])
    losses = totals[1 : 1 + axes]
    gain = float(totals[1 + axes])
    counts = totals[2 + axes :]
    metrics = accuracy_metrics(counts, k)
    if recommends and metrics:
        metrics[f"recall_at_{k}"] = metrics[f"top{k}_accuracy"]
        metrics[f"ndcg_at_{k}"] = gain / float(counts[0])
    if weight and not losses.isnan().all():
        weighted = losses if head.axis_weights is None else losses * head.axis_weights.cpu()
        metrics["loss"] = float(weighted.sum()) / weight
        metrics |= {f"axis_{axis}_loss": loss / weight for axis, loss in enumerate(losses.tolist())}
    return metrics


def _multi_label_metrics(head: MixedRadixClassificationHead, whole: _MultiLabelBatch, k: int) -> dict[str, float]:
    scores = whole.log_probs.double().exp()
    label_counts = head.label_counts.cpu()
    rankings = Rankings(whole.top, scores, whole.labels, head.num_labels, multi_label=True, label_counts=label_counts)
    metrics = rankings.classification_metrics(k)
    if not whole.losses.isnan().all():
        metrics["loss"] = float(whole.losses.double().mean())
    return metrics
