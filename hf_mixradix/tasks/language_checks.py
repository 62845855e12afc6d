"""Trying a stock language model on a few tokens, to refuse one whose logits or loss a head would not reproduce."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..heads.torch_utils import evaluating
from ..models.output_layer import Removed, check_logits_come_from


def no_loss(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A `loss_function` under which a stock model's loss is only the terms that it adds, such as its routers'."""
    return logits.new_zeros((), dtype=torch.float32)


def routes_to_experts(model: PreTrainedModel, asked: bool | None = None) -> bool:
    """Whether a call with `output_router_logits=asked` adds the routers' loss to the tokens'."""
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False) if asked is None else asked)


@torch.no_grad()
def check_language_model(model: Any, output_layer: str) -> None:
    """Raise a ValueError unless the model's logits and loss can be had from what it gives without its output layer."""
    layer, name = model.get_submodule(output_layer), type(model).__name__
    ids = torch.arange(1, 9, device=model.device)[None] % layer.out_features
    check_logits_come_from(model, output_layer, {"input_ids": ids})
    has_routers = hasattr(model.config.get_text_config(), "output_router_logits")
    inputs = {"input_ids": ids, **({"output_router_logits": True} if has_routers else {})}
    model.loss_type = model.loss_type or "ForCausalLM"  # The default, which would otherwise come with a warning.
    with evaluating(model):
        original, own_loss = model(**inputs, labels=ids).loss, model.loss_function
        model.set_submodule(output_layer, Removed(layer))
        model.loss_function = no_loss
        try:
            rest = model(**inputs, labels=ids if has_routers else None)
        finally:
            model.set_submodule(output_layer, layer)
            model.loss_function = own_loss
    logits = layer(rest.logits.to(layer.weight))[0, :-1].float()
    loss = F.cross_entropy(logits, ids[0, 1:].to(logits.device)).item() + (rest.loss.item() if has_routers else 0)
    if original is None or not math.isclose(original, loss, rel_tol=max(1e-5, 4 * torch.finfo(original.dtype).eps)):
        raise ValueError(
            f"{name} cannot be converted faithfully: its loss is not the next token's cross-entropy, as happens when "
            "labels are not shifted or a penalty on the logits is added; keep the stock model, or turn the penalty off"
        )
