"""Placement: giving each label a code, so that similar labels share their leading digits."""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .radix import MixedRadix

LEAST_GROUP = 16
GROUPS_AT_ONCE = 4096
"""Comparing every label with more groups than this would take too long, so the labels are first cut into parts."""
GROUPS_PER_PART = 32


def cluster_codes(vectors: Tensor, code: MixedRadix) -> Tensor:
    """Return a distinct code for each row of `vectors` `[labels, width]`, by balanced recursive k-means.

    The result depends on nothing but the arguments, and no global random state is used.
    """
    size, count = code.radices[0], code.size // code.radices[0]
    if len(code.radices) < 3 or size < LEAST_GROUP:
        return _from_the_top(vectors, code)
    # Groups are made first, so that what finds no room beside its like is a whole group, which stays together.
    homes = _grouped(vectors, min(count, -(-len(vectors) // (size - 1))), size).unique(return_inverse=True)[1]
    sums = torch.zeros(int(homes.max()) + 1, vectors.shape[1], device=vectors.device)
    for part, own in zip(vectors.split(2**14), homes.split(2**14), strict=True):
        sums.index_add_(0, own, F.normalize(part.float()))
    return _from_the_top(sums, MixedRadix(code.radices[1:]))[homes] * size + rank_among_equals(homes)


def _from_the_top(vectors: Tensor, code: MixedRadix) -> Tensor:
    codes = torch.zeros(len(vectors), dtype=torch.long, device=vectors.device)
    groups = [torch.arange(len(vectors), device=vectors.device)]
    for radix, stride in zip(code.radices[:0:-1], code.strides[:0:-1], strict=True):
        parents, groups = groups, []
        for members in parents:
            digits = _grouped(vectors if len(parents) == 1 else vectors[members], radix, stride)
            codes[members] += digits * stride
            groups += _members(members, digits)
    return codes + rank_among_equals(codes)


def _members(ids: Tensor, homes: Tensor) -> list[Tensor]:
    return [part for part in ids[homes.argsort(stable=True)].split(torch.bincount(homes).tolist()) if len(part)]


def _grouped(vectors: Tensor, count: int, size: int) -> Tensor:
    """Return one of `count` groups for each vector, with at most `size` vectors in each."""
    from ..kernels.cpu.kmeans import k_means  # Numba takes a while to import.

    if count <= GROUPS_AT_ONCE or len(vectors) <= count:
        return k_means(vectors, count, size)
    homes = k_means(vectors, min(count // GROUPS_PER_PART, GROUPS_AT_ONCE))
    used, left = 0, []
    for members in _members(torch.arange(len(homes), device=homes.device), homes):
        own, groups = vectors[members].float(), len(members) * count // len(vectors)
        if len(members) > groups * size:  # Those that are least like the part go, so that its groups come out whole.
            order = (F.normalize(own) @ own.sum(0)).argsort(descending=True)
            left.append(members[order[groups * size :]])
            own, members = own[order[: groups * size]], members[order[: groups * size]]
        homes[members] = used + k_means(own, groups, size)
        used += groups
    if left:
        members = torch.cat(left)
        homes[members] = used + _grouped(vectors[members], count - used, size)
    return homes


def with_free_codes(labels: Tensor, codes: Tensor, num_labels: int) -> Tensor:
    """Return `[num_labels]` codes: `codes` for `labels`, and the lowest free ones for the rest."""
    result = codes.new_full((num_labels,), -1).index_copy_(0, labels, codes)
    lowest = torch.arange(num_labels, device=codes.device)
    result[result < 0] = lowest[~torch.isin(lowest, codes)][: num_labels - len(labels)]
    return result


def taxonomy_digits(paths: Sequence[Sequence[Hashable]]) -> Tensor:
    """Number a taxonomy, and return `[labels, axes]` digits, least significant first.

    Args:
        paths: For each label, its categories from the broadest down. Paths may differ in length, and
            labels may share a path.
    """
    if any(isinstance(path, str) or not hasattr(path, "__len__") for path in paths):
        raise ValueError("placement must give each label a list of categories, such as ['animals', 'birds']")
    steps = [tuple(path.tolist() if hasattr(path, "tolist") else path) for path in paths]
    end = object()
    nodes, columns = [0] * len(steps), []
    for depth in range(max(map(len, steps), default=0)):
        numbers: dict[tuple[int, Hashable], int] = {}
        keys = zip(nodes, (path[depth] if depth < len(path) else end for path in steps), strict=True)
        nodes = [numbers.setdefault(key, len(numbers)) for key in keys]
        columns.append(rank_among_equals(torch.tensor([parent for parent, _ in numbers]))[nodes])
    columns.append(rank_among_equals(torch.tensor(nodes)))
    return torch.stack([column for column in reversed(columns) if column.any()], dim=-1)


def assign_with_room(vectors: Tensor, centres: Tensor, room: Tensor) -> Tensor:
    """Return the most similar of `[k, width]` centres that has `[k]` room left, for each of `[n, width]` vectors."""
    from ..kernels.cpu import kmeans

    return kmeans.assign_with_room(vectors, centres, room)


def rank_among_equals(keys: Tensor) -> Tensor:
    """Return, for each entry of `keys` `[n]`, how many equal entries come before it."""
    ordered, order = keys.sort(stable=True)
    ranks = torch.arange(len(keys), device=keys.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).scatter_(0, order, ranks)
