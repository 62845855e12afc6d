"""Building the index that `cascade` reads: one-bit and int8 copies of the rows, below their groups."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bounds import Summary, sample_rows, summarise, tile_members
from ..reference import BLOCK, NO_LABEL
from ..types import Rows, Weights
from .cascade import cascade
from .cascade_data import CascadeIndex, new_cascade_workspace
from .compiling import Array, aligned, view
from .exact import ExactSearch
from .four_bits import INT8_MAX, empty_tiles, pack, quantise_rows
from .prefilter import label_slots, return_freed_memory
from .search_data import FIRST_OUTLIER, WeightArrays
from .sign_bits import empty_signs, pack_signs
from .simd import LANES

# Chosen by hand.
MICROSECONDS_PER_EXAMPLE = 50
"""Roughly the least that an example takes."""

_TINY = 1e-30


class CascadeSearch(ExactSearch):
    """A tree's search for many labels, over one version of its rows. Its queries must be normalised.

    Args:
        groups: `[groups, size]` labels, padded with -1.
        weights: The tensors that exact logits are computed from.
    """

    def __init__(self, rows: Rows, groups: Tensor, weights: Weights) -> None:
        super().__init__(weights)
        self.index: CascadeIndex | None = _build_index(rows, groups, self.weights)
        if self.index is None:  # Every label is then scored exactly.
            self.batch_size = 1
        else:
            self.kernel = cascade
        return_freed_memory()

    def new_workspace(self, batch: int, k: int, full_scan: bool, table_size: int) -> object:
        if self.index is None:
            return super().new_workspace(batch, k, full_scan, table_size)
        return new_cascade_workspace(batch, k, table_size, self.index)

    def microseconds(self, full_scan: bool) -> float:
        return MICROSECONDS_PER_EXAMPLE


def _build_index(rows: Rows, groups: Tensor, weights: WeightArrays) -> CascadeIndex | None:
    """Return the index, or None if the weights cannot be quantised: some are not finite, or no label is live."""
    mean_row = sample_rows(rows).mean(0)
    label_groups, summary = summarise(rows, groups, mean_row, torch.zeros_like(mean_row))
    group_count = len(summary.slopes)
    is_finite = all(term.isfinite().all() for term in summary) and not rows.bias.isnan().any()
    if not group_count or not is_finite:
        return None

    directions, direction_scales = quantise_rows(F.pad(summary.directions, (0, 0, 0, -group_count % LANES)))
    direction_tiles = empty_tiles(len(directions) // LANES, len(mean_row))
    pack(directions, direction_tiles)
    directions *= direction_scales[:, None]  # Residuals are taken from the directions as the search will see them.

    labels, first_tiles = tile_members(label_groups, group_count, LANES)
    signs, label_terms = _sign_copy(rows, labels, label_groups, directions, mean_row)
    is_copy = not len(weights.scales)
    return CascadeIndex(
        directions=direction_tiles,
        group_terms=view(_group_terms(summary, direction_scales)),
        first_tiles=view(first_tiles),
        strays=view((summary.slopes <= 0).nonzero()[:, 0]),
        labels=view(labels),
        slots=view(label_slots(labels, len(label_groups))),
        signs=signs,
        label_terms=label_terms,
        mean_row=view(mean_row),
        coarse=_int8_copy(rows, mean_row, weights) if is_copy else weights,
        is_copy=is_copy,
    )


def _group_terms(summary: Summary, direction_scales: Tensor) -> Tensor:
    """Return the index's `group_terms`, given the scales of the directions with their padding."""
    terms = torch.stack([summary.mean_projections, summary.log_masses, summary.variances], 1)
    padding = terms.new_tensor([0, NO_LABEL, 0]).expand(len(direction_scales) - len(terms), -1)
    terms = torch.cat([direction_scales[:, None], torch.cat([terms, padding])], 1)
    return terms.unflatten(0, (-1, LANES)).mT


def _sign_copy(
    rows: Rows, labels: Tensor, label_groups: Tensor, directions: Tensor, mean_row: Tensor
) -> tuple[Array, Array]:
    """Return the index's `signs` and `label_terms`, for `[tiles, 16]` labels."""
    signs = empty_signs(len(labels), len(mean_row))
    terms = aligned(len(labels), FIRST_OUTLIER, LANES)
    chunk_size = max(1, BLOCK // 16 // LANES // len(mean_row))
    for first in range(0, len(labels), chunk_size):
        chunk = slice(first, first + chunk_size)
        ids = labels[chunk].long()
        is_padding = ids < 0
        ids = ids.where(~is_padding, ids[:, :1])  # A removed label's row may hold anything.
        centred = rows.read(ids).float().sub_(mean_row)  # [chunk, 16, width]
        tile_directions = directions[label_groups[ids[:, 0]]].unsqueeze(1)
        projections = torch.bmm(centred, tile_directions.mT).bfloat16()
        residuals = centred.addcmul_(projections.float(), tile_directions, value=-1)
        pack_signs(residuals, signs[chunk])

        # With this scale, a query that points along the residual gets its true product from the signs.
        scales = residuals.norm(dim=2).square() / residuals.abs().sum(2).clamp_min(_TINY)
        offsets = rows.bias[ids].float().masked_fill(is_padding, 2 * NO_LABEL)
        bfloat16_terms = torch.cat([scales.bfloat16(), projections.squeeze(2)], 1).view(torch.float32)
        terms[chunk] = view(torch.stack([offsets, bfloat16_terms], 1))
    return signs, terms


def _int8_copy(rows: Rows, mean_row: Tensor, weights: WeightArrays) -> WeightArrays:
    """Return the weights with a copy of the biases, and with int8 rows from which `mean_row` was subtracted."""
    label_count = len(rows.bias)
    quantised = aligned(label_count, len(mean_row), dtype="int8")
    scales = torch.empty(label_count, 1)
    chunk_size = max(1, BLOCK // 16 // len(mean_row))
    for first in range(0, label_count, chunk_size):
        chunk = slice(first, first + chunk_size)
        centred = rows.read(chunk).float() - mean_row
        scales[chunk] = centred.abs().amax(1, keepdim=True).clamp_min(_TINY) / INT8_MAX
        torch.from_numpy(quantised[chunk]).copy_(centred.div_(scales[chunk]).round_())
    return weights._replace(rows=quantised, scales=view(scales), bias=view(rows.bias.float().clone()))
