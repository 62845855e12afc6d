"""Keeping training's numbers sound: weights precise enough to take small steps, and no NaN saved as a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..heads.torch_utils import evaluating
from ..kernels.reference import NO_LABEL
from ..tasks.base import MixedRadixModel


def widen_weights(model: MixedRadixModel, keep_bfloat16: bool) -> None:
    """Turn half-precision weights that will be trained into fp32, in place.

    Transformers loads a checkpoint in its stored dtype. In fp16 AdamW's moments underflow, and in either half
    precision most steps are rounded away. The frozen weights under an adapter are left as they are.
    """
    narrow = (torch.float16,) if keep_bfloat16 else (torch.float16, torch.bfloat16)
    trained = {weight for weight in model.parameters() if weight.requires_grad and weight.dtype in narrow}
    head_alone = hasattr(model, "peft_config") and trained <= set(model.head.parameters())
    if trained and (head_alone or hasattr(model, "hf_quantizer")):
        model.head.float()
    elif trained:
        model.float()
    if trained and model.head.plan.has_rows:  # In fp16, the bias of a removed label is infinite.
        for table in model.head.tree.tables:
            table.bias.detach().clamp_(min=NO_LABEL)


@torch.no_grad()
def check_not_diverged(model: MixedRadixModel, batch: Mapping[str, Any] | None, step: int) -> None:
    """Raise a ValueError unless the trained weights are finite, and so are the features that they give for `batch`."""
    tensors = [w.to_local() if isinstance(w, DTensor) else w for w in model.parameters() if w.requires_grad]
    if batch is not None:
        with evaluating(model):
            tensors.append(model.encode(model.backbone_inputs(batch))[0])
    if not all(tensor.is_meta or tensor.sum(dtype=torch.float32).isfinite() for tensor in tensors):
        raise ValueError(
            f"training diverged: at step {step} the model holds NaN or infinite values, so it was not saved. "
            "Lower the learning rate, or check the inputs for NaN; earlier checkpoints are untouched"
        )
