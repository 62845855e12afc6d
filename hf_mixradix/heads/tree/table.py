"""One level of a tree: a row of weights for each prefix, and kernels that score chosen rows without copying them."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..digits.walk import NO_LABEL
from ..limits import BLOCK

GATHERED_ROWS = 64
UPDATED_ROWS = 64
"""A sparse gradient keeps this many rows an example: those whose logits have the largest gradients."""


class Level(nn.Module):
    """A linear layer of which an example needs only some rows."""

    def __init__(self, rows: int, width: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))
        if bias:
            self.bias = nn.Parameter(torch.empty(rows))
        else:
            self.register_buffer("bias", torch.zeros(rows))
        self.sparse = False
        """Whether `chosen` gives sparse gradients."""

    def reset_parameters(self, std: float) -> None:
        self.weight.normal_(std=std)
        self.bias.zero_()

    def read(self, rows: slice | Tensor | None) -> Tensor:
        """Return the weights of some rows, or of all."""
        if isinstance(rows, Tensor):
            return F.embedding(rows, self.weight)
        return self.weight if rows is None else self.weight[rows]

    def forward(self, features: Tensor, rows: slice | None = None) -> Tensor:
        """Return fp32 `[n, rows]` logits for `[n, width]` features."""
        return F.linear(features, self.read(rows), self.bias if rows is None else self.bias[rows]).float()

    def chosen(self, features: Tensor, rows: Tensor) -> Tensor:
        """Return the fp32 logits of `[n, m]` rows, where -1 gets `NO_LABEL`."""
        real = rows.long().clamp_min(0)
        if torch.compiler.is_compiling() or not self.weight.is_floating_point():
            # In pieces, so that the copied rows are still in the cache when they are multiplied.
            pieces = real.split(max(GATHERED_ROWS, real.shape[1] // 16), dim=1)
            products = torch.cat([torch.bmm(features.unsqueeze(1), self.read(ids).mT) for ids in pieces], dim=2)
            logits = (products.squeeze(1) + F.embedding(real, self.bias.unsqueeze(1)).squeeze(2)).float()
        else:
            logits = _ChosenRows.apply(features, self.weight, self.bias, real, self.sparse)
        return logits.masked_fill(rows < 0, NO_LABEL)


class QuantizedLevel(Level):
    """A level for prediction only, whose rows are held as int8 with one scale each."""

    scale: Tensor

    def __init__(self, rows: int, width: int, bias: bool = True) -> None:
        super().__init__(rows, 0, bias)
        del self.weight
        self.register_buffer("weight", torch.empty(rows, width, dtype=torch.int8))
        self.register_buffer("scale", torch.empty(rows, 1))

    @classmethod
    def of(cls, level: Level) -> "QuantizedLevel":
        rows, width = level.weight.shape
        quantized = cls(rows, width).to(level.weight.device, level.weight.dtype).train(level.training)
        quantized.bias = level.bias
        step = max(1, BLOCK // width)
        parts = (tensor.split(step) for tensor in (level.weight, quantized.weight, quantized.scale))
        for source, weight, scale in zip(*parts, strict=True):
            scale.copy_(source.abs().amax(1, keepdim=True) / 127)
            weight.copy_((source.float() / scale.float().clamp_min(1e-30)).round().clamp(-127, 127))
        return quantized

    def reset_parameters(self, std: float) -> None:
        self.weight.random_(-127, 128)
        self.scale.fill_(std / 64)
        self.bias.zero_()

    def read(self, rows: slice | Tensor | None) -> Tensor:
        return super().read(rows) * (self.scale if rows is None else self.scale[rows])


def _row_products(features: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    """Return `weight[rows[i, j]] @ features[i]` as `[n, m]`."""
    n, m = rows.shape
    if features.is_cpu and weight.dtype == torch.float32 and 0 < m <= len(weight):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # "Sparse CSR tensor support is in beta state"
            starts, size = torch.arange(n + 1) * m, (n, len(weight))
            pattern = torch.sparse_csr_tensor(starts, rows.flatten(), torch.zeros(n * m), size, check_invariants=False)
        return torch.sparse.sampled_addmm(pattern, features, weight.T, beta=0).values().view(n, m)
    # On a CPU the copied rows should stay in the cache; elsewhere each piece costs kernel launches.
    step = max(1, (BLOCK // 4 if features.is_cpu else BLOCK * 64) // (m * weight.shape[1]))
    pieces = zip(rows.split(step), features.split(step), strict=True)
    return torch.cat([torch.bmm(F.embedding(ids, weight), x.unsqueeze(-1)).squeeze(-1) for ids, x in pieces])


class _ChosenRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, rows: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(features, weight, rows)
        ctx.sparse = sparse
        return (_row_products(features, weight, rows) + bias[rows]).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, rows = ctx.saved_tensors
        grad = grad.to(weight.dtype).contiguous()
        to_features = to_weight = to_bias = None
        if ctx.needs_input_grad[0]:
            to_features = F.embedding_bag(rows, weight.detach(), per_sample_weights=grad, mode="sum")
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            to_weight, to_bias = _row_gradients(features.detach(), rows, grad, len(weight), ctx.sparse)
        return to_features, to_weight, to_bias, None, None


def _row_gradients(features: Tensor, rows: Tensor, grad: Tensor, count: int, sparse: bool) -> tuple[Tensor, Tensor]:
    """Sum each row's examples, weighed by `grad` `[n, m]`, in one bag a row."""
    if sparse and rows.shape[1] > UPDATED_ROWS:
        largest = grad.abs().topk(UPDATED_ROWS, sorted=False).indices
        rows, grad = rows.gather(1, largest), grad.gather(1, largest)
    ordered, order = rows.flatten().sort(stable=True)
    touched = ordered.unique_consecutive() if sparse else torch.arange(count, device=rows.device)
    starts, examples, weights = torch.searchsorted(ordered, touched), order // rows.shape[1], grad.flatten()[order]
    to_weight, to_bias = (
        F.embedding_bag(examples, source, starts, per_sample_weights=weights, mode="sum")
        for source in (features.contiguous(), features.new_ones(len(features), 1))
    )
    if not sparse:
        return to_weight, to_bias.squeeze(1)
    return sparse_rows(touched, to_weight, count), sparse_rows(touched, to_bias.squeeze(1), count)


def sparse_rows(rows: Tensor, values: Tensor, count: int) -> Tensor:
    """Return a sparse tensor of `count` rows that holds `values` in the distinct, ascending `rows`."""
    size = (count, *values.shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, size, is_coalesced=True, check_invariants=False)


def gradient_rows(grad: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return the distinct rows of a sparse gradient and their values; for a dense one, None and itself."""
    if not grad.is_sparse:
        return None, grad
    rows, values = grad._indices()[0], grad._values()
    # Autograd forgets that a gradient is coalesced, and checking costs far less than doing it again.
    if bool((rows[1:] > rows[:-1]).all()):
        return rows, values
    rows, members = rows.unique(return_inverse=True)
    return rows, values.new_zeros(len(rows), *values.shape[1:]).index_add_(0, members, values)
