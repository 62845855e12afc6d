"""A head's loss, whatever its kind: ignored labels, weights, smoothing and the reduction."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .label_sets import checked_sets
from .labels import IGNORED, checked_labels, counted_rows, neighbours
from .scorer import Scorer, Targets
from .torch_utils import without_autocast
from .tree.objective import text_loss
from .tree.tree import Tree

REDUCTIONS = ("mean", "sum", "none")


@dataclass
class Loss:
    """The loss's settings, none of which is saved with the weights."""

    smoothing: float = 0.0
    class_weights: Tensor | None = None
    axis_weights: Tensor | None = None

    def __call__(
        self, scorer: Scorer, features: Tensor, shape: torch.Size, labels: Any, reduction: str, **optional: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a `HeadOutput`'s three losses, for `[n, hidden]` features whose examples had this `shape`.

        Args:
            **optional: The last three arguments of `_reduced`, each of which may be None.
        """
        device = features.device
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction is {reduction!r}, but must be one of {', '.join(map(repr, REDUCTIONS))}")
        # A host's labels are checked before they move.
        if scorer.plan.multi_label:
            if self.smoothing:
                raise ValueError(f"label smoothing is {self.smoothing}, but must be 0 for a multi-label head")
            labels = checked_sets(labels, shape, scorer.plan.num_labels)
        else:
            labels = checked_labels(labels, shape, scorer.plan.shape)
        given = {name: _on_device(value, device) for name, value in optional.items() if value is not None}
        if (weights := given.get("sample_weights")) is not None and weights.shape != shape:
            raise ValueError(
                f"sample_weights has shape {tuple(weights.shape)}, but needs one weight for each label: {tuple(shape)}"
            )
        self.class_weights, self.axis_weights = (
            None if each is None else each.to(device) for each in (self.class_weights, self.axis_weights)
        )
        with without_autocast(features):
            return self._reduced(scorer, features, _on_device(labels, device), reduction, **given)

    def of_texts(
        self, tree: Tree, features: Tensor, labels: Tensor, texts: tuple[Tensor, Tensor], factors: Any, total: Any
    ) -> Tensor:
        """Return the mean loss of matching examples with their labels' texts. The arguments are `head.forward`'s."""
        labels = labels.to(features.device).reshape(len(features), -1)
        weights = self.example_weights(labels)
        if total is None:
            total = len(labels) if tree.plan.multi_label else weights.sum()
        weights = weights if factors is None else weights * _on_device(factors, features.device).reshape(-1, 1)
        with without_autocast(features):
            loss = text_loss(tree.queries(features), labels, weights, texts[0], tree.queries(texts[1]))
        return loss / _nonzero(_on_device(total, features.device).reshape(()))

    def example_weights(self, labels: Tensor) -> Tensor:
        """Return the weight of each label id in the loss: 0 where it is ignored."""
        weights = (labels != IGNORED).float()
        if self.class_weights is None:
            return weights
        self.class_weights = self.class_weights.to(labels.device)
        return weights * self.class_weights[labels.clamp_min(0)]

    def _reduced(
        self,
        scorer: Scorer,
        features: Tensor,
        labels: Tensor,
        reduction: str,
        sample_weights: Tensor | None = None,
        log_probs: Tensor | None = None,
        total: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if scorer.plan.multi_label:  # Every example counts once, even one that has no label.
            shape, labels = (*labels.shape[:-1], len(scorer.plan.radices)), labels.reshape(-1, labels.shape[-1])
            weights, targets = (
                features.new_ones(len(labels)).float(),
                Targets(labels, self.example_weights(labels), 0, None),
            )
            losses = scorer.losses(features, targets, None).flip(1)
        else:
            shape = (*labels.shape, len(scorer.plan.radices))
            labels = labels.flatten()
            weights = self.example_weights(labels)
            known = None if log_probs is None else log_probs.view(-1, log_probs.shape[-1])
            targets = Targets(labels, weights, self.smoothing, self.class_weights)
            losses = self._of_counted(scorer, features, targets, known)
        each = losses.detach() if self.class_weights is None else losses.detach() / _nonzero(weights)[:, None]
        if sample_weights is not None:
            losses = losses * sample_weights.to(losses).reshape(-1, 1)
        axes = losses.view(shape) if reduction == "none" else losses.sum(0)
        if reduction == "mean":
            axes = axes / _nonzero(weights.sum() if total is None else total.reshape(()))
        return (axes if self.axis_weights is None else axes * self.axis_weights).sum(-1), axes, each.view(shape)

    def _of_counted(self, scorer: Scorer, features: Tensor, targets: Targets, known: Tensor | None) -> Tensor:
        """Return the `[n, axes]` weighted losses, which are 0 where a label is ignored."""
        labels, weights, rows = targets.labels, targets.weights, counted_rows(targets.labels)
        if rows is None and len(labels):
            ignored, own = (labels == IGNORED).unsqueeze(1), targets._replace(labels=labels.clamp_min(0))
            return _smoothed(scorer, features.masked_fill(ignored, 0), own, known).masked_fill(ignored, 0)
        losses = features.new_zeros(len(labels), len(scorer.plan.radices), dtype=torch.float32)
        if rows is None or not len(rows):
            # One example of weight zero gives every parameter its zero gradient.
            nothing = Targets(labels.new_zeros(1), weights.new_zeros(1), 0.0, None)
            return losses + _smoothed(scorer, features[:0].sum(0, keepdim=True), nothing, None)
        own = targets._replace(labels=labels[rows], weights=weights[rows])
        losses[rows] = _smoothed(scorer, features[rows], own, None if known is None else known[rows])
        return losses


def checked_weights(name: str, weights: Any, count: int, each: str) -> Tensor | None:
    if weights is None:
        return None
    tensor = torch.as_tensor(weights, dtype=torch.float32, device="cpu").detach()
    if tensor.shape != (count,) or not (tensor.isfinite() & (tensor >= 0)).all():
        raise ValueError(f"{name} is {weights!r:.80}, but needs a finite weight of 0 or more for each {each}: {count}")
    return tensor


def _smoothed(scorer: Scorer, features: Tensor, targets: Targets, known: Tensor | None) -> Tensor:
    """Return `[n, axes]` losses, with a share of each moved to the neighbouring labels."""
    losses, plan = scorer.losses(features, targets, known), scorer.plan
    if share := plan.options.neighbour_smoothing:
        near = neighbours(targets.labels, plan.shape, plan.orders)
        repeated, weights = (part.repeat_interleave(near.shape[1], dim=0) for part in (features, targets.weights))
        near_losses = scorer.losses(repeated, targets._replace(labels=near.flatten(), weights=weights), None)
        losses = torch.lerp(losses, near_losses.view(*near.shape, -1).mean(1), share)
    return losses.flip(1)


def _nonzero(divisor: Tensor) -> Tensor:
    return divisor.where(divisor > 0, 1)


def _on_device(value: Any, device: torch.device) -> Tensor:
    """Return a tensor, an array or a number on a device, without waiting for a GPU."""
    if isinstance(value, int | float):
        return torch.full((), value, dtype=torch.float32, device=device)
    return torch.as_tensor(value).to(device, non_blocking=device.type == "cuda")
