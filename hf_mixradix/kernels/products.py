"""A linear layer's product, through oneDNN where torch would use MKL, which takes twice as long on AMD's processors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .devices import is_transformed

HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
LEAST_PRODUCTS, LEAST_SIDE = 2**24, 32
"""Below these, calling oneDNN costs more than it saves."""


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do as `F.linear`."""
    if (
        not torch.compiler.is_compiling()
        and HAS_BOTH
        and not is_transformed()
        and (inputs.is_cpu and inputs.ndim == 2 and inputs.dtype == weight.dtype == torch.float32)
        and len(inputs) * weight.numel() >= LEAST_PRODUCTS
        and min(len(inputs), *weight.shape) >= LEAST_SIDE
        and torch.backends.mkldnn.enabled
    ):
        return _Linear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = bias if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(grad, weight.T) if needs[0] else None,
            linear(grad.T, inputs.T) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )
