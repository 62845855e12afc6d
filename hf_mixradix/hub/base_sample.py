"""Telling whether an adapter's base model still has the weights that the adapter was trained on.

An adapter names its base only by folder or Hub id. The model may have been trained after it was loaded from there, or
another may have taken its place. A digest would also refuse the same weights in another precision, so values are kept.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

Sample = dict[str, list[float]]
"""A few values of each weight, by its name."""
VALUES = 8
KEEP_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The values of LoRA's `init_lora_weights` that do not rewrite the base model's weights."""


def _values(weight: Tensor) -> Tensor | None:
    """Return evenly spaced values, or None for a quantized, sharded or offloaded weight."""
    # `isinstance` would also accept a DTensor or any other tensor subclass that is only flagged as a parameter.
    if not issubclass(type(weight), nn.Parameter) or weight.is_meta:
        return None
    # bitsandbytes can pack 4-bit values into a floating-point dtype, and then only `quant_state` tells.
    if not weight.is_floating_point() or weight.itemsize < 2 or hasattr(weight, "quant_state"):
        return None
    return weight.detach().flatten()[:: max(1, weight.numel() // VALUES)][:VALUES].float().cpu()


def sample_base(backbone: nn.Module, peft_configs: Iterable[Any]) -> Sample:
    """Sample the frozen weights of a backbone that has just been given an adapter, under their earlier names."""
    if any(getattr(config, "init_lora_weights", True) not in KEEP_BASE for config in peft_configs):
        return {}
    frozen = ((name, _values(weight)) for name, weight in backbone.named_parameters() if not weight.requires_grad)
    return {name.replace(".base_layer", ""): values.tolist() for name, values in frozen if values is not None}


def check_same_base(backbone: nn.Module, sample: Sample, adapter: str, base: str) -> None:
    """Refuse a newly loaded backbone that differs from the sample by more than rounding to half precision."""
    for name, weight in backbone.named_parameters():
        # A frozen weight is one that nothing reads, and that a checkpoint may lack.
        values = _values(weight) if name in sample and weight.requires_grad else None
        if values is None or len(values) != len(sample[name]):
            continue
        if not torch.allclose(values, torch.tensor(sample[name]), rtol=2**-7, atol=1e-7):
            raise ValueError(
                f"the adapter {adapter} was trained on other weights than its base model {base} holds, such as {name}: "
                "that was trained further before it got the adapter, or has been replaced since. Load the right "
                "base, and call PeftModel.from_pretrained"
            )
