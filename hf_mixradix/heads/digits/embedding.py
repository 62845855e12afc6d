"""An input embedding with a row for each digit, in place of a row for each label."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..labels import IGNORED, checked_labels
from ..options import HeadOptions, plan_head
from ..scorer import grid_layout
from ..summed_rows import SummedRows


class MixedRadixEmbedding(SummedRows):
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
        placement = "gray" if gray else "positional"
        options = HeadOptions(kind="independent", radices=radices, label_shape=label_shape, placement=placement)
        plan = plan_head(embedding_dim, num_labels, options)
        super().__init__(plan.radices[::-1], embedding_dim)
        self.num_labels = plan.num_labels
        self.embedding_dim = embedding_dim
        self.radices = plan.radices
        self.layout = grid_layout(plan)
        # The sum of a label's rows has variance 1, as a row of `nn.Embedding` has.
        torch.nn.init.normal_(self.weight, std=len(self.radices) ** -0.5)

    def label_digits(self, ids: Tensor) -> Tensor:
        return self.layout.digits(ids)

    def forward(self, labels: Tensor) -> Tensor:
        """Return `[..., embedding_dim]` for `[...]` ids; -100, for "no label yet", gives zeros."""
        labels = checked_labels(labels, None, self.layout.shape)
        embeddings = self.summed(self.weight, labels.clamp_min(0))
        has_label = (labels != IGNORED).unsqueeze(-1)
        return embeddings * has_label
