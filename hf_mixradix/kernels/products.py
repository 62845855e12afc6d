"""`F.linear` through oneDNN where torch would use MKL, which takes twice as long on AMD processors."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .devices import is_transformed

HAS_MKL_AND_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()

# Chosen by hand. For a smaller product, calling oneDNN costs more than it saves.
MIN_MULTIPLICATIONS = 2**24
MIN_DIMENSION = 32


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A drop-in replacement for `F.linear`."""
    if _suits_onednn(inputs, weight):
        return _OneDnnLinear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or not HAS_MKL_AND_ONEDNN or is_transformed():
        return False
    if not (inputs.is_cpu and inputs.ndim == 2 and inputs.dtype == weight.dtype == torch.float32):
        return False
    if len(inputs) * weight.numel() < MIN_MULTIPLICATIONS or min(len(inputs), *weight.shape) < MIN_DIMENSION:
        return False
    return bool(torch.backends.mkldnn.enabled)


class _Context(Protocol):
    """The part of autograd's context that is used here. Torch's own class does not declare these attributes."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        if not weight.T.is_contiguous():  # A transposed matrix can be read as it is.
            weight = weight.contiguous()
        if bias is not None:
            bias = bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        inputs_grad = linear(grad, weight.T) if needs_inputs else None
        weight_grad = linear(grad.T, inputs.T) if needs_weight else None
        bias_grad = grad.sum(0) if needs_bias else None
        return inputs_grad, weight_grad, bias_grad
