"""The table of n-gram vectors, of which a text reads only a few rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.devices import row_kernels

START_DEVIATION = 0.02


class NgramTable(nn.Module):
    """Sums weighted rows. It starts as a random projection, which already keeps similar texts close."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))
        self.sparse = False
        """Whether the gradient is sparse."""

    def forward(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return `[n, width]` sums for `[n, m]` rows and weights. The row -1 must have the weight 0."""
        weights = weights.to(self.weight.dtype) / START_DEVIATION
        if torch.compiler.is_compiling():
            return torch.bmm(weights.unsqueeze(1), F.embedding(rows.clamp_min(0), self.weight)).squeeze(1)
        return _RowSums.apply(self.weight, rows, weights, self.sparse)


class _RowSums(torch.autograd.Function):
    """The transpose of scoring a label table's chosen rows, so it runs on the kernels of that one's gradients."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.count, ctx.sparse, ctx.kernels = len(table), sparse, row_kernels(table)
        return ctx.kernels.query_gradients(table.detach(), rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights = ctx.saved_tensors
        grad, rows = grad.to(weights.dtype), rows.long().clamp_min(0)
        return ctx.kernels.row_gradients(grad, rows, weights, ctx.count, ctx.sparse)[0], None, None, None
