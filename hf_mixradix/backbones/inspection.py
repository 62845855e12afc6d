"""Building a backbone, and finding out which part of it to run and which inputs that part takes."""

import inspect
import logging
from typing import TypeAlias

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from ..heads.torch_utils import evaluating

logger = logging.getLogger(__name__)

BackboneOutput: TypeAlias = ModelOutput | tuple[Tensor, ...]

TOWERS = {
    "text": ("text_model", "language_model", "text_encoder"),
    "image": ("vision_model", "vision_tower", "vision_encoder", "visual"),
    "audio": ("audio_model", "audio_tower", "audio_encoder"),
}
"""The attribute names under which multimodal models keep each modality's encoder."""
INPUT_RANKS = {
    "features": 2,
    "input_ids": 2,
    "inputs_embeds": 3,
    "pixel_values": 4,
    "input_values": 2,
    "input_features": 3,
}
"""The names of models' main inputs, and the number of dimensions that a batch of each has."""

# Chosen by hand: the sizes of `probe`'s dummy input, where the backbone's config does not give them.
PROBE_TOKENS = 16
PROBE_IMAGE_SIZE = 224
PROBE_CHANNELS = 3
PROBE_AUDIO_SAMPLES = 8000
PROBE_FRAMES = 64
PROBE_MEL_BINS = 80


def build_backbone(config: PreTrainedConfig, class_name: str | None) -> PreTrainedModel:
    """Build a randomly initialised backbone: the Transformers class of that name, or else the `AutoModel`."""
    model_class = getattr(transformers, class_name or "", None)
    if isinstance(model_class, type) and issubclass(model_class, PreTrainedModel):
        return model_class(config)
    return AutoModel.from_config(config)


def encoder_of(model: nn.Module, modality: str) -> nn.Module:
    """Return the submodule that turns one modality's input into features, which may be the model itself."""
    children = dict(model.named_children())
    has_decoder = "decoder" in children
    towers = [kind for kind, names in TOWERS.items() if children.keys() & names]

    candidates: list[str] = []
    # A lone vision_model or text_model is the body of its wrapper, and not one tower of several.
    if len(towers) > 1 or (towers and has_decoder):
        candidates.extend(TOWERS[modality])
    if has_decoder:
        candidates.append("encoder")

    for name in candidates:
        if name in children and takes_input(children[name]):
            return encoder_of(children[name], modality)
    return model


def input_names(backbone: nn.Module) -> tuple[str, ...]:
    """Return the named arguments of the backbone's `forward`."""
    parameters = inspect.signature(backbone.forward).parameters.values()
    variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    return tuple(parameter.name for parameter in parameters if parameter.kind not in variadic)


def takes_input(module: nn.Module) -> bool:
    """Whether a module takes a model's raw input, unlike an inner stack of layers, which takes only embeddings."""
    return any(name in INPUT_RANKS and name != "inputs_embeds" for name in input_names(module))


def max_length(backbone: nn.Module) -> int | None:
    """Return how many tokens a text may have, or None if the backbone has no limit."""
    config = getattr(backbone, "config", None)
    num_positions = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    embeddings = getattr(backbone, "embeddings", None)
    position_embeddings = getattr(embeddings, "position_embeddings", None)
    padding_index = getattr(position_embeddings, "padding_idx", None)
    if num_positions is None or padding_index is None:
        return num_positions
    return num_positions - padding_index - 1  # Models like RoBERTa count positions from just past the padding index.


def is_causal(backbone: nn.Module) -> bool:
    """Whether a position attends only to earlier ones, so that only the last has seen the whole input."""
    attributes = [getattr(module, "is_causal", None) for module in backbone.modules()]
    flags = [attribute for attribute in attributes if isinstance(attribute, bool)]
    if flags:
        return any(flags)
    config = getattr(backbone, "config", None)
    model_type = getattr(config, "model_type", None)
    return model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def is_pretrained(module: nn.Module) -> bool:
    """Whether at least half of the weights came from a checkpoint. The Transformers loader marks those that did."""
    parameters = list(module.parameters())
    total = sum(parameter.numel() for parameter in parameters)
    loaded = sum(parameter.numel() for parameter in parameters if getattr(parameter, "_is_hf_initialized", False))
    return 2 * loaded >= total


def probe(backbone: nn.Module) -> tuple[dict[str, Tensor], BackboneOutput | None]:
    """Run the backbone on a small dummy input, and return that input and the output.

    A backbone that needs a special input gives `({}, None)`.
    """
    main_input = next((name for name in input_names(backbone) if name in INPUT_RANKS), None)
    if main_input is None:
        return {}, None
    weight = next(parameter for parameter in backbone.parameters() if parameter.is_floating_point())
    dtype = torch.long if main_input == "input_ids" else weight.dtype
    device = "cpu" if weight.is_meta else weight.device
    for shape in _probe_shapes(main_input, getattr(backbone, "config", None)):
        try:
            inputs = {main_input: torch.ones(shape, dtype=dtype, device=device)}
            with evaluating(backbone), torch.no_grad():
                return inputs, backbone(**inputs)
        except Exception as error:  # Backbones refuse an input with errors of every type.
            logger.debug("The backbone refused %s of shape %s: %s", main_input, shape, error)
    return {}, None


def _probe_shapes(main_input: str, config: PreTrainedConfig | None) -> list[tuple[int, ...]]:
    """Return the shapes to try for a batch of one example."""

    def size(name: str, default: int) -> int:
        return getattr(config, name, None) or default

    if main_input == "input_ids":
        return [(1, PROBE_TOKENS)]
    if main_input == "pixel_values":
        return [(1, size("num_channels", PROBE_CHANNELS), *_image_size(config))]

    # Audio models differ in whether they take a waveform or a spectrogram, and in the spectrogram's layout.
    bins = size("num_mel_bins", size("feature_projection_input_dim", PROBE_MEL_BINS))
    frames_first = (1, size("max_length", PROBE_FRAMES), bins)
    if main_input == "input_values":
        return [(1, PROBE_AUDIO_SAMPLES), frames_first]
    if main_input == "input_features":
        frames = 2 * size("max_source_positions", PROBE_FRAMES // 2)  # Whisper takes two frames for each position.
        return [(1, bins, frames), frames_first]
    return []


def _image_size(config: PreTrainedConfig | None) -> tuple[int, ...]:
    """Return the height and the width. A config gives either both or one number."""
    size = getattr(config, "image_size", None) or PROBE_IMAGE_SIZE
    if isinstance(size, list | tuple):
        return tuple(size)
    return size, size
