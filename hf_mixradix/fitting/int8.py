"""Features from a backbone that runs in int8, and the check on held-out examples that allows them.

They are estimates, as a search's scores are. A model is calibrated and exported in floating point, and an input whose
decision the rounding could change is read again in that, so every machine decides alike.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ..backbones.batches import Batch
from ..heads.fitted import Int8Check
from ..heads.torch_utils import evaluating
from ..models.network import MixedRadixNetwork
from .encoded import EncodedExamples
from .metrics import Rankings, rank_labels

# Chosen by hand. `benchmarks.default_speed` measures the outcome.
MIN_EXAMPLES = 100
MAX_EXAMPLES = 2048
MAX_EXPECTED_LOSS = 0.002
"""The share of the examples whose top label may go from right to wrong, by the model's own probabilities."""
COMPARED_LABELS = 16
COMPARED_SCORES = (0.1, 0.99)
"""Thresholds lie among these, or in reach of the same errors."""
ERROR_DEVIATIONS = 4.0
"""The error that decisions allow for, in standard deviations; or the largest that was seen, if that is more."""


def int8_check(model: MixedRadixNetwork) -> Int8Check | None:
    """Return the model's check, if it holds for the layers as they are and they can run in int8."""
    check = model.head.scorer.state.record.int8
    if check is None or check.weights_hash != model.int8_layers.weights_hash():
        return None
    return check


def pooled_in_int8(model: MixedRadixNetwork, inputs: Batch, weights_hash: int) -> Tensor:
    """Return the features of `model.pooled`, for a model in evaluation mode and tokens that are padded on the right."""
    input_ids = inputs["input_ids"]
    mask = inputs["attention_mask"] if "attention_mask" in inputs else torch.ones_like(input_ids)
    embed = cast(nn.Module, model.backbone.embeddings)
    embeddings = embed(input_ids=input_ids, token_type_ids=inputs.get("token_type_ids"))
    states = model.int8_layers(embeddings, mask.sum(1).numpy(), weights_hash)
    return model.pool(inputs, BaseModelOutput(last_hidden_state=cast(torch.FloatTensor, states)))


@torch.no_grad()
def check_int8(model: MixedRadixNetwork, held_out: EncodedExamples) -> Int8Check | None:
    """Return what int8 does to a calibrated model; None if it cannot run so, or if these examples show a loss."""
    weights_hash = model.int8_layers.weights_hash()
    if weights_hash is None or len(held_out) < MIN_EXAMPLES or not _have_plain_tokens(held_out):
        return None
    order = torch.randperm(len(held_out), generator=torch.Generator().manual_seed(0))
    sample = held_out.select(order < MAX_EXAMPLES)
    labels = sample.required_labels("held_out")
    with evaluating(model):
        batches = [batch | {"features": pooled_in_int8(model, batch, weights_hash)} for batch in sample.batches]
    estimates = replace(sample, batches=batches).features(model)

    exact = rank_labels(model.head, sample.features(model), labels, COMPARED_LABELS, exact=True)
    rounded = rank_labels(model.head, estimates, labels, COMPARED_LABELS, exact=True)
    if _shows_loss(exact, rounded):
        return None
    return Int8Check(weights_hash, _log_odds_error(exact, rounded))


def record_int8(model: MixedRadixNetwork, check: Int8Check | None) -> None:
    state = model.head.scorer.state
    state.restore_fitted(replace(state.record, int8=check))


def _have_plain_tokens(examples: EncodedExamples) -> bool:
    masks = (batch["attention_mask"] for batch in examples.batches if "attention_mask" in batch)
    return examples.has_tokens and all(mask[:, 0].all() for mask in masks)


def _shows_loss(exact: Rankings, rounded: Rankings) -> bool:
    """A few top labels change either way, so a measured loss counts only past two standard errors."""
    score_of_new_top = (exact.scores * (exact.top == rounded.top[:, :1])).sum(1)
    expected_loss = float((exact.top_scores - score_of_new_top).mean())
    losses = exact.hits[:, 0].double() - rounded.hits[:, 0].double()
    return expected_loss > MAX_EXPECTED_LOSS or float(losses.sum()) > 2 * float(losses.norm())


def _log_odds_error(exact: Rankings, rounded: Rankings) -> float:
    """Return how far int8 can be taken to move the log-odds of a label's probability."""
    is_same = exact.top[:, :, None] == rounded.top[:, None]
    rounded_scores = (is_same * rounded.scores[:, None]).sum(2)
    lowest, highest = COMPARED_SCORES
    is_compared = (exact.scores >= lowest) & (exact.scores <= highest)
    is_compared[:, 0] |= exact.top_scores < lowest
    errors = (rounded_scores.logit(1e-6) - exact.scores.logit(1e-6))[is_compared]
    if len(errors) < 2:  # Every score is near 1, where fp32 cannot show an error.
        return 1.0
    return max(float(errors.abs().max()), ERROR_DEVIATIONS * float(errors.square().mean().sqrt()))
