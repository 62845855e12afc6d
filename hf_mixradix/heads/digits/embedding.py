"""An input embedding with a row for each digit, in place of a row for each label."""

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
        gray: Use a reflected Gray code, so that neighbouring labels differ in one row.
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
        self.num_labels = plan.num_labels
        self.embedding_dim = embedding_dim
        self.radices = plan.radices
        self.layout = grid_layout(plan)
        self.first_rows = tuple(itertools.accumulate(self.layout.radices[:-1], initial=0))
        """For each level, where its digits start in `weight`."""
        # The sum of a label's rows has variance 1, as a row of `nn.Embedding` has.
        self.weight = nn.Parameter(torch.randn(sum(self.radices), embedding_dim) / len(self.radices) ** 0.5)

    def forward(self, labels: Tensor) -> Tensor:
        """Return `[..., embedding_dim]` for `[...]` ids; -100, for "no label yet", gives zeros."""
        labels = checked_labels(labels, None, self.layout.shape)
        digits = self.layout.digits(labels.clamp_min(0))
        rows = digits + labels.new_tensor(self.first_rows)
        embeddings = F.embedding(rows, self.weight).sum(-2)
        has_label = (labels != IGNORED).unsqueeze(-1)
        return embeddings * has_label
