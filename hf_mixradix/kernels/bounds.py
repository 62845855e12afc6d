"""Summaries of groups of label rows, from which a search can tell that a group is not worth scoring.

A group's *direction* is that of its mean row. A label that scores well points along the query, and it also points
along its group's direction, so the direction scores well too. A search therefore scores a few groups, and then every
other group whose direction scores about as well as it would if one of its labels beat those found. An easy query
stops early, and one that suits no label ends up scoring most groups.

The summaries come from the rows alone, and go by each group's worst-fitting label. A poor grouping therefore makes
the search slower, and not less accurate. A query that wants most groups shows that the summaries say little about it,
so it gets them all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import BLOCK, NO_LABEL

LIFT = 12.0
"""The bar is raised by this many deviations over `k`, but at most halfway to the best logit: a confident answer's
runners-up are improbable, and costly to tell apart."""
DEVIATIONS = 2.25
"""How far a direction may fall short of its expected score, in standard deviations of a random direction's score."""
MOST_WANTED = 0.5
"""A query that wants more than this share of the groups gets them all."""
LEAST_K = 5
"""A search for fewer labels runs as one for this many, so that its best label is the same."""
EARLY_STOP_MARGINS = (0.0, 0.05, 0.2, 0.35, 0.5, 0.75, 1.1, 1.6)
"""Where it was measured to lose next to nothing, a CPU raises the bar by such a share of its lead over what a label
could score by chance. A query that suits no label has no such lead, so it is searched as widely as ever."""
LEAST_FIT = 0.15
"""A label's *fit* is its row's cosine with its group's direction. Below this, the direction says nothing about it."""
MOVED_FIT = 0.8
"""A label with under this share of the median fit moves to the group that suits it best, which placement had filled."""
MOVING_WORK, MOST_MOVING_WORK = 2**20, 2**40
"""The products that finding those groups may take, for each label and in all."""
LEAST_MOVED = 0.01
"""If that is too little for this share of the labels, none moves: most groups would gain nothing, and some a tile."""
STRAY_FIT = 0.4
"""A label that still has under this share of the median fit is always scored, so that its group need not be."""
SHORT_ROW = 0.25
"""A row shorter than this share of a typical one can win only by its bias, so its fit does not count."""


Nearest = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


class Rows(Protocol):
    """A table of label rows."""

    @property
    def bias(self) -> Tensor: ...

    def read(self, ids: Tensor | slice) -> Tensor: ...


RADIX, PART = 256, 16
RUN = 16
"""The rows that share one entry of `Digits.starts`."""


class Digits(NamedTuple):
    """Rows that are written as digits, as `digit_fitting` explains."""

    digits: Tensor
    """uint8 `[all rows' passes, parts]`."""
    starts: Tensor
    offsets: Tensor
    """`[rows // 16 + 1]`, and uint8 `[rows + 1]`: row r's first pass is `starts[r // 16] + offsets[r]`."""
    centres: Tensor
    steps: Tensor
    """int8 `[passes, parts, 256, 16]`, and their `[passes, parts]` factors."""


class Weights(NamedTuple):
    """A tree's own tensors, from which a kernel computes exact logits. One that the tree lacks has no rows."""

    centre: Tensor
    projection: Tensor
    rows: Any
    """A matrix; on a CPU it may also be `Digits`."""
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
    """The rows' mean along the direction. With the next two, it estimates an unscored group's probability."""
    masses: Tensor
    """The logsumexp of the offsets."""
    variances: Tensor
    """The mean squared distance of the rows from their mean."""
    hasty_slopes: Tensor
    """Steeper slopes, for a search that was measured."""


def summarise(
    rows: Rows, groups: Tensor, mean_row: Tensor, typical_query: Tensor, nearest: Nearest | None = None
) -> tuple[Tensor, Summary]:
    """Return the `[labels]` group of each label, and those groups' summary. A retired label's group is -1.

    Args:
        groups: `[groups, size]` labels, padded with -1. Labels that fit theirs badly are given others.
        nearest: That of `kmeans`. Without it no group grows.
    """
    live = rows.bias.float() > NO_LABEL / 2
    directions, homes, (lengths, fits, offsets) = _measured(rows, groups, live, mean_row, typical_query)
    counts = lengths > SHORT_ROW * (typical_length := lengths.nanmean())
    median = float(fits[counts].median()) if counts.any() else 0.0
    most = min(MOVING_WORK * len(homes), MOST_MOVING_WORK) // directions.numel()
    if nearest and most > LEAST_MOVED * len(homes) and len(moved := (counts & (fits < MOVED_FIT * median)).nonzero()):
        moved = moved.squeeze(1)
        for part in moved[fits[moved].argsort()[:most]].split(2**15):
            weights = rows.read(part).float().sub_(mean_row)
            best = nearest(weights, directions, 1)[1].squeeze(1)
            new = (weights * directions[best]).sum(1) / lengths[part]
            homes[part], fits[part] = best.where(new > fits[part], homes[part]), new.maximum(fits[part])
    strays = counts & (fits < STRAY_FIT * median)
    homes[strays] = len(directions) + torch.arange(int(strays.sum()), device=homes.device) // groups.shape[1]
    used, own = homes[live].unique(return_inverse=True)
    homes[live], fits = own, fits.masked_fill(strays, 0)
    directions = directions[used.clamp_max(len(directions) - 1)].mul_((used < len(directions)).unsqueeze(1))
    # A label that fits worse than most often has a second sense, which its group's direction knows nothing of.
    safe, hasty = (
        (each / lengths).masked_fill(fits < LEAST_FIT, NO_LABEL).where(counts, 1 / typical_length.clamp_min(1e-6))
        for each in (fits * (fits / max(median, LEAST_FIT)).clamp_max(1), fits)
    )
    alone = (safe, offsets, fits * lengths, offsets, (1 - fits.square()) * lengths.square(), hasty)
    return homes, combined(directions, own, *(term[live] for term in alone))


def combined(directions: Tensor, homes: Tensor, *terms: Tensor) -> Summary:
    """Return the summary of some groups, from the `[members]` group of each member and its terms in a `Summary`."""

    def each(values: Tensor, how: str) -> Tensor:
        return values.new_zeros(len(directions)).scatter_reduce_(0, homes, values, how, include_self=False)

    slopes, ceilings, lengths, masses, variances, hasty_slopes = terms
    highest, mean_lengths = each(masses, "amax"), each(lengths, "mean")
    masses = highest + each((masses - highest[homes]).exp(), "sum").log()
    variances = each(variances + (lengths - mean_lengths[homes]).square(), "mean")
    slopes, hasty_slopes = each(slopes, "amin"), each(hasty_slopes, "amin")
    return Summary(directions, slopes, each(ceilings, "amax"), mean_lengths, masses, variances, hasty_slopes)


def members(homes: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """Return `[tiles, size]` members in the order of their homes, padded with -1, and the `[count + 1]` first tiles."""
    homes, ids = homes.sort(stable=True)
    homes, ids = homes[homes >= 0], ids[homes >= 0]
    starts = F.pad((-(-torch.bincount(homes, minlength=count) // size)).cumsum(0), (1, 0))
    places = starts[homes] * size + torch.arange(len(ids), device=ids.device) - torch.searchsorted(homes, homes)
    return ids.new_full((int(starts[-1]) * size,), -1).index_copy_(0, places, ids).view(-1, size).int(), starts


def _measured(
    rows: Rows, groups: Tensor, live: Tensor, mean_row: Tensor, typical_query: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the groups' directions, each label's group, and the `[3, labels]` lengths, fits and offsets."""
    homes, terms = torch.full_like(live, -1, dtype=torch.long), mean_row.new_full((3, len(live)), torch.nan)
    directions = mean_row.new_empty(len(groups), len(mean_row))
    step = max(16, (BLOCK // 16 if groups.is_cpu else BLOCK * 4) // (groups.shape[1] * len(mean_row)))
    for first in range(0, len(groups), step):
        labels = groups[first : first + step].long()
        real = (labels >= 0) & live[labels]
        weights = rows.read(labels.clamp_min(0)).float().sub_(mean_row).mul_(real.unsqueeze(2))
        directions[first : first + step] = own = F.normalize(weights.sum(1))
        lengths = weights.norm(dim=2)
        fits = torch.bmm(weights, own.unsqueeze(2)).squeeze(2) / lengths.clamp_min(1e-30)
        homes[labels[real]] = first + real.nonzero()[:, 0]
        terms[:, labels[real]] = torch.stack([lengths, fits, weights @ typical_query])[:, real]
    terms[2] += mean_row @ typical_query + rows.bias
    return directions, homes, terms


def sample_of(rows: Rows) -> Tensor:
    """Return a few thousand evenly spaced rows, in fp32."""
    return rows.read(slice(None, None, len(rows.bias) // 4096 + 1)).float()
