"""Choosing the prediction beam from data, by comparing the search with scoring every label."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..scorer import HeadKind
from .screening import SCREEN_COST

TOP_1_LOSS = 0.01
TOP_5_LOSS = 0.025
"""The accuracy that a beam may cost as the head's own probabilities predict it; about a third of this is measured."""
LEAST_TO_NARROW = 512
"""Fewer examples can show that a beam is too narrow, but not that it is wide enough."""


class BeamReport(NamedTuple):
    beam_width: int
    """The label count, if no beam is both good enough and faster than scoring every label."""
    agreement: float
    """How often `topk` found the exact top label."""
    screened: bool
    """Whether `topk` prefers int8 screening to that beam, on a CPU that can do it."""


def choose_beam(kind: HeadKind, features: Tensor, agreement: float | None, least: int) -> BeamReport:
    """Return the narrowest of the beams 1, 2, 3, 4, 6, 8, 12, ... from `least` on that is good enough."""
    if not len(features) or not (agreement is None or 0 < agreement <= 1):
        raise ValueError(f"a beam needs features, and an agreement above 0 and at most 1; agreement is {agreement}")
    plan, count = kind.plan, len(features)
    if agreement is None and count < LEAST_TO_NARROW:
        least = max(least, plan.default_beam)
    k = min(5 if agreement is None else 1, plan.num_labels)
    log_probs, labels = kind.exact_topk(features, k)
    probabilities = log_probs.exp()

    def judged(searched: Tensor) -> float | None:
        """Return the top labels' agreement, if these `[n, k]` labels are good enough."""
        found = searched.unsqueeze(1) == labels.unsqueeze(2)  # [n, exact, searched]
        misses = count - int(found[:, 0, 0].sum())
        if agreement is not None:  # One standard error is kept in hand.
            return 1 - misses / count if 1 - (misses + misses**0.5) / count >= agreement else None
        # A missed label costs its probability, less that of what takes its place.
        top_1 = probabilities[:, 0] - torch.where(found[:, :, 0], probabilities, 0).sum(1)
        top_5 = torch.where(found.any(2), 0, probabilities - probabilities[:, -1:] / 2).sum(1)
        return 1 - misses / count if top_1.mean() <= TOP_1_LOSS and top_5.mean() <= TOP_5_LOSS else None

    report = BeamReport(plan.num_labels, 1.0, screened=False)
    beams = sorted({size << shift for shift in range(plan.num_labels.bit_length()) for size in (1, 2, 3)})
    for beam in (beam for beam in beams if beam >= max(least, k) and kind.searches(beam)):
        if (same := judged(kind.search(features, beam, k)[1])) is not None:
            report = BeamReport(beam, same, screened=False)
            break
    wide = kind.can_screen(k) and SCREEN_COST * report.beam_width > plan.counts[-2]
    if wide and (same := judged(kind.screen(features, k)[1])) is not None:
        return BeamReport(report.beam_width, same, screened=True)
    return report
