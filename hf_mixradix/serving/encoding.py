"""Running a model's backbone for prediction: without dropout, and without changing a model that others may be using."""

from typing import Any, TypeVar

from torch import Tensor, nn

from ..backbones.batches import Batch
from ..backbones.ngrams.model import NgramModel
from ..tasks import MODEL_CLASSES
from ..tasks.base import MixedRadixModel

Module = TypeVar("Module", bound=nn.Module)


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


def without_training_mode(model: MixedRadixModel) -> MixedRadixModel:
    """Switching the mode for a call and back would turn dropout on under another thread's call, so this never does."""
    if any(_is_bound_to_itself(module) for module in model.modules() if module is not model):
        return model.eval()
    return _evaluation_view(model)


def _is_bound_to_itself(module: nn.Module) -> bool:
    """Compiling, or a device map, replaces `forward` by a function that would run the original in place of a view."""
    return "forward" in vars(module) or module._compiled_call_impl is not None


def _evaluation_view(module: Module) -> Module:
    """Return a twin in evaluation mode, which shares the module's weights, buffers, hooks and every other attribute."""
    children = {name: None if child is None else _evaluation_view(child) for name, child in module._modules.items()}
    view = object.__new__(type(module))
    vars(view).update(vars(module), training=False, _modules=children)
    return view
