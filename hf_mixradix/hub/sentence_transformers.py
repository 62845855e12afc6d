"""Reading a Sentence Transformers model's pooling, dense layers and prompt, without that library."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer
from transformers.modeling_utils import load_state_dict

from .damage import check_values
from .files import find_file

POOLING_NAMES = {
    "cls": "first",
    "mean_sqrt_len_tokens": "sqrt_mean",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}
"""This package's name for each Sentence Transformers pooling mode, where it differs."""
LEGACY_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""The flags by which older models choose their modes, in the order in which several are concatenated."""
DEFAULT_MODULES = [{"type": "Pooling", "path": "1_Pooling"}]
"""What to look for in a model that has no modules.json."""


def read_sentence_model(source: str, **hub: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config's `pooling`, `dense_layers` and `prompt`, and the state dict of the dense layers.

    Both are empty if `source` is not a Sentence Transformers model.

    Args:
        **hub: Any of `HUB_OPTIONS`.
    """
    pooling: dict[str, Any] = {}
    dense_layers: list[dict[str, Any]] = []
    weights: dict[str, Tensor] = {}
    normalize_next = False
    for module in _read_json(source, "modules.json", **hub) or DEFAULT_MODULES:
        kind = _class_name(module["type"])
        folder = module["path"]
        if kind == "Pooling":
            pooling = _read_json(source, f"{folder}/config.json", **hub)
        elif kind == "Normalize":  # A final one is dropped: it changes only the norm, which the head learns anyway.
            normalize_next = True
        elif kind == "Dense":
            options = _read_json(source, f"{folder}/config.json", **hub)
            if not pooling or not options or options.get("use_residual"):
                raise _unsupported_module(source, module)
            for name, tensor in _read_weights(source, folder, **hub).items():
                weights[f"{len(dense_layers)}.{name}"] = tensor
            dense_layers.append(_dense_arguments(options, normalize_next))
            normalize_next = False
        elif kind not in ("Transformer", "Dropout"):
            raise _unsupported_module(source, module)
    if not pooling:
        return {}, {}

    settings: dict[str, Any] = {"pooling": _pooling_name(pooling), "dense_layers": dense_layers or None}
    prompt = _default_prompt(source, **hub)
    if prompt:
        settings["prompt"] = _prompt_settings(source, prompt, pooling.get("include_prompt", True), **hub)
    return settings, weights


def _read_json(source: str, name: str, **hub: Any) -> Any:
    """Return a parsed JSON file, or an empty dict if there is no such file."""
    path = find_file(source, name, **hub)
    return {} if path is None else json.loads(path.read_bytes())


def _read_weights(source: str, folder: str, **hub: Any) -> dict[str, Tensor]:
    path = find_file(source, f"{folder}/model.safetensors", **hub)
    if path is None:
        path = find_file(source, f"{folder}/pytorch_model.bin", **hub)
    weights = load_state_dict(str(path))
    check_values(weights, lambda name: str(path))
    return weights


def _class_name(dotted_path: str) -> str:
    return dotted_path.rpartition(".")[2]


def _unsupported_module(source: str, module: Mapping[str, Any]) -> ValueError:
    return ValueError(
        f"{source} has a Sentence Transformers module, {module['type']} in {module['path']}, that cannot be followed; "
        "pass pooling= to use its Transformer alone"
    )


def _dense_arguments(options: Mapping[str, Any], normalize: bool) -> dict[str, Any]:
    """Translate a Dense module's config into the arguments of this package's `Dense`."""
    return {
        "in_features": options["in_features"],
        "out_features": options["out_features"],
        "bias": options["bias"],
        "activation": _class_name(options.get("activation_function", "Tanh")),
        "normalize": normalize,
    }


def _pooling_name(options: Mapping[str, Any]) -> str:
    """Translate a Pooling module's config into the `pooling` option."""
    modes = options.get("pooling_mode")
    if not modes:
        modes = [mode for flag, mode in LEGACY_POOLING_FLAGS.items() if options.get(flag)]
    if not modes:
        return "mean"
    if isinstance(modes, str):
        modes = [modes]
    return "+".join(POOLING_NAMES.get(mode, mode) for mode in modes)


def _default_prompt(source: str, **hub: Any) -> str | None:
    config = _read_json(source, "config_sentence_transformers.json", **hub)
    prompts = config.get("prompts") or {}
    return prompts.get(config.get("default_prompt_name"))


def _prompt_settings(source: str, prompt: str, is_pooled: bool, **hub: Any) -> dict[str, Any]:
    """Return the config's `prompt`: its token ids, how many special tokens precede it, and whether it is pooled."""
    tokenizer = AutoTokenizer.from_pretrained(source, **hub)
    # The space that ends a prompt belongs to the text's first token.
    ids = tokenizer(prompt.rstrip(" "), add_special_tokens=False)["input_ids"]
    is_special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    return {"ids": ids, "after": is_special.index(0), "pooled": is_pooled}
