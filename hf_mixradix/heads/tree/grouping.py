"""A tree's levels, rearranged for an exported graph, which can only score rows by copying them."""

import copy
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..digits.walk import NO_LABEL
from ..layout import TableLayout
from .table import Level
from .tree import Tree

PIECES = 16
Model = TypeVar("Model", bound=nn.Module)


class GroupedLevel(Level):
    """A level for prediction only, in which each prefix's children lie together and are copied in one run."""

    grouped_bias: Tensor
    groups: Tensor
    digits: Tensor

    def __init__(self, level: Level, children: Tensor) -> None:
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

    def chosen(self, features: Tensor, rows: Tensor) -> Tensor:
        """`rows` must be whole groups, as a walk's are."""
        groups = self.groups[rows.unflatten(1, (-1, self.weight.shape[1])).amax(2).long().clamp_min(0)]
        # In pieces, so that the copied rows are still in the cache when they are multiplied.
        copies = (self.weight.index_select(0, piece.flatten()) for piece in groups.chunk(PIECES, dim=1))
        n, width = features.shape
        products = torch.cat([torch.bmm(features.unsqueeze(1), part.view(n, -1, width).mT) for part in copies], dim=2)
        logits = products.squeeze(1) + F.embedding(groups, self.grouped_bias).flatten(1)
        return logits.float().masked_fill(rows < 0, NO_LABEL)


def with_grouped_levels(model: Model, beam: int) -> Model:
    """Return a copy that shares the model's weights, but for the levels that a search with this beam reads in part."""
    shared: dict[int, object] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    for tree in model.modules():
        if isinstance(tree, Tree) and tree.searches(beam) and not tree.plan.options.quantized:
            for depth, level in enumerate(tree.levels[1:], 1):
                children = cast(TableLayout, tree.layout).table(depth)[:-1]
                if children.numel() <= 2 * len(level.weight):  # A very uneven taxonomy would be mostly gaps.
                    shared[id(level)] = GroupedLevel(level, children)
    return copy.deepcopy(model, shared)
