"""Scoring a tree's labels on a CPU: first approximately, and then the best of them exactly.

`score_tile` gives 16 labels approximate logits from the four-bit copy of their rows, each with an error bound. Those
whose upper bounds reach the best `k` become *candidates*. `rescore` gives the candidates exact logits from the tree's
own rows. The other labels' approximate logits go only into the softmax's normaliser.
"""

import math

import numpy as np
from numpy import float32

from .compiling import Array, inlined, not_inlined
from .exact import logit
from .four_bits import quantise_query
from .heap import replace_min
from .masks import ALL_LANES, allowed_lanes
from .search_data import (
    BEST_LOWER_BOUND,
    BFLOAT16_TERMS,
    BUDGET,
    CANDIDATE_COUNT,
    EDITED,
    FIRST_OUTLIER,
    FORBIDDEN_MAX,
    FORBIDDEN_SUM,
    IS_SPARSE,
    LOGIT_SHIFT,
    MEAN_ROW,
    NO_SCORE,
    OFFSET,
    PROBE,
    QUANTISED_COLUMNS,
    QUERY_CORRECTION,
    QUERY_SCALE,
    RUNNING_MAX,
    RUNNING_SUM,
    SCORE_STD,
    STATUS,
    TYPICAL_QUERY,
    SearchIndex,
    WeightArrays,
    Workspace,
)
from .simd import LANES, Vector, above, exp, first_bit, keep_lanes, load, load_bfloat16, prefetch, store, total
from .tables import prefetch_row, row_dot

# Chosen by hand.
ERROR_DEVIATIONS = 4.0
"""An approximate logit's error bound, in standard deviations of its rounding error."""
TYPICAL_INT4 = 2.0
"""The magnitude of a quantised weight, by which the query's own rounding error is multiplied."""
LABELS_PER_RESCORE = 4
"""An example that would rescore more than one label in this many is left to exact scoring."""
FORBIDDEN_RESCORE_GAP = 5.0
"""A forbidden label that is this close to the best logit so far counts enough to be scored exactly."""

_ERROR_PER_SCALE = ERROR_DEVIATIONS / math.sqrt(12)  # Rounding to an integer has the variance 1 / 12.


@not_inlined
def start_example(example: int, work: Workspace, index: SearchIndex, label_count: int) -> None:
    """Centre and quantise an example's query, and forget all that was found for it."""
    state = work.state[example]
    centred = work.centred[example]
    width = work.queries.shape[1]
    shift = float32(0)
    for column in range(width):
        value = work.queries[example, column] - index.vectors[TYPICAL_QUERY, column]
        shift += value * index.vectors[MEAN_ROW, column]
        centred[column] = value * index.vectors[QUANTISED_COLUMNS, column]
    scale, correction, norm = quantise_query(centred[:width], work.int8_queries[example])

    state[QUERY_SCALE] = scale
    state[QUERY_CORRECTION] = correction
    state[LOGIT_SHIFT] = shift
    state[SCORE_STD] = norm / math.sqrt(width)
    state[BEST_LOWER_BOUND] = NO_SCORE
    state[RUNNING_MAX] = NO_SCORE
    state[RUNNING_SUM] = 0
    state[FORBIDDEN_MAX] = NO_SCORE
    state[FORBIDDEN_SUM] = 0
    work.counters[example, CANDIDATE_COUNT] = 0
    work.counters[example, BUDGET] = label_count // LABELS_PER_RESCORE if math.isfinite(norm + shift) else -1
    for rank in range(work.top_logits.shape[1]):
        work.lower_bounds[example, rank] = NO_SCORE
        work.top_logits[example, rank] = NO_SCORE
        work.top_labels[example, rank] = -1
    for lane in range(LANES):
        work.rejected_mass[example, lane] = 0
        work.forbidden_mass[example, lane] = 0


@not_inlined
def _add_to_logsumexp(score: float32, state: Array, max_column: int, sum_column: int) -> None:
    if score > state[max_column]:
        state[sum_column] = state[sum_column] * math.exp(state[max_column] - score) + 1
        state[max_column] = score
    else:
        state[sum_column] += math.exp(score - state[max_column])


@inlined
def add_to_normaliser(score: float32, state: Array) -> None:
    """Add a logit to an example's online logsumexp."""
    _add_to_logsumexp(score, state, np.int64(RUNNING_MAX), np.int64(RUNNING_SUM))


@inlined
def add_to_forbidden(score: float32, state: Array) -> None:
    """Add a logit to the online logsumexp of an example's forbidden labels."""
    _add_to_logsumexp(score, state, np.int64(FORBIDDEN_MAX), np.int64(FORBIDDEN_SUM))


@not_inlined
def _exact_logit(label: int, example: int, work: Workspace, weights: WeightArrays) -> float32:
    product = row_dot(weights.rows, label, work.queries, example)
    return logit(product, weights, label) - work.state[example, LOGIT_SHIFT]


@not_inlined
def score_exactly(label: int, example: int, work: Workspace, weights: WeightArrays) -> None:
    """Add a label's exact logit to an example's top k and to its normaliser."""
    score = _exact_logit(np.int64(label), example, work, weights)
    if score > work.top_logits[example, 0] and score > NO_SCORE / 2:
        replace_min(work.top_logits, work.top_labels, example, work.top_logits.shape[1], score, label)
    add_to_normaliser(score, work.state[example])


@not_inlined
def rescore(example: int, work: Workspace, weights: WeightArrays, index: SearchIndex) -> None:
    """Give exact logits to the candidates that may be in the top k, and empty the list of candidates.

    The first sweep takes those whose lower bounds reach the threshold. Their exact logits raise it, which may rule out
    others. The second takes those whose upper bounds still reach it.
    """
    candidates = work.candidate_logits[example]
    for sweep in range(2):
        is_last_sweep = sweep == 1
        threshold = max(work.lower_bounds[example, 0], work.top_logits[example, 0])
        # List the rows before scoring any, so that they have time to reach the cache.
        listed = 0
        for candidate in range(work.counters[example, CANDIDATE_COUNT]):
            approximate = candidates[candidate, 0]
            upper_bound = candidates[candidate, 1]
            bound = upper_bound if is_last_sweep else 2 * approximate - upper_bound
            if bound >= threshold:
                slot = work.candidate_slots[example, candidate]
                work.scratch_ids[0, listed] = slot
                listed += 1
                # The next sweep must pass over it.
                candidates[candidate, 0] = -np.inf
                candidates[candidate, 1] = -np.inf
                prefetch(index.labels, slot)
                prefetch(index.probe_logits, 2 * slot)
            elif is_last_sweep and upper_bound > NO_SCORE:
                add_to_normaliser(approximate, work.state[example])

        for position in range(listed):
            label = index.labels[divmod(work.scratch_ids[0, position], LANES)]
            prefetch(weights.bias, label)
            prefetch_row(weights.rows, label)
        for position in range(listed):
            tile, lane = divmod(work.scratch_ids[0, position], LANES)
            label = index.labels[tile, lane]
            if len(index.probe_logits):
                probe_logit = logit(row_dot(weights.rows, label, index.vectors, PROBE), weights, label)
                change = abs(probe_logit - index.probe_logits[tile, lane, 0])
                if not change <= index.probe_logits[tile, lane, 1]:  # NaN counts as a change.
                    work.counters[example, STATUS] = EDITED
            score_exactly(label, example, work, weights)
        work.counters[example, BUDGET] -= listed
    work.counters[example, CANDIDATE_COUNT] = 0


@not_inlined
def _add_candidates(
    tile: int, lane_mask: int, example: int, work: Workspace, weights: WeightArrays, index: SearchIndex
) -> None:
    """Make candidates of some of a tile's labels. `work.scratch_lanes` has its approximate logits and upper bounds."""
    if work.counters[example, CANDIDATE_COUNT] + LANES > work.candidate_slots.shape[1]:
        rescore(example, work, weights, index)
    old_kth_bound = work.lower_bounds[example, 0]
    while lane_mask:
        lane = first_bit(lane_mask)
        lane_mask &= lane_mask - 1
        candidate = work.counters[example, CANDIDATE_COUNT]
        approximate = work.scratch_lanes[0, lane]
        upper_bound = work.scratch_lanes[1, lane]
        work.candidate_logits[example, candidate, 0] = approximate
        work.candidate_logits[example, candidate, 1] = upper_bound
        work.candidate_slots[example, candidate] = tile * LANES + lane
        work.counters[example, CANDIDATE_COUNT] = candidate + 1
        lower_bound = 2 * approximate - upper_bound
        if lower_bound > work.lower_bounds[example, 0]:
            replace_min(work.lower_bounds, work.scratch_ids[1:], example, work.lower_bounds.shape[1], lower_bound, 0)
            work.state[example, BEST_LOWER_BOUND] = max(work.state[example, BEST_LOWER_BOUND], lower_bound)

    # The rejected labels' mass is relative to the k-th lower bound, which may have risen.
    rescaling = math.exp(old_kth_bound - work.lower_bounds[example, 0])
    store(work.rejected_mass, example * LANES, load(work.rejected_mass, example * LANES) * rescaling)
    store(work.forbidden_mass, example * LANES, load(work.forbidden_mass, example * LANES) * rescaling)


@not_inlined
def _add_high_forbidden(
    tile: int, lane_mask: int, example: int, work: Workspace, weights: WeightArrays, index: SearchIndex
) -> None:
    """Add some of a tile's labels to the forbidden logsumexp. `work.scratch_lanes` has its approximate logits."""
    state = work.state[example]
    logits = load(work.scratch_lanes, 0)
    near_lanes = lane_mask & above(logits, state[FORBIDDEN_MAX] - float32(FORBIDDEN_RESCORE_GAP))
    if lane_mask != near_lanes:
        state[FORBIDDEN_SUM] += total(exp(keep_lanes(logits, lane_mask & ~near_lanes) - state[FORBIDDEN_MAX]))
    while near_lanes:
        lane = first_bit(near_lanes)
        near_lanes &= near_lanes - 1
        score = work.scratch_lanes[0, lane]
        if score > max(state[FORBIDDEN_MAX], state[BEST_LOWER_BOUND]) - FORBIDDEN_RESCORE_GAP:
            score = _exact_logit(np.int64(index.labels[tile, lane]), example, work, weights)
        add_to_forbidden(score, state)


@inlined
def score_tile(
    products: Vector,
    tile: int,
    direction_score: float32,
    example: int,
    mask: Array,
    work: Workspace,
    weights: WeightArrays,
    index: SearchIndex,
) -> None:
    """Give a tile's labels approximate logits, and make candidates of those that may be in the top k.

    Args:
        products: Those of the labels' residuals with the int8 query.
        tile: Counted from the first tile of labels.
        direction_score: The query's product with the direction of the labels' group.
        mask: `[labels]`, nonzero where a label is allowed; or empty if all are.
    """
    state = work.state[example]
    terms = index.label_terms
    at = tile * terms.shape[1] * LANES
    residual_scales = load_bfloat16(terms, at + BFLOAT16_TERMS * LANES)
    projections = load_bfloat16(terms, at + BFLOAT16_TERMS * LANES + LANES // 2)
    residual_scores = (products + state[QUERY_CORRECTION]) * residual_scales * state[QUERY_SCALE]
    logits = residual_scores + projections * direction_score + load(terms, at + OFFSET * LANES)
    for outlier in range(len(index.outlier_columns)):
        column = index.outlier_columns[outlier]
        value = work.queries[example, column] - index.vectors[TYPICAL_QUERY, column]
        logits = logits + load(terms, at + (FIRST_OUTLIER + outlier) * LANES) * value

    # Rounding the residual and the query puts an error in their product, and the latter in the direction's score too.
    error_per_column = state[SCORE_STD] + float32(TYPICAL_INT4) * state[QUERY_SCALE]
    residual_errors = residual_scales * (error_per_column * math.sqrt(float32(work.queries.shape[1])))
    direction_errors = max(projections, projections * -1) * state[QUERY_SCALE]
    upper_bounds = logits + (residual_errors + direction_errors) * float32(_ERROR_PER_SCALE)

    kth_bound = work.lower_bounds[example, 0]
    candidate_lanes = above(upper_bounds, kth_bound)
    rejected_mass = exp(keep_lanes(logits, ~candidate_lanes) - kth_bound)
    allowed = ALL_LANES
    if (len(mask) or work.exclusions.shape[1]) and not work.counters[example, IS_SPARSE]:
        allowed = allowed_lanes(tile, mask, work.exclusions[example], index.labels)
    if allowed != ALL_LANES:  # The forbidden labels are summed apart, for the normaliser of all labels.
        forbidden_mass = max(keep_lanes(rejected_mass, ~allowed), 0)
        store(work.forbidden_mass, example * LANES, load(work.forbidden_mass, example * LANES) + forbidden_mass)
        rejected_mass = rejected_mass - forbidden_mass
        if candidate_lanes & ~allowed:
            store(work.scratch_lanes, 0, logits)
            _add_high_forbidden(tile, candidate_lanes & ~allowed, example, work, weights, index)
        candidate_lanes &= allowed
    store(work.rejected_mass, example * LANES, load(work.rejected_mass, example * LANES) + rejected_mass)
    if candidate_lanes and work.counters[example, BUDGET] >= 0:
        store(work.scratch_lanes, 0, logits)
        store(work.scratch_lanes, LANES, upper_bounds)
        _add_candidates(tile, candidate_lanes, example, work, weights, index)
