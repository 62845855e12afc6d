"""Settling: measuring the search against exact scoring, and keeping the cheapest form that is good enough."""

import functools
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..kernels.bounds import EARLY_STOP_MARGINS
from .scorer import IndexState, Scorer, TopK
from .tree.tree import Tree

TOP_1_LOSS = 0.01
TOP_5_LOSS = 0.025
"""The accuracy that a beam may cost as the head's own probabilities predict it; about a third of this is measured."""
HASTY_SHARE = 0.5
HASTY_ERROR = 0.01
"""Widening may stop sooner while it costs this share of those losses, and the top probability is off by this much."""
LEAST_TO_NARROW = 512
"""Fewer examples can show that a beam is too narrow, but not that it is wide enough."""


class BeamReport(NamedTuple):
    beam_width: int
    """The narrowest good fixed beam; the label count if none is faster than scoring every label."""
    agreement: float
    """How often `topk` found the exact top label."""
    screened: bool
    """Whether a tree's `topk` gives every label a rough score, since passing over groups would miss too many."""


def settle(scorer: Scorer, features: Tensor, agreement: float | None, least: int) -> BeamReport:
    """Adopt the narrowest of the beams 1, 2, 3, 4, 6, 8, 12, ... from `least` on that is good enough."""
    if not len(features) or not (agreement is None or 0 < agreement <= 1):
        raise ValueError(f"a beam needs features, and an agreement above 0 and at most 1; agreement is {agreement}")
    plan, count, index = scorer.plan, len(features), scorer.review().index
    if agreement is None and count < LEAST_TO_NARROW:
        least = max(least, plan.default_beam)
    k = min(5 if agreement is None else 1, plan.num_labels)
    topk = functools.partial(cast(Tree, scorer).top_odds if plan.multi_label else scorer.topk, features, k)
    log_probs, labels = topk(exact=True)
    probabilities = log_probs.exp()

    def is_good(result: TopK, share: float = 1.0) -> bool:
        found = result.labels.unsqueeze(1) == labels.unsqueeze(2)  # [n, exact, searched]
        if agreement is not None:  # One standard error is kept in hand.
            misses = count - int(found[:, 0, 0].sum())
            return 1 - (misses + misses**0.5) / count >= agreement
        # A missed label costs its probability, less that of what takes its place.
        top_1 = probabilities[:, 0] - torch.where(found[:, :, 0], probabilities, 0).sum(1)
        top_5 = torch.where(found.any(2), 0, probabilities - probabilities[:, -1:] / 2).sum(1)
        return bool(top_1.mean() <= share * TOP_1_LOSS and top_5.mean() <= share * TOP_5_LOSS)

    sizes = sorted({size << shift for shift in range(plan.num_labels.bit_length()) for size in (1, 2, 3)})
    searchable = index != IndexState.ABSENT or not plan.has_rows
    beams = (beam for beam in sizes if searchable and beam >= max(least, k) and plan.search_pays(beam))
    beam = next((beam for beam in beams if is_good(scorer.beam_topk(features, k, beam))), plan.num_labels)
    index = IndexState.FRESH if index == IndexState.STALE else index
    scorer.declare(index, beam)
    result = topk()
    # Only widening on a CPU takes haste, so nothing else can show that it is safe.
    widened = plan.has_rows and features.is_cpu and not (result.exact or scorer.screens or scorer.search.chosen_beam)
    if plan.has_rows and not is_good(result):
        scorer.declare(index, beam, scans=True)
        result = topk()
    elif widened and agreement is None and count >= LEAST_TO_NARROW:
        for haste in range(1, len(EARLY_STOP_MARGINS)):
            scorer.search.haste = haste
            hastier = topk()
            error = (hastier.log_probs[:, 0].exp() - probabilities[:, 0]).abs().mean()
            if not (is_good(hastier, HASTY_SHARE) and error <= HASTY_ERROR):
                scorer.search.haste = haste - 1
                break
            result = hastier
    return BeamReport(beam, float((result.labels[:, 0] == labels[:, 0]).cpu().double().mean()), scorer.screens)
