"""The fixed beam: descending a tree's routing levels to the labels that are worth scoring."""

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
    """Descend the routing levels, keeping the `beam` best prefixes of each.

    Args:
        include: The `[n, levels]` digits of a label whose prefixes are kept whatever they score. They come first, so
            on each level its digit is its column.
    """
    prefixes, seen = queries.new_zeros(queries.shape[0], 1, dtype=torch.long), []
    for level, table in enumerate(routing):
        children = layout.below(level, prefixes).flatten(1)
        if level:
            logits = table.score(queries, children)
        else:
            logits = table.score_all(queries)
            if not layout.gapless[0]:
                logits = F.pad(logits, (0, children.shape[1] - logits.shape[1])).masked_fill(children < 0, NO_LABEL)
        seen.append(logits)
        ranked = logits.detach() if include is None else logits.detach().scatter(1, include[:, level, None], torch.inf)
        columns = largest(ranked, min(beam, ranked.shape[1]))
        if include is not None:
            columns = columns.gather(1, ranked.gather(1, columns).argsort(descending=True))
        prefixes = children.gather(1, columns)
    return Candidates(layout.below(len(routing), prefixes).flatten(1), seen)
