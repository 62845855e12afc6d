"""Scoring every label of a small head on a CPU, as one compiled function; and the steps that `search` shares."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ..reference import MIN_NORM, NO_LABEL, SCALE
from ..types import SearchResult, Weights
from .compiling import Array, aligned, as_float32, dot, in_threads, inlined, lean, not_inlined
from .heap import offer, sort
from .masks import table_size
from .search_data import EDITED, WeightArrays
from .simd import LANES, exp, load, store, total
from .tables import DigitArrays, by_table_type, row_dot, table_arrays

# Chosen by hand.
BATCH_SIZE = 32
"""The examples that share each read of the rows."""
PRODUCTS_PER_MICROSECOND = 50_000
"""Roughly how fast one thread multiplies."""
KEPT_SETTINGS = 4
"""Workspaces are kept for this many kinds of call. One prediction may take several, and each costs a search's time."""

_NO_MASK = np.empty((1, 0), np.uint8)
_NO_EXCLUSIONS = np.empty((1, 0), np.int64)
_FIRST_MASK = np.zeros(1, np.int64)
_LOWEST_FLOAT = float(np.finfo(float32).min)


class ExactWorkspace(NamedTuple):
    """One thread's memory for scoring every label for a batch of examples."""

    centred: Array
    """`[batch, hidden]`."""
    queries: Array
    """`[batch, width]`."""
    logits: Array
    """`[batch, labels]`, padded to whole vectors."""
    scratch_lanes: Array
    top_logits: Array
    top_labels: Array
    """One heap, `[1, k]`."""


class ExactSearch:
    """A tree's exact top labels, from its own weights. A subclass runs another kernel with the same arguments."""

    def __init__(self, weights: Weights) -> None:
        self.weights = WeightArrays(*map(table_arrays, weights))
        self.width = len(weights.projection) if len(weights.projection) else len(weights.centre)
        self.kernel = _score_all
        self.index: object = None
        self.batch_size = BATCH_SIZE
        self._entry_point: Callable[..., None] | None = None
        self._idle_workspaces: dict[tuple[int, int, bool, int], list[object]] = {}

    def search(
        self,
        features: Tensor,
        k: int,
        full_scan: bool,
        mask: Tensor | None = None,
        early_stop_margin: float = 0.0,
        with_unmasked: bool = False,
        excluded: Tensor | None = None,
    ) -> SearchResult:
        """Return the best `k` labels for `[n, hidden]` features.

        Args:
            full_scan: Skip no group.
            mask: `[n or 1, labels]`, true where a label is allowed.
            early_stop_margin: One of `bounds.EARLY_STOP_MARGINS`.
            with_unmasked: Also find the normalisers of all labels, in the same pass.
            excluded: `[n, m]` ids that are forbidden too, padded with negative numbers.
        """
        # One example takes only microseconds, so this avoids every call that it can.
        if features.dtype is not torch.float32:
            features = features.float()
        inputs = features.contiguous().numpy(force=True)
        if inputs.shape[1:] != self.weights.centre.shape:
            raise ValueError(f"features has the shape {inputs.shape}, but must be [n, {len(self.weights.centre)}]")
        n = len(inputs)

        masks = _NO_MASK if mask is None else mask.contiguous().numpy().view(np.uint8)
        if n == 1:
            mask_ids = _FIRST_MASK
        elif len(masks) == 1:
            mask_ids = np.zeros(n, np.int64)
        else:
            mask_ids = np.arange(n)
        if excluded is not None:
            excluded_ids = excluded.contiguous().numpy()
        else:
            excluded_ids = _NO_EXCLUSIONS if n == 1 else np.empty((n, 0), np.int64)

        log_probs = np.empty((n, k), float32)
        labels = np.empty((n, k), np.int64)
        normalisers = np.empty(n, float32)
        unmasked = np.empty(n, float32) if with_unmasked else normalisers
        statuses = np.zeros(n, np.uint8)
        parts = inputs, mask_ids, excluded_ids, log_probs, labels, normalisers, unmasked, statuses
        shared = masks, with_unmasked, early_stop_margin, full_scan
        if n == 1:
            self.run(*parts, *shared)
        else:
            in_threads(self.run, parts, *shared, microseconds=n * self.microseconds(full_scan))

        results = torch.from_numpy(log_probs), torch.from_numpy(labels), torch.from_numpy(normalisers)
        result = SearchResult(*results, torch.from_numpy(unmasked) if with_unmasked else None)
        if not any(statuses.data):
            return result
        return result._replace(unfinished=torch.from_numpy(statuses.nonzero()[0]), saw_edit=EDITED in statuses)

    def run(
        self,
        features: Array,
        mask_ids: Array,
        excluded: Array,
        log_probs: Array,
        labels: Array,
        normalisers: Array,
        unmasked_normalisers: Array,
        statuses: Array,
        masks: Array,
        with_unmasked: bool,
        early_stop_margin: float,
        full_scan: bool,
    ) -> None:
        """Call the kernel, with a workspace that no other thread has.

        Args:
            features: float32 `[n, hidden]`.
            mask_ids: `[n]`: each example's index in `masks`.
            excluded: `[n, m]` ids. Those that are not negative must be labels.
            log_probs: `[n, k]`. The kernel writes this, `[n, k]` `labels`, and `[n]` `normalisers` and `statuses`.
            masks: uint8 `[masks, labels]`; or `[1, 0]` if every label is allowed.
            with_unmasked: Whether it also writes `[n]` `unmasked_normalisers`.
        """
        n, k = labels.shape
        if not n and self._entry_point is not None:
            return
        settings = max(1, min(n, self.batch_size)), k, full_scan, table_size(excluded.shape[1])
        idle = self._idle_workspaces.get(settings)
        if idle is None:
            if len(self._idle_workspaces) >= KEPT_SETTINGS:
                self._idle_workspaces.clear()
            idle = self._idle_workspaces.setdefault(settings, [])
        try:  # Another thread could take the last one between a check and the pop.
            work = idle.pop()
        except IndexError:
            work = self.new_workspace(*settings)

        arguments = (
            features,
            mask_ids,
            excluded,
            log_probs,
            labels,
            normalisers,
            unmasked_normalisers,
            statuses,
            masks,
            with_unmasked,
            early_stop_margin,
            full_scan,
            work,
            self.weights,
            self.index,
        )
        if self._entry_point is None:  # The types never change, so Numba need not find them on each call.
            self._entry_point = self.kernel.compile(tuple(map(numba.typeof, arguments)))
        self._entry_point(*arguments)
        idle.append(work)

    def new_workspace(self, batch: int, k: int, full_scan: bool, table_size: int) -> object:
        """Return the memory that the kernel needs for `batch` examples at once."""
        label_count = len(self.weights.bias)
        padding = -label_count % LANES
        return ExactWorkspace(
            centred=aligned(batch, len(self.weights.centre)),
            queries=aligned(batch, self.width),
            logits=aligned(batch, label_count + padding),
            scratch_lanes=aligned(LANES),
            top_logits=aligned(1, k),
            top_labels=np.empty((1, k), np.int64),
        )

    def microseconds(self, full_scan: bool) -> float:
        """Return roughly how long an example takes."""
        products = len(self.weights.bias) * self.width + self.weights.projection.size
        return products / PRODUCTS_PER_MICROSECOND


@not_inlined
def _multiply_dense(matrix: Array, vectors: Array, count: int, out: Array) -> None:
    """Write `vectors[:count] @ matrix.T` to `out`.

    Four rows (a to d) and two vectors (u and v) are multiplied at a time. At the edges the last row or vector is
    repeated, so that every product takes the same instructions, and is the same in any batch.
    """
    last_row = len(matrix) - 1
    for a in range(0, len(matrix), 4):
        b = min(a + 1, last_row)
        c = min(a + 2, last_row)
        d = min(a + 3, last_row)
        for u in range(0, count, 2):
            v = min(u + 1, count - 1)
            sum_au = sum_bu = sum_cu = sum_du = float32(0)
            sum_av = sum_bv = sum_cv = sum_dv = float32(0)
            for column in range(matrix.shape[1]):
                weight_a = as_float32(matrix[a, column])
                weight_b = as_float32(matrix[b, column])
                weight_c = as_float32(matrix[c, column])
                weight_d = as_float32(matrix[d, column])
                value_u = vectors[u, column]
                value_v = vectors[v, column]
                sum_au += weight_a * value_u
                sum_bu += weight_b * value_u
                sum_cu += weight_c * value_u
                sum_du += weight_d * value_u
                sum_av += weight_a * value_v
                sum_bv += weight_b * value_v
                sum_cv += weight_c * value_v
                sum_dv += weight_d * value_v
            out[v, a], out[v, b], out[v, c], out[v, d] = sum_av, sum_bv, sum_cv, sum_dv
            out[u, a], out[u, b], out[u, c], out[u, d] = sum_au, sum_bu, sum_cu, sum_du


@not_inlined
def _multiply_digits(table: DigitArrays, vectors: Array, count: int, out: Array) -> None:
    for row in range(len(table.offsets) - 1):
        for vector in range(count):
            out[vector, row] = row_dot(table, row, vectors, vector)


_multiply_rows = by_table_type(_multiply_dense, _multiply_digits)


@not_inlined
def project(features: Array, weights: WeightArrays, centred: Array, queries: Array) -> None:
    """Write `reference.project` of the features to `queries`, or a copy if there is no projection."""
    has_projection = len(weights.projection) > 0
    for example in range(len(features)):
        for column in range(features.shape[1]):
            if has_projection:
                centred[example, column] = features[example, column] - as_float32(weights.centre[column])
            else:
                queries[example, column] = features[example, column]
    if not has_projection:
        return
    _multiply_dense(weights.projection, centred, len(features), queries)
    for example in range(len(features)):
        norm = math.sqrt(dot(queries, example, queries, example))
        factor = float32(SCALE / max(norm, MIN_NORM))
        for column in range(queries.shape[1]):
            queries[example, column] *= factor


@inlined
def logit(product: float32, weights: WeightArrays, label: int) -> float32:
    """Return a label's logit, given the product of its stored row with a query."""
    scale = as_float32(weights.scales[label, 0]) if len(weights.scales) else float32(1)
    return product * scale + as_float32(weights.bias[label])


@not_inlined
def _fill_results(found: int, is_taken: Array, log_prob: float, log_probs: Array, labels: Array) -> None:
    """Follow the first `found` of `[k]` results with the lowest labels that are not among them, which are below `k`.

    Args:
        is_taken: `[k]` scratch memory.
    """
    k = len(labels)
    for label in range(k):
        is_taken[label] = 0
    for rank in range(found):
        if labels[rank] < k:
            is_taken[labels[rank]] = 1
    filler = 0
    for rank in range(found, k):
        while is_taken[filler]:
            filler += 1
        log_probs[rank] = log_prob
        labels[rank] = filler
        filler += 1


@not_inlined
def write_results(
    top_logits: Array, top_labels: Array, heap: int, normaliser: float32, log_probs: Array, labels: Array
) -> None:
    """Sort one heap into an example's `[k]` results. If it is not full, other labels follow with -inf."""
    sort(top_logits, top_labels, heap)
    found = 0
    for rank in range(len(labels)):
        log_probs[rank] = top_logits[heap, rank] - normaliser
        labels[rank] = top_labels[heap, rank]
        found += int(labels[rank] >= 0)
    if found < len(labels):
        _fill_results(found, top_labels[heap], normaliser if math.isnan(normaliser) else -np.inf, log_probs, labels)


@not_inlined
def _logsumexp(logits: Array, scratch: Array) -> float32:
    """Return the logsumexp of logits that are padded to whole vectors. `scratch` is `[16]`."""
    lane_maxima = load(logits, 0)
    for first in range(LANES, len(logits), LANES):
        lane_maxima = max(lane_maxima, load(logits, first))
    store(scratch, 0, lane_maxima)
    best = float32(NO_LABEL)
    for lane in range(LANES):
        best = max(best, scratch[lane])
    mass = 0.0
    for first in range(0, len(logits), LANES):
        mass += total(exp(load(logits, first) - best))
    return best + math.log(mass)


@lean
def _score_all(
    features: Array,
    mask_ids: Array,
    excluded: Array,
    log_probs: Array,
    labels: Array,
    normalisers: Array,
    unmasked_normalisers: Array,
    statuses: Array,
    masks: Array,
    with_unmasked: bool,
    early_stop_margin: float,
    full_scan: bool,
    work: ExactWorkspace,
    weights: WeightArrays,
    index: None,
) -> None:
    """Write each example's exact top k and normaliser. `ExactSearch.run` describes the arguments."""
    label_count = len(weights.bias)
    k = labels.shape[1]
    batch_size = len(work.queries)
    for start in range(0, len(features), batch_size):
        n = min(batch_size, len(features) - start)
        project(features[start : start + n], weights, work.centred, work.queries)
        _multiply_rows(weights.rows, work.queries, n, work.logits)
        for example in range(n):
            output = start + example
            logits = work.logits[example]
            for label in range(label_count):
                logits[label] = logit(logits[label], weights, label)
            for label in range(label_count, len(logits)):
                logits[label] = -np.inf
            if with_unmasked:
                unmasked_normalisers[output] = _logsumexp(logits, work.scratch_lanes)
            mask = masks[mask_ids[output]]
            for label in range(len(mask)):
                logits[label] = logits[label] if mask[label] else -np.inf
            for label in excluded[output]:
                if label >= 0:
                    logits[label] = -np.inf

            for rank in range(k):
                work.top_logits[0, rank] = _LOWEST_FLOAT
                work.top_labels[0, rank] = -1
            for first in range(0, label_count, LANES):
                offer(work.top_logits, work.top_labels, 0, load(logits, first), first, work.scratch_lanes)

            normalisers[output] = _logsumexp(logits, work.scratch_lanes)
            write_results(work.top_logits, work.top_labels, 0, normalisers[output], log_probs[output], labels[output])
