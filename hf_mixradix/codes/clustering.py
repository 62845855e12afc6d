"""Label placement: giving each label a code, so that similar labels share their leading digits.

A *leaf group* is the labels whose codes differ only in the least significant digit.
"""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .radix import MixedRadix

# Chosen by hand.
MIN_BOTTOM_UP_GROUP_SIZE = 16
"""A deep tree whose leaf groups are at least this large has them clustered first."""
MAX_DIRECT_CLUSTERS = 4096
"""Comparing every vector with more centroids than this is too slow, so the vectors are first coarsely partitioned."""
CLUSTERS_PER_PARTITION = 32
VECTORS_PER_CHUNK = 2**14
"""Vectors are normalised this many at a time, to bound the memory."""


def cluster_codes(vectors: Tensor, code: MixedRadix) -> Tensor:
    """Return a distinct code for each of `[labels, width]` vectors, by balanced hierarchical k-means.

    The result depends on nothing but the arguments, and no global random state is used.
    """
    group_size = code.radices[0]
    if len(code.radices) < 3 or group_size < MIN_BOTTOM_UP_GROUP_SIZE:
        return _top_down_codes(vectors, code)

    # Leaf groups are made first. What then overflows a full branch is a whole group, and its labels stay together.
    groups_with_spare_room = -(-len(vectors) // (group_size - 1))
    num_groups = min(code.size // group_size, groups_with_spare_room)
    groups = _balanced_clusters(vectors, num_groups, group_size)
    _, groups = groups.unique(return_inverse=True)  # Renumbered without the empty groups.
    group_codes = _top_down_codes(_direction_sums(vectors, groups), MixedRadix(code.radices[1:]))
    return group_codes[groups] * group_size + rank_among_equals(groups)


def _direction_sums(vectors: Tensor, groups: Tensor) -> Tensor:
    """Return the `[groups, width]` sums of each group's normalised vectors."""
    sums = torch.zeros(int(groups.max()) + 1, vectors.shape[1], device=vectors.device)
    for chunk, chunk_groups in zip(vectors.split(VECTORS_PER_CHUNK), groups.split(VECTORS_PER_CHUNK), strict=True):
        sums.index_add_(0, chunk_groups, F.normalize(chunk.float()))
    return sums


def _top_down_codes(vectors: Tensor, code: MixedRadix) -> Tensor:
    """Return `[n]` distinct codes, by splitting the vectors on the most significant axis and then on each lower one."""
    codes = torch.zeros(len(vectors), dtype=torch.long, device=vectors.device)
    nodes = [torch.arange(len(vectors), device=vectors.device)]  # The indices of the vectors under each tree node.
    for axis in reversed(range(1, len(code.radices))):
        stride = code.strides[axis]
        children = []
        for members in nodes:
            member_vectors = vectors if len(nodes) == 1 else vectors[members]  # A lone node needs no copy.
            digits = _balanced_clusters(member_vectors, code.radices[axis], capacity=stride)
            codes[members] += digits * stride
            children += _split_by_cluster(members, digits)
        nodes = children
    return codes + rank_among_equals(codes)


def _split_by_cluster(indices: Tensor, clusters: Tensor) -> list[Tensor]:
    """Return the `indices` of each cluster that is not empty."""
    sorted_indices = indices[clusters.argsort(stable=True)]
    sizes = torch.bincount(clusters).tolist()
    return [members for members in sorted_indices.split(sizes) if len(members)]


def _balanced_clusters(vectors: Tensor, num_clusters: int, capacity: int) -> Tensor:
    """Return a cluster for each of `[n, width]` vectors, with at most `capacity` vectors in each."""
    from ..kernels.cpu.kmeans import k_means  # Numba takes a while to import.

    if num_clusters <= MAX_DIRECT_CLUSTERS or len(vectors) <= num_clusters:
        return k_means(vectors, num_clusters, capacity)

    num_partitions = min(num_clusters // CLUSTERS_PER_PARTITION, MAX_DIRECT_CLUSTERS)
    partitions = k_means(vectors, num_partitions)
    all_indices = torch.arange(len(vectors), device=partitions.device)
    clusters = torch.empty_like(partitions)
    clusters_used = 0
    overflow = []
    for members in _split_by_cluster(all_indices, partitions):
        member_vectors = vectors[members].float()
        share = len(members) * num_clusters // len(vectors)
        room = share * capacity
        if len(members) > room:
            # The vectors least like the partition are clustered later, so that its own clusters come out whole.
            similarity = F.normalize(member_vectors) @ member_vectors.sum(0)
            order = similarity.argsort(descending=True)
            overflow.append(members[order[room:]])
            member_vectors = member_vectors[order[:room]]
            members = members[order[:room]]
        clusters[members] = clusters_used + k_means(member_vectors, share, capacity)
        clusters_used += share
    if overflow:
        members = torch.cat(overflow)
        clusters[members] = clusters_used + _balanced_clusters(vectors[members], num_clusters - clusters_used, capacity)
    return clusters


def with_free_codes(labels: Tensor, codes: Tensor, num_labels: int) -> Tensor:
    """Return `[num_labels]` codes: `codes` for `labels`, and the lowest unused codes for the other labels."""
    all_codes = codes.new_full((num_labels,), -1)
    all_codes.index_copy_(0, labels, codes)
    candidates = torch.arange(num_labels, device=codes.device)
    unused = candidates[~torch.isin(candidates, codes)]
    all_codes[all_codes < 0] = unused[: num_labels - len(labels)]
    return all_codes


def taxonomy_digits(paths: Sequence[Sequence[Hashable]]) -> Tensor:
    """Number the nodes of a taxonomy, and return each label's digits as `[labels, axes]`, least significant first.

    Args:
        paths: For each label, its categories from the broadest down. Paths may differ in length, and
            labels may share a path.
    """
    if any(isinstance(path, str) or not hasattr(path, "__len__") for path in paths):
        raise ValueError("placement must give each label a list of categories, such as ['animals', 'birds']")
    plain_paths = [path.tolist() if hasattr(path, "tolist") else list(path) for path in paths]
    past_the_end = object()

    nodes = [0] * len(plain_paths)  # Each label's node at the current level. All start at the root.
    columns = []
    for level in range(max(map(len, plain_paths), default=0)):
        node_ids: dict[tuple[int, Hashable], int] = {}
        for label, path in enumerate(plain_paths):
            category = path[level] if level < len(path) else past_the_end
            nodes[label] = node_ids.setdefault((nodes[label], category), len(node_ids))
        parents = torch.tensor([parent for parent, _ in node_ids])
        rank_among_siblings = rank_among_equals(parents)
        columns.append(rank_among_siblings[nodes])
    columns.append(rank_among_equals(torch.tensor(nodes)))  # This tells apart the labels that share a path.

    branching_columns = [column for column in reversed(columns) if column.any()]
    return torch.stack(branching_columns, dim=-1)


def assign_with_room(vectors: Tensor, centroids: Tensor, room: Tensor) -> Tensor:
    """Return, for each of `[n, width]` vectors, the most similar centroid that has room left.

    Args:
        centroids: `[k, width]`.
        room: `[k]`, how many vectors each centroid can take.
    """
    from ..kernels.cpu import kmeans  # Numba takes a while to import.

    return kmeans.assign_with_room(vectors, centroids, room)


def rank_among_equals(keys: Tensor) -> Tensor:
    """Return, for each entry of `keys` `[n]`, how many equal entries come before it."""
    sorted_keys, order = keys.sort(stable=True)
    first_occurrences = torch.searchsorted(sorted_keys, sorted_keys)
    sorted_ranks = torch.arange(len(keys), device=keys.device) - first_occurrences
    return torch.empty_like(sorted_ranks).scatter_(0, order, sorted_ranks)
