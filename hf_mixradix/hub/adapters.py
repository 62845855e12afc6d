"""PEFT saves no config.json with an adapter, so the head that it saves carries a description of the whole model."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, cached_file

DESCRIPTION = "description"
"""The buffer that holds the config and the label names, as JSON bytes."""


def describe_saved_heads(classifier: nn.Module, describe: Callable[[], Mapping[str, Any]]) -> None:
    """Put the description in the copies of the head that PEFT has wrapped, or drop it from a head merged back."""
    if DESCRIPTION in dict(classifier.named_buffers(recurse=False)):
        delattr(classifier, DESCRIPTION)
    for head in getattr(classifier, "modules_to_save", {}).values():
        data = torch.frombuffer(bytearray(json.dumps(describe()).encode()), dtype=torch.uint8)
        head.register_buffer(DESCRIPTION, data.to(head.device))
        head.register_load_state_dict_pre_hook(_check_description)


def saved_description(source: str, **hub: Any) -> dict[str, Any] | None:
    """Return the description in the adapter saved in `source`, or None if that adapter holds no head."""
    with safe_open(str(cached_file(source, ADAPTER_SAFE_WEIGHTS_NAME, **hub)), "pt") as weights:
        keys = (key for key in weights.keys() if key.endswith(f"classifier.{DESCRIPTION}"))  # noqa: SIM118
        return next((_read(weights.get_tensor(key)) for key in keys), None)


def _read(description: Tensor) -> dict[str, Any]:
    return json.loads(description.cpu().numpy().tobytes())


def _check_description(head: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if (own := getattr(head, DESCRIPTION, None)) is not None and prefix + DESCRIPTION in state:
        ours, saved = _read(own), _read(state[prefix + DESCRIPTION])
        if ours["pooling"] != saved["pooling"] or ours["label_names"] not in (None, saved["label_names"]):
            raise ValueError("the adapter was trained with other label names or pooling; load it with from_pretrained")
        state[prefix + DESCRIPTION] = own  # Its length may differ, which loading would refuse.
