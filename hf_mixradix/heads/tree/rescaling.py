"""Calibrating a tree's probabilities on held-out examples, without changing the order of any example's labels.

A single-label tree gets temperature scaling and an out-of-distribution (OOD) weight. A multi-label one gets Platt
scaling. The temperature is folded into the rows.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.ood import mix_uniform
from ...kernels.reference import MIN_NORM, NO_LABEL
from ..fitted import OodWeights
from .digit_table import DigitTable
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

# These keep the losses and their gradients finite.
MIN_LOGIT = -1e4
MIN_PROBABILITY = 1e-6


def rescale(tree: Tree, features: Tensor, labels: Tensor) -> None:
    """Calibrate a tree in place, on `[n, hidden]` features and their `[n, max labels]` padded labels."""
    stride = math.ceil(len(features) / MAX_EXAMPLES)
    features = features[::stride]
    labels = labels[::stride]
    best = tree.best(features, min(TOP_LABELS, tree.plan.num_labels))
    log_probs = best.log_probs.clamp_min(MIN_LOGIT)
    logits = log_probs + best.normalisers[:, None]
    is_right = (best.labels[:, :, None] == labels[:, None]).any(2).float()  # [n, top labels]
    if not tree.plan.multi_label:
        _fit_softmax(tree, features, logits, best.labels, is_right[:, 0])
    elif tree.odds.plain:
        _fit_plain_odds(tree, logits, is_right)
    else:
        _fit_odds(tree, log_probs, best.normalisers, is_right)


def _fit_odds(tree: Tree, log_probs: Tensor, normalisers: Tensor, is_right: Tensor) -> None:
    def log_odds(weight: Tensor) -> Tensor:
        return torch.func.functional_call(tree.odds, {"weight": weight}, (log_probs, normalisers))

    weight = _logistic_regression(log_odds, tree.odds.weight, is_right)
    with tree.state.editing():
        tree.odds.weight.copy_(weight)


def _fit_plain_odds(tree: Tree, logits: Tensor, is_right: Tensor) -> None:
    """A converted model's rows take the scale and the shift, so that `to_flat` can give them back."""

    def log_odds(parameters: Tensor) -> Tensor:
        log_scale, shift = parameters
        scaled = log_scale.exp() * logits
        return scaled + shift if tree.plan.options.bias else scaled  # An unused shift stays at 0.

    log_scale, shift = _logistic_regression(log_odds, logits.new_zeros(2), is_right)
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


def _fit_softmax(tree: Tree, features: Tensor, logits: Tensor, labels: Tensor, is_right: Tensor) -> None:
    """Fit the temperature and the OOD weight, so that the top label's probability best predicts whether it is right.

    Args:
        logits, labels: `[n, top labels]`, best first.
        is_right: `[n]`.
    """
    gaps, log_counts = _gaps_to_others(tree, features, logits, labels)
    median_log_norm = features.float().norm(dim=1).clamp_min(MIN_NORM).log().median()
    log_num_labels = math.log(tree.live.sum())
    fits_ood = tree.plan.options.normalize  # A converted model stays a softmax, which `to_flat` can give back.

    def scaled_softmax(parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top label's `[n]` log-probabilities, and the `[n]` normalisers."""
        log_odds_against = (parameters[LOG_SCALE].exp() * gaps + log_counts).logsumexp(1)
        log_probs = -F.softplus(log_odds_against)
        return log_probs, parameters[LOG_SCALE].exp() * logits[:, 0] - log_probs

    def ood_weights(parameters: Tensor, normalisers: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
        """Return the fields of `OodWeights`."""
        per_logit, per_length = parameters[SLOPES].clamp_min(0)
        shift = parameters[TYPICAL_LOG_ODDS] - per_logit * normalisers.mean() - per_length * median_log_norm
        return shift, per_logit, per_length, log_num_labels

    def summed_loss(parameters: Tensor) -> Tensor:
        log_probs, normalisers = scaled_softmax(parameters)
        if fits_ood:
            weights = ood_weights(parameters, normalisers)
            log_probs = mix_uniform(log_probs[:, None], normalisers, features, weights)[:, 0]
        probabilities = log_probs.exp().clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return F.binary_cross_entropy(probabilities, is_right, reduction="sum")

    parameters = minimise(summed_loss, gaps.new_tensor(SOFTMAX_DEFAULTS), len(is_right))
    _scale_logits(tree, float(parameters[LOG_SCALE].exp()))
    if fits_ood:
        _, normalisers = scaled_softmax(parameters)
        shift, per_logit, per_length, _ = ood_weights(parameters, normalisers)
        ood = OodWeights(float(shift), float(per_logit), float(per_length), log_num_labels)
        tree.state.record_fitted(replace(tree.state.current, ood=ood))


def _gaps_to_others(tree: Tree, features: Tensor, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Compare each example's best label with its runners-up, and with a sample of all other labels.

    Returns:
        Their `[n, m]` logits less the best one's; and the `[m]` log of how many labels each column stands for.
    """
    stride = max(1, tree.plan.num_labels // SAMPLED_LABELS)
    sampled = tree.rows(tree.queries(features), slice(None, None, stride))
    sampled = sampled.minimum(logits[:, -1:])
    # A top label that is in the sample masks its own column, and any other masks a spare last one.
    columns = torch.where(labels % stride == 0, labels // stride, sampled.shape[1])
    sampled = F.pad(sampled, (0, 1)).scatter_(1, columns, NO_LABEL)[:, :-1]

    runners_up = logits[:, 1:]
    gaps = torch.cat([runners_up, sampled], dim=1) - logits[:, :1]
    log_counts = gaps.new_zeros(gaps.shape[1])
    log_counts[runners_up.shape[1] :] = math.log(stride)
    return gaps.clamp_min(MIN_LOGIT), log_counts
