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
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_mixradix as mr

from .common import parser, report
from .results import Measurements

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
            small[key] = 0 if value is None else min(value, 1)
        elif key in ("layer_types", "mlp_layer_types") and value:
            small[key] = [value[0], value[-1]]
        elif size is not None and type(value) is int:
            small[key] = min(value, size)
        else:
            small[key] = value
    return small


def tiny_config(model_type: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model_type)
    return type(config).from_dict(_shrunk(config.to_dict()))


def _setting(config: PreTrainedConfig, name: str, default: int) -> int:
    """Return a setting that some types lack, and others leave empty."""
    value = getattr(config, name, None)
    return value if value else default


def example_inputs(task: str, config: PreTrainedConfig, main_input: str) -> Iterator[dict[str, torch.Tensor]]:
    """Yield batches of two; an audio model takes only one of the forms."""
    if task == "image":
        config = getattr(config, "vision_config", config)
        size = _setting(config, "image_size", 64)
        sides = size if isinstance(size, list | tuple) else (size, size)
        yield {"pixel_values": torch.randn(2, getattr(config, "num_channels", 3), *sides)}
    elif task == "audio":
        bins = _setting(config, "num_mel_bins", getattr(config, "feature_projection_input_dim", 80))
        frames = 2 * getattr(config, "max_source_positions", 32)
        for shape in ((8000,), (bins, frames), (_setting(config, "max_length", 64), bins)):
            yield {main_input: torch.randn(2, *shape)}
    else:
        ids = torch.randint(5, 30, (2, 16))
        ids[:, -1] = _setting(config, "eos_token_id", 2) if config.is_encoder_decoder else 7
        yield {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def backward(
    model: PreTrainedModel, forms: list[dict[str, torch.Tensor]], labels: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Run a backward pass on the first form of input that the model takes, and return that form."""
    for inputs in forms[:-1]:
        with contextlib.suppress(Exception):
            model.train()(**inputs, labels=labels).loss.backward()
            return inputs
    model.train()(**forms[-1], labels=labels).loss.backward()
    return forms[-1]


def train_save_reload(task: str, model: PreTrainedModel, config: PreTrainedConfig) -> None:
    """Raise unless a step gives the backbone a gradient, and the reloaded model gives the same scores."""
    labels = torch.randint(NUM_LABELS, (2, 16) if task == "token" else (2,))
    inputs = backward(model, list(example_inputs(task, config, model.main_input_name)), labels)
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


def _build(auto_class: type[AutoModel], config: PreTrainedConfig) -> PreTrainedModel:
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
            folder = bare
        train_save_reload(task, TASKS[task].from_pretrained(folder, num_labels=NUM_LABELS), config)


def language_results(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return the loss and log-probabilities of a batch, and the greedy text of one that is padded on the left."""
    ids = torch.randint(5, 100, (2, 8), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    routers = {"output_router_logits": True} if hasattr(model.config.get_text_config(), "output_router_logits") else {}
    with torch.no_grad():
        output = model(input_ids=ids, attention_mask=mask, labels=ids, **routers)
    mask[0, :2] = 0
    text = model.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False, pad_token_id=0)
    return {"loss": output.loss, "log_probs": output.logits.float().log_softmax(-1), "text": text}


def stock_language_model(model_type: str, keep_layers: bool = False) -> PreTrainedModel:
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


def check_converted(flat: PreTrainedModel, converted: mr.MixedRadixForCausalLM) -> None:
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

    error = _failure(build, False)
    if error:
        error = _failure(build, True)
    if error:
        return "not buildable", error
    error = _failure(convert)
    if error:
        is_refusal = re.match(r"ValueError: \w+ (cannot be converted|is not a causal)", error)
        return ("refused" if is_refusal else "wrong"), error
    error = _failure(check_converted, flat, converted)
    if error:
        return "wrong", error
    return "match", ""


def causal_table(types: list[str] | None) -> list[Measurements]:
    found: dict[str, list[str]] = {outcome: [] for outcome in ("match", "refused", "not buildable", "wrong")}
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if types is None else types:
        outcome, reason = language_outcome(model_type)
        found[outcome].append(model_type)
        print(f"{model_type}: {outcome}. {reason}", flush=True)
    return [
        {"outcome": outcome, "model types": len(names), "names": ", ".join(names)} for outcome, names in found.items()
    ]


def _failure(check: Callable[..., None], *arguments: Any) -> str | None:
    """Run a check within the time limit, and return what went wrong, if anything."""
    signal.alarm(SECONDS)
    try:
        check(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
    finally:
        signal.alarm(0)
    return None


def _time_out(*_: object) -> None:
    raise TimeoutError


def passes_with_ours(task: str, model_type: str, folder: str | None = None) -> bool:
    error = _failure(check_ours, task, model_type, folder)
    if error:
        print(f"{task}, {model_type}: {error}", flush=True)
    return error is None


def task_coverage(task: str, types: list[str] | None) -> Measurements:
    stock_types = list(TASKS[task].auto_model._model_mapping._model_mapping)
    bare_types = WITHOUT_STOCK_HEAD.get(task, [])
    if types is not None:
        stock_types = [name for name in stock_types if name in types]
        bare_types = [name for name in bare_types if name in types]
    passed = []
    failed = []
    for model_type in stock_types:
        with tempfile.TemporaryDirectory() as folder:
            if _failure(check_stock, task, model_type, folder):
                continue
            if passes_with_ours(task, model_type, folder):
                passed.append(model_type)
            else:
                failed.append(model_type)
    return {
        "task": task,
        "stock types": len(stock_types),
        "pass with the stock head": len(passed) + len(failed),
        "pass with ours": len(passed),
        "fail": ", ".join(failed),
        "pass with no stock head": ", ".join(name for name in bare_types if passes_with_ours(task, name)),
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("table", nargs="?", choices=["classifiers", "causal"], default="classifiers")
    arguments.add_argument("--types", nargs="+", help="check only these model types")
    args = arguments.parse_args()
    if args.save and args.types:
        arguments.error("--save would replace the counts of all types with those of --types; use --output instead")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    signal.signal(signal.SIGALRM, _time_out)
    if args.table == "causal":
        report(args, "coverage-causal", ["outcome"], causal_table(args.types))
    else:
        report(args, "coverage-classifiers", ["task"], [task_coverage(task, args.types) for task in TASKS])


if __name__ == "__main__":
    main()
