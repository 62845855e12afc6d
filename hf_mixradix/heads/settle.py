"""Tuning the search: measuring it against exact scoring, and keeping the cheapest settings that are good enough."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.bounds import EARLY_STOP_MARGINS
from .fitted import SearchSettings
from .scorer import Scorer, TopK
from .state import IndexState
from .tree.policy import Method
from .tree.tree import Tree

# Chosen by hand. `benchmarks.search` measures what they cost on icd10cm and geonames.
MAX_TOP_1_LOSS = 0.01
MAX_TOP_5_LOSS = 0.025
"""The accuracy that a search may cost, as the head's own probabilities predict it. About a third is really lost."""
EARLY_STOP_SHARE = 0.5
EARLY_STOP_MAX_ERROR = 0.01
"""An early stop may cost this share of those losses, and may move the top probability by this much on average."""

LEAST_TO_NARROW = 512
"""Fewer examples can show that a search is too narrow, but not that it is wide enough."""


class BeamReport(NamedTuple):
    beam_width: int
    """The narrowest good fixed beam; the label count if none is faster than scoring every label."""
    agreement: float
    """How often `topk` found the exact top label."""
    screened: bool
    """Whether a tree's `topk` does a full scan, since passing over groups would miss too many labels."""


class _Comparison:
    """Holds the exact top labels of some features, and judges searches against them.

    Args:
        agreement: If given, a search is good if it finds the exact top label this often.
    """

    def __init__(self, scorer: Scorer, features: Tensor, agreement: float | None) -> None:
        self.scorer = scorer
        self.features = features
        self.agreement = agreement
        self.k = min(5 if agreement is None else 1, scorer.plan.num_labels)
        log_probs, self.labels = self.search(exact=True)
        self.probabilities = log_probs.exp()

    def search(self, exact: bool = False) -> TopK:
        """Search as `topk` would, with the head's present settings."""
        if isinstance(self.scorer, Tree) and self.scorer.plan.multi_label:
            return self.scorer.top_odds(self.features, self.k, exact)
        return self.scorer.topk(self.features, self.k, exact)

    def is_good(self, result: TopK, share: float = 1.0) -> bool:
        """Whether a result loses at most this `share` of what is allowed."""
        found = result.labels.unsqueeze(1) == self.labels.unsqueeze(2)  # [n, exact, searched]
        if self.agreement is not None:
            misses = len(found) - int(found[:, 0, 0].sum())
            return 1 - (misses + misses**0.5) / len(found) >= self.agreement  # With one standard error in hand.
        # A missed label costs its probability, less that of what takes its place.
        probabilities = self.probabilities
        top_1_loss = probabilities[:, 0] - torch.where(found[:, :, 0], probabilities, 0).sum(1)
        top_5_loss = torch.where(found.any(2), 0, probabilities - probabilities[:, -1:] / 2).sum(1)
        return bool(top_1_loss.mean() <= share * MAX_TOP_1_LOSS and top_5_loss.mean() <= share * MAX_TOP_5_LOSS)

    def allows_early_stop(self, result: TopK) -> bool:
        error = (result.log_probs[:, 0].exp() - self.probabilities[:, 0]).abs().mean()
        return self.is_good(result, EARLY_STOP_SHARE) and bool(error <= EARLY_STOP_MAX_ERROR)


def settle(scorer: Scorer, features: Tensor, agreement: float | None, least: int) -> BeamReport:
    """Record the cheapest good search for `[n, hidden]` held-out features, and declare the routing fresh."""
    if not len(features) or not (agreement is None or 0 < agreement <= 1):
        raise ValueError(f"a beam needs features, and an agreement above 0 and at most 1; agreement is {agreement}")
    has_enough = len(features) >= LEAST_TO_NARROW
    if agreement is None and not has_enough:
        least = max(least, scorer.plan.default_beam)
    state = scorer.state
    state.refresh()
    comparison = _Comparison(scorer, features, agreement)
    settings = SearchSettings(_narrowest_beam(comparison, least))
    if state.index is IndexState.STALE:
        state.declare(IndexState.FRESH, state.is_trained)
    result = _search_with(comparison, settings)

    if isinstance(scorer, Tree):
        # Early stopping applies only to the adaptive CPU search.
        can_stop_early = features.is_cpu and scorer.method(comparison.k) is Method.ADAPTIVE and not scorer.chosen_beam
        if not comparison.is_good(result):
            result = _search_with(comparison, settings._replace(full_scan=True))
        elif can_stop_early and agreement is None and has_enough:
            result = _stop_as_early_as_is_safe(comparison, settings, result)
    found = (result.labels[:, 0] == comparison.labels[:, 0]).cpu().double().mean()
    return BeamReport(settings.beam_width, float(found), isinstance(scorer, Tree) and scorer.uses_full_scan)


def record_search(scorer: Scorer, settings: SearchSettings) -> None:
    scorer.state.record_fitted(replace(scorer.state.fitted, search=settings))


def _search_with(comparison: _Comparison, settings: SearchSettings) -> TopK:
    record_search(comparison.scorer, settings)
    return comparison.search()


def _narrowest_beam(comparison: _Comparison, least: int) -> int:
    """Return the first good one of the beams 1, 2, 3, 4, 6, 8, 12, ... from `least` on, or else the label count."""
    scorer = comparison.scorer
    plan = scorer.plan
    if plan.has_rows and scorer.state.index is IndexState.ABSENT:
        return plan.num_labels
    beams = sorted({size << shift for shift in range(plan.num_labels.bit_length()) for size in (1, 2, 3)})
    for beam in beams:
        is_eligible = beam >= max(least, comparison.k) and plan.search_pays(beam)
        if is_eligible and comparison.is_good(scorer.beam_topk(comparison.features, comparison.k, beam)):
            return beam
    return plan.num_labels


def _stop_as_early_as_is_safe(comparison: _Comparison, settings: SearchSettings, result: TopK) -> TopK:
    """Raise the early-stop margin until it loses too much. Record the last good one, and return its result."""
    for early_stop in range(1, len(EARLY_STOP_MARGINS)):
        trial = settings._replace(early_stop=early_stop)
        trial_result = _search_with(comparison, trial)
        if not comparison.allows_early_stop(trial_result):
            break
        settings = trial
        result = trial_result
    record_search(comparison.scorer, settings)
    return result
