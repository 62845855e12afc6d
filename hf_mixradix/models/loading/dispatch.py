"""Finding out what a source holds, and loading an adapter on top of its base model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, extract_commit_hash

from ...hub.adapters import PREFIX, SavedAdapter
from ...hub.base_sample import check_same_base
from ...hub.files import HUB_OPTIONS, find_file
from ...hub.snapshot import ProcessorSnapshot
from ...hub.staging import reading_one_model
from ..checkpoint import LoadingInfo
from ..code_book import CodeBook
from ..config import MixedRadixConfig
from ..keywords import Options, split_options
from ..migrations import read_old_record
from ..names import LabelNames
from ..network import MixedRadixNetwork, Network
from .request import LoadRequest
from .saved import load_saved
from .stock import load_stock

if TYPE_CHECKING:
    from peft import PeftModel


def load(
    cls: type[Network], source: str | os.PathLike[str], *args: Any, **options: Any
) -> "Network | PeftModel | tuple[Network | PeftModel, LoadingInfo]":
    """Load `source` as `cls`. An adapter of a mixed-radix model gives a `PeftModel`.

    With `output_loading_info=True`, return the loading info too.
    """
    wants_info = options.pop("output_loading_info", False)
    with reading_one_model(Path(source, options.get("subfolder") or "")):
        model, info = _load_source(cls, str(source), args, options)
    return (model, info) if wants_info else model


def _load_source(
    cls: type[Network], source: str, args: tuple[Any, ...], options: Options
) -> "tuple[Network | PeftModel, LoadingInfo]":
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    options.pop("_from_auto", None)  # Another Auto class may load the backbone, and would pass it twice.
    adapter_options = options.pop("adapter_kwargs", None) or {}
    if adapter_options.get("_adapter_model_path"):  # An Auto class has replaced the adapter by its base model.
        source = str(adapter_options["_adapter_model_path"])
        hub["revision"] = adapter_options.get("revision")

    if find_file(source, ADAPTER_CONFIG_NAME, **hub):
        return _load_adapter(cls, source, hub, args, options)
    return _load_model(cls, source, hub, args, options)


def _load_model(
    cls: type[Network],
    source: str,
    hub: Options,
    args: tuple[Any, ...],
    options: Options,
    stock_adapter: SavedAdapter | None = None,
) -> tuple[Network, LoadingInfo]:
    """Load a whole model, in eval mode.

    Transformers' own loader cannot be given a stock checkpoint: it would leave most backbones random, with no error.
    """
    settings, loss_weights, others = split_options(options)
    saved_config, _ = PreTrainedConfig.get_config_dict(source, **hub)
    request = LoadRequest(source, saved_config, settings, hub, args, hub | others, stock_adapter)
    if saved_config.get("model_type") == MixedRadixConfig.model_type:
        model, info = load_saved(cls, request)
    else:
        model, info = load_stock(cls, request)
    model.set_loss_weights(loss_weights)
    _remember_source(model, source, hub)
    model.eval()
    return model, info


def _remember_source(model: MixedRadixNetwork, source: str, hub: Options) -> None:
    """Keep what `source_processor` needs to build the tokenizer that the source has now, whatever it holds later."""
    model.source_options = {name: value for name, value in hub.items() if name != "force_download"}
    model.source_snapshot = None
    if Path(source).is_dir():
        model.source_snapshot = ProcessorSnapshot.of(Path(source, hub.get("subfolder") or ""))
        return
    location = {name: hub.get(name) for name in ("cache_dir", "revision", "subfolder")}
    cached_config = find_file(source, CONFIG_NAME, local_files_only=True, **location)
    commit = extract_commit_hash(str(cached_config), None)
    if commit is not None:
        model.source_options["revision"] = commit


def _load_adapter(
    cls: type[Network], source: str, hub: Options, args: tuple[Any, ...], options: Options
) -> "tuple[Network | PeftModel, LoadingInfo]":
    """Return a `PeftModel`; or, for the adapter of a stock model, a plain model into which it is merged."""
    adapter = SavedAdapter(source, **hub)
    is_trainable = options.pop("is_trainable", False)
    base = adapter.config.base_model_name_or_path
    if not base:
        raise ValueError(f"{source} does not name its base model; build that, and call PeftModel.from_pretrained")

    description = adapter.description or {}
    base_sample = description.pop("base_sample", {})
    is_old_format = description.pop("fitted", None) is None
    if description:
        options["config"] = _described_config(description)
    # The adapter's revision and subfolder are not its base model's.
    base_hub = hub | {"revision": adapter.config.revision, "subfolder": ""}
    shares_folder = Path(base).resolve() == Path(source).resolve()
    if shares_folder:
        options["adapter_kwargs"] = {"subfolder": "none"}  # Or the stock loader would find the adapter and add it too.

    if adapter.is_stock:
        model, info = _load_model(cls, base, base_hub, args, options, stock_adapter=adapter)
        model.name_or_path = source  # The base alone does not have the merged weights.
        _remember_source(model, source, adapter.hub)
        return model, info

    if shares_folder:
        model, info = _load_model(cls, base, base_hub, args, options)
    else:
        loaded, info = _load_source(cls, base, args, base_hub | options)
        model = cast(Network, loaded)  # If the base is an adapter too, its `PeftModel` forwards every attribute.
    check_same_base(model.backbone, base_sample, source, base)
    _restore_head_precision(model, adapter)
    adapted = adapter.attach(model, is_trainable)
    if description and is_old_format:
        read_old_record(model, description)
    return adapted, info


def _described_config(description: dict[str, Any]) -> MixedRadixConfig:
    """Return the config that was saved inside an adapter."""
    settings = dict(description)
    if settings["label_names"]:
        settings["label_names"] = LabelNames(settings["label_names"], distinct=False)
    settings["code_book"] = CodeBook(**settings.get("code_book", {}))
    return MixedRadixConfig(**settings)


def _restore_head_precision(model: MixedRadixNetwork, adapter: SavedAdapter) -> None:
    """Keep a head that was trained in fp32 so, whatever the backbone's precision."""
    saved_head = (tensor for name, tensor in adapter.weights.items() if name.startswith(f"{PREFIX}classifier."))
    if not model.config.tied_embedding and any(tensor.dtype == torch.float32 for tensor in saved_head):
        model.head.float()
