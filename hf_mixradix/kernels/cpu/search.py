"""The search on a CPU, as one compiled function.

`_widen` or `_scan` chooses groups, as `bounds` explains, and `rescoring` scores their labels.
"""

import math
from typing import Any

from numpy import float32

from ..bounds import DEVIATIONS, LIFT, MOST_WANTED
from .compiling import Array, called, inlined, lean
from .exact import FOUND, GAVE_UP, finish, project
from .four_bits import multiply_tile
from .rescoring import (
    BEST,
    BUDGET,
    ENDING,
    MASS,
    NONE,
    OUTLIER_TERMS,
    PEAK,
    SCALE,
    SHARE,
    SHIFT,
    SPREAD,
    ZERO,
    add_mass,
    begin,
    rescore,
    score_exactly,
    screen,
)
from .simd import LANES, above, count_bits, exp, first_bit, load, only, prefetch, products, store, total

FIRST_LANES = 8
CAREFUL_ROUNDS = 3
"""The first rounds of widening take about this many of the most promising nodes, which raises the bar for the rest."""
MANY_GROUPS = 512
"""Beyond this many, scattered reads are slow, and a query gets every group at half of `MOST_WANTED`."""
FEW_ALLOWED = 32
"""A mask that allows under one label in this many has them scored exactly, one by one."""

_STEP, _RUN, _HASTY_RUN, _CEILING, _MEAN, _MASSES, _VARIANCE = range(7)


@inlined
def _open(whole: Any, tile: int, state: Array, haste: float, bounds: Array, nodes: Array, place: int) -> None:
    """Write a tile of nodes: each direction's score, the highest bar at which it is wanted, and its log-probability."""
    at, spread = tile * bounds.shape[1] * LANES, state[SPREAD]
    scores = (whole + state[ZERO]) * load(bounds, at) * state[SCALE]
    limits = max(scores + float32(DEVIATIONS) * spread, 0) * load(bounds, at + (_HASTY_RUN if haste else _RUN) * LANES)
    masses = load(bounds, at + _MASSES * LANES) + load(bounds, at + _VARIANCE * LANES) * (spread * spread / 2)
    store(nodes, 3 * place * LANES, scores)
    store(nodes, (3 * place + 1) * LANES, limits + load(bounds, at + _CEILING * LANES))
    store(nodes, (3 * place + 2) * LANES, scores * load(bounds, at + _MEAN * LANES) + masses)


@called
def _choose(nodes: Array, opened: int, bar: float32, careful: bool, chosen: Array, lanes: Array) -> int:
    """List the nodes that may hold a label above `bar`, or if `careful` the most promising; return how many."""
    least, count = NONE, 0
    if careful:
        highest = only(load(nodes, 0), 0)
        for place in range(opened):
            wanted = above(load(nodes, (3 * place + 1) * LANES), bar)
            highest = max(highest, only(load(nodes, (3 * place + 2) * LANES), wanted))
        store(lanes, 0, highest)
        for lane in range(LANES):
            if count_bits(above(highest, lanes[0, lane])) >= FIRST_LANES:
                least = max(least, lanes[0, lane])
    for place in range(opened):
        bits = above(load(nodes, (3 * place + 1) * LANES), bar) & above(load(nodes, (3 * place + 2) * LANES), least)
        while bits:
            chosen[count], count, bits = place * LANES + first_bit(bits), count + 1, bits & (bits - 1)
    return count


@called
def _widen(e: int, mask: Array, haste: float, work: Any, live: Any, copy: Any) -> bool:
    """Score as many groups as an example needs, or return False if it wants too many of them."""
    nodes, tiles, chosen, wholes = work.nodes, work.tiles, work.chosen, work.wholes
    state, k, first_labels = work.state[e], work.scores.shape[1], len(copy.bounds)
    opened, scored, rounds, size = copy.top, 0, CAREFUL_ROUNDS + k // LANES, copy.codes.strides[0]
    for tile in range(opened):
        tiles[tile] = tile
        _open(load(wholes, (tile * wholes.shape[1] + e) * LANES), tile, state, haste, copy.bounds, nodes, tile)
    while True:
        floor = work.floors[e, 0]
        bar = floor + min((state[PEAK] - floor) / 2, float32(LIFT) / k * state[SPREAD])
        bar += float32(haste * max(0, bar - copy.offset - copy.chance * state[SPREAD]))
        count, rounds = _choose(nodes, opened, bar, rounds > 0, chosen, work.lanes), rounds - 1
        if not count:
            break
        for i in range(count):
            scored += copy.spans[tiles[chosen[i] // LANES], chosen[i] % LANES, 0] >= first_labels
        if scored > min(MOST_WANTED * copy.groups, max(MOST_WANTED / 2 * copy.groups, MANY_GROUPS)):
            return False
        for i in range(count):
            (place, lane), following = divmod(chosen[i], LANES), chosen[min(i + 1, count - 1)]
            first, last = copy.spans[tiles[place], lane, 0], copy.spans[tiles[place], lane, 1]
            nodes[place, 1, lane] = nodes[place, 2, lane] = NONE
            for tile in range(first, last):
                ahead = tile + 1 if tile + 1 < last else copy.spans[tiles[following // LANES], following % LANES, 0]
                for byte in range(0, size, 64):
                    prefetch(copy.codes, ahead * size + byte)
                for term in range(OUTLIER_TERMS):
                    prefetch(copy.terms, ((ahead - first_labels) * copy.terms.shape[1] + term) * LANES)
                whole = products(copy.codes, tile, work.rounded, (e,))[0]
                if tile < first_labels:
                    _open(whole, tile, state, haste, copy.bounds, nodes, opened)
                    tiles[opened], opened = tile, opened + 1
                else:
                    screen(whole, tile - first_labels, nodes[place, 0, lane], e, mask, work, live, copy)
    rest = exp(load(nodes, 2 * LANES) - state[PEAK])
    for place in range(1, opened):
        rest = rest + exp(load(nodes, (3 * place + 2) * LANES) - state[PEAK])
    add_mass(state[PEAK] + math.log(total(rest) * state[SHARE]), state)
    return True


@called
def _scan(examples: Array, masks: Array, rows: Array, work: Any, live: Any, copy: Any) -> None:
    """Score every group for some examples, which share each read of a tile."""
    first_labels, wholes = len(copy.bounds), work.wholes
    for above_tile in range(first_labels):
        multiply_tile(copy.codes, above_tile, work.rounded, examples, wholes[0])
        for lane in range(LANES):
            for tile in range(max(copy.spans[above_tile, lane, 0], first_labels), copy.spans[above_tile, lane, 1]):
                multiply_tile(copy.codes, tile, work.rounded, examples, wholes[1])
                for i, e in enumerate(examples):
                    factor = copy.bounds[above_tile, _STEP, lane] * work.state[e, SCALE]
                    direction = (wholes[0, i, lane] + work.state[e, ZERO]) * factor
                    screen(
                        load(wholes[1], i * LANES), tile - first_labels, direction, e, masks[rows[e]], work, live, copy
                    )


@lean
def search(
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
    copy: Any,
) -> None:
    """Write the results of a `Found`, and how each example ended."""
    count, examples, (size, k) = len(live.bias), work.examples, work.scores.shape
    scan = scan or len(copy.outliers) > 0
    for start in range(0, len(features), size):
        n, scanned = min(size, len(features) - start), 0
        project(features[start : start + n], live, work.centred, work.queries)
        for e in range(n):
            examples[e], work.counts[e, ENDING] = e, FOUND
            begin(e, work, copy, count)
        for tile in range(0 if scan else copy.top):
            multiply_tile(copy.codes, tile, work.rounded, examples[:n], work.wholes[tile])
        for e in range(n):
            mask, allowed = masks[rows[start + e]], count - masks.shape[1]
            for label in range(len(mask)):
                allowed += mask[label] != 0
            work.state[e, SHARE] = allowed / count
            if work.counts[e, BUDGET] < 0:
                continue
            if allowed <= max(k, count // FEW_ALLOWED):
                for label in range(count):
                    if not len(mask) or mask[label]:
                        score_exactly(label, e, work, live)
            elif scan or not _widen(e, mask, haste, work, live, copy):
                begin(e, work, copy, count)
                examples[scanned], scanned = e, scanned + 1
        if scanned:
            _scan(examples[:scanned], masks, rows[start:], work, live, copy)
        for e in range(n):
            rescore(e, work, live, copy)
            state, row = work.state[e], start + e
            add_mass(work.floors[e, 0] + math.log(total(load(work.masses, e * LANES))), state)
            normaliser = state[BEST] + math.log(state[MASS])
            finish(work.scores, work.ids, e, normaliser, log_probs[row], labels[row])
            normalisers[row], failed = normaliser + state[SHIFT], work.counts[e, BUDGET] < 0 or math.isnan(normaliser)
            endings[row] = work.counts[e, ENDING] or (GAVE_UP if failed else FOUND)
