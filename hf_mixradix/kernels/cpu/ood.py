"""`ood.mix_uniform` in Numba, for a few labels an example. In torch it takes as long as the search itself."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..ood import MAX_LOG_ODDS
from ..reference import MIN_NORM, NO_LABEL
from .compiling import Array, compiled, dot


def mix_uniform(log_probs: Tensor, normalisers: Tensor, features: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Compute `ood.mix_uniform` in place, and return `log_probs`."""
    _mix_uniform(log_probs.numpy(), normalisers.numpy(), features.float().numpy(force=True), *coefficients)
    return log_probs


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
        norm = math.sqrt(dot(features, example, features, example))
        log_norm = math.log(max(norm, MIN_NORM))
        log_odds = intercept + normaliser_slope * normalisers[example] + norm_slope * log_norm
        odds = math.exp(min(max(log_odds, -MAX_LOG_ODDS), MAX_LOG_ODDS))
        for column in range(log_probs.shape[1]):
            if log_probs[example, column] > NO_LABEL / 2:
                probability = math.exp(log_probs[example, column])
                mixed = (odds * probability + math.exp(-log_num_labels)) / (1 + odds)
                log_probs[example, column] = math.log(mixed)
