"""Deciding which inputs can be labelled at a promised precision, and leaving the others to people."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..backbones.batches import Batch
from ..codes.taxonomy import ancestors
from ..heads.scorer import TopK
from ..heads.torch_utils import without_training_mode
from ..models.network import MixedRadixNetwork
from .masks import LabelMask, label_mask

Decision = str | list[str] | None
"""A label or its ancestor; a multi-label model's labels; or None, which leaves the input to people."""

# Chosen by hand.
SEARCH_ERROR = (0.85, 1.03)
"""The least and the most that an exact score is, over a search's estimate of it."""


class Decider:
    """Decides for `[n, hidden]` features, by the thresholds that the model had when this was built.

    Its decisions are those of exact scoring, whatever the search's settings, so every device and an export agree.

    A mask takes the labels that it forbids out of an input's best ones, and the rest keep their unmasked scores. The
    thresholds were found without masks, and a share among a few allowed labels would pass them too easily.

    Building one is cheap. It raises a ValueError if the model cannot promise the precision.
    """

    def __init__(self, model: MixedRadixNetwork, precision: float, back_off: bool = False) -> None:
        self.model = model
        self.head = model.head
        calibration = model.calibration
        if calibration is None:
            why = "has changed since it was" if self.head.scorer.state.was_calibrated else "was not"
            raise ValueError(f"this model {why} calibrated; call calibrate, or train with held-out rows")
        self.level = calibration.level(precision)
        self.top_k = calibration.top_k
        self.names = model.config.labels_by_id
        self.multi_label = self.head.plan.multi_label
        self.parents = model.config.code_book.parents if back_off else {}
        if back_off and (self.multi_label or not self.parents):
            raise ValueError("back_off needs a model with one label a row and with label_parents")

    def __call__(self, features: Tensor, mask: LabelMask | None = None) -> list[Decision]:
        allowed = None if mask is None else label_mask(self.model, mask, len(features))
        return self._search(features, self.top_k, allowed)[1]

    def with_topk(self, features: Tensor, k: int, mask: LabelMask | None = None) -> tuple[TopK, list[Decision]]:
        """Return the head's `topk` and the decisions. A label that is decided on is its input's first."""
        if mask is None:
            top, decisions = self._search(features, max(k, self.top_k), None)
            return type(top)(top.log_probs[:, :k], top.labels[:, :k]), decisions

        allowed = label_mask(self.model, mask, len(features))
        unmasked, decisions = self._search(features, self.top_k, allowed)
        # The allowed labels may lie below those that a decision looks at, so they need a search of their own.
        top = self.head.topk(features, k, mask=allowed)
        is_allowed = _is_allowed(unmasked.labels, allowed)
        first_allowed = unmasked.labels.cpu().gather(1, is_allowed.byte().argmax(1, keepdim=True))
        missed = is_allowed.any(1) & (first_allowed[:, 0] != top.labels[:, 0].cpu())
        if missed.any():
            again = self.head.topk(features[missed], k, full_scan=True, mask=_masks_of(allowed, missed))
            top.log_probs[missed], top.labels[missed] = again
        return top, decisions

    def _search(self, features: Tensor, k: int, allowed: Tensor | None) -> tuple[TopK, list[Decision]]:
        """Return the best `k` of all labels, and the decisions that the first `top_k` of them give."""
        top = self.head.topk(features, k, full_scan=not self._beam_suffices())
        scores = self._scores(features, top, allowed)
        ids = top.labels[:, : self.top_k]
        if top.exact or not self.head.plan.has_rows:  # Only a tree estimates the scores of the labels that it finds.
            return top, self._decisions(ids, scores)

        decisions = self._decisions(ids, SEARCH_ERROR[0] * scores)
        hopeful = self._decisions(ids, SEARCH_ERROR[1] * scores)
        unsure = [index for index, decision in enumerate(decisions) if decision != hopeful[index]]
        if unsure:
            exact = self.head.topk(features[unsure], k, exact=True)
            top.log_probs[unsure], top.labels[unsure] = exact
            scores = self._scores(features[unsure], exact, None if allowed is None else _masks_of(allowed, unsure))
            for index, decision in zip(unsure, self._decisions(exact.labels[:, : self.top_k], scores), strict=True):
                decisions[index] = decision
        return top, decisions

    def _beam_suffices(self) -> bool:
        """Whether the head's own beam search finds every label that reaches the threshold.

        Unless the head is a tree, such a label's prefixes reach it too, and at most `1 / threshold` of a level's can.
        """
        head = self.head
        return not head.plan.has_rows and not self.parents and head.beam_width * self.level.threshold >= 1

    def _scores(self, features: Tensor, top: TopK, allowed: Tensor | None) -> Tensor:
        """Return the `[n, top_k]` probabilities, with 0 for a label that must not be decided on."""
        has_features = features.any(1, keepdim=True).cpu()  # A text with no known n-gram is never decided.
        scores = top.log_probs[:, : self.top_k].cpu().double().exp() * has_features
        if allowed is None:
            return scores
        return scores * _is_allowed(top.labels[:, : self.top_k], allowed)

    def _decisions(self, ids: Tensor, scores: Tensor) -> list[Decision]:
        return list(map(self._decision, ids.tolist(), scores.tolist()))

    def _decision(self, ids: list[int], scores: list[float]) -> Decision:
        """Decide for one input, from its best labels and their probabilities, best first."""
        if not scores[0]:  # A mask may have taken the first label out.
            ids = [label for label, score in zip(ids, scores, strict=True) if score]
            scores = [score for score in scores if score]
        if not ids:
            return None
        level = self.level
        if scores[0] >= level.threshold:
            if not self.multi_label:
                return self.names[ids[0]]
            return [self.names[label] for label, score in zip(ids, scores, strict=True) if score >= level.threshold]
        if not self.parents or level.parent_threshold is None:
            return None
        named = {self.names[label]: score for label, score in zip(ids, scores, strict=True)}
        candidates = ancestor_scores(named, self.parents)
        return next((name for name, score in candidates.items() if score >= level.parent_threshold), None)


def _is_allowed(labels: Tensor, allowed: Tensor) -> Tensor:
    """Look `[n, k]` labels up in a `[1 or n, labels]` mask on the CPU."""
    return allowed.expand(len(labels), -1).gather(1, labels.cpu())


def _masks_of(allowed: Tensor, examples: Tensor | list[int]) -> Tensor:
    return allowed if len(allowed) == 1 else allowed[examples]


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

    Args:
        batch: Model inputs, as a tokenizer or a processor gives them.
        back_off: Where no label is sure enough, give its deepest ancestor that is.
        mask: The labels that are allowed, as their names or as a boolean for each label; or a list with such a mask,
            or None, for each input. It only rules labels out: a score is not raised by it.
    """
    decider = Decider(model, precision, back_off)
    if any(module.training for module in model.modules()):
        model = without_training_mode(model)
    features, _ = model.encode(model.backbone_inputs(batch))
    return decider(features, mask)
