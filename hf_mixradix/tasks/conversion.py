"""Converting a trained flat model to a mixed-radix one with the same scores, and back."""

import copy
import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..backbones.batches import Batch, Collator, Example, batches
from ..fitting.collator import padding_collator
from ..fitting.dataset_encoder import MAX_SAMPLE_VALUES, DatasetEncoder
from ..heads.fitted import SearchSettings
from ..heads.head import MixedRadixClassificationHead
from ..heads.settle import record_search
from ..models.loading import STOCK_MODELS
from ..models.output_layer import check_logits_come_from, check_no_adapter, classifier_settings, output_layer_settings
from . import MODEL_CLASSES, MixedRadixForCausalLM
from .base import MixedRadixModel
from .calibration_inputs import CalibrationData, generated_inputs, given_inputs
from .conversion_report import ConversionReport
from .output_bias import keep_output_bias

logger = logging.getLogger(__name__)

# Chosen by hand.
MIN_FEATURES = 64
MAX_FEATURES = 2**17
HELD_OUT_SHARE = 5
MAX_HELD_OUT = 16_384
"""One in this many calibration features is held out to tune the search, up to this number."""
MIN_MISS_RATE = 1e-4
"""No sample is asked to show a lower rate of disagreement than this."""
TIMED_INPUTS = 32

RULE_OF_THREE = 3
"""No miss in `n` trials puts the miss rate below `3 / n`, with 95% confidence."""


def from_flat(
    model: PreTrainedModel,
    calibration: CalibrationData | None = None,
    *,
    agreement: float = 0.995,
    tokenizer: PreTrainedTokenizerBase | None = None,
    data_collator: Collator | None = None,
    batch_size: int = 32,
    progress: bool = True,
    **options: Any,
) -> MixedRadixModel:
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
    model_class = _task_class(model)
    is_language_model = model_class is MixedRadixForCausalLM
    if calibration is None and not is_language_model:
        raise ValueError("a classifier needs calibration: some thousands of its usual inputs, with or without labels")
    settings = output_layer_settings(model) if is_language_model else classifier_settings(model)
    converted = model_class.from_backbone(copy.deepcopy(model).eval(), **settings, **options)
    converted.processing_class = tokenizer
    converted.head_is_stored = False

    features = _calibration_features(converted, calibration, data_collator, batch_size, progress)
    report = _fit_search(converted.head, features, agreement)
    logger.log(logging.WARNING if report.warning else logging.INFO, report)
    converted.conversion_report = report
    return converted


def _task_class(model: object) -> type[MixedRadixModel]:
    """Return the mixed-radix class for a stock model's task."""
    if isinstance(model, PreTrainedModel) and not isinstance(model, MixedRadixModel):
        for model_class in MODEL_CLASSES:
            stock_classes = cast(tuple[type, ...], STOCK_MODELS[model_class.task].get(type(model.config), ()))
            if isinstance(model, stock_classes):
                return model_class
        # The language part of a multimodal model is listed under the whole model's config, and not its own.
        if type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            return MixedRadixForCausalLM
    raise ValueError(
        f"a {type(model).__name__} cannot be converted: from_flat takes a stock sequence, token, image or audio "
        "classifier, or a causal language model"
    )


def _calibration_features(
    model: MixedRadixModel,
    calibration: CalibrationData | None,
    data_collator: Collator | None,
    batch_size: int,
    progress: bool,
) -> Tensor:
    """Return `[n, hidden]` inputs of the output layer, having checked that the stock logits are just that layer's."""
    stock = to_flat(model, share=True)
    limit = min(MAX_FEATURES, MAX_SAMPLE_VALUES // model.head.hidden_size)
    collator = padding_collator(model) if data_collator is None else data_collator
    inputs: Iterator[Example]
    inputs = generated_inputs(stock) if calibration is None else given_inputs(model, calibration, limit)

    first_inputs = list(itertools.islice(inputs, 2))
    first_batch = next(batches(first_inputs, collator, batch_size), None)
    if first_batch is not None:  # Otherwise the encoder refuses the empty data set.
        check_logits_come_from(stock, str(model.config.output_layer), model.backbone_inputs(first_batch()))

    def collate_without_labels(examples: list[Example]) -> Batch:
        return model.backbone_inputs(collator(examples))

    encoder = DatasetEncoder(model, collate_without_labels, batch_size, progress)
    features, _ = encoder.features(itertools.chain(first_inputs, inputs), limit, "Calibrating")
    return features


def _fit_search(head: MixedRadixClassificationHead, features: Tensor, agreement: float) -> ConversionReport:
    """Place the labels on most of the `[n, hidden]` features, and tune the search on the rest."""
    if not head.plan.routed:
        _place_labels(head, features)
        reason = "With so few labels, all are scored: nothing is faster."
        return ConversionReport(
            head.beam_width, screened=False, agreement=1.0, held_out=0, speed_up=1.0, warning=reason
        )
    if len(features) < MIN_FEATURES:
        raise ValueError(f"too little calibration data: {len(features)} inputs, where {MIN_FEATURES} is the least")
    # The last features are held out together, since tokens of one text are alike.
    num_held_out = min(MAX_HELD_OUT, len(features) // HELD_OUT_SHARE)
    held_out = features[-num_held_out:]
    _place_labels(head, features[:-num_held_out])
    search = head.settle_beam(held_out, agreement=agreement)

    warning = None
    num_needed = math.ceil(RULE_OF_THREE / max(1 - agreement, MIN_MISS_RATE))
    if num_held_out < num_needed:  # A search that was lucky on a few inputs must not be trusted.
        record_search(head.scorer, SearchSettings(head.num_labels, full_scan=True))
        search = search._replace(beam_width=head.num_labels, screened=head.tree.uses_full_scan)
        warning = (
            f"Too little calibration data: showing {agreement:.1%} agreement takes {HELD_OUT_SHARE * num_needed:,} "
            "inputs. No label is passed over, which is safe but slower."
        )
    speed_up = _speed_up(head, held_out[:TIMED_INPUTS])
    return ConversionReport(search.beam_width, search.screened, search.agreement, num_held_out, speed_up, warning)


def _place_labels(head: MixedRadixClassificationHead, features: Tensor) -> None:
    """Trained rows are grouped, and their routing is distilled, without labels. So dummy ones will do."""
    head.place_labels(features, torch.zeros(len(features), dtype=torch.long))


def _speed_up(head: MixedRadixClassificationHead, features: Tensor) -> float:
    """Return how many times as fast as scoring every label the search is, on one input at a time."""
    inputs = features.to(head.device, head.scorer.dtype).split(1)
    rows = head.tree.rows
    # `tolist` waits for a GPU to finish.
    flat_seconds = _median_seconds(lambda one: rows(one).argmax(1).tolist(), inputs)
    search_seconds = _median_seconds(lambda one: head.topk(one).labels.tolist(), inputs)
    return flat_seconds / search_seconds


@torch.no_grad()
def _median_seconds(call: Callable[[Tensor], object], inputs: Sequence[Tensor]) -> float:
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
    config = model.config
    head = model.head
    if config.output_layer is None:
        reason = "normalises its features before its rows" if head.plan.has_rows else "has no row for each label"
        raise ValueError(
            f"no stock class can hold this head, which {reason}; to_flat takes language models and the results of "
            "from_flat. Export this one to ONNX instead"
        )
    if config.vocabulary:
        raise ValueError("no stock class can hold a vocabulary of digits; export this model to ONNX instead")
    if head.plan.options.quantized:
        raise ValueError(
            "no stock class can hold a compressed token table; use the model that was saved before compress, or export "
            "this one to ONNX"
        )
    check_no_adapter(model)
    if len(model.removed_ids) and not config.bias:
        raise ValueError("this model has removed labels, which a stock output layer with no bias cannot leave out")

    flat, layer = _copy_backbone_and_rows(model, share)
    flat.set_submodule(config.output_layer, layer)
    del flat._tied_weights_keys  # The class's own ties apply again.
    flat.all_tied_weights_keys = flat.get_expanded_tied_weights_keys(all_submodels=True)
    if isinstance(model, MixedRadixForCausalLM):
        flat.generation_config = copy.deepcopy(model.generation_config)
        del flat._loss_function  # So does its own loss.
        if not config.bias and head.tree.rows.bias.any():
            keep_output_bias(flat, layer, head.tree.rows.bias)
    else:
        flat.config.id2label = dict(config.id2label)
        flat.config.label2id = dict(config.label2id)
        vars(flat)["num_labels"] = head.num_labels  # Stock classifiers keep a copy, for their loss.
    return flat


def _copy_backbone_and_rows(model: MixedRadixModel, share: bool) -> tuple[PreTrainedModel, nn.Linear]:
    """Return a copy of the backbone, and the label rows as a linear layer."""
    head = model.head
    # `deepcopy` takes whatever is in its memo as copied already.
    memo: dict[int, object] = {}
    if share:
        memo = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    # They are copied in one call, so that an embedding that is tied to the rows stays tied.
    backbone, weight, bias = copy.deepcopy((model.backbone, head.tree.rows.weight, head.tree.rows.bias), memo)
    layer = nn.Linear(head.hidden_size, head.num_labels, bias=model.config.bias, device="meta")
    layer.weight = weight
    if model.config.bias:
        layer.bias = bias
    return backbone, layer
