"""Loading a saved mixed-radix model, and refusing settings that its head does not fit."""

import copy
from typing import Any

from ...heads.options import OPTION_NAMES
from ...hub.adapters import check_all_loaded
from ...hub.mapping import unmap
from ..checkpoint import LoadingInfo, check_loaded_values, differences
from ..code_book import BOOK_KEYS
from ..config import MixedRadixConfig
from ..fitted_file import read_fitted
from ..keywords import Options, settings_of
from ..network import MixedRadixNetwork, Network
from .new_head import with_new_head
from .request import LoadRequest


def load_saved(cls: type[Network], request: LoadRequest) -> tuple[Network, LoadingInfo]:
    """Load the model. If the settings ask for another head, `ignore_mismatched_sizes=True` gives it a new one."""
    source = request.source
    adapter = request.stock_adapter
    if adapter is not None:  # None of its weights has a place in this model.
        check_all_loaded(missing=(), unexpected=adapter.weights, source=adapter.source)
    stored = _stored_config(cls, request)
    requested = _requested_config(stored, request)

    changes = differences(requested, request.saved_config)
    may_replace_head = request.stock_options.pop("ignore_mismatched_sizes", False) and not stored.output_layer
    if changes and not may_replace_head:
        raise ValueError(f"{'; '.join(changes)}. To keep only its backbone, pass ignore_mismatched_sizes=True")

    if changes:
        model, info = _load_weights(cls, stored, stored.names_check, request)
        model = with_new_head(model, **_new_head_settings(model.config, requested, request.settings))
    else:
        _complete_config(requested, stored)
        model, info = _load_weights(cls, requested, stored.names_check, request)
        model.head_is_stored = True
        read_fitted(model, source, request.saved_config, **request.hub)
    model.freeze_unused()
    model.choose_batch_norm()
    model.sync_config()
    return model, info


def _stored_config(cls: type[MixedRadixNetwork], request: LoadRequest) -> MixedRadixConfig:
    """Return the checkpoint's own config, with its label names, having checked that it is for this task."""
    stored = MixedRadixConfig(**request.saved_config)
    stored.load_names(request.source, **request.hub)
    auto_map = request.saved_config.get("auto_map")
    if auto_map is not None and cls.auto_model.__name__ not in auto_map:
        raise ValueError(f"{request.source} holds a {stored.architectures}, so it cannot be loaded as a {cls.__name__}")
    return stored


def _requested_config(stored: MixedRadixConfig, request: LoadRequest) -> MixedRadixConfig:
    """Return the config that the caller asks for, and remove the keywords that it takes from `stock_options`."""
    options = request.stock_options
    given = options.pop("config", None)  # The Auto classes pass one, on which they have set the user's keywords.
    config = copy.deepcopy(given if isinstance(given, MixedRadixConfig) else stored)
    config.load_names(request.source, **request.hub)
    for name in sorted(request.settings, key=_assignment_order):
        setattr(config, name, request.settings[name])

    # Transformers applies such keywords only to a config that it reads itself.
    for target in (config, config.backbone_config):
        for name in list(options):
            if name in vars(target) and name != "dtype":
                setattr(target, name, options.pop(name))
    return config


def _assignment_order(name: str) -> int:
    if name == "num_labels":  # It drops the names.
        return 0
    if name == "label2id":  # It is compared with `id2label`.
        return 2
    if name in BOOK_KEYS:  # They refer to the names.
        return 3
    return 1


def _complete_config(requested: MixedRadixConfig, stored: MixedRadixConfig) -> None:
    """Fill in what `requested` leaves open from the checkpoint's config, and check its label names."""
    # Labels may be renamed, but a name that moves to another id would mislabel every prediction of it.
    if requested.names and stored.names and requested.names is not stored.names:
        stored.names.check_same_ids(requested.names.names, "label_names", "the checkpoint")
    for name in ("hidden_size", "ngrams", "ngram_sizes", *OPTION_NAMES):
        if getattr(requested, name) is None:
            setattr(requested, name, getattr(stored, name))


def _load_weights(
    cls: type[Network], config: MixedRadixConfig, names_check: int, request: LoadRequest
) -> tuple[Network, LoadingInfo]:
    """Run Transformers' own loader, and check what it loaded. `names_check` is that of the checkpoint's config."""
    source = request.source
    options = request.stock_options | {"config": config, "use_safetensors": True, "output_loading_info": True}
    stock_loader: Any = super(MixedRadixNetwork, cls).from_pretrained  # Its signature omits `output_loading_info`.
    model, info = stock_loader(source, *request.stock_args, **options)
    if info["missing_keys"]:
        raise ValueError(f"{source} lacks weights, such as {min(info['missing_keys'])}, which would be left random")
    unmap(model.state_dict(keep_vars=True).values())
    if hasattr(model, "hf_quantizer"):  # `check_weight_files` was skipped, as its tensors are not the files'.
        check_loaded_values(model, info, source, **request.hub)
    model.head.check_loaded(f"model.safetensors in {source}")
    if not model.names_check.is_meta and int(model.names_check) != names_check:
        raise ValueError(f"model.safetensors in {source} was saved with other label names than its config.json")
    return model, info


def _new_head_settings(loaded: MixedRadixConfig, requested: MixedRadixConfig, given: Options) -> Options:
    """Return the labels, and the settings that were given or changed. The old head's other options do not apply."""
    old = settings_of(loaded)
    new = settings_of(requested)
    kept = {*given, "num_classes", "label_names"}
    if requested.names == loaded.names:
        kept.add("code_book")
    return {name: value for name, value in new.items() if name in kept or value != old.get(name)}
