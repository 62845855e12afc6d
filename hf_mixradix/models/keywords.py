"""Sorting the keyword arguments of `from_pretrained`, `from_backbone` and `with_new_head` by where they belong."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from transformers import PreTrainedConfig

from .code_book import BOOK_KEYS
from .config import MixedRadixConfig
from .names import LABEL_KEYS

Options: TypeAlias = dict[str, Any]
"""Keyword arguments that are passed on."""


def _field_names(config_class: type[PreTrainedConfig]) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)}


LABEL_SETTINGS = {*LABEL_KEYS, "label_names"}
"""The keywords that give the labels, by number or by name."""
OWN_FIELDS = _field_names(MixedRadixConfig) - _field_names(PreTrainedConfig)
SETTINGS = {*OWN_FIELDS, *LABEL_SETTINGS, *BOOK_KEYS, "problem_type"}
"""The keywords that belong in the config."""
LOSS_WEIGHTS = ("class_weights", "axis_weights")


class SplitOptions(NamedTuple):
    settings: Options
    """For the config. A setting of None counts as not given."""
    loss_weights: Options
    """For the head."""
    others: Options


def split_options(options: Mapping[str, Any]) -> SplitOptions:
    split = SplitOptions(settings={}, loss_weights={}, others={})
    for name, value in options.items():
        if name in LOSS_WEIGHTS:
            split.loss_weights[name] = value
        elif name not in SETTINGS:
            split.others[name] = value
        elif value is not None:
            split.settings[name] = value
    return split


def settings_of(config: MixedRadixConfig) -> Options:
    """Return the keywords that give another model this config's labels, pooling and head."""
    excluded = {
        *LABEL_SETTINGS,
        *BOOK_KEYS,
        "label_names_sha256",
        "label_texts_sha256",
        "backbone_config",
        "backbone_class",
    }
    settings: Options = {"label_names": config.names, "code_book": config.code_book}
    for name in sorted(SETTINGS - excluded):
        settings[name] = getattr(config, name)
    return {name: value for name, value in settings.items() if value is not None}
