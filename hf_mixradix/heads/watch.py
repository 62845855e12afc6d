"""Noticing that a module's weights have changed, in a few microseconds and without reading them."""

import itertools
import sys
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

TOLERANCE = 0.02
"""Weights that differ by less than this share count as the same, so that rounding them to bf16 is no change."""

LARGEST = 1e4
"""A retired label's bias would otherwise swamp the digest."""

Sketch = list[NDArray[Any]]
_watches = itertools.count(1)


def _tripping(attribute: Any) -> property:
    def tripped(parameter: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # The compiler reads attributes, and relies on types.
            parameter.__class__ = nn.Parameter
        return parameter

    return property(
        lambda self: attribute.__get__(tripped(self)), lambda self, new: attribute.__set__(tripped(self), new)
    )


class _Untouched(nn.Parameter):
    """A parameter that becomes a plain one again as soon as its `data` or its `grad` is used.

    A tensor's version counts its edits, except for those made through `data` and by fused optimizers.
    """

    since = 0
    data = _tripping(Tensor.data)
    grad = _tripping(Tensor.grad)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)

    def detach(self) -> Tensor:
        # `nn.Parameter(tensor)` refuses a subclass whose detached form has another type.
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            return nn.Parameter(self.data)
        return super().detach()


_PLAIN = (_Untouched, Tensor, nn.Parameter)


def _watched(tensor: Any) -> bool:
    """Start to watch a plain parameter. Any other is sharded or wrapped, so that its edits cannot be seen."""
    if type(tensor) is nn.Parameter:
        tensor.__class__, vars(tensor)["since"] = _Untouched, next(_watches)
    return type(tensor) is _Untouched


class Watch:
    """Tells whether some modules' own tensors may have been written, and sketches what they hold."""

    def __init__(self, *modules: nn.Module) -> None:
        homes = [(module, home) for module in modules for home in (module._parameters, module._buffers) if home]
        self._homes: list[dict[str, Any]] = [home for _, home in homes]
        self._folds = [getattr(module, "sketched_together", 1) for module, _ in homes]
        self._names = [set(home) for home in self._homes]

    def _tensors(self) -> list[Any]:
        return [tensor for home in self._homes for tensor in home.values()]

    def stamps(self) -> list[tuple[int, int, int]]:
        """Return a value that is the same as on the last call only if nothing was written since.

        A tensor's stamp is its address, its version, and since when it has been untouched.
        """
        return [
            (tensor.data_ptr(), tensor.is_inference() or tensor._version, getattr(tensor, "since", 0))
            if type(tensor) is _Untouched or type(tensor) is Tensor or _watched(tensor)
            else (0, 0, next(_watches))
            for home in self._homes
            for tensor in home.values()
        ]

    def is_on_cpu(self) -> bool:
        return all(tensor.is_cpu for tensor in self._tensors())

    def sees_all(self) -> bool:
        """Whether every weight is still a stored tensor, and not computed from others as by pruning or weight norm."""
        return all(home.keys() >= names for home, names in zip(self._homes, self._names, strict=True))

    @torch.no_grad()
    def sketch(self) -> Sketch | None:
        """Return each tensor's rows times two random columns; None if some are computed, sharded or offloaded."""
        if not self.sees_all() or any(type(each) not in _PLAIN or each.is_meta for each in self._tensors()):
            return None
        homes = zip(self._homes, self._folds, strict=True)
        return [_sketched(tensor.reshape(len(tensor), -1), fold) for home, fold in homes for tensor in home.values()]


def _sketched(matrix: Tensor, fold: int) -> NDArray[Any]:
    """Return `[rows / fold, 2]` numbers. Rows that share a pair have different weights in it, so their order counts."""
    columns = torch.randn(matrix.shape[1], 2, generator=torch.Generator().manual_seed(0)).to(matrix.device)
    mix, pieces = torch.linspace(1, 2, fold, device=matrix.device)[:, None], []
    with torch.autocast(matrix.device.type, enabled=False):
        for part in matrix.split(16_384):
            products = F.pad((part.float() @ columns).clamp(-LARGEST, LARGEST), (0, 0, 0, -len(part) % fold))
            pieces.append((products.view(-1, fold, 2) * mix).sum(1))
    return torch.cat(pieces).numpy(force=True)


def alike(new: Sketch | None, old: Sketch | None, tolerance: float = TOLERANCE) -> bool:
    """Whether no row or bias differs between two sketches by more than a share of its own size, or of a typical one."""
    return bool(new and old) and all(
        a.shape == b.shape and np.allclose(a, b, tolerance, tolerance and tolerance * np.median(abs(b)))
        for a, b in zip(new or (), old or (), strict=True)
    )


def digest(sketch: Sketch | None) -> int:
    """Return 48 bits, of which rounding the weights flips next to none, and other weights half; 0 for None."""
    if sketch is None:
        return 0
    values = np.nan_to_num(np.concatenate(sketch)).ravel()
    signs = np.random.RandomState(0).choice([-1.0, 1.0], len(values))
    return sum(int(part.sum() > 0) << bit for bit, part in enumerate(np.array_split(values * signs, 48)))
