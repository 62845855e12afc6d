"""An n-gram table for an exported graph, which can add rows up only by gathering copies of them."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.ngrams.table import INIT_STD, NgramTable
from ..kernels.ngrams import weighted_rows

# Chosen by hand.
PIECE = 32
"""A text's n-grams are added up in pieces of this many."""


class PackedNgrams(nn.Module):
    """Gives a table's features, but gathers no rows for the pieces of a text that are all padding."""

    def __init__(self, table: NgramTable) -> None:
        super().__init__()
        self.table = table

    def forward(self, ids: Tensor, dropout: float) -> Tensor:
        rows, weights = weighted_rows(ids, self.table.vocabulary)
        rows = _pieces(rows, -1)
        weights = _pieces(weights / INIT_STD, 0)
        is_first = torch.arange(rows.shape[1], device=ids.device) == 0  # It is kept so that no tensor is empty.
        texts, pieces = ((rows.amax(2) >= 0) | is_first).nonzero().unbind(1)
        torch._check(texts.shape[0] > 0)
        sums = self.table._weighted_sum(rows[texts, pieces], weights[texts, pieces])  # [kept pieces, width]
        features = sums.new_zeros(ids.shape[0], sums.shape[1], dtype=torch.float32)
        return features.scatter_add(0, texts[:, None].expand_as(sums), sums.float()).to(sums.dtype)


def _pieces(values: Tensor, padding: int) -> Tensor:
    """Split `[n, m]` values into `[n, pieces, PIECE]`: two pieces or more, since the exporter treats one apart."""
    return F.pad(values, (0, 2 * PIECE), value=padding).unfold(1, PIECE, PIECE)


def with_packed_ngrams(model: nn.Module) -> nn.Module:
    """Return a copy that shares the model's weights, and has `PackedNgrams` in place of each n-gram table."""
    # `deepcopy` takes what its memo has for an object, in place of a copy.
    memo: dict[int, object] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    tables = [module for module in model.modules() if isinstance(module, NgramTable)]
    if not tables:
        return model
    return copy.deepcopy(model, memo | {id(table): PackedNgrams(table) for table in tables})
