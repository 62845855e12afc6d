"""The two kinds whose weights belong to digits, not labels: `chained` and `independent`.

Both give a label the product of its digits' probabilities, so any one label is scored exactly by one walk.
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
from ..scorer import Scorer, Searched, Targets, TopK, cross_entropy
from ..state import IndexState
from .compiled import Compiled
from .rotary import GAIN, rotary_init, rotate
from .walk import follow, list_all, root, search


class Independent(Scorer):
    """One linear layer, split by axis. The state is `[n, 1, width]`, whatever the prefix."""

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        self.projection = nn.Parameter(torch.empty(plan.width, plan.hidden_size)) if plan.projected else None
        self.weight = nn.Parameter(torch.empty(sum(plan.radices), plan.width))
        self.bias = nn.Parameter(torch.empty(sum(plan.radices)))
        radices = self.layout.radices
        self.spans = [slice(sum(radices[:level]), sum(radices[: level + 1])) for level in range(len(radices))]
        self.compiled = Compiled()

    @property
    def dtype(self) -> torch.dtype:
        return self.bias.dtype

    def reset_parameters(self) -> None:
        for matrix in (self.projection, self.weight):
            if matrix is not None:
                matrix.normal_(std=0.5 * matrix.shape[1] ** -0.5)
        self.bias.zero_()

    def begin(self, features: Tensor) -> Tensor:
        """Return the state of the empty prefix."""
        return (features if self.projection is None else F.linear(features, self.projection)).unsqueeze(1)

    def read(self, state: Tensor) -> Tensor:
        return state

    def digit_scores(self, level: int, state: Tensor, prefixes: Tensor, children: Tensor) -> Tensor:
        span = self.spans[level]
        logits = F.linear(self.read(state), self.weight[span], self.bias[span]).float()
        if self.layout.gapless[level]:
            return logits.log_softmax(-1).expand(children.shape)
        return torch.where(children < 0, NO_LABEL, logits).log_softmax(-1)

    def advance(self, level: int, state: Tensor, picks: Tensor) -> Tensor:
        return state

    def losses(self, features: Tensor, targets: Targets, known: Tensor | None) -> Tensor:
        digits = self.layout.digits(targets.labels)
        levels = zip(follow(self, self.begin(features), digits), digits.unbind(1), strict=True)
        return torch.stack([cross_entropy(log_probs, own, targets) for log_probs, own in levels], dim=1)

    def _listed(self, features: Tensor) -> Tensor:
        return list_all(self, self.begin(features), root(features))[0]

    def _pieces(self, features: Tensor) -> tuple[Tensor, ...]:
        labels = self.plan.num_labels
        check_size("The number of labels to list", labels, MAX_TABLE_LABELS, "use topk or distribution")
        return features.split(max(1, 4 * BLOCK // (labels * max(1, self.plan.width // self.plan.radices[0]))))

    def log_probs(self, features: Tensor) -> Tensor:
        return torch.cat([self._listed(piece) for piece in self._pieces(features)])

    def topk(self, features: Tensor, k: int, exact: bool = False) -> TopK:
        beam = max(k, self.beam_width)
        if exact and beam < max(self.plan.counts[:-1], default=0):
            with torch.no_grad():
                return TopK(*joined(self._listed(piece).topk(k) for piece in self._pieces(features)))
        return self.beam_topk(features, k, beam)

    def beam_topk(self, features: Tensor, k: int, beam: int) -> TopK:
        result = TopK if beam >= max(self.plan.counts[:-1], default=0) else Searched
        if kernels := self.compiled(self, features, beam):
            return result(*kernels.search(features, k, beam))
        with torch.no_grad():
            best = search(self, self.begin(features), root(features), beam, k)
        return result(*best)

    def place(self, features: Tensor, labels: Tensor, counts: Tensor | None, restart: bool) -> None:
        # Digits mean what training taught them, so a trained head keeps its placement.
        if restart and self.plan.options.placement == "learned" and isinstance(self.layout, TableLayout):
            centre = mean_feature(features).to(self.weight.device)
            # Only labels with examples are clustered, so the cost follows the data and not the label count.
            seen, members = labels.unique(return_inverse=True)
            sums = class_sums(features, members, lambda x: x - centre, len(seen), len(centre), centre.device)
            codes = cluster_codes(sums, self.layout.code)
            self.layout.place(with_free_codes(seen.to(codes.device), codes, self.plan.num_labels))
            self.state.record_fitted(self.state.current.after_head_change())
        self.state.refresh()
        self.state.declare(IndexState.FRESH, self.state.is_trained)


class Chained(Independent):
    """Shared weights over a narrow `[n, beam, width]` state, which each chosen digit scales and shifts.

    Over ordered labels the state and the scales are complex numbers, as `rotary` explains.
    """

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        self.offset = nn.Parameter(torch.empty(plan.width))
        self.moves = nn.Parameter(torch.empty(sum(plan.radices[1:]), 2 * plan.width))
        """For each digit but the last level's, its scale and then its shift."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.offset.zero_()
        scales, shifts = self.moves.chunk(2, dim=1)
        if self.plan.rotary:
            weight, turns = rotary_init(self.plan)
            self.weight.copy_(weight)
            scales.copy_(turns[: len(scales)])
            shifts.zero_()
        else:
            scales.normal_(1.0, 0.5)
            shifts.normal_(0.0, 0.5)

    def begin(self, features: Tensor) -> Tensor:
        return F.linear(features, cast(Tensor, self.projection), self.offset).unsqueeze(1)

    def read(self, state: Tensor) -> Tensor:
        return GAIN * state if self.plan.rotary else F.gelu(state)

    def advance(self, level: int, state: Tensor, picks: Tensor) -> Tensor:
        if state.shape[1] > 1:
            radix = self.layout.radices[level]
            state = state.gather(1, (picks // radix).unsqueeze(-1).expand(-1, -1, state.shape[-1]))
            picks = picks % radix
        scale, shift = F.embedding(picks, self.moves[self.spans[level]]).chunk(2, dim=-1)
        return rotate(state, scale) + shift if self.plan.rotary else torch.addcmul(shift, state, scale)
