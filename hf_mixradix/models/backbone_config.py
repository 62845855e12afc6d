"""Reading the backbone's config out of a saved config.json."""

import re
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from .names import LABEL_KEYS

MAX_REPEATS = 4096
"""Layers, blocks or experts in a saved backbone. Building millions would hang before any weight is read."""
REPEAT_KEY = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks|experts|stages)$|^\w+coder_layers$|^depths?$")
"""Matches the settings that count them, such as `num_hidden_layers`, `encoder_layers` and `depths`."""


def read_backbone_config(saved: Mapping[str, Any]) -> PreTrainedConfig:
    """Return the config that `saved` describes. Transformers leaves a sub-config as a dict."""
    model_type = str(saved.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"the backbone's model_type is {model_type!r}, which Transformers does not know; upgrade Transformers, "
            "or register a custom backbone with AutoConfig.register and AutoModel.register"
        )
    return CONFIG_MAPPING[model_type](**_checked_settings(saved))


def _checked_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings without any labels, at every depth, and refuse counts that no real model has."""
    settings = {}
    for key, value in saved.items():
        if REPEAT_KEY.search(str(key)):
            _check_repeats(key, value)
        if key not in LABEL_KEYS:
            settings[key] = _checked_settings(value) if isinstance(value, dict) else value
    return settings


def _check_repeats(key: str, value: object) -> None:
    counts = value if isinstance(value, list) else [value]
    for count in counts:
        if isinstance(count, int) and count > MAX_REPEATS:
            raise ValueError(f"config.json gives the backbone {key}={count}, past the limit of {MAX_REPEATS}")
