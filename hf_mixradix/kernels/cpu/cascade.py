"""A tree's search for many labels on a CPU, as one compiled function.

The best hundred labels lie in too many groups for `search` to skip any. So this makes each label cheaper instead:

1. Groups are taken in rounds, the likeliest first, and each round doubles their number. The search ends after a round
   that adds next to nothing to the best `k`, so rows that are grouped badly cost time and not accuracy.
2. A round's labels are scored from one bit a weight.
3. Those that may be among the best `k` are *candidates*, and are scored from int8 rows.
4. The best `k` of these, and a few more, are scored from the tree's own rows.

Each label's last score goes into the softmax's normaliser. `cascade_scoring` has the last three steps, and
`cascade_data` describes the arrays.
"""

import math

import numpy as np
from numpy import float32

from .cascade_data import (
    DIRECTION_SCALE,
    LOG_MASS,
    MEAN_LENGTH,
    USUAL_GROUP_TILES,
    VARIANCE,
    CascadeIndex,
    CascadeWorkspace,
)
from .cascade_scoring import rescore_best, scan_tiles
from .compiling import Array, inlined, lean, not_inlined
from .exact import project, write_results
from .four_bits import multiply_tile, quantise_query
from .masks import count_allowed, fill_table
from .rescoring import add_to_forbidden, add_to_normaliser
from .search_data import (
    EDITED,
    FORBIDDEN_MAX,
    FORBIDDEN_SUM,
    FOUND,
    GAVE_UP,
    LOGIT_SHIFT,
    NO_SCORE,
    RUNNING_MAX,
    RUNNING_SUM,
    WeightArrays,
)
from .sign_bits import fill_lookup_tables
from .simd import LANES, above, count_bits, exp, first_bit, keep_lanes, load, store, total

# Tuned for 99% of the best 100, on wordnet's MiniLM features and on 120,000 synthetic labels.
LAST_ROUND_SHARE = 0.01
MIN_LAST_ROUND_LABELS = 32
"""The last round adds at most this share of the best `k`, though it has this many allowed labels for each of them."""

# Chosen by hand.
FIRST_ROUND_GROUPS = 4
MAX_BISECTIONS = 24
MAX_OVERSHOOT = 1.25
"""A round may have this many times the groups that were asked for."""


@not_inlined
def _score_groups(example: int, work: CascadeWorkspace, index: CascadeIndex) -> None:
    """Write an example's `direction_scores` and `log_masses`."""
    scale, correction, norm = work.query_terms[example]
    half_variance = norm * norm / float32(2 * work.queries.shape[1])
    terms = index.group_terms
    for tile in range(len(terms)):
        at = tile * terms.shape[1] * LANES
        products = load(work.products, (tile * work.products.shape[1] + example) * LANES)
        scores = (products + correction) * load(terms, at + DIRECTION_SCALE * LANES) * scale
        # The logits in a group are taken to be normal, and the mean of their exp is then exp(mean + variance / 2).
        log_masses = load(terms, at + LOG_MASS * LANES) + load(terms, at + VARIANCE * LANES) * half_variance
        store(work.direction_scores, tile * LANES, scores)
        store(work.log_masses, tile * LANES, scores * load(terms, at + MEAN_LENGTH * LANES) + log_masses)


@not_inlined
def _extremes(values: Array, scratch: Array) -> tuple[float32, float32]:
    """Return the lowest and the highest of the values that are not `NO_SCORE`."""
    maxima = negated_minima = keep_lanes(load(values, 0), 0)  # `NO_SCORE` in every lane.
    for first in range(0, len(values), LANES):
        vector = load(values, first)
        maxima = max(maxima, vector)
        negated_minima = max(negated_minima, keep_lanes(vector * -1, above(vector, NO_SCORE / 2)))
    store(scratch, 0, negated_minima)
    store(scratch, LANES, maxima)
    lowest = -NO_SCORE
    highest = NO_SCORE
    for lane in range(LANES):
        lowest = min(lowest, -scratch[lane])
        highest = max(highest, scratch[LANES + lane])
    return lowest, highest


@not_inlined
def _cutoff(values: Array, count: int, lowest: float32, highest: float32) -> float32:
    """Return a number that at least `count` values are above, and not many more. A bisection is quicker than a sort."""
    cutoff = NO_SCORE / float32(2)
    for _ in range(MAX_BISECTIONS):
        middle = (lowest + highest) / float32(2)
        count_above = 0
        for first in range(0, len(values), LANES):
            count_above += count_bits(above(load(values, first), middle))
        if count_above < count:
            highest = middle
            continue
        cutoff = lowest = middle
        if count_above <= MAX_OVERSHOOT * count:
            break
    return cutoff


@inlined
def _choose_group(group: int, tile_count: int, work: CascadeWorkspace, index: CascadeIndex) -> int:
    """Add a group's tiles to the `tile_count` that are in `work.chosen`, and return the new count."""
    work.log_masses[np.uintp(group)] = NO_SCORE
    first = index.first_tiles[np.uintp(group)]
    size = index.first_tiles[np.uintp(group + 1)] - first
    # Most groups then take one turn of the loop, which the processor can predict. Later ones overwrite the excess.
    for done in range(0, size, USUAL_GROUP_TILES):
        for tile in range(USUAL_GROUP_TILES):
            work.chosen[0, np.uintp(tile_count + done + tile)] = first + done + tile
            work.chosen[1, np.uintp(tile_count + done + tile)] = group
    return tile_count + size


@not_inlined
def _search_in_rounds(
    example: int, mask: Array, allowed_count: int, with_unmasked: bool, work: CascadeWorkspace, index: CascadeIndex
) -> None:
    """Fill the heap of the best int8 logits, and put all other labels into the normalisers."""
    k = work.best_logits.shape[1]
    log_masses = work.log_masses
    table_terms = fill_lookup_tables(work.padded_query, work.lookup_tables)
    _score_groups(example, work, index)
    lowest, highest = _extremes(log_masses, work.upper_bounds)
    cutoff = highest
    chosen_groups = seen = 0
    while cutoff >= lowest:
        cutoff = _cutoff(log_masses, max(FIRST_ROUND_GROUPS, chosen_groups), lowest, cutoff)
        tile_count = np.int64(0)
        for first in range(0, len(log_masses), LANES):
            lane_mask = above(load(log_masses, first), cutoff)
            chosen_groups += count_bits(lane_mask)
            while lane_mask:
                tile_count = _choose_group(first + first_bit(lane_mask), tile_count, work, index)
                lane_mask &= lane_mask - 1
        scanned, entered = scan_tiles(tile_count, example, mask, with_unmasked, table_terms, work, index)
        # A round with few allowed labels says little about the later ones.
        is_telling = scanned >= max(MIN_LAST_ROUND_LABELS * k, seen // 2)
        seen += scanned
        if is_telling and entered <= LAST_ROUND_SHARE * k:
            break

    tile_count = np.int64(0)
    for group in index.strays:
        if log_masses[group] > NO_SCORE:
            tile_count = _choose_group(group, tile_count, work, index)
    scan_tiles(tile_count, example, mask, with_unmasked, table_terms, work, index)

    # The groups that were skipped add their estimates.
    if cutoff >= lowest:
        skipped_mass = float32(0)
        for first in range(0, len(log_masses), LANES):
            skipped_mass += total(exp(load(log_masses, first) - cutoff))
        allowed_share = allowed_count / len(index.slots)
        skipped = cutoff + work.state[LOGIT_SHIFT]
        add_to_normaliser(skipped + math.log(skipped_mass * allowed_share), work.state)
        add_to_forbidden(skipped + math.log(skipped_mass * (1 - allowed_share)), work.state)


@not_inlined
def _start_example(example: int, work: CascadeWorkspace, index: CascadeIndex) -> None:
    """Take up an example's query, and forget what was found for the one before."""
    shift = float32(0)
    for column in range(work.queries.shape[1]):
        work.padded_query[column] = work.queries[example, column]
        shift += work.queries[example, column] * index.mean_row[column]
    work.state[LOGIT_SHIFT] = shift
    work.state[RUNNING_MAX] = work.state[FORBIDDEN_MAX] = NO_SCORE
    work.state[RUNNING_SUM] = work.state[FORBIDDEN_SUM] = 0
    for rank in range(work.best_logits.shape[1]):
        work.best_logits[0, rank] = NO_SCORE
        work.best_labels[0, rank] = -1


@lean
def cascade(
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
    work: CascadeWorkspace,
    weights: WeightArrays,
    index: CascadeIndex,
) -> None:
    """Write each example's top k, normaliser and status. `exact.ExactSearch.run` describes the arguments."""
    state = work.state
    batch_size = len(work.queries)
    for start in range(0, len(features), batch_size):
        n = min(batch_size, len(features) - start)
        project(features[start : start + n], weights, work.centred, work.queries)
        for example in range(n):
            for column, term in enumerate(quantise_query(work.queries[example], work.int8_queries[example])):
                work.query_terms[example, column] = term
        for tile in range(len(index.directions)):
            multiply_tile(index.directions, tile, work.int8_queries, work.examples[:n], work.products[tile])

        allowed_count = 0
        for example in range(n):
            output = start + example
            mask = masks[mask_ids[output]]
            if not example or len(masks) > 1:
                allowed_count = count_allowed(mask, len(weights.bias))
            _start_example(example, work, index)
            if not math.isfinite(work.query_terms[example, 2]):
                statuses[output] = GAVE_UP
                continue
            fill_table(work.exclusions, excluded[output], index.slots)
            _search_in_rounds(example, mask, allowed_count, with_unmasked, work, index)
            statuses[output] = EDITED if rescore_best(example, work, weights, index) else FOUND

            normaliser = state[RUNNING_MAX] + math.log(state[RUNNING_SUM])
            write_results(work.top_logits, work.top_labels, 0, normaliser, log_probs[output], labels[output])
            normalisers[output] = normaliser
            if with_unmasked:
                add_to_forbidden(normaliser, state)
                unmasked_normalisers[output] = state[FORBIDDEN_MAX] + math.log(state[FORBIDDEN_SUM])
