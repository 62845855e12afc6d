"""An n-gram table for prediction only, compressed by residual product quantisation."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ...heads.digit_sizes import checked_digit_sizes
from ...heads.tree.digit_table import DigitRows, allocate_stages
from ...kernels.reference import weighted_sums
from .table import NgramTable, Occurrences, hash_table_order

MAX_STORED_IDF = 255
"""The IDF is stored in one byte."""


class CompressedNgrams(NgramTable):
    """An `NgramTable` whose rows are quantised, and whose vocabulary is smaller too.

    The hash table has one bucket for each n-gram, and `keys` keep only their low 32 bits. `idf` is rescaled to whole
    numbers, which is harmless because only the ratios within a text matter.

    Args:
        sizes: `DigitRows.sizes`.
    """

    def __init__(self, num_characters: int, num_ngrams: int, width: int, sizes: Sequence[int]) -> None:
        super().__init__(num_characters, num_ngrams, width=0)
        del self.weight
        self.keys = self.keys.int()
        self.starts = self.starts[: num_ngrams + 1].clone()
        self.idf = self.idf.byte()
        self.rows = DigitRows(num_ngrams, width, checked_digit_sizes(sizes, num_ngrams))
        self.digit_sizes = self.rows.sizes

    def __getattr__(self, name: str) -> Any:
        """Expose the quantised rows as `weight`, so that an optimizer finds that there is nothing to train."""
        if name == "weight" and "rows" in self._modules:
            return self.rows.weight
        return super().__getattr__(name)

    @classmethod
    def of(cls, table: NgramTable, bits: float) -> Self:
        """Compress a table to `bits` a weight on average. Common n-grams and rows of large norm get more."""
        weight = table.weight.detach()
        kept, bucket_starts = hash_table_order(table.keys, buckets_per_key=1)
        idf = table.idf[kept].float()
        norms = weight.float().norm(dim=1)[kept]

        # An n-gram is in exp(-idf) of the texts, but the more it is in, the less it says about each.
        log_importance = 2 * idf.log() - idf / 2 + norms.log()
        stages = allocate_stages(log_importance, bits)
        rows = DigitRows.fitted(lambda indices: weight[kept[indices]], stages, weight)

        compressed = cls(len(table.codes), len(kept), weight.shape[1], rows.sizes)
        compressed.train(table.training)
        compressed.codes = table.codes
        compressed.keys = table.keys[kept].int()
        compressed.starts = bucket_starts.int()
        compressed.idf = (MAX_STORED_IDF * idf / idf.max()).round().byte()
        compressed.rows = rows
        return compressed

    def _weighted_sum(self, rows: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(self.rows.steps.dtype)
        if torch.compiler.is_compiling():
            embeddings = self.rows.read(rows.clamp_min(0))
            return torch.bmm(weights.unsqueeze(1), embeddings).squeeze(1)
        found = Occurrences.of(rows, weights, len(self.keys))
        return weighted_sums(self.rows.read(found.rows), found.places, found.weights, found.examples, len(rows))

    def _weight_tensors(self) -> list[Tensor] | None:
        rows: Any = self._modules["rows"]  # These dicts avoid `nn.Module.__getattr__`, which is slow.
        steps = rows._parameters["steps"]
        if steps.dtype != torch.float32:
            return None
        return [*rows._buffers.values(), steps]

    def _weight_views(self) -> list[object]:
        from ...kernels.cpu.compiling import view  # Numba takes a while to import.

        return [self.rows.width, self.rows.table_arrays(), view(self.rows.scale)]


def new_table(num_characters: int, num_ngrams: int, width: int, digit_sizes: Sequence[int] | None) -> NgramTable:
    """Return an uninitialised table, which is a compressed one if `digit_sizes` is given."""
    if digit_sizes is None:
        return NgramTable(num_characters, num_ngrams, width)
    return CompressedNgrams(num_characters, num_ngrams, width, digit_sizes)
