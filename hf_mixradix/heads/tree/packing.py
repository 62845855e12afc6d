"""A copy of a tree's weights, laid out for searching on a CPU. It is made on first use, and never saved."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import TableLayout
from ..limits import BLOCK
from .screening import Screen
from .table import Level


def in_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return an empty tensor in NumPy's memory, whose huge pages on Linux make scattered reads cheaper."""
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


class PackedLinear:
    """A linear layer in oneDNN's own layout, which spares each call the rearranging that dominates at small batches."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight.detach().contiguous(), None if bias is None else bias.detach().contiguous()
        if weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 64)

    def __call__(self, features: Tensor) -> Tensor:
        if not self.weight.is_mkldnn:
            return F.linear(features, self.weight, self.bias)
        return torch.ops.mkldnn._linear_pointwise.default(features, self.weight, self.bias, "none", [], "")


class PackedLevel:
    """A copy of a level in which each prefix's children lie together, transposed, with their biases.

    One `embedding_bag` then scores whole groups while reading memory in order: twice as fast on a CPU as
    scoring rows where they lie.
    """

    def __init__(self, level: Level, children: Tensor) -> None:
        """`children` is `[prefixes above, radix]`."""
        (parents, radix), width = children.shape, level.weight.shape[1]
        packed = in_huge_pages((parents + 1, width + 1, radix), level.bias.dtype)
        packed[0, :width], packed[0, width] = 0, -torch.inf  # for the prefix -1
        step = max(1, BLOCK // 16 // (radix * width))
        for part, rows in zip(packed[1:].split(step), children.split(step), strict=True):
            part[:, :width] = level.read(rows.clamp_min(0)).transpose(1, 2)
            part[:, width] = level.bias[rows].masked_fill(rows < 0, -torch.inf)
        self.table = packed.view(-1, radix)
        self.depth = width + 1
        self.offsets = torch.arange(self.depth, 2 * self.depth, dtype=torch.int32)

    def __call__(self, features: Tensor, prefixes: Tensor) -> Tensor:
        """Return the fp32 `[n, beam * radix]` logits of the children of `[n, beam]` prefixes."""
        n, beam = prefixes.shape
        indices = torch.add(self.offsets, prefixes.int().view(-1, 1), alpha=self.depth).view(-1)
        starts = torch.arange(0, n * beam * self.depth, self.depth, dtype=torch.int32)
        weights = torch.constant_pad_nd(features, (0, 1), 1.0).unsqueeze(1).expand(n, beam, -1).reshape(-1)
        logits = torch.embedding_bag(self.table, indices, starts, per_sample_weights=weights)[0]
        return logits.view(n, beam * self.table.shape[1]).float()


class PackedTree:
    """Each of a tree's products, packed. A level of a very uneven taxonomy is None: its copy would be mostly gaps."""

    def __init__(self, levels: Sequence[Level], layout: TableLayout, projection: Tensor | None, sampled: slice) -> None:
        self.projection = None if projection is None else PackedLinear(projection, None)
        first, last = levels[0], levels[-1]
        weights, biases = (first.read(None), last.read(sampled)), (first.bias, last.bias[sampled])
        self.dense, self.dense_sizes = PackedLinear(torch.cat(weights), torch.cat(biases)), list(map(len, biases))
        """The first level and the sampled labels, as one product."""
        self.sample_parents = layout.parents(sampled)
        self.screen: Screen | None = None
        self.levels: list[PackedLevel | None] = [None]
        for depth, level in enumerate(levels[1:], 1):
            (rows, width), children = level.weight.shape, layout.table(depth)[:-1]
            fits = children.numel() <= 2 * rows and len(children) * width < 2**30
            self.levels.append(PackedLevel(level, children) if fits else None)
        self._sources = [layout.codes, *(t for level in levels for t in (level.weight, level.bias))]
        self._sources += [] if projection is None else [projection]
        self._probed = levels[0].bias[:64], levels[-1].bias[:64]
        self._stamp, self._probe = self._stamps(), torch.cat(self._probed)

    def _stamps(self) -> list[Any]:
        return [(source.data_ptr(), source.is_inference() or source._version) for source in self._sources]

    def is_current(self, rows: Tensor) -> bool:
        """Whether the tree, whose label rows are now `rows`, still has the weights that were copied."""
        # Fused optimizers and writes to `.data` leave versions as they are, but they move the probed biases too.
        same = any(rows is source for source in self._sources) and self._stamp == self._stamps()
        return same and torch.equal(self._probe, torch.cat(self._probed))
