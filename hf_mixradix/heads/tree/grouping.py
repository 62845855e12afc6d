"""A tree's tables, rearranged for an exported graph, which can only score rows by copying them."""

import copy
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.reference import NO_LABEL
from .policy import Method
from .table import Table
from .tree import Tree

PIECES = 16
Model = TypeVar("Model", bound=nn.Module)


class GroupedTable(Table):
    """A table for prediction only, in which each prefix's children lie together and are copied in one run."""

    grouped_bias: Tensor
    groups: Tensor
    digits: Tensor

    def __init__(self, level: Table, children: Tensor) -> None:
        """`children` is `[prefixes above, radix]`."""
        nn.Module.__init__(self)
        real, rows = children >= 0, children.long().clamp_min(0)
        self.register_buffer("weight", level.read(rows).detach())
        self.register_buffer("bias", level.bias.detach())
        self.register_buffer("grouped_bias", self.bias[rows])
        for name, places in zip(("groups", "digits"), real.nonzero().T, strict=True):
            self.register_buffer(name, places.new_zeros(len(self.bias)).index_copy_(0, rows[real], places))

    def read(self, rows: slice | Tensor | None) -> Tensor:
        rows = slice(None) if rows is None else rows
        return self.weight[self.groups[rows], self.digits[rows]]

    def score(self, queries: Tensor, rows: Tensor) -> Tensor:
        """`rows` must be whole groups, as a beam's candidates are."""
        groups = self.groups[rows.unflatten(1, (-1, self.weight.shape[1])).amax(2).long().clamp_min(0)]
        # In pieces, so that the copied rows are still in the cache when they are multiplied.
        copies = (self.weight.index_select(0, piece.flatten()) for piece in groups.chunk(PIECES, dim=1))
        n, width = queries.shape
        products = torch.cat([torch.bmm(queries.unsqueeze(1), part.view(n, -1, width).mT) for part in copies], dim=2)
        logits = products.squeeze(1) + F.embedding(groups, self.grouped_bias).flatten(1)
        return logits.float().masked_fill(rows < 0, NO_LABEL)


def with_grouped_tables(model: Model, k: int) -> Model:
    """Return a copy that shares the model's weights, but for the tables that a search for `k` labels reads in part."""
    shared: dict[int, object] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    for tree in (module for module in model.modules() if isinstance(module, Tree)):
        method = tree.method(k, exporting=True)
        for level, table in enumerate(tree.tables):
            if level and method is Method.BEAM and tree.placement.is_even(level) and not tree.plan.options.quantized:
                shared[id(table)] = GroupedTable(table, tree.placement.table(level)[:-1])
    return copy.deepcopy(model, shared)
