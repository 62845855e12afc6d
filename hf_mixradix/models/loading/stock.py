"""Loading a stock Transformers checkpoint, and giving it a new head or one that takes over its output layer."""

from typing import Any

import transformers
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel

from ...backbones.inspection import probe
from ...hub.adapters import PREFIX, SavedAdapter
from ...hub.mapping import unmap
from ...hub.sentence_transformers import read_sentence_model
from ..checkpoint import LoadingInfo, check_backbone_loaded, check_loaded_values
from ..code_book import BOOK_KEYS
from ..config import MixedRadixConfig
from ..keywords import LABEL_SETTINGS, Options, settings_of
from ..network import Network
from ..output_layer import check_logits_come_from, classifier_settings
from .request import LoadRequest

STOCK_MODELS = {
    "text-classification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "token-classification": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "image-classification": transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    "audio-classification": transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING,
    "text-generation": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
}
"""For each task, the stock model class of each config class."""
ROUTING_SETTINGS = {"radices", "placement", "beam_width"}
"""These change only how a tree is searched, so a trained classifier can keep its scores under them."""


def load_stock(cls: type[Network], request: LoadRequest) -> tuple[Network, LoadingInfo]:
    """Load the checkpoint with an Auto class, and build the model around that instance."""
    _read_given_config(cls.task, request)
    settings = request.settings
    label_descriptions = {name: settings.pop(name) for name in BOOK_KEYS if name in settings}
    num_labels = MixedRadixConfig(**settings).num_classes  # Bad settings are refused before anything is downloaded.
    keeps_classifier = _keeps_classifier(cls.task, request, num_labels)

    root, info = _load_root(cls, request, keeps_classifier)
    dense_state: dict[str, Tensor] = {}
    if keeps_classifier:
        settings = _checked_classifier_settings(root, info, request.source) | settings
    elif _may_use_sentence_modules(cls.task, settings):
        sentence_settings, dense_state = read_sentence_model(request.source, **request.hub)
        settings = sentence_settings | settings

    model = cls.from_backbone(root, **settings, **label_descriptions)
    if dense_state:
        model.dense.load_state_dict(dense_state)
    used = (parameter for parameter in model.backbone.parameters() if parameter.requires_grad)
    check_backbone_loaded(root, used, info, request.source)
    if hasattr(root, "hf_device_map"):
        model.hf_device_map = root.hf_device_map
    return model, info


def _read_given_config(task: str, request: LoadRequest) -> None:
    """Add what a `config=` argument says to the request's settings, which take precedence."""
    given = request.stock_options.get("config")
    has_labels = not LABEL_SETTINGS.isdisjoint(request.settings)
    if isinstance(given, MixedRadixConfig):
        request.settings = settings_of(given) | request.settings
        # A saved backbone config has no label count, which the stock output layer needs.
        request.stock_options["config"] = None if given.output_layer else given.backbone_config
    elif isinstance(given, PreTrainedConfig) and task != "text-generation" and not has_labels:
        request.settings["id2label"] = given.id2label


def _adapter_labels(request: LoadRequest) -> int | None:
    """Return the number of labels of the classifier in a stock model's adapter, or None if there is none."""
    return None if request.stock_adapter is None else request.stock_adapter.stock_labels


def _keeps_classifier(task: str, request: LoadRequest, num_labels: int | None) -> bool:
    """Whether the source is a trained classifier for this task, and the settings ask for nothing that it lacks."""
    given = request.settings.keys()
    adapter_labels = _adapter_labels(request)
    if adapter_labels:  # An adapter's classifier has no label names, so any that are given are taken as its own.
        return num_labels in (None, adapter_labels) and given <= ROUTING_SETTINGS | LABEL_SETTINGS
    return task != "text-generation" and _is_stock_class(task, request.saved_config) and given <= ROUTING_SETTINGS


def _is_stock_class(task: str, saved_config: Options) -> bool:
    """Whether a checkpoint was saved by the stock class for this task, such as `BertForTokenClassification`."""
    model_type = saved_config.get("model_type", "")
    architectures = saved_config.get("architectures")
    if model_type not in CONFIG_MAPPING or not architectures:
        return False
    found = STOCK_MODELS[task].get(CONFIG_MAPPING[model_type], ())
    classes = found if isinstance(found, tuple) else (found,)
    return architectures[0] in [model_class.__name__ for model_class in classes if model_class]


def _load_root(cls: type[Network], request: LoadRequest, keeps_classifier: bool) -> tuple[PreTrainedModel, LoadingInfo]:
    """Load the stock model, with its output layer if that is needed, and merge any adapter into it."""
    options = request.stock_options
    adapter_labels = _adapter_labels(request)
    if adapter_labels:
        options = options | {"num_labels": adapter_labels, "ignore_mismatched_sizes": True}
    needs_output_layer = (
        keeps_classifier or adapter_labels or cls.task == "text-generation" or "output_layer" in request.settings
    )
    auto_class = cls.auto_model if needs_output_layer else AutoModel
    stock_loader: Any = auto_class.from_pretrained  # Its signature omits `output_loading_info`.
    root, info = stock_loader(request.source, *request.stock_args, output_loading_info=True, **options)
    unmap(root.state_dict(keep_vars=True).values())
    check_loaded_values(root, info, request.source, **request.hub)
    if request.stock_adapter is not None:
        root = _merge_adapter(root, request.stock_adapter, info)
    return root, info


def _merge_adapter(root: PreTrainedModel, adapter: SavedAdapter, info: LoadingInfo) -> PreTrainedModel:
    """Return the merged model, and remove the weights that the adapter supplied from those that `info` misses."""
    merged = adapter.attach(root).merge_and_unload()
    merged.requires_grad_(True)  # PEFT has frozen it.
    supplied = {name.removeprefix(PREFIX) for name in adapter.weights}
    info["missing_keys"] = set(info["missing_keys"]) - supplied
    info["mismatched_keys"] = {mismatch for mismatch in info["mismatched_keys"] if mismatch[0] not in supplied}
    return merged


def _checked_classifier_settings(root: PreTrainedModel, info: LoadingInfo, source: str) -> Options:
    """Return the settings under which a head takes over a loaded classifier, having checked that it can."""
    check_backbone_loaded(root, root.parameters(), info, source)
    settings = classifier_settings(root)
    inputs, output = probe(root)
    if output is None:
        raise ValueError(f"{source} is a trained classifier: convert it with from_flat, or give labels for a new head")
    check_logits_come_from(root, settings["output_layer"], inputs)
    return settings


def _may_use_sentence_modules(task: str, settings: Options) -> bool:
    """Whether to take the pooling, prompt and dense layers of a checkpoint that is a Sentence Transformers model.

    A given `pooling` replaces them all, unless it comes with `dense_layers`, whose weights are in the checkpoint.
    """
    return task == "text-classification" and ("pooling" not in settings or "dense_layers" in settings)
