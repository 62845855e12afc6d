"""Every metric of a classifier, computed from each example's top-k labels instead of a score for every label."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..heads.head import MixedRadixClassificationHead
from ..heads.label_sets import joined_labels
from ..heads.scorer import TopK

NO_LABEL = -1
"""Fills the places of a ranking that hold no label."""
POSITIVE_THRESHOLD = 0.5
"""A multi-label model chooses the labels whose probability is above this."""
METRIC_K = 5
"""The k of top-k accuracy, precision at k and the like."""
REPORTED_PRECISIONS = (0.8, 0.9, 0.95, 0.99)
AXIS_ACCURACY = re.compile(r"axis_\d+_accuracy$")
"""Ends the name of an axis's accuracy."""
PROPENSITY_A = 0.55
PROPENSITY_B = 1.5
"""The usual constants of Jain, Prabhu and Varma (2016)."""

# Chosen by hand.
USUAL_SET = 10
"""The labels that a multi-label model ranks at first."""
LARGEST_SET = 100
"""An example's chosen labels are looked for among at most this many of its best."""
CALIBRATION_BINS = 15
BLOCK_SIZE = 2048
"""The examples that the head ranks in one call."""


def decision_top_k(multi_label: bool) -> int:
    """Return how many of an example's best labels a decision looks at."""
    return USUAL_SET if multi_label else METRIC_K


class Threshold(Protocol):
    """The score from which a calibration promises a precision."""

    @property
    def precision(self) -> float: ...

    @property
    def threshold(self) -> float: ...


class PromiseCheck(NamedTuple):
    """How a promised precision fared on some examples."""

    promised: float
    coverage: float
    """The share of the examples that got a decision."""
    precision: float
    """The share of those decisions with no wrong label."""


class LabelTallies(NamedTuple):
    """Counts for each of the `m` labels that are right or chosen for some example. All are `[m]`."""

    ids: Tensor
    support: Tensor
    """The examples for which the label is right."""
    chosen: Tensor
    true_positives: Tensor

    @property
    def f1(self) -> Tensor:
        return 2 * self.true_positives.double() / (self.support + self.chosen)


@dataclass(frozen=True, eq=False)
class Rankings:
    """The best labels of `n` examples beside their right ones, on the CPU.

    An example with no right label is left out of the accuracies and of the metrics at k. In F1, `exact_match`,
    calibration and decisions, any label that it gets is wrong.
    """

    top: Tensor
    """`[n, k]` ids, best first, and -1 where there is none."""
    scores: Tensor
    """`[n, k]` float64 probabilities, and 0 where there is no label."""
    labels: Tensor
    """`[n, most]` right ids, padded with -100. An id from `num_labels` up is one that the model lacks: an error."""
    num_labels: int
    multi_label: bool = False
    label_counts: Tensor | None = None
    """A multi-label head's `label_counts`, for propensity-scored precision."""
    axis_hits: Tensor | None = None
    """`[n, axes]`: which digits of the top label are right. None unless the head `has_meaningful_axes`."""

    @classmethod
    def concatenate(cls, parts: Sequence["Rankings"]) -> "Rankings":
        """Join one head's rankings of several blocks of examples, whose widths may differ."""
        width = max(part.top.shape[1] for part in parts)
        axis_hits = [part.axis_hits for part in parts if part.axis_hits is not None]
        return replace(
            parts[0],
            top=torch.cat([_padded(part.top, width, NO_LABEL) for part in parts]),
            scores=torch.cat([_padded(part.scores, width, 0) for part in parts]),
            labels=joined_labels([part.labels for part in parts]),
            axis_hits=torch.cat(axis_hits) if axis_hits else None,
        )

    def select(self, kept: Tensor) -> "Rankings":
        """Return the rankings of the examples at which an `[n]` mask is true."""
        axis_hits = None if self.axis_hits is None else self.axis_hits[kept]
        return replace(
            self, top=self.top[kept], scores=self.scores[kept], labels=self.labels[kept], axis_hits=axis_hits
        )

    def __len__(self) -> int:
        return len(self.top)

    @cached_property
    def hits(self) -> Tensor:
        """`[n, k]`: which ranked labels are right."""
        hits = torch.zeros_like(self.top, dtype=torch.bool)
        for column in self.labels.T:  # One at a time, since `[n, k, most]` can be large.
            hits |= self.top == column[:, None]
        return hits

    @cached_property
    def chosen(self) -> Tensor:
        """`[n, k]`: the model's answer, which is the top label, or for a multi-label model every likely one."""
        if self.multi_label:
            return self.scores > POSITIVE_THRESHOLD
        is_first = torch.arange(self.top.shape[1]) == 0
        return is_first & (self.top != NO_LABEL)

    @cached_property
    def is_labelled(self) -> Tensor:
        """`[n]`: which examples have a right label."""
        return (self.labels >= 0).any(1)

    @property
    def has_unseen_label(self) -> Tensor:
        """`[n]`: which examples have a right label that the model lacks."""
        return (self.labels >= self.num_labels).any(1)

    @property
    def accuracy(self) -> float:
        """The share of the labelled examples whose top label is right; 0 if there is none."""
        return mean_or_zero(self.hits[self.is_labelled, 0])

    @property
    def exact_match(self) -> float:
        """The share of the examples whose chosen labels are exactly their right ones; 0 if there is none."""
        none_wrong = ~(self.chosen & ~self.hits).any(1)
        none_missed = (self.chosen & self.hits).sum(1) == (self.labels >= 0).sum(1)
        return mean_or_zero(none_wrong & none_missed)

    @property
    def top_scores(self) -> Tensor:
        """`[n]`: the top label's probability, which is the highest threshold at which an example gets a decision."""
        return self.scores[:, 0]

    @cached_property
    def wrong_scores(self) -> Tensor:
        """`[n]`: the highest threshold at which an example's decision has a wrong label; -1 if it never has."""
        decidable = decision_top_k(multi_label=True) if self.multi_label else 1
        is_wrong = ~self.hits & (self.top != NO_LABEL)
        return self.scores.where(is_wrong, -1)[:, :decidable].amax(1)

    @property
    def calibration_error(self) -> float:
        """The expected calibration error of the top label, over bins of equally many examples."""
        gaps = self.top_scores - self.hits[:, 0].double()
        bins = gaps[self.top_scores.argsort()].tensor_split(CALIBRATION_BINS)
        total = sum(abs(float(in_bin.sum())) for in_bin in bins)
        return round(total / max(1, len(self)), 4)

    @cached_property
    def by_label(self) -> LabelTallies:
        groups = [self.labels[self.labels >= 0], self.top[self.chosen], self.top[self.chosen & self.hits]]
        ids, places = torch.cat(groups).unique(return_inverse=True)
        places_by_group = places.split([len(group) for group in groups])
        return LabelTallies(ids, *(group.bincount(minlength=len(ids)) for group in places_by_group))

    def decided(self, thresholds: Tensor | Sequence[float]) -> tuple[Tensor, Tensor]:
        """Return the coverage and the precision at each threshold.

        Coverage is the share of the examples that get a decision. Precision is the share of those decisions with no
        wrong label, and NaN if there is none.
        """
        thresholds = torch.as_tensor(thresholds, dtype=torch.float64)
        decisions = _count_at_least(self.top_scores, thresholds)
        errors = _count_at_least(self.wrong_scores, thresholds)
        return decisions / len(self), 1 - errors / decisions

    def check_promises(self, levels: Sequence[Threshold]) -> list[PromiseCheck]:
        """Measure a calibration's usual precisions and its highest, leaving out any that decides no example."""
        shown = [level for level in levels if level.precision in REPORTED_PRECISIONS or level is levels[-1]]
        coverage, precision = self.decided([level.threshold for level in shown])
        checks = map(PromiseCheck, [level.precision for level in shown], coverage.tolist(), precision.tolist())
        return [check for check in checks if check.coverage > 0]

    def metrics(self, levels: Sequence[Threshold] = ()) -> dict[str, float]:
        """Return all the metrics. A calibration's `levels` add `decided_at_P` and `right_at_P`."""
        metrics = self.classification_metrics(min(METRIC_K, self.top.shape[1]))
        metrics["calibration_error"] = self.calibration_error
        for check in self.check_promises(levels):
            metrics[f"decided_at_{check.promised:g}"] = check.coverage
            metrics[f"right_at_{check.promised:g}"] = check.precision
        return metrics

    def classification_metrics(self, k: int) -> dict[str, float]:
        """Return the metrics at `k`, and F1. Macro F1 is over the labels that are right or chosen somewhere."""
        metrics = self._multi_label_metrics(k) if self.multi_label else self._single_label_metrics(k)
        tallies = self.by_label
        if len(tallies.ids):
            if self.multi_label:
                both_sizes = int(tallies.support.sum() + tallies.chosen.sum())
                metrics["micro_f1"] = 2 * int(tallies.true_positives.sum()) / both_sizes
            metrics["macro_f1"] = mean_or_zero(tallies.f1)
        return metrics

    def _single_label_metrics(self, k: int) -> dict[str, float]:
        axis_hits = self.hits[:, :0] if self.axis_hits is None else self.axis_hits
        counts = accuracy_counts(self.hits[:, :k], axis_hits)
        return accuracy_metrics(counts[self.is_labelled].sum(0), k)

    def _multi_label_metrics(self, k: int) -> dict[str, float]:
        if not self.is_labelled.any():
            return {}
        hits = self.hits[self.is_labelled, :k].double()
        set_sizes = (self.labels[self.is_labelled] >= 0).sum(1)
        discounts = 1 / torch.arange(2, k + 2).double().log2()
        gain = hits @ discounts[: hits.shape[1]]
        ideal_gain = discounts.cumsum(0)[set_sizes.clamp_max(k) - 1]
        metrics = {
            "precision_at_1": self.accuracy,
            f"precision_at_{k}": mean_or_zero(hits.sum(1) / k),
            f"recall_at_{k}": mean_or_zero(hits.sum(1) / set_sizes),
            f"ndcg_at_{k}": mean_or_zero(gain / ideal_gain),
        }
        # The propensity model has the factor log(training examples) - 1, which must be positive.
        if self.label_counts is not None and self.label_counts[-1] > math.e:
            metrics[f"psp_at_{k}"] = self._propensity_scored_precision(k, self.label_counts)
        return metrics

    def _propensity_scored_precision(self, k: int, label_counts: Tensor) -> float:
        earned = _inverse_propensities(self.top[:, :k], label_counts) * self.hits[:, :k]
        available = _inverse_propensities(self.labels, label_counts) * (self.labels >= 0)
        best_possible = available.topk(min(k, self.labels.shape[1])).values
        return float(earned.sum() / best_possible.sum())


def rank_labels(
    head: MixedRadixClassificationHead, features: Tensor, labels: Tensor, k: int | None = None, exact: bool = False
) -> Rankings:
    """Return the head's best labels for some examples. One whose features are all zero gets no label.

    Args:
        features: `[n, hidden]`, on any device.
        labels: `[n]` or `[n, most]` right ids, as in `Rankings`.
        k: How many labels to rank. The default is enough for every metric and for a decision.
        exact: Score every label instead of searching.
    """
    if len(features) != len(labels):
        raise ValueError(f"there are {len(features):,} feature vectors and {len(labels):,} labels; give one each")
    labels = labels.cpu()
    if labels.ndim == 1:
        labels = labels[:, None]
    blocks = zip(features.split(BLOCK_SIZE), labels.split(BLOCK_SIZE), strict=True)
    return Rankings.concatenate([_rank_block(head, block, right, k, exact) for block, right in blocks])


def _rank_block(
    head: MixedRadixClassificationHead, features: Tensor, labels: Tensor, k: int | None, exact: bool
) -> Rankings:
    multi_label = head.plan.multi_label
    features = features.to(head.device)
    top, scores = top_labels(head, features, decision_top_k(multi_label) if k is None else k, exact)
    if multi_label:
        if k is None and (scores[:, -1] > POSITIVE_THRESHOLD).any():  # Some example has more likely labels than these.
            top, scores = top_labels(head, features, LARGEST_SET, exact)
        return Rankings(top, scores, labels, head.num_labels, multi_label=True, label_counts=head.label_counts.cpu())
    if not has_meaningful_axes(head):
        return Rankings(top, scores, labels, head.num_labels)

    right = labels[:, 0]
    predicted = top[:, 0]
    comparable = (right >= 0) & (right < head.num_labels) & (predicted != NO_LABEL)
    same_digits = matching_axes(
        head, predicted.where(comparable, 0).to(head.device), right.where(comparable, 0).to(head.device)
    )
    return Rankings(top, scores, labels, head.num_labels, axis_hits=same_digits.cpu() & comparable[:, None])


def top_labels(
    head: MixedRadixClassificationHead, features: Tensor, k: int, exact: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the `top` and the `scores` of a `Rankings`, for `[n, hidden]` features on the head's device."""
    return labels_and_scores(features, head.topk(features, min(k, head.num_labels), exact=exact))


def labels_and_scores(features: Tensor, found: TopK) -> tuple[Tensor, Tensor]:
    """Return a search's labels and probabilities on the CPU. An input with no features gets no label."""
    log_probs, top = found
    has_features = features.any(1, keepdim=True).cpu()
    scores = log_probs.cpu().double().exp() * has_features
    return top.cpu().where(scores > 0, NO_LABEL), scores


def has_meaningful_axes(head: MixedRadixClassificationHead) -> bool:
    """Whether a label's digits follow an order, a grid or a taxonomy that the user gave.

    Any other digits are the head's own grouping, and their accuracy would be mistaken for accuracy by category.
    """
    options = head.plan.options
    if options.placement == "taxonomy":
        return True
    is_ordered = options.label_order is not None or options.label_shape is not None
    return is_ordered and options.placement != "learned"


def matching_axes(head: MixedRadixClassificationHead, predicted: Tensor, labels: Tensor) -> Tensor:
    """Return `[..., axes]`: which digits of `[...]` predicted ids are those of the right ids."""
    same = head.digits(predicted) == head.digits(labels)
    if not head.plan.has_rows:
        return same
    # A tree's digit means nothing apart from its prefix, and the most significant digit is the last.
    return same.flip(-1).cummin(-1).values.flip(-1)


def accuracy_counts(hits: Tensor, axis_hits: Tensor) -> Tensor:
    """Return each example's `[..., 3 + axes]` terms for `accuracy_metrics`, from `[..., k]` and `[..., axes]` hits.

    They can be summed batch by batch, so a model that labels each position need not keep its rankings.
    """
    top_1 = hits[..., :1]
    top_k = hits.any(-1, keepdim=True)
    return torch.cat([torch.ones_like(top_1), top_1, top_k, axis_hits], -1)


def accuracy_metrics(totals: Tensor, k: int) -> dict[str, float]:
    """Return a single-label model's accuracies, from the sum of `accuracy_counts` over the labelled examples."""
    examples, top_1, top_k, *axes = totals.tolist()
    if not examples:
        return {}
    metrics = {"accuracy": top_1 / examples, f"top{k}_accuracy": top_k / examples}
    return metrics | {f"axis_{axis}_accuracy": hits / examples for axis, hits in enumerate(axes)}


def _inverse_propensities(ids: Tensor, label_counts: Tensor) -> Tensor:
    """`label_counts` holds each label's number of training examples, and last their total."""
    num_labels = len(label_counts) - 1
    frequencies = label_counts[ids.clamp(0, num_labels)].where(ids < num_labels, 0).double()
    scale = math.log(label_counts[-1]) - 1
    return 1 + scale * ((PROPENSITY_B + 1) / (frequencies + PROPENSITY_B)) ** PROPENSITY_A


def _count_at_least(values: Tensor, thresholds: Tensor) -> Tensor:
    return (len(values) - torch.searchsorted(values.sort().values, thresholds)).double()


def mean_or_zero(values: Tensor) -> float:
    return float(values.double().mean()) if len(values) else 0.0


def _padded(matrix: Tensor, width: int, value: int) -> Tensor:
    return F.pad(matrix, (0, width - matrix.shape[1]), value=value)
