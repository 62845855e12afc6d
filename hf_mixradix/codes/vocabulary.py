"""Giving each token of a vocabulary a code, so that similar tokens share digits and no two share them all.

The codes come from residual quantisation: each axis is a k-means of what the axes before it leave of the vectors.
"""

import torch
from torch import Tensor

from ..kernels.products import linear

# Chosen by hand.
ITERATIONS = 8
MAX_FITTED = 2**15
"""Centroids are fitted to this many of the first vectors."""
CHUNK = 2**12

HASH_MULTIPLIER = 0x2545F4914F6CDD1D
LARGEST_ID = 2**40


def arbitrary_codes(ids: Tensor, axes: int, radix: int) -> Tensor:
    """Return uint8 `[n, axes]` codes that look random, and are distinct for distinct ids below `radix ** axes`."""
    codes = torch.empty(len(ids), axes, dtype=torch.uint8, device=ids.device)
    for axis in range(axes):
        # Each digit of the id is shifted by a hash of the lower ones, which can be undone.
        stride = min(radix**axis, LARGEST_ID)
        codes[:, axis] = (ids // stride + _hash(ids % stride + axis)) % radix
    return codes


def _hash(values: Tensor) -> Tensor:
    """Mix int64 values into 31 bits. The products overflow, as they are meant to."""
    mixed = (values + 1) * HASH_MULTIPLIER
    return ((mixed ^ (mixed >> 29)) * HASH_MULTIPLIER >> 32) & 0x7FFFFFFF


def fit_codebooks(vectors: Tensor, axes: int, radix: int) -> Tensor:
    """Return `[axes, radix, width]` rows whose sums approximate `[n, width]` vectors, the most important first."""
    generator = torch.Generator().manual_seed(0)
    residuals = vectors[:MAX_FITTED].clone()
    codebooks = []
    for _ in range(axes):
        order = torch.randperm(len(residuals), generator=generator)
        centroids = residuals[order[torch.arange(radix) % len(order)]]
        for _ in range(ITERATIONS):
            digits = _nearest(residuals, centroids)
            sizes = digits.bincount(minlength=radix)[:, None]
            sums = torch.zeros_like(centroids).index_add_(0, digits, residuals)
            centroids = torch.where(sizes > 0, sums / sizes.clamp_min(1), centroids)
        codebooks.append(centroids)
        residuals -= centroids[_nearest(residuals, centroids)]
    return torch.stack(codebooks)


def encode(vectors: Tensor, codebooks: Tensor) -> Tensor:
    """Return the uint8 `[n, axes]` digits of `[n, width]` vectors, chosen greedily from the first axis on."""
    codes = torch.empty(len(vectors), len(codebooks), dtype=torch.uint8)
    for first in range(0, len(vectors), CHUNK):
        residuals = vectors[first : first + CHUNK].clone()
        for axis, rows in enumerate(codebooks):
            digits = _nearest(residuals, rows)
            codes[first : first + CHUNK, axis] = digits
            residuals -= rows[digits]
    return codes


def _nearest(vectors: Tensor, centroids: Tensor) -> Tensor:
    offsets = -centroids.square().sum(1) / 2
    # NumPy's argmax is several times as quick as torch's.
    nearest = [linear(chunk, centroids, offsets).numpy().argmax(1) for chunk in vectors.split(CHUNK)]
    return torch.cat([torch.from_numpy(digits) for digits in nearest])


def made_distinct(codes: Tensor, radix: int) -> Tensor:
    """Return `[n, axes]` codes in which each repeat of an earlier one has had its last digits drawn anew."""
    codes = codes.clone()
    axes = codes.shape[1]
    generator = torch.Generator().manual_seed(0)
    redrawn = 0
    while len(repeats := _repeats(codes)):
        redrawn = min(axes, redrawn + 1)
        drawn = torch.randint(radix, (len(repeats), redrawn), generator=generator, dtype=torch.uint8)
        codes[repeats, axes - redrawn :] = drawn
    return codes


def _repeats(codes: Tensor) -> Tensor:
    """Return the indices of the codes that equal an earlier one."""
    keys = torch.zeros(len(codes), dtype=torch.long)
    for digits in codes.unbind(1):
        keys = (keys + digits + 1) * HASH_MULTIPLIER
    sorted_keys, order = keys.sort(stable=True)
    return order[1:][sorted_keys[1:] == sorted_keys[:-1]]
