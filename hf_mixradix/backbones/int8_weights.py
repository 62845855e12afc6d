"""Linear layers whose weights are stored in int8, with a scale for each output. They compute in floating point."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INT8_MAX = 127


def quantized_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return an `[outputs, inputs]` weight as int8, and the `[outputs]` scales."""
    scales = weight.float().abs().amax(1).clamp_min(torch.finfo(torch.float32).eps) / INT8_MAX
    return (weight / scales[:, None]).round().to(torch.int8), scales


class Int8Linear(nn.Module):
    """Takes the place of `linear`, whose bias it shares."""

    codes: Tensor
    scale: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        codes, scale = quantized_rows(linear.weight.detach())
        self.register_buffer("codes", codes)
        self.register_buffer("scale", scale.to(linear.weight.dtype))
        self.bias = linear.bias
        self.train(linear.training)

    @property
    def weight(self) -> Tensor:
        return self.codes * self.scale[:, None]

    def forward(self, states: Tensor) -> Tensor:
        return F.linear(states, self.weight, self.bias)


def store_in_int8(layers: nn.Module) -> None:
    """Replace every linear layer below a module."""
    for name, module in list(layers.named_modules()):
        if type(module) is nn.Linear:
            layers.set_submodule(name, Int8Linear(module))
