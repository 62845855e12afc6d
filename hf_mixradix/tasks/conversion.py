"""Converting a trained flat model to a mixed-radix one with the same scores, and back."""

import copy
import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..backbones.batches import Collator, batches, shuffled_rows
from ..fitting.collator import padding_collator
from ..fitting.dataset_encoder import MAX_SAMPLE_VALUES, DatasetEncoder
from ..heads.fitted import SearchSettings
from ..heads.settle import record_search
from ..models.loading import STOCK_MODELS
from ..models.output_layer import check_logits_come_from, check_no_adapter, classifier_settings, output_layer_settings
from ..models.saving import source_processor
from . import MODEL_CLASSES, MixedRadixForCausalLM
from .base import MixedRadixModel

logger = logging.getLogger(__name__)

LEAST_FEATURES = 64
MAX_FEATURES = 2**17
HELD_OUT = 16_384
WINDOW = 128
"""Tokens in a piece of calibration text."""
OWN_TEXTS = 384
OWN_TOP_K = 200


@dataclass(frozen=True)
class ConversionReport:
    beam_width: int
    """The fixed beam of an exported graph."""
    screened: bool
    """Whether the search gives every label a rough score, and passes over none."""
    agreement: float
    """How often the converted model picked the original's top label, on inputs held out from the fit."""
    held_out: int
    speed_up: float
    """Of the head alone, at batch 1."""
    warning: str | None

    def __str__(self) -> str:
        method = "Screening every label" if self.screened else "Searching"
        text = f"{method}: {self.agreement:.2%} agreement on {self.held_out:,} held-out inputs; "
        return f"{text}the head is {self.speed_up:.1f}x as fast. {self.warning or ''}".strip()


def from_flat(
    model: PreTrainedModel,
    calibration: Any = None,
    *,
    agreement: float = 0.995,
    tokenizer: Any = None,
    data_collator: Collator | None = None,
    batch_size: int = 32,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Return a mixed-radix copy of a trained classifier or causal language model, with a `conversion_report`.

    Args:
        calibration: Unlabelled model inputs, or texts: a data set, list, stream or DataLoader. A language model
            writes its own if there are none.
        agreement: How often search must find the original's top label.
        tokenizer: For texts. The default is the one saved beside the model.
        **options: `radices` or `placement`, as for a head.
    """
    if not 0 < agreement <= 1:
        raise ValueError(f"agreement is {agreement}, but must be above 0 and at most 1")
    model_class = _model_class(model)
    is_language_model = model_class is MixedRadixForCausalLM
    if calibration is None and not is_language_model:
        raise ValueError("a classifier needs calibration: some thousands of its usual inputs, with or without labels")
    settings = output_layer_settings(model) if is_language_model else classifier_settings(model)
    converted = model_class.from_backbone(copy.deepcopy(model).eval(), **settings, **options)
    converted.processing_class, converted.head_is_stored = tokenizer, False
    head, original = converted.head, to_flat(converted, share=True)

    limit = min(MAX_FEATURES, MAX_SAMPLE_VALUES // head.hidden_size)
    rows = _own_text(original) if calibration is None else _model_inputs(converted, calibration, limit)
    collator, first = data_collator or padding_collator(converted), list(itertools.islice(rows, 2))
    for make in itertools.islice(batches(first, collator, batch_size), 1):
        check_logits_come_from(original, settings["output_layer"], converted.backbone_inputs(make()))
    sampler = DatasetEncoder(converted, lambda items: converted.backbone_inputs(collator(items)), batch_size, progress)
    features, _ = sampler.features(itertools.chain(first, rows), limit, "Calibrating")
    converted.conversion_report = _calibrate(converted, features, agreement)
    logger.log(logging.WARNING if converted.conversion_report.warning else logging.INFO, converted.conversion_report)
    return converted


def _model_class(model: Any) -> type[MixedRadixModel]:
    if isinstance(model, PreTrainedModel) and not isinstance(model, MixedRadixModel):
        for model_class in MODEL_CLASSES:
            stock: Any = STOCK_MODELS[model_class.task].get(type(model.config), ())
            if isinstance(model, stock):
                return model_class
        # The language part of a multimodal model is listed under the whole model's config, and not its own.
        if type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            return MixedRadixForCausalLM
    raise ValueError(
        f"a {type(model).__name__} cannot be converted: from_flat takes a stock sequence, token, image or audio "
        "classifier, or a causal language model"
    )


def _model_inputs(model: MixedRadixModel, calibration: Any, limit: int) -> Iterator[Any]:
    """Yield rows or batches without their labels; texts are tokenized, and long ones cut into windows."""
    if isinstance(calibration, str | Tensor) or hasattr(calibration, "keys"):
        calibration = [calibration]
    tokenizer = None
    for row in shuffled_rows(calibration, limit):
        if isinstance(row, Tensor):
            row = {model.main_input_name: row}
        text = row if isinstance(row, str) else None if model.main_input_name in row else row.get("text")
        if text is None:
            yield {name: value for name, value in row.items() if name not in ("label", "labels", "label_ids")}
            continue
        if (tokenizer := tokenizer or source_processor(model)) is None:
            raise ValueError("calibration holds texts, but the model has no saved tokenizer; pass tokenizer=")
        if isinstance(model, MixedRadixForCausalLM):
            ids = tokenizer(text, verbose=False)["input_ids"]
            yield from ({"input_ids": ids[start : start + WINDOW]} for start in range(0, len(ids), WINDOW))
        else:
            yield tokenizer(text, truncation=True)


def _own_text(model: Any) -> Iterator[Any]:
    """Yield sequences that the language model writes from random first tokens."""
    config = model.config.get_text_config()
    length = min(WINDOW, getattr(config, "max_position_embeddings", None) or WINDOW)
    # `generate` samples from torch's global generators, which are the user's. So it is left only one token to choose.
    generator = torch.Generator().manual_seed(0)

    def draw(ids: Tensor, scores: Tensor) -> Tensor:
        best = scores.topk(min(OWN_TOP_K, scores.shape[1]))
        drawn = torch.multinomial(best.values.softmax(1).cpu(), 1, generator=generator).to(scores.device)
        return torch.zeros_like(scores).scatter_(1, best.indices.gather(1, drawn), 1.0)

    model.generation_config = GenerationConfig(max_new_tokens=length - 1, pad_token_id=0)
    for first in torch.randint(config.vocab_size, (OWN_TEXTS, 1), generator=generator).to(model.device).split(64):
        ids = model.generate(first, attention_mask=torch.ones_like(first), logits_processor=LogitsProcessorList([draw]))
        yield from ({"input_ids": row} for row in ids.tolist())


def _calibrate(model: MixedRadixModel, features: Tensor, agreement: float) -> ConversionReport:
    head = model.head
    if not head.plan.routed:
        head.place_labels(features, torch.zeros(len(features), dtype=torch.long))
        return ConversionReport(
            head.beam_width, False, 1.0, 0, 1.0, "With so few labels, all are scored: nothing is faster."
        )
    if len(features) < LEAST_FEATURES:
        raise ValueError(f"too little calibration data: {len(features)} inputs, where {LEAST_FEATURES} is the least")
    # The last features are held out together, since tokens of one text are alike.
    held = torch.arange(len(features)) >= len(features) - min(HELD_OUT, len(features) // 5)
    head.place_labels(features[~held], torch.zeros(int((~held).sum()), dtype=torch.long))
    found = head.settle_beam(features[held], agreement=agreement)

    count, needed, warning = int(held.sum()), math.ceil(3 / max(1 - agreement, 1e-4)), None
    if count < needed:
        warning = f"Too little calibration data: showing {agreement:.1%} agreement takes {5 * needed:,} inputs."
        # A search that was lucky on a few inputs must not be trusted.
        record_search(head.scorer, SearchSettings(head.num_labels, full_scan=True))
        found = found._replace(beam_width=head.num_labels, screened=head.tree.uses_full_scan)
        warning += " No label is passed over, which is safe but slower."
    rows, inputs = head.tree.rows, features[held][:32].to(head.device, head.scorer.dtype).split(1)
    speed_up = _seconds(lambda x: rows(x).argmax(1).tolist(), inputs) / _seconds(
        lambda x: head.topk(x)[1].tolist(), inputs
    )
    return ConversionReport(found.beam_width, found.screened, found.agreement, count, speed_up, warning)


@torch.no_grad()
def _seconds(call: Callable[[Tensor], object], inputs: tuple[Tensor, ...]) -> float:
    times = []
    for one in inputs:
        start = time.perf_counter()
        call(one)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def to_flat(model: MixedRadixModel, *, share: bool = False) -> PreTrainedModel:
    """Return the stock model whose output layer is this model's label rows.

    Args:
        share: Use the same weights, and not copies.
    """
    config, head = model.config, model.head
    if config.output_layer is None:
        raise ValueError(
            "no stock class can hold this head, which "
            + ("normalises its features before its rows" if head.plan.has_rows else "has no row for each label")
            + "; to_flat takes language models and the results of from_flat. Export this one to ONNX instead"
        )
    check_no_adapter(model)
    if len(model.removed_ids) and not config.bias:
        raise ValueError("this model has removed labels, which a stock output layer with no bias cannot leave out")
    rows = head.tree.rows
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())} if share else {}
    flat, weight, bias = copy.deepcopy((model.backbone, rows.weight, rows.bias), shared)
    layer = nn.Linear(head.hidden_size, head.num_labels, bias=config.bias, device="meta")
    layer.weight = weight
    if config.bias:
        layer.bias = bias
    flat.set_submodule(config.output_layer, layer)
    del flat._tied_weights_keys  # The class's own ties apply again.
    flat.all_tied_weights_keys = flat.get_expanded_tied_weights_keys(all_submodels=True)
    if isinstance(model, MixedRadixForCausalLM):
        flat.generation_config = copy.deepcopy(model.generation_config)
        del flat._loss_function
    else:
        flat.config.id2label, flat.config.label2id = dict(config.id2label), dict(config.label2id)
        flat.num_labels = head.num_labels
    return cast(PreTrainedModel, flat)
