"""K-means by cosine, with a limit on each cluster's size. It uses no global random state."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32
from torch import Tensor

from ..reference import BLOCK, NO_LABEL
from .compiling import Array, compiled, in_threads, view
from .four_bits import multiply_tile, new_tiles, pack, round_query, rounded
from .heap import offer
from .simd import LANES, load, only

ROUNDS = 8
POINTS_PER_CENTRE = 64
"""Centres are fitted on this many vectors each, so the rounds cost the same at any count of vectors."""
CHOICES = 8
MANY_CENTRES = 256
"""From here on a CPU compares vectors with centres in a few bits."""
FREE_ROOM = 4
"""A cluster that is free to follow the vectors' own topics may be this many times as large as the mean."""
SMALL = 0.5
"""A free cluster with under this share of the mean size gives its centre to a vector that fits its own badly."""


def k_means(vectors: Tensor, count: int, capacity: int | None = None) -> Tensor:
    """Return one of `count` clusters for each of `[n, width]` vectors.

    Args:
        capacity: The most vectors in a cluster. With it the clusters are made even, and without it they are free.
    """
    n, device = len(vectors), vectors.device
    if n <= count:
        return torch.arange(n, device=device)
    shuffled = torch.randperm(n, generator=torch.Generator().manual_seed(n)).to(device)
    sample = F.normalize(vectors[shuffled[: count * POINTS_PER_CENTRE]].float())
    centres, share = sample[:count], -(-len(sample) // count)
    for turn in range(ROUNDS):
        if capacity:
            homes = assign_with_room(sample, centres, torch.full((count,), share))
        else:
            fits, homes = (part[:, 0] for part in nearest(sample, centres, 1))
        centres = F.normalize((1e-6 * centres).index_add_(0, homes, sample))
        if not capacity and 0 < turn < ROUNDS - 2:
            small = torch.bincount(homes, minlength=count) < SMALL * share
            centres[small] = sample[fits.argsort()[: int(small.sum())]]
    return assign_with_room(vectors, centres, torch.full((count,), min(n, capacity or FREE_ROOM * n // count + 1)))


def assign_with_room(vectors: Tensor, centres: Tensor, room: Tensor) -> Tensor:
    """Give each vector its most similar centre that has room left; the more similar vector wins a contest.

    Args:
        vectors: `[n, width]`.
        centres: `[k, width]`.
        room: `[k]`, with a sum of at least n.
    """
    left, homes, waiting = room.numpy(force=True).copy(), np.full(len(vectors), -1), np.arange(len(vectors))
    while before := len(waiting):
        free = left.nonzero()[0]
        some = vectors if before == len(vectors) else vectors[waiting]
        fits, choices = (part.numpy(force=True) for part in nearest(some, centres[free], min(CHOICES, len(free))))
        _seat(np.argsort(-fits, axis=None), waiting, free[choices], left, homes)
        waiting = waiting[homes[waiting] < 0]
        if len(waiting) > 0.9 * before:
            # Near-identical vectors all want the same few centres, and would take quadratic time to seat.
            homes[waiting] = np.searchsorted(left.cumsum(), np.arange(len(waiting)), side="right")
            break
    return torch.from_numpy(homes).to(vectors.device)


def nearest(vectors: Tensor, centres: Tensor, choices: int) -> tuple[Tensor, Tensor]:
    """Return the `[n, choices]` highest products of each vector's direction with centres, and those centres."""
    pieces = vectors.detach().split(max(1, BLOCK // max(centres.shape)))
    if not vectors.is_cpu or len(centres) < MANY_CENTRES:
        products = (F.normalize(piece.float()) @ centres.T for piece in pieces)
        best = [part.max(1, keepdim=True) if choices == 1 else part.topk(choices) for part in products]
        return torch.cat([part.values for part in best]), torch.cat([part.indices for part in best])
    whole, steps = rounded(F.pad(centres.detach(), (0, 0, 0, -len(centres) % LANES)))
    pack(whole, codes := new_tiles(len(whole) // LANES, whole.shape[1]))
    fits, found = torch.full((len(vectors), choices), NO_LABEL), torch.zeros(len(vectors), choices, dtype=torch.long)
    for piece in zip(*(tensor.split(BLOCK // whole.shape[1]) for tensor in (vectors, fits, found)), strict=True):
        parts, work = (view(piece[0].float()), *map(view, piece[1:])), len(piece[0]) * codes.size / 300_000
        in_threads(_nearest, parts, codes, steps.numpy(), len(centres), microseconds=work)
    return fits, found


@compiled
def _nearest(vectors: Array, fits: Array, found: Array, codes: Array, steps: Array, count: int) -> None:
    size = 64
    queries, terms = np.empty((size, 8 * codes.shape[1]), np.int8), np.empty((size, 2), float32)
    examples, wholes, lanes = np.empty(size, np.int64), np.empty((size, LANES), float32), np.empty(LANES, float32)
    for start in range(0, len(vectors), size):
        n = min(size, len(vectors) - start)
        for e in range(n):
            step, zero, length = round_query(vectors[start + e], queries[e])
            examples[e], terms[e, 0], terms[e, 1] = e, zero, step / max(length, float32(1e-12))
        for tile in range(len(codes)):
            multiply_tile(codes, tile, queries, examples[:n], wholes)
            own, real = load(steps, tile * LANES), (1 << min(LANES, count - tile * LANES)) - 1
            for e in range(n):
                scores = (load(wholes, e * LANES) + terms[e, 0]) * own * terms[e, 1]
                offer(fits, found, start + e, only(scores, real), tile * LANES, lanes)


@compiled
def _seat(order: Array, vectors: Array, choices: Array, room: Array, homes: Array) -> None:
    for pair in order:
        row, column = divmod(pair, choices.shape[1])
        if homes[vectors[row]] < 0 and room[choices[row, column]] > 0:
            homes[vectors[row]] = choices[row, column]
            room[choices[row, column]] -= 1
