"""Deciding which rows can be labelled at a promised precision, and leaving the others to people."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..codes.taxonomy import ancestors

PRECISIONS = (0.5, 0.55, 0.6, 0.65, *(percent / 100 for percent in range(70, 100)), 0.995, 0.999)
STARTS = (1 / 16, 1 / 4, 1 / 2)
"""Shares of the rows, from the surest, at which testing starts afresh. It also starts where it can first succeed."""
MOST_TESTS = 200
DIGITS = 6


class PrecisionLevel(NamedTuple):
    """The score from which decisions have a precision."""

    precision: float
    threshold: float
    coverage: float
    """The share of the held-out rows that get a decision."""
    observed: float
    """The share of those decisions that are right."""
    parent_threshold: float | None = None
    """For the other rows, the score from which an ancestor has the precision; None if there is none."""
    parent_coverage: float = 0.0


@dataclass(frozen=True)
class Calibration:
    """What `model.calibrate` found. It describes inputs that are like the held-out rows."""

    rows: int
    confidence: float
    """The chance, over the draw of the held-out rows, that a level's precision holds."""
    error: float
    """The expected calibration error of the top score."""
    top_k: int
    """The labels that a decision looks at."""
    levels: Sequence[PrecisionLevel]
    """Those of `PRECISIONS` that can be promised, ascending."""
    weights: str | None
    """A digest of the weights that all this is true of."""
    extra_rows: list[str] = field(default_factory=list)
    """Which of `others` and `repeats` were given too. The held-out rows alone would promise too much."""

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Calibration":
        columns = (saved["levels"][name] for name in PrecisionLevel._fields)
        return cls(**{**saved, "levels": list(map(PrecisionLevel, *columns))})

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "levels": {name: [getattr(one, name) for one in self.levels] for name in PrecisionLevel._fields}
        }

    def level(self, precision: float) -> PrecisionLevel:
        """Return the level for a precision, or for the next higher one of `PRECISIONS`."""
        if isinstance(precision, bool) or not isinstance(precision, int | float) or not 0 < precision <= PRECISIONS[-1]:
            raise ValueError(f"precision is {precision!r}, but must be above 0 and at most {PRECISIONS[-1]}")
        if found := next((level for level in self.levels if level.precision >= precision - 1e-9), None):
            return found
        why = f"even the surest of its {self.rows:,} held-out rows are not right often enough to show it"
        if self.rows < (needed := least_rows(max(precision, PRECISIONS[0]), self.confidence)):
            why = f"that takes at least {needed:,} held-out rows, and it was calibrated on {self.rows:,}"
        best = "It can promise no precision; calibrate it on more rows"
        if self.levels:
            top = self.levels[-1]
            best = f"The most that it can promise is {top.precision:g}, for about {top.coverage:.0%} of the rows"
        raise ValueError(f"this model cannot promise a precision of {precision:g}: {why}. {best}")


def least_rows(precision: float, confidence: float) -> int:
    """Return how many decisions, all of them right, it takes to show a precision."""
    return math.ceil(math.log((1 - confidence) / (len(STARTS) + 1)) / math.log(precision))


def lowest_threshold(scores: Tensor, wrong_scores: Tensor, precision: float, confidence: float) -> float | None:
    """Return the lowest threshold that exact binomial tests show to have a precision, or None.

    Thresholds are tested from the highest down. A test that passes hands its chance of error on to the next, one
    that fails loses it, and each start adds an equal share, so the chance that any passes wrongly stays as stated.

    Args:
        scores: `[n]`: the highest threshold at which each row gets a decision.
        wrong_scores: `[n]`: the highest at which that decision is wrong; below 0 if it never is.
    """
    ordered, wrong = scores.double().sort().values, wrong_scores.double().sort().values
    if (first := least_rows(precision, confidence)) > (n := len(ordered)):
        return None
    starts = [first, *(max(first, math.ceil(share * n)) for share in STARTS)]
    sizes = sorted({*starts, *range(first, n, n // MOST_TESTS + 1), n})
    allowed, found = 0.0, None
    for size in sizes:
        threshold = math.floor(ordered[n - size] * 10**DIGITS) / 10**DIGITS
        decided, errors = (n - int(torch.searchsorted(values, threshold)) for values in (ordered, wrong))
        allowed += starts.count(size) * (1 - confidence) / len(starts)
        if allowed and threshold > 0 and _chance_of_so_few(errors, decided, 1 - precision) <= allowed:
            found = threshold
        else:
            allowed = 0
    return found


def _chance_of_so_few(errors: int, trials: int, rate: float) -> float:
    binomial = torch.distributions.Binomial(trials, torch.tensor(rate, dtype=torch.float64), validate_args=False)
    return float(binomial.log_prob(torch.arange(errors + 1, dtype=torch.float64)).exp().sum())


def ancestor_scores(names: Sequence[str], scores: Sequence[float], parents: Mapping[str, str]) -> dict[str, float]:
    """Return the best label's ancestors, the deepest first, each with the sum of the listed scores at or below it."""
    sums = dict.fromkeys(ancestors(names[0], parents), 0.0)
    for name, score in zip(names, scores, strict=True):
        for node in sums.keys() & {name, *ancestors(name, parents)}:
            sums[node] += score
    return sums


def decision(
    names: Sequence[str],
    scores: Sequence[float],
    level: PrecisionLevel,
    multi_label: bool,
    parents: Mapping[str, str] | None,
) -> str | list[str] | None:
    """Return the decision for one row's `top_k` labels, best first. With `parents`, it may be an ancestor."""
    if scores[0] >= level.threshold:
        return (
            [n for n, score in zip(names, scores, strict=True) if score >= level.threshold] if multi_label else names[0]
        )
    if not parents or level.parent_threshold is None:
        return None
    above = ancestor_scores(names, scores, parents)
    return next((node for node, score in above.items() if score >= level.parent_threshold), None)
