"""A table: a row of weights and a bias for each label, or for each prefix of a routing level."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.devices import is_transformed, row_kernels
from ...kernels.products import linear
from ...kernels.reference import BLOCK, NO_LABEL

GATHERED_ROWS = 64
UPDATED_ROWS = 32
"""A sparse gradient keeps this many logits an example, those with the largest gradients, for rows and queries."""


def largest(values: Tensor, k: int) -> Tensor:
    """Return the `[n, k]` columns of the largest of `[n, m]` values, in no order."""
    if torch.compiler.is_compiling() or not (values.is_cpu and values.dtype == torch.float32) or is_transformed():
        return values.topk(k, sorted=False).indices
    return row_kernels(values).largest(values, k)


class Table(nn.Module):
    """A linear layer of which an example needs only some rows."""

    def __init__(self, rows: int, width: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))
        if bias:
            self.bias = nn.Parameter(torch.empty(rows))
        else:
            self.register_buffer("bias", torch.zeros(rows))
        self.sparse = False
        """Whether `score` gives sparse gradients."""

    def reset_parameters(self, std: float) -> None:
        self.weight.normal_(std=std)
        self.bias.zero_()

    @property
    def scales(self) -> Tensor:
        """The `[rows, 1]` factors of the stored weights; no rows if they need none."""
        return self.bias.new_empty(0, 1)

    def read(self, ids: slice | Tensor | None) -> Tensor:
        """Return the weights of some rows, or of all."""
        if isinstance(ids, Tensor):
            return F.embedding(ids, self.weight)
        return self.weight if ids is None else self.weight[ids]

    def forward(self, queries: Tensor, ids: slice | None = None) -> Tensor:
        """Return fp32 `[n, rows]` logits for `[n, width]` queries."""
        return linear(queries, self.read(ids), (self.bias if ids is None else self.bias[ids]).to(queries.dtype)).float()

    def score_all(self, queries: Tensor) -> Tensor:
        """Do as `forward`, but on a CPU with a sparse gradient if the table gives those, which spares two products."""
        if self.sparse and queries.is_cpu and len(self.bias) > 4 * UPDATED_ROWS and self._has_kernels:
            return _ChosenRows.apply(queries, self.weight, self.bias, None, True)
        return self(queries)

    @property
    def _has_kernels(self) -> bool:
        return self.weight.is_floating_point() and not torch.compiler.is_compiling()

    def score(self, queries: Tensor, ids: Tensor) -> Tensor:
        """Return the fp32 logits of each query's own rows, `[n, m]`; the id -1 gets `NO_LABEL`."""
        if self._has_kernels:
            return _ChosenRows.apply(queries, self.weight, self.bias, ids, self.sparse)
        real = ids.long().clamp_min(0)
        # In pieces, so that the copied rows are still in the cache when they are multiplied.
        pieces = real.split(max(GATHERED_ROWS, real.shape[1] // 16), dim=1)
        products = torch.cat([torch.bmm(queries.unsqueeze(1), self.read(part).mT) for part in pieces], dim=2)
        logits = products.squeeze(1) + F.embedding(real, self.bias.unsqueeze(1)).squeeze(2)
        return logits.float().masked_fill(ids < 0, NO_LABEL)


class Int8Table(Table):
    """A table for prediction only, whose rows are held as int8 with one scale each."""

    scale: Tensor

    def __init__(self, rows: int, width: int, bias: bool = True) -> None:
        super().__init__(rows, 0, bias)
        del self.weight
        self.register_buffer("weight", torch.empty(rows, width, dtype=torch.int8))
        self.register_buffer("scale", torch.empty(rows, 1))

    @classmethod
    def of(cls, table: Table) -> "Int8Table":
        rows, width = table.weight.shape
        quantized = cls(rows, width).to(table.weight.device, table.weight.dtype).train(table.training)
        quantized.bias = table.bias
        step = max(1, BLOCK // width)
        parts = (tensor.split(step) for tensor in (table.weight, quantized.weight, quantized.scale))
        for source, weight, scale in zip(*parts, strict=True):
            scale.copy_(source.abs().amax(1, keepdim=True) / 127)
            weight.copy_((source.float() / scale.float().clamp_min(1e-30)).round().clamp(-127, 127))
        return quantized

    def reset_parameters(self, std: float) -> None:
        self.weight.random_(-127, 128)
        self.scale.fill_(std / 64)
        self.bias.zero_()

    @property
    def scales(self) -> Tensor:
        return self.scale

    def read(self, ids: slice | Tensor | None) -> Tensor:
        return super().read(ids) * (self.scale if ids is None else self.scale[ids])


class _ChosenRows(torch.autograd.Function):
    """Scores rows where they lie. Autograd's own gather would copy them, and be slower than a flat head."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor | None, sparse: bool) -> Tensor:
        ctx.save_for_backward(queries, weight, ids)
        ctx.sparse = sparse
        if ids is None:
            return linear(queries, weight, bias).float()
        return row_kernels(weight).chosen_logits(queries, weight, bias, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, weight, ids = ctx.saved_tensors
        grad = grad.contiguous()  # A softmax gives none to the id -1.
        if ctx.sparse and grad.shape[1] > UPDATED_ROWS:
            columns = largest(grad.abs(), UPDATED_ROWS)
            ids, grad = columns if ids is None else ids.gather(1, columns), grad.gather(1, columns)
        to_queries = to_weight = to_bias = None
        if ctx.needs_input_grad[0]:
            to_queries = row_kernels(weight).query_gradients(weight.detach(), ids, grad)
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            ids, grad = ids.long().clamp_min(0), grad.to(weight.dtype)
            to_weight, to_bias = row_kernels(weight).row_gradients(queries.detach(), ids, grad, len(weight), ctx.sparse)
        return to_queries, to_weight, to_bias, None, None
