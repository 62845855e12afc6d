"""`ood.mix_uniform` in Numba, for a few labels an example. In torch it takes as long as the search."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..ood import MOST_TRUST
from ..reference import NO_LABEL, SHORTEST
from .compiling import Array, compiled, dot


def mix_uniform(log_probs: Tensor, normalisers: Tensor, features: Tensor, doubt: Sequence[float]) -> Tensor:
    """It overwrites `log_probs`."""
    _doubt(log_probs.numpy(), normalisers.numpy(), features.float().numpy(force=True), *doubt)
    return log_probs


@compiled
def _doubt(
    log_probs: Array,
    normalisers: Array,
    features: Array,
    shift: float,
    per_logit: float,
    per_length: float,
    log_count: float,
) -> None:
    for e in range(len(log_probs)):
        length = math.log(max(math.sqrt(dot(features, e, features, e)), SHORTEST))
        odds = math.exp(min(max(shift + per_logit * normalisers[e] + per_length * length, -MOST_TRUST), MOST_TRUST))
        for place in range(log_probs.shape[1]):
            if log_probs[e, place] > NO_LABEL / 2:
                log_probs[e, place] = math.log(
                    (odds * math.exp(log_probs[e, place]) + math.exp(-log_count)) / (1 + odds)
                )
