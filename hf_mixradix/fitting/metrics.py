"""Evaluation from each example's best few labels, in memory that does not grow with examples x labels."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..heads.head import MixedRadixClassificationHead
from ..heads.labels import IGNORED


def example_sums(head: MixedRadixClassificationHead, labels: Tensor, top: Tensor, losses: Tensor | None) -> Tensor:
    """Return `[examples, columns]` sums over each example's positions, for `summarise`.

    Args:
        labels: `[examples, ...]` ids.
        top: `[examples, ..., k]` predicted ids.
        losses: `[examples, ..., axes]`.
    """
    hits, same = top == labels.unsqueeze(-1), head.digits(top[..., 0]) == head.digits(labels)
    if head.plan.has_rows:  # A tree's digit means nothing apart from its prefix.
        same = same.flip(-1).cummin(-1).values.flip(-1)
    weights = head.example_weights(labels).unsqueeze(-1)
    losses = torch.full_like(same, torch.nan, dtype=torch.float32) if losses is None else losses * weights
    columns = torch.cat(
        [torch.ones_like(weights), weights, hits[..., :1], hits.any(-1, keepdim=True), same, losses], -1
    )
    columns = columns.masked_fill((labels == IGNORED).unsqueeze(-1), 0)
    return columns.reshape(len(labels), -1, columns.shape[-1]).sum(1)


def summarise(head: MixedRadixClassificationHead, totals: Tensor, k: int) -> dict[str, float]:
    """Return the metrics, from the sum of `example_sums` over all examples."""
    axes = len(head.radices)
    (count, weight, top_1, top_k), same, losses = (part.tolist() for part in totals.split([4, axes, axes]))
    if not count:
        return {}
    metrics = {"accuracy": top_1 / count, f"top{k}_accuracy": top_k / count}
    metrics |= {f"axis_{axis}_accuracy": hits / count for axis, hits in enumerate(same)}
    if weight and not np.isnan(losses).all():
        axis_weights = np.ones(axes) if head.axis_weights is None else head.axis_weights.numpy(force=True)
        metrics["loss"] = float(axis_weights @ losses) / weight
        metrics |= {f"axis_{axis}_loss": loss / weight for axis, loss in enumerate(losses)}
    return metrics


class TopKPredictions:
    """Stands in for `[examples, ..., labels]` logits that were never built. `argmax(-1)` works as on those.

    Attributes:
        top_labels: `[examples, ..., k]`, best first.
        top_log_probs: Their log-probabilities.
    """

    def __init__(self, top_labels: NDArray[Any], top_log_probs: NDArray[Any], num_labels: int) -> None:
        self.top_labels, self.top_log_probs = top_labels, top_log_probs
        self.shape = (*top_labels.shape[:-1], num_labels)
        self.ndim = len(self.shape)

    def argmax(self, axis: int | None = None, out: None = None, keepdims: bool = False) -> NDArray[Any]:
        if axis not in (-1, self.ndim - 1) or out is not None:
            self._refuse()
        return self.top_labels[..., :1] if keepdims else self.top_labels[..., 0]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "TopKPredictions":
        parts = index if isinstance(index, tuple) else (index,)
        used = sum(part.ndim if getattr(part, "dtype", None) == np.dtype(bool) else 1 for part in parts)
        if any(part is Ellipsis or part is None for part in parts) or used >= self.ndim:
            self._refuse()
        return TopKPredictions(self.top_labels[index], self.top_log_probs[index], self.shape[-1])

    def __iter__(self) -> Iterator["TopKPredictions"]:
        return (self[index] for index in range(len(self)))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"these predictions hold each example's best {self.top_labels.shape[-1]} labels, not all {self.shape[-1]} "
            "scores. Use argmax(-1), .top_labels and .top_log_probs (eval_top_k sets how many), or reduce each "
            "batch's full logits with preprocess_logits_for_metrics"
        )

    __array__ = __neg__ = __sub__ = __gt__ = __lt__ = argsort = max = reshape = _refuse


def as_top_k(found: Any, num_labels: int) -> Any:
    """Wrap the Trainer's gathered `(labels, log_probs)`, which may be None or a list with a pair for each batch."""
    if isinstance(found, list):
        return [as_top_k(batch, num_labels) for batch in found]
    return found and TopKPredictions(found[0], found[1], num_labels)
