"""Which architectures work: a tiny model of every type trains a step, saves and reloads, with its stock head and ours.

The `causal` table converts every language model instead. One matches if, after saving and reloading, it has the
original's loss, logits and greedy text, and `to_flat` gives the original back.

Types are shrunk by one generic rule. One that the rule breaks fails with its stock head too, and is not counted.
"""

import contextlib
import copy
import re
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_mixradix as mr

from .common import parser, report

TASKS = {
    "sequence": mr.MixedRadixForSequenceClassification,
    "token": mr.MixedRadixForTokenClassification,
    "image": mr.MixedRadixForImageClassification,
    "audio": mr.MixedRadixForAudioClassification,
}
WITHOUT_STOCK_HEAD = {
    "sequence": [
        "clip",
        "siglip",
        "clip_text_model",
        "pegasus",
        "marian",
        "mamba",
        "rwkv",
        "longt5",
    ],
    "image": ["clip_vision_model", "vit_mae", "yolos", "dinov3_vit", "blip", "glpn"],
    "audio": ["speech_to_text", "moonshine"],
}
SIZES = {
    r"(hidden_size|d_model|n_embd|dim|emb_dim|embedding_size|word_embed_proj_dim|embedding_dim|true_hidden_size)": 32,
    r"(\w*intermediate_size|\w*ffn_dim|d_ff|n_inner|hidden_dim|d_inner|dff|ffn_hidden_size)": 32,
    r"(num_hidden_layers|num_layers|n_layers?|\w+coder_layers|num_\w+coder_layers)": 2,
    r"(num_attention_heads|num_heads|n_heads?|num_key_value_heads|\w+coder_attention_heads)": 2,
    r"(head_dim|d_kv|d_head|kv_lora_rank|q_lora_rank)": 16,
    r"(num_local_experts|num_experts|n_routed_experts)": 4,
    r"(num_experts_per_tok|moe_topk)": 2,
    r"(n_group|topk_group)": 1,
    r"(\w*vocab_size)": 128,
    r"(bos|eos|decoder_start|sep|cls)_token_id": 2,
}
MAX_PARAMETERS = 40_000_000
NUM_LABELS = 12
LANGUAGE_SETTINGS = {
    "vocab_size": 6000,  # Enough for `generate` to search.
    "initializer_range": 0.2,
    "is_decoder": True,
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "rotary_dim", "mamba_d_head", "mamba_d_state"), 16),
    **dict.fromkeys(("mamba_n_heads", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok"), 2),
    "attention_hidden_size": 32,
    "mamba_d_ssm": 64,
}
SECONDS = 40


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    small = {}
    for key, value in settings.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, str(key))), None)
        if isinstance(value, dict) and "model_type" in value:
            small[key] = _shrunk(value)
        elif key in ("out_features", "out_indices", "stage_names"):
            continue
        elif key == "pad_token_id":
            small[key] = min(value or 0, 1)
        elif key in ("layer_types", "mlp_layer_types") and value:
            small[key] = [value[0], value[-1]]
        else:
            small[key] = min(value, size) if size and type(value) is int else value
    return small


def tiny_config(model_type: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model_type)
    return type(config).from_dict(_shrunk(config.to_dict()))


def example_inputs(task: str, config: Any, main_input: str) -> Iterator[dict[str, torch.Tensor]]:
    """Yield batches of two; an audio model takes only one of the forms."""
    if task == "image":
        config = getattr(config, "vision_config", config)
        size = getattr(config, "image_size", None) or 64
        sides = size if isinstance(size, list | tuple) else (size, size)
        yield {"pixel_values": torch.randn(2, getattr(config, "num_channels", 3), *sides)}
    elif task == "audio":
        bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
        frames = 2 * getattr(config, "max_source_positions", 32)
        for shape in ((8000,), (bins, frames), (getattr(config, "max_length", None) or 64, bins)):
            yield {main_input: torch.randn(2, *shape)}
    else:
        ids = torch.randint(5, 30, (2, 16))
        ids[:, -1] = getattr(config, "eos_token_id", None) or 2 if config.is_encoder_decoder else 7
        yield {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def train_save_reload(task: str, model: Any, config: Any) -> None:
    """Raise unless a step gives the backbone a gradient, and the reloaded model gives the same scores."""
    labels = torch.randint(NUM_LABELS, (2, 16) if task == "token" else (2,))
    *others, last = example_inputs(task, config, model.main_input_name)
    for inputs in (*others, last):
        with contextlib.suppress(*([] if inputs is last else [Exception])):
            model.train()(**inputs, labels=labels).loss.backward()
            break
    if not any(p.grad is not None and p.grad.any() for p in model.base_model.parameters()):
        raise AssertionError("the backbone has no gradient")
    torch.optim.SGD(model.parameters(), 1e-4).step()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        scores = []
        for version in (model.eval(), TASKS[task].auto_model.from_pretrained(folder)):
            torch.manual_seed(0)
            scores.append(version(**inputs).logits)
    torch.testing.assert_close(*scores, atol=1e-3, rtol=1e-3)


def _build(auto_class: Any, config: PreTrainedConfig) -> Any:
    with torch.device("meta"):
        if auto_class.from_config(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
            raise ValueError("still too large")
    torch.manual_seed(0)
    return auto_class.from_config(copy.deepcopy(config))


def check_stock(task: str, model_type: str, folder: str) -> None:
    config = tiny_config(model_type)
    config.num_labels = NUM_LABELS
    model = _build(TASKS[task].auto_model, config)
    model.save_pretrained(folder)
    train_save_reload(task, model, config)


def check_ours(task: str, model_type: str, folder: str | None = None) -> None:
    """Check our head on the stock classifier saved in `folder`, or else on a bare backbone."""
    config = tiny_config(model_type)
    with tempfile.TemporaryDirectory() as bare:
        if folder is None:
            _build(AutoModel, config).save_pretrained(bare)
        train_save_reload(task, TASKS[task].from_pretrained(folder or bare, num_labels=NUM_LABELS), config)


def language_results(model: Any) -> dict[str, torch.Tensor]:
    """Return the loss and log-probabilities of a batch, and the greedy text of one that is padded on the left."""
    ids = torch.randint(5, 100, (2, 8), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    routers = {"output_router_logits": True} if hasattr(model.config.get_text_config(), "output_router_logits") else {}
    with torch.no_grad():
        output = model(input_ids=ids, attention_mask=mask, labels=ids, **routers)
    mask[0, :2] = 0
    text = model.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False, pad_token_id=0)
    return {"loss": output.loss, "log_probs": output.logits.float().log_softmax(-1), "text": text}


def stock_language_model(model_type: str, keep_layers: bool = False) -> Any:
    """Return a tiny model. Some list a setting for each layer, and can only be built with all of them."""

    def adjusted(full: dict[str, Any], small: dict[str, Any]) -> dict[str, Any]:
        for key, value in small.items():
            if isinstance(value, dict) and "model_type" in value:
                small[key] = adjusted(full[key], value)
            elif keep_layers and "layer" in key:
                small[key] = full[key]
        return small | {key: value for key, value in LANGUAGE_SETTINGS.items() if key in small}

    config = AutoConfig.for_model(model_type)
    small = adjusted(config.to_dict(), _shrunk(config.to_dict()))
    return _build(AutoModelForCausalLM, type(config).from_dict(small)).eval()


def check_converted(flat: Any, converted: Any) -> None:
    expected = language_results(flat)
    with tempfile.TemporaryDirectory() as folder:
        converted.save_pretrained(folder)
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        for model in (converted, loaded, mr.to_flat(loaded)):
            torch.testing.assert_close(language_results(model), expected, atol=1e-4, rtol=1e-4)


def language_outcome(model_type: str) -> tuple[str, str]:
    """Return the column of the causal table that a type belongs in, and why."""
    flat = converted = None

    def build(keep_layers: bool) -> None:
        nonlocal flat
        flat = stock_language_model(model_type, keep_layers)
        if not language_results(flat)["loss"].isfinite():
            raise ValueError("the stock loss is not finite")

    def convert() -> None:
        nonlocal converted
        converted = mr.from_flat(flat, torch.randint(5, 100, (8, 16)), agreement=0.5, progress=False)

    if error := _failure(build, False) and _failure(build, True):
        return "not buildable", error
    if error := _failure(convert):
        return "refused" if re.match(
            r"ValueError: \w+ (cannot be converted|is not a causal)", error
        ) else "wrong", error
    error = _failure(check_converted, flat, converted)
    return ("wrong", error) if error else ("match", "")


def causal_table(types: list[str] | None) -> list[dict[str, Any]]:
    found: dict[str, list[str]] = {outcome: [] for outcome in ("match", "refused", "not buildable", "wrong")}
    for model_type in types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcome, reason = language_outcome(model_type)
        found[outcome].append(model_type)
        print(f"{model_type}: {outcome}. {reason}", flush=True)
    return [{"outcome": outcome, "count": len(names), "types": ", ".join(names)} for outcome, names in found.items()]


def _failure(check: Callable[..., None], *arguments: Any) -> str | None:
    signal.alarm(SECONDS)
    try:
        check(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
    finally:
        signal.alarm(0)
    return None


def _time_out(*_: Any) -> None:
    raise TimeoutError


def classifier_table(types: list[str] | None) -> list[dict[str, Any]]:
    rows = []
    for task, model_class in TASKS.items():
        stock_types = list(model_class.auto_model._model_mapping._model_mapping)
        passed, failed, extra = 0, [], []
        for model_type in (*stock_types, *WITHOUT_STOCK_HEAD.get(task, [])):
            if types and model_type not in types:
                continue
            has_head = model_type in stock_types
            with tempfile.TemporaryDirectory() as folder:
                if has_head and _failure(check_stock, task, model_type, folder):
                    continue
                if error := _failure(check_ours, task, model_type, folder if has_head else None):
                    print(f"{task}, {model_type}: {error}", flush=True)
            passed += has_head and not error
            failed += [model_type] * bool(error and has_head)
            extra += [model_type] * (not error and not has_head)
        counts = {
            "stock types": len(stock_types),
            "pass with stock head": passed + len(failed),
            "and with ours": passed,
        }
        rows.append({"task": task, **counts, "fail": ", ".join(failed), "pass with no stock head": ", ".join(extra)})
    return rows


def main() -> None:
    tables = {"classifiers": classifier_table, "causal": causal_table}
    arguments = parser(__doc__)
    arguments.add_argument("table", nargs="?", choices=list(tables), default="classifiers")
    arguments.add_argument("--types", nargs="+", help="check only these model types")
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    signal.signal(signal.SIGALRM, _time_out)
    report(tables[args.table](args.types), args.output)


if __name__ == "__main__":
    main()
