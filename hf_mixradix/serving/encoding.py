"""Running a model's backbone for prediction: without dropout, and without changing a model that others may be using."""

from typing import Any

from torch import Tensor, nn

from ..backbones.batches import Batch
from ..backbones.ngrams.model import NgramModel
from ..heads.torch_utils import without_training_mode
from ..tasks import MODEL_CLASSES
from ..tasks.base import MixedRadixModel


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


def encode(model: MixedRadixModel, batch: Batch) -> Tensor:
    """Return a batch's fp32 `[n, hidden]` features as they are in evaluation mode, whatever the model's own mode."""
    if model.training:
        model = without_training_mode(model)
    features, _ = model.encode(model.backbone_inputs(batch))
    return features.float()
