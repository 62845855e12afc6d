"""Building the index that `search` reads: a four-bit copy of the rows, below their groups and regions of groups."""

import ctypes
import math
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bounds import (
    MIN_COSINE,
    MIN_K,
    STRAY_COSINE_RATIO,
    MemberTerms,
    Summary,
    aggregate,
    sample_rows,
    summarise,
    tile_members,
)
from ..reference import BLOCK, NO_LABEL
from ..types import Rows, Weights
from .compiling import Array, view
from .exact import ExactSearch
from .four_bits import empty_tiles, pack, quantise_rows
from .kmeans import k_means, nearest
from .search import search
from .search_data import FIRST_OUTLIER, SearchIndex, new_workspace
from .simd import LANES

# Chosen by hand.
OUTLIER_RATIO = 10.0
MAX_OUTLIERS = 8
"""A language model's features have a few huge columns, whose rounding would swamp the rest. Those that are this many
times the median in the typical query are kept in fp32. The summaries leave them out, so every search is a full scan."""
MAX_BATCH_SIZE = 64
"""These examples share each read of the projection, of the root tiles, and of a tile in a full scan."""
MAX_ROOT_PRODUCTS = 2**17
"""A batch is smaller if it would hold more vectors of products with the root tiles than this."""
FLAT_GROUPS = 2**10
"""More groups than this are clustered into *regions*, which are skipped as groups are."""
GROUPS_PER_REGION = 24
REGION_SLOPE_RATIO = 1.5
"""A region goes by its groups' typical labels, since with their worst hardly any region could be skipped. But a label
that is this many times worse, such as one with a long row, still counts."""
PROBE_RELATIVE_TOLERANCE = 1e-3
PROBE_ABSOLUTE_TOLERANCE = 1e-5
"""How far a label's logit for the probe may move before its row counts as edited."""
MICROSECONDS_PER_EXAMPLE = 10
SCANNED_LABELS_PER_MICROSECOND = 1000
SEARCHED_LABELS_PER_MICROSECOND = 20_000
"""Roughly how long an example takes: a fixed time, and more for each label in a full scan or an adaptive search."""


class IndexedSearch(ExactSearch):
    """A tree's search over one version of its rows.

    Args:
        groups: `[groups, size]` labels, padded with -1.
        typical_query: `[width]`. It is subtracted from each query before that is quantised.
        weights: The tensors that exact logits are computed from.
        reassign: Move labels to the groups that suit them, which helps an early stop. Even groups have less padding.
    """

    def __init__(self, rows: Rows, groups: Tensor, typical_query: Tensor, weights: Weights, reassign: bool) -> None:
        super().__init__(weights)
        self.index: SearchIndex | None = _build_index(rows, groups, typical_query, weights, reassign)
        if self.index is None:  # Every label is then scored exactly.
            self.batch_size = 1
        else:
            self.kernel = search
            self.batch_size = max(1, min(MAX_BATCH_SIZE, MAX_ROOT_PRODUCTS // self.index.root_tiles))
        return_freed_memory()

    def new_workspace(self, batch: int, k: int, full_scan: bool, table_size: int) -> object:
        if self.index is None:
            return super().new_workspace(batch, k, full_scan, table_size)
        heap_size = k if full_scan else max(k, MIN_K)
        return new_workspace(batch, heap_size, table_size, self.weights, self.index)

    def microseconds(self, full_scan: bool) -> float:
        speed = SCANNED_LABELS_PER_MICROSECOND if full_scan else SEARCHED_LABELS_PER_MICROSECOND
        return MICROSECONDS_PER_EXAMPLE + len(self.weights.bias) / speed


def return_freed_memory() -> None:
    """Glibc would keep what building has freed, which can be as much again as the index."""
    if sys.platform == "linux":
        malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if malloc_trim is not None:
            malloc_trim(ctypes.c_size_t(0))


class _Tiling(NamedTuple):
    """Which tile each node and each label is in."""

    summary: Summary
    """That of the nodes: the groups, and then any regions."""
    nodes: Tensor
    """`[node tiles, 16]`, padded with -1."""
    labels: Tensor
    """`[label tiles, 16]`, padded with -1."""
    child_spans: Tensor
    """`[nodes, 2]`: the start and the end of the tiles below each node."""
    root_tiles: int


class _Vectors(NamedTuple):
    """The `[width]` vectors that the rows are quantised against."""

    typical_query: Tensor
    mean_row: Tensor
    probe: Tensor
    """The probe, less the typical query."""


def _build_index(
    rows: Rows, groups: Tensor, typical_query: Tensor, weights: Weights, reassign: bool
) -> SearchIndex | None:
    """Return the index, or None if the weights cannot be quantised: some are not finite, or no label is live."""
    mean_row = sample_rows(rows).mean(0)
    find_nearest = nearest if reassign else None
    label_groups, summary = summarise(rows, groups, mean_row, typical_query, find_nearest)
    is_finite = all(term.isfinite().all() for term in summary) and not rows.bias.isnan().any()
    if not len(summary.slopes) or not is_finite:
        return None

    width = len(mean_row)
    tiling = _arrange_tiles(summary, label_groups)
    tiles = empty_tiles(len(tiling.nodes) + len(tiling.labels), width)
    node_tiles, label_tiles = tiles[: len(tiling.nodes)], tiles[len(tiling.nodes) :]
    outliers = _outlier_columns(typical_query)
    quantised_columns = torch.ones(width).index_fill_(0, outliers, 0)
    probe = torch.randn(width, generator=torch.Generator().manual_seed(0))

    directions, direction_scales = quantise_rows(tiling.summary.directions.mul_(quantised_columns))
    pack(directions.to(torch.int8)[tiling.nodes.flatten()], node_tiles)
    directions *= direction_scales[:, None]  # Residuals are taken from the directions as the search will see them.

    # Compressed rows cannot be trained, so nothing edits them unnoticed.
    with_probe = isinstance(weights.rows, Tensor)
    vectors = _Vectors(typical_query, mean_row, probe)
    label_terms, probe_logits = _quantise_labels(
        rows, tiling.labels, label_groups, directions, vectors, outliers, with_probe, out=label_tiles
    )

    # The largest of n standard normal numbers is about sqrt(2 log n).
    typical_squared_norm = (summary.mean_projections.square() + summary.variances).median()
    chance_lead = math.sqrt(2 * math.log(len(label_groups)) * typical_squared_norm)
    padded_spans = F.pad(tiling.child_spans, (0, 0, 0, 1))  # The node -1 has no children.
    return SearchIndex(
        tiles=tiles,
        node_terms=view(_node_terms(tiling.summary, direction_scales)[tiling.nodes].mT),
        child_spans=view(padded_spans[tiling.nodes]),
        labels=view(tiling.labels),
        slots=view(label_slots(tiling.labels, len(label_groups))),
        label_terms=view(label_terms),
        probe_logits=view(probe_logits),
        vectors=view(torch.stack([typical_query, mean_row, probe + typical_query, quantised_columns])),
        outlier_columns=view(outliers),
        root_tiles=tiling.root_tiles,
        group_count=len(summary.slopes),
        median_offset=float(summary.max_offsets.median()),
        chance_lead=chance_lead,
    )


def label_slots(labels: Tensor, label_count: int) -> Tensor:
    """Return each label's flat index in `[tiles, 16]` `labels`, or -1 if it is not there."""
    slots = labels.new_full((label_count + 1,), -1)  # The padding, -1, goes to a spare entry at the end.
    slots[labels.flatten()] = torch.arange(labels.numel(), dtype=labels.dtype)
    return slots[:-1]


def _outlier_columns(typical_query: Tensor) -> Tensor:
    magnitudes = typical_query.abs()
    largest = magnitudes.topk(min(MAX_OUTLIERS, len(magnitudes))).indices
    return largest[magnitudes[largest] > OUTLIER_RATIO * magnitudes.median()]


def _node_terms(summary: Summary, direction_scales: Tensor) -> Tensor:
    """Return `[nodes + 1, 7]` terms, in the order of `search_data`. The last are for the node -1, which is padding."""
    always_visited = -NO_LABEL
    columns = [
        direction_scales,
        1 / summary.slopes.clamp_min(1e-9),
        1 / summary.early_stop_slopes.clamp_min(1e-9),
        summary.max_offsets.where(summary.slopes > 0, always_visited),
        summary.mean_projections,
        summary.log_masses,
        summary.variances,
    ]
    terms = torch.stack(columns, 1)
    never_visited = terms.new_tensor([[0, 0, 0, NO_LABEL, 0, NO_LABEL, 0]])
    return torch.cat([terms, never_visited])


def _quantise_labels(
    rows: Rows,
    labels: Tensor,
    label_groups: Tensor,
    directions: Tensor,
    vectors: _Vectors,
    outliers: Tensor,
    with_probe: bool,
    out: Array,
) -> tuple[Tensor, Tensor]:
    """Write the residuals of `[tiles, 16]` labels to `out`. Return the index's `label_terms` and `probe_logits`."""
    terms = torch.empty(len(labels), FIRST_OUTLIER + len(outliers), LANES)
    probe_logits = torch.empty(len(labels) if with_probe else 0, LANES, 2)
    chunk_size = max(1, BLOCK // 16 // LANES // directions.shape[1])
    for first in range(0, len(labels), chunk_size):
        chunk = slice(first, first + chunk_size)
        ids = labels[chunk].long()
        weights = rows.read(ids.clamp_min(0)).float()  # [chunk, 16, width]
        offsets = weights @ vectors.typical_query + rows.bias[ids]
        probed = weights @ vectors.probe + offsets

        weights.sub_(vectors.mean_row)
        outlier_weights = weights[..., outliers].unbind(2)
        weights.index_fill_(2, outliers, 0)
        if with_probe:
            tolerances = PROBE_RELATIVE_TOLERANCE * (probed.abs() + weights.norm(dim=2)) + PROBE_ABSOLUTE_TOLERANCE
            probe_logits[chunk] = torch.stack([probed, tolerances], 2)

        # What a row shares with its group is known already, so the four bits go to the residual.
        tile_directions = directions[label_groups[ids[:, 0]]].unsqueeze(1)  # [chunk, 1, width]
        projections = torch.bmm(weights, tile_directions.mT).bfloat16()  # [chunk, 16, 1]
        residuals = weights.addcmul_(projections.float(), tile_directions, value=-1)
        quantised, scales = quantise_rows(residuals, torch.bfloat16)
        pack(quantised.flatten(0, 1), out[chunk])

        offsets = offsets.masked_fill(ids < 0, 2 * NO_LABEL)
        bfloat16_terms = torch.cat([scales, projections.squeeze(2)], 1).view(torch.float32)
        terms[chunk] = torch.stack([offsets, bfloat16_terms, *outlier_weights], 1)
    return terms, probe_logits


def _arrange_tiles(groups: Summary, label_groups: Tensor) -> _Tiling:
    """Lay out the nodes and the labels so that each node's children fill consecutive tiles."""
    group_count = len(groups.slopes)
    if group_count > FLAT_GROUPS:
        summary, parents = _add_regions(groups)
    else:
        summary = groups
        parents = torch.zeros(group_count, dtype=torch.long)
    region_count = len(parents) - group_count
    nodes, node_starts = tile_members(parents, 1 + region_count, LANES)

    # The labels' tiles follow the order of their groups among the nodes, so a full scan reads memory in order.
    group_ranks = parents[:group_count].argsort(stable=True).argsort()
    label_ranks = group_ranks[label_groups].where(label_groups >= 0, -1)
    labels, label_starts = tile_members(label_ranks, group_count, LANES)

    group_spans = (label_starts + len(nodes)).unfold(0, 2, 1)[group_ranks]
    region_spans = node_starts.unfold(0, 2, 1)[1:]
    child_spans = torch.cat([group_spans, region_spans]).int()
    return _Tiling(summary, nodes.long(), labels, child_spans, root_tiles=int(node_starts[1]))


def _add_regions(groups: Summary) -> tuple[Summary, Tensor]:
    """Return the summary of the groups and then their regions, and each one's region, counted from 1; 0 for none."""
    group_count, width = groups.directions.shape
    clusters = k_means(groups.directions, group_count // GROUPS_PER_REGION)
    sums = torch.zeros(int(clusters.max()) + 1, width).index_add_(0, clusters, groups.directions)
    directions = F.normalize(sums)
    cosines = (groups.directions * directions[clusters]).sum(1)

    # A group that is always scored, or that lies far from its cluster's direction, stays at the root.
    min_cosine = max(MIN_COSINE, STRAY_COSINE_RATIO * float(cosines.median()))
    in_region = (groups.slopes > 0) & (cosines > min_cosine)
    used, group_regions = clusters[in_region].unique(return_inverse=True)

    squared_norms = (groups.mean_projections.square() + groups.variances).clamp_min(1e-12)
    lengths = cosines * groups.mean_projections
    slopes = torch.minimum(lengths / squared_norms, REGION_SLOPE_RATIO * cosines * groups.early_stop_slopes)
    terms = MemberTerms(
        slopes=slopes,
        max_offsets=groups.max_offsets,
        mean_projections=lengths,
        log_masses=groups.log_masses,
        variances=squared_norms - lengths.square(),
        early_stop_slopes=slopes,
    )
    regions = aggregate(directions[used], group_regions, terms.select(in_region))

    group_parents = torch.zeros(group_count, dtype=torch.long).masked_scatter(in_region, group_regions + 1)
    parents = F.pad(group_parents, (0, len(used)))
    summary = Summary(*(torch.cat(pair) for pair in zip(groups, regions, strict=True)))
    return summary, parents
