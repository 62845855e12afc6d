"""Converting continuous values to bin labels and back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .planner import whole_number
from .radix import MixedRadix

ORDERS = ("linear", "circular")
FP32_ROUNDING = 1e-6
"""A generous bound on the relative error of rounding a value to fp32."""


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
        counts = bins if isinstance(bins, Sequence) else [bins]
        self.shape = tuple(whole_number("bins", count, 2) for count in counts)
        self.orders = _checked_orders(order, len(self.shape))
        self.low, self.high = _checked_range(low, high, len(self.shape))
        self.circular = torch.tensor([name == "circular" for name in self.orders])

        sizes = torch.tensor(self.shape)
        intervals = torch.where(self.circular, sizes, sizes - 1)
        self.step = (self.high - self.low) / intervals
        self.code = MixedRadix(self.shape[::-1])  # Row-major: the last component is the least significant digit.
        self.rounding = FP32_ROUNDING * torch.maximum(self.low.abs(), self.high.abs())
        """`[components]`: the most that rounding to fp32 moves a value."""
        self.dtype = torch.float32 if (self.rounding < self.step).all() else torch.float64

    @property
    def head_options(self) -> dict[str, Any]:
        """The keyword arguments that give a head or a model these labels."""
        if self.is_grid:
            return {"num_labels": math.prod(self.shape), "label_shape": self.shape, "label_order": self.orders}
        return {"num_labels": self.shape[0], "label_order": self.orders[0]}

    def to_labels(self, values: Tensor | ArrayLike) -> Tensor:
        """Return the `[...]` ids of the nearest bins, for `[...]` values or a grid's `[..., components]` values."""
        if isinstance(values, Tensor) and values.is_mps:  # MPS has no float64.
            return self.to_labels(values.cpu()).to(values.device)
        points = torch.as_tensor(values, dtype=torch.float64)
        if not self.is_grid:
            points = points.unsqueeze(-1)
        self._check_points(points)

        device = points.device
        nearest = ((points - self.low.to(device)) / self.step.to(device)).round()
        sizes = points.new_tensor(self.shape)
        wrapped = nearest % sizes
        clamped = nearest.clamp(torch.zeros_like(sizes), sizes - 1)
        indices = torch.where(self.circular.to(device), wrapped, clamped)
        return self.code.from_digits(indices.long().flip(-1))

    def to_values(self, labels: Tensor | ArrayLike) -> Tensor:
        """Return the centres of the bins: in fp32, or in fp64 if fp32 could not tell neighbouring bins apart."""
        if isinstance(labels, Tensor) and labels.is_mps:
            return self.to_values(labels.cpu()).to(labels.device)
        indices = self.code.to_digits(torch.as_tensor(labels)).flip(-1)
        points = self.low.to(indices.device) + indices * self.step.to(indices.device)
        points = points.to(self.dtype)
        return points if self.is_grid else points.squeeze(-1)

    def _check_points(self, points: Tensor) -> None:
        """Refuse values that are not `[..., components]`, are not finite, or lie outside a linear range."""
        if points.shape[-1:] != (len(self.shape),):
            raise ValueError(f"values has shape {tuple(points.shape)}, but needs {len(self.shape)} components last")
        tolerance = self.rounding.minimum(self.step)  # A value at an end may have been rounded to fp32.
        lowest = (self.low - tolerance).to(points.device)
        highest = (self.high + tolerance).to(points.device)
        is_linear = ~self.circular.to(points.device)
        is_outside = (points < lowest) | (points > highest)
        is_invalid = ~points.isfinite() | (is_linear & is_outside)
        if is_invalid.any():
            component = int(is_invalid.nonzero()[0, -1])
            raise ValueError(
                f"values holds {float(points[is_invalid][0])}, but must be finite and from "
                f"{float(self.low[component])} to {float(self.high[component])}; "
                "clamp it first if that is what you mean"
            )


def _checked_orders(order: str | Sequence[str], num_components: int) -> tuple[str, ...]:
    """Return one order for each component."""
    orders = (order,) * num_components if isinstance(order, str) else tuple(order)
    if len(orders) != num_components or not set(orders).issubset(ORDERS):
        raise ValueError(f"order is {order!r}, but must be 'linear' or 'circular' for each of {num_components}")
    return orders


def _checked_range(
    low: float | Sequence[float], high: float | Sequence[float], num_components: int
) -> tuple[Tensor, Tensor]:
    """Return both ends as `[components]` fp64 tensors."""
    lows = torch.tensor(low, dtype=torch.float64)
    highs = torch.tensor(high, dtype=torch.float64)
    allowed_shapes = ((), (num_components,))
    if lows.shape not in allowed_shapes or highs.shape not in allowed_shapes:
        raise ValueError(f"low and high must be one number, or one for each of the {num_components} components")
    is_valid = (lows < highs) & (highs - lows).isfinite()
    if not is_valid.all():
        raise ValueError(f"low is {low} and high is {high}, but they must be finite, with low below high")
    return lows.expand(num_components), highs.expand(num_components)
