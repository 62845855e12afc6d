"""Beam search down a tree's routing levels, to the labels that are worth scoring. The beam has a fixed width."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.reference import NO_LABEL
from ..layout import TableLayout
from .table import Table, largest


class Candidates(NamedTuple):
    labels: Tensor
    """`[n, beam * radix]`: the labels below the beam, padded with -1."""
    routing: list[Tensor]
    """For each level above the labels, the `[n, children]` logits that the beam was chosen from."""


def candidates(
    layout: TableLayout, routing: Sequence[Table], queries: Tensor, beam: int, include: Tensor | None = None
) -> Candidates:
    """Descend the routing levels for `[n, width]` queries, keeping the `beam` best prefixes of each.

    Args:
        include: The `[n, levels]` digits of a label whose prefixes are kept whatever they score. They come first, so
            on each level its digit is its column.
    """
    prefixes = queries.new_zeros(queries.shape[0], 1, dtype=torch.long)
    level_logits = []
    for level, table in enumerate(routing):
        children = layout.below(level, prefixes).flatten(1)  # [n, beam * radix]
        logits = _top_logits(layout, table, queries, children) if level == 0 else table.score(queries, children)
        level_logits.append(logits)
        forced_columns = None if include is None else include[:, level, None]
        columns = _best_columns(logits.detach(), beam, forced_columns)
        prefixes = children.gather(1, columns)
    labels = layout.below(len(routing), prefixes).flatten(1)
    return Candidates(labels, level_logits)


def _top_logits(layout: TableLayout, table: Table, queries: Tensor, children: Tensor) -> Tensor:
    """Score the top level. Every query has the same children there, so one matrix product does it."""
    logits = table.score_all(queries)
    if layout.gapless[0]:
        return logits
    padded = F.pad(logits, (0, children.shape[1] - logits.shape[1]))
    return padded.masked_fill(children < 0, NO_LABEL)


def _best_columns(logits: Tensor, beam: int, forced_columns: Tensor | None) -> Tensor:
    """Return the `[n, beam]` columns with the highest logits, starting with the `[n, 1]` forced ones."""
    beam = min(beam, logits.shape[1])
    if forced_columns is None:
        return largest(logits, beam)
    logits = logits.scatter(1, forced_columns, torch.inf)
    columns = largest(logits, beam)
    best_first = logits.gather(1, columns).argsort(descending=True)
    return columns.gather(1, best_first)
