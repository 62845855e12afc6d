"""Taking the output layer out of a stock model, so that its `logits` are the features that the layer took."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backbones.batches import Batch
from ..heads.torch_utils import evaluating

# Chosen by hand.
CHECKED_POSITIONS = 4
"""How many of a model's last logit vectors are compared with its output layer's."""


class Removed(nn.Identity):
    """Replaces the output layer. Some models read that layer's dtype or device from its `weight`."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.register_buffer("weight", layer.weight.new_empty(0), persistent=False)


def output_layer_settings(model: PreTrainedModel) -> dict[str, Any]:
    """Return the config settings under which a head takes over the model's output layer."""
    name = _output_layer_name(model)
    layer = cast(nn.Linear, model.get_submodule(name))
    if type(layer) is not nn.Linear or layer.weight.is_meta:
        found = "offloaded" if layer.weight.is_meta else f"a {type(layer).__name__}"
        raise ValueError(
            f"{type(model).__name__} cannot be converted: its output layer is {found}, but must be a plain nn.Linear "
            "in memory; if the model was quantised or offloaded, load it without that"
        )
    if layer._forward_hooks or layer._forward_pre_hooks:
        raise ValueError(f"{type(model).__name__} cannot be converted: its output layer has hooks; remove them first")
    check_no_adapter(model)
    return {
        "output_layer": name,
        "tied_embedding": _tied_name(model, name),
        "num_labels": layer.out_features,
        "normalize": False,
        "bias": layer.bias is not None,
    }


def digit_vocabulary_settings(model: PreTrainedModel) -> dict[str, Any]:
    """Return the config settings under which a table of digits replaces both of a language model's own tables."""
    check_no_adapter(model)
    name = _output_layer_name(model)
    layer = cast(nn.Linear, model.get_submodule(name))
    return {"output_layer": name, "num_labels": layer.out_features, "normalize": False, "bias": False}


def check_no_adapter(model: nn.Module) -> None:
    """Refuse PEFT's layers: in a model of another class they would be saved under names that nothing loads."""
    if any(isinstance(getattr(module, "base_layer", None), nn.Module) for module in model.modules()):
        raise ValueError("the model holds an adapter; load it as a PeftModel, and convert its merge_and_unload()")


def classifier_settings(model: PreTrainedModel) -> dict[str, Any]:
    """Return `output_layer_settings`, and what else a stock classifier says of its labels."""
    settings = output_layer_settings(model)
    id2label = cast(dict[int, str], model.config.id2label)
    has_names = any(name != f"LABEL_{index}" for index, name in id2label.items())
    return settings | {"id2label": id2label if has_names else None, "problem_type": model.config.problem_type}


def _output_layer_name(model: PreTrainedModel) -> str:
    """Return the name of the linear layer that gives a stock classifier's or language model's logits."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    lm_head = model.get_output_embeddings() if model.can_generate() else None
    if lm_head is not None:
        candidates = [name for name, layer in layers.items() if layer is lm_head]
    else:
        body = set() if model.base_model is model else set(model.base_model.modules())
        num_labels = model.config.num_labels
        candidates = [name for name, layer in layers.items() if layer not in body and layer.out_features == num_labels]
    if not candidates:
        raise ValueError(f"{type(model).__name__} cannot be converted: its logits do not come from one nn.Linear layer")
    return candidates[-1]


def _tied_name(model: PreTrainedModel, output_layer: str) -> str | None:
    """Return the other name of the output layer's weight, if it is tied."""
    own_name = f"{output_layer}.weight"
    weight = model.get_parameter(own_name)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter is weight and name != own_name:
            return name
    return None


def remove_output_layer(model: PreTrainedModel, name: str) -> nn.Linear:
    """Replace the layer with an identity, forget its ties, and return it."""
    layer = dict(model.named_modules()).get(name)
    if not isinstance(layer, nn.Linear):
        raise ValueError(f"output_layer is {name!r}, which is not a linear layer of {type(model).__name__}")
    forget_ties(model, [name])
    model.set_submodule(name, Removed(layer))
    return layer


def forget_ties(model: nn.Module, names: Sequence[str]) -> None:
    """Have a model, and each model within it, tie nothing to the weights of the submodules with these names."""
    # Inner models come first, since an outer one gathers their ties.
    for owner_name, owner in reversed(list(model.named_modules())):
        owner_prefix = f"{owner_name}." if owner_name else ""
        prefixes = tuple(f"{name.removeprefix(owner_prefix)}." for name in names if name.startswith(owner_prefix))
        if not prefixes or not isinstance(owner, PreTrainedModel):
            continue
        owner._tied_weights_keys = {
            target: source
            for target, source in owner.get_expanded_tied_weights_keys().items()
            if not (target.startswith(prefixes) or source.startswith(prefixes))
        }
        owner.all_tied_weights_keys = owner.get_expanded_tied_weights_keys(all_submodels=True)


@torch.no_grad()
def check_logits_come_from(model: PreTrainedModel, output_layer: str, inputs: Batch) -> None:
    """Refuse a model that does more to its output layer's scores than choose among their positions."""
    layer_outputs: list[Tensor] = []

    def record(layer: nn.Module, features: object, scores: Tensor) -> None:
        layer_outputs.append(scores.clone())  # The model may go on to change them in place.

    with evaluating(model), model.get_submodule(output_layer).register_forward_hook(record):
        logits = model(**inputs).logits
    if len(layer_outputs) != 1 or not _is_selection(logits, layer_outputs[0]):
        raise ValueError(
            f"{type(model).__name__} cannot be converted faithfully: its logits are not just its output layer's, "
            "as happens when they are scaled, capped, masked or averaged over two heads"
        )


def _is_selection(logits: Tensor, scores: Tensor) -> bool:
    """Whether each of the last few vectors of `[..., labels]` logits is among those of `[..., labels]` scores."""
    scores = scores.flatten(0, -2).float()
    logits = logits.flatten(0, -2)[-CHECKED_POSITIONS:].float()
    if scores.shape[1] != logits.shape[1]:
        return False
    return all((scores == vector).all(1).any() for vector in logits)
