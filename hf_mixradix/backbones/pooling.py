"""Reducing a backbone's states, one for each position, to the features that the head reads."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .inspection import input_names, is_causal

POOLINGS = ("mean", "weighted_mean", "sqrt_mean", "first", "last", "max", "pooler", "none")


def default_pooling(backbone: nn.Module, output: Any) -> str:
    """Choose the pooling for a backbone, given the output that `probe` found."""
    names = input_names(backbone)
    if "input_ids" in names or "pixel_values" not in names:
        return "last" if "input_ids" in names and is_causal(backbone) else "mean"
    pooler = getattr(backbone, "pooler", None)
    if isinstance(pooler, nn.Module) and next(pooler.parameters(), None) is not None:
        # A learned pooler on a class token is absent from most checkpoints, and stock classifiers skip it.
        return "first" if any("cls_token" in name for name, _ in backbone.named_parameters()) else "mean"
    return "pooler" if getattr(output, "pooler_output", None) is not None else "mean"


def whole_text_pooling(asked: str | None) -> str:
    """Return the pooling for a backbone that has no states for positions, refusing any other."""
    if asked not in (None, "pooler"):
        raise ValueError(
            f"pooling is {asked!r}, but n-grams give one vector for a whole text; "
            "use MixedRadixForSequenceClassification, and leave pooling out"
        )
    return "pooler"


def feature_width(config: PreTrainedConfig, output: Any, pooling: str) -> int:
    """Return the width of the features: measured if `probe` gave an output, and otherwise from the config."""
    if output is not None:
        return int(pool(output, None, pooling).shape[-1])
    for source in (config.get_text_config(), config):
        for name in ("hidden_size", "hidden_sizes", "d_model", "embed_dim"):
            if width := getattr(source, name, None):
                return int(width[-1] if isinstance(width, list | tuple) else width) * len(pooling.split("+"))
    raise ValueError(f"the width of a {config.model_type} backbone's features could not be found; pass hidden_size=")


def position_mask(backbone: nn.Module, inputs: Mapping[str, Any], length: int) -> Tensor | None:
    """Return which of the `length` output positions hold input and not padding, as `[batch, length]`."""
    mask: Tensor | None = inputs.get("attention_mask")
    if mask is None or mask.ndim != 2:
        return None
    if mask.shape[1] == length:
        return mask
    if "input_ids" in inputs or "inputs_embeds" in inputs:
        # Some text models pad their input to a window, and some shorten it.
        return torch.nn.functional.pad(mask, (0, length - mask.shape[1])) if length > mask.shape[1] else None
    lengths = mask.sum(1, keepdim=True)
    shorten = getattr(backbone, "_get_feat_extract_output_lengths", None)
    lengths = shorten(lengths) if shorten else (lengths * length + mask.shape[1] - 1) // mask.shape[1]
    return torch.arange(length, device=mask.device) < lengths.clamp_min(1)


def hidden_states(output: Any) -> Tensor:
    """Return a backbone's last states as `[batch, positions, width]`."""
    states: Any = getattr(output, "last_hidden_state", None)
    if states is None:
        states = output.feature_maps[-1] if hasattr(output, "feature_maps") else output[0]
    if not isinstance(states, Tensor):
        raise ValueError(f"the backbone returns a {type(output).__name__}, which has no last_hidden_state to classify")
    return states.flatten(2).transpose(1, 2) if states.ndim > 3 else states if states.ndim == 3 else states[:, None]


def pool(output: Any, mask: Tensor | None, pooling: str, skipped: int = 0) -> Tensor:
    """Return `[batch, width]` features, or `[batch, positions, width]` for the pooling `none`.

    Args:
        mask: `[batch, positions]`, true where there is input and not padding.
        skipped: The number of positions at the start, those of a prompt, that are left out.
    """
    if "+" in pooling:
        return torch.cat([pool(output, mask, part, skipped) for part in pooling.split("+")], dim=-1)
    if pooling == "pooler":
        if getattr(output, "pooler_output", None) is None:
            raise ValueError("pooling is 'pooler', but this backbone has no pooler_output; use 'mean' or 'first'")
        return cast(Tensor, output.pooler_output).flatten(1)
    states = hidden_states(output)
    if pooling == "none":
        return states
    real = (
        torch.ones_like(states[..., :1], dtype=torch.bool) if mask is None else mask.to(states.device).bool()[..., None]
    )
    counted = real.cumsum(1) if skipped or pooling == "weighted_mean" else real
    real = real & (counted > skipped) if skipped else real
    if pooling == "weighted_mean":  # Later positions of a decoder have read more.
        return (states.masked_fill(~real, 0).float() * counted).sum(1) / (counted * real).sum(1).clamp_min(1)
    if pooling in ("mean", "sqrt_mean"):
        count = real.sum(1).clamp_min(1)
        return states.masked_fill(~real, 0).sum(1, dtype=torch.float32) / (count if pooling == "mean" else count.sqrt())
    if pooling == "max":
        return states.masked_fill(~real & real.any(1, keepdim=True), -torch.inf).amax(1)
    order = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
    position = (real * (order if pooling == "last" else order.flip(0))).argmax(1, keepdim=True)
    return states.gather(1, position.expand(-1, -1, states.shape[2])).squeeze(1)
