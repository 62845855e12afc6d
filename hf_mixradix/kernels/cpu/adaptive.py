"""The adaptive search on a CPU: choosing the groups whose labels are scored, as `bounds` explains."""

import math

from numpy import float32

from ..bounds import FULL_SCAN_SHARE, SLACK_DEVIATIONS, THRESHOLD_LIFT
from .compiling import CACHE_LINE, Array, inlined, not_inlined
from .int4_products import tile_products
from .rescoring import add_to_forbidden, add_to_normaliser, score_tile
from .search_data import (
    ALLOWED_SHARE,
    BEST_LOWER_BOUND,
    CEILING,
    DIRECTION_SCALE,
    DIRECTION_SCORE,
    FIRST_OUTLIER,
    FORBIDDEN_MAX,
    INVERSE_EARLY_STOP_SLOPE,
    INVERSE_SLOPE,
    LOG_MASS,
    MEAN_LENGTH,
    NO_SCORE,
    NODE_BOUND,
    NODE_LOG_MASS,
    NODE_VALUES,
    QUERY_CORRECTION,
    QUERY_SCALE,
    SCORE_STD,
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
TILES_AHEAD = 3
"""How many tiles are on their way to the cache."""

# Chosen on an n-gram model of icd10cm, with its test texts and with single words from them.
CLEAR_LEAD = 3.0
"""An input whose best logit leads the k-th by less is vague, as one word often is. The labels that suit it lie in many
groups, whose directions say little of it, so an early stop misses them."""
MAX_BYTES_FOR_VAGUE = 2**22
"""Only in a four-bit copy of up to this size do vague inputs lose their early stop. Elsewhere it costs too much."""

Cursor = tuple[int, int]
"""A node's place in `Workspace.chosen_nodes`, and a tile's place among its children."""


@inlined
def _node_index(position: int, value: int) -> int:
    """Return the flat index of `work.nodes[position, value]`."""
    return (NODE_VALUES * position + value) * LANES


@inlined
def _node_bounds(scores: Vector, tile: int, state: Array, early_stop_margin: float, terms: Array) -> Vector:
    """Return the `NODE_BOUND` of a tile of nodes, given their directions' scores."""
    at = tile * terms.shape[1] * LANES
    slope_term = INVERSE_EARLY_STOP_SLOPE if early_stop_margin else INVERSE_SLOPE
    hopeful_scores = max(scores + float32(SLACK_DEVIATIONS) * state[SCORE_STD], 0)
    return hopeful_scores * load(terms, at + slope_term * LANES) + load(terms, at + CEILING * LANES)


@inlined
def _score_nodes(
    products: Vector, tile: int, state: Array, early_stop_margin: float, terms: Array, nodes: Array, position: int
) -> None:
    """Write `nodes[position]` for a tile of nodes, given their directions' products with the int8 query."""
    at = tile * terms.shape[1] * LANES
    std = state[SCORE_STD]
    scores = (products + state[QUERY_CORRECTION]) * load(terms, at + DIRECTION_SCALE * LANES) * state[QUERY_SCALE]
    # The logits in a group are taken to be normal, and the mean of their exp is then exp(mean + variance / 2).
    log_masses = load(terms, at + LOG_MASS * LANES) + load(terms, at + VARIANCE * LANES) * (std * std / 2)
    store(nodes, _node_index(position, DIRECTION_SCORE), scores)
    store(nodes, _node_index(position, NODE_BOUND), _node_bounds(scores, tile, state, early_stop_margin, terms))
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


@inlined
def _unvisited_lanes(nodes: Array, position: int) -> int:
    return above(load(nodes, _node_index(position, NODE_BOUND)), NO_SCORE)


@not_inlined
def _drop_early_stop(example: int, scored_tiles: int, work: Workspace, index: SearchIndex) -> None:
    """Give the nodes that have not been visited the bounds of a search without an early-stop margin."""
    for position in range(scored_tiles):
        scores = load(work.nodes, _node_index(position, DIRECTION_SCORE))
        bounds = _node_bounds(scores, work.node_tiles[position], work.state[example], 0.0, index.node_terms)
        store(work.nodes, _node_index(position, NODE_BOUND), keep_lanes(bounds, _unvisited_lanes(work.nodes, position)))


@inlined
def note_visited(example: int, scored_tiles: int, work: Workspace) -> None:
    """Record which nodes an example has visited, so that its full scan passes over them."""
    visited_lanes = work.visited_lanes[example]
    for tile in range(len(visited_lanes)):
        visited_lanes[tile] = 0
    for position in range(scored_tiles):
        visited_lanes[work.node_tiles[position]] = ~_unvisited_lanes(work.nodes, position)


@inlined
def _prefetch_tile(cursor: Cursor, count: int, work: Workspace, index: SearchIndex) -> Cursor:
    """Prefetch a child of one of the first `count` chosen nodes, and return the next cursor."""
    place, child = cursor
    if place >= count:
        return cursor
    position, lane = divmod(work.chosen_nodes[place], LANES)
    tile = index.child_spans[work.node_tiles[position], lane, 0] + child
    tile_bytes = index.tiles.strides[0]
    for byte in range(0, tile_bytes, CACHE_LINE):
        prefetch(index.tiles, tile * tile_bytes + byte)
    first_term = (tile - len(index.node_terms)) * index.label_terms.shape[1]
    for term in range(FIRST_OUTLIER):
        prefetch(index.label_terms, (first_term + term) * LANES)
    is_last = tile + 1 >= index.child_spans[work.node_tiles[position], lane, 1]
    return place + is_last, 0 if is_last else child + 1


@not_inlined
def adaptive_search(
    example: int, mask: Array, early_stop_margin: float, work: Workspace, weights: WeightArrays, index: SearchIndex
) -> bool:
    """Score as many groups as an example needs. Return False if so many that a full scan should finish the job."""
    nodes = work.nodes
    node_tiles = work.node_tiles
    chosen = work.chosen_nodes
    spans = index.child_spans
    state = work.state[example]
    k = work.top_logits.shape[1]
    first_label_tile = len(index.node_terms)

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
        if early_stop_margin and (not count or best_first_rounds < 0):
            best = state[BEST_LOWER_BOUND]
            is_vague = not count and best - kth_bound < CLEAR_LEAD and index.tiles.size <= MAX_BYTES_FOR_VAGUE
            if is_vague or state[FORBIDDEN_MAX] > best:  # An early stop cannot be trusted then.
                early_stop_margin = 0.0
                _drop_early_stop(example, scored_tiles, work, index)
                continue
        if not count:
            break

        for i in range(count):
            first_child = spans[node_tiles[chosen[i] // LANES], chosen[i] % LANES, 0]
            if first_child >= first_label_tile:
                visited_groups += 1
        max_groups = min(FULL_SCAN_SHARE * index.group_count, max(FULL_SCAN_SHARE / 2 * index.group_count, MANY_GROUPS))
        if visited_groups > max_groups:
            note_visited(example, scored_tiles, work)
            return False

        cursor = (0, 0)
        for _ in range(TILES_AHEAD):
            cursor = _prefetch_tile(cursor, count, work, index)
        for i in range(count):
            position, lane = divmod(chosen[i], LANES)
            first_child = spans[node_tiles[position], lane, 0]
            children_end = spans[node_tiles[position], lane, 1]
            # A node that has been visited is not chosen again, and its estimate stays out of the normaliser.
            nodes[position, NODE_BOUND, lane] = NO_SCORE
            nodes[position, NODE_LOG_MASS, lane] = NO_SCORE
            for tile in range(first_child, children_end):
                cursor = _prefetch_tile(cursor, count, work, index)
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
