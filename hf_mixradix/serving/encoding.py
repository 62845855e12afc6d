"""Running a model's backbone for prediction: without dropout, and without changing a model that others may be using."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor, nn

from ..backbones.batches import Batch
from ..backbones.ngrams.model import NgramModel
from ..fitting.cascade import encode_cascaded
from ..fitting.int8 import int8_check, pooled_in_int8
from ..heads.torch_utils import without_training_mode
from ..tasks import MODEL_CLASSES
from ..tasks.base import MixedRadixModel

Encode: TypeAlias = Callable[[MixedRadixModel, Batch], Tensor]


def is_plain_ngram_model(model: MixedRadixModel) -> bool:
    """Whether the model's features are its n-gram table's output, with no other layer and no subclass's own code."""
    if type(model) not in MODEL_CLASSES or type(model.backbone) is not NgramModel:
        return False
    return not (model.config.dense_layers or model.config.ngrams or model.config.prompt)


def encode_ngrams(model: MixedRadixModel, batch: Batch) -> Tensor:
    """Do `encode` for a plain n-gram model, whose wrapping layers take longer over one text than its table does."""
    backbone: Any = model._modules["backbone"]  # An attribute would take a microsecond to find.
    if type(backbone) is NgramModel:
        table: Any = backbone._modules["table"]
        if table._buffers["codes"].is_cpu and not _has_hooks(backbone) and not _has_hooks(table):
            return table.forward(batch["input_ids"], dropout=0.0).float()
    return encode(model, batch)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def estimate(model: MixedRadixModel, batch: Batch) -> Tensor:
    """Do `encode`, with the backbone in int8 if it has passed that check."""
    check = int8_check(model)
    if check is None or _has_hooks(model.backbone):
        return encode(model, batch)
    if model.training:
        model = without_training_mode(model)
    pooled = functools.partial(pooled_in_int8, model, weights_hash=check.weights_hash)
    return encode_cascaded(model, model.backbone_inputs(batch), pooled)


def encode(model: MixedRadixModel, batch: Batch) -> Tensor:
    """Return a batch's fp32 `[n, hidden]` features as they are served, whatever the model's own mode."""
    if model.training:
        model = without_training_mode(model)
    return encode_cascaded(model, model.backbone_inputs(batch)).float()
