"""What the head asks of each of its kinds."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..codes.radix import MixedRadix
from .layout import GridLayout, Layout, TableLayout
from .options import HeadPlan
from .state import HeadState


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
        self.plan = plan
        self.chosen_beam = plan.options.beam_width
        """The user's `beam_width`, which outranks a settled one."""
        self.layout: Layout
        if plan.has_table or plan.routed:
            self.layout = TableLayout(MixedRadix(plan.radices), plan.counts)
        else:
            self.layout = grid_layout(plan)
        self.state = HeadState(self)

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @property
    def beam_width(self) -> int:
        """The fixed beam: the one that was set, or else the settled or default one."""
        if self.chosen_beam:
            return self.chosen_beam
        settings = self.state.fitted.search
        return settings.beam_width if settings else self.plan.default_beam

    def weight_modules(self) -> list[nn.Module]:
        """Return the modules that hold the weights: all but the layout."""
        return [module for module in self.modules() if module is not self.layout]

    def stores_weights(self) -> bool:
        """Whether a kernel can read the weights where they lie. Only a tree's search asks."""
        return True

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
