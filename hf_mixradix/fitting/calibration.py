"""Calibrating a model: making its scores probabilities, and finding the thresholds that keep each precision."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..codes.taxonomy import ancestors
from ..heads.promises import PRECISIONS, TEST_STARTS, Calibration, PrecisionLevel, least_decisions
from ..heads.tree.rescaling import rescale
from ..models.network import MixedRadixNetwork
from .decisions import ancestor_scores
from .metrics import Rankings, decision_top_k, rank_labels

MOST_TESTS = 200
"""Thresholds that are tried for one precision."""
THRESHOLD_DECIMALS = 6


class Outcomes(NamedTuple):
    """How some examples' decisions depend on the threshold. Both are `[n]`."""

    scores: Tensor
    """The highest threshold at which an example gets a decision."""
    wrong_scores: Tensor
    """The highest at which that decision is wrong; below 0 if it never is."""


def can_calibrate(model: MixedRadixNetwork) -> bool:
    """The bound needs independent examples, which the positions of one sequence are not."""
    return not model.is_per_position and not model.can_generate()


def check_can_calibrate(model: MixedRadixNetwork, confidence: float) -> None:
    if not can_calibrate(model):
        raise ValueError("calibrate is for models that label a whole input, but this one labels each position")
    if not isinstance(confidence, float) or not 0.5 <= confidence < 1:
        raise ValueError(f"confidence is {confidence!r}, but must be at least 0.5 and less than 1")


@torch.no_grad()
def fit_calibration(
    model: MixedRadixNetwork, held_out: Sequence[Tensor], repeats: Sequence[Tensor] | None, confidence: float
) -> Calibration:
    """Rescale a tree, find the thresholds, and put them in the model's record.

    Args:
        held_out, repeats: Each is `[n, hidden]` features and their `[n, most]` labels.
    """
    check_can_calibrate(model, confidence)
    head = model.head
    features, labels = held_out
    if head.plan.has_rows:
        rescale(head.tree, features.to(head.device, head.tree.dtype), labels.to(head.device))
        if dist.is_initialized():
            head.broadcast()

    k = min(decision_top_k(head.plan.multi_label), head.num_labels)
    ranked = rank_labels(head, features, labels, k, exact=True)
    populations = [ranked]
    if repeats is not None:
        populations.append(Rankings.concatenate([ranked, rank_labels(head, repeats[0], repeats[1], k, exact=True)]))
    outcomes = [Outcomes(each.top_scores, each.wrong_scores) for each in populations]
    backed_off = _ancestor_outcomes(model, ranked)
    levels = [_precision_level(precision, confidence, outcomes, backed_off) for precision in PRECISIONS]

    has_no_known_label = ((labels < 0) | (labels >= head.num_labels)).all(1)
    extra = {"others": (ranked.has_unseen_label & has_no_known_label).any(), "repeats": repeats is not None}
    calibration = Calibration(
        rows=len(labels),
        confidence=confidence,
        error=ranked.calibration_error,
        top_k=k,
        levels=[level for level in levels if level is not None],
        extra_rows=[name for name, is_given in extra.items() if is_given],
    )
    model.record_fitted(replace(model.fitted, calibration=calibration))
    return calibration


def _ancestor_outcomes(model: MixedRadixNetwork, ranked: Rankings) -> Outcomes | None:
    """Return the outcomes of decisions that back off to an ancestor, if the model has any to back off to."""
    parents = model.config.code_book.parents
    if ranked.multi_label or not parents:
        return None
    names = model.config.labels_by_id
    outcomes = []
    for ids, scores, label in zip(
        ranked.top.tolist(), ranked.scores.tolist(), ranked.labels[:, 0].tolist(), strict=True
    ):
        candidates = ancestor_scores({names[i]: score for i, score in zip(ids, scores, strict=True) if i >= 0}, parents)
        right = {names[label], *ancestors(names[label], parents)} if label in names else set()
        wrong_scores = [score for name, score in candidates.items() if name not in right]
        outcomes.append([max(candidates.values(), default=0), max(wrong_scores, default=-1)])
    return Outcomes(*torch.tensor(outcomes, dtype=torch.float64).T)


def _precision_level(
    precision: float, confidence: float, populations: list[Outcomes], backed_off: Outcomes | None
) -> PrecisionLevel | None:
    """Return the level that holds for every population, with its figures on the first; None if there is none."""
    threshold = 0.0
    for outcomes in populations:
        found = lowest_threshold(*outcomes, precision, confidence)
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
    parent_threshold = lowest_threshold(*undecided, precision, confidence)
    if parent_threshold is None:
        return level
    parent_coverage = int((undecided.scores >= parent_threshold).sum()) / len(scores)
    return level._replace(parent_threshold=parent_threshold, parent_coverage=round(parent_coverage, 4))


def lowest_threshold(scores: Tensor, wrong_scores: Tensor, precision: float, confidence: float) -> float | None:
    """Return the lowest threshold that exact binomial tests show to have a precision, or None.

    This is fixed-sequence testing from several starts. Thresholds are tested from the highest down. A test that passes
    hands its chance of error on to the next, one that fails loses it, and each start adds an equal share, so the chance
    that any passes wrongly stays as stated.

    Args:
        scores, wrong_scores: As in `Outcomes`.
    """
    scores = scores.double().sort().values
    wrong_scores = wrong_scores.double().sort().values
    n = len(scores)
    first = least_decisions(precision, confidence)
    if first > n:
        return None
    starts = [first, *(max(first, math.ceil(share * n)) for share in TEST_STARTS)]
    significance = 0.0
    lowest = None
    for size in sorted({*starts, *range(first, n, n // MOST_TESTS + 1), n}):
        threshold = math.floor(scores[n - size] * 10**THRESHOLD_DECIMALS) / 10**THRESHOLD_DECIMALS
        decided = n - int(torch.searchsorted(scores, threshold))
        errors = n - int(torch.searchsorted(wrong_scores, threshold))
        significance += starts.count(size) * (1 - confidence) / len(starts)
        if significance and threshold > 0 and _binomial_cdf(errors, decided, 1 - precision) <= significance:
            lowest = threshold
        else:
            significance = 0
    return lowest


def _binomial_cdf(errors: int, trials: int, rate: float) -> float:
    binomial = torch.distributions.Binomial(trials, torch.tensor(rate, dtype=torch.float64), validate_args=False)
    return float(binomial.log_prob(torch.arange(errors + 1, dtype=torch.float64)).exp().sum())
