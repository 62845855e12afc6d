"""Keeping the biases that training from scratch gave a language model whose stock class has no place for them."""

import functools
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..heads.torch_utils import evaluating

PROBE_TOKENS = 4


@torch.no_grad()
def keep_output_bias(flat: PreTrainedModel, layer: nn.Linear, bias: Tensor) -> None:
    """Make a stock model, whose output `layer` has no bias, add `[vocabulary]` to its logits.

    After a LayerNorm the biases can go into the layer's weights, which are then no longer tied. Any other model gets a
    bias that its class would drop on loading, so it refuses to be saved.
    """
    norm = _final_layer_norm(flat, layer)
    if norm is None:
        layer.bias = nn.Parameter(bias.clone())
        vars(flat)["save_pretrained"] = functools.partial(_refuse_to_save, type(flat).__name__)
        return
    # Normalised features sum to 0. With 1 added to each they sum to the width, and a row's mean acts as a bias.
    weight = layer.weight.float() * norm.weight
    offsets = bias + F.linear(norm.bias.float(), layer.weight.float()) - weight.sum(1)
    layer.weight = nn.Parameter((weight + offsets[:, None] / layer.in_features).to(layer.weight))
    norm.weight = nn.Parameter(torch.ones_like(norm.weight))
    norm.bias = nn.Parameter(torch.ones_like(norm.bias))
    flat.config.tie_word_embeddings = flat.config.get_text_config().tie_word_embeddings = False
    flat.all_tied_weights_keys = flat.get_expanded_tied_weights_keys(all_submodels=True)


def _final_layer_norm(flat: PreTrainedModel, layer: nn.Linear) -> nn.LayerNorm | None:
    """Return the model's last plain LayerNorm, if that has a bias and the output layer reads its output."""
    norms = [module for module in flat.modules() if type(module) is nn.LayerNorm and module.bias is not None]
    if not norms:
        return None
    seen: list[Tensor] = []
    with (
        evaluating(flat),
        norms[-1].register_forward_hook(lambda module, inputs, output: seen.append(output.flatten())),
        layer.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].flatten())),
    ):
        flat(input_ids=torch.arange(PROBE_TOKENS, device=flat.device)[None])
    return norms[-1] if len(seen) == 2 and torch.equal(*seen) else None


def _refuse_to_save(class_name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"this model's output layer has biases from its tokens' counts, which {class_name} would drop on loading; save "
        "the mixed-radix model instead, or train with place_labels='never', which gives it none"
    )
