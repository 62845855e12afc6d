"""Layouts: which label each code names, and which prefixes have a label below them.

A *level* is an axis counted from the most significant, the order in which digits are predicted. The prefixes
of a level are numbered from 0, and those of the last level are the label ids. -1 is a prefix with no label.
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

MAX_PADDING = 2
REMEMBERED_CHILDREN = 2**16
"""Up to here a level of a grid looks its children up: one operation, where the arithmetic takes ten."""


class Layout(nn.Module):
    """What a walk needs to know of a placement."""

    def __init__(self, code: MixedRadix, counts: Sequence[int]) -> None:
        super().__init__()
        self.code = code
        self.radices = code.radices[::-1]
        self.strides = code.strides[::-1]
        self.counts = tuple(counts)
        """How many prefixes each level has at most."""
        self.num_labels = self.counts[-1]
        self.gapless = tuple(code.size - self.num_labels < stride for stride in self.strides)
        """Whether every digit of a level has a label below it, whatever the placement."""

    def below(self, level: int, prefixes: Tensor) -> Tensor:
        """Return the `[n, beam, radix]` children of `[n, beam]` prefixes from the level above."""
        raise NotImplementedError

    def digits(self, labels: Tensor) -> Tensor:
        """Return the `[..., levels]` digits of `[...]` labels, most significant first."""
        raise NotImplementedError

    def is_consistent(self) -> bool:
        """Whether the placement is whole. One that is computed, and not stored, always is."""
        return True

    def replace_if_damaged(self) -> bool:
        """Give the labels some placement if theirs was lost, which only a tree survives; return whether it was."""
        return False

    def drop_codes(self) -> None:
        """Hold no more than prediction needs."""

    def prefixes(self, labels: Tensor) -> list[Tensor]:
        """Return, for each level, the `[n]` prefixes that `[n]` labels lie under."""
        path = [labels.new_zeros(len(labels))]
        for level, digits in enumerate(self.digits(labels).unbind(-1)):
            path.append(self.child(level, path[-1], digits).long())
        return path[1:]

    def labels_below(self, level: int, prefixes: Tensor) -> Tensor:
        """Return the `[n, most]` labels under `[n]` prefixes of a level, padded with -1."""
        found = prefixes[:, None]
        for lower in range(level + 1, len(self.radices)):
            found = self.below(lower, found).flatten(1)
            if found.shape[1] > self.counts[lower]:  # An uneven taxonomy is mostly gaps.
                found = found.topk(self.counts[lower], sorted=False).values
        return found.long()

    def child(self, level: int, prefixes: Tensor, digits: Tensor) -> Tensor:
        """Return the one child that `[n]` digits choose under `[n]` prefixes."""
        return self.below(level, prefixes[:, None]).flatten(1).gather(1, digits[:, None])[:, 0]


class TableLayout(Layout):
    """Any placement, held in integer tables that are saved with the weights."""

    def __init__(self, code: MixedRadix, counts: Sequence[int]) -> None:
        super().__init__(code, counts)
        self.register_buffer("codes", torch.empty(self.num_labels, dtype=torch.long))
        for level, (parents, radix) in enumerate(zip((1, *counts), self.radices, strict=False)):
            # The extra last row is what the prefix -1 indexes.
            self.register_buffer(f"children_{level}", torch.empty(parents + 1, radix, dtype=torch.int32))

    def table(self, level: int) -> Tensor:
        return cast(Tensor, self._buffers[f"children_{level}"])

    def drop_codes(self) -> None:
        del self.codes

    def label_codes(self) -> Tensor:
        """Return each label's code, `[labels]`: the stored ones, or else those that the tables spell; -1 for none."""
        if (codes := self._buffers.get("codes")) is not None:
            return codes
        codes = self.table(0).new_zeros(1, dtype=torch.long)
        for level, (count, radix) in enumerate(zip(self.counts, self.radices, strict=True)):
            below = codes[:, None] * radix + torch.arange(radix, device=codes.device)
            children = self.table(level)[:-1].clamp(-1, count)
            codes = codes.new_full((count + 1,), -1).index_put_((children,), below)[:-1]
        return codes

    def place(self, codes: Tensor) -> None:
        """Write the placement `[labels]` in place."""
        if (stored := self._buffers.get("codes")) is not None:
            stored.copy_(codes)
        for level, table in enumerate(self._tables(codes.to(self.table(0).device, torch.long))):
            self.table(level).copy_(table)

    def is_even(self, level: int) -> bool:
        """Whether a copy of a level's rows, with every group padded to the radix, is mostly rows and not gaps."""
        return self.table(level)[:-1].numel() <= MAX_PADDING * self.counts[level]

    def even_groups(self) -> Tensor:
        """Return the labels as `[groups, 16 or 32]`, padded with -1: the last level's groups, cut up if larger."""
        size, table = 16 if self.radices[-1] <= 16 else 32, self.table(len(self.radices) - 1).numpy(force=True)
        groups = np.pad(table, ((0, 0), (0, -table.shape[1] % size)), constant_values=-1).reshape(-1, size)
        groups = groups[groups.max(1) >= 0]
        if groups.size > MAX_PADDING * self.num_labels:  # Tiny groups join their neighbours.
            groups = np.pad(groups[groups >= 0], (0, -self.num_labels % size), constant_values=-1).reshape(-1, size)
        return torch.from_numpy(groups).to(self.table(0).device)

    def replace_if_damaged(self) -> bool:
        if self.is_consistent():
            return False
        codes = torch.arange(self.counts[0])
        for count, radix in zip(self.counts[1:], self.radices[1:], strict=True):
            places = torch.arange(min(count, len(codes) * radix))
            codes = codes[places % len(codes)] * radix + places // len(codes)
        self.place(codes[: self.num_labels])
        return True

    def is_consistent(self) -> bool:
        """Whether the tables describe one placement of all labels, as they do unless a file was damaged."""
        if self.table(0).is_meta:
            return True
        codes = self.label_codes()
        if codes.min() < 0 or codes.max() >= self.code.size:
            return False
        found = [len((codes // stride).unique()) for stride in self.strides]
        if found[-1] != self.num_labels or any(n > most for n, most in zip(found, self.counts, strict=True)):
            return False
        return all(torch.equal(table, self.table(level)) for level, table in enumerate(self._tables(codes)))

    def _tables(self, codes: Tensor) -> list[Tensor]:
        tables, parents = [], torch.zeros_like(codes)
        for level, (stride, radix) in enumerate(zip(self.strides, self.radices, strict=True)):
            if level == len(self.radices) - 1:
                children = torch.arange(len(codes), device=codes.device)
            else:
                children = codes // stride if level == 0 else (codes // stride).unique(return_inverse=True)[1]
            tables.append(torch.full_like(self.table(level), -1))
            tables[-1][parents, codes // stride % radix] = children.int()
            parents = children
        return tables

    def below(self, level: int, prefixes: Tensor) -> Tensor:
        table = self.table(level)
        if level == 0:
            return table[:1].expand(prefixes.shape[0], 1, -1)
        # Indexing is the slower, but takes the prefix -1.
        return torch.embedding(table, prefixes) if self.gapless[level - 1] else table[prefixes.long()]

    def child(self, level: int, prefixes: Tensor, digits: Tensor) -> Tensor:
        return self.table(level)[prefixes, digits]

    def digits(self, labels: Tensor) -> Tensor:
        codes = self.label_codes()[labels]
        return codes.unsqueeze(-1) // constant(self.strides, labels) % constant(self.radices, labels)


class _Axis(NamedTuple):
    above: int  # prefixes within the component on the level above
    here: int  # and on this level
    stride: int  # the worth of a digit within the component
    size: int  # the component's values
    later: int  # the worth of one of them in a label id


class GridLayout(Layout):
    """Labels kept in order, with no table. Each component of a grid has its own run of axes.

    Args:
        shape: The components' sizes. The first is the most significant, as in a row-major array.
        runs: For each component, its radices from the most significant down.
        gray: Count backwards under every odd prefix, so that neighbours differ in one digit.
    """

    def __init__(self, shape: Sequence[int], runs: Sequence[Sequence[int]], counts: Sequence[int], gray: bool) -> None:
        axes = []
        for component, (size, run) in enumerate(zip(shape, runs, strict=True)):
            above = 1
            for depth in range(len(run)):
                stride = math.prod(run[depth + 1 :])
                axes.append(_Axis(above, -(-size // stride), stride, size, math.prod(shape[component + 1 :])))
                above = axes[-1].here
        super().__init__(MixedRadix([*itertools.chain(*runs)][::-1]), counts)
        self.shape, self.gray, self.axes = tuple(shape), gray, tuple(axes)
        self._remembered: dict[tuple[int, torch.device], Tensor] = {}
        ends = tuple(itertools.accumulate(map(len, runs)))
        self.component_levels = tuple(map(range, (0, *ends), ends))
        self.gapless = tuple(axis.above * radix == axis.here for axis, radix in zip(axes, self.radices, strict=True))

    def below(self, level: int, prefixes: Tensor) -> Tensor:
        parents, device = self.counts[level - 1] if level else 1, prefixes.device
        if parents * self.radices[level] > REMEMBERED_CHILDREN or torch.compiler.is_compiling():
            return self.child(level, prefixes.unsqueeze(-1), torch.arange(self.radices[level], device=device))
        if (level, device) not in self._remembered:
            everyone = torch.cat([torch.arange(parents), torch.tensor([-1])]).unsqueeze(-1)
            self._remembered[level, device] = self.child(level, everyone, torch.arange(self.radices[level])).to(device)
        return self._remembered[level, device][prefixes]

    def child(self, level: int, prefixes: Tensor, digits: Tensor) -> Tensor:
        axis, radix = self.axes[level], self.radices[level]
        if self.gapless[level] and not self.gray:
            children = torch.add(digits, prefixes, alpha=radix)
            return children if all(self.gapless[:level]) else children.clamp_min(-1)
        within = prefixes % axis.above
        if self.gray:
            digits = torch.where(within % 2 == 1, radix - 1 - digits, digits)
        within = within * radix + digits
        return torch.where((within < axis.here) & (prefixes >= 0), prefixes // axis.above * axis.here + within, -1)

    def digits(self, labels: Tensor) -> Tensor:
        _, _, strides, sizes, later = constant(self.axes, labels).unbind(-1)
        radices = constant(self.radices, labels)
        within = labels.unsqueeze(-1) // later % sizes // strides
        digits = within % radices
        return torch.where(within // radices % 2 == 1, radices - 1 - digits, digits) if self.gray else digits
