"""The input side of the compression: a label enters a model as its digits."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..labels import IGNORED, checked_labels
from ..options import HeadOptions, plan_head
from ..scorer import grid_layout


class MixedRadixEmbedding(nn.Module):
    """Embeds a label as the sum of one row for each of its digits, so 360 labels need 17 rows.

    Args:
        radices: As for a head; the default has the least sum.
        label_shape: As for a head.
        gray: Use reflected Gray digits, so that neighbouring labels differ in one row.
    """

    def __init__(
        self,
        num_labels: int | None,
        embedding_dim: int,
        *,
        radices: Sequence[int] | None = None,
        label_shape: Sequence[int] | None = None,
        gray: bool = False,
    ) -> None:
        super().__init__()
        placement = "gray" if gray else "positional"
        options = HeadOptions(kind="independent", radices=radices, label_shape=label_shape, placement=placement)
        plan = plan_head(embedding_dim, num_labels, options)
        self.layout, self.radices = grid_layout(plan), plan.radices
        self.num_labels, self.embedding_dim = plan.num_labels, embedding_dim
        self.firsts = tuple(itertools.accumulate(self.layout.radices[:-1], initial=0))
        self.weight = nn.Parameter(torch.randn(sum(self.radices), embedding_dim) / len(self.radices) ** 0.5)

    def forward(self, labels: Tensor) -> Tensor:
        """Return `[..., embedding_dim]` for `[...]` ids; -100, for "no label yet", gives zeros."""
        labels = checked_labels(labels, None, self.layout.shape)
        rows = self.layout.digits(labels.clamp_min(0)) + labels.new_tensor(self.firsts)
        return F.embedding(rows, self.weight).sum(-2) * (labels != IGNORED).unsqueeze(-1)
