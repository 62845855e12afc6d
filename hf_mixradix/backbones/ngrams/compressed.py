"""A table of n-grams for prediction only, whose rows are digits and whose vocabulary is held in fewer bits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...codes.clustering import rank_among_equals
from ...heads.digit_sizes import checked_digit_sizes
from ...heads.tree.digit_table import DigitRows, dealt_passes
from ...kernels.ngrams import BUCKET_SIZE
from .table import NgramTable


class CompressedNgrams(NgramTable):
    """Its `keys` keep their low 32 bits, and its `idf` are whole numbers, since only their ratios matter.

    Args:
        sizes: Those of `DigitRows`.
    """

    def __init__(self, characters: int, rows: int, width: int, sizes: Sequence[int]) -> None:
        super().__init__(characters, rows, 0)
        del self.weight
        self.keys, self.starts, self.idf = self.keys.int(), self.starts[: rows + 1].clone(), self.idf.byte()
        self.rows = DigitRows(rows, width, checked_digit_sizes(sizes, rows))
        self.digit_sizes = self.rows.sizes

    def __getattr__(self, name: str) -> Any:
        """Give the digits as `weight`, so that an optimizer finds that there is nothing to train."""
        return self.rows.weight if name == "weight" and "rows" in self._modules else super().__getattr__(name)

    @classmethod
    def of(cls, table: NgramTable, bits: float) -> "CompressedNgrams":
        """Return a table with `bits` a weight on average: more for common n-grams, and for long rows."""
        weight, ids = table.weight.detach(), torch.arange(len(table.keys), device=table.keys.device)
        while not (fits := rank_among_equals(table.keys[ids] % len(ids)) < BUCKET_SIZE).all():  # One in a million.
            ids = ids[fits]
        homes, order = (table.keys[ids] % len(ids)).sort(stable=True)
        ids = ids[order]
        idf = table.idf[ids].float()
        # An n-gram is in exp(-idf) of the texts, but says less about each the more it is in.
        importance = 2 * idf.log() - idf / 2 + weight.float().norm(dim=1)[ids].log()
        rows = DigitRows.fitted(lambda some: weight[ids[some]], dealt_passes(importance, bits), weight)
        new = cls(len(table.codes), len(ids), weight.shape[1], rows.sizes).train(table.training)
        new.codes, new.keys, new.rows = table.codes, table.keys[ids].int(), rows
        new.starts = F.pad(homes.bincount(minlength=len(ids)).cumsum(0), (1, 0)).int()
        new.idf = (255 * idf / idf.max()).round().byte()
        return new

    def _sums(self, rows: Tensor, weights: Tensor) -> Tensor:
        vectors = self.rows.read(rows.clamp_min(0))
        return torch.bmm(weights.to(vectors.dtype).unsqueeze(1), vectors).squeeze(1)

    def _stored(self) -> list[Any] | None:
        rows: Any = self._modules["rows"]
        steps = rows._parameters["steps"]
        return [*rows._buffers.values(), steps] if steps.dtype == torch.float32 else None

    def _viewed(self) -> list[Any]:
        from ...kernels.cpu.compiling import view  # Numba takes a while to import.

        return [self.rows.width, self.rows.viewed(), view(self.rows.scale)]


def new_table(characters: int, rows: int, width: int, digits: Sequence[int] | None) -> NgramTable:
    return NgramTable(characters, rows, width) if digits is None else CompressedNgrams(characters, rows, width, digits)
