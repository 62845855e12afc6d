"""Scoring every label of a small head on a CPU, as one compiled function; and the parts that a search shares."""

import math
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ..bounds import Found, Weights
from ..reference import NO_LABEL, SCALE, SHORTEST
from .compiling import Array, aligned, called, dot, in_threads, inlined, lean, number, view
from .heap import offer, sort
from .simd import LANES, exp, load, total
from .tables import either, row_dot, viewed

PRODUCTS_PER_MICROSECOND = 50_000
FOUND, GAVE_UP, EDITED = range(3)
"""How an example ended: with its labels, as too costly or not finite, or at a row that differs from its copy."""
_NO_MASK, _FIRST_ROW = np.empty((1, 0), np.uint8), np.zeros(1, np.int64)
_LOWEST = float(np.finfo(float32).min)


class Scores:
    """A tree's exact top labels, from its live weights. A subclass runs another kernel with the same arguments."""

    examples_at_once = 16

    def __init__(self, live: Weights) -> None:
        self.live, self.kernel = Weights(*map(viewed, live)), _score_all
        self.width = len(live.projection) or len(live.centre)
        self.copy: Any = None
        self._compiled: Any = None
        self._spare: list[tuple[object, Any]] = []

    def search(self, features: Tensor, k: int, scan: bool, mask: Tensor | None = None, haste: float = 0.0) -> Found:
        """Return the best `k` labels for `[n, hidden]` features.

        Args:
            scan: Pass over no group.
            mask: `[n or 1, labels]`, true where a label is allowed.
            haste: One of `bounds.EARLY_STOP_MARGINS`.
        """
        inputs = (features if features.dtype is torch.float32 else features.float()).contiguous().numpy(force=True)
        n, masks = len(inputs), _NO_MASK if mask is None else view(mask.view(torch.uint8))
        if inputs.shape[1:] != self.live.centre.shape:
            raise ValueError(f"features has the shape {inputs.shape}, but must be [n, {len(self.live.centre)}]")
        rows = _FIRST_ROW if n == 1 else np.zeros(n, np.int64) if len(masks) == 1 else np.arange(n)
        log_probs, labels, normalisers = np.empty((n, k), float32), np.empty((n, k), np.int64), np.empty(n, float32)
        parts = inputs, rows, log_probs, labels, normalisers, (endings := np.zeros(n, np.uint8))
        if n == 1:
            self.run(*parts, masks, haste, scan)
        else:
            in_threads(self.run, parts, masks, haste, scan, microseconds=n * self.microseconds(scan))
        found = torch.from_numpy(log_probs), torch.from_numpy(labels), torch.from_numpy(normalisers)
        if not any(endings.data):
            return Found(*found)
        return Found(*found, torch.from_numpy(endings.nonzero()[0]), EDITED in endings)

    def run(self, *given: Any) -> None:
        """Call the kernel, with working memory that no other thread has. One example takes only microseconds."""
        n, k = given[3].shape
        if not n and self._compiled:
            return
        wanted = max(1, min(n, self.examples_at_once)), k, given[-1]
        try:
            shape, work = self._spare.pop()
        except IndexError:
            shape = None
        if shape != wanted:
            work = self.new_work(*wanted)
        if self._compiled is None:  # The types never change, so they need not be found on each call.
            self._compiled = self.kernel.compile(tuple(map(numba.typeof, (*given, work, self.live, self.copy))))
        self._compiled(*given, work, self.live, self.copy)
        self._spare.append((wanted, work))

    def new_work(self, size: int, k: int, scan: bool) -> Any:
        """Return the memory that the kernel needs for `size` examples at once."""
        count, width = len(self.live.bias), self.width
        inputs = aligned(size, len(self.live.centre)), aligned(size, width)
        return *inputs, aligned(size, count + -count % LANES), aligned(LANES), aligned(1, k), np.empty((1, k), np.int64)

    def microseconds(self, scan: bool) -> float:
        """Return roughly how long an example takes."""
        return float(len(self.live.bias) * self.width + np.size(self.live.projection)) / PRODUCTS_PER_MICROSECOND


@called
def multiply(matrix: Array, vectors: Array, count: int, out: Array) -> None:
    """Write the products of the first `count` vectors with a matrix's rows. Each is the same in any batch."""
    last = len(matrix) - 1
    for a in range(0, len(matrix), 4):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        for e in range(0, count, 2):
            f = min(e + 1, count - 1)
            ae = be = ce = de = af = bf = cf = df = float32(0)
            for column in range(matrix.shape[1]):
                w, x = number(matrix[a, column]), number(matrix[b, column])
                y, z = number(matrix[c, column]), number(matrix[d, column])
                u, v = vectors[e, column], vectors[f, column]
                ae, be, ce, de = ae + w * u, be + x * u, ce + y * u, de + z * u
                af, bf, cf, df = af + w * v, bf + x * v, cf + y * v, df + z * v
            out[f, a], out[f, b], out[f, c], out[f, d] = af, bf, cf, df
            out[e, a], out[e, b], out[e, c], out[e, d] = ae, be, ce, de


@called
def _multiply_digits(table: Any, vectors: Array, count: int, out: Array) -> None:
    for row in range(len(table.offsets) - 1):
        for e in range(count):
            out[e, row] = row_dot(table, row, vectors, e)


multiply_rows = either(multiply, _multiply_digits)


@called
def project(features: Array, live: Any, centred: Array, queries: Array) -> None:
    """Do `reference.project`, or copy the features if there is no projection."""
    for e in range(len(features)):
        for column in range(features.shape[1]):
            if len(live.projection):
                centred[e, column] = features[e, column] - number(live.centre[column])
            else:
                queries[e, column] = features[e, column]
    multiply(live.projection, centred, len(features), queries)
    for e in range(len(features) if len(live.projection) else 0):
        factor = float32(SCALE / max(math.sqrt(dot(queries, e, queries, e)), SHORTEST))
        for column in range(queries.shape[1]):
            queries[e, column] *= factor


@inlined
def logit(product: float32, live: Any, label: int) -> float32:
    return product * (number(live.scales[label, 0]) if len(live.scales) else float32(1)) + number(live.bias[label])


@called
def finish(scores: Array, ids: Array, row: int, normaliser: float32, log_probs: Array, labels: Array) -> None:
    """Write a heap's best entries as one example's results. If it is not full, other labels follow with -inf."""
    sort(scores, ids, row)
    spare = 0
    for place in range(len(labels)):
        log_probs[place], labels[place] = scores[row, place] - normaliser, ids[row, place]
        if labels[place] < 0:
            other = 0
            while other < place:
                other, spare = (0, spare + 1) if labels[other] == spare else (other + 1, spare)
            log_probs[place], labels[place] = normaliser if math.isnan(normaliser) else -np.inf, spare


@lean
def _score_all(
    features: Array,
    rows: Array,
    log_probs: Array,
    labels: Array,
    normalisers: Array,
    endings: Array,
    masks: Array,
    haste: float,
    scan: bool,
    work: Any,
    live: Any,
    copy: None,
) -> None:
    centred, queries, logits, lanes, scores, ids = work
    count, k, size = len(live.bias), labels.shape[1], len(queries)
    for start in range(0, len(features), size):
        n = min(size, len(features) - start)
        project(features[start : start + n], live, centred, queries)
        multiply_rows(live.rows, queries, n, logits)
        for e in range(n):
            own = logits[e]
            for label in range(count):
                own[label] = logit(own[label], live, label)
            for label in range(masks.shape[1]):
                own[label] = own[label] if masks[rows[start + e], label] else -np.inf
            for label in range(count, len(own)):
                own[label] = -np.inf
            for place in range(k):
                scores[0, place], ids[0, place] = _LOWEST, -1
            best, mass = float32(NO_LABEL), 0.0
            for first in range(0, count, LANES):
                offer(scores, ids, 0, load(own, first), first, lanes)
            for place in range(k):
                best = max(best, scores[0, place])
            for first in range(0, count, LANES):
                mass += total(exp(load(own, first) - best))
            normalisers[start + e] = best + math.log(mass)
            finish(scores, ids, 0, normalisers[start + e], log_probs[start + e], labels[start + e])
