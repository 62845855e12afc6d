"""Writing rows as digits of radix 256, on a CPU. It uses no global random state.

A row is cut into *parts* of 16 columns. A *pass* gives each part one digit, which names the nearest of 256 *centres*,
and the next pass does the same for what is still missing. Each pass costs half a bit a weight, and leaves a little
over half of the squared error.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32
from torch import Tensor

from .bounds import PART, RADIX, Digits
from .compiling import Array, compiled, in_threads, view
from .reference import BLOCK
from .simd import LANES, above, first_bit, largest, load, store

ROUNDS = 8
SAMPLE = 64 * RADIX


def fit_digits(read: Callable[[Tensor], Tensor], width: int, passes: Tensor) -> tuple[Digits, Tensor]:
    """Return the digits of rows that get `[n]` passes each, and their `[n, 1]` scales. `read` gives rows for ids."""
    parts, starts = -(-width // PART), F.pad(passes.cumsum(0), (1, 0))
    digits = torch.empty(int(starts[-1]), parts, dtype=torch.uint8)
    centres = torch.zeros(int(passes.max()), parts, RADIX, PART, dtype=torch.int8)
    steps, scales = torch.zeros(len(centres), parts), torch.empty(len(passes), 1)

    def directions(rows: Tensor) -> Tensor:
        return F.pad(F.normalize(rows), (0, -width % PART)).view(len(rows), parts, PART)

    def write(left: Tensor, ids: Tensor, turn: int) -> None:
        """Give a pass to those of some rows that get it, and take it from what is `left` of them."""
        own, values = (passes[ids] > turn).nonzero()[:, 0], centres[turn] * steps[turn, :, None, None]
        found = _nearest_centres(left[own], values)
        digits[starts[ids[own]] + turn] = found
        left.index_add_(0, own, F.embedding(_flat(found), values.flatten(0, 1)), alpha=-1)

    # A sample in which every pass has its share of rows.
    order = torch.randperm(len(passes), generator=torch.Generator().manual_seed(0))
    ids = order[torch.cat([(passes[order] > turn).nonzero()[:SAMPLE, 0] for turn in range(len(centres))]).unique()]
    left = directions(read(ids))
    for turn in range(len(centres)):
        values = _k_means(left[(passes[ids] > turn).nonzero()[:SAMPLE, 0]])
        steps[turn] = values.abs().amax((1, 2)) / 127
        centres[turn] = (values / steps[turn, :, None, None].clamp_min(1e-30)).round()
        write(left, ids, turn)
    for ids in torch.arange(len(passes)).split(max(1, BLOCK // 4 // width)):
        left = (wanted := directions(rows := read(ids))).clone()
        for turn in range(len(centres)):
            write(left, ids, turn)
        # Centres are means, which fall short. The scale gives a row its length back.
        scales[ids, 0] = rows.norm(dim=1) / (wanted - left).norm(dim=(1, 2)).clamp_min(0.1)
    return Digits(digits, starts.int(), centres, steps), scales


def _flat(digits: Tensor) -> Tensor:
    return digits + RADIX * torch.arange(digits.shape[1])


def _k_means(points: Tensor) -> Tensor:
    """Return `[parts, 256, 16]` centres for `[n, parts, 16]` points in a random order."""
    centres = points[torch.arange(RADIX) % len(points)].transpose(0, 1).flatten(0, 1)
    for _ in range(ROUNDS):
        homes = _flat(_nearest_centres(points, centres.view(-1, RADIX, PART))).flatten()
        counts = homes.bincount(minlength=len(centres))[:, None]
        sums = torch.zeros_like(centres).index_add_(0, homes, points.flatten(0, 1))
        centres = (sums / counts).where(counts > 0, centres)
    return centres.view(-1, RADIX, PART)


def _nearest_centres(points: Tensor, centres: Tensor) -> Tensor:
    found = torch.empty(points.shape[:2], dtype=torch.uint8)
    terms = torch.cat([centres, centres.square().sum(2, keepdim=True) / -2], 2).unflatten(1, (-1, LANES)).mT
    in_threads(_nearest, (view(points), view(found)), view(terms), microseconds=found.numel() / 20)
    return found


@compiled
def _nearest(points: Array, found: Array, terms: Array) -> None:
    """`terms` is `[parts, tiles, 17, 16]`: the columns of 16 centres, and less half their squared lengths."""
    scores = np.empty(RADIX, float32)
    for part in range(points.shape[1]):
        for row in range(len(points)):
            highest = load(terms, 0) * float32(0) - float32(np.inf)
            for tile in range(RADIX // LANES):
                at = (part * terms.shape[1] + tile) * (PART + 1) * LANES
                score = load(terms, at + PART * LANES)
                for column in range(PART):
                    score = score + load(terms, at + column * LANES) * points[row, part, column]
                store(scores, tile * LANES, score)
                highest = max(highest, score)
            best, found[row, part] = np.nextafter(largest(highest), float32(-np.inf)), 0
            for tile in range(RADIX // LANES):
                bits = above(load(scores, tile * LANES), best)
                if bits:
                    found[row, part] = tile * LANES + first_bit(bits)
