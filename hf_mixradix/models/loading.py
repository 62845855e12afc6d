"""`from_pretrained`: telling a plain backbone from a saved mixed-radix model, and loading either one safely."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from ..backbones.inspection import probe
from ..heads.options import OPTION_NAMES
from ..hub.adapters import PREFIX, SavedAdapter, check_all_loaded
from ..hub.base_sample import check_same_base
from ..hub.files import HUB_OPTIONS, find_file
from ..hub.sentence_transformers import read_sentence_model
from .checkpoint import check_backbone_loaded, differences
from .code_book import CodeBook
from .config import BOOK_KEYS, LABEL_KEYS, SETTINGS, MixedRadixConfig, split_options
from .fitted_file import read_fitted
from .migrations import read_old_record
from .names import LabelNames
from .network import MixedRadixNetwork
from .output_layer import check_logits_come_from, classifier_settings

STOCK_MODELS = {
    "text-classification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "token-classification": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "image-classification": transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    "audio-classification": transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING,
    "text-generation": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
}
Options = dict[str, Any]
ROUTING_SETTINGS = {"radices", "placement", "beam_width"}


def load(cls: type[MixedRadixNetwork], source: Any, *args: Any, **options: Any) -> Any:
    """Load `source`, which is an adapter, one of our models or a stock one, as `cls`."""
    source, wants_info = str(source), options.pop("output_loading_info", False)
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    options.pop("_from_auto", None)  # Another Auto class may load the backbone, and would pass it twice.
    # The Auto classes may have put an adapter's base model in its place.
    if (passed := options.pop("adapter_kwargs", None) or {}).get("_adapter_model_path"):
        source, hub["revision"] = str(passed["_adapter_model_path"]), passed.get("revision")
    loader = _load_adapter if find_file(source, ADAPTER_CONFIG_NAME, **hub) else _load_model
    model, info = loader(cls, source, hub, *args, **options)
    return (model, info) if wants_info else model


def _load_model(cls: type[MixedRadixNetwork], source: str, hub: Options, *args: Any, **options: Any) -> tuple[Any, Any]:
    settings, weights, rest = split_options(options)
    saved, _ = PreTrainedConfig.get_config_dict(source, **hub)
    loader = _load_saved if saved.get("model_type") == MixedRadixConfig.model_type else _load_backbone
    model, info = loader(cls, source, saved, settings, hub, *args, **hub, **rest)
    for name, value in weights.items():
        setattr(model.head, name, value)
    model.source_options = {name: value for name, value in hub.items() if name != "force_download"}
    return model.eval(), info


def _load_adapter(cls: type[MixedRadixNetwork], source: str, hub: Options, **options: Any) -> tuple[Any, Any]:
    """Return a `PeftModel`; or, for the adapter of a stock model, a plain model into which it is merged."""
    adapter, trainable = SavedAdapter(source, **hub), options.pop("is_trainable", False)
    if not (base := adapter.config.base_model_name_or_path):
        raise ValueError(f"{source} does not name its base model; build that, and call PeftModel.from_pretrained")
    saved = adapter.description or {}
    base_sample = saved.pop("base_sample", {})
    is_old_format = saved.pop("fitted", None) is None
    if saved:
        names = saved["label_names"] and LabelNames(saved["label_names"], distinct=False)
        book = CodeBook(**saved.get("code_book", {}))
        options["config"] = MixedRadixConfig(**{**saved, "label_names": names, "code_book": book})
    # The adapter's revision and subfolder are not its base model's.
    base_hub = hub | {"revision": adapter.config.revision, "subfolder": ""}
    if beside := Path(base).resolve() == Path(source).resolve():
        options["adapter_kwargs"] = {"subfolder": "none"}  # Or the stock loader would find it and add it too.
    if adapter.is_stock:
        model, info = _load_model(cls, base, base_hub, stock_adapter=adapter, **options)
        model.name_or_path, model.source_options = source, adapter.hub  # The base alone no longer has its weights.
        return model, info
    if beside:
        model, info = _load_model(cls, base, base_hub, **options)
    else:
        model, info = load(cls, base, output_loading_info=True, **base_hub, **options)
    check_same_base(model.backbone, base_sample, source, base)
    saved_head = (tensor for name, tensor in adapter.weights.items() if name.startswith(f"{PREFIX}classifier."))
    if not model.config.tied_embedding and any(tensor.dtype == torch.float32 for tensor in saved_head):
        model.head.float()  # It was trained in fp32, whatever the backbone's precision.
    adapted = adapter.attach(model, trainable)
    if saved and is_old_format:
        read_old_record(model, saved)
    return adapted, info


def _load_backbone(
    cls: type[MixedRadixNetwork], source: str, saved: Options, settings: Options, hub: Options, *args: Any, **rest: Any
) -> tuple[Any, Any]:
    """Load a stock checkpoint, whose config.json is `saved`, and give it a head. Return the loading info too."""
    given, generates = rest.get("config"), cls.task == "text-generation"
    if isinstance(given, MixedRadixConfig):
        settings = {**_settings_of(given), **settings}
        # A saved backbone config has no label count, which the stock output layer needs.
        rest["config"] = None if given.output_layer else given.backbone_config
    elif isinstance(given, PreTrainedConfig) and not generates and not settings.keys() & {*LABEL_KEYS, "label_names"}:
        settings["id2label"] = given.id2label
    described = {name: settings.pop(name) for name in BOOK_KEYS if name in settings}
    wanted = MixedRadixConfig(**settings).num_labels  # Bad settings are refused before anything is downloaded.
    trained, adapter = not generates and _keeps_classifier(cls, saved, settings), rest.pop("stock_adapter", None)
    if count := adapter and adapter.stock_labels:  # An adapter's head has no names, so any given ones are its own.
        trained = wanted in (None, count) and settings.keys() <= {*ROUTING_SETTINGS, *LABEL_KEYS, "label_names"}
        rest |= {"num_labels": count, "ignore_mismatched_sizes": True}
    loader = cls.auto_model if generates or trained or count or "output_layer" in settings else AutoModel
    root, info = loader.from_pretrained(source, *args, output_loading_info=True, **rest)
    if adapter:
        root, given_by_it = adapter.attach(root).merge_and_unload(), {n.removeprefix(PREFIX) for n in adapter.weights}
        info["missing_keys"] = set(info["missing_keys"]) - given_by_it
        info["mismatched_keys"] = {key for key in info["mismatched_keys"] if key[0] not in given_by_it}
        root.requires_grad_(True)
    if trained:
        settings = _checked_classifier(root, info, source) | settings
    weights: Options = {}
    if cls.task == "text-classification" and not trained and ("pooling" not in settings or "dense_layers" in settings):
        found, weights = read_sentence_model(source, **hub)
        settings = found | settings
    model = cls.from_backbone(root, **settings, **described)
    if weights:
        model.dense.load_state_dict(weights)
    check_backbone_loaded(root, (p for p in model.backbone.parameters() if p.requires_grad), info, source)
    if hasattr(root, "hf_device_map"):
        model.hf_device_map = root.hf_device_map
    return model, info


def _keeps_classifier(cls: type[MixedRadixNetwork], saved: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Whether `saved` is a stock classifier for this task, and the settings ask for nothing that it lacks."""
    if saved.get("model_type") not in CONFIG_MAPPING or not saved.get("architectures"):
        return False
    stock: Any = STOCK_MODELS[cls.task].get(CONFIG_MAPPING[saved["model_type"]], ())
    names = [found.__name__ for found in (stock if isinstance(stock, tuple) else [stock])]
    return saved["architectures"][0] in names and settings.keys() <= ROUTING_SETTINGS


def _checked_classifier(root: PreTrainedModel, info: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the settings under which a head takes over a loaded classifier, having checked that it can."""
    check_backbone_loaded(root, root.parameters(), info, source)
    settings, (inputs, output) = classifier_settings(root), probe(root)
    if output is None:
        raise ValueError(f"{source} is a trained classifier: convert it with from_flat, or give labels for a new head")
    check_logits_come_from(root, settings["output_layer"], inputs)
    return settings


def _settings_of(config: MixedRadixConfig) -> dict[str, Any]:
    names = SETTINGS - {*LABEL_KEYS, "label_names", "backbone_config", "backbone_class", "label_names_sha256"}
    names -= {*BOOK_KEYS, "label_texts_sha256"}
    found = {
        "label_names": config.names,
        "code_book": config.code_book,
        **{name: getattr(config, name) for name in sorted(names)},
    }
    return {name: value for name, value in found.items() if value is not None}


def _load_saved(
    cls: type[MixedRadixNetwork], source: str, saved: Options, settings: Options, hub: Options, *args: Any, **rest: Any
) -> tuple[Any, Any]:
    """Load one of our own checkpoints, refusing `settings` that its head does not fit. Return the loading info too."""
    if adapter := rest.get("stock_adapter"):
        check_all_loaded((), adapter.weights, adapter.source)
    stored = MixedRadixConfig(**saved)
    stored.load_names(source, **hub)
    if cls.auto_model.__name__ not in saved.get("auto_map", [cls.auto_model.__name__]):
        raise ValueError(f"{source} holds a {stored.architectures}, so it cannot be loaded as a {cls.__name__}")
    # The Auto classes pass a config on which they have already set the user's keywords.
    given = rest.pop("config", None)
    config = copy.deepcopy(given if isinstance(given, MixedRadixConfig) else stored)
    config.load_names(source, **hub)
    for name in sorted(settings, key=lambda name: (name != "num_labels", name in BOOK_KEYS, name == "label2id")):
        setattr(config, name, settings[name])
    for name in [name for name in rest if name in vars(config) and name != "dtype"]:
        setattr(config, name, rest.pop(name))
    for name in [name for name in rest if name in vars(config.backbone_config) and name != "dtype"]:
        setattr(config.backbone_config, name, rest.pop(name))

    changes, replace_head = differences(config, saved), rest.pop("ignore_mismatched_sizes", False)
    if changes and not (replace_head and not stored.output_layer):
        raise ValueError(f"{'; '.join(changes)}. To keep only its backbone, pass ignore_mismatched_sizes=True")
    if not changes:
        # Labels may be renamed, but a name that moves to another id would mislabel every prediction of it.
        if config.names and stored.names and config.names is not stored.names:
            stored.names.check_same_ids(config.names.names, "label_names", "the checkpoint")
        for name in (
            name for name in ("hidden_size", "ngrams", "ngram_sizes", *OPTION_NAMES) if getattr(config, name) is None
        ):
            setattr(config, name, getattr(stored, name))
    rest |= {"config": stored if changes else config, "use_safetensors": True, "output_loading_info": True}
    model, info = cast(Any, super(MixedRadixNetwork, cls)).from_pretrained(source, *args, **rest)
    if info["missing_keys"]:
        raise ValueError(f"{source} lacks weights, such as {min(info['missing_keys'])}, which would be left random")
    model.head.check_loaded(f"model.safetensors in {source}")
    if not model.names_check.is_meta and int(model.names_check) != stored.names_check:
        raise ValueError(f"model.safetensors in {source} was saved with other label names than its config.json")
    model.head_is_stored = not changes
    if not changes:
        read_fitted(model, source, saved, **hub)
    if changes:
        # Of the saved head's options, only those that were asked for apply.
        old, new = _settings_of(model.config), _settings_of(config)
        asked = {*settings, "num_classes", "label_names", *["code_book"] * (config.names == stored.names)}
        model = with_new_head(model, **{name: new[name] for name in new if name in asked or new[name] != old.get(name)})
    model.freeze_unused()
    model.choose_batch_norm()
    model.sync_config()
    return model, info


def with_new_head(saved: Any, **options: Any) -> Any:
    """Return a model that shares this one's backbone and pooling, and has an untrained head.

    Args:
        **options: As for `from_backbone`. The labels stay unless others are given; the head's options do not.
    """
    settings, weights, unknown = split_options(options)
    if unknown:
        raise TypeError(f"with_new_head got unexpected keyword arguments: {', '.join(unknown)}")
    if saved.config.output_layer or hasattr(saved, "peft_config"):
        raise ValueError("a converted model cannot take a new head, nor can one under PEFT before merge_and_unload")
    if getattr(saved.backbone.config, "digit_sizes", None):
        raise ValueError(
            "compressed n-grams cannot learn, so they take no new head; use the model saved before compress"
        )
    kept = ["backbone_config", "backbone_class", "base_model_name", "pooling", "prompt", "dense_layers", "ngrams"]
    old = {name: getattr(saved.config, name) for name in kept}
    if same_labels := not settings.keys() & {*LABEL_KEYS, "label_names", "label_shape", "num_classes"}:
        old |= {"label_names": saved.config.names, "num_classes": saved.config.num_classes}
        old |= {"problem_type": saved.config.problem_type, "code_book": saved.config.code_book}
    model = type(saved)(MixedRadixConfig(**old | settings))
    model.backbone, model.name_or_path = saved.backbone, saved.name_or_path
    model.source_options, model.processing_class = saved.source_options, saved.processing_class
    if model.config.dense_layers:
        model.dense = saved.dense
    for part in (model.classifier, *([model.beside] if model.config.ngrams else [])):
        part.to(saved.backbone.device, saved.backbone.dtype)
    for name, value in weights.items():
        setattr(model.head, name, value)
    if same_labels and len(saved.removed_ids):
        model.remove_labels(saved.removed_ids.tolist())
    model.choose_batch_norm()
    return model.train(saved.training)
