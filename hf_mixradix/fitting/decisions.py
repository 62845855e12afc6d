"""Deciding which inputs can be labelled at a promised precision, and leaving the others to people."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..backbones.batches import Batch
from ..codes.taxonomy import ancestors
from ..heads.scorer import TopK
from ..heads.torch_utils import evaluating
from ..models.network import MixedRadixNetwork

Decision = str | list[str] | None
"""A label or its ancestor; a multi-label model's labels; or None, which leaves the input to people."""

# Chosen by hand.
SEARCH_ERROR = (0.85, 1.03)
"""The least and the most that an exact score is, over a search's estimate of it."""


class Decider:
    """Decides for `[n, hidden]` features, by the thresholds that the model had when this was built.

    Building one is cheap. It raises a ValueError if the model cannot promise the precision.
    """

    def __init__(self, model: MixedRadixNetwork, precision: float, back_off: bool = False) -> None:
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

    def __call__(self, features: Tensor) -> list[Decision]:
        top = self.head.topk(features, self.top_k)
        has_features = features.any(1, keepdim=True).cpu().double()  # A text with no known n-gram is never decided.
        if top.exact:
            return self._decisions(top, has_features)
        # Decisions go by exact scores, so that every device and an export agree. Few inputs need them.
        decisions = self._decisions(top, SEARCH_ERROR[0] * has_features)
        hopeful = self._decisions(top, SEARCH_ERROR[1] * has_features)
        unsure = [index for index, decision in enumerate(decisions) if decision != hopeful[index]]
        exact = self.head.topk(features[unsure], self.top_k, exact=True)
        for index, decision in zip(unsure, self._decisions(exact, has_features[unsure]), strict=True):
            decisions[index] = decision
        return decisions

    def _decisions(self, top: TopK, factors: Tensor) -> list[Decision]:
        scores = top.log_probs.cpu().double().exp() * factors
        return list(map(self._decision, top.labels.tolist(), scores.tolist()))

    def _decision(self, ids: list[int], scores: list[float]) -> Decision:
        """Decide for one input, from its best labels and their probabilities, best first."""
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
def decide(model: MixedRadixNetwork, batch: Batch, precision: float = 0.95, back_off: bool = False) -> list[Decision]:
    """Return each input's label, or for a multi-label model its labels; None where `precision` would not hold.

    Args:
        batch: Model inputs, as a tokenizer or a processor gives them.
        back_off: Where no label is sure enough, give its deepest ancestor that is.
    """
    decider = Decider(model, precision, back_off)
    with evaluating(model):
        return decider(model.encode(model.backbone_inputs(batch))[0])
