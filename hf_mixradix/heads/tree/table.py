"""A table: a row of weights and a bias for each label, or for each prefix of a routing level."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.devices import is_transformed, row_kernels
from ...kernels.products import linear
from ...kernels.reference import BLOCK, NO_LABEL, sparse_rows

# Chosen by hand.
UPDATED_ROWS = 32
"""A sparse gradient keeps this many logits an example, those with the largest gradients, for rows and queries."""
MIN_SPARSE_ROWS = 4 * UPDATED_ROWS
"""`score_all` gives a dense gradient to a table of no more rows than this."""
GATHER_CHUNKS = 16
"""Rows are gathered in about this many chunks, so that the copies are still in the cache when they are multiplied."""
MIN_GATHER_CHUNK = 64
"""In rows an example."""

INT8_MAX = 127


def largest(values: Tensor, k: int) -> Tensor:
    """Return the `[n, k]` columns of the largest of `[n, m]` values, in no order."""
    if torch.compiler.is_compiling() or not values.is_cpu or values.dtype != torch.float32 or is_transformed():
        return values.topk(k, sorted=False).indices
    return row_kernels(values).largest(values, k)


class Table(nn.Module):
    """A linear layer that can also score each example against only some of its rows."""

    def __init__(self, rows: int, width: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))
        if bias:
            self.bias = nn.Parameter(torch.empty(rows))
        else:
            self.register_buffer("bias", torch.zeros(rows))
        self.sparse = False
        """Whether `score` and `read_shared` give sparse gradients."""

    def reset_parameters(self, std: float) -> None:
        self.weight.normal_(std=std)
        self.bias.zero_()

    @property
    def scales(self) -> Tensor:
        """The `[rows, 1]` factors of the stored weights; `[0, 1]` if they need none."""
        return self.bias.new_empty(0, 1)

    @property
    def _has_kernels(self) -> bool:
        return self.weight.is_floating_point() and not torch.compiler.is_compiling()

    def read(self, ids: slice | Tensor | None) -> Tensor:
        """Return the `[..., width]` weights of some rows, or of all."""
        if isinstance(ids, Tensor):
            return F.embedding(ids, self.weight)
        return self.weight if ids is None else self.weight[ids]

    def read_shared(self, ids: slice | Tensor, learns: bool) -> tuple[Tensor, Tensor]:
        """Return the weights and biases of some distinct, ascending rows. Only if it `learns` do they get gradients."""
        if not learns:
            return self.read(ids).detach(), self.bias[ids].detach()
        if self.sparse and self._has_kernels and isinstance(ids, Tensor):
            return _SparseRead.apply(self.weight, ids), _SparseRead.apply(self.bias, ids)
        return self.read(ids), self.bias[ids]

    def forward(self, queries: Tensor, ids: slice | None = None) -> Tensor:
        """Return the fp32 `[n, rows]` logits of `[n, width]` queries, for all rows or for a slice of them."""
        weight = self.read(ids)
        bias = self.bias if ids is None else self.bias[ids]
        return linear(queries, weight, bias.to(queries.dtype)).float()

    def score_all(self, queries: Tensor) -> Tensor:
        """As `forward`. On a CPU a `sparse` table gives a sparse gradient, which saves two matrix products."""
        if self.sparse and queries.is_cpu and len(self.bias) > MIN_SPARSE_ROWS and self._has_kernels:
            return _RowLogits.apply(queries, self.weight, self.bias, None, True)
        return self(queries)

    def score(self, queries: Tensor, ids: Tensor) -> Tensor:
        """Return the fp32 `[n, m]` logits of each query's own `[n, m]` rows. The id -1 gets `NO_LABEL`."""
        if self._has_kernels:
            return _RowLogits.apply(queries, self.weight, self.bias, ids, self.sparse)
        valid_ids = ids.long().clamp_min(0)
        chunk_size = max(MIN_GATHER_CHUNK, valid_ids.shape[1] // GATHER_CHUNKS)
        chunks = valid_ids.split(chunk_size, dim=1)
        products = torch.cat([torch.bmm(queries.unsqueeze(1), self.read(chunk).mT) for chunk in chunks], dim=2)
        biases = F.embedding(valid_ids, self.bias.unsqueeze(1)).squeeze(2)
        logits = products.squeeze(1) + biases
        return logits.float().masked_fill(ids < 0, NO_LABEL)


class Int8Table(Table):
    """A table for prediction only, with symmetric int8 quantisation and one scale for each row."""

    scale: Tensor

    def __init__(self, rows: int, width: int, bias: bool = True) -> None:
        super().__init__(rows, 0, bias)
        del self.weight
        self.register_buffer("weight", torch.empty(rows, width, dtype=torch.int8))
        self.register_buffer("scale", torch.empty(rows, 1))

    @classmethod
    def of(cls, table: Table) -> "Int8Table":
        """Return a quantised copy of a table, which shares its bias."""
        rows, width = table.weight.shape
        quantized = cls(rows, width).to(table.weight.device, table.weight.dtype).train(table.training)
        quantized.bias = table.bias
        chunk_size = max(1, BLOCK // width)
        for first in range(0, rows, chunk_size):
            chunk = slice(first, first + chunk_size)
            weights = table.weight[chunk]
            quantized.scale[chunk] = weights.abs().amax(1, keepdim=True) / INT8_MAX
            scales = quantized.scale[chunk].float().clamp_min(1e-30)
            quantized.weight[chunk] = (weights.float() / scales).round().clamp(-INT8_MAX, INT8_MAX)
        return quantized

    def reset_parameters(self, std: float) -> None:
        self.weight.random_(-INT8_MAX, INT8_MAX + 1)
        self.scale.fill_(std / 64)  # Roughly the standard deviation of those integers.
        self.bias.zero_()

    @property
    def scales(self) -> Tensor:
        return self.scale

    def read(self, ids: slice | Tensor | None) -> Tensor:
        scales = self.scale if ids is None else self.scale[ids]
        return super().read(ids) * scales


class _Context(Protocol):
    """What the functions below use of autograd's context."""

    sparse: bool
    num_rows: int
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


class _SparseRead(torch.autograd.Function):
    """`values[ids]` with a sparse gradient. `F.embedding` can give one to a matrix, but not to a vector of biases."""

    @staticmethod
    def forward(ctx: _Context, values: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.num_rows = len(values)
        return values.index_select(0, ids)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        return sparse_rows(ids, grad.contiguous(), ctx.num_rows), None


class _RowLogits(torch.autograd.Function):
    """Scores rows in place. Autograd's own gather would copy them, and be slower than a flat head.

    With `ids=None` it scores every row, and `sparse` must be true.
    """

    @staticmethod
    def forward(
        ctx: _Context, queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor | None, sparse: bool
    ) -> Tensor:
        ctx.save_for_backward(queries, weight, ids)
        ctx.sparse = sparse
        if ids is None:
            return linear(queries, weight, bias).float()
        return row_kernels(weight).chosen_logits(queries, weight, bias, ids)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, weight, ids = ctx.saved_tensors
        needs_queries, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        kernels = row_kernels(weight)
        # The id -1 needs no masking, since a softmax gives it no gradient.
        grad = grad.contiguous()
        if ctx.sparse and grad.shape[1] > UPDATED_ROWS:
            columns = largest(grad.abs(), UPDATED_ROWS)
            ids = columns if ids is None else ids.gather(1, columns)
            grad = grad.gather(1, columns)

        grad_queries = grad_weight = grad_bias = None
        if needs_queries:
            grad_queries = kernels.query_gradients(weight.detach(), ids, grad)
        if needs_weight or needs_bias:
            valid_ids = ids.long().clamp_min(0)
            grad_weight, grad_bias = kernels.row_gradients(
                queries.detach(), valid_ids, grad.to(weight.dtype), len(weight), ctx.sparse
            )
        return grad_queries, grad_weight, grad_bias, None, None
