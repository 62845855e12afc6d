"""Choosing the prediction beam from data, by comparing the search with scoring every label."""

from typing import NamedTuple

import torch
from torch import Tensor

from .kind import HeadKind

TOP_1_LOSS = 0.01
TOP_5_LOSS = 0.025
"""The accuracy that a beam may cost as the head's own probabilities predict it; about a third of this is measured."""
LEAST_TO_NARROW = 512
"""Fewer examples can show that a beam is too narrow, but not that it is wide enough."""


class BeamReport(NamedTuple):
    beam_width: int
    agreement: float
    """How often the search found the exact top label."""
    searches: bool
    """False if no beam that is good enough is faster than scoring every label, which `topk` then does."""


def choose_beam(kind: HeadKind, features: Tensor, agreement: float | None, least: int) -> BeamReport:
    """Return the narrowest of the beams 1, 2, 3, 4, 6, 8, 12, ... from `least` on that is good enough."""
    if not len(features) or not (agreement is None or 0 < agreement <= 1):
        raise ValueError(f"a beam needs features, and an agreement above 0 and at most 1; agreement is {agreement}")
    if agreement is None and len(features) < LEAST_TO_NARROW:
        least = max(least, kind.plan.default_beam)
    k = min(5 if agreement is None else 1, kind.plan.num_labels)
    log_probs, labels = kind.exact_topk(features, k)
    probabilities = log_probs.exp()
    for beam in sorted({size << shift for shift in range(kind.plan.num_labels.bit_length()) for size in (1, 2, 3)}):
        if beam < max(least, k):
            continue
        if not kind.searches(beam):
            break
        found = kind.search(features, beam, k)[1].unsqueeze(1) == labels.unsqueeze(2)  # [n, exact, searched]
        # A missed label costs its probability, less that of what takes its place.
        top_1 = probabilities[:, 0] - torch.where(found[:, :, 0], probabilities, 0).sum(1)
        top_5 = torch.where(found.any(2), 0, probabilities - probabilities[:, -1:] / 2).sum(1)
        same = float(found[:, 0, 0].double().mean())
        if (top_1.mean() <= TOP_1_LOSS and top_5.mean() <= TOP_5_LOSS) if agreement is None else same >= agreement:
            return BeamReport(beam, same, searches=True)
    return BeamReport(kind.plan.num_labels, 1.0, searches=False)
