"""A tree's top-k search on a CPU, as one compiled function.

The adaptive search chooses groups as `bounds` explains, and the full scan takes them all. Either way `rescoring` scores
their labels. `search_data` describes the arrays.
"""

import math

from numpy import float32

from ..bounds import FULL_SCAN_SHARE, SLACK_DEVIATIONS, THRESHOLD_LIFT
from .compiling import CACHE_LINE, Array, inlined, lean, not_inlined
from .exact import project, write_results
from .four_bits import multiply_tile
from .int4_products import tile_products
from .rescoring import add_to_forbidden, add_to_normaliser, rescore, score_exactly, score_tile, start_example
from .search_data import (
    ALLOWED_SHARE,
    BEST_LOWER_BOUND,
    BUDGET,
    CEILING,
    DIRECTION_SCALE,
    DIRECTION_SCORE,
    FIRST_OUTLIER,
    FORBIDDEN_MAX,
    FORBIDDEN_SUM,
    FOUND,
    GAVE_UP,
    INVERSE_EARLY_STOP_SLOPE,
    INVERSE_SLOPE,
    IS_SPARSE,
    LOG_MASS,
    LOGIT_SHIFT,
    MEAN_LENGTH,
    NO_SCORE,
    NODE_BOUND,
    NODE_LOG_MASS,
    NODE_VALUES,
    QUERY_CORRECTION,
    QUERY_SCALE,
    RUNNING_MAX,
    RUNNING_SUM,
    SCORE_STD,
    STATUS,
    VARIANCE,
    SearchIndex,
    WeightArrays,
    Workspace,
)
from .simd import LANES, Vector, above, count_bits, exp, first_bit, keep_lanes, load, prefetch, store, total

# Chosen by hand.
BEST_FIRST_ROUNDS = 3
BEST_FIRST_NODES = 8
"""The adaptive search's first rounds visit about this many of the likeliest nodes, which raises the threshold."""
MANY_GROUPS = 512
"""Beyond this many, scattered reads are slow, and a query gets a full scan at half of `FULL_SCAN_SHARE`."""
SPARSE_MASK_RATIO = 32
"""A mask that allows under one label in this many has them scored exactly, one by one."""

# Chosen on an n-gram model of icd10cm, with its test texts and with single words from them.
CLEAR_LEAD = 3.0
"""An input whose best logit leads the k-th by less is vague, as one word often is. The labels that suit it lie in many
groups, whose directions say little of it, so an early stop misses them."""
MAX_REPEATED_BYTES = 2**22
"""Vague inputs are searched again only in a four-bit copy of up to this size. In a larger one that costs too much."""


@inlined
def _node_index(position: int, value: int) -> int:
    """Return the flat index of `work.nodes[position, value]`."""
    return (NODE_VALUES * position + value) * LANES


@inlined
def _score_nodes(
    products: Vector, tile: int, state: Array, early_stop_margin: float, terms: Array, nodes: Array, position: int
) -> None:
    """Write `nodes[position]` for a tile of nodes, given their directions' products with the int8 query."""
    at = tile * terms.shape[1] * LANES
    std = state[SCORE_STD]
    scores = (products + state[QUERY_CORRECTION]) * load(terms, at + DIRECTION_SCALE * LANES) * state[QUERY_SCALE]
    slope_term = INVERSE_EARLY_STOP_SLOPE if early_stop_margin else INVERSE_SLOPE
    best_row_scores = max(scores + float32(SLACK_DEVIATIONS) * std, 0) * load(terms, at + slope_term * LANES)
    # The logits in a group are taken to be normal, and the mean of their exp is then exp(mean + variance / 2).
    log_masses = load(terms, at + LOG_MASS * LANES) + load(terms, at + VARIANCE * LANES) * (std * std / 2)
    store(nodes, _node_index(position, DIRECTION_SCORE), scores)
    store(nodes, _node_index(position, NODE_BOUND), best_row_scores + load(terms, at + CEILING * LANES))
    store(nodes, _node_index(position, NODE_LOG_MASS), scores * load(terms, at + MEAN_LENGTH * LANES) + log_masses)


@not_inlined
def _choose_nodes(
    nodes: Array, scored_tiles: int, threshold: float, best_first: bool, chosen: Array, scratch: Array
) -> int:
    """List in `chosen` the nodes that may hold a label above the threshold, and return how many.

    With `best_first`, list only the likeliest few of them.
    """
    cutoff = NO_SCORE
    if best_first:
        # In place of a sort, take each lane's likeliest node, and cut off below the best few of those 16.
        lane_maxima = keep_lanes(load(nodes, 0), 0)  # `NO_SCORE` in every lane.
        for position in range(scored_tiles):
            needed = above(load(nodes, _node_index(position, NODE_BOUND)), threshold)
            log_masses = load(nodes, _node_index(position, NODE_LOG_MASS))
            lane_maxima = max(lane_maxima, keep_lanes(log_masses, needed))
        store(scratch, 0, lane_maxima)
        for lane in range(LANES):
            if count_bits(above(lane_maxima, scratch[0, lane])) >= BEST_FIRST_NODES:
                cutoff = max(cutoff, scratch[0, lane])

    count = 0
    for position in range(scored_tiles):
        needed = above(load(nodes, _node_index(position, NODE_BOUND)), threshold)
        likely = above(load(nodes, _node_index(position, NODE_LOG_MASS)), cutoff)
        lane_mask = needed & likely
        while lane_mask:
            chosen[count] = position * LANES + first_bit(lane_mask)
            count += 1
            lane_mask &= lane_mask - 1
    return count


@not_inlined
def _adaptive_search(
    example: int, mask: Array, early_stop_margin: float, work: Workspace, weights: WeightArrays, index: SearchIndex
) -> bool:
    """Score as many groups as an example needs. Return False if it needs so many that a full scan is better."""
    nodes = work.nodes
    node_tiles = work.node_tiles
    chosen = work.chosen_nodes
    spans = index.child_spans
    state = work.state[example]
    k = work.top_logits.shape[1]
    first_label_tile = len(index.node_terms)
    tile_bytes = index.tiles.strides[0]

    for tile in range(index.root_tiles):
        node_tiles[tile] = tile
        products = load(work.products, (tile * work.products.shape[1] + example) * LANES)
        _score_nodes(products, tile, state, early_stop_margin, index.node_terms, nodes, tile)
    scored_tiles = index.root_tiles
    visited_groups = 0
    best_first_rounds = BEST_FIRST_ROUNDS + k // LANES

    while True:
        kth_bound = work.lower_bounds[example, 0]
        threshold = kth_bound + min(
            (state[BEST_LOWER_BOUND] - kth_bound) / 2, float32(THRESHOLD_LIFT) / k * state[SCORE_STD]
        )
        lead_over_chance = max(0, threshold - index.median_offset - index.chance_lead * state[SCORE_STD])
        threshold += float32(early_stop_margin * lead_over_chance)
        count = _choose_nodes(nodes, scored_tiles, threshold, best_first_rounds > 0, chosen, work.scratch_lanes)
        best_first_rounds -= 1
        if not count:
            break
        if early_stop_margin and best_first_rounds < 0 and state[FORBIDDEN_MAX] > state[BEST_LOWER_BOUND]:
            break  # `_search_example` will start again.

        for i in range(count):
            first_child = spans[node_tiles[chosen[i] // LANES], chosen[i] % LANES, 0]
            if first_child >= first_label_tile:
                visited_groups += 1
        max_groups = min(FULL_SCAN_SHARE * index.group_count, max(FULL_SCAN_SHARE / 2 * index.group_count, MANY_GROUPS))
        if visited_groups > max_groups:
            return False

        for i in range(count):
            position, lane = divmod(chosen[i], LANES)
            next_node = chosen[min(i + 1, count - 1)]
            first_child = spans[node_tiles[position], lane, 0]
            children_end = spans[node_tiles[position], lane, 1]
            # A node that has been visited is not chosen again, and its estimate stays out of the normaliser.
            nodes[position, NODE_BOUND, lane] = NO_SCORE
            nodes[position, NODE_LOG_MASS, lane] = NO_SCORE
            for tile in range(first_child, children_end):
                next_tile = tile + 1
                if next_tile >= children_end:
                    next_tile = spans[node_tiles[next_node // LANES], next_node % LANES, 0]
                for byte in range(0, tile_bytes, CACHE_LINE):
                    prefetch(index.tiles, next_tile * tile_bytes + byte)
                next_terms = (next_tile - first_label_tile) * index.label_terms.shape[1]
                for term in range(FIRST_OUTLIER):
                    prefetch(index.label_terms, (next_terms + term) * LANES)

                products = tile_products(index.tiles, tile, work.int8_queries, (example,))[0]
                if tile < first_label_tile:  # The groups of a region.
                    _score_nodes(products, tile, state, early_stop_margin, index.node_terms, nodes, scored_tiles)
                    node_tiles[scored_tiles] = tile
                    scored_tiles += 1
                else:
                    direction_score = nodes[position, DIRECTION_SCORE, lane]
                    score_tile(products, tile - first_label_tile, direction_score, example, mask, work, weights, index)

    # The nodes that were skipped add their estimates to the normaliser.
    best = state[BEST_LOWER_BOUND]
    skipped_mass = exp(load(nodes, _node_index(0, NODE_LOG_MASS)) - best)
    for position in range(1, scored_tiles):
        skipped_mass = skipped_mass + exp(load(nodes, _node_index(position, NODE_LOG_MASS)) - best)
    add_to_normaliser(best + math.log(total(skipped_mass) * state[ALLOWED_SHARE]), state)
    if state[ALLOWED_SHARE] < 1:
        add_to_forbidden(best + math.log(total(skipped_mass) * (1 - state[ALLOWED_SHARE])), state)
    return True


@not_inlined
def _search_example(
    example: int, mask: Array, early_stop_margin: float, work: Workspace, weights: WeightArrays, index: SearchIndex
) -> bool:
    """Do `_adaptive_search`, and again without the early stop if that cannot be trusted for this example."""
    if not _adaptive_search(example, mask, early_stop_margin, work, weights, index):
        return False
    best = work.state[example, BEST_LOWER_BOUND]
    is_vague = best - work.lower_bounds[example, 0] < CLEAR_LEAD and index.tiles.size <= MAX_REPEATED_BYTES
    best_is_forbidden = work.state[example, FORBIDDEN_MAX] > best
    if not early_stop_margin or not (is_vague or best_is_forbidden):
        return True
    start_example(example, work, index, len(weights.bias))
    return _adaptive_search(example, mask, 0.0, work, weights, index)


@not_inlined
def _full_scan(
    examples: Array, masks: Array, mask_ids: Array, work: Workspace, weights: WeightArrays, index: SearchIndex
) -> None:
    """Score every group for some examples, which share each read of a tile."""
    first_label_tile = len(index.node_terms)
    spans = index.child_spans
    for node_tile in range(first_label_tile):
        multiply_tile(index.tiles, node_tile, work.int8_queries, examples, work.products[0])
        for lane in range(LANES):
            # For a region, whose children are nodes, this range is empty.
            for tile in range(max(spans[node_tile, lane, 0], first_label_tile), spans[node_tile, lane, 1]):
                multiply_tile(index.tiles, tile, work.int8_queries, examples, work.products[1])
                for i, example in enumerate(examples):
                    scale = index.node_terms[node_tile, DIRECTION_SCALE, lane] * work.state[example, QUERY_SCALE]
                    direction_score = (work.products[0, i, lane] + work.state[example, QUERY_CORRECTION]) * scale
                    products = load(work.products[1], i * LANES)
                    mask = masks[mask_ids[example]]
                    score_tile(products, tile - first_label_tile, direction_score, example, mask, work, weights, index)


@not_inlined
def _count_allowed(mask: Array, label_count: int) -> int:
    if not len(mask):
        return label_count
    count = 0
    for label in range(len(mask)):
        count += int(mask[label] != 0)
    return count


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
        start_example(example, work, index, len(weights.bias))
        for label in range(len(weights.bias)):
            if not len(mask) or mask[label]:
                score_exactly(label, example, work, weights)
        return state[RUNNING_MAX] + math.log(state[RUNNING_SUM]), normaliser
    if not len(mask):
        return normaliser, normaliser
    add_to_forbidden(kth_bound + math.log(total(load(work.forbidden_mass, example * LANES))), state)
    add_to_forbidden(normaliser, state)
    return normaliser, state[FORBIDDEN_MAX] + math.log(state[FORBIDDEN_SUM])


@lean
def search(
    features: Array,
    mask_ids: Array,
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
    examples = work.examples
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
        if not full_scan:
            for tile in range(index.root_tiles):
                multiply_tile(index.tiles, tile, work.int8_queries, examples[:n], work.products[tile])

        # Search for each example by itself, or list it in `examples` for a full scan.
        scan_count = 0
        allowed = 0
        for example in range(n):
            mask = masks[mask_ids[start + example]]
            if not example or len(masks) > 1:
                allowed = _count_allowed(mask, label_count)
            is_sparse = allowed <= max(k, label_count // SPARSE_MASK_RATIO)
            work.counters[example, IS_SPARSE] = is_sparse
            work.state[example, ALLOWED_SHARE] = 1 if is_sparse else allowed / label_count
            if work.counters[example, BUDGET] < 0 or (is_sparse and not with_unmasked):
                continue
            if full_scan or not _search_example(example, mask, early_stop_margin, work, weights, index):
                start_example(example, work, index, label_count)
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
