"""A tree's losses, for one label or several: a full softmax, or one over hard negatives and sampled negatives."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.products import linear
from ...kernels.reference import NO_LABEL, SCALE
from ..layout import Layout
from ..scorer import Targets, cross_entropy
from .beam import Candidates
from .odds import Odds
from .table import Table

# Tuned on the validation examples of the benchmarks' `tib` data set.
TEXT_WEIGHT = 1.0
"""The weight of the contrastive loss between examples and their labels' texts."""

# Chosen by hand.
ROUTING_WEIGHT = 0.3
"""The weight of each routing level's loss."""
BINARY_WEIGHT = 0.1
"""The weight of the binary cross-entropy in the multi-label loss."""
TEXT_SHARPNESS = 12.0
"""The inverse temperature of the contrastive loss: the logit of a text whose cosine with the example is 1."""
TRAINING_BEAM = 16
"""The prefixes that each level keeps in training: the true one, and its hard negatives."""
SAMPLED_CAP = 4.0
"""A sampled logit counts as at most this many standard deviations above the sample's mean."""


def candidate_logits(rows: Table, queries: Tensor, labels: Tensor, negatives: range) -> tuple[Tensor, Tensor]:
    """Score each query's candidates, and a sample that stands for all other labels.

    Args:
        queries: `[n, width]`.
        labels: `[n, m]` candidates, padded with -1.
        negatives: The sampled labels, which are evenly spaced from 0. Their rows get no gradient.

    Returns:
        The candidates' `[n, m]` logits, and the sample's `[n, len(negatives)]`. A sampled label that was removed, or
        that is one of the query's candidates, gets `NO_LABEL`.
    """
    sampled = slice(None, None, negatives.step)
    bias = rows.bias[sampled].detach().to(queries.dtype)
    live = bias.float() > NO_LABEL / 2
    sampled_logits = linear(queries, rows.read(sampled).detach(), bias.where(live, 0)).float()
    cap = _outlier_cap(sampled_logits.detach(), live)
    exclusions = _sample_exclusions(labels, live, negatives.step)
    logits = rows.score(queries, labels)
    return logits, sampled_logits.clamp_max(cap) + exclusions


def _outlier_cap(logits: Tensor, live: Tensor) -> Tensor:
    """Return the `[n, 1]` cap of `[n, sampled]` logits. One lucky label must not stand for hundreds."""
    weights = live.float()
    weights = weights / weights.sum().clamp_min(1)
    mean = (logits * weights).sum(1, keepdim=True)
    deviation = torch.linalg.vector_norm((logits - mean) * weights.sqrt(), dim=1, keepdim=True)
    return mean + SAMPLED_CAP * deviation


def _sample_exclusions(candidates: Tensor, live: Tensor, step: int) -> Tensor:
    """Return an additive `[n, sampled]` mask for the sampled labels that are not `live`, or are `[n, m]` candidates."""
    num_sampled = live.shape[0]
    # A candidate that is in the sample masks its own column, and any other masks a spare last one.
    columns = candidates.clamp_min(0) // step
    columns = columns.where(columns * step == candidates, num_sampled).long()
    removed = F.pad((1 - live.float()) * NO_LABEL, (0, 1))
    mask = removed.expand(candidates.shape[0], -1).scatter(1, columns, NO_LABEL)
    return mask[:, :num_sampled]


def candidate_log_probs(rows: Table, queries: Tensor, found: Candidates, negatives: range) -> Tensor:
    """Estimate the log-probabilities of `found.labels` by a sampled softmax, with `negatives` for all other labels."""
    logits, sampled_logits = candidate_logits(rows, queries, found.labels, negatives)
    labels_per_sample = negatives.stop / len(negatives)
    log_probs = torch.cat([logits, sampled_logits + math.log(labels_per_sample)], dim=1).log_softmax(1)
    return log_probs[:, : logits.shape[1]]


def level_losses(
    routing: Sequence[Tensor], log_probs: Tensor, labels: Tensor | slice, columns: Sequence[Tensor], targets: Targets
) -> Tensor:
    """Return `[n, levels]` losses: on each level, the cross-entropy among what was scored.

    Args:
        routing: The `[n, m]` logits of each level above the labels.
        log_probs: `[n, m]`, of the `labels` that were scored.
        columns: For each level, `[n]`: which column is right.
    """
    routing_weights = ROUTING_WEIGHT * targets.weights
    losses = []
    for logits, right_columns in zip(routing, columns, strict=False):
        losses.append(routing_weights * F.cross_entropy(logits, right_columns, reduction="none"))
    losses.append(cross_entropy(log_probs, columns[-1], targets, labels))
    return torch.stack(losses, dim=1)


def exact_losses(log_probs: Tensor, layout: Layout, targets: Targets) -> Tensor:
    """Split the cross-entropy of `[n, labels]` log-probabilities by the chain rule, into `[n, levels]` terms."""
    # The weighted log-probability of each prefix on the way to the true label, from the root down.
    prefix_log_probs = [log_probs.new_zeros(len(log_probs), 1)]
    for level, prefixes in enumerate(layout.prefixes(targets.labels)[:-1]):
        below = layout.labels_below(level, prefixes)
        below_log_probs = log_probs.gather(1, below.clamp_min(0)).masked_fill(below < 0, NO_LABEL)
        prefix_log_probs.append(below_log_probs.logsumexp(1, keepdim=True) * targets.weights[:, None])
    label_losses = cross_entropy(log_probs, targets.labels, targets, slice(None))
    prefix_log_probs.append(-label_losses[:, None])
    return -torch.cat(prefix_log_probs, dim=1).diff(dim=1)


def set_losses(odds: Odds, positives: Tensor, weights: Tensor, *negatives: tuple[Tensor, float]) -> Tensor:
    """Return the `[n]` losses of examples with any number of labels.

    Each positive is ranked against the negatives alone (a decoupled softmax), so an example's labels do not compete.
    A binary cross-entropy makes the `odds` probabilities, and learns from examples that have no label.

    Args:
        positives: The `[n, max labels]` logits of the right labels, and `NO_LABEL` for padding.
        weights: Theirs, and 0 for padding.
        negatives: `[n, m]` logits of wrong labels, each with how many labels one logit stands for.
    """
    negative_mass = torch.stack([logits.logsumexp(1) + math.log(count) for logits, count in negatives]).logsumexp(0)
    normalisers = torch.logaddexp(negative_mass, positives.logsumexp(1))

    positive_odds = odds(positives - normalisers[:, None], normalisers)
    binary = (weights * F.softplus(-positive_odds)).sum(1)
    for logits, count in negatives:
        log_probs = (logits - normalisers[:, None]).clamp_min(NO_LABEL)
        binary = binary + count * F.softplus(odds(log_probs, normalisers)).sum(1)
    if odds.plain:
        return binary
    ranking = (weights * F.softplus(negative_mass[:, None] - positives)).sum(1)
    return ranking + BINARY_WEIGHT * binary


def text_loss(queries: Tensor, labels: Tensor, weights: Tensor, text_labels: Tensor, texts: Tensor) -> Tensor:
    """Return the summed contrastive loss, which ranks an example's own labels' texts above the batch's other texts.

    Args:
        queries: `[n, width]`, of the examples.
        labels, weights: `[n, max labels]`.
        text_labels, texts: `[m]` labels, which may repeat, and the `[m, width]` queries of their texts.
    """
    logits = linear(queries * (TEXT_SHARPNESS / SCALE**2), texts).float()  # [n, m]

    # Examples and texts are joined by their labels' ranks among the texts' labels. A label with no text has a spare.
    num_texts = len(text_labels)
    sorted_labels = text_labels.long().sort().values
    text_ranks = torch.searchsorted(sorted_labels, text_labels.contiguous())
    ranks = torch.searchsorted(sorted_labels, labels.contiguous())
    has_text = ranks < torch.searchsorted(sorted_labels, labels.contiguous(), right=True)
    ranks = ranks.where(has_text, num_texts)

    def for_each_text(values: Tensor) -> Tensor:
        """Move the `[n, max labels]` values of labels to the `[n, m]` places of their texts, with 0 elsewhere."""
        by_rank = logits.new_zeros(num_texts + 1, len(labels)).scatter_add_(0, ranks.T, values.T)
        return by_rank[text_ranks].T

    positive_weights = for_each_text(weights.float())
    without_positives = for_each_text(torch.full_like(weights, NO_LABEL, dtype=torch.float32))
    negative_mass = (logits + without_positives).logsumexp(1, keepdim=True)
    losses = F.softplus(negative_mass - logits)
    # It is scaled as if every label had exactly one text in the batch.
    return TEXT_WEIGHT * (positive_weights * losses).sum() * weights.sum() / positive_weights.sum().clamp_min(1e-9)


def hard_negatives(candidates: Tensor, labels: Tensor, digits: Tensor, radix: int) -> Tensor:
    """Return the hard negatives: `[n, beam * radix]` candidates, with -1 in place of each example's own labels.

    Args:
        labels: `[n, max labels]`.
        digits: Their last digits. A label can only be at that place within a group of `radix` siblings.
    """
    group_starts = torch.arange(0, candidates.shape[1], radix, device=candidates.device)
    columns = digits.unsqueeze(2) + group_starts  # [n, max labels, beam]
    found = candidates.gather(1, columns.flatten(1))
    is_own = found.view_as(columns) == labels.unsqueeze(2)
    # Two labels may look at one column, so the lower value must win.
    return candidates.scatter_reduce(1, columns.flatten(1), found.masked_fill(is_own.flatten(1), -1), "amin")
