"""Taking the output layer out of a stock model, so that its `logits` are the features that the layer read."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from ..heads.torch_utils import evaluating


class Removed(nn.Identity):
    """Stands where the output layer was. Some models read that layer's dtype or device from its `weight`."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.register_buffer("weight", layer.weight.new_empty(0), persistent=False)


def output_layer_settings(model: PreTrainedModel) -> dict[str, Any]:
    """Return the config settings under which a head takes over the model's output layer."""
    name = _find(model)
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


def check_no_adapter(model: nn.Module) -> None:
    """Refuse PEFT's layers: in a model of another class they would be saved under names that nothing loads."""
    if any(isinstance(getattr(module, "base_layer", None), nn.Module) for module in model.modules()):
        raise ValueError("the model holds an adapter; load it as a PeftModel, and convert its merge_and_unload()")


def classifier_settings(model: PreTrainedModel) -> dict[str, Any]:
    """Return `output_layer_settings`, and what else a stock classifier says of its labels."""
    settings, id2label = output_layer_settings(model), cast(dict[int, str], model.config.id2label)
    named = any(name != f"LABEL_{index}" for index, name in id2label.items())
    return settings | {"id2label": id2label if named else None, "problem_type": model.config.problem_type}


def _find(model: PreTrainedModel) -> str:
    """Return the name of the linear layer that gives a stock classifier's or language model's logits."""
    layer = model.get_output_embeddings() if model.can_generate() else None
    inside_body = set(model.base_model.modules()) if model.base_model is not model else set()
    found = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (module is layer if layer is not None else module not in inside_body)
        and (layer is not None or module.out_features == model.config.num_labels)
    ]
    if not found:
        raise ValueError(f"{type(model).__name__} cannot be converted: its logits do not come from one nn.Linear layer")
    return found[-1]


def _tied_name(model: PreTrainedModel, output_layer: str) -> str | None:
    """Return the other name of the output layer's weight, if it is tied."""
    name = f"{output_layer}.weight"
    weight = model.get_parameter(name)
    shared = (other for other, parameter in model.named_parameters(remove_duplicate=False) if parameter is weight)
    return next((other for other in shared if other != name), None)


def remove_output_layer(model: PreTrainedModel, name: str) -> nn.Linear:
    """Replace the layer with an identity, forget its ties, and return it."""
    layer = dict(model.named_modules()).get(name)
    if not isinstance(layer, nn.Linear):
        raise ValueError(f"output_layer is {name!r}, which is not a linear layer of {type(model).__name__}")
    ties = model.get_expanded_tied_weights_keys()
    model.set_submodule(name, Removed(layer))
    model._tied_weights_keys = {a: b for a, b in ties.items() if not any(key.startswith(f"{name}.") for key in (a, b))}
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    return layer


@torch.no_grad()
def check_logits_come_from(model: PreTrainedModel, output_layer: str, inputs: Mapping[str, Any]) -> None:
    """Refuse a model that does more to its output layer's scores than choose among their positions."""
    seen: list[torch.Tensor] = []
    with (
        evaluating(model),
        model.get_submodule(output_layer).register_forward_hook(
            lambda layer, features, scores: seen.append(scores.clone())
        ),
    ):
        logits = model(**inputs).logits
    scores = seen[0].flatten(0, -2).float() if len(seen) == 1 else None
    rows = logits.flatten(0, -2)[-4:].float()
    if scores is None or scores.shape[1] != rows.shape[1] or not all((scores == row).all(1).any() for row in rows):
        raise ValueError(
            f"{type(model).__name__} cannot be converted faithfully: its logits are not just its output layer's, "
            "as happens when they are scaled, capped, masked or averaged over two heads"
        )
