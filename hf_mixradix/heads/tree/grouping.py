"""A tree's tables, rearranged for an exported graph, which can score rows only by gathering copies of them."""

import copy
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.reference import NO_LABEL
from .policy import Method
from .table import GATHER_CHUNKS, Table
from .tree import Tree

Model = TypeVar("Model", bound=nn.Module)


class GroupedTable(Table):
    """A table for prediction only. Its `weight` is `[groups, radix, width]`, so that siblings are copied in one run.

    Args:
        children: `[groups, radix]`: the rows below each prefix of the level above, padded with -1.
    """

    grouped_bias: Tensor
    """`[groups, radix]`."""
    groups: Tensor
    digits: Tensor
    """Both are `[rows]`: where each row lies in `weight`."""

    def __init__(self, table: Table, children: Tensor) -> None:
        nn.Module.__init__(self)
        ids = children.long().clamp_min(0)
        self.register_buffer("weight", table.read(ids).detach())
        self.register_buffer("bias", table.bias.detach())
        self.register_buffer("grouped_bias", self.bias[ids])

        is_row = children >= 0
        groups, digits = is_row.nonzero().T
        num_rows = len(self.bias)
        self.register_buffer("groups", groups.new_zeros(num_rows).index_copy_(0, ids[is_row], groups))
        self.register_buffer("digits", digits.new_zeros(num_rows).index_copy_(0, ids[is_row], digits))

    def read(self, ids: slice | Tensor | None) -> Tensor:
        if ids is None:
            ids = slice(None)
        return self.weight[self.groups[ids], self.digits[ids]]

    def score(self, queries: Tensor, ids: Tensor) -> Tensor:
        """As `Table.score`, for `[n, beam * radix]` ids that are whole groups, as a beam's candidates are."""
        n, width = queries.shape
        radix = self.weight.shape[1]
        one_member = ids.unflatten(1, (-1, radix)).amax(2).long().clamp_min(0)
        groups = self.groups[one_member]  # [n, beam]
        products = []
        for chunk in groups.chunk(GATHER_CHUNKS, dim=1):
            rows = self.weight.index_select(0, chunk.flatten()).view(n, -1, width)
            products.append(torch.bmm(queries.unsqueeze(1), rows.mT))
        logits = torch.cat(products, dim=2).squeeze(1) + F.embedding(groups, self.grouped_bias).flatten(1)
        return logits.float().masked_fill(ids < 0, NO_LABEL)


def with_grouped_tables(model: Model, k: int) -> Model:
    """Return a copy of a model in which the tables that a beam search for `k` labels gathers from are grouped.

    It shares all other weights with the model.
    """
    # `deepcopy` takes what its memo has for an object, in place of a copy.
    memo: dict[int, object] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    trees = [module for module in model.modules() if isinstance(module, Tree)]
    for tree in trees:
        if tree.method(k, exporting=True) is not Method.BEAM or tree.plan.options.quantized:
            continue
        # The first level is scored whole.
        for level, table in enumerate(tree.tables[1:], start=1):
            if tree.placement.is_even(level):
                memo[id(table)] = GroupedTable(table, tree.placement.table(level)[:-1])
    return copy.deepcopy(model, memo)
