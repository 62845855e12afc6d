"""What the head asks of each of its kinds, and the saved state of a kind's search."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..codes.radix import MixedRadix
from .layout import GridLayout, Layout, TableLayout
from .options import HeadPlan


class TopK(NamedTuple):
    """The likeliest labels, best first; both tensors are `[..., k]`."""

    log_probs: Tensor
    labels: Tensor

    @property
    def exact(self) -> bool:
        """Whether every label was scored. If not, a label may be missed, and a tree's probabilities are estimates."""
        return not isinstance(self, Searched)


class Searched(TopK):
    """A result for which only some labels were scored exactly."""


class IndexState(enum.IntEnum):
    """Whether the placement and the routing fit the weights. The numbers are part of the saved format."""

    ABSENT = 0
    """The labels have not been placed."""
    FRESH = 1
    """The weights are those that were last placed or settled."""
    STALE = 2
    """They have changed since, so the routing may lead to the wrong labels."""
    STARTED = 3
    """Fresh, and nothing has been learnt: the weights are as placement started them."""


@dataclass
class SearchState:
    """All that decides how a head searches, besides its plan and its weights."""

    index: IndexState = IndexState.ABSENT
    settled_beam: int = 0
    scans: bool = False
    """Whether `settle_beam` found that a tree must score every group."""
    haste: int = 0
    """How much sooner than by default `settle_beam` found that widening may stop, from 0 to 7."""
    digest: int = 0
    """Of the weights that a fresh state describes; 0 if unknown."""
    chosen_beam: int | None = None
    """The user's `beam_width`, which outranks a settled one. The config saves it; the rest go with the weights."""

    @property
    def is_fresh(self) -> bool:
        return self.index in (IndexState.FRESH, IndexState.STARTED)


class Targets(NamedTuple):
    """What a loss is computed against."""

    labels: Tensor
    """`[n]` ids; for a multi-label head `[n, most]`, padded."""
    weights: Tensor
    """Each label's class weight, in the same shape."""
    smoothing: float
    class_weights: Tensor | None


class Scorer(nn.Module):
    """A kind's weights and layout. It takes `[n, hidden]` features in its own dtype."""

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__()
        self.plan, self.search = plan, SearchState(chosen_beam=plan.options.beam_width)
        self.layout: Layout = (
            TableLayout(MixedRadix(plan.radices), plan.counts) if plan.has_table or plan.routed else grid_layout(plan)
        )

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @property
    def is_trained(self) -> bool:
        """Whether the weights hold something learnt, which placement must keep."""
        raise NotImplementedError

    @property
    def beam_width(self) -> int:
        return self.search.chosen_beam or self.search.settled_beam or self.plan.default_beam

    @property
    def screens(self) -> bool:
        """Whether `topk` gives every label a rough score, and the best ones an exact one."""
        return False

    def review(self) -> SearchState:
        """Return the state of the search, having looked for changes to the weights."""
        return self.search

    def declare(self, index: IndexState, settled_beam: int = 0, scans: bool = False, digest: int = 0) -> None:
        """Record the state of the search for the weights as they are now, or for those with a saved `digest`."""
        self.search.digest, self.search.haste = digest, 0
        self.search.index, self.search.settled_beam, self.search.scans = index, settled_beam, scans

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def losses(self, features: Tensor, targets: Targets, known: Tensor | None) -> Tensor:
        """Return each example's weighted loss on each level, `[n, levels]`.

        Args:
            known: `log_probs(features)`, if the caller has computed it.
        """
        raise NotImplementedError

    def log_probs(self, features: Tensor) -> Tensor:
        """Return exact `[n, labels]` log-probabilities."""
        raise NotImplementedError

    def topk(self, features: Tensor, k: int, exact: bool = False) -> TopK:
        """Return the `k` likeliest labels, holding a bounded number of scores at a time."""
        raise NotImplementedError

    def beam_topk(self, features: Tensor, k: int, beam: int) -> TopK:
        """Return the best `k` labels below the `beam` best prefixes of each level."""
        raise NotImplementedError

    def place(self, features: Tensor, labels: Tensor, counts: Tensor | None, restart: bool) -> None:
        """Place the labels from `[n, hidden]` features of any dtype and device; start the weights if `restart`."""
        raise NotImplementedError

    def first_codes(self) -> Tensor:
        """Return the placement `[labels]` that a table starts with."""
        layout, labels = self.layout, torch.arange(self.plan.num_labels)
        if self.plan.has_table:
            return labels
        return layout.code.from_digits(grid_layout(self.plan).digits(labels).flip(-1))


def grid_layout(plan: HeadPlan) -> GridLayout:
    return GridLayout(plan.shape, plan.runs, plan.counts, gray=plan.options.placement == "gray")


def cross_entropy(log_probs: Tensor, columns: Tensor, targets: Targets, labels: Tensor | slice | None = None) -> Tensor:
    """Return the `[n]` weighted losses of `[n, candidates]` log-probabilities, smoothed over the real candidates.

    Args:
        columns: `[n]`: which candidate is right.
        labels: The candidates' label ids, if they are labels and not digits. Smoothing then weighs each by its own
            class weight, as `F.cross_entropy` does.
    """
    loss = -log_probs.gather(1, columns.unsqueeze(1)).squeeze(1) * targets.weights
    if not targets.smoothing:
        return loss
    real = log_probs > -1e29
    by_class = labels is not None and targets.class_weights is not None
    weights = targets.class_weights[labels] if by_class else targets.weights.unsqueeze(1)  # type: ignore[index]
    return torch.lerp(loss, -(log_probs.where(real, 0) * weights).sum(1) / real.sum(1), targets.smoothing)
