"""Rows that are written as digits of radix 256: one more form of a table, for prediction only."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.bounds import PART, RADIX, RUN, Digits
from ...kernels.devices import is_transformed
from ...kernels.reference import BLOCK
from ..digit_sizes import MAX_PASSES
from .table import Table

PASSES_PER_BIT = PART // 8
ERROR_LEFT = 0.54
"""The share of the squared error that one more pass leaves."""
MORE_PASSES = 4
"""A row gets at most this many more than the mean, since each pass has centres of its own to be saved."""


def dealt_passes(importance: Tensor, bits: float) -> Tensor:
    """Return each row's passes, given the log of what its error costs, so that a weight gets `bits` on average."""
    wanted, ideal = PASSES_PER_BIT * bits, importance.float().cpu() / -math.log(ERROR_LEFT)
    ideal, low, high = (ideal - ideal.median()).nan_to_num(0).clamp(-MAX_PASSES, MAX_PASSES), 0.0, 3.0 * MAX_PASSES

    def passes(level: float) -> Tensor:
        return (ideal + level - MAX_PASSES).round().clamp(1, min(MAX_PASSES, int(wanted) + MORE_PASSES))

    for _ in range(16):
        middle = (low + high) / 2
        low, high = (low, middle) if passes(middle).mean() > wanted else (middle, high)
    return passes(low).long()


class DigitRows(nn.Module):
    """Holds `Digits`, whose digits are `weight`, and a bfloat16 scale for each row.

    Args:
        sizes: The most passes that a row has, and the passes of all rows together.
    """

    weight: Any
    starts: Tensor
    offsets: Tensor
    centres: Tensor
    scale: Tensor
    sketched_together = 256
    """For `Watch`, whose sketch of each row would be larger than the row."""

    def __init__(self, rows: int, width: int, sizes: Sequence[int]) -> None:
        nn.Module.__init__(self)
        self.width, (most, total), parts = width, sizes, -(-width // PART)
        self.register_buffer("weight", torch.zeros(total, parts, dtype=torch.uint8))
        self.register_buffer("starts", torch.arange(0, rows + 1, RUN, dtype=torch.int32))
        self.register_buffer("offsets", (torch.arange(rows + 1) % RUN).byte())
        self.register_buffer("centres", torch.zeros(most, parts, RADIX, PART, dtype=torch.int8))
        self.register_buffer("scale", torch.zeros(rows, 1, dtype=torch.bfloat16))
        # Transformers finds a model's device and dtype from its parameters, and n-grams have no others.
        self.steps = nn.Parameter(torch.zeros(most, parts), requires_grad=False)

    @classmethod
    def fitted(cls, read: Callable[[Tensor], Tensor], passes: Tensor, like: Tensor) -> Self:
        """Write as digits the rows that `read` gives for some ids, with the width, dtype and device of `like`."""
        from ...kernels.cpu.digit_fitting import fit_digits  # Numba takes a while to import.

        digits, scales = fit_digits(lambda ids: read(ids.to(like.device)).float().cpu(), like.shape[1], passes)
        table = cls(len(passes), like.shape[1], (len(digits.centres), len(digits.digits)))
        table.weight, table.starts, table.offsets, table.centres, steps = digits
        table.steps.data, table.scale = steps.to(like.dtype), scales.bfloat16()
        return table.to(like.device)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Keep the numbers of each row in bfloat16 under `to(dtype)`, which every model's constructor calls."""
        super()._apply(fn, recurse)
        for name in self._buffers.keys() & {"scale", "bias"}:
            setattr(self, name, getattr(self, name).bfloat16())
        return self

    @property
    def sizes(self) -> list[int]:
        return [len(self.centres), len(self.weight)]

    @property
    def digits(self) -> Digits:
        return Digits(self.weight, self.starts, self.offsets, self.centres, self.steps)

    def read(self, ids: slice | Tensor | None) -> Tensor:
        """Return the weights of some rows, or of all."""
        if not isinstance(ids, Tensor):
            span = (ids or slice(None)).indices(len(self.scale))
            ids = torch.arange(*span, dtype=torch.long, device=self.scale.device)  # Older exporters would give floats.
        scales = self.scale[ids].to(self.steps.dtype)
        if ids.is_cpu and not (torch.compiler.is_compiling() or is_transformed()):
            from ...kernels.cpu.tables import read_digits

            rows = read_digits(self.viewed(), ids.flatten(), scales.flatten(), self.width)
            return rows.view(*ids.shape, self.width).to(scales.dtype)
        ids = ids.long().where(ids >= 0, ids + len(self.scale))
        at, ends = (self.starts[rows // RUN].long() + self.offsets[rows].long() for rows in (ids, ids + 1))
        shifts, total = RADIX * torch.arange(self.weight.shape[1], device=ids.device), scales.new_zeros(())
        for turn in range(len(self.centres)):
            digits = F.embedding((at + turn).clamp_max(len(self.weight) - 1), self.weight).long() + shifts
            centres = (self.centres[turn].to(scales.dtype) * self.steps[turn, :, None, None]).flatten(0, 1)
            total = total + F.embedding(digits, centres).flatten(-2) * (at + turn < ends).unsqueeze(-1)
        return total[..., : self.width] * scales

    def viewed(self) -> Any:
        """Return the digits as the CPU's kernels read them. Checking them takes longer than reading a few rows."""
        from ...kernels.cpu.tables import viewed

        stamps = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in self.digits]
        if (known := _views.get(self)) is None or known[0] != stamps:
            known = _views[self] = stamps, viewed(self.digits)
        return known[1]


_views: weakref.WeakKeyDictionary[DigitRows, tuple[list[Any], Any]] = weakref.WeakKeyDictionary()


class DigitTable(DigitRows, Table):
    """A table whose logit for a row is a sum of one logit for each of its digits."""

    def __init__(self, rows: int, width: int, sizes: Sequence[int]) -> None:
        super().__init__(rows, width, sizes)
        self.register_buffer("bias", torch.zeros(rows, dtype=torch.bfloat16))
        self.sparse = False

    def reset_parameters(self, std: float) -> None:
        """Leave the rows at zero: only loading or `fitted` can fill them."""

    @property
    def scales(self) -> Tensor:
        return self.scale

    def forward(self, queries: Tensor, ids: slice | None = None) -> Tensor:
        if torch.compiler.is_compiling():
            return super().forward(queries, ids)
        # In pieces, so that the rows are never all written out, and are still in the cache when they are multiplied.
        rows = range(len(self.bias))[ids or slice(None)]
        step = max(1, (BLOCK // 16 if queries.is_cpu else BLOCK * 16) // self.width)
        pieces = (rows[first : first + step] for first in range(0, len(rows), step))
        return torch.cat([Table.forward(self, queries, slice(one.start, one.stop, one.step)) for one in pieces], 1)
