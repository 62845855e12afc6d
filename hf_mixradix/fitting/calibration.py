"""Calibrating a model: making its scores probabilities, and finding the thresholds that keep each precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..codes.taxonomy import ancestors
from ..heads.head import MixedRadixClassificationHead
from ..heads.promises import PRECISIONS, Calibration
from ..heads.tree.earlier import EarlierLogits
from ..heads.tree.rescaling import Sample, rescale
from ..messages import worded
from ..models.network import MixedRadixNetwork
from .cascade import can_cascade, cascaded, choose_margin, without_backbone
from .decisions import ancestor_scores, hierarchy_hash
from .encoded import EncodedExamples
from .learnt import as_before, earlier_logits
from .metrics import BLOCK_SIZE, Rankings, decision_top_k, rank_labels
from .thresholds import Outcomes, precision_level


class Fold(NamedTuple):
    """A head, and held-out examples that it has not learnt."""

    head: MixedRadixClassificationHead
    features: Tensor
    """`[n, hidden]`."""
    labels: Tensor
    """`[n, most]`, as in `Rankings`."""
    earlier: EarlierLogits | None = None
    """Of any that it has since learnt as corrections. They are scored as they were."""

    def rankings(self, k: int | None = None, exact: bool = False) -> Rankings:
        present = rank_labels(self.head, self.features, self.labels, k, exact)
        return present if self.earlier is None else as_before(present, self.head, self.features, self.earlier)


@dataclass(frozen=True)
class Evidence:
    """What a calibration rests on."""

    folds: Sequence[Fold]
    """Of the model's own head, or of heads that were trained as it was on part of its examples."""
    repeats: Fold | None = None
    """As for `calibrate`."""
    independence: float = 1.0
    """The share of all those that count as independent draws."""
    cascade_margin: float | None = None
    """That of the cascade whose features the folds hold."""

    def rankings(self, k: int | None = None, exact: bool = False) -> Rankings:
        return Rankings.concatenate([fold.rankings(k, exact) for fold in self.folds])


def can_calibrate(model: MixedRadixNetwork) -> bool:
    """The bound needs independent examples, which the positions of one sequence are not."""
    return not model.is_per_position and not model.can_generate()


def check_can_calibrate(model: MixedRadixNetwork, confidence: float) -> None:
    if not can_calibrate(model):
        raise ValueError("calibrate is for models that label a whole input, but this one labels each position")
    if not isinstance(confidence, float) or not 0.5 <= confidence < 1:
        raise ValueError(f"confidence is {confidence!r}, but must be at least 0.5 and less than 1")


def check_not_learnt(model: MixedRadixNetwork, held_out: EncodedExamples, is_repeat: Tensor | None = None) -> None:
    """Refuse held-out examples that are all corrections. Call it before the model is changed.

    Args:
        is_repeat: `[n]`: those that repeat a correction which is yet to be learnt.
    """
    is_learnt = torch.zeros(len(held_out), dtype=torch.bool) if is_repeat is None else is_repeat
    earlier = earlier_logits(model, held_out.hashes)
    if earlier is not None:
        is_learnt = is_learnt | earlier.is_learnt
    if is_learnt.all():
        name = worded("held_out", "--validation-file")
        raise ValueError(f"all {len(held_out):,} rows of {name} repeat a correction; give a sample of others")


@torch.no_grad()
def with_cascade(model: MixedRadixNetwork, evidence: Evidence) -> Evidence:
    """Return the evidence as a cascade would serve it, if the model can have one that loses little."""
    if not can_cascade(model):
        return evidence
    first_folds = [fold._replace(features=without_backbone(model, fold.features)) for fold in evidence.folds]
    heads = [fold.head for fold in first_folds]
    first_stages = [fold.features for fold in first_folds]
    margin = choose_margin(heads, first_stages, Evidence(first_folds).rankings(), evidence.rankings())

    def served(fold: Fold) -> Fold:
        blocks = [cascaded(model, block, margin, fold.head) for block in fold.features.split(BLOCK_SIZE)]
        return fold._replace(features=torch.cat(blocks))

    repeats = None if evidence.repeats is None else served(evidence.repeats)
    return replace(evidence, folds=list(map(served, evidence.folds)), repeats=repeats, cascade_margin=margin)


@torch.no_grad()
def fit_calibration(model: MixedRadixNetwork, evidence: Evidence, confidence: float) -> Calibration:
    """Rescale a tree, find the thresholds, and put them in the model's record."""
    check_can_calibrate(model, confidence)
    head = model.head
    margin = evidence.cascade_margin
    if head.plan.has_rows:
        row_norm = head.tree.median_row_norm
        samples = [Sample(fold.head.tree, fold.features, fold.labels, fold.earlier) for fold in evidence.folds]
        rescale(head.tree, samples)
        if dist.is_initialized():
            head.broadcast()
        if margin is not None:  # The temperature has scaled every logit.
            margin *= head.tree.median_row_norm / row_norm

    k = min(decision_top_k(head.plan.multi_label), head.num_labels)
    ranked = evidence.rankings(k, exact=True)
    populations = [ranked]
    if evidence.repeats is not None:
        populations.append(Rankings.concatenate([ranked, evidence.repeats.rankings(k, exact=True)]))
    outcomes = [Outcomes(each.top_scores, each.wrong_scores) for each in populations]
    backed_off = _ancestor_outcomes(model, ranked)
    levels = [
        precision_level(precision, confidence, outcomes, backed_off, evidence.independence, head.plan.has_rows)
        for precision in PRECISIONS
    ]

    has_no_known_label = ((ranked.labels < 0) | (ranked.labels >= head.num_labels)).all(1)
    extra = {"others": (ranked.has_unseen_label & has_no_known_label).any(), "repeats": evidence.repeats is not None}
    calibration = Calibration(
        rows=len(ranked),
        confidence=confidence,
        error=ranked.calibration_error,
        top_k=k,
        levels=[level for level in levels if level is not None],
        extra_rows=[name for name, is_given in extra.items() if is_given],
        independence=evidence.independence,
        label_exposure=_label_exposure(ranked),
        hierarchy=None if backed_off is None else hierarchy_hash(model),
        cascade_margin=margin,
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


def _label_exposure(ranked: Rankings) -> dict[str, int]:
    """Count, for each label, the examples that it is first for, and its probabilities where it is a runner-up."""
    weights = ranked.scores.clone()
    weights[:, 0] = 1
    if ranked.multi_label:  # A label's removal leaves the other labels of a decision as they are.
        weights[:, 1:] = 0
    is_label = ranked.top >= 0
    totals = ranked.top[is_label].bincount(weights[is_label]).round().long()
    return {str(label): count for label, count in enumerate(totals.tolist()) if count}
