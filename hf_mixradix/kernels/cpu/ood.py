"""`ood.mix_uniform` in Numba, for a few labels an example. In torch it takes as long as the search itself."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..ood import MAX_LOG_ODDS
from ..reference import MIN_NORM, NO_LABEL
from .compiling import Array, compiled, dot, inlined


def mix_uniform(log_probs: Tensor, normalisers: Tensor, features: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Compute `ood.mix_uniform` in place, and return `log_probs`."""
    _mix_uniform(log_probs.numpy(), normalisers.numpy(), features.float().numpy(force=True), *coefficients)
    return log_probs


def mix_among_allowed(
    log_probs: Tensor,
    masked_normalisers: Tensor,
    counts: Tensor,
    normalisers: Tensor,
    features: Tensor,
    coefficients: Sequence[float],
) -> Tensor:
    """Compute `ood.mix_among_allowed` in place, and return `log_probs`."""
    masked = log_probs.numpy(), masked_normalisers.numpy(), counts.numpy()
    _mix_among_allowed(*masked, normalisers.numpy(), features.float().numpy(force=True), *coefficients)
    return log_probs


@inlined
def _odds(features: Array, example: int, log_odds_at_unit_norm: float, norm_slope: float) -> float:
    """Return the odds that an example is in distribution."""
    norm = math.sqrt(dot(features, example, features, example))
    log_odds = log_odds_at_unit_norm + norm_slope * math.log(max(norm, MIN_NORM))
    return math.exp(min(max(log_odds, -MAX_LOG_ODDS), MAX_LOG_ODDS))


@inlined
def _mix(log_probs: Array, softmax_mass: float, uniform_mass: float, log_num_labels: float) -> None:
    """Mix one example's `[m]` log-probabilities, given the weights of the two distributions."""
    for column in range(len(log_probs)):
        if log_probs[column] > NO_LABEL / 2:
            mixed = softmax_mass * math.exp(log_probs[column]) + math.exp(-log_num_labels)
            log_probs[column] = math.log(mixed / (softmax_mass + uniform_mass))


@compiled
def _mix_uniform(
    log_probs: Array,
    normalisers: Array,
    features: Array,
    intercept: float,
    normaliser_slope: float,
    norm_slope: float,
    log_num_labels: float,
) -> None:
    for example in range(len(log_probs)):
        odds = _odds(features, example, intercept + normaliser_slope * normalisers[example], norm_slope)
        _mix(log_probs[example], odds, 1.0, log_num_labels)


@compiled
def _mix_among_allowed(
    log_probs: Array,
    masked_normalisers: Array,
    counts: Array,
    normalisers: Array,
    features: Array,
    intercept: float,
    normaliser_slope: float,
    norm_slope: float,
    log_num_labels: float,
) -> None:
    for example in range(len(log_probs)):
        odds = _odds(features, example, intercept + normaliser_slope * normalisers[example], norm_slope)
        softmax_share = math.exp(masked_normalisers[example] - normalisers[example])
        uniform_share = counts[min(example, len(counts) - 1)] * math.exp(-log_num_labels)
        _mix(log_probs[example], odds * softmax_share, uniform_share, log_num_labels)
