"""A tree's losses, for one label or several: a full softmax, or one over hard negatives and sampled negatives."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.products import linear
from ...kernels.reference import NO_LABEL, SCALE
from ..layout import Layout
from ..scorer import MIN_REAL_LOG_PROB, Targets, cross_entropy, level_shares
from .beam import Candidates
from .negatives import Sample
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

MIN_PROBABILITY = 1e-30
"""Keeps a logarithm's gradient finite in fp32."""


def sample_logits(rows: Table, queries: Tensor, candidates: Tensor, sample: Sample, learns: bool) -> Tensor:
    """Return the `[n, sampled]` logits of labels that all `[n, width]` queries share, by one dense product.

    Each includes its label's log-weight in the sample, so that their logsumexp estimates that of all it stands for.

    Args:
        candidates: `[n, m]` labels that are scored apart, padded with -1. Here they get `NO_LABEL`.
        learns: Whether the sampled rows get gradients. If not, the sample only stands for what the candidates leave,
            among which the high logits are, so its own are capped.
    """
    weight, bias = rows.read_shared(sample.ids, learns)
    live = bias.float() > NO_LABEL / 2
    size = live.shape[0]
    columns = sample.columns(candidates, size)
    if learns and candidates.shape[1] == 1:  # As in a language model, where each pass over the logits counts.
        logits = linear(queries, weight, (bias + sample.log_weights).to(queries.dtype)).float()
        exclusions = torch.where(columns < size, NO_LABEL, 0.0)
        return logits.scatter_add_(1, columns.clamp_max(size - 1), exclusions)

    logits = linear(queries, weight, bias.where(live, 0).to(queries.dtype)).float()
    if not learns:
        logits = logits.clamp_max(_outlier_cap(logits.detach(), live))
    # A candidate that is in the sample masks its own column, and any other masks a spare last one.
    offsets = F.pad((1 - live.float()) * NO_LABEL + sample.log_weights, (0, 1))
    return logits + offsets.expand(candidates.shape[0], -1).scatter(1, columns, NO_LABEL)[:, :size]


def _outlier_cap(logits: Tensor, live: Tensor) -> Tensor:
    """Return the `[n, 1]` cap of `[n, sampled]` logits. One lucky label must not stand for hundreds."""
    weights = live.float()
    weights = weights / weights.sum().clamp_min(1)
    mean = (logits * weights).sum(1, keepdim=True)
    deviation = torch.linalg.vector_norm((logits - mean) * weights.sqrt(), dim=1, keepdim=True)
    return mean + SAMPLED_CAP * deviation


def candidate_log_probs(rows: Table, queries: Tensor, found: Candidates, negatives: range) -> Tensor:
    """Estimate the log-probabilities of `found.labels` by a sampled softmax, with `negatives` for all other labels."""
    logits = rows.score(queries, found.labels)
    others = sample_logits(rows, queries, found.labels, Sample.evenly_spaced(negatives), learns=False)
    return torch.cat([logits, others], dim=1).log_softmax(1)[:, : logits.shape[1]]


def level_losses(
    routing: Sequence[Tensor], log_probs: Tensor, labels: Tensor | slice, columns: Sequence[Tensor], targets: Targets
) -> Tensor:
    """Return `[n, levels]` losses: on each level, the cross-entropy among what was scored.

    Args:
        routing: The `[n, m]` logits of each level above the labels.
        log_probs: `[n, m]`, of the `labels` that were scored.
        columns: For each level, `[n]`: which column is right.
    """
    label_losses = cross_entropy(log_probs, columns[-1], targets, labels)
    return torch.stack([*routing_losses(routing, columns, targets), label_losses], dim=1)


def routing_losses(routing: Sequence[Tensor], right: Sequence[Tensor], targets: Targets) -> list[Tensor]:
    """Return each routing level's `[n]` losses, from `[n, m]` logits and the `right` columns or their shares."""
    weights = ROUTING_WEIGHT * targets.weights
    levels = zip(routing, right, strict=False)
    return [weights * F.cross_entropy(logits, level_right, reduction="none") for logits, level_right in levels]


def sampled_cross_entropy(parts: Sequence[tuple[Tensor, Sample]], targets: Targets) -> Tensor:
    """Estimate the `[n]` weighted losses of a softmax over all labels, with its smoothing.

    Args:
        parts: `[n, m]` logits as from `sample_logits`, each with its labels. The first logit is the right label's.
    """
    part_logits = [logits for logits, _ in parts]
    log_probs = torch.cat(part_logits, dim=1).log_softmax(1)
    losses = -log_probs[:, 0] * targets.weights
    if not targets.smoothing:
        return losses

    summed_losses = torch.zeros_like(losses)
    num_labels = torch.zeros_like(losses)
    part_log_probs = log_probs.split([logits.shape[1] for logits in part_logits], dim=1)
    for weighted_log_probs, (_, sample) in zip(part_log_probs, parts, strict=True):
        is_real = weighted_log_probs > MIN_REAL_LOG_PROB
        stands_for = is_real * math.e**sample.log_weights
        weights = targets.weights[:, None] if targets.class_weights is None else targets.class_weights[sample.ids]
        label_losses = (sample.log_weights - weighted_log_probs).where(is_real, 0)
        summed_losses = summed_losses + (stands_for * weights * label_losses).sum(1)
        num_labels = num_labels + stands_for.sum(1)
    return torch.lerp(losses, summed_losses / num_labels, targets.smoothing)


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


def soft_losses(
    routing: Sequence[Tensor], log_probs: Tensor, layout: Layout, targets: Targets, shares: Tensor
) -> Tensor:
    """Return the `[n, levels]` losses of soft labels: as `level_losses`, or with no `routing` as `exact_losses`.

    Args:
        routing: The `[n, prefixes]` logits of each level above the labels, if those learn.
        log_probs, shares: `[n, labels]`.
    """
    label_losses = cross_entropy(log_probs, targets.labels, targets, slice(None))
    prefix_shares = level_shares(layout, shares)[:-1]
    if routing:
        return torch.stack([*routing_losses(routing, prefix_shares, targets), label_losses], dim=1)

    losses = []
    for probabilities, right_shares in zip(level_shares(layout, log_probs.exp()), prefix_shares, strict=False):
        prefix_log_probs = probabilities.clamp_min(MIN_PROBABILITY).log()
        losses.append(-targets.weights * (right_shares * prefix_log_probs).sum(1))
    cumulative = torch.stack([torch.zeros_like(label_losses), *losses, label_losses], dim=1)
    return cumulative.diff(dim=1)


def set_losses(odds: Odds, positives: Tensor, weights: Tensor, *negatives: tuple[Tensor, Tensor | float]) -> Tensor:
    """Return the `[n]` losses of examples with any number of labels.

    Each positive is ranked against the negatives alone (a decoupled softmax), so an example's labels do not compete.
    A binary cross-entropy makes the `odds` probabilities, and learns from examples that have no label.

    Args:
        positives: The `[n, max labels]` logits of the right labels, and `NO_LABEL` for padding.
        weights: Theirs, and 0 for padding.
        negatives: `[n, m]` logits of wrong labels, each with the log-weights that they include, as in `sample_logits`.
    """
    negative_mass = torch.stack([logits.logsumexp(1) for logits, _ in negatives]).logsumexp(0)
    normalisers = torch.logaddexp(negative_mass, positives.logsumexp(1))

    positive_odds = odds(positives - normalisers[:, None], normalisers)
    binary = (weights * F.softplus(-positive_odds)).sum(1)
    for logits, log_weights in negatives:
        log_probs = (logits - log_weights - normalisers[:, None]).clamp_min(NO_LABEL)
        binary = binary + (math.e**log_weights * F.softplus(odds(log_probs, normalisers))).sum(1)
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
