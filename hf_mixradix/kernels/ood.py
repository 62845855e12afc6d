"""A calibrated tree's *doubt*: the share of probability that it spreads evenly, because the input may fit no label.

A softmax ranks the labels against each other, so it can be sure of the least bad one. The doubt goes by what that
leaves out: how well the input matches any row, and how long its features are. The labels keep their order.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import NO_LABEL, SHORTEST

MOST_TRUST = 30.0


def mix_uniform(log_probs: Tensor, normalisers: Tensor, features: Tensor, doubt: Sequence[float]) -> Tensor:
    """Return a softmax's `[n, m]` log-probabilities with the doubt.

    Args:
        normalisers: `[n]`: the logsumexp of the logits.
        doubt: The log-odds of trust as a shift, a weight of the normaliser and one of the features' log length; and
            last the log of the label count.
    """
    shift, per_logit, per_length, log_count = doubt
    lengths = torch.linalg.vector_norm(features.float(), dim=1).clamp_min(SHORTEST).log()
    trust = (shift + per_logit * normalisers + per_length * lengths).clamp(-MOST_TRUST, MOST_TRUST)[:, None]
    mixed = F.softplus(log_probs + trust + log_count) - log_count - F.softplus(trust)
    return mixed.where(log_probs > NO_LABEL / 2, log_probs)
