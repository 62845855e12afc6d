"""Initialising a tree's weights from labelled features, in memory that does not grow with the examples."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.reference import BLOCK
from .options import MAX_DENSE_LABELS

# Chosen by hand.
STATISTICS_SAMPLE = 65_536
"""The most examples that a mean or a covariance is estimated from."""
SHRINKAGE = 0.1
"""The least that the within-class covariance is shrunk towards the identity, relative to its mean eigenvalue."""
PRIOR_WEIGHT = 0.5
"""A label's bias starts at this share of its log frequency."""
UNSEEN_COUNT = 0.1
"""The frequency that a label with no example is given."""
MIN_ROW_NORM = 0.6
NATS_PER_ROW_NORM = 9
"""A label row's initial norm is the log of the label count over this, but at least `MIN_ROW_NORM`."""
FEW_LABELS_PROJECTION_NORM = 5.0
MANY_LABELS_PROJECTION_NORM = 1.5

KNUTH_MULTIPLIER = 2_654_435_761
"""For a multiplicative hash of 32 bits."""


def strided_sample(features: Tensor) -> Tensor:
    """Return at most `STATISTICS_SAMPLE` evenly spaced examples of `[n, hidden]` features, in fp32."""
    stride = math.ceil(len(features) / STATISTICS_SAMPLE)
    return features[::stride].float()


def mean_feature(features: Tensor) -> Tensor:
    """Return the fp32 mean of `[n, hidden]` features, estimated from a sample if they are many."""
    return strided_sample(features).mean(0)


def class_sums(
    features: Tensor,
    labels: Tensor,
    transform: Callable[[Tensor], Tensor],
    count: int,
    width: int,
    device: torch.device,
) -> Tensor:
    """Return the `[count, width]` sum of each label's transformed features.

    Args:
        features, labels: `[n, hidden]` and `[n]`, which go to `device` a chunk at a time.
        transform: From fp32 `[m, hidden]` to `[m, width]`.
    """
    sums = torch.zeros(count, width, device=device)
    chunk_size = max(1, BLOCK // features.shape[1])
    for chunk, ids in zip(features.split(chunk_size), labels.split(chunk_size), strict=True):
        transformed = transform(chunk.to(device, torch.float32))
        sums.index_add_(0, ids.to(device), transformed.float())
    return sums


def whitening(centred: Tensor, shrinkage: float) -> Tensor:
    """Return the symmetric (ZCA) whitening matrix of `[n, width]` vectors, up to a scale.

    Args:
        shrinkage: Added to the covariance's eigenvalues, after those are scaled to a mean of 1.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh((centred.T @ centred).cpu().double())
    eigenvalues = eigenvalues.clamp_min(0) / eigenvalues.mean().clamp_min(1e-30) + shrinkage
    matrix = (eigenvectors * eigenvalues.rsqrt()) @ eigenvectors.T
    return matrix.to(centred)


def discriminant(features: Tensor, labels: Tensor, centre: Tensor, width: int) -> Tensor:
    """Return a `[width, hidden]` projection by linear discriminant analysis.

    It whitens the within-class covariance, and keeps the directions in which the class means differ most.
    """
    # Whole classes are sampled, in the order of a hash, since the variance within one needs several of its examples.
    hashes = labels * KNUTH_MULTIPLIER % 2**32
    chosen = hashes.argsort(stable=True)[:STATISTICS_SAMPLE]
    sample = features[chosen].to(centre) - centre
    _, classes, class_sizes = labels[chosen].to(centre.device).unique(return_inverse=True, return_counts=True)
    num_classes = len(class_sizes)
    hidden_size = sample.shape[1]
    class_means = sample.new_zeros(num_classes, hidden_size).index_add_(0, classes, sample) / class_sizes[:, None]

    residuals = sample - class_means[classes]
    degrees_of_freedom = max(1, len(sample) - num_classes)
    whiten = whitening(residuals, SHRINKAGE + hidden_size / degrees_of_freedom)
    if width >= hidden_size:
        return whiten
    directions = F.normalize(class_means @ whiten, dim=1)
    _, eigenvectors = torch.linalg.eigh((directions.T @ directions).cpu().double())
    principal_axes = eigenvectors[:, -width:].T.to(sample)
    return principal_axes @ whiten


def initial_row_norm(num_labels: int) -> float:
    """Return the label rows' initial norm. Among more labels, one needs a larger logit to stand out."""
    return max(MIN_ROW_NORM, math.log(num_labels) / NATS_PER_ROW_NORM)


def initial_projection_norm(num_labels: int) -> float:
    """Return the initial norm of the projection's rows.

    Normalising cancels this, so it only sets how slowly the projection learns. Few labels overfit it sooner.
    """
    if num_labels <= MAX_DENSE_LABELS:
        return FEW_LABELS_PROJECTION_NORM
    return MANY_LABELS_PROJECTION_NORM


def prior(counts: Tensor) -> Tensor:
    """Return the `[labels]` initial biases, from how many examples each label has."""
    mean_count = counts[counts > 0].float().mean()
    return PRIOR_WEIGHT * (counts.clamp_min(UNSEEN_COUNT) / mean_count).log()
