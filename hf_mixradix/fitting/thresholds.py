"""Finding the score from which decisions have a precision, by exact binomial tests on held-out outcomes."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..heads.promises import TEST_STARTS, Calibration, PrecisionLevel, least_decisions

# Chosen by hand.
MOST_TESTS = 200
"""Thresholds that are tried for one precision."""
MAX_SHORTFALL = 0.5
"""No threshold is further than this below its precision. Sure repeats would otherwise carry mere guesses along."""
THRESHOLD_DECIMALS = 6
ROUNDING_MARGIN = 1e-4
"""A threshold lies this share below a held-out score, so that rounding does not settle whether that input passes."""

# Tuned on banking77, onet and icd10cm, each trained without about a tenth of its labels.
MAX_RISK_RATIO = 5
"""By its own probability, no decision is more than this many times as likely to be wrong as its precision allows.

Where held-out examples are easy, they would pass a low threshold, and so would most texts whose label is missing.
"""
MAX_FLOOR = 0.75
"""That rule raises no threshold above this."""


class Outcomes(NamedTuple):
    """How some examples' decisions depend on the threshold. Both are `[n]`."""

    scores: Tensor
    """The highest threshold at which an example gets a decision."""
    wrong_scores: Tensor
    """The highest at which that decision is wrong; below 0 if it never is."""


def precision_level(
    precision: float,
    confidence: float,
    populations: list[Outcomes],
    backed_off: Outcomes | None,
    independence: float,
    are_probabilities: bool,
) -> PrecisionLevel | None:
    """Return the level that holds for every population, with its figures on the first; None if there is none."""
    floor = probability_floor(precision) if are_probabilities else 0.0
    threshold = 0.0
    for outcomes in populations:
        found = lowest_threshold(*outcomes, precision, confidence, independence, floor)
        if found is None:
            return None
        threshold = max(threshold, found)
    scores, wrong_scores = populations[0]
    decided = int((scores >= threshold).sum())
    errors = int((wrong_scores >= threshold).sum())
    level = PrecisionLevel(
        precision, threshold, round(decided / len(scores), 4), round(1 - errors / max(1, decided), 4)
    )
    if backed_off is None:
        return level

    undecided = Outcomes(*(values[scores < threshold] for values in backed_off))
    parent_threshold = lowest_threshold(*undecided, precision, confidence, independence, floor)
    if parent_threshold is None:
        return level
    parent_coverage = int((undecided.scores >= parent_threshold).sum()) / len(scores)
    return level._replace(parent_threshold=parent_threshold, parent_coverage=round(parent_coverage, 4))


def probability_floor(precision: float) -> float:
    """Return the least threshold for a precision, on scores that were calibrated as probabilities."""
    return min(MAX_FLOOR, 1 - MAX_RISK_RATIO * (1 - precision))


def lowest_threshold(
    scores: Tensor,
    wrong_scores: Tensor,
    precision: float,
    confidence: float,
    independence: float = 1.0,
    floor: float = 0.0,
) -> float | None:
    """Return the lowest threshold that exact binomial tests show to have a precision, or None.

    This is fixed-sequence testing from several starts. Thresholds are tested from the highest down. A test that passes
    hands its chance of error on to the next, one that fails loses it, and each start adds an equal share, so the chance
    that any passes wrongly stays as stated.

    Args:
        scores, wrong_scores: As in `Outcomes`.
        independence: The share of the examples that count as independent draws.
        floor: No lower threshold is tried.
    """
    scores = scores.double().sort().values
    wrong_scores = wrong_scores.double().sort().values
    n = len(scores)
    first = math.ceil(least_decisions(precision, confidence) / independence)
    if first > n:
        return None
    starts = [first, *(max(first, math.ceil(share * n)) for share in TEST_STARTS)]
    floor = round(max(floor, precision - MAX_SHORTFALL), THRESHOLD_DECIMALS)
    significance = 0.0
    lowest = None
    for size in sorted({*starts, *range(first, n, n // MOST_TESTS + 1), n}):
        threshold = (1 - ROUNDING_MARGIN) * float(scores[n - size])
        threshold = math.floor(threshold * 10**THRESHOLD_DECIMALS) / 10**THRESHOLD_DECIMALS
        threshold = max(threshold, floor)
        decided = n - int(torch.searchsorted(scores, threshold))
        errors = n - int(torch.searchsorted(wrong_scores, threshold))
        significance += starts.count(size) * (1 - confidence) / len(starts)
        if significance and threshold > 0 and _p_value(errors, decided, precision, independence) <= significance:
            lowest = threshold
        else:
            significance = 0
    return lowest


def _p_value(errors: int, decisions: int, precision: float, independence: float) -> float:
    """Return the chance of so few errors if the decisions' precision were no higher than `precision`."""
    trials = math.floor(decisions * independence + 1e-9)
    errors = min(trials, math.ceil(errors * independence - 1e-9))
    error_rate = torch.tensor(1 - precision, dtype=torch.float64)
    binomial = torch.distributions.Binomial(trials, error_rate, validate_args=False)
    return float(binomial.log_prob(torch.arange(errors + 1, dtype=torch.float64)).exp().sum())


def after_removal(calibration: Calibration, removed: Collection[int]) -> Calibration | None:
    """Return what can still be promised once these labels are removed, or None if that is not known or is nothing.

    Every held-out decision that the removal could change is counted as wrong. Each precision then takes the lowest
    threshold, of its own or of a higher precision, that still passes its test.
    """
    if calibration.label_exposure is None:
        return None
    exposure = dict(calibration.label_exposure)
    changed = sum(exposure.pop(str(label), 0) for label in removed)
    significance = (1 - calibration.confidence) / (len(TEST_STARTS) + 1)
    if not changed:
        return replace(calibration, label_exposure=exposure)
    levels = []
    for index, wanted in enumerate(calibration.levels):
        for level in calibration.levels[index:]:
            decided = round(level.coverage * calibration.rows)
            errors = min(decided, round((1 - level.observed) * decided) + changed)
            if _p_value(errors, decided, wanted.precision, calibration.independence) <= significance:
                levels.append(PrecisionLevel(wanted.precision, level.threshold, level.coverage, 1 - errors / decided))
                break
    return replace(calibration, levels=levels, label_exposure=exposure) if levels else None
