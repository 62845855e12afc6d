"""The walk over the axes, most significant first. The loss, top-k search and sampling differ only in what they pick."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ..layout import Layout

NO_LABEL = -1e30
"""The logit of a digit with no label below it. It is finite so that a softmax over nothing else is not NaN."""

Pick = Callable[[int, Tensor, Tensor], Tensor]
"""`(level, scores, children) -> picks`. The first two tensors are `[n, beam, radix]`; the picks are
`[n, new beam]` indices into `beam * radix`."""


class Kind(Protocol):
    """How to score the next digit for given prefixes, and how scores combine along a path."""

    layout: Layout
    sums_scores: bool
    """Whether a path scores the sum of its digits' scores, or its last one's alone."""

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

    def __init__(self, kind: Kind, select: Pick) -> None:
        self.sums, self.last, self.select = kind.sums_scores, len(kind.layout.radices) - 1, select

    def __call__(self, level: int, scores: Tensor, children: Tensor) -> Tensor:
        if hasattr(self, "scores"):
            scores = scores + self.scores.unsqueeze(-1)
        picks = self.select(level, scores, children)
        if self.sums or level == self.last:
            self.scores = scores.flatten(1).gather(1, picks)
        return picks


def search(
    kind: Kind, state: Any, start: Tensor, beam: int, k: int | None, levels: range | None = None
) -> tuple[Tensor, Tensor]:
    """Return the `[n, k]` log-probabilities and labels that a beam of at least `k` prefixes finds, best first.

    With `k=None`, return every label that was scored, in no order; -1 stands for a code with no label.
    """
    last = len(kind.layout.radices) - 1

    def best(level: int, scores: Tensor, children: Tensor) -> Tensor:
        scores = scores.flatten(1)
        if level < last:
            return scores.topk(min(beam, scores.shape[1]), sorted=False).indices
        return scores.topk(k).indices if k else torch.arange(scores.shape[1], device=scores.device).expand_as(scores)

    pick = Scored(kind, best)
    labels, _ = walk(kind, state, start, pick, levels)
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

    pick = Scored(kind, alive)
    _, state = walk(kind, state, start, pick, levels)
    return pick.scores, state


def follow(kind: Kind, state: Any, digits: Tensor, beam: int = 1) -> list[Tensor]:
    """Walk the path of `[n, levels]` digits, keeping the best `beam - 1` rival prefixes beside it.

    Returns:
        For each level, the `[n, candidates]` scores. The path's own children come first, so a digit
        indexes them.
    """
    seen: list[Tensor] = []

    def own_and_rivals(level: int, scores: Tensor, children: Tensor) -> Tensor:
        seen.append(scores.flatten(1))
        own = digits[:, level : level + 1]
        if beam == 1 or level == digits.shape[1] - 1:
            return own
        return seen[-1].detach().scatter(1, own, torch.inf).topk(min(beam, seen[-1].shape[1])).indices

    walk(kind, state, root(digits), own_and_rivals)
    return seen
