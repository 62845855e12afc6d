"""The table of n-grams: which ones it knows, and a vector for each, of which a text reads only a few."""

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...heads.torch_utils import broadcast_tensors
from ...kernels import ngrams
from ...kernels.devices import row_kernels

START_DEVIATION = 0.02
BUCKETS_PER_ROW = 2


class NgramTable(nn.Module):
    """Sums the weighted rows of a text's n-grams. It starts as a random projection, which keeps similar texts close."""

    codes: Tensor
    keys: Tensor
    starts: Tensor
    idf: Tensor
    digit_sizes: list[int] | None = None
    """Those of a compressed table's rows."""

    def __init__(self, characters: int, rows: int, width: int) -> None:
        super().__init__()
        self.register_buffer("codes", torch.zeros(characters, ngrams.LONGEST + ngrams.WORD_PLACES, dtype=torch.long))
        self.register_buffer("keys", torch.zeros(rows, dtype=torch.long))
        self.register_buffer("starts", torch.zeros(BUCKETS_PER_ROW * rows + 1, dtype=torch.int32))
        self.register_buffer("idf", torch.ones(rows))
        self.weight = nn.Parameter(torch.empty(rows, width))
        self.sparse = False
        """Whether the gradient is sparse."""

    @property
    def vocabulary(self) -> ngrams.Vocabulary:
        return ngrams.Vocabulary(self.codes, self.keys, self.starts, self.idf)

    def broadcast(self) -> None:
        """Give every process the first one's table, since each drew its own random start."""
        broadcast_tensors(self)

    def forward(self, ids: Tensor, dropout: float) -> Tensor:
        """Return `[n, width]` sums for `[n, length]` character ids. Training leaves out a `dropout` share of rows."""
        compiled = ids.is_cpu and not torch.compiler.is_compiling()
        if compiled and (highest := ids.numpy().max(initial=0)) >= len(self._buffers["codes"]):  # type: ignore[arg-type]
            raise ValueError(
                f"input_ids holds {highest}, but this model knows {len(self.codes)} characters; "
                "use the tokenizer that was made with it"
            )
        if compiled and not (self.training or torch.is_grad_enabled()) and (arrays := self._arrays()):
            return _cpu().row_sums(ids.long().contiguous().numpy(), 1 / START_DEVIATION, *arrays)
        rows, weights = (_cpu() if compiled else ngrams).weighted_rows(ids, self.vocabulary)
        if self.training and dropout:
            kept = torch.rand_like(weights) >= dropout
            rows, weights = rows.where(kept, -1), weights * kept / (1 - dropout)
        return self._sums(rows, weights / START_DEVIATION)

    def _sums(self, rows: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(self.weight.dtype)
        if torch.compiler.is_compiling():
            return torch.bmm(weights.unsqueeze(1), F.embedding(rows.clamp_min(0), self.weight)).squeeze(1)
        return _RowSums.apply(self.weight, rows, weights, self.sparse)

    def _arrays(self) -> list[Any] | None:
        """Return the last arguments of `row_sums`. Making them takes longer than reading a text."""
        if (stored := self._stored()) is None:
            return None
        # A view keeps its memory alive, so no other tensor can come to have the same address.
        stored += self._buffers.values()
        addresses = [tensor.data_ptr() for tensor in stored]
        if (known := _views.get(self)) is None or known[0] != addresses:
            known = _views[self] = addresses, [*self._viewed(), *map(_cpu().view, self.vocabulary)]
        return known[1]

    def _stored(self) -> list[Any] | None:
        """Return the tensors that hold the rows, if those are plain fp32."""
        weight: Any = self._parameters.get("weight")
        # `isinstance` would also accept a DTensor or any other tensor subclass that is only flagged as a parameter.
        if issubclass(type(weight), nn.Parameter) and weight.dtype == torch.float32:
            return [weight]
        return None

    def _viewed(self) -> list[Any]:
        """Return the width, and views of the rows and of their scales."""
        return [self.weight.shape[1], _cpu().view(self.weight), torch.empty(0, 1).numpy()]


_views: weakref.WeakKeyDictionary[NgramTable, tuple[list[int], list[Any]]] = weakref.WeakKeyDictionary()


@functools.cache
def _cpu() -> Any:
    from ...kernels.cpu import ngrams as cpu_ngrams  # Numba takes a while to import.

    return cpu_ngrams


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
