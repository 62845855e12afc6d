"""Trying a stock language model on a few tokens, to refuse one whose logits or loss a head would not reproduce."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..heads.torch_utils import evaluating
from ..models.output_layer import Removed, check_logits_come_from

# Chosen by hand.
PROBE_TOKENS = 8
MIN_TOLERANCE = 1e-5
TOLERANCE_IN_EPS = 4
"""Two losses count as equal within this relative difference, or this many times their dtype's epsilon."""


def no_loss(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A `loss_function` under which a stock model's loss is only the terms that it adds, such as its routers'."""
    return logits.new_zeros((), dtype=torch.float32)


def routes_to_experts(model: PreTrainedModel, output_router_logits: bool | None = None) -> bool:
    """Whether a mixture of experts, called with this argument, adds its load-balancing loss to the tokens' loss."""
    if output_router_logits is None:
        output_router_logits = getattr(model.config.get_text_config(), "output_router_logits", False)
    return bool(output_router_logits)


@torch.no_grad()
def check_language_model(model: PreTrainedModel, output_layer: str) -> None:
    """Raise a ValueError unless the model's logits and loss can be had from what it gives without its output layer."""
    layer = cast(nn.Linear, model.get_submodule(output_layer))
    input_ids = torch.arange(1, PROBE_TOKENS + 1, device=model.device)[None] % layer.out_features
    check_logits_come_from(model, output_layer, {"input_ids": input_ids})

    has_routers = hasattr(model.config.get_text_config(), "output_router_logits")
    options = {"output_router_logits": True} if has_routers else {}
    if not model.loss_type:  # The default, which would otherwise come with a warning.
        model.loss_type = "ForCausalLM"
    with evaluating(model):
        stock_loss = model(input_ids=input_ids, labels=input_ids, **options).loss
        with _as_backbone(model, output_layer, layer):
            output = model(input_ids=input_ids, labels=input_ids if has_routers else None, **options)

    features = output.logits.to(layer.weight)
    logits = layer(features)[0, :-1].float()
    loss = F.cross_entropy(logits, input_ids[0, 1:].to(logits.device)).item()
    if has_routers:
        loss += output.loss.item()
    if stock_loss is None or not _is_close(stock_loss, loss):
        raise ValueError(
            f"{type(model).__name__} cannot be converted faithfully: its loss is not the next token's cross-entropy, "
            "as happens when labels are not shifted or a penalty on the logits is added; keep the stock model, or "
            "turn the penalty off"
        )


@contextlib.contextmanager
def _as_backbone(model: PreTrainedModel, output_layer: str, layer: nn.Linear) -> Iterator[None]:
    """Within the block, the model's `logits` are the output layer's inputs, and its loss only the added terms."""
    loss_function = model.loss_function
    model.set_submodule(output_layer, Removed(layer))
    model.loss_function = no_loss
    try:
        yield
    finally:
        model.set_submodule(output_layer, layer)
        model.loss_function = loss_function


def _is_close(stock_loss: Tensor, loss: float) -> bool:
    tolerance = max(MIN_TOLERANCE, TOLERANCE_IN_EPS * torch.finfo(stock_loss.dtype).eps)
    return math.isclose(stock_loss.item(), loss, rel_tol=tolerance)
