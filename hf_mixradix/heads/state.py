"""What a head knows about its own weights: whether they are placed, trained and unchanged, and what was fitted."""

import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from ..kernels.devices import is_transformed
from ..kernels.forking import fork_safe_lock
from .fitted import Fitted
from .layout import Layout
from .options import HeadPlan
from .watch import Fingerprint, WeightWatcher, unchanged

Built = TypeVar("Built")

_lock = fork_safe_lock()


class IndexState(enum.IntEnum):
    """Whether the placement and the routing fit the weights. The numbers are part of the saved format."""

    ABSENT = 0
    """The labels have not been placed."""
    FRESH = 1
    """The weights are those that were last placed or settled."""
    STALE = 2
    """A tree's have changed since, so its routing may lead to the wrong labels."""


class Weights(Protocol):
    """The module whose state is kept: a `Scorer`."""

    plan: HeadPlan
    layout: Layout

    def weight_modules(self) -> list[nn.Module]: ...

    def stores_weights(self) -> bool: ...


class HeadState:
    """The one owner of a head's state. Its attributes are as of the last `refresh`.

    Attributes:
        is_trained: Whether the weights have changed since they were initialised, or started by placement.
        fingerprint: Of the weights that `index` and `is_trained` were last known for.
        record: The record as it was stored, which may describe earlier weights.
        current: The part of `record` that is true of the present weights.
        was_calibrated: Whether there was a calibration to lose. Only messages depend on it.
        stores_weights: If not, they are computed on each use, as under pruning, and only exact scoring is safe.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._weight_watcher = WeightWatcher(weights.weight_modules)
        self._layout_watcher = WeightWatcher(self._layout_modules)
        self._revisions = (0, 0)
        self._cache: dict[Hashable, Any] = {}
        self.index = IndexState.ABSENT
        self.is_trained = False
        self.fingerprint: Fingerprint | None = None
        self.record = self.current = Fitted()
        self.was_calibrated = False
        self.stores_weights = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_revisions": (0, 0), "_cache": {}}

    def _layout_modules(self) -> list[nn.Module]:
        return [self._weights.layout]

    @property
    def fitted(self) -> Fitted:
        """`current`, after looking for changes. A traced or compiled graph cannot look, and gets the last known."""
        if self.record.describes_weights and not (torch.compiler.is_compiling() or is_transformed()):
            self.refresh()
        return self.current

    @property
    def depends_on_fingerprint(self) -> bool:
        """Whether a change to the weights would alter `index` or `is_trained`."""
        return self._has_fresh_routing or not self.is_trained

    @property
    def _has_fresh_routing(self) -> bool:
        return self.index is IndexState.FRESH and self._weights.plan.has_rows

    def refresh(self) -> None:
        """Look for changes to the weights and the placement, and drop whatever they outdate."""
        revisions = self._weight_watcher.revision(), self._layout_watcher.revision()
        if revisions == self._revisions:
            return
        with _lock:
            if revisions != self._revisions:
                self._cache = {}
                if revisions[1] != self._revisions[1]:
                    self._repair_layout()
                self._compare_weights()
                self._revisions = revisions[0], self._layout_watcher.revision()

    def _repair_layout(self) -> None:
        """Averaging state dicts treats the placement's integers as weights. A tree's rows survive that."""
        if self._weights.plan.has_rows and self._weights.layout.replace_if_damaged():
            self.index = IndexState.ABSENT

    def _compare_weights(self) -> None:
        self.stores_weights = self._weights.stores_weights()
        # Reading the weights waits for a GPU, so it is done only while the answer can change something.
        if self.depends_on_fingerprint and not self._has_weights_of(self.fingerprint):
            self.is_trained = True
            if self._has_fresh_routing:
                self.index = IndexState.STALE
        self._check_record()

    def _check_record(self) -> None:
        if self.record.describes_weights and not self._has_weights_of(self.record.head_fingerprint):
            self.current = self.record.after_head_change()
        else:
            self.current = self.record

    def _has_weights_of(self, fingerprint: Fingerprint | None) -> bool:
        return unchanged(fingerprint, self._weight_watcher.fingerprint())

    def declare(self, index: IndexState, is_trained: bool) -> None:
        """State what is true of the weights and the placement as they are now."""
        self.index = index
        self.is_trained = is_trained
        self.fingerprint = self._weight_watcher.fingerprint()
        self._accept_layout()
        self.refresh()

    def restore(self, index: IndexState, is_trained: bool, fingerprint: Fingerprint | None) -> None:
        """Take up a saved state, which holds only if the loaded weights have this `fingerprint`."""
        self.index = index
        self.is_trained = is_trained
        self.fingerprint = fingerprint
        self._accept_layout()

    def _accept_layout(self) -> None:
        """Make the next refresh compare the weights, but spare it checking a placement that is known to be whole."""
        self._revisions = 0, self._layout_watcher.revision()

    def record_fitted(self, fitted: Fitted) -> None:
        """Replace the record by one that is true of the weights as they are now."""
        fingerprint = self._weight_watcher.fingerprint() if fitted.describes_weights else None
        self.restore_fitted(replace(fitted, head_fingerprint=fingerprint))

    def restore_fitted(self, fitted: Fitted) -> None:
        """Replace the record by a saved one, which names the weights that it is true of."""
        self.record = fitted
        self.was_calibrated |= fitted.calibration is not None
        self._check_record()

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Surround a change to the weights that leaves the routing and the search settings as good as they were."""
        self.refresh()
        index, is_trained, fitted = self.index, self.is_trained, self.current
        yield
        self.declare(index, is_trained)
        self.record_fitted(fitted.after_edit())

    def invalidate(self) -> None:
        """Read the weights again, after a write that torch does not count."""
        self._weight_watcher.invalidate()
        self.refresh()

    def cached(self, key: Hashable, build: Callable[..., Built], *args: object) -> Built:
        """Return `build(*args)`, kept until the weights or the placement change. Of several threads, one builds it."""
        built: Built | None = self._cache.get(key)
        if built is None:
            with _lock:
                if key not in self._cache:
                    self._cache[key] = build(*args)
                built = self._cache[key]
        return built
