"""Summaries of groups of label rows, from which a search can tell that a group is not worth scoring.

A group's *direction* is that of its mean row. A label that scores well points along the query, and it also points
along its group's direction, so the direction scores well too. A search therefore scores a few groups, and then every
other group whose direction scores about as well as it would if one of its labels beat those found. An easy query
stops early, and one that suits no label ends up scoring most groups.

The summaries come from the rows alone, and go by each group's worst-fitting label. A poor grouping therefore makes
the search slower, and not less accurate.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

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
    unfinished: Tensor | None = None
    """The examples, if any, that need exact scoring: those that are not finite, or for which it is cheaper."""
    saw_edit: bool = False
    """Whether a row that was read differs from the one that the kernel was built from."""


class Summary(NamedTuple):
    """One row for each group. Rows are taken less their mean, and queries less a typical query."""

    directions: Tensor
    """`[groups, width]` unit vectors."""
    slopes: Tensor
    """What the direction must score for each unit that one of the rows scores."""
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
    typical_length = (sample_of(rows) - mean_row).norm(dim=1).mean()
    step = max(16, (BLOCK // 16 if groups.is_cpu else BLOCK * 4) // (groups.shape[1] * len(mean_row)) // 16 * 16)
    for labels in groups.split(step):
        real, ids = labels >= 0, labels.clamp_min(0)
        weights = rows.read(ids).float()
        offsets = (weights @ typical_query + rows.bias[ids]).masked_fill(~real, NO_LABEL).clamp_min(NO_LABEL)
        weights = weights.sub_(mean_row).mul_(real.unsqueeze(2))
        sizes = real.sum(1).clamp_min(1)
        means = weights.sum(1) / sizes[:, None]
        directions, lengths, norms = F.normalize(means), means.norm(dim=1), weights.norm(dim=2)
        slopes = torch.bmm(weights, directions.unsqueeze(2)).squeeze(2).clamp_min(0) / norms.square()
        slopes = slopes.where(norms > SHORT_ROW * typical_length, 1 / typical_length.clamp_min(1e-20))
        variances = (norms.square().sum(1) / sizes - lengths.square()).clamp_min(0)
        summary = Summary(
            directions, DISCOUNT * slopes.amin(1), offsets.amax(1), lengths, offsets.logsumexp(1), variances
        )
        yield summary, weights, offsets


def sample_of(rows: Rows) -> Tensor:
    """Return a few thousand evenly spaced rows, in fp32."""
    return rows.read(slice(None, None, len(rows.bias) // 4096 + 1)).float()
