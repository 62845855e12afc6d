"""Making PEFT save a whole, loadable model, although it writes only weights and a config of its own.

The model's config, labels and fitted record are saved as a *description*: JSON in a byte tensor of the head's.
"""

import copy
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from ..heads.fitted import Fitted
from ..heads.head import MixedRadixClassificationHead
from ..hub.adapters import DESCRIPTION, check_all_loaded, read_description
from ..hub.base_sample import Sample
from ..hub.damage import check_values
from ..hub.staging import apply_umask, destination, holds_weights
from .checkpoint import unbounded_buffers
from .config import MixedRadixConfig
from .network import MixedRadixNetwork
from .saving import write_shim

if TYPE_CHECKING:
    from peft import PeftConfig

STOCK_MODULES = r"(?#This adapter needs hf_mixradix)(?!backbone\.|dense\.).*"
"""Matches every module of a stock model. Excluding them makes it refuse the adapter, and not keep a random head."""


def _description(config: MixedRadixConfig, base_sample: Sample, fitted: Fitted) -> Tensor:
    description = {
        **config.to_diff_dict(),
        "label_names": config.label_names,
        "code_book": config.code_book.to_dict(),
        "base_sample": base_sample,
        "fitted": fitted.to_dict(),
    }
    return torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8)


def check_description(config: MixedRadixConfig, description: Tensor) -> None:
    """Refuse an adapter whose weights would fit the model, but mean something else in it."""
    saved = read_description(description)
    if config.pooling != saved["pooling"] or config.label_names not in (None, saved["label_names"]):
        raise ValueError("the adapter was trained with other label names or pooling; load it with from_pretrained")


def read_adapter_record(head: MixedRadixClassificationHead, description: Tensor) -> None:
    """Give the head the record that was saved with an adapter. It holds fingerprints of its weights."""
    saved = read_description(description)
    if "fitted" in saved:
        head.scorer.state.restore_fitted(Fitted.from_dict(saved["fitted"]))


def describe_saved_heads(classifier: nn.Module, config: MixedRadixConfig, base_sample: Sample) -> None:
    """Have each copy of the head in PEFT's wrapper save a description, or stop a head that was merged back doing so.

    Args:
        classifier: The module that is being assigned to the model's `classifier`.
    """
    if DESCRIPTION in dict(classifier.named_buffers(recurse=False)):
        delattr(classifier, DESCRIPTION)
    for head in getattr(classifier, "modules_to_save", {}).values():
        # The buffer only holds a place in the state dict, which the hooks fill and empty.
        head.register_buffer(DESCRIPTION, torch.zeros(1, dtype=torch.uint8, device=head.device))
        head.register_state_dict_post_hook(functools.partial(_save_description, config, base_sample))
        head.register_load_state_dict_pre_hook(functools.partial(_load_description, config))


def _save_description(
    config: MixedRadixConfig,
    base_sample: Sample,
    head: MixedRadixClassificationHead,
    state: dict[str, Tensor],
    prefix: str,
    *_: object,
) -> None:
    key = prefix + DESCRIPTION
    if key in state:
        state[key] = _description(config, base_sample, head.scorer.state.record)


def _load_description(
    config: MixedRadixConfig, head: MixedRadixClassificationHead, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    key = prefix + DESCRIPTION
    if hasattr(head, DESCRIPTION) and key in state:
        check_description(config, state[key])
        read_adapter_record(head, state[key])
        state[key] = getattr(head, DESCRIPTION)


def refuse_foreign_weights(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook for `load_state_dict`. PEFT would load a stock model's adapter, use none of its weights, and only warn."""
    own_names = {name for name, _ in (*model.named_children(), *model.named_buffers(recurse=False))}
    foreign = []
    for name in state:
        top_name = name.removeprefix(prefix).split(".")[0]
        if name.startswith(prefix) and top_name not in own_names:
            foreign.append(name)
    check_all_loaded(missing=(), unexpected=foreign, source="being loaded")
    check_values(state, lambda name: "the checkpoint being loaded", unbounded_buffers(model, prefix))


def save_config_with_adapters(model: MixedRadixNetwork, peft_configs: "dict[str, PeftConfig]") -> None:
    """Have each PEFT config write the model's config.json too, by which Auto classes and pipelines find its class.

    `PeftModel.save_pretrained` calls no method of the model. The configs are copied, as the user may reuse them.
    """
    for name, given in peft_configs.items():
        peft_config = copy.copy(given)
        vars(peft_config)["save_pretrained"] = functools.partial(_save_configs, peft_config, model.config, type(model))
        peft_configs[name] = peft_config
    model.register_state_dict_pre_hook(_catch_later_adapters)


def _catch_later_adapters(model: nn.Module, *_: object, **__: object) -> None:
    """Have an adapter that was added after the first follow the umask too. Until it is saved, PEFT gives no sign."""
    for peft_config in getattr(model, "peft_config", {}).values():
        vars(peft_config).setdefault("save_pretrained", functools.partial(_save_peft_config, peft_config))


def _save_peft_config(peft_config: "PeftConfig", folder: str, **options: Any) -> None:
    type(peft_config).save_pretrained(peft_config, folder, **options)  # The instance's own method leads here.
    apply_umask(Path(folder).glob(ADAPTER_SAFE_WEIGHTS_NAME), Path(folder))  # PEFT has written the weights by now.


def _save_configs(
    peft_config: "PeftConfig",
    config: MixedRadixConfig,
    model_class: type[MixedRadixNetwork],
    folder: str,
    **options: Any,
) -> None:
    saved = copy.copy(peft_config)
    if hasattr(saved, "exclude_modules") and saved.exclude_modules is None:
        saved.exclude_modules = STOCK_MODULES
    _save_peft_config(saved, folder, **options)
    if not holds_weights(destination(Path(folder))):  # A whole model in the same folder keeps its own config.json.
        write_shim(model_class, config, Path(folder))
        config.save_pretrained(folder)
