"""Autoregressive decoding of a label's digits, most significant first.

The loss, beam search, sampling and enumeration all run `walk`, and differ only in which children they pick.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ..layout import Layout

State = TypeVar("State")

Pick = Callable[[int, Tensor, Tensor], Tensor]
"""`(level, log_probs, children) -> picks`. The first two tensors are `[n, beam, radix]`, and the picks are
`[n, new beam]` indices into `beam * radix`."""


class StepScorer(Protocol[State]):
    """Scores the next digit of some prefixes. A label's log-probability is the sum over its digits."""

    layout: Layout

    def digit_scores(self, level: int, state: State, prefixes: Tensor, children: Tensor) -> Tensor:
        """Return the fp32 `[n, beam, radix]` log-probabilities of the `children` of `[n, beam]` prefixes."""

    def advance(self, level: int, state: State, picks: Tensor) -> State:
        """Return the state of the picked children."""


def root(features: Tensor) -> Tensor:
    """Return the empty prefix, `[n, 1]`, for `[n, ...]` examples."""
    return features.new_zeros(features.shape[0], 1, dtype=torch.long)


def walk(
    scorer: StepScorer[State], state: State, prefixes: Tensor, pick: Pick, levels: range | None = None
) -> tuple[Tensor, State]:
    """Descend from `[n, beam]` prefixes, and return those picked on the last level visited, with their state.

    Args:
        levels: The levels to visit. The default is all of them.
    """
    layout = scorer.layout
    depth = len(layout.radices)
    if levels is None:
        levels = range(depth)
    for level in levels:
        children = layout.below(level, prefixes)
        log_probs = scorer.digit_scores(level, state, prefixes, children)
        picks = pick(level, log_probs, children)
        prefixes = children.flatten(1).gather(1, picks)
        if level + 1 < depth:
            state = scorer.advance(level, state, picks)
    return prefixes, state


class _CumulativePick:
    """Wraps a `Pick`, so that it sees the log-probability of each whole prefix and not only of its last digit."""

    log_probs: Tensor
    """`[n, beam]`, of the prefixes that were picked last. It is unset before the first pick."""

    def __init__(self, pick: Pick) -> None:
        self.pick = pick

    def __call__(self, level: int, log_probs: Tensor, children: Tensor) -> Tensor:
        if hasattr(self, "log_probs"):
            log_probs = log_probs + self.log_probs.unsqueeze(-1)
        picks = self.pick(level, log_probs, children)
        self.log_probs = log_probs.flatten(1).gather(1, picks)
        return picks


def search(scorer: StepScorer[State], state: State, start: Tensor, beam: int, k: int) -> tuple[Tensor, Tensor]:
    """Run a beam search, and return the `[n, k]` log-probabilities and labels that it finds, best first.

    Args:
        start: The `root` prefixes.
        beam: How many prefixes each level keeps; at least `k`.
    """
    last_level = len(scorer.layout.radices) - 1

    def pick_best(level: int, log_probs: Tensor, children: Tensor) -> Tensor:
        log_probs = log_probs.flatten(1)
        if level < last_level:
            return log_probs.topk(min(beam, log_probs.shape[1]), sorted=False).indices
        return log_probs.topk(k).indices

    pick = _CumulativePick(pick_best)
    labels, _ = walk(scorer, state, start, pick)
    return pick.log_probs, labels.long()


def list_all(
    scorer: StepScorer[State], state: State, start: Tensor, levels: range | None = None
) -> tuple[Tensor, State]:
    """Return the `[n, labels]` log-probabilities of all labels in order, and the last state.

    Args:
        start: The `root` prefixes.
        levels: Those of one component of a grid, to enumerate that component's values instead.
    """
    counts = scorer.layout.counts
    earlier_prefixes = 1
    if levels is not None and levels.start > 0:
        earlier_prefixes = counts[levels.start - 1]

    def pick_all(level: int, log_probs: Tensor, children: Tensor) -> Tensor:
        return _in_order(children, counts[level] // earlier_prefixes)

    pick = _CumulativePick(pick_all)
    _, state = walk(scorer, state, start, pick, levels)
    return pick.log_probs, state


def follow_all(scorer: StepScorer[State], state: State, start: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return each level's `[n, parents, radix]` log-probabilities, and their `[parents, radix]` prefixes."""
    visited: list[tuple[Tensor, Tensor]] = []

    def pick_all(level: int, log_probs: Tensor, children: Tensor) -> Tensor:
        visited.append((log_probs, children[0].long()))
        return _in_order(children, scorer.layout.counts[level])

    walk(scorer, state, start, pick_all)
    return visited


def _in_order(children: Tensor, count: int) -> Tensor:
    """Return `[n, count]` picks of all the `[n, beam, radix]` children, by ascending id."""
    # All examples have the same children. Those with no label are -1, so `topk` leaves them out.
    descending = children[:1].flatten(1).topk(count).indices
    return descending.flip(1).expand(children.shape[0], -1)


def follow(scorer: StepScorer[State], state: State, digits: Tensor) -> list[Tensor]:
    """Return each level's `[n, radix]` log-probabilities, with teacher forcing on `[n, levels]` digits."""
    level_log_probs: list[Tensor] = []

    def pick_given(level: int, log_probs: Tensor, children: Tensor) -> Tensor:
        level_log_probs.append(log_probs.flatten(1))
        return digits[:, level : level + 1]

    walk(scorer, state, root(digits), pick_given)
    return level_log_probs
