"""The interface that each kind of head implements, and the types that they share."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..codes.radix import MixedRadix
from ..kernels.reference import NO_LABEL
from .layout import GridLayout, Layout, TableLayout
from .options import HeadPlan
from .state import HeadState

MIN_REAL_LOG_PROB = NO_LABEL / 10
"""A candidate below this is padding, or a label that was removed."""


class TopK(NamedTuple):
    """The likeliest labels, best first; both tensors are `[..., k]`."""

    log_probs: Tensor
    labels: Tensor

    @property
    def exact(self) -> bool:
        """Whether every label was scored. If not, a label may be missed, and a tree's probabilities are estimates."""
        return not isinstance(self, Searched)


class Searched(TopK):
    """The result of an approximate search, which scored only some labels exactly."""


class Targets(NamedTuple):
    """What a loss is computed against."""

    labels: Tensor
    """`[n]` ids; for a multi-label head `[n, max labels]`, padded."""
    weights: Tensor
    """Each label's class weight, in the same shape."""
    smoothing: float
    """The label smoothing."""
    class_weights: Tensor | None
    """`[labels]`."""
    shares: Tensor | None = None
    """For soft labels, `[n, labels]`: each label's share of its example's weight. `labels` is then 0 or -100."""

    def select(self, examples: Tensor | slice) -> "Targets":
        """Return the targets of some of the examples."""
        shares = None if self.shares is None else self.shares[examples]
        return self._replace(labels=self.labels[examples], weights=self.weights[examples], shares=shares)


class Scorer(nn.Module):
    """The weights and the layout of one kind of head. It takes checked `[n, hidden]` features in its own dtype."""

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__()
        self.plan = plan
        self.chosen_beam = plan.options.beam_width
        """The user's `beam_width`, which overrides a settled one."""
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
        return self.plan.default_beam if settings is None else settings.beam_width

    @property
    def loss_scores_every_label(self) -> bool:
        """Whether the loss scores every label anyway, so that a soft label costs no more than an id."""
        return False

    def weight_modules(self) -> list[nn.Module]:
        """Return the modules that hold the weights: all but the layout."""
        return [module for module in self.modules() if module is not self.layout]

    def stores_weights(self) -> bool:
        """Whether a kernel can read the weights in place. Only a tree's search asks."""
        return True

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def losses(self, features: Tensor, targets: Targets, log_probs: Tensor | None) -> Tensor:
        """Return each example's weighted loss on each level, `[n, levels]`.

        Args:
            log_probs: `self.log_probs(features)`, if the caller has computed it already.
        """
        raise NotImplementedError

    def log_probs(self, features: Tensor) -> Tensor:
        """Return exact `[n, labels]` log-probabilities."""
        raise NotImplementedError

    def topk(self, features: Tensor, k: int, exact: bool = False) -> TopK:
        """Return the `k` likeliest labels, holding a bounded number of scores at a time."""
        raise NotImplementedError

    def beam_topk(self, features: Tensor, k: int, beam: int) -> TopK:
        """Return the best `k` labels by a beam search that keeps `beam` prefixes on each level."""
        raise NotImplementedError

    def place(self, features: Tensor, labels: Tensor, counts: Tensor | None, restart: bool) -> None:
        """Give similar labels nearby codes.

        Args:
            features, labels: `[n, hidden]` and `[n]`, of any dtype and on any device.
            counts: `[labels]` frequencies in the whole data set, if these examples are a sample of it.
            restart: Whether the head is untrained, so that its weights may be initialised from the features.
        """
        raise NotImplementedError

    def initial_codes(self) -> Tensor:
        """Return the `[labels]` codes that a `TableLayout` starts with."""
        labels = torch.arange(self.plan.num_labels)
        if self.plan.has_table:
            return labels
        # A routed tree stores even a placement that could be computed.
        digits = grid_layout(self.plan).digits(labels)
        return self.layout.code.from_digits(digits.flip(-1))


def grid_layout(plan: HeadPlan) -> GridLayout:
    """Return the layout that computes a label's digits from its id."""
    return GridLayout(plan.shape, plan.runs, plan.counts, gray=plan.options.placement == "gray")


def level_shares(layout: Layout, shares: Tensor) -> list[Tensor]:
    """Return, for each level, the `[n, prefixes]` sums of `[n, labels]` probabilities under each prefix."""
    level_prefixes = layout.prefixes(torch.arange(layout.num_labels, device=shares.device))
    sums = []
    for count, prefixes in zip(layout.counts[:-1], level_prefixes, strict=False):
        sums.append(shares.new_zeros(len(shares), count).index_add(1, prefixes, shares))
    return [*sums, shares]


def cross_entropy(log_probs: Tensor, columns: Tensor, targets: Targets, labels: Tensor | slice | None = None) -> Tensor:
    """Return the `[n]` weighted losses of `[n, candidates]` log-probabilities, smoothed over the real candidates.

    Args:
        columns: `[n]`: which candidate is right. With soft labels it is not read, and the candidates are all labels.
        labels: The candidates' label ids, if they are labels and not digits. Smoothing then weighs each by its own
            class weight, as `F.cross_entropy` does.
    """
    if targets.shares is None:
        right_log_probs = log_probs.gather(1, columns.unsqueeze(1)).squeeze(1)
    else:
        right_log_probs = (log_probs * targets.shares).sum(1)
    losses = -right_log_probs * targets.weights
    if not targets.smoothing:
        return losses
    is_real = log_probs > MIN_REAL_LOG_PROB
    if labels is not None and targets.class_weights is not None:
        weights = targets.class_weights[labels]
    else:
        weights = targets.weights.unsqueeze(1)
    uniform_losses = -(log_probs.where(is_real, 0) * weights).sum(1) / is_real.sum(1)
    return torch.lerp(losses, uniform_losses, targets.smoothing)
