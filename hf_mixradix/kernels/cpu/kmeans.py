"""Spherical k-means, with a limit on each cluster's size. It uses no global random state."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32
from torch import Tensor

from ..reference import BLOCK, NO_LABEL
from .compiling import Array, compiled, in_threads, view
from .four_bits import COLUMNS_PER_PACKED_WORD, empty_tiles, multiply_tile, pack, quantise_query, quantise_rows
from .heap import offer
from .simd import LANES, keep_lanes, load

# Chosen by hand.
ITERATIONS = 8
SAMPLES_PER_CENTROID = 64
"""Centroids are fitted on this many vectors each, so the iterations cost the same at any count of vectors."""
CHOICES = 8
"""The nearest centroids that a vector tries in one round of `assign_with_room`."""
STALLED_SHARE = 0.9
"""A round of `assign_with_room` that leaves more than this share of its vectors unassigned has stalled."""
MIN_CENTROIDS_TO_QUANTISE = 256
"""From here on a CPU compares int8 vectors with four-bit centroids."""
MAX_SIZE_RATIO = 4
"""With no capacity, a cluster may be this many times as large as the mean, so that it can follow a topic."""
RESEED_SIZE_RATIO = 0.5
"""With no capacity, a cluster under this share of the mean size is reseeded at a vector far from its own centroid."""
VECTORS_PER_BATCH = 64
"""These share each read of a tile of centroids."""
PACKED_BYTES_PER_MICROSECOND = 300_000
"""Roughly how fast one thread multiplies four-bit centroids with a vector."""

_EMPTY_CLUSTER_WEIGHT = 1e-6
"""The weight of the old centroid in the new one, so that an empty cluster keeps its centroid."""


def k_means(vectors: Tensor, count: int, capacity: int | None = None) -> Tensor:
    """Return the `[n]` cluster, out of `count`, of each of `[n, width]` vectors.

    Args:
        capacity: The most vectors in a cluster. With it the clusters are balanced.
    """
    n = len(vectors)
    if n <= count:
        return torch.arange(n, device=vectors.device)
    order = torch.randperm(n, generator=torch.Generator().manual_seed(n)).to(vectors.device)
    sample = F.normalize(vectors[order[: count * SAMPLES_PER_CENTROID]].float())
    if capacity:
        centroids = _balanced_centroids(sample, count)
    else:
        centroids = _unbalanced_centroids(sample, count)
        capacity = MAX_SIZE_RATIO * n // count + 1
    return assign_with_room(vectors, centroids, torch.full((count,), min(n, capacity)))


def _balanced_centroids(sample: Tensor, count: int) -> Tensor:
    """Return `[count, width]` centroids for clusters of equal size, given shuffled unit vectors."""
    centroids = sample[:count]
    room = torch.full((count,), math.ceil(len(sample) / count))
    for _ in range(ITERATIONS):
        clusters = assign_with_room(sample, centroids, room)
        centroids = _updated_centroids(centroids, sample, clusters)
    return centroids


def _unbalanced_centroids(sample: Tensor, count: int) -> Tensor:
    """Return `[count, width]` centroids for clusters of any size, given shuffled unit vectors."""
    centroids = sample[:count]
    mean_size = math.ceil(len(sample) / count)
    for iteration in range(ITERATIONS):
        similarities, choices = nearest(sample, centroids, 1)
        clusters = choices[:, 0]
        centroids = _updated_centroids(centroids, sample, clusters)
        if 0 < iteration < ITERATIONS - 2:
            is_small = torch.bincount(clusters, minlength=count) < RESEED_SIZE_RATIO * mean_size
            farthest = similarities[:, 0].argsort()[: int(is_small.sum())]
            centroids[is_small] = sample[farthest]
    return centroids


def _updated_centroids(centroids: Tensor, sample: Tensor, clusters: Tensor) -> Tensor:
    sums = (_EMPTY_CLUSTER_WEIGHT * centroids).index_add_(0, clusters, sample)
    return F.normalize(sums)


def assign_with_room(vectors: Tensor, centroids: Tensor, room: Tensor) -> Tensor:
    """Return the `[n]` most similar centroid that has room left. Where vectors compete, the more similar wins.

    Args:
        vectors: `[n, width]`.
        centroids: `[k, width]`.
        room: `[k]`, with a sum of at least n.
    """
    room_left = room.numpy(force=True).copy()
    clusters = np.full(len(vectors), -1)
    unassigned = np.arange(len(vectors))
    while len(unassigned):
        count_before = len(unassigned)
        with_room = room_left.nonzero()[0]
        pending = vectors if count_before == len(vectors) else vectors[unassigned]
        similarities, choices = nearest(pending, centroids[with_room], min(CHOICES, len(with_room)))
        best_first = np.argsort(-similarities.numpy(force=True), axis=None)
        _assign_greedily(best_first, unassigned, with_room[choices.numpy(force=True)], room_left, clusters)
        unassigned = unassigned[clusters[unassigned] < 0]
        if len(unassigned) > STALLED_SHARE * count_before:
            # Near-identical vectors all want the same few centroids, and would take quadratic time. Fill up in order.
            clusters[unassigned] = np.searchsorted(room_left.cumsum(), np.arange(len(unassigned)), side="right")
            break
    return torch.from_numpy(clusters).to(vectors.device)


@compiled
def _assign_greedily(order: Array, vector_ids: Array, choices: Array, room: Array, clusters: Array) -> None:
    """Update `clusters` and `room`, trying the flat entries of `[len(vector_ids), choices]` `choices` in `order`."""
    for entry in order:
        position, rank = divmod(entry, choices.shape[1])
        vector = vector_ids[position]
        cluster = choices[position, rank]
        if clusters[vector] < 0 and room[cluster] > 0:
            clusters[vector] = cluster
            room[cluster] -= 1


def nearest(vectors: Tensor, centroids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `[n, k]` highest products of each normalised vector with centroids, and those centroids' indices.

    The `k` are in no particular order. With many centroids on a CPU the products are approximate.
    """
    if vectors.is_cpu and len(centroids) >= MIN_CENTROIDS_TO_QUANTISE:
        return _nearest_quantised(vectors, centroids, k)
    similarities = []
    indices = []
    for chunk in vectors.detach().split(max(1, BLOCK // max(centroids.shape))):
        products = F.normalize(chunk.float()) @ centroids.T
        best = products.max(1, keepdim=True) if k == 1 else products.topk(k)
        similarities.append(best.values)
        indices.append(best.indices)
    return torch.cat(similarities), torch.cat(indices)


def _nearest_quantised(vectors: Tensor, centroids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    count, width = centroids.shape
    padded = F.pad(centroids.detach(), (0, 0, 0, -count % LANES))
    quantised, scales = quantise_rows(padded)
    tiles = empty_tiles(len(padded) // LANES, width)
    pack(quantised, tiles)

    similarities = torch.full((len(vectors), k), NO_LABEL)
    indices = torch.zeros(len(vectors), k, dtype=torch.long)
    chunk_size = BLOCK // width
    for start in range(0, len(vectors), chunk_size):
        chunk = slice(start, start + chunk_size)
        parts = view(vectors[chunk].float()), view(similarities[chunk]), view(indices[chunk])
        microseconds = len(parts[0]) * tiles.size / PACKED_BYTES_PER_MICROSECOND
        in_threads(_nearest_kernel, parts, tiles, scales.numpy(), count, microseconds=microseconds)
    return similarities, indices


@compiled
def _nearest_kernel(
    vectors: Array, similarities: Array, indices: Array, tiles: Array, scales: Array, centroid_count: int
) -> None:
    """Push every centroid onto each vector's heap, which is its row of `similarities` and `indices`."""
    queries = np.empty((VECTORS_PER_BATCH, COLUMNS_PER_PACKED_WORD * tiles.shape[1]), np.int8)
    query_terms = np.empty((VECTORS_PER_BATCH, 2), float32)  # Each query's correction, and its scale over its norm.
    batch = np.empty(VECTORS_PER_BATCH, np.int64)
    products = np.empty((VECTORS_PER_BATCH, LANES), float32)
    scratch = np.empty(LANES, float32)
    for start in range(0, len(vectors), VECTORS_PER_BATCH):
        n = min(VECTORS_PER_BATCH, len(vectors) - start)
        for i in range(n):
            scale, correction, norm = quantise_query(vectors[start + i], queries[i])
            batch[i] = i
            query_terms[i, 0] = correction
            query_terms[i, 1] = scale / max(norm, float32(1e-12))
        for tile in range(len(tiles)):
            multiply_tile(tiles, tile, queries, batch[:n], products)
            centroid_scales = load(scales, tile * LANES)
            unpadded_lanes = (1 << min(LANES, centroid_count - tile * LANES)) - 1
            for i in range(n):
                scores = (load(products, i * LANES) + query_terms[i, 0]) * centroid_scales * query_terms[i, 1]
                offer(similarities, indices, start + i, keep_lanes(scores, unpadded_lanes), tile * LANES, scratch)
