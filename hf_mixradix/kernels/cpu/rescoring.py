"""Scoring a tree's labels on a CPU: first roughly, and then the best of them exactly.

`screen` gives a tile of labels rough logits from a four-bit copy of their rows, each with a margin of error, and notes
as *candidates* those whose margins reach the best `k`. `rescore` gives the candidates exact logits from the live rows.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from ..reference import NO_LABEL
from .compiling import Array, aligned, called, inlined
from .exact import EDITED, logit
from .four_bits import round_query
from .heap import sift
from .simd import LANES, above, exp, first_bit, load, load_halves, only, store
from .tables import prefetch_row, row_dot

MARGIN = 4.0
"""A rough logit's margin, in standard deviations of its rounding error."""
TYPICAL_WHOLE = 2.0
"""The size of a rounded weight, by which the query's own rounding error is multiplied."""

OFFSET, HALVES, OUTLIER_TERMS = range(3)
SCALE, ZERO, SHIFT, SPREAD, PEAK, BEST, MASS, SHARE = range(8)
NOTED, BUDGET, ENDING = range(3)
NONE = float32(NO_LABEL)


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
    """`[label tiles, 16]` ids, and `[label tiles, terms, 16]` numbers that complete their rough logits. The
    term `HALVES` holds two for each label, in bfloat16: 16 steps, and then 16 lengths along the group's direction."""
    checks: Array
    """`[label tiles, 16, 2]`: each label's logit for the probe, and how far it may be off. Digits have none."""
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
        queries=aligned(size, copy.vectors.shape[1]),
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
def begin(e: int, work: Any, copy: Any, count: int) -> None:
    """Round an example's query, less the typical one, and forget all that was found."""
    state, values, shift, width = work.state[e], work.centred[e], float32(0), work.queries.shape[1]
    for column in range(width):
        value = work.queries[e, column] - copy.vectors[0, column]
        shift, values[column] = shift + value * copy.vectors[1, column], value * copy.vectors[3, column]
    state[SCALE], state[ZERO], length = round_query(values[:width], work.rounded[e])
    state[SHIFT], state[SPREAD] = shift, length / math.sqrt(width)
    state[PEAK], state[BEST], state[MASS] = NONE, NONE, 0
    work.counts[e, NOTED], work.counts[e, BUDGET] = 0, count // 4 if math.isfinite(length + shift) else -1
    for place in range(work.scores.shape[1]):
        work.floors[e, place], work.scores[e, place], work.ids[e, place] = NONE, NONE, -1
    for lane in range(LANES):
        work.masses[e, lane] = 0


@called
def add_mass(score: float32, state: Array) -> None:
    if score > state[BEST]:
        state[MASS], state[BEST] = state[MASS] * math.exp(state[BEST] - score) + 1, score
    else:
        state[MASS] += math.exp(score - state[BEST])


@called
def score_exactly(label: int, e: int, work: Any, live: Any) -> None:
    score = logit(row_dot(live.rows, label, work.queries, e), live, label) - work.state[e, SHIFT]
    if score > work.scores[e, 0] and score > NONE / 2:
        sift(work.scores, work.ids, e, work.scores.shape[1], score, label)
    add_mass(score, work.state[e])


@called
def rescore(e: int, work: Any, live: Any, copy: Any) -> None:
    """Score the candidates that may be among the best: first the likeliest, which may rule out the others."""
    noted = work.candidates[e]
    for turn in range(2):
        bar, due = max(work.floors[e, 0], work.scores[e, 0]), 0
        for place in range(work.counts[e, NOTED]):
            rough, most = noted[place, 0], noted[place, 1]
            if (most if turn else 2 * rough - most) >= bar:
                work.spare[0, due], due, noted[place, 0], noted[place, 1] = (
                    work.slots[e, place],
                    due + 1,
                    -np.inf,
                    -np.inf,
                )
                prefetch_row(live.rows, copy.labels[divmod(work.slots[e, place], LANES)])
            elif turn and most > NONE:
                add_mass(rough, work.state[e])
        for place in range(due):
            tile, lane = divmod(work.spare[0, place], LANES)
            label = copy.labels[tile, lane]
            if len(copy.checks):
                check = logit(row_dot(live.rows, label, copy.vectors, 2), live, label)
                if not abs(check - copy.checks[tile, lane, 0]) <= copy.checks[tile, lane, 1]:
                    work.counts[e, ENDING] = EDITED
            score_exactly(label, e, work, live)
        work.counts[e, BUDGET] -= due
    work.counts[e, NOTED] = 0


@called
def _note(tile: int, bits: int, e: int, work: Any, live: Any, copy: Any) -> None:
    """Make candidates of some of a tile's labels, whose rough and highest logits are in `work.lanes`."""
    if work.counts[e, NOTED] + LANES > work.slots.shape[1]:
        rescore(e, work, live, copy)
    floor = work.floors[e, 0]
    while bits:
        lane, bits, place = first_bit(bits), bits & (bits - 1), work.counts[e, NOTED]
        rough, most = work.lanes[0, lane], work.lanes[1, lane]
        work.candidates[e, place, 0], work.candidates[e, place, 1] = rough, most
        work.slots[e, place], work.counts[e, NOTED] = tile * LANES + lane, place + 1
        if 2 * rough - most > work.floors[e, 0]:
            sift(work.floors, work.spare[1:], e, work.floors.shape[1], 2 * rough - most, 0)
            work.state[e, PEAK] = max(work.state[e, PEAK], 2 * rough - most)
    store(work.masses, e * LANES, load(work.masses, e * LANES) * math.exp(floor - work.floors[e, 0]))


@inlined
def screen(whole: Any, tile: int, direction: float32, e: int, mask: Array, work: Any, live: Any, copy: Any) -> None:
    """Take in a tile of labels, given their codes' products with the query, and their group's direction's score."""
    state, terms, at = work.state[e], copy.terms, tile * copy.terms.shape[1] * LANES
    steps, along = load_halves(terms, at + HALVES * LANES), load_halves(terms, at + HALVES * LANES + LANES // 2)
    rough = (whole + state[ZERO]) * steps * state[SCALE] + along * direction + load(terms, at + OFFSET * LANES)
    for place in range(len(copy.outliers)):
        value = work.queries[e, copy.outliers[place]] - copy.vectors[0, copy.outliers[place]]
        rough = rough + load(terms, at + (OUTLIER_TERMS + place) * LANES) * value
    if len(mask):
        allowed = 0
        for lane in range(LANES):
            allowed |= (mask[max(copy.labels[tile, lane], 0)] != 0) << lane
        rough = only(rough, allowed)
    per_step = (state[SPREAD] + float32(TYPICAL_WHOLE) * state[SCALE]) * math.sqrt(float32(work.queries.shape[1]))
    most = rough + (steps * per_step + max(along, along * -1) * state[SCALE]) * float32(MARGIN / math.sqrt(12))
    bits = above(most, work.floors[e, 0])
    store(work.masses, e * LANES, load(work.masses, e * LANES) + exp(only(rough, ~bits) - work.floors[e, 0]))
    if bits and work.counts[e, BUDGET] >= 0:
        store(work.lanes, 0, rough)
        store(work.lanes, LANES, most)
        _note(tile, bits, e, work, live, copy)
