"""Building a backbone, and finding out which part of it to run and what that part reads."""

import inspect
import logging
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..heads.torch_utils import evaluating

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
        return model_class(config)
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


def max_length(backbone: nn.Module) -> int | None:
    """Return how many tokens a text may have, if the backbone has a limit."""
    limit = getattr(getattr(backbone, "config", None), "max_position_embeddings", None)
    positions = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)  # RoBERTa and its kin count positions from just past this.
    return limit if limit is None or padding is None else limit - padding - 1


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
