"""The Triton kernel that ends a search."""

import triton
import triton.language as tl

from .blocks import NO_LABEL, key_ids, key_scores, labels_of, logsumexp, row_logits, sort_keys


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
    total = logsumexp(tl.load(tile_totals + example * tiles + every, inside, NO_LABEL), 0)
    keys = sort_keys(tl.load(tile_maxima + example * tiles + every, inside, 0), tl.where(inside, every, -1))
    chosen = labels_of(None, key_ids(tl.topk(keys, KEPT)), tiles, count, PER_TILE)
    keys = sort_keys(tl.load(maxima + example * tiles * PER_TILE + chosen, chosen >= 0, 0), chosen)
    labels = labels_of(groups, key_ids(tl.topk(keys, KEPT)), count, num_labels, SIZE)
    logits = row_logits(queries + example * WIDTH, rows, scales, bias, labels, WIDTH)
    keys, places = tl.topk(sort_keys(logits, labels), KEPT), tl.arange(0, KEPT)
    normaliser = tl.maximum(total, logsumexp(logits, 0), propagate_nan=tl.PropagateNan.ALL)
    tl.store(normalisers + example, normaliser)
    tl.store(log_probs + example * k + places, key_scores(keys) - normaliser, places < k)
    tl.store(found + example * k + places, tl.maximum(key_ids(keys), 0), places < k)
