"""Making a tree's probabilities true on held-out examples, without changing the order of any example's labels."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.reference import NO_LABEL
from .tree import Tree

LISTED = 32
SAMPLED = 512
PRIOR = 5.0
"""The loss, in nats, of moving a fitted value by 1. It keeps a few examples from moving it far."""
LOWEST = -1e4


def rescale(tree: Tree, features: Tensor, labels: Tensor) -> None:
    """Fit a tree's temperature, or a multi-label tree's odds, to `[n, hidden]` features and `[n, most]` labels."""
    log_probs, top, normalisers, _ = tree.best(features, min(LISTED, tree.plan.num_labels))
    log_probs, right = log_probs.clamp_min(LOWEST), (top[:, :, None] == labels[:, None]).any(2).float()
    state = tree.review()
    kept = state.index, state.settled_beam, state.scans
    if tree.plan.multi_label:

        def odds(weight: Tensor) -> Tensor:
            return torch.func.functional_call(tree.odds, {"weight": weight}, (log_probs, normalisers))

        tree.odds.weight.copy_(_fitted(odds, tree.odds.weight, right))
    else:
        gaps, shares = _rivals(tree, features, log_probs + normalisers[:, None], top)
        change = _fitted(lambda change: -(change.exp() * gaps + shares).logsumexp(1), gaps.new_zeros(1), right[:, 0])
        rows, factor = tree.rows, float(change.exp())
        (rows.scales if len(rows.scales) else rows.weight).mul_(factor)
        rows.bias.copy_(rows.bias.where(rows.bias < NO_LABEL / 2, rows.bias * factor))
    tree.declare(*kept)


def _rivals(tree: Tree, features: Tensor, logits: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
    """Return other labels' logits less the best one's, `[n, m]`, and the log of how many labels each stands for."""
    step = max(1, tree.plan.num_labels // SAMPLED)
    sample = tree.rows(tree.queries(features), slice(None, None, step)).minimum(logits[:, -1:])
    listed = torch.where(top % step == 0, top // step, sample.shape[1])
    sample = F.pad(sample, (0, 1)).scatter_(1, listed, NO_LABEL)[:, :-1]
    gaps = (torch.cat([logits[:, 1:], sample], 1) - logits[:, :1]).clamp_min(LOWEST)
    return gaps, math.log(step) * (torch.arange(gaps.shape[1], device=gaps.device) >= top.shape[1] - 1)


def _fitted(log_odds: Callable[[Tensor], Tensor], start: Tensor, right: Tensor) -> Tensor:
    """Return the values near `start` whose log-odds best predict which answers are `right`."""
    return minimum(lambda x: F.binary_cross_entropy_with_logits(log_odds(x), right, reduction="sum"), start, len(right))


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
