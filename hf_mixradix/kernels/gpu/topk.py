"""The last Triton kernel of a search, which rescores the best groups in fp32 and writes the results."""

import triton
import triton.language as tl

from .blocks import NO_LABEL, group_members, key_ids, key_scores, logsumexp, row_logits, sort_keys


@triton.jit(do_not_specialize=["k"])
def select_topk(
    queries: tl.tensor,
    group_maxima: tl.tensor,
    tile_maxima: tl.tensor,
    tile_logsumexps: tl.tensor,
    num_tiles: int,
    top_log_probs: tl.tensor,
    top_labels: tl.tensor,
    normalisers: tl.tensor,
    k: int,
    rows: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    num_groups: int,
    num_labels: int,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """Find one example's `KEPT` best tiles, the `KEPT` best groups in those, and the `k` best labels in those."""
    example = tl.program_id(0)
    tiles = tl.arange(0, PADDED_TILES)
    is_tile = tiles < num_tiles
    total = logsumexp(tl.load(tile_logsumexps + example * num_tiles + tiles, mask=is_tile, other=NO_LABEL), 0)

    tile_scores = tl.load(tile_maxima + example * num_tiles + tiles, mask=is_tile, other=0)
    best_tiles = key_ids(tl.topk(sort_keys(tile_scores, tl.where(is_tile, tiles, -1)), KEPT))

    group_ids = group_members(None, best_tiles, num_tiles, num_groups, TILE_SIZE)
    group_scores = tl.load(group_maxima + example * num_tiles * TILE_SIZE + group_ids, mask=group_ids >= 0, other=0)
    best_groups = key_ids(tl.topk(sort_keys(group_scores, group_ids), KEPT))

    labels = group_members(groups, best_groups, num_groups, num_labels, GROUP_SIZE)
    logits = row_logits(queries + example * WIDTH, rows, scales, bias, labels, WIDTH)
    keys = tl.topk(sort_keys(logits, labels), KEPT)

    # The total came from 16-bit logits, so it may fall short of what the rescored labels alone add up to.
    normaliser = tl.maximum(total, logsumexp(logits, 0), propagate_nan=tl.PropagateNan.ALL)
    ranks = tl.arange(0, KEPT)
    tl.store(normalisers + example, normaliser)
    tl.store(top_log_probs + example * k + ranks, key_scores(keys) - normaliser, mask=ranks < k)
    tl.store(top_labels + example * k + ranks, tl.maximum(key_ids(keys), 0), mask=ranks < k)
