"""What a calibrated model can promise: for each precision, the score from which its decisions have it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from ..messages import worded

MORE_VALIDATION = "train on more rows, or run `hf-mixradix update` with a larger --validation-file"
PRECISIONS = (0.5, 0.55, 0.6, 0.65, *(percent / 100 for percent in range(70, 100)), 0.995, 0.999)
TEST_STARTS = (1 / 16, 1 / 4, 1 / 2)
"""Shares of the examples, from the surest, at which the testing of thresholds starts afresh. It also starts where it
can first succeed, and each start has an equal part of the chance of error."""


class PrecisionLevel(NamedTuple):
    """The score from which decisions have a precision."""

    precision: float
    threshold: float
    coverage: float
    """The share of the held-out examples that get a decision."""
    observed: float
    """The share of those decisions that are right."""
    parent_threshold: float | None = None
    """For the other examples, the score from which an ancestor has the precision; None if there is none."""
    parent_coverage: float = 0.0


@dataclass(frozen=True)
class Calibration:
    """What `model.calibrate` found. It describes inputs that are like the held-out examples."""

    rows: int
    """The number of those examples."""
    confidence: float
    """The chance, over their draw, that a level's precision holds."""
    error: float
    """The expected calibration error of the top score."""
    top_k: int
    """The labels that a decision looks at."""
    levels: Sequence[PrecisionLevel]
    """Those of `PRECISIONS` that can be promised, ascending."""
    extra_rows: list[str] = field(default_factory=list)
    """Which of `others` and `repeats` were given too. The held-out examples alone would promise too much."""
    independence: float = 1.0
    """The share of those examples that counted as independent draws, given repeated texts and very rare labels."""
    label_exposure: dict[str, int] | None = None
    """By label id, about how many of those examples' decisions its removal could change. Format 2 lacks it."""
    hierarchy: str | None = None
    """A hash of the labels' ancestors, for which the levels' `parent_threshold`s were found. Format 2 lacks it."""
    cascade_margin: float | None = None
    """A hybrid model's n-grams answer alone where their two best logits are this far apart. See `fitting.cascade`."""

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Calibration":
        columns = [saved["levels"][name] for name in PrecisionLevel._fields]
        levels = [PrecisionLevel(*values) for values in zip(*columns, strict=True)]
        for level in levels:
            if not 0 < level.threshold <= 1 or not 0 < (level.parent_threshold or 1) < math.inf:
                raise ValueError(f"the threshold for a precision of {level.precision} is no probability")
        if not 0 < (saved.get("cascade_margin") or 1) < math.inf:
            raise ValueError("cascade_margin must be a positive number")
        values = {each.name: saved[each.name] for each in fields(cls) if each.name in saved}
        return cls(**{**values, "levels": levels})

    def to_dict(self) -> dict[str, Any]:
        columns = {name: [getattr(level, name) for level in self.levels] for name in PrecisionLevel._fields}
        return vars(self) | {"levels": columns}

    def level(self, precision: float) -> PrecisionLevel:
        """Return the level for a precision, or for the next higher one of `PRECISIONS`."""
        is_number = isinstance(precision, int | float) and not isinstance(precision, bool)
        if not is_number or not 0 < precision <= PRECISIONS[-1]:
            raise ValueError(f"precision is {precision!r}, but must be above 0 and at most {PRECISIONS[-1]}")
        for level in self.levels:
            if level.precision >= precision - 1e-9:
                return level
        raise ValueError(
            f"this model cannot promise a precision of {precision:g}: {self._why_not(precision)}. {self._best_offer()}"
        )

    def _why_not(self, precision: float) -> str:
        needed = least_decisions(max(precision, PRECISIONS[0]), self.confidence)
        if self.rows < needed:
            return f"that takes at least {needed:,} held-out rows, and it was calibrated on {self.rows:,}"
        if (distinct := round(self.rows * self.independence)) < needed:
            return f"that takes at least {needed:,} different held-out rows, and only {distinct:,} of its own count so"
        return f"even the surest of its {self.rows:,} held-out rows are not right often enough to show it"

    def _best_offer(self) -> str:
        if not self.levels:
            return "It can promise no precision; " + worded("calibrate it on more rows", MORE_VALIDATION)
        best = self.levels[-1]
        return f"The most that it can promise is {best.precision:g}, for about {best.coverage:.0%} of the rows"


def least_decisions(precision: float, confidence: float) -> int:
    """Return how many decisions, all of them right, it takes to show a precision."""
    chance_of_error = (1 - confidence) / (len(TEST_STARTS) + 1)
    return math.ceil(math.log(chance_of_error) / math.log(precision))
