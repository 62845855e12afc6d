"""Scoring the labels that `cascade` chooses: from one bit a weight, then from int8 rows, and last exactly."""

import math

import numpy as np
from numpy import float32

from .cascade_data import (
    TILES_AHEAD,
    TILES_AT_ONCE,
    CascadeIndex,
    CascadeWorkspace,
)
from .compiling import CACHE_LINE, Array, as_float32, inlined, not_inlined
from .exact import logit
from .heap import replace_min
from .masks import allowed_lanes
from .rescoring import FORBIDDEN_RESCORE_GAP, add_to_forbidden, add_to_normaliser
from .search_data import (
    BFLOAT16_TERMS,
    FIRST_OUTLIER,
    FORBIDDEN_MAX,
    LOGIT_SHIFT,
    NO_SCORE,
    OFFSET,
    WeightArrays,
)
from .sign_bits import sign_products
from .simd import LANES, above, count_bits, exp, first_bit, keep_lanes, load, load_bfloat16, prefetch, store, total
from .tables import prefetch_row, row_dot

# Tuned for 99% of the best 100, on wordnet's MiniLM features and on 120,000 synthetic labels.
SIGN_ERROR_DEVIATIONS = 1.8
"""A label is a candidate if its one-bit logit is within this many standard deviations of its error of the k-th best."""

# Chosen by hand.
ROWS_AHEAD = 4
"""How many exact rows are on their way to the cache."""

_EXPLAINED = 2 / math.pi
"""The share of a normal residual's variance that its signs explain."""


@inlined
def _coarse_logit(label: int, example: int, work: CascadeWorkspace, index: CascadeIndex) -> float32:
    score = logit(row_dot(index.coarse.rows, label, work.queries, example), index.coarse, label)
    return score + work.state[LOGIT_SHIFT] if index.is_copy else score


@inlined
def _total_mass(logits: Array, count: int, reference: float32) -> float32:
    """Return the sum of `exp(logit - reference)` over the first `count` logits, which are padded to whole vectors."""
    masses = exp(load(logits, 0) - reference)
    for first in range(LANES, count, LANES):
        masses = masses + exp(load(logits, first) - reference)
    return total(masses)


@inlined
def _estimate(
    start: int,
    end: int,
    example: int,
    table_terms: tuple[float32, float32],
    work: CascadeWorkspace,
    index: CascadeIndex,
) -> None:
    """Write `upper_bounds` and `label_masses` for some of the chosen tiles."""
    terms = index.label_terms
    tiles = work.chosen[0]
    groups = work.chosen[1]
    for i in range(end - start):
        next_tile = np.int64(tiles[np.uintp(start + i + TILES_AHEAD)])
        for block in range(index.signs.shape[1]):
            prefetch(index.signs, (next_tile * index.signs.shape[1] + block) * CACHE_LINE)
        for term in range(FIRST_OUTLIER):
            prefetch(terms, (next_tile * FIRST_OUTLIER + term) * LANES)
        prefetch(index.labels, next_tile * LANES)
        store(work.upper_bounds, i * LANES, sign_products(index.signs, tiles[np.uintp(start + i)], work.lookup_tables))

    correction, scale = table_terms
    # The error of a label's one-bit logit, for each unit of its signs' scale.
    error = work.query_terms[example, 2] * float32(math.sqrt(1 - _EXPLAINED))
    slack = float32(SIGN_ERROR_DEVIATIONS) * error
    half_variance = error * error * float32(_EXPLAINED / 2)
    shift = work.state[LOGIT_SHIFT]
    for i in range(end - start):
        at = np.int64(tiles[np.uintp(start + i)]) * FIRST_OUTLIER * LANES
        direction_score = work.direction_scores[np.uintp(groups[np.uintp(start + i)])]
        sign_scales = load_bfloat16(terms, at + BFLOAT16_TERMS * LANES)
        projections = load_bfloat16(terms, at + BFLOAT16_TERMS * LANES + LANES // 2)
        known = projections * direction_score + load(terms, at + OFFSET * LANES) + shift
        products = (load(work.upper_bounds, i * LANES) + correction) * scale
        residual_masses = products * float32(_EXPLAINED) + sign_scales * half_variance
        store(work.upper_bounds, i * LANES, known + sign_scales * (products + slack))
        store(work.label_masses, i * LANES, known + sign_scales * residual_masses)


@not_inlined
def _drop_forbidden(
    start: int, end: int, example: int, mask: Array, with_unmasked: bool, work: CascadeWorkspace, index: CascadeIndex
) -> None:
    """Take the forbidden labels out of what `_estimate` wrote."""
    threshold = max(work.best_logits[0, 0], work.state[FORBIDDEN_MAX] - float32(FORBIDDEN_RESCORE_GAP))
    for i in range(end - start):
        tile = np.int64(work.chosen[0, start + i])
        allowed = allowed_lanes(tile, mask, work.exclusions, index.labels)
        upper_bounds = load(work.upper_bounds, i * LANES)
        masses = load(work.label_masses, i * LANES)
        store(work.upper_bounds, i * LANES, keep_lanes(upper_bounds, allowed))
        store(work.label_masses, i * LANES, keep_lanes(masses, allowed))
        if with_unmasked:
            high_lanes = above(upper_bounds, threshold) & ~allowed
            store(work.candidate_logits, i * LANES, keep_lanes(masses, ~(allowed | high_lanes)))
            while high_lanes:
                label = np.int64(index.labels[tile, first_bit(high_lanes)])
                add_to_forbidden(_coarse_logit(label, example, work, index), work.state)
                high_lanes &= high_lanes - 1
    if with_unmasked:
        mass = _total_mass(work.candidate_logits, (end - start) * LANES, threshold)
        add_to_forbidden(threshold + math.log(mass), work.state)


@inlined
def _list_candidates(start: int, end: int, work: CascadeWorkspace, index: CascadeIndex) -> tuple[int, int]:
    """Move the candidates from `label_masses` to `candidates`. Return their count, and that of all allowed labels."""
    threshold = work.best_logits[0, 0]
    count = allowed_count = 0
    for i in range(end - start):
        upper_bounds = load(work.upper_bounds, i * LANES)
        allowed_count += count_bits(above(upper_bounds, NO_SCORE))
        lane_mask = above(upper_bounds, threshold)
        while lane_mask:
            lane = first_bit(lane_mask)
            lane_mask &= lane_mask - 1
            label = np.int64(index.labels[work.chosen[0, start + i], lane])
            prefetch_row(index.coarse.rows, label)
            prefetch(index.coarse.scales, label)
            prefetch(index.coarse.bias, label)
            work.label_masses[i * LANES + lane] = NO_SCORE
            work.candidates[count] = label
            count += 1
    return count, allowed_count


@not_inlined
def _refine(count: int, example: int, work: CascadeWorkspace, index: CascadeIndex) -> int:
    """Give `count` candidates their int8 logits. Return how many of them enter the heap of the best."""
    logits = work.candidate_logits
    for i in range(count + -count % LANES):
        logits[i] = _coarse_logit(work.candidates[i], example, work, index) if i < count else NO_SCORE
    entered = 0
    for i in range(count):
        score = logits[i]
        if score > work.best_logits[0, 0]:
            logits[i] = work.best_logits[0, 0]
            replace_min(work.best_logits, work.best_labels, 0, work.best_logits.shape[1], score, work.candidates[i])
            entered += 1
    # What is not in the heap now goes into the normaliser.
    threshold = work.best_logits[0, 0]
    add_to_normaliser(threshold + math.log(_total_mass(logits, count, threshold)), work.state)
    return entered


@not_inlined
def scan_tiles(
    tile_count: int,
    example: int,
    mask: Array,
    with_unmasked: bool,
    table_terms: tuple[float32, float32],
    work: CascadeWorkspace,
    index: CascadeIndex,
) -> tuple[int, int]:
    """Score the labels of the chosen tiles. Return how many were allowed, and how many entered the heap of the best."""
    scanned = entered = waiting = 0
    for start in range(0, tile_count, TILES_AT_ONCE):
        end = min(start + TILES_AT_ONCE, tile_count)
        _estimate(start, end, example, table_terms, work, index)
        if waiting:  # Their rows have had time to reach the cache.
            entered += _refine(waiting, example, work, index)
        if len(mask) or len(work.exclusions):
            _drop_forbidden(start, end, example, mask, with_unmasked, work, index)
        waiting, allowed_count = _list_candidates(start, end, work, index)
        scanned += allowed_count
        threshold = work.best_logits[0, 0]
        mass = _total_mass(work.label_masses, (end - start) * LANES, threshold)
        add_to_normaliser(threshold + math.log(mass), work.state)
    if waiting:
        entered += _refine(waiting, example, work, index)
    return scanned, entered


@not_inlined
def rescore_best(example: int, work: CascadeWorkspace, weights: WeightArrays, index: CascadeIndex) -> bool:
    """Give the best labels exact logits. Return whether a row has changed since it was copied."""
    k = work.top_logits.shape[1]
    for rank in range(k):
        work.top_logits[0, rank] = NO_SCORE
        work.top_labels[0, rank] = -1
    magnitude = float32(0)
    for value in work.padded_query:
        magnitude += abs(value)

    labels = work.best_labels[0]
    is_edited = False
    for i in range(-ROWS_AHEAD, len(labels)):
        if i + ROWS_AHEAD < len(labels):
            prefetch_row(weights.rows, max(labels[i + ROWS_AHEAD], 0))
        if i < 0 or labels[i] < 0:
            continue
        label = labels[i]
        score = logit(row_dot(weights.rows, label, work.queries, example), weights, label)
        if index.is_copy:
            # Rounding to int8 moves each weight by half of the row's scale at most.
            max_error = as_float32(index.coarse.scales[label, 0]) * magnitude / 2 + 1e-3 * (1 + abs(score))
            is_edited |= not abs(score - work.best_logits[0, i]) <= max_error  # NaN counts as a change.
        if score > work.top_logits[0, 0]:
            replace_min(work.top_logits, work.top_labels, 0, k, score, label)
        add_to_normaliser(score, work.state)
    return is_edited
