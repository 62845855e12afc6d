"""The search on a CPU, as one compiled function.

It has three parts. `_widen` or `_scan` chooses groups, as `bounds` explains. `_screen` gives a group's labels rough
logits from a four-bit copy of their rows, each with a margin of error, and notes as *candidates* those whose margins
reach the best `k`. `_rescore` gives the candidates exact logits from their live rows.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from .bounds import DEVIATIONS, LIFT, MOST_WANTED
from .compiling import Array, aligned, called, dot, inlined, lean
from .cpu_exact import EDITED, FOUND, GAVE_UP, finish, logit, project
from .four_bits import multiply_tile, round_query
from .heap import sift
from .reference import NO_LABEL
from .simd import LANES, above, count_bits, exp, first_bit, load, only, prefetch, products, store, total

MARGIN = 4.0
"""A rough logit's margin, in standard deviations of its rounding error."""
FIRST_LANES = 8
CAREFUL_ROUNDS = 3
"""The first rounds of widening take about this many of the most promising nodes, which raises the bar for the rest."""
MANY_GROUPS = 512
"""Beyond this many, scattered reads are slow, and a query gets every group at half of `MOST_WANTED`."""
FEW_ALLOWED = 32
"""A mask that allows under one label in this many has them scored exactly, one by one."""

_STEP, _ALONG, _OFFSET, _LENGTH, _CHECK, OUTLIER_TERMS = range(6)
_, _RUN, _HASTY_RUN, _CEILING, _MEAN, _MASSES, _VARIANCE = range(7)
_SCALE, _ZERO, _SHIFT, _SPREAD, _PEAK, _BEST, _MASS, _SHARE = range(8)
_NOTED, _BUDGET, _ENDING = range(3)
_NONE = float32(NO_LABEL)


class Copy(NamedTuple):
    """A tree's rows in four bits, and their index. A *tile* is 16 nodes or 16 labels, and those of nodes come first."""

    codes: Array
    """Each tile's directions or rows, for `simd.products`."""
    bounds: Array
    """`[node tiles, 7, 16]`: each direction's step, and its `Summary` with the slopes inverted."""
    spans: Array
    """`[node tiles, 16, 2]`: the tiles below each node."""
    labels: Array
    terms: Array
    """`[label tiles, 16]` ids, and `[label tiles, terms, 16]` numbers that complete their rough logits."""
    vectors: Array
    """The typical query, the mean row, the probe that notices an edited row, and 0 for each outlier column."""
    outliers: Array
    top: int
    """The number of tiles that are below no node."""
    groups: int
    offset: float
    chance: float
    """A typical label's offset, and how far above that a random query of spread 1 finds its best label."""


class _Work(NamedTuple):
    """What is known about each of the examples in hand."""

    queries: Array
    rounded: Array
    state: Array
    counts: Array
    floors: Array
    """A heap of the `k` highest logits that labels are known to reach."""
    masses: Array
    """The summed probability of labels that are not candidates, in 16 lanes, relative to the least floor."""
    candidates: Array
    slots: Array
    """Their rough and highest possible logits, and their places among the labels."""
    scores: Array
    ids: Array
    """A heap of the best exact logits."""
    lanes: Array
    spare: Array
    centred: Array
    wholes: Array
    """`[top tiles, examples, 16]` products of the codes with the rounded queries."""
    examples: Array
    nodes: Array
    tiles: Array
    chosen: Array
    """For one example, what `_open` wrote of each tile, which tiles those are, and the nodes to visit next."""


def new_work(size: int, k: int, live: Any, copy: Copy) -> _Work:
    """Return the memory for finding the best `k` labels of `size` examples at once."""
    tiles, most, integers = len(copy.bounds), 8 * k + 128, functools.partial(aligned, dtype=np.int64)
    return _Work(
        queries=aligned(size, live.rows.shape[1]),
        rounded=aligned(size, 8 * copy.codes.shape[1], dtype=np.int8),
        state=aligned(size, 8),
        counts=integers(size, 3),
        floors=aligned(size, k),
        masses=aligned(size, LANES),
        candidates=aligned(size, most, 2),
        slots=integers(size, most),
        scores=aligned(size, k),
        ids=integers(size, k),
        lanes=aligned(2, LANES),
        spare=integers(size + 1, most),
        centred=aligned(size, len(live.centre)),
        wholes=aligned(max(2, copy.top), size, LANES),
        examples=integers(size),
        nodes=aligned(tiles, 3, LANES),
        tiles=integers(tiles),
        chosen=integers(tiles * LANES),
    )


@called
def _begin(e: int, work: Any, copy: Any, count: int) -> None:
    """Round an example's query, less the typical one, and forget all that was found."""
    state, values, shift, width = work.state[e], work.centred[e], float32(0), work.queries.shape[1]
    for column in range(width):
        value = work.queries[e, column] - copy.vectors[0, column]
        shift, values[column] = shift + value * copy.vectors[1, column], value * copy.vectors[3, column]
    state[_SCALE], state[_ZERO], length = round_query(values[:width], work.rounded[e])
    state[_SHIFT], state[_SPREAD] = shift, length / math.sqrt(width)
    state[_PEAK], state[_BEST], state[_MASS] = _NONE, _NONE, 0
    work.counts[e, _NOTED], work.counts[e, _BUDGET] = 0, count // 4 if math.isfinite(length + shift) else -1
    for place in range(work.scores.shape[1]):
        work.floors[e, place], work.scores[e, place], work.ids[e, place] = _NONE, _NONE, -1
    for lane in range(LANES):
        work.masses[e, lane] = 0


@called
def _add_mass(score: float32, state: Array) -> None:
    if score > state[_BEST]:
        state[_MASS], state[_BEST] = state[_MASS] * math.exp(state[_BEST] - score) + 1, score
    else:
        state[_MASS] += math.exp(score - state[_BEST])


@called
def _score_exactly(label: int, e: int, work: Any, live: Any) -> None:
    score = logit(dot(live.rows, label, work.queries, e), live, label) - work.state[e, _SHIFT]
    if score > work.scores[e, 0] and score > _NONE / 2:
        sift(work.scores, work.ids, e, work.scores.shape[1], score, label)
    _add_mass(score, work.state[e])


@called
def _rescore(e: int, work: Any, live: Any, copy: Any) -> None:
    """Score the candidates that may be among the best: first the likeliest, which may rule out the others."""
    noted, width = work.candidates[e], live.rows.shape[1]
    for turn in range(2):
        bar, due = max(work.floors[e, 0], work.scores[e, 0]), 0
        for place in range(work.counts[e, _NOTED]):
            rough, most = noted[place, 0], noted[place, 1]
            if (most if turn else 2 * rough - most) >= bar:
                work.spare[0, due], due, noted[place, 0], noted[place, 1] = (
                    work.slots[e, place],
                    due + 1,
                    -np.inf,
                    -np.inf,
                )
                first = copy.labels[divmod(work.slots[e, place], LANES)] * width
                for column in range(0, width, 64 // live.rows.itemsize):
                    prefetch(live.rows, first + column)
            elif turn and most > _NONE:
                _add_mass(rough, work.state[e])
        for place in range(due):
            tile, lane = divmod(work.spare[0, place], LANES)
            label, copied = copy.labels[tile, lane], copy.terms[tile, _CHECK, lane]
            check = logit(dot(live.rows, label, copy.vectors, 2), live, label)
            if not abs(check - copied) <= 1e-3 * (abs(copied) + copy.terms[tile, _LENGTH, lane]) + 1e-5:
                work.counts[e, _ENDING] = EDITED
            _score_exactly(label, e, work, live)
        work.counts[e, _BUDGET] -= due
    work.counts[e, _NOTED] = 0


@called
def _note(tile: int, bits: int, e: int, work: Any, live: Any, copy: Any) -> None:
    """Make candidates of some of a tile's labels, whose rough and highest logits are in `work.lanes`."""
    if work.counts[e, _NOTED] + LANES > work.slots.shape[1]:
        _rescore(e, work, live, copy)
    floor = work.floors[e, 0]
    while bits:
        lane, bits, place = first_bit(bits), bits & (bits - 1), work.counts[e, _NOTED]
        rough, most = work.lanes[0, lane], work.lanes[1, lane]
        work.candidates[e, place, 0], work.candidates[e, place, 1] = rough, most
        work.slots[e, place], work.counts[e, _NOTED] = tile * LANES + lane, place + 1
        if 2 * rough - most > work.floors[e, 0]:
            sift(work.floors, work.spare[1:], e, work.floors.shape[1], 2 * rough - most, 0)
            work.state[e, _PEAK] = max(work.state[e, _PEAK], 2 * rough - most)
    store(work.masses, e * LANES, load(work.masses, e * LANES) * math.exp(floor - work.floors[e, 0]))


@inlined
def _screen(whole: Any, tile: int, direction: float32, e: int, mask: Array, work: Any, live: Any, copy: Any) -> None:
    """Take in a tile of labels, given their codes' products with the query, and their group's direction's score."""
    state, terms, at = work.state[e], copy.terms, tile * copy.terms.shape[1] * LANES
    steps, deviations = load(terms, at + _STEP * LANES), float32(MARGIN / math.sqrt(12))
    rough = (whole + state[_ZERO]) * steps * state[_SCALE] + load(terms, at + _ALONG * LANES) * direction
    rough = rough + load(terms, at + _OFFSET * LANES)
    for place in range(len(copy.outliers)):
        value = work.queries[e, copy.outliers[place]] - copy.vectors[0, copy.outliers[place]]
        rough = rough + load(terms, at + (OUTLIER_TERMS + place) * LANES) * value
    if len(mask):
        allowed = 0
        for lane in range(LANES):
            allowed |= (mask[max(copy.labels[tile, lane], 0)] != 0) << lane
        rough = only(rough, allowed)
    per_step = state[_SPREAD] * math.sqrt(float32(work.queries.shape[1]))
    most = rough + (steps * per_step + load(terms, at + _LENGTH * LANES) * state[_SCALE]) * deviations
    bits = above(most, work.floors[e, 0])
    store(work.masses, e * LANES, load(work.masses, e * LANES) + exp(only(rough, ~bits) - work.floors[e, 0]))
    if bits and work.counts[e, _BUDGET] >= 0:
        store(work.lanes, 0, rough)
        store(work.lanes, LANES, most)
        _note(tile, bits, e, work, live, copy)


@inlined
def _open(whole: Any, tile: int, state: Array, haste: float, bounds: Array, nodes: Array, place: int) -> None:
    """Write a tile of nodes: each direction's score, the highest bar at which it is wanted, and its log-probability."""
    at, spread = tile * bounds.shape[1] * LANES, state[_SPREAD]
    scores = (whole + state[_ZERO]) * load(bounds, at) * state[_SCALE]
    limits = max(scores + float32(DEVIATIONS) * spread, 0) * load(bounds, at + (_HASTY_RUN if haste else _RUN) * LANES)
    masses = load(bounds, at + _MASSES * LANES) + load(bounds, at + _VARIANCE * LANES) * (spread * spread / 2)
    store(nodes, 3 * place * LANES, scores)
    store(nodes, (3 * place + 1) * LANES, limits + load(bounds, at + _CEILING * LANES))
    store(nodes, (3 * place + 2) * LANES, scores * load(bounds, at + _MEAN * LANES) + masses)


@called
def _choose(nodes: Array, opened: int, bar: float32, careful: bool, chosen: Array, lanes: Array) -> int:
    """List the nodes that may hold a label above `bar`, or if `careful` the most promising; return how many."""
    least, count = _NONE, 0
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
        bar = floor + min((state[_PEAK] - floor) / 2, float32(LIFT) / k * state[_SPREAD])
        bar += float32(haste * max(0, bar - copy.offset - copy.chance * state[_SPREAD]))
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
            nodes[place, 1, lane] = nodes[place, 2, lane] = _NONE
            for tile in range(first, last):
                ahead = tile + 1 if tile + 1 < last else copy.spans[tiles[following // LANES], following % LANES, 0]
                for byte in range(0, size, 64):
                    prefetch(copy.codes, ahead * size + byte)
                for term in range(_CHECK):
                    prefetch(copy.terms, ((ahead - first_labels) * copy.terms.shape[1] + term) * LANES)
                whole = products(copy.codes, tile, work.rounded, (e,))[0]
                if tile < first_labels:
                    _open(whole, tile, state, haste, copy.bounds, nodes, opened)
                    tiles[opened], opened = tile, opened + 1
                else:
                    _screen(whole, tile - first_labels, nodes[place, 0, lane], e, mask, work, live, copy)
    rest = exp(load(nodes, 2 * LANES) - state[_PEAK])
    for place in range(1, opened):
        rest = rest + exp(load(nodes, (3 * place + 2) * LANES) - state[_PEAK])
    _add_mass(state[_PEAK] + math.log(total(rest) * state[_SHARE]), state)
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
                    factor = copy.bounds[above_tile, _STEP, lane] * work.state[e, _SCALE]
                    direction = (wholes[0, i, lane] + work.state[e, _ZERO]) * factor
                    _screen(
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
    count, examples, (size, k) = len(live.rows), work.examples, work.scores.shape
    scan = scan or len(copy.outliers) > 0
    for start in range(0, len(features), size):
        n, scanned = min(size, len(features) - start), 0
        project(features[start : start + n], live, work.centred, work.queries)
        for e in range(n):
            examples[e], work.counts[e, _ENDING] = e, FOUND
            _begin(e, work, copy, count)
        for tile in range(0 if scan else copy.top):
            multiply_tile(copy.codes, tile, work.rounded, examples[:n], work.wholes[tile])
        for e in range(n):
            mask, allowed = masks[rows[start + e]], count - masks.shape[1]
            for label in range(len(mask)):
                allowed += mask[label] != 0
            work.state[e, _SHARE] = allowed / count
            if work.counts[e, _BUDGET] < 0:
                continue
            if allowed <= max(k, count // FEW_ALLOWED):
                for label in range(count):
                    if not len(mask) or mask[label]:
                        _score_exactly(label, e, work, live)
            elif scan or not _widen(e, mask, haste, work, live, copy):
                _begin(e, work, copy, count)
                examples[scanned], scanned = e, scanned + 1
        if scanned:
            _scan(examples[:scanned], masks, rows[start:], work, live, copy)
        for e in range(n):
            _rescore(e, work, live, copy)
            state, row = work.state[e], start + e
            _add_mass(work.floors[e, 0] + math.log(total(load(work.masses, e * LANES))), state)
            normaliser = state[_BEST] + math.log(state[_MASS])
            finish(work.scores, work.ids, e, normaliser, log_probs[row], labels[row])
            normalisers[row], failed = normaliser + state[_SHIFT], work.counts[e, _BUDGET] < 0 or math.isnan(normaliser)
            endings[row] = work.counts[e, _ENDING] or (GAVE_UP if failed else FOUND)
