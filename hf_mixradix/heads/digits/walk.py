"""The walk over the axes, most significant first. The loss, top-k search and sampling differ only in what they pick."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ..layout import Layout

Pick = Callable[[int, Tensor, Tensor], Tensor]
"""`(level, scores, children) -> picks`. The first two tensors are `[n, beam, radix]`; the picks are
`[n, new beam]` indices into `beam * radix`."""


class Kind(Protocol):
    """How to score the next digit for given prefixes. A path scores the sum of its digits' scores."""

    layout: Layout

    def digit_scores(self, level: int, state: Any, prefixes: Tensor, children: Tensor) -> Tensor:
        """Return fp32 `[n, beam, radix]` scores of the `children` of `[n, beam]` prefixes."""

    def advance(self, level: int, state: Any, picks: Tensor) -> Any:
        """Return the state of the picked children."""


def root(features: Tensor) -> Tensor:
    """Return the empty prefix for each of `[n, ...]` examples."""
    return features.new_zeros(features.shape[0], 1, dtype=torch.long)


def walk(kind: Kind, state: Any, prefixes: Tensor, pick: Pick, levels: range | None = None) -> tuple[Tensor, Any]:
    """Descend from `[n, beam]` prefixes; return those picked on the last level visited, and their state."""
    layout = kind.layout
    depth = len(layout.radices)
    for level in levels or range(depth):
        children = layout.below(level, prefixes)
        picks = pick(level, kind.digit_scores(level, state, prefixes, children), children)
        prefixes = children.flatten(1).gather(1, picks)
        if level + 1 < depth:
            state = kind.advance(level, state, picks)
    return prefixes, state


class Scored:
    """Keeps the prefixes that `select(level, scores, children)` names, and tracks their `[n, beam]` `scores`."""

    scores: Tensor

    def __init__(self, select: Pick) -> None:
        self.select = select

    def __call__(self, level: int, scores: Tensor, children: Tensor) -> Tensor:
        if hasattr(self, "scores"):
            scores = scores + self.scores.unsqueeze(-1)
        picks = self.select(level, scores, children)
        self.scores = scores.flatten(1).gather(1, picks)
        return picks


def search(kind: Kind, state: Any, start: Tensor, beam: int, k: int) -> tuple[Tensor, Tensor]:
    """Return the `[n, k]` log-probabilities and labels that a beam of at least `k` prefixes finds, best first."""
    last = len(kind.layout.radices) - 1

    def best(level: int, scores: Tensor, children: Tensor) -> Tensor:
        scores = scores.flatten(1)
        if level < last:
            return scores.topk(min(beam, scores.shape[1]), sorted=False).indices
        return scores.topk(k).indices

    pick = Scored(best)
    labels, _ = walk(kind, state, start, pick)
    return pick.scores, labels.long()


def list_all(kind: Kind, state: Any, start: Tensor, levels: range | None = None) -> tuple[Tensor, Any]:
    """Return the log-probabilities `[n, labels]` of all labels in order, and the last state.

    Args:
        levels: Those of one component of a grid, to list that component's values instead.
    """
    counts = kind.layout.counts
    above = counts[levels.start - 1] if levels and levels.start else 1

    def alive(level: int, scores: Tensor, children: Tensor) -> Tensor:
        # All examples have the same children, and those with no label are numbered lowest.
        return children[:1].flatten(1).topk(counts[level] // above).indices.flip(1).expand(scores.shape[0], -1)

    pick = Scored(alive)
    _, state = walk(kind, state, start, pick, levels)
    return pick.scores, state


def follow(kind: Kind, state: Any, digits: Tensor) -> list[Tensor]:
    """Walk the path of `[n, levels]` digits, and return each level's `[n, radix]` scores."""
    seen: list[Tensor] = []

    def own(level: int, scores: Tensor, children: Tensor) -> Tensor:
        seen.append(scores.flatten(1))
        return digits[:, level : level + 1]

    walk(kind, state, root(digits), own)
    return seen
