"""Reading what a Sentence Transformers folder does around its Transformer, without that library."""

import json
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer
from transformers.modeling_utils import load_state_dict

from .files import find_file

POOLINGS = {
    "cls": ("cls_token", "first"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "sqrt_mean"),
    "weightedmean": ("weightedmean_tokens", "weighted_mean"),
    "lasttoken": ("lasttoken", "last"),
}
"""Each mode's flag in older folders, and our name for it, in the order in which several are concatenated."""
USUAL_MODULES = [{"type": "Pooling", "path": "1_Pooling"}]


def read_sentence_model(source: str, **hub: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config's `pooling`, `dense_layers` and `prompt`, and the layers' weights; or nothing."""

    def read(name: str) -> Any:
        return json.loads(path.read_bytes()) if (path := find_file(source, name, **hub)) else {}

    pooling: dict[str, Any] = {}
    layers: list[dict[str, Any]] = []
    weights: dict[str, Tensor] = {}
    normalize = False
    for module in read("modules.json") or USUAL_MODULES:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        options = read(f"{folder}/config.json") if kind in ("Pooling", "Dense") else {}
        if kind == "Pooling":
            pooling = options
        elif kind == "Normalize":  # A last one changes only the length, which the head learns anyway.
            normalize = True
        elif kind == "Dense" and pooling and options and not options.get("use_residual"):
            file = find_file(source, f"{folder}/model.safetensors", **hub)
            state = load_state_dict(str(file or find_file(source, f"{folder}/pytorch_model.bin", **hub)))
            weights |= {f"{len(layers)}.{name}": tensor for name, tensor in state.items()}
            activation = options.get("activation_function", "Tanh").rpartition(".")[2]
            sizes = {name: options[name] for name in ("in_features", "out_features", "bias")}
            layers.append({**sizes, "activation": activation, "normalize": normalize})
            normalize = False
        elif kind not in ("Transformer", "Dropout"):
            raise ValueError(
                f"{source} has a Sentence Transformers module, {module['type']} in {folder}, that cannot be followed; "
                "pass pooling= to use its Transformer alone"
            )
    if not pooling:
        return {}, {}
    settings: dict[str, Any] = {"pooling": _pooling_name(pooling), "dense_layers": layers or None}
    prompts = read("config_sentence_transformers.json")
    if text := (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")):
        tokenizer = AutoTokenizer.from_pretrained(source, **hub)
        # The space that ends a prompt belongs to the text's first token.
        ids = tokenizer(text.rstrip(" "), add_special_tokens=False)["input_ids"]
        after = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"].index(0)
        settings["prompt"] = {"ids": ids, "after": after, "pooled": pooling.get("include_prompt", True)}
    return settings, weights


def _pooling_name(options: dict[str, Any]) -> str:
    flagged = [mode for mode, (flag, _) in POOLINGS.items() if options.get(f"pooling_mode_{flag}")]
    modes = options.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    return "+".join(POOLINGS[mode][1] if mode in POOLINGS else mode for mode in modes)
