"""Rows that are compressed by residual product quantisation, for prediction only.

A row is cut into *subspaces* of 16 columns. Each *stage* gives each subspace one digit of radix 256, which names a
*centroid* of that stage's codebook. The row is the sum of its stages' centroids, times its own scale. Rows differ in
how many stages they have.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.devices import is_transformed
from ...kernels.digit_format import CENTROIDS, ROWS_PER_START, SUBSPACE_WIDTH
from ...kernels.reference import BLOCK
from ...kernels.types import Digits
from ..digit_sizes import MAX_STAGES
from .table import Table

if TYPE_CHECKING:
    from ...kernels.cpu.tables import DigitArrays

# Chosen by hand.
ERROR_LEFT = 0.54
"""The share of the squared error that one more stage leaves."""
MAX_EXTRA_STAGES = 4
"""A row gets at most this many more than the mean, since each stage has a codebook to be saved."""
BISECTION_STEPS = 16
CPU_CHUNK_WEIGHTS = BLOCK // 16
GPU_CHUNK_WEIGHTS = BLOCK * 16
"""How many weights `forward` decodes at once."""
MAX_LOOKUP_QUERIES = 8
MIN_LOOKUP_ROWS = 2048
"""Within these, as in generating, a CPU adds up each digit's logit, which is quicker than decoding the rows."""

STAGES_PER_BIT = SUBSPACE_WIDTH // 8
"""A stage takes one byte for each subspace."""


def allocate_stages(
    importance: Tensor, bits: float, max_extra: int = MAX_EXTRA_STAGES, max_fewer: int = MAX_STAGES
) -> Tensor:
    """Return each row's number of stages, by reverse water-filling, so that a weight gets `bits` on average.

    Args:
        importance: `[rows]`: the log of what each row's squared error costs.
        max_extra, max_fewer: How many stages a row may have above the mean, and below it.
    """
    mean_stages = STAGES_PER_BIT * bits
    max_stages = min(MAX_STAGES, int(mean_stages) + max_extra)
    min_stages = max(1, int(mean_stages) - max_fewer)
    # How many more stages than the median row each row needs, for its error to cost the same.
    extra = importance.float().cpu() / -math.log(ERROR_LEFT)
    extra = (extra - extra.median()).nan_to_num(0).clamp(-MAX_STAGES, MAX_STAGES)

    def stages_at(offset: float) -> Tensor:
        return (extra + offset - MAX_STAGES).round().clamp(min_stages, max_stages)

    # At the lowest offset every row has the fewest stages, and at the highest every row has the most.
    low = 0.0
    high = 3.0 * MAX_STAGES
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        if stages_at(middle).mean() > mean_stages:
            high = middle
        else:
            low = middle
    return stages_at(low).long()


class DigitRows(nn.Module):
    """Holds quantised rows. The tensors' names are part of the saved format.

    Args:
        sizes: The most stages that a row has, and the stages of all rows together.
    """

    weight: Tensor
    """uint8 `[total stages, subspaces]`: the digits, with each row's stages together."""
    starts: Tensor
    offsets: Tensor
    """Row `r`'s first stage in `weight` is `starts[r // ROWS_PER_START] + offsets[r]`."""
    centres: Tensor
    """int8 `[max stages, subspaces, 256, 16]`: the codebooks, whose `[max stages, subspaces]` factors are `steps`."""
    scale: Tensor
    """bfloat16 `[rows, 1]`."""

    def __init__(self, rows: int, width: int, sizes: Sequence[int]) -> None:
        nn.Module.__init__(self)  # Not `Table`'s, which a `DigitTable` would reach through `super()`.
        self.width = width
        max_stages, total_stages = sizes
        num_subspaces = math.ceil(width / SUBSPACE_WIDTH)
        self.register_buffer("weight", torch.zeros(total_stages, num_subspaces, dtype=torch.uint8))
        self.register_buffer("starts", torch.arange(0, rows + 1, ROWS_PER_START, dtype=torch.int32))
        self.register_buffer("offsets", (torch.arange(rows + 1) % ROWS_PER_START).byte())
        self.register_buffer(
            "centres", torch.zeros(max_stages, num_subspaces, CENTROIDS, SUBSPACE_WIDTH, dtype=torch.int8)
        )
        self.register_buffer("scale", torch.zeros(rows, 1, dtype=torch.bfloat16))
        # Transformers finds a model's device and dtype from its parameters, and n-grams have no others.
        self.steps = nn.Parameter(torch.zeros(max_stages, num_subspaces), requires_grad=False)

    @classmethod
    def fitted(
        cls, read: Callable[[Tensor], Tensor], stages: Tensor, like: Tensor, metric: Tensor | None = None
    ) -> Self:
        """Quantise some rows.

        Args:
            read: Returns the `[m, width]` rows for `[m]` ids.
            stages: `[rows]`: how many each row gets.
            like: A matrix with the rows' width, dtype and device.
            metric: As for `fit_digits`, on the CPU.
        """
        from ...kernels.cpu.digit_fitting import fit_digits  # Numba takes a while to import.

        def read_on_cpu(ids: Tensor) -> Tensor:
            return read(ids.to(like.device)).float().cpu()

        width = like.shape[1]
        (digits, starts, offsets, centroids, steps), scales = fit_digits(read_on_cpu, width, stages, metric)
        table = cls(len(stages), width, (len(centroids), len(digits)))
        table.weight = digits
        table.starts = starts
        table.offsets = offsets
        table.centres = centroids
        table.steps.data = steps.to(like.dtype)
        table.scale = scales.bfloat16()
        return table.to(like.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep each row's scale and bias in bfloat16 under `to(dtype)`, which every model's constructor calls."""
        super()._apply(fn, recurse)
        for name in ("scale", "bias"):
            if name in self._buffers:
                setattr(self, name, getattr(self, name).bfloat16())
        return self

    @property
    def sizes(self) -> list[int]:
        """As the constructor takes them."""
        return [len(self.centres), len(self.weight)]

    @property
    def digits(self) -> Digits:
        return Digits(self.weight, self.starts, self.offsets, self.centres, self.steps)

    def read(self, ids: slice | Tensor | None) -> Tensor:
        """Return the `[..., width]` decoded weights of some rows, or of all."""
        if ids is None:
            ids = slice(None)
        if isinstance(ids, slice):
            start, stop, step = ids.indices(len(self.scale))
            # Without the dtype, older exporters would give floats.
            ids = torch.arange(start, stop, step, dtype=torch.long, device=self.scale.device)
        scales = self.scale[ids].to(self.steps.dtype)
        if not ids.is_cpu or torch.compiler.is_compiling() or is_transformed():
            return self._decode_in_torch(ids, scales)

        from ...kernels.cpu.tables import read_digits

        rows = read_digits(self.table_arrays(), ids.flatten(), scales.flatten(), self.width)
        return rows.view(*ids.shape, self.width).to(scales.dtype)

    def _decode_in_torch(self, ids: Tensor, scales: Tensor) -> Tensor:
        ids = ids.long().where(ids >= 0, ids + len(self.scale))
        firsts = self._first_stages(ids)
        ends = self._first_stages(ids + 1)
        total_stages, num_subspaces = self.weight.shape
        # A stage's codebooks are read as one table of `subspaces * 256` centroids.
        codebook_starts = CENTROIDS * torch.arange(num_subspaces, device=ids.device)
        rows = scales.new_zeros(())
        for stage in range(len(self.centres)):
            positions = firsts + stage
            digits = F.embedding(positions.clamp_max(total_stages - 1), self.weight).long()
            codebooks = self.centres[stage].to(scales.dtype) * self.steps[stage, :, None, None]
            centroids = F.embedding(digits + codebook_starts, codebooks.flatten(0, 1)).flatten(-2)
            has_stage = (positions < ends).unsqueeze(-1)
            rows = rows + centroids * has_stage
        return rows[..., : self.width] * scales

    def _first_stages(self, ids: Tensor) -> Tensor:
        return self.starts[ids // ROWS_PER_START].long() + self.offsets[ids].long()

    def table_arrays(self) -> "DigitArrays":
        """Return NumPy views for the CPU's kernels. They are cached, since checking them costs more than a few rows."""
        from ...kernels.cpu.tables import table_arrays

        stamps = [_stamp(tensor) for tensor in self.digits]
        cached = _cached_views.get(self)
        if cached is None or cached[0] != stamps:
            cached = (stamps, table_arrays(self.digits))
            _cached_views[self] = cached
        return cached[1]


Stamp = tuple[int, int]
# The cache is outside the module, so that a copy or a pickle of the module has no views.
_cached_views: weakref.WeakKeyDictionary[DigitRows, tuple[list[Stamp], "DigitArrays"]] = weakref.WeakKeyDictionary()


def _stamp(tensor: Tensor) -> Stamp:
    """Return a tensor's address and its version counter, which an inference tensor lacks."""
    version = 0 if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), version


class DigitTable(DigitRows, Table):  # type: ignore[misc]  # Its `weight` is a buffer.
    """A `Table` of quantised rows. A row's logit is a sum of one logit for each of its digits."""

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
        rows = range(len(self.bias))
        if ids is not None:
            rows = rows[ids]
        is_few = queries.numel() <= MAX_LOOKUP_QUERIES * self.width and len(rows) >= MIN_LOOKUP_ROWS
        if is_few and queries.is_cpu and not (queries.requires_grad or is_transformed()):
            from ...kernels.cpu.tables import digit_products

            chosen = slice(rows.start, rows.stop, rows.step)
            products = digit_products(self.table_arrays(), queries.float().reshape(-1, self.width), rows)
            return (products * self.scale[chosen, 0] + self.bias[chosen]).view(*queries.shape[:-1], -1)
        # In chunks, so that the rows are never all decoded, and are still in the cache when they are multiplied.
        chunk_weights = CPU_CHUNK_WEIGHTS if queries.is_cpu else GPU_CHUNK_WEIGHTS
        chunk_size = max(1, chunk_weights // self.width)
        logits = []
        for first in range(0, len(rows), chunk_size):
            chunk = rows[first : first + chunk_size]
            logits.append(super().forward(queries, slice(chunk.start, chunk.stop, chunk.step)))
        return torch.cat(logits, dim=-1)
