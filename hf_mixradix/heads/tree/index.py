"""A tree's index: which labels are worth scoring for a query, and whether that knowledge still fits the rows."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.reference import NO_LABEL
from ..layout import TableLayout
from ..scorer import IndexState, SearchState
from .table import Table
from .watch import Watch

Kernel = TypeVar("Kernel")
_building = threading.RLock()


class Candidates(NamedTuple):
    groups: Tensor
    """`[n, beam]` prefixes directly above the labels."""
    labels: Tensor
    """`[n, beam * radix]`: the labels in those groups, padded with -1."""
    routing: list[Tensor]
    """For each level above the labels, the `[n, children]` logits that the beam was chosen from."""


def candidates(
    layout: TableLayout, routing: Sequence[Table], queries: Tensor, beam: int, include: Tensor | None = None
) -> Candidates:
    """Descend the routing levels, keeping the `beam` best prefixes of each.

    Args:
        include: The `[n, levels]` digits of a label whose prefixes are kept whatever they score. They come first, so
            on each level its digit is its column.
    """
    prefixes, seen = queries.new_zeros(queries.shape[0], 1, dtype=torch.long), []
    for level, table in enumerate(routing):
        children = layout.below(level, prefixes).flatten(1)
        if level:
            logits = table.score(queries, children)
        else:
            logits = table(queries)
            if not layout.gapless[0]:
                logits = F.pad(logits, (0, children.shape[1] - logits.shape[1])).masked_fill(children < 0, NO_LABEL)
        seen.append(logits)
        ranked = logits.detach() if include is None else logits.detach().scatter(1, include[:, level, None], torch.inf)
        prefixes = children.gather(1, ranked.topk(min(beam, ranked.shape[1]), sorted=include is not None).indices)
    return Candidates(prefixes, layout.below(len(routing), prefixes).flatten(1), seen)


class Index:
    """Keeps a tree's `SearchState` true, and holds the kernel that was built from its present weights.

    A change to the weights drops the kernel, which is built again from the rows when it is next needed. It also marks
    the routing stale, which only placing or settling undoes.
    """

    def __init__(self, state: SearchState, watch: Watch) -> None:
        self.state, self._watch = state, watch
        self._stamps: object = None
        self._kernel: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stamps": None, "_kernel": None}

    def review(self) -> SearchState:
        """Return the state, having looked for changes to the weights."""
        if self.state.index != IndexState.ABSENT and self._watch.stamps() != self._stamps:
            with _building:
                if (stamps := self._watch.stamps()) != self._stamps:
                    self._kernel = None
                    if self.state.is_fresh and self._watch.differ():
                        self.state.index = IndexState.STALE
                    self._stamps = stamps
        return self.state

    def accept_weights(self) -> None:
        """Take the weights as they are now for those that the state describes."""
        self.suspect_weights()
        if self.state.is_fresh:
            self._watch.remember()

    def suspect_weights(self) -> None:
        """Make the next review read the weights."""
        self._stamps = None

    def kernel(self, build: Callable[[], Kernel]) -> Kernel:
        """Return the kernel for the weights as last reviewed. Of several threads, one builds it."""
        with _building:
            if self._kernel is None:
                self._kernel = build()
            return self._kernel
