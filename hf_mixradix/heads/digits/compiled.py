"""The one place that chooses between the plain walk and the CPU's kernels."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from ...kernels.replay import is_transformed
from ..layout import GridLayout, TableLayout
from ..scorer import Scorer
from .rotary import GAIN

WEIGHTS = ("projection", "offset", "weight", "bias", "moves")
_PLAIN = (Tensor, nn.Parameter)
_SHARED = (torch.float32, torch.int32, torch.int64)


class Compiled:
    """Gives a head's kernels. They share the weights' memory, and are kept for as long as the weights stay there."""

    def __init__(self) -> None:
        self._kept: tuple[object, Any] = (None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __call__(self, kind: Scorer, features: Tensor, beam: int) -> Any:
        """Return the `cpu_digits.Digits` for a search with this beam, or None if torch must do the work."""
        if torch.compiler.is_compiling() or not features.is_cpu or type(features) not in _PLAIN:
            return None
        if is_transformed() or torch._C._len_torch_dispatch_stack():  # Whatever follows the operations must see them.
            return None
        tensors: list[Any] = [*kind._parameters.values(), *kind._modules["layout"]._buffers.values()]  # type: ignore[union-attr]
        # The kept kernels hold their memory, so no other tensor can have taken one of their addresses.
        key = [kind.plan, *[type(tensor) in _PLAIN and tensor.data_ptr() for tensor in tensors]]
        kept_key, kernels = self._kept
        if key != kept_key:
            if not all(place and tensor.is_cpu for place, tensor in zip(key[1:], tensors, strict=True)):
                return None  # Some are sharded, offloaded or empty.
            # Other weights are converted on each call, so that no copy outlives an edit.
            shared = all(tensor.is_contiguous() and tensor.dtype in _SHARED for tensor in tensors)
            kernels = _build(kind)
            self._kept = (key, kernels) if shared else (None, None)
        return kernels if kernels and beam <= kernels.widest_beam else None


def _build(kind: Scorer) -> Any:
    from ...kernels.cpu_digits import Digits  # Numba takes a while to import.

    plan, layout, weights = kind.plan, kind.layout, [kind._parameters.get(name) for name in WEIGHTS]
    digits, chained = sum(plan.radices), plan.options.kind == "chained"
    planned = [
        (plan.width, plan.hidden_size) if plan.projected else None,
        (plan.width,) if chained else None,
        (digits, plan.width),
        (digits,),
        (digits - plan.radices[0], 2 * plan.width) if chained else None,
    ]
    if [None if weight is None else weight.shape for weight in weights] != planned:  # Pruned, or computed from others.
        return None
    if isinstance(layout, GridLayout):
        tables, axes = [], [(axis.above, axis.here, layout.gray) for axis in layout.axes]
    else:
        tables = [cast(TableLayout, layout).table(level) for level in range(len(plan.radices))]
        axes = [(0, 0, False)] * len(plan.radices)
    levels = [(radix, count, *axis) for radix, count, axis in zip(layout.radices, layout.counts, axes, strict=True)]
    return Digits(weights, levels, tables, GAIN if plan.rotary else 0.0)
