"""Making PEFT save a whole, loadable model, although it writes only weights and a config of its own."""

import copy
import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..heads.fitted import Fitted
from ..heads.head import MixedRadixClassificationHead
from ..hub.adapters import DESCRIPTION, check_all_loaded, read_description
from ..hub.base_sample import Sample
from ..hub.staging import destination, holds_weights
from .config import MixedRadixConfig
from .network import MixedRadixNetwork
from .saving import write_shim

NOT_OUR_MODULES = r"(?#This adapter needs hf_mixradix)(?!backbone\.|dense\.).*"
"""Every module of a stock model, so that loading our adapter onto one fails, and does not leave its head random."""


def description_of(config: MixedRadixConfig, base_sample: Sample, fitted: Fitted) -> Tensor:
    labels = {"label_names": config.label_names, "code_book": config.code_book.to_dict()}
    text = json.dumps({**config.to_diff_dict(), **labels, "base_sample": base_sample, "fitted": fitted.to_dict()})
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def check_description(config: MixedRadixConfig, description: Tensor) -> None:
    saved = read_description(description)
    if config.pooling != saved["pooling"] or config.label_names not in (None, saved["label_names"]):
        raise ValueError("the adapter was trained with other label names or pooling; load it with from_pretrained")


def read_adapter_record(head: MixedRadixClassificationHead, description: Tensor) -> None:
    """Give the head the record that was saved with an adapter. It names the weights that it is true of."""
    saved = read_description(description)
    if "fitted" in saved:
        head.scorer.state.restore_fitted(Fitted.from_dict(saved["fitted"]))


def describe_saved_heads(classifier: nn.Module, config: MixedRadixConfig, base_sample: Sample) -> None:
    """Make the copies of the head that PEFT saves describe the model, or stop a head that is merged back doing so."""
    if DESCRIPTION in dict(classifier.named_buffers(recurse=False)):
        delattr(classifier, DESCRIPTION)
    for head in getattr(classifier, "modules_to_save", {}).values():
        head.register_buffer(DESCRIPTION, torch.zeros(1, dtype=torch.uint8, device=head.device))
        head.register_state_dict_post_hook(functools.partial(_describe, config, base_sample))
        head.register_load_state_dict_pre_hook(functools.partial(_take_description, config))


def _describe(
    config: MixedRadixConfig, base_sample: Sample, head: Any, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    if prefix + DESCRIPTION in state:
        state[prefix + DESCRIPTION] = description_of(config, base_sample, head.scorer.state.record)


def _take_description(config: MixedRadixConfig, head: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if hasattr(head, DESCRIPTION) and prefix + DESCRIPTION in state:
        check_description(config, state[prefix + DESCRIPTION])
        read_adapter_record(head, state[prefix + DESCRIPTION])
        state[prefix + DESCRIPTION] = head.description  # The buffer only holds a place in the state.


def refuse_foreign_weights(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Stop PEFT from loading a stock model's adapter, none of whose weights would be used, with only a warning."""
    parts = {name for name, _ in (*model.named_children(), *model.named_buffers(recurse=False))}
    foreign = [
        name for name in state if name.startswith(prefix) and name.removeprefix(prefix).split(".")[0] not in parts
    ]
    check_all_loaded((), foreign, "being loaded")


def save_config_with_adapters(model: MixedRadixNetwork, peft_configs: dict[str, Any]) -> None:
    """Have each PEFT config write our config.json too, which leads the Auto classes and pipelines to our class.

    `PeftModel.save_pretrained` calls no method of the model. The configs are copied, as the user may reuse them.
    """
    for name, given in peft_configs.items():
        peft_configs[name] = own = copy.copy(given)
        own.save_pretrained = functools.partial(_save_peft_config, own, model.config, type(model))


def _save_peft_config(
    own: Any, config: MixedRadixConfig, model_class: type[MixedRadixNetwork], folder: str, **options: Any
) -> None:
    saved = copy.copy(own)
    if getattr(saved, "exclude_modules", True) is None:
        saved.exclude_modules = NOT_OUR_MODULES
    type(saved).save_pretrained(saved, folder, **options)
    if not holds_weights(destination(Path(folder))):  # That model's own config.json stays.
        write_shim(model_class, config, Path(folder))
        config.save_pretrained(folder)
