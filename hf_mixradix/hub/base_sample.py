"""Checking that an adapter's base model still has the weights that the adapter was trained on.

An adapter names its base only by folder or Hub id. The model may have been trained after it was loaded from there, or
another may have replaced it. A hash would also refuse the same weights in another precision, so a few values of each
weight are saved and compared.
"""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from .mapping import is_plain

Sample: TypeAlias = dict[str, list[float]]
"""A few values of each weight, by its name."""

VALUES_PER_WEIGHT = 8
"""Saved adapters depend on this."""
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The values of LoRA's `init_lora_weights` that do not rewrite the base model's weights."""

# These allow for rounding to bf16, and for small values that underflow in fp16.
RELATIVE_TOLERANCE = 2**-7
ABSOLUTE_TOLERANCE = 1e-7


def sample_base(backbone: nn.Module, peft_configs: Iterable[object]) -> Sample:
    """Sample the frozen weights of a backbone that has just been given an adapter, by their names from before that."""
    inits = [getattr(config, "init_lora_weights", True) for config in peft_configs]
    if any(init not in INITS_THAT_KEEP_THE_BASE for init in inits):
        return {}
    sample = {}
    for name, weight in backbone.named_parameters():
        if not weight.requires_grad and _is_readable(weight):
            original_name = name.replace(".base_layer", "")
            sample[original_name] = _spaced_values(weight).tolist()
    return sample


def check_same_base(backbone: nn.Module, sample: Sample, adapter: str, base: str) -> None:
    """Refuse a newly loaded backbone that differs from the sample by more than rounding to half precision."""
    for name, weight in backbone.named_parameters():
        # A weight that is frozen on loading is one that nothing reads, and that a checkpoint may lack.
        if name not in sample or not weight.requires_grad or not _is_readable(weight):
            continue
        found = _spaced_values(weight)
        expected = torch.tensor(sample[name])
        if len(found) != len(expected):
            continue
        if not torch.allclose(found, expected, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE):
            raise ValueError(
                f"the adapter {adapter} was trained on other weights than its base model {base} holds, such as {name}: "
                "that was trained further before it got the adapter, or has been replaced since. Load the right "
                "base, and call PeftModel.from_pretrained"
            )


def _is_readable(weight: Tensor) -> bool:
    """Whether the weight holds its own values, and is not sharded, offloaded or quantized."""
    return is_plain(weight) and weight.is_floating_point() and weight.itemsize >= 2


def _spaced_values(weight: Tensor) -> Tensor:
    """Return at most `VALUES_PER_WEIGHT` evenly spaced values, in fp32 on the CPU."""
    stride = max(1, weight.numel() // VALUES_PER_WEIGHT)
    values = weight.detach().flatten()[::stride]
    return values[:VALUES_PER_WEIGHT].float().cpu()
