"""The two kinds whose weights belong to digits, not labels: `chained` and `independent`.

Both give a label the product of its digits' probabilities, so any one label is scored exactly by decoding its digits.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...codes.clustering import cluster_codes, with_free_codes
from ...kernels.reference import BLOCK, NO_LABEL, joined
from ..initialise import class_sums, mean_feature
from ..layout import TableLayout
from ..limits import MAX_TABLE_LABELS, check_size
from ..options import HeadPlan
from ..scorer import Scorer, Searched, Targets, TopK, cross_entropy, level_shares
from ..state import IndexState
from .compiled import Compiled
from .rotary import GAIN, rotary_init, rotate
from .walk import follow, follow_all, list_all, root, search

# Chosen by hand.
INIT_GAIN = 0.5
"""A matrix starts with this standard deviation, over the square root of its fan-in."""
INIT_MOVE_STD = 0.5
"""Of a chain's initial scales and shifts."""
CHUNK_VALUES = 4 * BLOCK
"""How many scores, or entries of states, are held at once while every label is scored."""


class Independent(Scorer):
    """One linear layer with a softmax for each axis. The state is `[n, 1, width]`, whatever the prefix."""

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        num_digits = sum(plan.radices)
        self.projection = nn.Parameter(torch.empty(plan.width, plan.hidden_size)) if plan.projected else None
        self.weight = nn.Parameter(torch.empty(num_digits, plan.width))
        self.bias = nn.Parameter(torch.empty(num_digits))
        radices = self.layout.radices
        self.spans = [slice(sum(radices[:level]), sum(radices[: level + 1])) for level in range(len(radices))]
        """For each level, its digits' rows of `weight`."""
        self.exhaustive_beam = max(plan.counts[:-1], default=0)
        """A beam this wide holds every prefix, so its search is exact."""
        self.compiled = Compiled()

    @property
    def dtype(self) -> torch.dtype:
        return self.bias.dtype

    def reset_parameters(self) -> None:
        for matrix in (self.projection, self.weight):
            if matrix is not None:
                matrix.normal_(std=INIT_GAIN * matrix.shape[1] ** -0.5)
        self.bias.zero_()

    def begin(self, features: Tensor) -> Tensor:
        """Return the `[n, 1, width]` state of the empty prefix."""
        if self.projection is not None:
            features = F.linear(features, self.projection)
        return features.unsqueeze(1)

    def activation(self, state: Tensor) -> Tensor:
        """Return the input of the linear layer that scores the next digit."""
        return state

    def digit_scores(self, level: int, state: Tensor, prefixes: Tensor, children: Tensor) -> Tensor:
        span = self.spans[level]
        logits = F.linear(self.activation(state), self.weight[span], self.bias[span]).float()
        if self.layout.gapless[level]:
            return logits.log_softmax(-1).expand(children.shape)
        return torch.where(children < 0, NO_LABEL, logits).log_softmax(-1)

    def advance(self, level: int, state: Tensor, picks: Tensor) -> Tensor:
        return state

    def losses(self, features: Tensor, targets: Targets, log_probs: Tensor | None) -> Tensor:
        if targets.shares is not None:
            return self._soft_losses(features, targets.shares, targets.smoothing) * targets.weights[:, None]
        digits = self.layout.digits(targets.labels)  # [n, levels]
        level_log_probs = follow(self, self.begin(features), digits)
        losses = []
        for digit_log_probs, right_digits in zip(level_log_probs, digits.unbind(1), strict=True):
            losses.append(cross_entropy(digit_log_probs, right_digits, targets))
        return torch.stack(losses, dim=1)

    def _soft_losses(self, features: Tensor, shares: Tensor, smoothing: float) -> Tensor:
        """Return `[n, levels]` cross-entropies with `[n, labels]` shares, smoothed among each prefix's digits."""
        levels = follow_all(self, self.begin(features), root(features))
        losses = []
        for (log_probs, children), prefix_shares in zip(levels, level_shares(self.layout, shares), strict=True):
            is_real = children >= 0
            digit_shares = prefix_shares[:, children.clamp_min(0)] * is_real  # [n, parents, radix]
            if smoothing:
                uniform = is_real / is_real.sum(1, keepdim=True).clamp_min(1)
                digit_shares = torch.lerp(digit_shares, digit_shares.sum(2, keepdim=True) * uniform, smoothing)
            losses.append(-(digit_shares * log_probs).sum((1, 2)))
        return torch.stack(losses, dim=1)

    def log_probs(self, features: Tensor) -> Tensor:
        return torch.cat([self._score_all(chunk) for chunk in self._chunks(features)])

    def _score_all(self, features: Tensor) -> Tensor:
        log_probs, _ = list_all(self, self.begin(features), root(features))
        return log_probs

    def _chunks(self, features: Tensor) -> tuple[Tensor, ...]:
        """Split the examples so that `_score_all` takes bounded memory."""
        num_labels = self.plan.num_labels
        check_size("The number of labels to list", num_labels, MAX_TABLE_LABELS, "use topk or distribution")
        # The last level has one state for each group of siblings.
        values_per_label = max(1, self.plan.width // self.plan.radices[0])
        return features.split(max(1, CHUNK_VALUES // (num_labels * values_per_label)))

    def topk(self, features: Tensor, k: int, exact: bool = False) -> TopK:
        beam = max(k, self.beam_width)
        if exact and beam < self.exhaustive_beam:
            with torch.no_grad():
                return TopK(*joined(self._score_all(chunk).topk(k) for chunk in self._chunks(features)))
        return self.beam_topk(features, k, beam)

    def beam_topk(self, features: Tensor, k: int, beam: int) -> TopK:
        result = TopK if beam >= self.exhaustive_beam else Searched
        kernels = self.compiled(self, features, beam)
        if kernels is not None:
            return result(*kernels.search(features, k, beam))
        with torch.no_grad():
            best = search(self, self.begin(features), root(features), beam, k)
        return result(*best)

    def place(self, features: Tensor, labels: Tensor, counts: Tensor | None, restart: bool) -> None:
        # Digits mean what training taught them, so a trained head keeps its placement.
        if restart and self.plan.options.placement == "learned" and isinstance(self.layout, TableLayout):
            self.layout.place(self._clustered_codes(features, labels))
            self.state.record_fitted(self.state.current.after_head_change())
        self.state.refresh()
        self.state.declare(IndexState.FRESH, self.state.is_trained)

    def _clustered_codes(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return `[labels]` codes, in which labels with similar features share their leading digits."""
        centre = mean_feature(features).to(self.weight.device)
        # Only labels with examples are clustered, so the cost follows the data and not the label count.
        seen, classes = labels.unique(return_inverse=True)
        sums = class_sums(features, classes, lambda chunk: chunk - centre, len(seen), len(centre), centre.device)
        codes = cluster_codes(sums, self.layout.code)
        return with_free_codes(seen.to(codes.device), codes, self.plan.num_labels)


class Chained(Independent):
    """An autoregressive head: each chosen digit scales and shifts a narrow `[n, beam, width]` state.

    Over ordered labels the state and the scales are complex numbers, as `rotary` explains.
    """

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        self.offset = nn.Parameter(torch.empty(plan.width))
        """The projection's bias."""
        self.moves = nn.Parameter(torch.empty(sum(plan.radices[1:]), 2 * plan.width))
        """For each digit but the last level's, its scale and then its shift."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.offset.zero_()
        scales, shifts = self.moves.chunk(2, dim=1)
        if self.plan.rotary:
            weight, rotations = rotary_init(self.plan)
            self.weight.copy_(weight)
            scales.copy_(rotations[: len(scales)])
            shifts.zero_()
        else:
            scales.normal_(1.0, INIT_MOVE_STD)
            shifts.normal_(0.0, INIT_MOVE_STD)

    def begin(self, features: Tensor) -> Tensor:
        return F.linear(features, cast(Tensor, self.projection), self.offset).unsqueeze(1)

    def activation(self, state: Tensor) -> Tensor:
        return GAIN * state if self.plan.rotary else F.gelu(state)

    def advance(self, level: int, state: Tensor, picks: Tensor) -> Tensor:
        digits = picks
        if state.shape[1] > 1:  # A lone parent's state broadcasts.
            radix = self.layout.radices[level]
            parents = picks // radix
            digits = picks % radix
            state = state.gather(1, parents.unsqueeze(-1).expand(-1, -1, state.shape[-1]))
        scale, shift = F.embedding(digits, self.moves[self.spans[level]]).chunk(2, dim=-1)
        if self.plan.rotary:
            return rotate(state, scale) + shift
        return torch.addcmul(shift, state, scale)
