"""Pooling a backbone's hidden states, one for each position, into the features that the head takes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .batches import Batch
from .inspection import BackboneOutput, input_names, is_causal

POOLINGS = ("mean", "weighted_mean", "sqrt_mean", "first", "last", "max", "pooler", "none")
"""Several may be joined with `+`, which concatenates their features."""


def default_pooling(backbone: nn.Module, output: BackboneOutput | None) -> str:
    """Choose the pooling for a backbone, given the output that `probe` found."""
    names = input_names(backbone)
    if "input_ids" in names:
        return "last" if is_causal(backbone) else "mean"
    if "pixel_values" not in names:
        return "mean"

    pooler = getattr(backbone, "pooler", None)
    has_learned_pooler = isinstance(pooler, nn.Module) and next(pooler.parameters(), None) is not None
    if has_learned_pooler:
        # Its weights are absent from most checkpoints, and stock classifiers skip it.
        has_class_token = any("cls_token" in name for name, _ in backbone.named_parameters())
        return "first" if has_class_token else "mean"
    return "mean" if getattr(output, "pooler_output", None) is None else "pooler"


def whole_text_pooling(requested: str | None) -> str:
    """Return the only pooling that suits a backbone with no per-position states, and refuse any other."""
    if requested not in (None, "pooler"):
        raise ValueError(
            f"pooling is {requested!r}, but n-grams give one vector for a whole text; "
            "use MixedRadixForSequenceClassification, and leave pooling out"
        )
    return "pooler"


def feature_width(config: PreTrainedConfig, output: BackboneOutput | None, pooling: str) -> int:
    """Return the width of the pooled features: measured if `probe` gave an output, and otherwise from the config."""
    if output is not None:
        return int(pool(output, None, pooling).shape[-1])
    for source in (config.get_text_config(), config):
        for name in ("hidden_size", "hidden_sizes", "d_model", "embed_dim"):
            width = getattr(source, name, None)
            if not width:
                continue
            if isinstance(width, list | tuple):  # One for each stage.
                width = width[-1]
            return int(width) * len(pooling.split("+"))
    raise ValueError(f"the width of a {config.model_type} backbone's features could not be found; pass hidden_size=")


def position_mask(backbone: nn.Module, inputs: Batch, length: int) -> Tensor | None:
    """Return a `[batch, length]` mask of the backbone's output positions that are not padding, or None if unknown."""
    mask: Tensor | None = inputs.get("attention_mask")
    if mask is None or mask.ndim != 2:
        return None
    input_length = mask.shape[1]
    if input_length == length:
        return mask

    if "input_ids" in inputs or "inputs_embeds" in inputs:
        # Some text models pad their input to a multiple of the attention window, and some downsample it.
        return F.pad(mask, (0, length - input_length)) if length > input_length else None

    # An audio model downsamples its input. If it does not say how, assume that it does so evenly.
    input_lengths = mask.sum(1, keepdim=True)
    downsample = getattr(backbone, "_get_feat_extract_output_lengths", None)
    if downsample is not None:
        output_lengths = downsample(input_lengths)
    else:
        output_lengths = (input_lengths * length + input_length - 1) // input_length
    return torch.arange(length, device=mask.device) < output_lengths.clamp_min(1)


def hidden_states(output: BackboneOutput) -> Tensor:
    """Return a backbone's last hidden states as `[batch, positions, width]`."""
    states = getattr(output, "last_hidden_state", None)
    if states is None:
        states = output.feature_maps[-1] if hasattr(output, "feature_maps") else output[0]
    if not isinstance(states, Tensor):
        raise ValueError(f"the backbone returns a {type(output).__name__}, which has no last_hidden_state to classify")
    if states.ndim > 3:  # A feature map, [batch, channels, height, width].
        return states.flatten(2).transpose(1, 2)
    if states.ndim == 3:
        return states
    return states.unsqueeze(1)


def pool(output: BackboneOutput, mask: Tensor | None, pooling: str, skipped: int = 0) -> Tensor:
    """Return `[batch, width]` features, or `[batch, positions, width]` for the pooling `none`.

    Args:
        mask: `[batch, positions]`, true where there is input and not padding.
        skipped: The number of tokens at the start of each text, those of a prompt, to leave out.
    """
    if "+" in pooling:
        return torch.cat([pool(output, mask, part, skipped) for part in pooling.split("+")], dim=-1)
    if pooling == "pooler":
        pooled: Tensor | None = getattr(output, "pooler_output", None)
        if pooled is None:
            raise ValueError("pooling is 'pooler', but this backbone has no pooler_output; use 'mean' or 'first'")
        return pooled.flatten(1)

    states = hidden_states(output)
    if pooling == "none":
        return states
    if mask is None:
        is_input = torch.ones_like(states[..., :1], dtype=torch.bool)
    else:
        is_input = mask.to(states.device).bool().unsqueeze(-1)
    return _pool_positions(states, is_input, pooling, skipped)


def _pool_positions(states: Tensor, is_input: Tensor, pooling: str, skipped: int) -> Tensor:
    """Reduce `[batch, positions, width]` states to `[batch, width]`, given a `[batch, positions, 1]` mask."""
    included = is_input
    if skipped:
        included = is_input & (is_input.cumsum(1) > skipped)

    if pooling in ("mean", "sqrt_mean"):
        total = states.masked_fill(~included, 0).sum(1, dtype=torch.float32)
        count = included.sum(1).clamp_min(1)
        return total / count if pooling == "mean" else total / count.sqrt()

    if pooling == "weighted_mean":
        weights = is_input.cumsum(1)  # Later positions of a decoder have seen more of the text.
        total = (states.masked_fill(~included, 0).float() * weights).sum(1)
        return total / (weights * included).sum(1).clamp_min(1)

    if pooling == "max":
        has_input = included.any(1, keepdim=True)  # An example that is all padding must not come out as -inf.
        return states.masked_fill(~included & has_input, -torch.inf).amax(1)

    # "first" or "last": take the included position of the highest priority.
    priority = torch.arange(1, states.shape[1] + 1, device=states.device).unsqueeze(1)
    if pooling != "last":
        priority = priority.flip(0)
    position = (included * priority).argmax(1, keepdim=True)
    return states.gather(1, position.expand(-1, -1, states.shape[2])).squeeze(1)
