"""A tree's softmax: over every label, or over a beam's candidates and a sample that stands for the rest."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.reference import NO_LABEL
from ..layout import Layout
from ..scorer import Targets, cross_entropy
from .index import Candidates
from .table import Table

ROUTING_WEIGHT = 0.3
TRAINING_BEAM = 16
"""The true prefix, and its hard negatives."""
SAMPLED_CAP = 4.0
"""A sampled logit counts as at most this many standard deviations above the sample's mean."""


def candidate_log_probs(rows: Table, queries: Tensor, found: Candidates, negatives: range) -> Tensor:
    """Return estimates of the log-probabilities of `found.labels`, with `negatives` standing for all other labels."""
    sampled = slice(None, None, negatives.step)
    sample = F.linear(queries, rows.read(sampled).detach(), rows.bias[sampled].detach()).float()
    # One lucky label must not stand for hundreds.
    size, values = sample.shape[1], sample.detach()
    mean = values.mean(1, keepdim=True)
    cap = mean.add(torch.linalg.vector_norm(values - mean, dim=1, keepdim=True), alpha=SAMPLED_CAP / size**0.5)
    # Candidates that are in the sample mark their own columns, and all others mark a spare one.
    labels = found.labels.long()
    columns = torch.where((labels % negatives.step == 0) & (labels >= 0), labels // negatives.step, size)
    counted = torch.zeros(queries.shape[0], size + 1, dtype=torch.bool, device=labels.device).scatter_(1, columns, True)
    others = (sample.clamp_max(cap) + math.log(negatives.stop / size)).masked_fill_(counted[:, :size], NO_LABEL)
    logits = rows.score(queries, found.labels)
    return torch.cat([logits, others], 1).log_softmax(1)[:, : logits.shape[1]]


def candidate_losses(log_probs: Tensor, found: Candidates, digits: Tensor, targets: Targets) -> Tensor:
    """Return `[n, levels]` losses: on each level, a softmax over what the beam scored.

    Args:
        digits: `[n, levels]`, those of the labels that `found` was told to include.
    """
    routing = [
        ROUTING_WEIGHT * targets.weights * F.cross_entropy(logits, own, reduction="none")
        for logits, own in zip(found.routing, digits.T, strict=False)
    ]
    return torch.stack([*routing, cross_entropy(log_probs, digits[:, -1], targets, found.labels)], dim=1)


def exact_losses(log_probs: Tensor, layout: Layout, targets: Targets) -> Tensor:
    """Split the loss of `[n, labels]` log-probabilities by the chain rule: one term for each level's digit."""
    masses = [log_probs.new_zeros(len(log_probs), 1)]
    for level, prefixes in enumerate(layout.prefixes(targets.labels)[:-1]):
        below = layout.labels_below(level, prefixes)
        scores = log_probs.gather(1, below.clamp_min(0)).masked_fill(below < 0, NO_LABEL)
        masses.append(scores.logsumexp(1, keepdim=True) * targets.weights[:, None])
    masses.append(-cross_entropy(log_probs, targets.labels, targets, slice(None))[:, None])
    return -torch.cat(masses, dim=1).diff(dim=1)
