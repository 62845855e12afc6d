"""A table with a row for each digit. A label's own row is never stored: it is the sum of its digits' rows."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.devices import is_transformed
from .labels import constant


class SummedRows(nn.Module):
    """The weights of such a table. A subclass says which digits a label has.

    Args:
        radices: The size of each axis, in the order of `label_digits`.
    """

    def __init__(self, radices: Sequence[int], width: int) -> None:
        nn.Module.__init__(self)  # Not `Table`'s, which a `VocabularyTable` would reach through `super()`.
        self.first_rows = tuple(itertools.accumulate(radices[:-1], initial=0))
        """For each axis, where its digits start in `weight`."""
        self.weight = nn.Parameter(torch.empty(sum(radices), width))

    def label_digits(self, ids: Tensor) -> Tensor:
        """Return the int64 `[..., axes]` digits of `[...]` labels."""
        raise NotImplementedError

    def digit_rows(self, ids: Tensor) -> Tensor:
        """Return the `[..., axes]` rows of `weight` that `[...]` labels sum."""
        digits = self.label_digits(ids)
        return digits + constant(self.first_rows, digits)

    def summed(self, values: Tensor, ids: Tensor) -> Tensor:
        """Return the `[..., columns]` sums of the `[digits, columns]` values that `[...]` labels have."""
        rows = self.digit_rows(ids)
        # `embedding_bag` copies no row. But it exports as a loop, has no `vmap`, and MPS lacks it in torch 2.9.
        if torch.compiler.is_compiling() or is_transformed() or not (values.is_cpu or values.is_cuda):
            return F.embedding(rows, values).sum(-2)
        sums = F.embedding_bag(rows.flatten(0, -2) if ids.ndim else rows[None], values, mode="sum")
        return sums.view(*ids.shape, values.shape[1])
