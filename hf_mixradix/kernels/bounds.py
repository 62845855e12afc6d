"""Summaries of groups of label rows, by which a search skips groups.

A group's *direction* is its normalised mean row. A label that scores well points along the query, and it also points
along its group's direction, so the direction scores well too. The adaptive search therefore scores a few groups, takes
a *threshold* from the best `k` logits so far, and then scores every other group whose direction scores about as well as
it would if one of its labels beat that threshold. An easy query stops early, and one that suits no label ends up
scoring most groups. A label's *cosine* is that of its row with its group's direction.

The summaries come from the rows alone, and go by each group's worst-fitting label. A poor grouping therefore makes
the search slower, and not less accurate. A query that needs most groups shows that the summaries say little about it,
so it gets a full scan.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import BLOCK, NO_LABEL
from .types import Rows

# Chosen by hand. A standard deviation here is that of the query's product with a random unit vector.
THRESHOLD_LIFT = 12.0
"""The threshold is `THRESHOLD_LIFT / k` standard deviations above the k-th best logit, but at most halfway to the
best: a confident answer's runners-up are improbable, and costly to tell apart."""
SLACK_DEVIATIONS = 2.25
"""How many standard deviations a direction may fall short of its expected score before its group is skipped."""
FULL_SCAN_SHARE = 0.5
"""A query that needs more than this share of the groups gets a full scan."""
MIN_K = 5
"""A search for fewer labels runs as one for this many, so that its best label is the same."""
EARLY_STOP_MARGINS = (0.0, 0.05, 0.2, 0.35, 0.5, 0.75, 1.1, 1.6)
"""The margins from which each model's is picked, on held-out examples. The CPU's adaptive search raises its threshold
by this share of the threshold's lead over the best logit that chance would give. A query that suits no label has no
such lead, so it is searched as widely as ever."""
MIN_COSINE = 0.15
"""Below this, a group's direction says nothing about a label."""
REASSIGN_COSINE_RATIO = 0.8
"""A label with under this share of the median cosine moves to its nearest group, which placement may have filled."""
REASSIGN_PRODUCTS_PER_LABEL = 2**20
REASSIGN_PRODUCTS_IN_ALL = 2**40
"""The multiplications that finding those groups may take."""
MIN_REASSIGNED_SHARE = 0.01
"""If those cover under this share of the labels, none moves: most groups would gain nothing, and some more padding."""
REASSIGN_BATCH = 2**15
STRAY_COSINE_RATIO = 0.4
"""A label that still has under this share of the median cosine is always scored, so that its group need not be."""
SHORT_ROW_RATIO = 0.25
"""A row with under this share of the mean norm can win only by its bias, so its cosine is ignored."""
SAMPLED_ROWS = 4096

Nearest = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""The signature of `cpu.kmeans.nearest`."""


class Summary(NamedTuple):
    """One entry for each group. The mean row is subtracted from rows, and a typical query from queries.

    A label's *offset* is its logit for the typical query.
    """

    directions: Tensor
    """`[groups, width]` unit vectors."""
    slopes: Tensor
    """What the direction must score for each unit that one of the rows scores; `NO_LABEL` if it is always scored."""
    max_offsets: Tensor
    """The highest offset."""
    mean_projections: Tensor
    """The rows' mean projection on the direction. With the next two, it estimates a skipped group's probability."""
    log_masses: Tensor
    """The logsumexp of the offsets."""
    variances: Tensor
    """The mean squared distance of the rows from their mean."""
    early_stop_slopes: Tensor
    """Steeper slopes, for a search with an early-stop margin."""


class MemberTerms(NamedTuple):
    """The terms of a `Summary` for each of `[members]` labels or groups, before `aggregate` reduces them."""

    slopes: Tensor
    max_offsets: Tensor
    mean_projections: Tensor
    log_masses: Tensor
    variances: Tensor
    early_stop_slopes: Tensor

    def select(self, mask: Tensor) -> "MemberTerms":
        return MemberTerms(*(term[mask] for term in self))


class _LabelStats(NamedTuple):
    """Each is `[labels]`. A retired label has the group -1, and NaN for the rest."""

    groups: Tensor
    norms: Tensor
    cosines: Tensor
    offsets: Tensor


def summarise(
    rows: Rows, groups: Tensor, mean_row: Tensor, typical_query: Tensor, nearest: Nearest | None = None
) -> tuple[Tensor, Summary]:
    """Return the `[labels]` group of each label, and those groups' summary. A retired label's group is -1.

    Args:
        groups: `[groups, size]` labels, padded with -1. Labels that fit theirs badly are given others.
        nearest: Finds a better group for such a label. Without it no group grows.
    """
    live = rows.bias.float() > NO_LABEL / 2
    directions, stats = _measure(rows, groups, live, mean_row, typical_query)
    is_long = stats.norms > SHORT_ROW_RATIO * stats.norms.nanmean()
    median_cosine = float(stats.cosines[is_long].median()) if is_long.any() else 0.0
    if nearest is not None:
        fits_badly = is_long & (stats.cosines < REASSIGN_COSINE_RATIO * median_cosine)
        _reassign(stats, fits_badly, rows, directions, mean_row, nearest)

    # Strays go to new groups that have no direction, and are therefore always scored.
    is_stray = is_long & (stats.cosines < STRAY_COSINE_RATIO * median_cosine)
    stray_ranks = torch.arange(int(is_stray.sum()), device=stats.groups.device)
    stats.groups[is_stray] = len(directions) + stray_ranks // groups.shape[1]
    stats.cosines.masked_fill_(is_stray, 0)

    # Renumber the groups, leaving out the empty ones.
    used, live_groups = stats.groups[live].unique(return_inverse=True)
    stats.groups[live] = live_groups
    has_direction = used < len(directions)
    directions = directions[used.clamp_max(len(directions) - 1)].mul_(has_direction.unsqueeze(1))

    terms = _label_terms(stats, is_long, median_cosine)
    return stats.groups, aggregate(directions, live_groups, terms.select(live))


def _measure(
    rows: Rows, groups: Tensor, live: Tensor, mean_row: Tensor, typical_query: Tensor
) -> tuple[Tensor, _LabelStats]:
    """Return the `[groups, width]` directions, and how each label lies in its group."""
    width = len(mean_row)
    directions = mean_row.new_empty(len(groups), width)
    label_groups = torch.full_like(live, -1, dtype=torch.long)
    measures = mean_row.new_full((3, len(live)), torch.nan)
    weights_per_chunk = BLOCK // 16 if groups.is_cpu else BLOCK * 4
    chunk_size = max(16, weights_per_chunk // (groups.shape[1] * width))
    for first in range(0, len(groups), chunk_size):
        labels = groups[first : first + chunk_size].long()  # [chunk, size]
        is_real = (labels >= 0) & live[labels]
        centred = rows.read(labels.clamp_min(0)).float().sub_(mean_row).mul_(is_real.unsqueeze(2))
        chunk_directions = F.normalize(centred.sum(1))
        norms = centred.norm(dim=2)
        cosines = torch.bmm(centred, chunk_directions.unsqueeze(2)).squeeze(2) / norms.clamp_min(1e-30)
        directions[first : first + chunk_size] = chunk_directions
        label_groups[labels[is_real]] = first + is_real.nonzero()[:, 0]
        measures[:, labels[is_real]] = torch.stack([norms, cosines, centred @ typical_query])[:, is_real]
    norms, cosines, offsets = measures[0], measures[1], measures[2]
    offsets += mean_row @ typical_query + rows.bias
    return directions, _LabelStats(label_groups, norms, cosines, offsets)


def _reassign(
    stats: _LabelStats, fits_badly: Tensor, rows: Rows, directions: Tensor, mean_row: Tensor, nearest: Nearest
) -> None:
    """Move the labels in the mask `fits_badly` to their nearest groups, worst first, and update `stats` in place."""
    label_count = len(stats.groups)
    budget = min(REASSIGN_PRODUCTS_PER_LABEL * label_count, REASSIGN_PRODUCTS_IN_ALL)
    affordable = budget // directions.numel()
    if affordable <= MIN_REASSIGNED_SHARE * label_count or not fits_badly.any():
        return
    candidates = fits_badly.nonzero().squeeze(1)
    worst_first = candidates[stats.cosines[candidates].argsort()[:affordable]]
    for labels in worst_first.split(REASSIGN_BATCH):
        centred = rows.read(labels).float().sub_(mean_row)
        new_groups = nearest(centred, directions, 1)[1].squeeze(1)
        new_cosines = (centred * directions[new_groups]).sum(1) / stats.norms[labels]
        old_cosines = stats.cosines[labels]
        stats.groups[labels] = new_groups.where(new_cosines > old_cosines, stats.groups[labels])
        stats.cosines[labels] = new_cosines.maximum(old_cosines)


def _label_terms(stats: _LabelStats, is_long: Tensor, median_cosine: float) -> MemberTerms:
    """Return what each label contributes to its group's summary."""
    norms, cosines = stats.norms, stats.cosines
    short_row_slope = 1 / norms.nanmean().clamp_min(1e-6)

    def slopes(trusted_cosines: Tensor) -> Tensor:
        long_row_slopes = (trusted_cosines / norms).masked_fill(cosines < MIN_COSINE, NO_LABEL)
        return long_row_slopes.where(is_long, short_row_slope)

    # A label that fits worse than most often has a second sense, which its group's direction knows nothing of.
    discounts = (cosines / max(median_cosine, MIN_COSINE)).clamp_max(1)
    return MemberTerms(
        slopes=slopes(cosines * discounts),
        max_offsets=stats.offsets,
        mean_projections=cosines * norms,
        log_masses=stats.offsets,
        variances=(1 - cosines.square()) * norms.square(),
        early_stop_slopes=slopes(cosines),
    )


def aggregate(directions: Tensor, member_groups: Tensor, terms: MemberTerms) -> Summary:
    """Return the summary of groups, given their `[groups, width]` directions and the `[members]` group of each."""

    def per_group(values: Tensor, reduction: str) -> Tensor:
        result = values.new_zeros(len(directions))
        return result.scatter_reduce_(0, member_groups, values, reduction, include_self=False)

    highest_masses = per_group(terms.log_masses, "amax")
    relative_masses = (terms.log_masses - highest_masses[member_groups]).exp()
    mean_projections = per_group(terms.mean_projections, "mean")
    squared_distances = terms.variances + (terms.mean_projections - mean_projections[member_groups]).square()
    return Summary(
        directions=directions,
        slopes=per_group(terms.slopes, "amin"),
        max_offsets=per_group(terms.max_offsets, "amax"),
        mean_projections=mean_projections,
        log_masses=highest_masses + per_group(relative_masses, "sum").log(),
        variances=per_group(squared_distances, "mean"),
        early_stop_slopes=per_group(terms.early_stop_slopes, "amin"),
    )


def tile_members(member_groups: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """Lay out the members of `count` groups in tiles of `size`, so that each group starts a new tile.

    Args:
        member_groups: `[members]`. Those with the group -1 are left out.

    Returns:
        The int32 `[tiles, size]` members, padded with -1; and the `[count + 1]` first tile of each group, and the end.
    """
    groups, ids = member_groups.sort(stable=True)
    has_group = groups >= 0
    groups, ids = groups[has_group], ids[has_group]
    tiles_per_group = (torch.bincount(groups, minlength=count) + size - 1) // size
    first_tiles = F.pad(tiles_per_group.cumsum(0), (1, 0))
    ranks_in_group = torch.arange(len(ids), device=ids.device) - torch.searchsorted(groups, groups)
    slots = first_tiles[groups] * size + ranks_in_group
    tiles = ids.new_full((int(first_tiles[-1]) * size,), -1).index_copy_(0, slots, ids)
    return tiles.view(-1, size).int(), first_tiles


def sample_rows(rows: Rows) -> Tensor:
    """Return a few thousand evenly spaced rows, in fp32."""
    stride = len(rows.bias) // SAMPLED_ROWS + 1
    return rows.read(slice(None, None, stride)).float()
