"""From continuous values to labels and back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .planner import whole_number
from .radix import MixedRadix


class Binning:
    """Evenly spaced bins for one value, or for a grid of several.

    A linear range has bin centres at both ends. A circular one leaves out `high`, which is `low` again, and wraps
    any finite value.

    Args:
        bins: A count for `[...]` values, or a count for each component of `[..., components]` values. The other
            arguments are one for all components, or one each.
    """

    def __init__(
        self,
        low: float | Sequence[float],
        high: float | Sequence[float],
        bins: int | Sequence[int],
        order: str | Sequence[str] = "linear",
    ) -> None:
        self.is_grid = isinstance(bins, Sequence)
        self.shape = tuple(whole_number("bins", count, 2) for count in (bins if isinstance(bins, Sequence) else [bins]))
        self.orders = (order,) * len(self.shape) if isinstance(order, str) else tuple(order)
        if len(self.orders) != len(self.shape) or set(self.orders) - {"linear", "circular"}:
            raise ValueError(f"order is {order!r}, but must be 'linear' or 'circular' for each of {len(self.shape)}")
        ends = torch.tensor(low, dtype=torch.float64), torch.tensor(high, dtype=torch.float64)
        if any(end.shape not in ((), (len(self.shape),)) for end in ends):
            raise ValueError(f"low and high must be one number, or one for each of the {len(self.shape)} components")
        self.low, self.high = (end.expand(len(self.shape)) for end in ends)
        if not ((self.low < self.high) & (self.high - self.low).isfinite()).all():
            raise ValueError(f"low is {low} and high is {high}, but they must be finite, with low below high")
        self.circular = torch.tensor([order == "circular" for order in self.orders])
        self.step = (self.high - self.low) / (torch.tensor(self.shape) - 1 + self.circular)
        self.code = MixedRadix(self.shape[::-1])
        self.rounding = 1e-6 * torch.maximum(self.low.abs(), self.high.abs())
        """A generous bound on what rounding to fp32 does to a value."""
        self.dtype = torch.float32 if (self.rounding < self.step).all() else torch.float64

    @property
    def head_options(self) -> dict[str, Any]:
        """The keywords that give a head or a model these labels."""
        if self.is_grid:
            return {"num_labels": math.prod(self.shape), "label_shape": self.shape, "label_order": self.orders}
        return {"num_labels": self.shape[0], "label_order": self.orders[0]}

    def to_labels(self, values: Any) -> Tensor:
        """Return the id of the nearest bin."""
        if isinstance(values, Tensor) and values.is_mps:  # It has no float64.
            return self.to_labels(values.cpu()).to(values.device)
        values = torch.as_tensor(values, dtype=torch.float64)
        values = values if self.is_grid else values.unsqueeze(-1)
        if values.shape[-1:] != (len(self.shape),):
            raise ValueError(f"values has shape {tuple(values.shape)}, but needs {len(self.shape)} components last")
        low, high, step, circular = (part.to(values.device) for part in (self.low, self.high, self.step, self.circular))
        slack = self.rounding.to(step).minimum(step)  # An end may have been rounded to fp32.
        bad = ~values.isfinite() | (~circular & ((values < low - slack) | (values > high + slack)))
        if bad.any():
            component = int(bad.nonzero()[0, -1])
            raise ValueError(
                f"values holds {float(values[bad][0])}, but must be finite and from {float(low[component])} to "
                f"{float(high[component])}; clamp it first if that is what you mean"
            )
        sizes, nearest = values.new_tensor(self.shape), ((values - low) / step).round()
        indices = torch.where(circular, nearest % sizes, nearest.clamp(sizes * 0, sizes - 1))
        return self.code.from_digits(indices.long().flip(-1))

    def to_values(self, labels: Any) -> Tensor:
        """Return the centres of the bins: in fp32, unless that would blur them, and then in fp64."""
        if isinstance(labels, Tensor) and labels.is_mps:
            return self.to_values(labels.cpu()).to(labels.device)
        indices = self.code.to_digits(torch.as_tensor(labels)).flip(-1)
        values = (self.low.to(indices.device) + indices * self.step.to(indices.device)).to(self.dtype)
        return values if self.is_grid else values.squeeze(-1)
