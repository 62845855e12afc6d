"""The model that training starts from: a backbone under a new head, or a saved model with its own."""

from collections.abc import Mapping
from typing import TypedDict

from transformers import AutoImageProcessor, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..backbones.ngrams.fitting import fit_ngrams
from ..backbones.ngrams.model import NgramModel, usual_options
from ..heads.options import MULTI_LABEL
from ..messages import option_name, say
from ..serving.inputs import prepare_tokenizer
from ..tasks import MixedRadixConfig, MixedRadixForImageClassification, MixedRadixForSequenceClassification
from ..tasks.base import MixedRadixModel
from .data import TrainingData
from .options import DEFAULT_MAX_LENGTH, NGRAMS, FitOptions


class _HeadKeywords(TypedDict):
    label_names: list[str]
    kind: str | None
    rank: int | None
    problem_type: str | None


def first_model(options: FitOptions, data: TrainingData) -> MixedRadixModel:
    """Return the model that `options.model` names, with a head for the data's labels and its `processing_class`."""
    if options.model == NGRAMS:
        model = _ngram_model(options, data)
    else:
        model = _pretrained_model(str(options.model), options, data)
        auto_class = AutoImageProcessor if data.are_images else AutoTokenizer
        model.processing_class = auto_class.from_pretrained(options.model)
    if isinstance(model.processing_class, PreTrainedTokenizerBase):
        max_length = options.max_length
        if max_length is None and not isinstance(model.backbone, NgramModel):
            max_length = DEFAULT_MAX_LENGTH
        prepare_tokenizer(model.processing_class, model.backbone.base_model, max_length)
    return model


def is_saved_model(source: str) -> bool:
    """Whether a `model` option names a mixed-radix model, and not n-grams or a plain backbone."""
    if source == NGRAMS:
        return False
    config, _ = PreTrainedConfig.get_config_dict(source)
    return config.get("model_type") == MixedRadixConfig.model_type


def _head_keywords(options: FitOptions, data: TrainingData) -> _HeadKeywords:
    problem_type = MULTI_LABEL if data.multi_label else None
    return _HeadKeywords(label_names=data.label_names, kind=options.kind, rank=options.rank, problem_type=problem_type)


def _code_book_keywords(data: TrainingData) -> dict[str, Mapping[str, str] | None]:
    if data.are_images:
        return {}
    return {"label_texts": data.label_texts, "label_parents": data.label_parents}


def _ngram_model(options: FitOptions, data: TrainingData) -> MixedRadixModel:
    if data.are_images:
        raise ValueError(f"n-grams read texts, but the examples are images; leave out {option_name('model')}")
    titles = []
    if data.label_texts:
        titles = [data.label_texts.get(name) or name for name in data.label_names]
    ngram_options = usual_options(data.multi_label, len(data.label_names))
    ngram_options["hidden_size"] = max(ngram_options["hidden_size"], options.rank or 0)
    backbone, tokenizer = fit_ngrams(data.train.texts, label_texts=titles, **ngram_options)
    model = MixedRadixForSequenceClassification.from_backbone(
        backbone, **_head_keywords(options, data), **_code_book_keywords(data)
    )
    model.processing_class = tokenizer
    return model


def _pretrained_model(source: str, options: FitOptions, data: TrainingData) -> MixedRadixModel:
    """Put a new head on a backbone. A saved model keeps its own only if that is for the same labels and options."""
    model_class = MixedRadixForImageClassification if data.are_images else MixedRadixForSequenceClassification
    head = _head_keywords(options, data)
    code_book = _code_book_keywords(data)
    if not is_saved_model(source):
        return model_class.from_pretrained(source, **head, **code_book)

    saved = model_class.from_pretrained(source)
    differences = _head_differences(saved, options, data)
    if not differences:
        say(f"Going on from the head of {source}, which has the same labels.")
        if any(code_book.values()):
            return model_class.from_pretrained(source, **code_book)
        return saved
    if saved.config.output_layer:
        raise ValueError(
            f"{option_name('model')} {source} is a converted model, whose head cannot change its "
            f"{' or '.join(differences)}; give the model that it was converted from"
        )
    say(f"Starting a new head on the backbone of {source}, which has other {' and '.join(differences)}.")
    return saved.with_new_head(ngrams=False, **head, **code_book)


def _head_differences(saved: MixedRadixModel, options: FitOptions, data: TrainingData) -> list[str]:
    """Return what a saved model's head has otherwise than is asked for."""
    saved_values = {"kind": saved.config.kind, "rank": saved.config.rank, "ngrams": bool(saved.config.ngrams)}
    differences = []
    for name, saved_value in saved_values.items():
        if getattr(options, name) not in (None, saved_value):
            differences.append(option_name(name))
    has_same_names = set(saved.config.id2label.values()) == set(data.label_names)
    if not has_same_names or saved.head.plan.multi_label != data.multi_label:
        differences.append("labels")
    return differences
