"""PEFT. An adapter folder has no config.json, so the head that it saves carries a description of the whole model."""

import json
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, cached_file

from ..models.config import MixedRadixConfig
from ..models.names import LabelNames

if TYPE_CHECKING:
    from ..models.base import MixedRadixModel

DESCRIPTION = "description"


def follow_wrapping(model: "MixedRadixModel", classifier: nn.Module) -> None:
    """Describe the model in the heads that PEFT saves, or drop the description when a head is merged back."""
    classifier._buffers.pop(DESCRIPTION, None)
    for head in getattr(classifier, "modules_to_save", {}).values():
        text = json.dumps({**model.config.to_diff_dict(), "label_names": model.config.label_names})
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        head.register_buffer(DESCRIPTION, data.to(head.device))
        head.register_load_state_dict_pre_hook(_check_description)


def _read(description: Tensor) -> dict[str, Any]:
    return json.loads(description.cpu().numpy().tobytes())


def _check_description(head: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if (own := head._buffers.get(DESCRIPTION)) is not None and prefix + DESCRIPTION in state:
        ours, saved = _read(own), _read(state[prefix + DESCRIPTION])
        if ours["pooling"] != saved["pooling"] or ours["label_names"] not in (None, saved["label_names"]):
            raise ValueError("the adapter was trained with other label names or pooling; load it with from_pretrained")
        state[prefix + DESCRIPTION] = own  # Its length may differ, which loading would refuse.


def check_head_is_saved(model: "MixedRadixModel") -> None:
    """Refuse to train an adapter that would leave a new head frozen and unsaved."""
    if not hasattr(model, "peft_config") or model.classifier is not model.head:
        return
    way_out = "give it task_type='SEQ_CLS' or 'TOKEN_CLS', or modules_to_save=['classifier']"
    if not model.head_is_stored:
        raise ValueError(f"this PEFT config would neither train nor save the new head; {way_out}")
    if not model.can_generate():
        warnings.warn(f"This PEFT config leaves the saved head frozen; to train it, {way_out}.", stacklevel=2)


def load_adapter(cls: type["MixedRadixModel"], source: str, hub: Mapping[str, Any], **options: Any) -> Any:
    """Return the `PeftModel` saved in `source`, or None if there is none."""
    if cached_file(source, ADAPTER_CONFIG_NAME, _raise_exceptions_for_missing_entries=False, **hub) is None:
        return None
    from peft import PeftConfig, PeftModel

    base = PeftConfig.from_pretrained(source, **hub).base_model_name_or_path
    if not base:
        raise ValueError(f"{source} does not name its base model; build that, and call PeftModel.from_pretrained")
    with safe_open(str(cached_file(source, ADAPTER_SAFE_WEIGHTS_NAME, **hub)), "pt") as weights:
        for key in weights.keys():  # noqa: SIM118
            if key.endswith(f"classifier.{DESCRIPTION}"):
                saved = _read(weights.get_tensor(key))
                saved["label_names"] = saved["label_names"] and LabelNames(saved["label_names"], distinct=False)
                options["config"] = MixedRadixConfig(**saved)
    # The adapter's revision and subfolder are not the base model's.
    options = {
        name: value for name, value in options.items() if name not in ("revision", "subfolder", "adapter_kwargs")
    }
    trainable = options.pop("is_trainable", False)
    return PeftModel.from_pretrained(cls.from_pretrained(base, **options), source, is_trainable=trainable, **hub)
