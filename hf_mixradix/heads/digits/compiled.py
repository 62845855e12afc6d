"""The one place that chooses between the plain walk and a device's kernels."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from ...kernels.devices import has_triton, is_transformed
from ..labels import constant
from ..layout import GridLayout, TableLayout
from ..scorer import Scorer
from .rotary import GAIN

WEIGHTS = ("projection", "offset", "weight", "bias", "moves")
_SHARED = (torch.float32, torch.int32, torch.int64)


def _is_plain(tensor: object) -> bool:
    """Whether this is an ordinary tensor or parameter. A `DTensor` may pass `isinstance` as a parameter."""
    return type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter)


class Compiled:
    """Gives a head's kernels. They share the weights' memory, and are kept for as long as the weights stay there."""

    def __init__(self) -> None:
        self._kept: tuple[object, Any] = (None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __call__(self, kind: Scorer, features: Tensor, beam: int = 0) -> Any:
        """Return the kernels for sampling, or for a search with this beam; None if torch must do the work."""
        if torch.compiler.is_compiling() or not _is_plain(features):
            return None
        if not (features.is_cpu or has_triton(features.device)):
            return None
        if is_transformed() or torch._C._len_torch_dispatch_stack():  # Whatever follows the operations must see them.
            return None
        tensors: list[Any] = [*kind._parameters.values(), *kind._modules["layout"]._buffers.values()]  # type: ignore[union-attr]
        # The kept kernels hold their memory, so no other tensor can have taken one of their addresses.
        key = [(kind.plan, features.is_cpu), *[_is_plain(tensor) and tensor.data_ptr() for tensor in tensors]]
        kept_key, kernels = self._kept
        if key != kept_key:
            if not all(key[1:]) or any(tensor.device != features.device for tensor in tensors):
                return None  # Some are sharded, offloaded or empty.
            # Other weights are converted on each call, so that no copy outlives an edit.
            shared = all(tensor.is_contiguous() and tensor.dtype in _SHARED for tensor in tensors)
            kernels = _on_cpu(kind) if features.is_cpu else on_gpu(kind) if shared else None
            self._kept = (key, kernels) if shared else (None, None)
        return kernels if kernels and beam <= kernels.widest_beam else None


def _weights(kind: Scorer) -> list[Any] | None:
    """Return the `WEIGHTS`, unless some were pruned or are computed from others."""
    plan, weights = kind.plan, [kind._parameters.get(name) for name in WEIGHTS]
    digits, chained = sum(plan.radices), plan.options.kind == "chained"
    planned = [
        (plan.width, plan.hidden_size) if plan.projected else None,
        (plan.width,) if chained else None,
        (digits, plan.width),
        (digits,),
        (digits - plan.radices[0], 2 * plan.width) if chained else None,
    ]
    return weights if [None if weight is None else weight.shape for weight in weights] == planned else None


def on_gpu(kind: Scorer) -> Any:
    """Return the `gpu_digits.Chain` of a chain over labels that are kept in order."""
    from ...kernels.gpu.digits import LARGEST_LEVEL, Chain

    plan, layout, weights = kind.plan, kind.layout, _weights(kind)
    chain = (plan.options.kind, plan.options.placement) == ("chained", "positional") and len(plan.radices) > 1
    if not (weights and chain and max(plan.radices) * plan.width <= LARGEST_LEVEL):
        return None
    axes = tuple((radix, *axis) for radix, axis in zip(layout.radices, cast(GridLayout, layout).axes, strict=True))
    like = weights[-1].new_empty(0, dtype=torch.long)
    return Chain(weights[2:], constant(axes, like), max(plan.radices), GAIN if plan.rotary else 0.0)


def _on_cpu(kind: Scorer) -> Any:
    from ...kernels.cpu.digits import Digits  # Numba takes a while to import.

    plan, layout, weights = kind.plan, kind.layout, _weights(kind)
    if not weights:
        return None
    if isinstance(layout, GridLayout):
        tables, axes = [], [(axis.above, axis.here, layout.gray) for axis in layout.axes]
    else:
        tables = [cast(TableLayout, layout).table(level) for level in range(len(plan.radices))]
        axes = [(0, 0, False)] * len(plan.radices)
    levels = [(radix, count, *axis) for radix, count, axis in zip(layout.radices, layout.counts, axes, strict=True)]
    return Digits(weights, levels, tables, GAIN if plan.rotary else 0.0)
