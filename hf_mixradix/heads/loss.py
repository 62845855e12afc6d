"""What the losses of all kinds of head share: ignored labels, weights, smoothing and the reduction."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .label_sets import checked_sets
from .labels import (
    IGNORED,
    checked_labels,
    checked_soft_labels,
    few_labels,
    is_soft,
    label_tensor,
    labelled_examples,
    neighbours,
)
from .scorer import Scorer, Targets
from .torch_utils import without_autocast
from .tree.objective import text_loss
from .tree.tree import Tree

REDUCTIONS = ("mean", "sum", "none")

# Chosen by hand.
MAX_MIXED_LABELS = 4
"""A soft label over no more labels than this, as from mixup, is scored as that many weighted ids."""


@dataclass
class Loss:
    """A head's loss and its settings, none of which is saved with the weights."""

    smoothing: float = 0.0
    class_weights: Tensor | None = None
    axis_weights: Tensor | None = None

    def __call__(
        self,
        scorer: Scorer,
        features: Tensor,
        shape: torch.Size,
        labels: object,
        reduction: str,
        *,
        sample_weights: Tensor | None = None,
        log_probs: Tensor | None = None,
        total: Tensor | float | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a `HeadOutput`'s `loss`, `axis_losses` and `label_losses`.

        Args:
            features: `[n, hidden]`.
            shape: The examples' shape before they were flattened to `n`.
            labels: As for the head's `forward`.
            sample_weights: Factors of the examples' losses, in that shape.
            log_probs: `[..., labels]`, if the caller has computed them already.
            total: The divisor of the mean. The default is as in `F.cross_entropy`: the sum of the examples' class
                weights, or with soft labels the number of examples.
        """
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction is {reduction!r}, but must be one of {', '.join(map(repr, REDUCTIONS))}")
        device = features.device
        # Labels are checked before they move, since only on a CPU can an error name the wrong id.
        targets, counted = self._checked_targets(scorer, labels, shape, device)
        if sample_weights is not None:
            sample_weights = _checked_sample_weights(sample_weights, shape, device)
        if self.axis_weights is not None:
            self.axis_weights = self.axis_weights.to(device)

        with without_autocast(features):
            if scorer.plan.multi_label:
                losses = scorer.losses(features, targets, None).flip(1)  # Axes are in the reverse order of levels.
            else:
                flat_log_probs = None if log_probs is None else log_probs.view(-1, log_probs.shape[-1])
                losses = _losses_unless_ignored(scorer, features, targets, flat_log_probs)
            unreduced_shape = (*shape, losses.shape[1])
            label_losses = losses.detach()
            if self.class_weights is not None and not scorer.plan.multi_label:
                label_losses = label_losses / _safe_divisor(targets.weights.detach())[:, None]
            if sample_weights is not None:
                losses = losses * sample_weights.to(losses).reshape(-1, 1)

            axis_losses = losses.view(unreduced_shape) if reduction == "none" else losses.sum(0)
            if reduction == "mean":
                divisor = counted.sum() if total is None else _to_device(total, device).reshape(())
                axis_losses = axis_losses / _safe_divisor(divisor)
            weighted = axis_losses if self.axis_weights is None else axis_losses * self.axis_weights
            return weighted.sum(-1), axis_losses, label_losses.view(unreduced_shape)

    def text_loss(
        self,
        tree: Tree,
        features: Tensor,
        labels: Tensor,
        texts: tuple[Tensor, Tensor],
        sample_weights: Tensor | None,
        total: Tensor | float | None,
    ) -> Tensor:
        """Return the mean contrastive loss between examples and their labels' texts.

        Args:
            labels: Checked ids or sets, for the `[n, hidden]` features.
            texts: `[m]` label ids, and the `[m, hidden]` features of their texts.
            sample_weights, total: As for calling the loss.
        """
        device = features.device
        labels = labels.to(device).reshape(len(features), -1)
        weights = self.example_weights(labels)
        if total is None:
            total = len(labels) if tree.plan.multi_label else weights.sum()
        if sample_weights is not None:
            weights = weights * _to_device(sample_weights, device).reshape(-1, 1)
        text_labels, text_features = texts
        with without_autocast(features):
            loss = text_loss(tree.queries(features), labels, weights, text_labels, tree.queries(text_features))
        return loss / _safe_divisor(_to_device(total, device).reshape(()))

    def example_weights(self, labels: Tensor) -> Tensor:
        """Return the weight of each label id in the loss: its class weight, or 0 where it is ignored."""
        weights = (labels != IGNORED).float()
        if self.class_weights is None:
            return weights
        self.class_weights = self.class_weights.to(labels.device)
        return weights * self.class_weights[labels.clamp_min(0)]

    def _checked_targets(
        self, scorer: Scorer, labels: object, shape: torch.Size, device: torch.device
    ) -> tuple[Targets, Tensor]:
        """Return the targets of `n` examples on a device, and what each of them adds to the mean's divisor, `[n]`."""
        plan = scorer.plan
        if plan.multi_label:
            if self.smoothing:
                raise ValueError(f"label smoothing is {self.smoothing}, but must be 0 for a multi-label head")
            sets = _to_device(checked_sets(labels, shape, plan.num_labels), device)
            sets = sets.reshape(-1, sets.shape[-1])
            # Every example counts once, even one that has no label.
            return Targets(sets, self.example_weights(sets), 0.0, None), torch.ones(len(sets), device=device)

        given = label_tensor(labels)
        if is_soft(given, shape, plan.num_labels):
            return self._soft_targets(given.reshape(-1, plan.num_labels), device)
        ids = _to_device(checked_labels(given, shape, plan.shape), device).flatten()
        weights = self.example_weights(ids)
        return Targets(ids, weights, self.smoothing, self.class_weights), weights

    def _soft_targets(self, labels: Tensor, device: torch.device) -> tuple[Targets, Tensor]:
        """As `_checked_targets`, for `[n, labels]` soft labels."""
        shares, is_ignored = (_to_device(part, device) for part in checked_soft_labels(labels))
        if not shares.is_cpu or torch.compiler.is_compiling():  # Otherwise the ignored examples are never scored.
            shares = shares.masked_fill(is_ignored[:, None], 0)
        counted = (~is_ignored).float()
        weights = counted
        if self.class_weights is not None:
            self.class_weights = self.class_weights.to(device)
            weighted = shares * self.class_weights
            sums = weighted.sum(1, keepdim=True)
            shares = torch.where(sums > 0, weighted / _safe_divisor(sums), shares)
            weights = sums[:, 0].masked_fill(is_ignored, 0)
        marks = torch.where(is_ignored, IGNORED, 0)
        return Targets(marks, weights, self.smoothing, self.class_weights, shares), counted


def checked_weights(name: str, weights: object, count: int, each: str) -> Tensor | None:
    """Return `[count]` class or axis weights on the CPU. `each` says in an error what has a weight."""
    if weights is None:
        return None
    tensor = torch.as_tensor(weights, dtype=torch.float32, device="cpu").detach()
    if tensor.shape != (count,) or not (tensor.isfinite() & (tensor >= 0)).all():
        raise ValueError(f"{name} is {weights!r:.80}, but needs a finite weight of 0 or more for each {each}: {count}")
    return tensor


def _checked_sample_weights(sample_weights: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    weights = _to_device(sample_weights, device)
    if weights.shape != shape:
        raise ValueError(
            f"sample_weights has shape {tuple(weights.shape)}, but needs one weight for each label: {tuple(shape)}"
        )
    return weights


def _losses_unless_ignored(scorer: Scorer, features: Tensor, targets: Targets, log_probs: Tensor | None) -> Tensor:
    """Return the `[n, axes]` weighted losses, which are 0 where a label is ignored."""
    labels = targets.labels
    labelled = labelled_examples(labels)
    if labelled is None and len(labels):
        # Score every example, and mask the ignored ones, whose features may be NaN.
        ignored = (labels == IGNORED).unsqueeze(1)
        targets = targets._replace(labels=labels.clamp_min(0))
        losses = _axis_losses(scorer, features.masked_fill(ignored, 0), targets, log_probs)
        return losses.masked_fill(ignored, 0)

    losses = features.new_zeros(len(labels), len(scorer.plan.radices), dtype=torch.float32)
    if labelled is None or not len(labelled):
        # One example of weight zero gives every parameter its zero gradient.
        dummy_features = features[:0].sum(0, keepdim=True)
        dummy_targets = Targets(labels.new_zeros(1), targets.weights.new_zeros(1), 0.0, None)
        return losses + _axis_losses(scorer, dummy_features, dummy_targets, None)

    targets = targets.select(labelled)
    features = features[labelled]
    if log_probs is not None:
        log_probs = log_probs[labelled]
    losses[labelled] = _axis_losses(scorer, features, targets, log_probs)
    return losses


def _axis_losses(scorer: Scorer, features: Tensor, targets: Targets, log_probs: Tensor | None) -> Tensor:
    """Return the `[n, axes]` weighted losses of examples that all have a label."""
    if targets.shares is None:
        losses = _id_losses(scorer, features, targets, log_probs)
    else:
        losses = _soft_losses(scorer, features, targets, targets.shares, log_probs)
    return losses.flip(1)  # Axes are in the reverse order of levels.


def _id_losses(scorer: Scorer, features: Tensor, targets: Targets, log_probs: Tensor | None) -> Tensor:
    """Return `[n, levels]` losses, with the share `neighbour_smoothing` of each target moved to the adjacent labels."""
    plan = scorer.plan
    losses = scorer.losses(features, targets, log_probs)
    share = plan.options.neighbour_smoothing
    if share:
        adjacent = neighbours(targets.labels, plan.shape, plan.orders)  # [n, neighbours]
        repeated_features = features.repeat_interleave(adjacent.shape[1], dim=0)
        repeated_weights = targets.weights.repeat_interleave(adjacent.shape[1], dim=0)
        adjacent_targets = targets._replace(labels=adjacent.flatten(), weights=repeated_weights)
        adjacent_losses = scorer.losses(repeated_features, adjacent_targets, None)
        losses = torch.lerp(losses, adjacent_losses.view(*adjacent.shape, -1).mean(1), share)
    return losses


def _soft_losses(
    scorer: Scorer, features: Tensor, targets: Targets, shares: Tensor, log_probs: Tensor | None
) -> Tensor:
    """Return `[n, levels]` losses of soft labels. Each is the mean of its labels' losses, weighted by `shares`."""
    split = None if scorer.loss_scores_every_label else few_labels(shares, MAX_MIXED_LABELS)
    if split is None:
        return _dense_losses(scorer, features, targets, shares, log_probs)

    examples, ids, others = split
    mixed_targets = targets._replace(labels=ids, weights=targets.weights[examples], shares=None)
    mixed_losses = _id_losses(scorer, features[examples], mixed_targets, None) * shares[examples, ids, None]
    losses = mixed_losses.new_zeros(len(features), mixed_losses.shape[1]).index_add(0, examples, mixed_losses)
    if len(others):
        other_targets = targets._replace(shares=None).select(others)
        losses[others] = _dense_losses(scorer, features[others], other_targets, shares[others], None)
    return losses


def _dense_losses(
    scorer: Scorer, features: Tensor, targets: Targets, shares: Tensor, log_probs: Tensor | None
) -> Tensor:
    """As `_soft_losses`, by scoring every label."""
    plan = scorer.plan
    if plan.options.neighbour_smoothing:
        adjacent = neighbours(torch.arange(plan.num_labels, device=shares.device), plan.shape, plan.orders)
        moved = torch.zeros_like(shares)
        for ids in adjacent.unbind(1):
            moved = moved.index_add(1, ids, shares)
        shares = torch.lerp(shares, moved / adjacent.shape[1], plan.options.neighbour_smoothing)
    return scorer.losses(features, targets._replace(shares=shares), log_probs)


def _safe_divisor(divisor: Tensor) -> Tensor:
    """Replace 0 by 1, so that a loss over no examples is 0 and not NaN."""
    return divisor.where(divisor > 0, 1)


def _to_device(value: Tensor | float, device: torch.device) -> Tensor:
    """Return a tensor, an array or a number on a device, without waiting for a GPU."""
    if isinstance(value, int | float):
        return torch.full((), value, dtype=torch.float32, device=device)
    return torch.as_tensor(value).to(device, non_blocking=device.type == "cuda")
