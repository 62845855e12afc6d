"""A tree's weights: how they start, how labels are placed among them, and their loss."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...codes.clustering import cluster_codes
from ...kernels.devices import has_triton
from ...kernels.ood import mix_uniform
from ...kernels.products import linear
from ...kernels.reference import BLOCK, NO_LABEL, SCALE, exact_topk, project
from ..fitted import Fitted
from ..initialise import class_sums, discriminant, initial_projection_norm, initial_row_norm, mean_feature, prior
from ..labels import require
from ..layout import TableLayout
from ..limits import MAX_SCORES, check_size
from ..options import HeadPlan
from ..scorer import Scorer, Targets
from ..state import IndexState
from . import objective
from .beam import candidates
from .digit_table import DigitTable
from .odds import Odds
from .routing import distil_routing, init_routing
from .table import Int8Table, Table

START_DEVIATION = 0.02 / SCALE
ODDS_SAMPLE = 256
TEACHER_LABELS = 64
TEACHER_SCORES = 2**32
"""Scores computed to distil the routing, at most."""
DENSE_WEIGHTS = 2**27
"""Up to this many label weights, a GPU should score them all in less time than choosing takes to launch. Unmeasured."""


def trains_densely(plan: HeadPlan, device: torch.device) -> bool:
    """Whether a placed tree's loss scores every label. The batch has no say, so that its pieces add up to it."""
    return device.type != "cpu" and not has_triton(device) and plan.num_labels * plan.width <= DENSE_WEIGHTS


def _new_table(plan: HeadPlan, level: int) -> Table:
    options, rows = plan.options, plan.table_rows[level]
    if options.digit_sizes:
        return DigitTable(rows, plan.width, options.digit_sizes[level])
    is_routing = level + 1 < len(plan.table_rows)
    return (Int8Table if options.quantized else Table)(rows, plan.width, options.bias or is_routing)


class TreeWeights(Scorer):
    """Turns features into *queries*, which the table of label rows and the routing tables all read."""

    centre: Tensor

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        if plan.options.normalize:
            self.projection = nn.Parameter(torch.empty(plan.width, plan.hidden_size))
        self.register_buffer("centre", torch.empty(plan.hidden_size))
        *routing, rows = (_new_table(plan, level) for level in range(len(plan.table_rows)))
        self.routing, self.rows = nn.ModuleList(routing), rows
        if plan.multi_label:
            self.odds = Odds(plain=not plan.options.normalize)
        if plan.options.digit_sizes:
            self.layout.drop_codes()

    @property
    def tables(self) -> list[Table]:
        return cast(list[Table], [*self.routing, self.rows])

    @property
    def placement(self) -> TableLayout:
        """The layout of a tree that is routed, or whose placement is learnt."""
        return cast(TableLayout, self.layout)

    @property
    def dtype(self) -> torch.dtype:
        return cast(Tensor, self._buffers["centre"]).dtype  # As an attribute, it would take a microsecond to find.

    def stores_weights(self) -> bool:
        """Whether every weight is still a stored tensor, and not computed from others as by pruning or weight norm."""
        needed: list[tuple[nn.Module, str]] = [(table, name) for table in self.tables for name in ("weight", "bias")]
        if self.plan.options.normalize:
            needed.append((self, "projection"))
        return all(name in module._parameters or name in module._buffers for module, name in needed)

    def reset_parameters(self) -> None:
        for table in self.tables:
            table.reset_parameters(START_DEVIATION)
        if self.plan.options.normalize:
            rows, columns = self.projection.shape
            basis = torch.eye(rows) if rows == columns else torch.linalg.qr(torch.randn(columns, rows).float())[0].T
            self.projection.copy_(basis * initial_projection_norm(self.plan.num_labels))
        self.centre.zero_()
        if self.plan.multi_label:
            self.odds.start(math.log(self.plan.num_labels))

    def replace_tables(self, tables: Sequence[Table], projection: Tensor | None = None) -> None:
        """Take smaller forms of the tables, and any new projection that they need. The search stays as it was."""
        with self.state.editing():
            self.routing, self.rows = nn.ModuleList(tables[:-1]), tables[-1]
            if projection is not None:
                self.projection = nn.Parameter(projection, self.projection.requires_grad)
            sizes = [table.sizes for table in tables if isinstance(table, DigitTable)] or None
            self.plan = replace(self.plan, options=replace(self.plan.options, quantized=True, digit_sizes=sizes))
            if sizes:
                self.layout.drop_codes()

    @property
    def live(self) -> Tensor:
        """`[labels]`: false where a label was removed. Its bias is then `NO_LABEL`, which every search passes over."""
        return self.rows.bias.detach().float() > NO_LABEL / 2

    @property
    def typical_length(self) -> float:
        """The median length of the label rows."""
        return float(
            self.rows.read(slice(None, None, self.plan.num_labels // 4096 + 1)).detach().float().norm(dim=1).median()
        )

    @torch.no_grad()
    def set_live(self, live: Tensor) -> None:
        """Remove labels, or bring them back with their old rows and a typical bias."""
        ids = live.to(self.rows.bias.device).nonzero()[:, 0]
        with self.state.editing():
            for table, prefixes in zip(self.tables, self.layout.prefixes(ids)[-len(self.tables) :], strict=True):
                bias = table.bias.float()
                usual = bias.where(bias > NO_LABEL / 2, bias[bias > NO_LABEL / 2].median())
                table.bias.copy_(torch.full_like(bias, NO_LABEL).index_copy_(0, prefixes, usual[prefixes]))

    def queries(self, features: Tensor) -> Tensor:
        """Return the `[n, width]` vectors that the rows are multiplied by."""
        return project(features, self.centre, self.projection, linear) if self.plan.options.normalize else features

    def log_probs(self, features: Tensor) -> Tensor:
        logits = self.rows(self.queries(features))
        ood = self.state.fitted.ood
        if ood is None:
            return logits.log_softmax(1)
        total = logits.logsumexp(1)
        return mix_uniform(logits - total[:, None], total, features, ood)

    def log_odds(self, features: Tensor) -> Tensor:
        """Return a multi-label tree's exact `[n, labels]` log-odds."""
        logits = self.rows(self.queries(features))
        total = logits.logsumexp(1)
        return self.odds(logits - total[:, None], total)

    @property
    def _trains_routing(self) -> bool:
        return self.training and self.plan.routed and self.state.index is not IndexState.ABSENT

    @property
    def _uses_candidates(self) -> bool:
        return self._trains_routing and not trains_densely(self.plan, self.centre.device)

    def losses(self, features: Tensor, targets: Targets, known: Tensor | None) -> Tensor:
        removed = (self.rows.bias.detach()[targets.labels.clamp_min(0)].float() < NO_LABEL / 2) & (targets.weights > 0)
        require(~removed.any(), "labels holds a label that was removed; drop it, or bring it back with add_labels")
        if self._uses_candidates:
            of_candidates = self._candidate_set_losses if self.plan.multi_label else self._candidate_losses
            return of_candidates(self.queries(features), targets)
        count, losses_of = self.plan.num_labels, self._dense_losses
        step = max(16, (4 if features.is_cpu else 32) * BLOCK // count)
        if torch.is_grad_enabled() and not self._trains_routing:
            check_size("The number of scores", len(features) * count, MAX_SCORES, "call place_labels, and train()")
        elif torch.is_grad_enabled() and len(features) > step:  # Each piece's scores are made again, and not kept.
            losses_of = functools.partial(checkpoint, losses_of, use_reentrant=False, preserve_rng_state=False)
        parts = [slice(first, first + step) for first in range(0, len(features) or 1, step)]
        losses = torch.cat([losses_of(features, targets, known, part, self._trains_routing) for part in parts])
        if self.plan.routed and torch.is_grad_enabled() and not self._trains_routing:
            # DDP waits for a gradient of every parameter.
            losses = losses + 0 * sum(parameter.flatten()[0] for parameter in self.routing.parameters())
        return losses

    def _dense_losses(
        self, features: Tensor, targets: Targets, known: Tensor | None, part: slice, routed: bool
    ) -> Tensor:
        """Return the losses of a `part` of the examples over every label, and if `routed` over every prefix too."""
        own = targets._replace(labels=targets.labels[part], weights=targets.weights[part])
        if not (routed or self.plan.multi_label):
            log_probs = self.rows(self.queries(features[part])).log_softmax(1) if known is None else known[part]
            return objective.exact_losses(log_probs, self.layout, own)
        queries = self.queries(features[part])
        logits, routing = self.rows(queries), [table(queries) for table in self.tables[:-1] if routed]
        if not self.plan.multi_label:
            prefixes = self.layout.prefixes(own.labels)
            return objective.level_losses(routing, logits.log_softmax(1), slice(None), prefixes, own)
        ids, padding = own.labels.clamp_min(0), own.labels < 0
        right = logits.gather(1, ids).masked_fill(padding, NO_LABEL)
        last = objective.set_losses(self.odds, right, own.weights, (logits.scatter_add(1, ids, ~padding * NO_LABEL), 1))
        if not routed:
            return F.pad(last[:, None], (len(self.plan.radices) - 1, 0))
        return torch.stack([*self._routing_set_losses(queries, routing, ids, own.weights), last], dim=1)

    def _candidate_losses(self, queries: Tensor, targets: Targets) -> Tensor:
        digits = self.layout.digits(targets.labels)
        found = candidates(self.placement, self.tables[:-1], queries, objective.TRAINING_BEAM, include=digits)
        log_probs = objective.candidate_log_probs(self.rows, queries, found, self.plan.sampled_negatives)
        return objective.level_losses(found.routing, log_probs, found.labels, digits.unbind(1), targets)

    def _candidate_set_losses(self, queries: Tensor, targets: Targets) -> Tensor:
        labels, weights, negatives = targets.labels.clamp_min(-1), targets.weights, self.plan.sampled_negatives
        found, ids = candidates(self.placement, self.tables[:-1], queries, objective.TRAINING_BEAM), labels.clamp_min(0)
        rivals = objective.hard_negatives(found.labels, labels, self.layout.digits(ids)[..., -1], self.plan.radices[0])
        logits, others = objective.candidate_logits(self.rows, queries, torch.cat([rivals, labels], 1), negatives)
        hard, own = logits.split([rivals.shape[1], labels.shape[1]], 1)
        last = objective.set_losses(self.odds, own, weights, (hard, 1), (others, negatives.stop / len(negatives)))
        return torch.stack([*self._routing_set_losses(queries, found.routing, ids, weights), last], dim=1)

    def _routing_set_losses(self, queries: Tensor, routing: list[Tensor], ids: Tensor, weights: Tensor) -> list[Tensor]:
        """Return each routing level's `[n]` losses for `[n, most]` labels, given the logits that it scored."""
        losses: list[Tensor] = []
        for table, scored, prefixes in zip(self.tables, routing, self.layout.prefixes(ids.flatten()), strict=False):
            if losses and self._uses_candidates:  # Below the first level, the beam may lack the right prefixes.
                missed = scored.logsumexp(1, keepdim=True) - table.score(queries, prefixes.view_as(ids))
            else:
                missed = -scored.log_softmax(1).gather(1, prefixes.view_as(ids))
            losses.append(objective.ROUTING_WEIGHT * (weights * F.softplus(missed)).sum(1))
        return losses

    def place(self, features: Tensor, labels: Tensor, counts: Tensor | None, restart: bool) -> None:
        rows, plan = self.rows, self.plan
        restart = restart and plan.options.normalize
        if restart:
            self._start_rows(features, labels, counts)
        elif not plan.options.normalize:
            self.centre.copy_(mean_feature(features))
        if plan.options.placement == "learned":
            vectors = rows.weight if restart else rows.weight - rows.weight.mean(0)
            self.placement.place(cluster_codes(vectors, self.layout.code))
        if plan.routed:
            prefixes = self.layout.prefixes(torch.arange(plan.num_labels, device=rows.weight.device))
            init_routing(self.tables[:-1], rows, prefixes, unit=restart)
            if not restart:
                self._fit_routing(features)
        self.state.declare(IndexState.FRESH, is_trained=not restart)
        self.state.record_fitted(Fitted() if restart else self.state.current.after_head_change())

    def _start_rows(self, features: Tensor, labels: Tensor, counts: Tensor | None) -> None:
        rows = self.rows.weight
        self.centre.copy_(mean_feature(features))
        projection = discriminant(features, labels, self.centre.float(), self.plan.width)
        self.projection.copy_(
            projection * initial_projection_norm(self.plan.num_labels) * self.plan.width**0.5 / projection.norm()
        )
        sums = class_sums(
            features, labels, lambda x: self.queries(x.to(rows.dtype)), len(rows), rows.shape[1], rows.device
        )
        rows.copy_(F.normalize(sums, out=sums).mul_(initial_row_norm(len(rows))))
        biases = prior(labels.bincount(minlength=len(rows)) if counts is None else counts).to(rows.device)
        self.rows.bias.copy_(biases.masked_fill(~self.live, NO_LABEL))
        if self.plan.multi_label:
            sample = features[:: -(-len(features) // ODDS_SAMPLE)].to(rows)
            self.odds.start(exact_topk(self.rows, len(rows), self.queries(sample), 1)[2].median())

    def _fit_routing(self, features: Tensor) -> None:
        """Distil the routing levels from the label rows' own predictions for `[n, hidden]` features."""
        sample = features[:: -(-len(features) * self.plan.num_labels // TEACHER_SCORES)].to(self.rows.weight)
        log_probs, labels = self.topk(sample, TEACHER_LABELS, exact=True)
        queries = self.queries(sample)
        for table, prefixes in zip(self.tables[:-1], self.layout.prefixes(labels.flatten()), strict=False):
            distil_routing(table, queries, prefixes.view_as(labels), log_probs)
