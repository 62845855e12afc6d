"""Making a tree's probabilities true on held-out examples, without changing the order of any example's labels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.ood import mix_uniform
from ...kernels.reference import MIN_NORM, NO_LABEL
from ..fitted import OodWeights
from .tree import Tree

MOST_ROWS = 8192
"""More would not change the few values that are fitted."""
LISTED = 32
SAMPLED = 512
PRIOR = 5.0
"""The loss, in nats, of moving a fitted value by 1. It keeps a few examples from moving it far."""
LOWEST = -1e4
START = (0.0, 4.0, 0.6, 2.0)
"""The log of the rows' scale, a typical input's log-odds of trust, and the doubt's two weights."""


def rescale(tree: Tree, features: Tensor, labels: Tensor) -> None:
    """Fit a tree's temperature and doubt, or its multi-label odds, to `[n, hidden]` features and `[n, most]` labels."""
    step = -(-len(features) // MOST_ROWS)
    features, labels = features[::step], labels[::step]
    log_probs, top, normalisers, _ = tree.best(features, min(LISTED, tree.plan.num_labels))
    log_probs, right = log_probs.clamp_min(LOWEST), (top[:, :, None] == labels[:, None]).any(2).float()
    if not tree.plan.multi_label:
        _fit_softmax(tree, features, log_probs + normalisers[:, None], top, right[:, 0])
    elif tree.odds.plain:  # A converted model's rows take the change, so that `to_flat` can give it back.
        logits, has_bias = log_probs + normalisers[:, None], tree.plan.options.bias
        values = _fitted(lambda x: x[0].exp() * logits + has_bias * x[1], logits.new_zeros(2), right)
        _scale(tree, float(values[0].exp()), has_bias * float(values[1]))
    else:

        def odds(weight: Tensor) -> Tensor:
            return torch.func.functional_call(tree.odds, {"weight": weight}, (log_probs, normalisers))

        weight = _fitted(odds, tree.odds.weight, right)
        with tree.state.editing():
            tree.odds.weight.copy_(weight)


def _fitted(log_odds: Callable[[Tensor], Tensor], start: Tensor, right: Tensor) -> Tensor:
    """Return the values near `start` whose log-odds best predict which answers are `right`."""
    return minimum(lambda x: F.binary_cross_entropy_with_logits(log_odds(x), right, reduction="sum"), start, len(right))


def _scale(tree: Tree, factor: float, shift: float = 0.0) -> None:
    rows = tree.rows
    with tree.state.editing():
        # The scales of digits have too few bits to keep the labels' order.
        getattr(rows, "steps", rows.scales if len(rows.scales) else rows.weight).mul_(factor)
        rows.bias.copy_((rows.bias * factor + shift).where(tree.live, rows.bias))


def _fit_softmax(tree: Tree, features: Tensor, logits: Tensor, top: Tensor, right: Tensor) -> None:
    """Scale the rows, and set the doubt, so that the top label's probability says best whether it is `right`."""
    gaps, shares = _rivals(tree, features, logits, top)
    lengths, log_count = features.float().norm(dim=1).clamp_min(MIN_NORM).log(), math.log(tree.live.sum())

    def parts(values: Tensor) -> tuple[Tensor, Tensor, Any]:
        log_probs = -F.softplus((values[0].exp() * gaps + shares).logsumexp(1))
        normalisers, per_logit, per_length = values[0].exp() * logits[:, 0] - log_probs, *values[2:].clamp_min(0)
        shift = values[1] - per_logit * normalisers.mean() - per_length * lengths.median()
        return log_probs[:, None], normalisers, (shift, per_logit, per_length, log_count)

    def total(values: Tensor) -> Tensor:
        log_probs, normalisers, doubt = parts(values)
        scores = (mix_uniform(log_probs, normalisers, features, doubt) if doubts else log_probs)[:, 0].exp()
        return F.binary_cross_entropy(scores.clamp(1e-6, 1 - 1e-6), right, reduction="sum")

    doubts = tree.plan.options.normalize  # A converted model's stays a softmax, which `to_flat` can give back.
    values = minimum(total, gaps.new_tensor(START), len(right))
    _scale(tree, float(values[0].exp()))
    if doubts:
        ood = OodWeights(*map(float, parts(values)[2]))
        tree.state.record_fitted(replace(tree.state.current, ood=ood))


def _rivals(tree: Tree, features: Tensor, logits: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
    """Return other labels' logits less the best one's, `[n, m]`, and the log of how many labels each stands for."""
    step = max(1, tree.plan.num_labels // SAMPLED)
    sample = tree.rows(tree.queries(features), slice(None, None, step)).minimum(logits[:, -1:])
    listed = torch.where(top % step == 0, top // step, sample.shape[1])
    sample = F.pad(sample, (0, 1)).scatter_(1, listed, NO_LABEL)[:, :-1]
    gaps = (torch.cat([logits[:, 1:], sample], 1) - logits[:, :1]).clamp_min(LOWEST)
    return gaps, math.log(step) * (torch.arange(gaps.shape[1], device=gaps.device) >= top.shape[1] - 1)


def minimum(total: Callable[[Tensor], Tensor], start: Tensor, examples: int) -> Tensor:
    """Return the few values near `start` that give some examples the least `total` loss."""
    start = start.detach().float()
    values = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([values], max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        mean = (total(values) + PRIOR * (values - start).square().sum()) / examples
        mean.backward()
        return mean

    optimizer.step(loss)
    return values.detach()
