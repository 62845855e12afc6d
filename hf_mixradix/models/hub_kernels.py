"""Transformers' Hub kernels: compiled layers that it swaps in by default on a GPU.

The model that swapped them in holds the switch. The Trainer reads it to turn them off under DataParallel, and `train`
to exchange them for ones that have a backward pass. All those layers are in the backbone, so the switch stays there.
"""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def _switch_owner(model: PreTrainedModel) -> PreTrainedModel:
    return model.backbone if isinstance(model.backbone, PreTrainedModel) else model  # A tower may be a bare module.


def _backbone_property(name: str) -> Any:
    def get(model: PreTrainedModel) -> object:
        return getattr(PreTrainedModel, name).fget(_switch_owner(model))

    def assign(model: PreTrainedModel, value: object) -> None:
        getattr(PreTrainedModel, name).fset(_switch_owner(model), value)

    return property(get, assign)


class BackboneKernels(PreTrainedModel):
    """A model whose switch for Hub kernels is its backbone's."""

    use_kernels = _backbone_property("use_kernels")
    kernels_mode = _backbone_property("kernels_mode")

    def set_use_kernels(self, *args: Any, **kwargs: Any) -> None:
        PreTrainedModel.set_use_kernels(_switch_owner(self), *args, **kwargs)

    def reset_kernels(self) -> bool:
        return PreTrainedModel.reset_kernels(_switch_owner(self))

    def inherit_kernels(self, source: PreTrainedModel) -> None:
        """Take over the switch of a model that the backbone was only a part of."""
        if source.use_kernels and not self.use_kernels:
            _switch_owner(self).kernel_config = source.kernel_config
            self.set_use_kernels(True, device_map=getattr(source, "hf_device_map", None))


def without_hub_kernels(model: nn.Module) -> nn.Module:
    """Return a model that runs plain torch, as an exported graph must. Any copy shares the weights."""
    if not getattr(model, "use_kernels", False):
        return model
    plain: Any = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    plain.set_use_kernels(False)  # A PEFT wrapper passes on a call, but not an assignment.
    return plain
