"""Scoring examples as a tree did before it learnt them, from their top logits of that time."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.reference import BLOCK, NO_LABEL
from .tree import Best, Tree

MIN_LOGIT = -1e4
"""A removed label's logit is raised to this, which half precision can hold."""


class EarlierLogits(NamedTuple):
    """The top logits that `n` examples had."""

    is_learnt: Tensor
    """`[n]`: the examples that have any. The others' entries mean nothing."""
    labels: Tensor
    logits: Tensor
    """Both are `[n, k]`, best first. The unit is the median row norm, so they follow a later temperature."""

    @classmethod
    def of(cls, tree: Tree, features: Tensor, k: int) -> "EarlierLogits":
        """Note what a tree says now of `[n, hidden]` features. With fewer than `k` labels, the last is repeated."""
        count = min(k, tree.plan.num_labels)
        best = tree.best(features.to(tree.centre), count, exact=True)
        logits = (best.log_probs + best.normalisers[:, None]).cpu() / tree.median_row_norm
        columns = torch.arange(k).clamp_max(count - 1)
        is_learnt = torch.ones(len(features), dtype=torch.bool)
        return cls(is_learnt, best.labels.cpu()[:, columns], logits[:, columns].clamp_min(MIN_LOGIT))

    def select(self, examples: Tensor | slice) -> "EarlierLogits":
        return EarlierLogits(*(values[examples] for values in self))

    def best(self, tree: Tree, features: Tensor, k: int) -> Best:
        """Return the earlier best labels of the learnt examples alone, given all `[n, hidden]` present features.

        Every other label has its present logit, capped at the lowest that was noted.
        """
        learnt = self.select(self.is_learnt)
        features = features[self.is_learnt.to(features.device)].to(tree.centre)
        noted_logits = learnt.logits.to(features.device) * tree.median_row_norm
        noted_labels = learnt.labels.to(features.device)
        block_size = max(1, BLOCK // tree.plan.num_labels)
        parts = []
        for start in range(0, len(features), block_size):
            block = slice(start, start + block_size)
            logits = tree.rows(tree.queries(features[block])).float().minimum(noted_logits[block, -1:])
            logits = logits.scatter(1, noted_labels[block], noted_logits[block]).masked_fill(~tree.live, NO_LABEL)
            parts.append((*logits.log_softmax(1).topk(k), logits.logsumexp(1)))
        log_probs, labels, normalisers = map(torch.cat, zip(*parts, strict=True))
        return Best(log_probs, labels, normalisers, exact=True)
