"""A tree's losses, for one label or several: over every label, or over candidates and a sample for the rest."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.products import linear
from ...kernels.reference import NO_LABEL, SCALE
from ..layout import Layout
from ..scorer import Targets, cross_entropy
from .index import Candidates
from .odds import Odds
from .table import Table

ROUTING_WEIGHT = 0.3
BINARY_WEIGHT = 0.1
TEXT_WEIGHT = 1.0
TEXT_SHARPNESS = 12.0
"""The logit of a text whose query points the same way as the example's."""
TRAINING_BEAM = 16
"""The true prefix, and its hard negatives."""
SAMPLED_CAP = 4.0
"""A sampled logit counts as at most this many standard deviations above the sample's mean."""


def candidate_logits(rows: Table, queries: Tensor, labels: Tensor, negatives: range) -> tuple[Tensor, Tensor]:
    """Return the logits of each query's `[n, m]` own labels, and of the `negatives` that are not among them."""
    sampled = slice(None, None, negatives.step)
    bias = rows.bias[sampled].detach().to(queries.dtype)
    live = bias.float() > NO_LABEL / 2
    sample, live = linear(queries, rows.read(sampled).detach(), bias.where(live, 0)).float(), live.float()
    # One lucky label must not stand for hundreds.
    size, values, shares = sample.shape[1], sample.detach(), live / live.sum().clamp_min(1)
    mean = (values * shares).sum(1, keepdim=True)
    cap = mean + SAMPLED_CAP * torch.linalg.vector_norm((values - mean) * shares.sqrt(), dim=1, keepdim=True)
    # Candidates that are in the sample mark their own columns, and all others mark a spare one.
    places = labels.clamp_min(0) // negatives.step
    columns = places.where(places * negatives.step == labels, size).long()
    marks = F.pad((1 - live) * NO_LABEL, (0, 1)).expand(queries.shape[0], -1).scatter(1, columns, NO_LABEL)
    return rows.score(queries, labels), sample.clamp_max(cap) + marks[:, :size]


def candidate_log_probs(rows: Table, queries: Tensor, found: Candidates, negatives: range) -> Tensor:
    """Return estimates of the log-probabilities of `found.labels`, with `negatives` standing for all other labels."""
    logits, others = candidate_logits(rows, queries, found.labels, negatives)
    return torch.cat([logits, others + math.log(negatives.stop / len(negatives))], 1).log_softmax(1)[
        :, : logits.shape[1]
    ]


def level_losses(
    routing: Sequence[Tensor], log_probs: Tensor, labels: Tensor | slice, columns: Sequence[Tensor], targets: Targets
) -> Tensor:
    """Return `[n, levels]` losses: on each level, a softmax over what was scored.

    Args:
        routing: The `[n, m]` logits of each level above the labels.
        log_probs: Those of `labels`.
        columns: For each level, `[n]`: which of them is right.
    """
    weights = ROUTING_WEIGHT * targets.weights
    above = [weights * F.cross_entropy(*pair, reduction="none") for pair in zip(routing, columns, strict=False)]
    return torch.stack([*above, cross_entropy(log_probs, columns[-1], targets, labels)], dim=1)


def exact_losses(log_probs: Tensor, layout: Layout, targets: Targets) -> Tensor:
    """Split the loss of `[n, labels]` log-probabilities by the chain rule: one term for each level's digit."""
    masses = [log_probs.new_zeros(len(log_probs), 1)]
    for level, prefixes in enumerate(layout.prefixes(targets.labels)[:-1]):
        below = layout.labels_below(level, prefixes)
        scores = log_probs.gather(1, below.clamp_min(0)).masked_fill(below < 0, NO_LABEL)
        masses.append(scores.logsumexp(1, keepdim=True) * targets.weights[:, None])
    masses.append(-cross_entropy(log_probs, targets.labels, targets, slice(None))[:, None])
    return -torch.cat(masses, dim=1).diff(dim=1)


def set_losses(odds: Odds, own: Tensor, weights: Tensor, *rivals: tuple[Tensor, float]) -> Tensor:
    """Return the `[n]` losses of examples with any number of labels.

    Each label is ranked against the wrong ones alone (a decoupled softmax), so an example's labels do not compete.
    A binary term makes the `odds` probabilities, and learns from examples that have no label.

    Args:
        own: The `[n, most]` logits of the right labels, and `NO_LABEL` for padding.
        weights: Theirs, and 0 for padding.
        rivals: `[n, m]` logits of wrong labels, with how many labels each stands for.
    """
    wrong = torch.stack([logits.logsumexp(1) + math.log(count) for logits, count in rivals]).logsumexp(0)
    total = torch.logaddexp(wrong, own.logsumexp(1))
    binary = (weights * F.softplus(-odds(own - total[:, None], total))).sum(1)
    for logits, count in rivals:
        binary = binary + count * F.softplus(odds((logits - total[:, None]).clamp_min(NO_LABEL), total)).sum(1)
    return binary if odds.plain else (weights * F.softplus(wrong[:, None] - own)).sum(1) + BINARY_WEIGHT * binary


def text_loss(queries: Tensor, labels: Tensor, weights: Tensor, ids: Tensor, texts: Tensor) -> Tensor:
    """Return the summed loss of ranking each example's own labels' texts above the batch's other texts.

    Args:
        labels, weights: `[n, most]`.
        ids, texts: `[m]` labels, and the `[m, width]` queries of their texts.
    """
    logits, ordered = linear(queries * (TEXT_SHARPNESS / SCALE**2), texts).float(), ids.long().sort().values
    # A label marks its place among the ordered ids, or a spare one.
    places, ends = (torch.searchsorted(ordered, labels.contiguous(), right=right) for right in (False, True))
    places, columns = places.where(places < ends, len(ids)), torch.searchsorted(ordered, ids.contiguous())
    own, marks = (
        logits.new_zeros(len(ids) + 1, len(labels)).scatter_add_(0, places.T, values.T)[columns].T
        for values in (weights.float(), torch.full_like(weights, NO_LABEL, dtype=torch.float32))
    )
    losses = F.softplus((logits + marks).logsumexp(1, keepdim=True) - logits)
    return TEXT_WEIGHT * (own * losses).sum() * weights.sum() / own.sum().clamp_min(1e-9)


def without_own(found: Tensor, labels: Tensor, digits: Tensor, radix: int) -> Tensor:
    """Return `[n, beam * radix]` candidates with -1 in place of each example's `[n, most]` own labels.

    Args:
        digits: Their last digits, which say where in a group they would be.
    """
    columns = digits.unsqueeze(2) + torch.arange(0, found.shape[1], radix, device=found.device)
    there = found.gather(1, columns.flatten(1))
    marks = there.masked_fill((there.view_as(columns) == labels.unsqueeze(2)).flatten(1), -1)
    return found.scatter_reduce(1, columns.flatten(1), marks, "amin")
