"""Summaries of groups of label rows, from which a search can tell that a group is not worth scoring.

A group's *direction* is that of its mean row. A label that scores well points along the query, and it also points
along its group's direction, so the direction scores well too. A search therefore scores a few groups, and then every
other group whose direction scores about as well as it would if one of its labels beat those found. An easy query
stops early, and one that suits no label ends up scoring most groups.

The summaries come from the rows alone, and go by each group's worst-fitting label. A poor grouping therefore makes
the search slower, and not less accurate. A query that wants most groups shows that the summaries say little about it,
so it gets them all.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import BLOCK, NO_LABEL

FIRST_GROUPS = 8
"""Groups scored first. Their k-th best logit is the bar that another group must be able to clear."""
LIFT = 12.0
"""The bar is raised by this many deviations over `k`, but at most halfway to the best logit: a confident answer's
runners-up are improbable, and costly to tell apart."""
DISCOUNT = 0.8
"""The share of its expected score that a direction must reach."""
DEVIATIONS = 2.5
"""How far short of that it may still fall, in standard deviations of a random direction's score."""
MOST_WANTED = 0.5
"""A query that wants more than this share of the groups gets them all."""
LEAST_K = 5
"""A search for fewer labels runs as one for this many, so that its best label is the same."""
LEAST_FIT = 0.15
"""A label's *fit* is its row's cosine with its group's direction. Below this, the direction says nothing about it."""
STRAY_FIT = 0.6
"""Labels with under this share of the median fit get groups of their own, so that the rest can be passed over."""
SHORT_ROW = 0.25
"""A row shorter than this share of a typical one can win only by its bias, so its fit does not count."""


class Rows(Protocol):
    """A table of label rows."""

    @property
    def bias(self) -> Tensor: ...

    def read(self, ids: Tensor | slice) -> Tensor: ...


class Weights(NamedTuple):
    """A tree's own tensors, from which a kernel computes exact logits. One that the tree lacks has no rows."""

    centre: Tensor
    projection: Tensor
    rows: Tensor
    scales: Tensor
    bias: Tensor


class Found(NamedTuple):
    """What a kernel's `search` returns."""

    log_probs: Tensor
    labels: Tensor
    """`[n, k]`, best first."""
    normalisers: Tensor
    """`[n]`: a logit less its log-probability."""
    unfinished: Tensor | None = None
    """The examples, if any, that need exact scoring: those that are not finite, or for which it is cheaper."""
    saw_edit: bool = False
    """Whether a row that was read differs from the one that the kernel was built from."""


class Summary(NamedTuple):
    """One row for each group. Rows are taken less their mean, and queries less a typical query."""

    directions: Tensor
    """`[groups, width]` unit vectors."""
    slopes: Tensor
    """What the direction must score for each unit that one of the rows scores; `NO_LABEL` if it is always scored."""
    ceilings: Tensor
    """The highest offset. A label's offset is its logit for the typical query."""
    lengths: Tensor
    """The length of the mean row. With the next two, it estimates the probability in a group that is not scored."""
    masses: Tensor
    """The logsumexp of the offsets."""
    variances: Tensor
    """The mean squared distance of the rows from their mean."""


def summaries(
    rows: Rows, groups: Tensor, mean_row: Tensor, typical_query: Tensor
) -> Iterator[tuple[Summary, Tensor, Tensor]]:
    """Summarise `[groups, size]` labels, padded with -1, a few groups at a time.

    Yields:
        The summary of those groups, their `[groups, size, width]` rows less the mean, and their offsets.
    """
    for labels, weights, means, norms, fits in _measured(rows, groups, mean_row):
        real, lengths = labels >= 0, means.norm(dim=1)
        offsets = weights @ typical_query + mean_row @ typical_query + rows.bias[labels.clamp_min(0)]
        offsets = offsets.masked_fill(~real, NO_LABEL).clamp_min(NO_LABEL)
        slopes = (DISCOUNT * fits / norms.clamp_min(1e-6)).masked_fill(fits < LEAST_FIT, NO_LABEL).amin(1)
        variances = (weights.norm(dim=2).square().sum(1) / real.sum(1).clamp_min(1) - lengths.square()).clamp_min(0)
        summary = Summary(F.normalize(means), slopes, offsets.amax(1), lengths, offsets.logsumexp(1), variances)
        yield summary, weights, offsets


def without_strays(rows: Rows, groups: Tensor, mean_row: Tensor) -> Tensor:
    """Return the groups, and after them new ones made of the labels that fitted theirs badly.

    Labels that a bias of `NO_LABEL` has retired are left out.
    """
    groups = groups.masked_fill(rows.bias[groups.clamp_min(0)].float() < NO_LABEL / 2, -1)
    labels = groups.numpy(force=True).copy()
    fits = torch.cat([piece[-1] for piece in _measured(rows, groups, mean_row)]).numpy(force=True)
    strays = fits < STRAY_FIT * (np.median(fits[labels >= 0]) if labels.max() >= 0 else 0)
    moved = np.pad(labels[strays], (0, -strays.sum() % labels.shape[1]), constant_values=-1)
    labels[strays] = -1
    return torch.from_numpy(np.concatenate([labels, moved.reshape(-1, labels.shape[1])])).to(groups.device)


def _measured(rows: Rows, groups: Tensor, mean_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield some groups' labels, their rows less the mean, each group's mean of those, and their lengths and fits."""
    typical_length = (sample_of(rows) - mean_row).norm(dim=1).mean()
    step = max(16, (BLOCK // 16 if groups.is_cpu else BLOCK * 4) // (groups.shape[1] * len(mean_row)) // 16 * 16)
    for labels in groups.split(step):
        real = labels >= 0
        weights = rows.read(labels.clamp_min(0)).float().sub_(mean_row).mul_(real.unsqueeze(2))
        means, norms = weights.sum(1) / real.sum(1, keepdim=True).clamp_min(1), weights.norm(dim=2)
        fits = torch.bmm(weights, F.normalize(means).unsqueeze(2)).squeeze(2) / norms
        counts = norms > SHORT_ROW * typical_length
        yield labels, weights, means, norms.where(counts, typical_length), fits.where(counts, 1.0)


def sample_of(rows: Rows) -> Tensor:
    """Return a few thousand evenly spaced rows, in fp32."""
    return rows.read(slice(None, None, len(rows.bias) // 4096 + 1)).float()
