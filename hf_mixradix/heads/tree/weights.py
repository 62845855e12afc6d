"""A tree's weights, and the exact scores that they give. `Tree` adds the search, the loss and the placement."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from ...kernels.devices import has_triton
from ...kernels.ood import mix_uniform
from ...kernels.products import linear
from ...kernels.reference import NO_LABEL, SCALE, TINY, project
from ..initialise import initial_projection_norm
from ..layout import TableLayout
from ..options import MAX_DENSE_LABELS, HeadPlan
from ..scorer import Scorer
from ..state import IndexState
from .digit_table import DigitTable
from .negatives import NegativeSampler, Sample
from .odds import Odds
from .table import Int8Table, Table
from .vocabulary_table import VocabularyTable

# Chosen by hand.
INIT_STD = 0.02 / SCALE
"""Of the tables' weights, until placement initialises them from features."""
VOCABULARY_STD = 0.02
"""Of a vocabulary of digits, as of most stock models' token rows."""
NORM_SAMPLE = 4096
"""The rows from which their typical norm is estimated."""
DENSE_WEIGHTS = 2**27
"""Up to this many label weights, a GPU should score them all faster than it can launch a beam search. Unmeasured."""


def trains_densely(plan: HeadPlan, device: torch.device) -> bool:
    """Whether a placed tree's loss scores every label. The batch has no say, so that micro-batches add up to it."""
    return device.type != "cpu" and not has_triton(device) and plan.num_labels * plan.width <= DENSE_WEIGHTS


def _new_table(plan: HeadPlan, level: int) -> Table:
    options = plan.options
    num_rows = plan.table_rows[level]
    if options.vocabulary_sizes:
        return VocabularyTable(num_rows, plan.width, options.vocabulary_sizes)
    if options.digit_sizes:
        return DigitTable(num_rows, plan.width, options.digit_sizes[level])
    is_routing = level + 1 < len(plan.table_rows)
    table_class = Int8Table if options.quantized else Table
    return table_class(num_rows, plan.width, bias=options.bias or is_routing)


class TreeWeights(Scorer):
    """Turns features into *queries*, which the table of label rows and the routing tables all read.

    Attributes:
        centre: `[hidden]`: the mean of the features.
        projection: `[width, hidden]`, only with `normalize`.
        routing: A table for each level above the labels; none unless the plan is `routed`.
        rows: The table with a row and a bias for each label.
        odds: Only in a multi-label tree.
    """

    centre: Tensor

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        if plan.options.normalize:
            self.projection = nn.Parameter(torch.empty(plan.width, plan.hidden_size))
        self.register_buffer("centre", torch.empty(plan.hidden_size))
        tables = [_new_table(plan, level) for level in range(len(plan.table_rows))]
        self.routing = nn.ModuleList(tables[:-1])
        self.rows = tables[-1]
        self.sampler: NegativeSampler | None = None
        if plan.multi_label:
            self.odds = Odds(plain=not plan.options.normalize)
        if plan.options.digit_sizes:
            self.layout.drop_codes()

    @property
    def tables(self) -> list[Table]:
        """The routing tables from the top down, and last the label rows."""
        return cast(list[Table], [*self.routing, self.rows])

    @property
    def placement(self) -> TableLayout:
        """The layout of a tree that is routed, or whose placement is learnt."""
        return cast(TableLayout, self.layout)

    @property
    def dtype(self) -> torch.dtype:
        return cast(Tensor, self._buffers["centre"]).dtype  # As an attribute, it would take a microsecond to find.

    @property
    def trains_routing(self) -> bool:
        """Whether the loss has a term for each routing level."""
        is_placed = self.state.index is not IndexState.ABSENT
        return self.training and self.plan.routed and is_placed and self.plan.options.hard_negatives

    @property
    def uses_sampled_softmax(self) -> bool:
        """Whether the loss scores only the shared negatives, and any hard ones."""
        if not self.plan.options.hard_negatives:
            return self.training and self.plan.num_labels > MAX_DENSE_LABELS
        return self.trains_routing and not trains_densely(self.plan, self.centre.device)

    @property
    def loss_scores_every_label(self) -> bool:
        return not self.uses_sampled_softmax

    def sample_by(self, frequencies: Tensor) -> None:
        """Choose the loss's shared negatives by the labels' positive `[labels]` frequencies, which are not saved."""
        if self.plan.num_labels > MAX_DENSE_LABELS:
            self.sampler = NegativeSampler(frequencies.to(self.centre.device), self.plan.num_shared_negatives)

    def shared_negatives(self, anew: bool) -> tuple[Sample | None, Sample]:
        """As `NegativeSampler.shared`. Until `sample_by` is called, a new sample goes by the biases."""
        if self.sampler is None and not anew:
            return None, Sample.evenly_spaced(self.plan.sampled_negatives)
        if self.sampler is None:
            self.sample_by(self.rows.bias.detach().float().softmax(0).clamp_min(TINY))
        return cast(NegativeSampler, self.sampler).shared(self.centre.device, anew)

    def stores_weights(self) -> bool:
        """Whether every weight is still a stored tensor, and not computed from others as by pruning or weight norm."""
        if self.plan.options.vocabulary:
            return False
        needed: list[tuple[nn.Module, str]] = [(table, name) for table in self.tables for name in ("weight", "bias")]
        if self.plan.options.normalize:
            needed.append((self, "projection"))
        return all(name in module._parameters or name in module._buffers for module, name in needed)

    def reset_parameters(self) -> None:
        for table in self.tables:
            table.reset_parameters(VOCABULARY_STD if self.plan.options.vocabulary else INIT_STD)
        if self.plan.options.normalize:
            basis = _orthonormal_rows(*self.projection.shape)
            self.projection.copy_(basis * initial_projection_norm(self.plan.num_labels))
        self.centre.zero_()
        if self.plan.multi_label:
            self.odds.start(math.log(self.plan.num_labels))

    def replace_tables(self, tables: Sequence[Table], projection: Tensor | None = None) -> None:
        """Take quantised forms of the tables, and any new projection that they need. The search settings stay."""
        with self.state.editing():
            self.routing = nn.ModuleList(tables[:-1])
            self.rows = tables[-1]
            if projection is not None:
                self.projection = nn.Parameter(projection, self.projection.requires_grad)
            digit_sizes = [table.sizes for table in tables if isinstance(table, DigitTable)]
            options = replace(self.plan.options, quantized=True, digit_sizes=digit_sizes if digit_sizes else None)
            self.plan = replace(self.plan, options=options)
            if digit_sizes:
                self.layout.drop_codes()

    @property
    def live(self) -> Tensor:
        """`[labels]`: false where a label was removed. Its bias is then `NO_LABEL`, which every search skips."""
        return self.rows.bias.detach().float() > NO_LABEL / 2

    @torch.no_grad()
    def set_live(self, live: Tensor) -> None:
        """Remove labels, or bring them back with their old rows and the median bias, by a `[labels]` mask."""
        live_labels = live.to(self.rows.bias.device).nonzero()[:, 0]
        with self.state.editing():
            # A tree without routing has a table for the last level only.
            level_prefixes = self.layout.prefixes(live_labels)[-len(self.tables) :]
            for table, live_rows in zip(self.tables, level_prefixes, strict=True):
                bias = table.bias.float()
                was_live = bias > NO_LABEL / 2
                restored = bias.where(was_live, bias[was_live].median())
                new_bias = torch.full_like(bias, NO_LABEL).index_copy_(0, live_rows, restored[live_rows])
                table.bias.copy_(new_bias)

    @property
    def median_row_norm(self) -> float:
        """The median norm of the label rows."""
        stride = self.plan.num_labels // NORM_SAMPLE + 1
        sample = self.rows.read(slice(None, None, stride)).detach().float()
        return float(sample.norm(dim=1).median())

    def queries(self, features: Tensor) -> Tensor:
        """Return the `[n, width]` vectors that the rows are multiplied by."""
        if not self.plan.options.normalize:
            return features
        return project(features, self.centre, self.projection, linear)

    def log_probs(self, features: Tensor) -> Tensor:
        logits = self.rows(self.queries(features))
        ood = self.state.fitted.ood
        if ood is None:
            return logits.log_softmax(1)
        normalisers = logits.logsumexp(1)
        return mix_uniform(logits - normalisers[:, None], normalisers, features, ood)

    def log_odds(self, features: Tensor) -> Tensor:
        """Return a multi-label tree's exact `[n, labels]` log-odds."""
        logits = self.rows(self.queries(features))
        normalisers = logits.logsumexp(1)
        return self.odds(logits - normalisers[:, None], normalisers)


def _orthonormal_rows(num_rows: int, num_columns: int) -> Tensor:
    """Return the identity if the shape is square, and otherwise a random matrix with orthonormal rows."""
    if num_rows == num_columns:
        return torch.eye(num_rows)
    columns, _ = torch.linalg.qr(torch.randn(num_columns, num_rows).float())
    return columns.T
