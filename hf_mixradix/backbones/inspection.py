"""Getting features from any backbone, with no code for a particular architecture."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..heads.scorer import evaluating

logger = logging.getLogger(__name__)

TOWERS = {
    "text": ("text_model", "language_model", "text_encoder"),
    "image": ("vision_model", "vision_tower", "vision_encoder", "visual"),
    "audio": ("audio_model", "audio_tower", "audio_encoder"),
}
"""The names under which multimodal models keep each part."""
INPUT_RANKS = {
    "features": 2,
    "input_ids": 2,
    "inputs_embeds": 3,
    "pixel_values": 4,
    "input_values": 2,
    "input_features": 3,
}
"""Main inputs, and the dimensions that a batch of each has."""


def build_backbone(config: PreTrainedConfig, class_name: str | None) -> PreTrainedModel:
    """Build a backbone with new weights."""
    model_class = getattr(transformers, class_name or "", None)
    if isinstance(model_class, type) and issubclass(model_class, PreTrainedModel):
        return model_class._from_config(config)
    return AutoModel.from_config(config)


def encoder_of(model: nn.Module, modality: str) -> nn.Module:
    """Return the part of a model that turns one modality's input into features."""
    children = dict(model.named_children())
    names = ["encoder"] if "decoder" in children else []
    towers = [kind for kind, known in TOWERS.items() if children.keys() & known]
    # A lone vision_model or text_model is the body of its wrapper, and not one tower of several.
    if len(towers) > 1 or (towers and "decoder" in children):
        names = [*TOWERS[modality], *names]
    found = next((children[name] for name in names if name in children and takes_input(children[name])), None)
    return model if found is None else encoder_of(found, modality)


def input_names(backbone: nn.Module) -> tuple[str, ...]:
    """Return the arguments that the backbone's `forward` names."""
    parameters = inspect.signature(backbone.forward).parameters.values()
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))


def takes_input(module: nn.Module) -> bool:
    """Whether a module reads a model's input, and is not an inner stack that needs its embeddings made for it."""
    return any(name in INPUT_RANKS and name != "inputs_embeds" for name in input_names(module))


def is_causal(backbone: nn.Module) -> bool:
    """Whether a position sees only those before it, so that just the last one has read the whole input."""
    flags = [flag for module in backbone.modules() if isinstance(flag := getattr(module, "is_causal", None), bool)]
    if flags:
        return any(flags)
    model_type = getattr(getattr(backbone, "config", None), "model_type", None)
    return model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def is_pretrained(module: nn.Module) -> bool:
    """Whether most weights came from a checkpoint. The Transformers loader marks those that did."""
    sizes = [(parameter.numel(), getattr(parameter, "_is_hf_initialized", False)) for parameter in module.parameters()]
    return 2 * sum(size for size, loaded in sizes if loaded) >= sum(size for size, _ in sizes)


def probe(backbone: nn.Module) -> tuple[dict[str, Tensor], Any]:
    """Return a small made-up input and the backbone's output for it; the output is None if it needs a special one."""
    config, names = getattr(backbone, "config", None), input_names(backbone)
    weight = next(parameter for parameter in backbone.parameters() if parameter.is_floating_point())
    main = next((name for name in names if name in INPUT_RANKS), None)
    size = getattr(config, "image_size", None) or 224
    height, width = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    frames = getattr(config, "max_length", None) or 64
    shapes: dict[str | None, list[tuple[Any, ...]]] = {
        "input_ids": [(1, 16)],
        "pixel_values": [(1, getattr(config, "num_channels", 3), height, width)],
        "input_values": [(1, 8000), (1, frames, bins)],
        "input_features": [(1, bins, 2 * getattr(config, "max_source_positions", 32)), (1, frames, bins)],
    }
    dtype, device = torch.long if main == "input_ids" else weight.dtype, "cpu" if weight.is_meta else weight.device
    for shape in shapes.get(main, []):
        try:
            inputs = {cast(str, main): torch.ones(shape, dtype=dtype, device=device)}
            with evaluating(backbone), torch.no_grad():
                return inputs, backbone(**inputs)
        except Exception as error:  # Backbones refuse an input with errors of every type.
            logger.debug("The backbone refused %s of shape %s: %s", main, shape, error)
    return {}, None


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


def feature_width(config: PreTrainedConfig, output: Any, pooling: str) -> int:
    """Return the width of the features: measured if `probe` gave an output, and otherwise from the config."""
    if output is not None:
        return int(pool(output, None, pooling).shape[-1])
    for source in (config.get_text_config(), config):
        for name in ("hidden_size", "hidden_sizes", "d_model", "embed_dim"):
            if width := getattr(source, name, None):
                return int(width[-1] if isinstance(width, list | tuple) else width)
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


def pool(output: Any, mask: Tensor | None, pooling: str) -> Tensor:
    """Return `[batch, width]` features, or `[batch, positions, width]` for the pooling `none`."""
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
    if pooling == "mean":
        return states.masked_fill(~real, 0).sum(1, dtype=torch.float32) / real.sum(1).clamp_min(1)
    if pooling == "max":
        return states.masked_fill(~real & real.any(1, keepdim=True), -torch.inf).amax(1)
    order = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
    position = (real * (order if pooling == "last" else order.flip(0))).argmax(1, keepdim=True)
    return states.gather(1, position.expand(-1, -1, states.shape[2])).squeeze(1)
