"""The model that `train` starts from."""

import hashlib
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedConfig

from ..backbones.ngrams.fitting import fit_ngrams
from ..models import MixedRadixConfig, MixedRadixForSequenceClassification
from .console import say
from .training_data import NGRAMS


def first_model(source: str, texts: list[str], names: list[str], **head_options: Any) -> tuple[Any, Any]:
    """Return the model that `--model` names, with a head for the labels `names`, and its tokenizer."""
    if source != NGRAMS:
        return _loaded(source, names, **head_options), AutoTokenizer.from_pretrained(source)
    backbone, tokenizer = fit_ngrams(texts)
    return MixedRadixForSequenceClassification.from_backbone(backbone, label_names=names, **head_options), tokenizer


def _loaded(source: str, names: list[str], **head_options: Any) -> Any:
    """Put a new head on a backbone. A saved model keeps its own only if that is for the same labels and options."""
    load = MixedRadixForSequenceClassification.from_pretrained
    if PreTrainedConfig.get_config_dict(source)[0].get("model_type") != MixedRadixConfig.model_type:
        return load(source, label_names=names, **head_options)
    saved = load(source)
    given = {name: value for name, value in head_options.items() if value is not None}
    changed = [f"--{name}" for name in given if given[name] != getattr(saved.config, name)]
    changed += ["labels"] * (set(saved.config.id2label.values()) != set(names))
    if not changed:
        say(f"Going on from the head of {source}, which has the same labels.")
        return saved
    if saved.config.output_layer:
        raise ValueError(
            f"--model {source} is a converted model, whose head cannot change its {' or '.join(changed)}; "
            "give the model that it was converted from"
        )
    say(f"Starting a new head on the backbone of {source}, which has other {' and '.join(changed)}.")
    return saved.with_new_head(label_names=names, **given)


def fingerprint(model: Any, tokenizer: Any) -> str:
    """Identify a backbone by its weights and vocabulary: a folder or a Hub id can come to hold another."""
    digest = hashlib.sha256(repr(sorted(tokenizer.get_vocab().items())).encode())
    for weight in model.backbone.parameters():
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
