"""Letting a hybrid model's n-grams answer alone where they are sure, so that the backbone reads only the other texts.

Both stages have the same head. The first gives it the backbone's mean in place of a text's own features, as training
did for some examples. It is sure if its two best logits are a margin apart, which calibration chooses and keeps.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from ..backbones.batches import Batch
from ..backbones.int8 import MIN_HIDDEN_SIZE
from ..backbones.ngrams.hybrid import TokenNgrams
from ..heads.head import MixedRadixClassificationHead
from ..models.network import MixedRadixNetwork
from .metrics import BLOCK_SIZE, Rankings

# Chosen by hand. `benchmarks.default_speed` measures the outcome.
MIN_EXAMPLES = 500
MAX_LOSS = 0.002
"""The share of the held-out examples that may go from right to wrong, less the reverse; in top-1, and in top-5."""
MAX_CHANGED = 0.02
"""The share whose top label may change at all. Gains by luck would otherwise pay for any number of losses."""
MIN_SURE = 0.1
"""For a smaller share, the first stage would cost about as much as it saves."""


def can_cascade(model: MixedRadixNetwork) -> bool:
    """A label that was added later has not learnt to do without the backbone, and would lose its texts to others."""
    plan = model.head.plan
    is_costly_hybrid = model.ngrams is not None and len(model.ngrams.centre) >= MIN_HIDDEN_SIZE
    return is_costly_hybrid and plan.has_rows and not plan.multi_label and not model.head.fitted.has_added_labels


def cascade_margin(model: MixedRadixNetwork) -> float | None:
    """Return the margin from which the model's n-grams answer alone, or None if they never do."""
    calibration = model.calibration if model.config.ngrams else None
    return None if calibration is None else calibration.cascade_margin


def without_backbone(model: MixedRadixNetwork, features: Tensor) -> Tensor:
    """Return the first stage's part of `[n, hidden]` hybrid features."""
    width = len(cast(TokenNgrams, model.ngrams).centre)
    return torch.cat([torch.zeros_like(features[:, :width]), features[:, width:]], 1)


def margins(head: MixedRadixClassificationHead, first_stage: Tensor, exact: bool = False) -> Tensor:
    """Return `[n]` gaps between the two best logits. That of a text with no known n-gram is 0."""
    best = head.tree.best(first_stage.to(head.tree.centre), 2, exact, scan=True).log_probs.to(first_stage.device)
    return (best[:, 0] - best[:, 1]).masked_fill(first_stage.abs().amax(1) == 0, 0)


def cascaded(
    model: MixedRadixNetwork,
    features: Tensor,
    margin: float | None,
    head: MixedRadixClassificationHead | None = None,
    exact: bool = False,
) -> Tensor:
    """Return what a cascade gives its head, which may be a fold's, for texts with these `[n, hidden]` features."""
    if margin is None:
        return features
    first_stage = without_backbone(model, features)
    is_sure = margins(head or model.head, first_stage, exact) >= margin
    return first_stage.where(is_sure[:, None], features)


def encode_cascaded(model: MixedRadixNetwork, inputs: Batch, pooled: Callable[[Batch], Tensor] | None = None) -> Tensor:
    """Return the `cascaded` features of a batch, having run the backbone on only the texts that need it.

    Args:
        pooled: Takes the place of `model.pooled`, and returns only the features.
    """
    margin = cascade_margin(model)
    if margin is None:
        return model.encode(inputs if pooled is None else {**inputs, "features": pooled(inputs)})[0]
    ngrams = cast(TokenNgrams, model.ngrams)
    features, _ = model.encode({**inputs, "features": ngrams.centre.expand(len(inputs["input_ids"]), -1)})
    is_unsure = margins(model.head, features) < margin
    if is_unsure.any():
        unsure = {name: values[is_unsure] for name, values in inputs.items()}
        backbone_features = model.pooled(unsure)[0] if pooled is None else pooled(unsure)
        features[is_unsure, : len(ngrams.centre)] = ngrams.backbone_part(backbone_features).to(features.dtype)
    return features


def choose_margin(
    heads: Sequence[MixedRadixClassificationHead], first_stages: Sequence[Tensor], first: Rankings, both: Rankings
) -> float | None:
    """Return the lowest margin that loses little, or None if that would save little.

    Args:
        heads, first_stages: Each fold's head, and its examples' features without the backbone.
        first, both: The rankings of all those examples, by the first stage and by the whole model.
    """
    count = len(both)
    if count < MIN_EXAMPLES:
        return None
    pairs = zip(heads, first_stages, strict=True)
    found = torch.cat([margins(head, block) for head, features in pairs for block in features.split(BLOCK_SIZE)])
    found, order = found.cpu().sort(descending=True)

    losses = both.hits.cumsum(1) - first.hits.cumsum(1)  # [n, k]: in top-1 to top-k accuracy.
    is_changed = both.top[:, 0] != first.top[:, 0]
    is_affordable = (losses[order][:, [0, -1]].cumsum(0) <= MAX_LOSS * count).all(1)
    is_affordable &= is_changed[order].cumsum(0) <= MAX_CHANGED * count
    num_sure = int((is_affordable & (found > 0)).cumprod(0).sum())
    if num_sure < MIN_SURE * count:
        return None
    return float(found[num_sure - 1 : num_sure + 1].mean())  # Between two examples, so that rounding moves neither.
