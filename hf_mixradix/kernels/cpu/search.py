"""A tree's top-k search on a CPU, as one compiled function.

`adaptive` chooses groups, or else a full scan takes them all. Either way `rescoring` scores their labels.
`search_data` describes the arrays.
"""

import math

from numpy import float32

from .adaptive import adaptive_search, note_visited
from .compiling import Array, lean, not_inlined
from .exact import project, write_results
from .four_bits import multiply_tile
from .masks import count_allowed, fill_table, is_excluded, list_allowed
from .rescoring import add_to_forbidden, add_to_normaliser, rescore, score_exactly, score_tile, start_example
from .search_data import (
    ALLOWED_SHARE,
    BUDGET,
    DIRECTION_SCALE,
    FORBIDDEN_MAX,
    FORBIDDEN_SUM,
    FOUND,
    GAVE_UP,
    IS_SPARSE,
    LOGIT_SHIFT,
    QUERY_CORRECTION,
    QUERY_SCALE,
    RUNNING_MAX,
    RUNNING_SUM,
    STATUS,
    SearchIndex,
    WeightArrays,
    Workspace,
)
from .simd import LANES, load, total
from .tables import prefetch_row

# Chosen by hand.
SPARSE_MASK_RATIO = 32
"""A mask that allows under one label in this many has them scored exactly, one by one."""
ROWS_AHEAD = 4
"""How many of those rows are on their way to the cache."""


@not_inlined
def _full_scan(
    examples: Array, masks: Array, mask_ids: Array, work: Workspace, weights: WeightArrays, index: SearchIndex
) -> None:
    """Score every group that some examples have not visited yet. They share each read of a tile."""
    first_label_tile = len(index.node_terms)
    spans = index.child_spans
    waiting = work.examples[1]
    positions = work.examples[2]
    for node_tile in range(first_label_tile):
        multiply_tile(index.tiles, node_tile, work.int8_queries, examples, work.products[0])
        for lane in range(LANES):
            count = 0
            for position, example in enumerate(examples):
                waiting[count] = example
                positions[count] = position
                is_visited = work.visited_lanes[example, node_tile] & (1 << lane)
                count += int(not is_visited)
            # For a region, whose children are nodes, this range is empty.
            for tile in range(max(spans[node_tile, lane, 0], first_label_tile), spans[node_tile, lane, 1]):
                multiply_tile(index.tiles, tile, work.int8_queries, waiting[:count], work.products[1])
                for i in range(count):
                    example = waiting[i]
                    state = work.state[example]
                    scale = index.node_terms[node_tile, DIRECTION_SCALE, lane] * state[QUERY_SCALE]
                    direction_score = (work.products[0, positions[i], lane] + state[QUERY_CORRECTION]) * scale
                    products = load(work.products[1], i * LANES)
                    mask = masks[mask_ids[example]]
                    score_tile(products, tile - first_label_tile, direction_score, example, mask, work, weights, index)


@not_inlined
def _score_allowed(example: int, mask: Array, work: Workspace, weights: WeightArrays, index: SearchIndex) -> None:
    """Forget what was found for an example, and score each allowed label exactly."""
    label_count = len(weights.bias)
    start_example(example, work, index, label_count)
    listed = work.scratch_ids[0]
    start = 0
    while start < label_count:
        count, start = list_allowed(mask, label_count, start, listed)
        for i in range(-ROWS_AHEAD, count):
            if i + ROWS_AHEAD < count:
                prefetch_row(weights.rows, listed[i + ROWS_AHEAD])
            if i >= 0 and not is_excluded(work.exclusions[example], index.slots, listed[i]):
                score_exactly(listed[i], example, work, weights)


@not_inlined
def _finish(
    example: int, mask: Array, work: Workspace, weights: WeightArrays, index: SearchIndex
) -> tuple[float32, float32]:
    """Complete an example's top k. Return the logsumexp of the allowed labels' logits, and that of all labels'."""
    state = work.state[example]
    rescore(example, work, weights, index)
    kth_bound = work.lower_bounds[example, 0]
    add_to_normaliser(kth_bound + math.log(total(load(work.rejected_mass, example * LANES))), state)
    normaliser = state[RUNNING_MAX] + math.log(state[RUNNING_SUM])
    if work.counters[example, IS_SPARSE] and work.counters[example, BUDGET] >= 0:
        _score_allowed(example, mask, work, weights, index)
        return state[RUNNING_MAX] + math.log(state[RUNNING_SUM]), normaliser
    if not len(mask) and not work.exclusions.shape[1]:
        return normaliser, normaliser
    add_to_forbidden(kth_bound + math.log(total(load(work.forbidden_mass, example * LANES))), state)
    add_to_forbidden(normaliser, state)
    return normaliser, state[FORBIDDEN_MAX] + math.log(state[FORBIDDEN_SUM])


@lean
def search(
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
    work: Workspace,
    weights: WeightArrays,
    index: SearchIndex,
) -> None:
    """Write each example's top k, normaliser and status. `exact.ExactSearch.run` describes the arguments."""
    label_count = len(weights.bias)
    examples = work.examples[0]
    batch_size, k = work.top_logits.shape
    if len(index.outlier_columns):  # The summaries leave those columns out.
        full_scan = True

    for start in range(0, len(features), batch_size):
        n = min(batch_size, len(features) - start)
        project(features[start : start + n], weights, work.centred, work.queries)
        for example in range(n):
            examples[example] = example
            work.counters[example, STATUS] = FOUND
            start_example(example, work, index, label_count)
            fill_table(work.exclusions[example], excluded[start + example], index.slots)
        if not full_scan:
            for tile in range(index.root_tiles):
                multiply_tile(index.tiles, tile, work.int8_queries, examples[:n], work.products[tile])

        # Search for each example by itself, or list it in `examples` for a full scan.
        scan_count = 0
        allowed = 0
        for example in range(n):
            mask = masks[mask_ids[start + example]]
            if not example or len(masks) > 1:
                allowed = count_allowed(mask, label_count)
            is_sparse = allowed <= max(k, label_count // SPARSE_MASK_RATIO)
            work.counters[example, IS_SPARSE] = is_sparse
            work.state[example, ALLOWED_SHARE] = 1 if is_sparse else allowed / label_count
            if work.counters[example, BUDGET] < 0 or (is_sparse and not with_unmasked):
                continue
            if full_scan:
                note_visited(example, 0, work)
            if full_scan or not adaptive_search(example, mask, early_stop_margin, work, weights, index):
                examples[scan_count] = example
                scan_count += 1
        if scan_count:
            _full_scan(examples[:scan_count], masks, mask_ids[start:], work, weights, index)

        for example in range(n):
            output = start + example
            normaliser, unmasked_normaliser = _finish(example, masks[mask_ids[output]], work, weights, index)
            write_results(work.top_logits, work.top_labels, example, normaliser, log_probs[output], labels[output])
            normalisers[output] = normaliser + work.state[example, LOGIT_SHIFT]
            if with_unmasked:
                unmasked_normalisers[output] = unmasked_normaliser + work.state[example, LOGIT_SHIFT]
            status = work.counters[example, STATUS]
            if status == FOUND and (work.counters[example, BUDGET] < 0 or math.isnan(normaliser)):
                status = GAVE_UP
            statuses[output] = status
