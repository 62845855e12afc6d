"""The model that `train` starts from."""

import hashlib
from typing import Any

import torch
from transformers import AutoImageProcessor, AutoTokenizer, PreTrainedConfig

from ..backbones.ngrams.fitting import fit_ngrams
from ..backbones.ngrams.model import NgramModel, usual_options
from ..heads.options import MULTI_LABEL
from ..messages import say
from ..serving.inputs import prepare_tokenizer
from ..tasks import MixedRadixConfig, MixedRadixForImageClassification, MixedRadixForSequenceClassification
from .data import NGRAMS, USUAL_LENGTH, TrainingData, TrainOptions


def first_model(options: TrainOptions, data: TrainingData) -> Any:
    """Return the model that `--model` names, with a head for the data's labels, and with its `processing_class`."""
    head = {"kind": options.kind, "rank": options.rank, "problem_type": MULTI_LABEL if data.multi_label else None}
    book = {"label_texts": data.label_texts, "label_parents": data.label_parents}
    if options.model == NGRAMS:
        backbone, processor = _ngrams(data)
        model = MixedRadixForSequenceClassification.from_backbone(
            backbone, label_names=data.label_names, **head, **book
        )
    else:
        model = _loaded(options, data, head, {} if data.train.are_images else book)
        processor = (AutoImageProcessor if data.train.are_images else AutoTokenizer).from_pretrained(options.model)
    if not data.train.are_images:
        usual = None if isinstance(model.backbone, NgramModel) else USUAL_LENGTH
        prepare_tokenizer(processor, model.backbone.base_model, options.max_length or usual)
    model.processing_class = processor
    return model


def _ngrams(data: TrainingData) -> tuple[NgramModel, Any]:
    titles = [data.label_texts.get(name) or name for name in data.label_names] if data.label_texts else []
    return fit_ngrams(data.train.texts, label_texts=titles, **usual_options(data.multi_label, len(data.label_names)))


def _loaded(options: TrainOptions, data: TrainingData, head: dict[str, Any], book: dict[str, Any]) -> Any:
    """Put a new head on a backbone. A saved model keeps its own only if that is for the same labels and options."""
    task = MixedRadixForImageClassification if data.train.are_images else MixedRadixForSequenceClassification
    source, names = str(options.model), data.label_names
    if PreTrainedConfig.get_config_dict(source)[0].get("model_type") != MixedRadixConfig.model_type:
        return task.from_pretrained(source, label_names=names, **head, **book)
    saved = task.from_pretrained(source)
    flags = {name: value for name in ("kind", "rank", "ngrams") if (value := getattr(options, name)) is not None}
    changed = [f"--{name}" for name in flags if flags[name] != (getattr(saved.config, name) or False)]
    same = set(saved.config.id2label.values()) == set(names) and saved.head.plan.multi_label == data.multi_label
    changed += ["labels"] * (not same)
    if not changed:
        say(f"Going on from the head of {source}, which has the same labels.")
        return task.from_pretrained(source, **book) if any(book.values()) else saved
    if saved.config.output_layer:
        raise ValueError(
            f"--model {source} is a converted model, whose head cannot change its {' or '.join(changed)}; "
            "give the model that it was converted from"
        )
    say(f"Starting a new head on the backbone of {source}, which has other {' and '.join(changed)}.")
    return saved.with_new_head(label_names=names, ngrams=False, **head, **book)


def fingerprint(model: Any) -> str:
    """Identify a backbone by its weights and vocabulary: a folder or a Hub id can come to hold another."""
    vocabulary: Any = getattr(model.processing_class, "get_vocab", dict)()
    digest = hashlib.sha256(repr(sorted(vocabulary.items())).encode())
    for weight in model.backbone.parameters():
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
