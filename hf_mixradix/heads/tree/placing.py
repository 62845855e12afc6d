"""Placing a tree's labels: clustering their rows into groups, and fitting the routing that leads to each group."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...codes.clustering import cluster_codes
from ...kernels.reference import NO_LABEL, exact_topk
from ..fitted import Fitted
from ..initialise import class_sums, discriminant, initial_projection_norm, initial_row_norm, mean_feature, prior
from ..state import IndexState
from .routing import distil_routing, init_routing
from .weights import TreeWeights

# Chosen by hand.
ODDS_SAMPLE = 256
"""The most examples from which a multi-label tree's odds are initialised."""
TEACHER_LABELS = 64
"""The routing is distilled from this many of each example's likeliest labels."""
TEACHER_SCORES = 2**32
"""The most logits that are computed to find those."""


def place(tree: TreeWeights, features: Tensor, labels: Tensor, counts: Tensor | None, restart: bool) -> None:
    """As `Scorer.place`. A trained tree keeps its scores, and so does one whose rows are a plain linear layer's."""
    plan = tree.plan
    rows = tree.rows
    if not plan.options.normalize:
        restart = False
        tree.centre.copy_(mean_feature(features))
    if restart:
        _init_from_features(tree, features, labels, counts)
    if plan.options.placement == "learned":
        vectors = rows.weight if restart else rows.weight - rows.weight.mean(0)
        tree.placement.place(cluster_codes(vectors, tree.layout.code))
    if plan.routed:
        all_labels = torch.arange(plan.num_labels, device=rows.weight.device)
        init_routing(tree.tables[:-1], rows, tree.layout.prefixes(all_labels), unit=restart)
        if not restart:
            _fit_routing(tree, features)
    tree.state.declare(IndexState.FRESH, is_trained=not restart)
    tree.state.record_fitted(Fitted() if restart else tree.state.current.after_head_change())


def _init_from_features(tree: TreeWeights, features: Tensor, labels: Tensor, counts: Tensor | None) -> None:
    """Make the tree a nearest-class-mean classifier, after linear discriminant analysis and with a class prior."""
    num_labels = tree.plan.num_labels
    width = tree.plan.width
    weight = tree.rows.weight

    tree.centre.copy_(mean_feature(features))
    projection = discriminant(features, labels, tree.centre.float(), width)
    tree.projection.copy_(projection * initial_projection_norm(num_labels) * width**0.5 / projection.norm())

    def queries(chunk: Tensor) -> Tensor:
        return tree.queries(chunk.to(weight.dtype))

    sums = class_sums(features, labels, queries, num_labels, width, weight.device)
    directions = F.normalize(sums, out=sums)  # In place, since it is as large as the table.
    weight.copy_(directions.mul_(initial_row_norm(num_labels)))

    if counts is None:
        counts = labels.bincount(minlength=num_labels)
    biases = prior(counts).to(weight.device)
    tree.rows.bias.copy_(biases.masked_fill(~tree.live, NO_LABEL))

    if tree.plan.multi_label:
        stride = math.ceil(len(features) / ODDS_SAMPLE)
        sample = features[::stride].to(weight)
        _, _, normalisers = exact_topk(tree.rows, num_labels, tree.queries(sample), 1)
        tree.odds.start(normalisers.median())


def _fit_routing(tree: TreeWeights, features: Tensor) -> None:
    """Distil the routing levels from the label rows' own predictions for `[n, hidden]` features."""
    stride = math.ceil(len(features) * tree.plan.num_labels / TEACHER_SCORES)
    sample = features[::stride].to(tree.rows.weight)
    log_probs, labels = tree.topk(sample, TEACHER_LABELS, exact=True)
    queries = tree.queries(sample)
    for table, prefixes in zip(tree.tables[:-1], tree.layout.prefixes(labels.flatten()), strict=False):
        distil_routing(table, queries, prefixes.view_as(labels), log_probs)
