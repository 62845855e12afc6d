"""Deciding which inputs can be labelled at a promised precision, and leaving the others to people."""

from collections.abc import Mapping

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from ..backbones.batches import Batch
from ..codes.taxonomy import ancestors
from ..heads.scorer import TopK
from ..heads.torch_utils import without_training_mode
from ..heads.tree.policy import NORMALISER_K
from ..messages import option_name, worded
from ..models.network import MixedRadixNetwork
from .cascade import cascade_margin, cascaded
from .masks import LabelMask, label_mask
from .rulings import Rulings, rulings_of_tokens, under_mask

Decision = str | list[str] | None
"""A label or its ancestor; a multi-label model's labels; or None, which leaves the input to people."""
Ids = NDArray[np.int64]
Scores = NDArray[np.float64]
Allowed = NDArray[np.bool_]
"""`[1 or n, labels]`: one mask for all inputs, or one for each."""

# Twice the worst error on n-gram models of icd10cm and tib, with short and random texts too, and on synthetic heads.
SEARCH_ERROR = (0.95, 1.05)
"""The least and the most that an exact score is, over a full scan's estimate of it."""


class Decider:
    """Decides for `[n, hidden]` features, by the thresholds that the model had when this was built.

    Its decisions are those of exact scoring, whatever the search's settings, so every device and an export agree.

    A mask takes the labels that it forbids out of an input's best ones, and the rest keep their unmasked scores. The
    thresholds were found without masks, and a share among a few allowed labels would pass them too easily. An input
    backs off as it would without a mask, unless that allows no label below the ancestor, so only errors are taken out.

    Building one is cheap. It raises a ValueError if the model cannot promise the precision.
    """

    def __init__(self, model: MixedRadixNetwork, precision: float, back_off: bool = False) -> None:
        self.model = model
        self.head = model.head
        calibration = model.calibration
        if calibration is None:
            why = "has changed since it was" if self.head.scorer.state.was_calibrated else "was not"
            raise ValueError(f"this model {why} calibrated; {_how_to_calibrate()}, or train with held-out rows")
        self.level = calibration.level(precision)
        self.top_k = calibration.top_k
        self.names = model.config.labels_by_id
        self.multi_label = self.head.plan.multi_label
        self.parents = model.config.code_book.parents if back_off else {}
        if back_off and (self.multi_label or not self.parents):
            parents = worded("label_parents", "parents in its --label-file")
            raise ValueError(f"{option_name('back_off')} needs a model with one label a row and with {parents}")
        if back_off and calibration.hierarchy not in (None, hierarchy_hash(model)):
            raise ValueError(
                f"the labels' parents have changed since this model was calibrated; for {option_name('back_off')}, "
                f"{_how_to_calibrate()}"
            )

    def __call__(self, features: Tensor, mask: LabelMask | None = None) -> list[Decision]:
        allowed = None if mask is None else label_mask(self.model, mask, len(features)).numpy()
        return self._decide(features, allowed)

    def with_topk(self, features: Tensor, k: int, mask: LabelMask | None = None) -> tuple[TopK, list[Decision]]:
        """Return the head's `topk` and the decisions. A label that is decided on is its input's first."""
        if mask is None:
            top, decisions = self._search(features, k, None)
            return type(top)(top.log_probs[:, :k], top.labels[:, :k]), decisions

        mask = label_mask(self.model, mask, len(features))
        decisions = self._decide(features, mask.numpy())
        # The allowed labels may lie below those that a decision looks at, so they need a search of their own.
        top = self.head.topk(features, k, mask=mask)
        first_labels = top.labels.numpy(force=True)[:, 0].tolist()
        missed = [index for index, label in enumerate(first_labels) if not self._agrees(label, decisions[index])]
        if missed:
            their_masks = torch.from_numpy(_masks_of(mask.numpy(), missed))
            again = self.head.topk(features[missed], k, full_scan=True, mask=their_masks)
            top.log_probs[missed], top.labels[missed] = again
        return top, decisions

    def obey(self, rulings: Rulings, decisions: list[Decision]) -> None:
        """Put the rulings in place of their inputs' decisions."""
        for index, ruling in rulings.items():
            names = [self.names[label] for label in ruling.labels]
            if names:
                decisions[index] = names if self.multi_label else names[0]
            else:
                decisions[index] = ruling.group if self.parents else None

    def could_change(self, features: Tensor, error: float) -> list[int]:
        """Return the inputs whose decision, under any mask, could change if each score's log-odds moved by `error`."""
        ids, scores = self._candidates(features, self._search(features, self.top_k, None)[0])
        least = _shifted(scores, -error)
        most = _shifted(scores, error)
        threshold = self.level.threshold
        is_unsure = np.count_nonzero((least < threshold) & (threshold <= most), axis=1) > 0
        could_swap = most[:, 1:] > least[:, :-1]
        if not self.multi_label:
            is_unsure |= (could_swap & (threshold <= most[:, 1:])).any(1)

        parent_threshold = self.level.parent_threshold
        if self.parents and parent_threshold is not None:
            lowest, highest = _shifted(np.array([parent_threshold]), np.array([-error, error]))
            for index in np.flatnonzero(~is_unsure & (scores[:, 0] < threshold)).tolist():
                contenders = np.flatnonzero(most[index] > least[index, 0]).tolist()
                ancestors_found = {
                    self._ancestor(np.roll(ids[index], -first).tolist(), np.roll(scores[index], -first).tolist(), bound)
                    for first in contenders
                    for bound in (lowest, highest)
                }
                is_unsure[index] = len(ancestors_found) > 1
        return np.flatnonzero(is_unsure).tolist()

    def _decide(self, features: Tensor, allowed: Allowed | None) -> list[Decision]:
        decisions = self._search(features, self.top_k, allowed)[1]
        if allowed is None or not self.parents:
            return decisions
        key = ("descendants", self.model.config.code_book.digest)
        below = self.head.scorer.state.cached(key, _labels_below, self.names, self.parents)
        masks = np.broadcast_to(allowed, (len(decisions), allowed.shape[1]))
        for index, decision in enumerate(decisions):
            if isinstance(decision, str) and decision in below and not masks[index, below[decision]].any():
                decisions[index] = None
        return decisions

    def _agrees(self, first_label: int, decision: Decision) -> bool:
        if decision is None:
            return True
        name = self.names[first_label]
        if isinstance(decision, list):
            return decision[0] == name
        return decision == name or decision in ancestors(name, self.parents)

    def _search(self, features: Tensor, k: int, allowed: Allowed | None) -> tuple[TopK, list[Decision]]:
        """Return the best of all labels, at least `k` of them, and the decisions that the first `top_k` give."""
        head = self.head
        k = max(k, self.top_k)
        if head.plan.has_rows:
            k = min(max(k, NORMALISER_K), head.num_labels)
        top = head.topk(features, k, full_scan=not self._beam_suffices())
        ids, scores = self._candidates(features, top)
        if top.exact or not head.plan.has_rows:  # Only a tree estimates the scores of the labels that it finds.
            return top, self._decisions(ids, scores, allowed)

        least = SEARCH_ERROR[0] * scores
        most = SEARCH_ERROR[1] * scores
        decisions = self._decisions(ids, least, allowed)
        hopeful = self._decisions(ids, most, allowed)
        unsure = [index for index, decision in enumerate(decisions) if decision != hopeful[index]]
        if allowed is not None and self.parents:  # A forbidden label may give none at both ends, and back off between.
            is_near = (least[:, 0] < self.level.threshold) & (self.level.threshold <= most[:, 0])
            unsure = sorted({*unsure, *np.flatnonzero(is_near).tolist()})
        if unsure:
            exact = head.topk(features[unsure], k, exact=True)
            top.log_probs[unsure], top.labels[unsure] = exact
            their_masks = None if allowed is None else _masks_of(allowed, unsure)
            exact_decisions = self._decisions(*self._candidates(features[unsure], exact), their_masks)
            for index, decision in zip(unsure, exact_decisions, strict=True):
                decisions[index] = decision
        return top, decisions

    def _beam_suffices(self) -> bool:
        """Whether the head's own beam search finds every label that reaches the threshold.

        Unless the head is a tree, such a label's prefixes reach it too, and at most `1 / threshold` of a level's can.
        """
        head = self.head
        return not head.plan.has_rows and not self.parents and head.beam_width * self.level.threshold >= 1

    def _candidates(self, features: Tensor, top: TopK) -> tuple[Ids, Scores]:
        """Return `[n, top_k]` labels and their probabilities."""
        ids = top.labels.numpy(force=True)[:, : self.top_k]
        scores = np.exp(top.log_probs.numpy(force=True)[:, : self.top_k], dtype=np.float64)
        scores *= features.any(1, keepdim=True).numpy(force=True)  # A text with no known n-gram is never decided.
        return ids, scores

    def _decisions(self, ids: Ids, scores: Scores, allowed: Allowed | None) -> list[Decision]:
        allowed_scores = scores if allowed is None else scores * _is_allowed(ids, allowed)
        decisions = list(map(self._labels, ids.tolist(), allowed_scores.tolist()))
        parent_threshold = self.level.parent_threshold
        if self.parents and parent_threshold is not None:
            # That threshold was found on the inputs that get no label without a mask, so only those back off.
            for index in np.flatnonzero(scores[:, 0] < self.level.threshold).tolist():
                decisions[index] = self._ancestor(ids[index].tolist(), scores[index].tolist(), parent_threshold)
        return decisions

    def _labels(self, ids: list[int], scores: list[float]) -> Decision:
        """Decide for one input, from its best labels and their probabilities, best first; 0 for a forbidden one."""
        threshold = self.level.threshold
        if scores[0] >= threshold and not self.multi_label:
            return self.names[ids[0]]
        passed = [self.names[label] for label, score in zip(ids, scores, strict=True) if score >= threshold]
        if not passed:
            return None
        return passed if self.multi_label else passed[0]

    def _ancestor(self, ids: list[int], scores: list[float], threshold: float) -> str | None:
        named = {self.names[label]: score for label, score in zip(ids, scores, strict=True) if score}
        candidates = ancestor_scores(named, self.parents)
        return next((name for name, score in candidates.items() if score >= threshold), None)


def _shifted(probabilities: Scores, log_odds: float | Scores) -> Scores:
    """Return the probabilities that have so much higher log-odds."""
    raised = probabilities * np.exp(log_odds)
    return raised / (raised + (1 - probabilities))


def _labels_below(names: Mapping[int, str], parents: Mapping[str, str]) -> dict[str, Ids]:
    """Return, for each ancestor, the labels at or below it."""
    below: dict[str, list[int]] = {parent: [] for parent in parents.values()}
    for label, name in names.items():
        for node in below.keys() & {name, *ancestors(name, parents)}:
            below[node].append(label)
    return {node: np.array(labels, np.int64) for node, labels in below.items()}


def _how_to_calibrate() -> str:
    return worded("call calibrate", "run `hf-mixradix update` with a --validation-file")


def hierarchy_hash(model: MixedRadixNetwork) -> str:
    """Return a hash of which labels share which ancestors. Their names and texts make no difference."""
    book = model.config.code_book
    return model.head.scorer.state.cached(("hierarchy", book.digest), _hashed, model.config.labels_by_id, book.parents)


def _hashed(names: Mapping[int, str], parents: Mapping[str, str]) -> str:
    numbers: dict[str, int] = {}
    lineages = ([name, *ancestors(name, parents)] for name in names.values())
    numbered = [[numbers.setdefault(node, len(numbers)) for node in lineage] for lineage in lineages]
    return xxhash.xxh3_64_hexdigest(repr(numbered).encode())


def _is_allowed(ids: Ids, allowed: Allowed) -> NDArray[np.bool_]:
    """Look `[n, k]` labels up in their inputs' masks."""
    return allowed[np.arange(len(allowed))[:, None], ids]


def _masks_of(allowed: Allowed, inputs: list[int]) -> Allowed:
    return allowed if len(allowed) == 1 else allowed[inputs]


def ancestor_scores(scores: Mapping[str, float], parents: Mapping[str, str]) -> dict[str, float]:
    """Return the first label's ancestors, the deepest first, each with the sum of the `scores` at or below it."""
    if not scores:
        return {}
    sums = dict.fromkeys(ancestors(next(iter(scores)), parents), 0.0)
    for name, score in scores.items():
        for node in sums.keys() & {name, *ancestors(name, parents)}:
            sums[node] += score
    return sums


@torch.no_grad()
def decide(
    model: MixedRadixNetwork,
    batch: Batch,
    precision: float = 0.95,
    back_off: bool = False,
    mask: LabelMask | None = None,
) -> list[Decision]:
    """Return each input's label, or for a multi-label model its labels; None where `precision` would not hold.

    A text that has a ruling, as the tokenizer reads it, gets that.

    Args:
        batch: Model inputs, as a tokenizer or a processor gives them.
        back_off: Where no label is sure enough, give its deepest ancestor that is.
        mask: The labels that are allowed, as their names or as a boolean for each label; or a list with such a mask,
            or None, for each input. It only rules labels out: a score is not raised by it.
    """
    decider = Decider(model, precision, back_off)
    rulings = rulings_of_tokens(model, batch.get("input_ids"))
    if any(module.training for module in model.modules()):
        model = without_training_mode(model)
    features, _ = model.encode(model.backbone_inputs(batch))
    allowed = None if mask is None else label_mask(model, mask, len(features))
    decisions = decider(cascaded(model, features, cascade_margin(model)), allowed)
    decider.obey(under_mask(rulings, allowed), decisions)
    return decisions
