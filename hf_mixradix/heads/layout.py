"""Layouts: which label each code names, and which prefixes have a label below them.

A *level* is an axis counted from the most significant, the order in which digits are predicted. A *prefix* is a node of
the tree that the digits form. The prefixes of a level are numbered from 0, and those of the last level are the label
ids. -1 is a prefix with no label below it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..codes.radix import MixedRadix
from .labels import constant

# Chosen by hand.
MAX_PADDING = 2
"""How many times as large as its contents padding may make a table."""
MAX_CACHED_CHILDREN = 2**16
"""Up to here a level of a grid looks its children up: one operation, where the arithmetic takes ten."""

SMALL_GROUP = 16
LARGE_GROUP = 32
"""The two sizes of group that the search kernels take."""


class Layout(nn.Module):
    """The tree of prefixes that a placement of the labels forms."""

    def __init__(self, code: MixedRadix, counts: Sequence[int]) -> None:
        super().__init__()
        self.code = code
        self.radices = code.radices[::-1]
        self.strides = code.strides[::-1]
        self.counts = tuple(counts)
        """How many prefixes each level has at most."""
        self.num_labels = self.counts[-1]
        unused_codes = code.size - self.num_labels
        self.gapless = tuple(unused_codes < stride for stride in self.strides)
        """For each level, whether every digit has a label below it, whatever the placement."""

    def below(self, level: int, prefixes: Tensor) -> Tensor:
        """Return the `[n, beam, radix]` children of `[n, beam]` prefixes from the level above."""
        raise NotImplementedError

    def child(self, level: int, prefixes: Tensor, digits: Tensor) -> Tensor:
        """Return the one child that each digit chooses under a prefix from the level above. The two broadcast."""
        raise NotImplementedError

    def digits(self, labels: Tensor) -> Tensor:
        """Return the `[..., levels]` digits of `[...]` labels, most significant first."""
        raise NotImplementedError

    def is_consistent(self) -> bool:
        """Whether the placement is intact. One that is computed, and not stored, always is."""
        return True

    def replace_if_damaged(self) -> bool:
        """Replace a damaged placement by an arbitrary one, which only a tree survives. Return whether it was."""
        return False

    def drop_codes(self) -> None:
        """Free what prediction does not need."""

    def prefixes(self, labels: Tensor) -> list[Tensor]:
        """Return, for each level, the `[n]` prefixes that `[n]` labels lie under."""
        prefixes = labels.new_zeros(len(labels))
        path = []
        for level, digits in enumerate(self.digits(labels).unbind(-1)):
            prefixes = self.child(level, prefixes, digits).long()
            path.append(prefixes)
        return path

    def labels_below(self, level: int, prefixes: Tensor) -> Tensor:
        """Return the `[n, max labels]` labels under `[n]` prefixes of a level, padded with -1."""
        descendants = prefixes[:, None]
        for lower in range(level + 1, len(self.radices)):
            descendants = self.below(lower, descendants).flatten(1)
            if descendants.shape[1] > self.counts[lower]:  # An uneven taxonomy is mostly padding, which `topk` drops.
                descendants = descendants.topk(self.counts[lower], sorted=False).values
        return descendants.long()


class TableLayout(Layout):
    """Any placement, held in integer tables that are saved with the weights."""

    def __init__(self, code: MixedRadix, counts: Sequence[int]) -> None:
        super().__init__(code, counts)
        self.register_buffer("codes", torch.empty(self.num_labels, dtype=torch.long))
        for level, radix in enumerate(self.radices):
            num_parents = counts[level - 1] if level else 1
            self.register_buffer(f"children_{level}", torch.empty(num_parents + 1, radix, dtype=torch.int32))

    def table(self, level: int) -> Tensor:
        """Return the `[parents + 1, radix]` children of each prefix above. The prefix -1 indexes the last entry."""
        return cast(Tensor, self._buffers[f"children_{level}"])

    def below(self, level: int, prefixes: Tensor) -> Tensor:
        table = self.table(level)
        if level == 0:
            return table[:1].expand(prefixes.shape[0], 1, -1)
        if self.gapless[level - 1]:
            return torch.embedding(table, prefixes)
        return table[prefixes.long()]  # Slower, but takes the prefix -1.

    def child(self, level: int, prefixes: Tensor, digits: Tensor) -> Tensor:
        return self.table(level)[prefixes, digits]

    def digits(self, labels: Tensor) -> Tensor:
        codes = self.label_codes()[labels]
        return codes.unsqueeze(-1) // constant(self.strides, labels) % constant(self.radices, labels)

    def drop_codes(self) -> None:
        del self.codes

    def label_codes(self) -> Tensor:
        """Return each label's code, `[labels]`. After `drop_codes` they come from the tables, with -1 for none."""
        stored = self._buffers.get("codes")
        if stored is not None:
            return stored
        codes = self.table(0).new_zeros(1, dtype=torch.long)
        for level, (count, radix) in enumerate(zip(self.counts, self.radices, strict=True)):
            child_codes = codes[:, None] * radix + torch.arange(radix, device=codes.device)
            # Gaps, and ids that damage has put out of range, all write to a spare last entry.
            children = self.table(level)[:-1].clamp(-1, count)
            codes = codes.new_full((count + 1,), -1).index_put_((children,), child_codes)[:-1]
        return codes

    def place(self, codes: Tensor) -> None:
        """Give each label its code from `[labels]`, in place."""
        stored = self._buffers.get("codes")
        if stored is not None:
            stored.copy_(codes)
        tables = self._tables_for(codes.to(self.table(0).device, torch.long))
        for level, table in enumerate(tables):
            self.table(level).copy_(table)

    def _tables_for(self, codes: Tensor) -> list[Tensor]:
        tables = []
        parents = torch.zeros_like(codes)
        for level, (stride, radix) in enumerate(zip(self.strides, self.radices, strict=True)):
            prefix_codes = codes // stride
            if level == len(self.radices) - 1:
                prefixes = torch.arange(len(codes), device=codes.device)
            elif level == 0:
                prefixes = prefix_codes
            else:
                _, prefixes = prefix_codes.unique(return_inverse=True)
            table = torch.full_like(self.table(level), -1)
            table[parents, prefix_codes % radix] = prefixes.int()
            tables.append(table)
            parents = prefixes
        return tables

    def is_even(self, level: int) -> bool:
        """Whether a copy of a level's rows, with every group of siblings padded to the radix, is mostly not padding."""
        return self.table(level)[:-1].numel() <= MAX_PADDING * self.counts[level]

    def even_groups(self) -> Tensor:
        """Return the labels as `[groups, 16 or 32]`, padded with -1: the last level's siblings, split if more."""
        size = SMALL_GROUP if self.radices[-1] <= SMALL_GROUP else LARGE_GROUP
        table = self.table(len(self.radices) - 1)
        siblings = table.numpy(force=True)
        groups = np.pad(siblings, ((0, 0), (0, -siblings.shape[1] % size)), constant_values=-1).reshape(-1, size)
        groups = groups[groups.max(1) >= 0]
        if groups.size > MAX_PADDING * self.num_labels:  # Tiny groups join their neighbours.
            labels = groups[groups >= 0]
            groups = np.pad(labels, (0, -self.num_labels % size), constant_values=-1).reshape(-1, size)
        return torch.from_numpy(groups).to(table.device)

    def is_consistent(self) -> bool:
        """Whether the tables describe one placement of all labels, as they do unless a file was damaged."""
        if self.table(0).is_meta:
            return True
        codes = self.label_codes()
        if codes.min() < 0 or codes.max() >= self.code.size:
            return False
        used_counts = [len((codes // stride).unique()) for stride in self.strides]
        if used_counts[-1] != self.num_labels:
            return False
        if any(used > count for used, count in zip(used_counts, self.counts, strict=True)):
            return False
        return all(torch.equal(table, self.table(level)) for level, table in enumerate(self._tables_for(codes)))

    def replace_if_damaged(self) -> bool:
        if self.is_consistent():
            return False
        # Each level's prefixes are assigned round-robin to those above, so that no level has more than its count.
        codes = torch.arange(self.counts[0])
        for count, radix in zip(self.counts[1:], self.radices[1:], strict=True):
            num_parents = len(codes)
            prefixes = torch.arange(min(count, num_parents * radix))
            codes = codes[prefixes % num_parents] * radix + prefixes // num_parents
        self.place(codes[: self.num_labels])
        return True


class _Axis(NamedTuple):
    """One level of a grid, within its component. The Triton kernel reads the fields in this order."""

    num_parents: int
    """The component's prefixes on the level above."""
    num_prefixes: int
    """The component's prefixes on this level."""
    stride: int
    """The place value of a digit, in the component's value."""
    component_size: int
    component_stride: int
    """The place value of the component, in a label id."""


def _grid_axes(shape: Sequence[int], runs: Sequence[Sequence[int]]) -> tuple[_Axis, ...]:
    axes = []
    for component, (size, radices) in enumerate(zip(shape, runs, strict=True)):
        component_stride = math.prod(shape[component + 1 :])
        num_parents = 1
        for level in range(len(radices)):
            stride = math.prod(radices[level + 1 :])
            num_prefixes = (size + stride - 1) // stride
            axes.append(_Axis(num_parents, num_prefixes, stride, size, component_stride))
            num_parents = num_prefixes
    return tuple(axes)


class GridLayout(Layout):
    """Labels kept in order, with no table. Each component of a grid has its own run of consecutive levels.

    Args:
        shape: The components' sizes. The first is the most significant, as in a row-major array.
        runs: For each component, its radices from the most significant down.
        gray: Use a reflected Gray code: count backwards under every odd prefix, so that neighbours differ in one digit.
    """

    def __init__(self, shape: Sequence[int], runs: Sequence[Sequence[int]], counts: Sequence[int], gray: bool) -> None:
        radices = list(itertools.chain(*runs))
        super().__init__(MixedRadix(radices[::-1]), counts)
        self.shape = tuple(shape)
        self.gray = gray
        self.axes = _grid_axes(shape, runs)
        self.gapless = tuple(
            axis.num_parents * radix == axis.num_prefixes for axis, radix in zip(self.axes, radices, strict=True)
        )
        bounds = [0, *itertools.accumulate(len(run) for run in runs)]
        self.component_levels = tuple(range(bounds[index], bounds[index + 1]) for index in range(len(runs)))
        self._cached_children: dict[tuple[int, torch.device], Tensor] = {}

    def below(self, level: int, prefixes: Tensor) -> Tensor:
        radix = self.radices[level]
        num_parents = self.counts[level - 1] if level else 1
        device = prefixes.device
        if num_parents * radix > MAX_CACHED_CHILDREN or torch.compiler.is_compiling():
            return self.child(level, prefixes.unsqueeze(-1), torch.arange(radix, device=device))
        if (level, device) not in self._cached_children:
            parents = torch.cat([torch.arange(num_parents), torch.tensor([-1])])
            children = self.child(level, parents.unsqueeze(-1), torch.arange(radix))
            self._cached_children[level, device] = children.to(device)
        return self._cached_children[level, device][prefixes]

    def child(self, level: int, prefixes: Tensor, digits: Tensor) -> Tensor:
        axis = self.axes[level]
        radix = self.radices[level]
        if self.gapless[level] and not self.gray:
            children = torch.add(digits, prefixes, alpha=radix)
            if all(self.gapless[:level]):
                return children
            return children.clamp_min(-1)  # The children of the prefix -1.

        # A prefix is the values of the earlier components, followed by a local prefix within this one.
        earlier_components = prefixes // axis.num_parents
        local_parents = prefixes % axis.num_parents
        if self.gray:
            digits = torch.where(local_parents % 2 == 1, radix - 1 - digits, digits)
        local_children = local_parents * radix + digits
        has_label = (local_children < axis.num_prefixes) & (prefixes >= 0)
        return torch.where(has_label, earlier_components * axis.num_prefixes + local_children, -1)

    def digits(self, labels: Tensor) -> Tensor:
        _, _, strides, component_sizes, component_strides = constant(self.axes, labels).unbind(-1)
        radices = constant(self.radices, labels)
        component_values = labels.unsqueeze(-1) // component_strides % component_sizes
        local_prefixes = component_values // strides
        digits = local_prefixes % radices
        if not self.gray:
            return digits
        under_odd_parent = local_prefixes // radices % 2 == 1
        return torch.where(under_odd_parent, radices - 1 - digits, digits)
