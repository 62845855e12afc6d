"""What a sentence-embedding model adds around its Transformer: a prompt before it, and dense layers after it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .batches import Batch


def with_prompt(inputs: Batch, prompt_ids: list[int], after: int, max_length: int | None) -> dict[str, Any]:
    """Insert a prompt into each text of a batch, and return the new inputs, padded on the right.

    Args:
        inputs: They hold `[batch, length]` `input_ids`, padded on either side.
        after: The number of special tokens, such as `[CLS]`, that stay in front of the prompt.
        max_length: A text that grows past this loses its end but keeps its last token, as in a tokenizer's truncation.
    """
    if "input_ids" not in inputs:
        raise ValueError("this model puts a prompt before each text, so it needs input_ids and not inputs_embeds")
    input_ids = inputs["input_ids"]
    mask = inputs.get("attention_mask", torch.ones_like(input_ids)).long()
    prompt_length = len(prompt_ids)

    old_lengths = mask.sum(1, keepdim=True)  # [batch, 1]
    new_lengths = old_lengths + prompt_length
    new_width = input_ids.shape[1] + prompt_length
    if max_length is not None:
        new_lengths = new_lengths.clamp_max(max_length)
        new_width = torch.sym_min(new_width, max_length)
    positions = torch.arange(new_width, device=input_ids.device).unsqueeze(0)  # [1, new_width]

    # For each new position, find the old position that it copies: [batch, new_width].
    sources = (positions - prompt_length).clamp_min(0)
    sources = torch.where(positions >= new_lengths - 1, old_lengths - 1, sources)
    sources = torch.where(positions < after, positions, sources)
    left_padding = mask.argmax(1, keepdim=True)
    sources = (sources + left_padding).clamp(0, input_ids.shape[1] - 1)

    is_prompt = (positions >= after) & (positions < after + prompt_length)
    prompt_positions = (positions - after).clamp(0, prompt_length - 1)
    prompt = input_ids.new_tensor(prompt_ids)[prompt_positions]

    result = {name: value for name, value in inputs.items() if name != "position_ids"}
    result["input_ids"] = torch.where(is_prompt, prompt, input_ids.gather(1, sources))
    result["attention_mask"] = (positions < new_lengths).long()
    if "token_type_ids" in inputs:
        result["token_type_ids"] = inputs["token_type_ids"].gather(1, sources)
    return result


class Dense(nn.Module):
    """A linear layer and an activation, from `[..., in_features]` to `[..., out_features]`.

    Args:
        activation: The name of a class in `torch.nn`.
        normalize: Whether to L2-normalise the input first.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool, activation: str, normalize: bool) -> None:
        super().__init__()
        if activation not in (*nn.modules.activation.__all__, "Identity"):
            raise ValueError(f"a dense layer's activation is {activation!r}, but must be one of torch.nn's")
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation = getattr(nn, activation)()
        self.normalize = normalize

    def forward(self, features: Tensor) -> Tensor:
        if self.normalize:
            features = F.normalize(features, dim=-1)
        features = features.to(self.linear.weight.dtype)
        return self.activation(self.linear(features))
