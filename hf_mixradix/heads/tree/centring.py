"""Keeping a tree's features centred while an untrained backbone learns, and their mean keeps moving."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..labels import IGNORED
from .weights import TreeWeights

# Chosen by hand.
MOMENTUM = 0.1
"""How far a step moves the centre towards its examples' mean, as in a BatchNorm layer."""
MIN_BATCH_SIZE = 32
"""A smaller batch's own mean is too noisy, so the running one is subtracted."""


class Centring:
    """A BatchNorm layer without the variance, whose running mean is the tree's `centre`, so it adds no weight to save.

    The centre moves only between optimizer steps, so it is the same however a step is split over batches or processes.
    """

    def __init__(self, tree: TreeWeights) -> None:
        self.tree = tree
        self.sum = torch.zeros_like(tree.centre, dtype=torch.float32)
        self.count = self.sum.new_zeros(1)

    def __call__(self, features: Tensor, labels: object) -> Tensor:
        """Note a batch's `[n, hidden]` features, and return them shifted so that their mean is the tree's centre."""
        is_used = torch.ones(len(features), 1, dtype=torch.bool, device=features.device)
        if isinstance(labels, Tensor) and labels.shape[:1] == features.shape[:1]:
            is_used = labels.to(features.device).reshape(len(features), -1)[:, :1] != IGNORED
        batch_sum = features.float().where(is_used, 0).sum(0)
        batch_count = is_used.sum()
        self.sum += batch_sum.detach().to(self.sum.device)
        self.count += batch_count.to(self.count.device)
        if len(features) < MIN_BATCH_SIZE:
            return features
        # The gradient flows through the mean too, so that the backbone gains nothing by moving every feature alike.
        shift = self.tree.centre.to(features.device) - batch_sum / batch_count.clamp_min(1)
        has_enough_labels = batch_count >= MIN_BATCH_SIZE // 2
        return features + shift.where(has_enough_labels, 0)

    def step(self) -> None:
        """Move the centre towards the mean of the features noted since the last call. Call it on all processes."""
        totals = torch.cat([self.sum, self.count])
        self.sum.zero_()
        self.count.zero_()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals)
        centre = self.tree.centre
        mean = (totals[:-1] / totals[-1]).to(centre)
        # A step may have no labelled example, or overflow in fp16 and be skipped.
        centre.lerp_(mean.where(mean.isfinite().all(), centre), MOMENTUM)
