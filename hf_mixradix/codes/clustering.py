"""Placement: giving each label a code, so that similar labels share their leading digits."""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .radix import MixedRadix

ROUNDS = 8
POINTS_PER_CENTRE = 64
"""Centres are fitted on this many vectors each, so the rounds cost the same at any label count."""
BLOCK = 2**22
"""Similarities held at once."""
CHOICES = 8


def cluster_codes(vectors: Tensor, code: MixedRadix) -> Tensor:
    """Return a distinct code for each row of `vectors` `[labels, width]`, by balanced recursive k-means.

    The result depends on nothing but the arguments, and no global random state is used.
    """
    generator = torch.Generator().manual_seed(0)
    codes = torch.zeros(len(vectors), dtype=torch.long, device=vectors.device)
    groups = [torch.arange(len(vectors), device=vectors.device)]
    for radix, stride in zip(code.radices[:0:-1], code.strides[:0:-1], strict=True):
        parents, groups = groups, []
        for members in parents:
            digits = _split(vectors if len(parents) == 1 else vectors[members], radix, stride, generator)
            codes[members] += digits * stride
            children = members[digits.argsort(stable=True)].split(torch.bincount(digits).tolist())
            groups += [child for child in children if len(child)]
    return codes + rank_among_equals(codes)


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


def rank_among_equals(keys: Tensor) -> Tensor:
    """Return, for each entry of `keys` `[n]`, how many equal entries come before it."""
    ordered, order = keys.sort(stable=True)
    ranks = torch.arange(len(keys), device=keys.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).scatter_(0, order, ranks)


def assign_with_room(vectors: Tensor, centres: Tensor, room: Tensor) -> Tensor:
    """Give each vector its most similar centre that has room left; the more similar vector wins a contest.

    Args:
        vectors: `[n, width]`.
        centres: `[k, width]`.
        room: `[k]`, with a sum of at least n.
    """
    room = room.clone()
    assigned = torch.full((len(vectors),), -1, device=vectors.device)
    waiting = torch.arange(len(vectors), device=vectors.device)
    while len(waiting):
        available = room.nonzero().squeeze(1)
        targets = centres[available].T
        blocks = waiting.split(max(1, BLOCK // max(targets.shape)))
        best = [(_unit(vectors[block]) @ targets).topk(min(CHOICES, len(available))) for block in blocks]
        similarity, choices = torch.cat([b.values for b in best]), available[torch.cat([b.indices for b in best])]
        before = len(waiting)
        for turn in range(choices.shape[1]):
            order = similarity[:, turn].argsort(descending=True, stable=True)
            wanted = choices[order, turn]
            accepted = rank_among_equals(wanted) < room[wanted]
            assigned[waiting[order[accepted]]] = wanted[accepted]
            room -= torch.bincount(wanted[accepted], minlength=len(room))
            refused = order[~accepted]
            waiting, similarity, choices = waiting[refused], similarity[refused], choices[refused]
            if not len(waiting):
                break
        if len(waiting) > 0.9 * before:
            # Near-identical vectors all want the same few centres, and would take quadratic time to seat.
            seats = torch.arange(len(waiting), device=room.device)
            assigned[waiting] = torch.searchsorted(room.cumsum(0), seats, right=True)
            break
    return assigned


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)


def _split(vectors: Tensor, radix: int, capacity: int, generator: torch.Generator) -> Tensor:
    """Return a digit for each vector, with at most `capacity` vectors to a digit."""
    count = len(vectors)
    if count <= radix:
        return torch.arange(count, device=vectors.device)
    shuffled = torch.randperm(count, generator=generator).to(vectors.device)
    sample = _unit(vectors[shuffled[: radix * POINTS_PER_CENTRE]])
    centres = sample[:radix]
    sample_room = torch.full((radix,), -(-len(sample) // radix), device=vectors.device)
    for _ in range(ROUNDS):
        assigned = assign_with_room(sample, centres, sample_room)
        centres = _unit((1e-6 * centres).index_add_(0, assigned, sample))
    return assign_with_room(vectors, centres, torch.full_like(sample_room, min(capacity, count)))
