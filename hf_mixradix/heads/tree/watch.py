"""Noticing that a module's weights have changed, in a few microseconds and without reading them."""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

TOLERANCE = 0.02
"""Weights that differ by less than this share count as the same, so that rounding them to bf16 is no change."""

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


def _stamp(tensor: Any) -> tuple[int, int, int]:
    if type(tensor) is nn.Parameter:
        tensor.__class__, vars(tensor)["since"] = _Untouched, next(_watches)
    elif type(tensor) not in (_Untouched, Tensor):  # Sharded or wrapped, so that its edits cannot be seen.
        return next(_watches), 0, 0
    return getattr(tensor, "since", 0), tensor.data_ptr(), tensor.is_inference() or tensor._version


class Watch:
    """Tells whether a module's weights may have been written, and whether they really differ from earlier ones."""

    def __init__(self, *modules: nn.Module) -> None:
        """Watch the modules' own tensors, and not their children's."""
        self._homes: list[dict[str, Any]] = [
            home for module in modules for home in (module._parameters, module._buffers) if home
        ]
        self._sketches: list[NDArray[Any]] | None = None

    def stamps(self) -> list[tuple[int, int, int]]:
        """Return a value that is the same as on the last call only if nothing was written since."""
        return [_stamp(tensor) for home in self._homes for tensor in home.values()]

    def remember(self) -> None:
        """Keep a sketch of the weights for `differ`."""
        self._sketches = self._sketch()

    def differ(self) -> bool:
        """Return whether any row or bias is not what `remember` saw. This reads all the weights."""
        sketches = self._sketch()
        if sketches is None or self._sketches is None:
            return True
        return not all(
            new.shape == old.shape and np.allclose(new, old, TOLERANCE, TOLERANCE * np.median(abs(old)))
            for new, old in zip(sketches, self._sketches, strict=True)
        )

    @torch.no_grad()
    def _sketch(self) -> list[NDArray[Any]] | None:
        """Return each vector, and each matrix times two random columns; None if some are sharded or offloaded."""
        sketches = []
        for tensor in (tensor for home in self._homes for tensor in home.values()):
            if type(tensor) not in (nn.Parameter, _Untouched, Tensor) or tensor.is_meta:
                return None
            matrix = tensor.reshape(len(tensor), -1)
            columns = torch.randn(matrix.shape[1], 2, generator=torch.Generator().manual_seed(0)).to(matrix.device)
            with torch.autocast(matrix.device.type, enabled=False):
                sketches.append(torch.cat([part.float() @ columns for part in matrix.split(16_384)]).numpy(force=True))
        return sketches
