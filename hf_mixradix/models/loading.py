"""`from_pretrained`: telling a plain backbone from a saved mixed-radix model, and loading either one safely."""

import copy
from collections.abc import Mapping
from typing import Any, cast

import transformers
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from ..backbones.inspection import probe
from ..heads.options import OPTION_NAMES
from ..hub.adapters import saved_description
from ..hub.files import HUB_OPTIONS, find_file
from ..hub.sentence_transformers import read_sentence_model
from .checkpoint import check_backbone_loaded, differences
from .config import LABEL_KEYS, SETTINGS, MixedRadixConfig, split_options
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
    """Load `source` as `cls`."""
    source, wants_info = str(source), options.pop("output_loading_info", False)
    settings, weights, rest = split_options(options)
    hub = {name: rest[name] for name in HUB_OPTIONS if name in rest}
    saved, _ = PreTrainedConfig.get_config_dict(source, **hub)
    if find_file(source, ADAPTER_CONFIG_NAME, **hub) and not saved:
        return _load_adapter(cls, source, hub, **options)
    loader = _load_saved if saved.get("model_type") == MixedRadixConfig.model_type else _load_backbone
    model, info = loader(cls, source, saved, settings, hub, *args, **rest)
    for name, value in weights.items():
        setattr(model.head, name, value)
    model.source_options = {name: value for name, value in hub.items() if name != "force_download"}
    model.eval()
    return (model, info) if wants_info else model


def _load_adapter(cls: type[MixedRadixNetwork], source: str, hub: Options, **options: Any) -> Any:
    from peft import PeftConfig, PeftModel

    if not (base := PeftConfig.from_pretrained(source, **hub).base_model_name_or_path):
        raise ValueError(f"{source} does not name its base model; build that, and call PeftModel.from_pretrained")
    if saved := saved_description(source, **hub):
        names = saved["label_names"] and LabelNames(saved["label_names"], distinct=False)
        options["config"] = MixedRadixConfig(**{**saved, "label_names": names})
    for name in ("revision", "subfolder", "adapter_kwargs"):  # They are the adapter's, and not its base model's.
        options.pop(name, None)
    trainable = options.pop("is_trainable", False)
    return PeftModel.from_pretrained(cls.from_pretrained(base, **options), source, is_trainable=trainable, **hub)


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
    MixedRadixConfig(**settings)  # Bad settings are refused before anything is downloaded.
    trained = not generates and _keeps_classifier(cls, saved, settings)
    loader = cls.auto_model if generates or trained or "output_layer" in settings else AutoModel
    root, info = loader.from_pretrained(source, *args, output_loading_info=True, **rest)
    if trained:
        settings |= _checked_classifier(root, info, source)
    weights: Options = {}
    if cls.task == "text-classification" and not trained and ("pooling" not in settings or "dense_layers" in settings):
        found, weights = read_sentence_model(source, **hub)
        settings = found | settings
    model = cls.from_backbone(root, **settings)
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
    found = {"label_names": config.names, **{name: getattr(config, name) for name in sorted(names)}}
    return {name: value for name, value in found.items() if value is not None}


def _load_saved(
    cls: type[MixedRadixNetwork], source: str, saved: Options, settings: Options, hub: Options, *args: Any, **rest: Any
) -> tuple[Any, Any]:
    """Load one of our own checkpoints, refusing `settings` that its head does not fit. Return the loading info too."""
    stored = MixedRadixConfig(**saved)
    stored.load_names(source, **hub)
    if cls.auto_model.__name__ not in saved.get("auto_map", [cls.auto_model.__name__]):
        raise ValueError(f"{source} holds a {stored.architectures}, so it cannot be loaded as a {cls.__name__}")
    # The Auto classes pass a config on which they have already set the user's keywords.
    given = rest.pop("config", None)
    config = copy.deepcopy(given if isinstance(given, MixedRadixConfig) else stored)
    for name in sorted(settings, key=lambda name: (name != "num_labels", name == "label2id")):
        setattr(config, name, settings[name])
    for name in [name for name in rest if name in vars(config) and name != "dtype"]:
        setattr(config, name, rest.pop(name))
    for name in [name for name in rest if name in vars(config.backbone_config) and name != "dtype"]:
        setattr(config.backbone_config, name, rest.pop(name))
    config.load_names(source, **hub)

    changes, replace_head = differences(config, saved), rest.pop("ignore_mismatched_sizes", False)
    if changes and not (replace_head and not stored.output_layer):
        raise ValueError(f"{'; '.join(changes)}. To keep only its backbone, pass ignore_mismatched_sizes=True")
    if not changes:
        # Labels may be renamed, but a name that moves to another id would mislabel every prediction of it.
        if config.names and stored.names and config.names is not stored.names:
            stored.names.check_same_ids(config.names.names, "label_names", "the checkpoint")
        for name in (name for name in ("hidden_size", *OPTION_NAMES) if getattr(config, name) is None):
            setattr(config, name, getattr(stored, name))
    rest |= {"config": stored if changes else config, "use_safetensors": True, "output_loading_info": True}
    model, info = cast(Any, super(MixedRadixNetwork, cls)).from_pretrained(source, *args, **rest)
    if info["missing_keys"]:
        raise ValueError(f"{source} lacks weights, such as {min(info['missing_keys'])}, which would be left random")
    model.head.check_loaded(f"model.safetensors in {source}")
    if not model.names_check.is_meta and int(model.names_check) != stored.names_check:
        raise ValueError(f"model.safetensors in {source} was saved with other label names than its config.json")
    model.head_is_stored = not changes
    if changes:
        model = _with_new_head(model, config)
    model.freeze_unused()
    model.choose_batch_norm()
    model.sync_config()
    return model, info


def _with_new_head(saved: MixedRadixNetwork, wanted: MixedRadixConfig) -> MixedRadixNetwork:
    """Return a model with the saved one's backbone. Of its head's options, only those that were changed apply."""
    old, new = _settings_of(saved.config), _settings_of(wanted)
    kept = ("num_classes", "label_names", "pooling", "prompt", "dense_layers", "base_model_name")
    settings = {name: value for name, value in new.items() if name in kept or value != old.get(name)}
    body = {"backbone_config": saved.config.backbone_config, "backbone_class": saved.config.backbone_class}
    model = type(saved)(MixedRadixConfig(**body, **settings))
    model.backbone, model.name_or_path = saved.backbone, saved.name_or_path
    if wanted.dense_layers:
        model.dense = saved.dense
    model.classifier.to(saved.backbone.device, saved.backbone.dtype)
    return model
