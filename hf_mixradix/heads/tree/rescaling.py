"""Calibrating a tree's probabilities on held-out examples, without changing the order of any example's labels.

A single-label tree gets temperature scaling and an out-of-distribution (OOD) weight. A multi-label one gets Platt
scaling. The temperature is folded into the rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.ood import mix_uniform
from ...kernels.reference import MIN_NORM, NO_LABEL
from ..fitted import OodWeights
from .digit_table import DigitTable
from .earlier import MIN_LOGIT, EarlierLogits
from .lbfgs import minimise
from .tree import Tree

# Chosen by hand.
MAX_EXAMPLES = 8192
"""More would not change the few parameters that are fitted."""
TOP_LABELS = 32
SAMPLED_LABELS = 512
"""Each example's best labels are scored, and a sample of this many stands for the others."""
SOFTMAX_DEFAULTS = (0.0, 4.0, 0.6, 2.0)
"""The log of the inverse temperature; a typical input's log-odds of being in distribution; and the slopes of those
log-odds in the normaliser and in the features' log norm."""

# Positions in `SOFTMAX_DEFAULTS`.
LOG_SCALE = 0
TYPICAL_LOG_ODDS = 1
SLOPES = slice(2, None)

MIN_PROBABILITY = 1e-6
"""With `MIN_LOGIT`, this keeps the losses and their gradients finite."""


class Sample(NamedTuple):
    """A tree, and examples that it has not learnt."""

    tree: Tree
    features: Tensor
    """`[n, hidden]`."""
    labels: Tensor
    """`[n, max labels]`, padded."""
    earlier: EarlierLogits | None = None
    """Of any that it has learnt after all."""


class _Scores(NamedTuple):
    """All that the fit needs of `n` examples."""

    logits: Tensor
    """`[n, top labels]`, best first."""
    is_right: Tensor
    """`[n, top labels]`, as floats."""
    sampled_logits: Tensor
    """`[n, m]`: those of evenly spaced labels, and `NO_LABEL` for any of them that is a top one."""
    normalisers: Tensor
    """`[n]`."""
    norms: Tensor
    """`[n, 1]`: the features'."""


def rescale(tree: Tree, samples: Sequence[Sample]) -> None:
    """Calibrate a tree in place. The samples may be of other trees that were trained alike, which change with it."""
    stride = math.ceil(sum(len(sample.features) for sample in samples) / MAX_EXAMPLES)
    parts = [_scores_of(sample, slice(None, None, stride)) for sample in samples]
    scores = _Scores(*map(torch.cat, zip(*parts, strict=True)))
    trees = list(dict.fromkeys([*(sample.tree for sample in samples), tree]))
    if not tree.plan.multi_label:
        _fit_softmax(trees, scores)
    elif tree.odds.plain:
        _fit_plain_odds(trees, scores)
    else:
        _fit_odds(trees, scores)


def _scores_of(sample: Sample, examples: slice) -> _Scores:
    tree = sample.tree
    features = sample.features[examples].to(tree.centre)
    labels = sample.labels[examples]
    k = min(TOP_LABELS, tree.plan.num_labels)
    best = tree.best(features, k)
    earlier = None if sample.earlier is None else sample.earlier.select(examples)
    if earlier is not None and earlier.is_learnt.any():
        is_learnt = earlier.is_learnt.to(features.device)
        before = earlier.best(tree, features, k)
        best.log_probs[is_learnt] = before.log_probs
        best.labels[is_learnt] = before.labels
        best.normalisers[is_learnt] = before.normalisers
    logits = best.log_probs.clamp_min(MIN_LOGIT) + best.normalisers[:, None]
    is_right = (best.labels[:, :, None] == labels.to(features.device)[:, None]).any(2).float()
    stride = _sampling_stride(tree)
    sampled = tree.rows(tree.queries(features), slice(None, None, stride)).minimum(logits[:, -1:])
    # A top label that is in the sample masks its own column, and any other masks a spare last one.
    columns = torch.where(best.labels % stride == 0, best.labels // stride, sampled.shape[1])
    sampled = F.pad(sampled, (0, 1)).scatter_(1, columns, NO_LABEL)[:, :-1]
    return _Scores(logits, is_right, sampled, best.normalisers, features.float().norm(dim=1, keepdim=True))


def _sampling_stride(tree: Tree) -> int:
    return max(1, tree.plan.num_labels // SAMPLED_LABELS)


def _fit_odds(trees: list[Tree], scores: _Scores) -> None:
    odds = trees[0].odds
    log_probs = scores.logits - scores.normalisers[:, None]

    def log_odds(weight: Tensor) -> Tensor:
        return torch.func.functional_call(odds, {"weight": weight}, (log_probs, scores.normalisers))

    weight = _logistic_regression(log_odds, odds.weight, scores.is_right)
    for tree in trees:
        with tree.state.editing():
            tree.odds.weight.copy_(weight)


def _fit_plain_odds(trees: list[Tree], scores: _Scores) -> None:
    """A converted model's rows take the scale and the shift, so that `to_flat` can give them back."""

    def log_odds(parameters: Tensor) -> Tensor:
        log_scale, shift = parameters
        scaled = log_scale.exp() * scores.logits
        return scaled + shift if trees[0].plan.options.bias else scaled  # An unused shift stays at 0.

    log_scale, shift = _logistic_regression(log_odds, scores.logits.new_zeros(2), scores.is_right)
    for tree in trees:
        _scale_logits(tree, float(log_scale.exp()), float(shift))


def _logistic_regression(log_odds: Callable[[Tensor], Tensor], start: Tensor, is_right: Tensor) -> Tensor:
    """Return the parameters near `start` whose log-odds best predict which answers are right."""

    def summed_loss(parameters: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(log_odds(parameters), is_right, reduction="sum")

    return minimise(summed_loss, start, len(is_right))


def _scale_logits(tree: Tree, factor: float, shift: float = 0.0) -> None:
    """Edit the rows so that each logit becomes `factor * logit + shift`."""
    rows = tree.rows
    with tree.state.editing():
        if isinstance(rows, DigitTable):  # Its rows' own scales have too few bits to keep the labels' order.
            rows.steps.mul_(factor)
        elif len(rows.scales):
            rows.scales.mul_(factor)
        else:
            rows.weight.mul_(factor)
        scaled_bias = rows.bias * factor + shift
        rows.bias.copy_(scaled_bias.where(tree.live, rows.bias))


def _fit_softmax(trees: list[Tree], scores: _Scores) -> None:
    """Fit the temperature and the OOD weight, so that the top label's probability best predicts whether it is right."""
    tree = trees[0]
    top_logits = scores.logits[:, 0]
    runners_up = scores.logits[:, 1:]
    gaps = (torch.cat([runners_up, scores.sampled_logits], dim=1) - top_logits[:, None]).clamp_min(MIN_LOGIT)
    log_counts = gaps.new_zeros(gaps.shape[1])  # How many labels each column stands for.
    log_counts[runners_up.shape[1] :] = math.log(_sampling_stride(tree))
    median_log_norm = scores.norms.clamp_min(MIN_NORM).log().median()
    log_num_labels = math.log(tree.live.sum())
    fits_ood = tree.plan.options.normalize  # A converted model stays a softmax, which `to_flat` can give back.

    def scaled_softmax(parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top label's `[n]` log-probabilities, and the `[n]` normalisers."""
        log_odds_against = (parameters[LOG_SCALE].exp() * gaps + log_counts).logsumexp(1)
        log_probs = -F.softplus(log_odds_against)
        return log_probs, parameters[LOG_SCALE].exp() * top_logits - log_probs

    def ood_weights(parameters: Tensor, normalisers: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
        """Return the fields of `OodWeights`."""
        per_logit, per_length = parameters[SLOPES].clamp_min(0)
        shift = parameters[TYPICAL_LOG_ODDS] - per_logit * normalisers.mean() - per_length * median_log_norm
        return shift, per_logit, per_length, log_num_labels

    def summed_loss(parameters: Tensor) -> Tensor:
        log_probs, normalisers = scaled_softmax(parameters)
        if fits_ood:
            ood = ood_weights(parameters, normalisers)
            log_probs = mix_uniform(log_probs[:, None], normalisers, scores.norms, ood)[:, 0]
        probabilities = log_probs.exp().clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return F.binary_cross_entropy(probabilities, scores.is_right[:, 0], reduction="sum")

    parameters = minimise(summed_loss, gaps.new_tensor(SOFTMAX_DEFAULTS), len(top_logits))
    shift, per_logit, per_length, _ = ood_weights(parameters, scaled_softmax(parameters)[1])
    for tree in trees:
        _scale_logits(tree, float(parameters[LOG_SCALE].exp()))
        if fits_ood:
            ood = OodWeights(float(shift), float(per_logit), float(per_length), log_num_labels)
            tree.state.record_fitted(replace(tree.state.current, ood=ood))
