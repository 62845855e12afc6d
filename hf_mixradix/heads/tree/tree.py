"""The `tree` kind. A label's score is its own row's logit, as in a flat softmax; the levels above only route."""

import math
from collections.abc import Sequence
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...codes.clustering import cluster_codes
from ..digits.walk import NO_LABEL, follow, root, search
from ..initialise import class_sums, discriminant, mean_feature, prior, projection_size, row_length
from ..layout import TableLayout
from ..limits import BLOCK, MAX_SCORES, check_size
from ..options import HeadPlan
from ..scorer import HeadKind, joined, smoothed_loss
from .packing import PackedTree
from .routing import distil_routing, start_routing
from .screening import EXAMPLES_AT_ONCE, LEAST_LABELS, SAMPLED_GROUPS, SCREENED_GROUPS, Screen, has_int8_products
from .table import Level, QuantizedLevel

SCALE = 20.0
"""The length of normalised features."""
ROUTING_WEIGHT = 0.3
TRAINING_BEAM = 16
BACKGROUND_LABELS = 512
BACKGROUND_CAP = 4.0
"""Labels that stand for the unsearched ones, and the standard deviations above their mean that one can count for."""
TEACHER_LABELS = 64
TEACHER_SCORES = 2**32
"""Scores computed to distil the routing, at most."""


class Tree(HeadKind):
    """The state is the `[n, width]` features that every level reads."""

    sums_scores = False
    centre: Tensor

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        if plan.options.normalize:
            self.projection = nn.Parameter(torch.empty(plan.width, plan.hidden_size))
        self.register_buffer("centre", torch.empty(plan.hidden_size))
        level = QuantizedLevel if plan.options.quantized else Level
        self.routing = nn.ModuleList(level(count, plan.width) for count in plan.counts[:-1] if plan.routed)
        self.rows = level(plan.num_labels, plan.width, plan.options.bias)
        self._packed: PackedTree | None = None

    @property
    def levels(self) -> list[Level]:
        return cast(list[Level], [*self.routing, self.rows])

    @property
    def dtype(self) -> torch.dtype:
        return self.rows.bias.dtype

    @property
    def is_trained(self) -> bool:
        return not self.plan.options.normalize or bool(self.rows.bias.any())

    def reset_parameters(self) -> None:
        for level in self.levels:
            level.reset_parameters(std=0.02 / SCALE)
        if self.plan.options.normalize:
            rows, columns = self.projection.shape
            basis = torch.eye(rows) if rows == columns else torch.linalg.qr(torch.randn(columns, rows).float())[0].T
            self.projection.copy_(basis * projection_size(self.plan.num_labels))
        self.centre.zero_()

    def adopt(self, layer: nn.Linear) -> None:
        """Make a linear layer's own weights the label rows."""
        self.rows.weight = cast(nn.Parameter, layer.weight)
        if layer.bias is not None:
            self.rows.bias = layer.bias

    def quantize(self) -> None:
        self._packed = None
        self.routing = nn.ModuleList(map(QuantizedLevel.of, self.levels[:-1]))
        self.rows = QuantizedLevel.of(self.rows)

    def begin(self, features: Tensor, packed: PackedTree | None = None) -> Tensor:
        if not self.plan.options.normalize:
            return features
        centred = features - self.centre
        # For one example, calling oneDNN costs more than this small product does.
        product = packed.projection if packed and features.shape[0] > 1 else None
        projected = product(centred) if product else F.linear(centred, self.projection)
        length = torch.linalg.vector_norm(projected, dim=-1, keepdim=True)
        return projected / length.clamp_min(1e-5) * SCALE

    def digit_scores(self, level: int, state: Tensor, prefixes: Tensor, children: Tensor) -> Tensor:
        return _Searcher(self).digit_scores(level, state, prefixes, children)

    @property
    def sampled(self) -> slice:
        """The labels that stand for the unsearched ones."""
        return slice(None, None, max(1, self.plan.num_labels // BACKGROUND_LABELS))

    def losses(self, features: Tensor, labels: Tensor, smoothing: float, known: Tensor | None) -> Tensor:
        if not (self.training and self.placed and self.plan.routed):
            return self._exact_losses(features, labels, smoothing, known)
        digits = self.layout.digits(labels)
        *routing, last = follow(self, self.begin(features), digits, TRAINING_BEAM)
        losses = [
            ROUTING_WEIGHT * F.cross_entropy(logits, own, reduction="none")
            for logits, own in zip(routing, digits.T, strict=False)
        ]
        return torch.stack([*losses, smoothed_loss(last, digits[:, -1], smoothing)], dim=1)

    def _exact_losses(self, features: Tensor, labels: Tensor, smoothing: float, known: Tensor | None) -> Tensor:
        """Split the softmax's loss by the chain rule: each level's is its digit's, given the prefix above."""
        layout, count = self.layout, self.plan.num_labels
        step = max(16, 4 * BLOCK // count)
        if torch.is_grad_enabled():
            check_size("The number of scores", len(labels) * count, MAX_SCORES, "call place_labels, and train()")
        pieces = []
        blocks = map(self.log_probs, features.split(step)) if known is None else known.split(step)
        for log_probs, own in zip(blocks, labels.split(step), strict=True):
            masses = [log_probs.new_zeros(len(own), 1)]
            for level, prefixes in enumerate(layout.prefixes(own)[:-1]):
                below = layout.labels_below(level, prefixes)
                scores = log_probs.gather(1, below.clamp_min(0)).masked_fill(below < 0, NO_LABEL)
                masses.append(scores.logsumexp(1, keepdim=True))
            masses.append(-smoothed_loss(log_probs, own, smoothing)[:, None])
            pieces.append(-torch.cat(masses, dim=1).diff(dim=1))
        losses = torch.cat(pieces)
        if self.plan.routed and torch.is_grad_enabled():
            # DDP waits for a gradient of every parameter.
            losses = losses + 0 * sum(parameter.flatten()[0] for parameter in self.routing.parameters())
        return losses

    def log_probs(self, features: Tensor) -> Tensor:
        return self.rows(self.begin(features)).log_softmax(1)

    def exact_topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        block = BLOCK // 4 if features.is_cpu else BLOCK * 4
        if torch.compiler.is_compiling() or len(features) * self.plan.num_labels <= block:
            return self.log_probs(features).topk(k)
        return joined(self._exact_piece(state, k, block) for state in self.begin(features).split(512))

    def _exact_piece(self, state: Tensor, k: int, block: int) -> tuple[Tensor, Tensor]:
        step = max(k, block // max(16, len(state)))
        scores, labels, totals = [], [], []
        for first in range(0, self.plan.num_labels, step):
            logits = self.rows(state, slice(first, first + step))
            best = logits.topk(min(k, logits.shape[1]))
            scores.append(best.values)
            labels.append(best.indices + first)
            totals.append(best.values[:, :1] + logits.sub_(best.values[:, :1]).exp_().sum(1, keepdim=True).log())
        best = torch.cat(scores, dim=1).topk(k)
        total = torch.cat(totals, dim=1).logsumexp(1, keepdim=True)
        return best.values - total, torch.cat(labels, dim=1).gather(1, best.indices)

    def searches(self, beam: int) -> bool:
        return self.placed and self.plan.search_pays(beam)

    def search(self, features: Tensor, beam: int, k: int | None, normalised: bool = True) -> tuple[Tensor, Tensor]:
        packed = (
            self._packed_copy() if features.is_cpu and not (self.training or torch.compiler.is_compiling()) else None
        )
        kind, state = _Searcher(self, packed, normalised), self.begin(features, packed)
        step = max(1, (BLOCK if state.is_cpu else 64 * BLOCK) // max(beam * state.shape[1], self.plan.counts[0]))
        if torch.compiler.is_compiling() or len(state) <= step:
            return search(kind, state, root(state), beam, k)
        return joined(search(kind, piece, root(piece), beam, k) for piece in state.split(step))

    def can_screen(self, k: int) -> bool:
        plan = self.plan
        if self.training or torch.compiler.is_compiling() or not (self.centre.is_cpu and has_int8_products()):
            return False
        even = plan.routed and plan.counts[-2] * plan.radices[0] <= 2 * plan.num_labels
        return self.placed and even and plan.num_labels >= LEAST_LABELS and plan.search_pays(max(k, SAMPLED_GROUPS))

    def screen(self, features: Tensor, k: int | None, normalised: bool = True) -> tuple[Tensor, Tensor]:
        packed, last = self._packed_copy(), len(self.plan.radices) - 1
        if packed.screen is None:
            # A normalised state is centred already.
            centre = self.centre.new_zeros(self.plan.width) if self.plan.options.normalize else self.centre
            packed.screen = Screen(self.rows, cast(TableLayout, self.layout).table(last)[:-1], centre)
        kind, groups = _Searcher(self, packed, normalised), SAMPLED_GROUPS if k is None else max(k, SCREENED_GROUPS)
        pieces = self.begin(features, packed).split(EXAMPLES_AT_ONCE)
        return joined(
            search(kind, piece, packed.screen(piece, groups), groups, k, range(last, last + 1)) for piece in pieces
        )

    @torch.no_grad()
    def raw_logits(self, features: Tensor, beam: int | None, screened: bool = False) -> Tensor:
        """Return the rows' own `[..., labels]` logits; with a beam, -inf for the labels that search leaves out."""
        flat, count = features.reshape(-1, features.shape[-1]).to(self.dtype), self.plan.num_labels
        if beam is not None and screened and self.can_screen(1):
            scores, labels = self.screen(flat, None, normalised=False)
        elif beam is not None and self.searches(beam):
            scores, labels = self.search(flat, beam, None, normalised=False)
        else:
            return self.rows(self.begin(flat)).view(*features.shape[:-1], count)
        logits = scores.new_full((len(flat), count + 1), -torch.inf).scatter_(1, labels + 1, scores)[:, 1:]
        return logits.view(*features.shape[:-1], count)

    def _packed_copy(self) -> PackedTree:
        if self._packed is None or not self._packed.is_current(self.rows.weight):
            self._packed = None  # Two copies at once might not fit.
            projection = self.projection if self.plan.options.normalize else None
            self._packed = PackedTree(self.levels, cast(TableLayout, self.layout), projection, self.sampled)
        return self._packed

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._packed = None
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": None}

    def place(self, features: Tensor, labels: Tensor, counts: Tensor | None, restart: bool) -> None:
        self._packed = None
        rows, plan = self.rows, self.plan
        restart = restart and plan.options.normalize
        if restart:
            self._start_rows(features, labels, counts)
        elif not plan.options.normalize:
            self.centre.copy_(mean_feature(features))  # Only adding labels reads it.
        if plan.options.placement == "learned":
            vectors = rows.weight if restart else rows.weight - rows.weight.mean(0)
            cast(TableLayout, self.layout).place(cluster_codes(vectors, self.layout.code))
        if plan.routed:
            prefixes = self.layout.prefixes(torch.arange(plan.num_labels, device=rows.weight.device))
            start_routing(self.levels[:-1], rows, prefixes, unit=restart)
            if not restart:
                self.fit_routing(features)

    def _start_rows(self, features: Tensor, labels: Tensor, counts: Tensor | None) -> None:
        rows = self.rows.weight
        self.centre.copy_(mean_feature(features))
        projection = discriminant(features, labels, self.centre.float(), self.plan.width)
        self.projection.copy_(
            projection * projection_size(self.plan.num_labels) * self.plan.width**0.5 / projection.norm()
        )
        sums = class_sums(
            features, labels, lambda x: self.begin(x.to(rows.dtype)), len(rows), rows.shape[1], rows.device
        )
        rows.copy_(F.normalize(sums, out=sums).mul_(row_length(len(rows))))
        self.rows.bias.copy_(prior(labels.bincount(minlength=len(rows)) if counts is None else counts))

    def fit_routing(self, features: Tensor) -> None:
        """Distil the routing levels from the label rows' own predictions for `[n, hidden]` features."""
        rows, count = self.rows.weight, self.plan.num_labels
        sample = features[:: -(-len(features) * count // TEACHER_SCORES)].to(rows)
        log_probs, labels = self.exact_topk(sample, TEACHER_LABELS)
        state = self.begin(sample)
        for level, prefixes in zip(self.levels[:-1], self.layout.prefixes(labels.flatten()), strict=False):
            distil_routing(level, state, prefixes.view_as(labels), log_probs)


class _Searcher:
    """A tree as one walk sees it: logits on the routing levels, and estimated log-probabilities on the last."""

    def __init__(self, tree: Tree, packed: PackedTree | None = None, normalised: bool = True) -> None:
        self.tree, self.packed, self.normalised = tree, packed, normalised
        self.layout, self.advance, self.sums_scores = tree.layout, tree.advance, False
        self._dense: tuple[Tensor, Sequence[Tensor]] | None = None

    def _packed_products(self, packed: PackedTree, state: Tensor) -> Sequence[Tensor]:
        """Return the logits of the first level and of the sampled labels, computed once for a state."""
        if self._dense is None or self._dense[0] is not state:
            self._dense = state, packed.dense(state).float().split_with_sizes(packed.dense_sizes, 1)
        return self._dense[1]

    def digit_scores(self, level: int, state: Tensor, prefixes: Tensor, children: Tensor) -> Tensor:
        packed = self.packed
        if level == 0:
            logits = self._packed_products(packed, state)[0] if packed else self.tree.levels[0](state)
            if not self.layout.gapless[0]:
                logits = F.pad(logits, (0, children.shape[2] - logits.shape[1]))
                logits = logits.masked_fill(children[:, 0] < 0, NO_LABEL)
        elif packed and (packed_level := packed.levels[level]):
            logits = packed_level(state, prefixes)
        else:
            logits = self.tree.levels[level].chosen(state, children.flatten(1))
        if self.normalised and level == len(self.layout.radices) - 1:
            logits = torch.cat([logits, self.unsearched(state, prefixes)], 1).log_softmax(1)[:, : logits.shape[1]]
        return logits.view(children.shape)

    def unsearched(self, state: Tensor, prefixes: Tensor) -> Tensor:
        """Return logits that stand in the softmax for the labels outside the beam: an even sample, weighed up."""
        layout = cast(TableLayout, self.layout)
        if self.packed:
            sample, parents = self._packed_products(self.packed, state)[1], self.packed.sample_parents
        else:
            rows, sampled = self.tree.rows, self.tree.sampled
            sample = F.linear(state, rows.read(sampled).detach(), rows.bias[sampled].detach()).float()
            parents = layout.parents(sampled)
        # One lucky label must not stand for hundreds.
        size, values = sample.shape[1], sample.detach()
        mean = values.mean(1, keepdim=True)
        cap = mean.add(torch.linalg.vector_norm(values - mean, dim=1, keepdim=True), alpha=BACKGROUND_CAP / size**0.5)
        columns = layout.counts[-2] + 1  # The last one is for the prefix -1.
        in_beam = prefixes.new_zeros(prefixes.shape[0], columns, dtype=torch.bool)
        counted = in_beam.scatter_(1, prefixes.long() % columns, True).gather(1, parents.expand_as(sample))
        return (sample.clamp_max(cap) + math.log(layout.num_labels / size)).masked_fill_(counted, NO_LABEL)
