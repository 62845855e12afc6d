"""A tree's index: which labels are worth scoring for a query, and whether that knowledge still fits the rows."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.reference import NO_LABEL
from ..layout import Layout, TableLayout
from ..scorer import IndexState, SearchState
from ..watch import Sketch, Watch, alike, digest
from .table import Table, largest

DIGEST_FLIPS = 4
"""Loaded weights whose digest is further than this from the saved one were edited after they were saved."""

Kept = TypeVar("Kept")
_building = threading.RLock()


class Candidates(NamedTuple):
    labels: Tensor
    """`[n, beam * radix]`: the labels below the beam, padded with -1."""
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
            logits = table.score_all(queries)
            if not layout.gapless[0]:
                logits = F.pad(logits, (0, children.shape[1] - logits.shape[1])).masked_fill(children < 0, NO_LABEL)
        seen.append(logits)
        ranked = logits.detach() if include is None else logits.detach().scatter(1, include[:, level, None], torch.inf)
        columns = largest(ranked, min(beam, ranked.shape[1]))
        if include is not None:
            columns = columns.gather(1, ranked.gather(1, columns).argsort(descending=True))
        prefixes = children.gather(1, columns)
    return Candidates(layout.below(len(routing), prefixes).flatten(1), seen)


class Index:
    """Keeps a tree's `SearchState` true, and holds the kernel that was built from its present weights.

    A change to the weights drops the kernel, which is built again from the rows when it is next needed. It also marks
    the routing stale, which only placing or settling undoes.
    """

    def __init__(self, state: SearchState, layout: Layout, *weights: nn.Module) -> None:
        self.state, self._layout = state, layout
        self._watch, self._layout_watch = Watch(*weights), Watch(layout)
        self._stamps: Any = None
        self._layout_stamps: Any = None
        self._accepted: Sketch | None = None
        self._reviewed: Sketch | None = None
        self._kept: dict[Hashable, Any] = {}
        self.sees_weights = True
        """If not, the weights are computed on each use, and only exact scoring is safe."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stamps": None, "_reviewed": None, "_kept": {}}

    def review(self) -> SearchState:
        """Return the state, having looked for changes to the weights and to the placement."""
        if self._watch.stamps() != self._stamps or self._layout_watch.stamps() != self._layout_stamps:
            with _building:
                self._review_layout()
                self._review_weights()
        return self.state

    def _review_layout(self) -> None:
        """Averaging state dicts treats the placement's integers as weights. The rows survive that, and it does not."""
        if self._layout_watch.stamps() != self._layout_stamps:
            if self._layout.replace_if_damaged():
                self.state.index = IndexState.ABSENT
            self._kept, self._layout_stamps = {}, self._layout_watch.stamps()

    def _review_weights(self) -> None:
        if (stamps := self._watch.stamps()) == self._stamps:
            return
        # A sketch waits for a GPU, so there it is made only while the answer can change the state.
        sketch = self._watch.sketch() if self.state.is_fresh or self._watch.is_on_cpu() else None
        moved = self._stamps is None or [stamp[0] for stamp in stamps] != [stamp[0] for stamp in self._stamps]
        if moved or not alike(sketch, self._reviewed, tolerance=0):
            self._kept = {}
        if self.state.is_fresh and not alike(sketch, self._accepted):
            self.state.index = IndexState.STALE
        self.sees_weights, self._reviewed, self._stamps = self._watch.sees_all(), sketch, stamps

    def accept_weights(self) -> None:
        """Take the weights and the placement as they are now for those that the state describes."""
        self.suspect_weights()
        self._layout_stamps = self._layout_watch.stamps()
        self._accepted = self._watch.sketch() if self.state.is_fresh else None
        saved, self.state.digest = self.state.digest, digest(self._accepted)
        if saved and self.state.digest and (saved ^ self.state.digest).bit_count() > DIGEST_FLIPS:
            self.state.index = IndexState.STALE

    def suspect_weights(self) -> None:
        """Make the next review read the weights, and drop the kernel."""
        self._stamps = None

    def kept(self, key: Hashable, build: Callable[..., Kept], *args: Any) -> Kept:
        """Return `build(*args)` for the weights as last reviewed. Of several threads, one builds it."""
        result: Kept | None = self._kept.get(key)
        if result is None:
            with _building:
                result = self._kept[key] = self._kept.get(key) or build(*args)
        return result
