"""The Triton kernels that choose a search's groups, as `bounds` explains, and score them in 16 bits."""

from typing import Any

import triton
import triton.language as tl

from .. import bounds
from .blocks import NO_LABEL, key_ids, labels_of, logsumexp, products, row_logits, sort_keys

DEVIATIONS, LIFT, MOST_WANTED = map(tl.constexpr, (bounds.DEVIATIONS, bounds.LIFT, bounds.MOST_WANTED))
ROWS_AT_ONCE = tl.constexpr(128)


@triton.jit(do_not_specialize=["n"])
def score_directions(
    halves: tl.tensor,
    rows: tl.tensor,
    terms: tl.tensor,
    directions: tl.tensor,
    winners: tl.tensor,
    n: int,
    count: int,
    WIDTH: tl.constexpr,
    EXAMPLES: tl.constexpr,
) -> None:
    """Score 128 groups' directions, and name the most promising of them for each example."""
    batches = tl.cdiv(n, EXAMPLES)
    part, examples = tl.program_id(0) // batches, tl.program_id(0) % batches * EXAMPLES + tl.arange(0, EXAMPLES)
    chosen = part * ROWS_AT_ONCE + tl.arange(0, ROWS_AT_ONCE)
    scores = products(halves, examples, n, rows, chosen, WIDTH, 64)
    tl.store(directions + examples[:, None] * count + chosen[None, :], scores, examples[:, None] < n)
    promise = scores * tl.load(terms + 2 * count + chosen)[None, :] + tl.load(terms + 3 * count + chosen)[None, :]
    tl.store(
        winners + examples * (count // ROWS_AT_ONCE) + part,
        tl.max(sort_keys(promise, chosen[None, :]), 1),
        examples < n,
    )


@triton.jit(do_not_specialize=["k"])
def set_bar(
    queries: tl.tensor,
    directions: tl.tensor,
    terms: tl.tensor,
    winners: tl.tensor,
    state: tl.tensor,
    k: int,
    rows: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    count: int,
    num_labels: int,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """Score an example's most promising groups, for the logit that another group must be able to reach."""
    example, parts = tl.program_id(0), tl.arange(0, PARTS)
    keys = tl.load(winners + example * (count // ROWS_AT_ONCE) + parts, parts < count // ROWS_AT_ONCE, -(2**63))
    labels = labels_of(groups, key_ids(tl.topk(keys, KEPT)), count, num_labels, SIZE)
    logits = tl.topk(row_logits(queries + example * WIDTH, rows, scales, bias, labels, WIDTH), KEPT)
    best, last = tl.max(logits), tl.max(tl.where(tl.arange(0, KEPT) == k - 1, logits, NO_LABEL))
    spread, shift = tl.load(state + 4 * example), tl.load(state + 4 * example + 1)
    bar = last + tl.minimum((best - last) / 2, LIFT / k * spread) - shift
    some = tl.arange(0, 2048)  # The groups are shuffled, so these are a fair sample.
    score = tl.load(directions + example * count + some, some < count, 0)
    near = tl.sum((_is_near(score, spread, bar, terms, some, count) & (some < count)).to(tl.int32))
    tl.store(state + 4 * example + 2, tl.where(near > MOST_WANTED * tl.minimum(count, 2048), 2 * NO_LABEL, bar))
    tl.store(state + 4 * example + 3, best)


@triton.jit
def _is_near(
    score: tl.tensor, spread: tl.tensor, bar: tl.tensor, terms: tl.tensor, chosen: tl.tensor, count: int
) -> Any:
    inside = (chosen >= 0) & (chosen < count)
    gap = bar - tl.load(terms + count + chosen, inside, 0)
    # Written so that a query that is not finite wants every group, and so gets NaN as it would from exact scoring.
    return ~((gap > 0) & (score + DEVIATIONS * spread <= tl.load(terms + chosen, inside, 0) * gap))


@triton.jit
def _wanted(
    directions: tl.tensor,
    terms: tl.tensor,
    state: tl.tensor,
    examples: tl.tensor,
    n: int,
    chosen: tl.tensor,
    count: int,
) -> Any:
    """Return which `[examples, chosen]` groups may hold a label above the bar, and what all would add if not."""
    rows, columns = examples[:, None], chosen[None, :]
    real, inside = rows < n, (columns >= 0) & (columns < count)
    wanted, estimate = real & inside, tl.full([examples.shape[0], chosen.shape[0]], NO_LABEL, tl.float32)
    if directions is not None:
        score, spread = tl.load(directions + rows * count + columns, wanted, 0), tl.load(state + 4 * rows, real, 0)
        wanted &= _is_near(score, spread, tl.load(state + 4 * rows + 2, real, 0), terms, columns, count)
        estimate = tl.load(terms + 2 * count + columns, inside, 0) * score + tl.load(state + 4 * rows + 1, real, 0)
        estimate += tl.load(terms + 3 * count + columns, inside, NO_LABEL)
        estimate += tl.load(terms + 4 * count + columns, inside, 0) * spread * spread / 2
        estimate = tl.minimum(estimate, tl.load(state + 4 * rows + 3, real, 0))
    return wanted, estimate


@triton.jit(do_not_specialize=["n"])
def score_groups(
    halves: tl.tensor,
    directions: tl.tensor,
    terms: tl.tensor,
    state: tl.tensor,
    maxima: tl.tensor,
    tile_maxima: tl.tensor,
    tile_totals: tl.tensor,
    tiles: int,
    n: int,
    rows: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    count: int,
    num_labels: int,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    EXAMPLES: tl.constexpr,
    PER_TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Score those of a tile's groups that any of some examples wants; keep each group's best logit, and the total."""
    batches = tl.cdiv(n, EXAMPLES)
    tile, examples = tl.program_id(0) // batches, tl.program_id(0) % batches * EXAMPLES + tl.arange(0, EXAMPLES)
    own, results = tile * PER_TILE + tl.arange(0, PER_TILE), maxima + examples[:, None] * tiles * PER_TILE
    wanted, estimate = _wanted(directions, terms, state, examples, n, own, count)
    tl.store(results + own[None, :], NO_LABEL, (examples[:, None] < n) & ~wanted)
    total, best = logsumexp(tl.where(wanted, NO_LABEL, estimate), 1), tl.full([EXAMPLES], NO_LABEL, tl.float32)
    needed = tl.max(wanted.to(tl.int32), 0)
    turns = tl.cumsum(needed) * needed  # 1, 2, ... for the needed groups
    for first in range(0, tl.sum(needed), ROWS_AT_ONCE // SIZE):
        due = turns[None, :] == first + 1 + tl.arange(0, ROWS_AT_ONCE // SIZE)[:, None]
        chosen = tl.max(tl.where(due, own[None, :], -1), 1)
        labels = labels_of(groups, chosen, count, num_labels, SIZE)
        logits = products(halves, examples, n, rows, labels, WIDTH, DEPTH)
        if scales is not None:
            logits *= tl.load(scales + labels, labels >= 0, 0).to(tl.float32)[None, :]
        logits += tl.where(labels >= 0, tl.load(bias + labels, labels >= 0, 0).to(tl.float32), NO_LABEL)[None, :]
        logits = tl.reshape(logits, [EXAMPLES, ROWS_AT_ONCE // SIZE, SIZE])
        # An example takes nothing from a group that only others wanted, so that its result is its own.
        mine = _wanted(directions, terms, state, examples, n, chosen, count)[0]
        highest = tl.max(logits, 2)
        tl.store(results + chosen[None, :], highest, mine)
        best = tl.maximum(best, tl.max(tl.where(mine, highest, NO_LABEL), 1))
        top = tl.maximum(best, total)
        sums = tl.sum(tl.where(mine, tl.sum(tl.exp(logits - top[:, None, None]), 2), 0), 1)
        total = top + tl.log(tl.exp(total - top) + sums)
    tl.store(tile_maxima + examples * tiles + tile, best, examples < n)
    tl.store(tile_totals + examples * tiles + tile, total, examples < n)
