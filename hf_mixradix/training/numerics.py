"""Numerical safety in training: weights precise enough for small steps, and no diverged model saved."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..backbones.batches import Batch
from ..heads.torch_utils import evaluating
from ..kernels.reference import NO_LABEL
from ..tasks.base import MixedRadixModel


def upcast_trainable_weights(model: MixedRadixModel, keep_bfloat16: bool) -> None:
    """Turn half-precision weights that will be trained into fp32, in place.

    Transformers loads a checkpoint in its stored dtype. In fp16 AdamW's moments underflow, and in either half
    precision most steps are rounded away. The frozen weights under an adapter are left as they are.
    """
    half_dtypes = [torch.float16] if keep_bfloat16 else [torch.float16, torch.bfloat16]
    to_upcast = {weight for weight in model.parameters() if weight.requires_grad and weight.dtype in half_dtypes}
    if not to_upcast:
        return

    only_head_under_adapter = hasattr(model, "peft_config") and to_upcast <= set(model.head.parameters())
    is_quantised = hasattr(model, "hf_quantizer")
    if only_head_under_adapter or is_quantised:
        model.head.float()
    else:
        model.float()

    if model.head.plan.has_rows:  # In fp16, the bias of a removed label has overflowed to minus infinity.
        for table in model.head.tree.tables:
            table.bias.detach().clamp_(min=NO_LABEL)


@torch.no_grad()
def check_not_diverged(model: MixedRadixModel, batch: Batch | None, step: int) -> None:
    """Raise a ValueError unless the trained weights are finite, and so are the features that they give for `batch`."""
    tensors: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    if batch is not None:
        with evaluating(model):
            features = model.encode(model.backbone_inputs(batch))[0]
        tensors.append(features)
    if not all(map(_is_finite, tensors)):
        raise ValueError(
            f"training diverged: at step {step} the model holds NaN or infinite values, so it was not saved. "
            "Lower the learning rate, or check the inputs for NaN; earlier checkpoints are untouched"
        )


def _is_finite(tensor: Tensor) -> bool:
    """Check this process's part of a tensor by its sum, which needs no temporary of the tensor's size."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to_local()
    if tensor.is_meta:  # It is offloaded.
        return True
    return bool(tensor.sum(dtype=torch.float32).isfinite())
