"""Making what `cpu_search` reads: a four-bit copy of the rows, below an index of their groups."""

import ctypes
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bounds import LEAST_FIT, LEAST_K, STRAY_FIT, Rows, Summary, Weights, combined, members, sample_of, summarise
from ..reference import BLOCK, NO_LABEL
from .compiling import view
from .exact import Scores
from .four_bits import new_tiles, pack, rounded
from .kmeans import k_means, nearest
from .rescoring import OUTLIER_TERMS, Copy, new_work
from .search import search
from .simd import LANES

OUTLIER = 10.0
MOST_OUTLIERS = 8
"""A language model's features have a few huge columns, whose rounding would swamp the rest. Those that are this many
times the median in the typical query are kept in fp32. The summaries leave them out, so every group is then scored."""
EXAMPLES_AT_ONCE = 64
"""These share each read of the projection, of the index's top, and of a scanned tile."""
FLAT_GROUPS = 2**10
GROUPS_PER_REGION = 24
"""More groups than the first are gathered into *regions* of about this many, which are passed over as groups are."""
LENIENCE = 1.5
"""A region goes by its groups' typical labels, since their worst would keep nearly every region open. But a label that
is this many times worse, such as one with a long row, still counts."""


class Prefilter(Scores):
    """A tree's search over one version of its rows.

    Args:
        groups: `[groups, size]` labels, padded with -1.
        live: The tensors that exact logits are computed from.
    """

    def __init__(self, rows: Rows, groups: Tensor, typical_query: Tensor, live: Weights) -> None:
        super().__init__(live)
        mean_row = sample_of(rows).mean(0)
        # Plain rows are usually all scanned, and even groups then waste the least room.
        homes, summary = summarise(rows, groups, mean_row, typical_query, nearest if len(live.projection) else None)
        if len(summary.slopes) and all(term.isfinite().all() for term in summary) and not rows.bias.isnan().any():
            # Digits cannot be trained, so nothing writes to them behind a tensor's back.
            checked = isinstance(live.rows, Tensor)
            self.kernel, self.copy = search, _copy(rows, homes, summary, mean_row, typical_query, checked)
            self.examples_at_once = max(1, min(EXAMPLES_AT_ONCE, 2**17 // self.copy.top))
        else:  # Such weights cannot be rounded, so every label is scored.
            self.examples_at_once = 1
        del homes, summary
        _return_freed_memory()

    def new_work(self, size: int, k: int, scan: bool) -> Any:
        if self.copy is None:
            return super().new_work(size, k, scan)
        return new_work(size, k if scan else max(k, LEAST_K), self.live, self.copy)

    def microseconds(self, scan: bool) -> float:
        return 10 + len(self.live.bias) / (1000 if scan else 20_000)


def _return_freed_memory() -> None:
    """Glibc would keep what building has freed, which can be as much again as the copy."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _copy(rows: Rows, homes: Tensor, groups: Summary, mean_row: Tensor, typical_query: Tensor, checked: bool) -> Copy:
    summary, nodes, labels, spans, top = _index(groups, homes)
    width, sizes = len(mean_row), typical_query.abs()
    outliers = sizes.topk(min(MOST_OUTLIERS, width)).indices
    outliers = outliers[sizes[outliers] > OUTLIER * sizes.median()]
    ordinary = torch.ones(width).index_fill_(0, outliers, 0)
    probe = torch.randn(width, generator=torch.Generator().manual_seed(0))

    codes = new_tiles(len(nodes) + len(labels), width)
    directions, steps = rounded(summary.directions.mul_(ordinary))
    pack(directions.to(torch.int8)[nodes.flatten()], codes[: len(nodes)])
    directions *= steps[:, None]
    runs = (1 / slopes.clamp_min(1e-9) for slopes in (summary.slopes, summary.hasty_slopes))
    ceilings = summary.ceilings.where(summary.slopes > 0, -NO_LABEL)
    bounds = torch.stack([steps, *runs, ceilings, summary.lengths, summary.masses, summary.variances], 1)
    bounds = torch.cat([bounds, bounds.new_tensor([[0, 0, 0, NO_LABEL, 0, NO_LABEL, 0]])])  # For the node -1.

    terms = torch.empty(len(labels), OUTLIER_TERMS + len(outliers), LANES)
    checks = torch.empty(len(labels) * checked, LANES, 2)
    step = max(1, BLOCK // 16 // LANES // width)
    for first in range(0, len(labels), step):
        own = labels[first : first + step].long()
        weights, shared = rows.read(own.clamp_min(0)).float(), directions[homes[own[:, 0]]].unsqueeze(1)
        offsets = weights @ typical_query + rows.bias[own]
        probed, exact = weights @ probe + offsets, weights.sub_(mean_row)[..., outliers].unbind(2)
        along = torch.bmm(weights.index_fill_(2, outliers, 0), shared.mT).bfloat16()
        if checked:
            checks[first : first + step] = torch.stack([probed, 1e-3 * (probed.abs() + weights.norm(dim=2)) + 1e-5], 2)
        # What a row shares with its group is known already, so the bits go to the rest.
        whole, steps = rounded(weights.addcmul_(along.float(), shared, value=-1), torch.bfloat16)
        pack(whole.flatten(0, 1), codes[len(nodes) + first :][: len(own)])
        halves = torch.cat([steps, along.squeeze(2)], 1).view(torch.float32)
        terms[first : first + step] = torch.stack([offsets.masked_fill(own < 0, 2 * NO_LABEL), halves, *exact], 1)

    return Copy(
        codes,
        view(bounds[nodes].mT),
        view(F.pad(spans, (0, 0, 0, 1))[nodes]),
        view(labels),
        view(terms),
        view(checks),
        view(torch.stack([typical_query, mean_row, probe + typical_query, ordinary])),
        view(outliers),
        top,
        groups=len(groups.slopes),
        offset=float(groups.ceilings.median()),
        chance=math.sqrt(2 * math.log(len(homes)) * (groups.lengths.square() + groups.variances).median()),
    )


def _index(groups: Summary, homes: Tensor) -> tuple[Summary, Tensor, Tensor, Tensor, int]:
    """Arrange groups as the *nodes* of an index, given the `[labels]` group of each label.

    Returns:
        The summary of the groups and then of any regions; those nodes, and the labels, each as `[tiles, 16]` padded
        with -1; the `[nodes, 2]` span of tiles below each node; and how many tiles have no region above them.
    """
    count = len(groups.slopes)
    summary, parents = _with_regions(groups) if count > FLAT_GROUPS else (groups, torch.zeros(count, dtype=torch.long))
    nodes, firsts = members(parents, 1 + len(parents) - count, LANES)
    places = parents[:count].argsort(stable=True).argsort()  # A scan then reads the labels' tiles in order.
    labels, starts = members(places[homes].where(homes >= 0, -1), count, LANES)
    spans = torch.cat([(starts + len(nodes)).unfold(0, 2, 1)[places], firsts.unfold(0, 2, 1)[1:]])
    return summary, nodes.long(), labels, spans.int(), int(firsts[1])


def _with_regions(groups: Summary) -> tuple[Summary, Tensor]:
    """Return the summary of groups and regions, and the region above each, counted from 1; 0 for none."""
    homes = k_means(groups.directions, len(groups.slopes) // GROUPS_PER_REGION)
    directions = F.normalize(
        torch.zeros(int(homes.max()) + 1, groups.directions.shape[1]).index_add_(0, homes, groups.directions)
    )
    fits = (groups.directions * directions[homes]).sum(1)
    inside = (groups.slopes > 0) & (fits > max(LEAST_FIT, STRAY_FIT * float(fits.median())))
    used, homes = homes[inside].unique(return_inverse=True)
    squares, lengths = (groups.lengths.square() + groups.variances).clamp_min(1e-12), fits * groups.lengths
    slopes = torch.minimum(lengths / squares, LENIENCE * fits * groups.hasty_slopes)
    terms = slopes, groups.ceilings, lengths, groups.masses, squares - lengths.square(), slopes
    regions = combined(directions[used], homes, *(term[inside] for term in terms))
    parents = F.pad(torch.zeros_like(inside, dtype=torch.long).masked_scatter(inside, homes + 1), (0, len(used)))
    return Summary(*map(torch.cat, zip(groups, regions, strict=True))), parents
