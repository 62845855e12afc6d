"""The Trainer's evaluation, on the top-k path."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..heads.labels import checked_labels
from ..models.base import MixedRadixModel
from .arguments import option
from .metrics import TopKPredictions, example_sums, summarise

DENSE_LABELS = 1024
DENSE_SCORES = 2**24
"""Within both limits, `compute_metrics` and `predict` get ordinary logits."""
USUAL_POSITIONS = 256


def core_model(model: nn.Module) -> MixedRadixModel:
    """Return the mixed-radix model inside any wrappers."""
    found = next((module for module in model.modules() if isinstance(module, MixedRadixModel)), None)
    if found is None:
        raise ValueError(
            f"MixedRadixTrainer needs a mixed-radix model, but got a {type(model).__name__}; "
            "load it with a MixedRadixFor... class, or use the stock Trainer"
        )
    return found


class TopKEvaluation(Trainer):
    """Reports top-1, top-k and per-axis accuracy from running sums, and keeps `k` labels an example."""

    _totals: Tensor | None = None
    _dense_predictions = False

    @property
    def core(self) -> MixedRadixModel:
        return core_model(self.model)  # type: ignore[arg-type]

    @property
    def _top_k(self) -> int:
        return int(min(option(self.args, "eval_top_k"), self.core.head.num_labels))

    @property
    def has_own_loss(self) -> bool:
        """Whether the user computes the loss, which may need every logit."""
        return self.compute_loss_func is not None or not type(self).compute_loss.__module__.startswith("hf_mixradix.")

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        core, compute_metrics = self.core, self.compute_metrics
        labels, dataset = core.head.num_labels, getattr(dataloader, "dataset", None)
        rows = len(dataset) if dataset is not None and hasattr(dataset, "__len__") else DENSE_SCORES
        small = labels <= DENSE_LABELS and rows * labels * USUAL_POSITIONS**core.is_per_position <= DENSE_SCORES
        self._dense_predictions = (
            small or self.args.batch_eval_metrics or self.preprocess_logits_for_metrics is not None
        )
        self._totals = None
        if compute_metrics is not None and not self._dense_predictions:
            self.compute_metrics = functools.partial(self._compute_metrics, compute_metrics)
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.compute_metrics = compute_metrics

        prefix, metrics = kwargs.get("metric_key_prefix", "eval"), output.metrics or {}
        if self._totals is not None:
            own = {f"{prefix}_{name}": value for name, value in summarise(core.head, self._totals, self._top_k).items()}
            # The stock loss is a mean of batch means, and counts the examples that pad the processes' last batch.
            metrics = own | metrics | ({} if self.has_own_loss else {k: own[k] for k in own if k == f"{prefix}_loss"})
        predictions = output.predictions if self._dense_predictions else self._as_top_k(output.predictions)
        return output._replace(predictions=predictions, metrics=metrics)

    def _as_top_k(self, predictions: Any) -> Any:
        if isinstance(predictions, list):
            return [self._as_top_k(batch) for batch in predictions]
        return (
            None if predictions is None else TopKPredictions(predictions[0], predictions[1], self.core.head.num_labels)
        )

    def _compute_metrics(self, compute_metrics: Callable[..., Any], prediction: EvalPrediction) -> Any:
        predictions = self._as_top_k(prediction.predictions)
        return compute_metrics(EvalPrediction(predictions, prediction.label_ids, prediction.inputs, prediction.losses))

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        core, inputs = self.core, self._prepare_inputs(inputs)
        labels, keeps_logits = inputs.get("labels"), self._dense_predictions and not prediction_loss_only
        if not (keeps_logits or self.has_own_loss):
            inputs = {**inputs, "top_k": self._top_k}
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, output = (None, model(**inputs)) if labels is None else self.compute_loss(model, inputs, True)
        scores, top = (
            (output.top_log_probs, output.top_labels) if output.logits is None else output.logits.topk(self._top_k)
        )

        if labels is not None:
            ids = checked_labels(core.targets(labels), top.shape[:-1], core.head.plan.shape)
            sums = self.accelerator.gather_for_metrics(example_sums(core.head, ids, top, output.label_losses))
            self._totals = sums.cpu().double().sum(0) + (0 if self._totals is None else self._totals)
        loss = None if loss is None else loss.detach().mean()
        if prediction_loss_only:
            return loss, None, None
        return loss, output.logits if keeps_logits else (top, scores), labels
