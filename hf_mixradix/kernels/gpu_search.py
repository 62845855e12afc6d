"""The search on a GPU, as Triton kernels of fixed shapes that read nothing back.

Groups are scored from the live rows, on the tensor cores and in 16 bits, and only each group's best logit is kept.
The best groups are then scored again in fp32. `bounds` explains which groups are scored at all.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from . import bounds, reference
from .bounds import LEAST_K, Found, Rows, Weights, members, sample_of, summarise
from .replay import Replays

NO_LABEL, SCALE, SHORTEST = map(tl.constexpr, (reference.NO_LABEL, reference.SCALE, reference.SHORTEST))
DEVIATIONS, LIFT, MOST_WANTED = map(tl.constexpr, (bounds.DEVIATIONS, bounds.LIFT, bounds.MOST_WANTED))
ROWS_AT_ONCE = tl.constexpr(128)
SPARE_GROUPS = 2
"""Scored again beyond the `k` needed, since 16 bits may reorder near ties."""
MOST_TILES = 2048
"""One program ranks an example's tiles, so a tile grows with the number of groups."""


class GroupSearch:
    """A tree's search over its live rows.

    Args:
        groups: `[groups, 16 or 32]` labels, padded with -1. Without them every label is scored, and nothing is kept
            that a change to the weights could outdate.
    """

    def __init__(self, rows: Rows, groups: Tensor | None, live: Weights) -> None:
        self.live, self.groups = Weights(*(tensor.detach().contiguous() for tensor in live)), groups
        self.half = torch.bfloat16 if live.rows.dtype == torch.bfloat16 else torch.float16
        if groups is not None:
            self.mean_row = sample_of(rows).mean(0)
            homes, summary = summarise(rows, groups, self.mean_row, torch.zeros_like(self.mean_row))
            groups = members(homes, len(summary.slopes), groups.shape[1])[0]
            # Similar groups are wanted together, so they are dealt to different programs.
            order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0)).to(groups.device)
            padding = -len(groups) % ROWS_AT_ONCE.value
            self.groups = F.pad(groups[order], (0, 0, 0, padding), value=-1)
            self.directions = F.pad(summary.directions[order], (0, 0, 0, padding)).to(self.half)
            empty = self.mean_row.new_tensor([1, reference.NO_LABEL, 0, reference.NO_LABEL, 0])
            self.terms = torch.cat([torch.stack(summary[1:6])[:, order], empty[:, None].expand(-1, padding)], 1)
        self.count = -(-len(live.rows) // 32) if self.groups is None else len(self.groups)
        self.replays = Replays()

    def search(self, features: Tensor, k: int, scan: bool, mask: None = None, haste: float = 0.0) -> Found:
        """Return the best `k` labels for `[n, hidden]` features. These kernels take no mask and no haste."""
        n, step = features.shape[0], max(128, 2**26 // self.count)
        if n > step:
            found: Any = reference.joined(self.search(piece, k, scan)[:3] for piece in features.split(step))
        else:
            found = self.replays((k, scan), lambda x: self._launch(x, k, scan), features, size=n * self.count)
        return Found(*found)

    def _launch(self, features: Tensor, k: int, scan: bool) -> tuple[Tensor, ...]:
        count = self.count
        (centre, projection, rows, scales, bias), features = self.live, features.contiguous()
        (n, hidden), (labels, width), widens = features.shape, rows.shape, self.groups is not None and not scan
        size = 32 if self.groups is None else self.groups.shape[1]
        examples = min(128, max(16, triton.next_power_of_2(n)))
        per_tile = max(ROWS_AT_ONCE.value // size, triton.next_power_of_2(-(-count // MOST_TILES)))
        tiles, kept = -(-count // per_tile), max(8, triton.next_power_of_2(k + SPARE_GROUPS))
        table: dict[str, Any] = {
            "rows": rows,
            "scales": scales if len(scales) else None,
            "bias": bias,
            "groups": self.groups,
        }
        table |= {"count": count, "num_labels": labels, "WIDTH": width, "SIZE": size}

        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return features.new_empty(shape, dtype=dtype)

        raw, queries, halves, state = features, empty(n, width), empty(n, width, dtype=self.half), empty(n, 4)
        if len(projection):
            raw = empty(n, width)
            _project[-(-n // 16), -(-width // 16)](features, centre, projection, raw, n, hidden, width)
        mean_row, block = self.mean_row if widens else None, triton.next_power_of_2(width)
        _prepare[(n,)](raw, mean_row, queries, halves, state, bool(len(projection)), width, block)
        directions, terms, batches = None, self.terms if widens else None, -(-n // examples)
        if widens:
            parts = count // ROWS_AT_ONCE.value
            directions, winners = empty(n, count, dtype=torch.float16), empty(n, parts, dtype=torch.long)
            _score_directions[(parts * batches,)](
                halves, self.directions, terms, directions, winners, n, count, width, examples, num_warps=8
            )
            most = max(kept, triton.next_power_of_2(parts))
            _set_bar[(n,)](
                queries, directions, terms, winners, state, max(k, LEAST_K), **table, PARTS=most, KEPT=kept, num_warps=8
            )
        maxima, tile_maxima, tile_totals = empty(n, tiles * per_tile), empty(n, tiles), empty(n, tiles)
        outputs = maxima, tile_maxima, tile_totals, tiles
        _score_groups[(tiles * batches,)](
            halves,
            directions,
            terms,
            state,
            *outputs,
            n,
            **table,
            EXAMPLES=examples,
            PER_TILE=per_tile,
            **_tuning(examples, rows),
        )
        found, most = (empty(n, k), empty(n, k, dtype=torch.long), empty(n)), max(kept, triton.next_power_of_2(tiles))
        _finish[(n,)](queries, *outputs, *found, k, **table, TILES=most, PER_TILE=per_tile, KEPT=kept, num_warps=8)
        return found


def _tuning(examples: int, rows: Tensor) -> dict[str, int]:
    return {"DEPTH": 32 if rows.dtype == torch.float32 else 64, "num_warps": 8 if examples > 64 else 4, "num_stages": 3}


@triton.jit
def _keys(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Join scores and ids into integers that sort as the scores do; an id of -1 sorts last."""
    bits = scores.to(tl.int32, bitcast=True)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32 | ids.to(tl.int64) + 1
    return tl.where(ids < 0, -(2**63), keys)


@triton.jit
def _ids(keys: tl.tensor) -> tl.tensor:
    return keys.to(tl.int32) - 1


@triton.jit
def _scores(keys: tl.tensor) -> tl.tensor:
    bits = (keys >> 32).to(tl.int32)
    return tl.where(_ids(keys) < 0, NO_LABEL, (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True))


@triton.jit
def _logsumexp(scores: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    top = tl.maximum(tl.max(scores, axis), NO_LABEL)
    return top + tl.log(tl.sum(tl.exp(scores - tl.expand_dims(top, axis)), axis))


@triton.jit
def _members(groups: tl.tensor, chosen: tl.tensor, count: int, num_labels: int, SIZE: tl.constexpr) -> tl.tensor:
    """Return the labels of some groups, one group after another; -1 where there is none."""
    places = chosen[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    real = (places >= 0) & (chosen[:, None] < count)
    if groups is None:
        labels = tl.where(real & (places < num_labels), places, -1)
    else:
        labels = tl.load(groups + places, real, -1)
    return tl.ravel(labels)


@triton.jit
def row_logits(
    query: tl.tensor, rows: tl.tensor, scales: tl.tensor, bias: tl.tensor, ids: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return the fp32 logits of one query for some rows; `NO_LABEL` for the id -1."""
    starts, sums = rows + ids.to(tl.int64)[:, None] * WIDTH, tl.zeros([ids.shape[0], 64], tl.float32)
    for first in range(0, WIDTH, 64):
        columns = first + tl.arange(0, 64)[None, :]
        weights = tl.load(starts + columns, (ids[:, None] >= 0) & (columns < WIDTH), 0)
        sums += weights.to(tl.float32) * tl.load(query + columns, columns < WIDTH, 0).to(tl.float32)
    logits = tl.sum(sums, 1)
    if scales is not None:
        logits *= tl.load(scales + ids, ids >= 0, 0).to(tl.float32)
    return tl.where(ids >= 0, logits + tl.load(bias + ids, ids >= 0, 0).to(tl.float32), NO_LABEL)


@triton.jit
def _products(
    halves: tl.tensor,
    examples: tl.tensor,
    n: int,
    rows: tl.tensor,
    ids: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return `[examples, ids]` products from the tensor cores."""
    sums = tl.zeros([examples.shape[0], ids.shape[0]], tl.float32)
    for first in range(0, WIDTH, DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        left = tl.load(halves + examples[:, None] * WIDTH + columns, (examples[:, None] < n) & (columns < WIDTH), 0)
        right = tl.load(rows + ids.to(tl.int64)[:, None] * WIDTH + columns, (ids[:, None] >= 0) & (columns < WIDTH), 0)
        sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums)
    return sums


@triton.jit(do_not_specialize=["n"])
def _project(
    features: tl.tensor,
    centre: tl.tensor,
    projection: tl.tensor,
    raw: tl.tensor,
    n: int,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    examples = (tl.program_id(0) * 16 + tl.arange(0, 16)).to(tl.int64)[:, None]
    outputs, sums = tl.program_id(1) * 16 + tl.arange(0, 16)[None, :], tl.zeros([16, 16], tl.float32)
    for first in range(0, HIDDEN, 128):
        columns = first + tl.arange(0, 128)
        inside = columns < HIDDEN
        left = tl.load(features + examples * HIDDEN + columns[None, :], (examples < n) & inside[None, :], 0)
        left = left.to(tl.float32) - tl.load(centre + columns, inside, 0).to(tl.float32)[None, :]
        right = tl.load(projection + outputs * HIDDEN + columns[:, None], (outputs < WIDTH) & inside[:, None], 0)
        sums = tl.dot(left, right.to(tl.float32), sums, input_precision="tf32x3")
    tl.store(raw + examples * WIDTH + outputs, sums, (examples < n) & (outputs < WIDTH))


@triton.jit
def _prepare(
    raw: tl.tensor,
    mean_row: tl.tensor,
    queries: tl.tensor,
    halves: tl.tensor,
    state: tl.tensor,
    NORMALISE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write a query in fp32 and in 16 bits. Its `state` is its spread, its logit for the mean row, a bar and a best."""
    example, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, inside = example * WIDTH + columns, columns < WIDTH
    query = tl.load(raw + places, inside, 0).to(tl.float32)
    if NORMALISE:
        query *= SCALE / tl.maximum(tl.sqrt(tl.sum(query * query)), SHORTEST)
    tl.store(queries + places, query, inside)
    tl.store(halves + places, query, inside)
    if mean_row is not None:
        tl.store(state + 4 * example, tl.sqrt(tl.sum(query * query) / WIDTH))
        tl.store(state + 4 * example + 1, tl.sum(query * tl.load(mean_row + columns, inside, 0)))


@triton.jit(do_not_specialize=["n"])
def _score_directions(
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
    scores = _products(halves, examples, n, rows, chosen, WIDTH, 64)
    tl.store(directions + examples[:, None] * count + chosen[None, :], scores, examples[:, None] < n)
    promise = scores * tl.load(terms + 2 * count + chosen)[None, :] + tl.load(terms + 3 * count + chosen)[None, :]
    tl.store(
        winners + examples * (count // ROWS_AT_ONCE) + part, tl.max(_keys(promise, chosen[None, :]), 1), examples < n
    )


@triton.jit(do_not_specialize=["k"])
def _set_bar(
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
    labels = _members(groups, _ids(tl.topk(keys, KEPT)), count, num_labels, SIZE)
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
def _score_groups(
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
    total, best = _logsumexp(tl.where(wanted, NO_LABEL, estimate), 1), tl.full([EXAMPLES], NO_LABEL, tl.float32)
    needed = tl.max(wanted.to(tl.int32), 0)
    turns = tl.cumsum(needed) * needed  # 1, 2, ... for the needed groups
    for first in range(0, tl.sum(needed), ROWS_AT_ONCE // SIZE):
        due = turns[None, :] == first + 1 + tl.arange(0, ROWS_AT_ONCE // SIZE)[:, None]
        chosen = tl.max(tl.where(due, own[None, :], -1), 1)
        labels = _members(groups, chosen, count, num_labels, SIZE)
        logits = _products(halves, examples, n, rows, labels, WIDTH, DEPTH)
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


@triton.jit(do_not_specialize=["k"])
def _finish(
    queries: tl.tensor,
    maxima: tl.tensor,
    tile_maxima: tl.tensor,
    tile_totals: tl.tensor,
    tiles: int,
    log_probs: tl.tensor,
    found: tl.tensor,
    normalisers: tl.tensor,
    k: int,
    rows: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    count: int,
    num_labels: int,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TILES: tl.constexpr,
    PER_TILE: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """Narrow an example's best tiles to their best groups, and those to their best labels."""
    example, every = tl.program_id(0), tl.arange(0, TILES)
    inside = every < tiles
    total = _logsumexp(tl.load(tile_totals + example * tiles + every, inside, NO_LABEL), 0)
    keys = _keys(tl.load(tile_maxima + example * tiles + every, inside, 0), tl.where(inside, every, -1))
    chosen = _members(None, _ids(tl.topk(keys, KEPT)), tiles, count, PER_TILE)
    keys = _keys(tl.load(maxima + example * tiles * PER_TILE + chosen, chosen >= 0, 0), chosen)
    labels = _members(groups, _ids(tl.topk(keys, KEPT)), count, num_labels, SIZE)
    logits = row_logits(queries + example * WIDTH, rows, scales, bias, labels, WIDTH)
    keys, places = tl.topk(_keys(logits, labels), KEPT), tl.arange(0, KEPT)
    normaliser = tl.maximum(total, _logsumexp(logits, 0), propagate_nan=tl.PropagateNan.ALL)
    tl.store(normalisers + example, normaliser)
    tl.store(log_probs + example * k + places, _scores(keys) - normaliser, places < k)
    tl.store(found + example * k + places, tl.maximum(_ids(keys), 0), places < k)
