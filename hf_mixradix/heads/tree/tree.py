"""The `tree` kind. A label's score is its own row's logit, as in a flat softmax; the levels above only route."""

import weakref
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...codes.clustering import cluster_codes
from ...kernels.bounds import Weights
from ...kernels.reference import BLOCK, SCALE, exact_topk, joined, project
from ...kernels.replay import is_transformed
from ..initialise import class_sums, discriminant, mean_feature, prior, projection_size, row_length
from ..layout import TableLayout
from ..limits import MAX_SCORES, check_size
from ..options import HeadPlan
from ..scorer import IndexState, Scorer, Searched, SearchState, Targets, TopK
from .index import Index, candidates
from .objective import TRAINING_BEAM, candidate_log_probs, candidate_losses, exact_losses
from .policy import Method, choose, fixed_beam
from .routing import distil_routing, start_routing
from .table import UPDATED_ROWS, Int8Table, Table

START_DEVIATION = 0.02 / SCALE
TEACHER_LABELS = 64
TEACHER_SCORES = 2**32
"""Scores computed to distil the routing, at most."""


class Tree(Scorer):
    """Turns features into *queries*, which the table of label rows and the routing tables all read."""

    centre: Tensor

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        if plan.options.normalize:
            self.projection = nn.Parameter(torch.empty(plan.width, plan.hidden_size))
        self.register_buffer("centre", torch.empty(plan.hidden_size))
        table = Int8Table if plan.options.quantized else Table
        self.routing = nn.ModuleList(table(count, plan.width) for count in plan.counts[:-1] if plan.routed)
        self.rows = table(plan.num_labels, plan.width, plan.options.bias)
        self.index = Index(self.search, self.layout, self, *self.tables)
        _trees[id(self)], self._handle = self, id(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _trees[id(self)], self._handle = self, id(self)

    @property
    def tables(self) -> list[Table]:
        return cast(list[Table], [*self.routing, self.rows])

    @property
    def placement(self) -> TableLayout:
        """The layout of a tree that is routed, or whose placement is learnt."""
        return cast(TableLayout, self.layout)

    @property
    def dtype(self) -> torch.dtype:
        return self.centre.dtype

    @property
    def is_trained(self) -> bool:
        if (index := self.review().index) != IndexState.ABSENT:
            return index != IndexState.STARTED
        lowest, highest = self.rows.weight.detach().aminmax()
        return bool(self.rows.bias.any() or max(highest, -lowest) > 8 * START_DEVIATION)

    def review(self) -> SearchState:
        return self.index.review()

    def declare(self, index: IndexState, settled_beam: int = 0, scans: bool = False, digest: int = 0) -> None:
        super().declare(index, settled_beam, scans, digest)
        self.index.accept_weights()

    def reset_parameters(self) -> None:
        for table in self.tables:
            table.reset_parameters(START_DEVIATION)
        if self.plan.options.normalize:
            rows, columns = self.projection.shape
            basis = torch.eye(rows) if rows == columns else torch.linalg.qr(torch.randn(columns, rows).float())[0].T
            self.projection.copy_(basis * projection_size(self.plan.num_labels))
        self.centre.zero_()

    def quantize(self) -> None:
        self.review()
        self.routing = nn.ModuleList(map(Int8Table.of, self.tables[:-1]))
        self.rows = Int8Table.of(self.rows)
        self.plan = replace(self.plan, options=replace(self.plan.options, quantized=True))
        self.index = Index(self.search, self.layout, self, *self.tables)
        self.declare(self.search.index, self.search.settled_beam, self.search.scans)

    def queries(self, features: Tensor) -> Tensor:
        """Return the `[n, width]` vectors that the rows are multiplied by."""
        return project(features, self.centre, self.projection) if self.plan.options.normalize else features

    def log_probs(self, features: Tensor) -> Tensor:
        return self.rows(self.queries(features)).log_softmax(1)

    @property
    def _uses_candidates(self) -> bool:
        return self.training and self.plan.routed and self.search.index != IndexState.ABSENT

    def loss_size(self, examples: int) -> int:
        if self._uses_candidates and self.rows.sparse:
            return examples * UPDATED_ROWS * self.plan.width
        return self.plan.num_labels * max(examples, self.plan.width)

    def loss_mode(self) -> Hashable:
        return self._uses_candidates, self.rows.sparse

    def losses(self, features: Tensor, targets: Targets, known: Tensor | None) -> Tensor:
        if self._uses_candidates:
            queries, digits = self.queries(features), self.layout.digits(targets.labels)
            found = candidates(self.placement, self.tables[:-1], queries, TRAINING_BEAM, include=digits)
            log_probs = candidate_log_probs(self.rows, queries, found, self.plan.sampled_negatives)
            return candidate_losses(log_probs, found, digits, targets)
        count = self.plan.num_labels
        if torch.is_grad_enabled():
            check_size("The number of scores", len(features) * count, MAX_SCORES, "call place_labels, and train()")
        step = max(16, 4 * BLOCK // count)
        blocks = map(self.log_probs, features.split(step)) if known is None else known.split(step)
        pieces = zip(blocks, targets.labels.split(step), targets.weights.split(step), strict=True)
        losses = torch.cat(
            [
                exact_losses(block, self.layout, targets._replace(labels=own, weights=each))
                for block, own, each in pieces
            ]
        )
        if self.plan.routed and torch.is_grad_enabled():
            # DDP waits for a gradient of every parameter.
            losses = losses + 0 * sum(parameter.flatten()[0] for parameter in self.routing.parameters())
        return losses

    def method(self, k: int, scan: bool = False, exporting: bool = False) -> Method:
        """Return how the top `k` would be found now. With `scan`, no group is passed over unless a beam was set."""
        eager = not torch.compiler.is_compiling()
        if not self.plan.routed or (eager and is_transformed()):
            return Method.EXACT
        state = self.review() if eager else self.search
        if not self.index.sees_weights:
            return Method.EXACT
        method = choose(self.plan, state, self.centre, k, exporting)
        return Method.SCAN if scan and method is Method.WIDEN else method

    @property
    def screens(self) -> bool:
        return self.method(1) is Method.SCAN

    def topk(self, features: Tensor, k: int, exact: bool = False, scan: bool = False) -> TopK:
        exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        method = Method.EXACT if exact else self.method(k, scan, exporting)
        if method is Method.EXACT:
            return self._exact_topk(features, k)
        if torch.compiler.is_compiling() and not exporting:
            return Searched(*_outside_the_graph(features.detach(), self._handle, k, scan))
        if method is Method.BEAM:
            return self.beam_topk(features, k, fixed_beam(self.search, k))
        return self._kernel_topk(features, k, scan=method is Method.SCAN)

    @torch.no_grad()
    def _exact_topk(self, features: Tensor, k: int) -> TopK:
        count = self.plan.num_labels
        best = self.replays(
            ("exact", k),
            lambda x: exact_topk(self.rows, count, self.queries(x), k),
            features,
            size=features.shape[0] * count,
        )
        return TopK(*best)

    @torch.no_grad()
    def beam_topk(self, features: Tensor, k: int, beam: int) -> TopK:
        def best(part: Tensor) -> tuple[Tensor, Tensor]:
            queries = self.queries(part)
            found = candidates(self.placement, self.tables[:-1], queries, beam)
            scores, columns = candidate_log_probs(self.rows, queries, found, self.plan.sampled_negatives).topk(k)
            return scores, found.labels.gather(1, columns).long()

        each = max(beam * self.plan.width, self.plan.counts[0])
        step = max(1, (BLOCK if features.is_cpu else 64 * BLOCK) // each)
        if torch.compiler.is_compiling() or len(features) <= step:
            return Searched(*self.replays(("beam", k, beam), best, features, size=features.shape[0] * each))
        return Searched(*joined(map(best, features.split(step))))

    def _kernel_topk(self, features: Tensor, k: int, scan: bool) -> TopK:
        """Search with the compiled kernel, and score every label for the examples that it leaves."""
        result = self.index.kernel(self._build_kernel).search(features, k, scan)
        if result.saw_edit:  # Through memory that the weights share with something else, such as a NumPy array.
            self.index.suspect_weights()
            self.review()
            result = self.index.kernel(self._build_kernel).search(features, k, scan)
        if (left := result.unfinished) is not None:
            result.log_probs[left], result.labels[left] = self.topk(features[left], k, exact=True)
        return Searched(result.log_probs, result.labels)

    @torch.no_grad()
    def _build_kernel(self) -> Any:
        normalised, rows = self.plan.options.normalize, self.rows
        projection = self.projection if normalised else self.centre.new_empty(0, self.plan.width)
        weights = Weights(self.centre, projection, rows.weight, rows.scales, rows.bias)
        # Numba and Triton each take a while to import.
        if not self.centre.is_cpu:
            from ...kernels.gpu_search import GroupSearch

            return GroupSearch(rows, self.placement.even_groups() if self.method(1) is Method.WIDEN else None, weights)
        from ...kernels.cpu_search import Prefilter

        typical = self.centre.new_zeros(self.plan.width) if normalised else self.centre  # Normalising also centres.
        return Prefilter(rows, self.placement.even_groups(), typical.float(), weights)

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
            start_routing(self.tables[:-1], rows, prefixes, unit=restart)
            if not restart:
                self._fit_routing(features)
        self.declare(IndexState.STARTED if restart else IndexState.FRESH)

    def _start_rows(self, features: Tensor, labels: Tensor, counts: Tensor | None) -> None:
        rows = self.rows.weight
        self.centre.copy_(mean_feature(features))
        projection = discriminant(features, labels, self.centre.float(), self.plan.width)
        self.projection.copy_(
            projection * projection_size(self.plan.num_labels) * self.plan.width**0.5 / projection.norm()
        )
        sums = class_sums(
            features, labels, lambda x: self.queries(x.to(rows.dtype)), len(rows), rows.shape[1], rows.device
        )
        rows.copy_(F.normalize(sums, out=sums).mul_(row_length(len(rows))))
        self.rows.bias.copy_(prior(labels.bincount(minlength=len(rows)) if counts is None else counts))

    def _fit_routing(self, features: Tensor) -> None:
        """Distil the routing levels from the label rows' own predictions for `[n, hidden]` features."""
        sample = features[:: -(-len(features) * self.plan.num_labels // TEACHER_SCORES)].to(self.rows.weight)
        log_probs, labels = self.topk(sample, TEACHER_LABELS, exact=True)
        queries = self.queries(sample)
        for table, prefixes in zip(self.tables[:-1], self.layout.prefixes(labels.flatten()), strict=False):
            distil_routing(table, queries, prefixes.view_as(labels), log_probs)


_trees: weakref.WeakValueDictionary[int, Tree] = weakref.WeakValueDictionary()


@torch.library.custom_op("hf_mixradix::topk", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _outside_the_graph(features: Tensor, tree: int, k: int, scan: bool) -> tuple[Tensor, Tensor]:
    """The search as one step of a compiled graph, so that each call still looks for changes to the weights."""
    log_probs, labels = _trees[tree].topk(features, k, scan=scan)
    return log_probs, labels


@_outside_the_graph.register_fake
def _(features: Tensor, tree: int, k: int, scan: bool) -> tuple[Tensor, Tensor]:
    shape = features.shape[0], k
    return features.new_empty(shape, dtype=torch.float32), features.new_empty(shape, dtype=torch.long)
