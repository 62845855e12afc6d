"""Converting ids to mixed-radix digits and back."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import overload

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .planner import MAX_AXES, MAX_CODES, whole_number


def checked_integers(name: str, values: Tensor | ArrayLike) -> Tensor:
    """Return `values` as an int64 tensor; floats and booleans are refused, never rounded."""
    tensor = torch.as_tensor(values)
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    if not is_integer and tensor.numel():  # An empty list becomes a float tensor.
        raise ValueError(f"{name} has dtype {tensor.dtype}, but must hold integers")
    return tensor.long()


@dataclass(frozen=True, init=False)
class MixedRadix:
    """Writes an id as `i_1 + i_2*n_1 + i_3*n_1*n_2 + ...`: the first axis is the least significant."""

    radices: tuple[int, ...]

    def __init__(self, radices: Iterable[int]) -> None:
        if not isinstance(radices, Iterable):
            raise ValueError(f"radices is {radices!r}, but must be a list of whole numbers")
        leading = itertools.islice(radices, MAX_AXES + 1)  # Any more are too many, and the iterable may be endless.
        checked = tuple(whole_number("a radix", radix, 2) for radix in leading)
        if not checked or math.prod(checked) > MAX_CODES:
            raise ValueError(f"radices is {checked}, but needs at least one axis and a product of at most 2^62")
        object.__setattr__(self, "radices", checked)

    @property
    def size(self) -> int:
        """The number of codes."""
        return math.prod(self.radices)

    @property
    def num_outputs(self) -> int:
        """The number of logits that a head with one softmax for each axis needs."""
        return sum(self.radices)

    @property
    def strides(self) -> tuple[int, ...]:
        """The place value of each axis."""
        return tuple(itertools.accumulate(self.radices[:-1], operator.mul, initial=1))

    @overload
    def to_digits(self, ids: int) -> tuple[int, ...]: ...
    @overload
    def to_digits(self, ids: Tensor) -> Tensor: ...
    def to_digits(self, ids: int | Tensor) -> tuple[int, ...] | Tensor:
        """Return a tuple of digits for an int, or `[..., axes]` digits for `[...]` ids."""
        if isinstance(ids, int):
            whole_number("the id", ids, 0, self.size - 1)
            digits = self.to_digits(torch.tensor(ids))
            return tuple(digits.tolist())
        ids = checked_integers("ids", ids)
        outside = (ids < 0) | (ids >= self.size)
        if outside.any():
            raise ValueError(f"ids holds {int(ids[outside][0])}, but radices {self.radices} code 0 to {self.size - 1}")
        strides = ids.new_tensor(self.strides)
        radices = ids.new_tensor(self.radices)
        return ids.unsqueeze(-1) // strides % radices

    @overload
    def from_digits(self, digits: Sequence[int]) -> int: ...
    @overload
    def from_digits(self, digits: Tensor) -> Tensor: ...
    def from_digits(self, digits: Sequence[int] | Tensor) -> int | Tensor:
        """Return an int for a sequence of digits, or `[...]` ids for `[..., axes]` digits."""
        tensor = checked_integers("digits", digits)
        if tensor.shape[-1:] != (len(self.radices),):
            raise ValueError(
                f"digits has shape {tuple(tensor.shape)}, but its last dimension must be the {len(self.radices)} axes"
            )
        outside = (tensor < 0) | (tensor >= tensor.new_tensor(self.radices))
        if outside.any():
            axis = int(outside.nonzero()[0, -1])
            raise ValueError(
                f"digits holds {int(tensor[outside][0])} on axis {axis}, whose digits are 0 to {self.radices[axis] - 1}"
            )
        ids = (tensor * tensor.new_tensor(self.strides)).sum(-1)
        if ids.ndim == 0 and not isinstance(digits, Tensor):
            return int(ids)
        return ids
