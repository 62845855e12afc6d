"""The one place that chooses between decoding digits in plain torch and with a device's compiled kernels."""

import functools
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from ...kernels.devices import gpu_kernels, has_triton, is_transformed
from ..labels import constant
from ..layout import GridLayout, TableLayout
from ..scorer import Scorer
from .rotary import GAIN

_WEIGHT_NAMES = ("projection", "offset", "weight", "bias", "moves")
"""In the order that the kernels take them."""
_IN_PLACE_DTYPES = (torch.float32, torch.int32, torch.int64)
"""The kernels read contiguous tensors of these dtypes without a copy."""


class DigitKernels(Protocol):
    """The compiled kernels over one head's weights."""

    widest_beam: int
    """The widest beam that `search` takes. It is 0 on a GPU, which has no `search`."""

    def search(self, features: Tensor, k: int, beam: int) -> tuple[Tensor, Tensor]:
        """Return the `[n, k]` best log-probabilities and labels for `[n, hidden]` features. For a CPU only."""

    def sample(self, states: Tensor, shape: tuple[int, ...], temperature: float) -> Tensor:
        """Return labels of a `shape` that ends with the batch's, for the `[n, 1, width]` states of the root."""

    def log_probs(self, states: Tensor, labels: Tensor, temperature: float) -> Tensor:
        """Return the log-probabilities of `[paths, n]` labels. For a GPU only."""


class Compiled:
    """Caches a head's kernels. They share the weights' memory, so they are valid while the weights stay there."""

    def __init__(self) -> None:
        # The key and the kernels are one attribute, so that another thread never sees half of an update.
        self._cache: tuple[object, DigitKernels | None] = (None, None)

    def __reduce__(self) -> tuple[type["Compiled"], tuple[()]]:
        """A copied or pickled head starts with an empty cache."""
        return type(self), ()

    def __call__(self, scorer: Scorer, features: Tensor, beam: int = 0) -> DigitKernels | None:
        """Return the kernels for sampling, or for a search with this beam; None if torch must do the work."""
        if torch.compiler.is_compiling() or not _is_plain(type(features)):
            return None
        on_cpu = features.is_cpu
        if not on_cpu and not has_triton(features.device):
            return None
        if is_transformed() or torch._C._len_torch_dispatch_stack():  # Neither can see into a kernel.
            return None

        layout = scorer._modules["layout"]  # As an attribute, it would take a microsecond to find.
        tensors: list[Tensor] = [*scorer._parameters.values(), *layout._buffers.values()]  # type: ignore[list-item, union-attr]
        # The cached kernels keep their tensors' memory alive, so no other tensor can have one of these addresses.
        addresses = [tensor.data_ptr() if _is_plain(type(tensor)) else 0 for tensor in tensors]
        key = (scorer.plan, on_cpu, addresses)
        cached_key, kernels = self._cache
        if key != cached_key:
            if 0 in addresses or any(tensor.device != features.device for tensor in tensors):
                return None  # Some are sharded, offloaded or empty.
            kernels = self._build(scorer, tensors, on_cpu, key)
        if kernels is None or beam > kernels.widest_beam:
            return None
        return kernels

    def _build(self, scorer: Scorer, tensors: list[Tensor], on_cpu: bool, key: object) -> DigitKernels | None:
        if all(tensor.is_contiguous() and tensor.dtype in _IN_PLACE_DTYPES for tensor in tensors):
            kernels = _on_cpu(scorer) if on_cpu else on_gpu(scorer)
            self._cache = (key, kernels)
            return kernels
        # A CPU converts other weights again on each call, so that no copy outlives an edit.
        self._cache = (None, None)
        return _on_cpu(scorer) if on_cpu else None


@functools.cache
def _is_plain(tensor_type: type) -> bool:
    """Whether this is an ordinary tensor or parameter, and not a subclass with its own storage, such as DTensor."""
    return tensor_type is Tensor or issubclass(tensor_type, nn.Parameter)


def _stored_weights(scorer: Scorer) -> list[Tensor | None] | None:
    """Return the weights in the kernels' order, with None for those that this kind of head lacks.

    The result is None if a weight is not stored whole: if it was pruned, or is computed from others.
    """
    plan = scorer.plan
    num_digits = sum(plan.radices)
    expected: dict[str, tuple[int, ...]] = {"weight": (num_digits, plan.width), "bias": (num_digits,)}
    if plan.projected:
        expected["projection"] = (plan.width, plan.hidden_size)
    if plan.options.kind == "chained":
        expected["offset"] = (plan.width,)
        expected["moves"] = (num_digits - plan.radices[0], 2 * plan.width)

    weights: list[Tensor | None] = [scorer._parameters.get(name) for name in _WEIGHT_NAMES]
    found = {name: weight.shape for name, weight in zip(_WEIGHT_NAMES, weights, strict=True) if weight is not None}
    return weights if found == expected else None


def _rotary_gain(scorer: Scorer) -> float:
    """The kernels take a gain of 0 to mean that the head is not rotary."""
    return GAIN if scorer.plan.rotary else 0.0


def on_gpu(scorer: Scorer) -> DigitKernels | None:
    """Return the Triton kernel, which serves chains of several levels with positional placement."""
    gpu = gpu_kernels()
    plan = scorer.plan
    if plan.options.kind != "chained" or plan.options.placement != "positional" or len(plan.radices) == 1:
        return None
    weights = _stored_weights(scorer)
    largest_radix = max(plan.radices)
    if weights is None or largest_radix * plan.width > gpu.LARGEST_LEVEL:
        return None

    _, _, weight, bias, moves = cast(list[Tensor], weights)
    layout = cast(GridLayout, scorer.layout)
    axes = tuple((radix, *axis) for radix, axis in zip(layout.radices, layout.axes, strict=True))
    axes_on_device = constant(axes, like=moves.new_empty(0, dtype=torch.long))
    kernels: DigitKernels = gpu.Chain([weight, bias, moves], axes_on_device, largest_radix, _rotary_gain(scorer))
    return kernels


def _on_cpu(scorer: Scorer) -> DigitKernels | None:
    from ...kernels.cpu import digits  # Numba takes a while to import.

    weights = _stored_weights(scorer)
    if weights is None:
        return None
    layout = scorer.layout
    levels = []
    tables = []
    for level, (radix, count) in enumerate(zip(layout.radices, layout.counts, strict=True)):
        if isinstance(layout, GridLayout):
            axis = layout.axes[level]
            levels.append((radix, count, axis.num_parents, axis.num_prefixes, layout.gray))
        else:
            levels.append((radix, count, 0, 0, False))
            tables.append(cast(TableLayout, layout).table(level))
    return cast(DigitKernels, digits.DigitKernels(weights, levels, tables, _rotary_gain(scorer)))
