"""Starting a tree's weights from labelled features, in memory that does not grow with the examples."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.reference import BLOCK
from .options import MAX_DENSE_LABELS

STATISTICS_SAMPLE = 65_536
SHRINKAGE = 0.1
PRIOR_WEIGHT = 0.5
"""A label's bias starts at this share of its log frequency."""


def mean_feature(features: Tensor) -> Tensor:
    """Return the fp32 mean of `[n, hidden]` features."""
    return features[:: -(-len(features) // STATISTICS_SAMPLE)].float().mean(0)


def class_sums(
    features: Tensor,
    labels: Tensor,
    transform: Callable[[Tensor], Tensor],
    count: int,
    width: int,
    device: torch.device,
) -> Tensor:
    """Return the `[count, width]` sum of each label's transformed features."""
    sums = torch.zeros(count, width, device=device)
    step = max(1, BLOCK // features.shape[1])
    for block, ids in zip(features.split(step), labels.split(step), strict=True):
        sums.index_add_(0, ids.to(device), transform(block.to(device, torch.float32)).float())
    return sums


def whitening(centred: Tensor, shrinkage: float) -> Tensor:
    """Return the symmetric matrix that evens out the spread of `[n, width]` rows; less so with more `shrinkage`."""
    spread, directions = torch.linalg.eigh((centred.T @ centred).cpu().double())
    spread = spread.clamp_min(0) / spread.mean().clamp_min(1e-30) + shrinkage
    return ((directions * spread.rsqrt()) @ directions.T).to(centred)


def discriminant(features: Tensor, labels: Tensor, centre: Tensor, width: int) -> Tensor:
    """Return a `[width, hidden]` projection that evens out the spread within labels, and keeps the spread between."""
    # Whole labels are sampled, since the spread within one needs several of its examples.
    scattered = labels * 2_654_435_761 % 2**32
    chosen = scattered.argsort(stable=True)[:STATISTICS_SAMPLE]
    sample = features[chosen].to(centre) - centre
    _, members, sizes = labels[chosen].to(centre.device).unique(return_inverse=True, return_counts=True)
    means = sample.new_zeros(len(sizes), sample.shape[1]).index_add_(0, members, sample) / sizes[:, None]
    residuals = sample - means[members]

    hidden, freedom = sample.shape[1], max(1, len(sample) - len(sizes))
    projection = whitening(residuals, SHRINKAGE + hidden / freedom)
    if width < hidden:
        means = F.normalize(means @ projection, dim=1)
        projection = torch.linalg.eigh((means.T @ means).cpu().double())[1][:, -width:].T.to(sample) @ projection
    return projection


def row_length(num_labels: int) -> float:
    """Return how long label rows start. The more rivals a label has, the larger the logit it needs to stand out."""
    return max(0.6, math.log(num_labels) / 9)


def projection_size(num_labels: int) -> float:
    """Return how long the projection's rows start.

    Normalising cancels this, so it only sets how slowly the projection learns. Few labels overfit it sooner.
    """
    return 5.0 if num_labels <= MAX_DENSE_LABELS else 1.5


def prior(counts: Tensor) -> Tensor:
    """Return the `[labels]` starting biases."""
    return PRIOR_WEIGHT * (counts.clamp_min(0.1) / counts[counts > 0].float().mean()).log()
