"""The steps that an embedding model takes around its Transformer: a prompt before it, and dense layers after."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def with_prompt(inputs: Mapping[str, Any], ids: list[int], after: int, limit: int | None) -> dict[str, Any]:
    """Return the inputs, padded on the right, with the tokens `ids` put after each row's first `after` tokens.

    A row that grows past `limit` loses the end of its text and keeps its last token, as in a tokenizer's truncation.
    """
    if "input_ids" not in inputs:
        raise ValueError("this model puts a prompt before each text, so it needs input_ids and not inputs_embeds")
    given = inputs["input_ids"]
    mask = inputs.get("attention_mask", torch.ones_like(given)).long()
    width = given.shape[1] + len(ids)
    at = torch.arange(width if limit is None else torch.sym_min(width, limit), device=given.device)[None]
    count = mask.sum(1, keepdim=True)
    length = (count + len(ids)).clamp_max(limit) if limit else count + len(ids)
    source = torch.where(at < after, at, torch.where(at >= length - 1, count - 1, (at - len(ids)).clamp_min(0)))
    source = (source + mask.argmax(1, keepdim=True)).clamp(0, given.shape[1] - 1)
    moved = {name: inputs[name].gather(1, source) for name in ("input_ids", "token_type_ids") if name in inputs}
    prompt = given.new_tensor(ids)[(at - after).clamp(0, len(ids) - 1)]
    moved["input_ids"] = torch.where((at >= after) & (at < after + len(ids)), prompt, moved["input_ids"])
    kept = {name: value for name, value in inputs.items() if name != "position_ids"}
    return kept | moved | {"attention_mask": (at < length).long()}


class Dense(nn.Module):
    """A linear layer and the `activation` of that name in `torch.nn`; with `normalize`, on inputs of length 1."""

    def __init__(self, in_features: int, out_features: int, bias: bool, activation: str, normalize: bool) -> None:
        super().__init__()
        if activation not in (*nn.modules.activation.__all__, "Identity"):
            raise ValueError(f"a dense layer's activation is {activation!r}, but must be one of torch.nn's")
        self.linear, self.activation = nn.Linear(in_features, out_features, bias), getattr(nn, activation)()
        self.normalize = normalize

    def forward(self, features: Tensor) -> Tensor:
        features = F.normalize(features, dim=-1) if self.normalize else features
        return self.activation(self.linear(features.to(self.linear.weight.dtype)))
