"""Mixes a calibrated softmax with the uniform distribution, by an out-of-distribution (OOD) weight.

A softmax only compares the labels with each other, so it can be confident about an input that fits none of them. The
OOD weight is a logistic function of two things that the softmax discards: the logsumexp of the logits (the energy
score) and the log of the features' norm. Mixing keeps the labels in their order.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import MIN_NORM, NO_LABEL

MAX_LOG_ODDS = 30.0
"""The log-odds of being in distribution are clamped to plus or minus this."""


def mix_uniform(
    log_probs: Tensor, normalisers: Tensor, features: Tensor, coefficients: Sequence[float | Tensor]
) -> Tensor:
    """Return `log((1 - w) * p + w / num_labels)`, where `w` is each example's OOD weight. Masked labels stay masked.

    Args:
        log_probs: `[n, m]`: `log(p)` for some or all of the labels.
        normalisers: `[n]`: the logsumexp of the logits.
        features: `[n, hidden]`.
        coefficients: The intercept of the log-odds of being in distribution, their slopes in the normaliser and in the
            features' log norm, and last `log(num_labels)`.
    """
    intercept, normaliser_slope, norm_slope, log_num_labels = coefficients
    log_norms = torch.linalg.vector_norm(features.float(), dim=1).clamp_min(MIN_NORM).log()
    log_odds = intercept + normaliser_slope * normalisers + norm_slope * log_norms
    log_odds = log_odds.clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS)[:, None]
    mixed = F.softplus(log_probs + log_odds + log_num_labels) - log_num_labels - F.softplus(log_odds)
    return mixed.where(log_probs > NO_LABEL / 2, log_probs)


def mix_among_allowed(
    log_probs: Tensor,
    masked_normalisers: Tensor,
    counts: Tensor,
    normalisers: Tensor,
    features: Tensor,
    coefficients: Sequence[float],
) -> Tensor:
    """Return `mix_uniform` of all labels, renormalised among those that a mask allows.

    Args:
        log_probs, masked_normalisers: `[n, m]` and `[n]`, of the softmax over the allowed labels.
        counts: `[1 or n]`: how many labels are allowed.
    """
    log_counts = counts.log().view(-1, 1)
    # Mixing is linear, so the mean allowed label, as one more column, gives the allowed labels' mixed sum.
    log_probs = torch.cat([log_probs, -log_counts.expand(features.shape[0], 1)], 1)
    log_probs = log_probs + (masked_normalisers - normalisers)[:, None]
    mixed = mix_uniform(log_probs, normalisers, features, coefficients)
    return mixed[:, :-1] - mixed[:, -1:] - log_counts
