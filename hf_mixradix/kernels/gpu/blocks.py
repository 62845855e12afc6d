"""Device functions that the Triton kernels share: sort keys, and products of queries with gathered rows.

In every kernel, an optional pointer may be None, which Triton resolves when it compiles.
"""

import triton
import triton.language as tl

from .. import reference

NO_LABEL = tl.constexpr(reference.NO_LABEL)
LOWEST_KEY = tl.constexpr(-(2**63))
"""The sort key of padding."""

# Chosen by hand.
BLOCK_COLUMNS = tl.constexpr(64)


@triton.jit
def _flip_if_negative(bits: tl.tensor) -> tl.tensor:
    """Map a float's bits to an integer that sorts as the float does. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def sort_keys(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Pack fp32 scores and their ids into int64 keys that sort by score. The id -1 gets `LOWEST_KEY`."""
    high = _flip_if_negative(scores.to(tl.int32, bitcast=True)).to(tl.int64) << 32
    low = ids.to(tl.int64) + 1
    keys = high | low
    return tl.where(ids < 0, LOWEST_KEY, keys)


@triton.jit
def key_ids(keys: tl.tensor) -> tl.tensor:
    """Unpack the ids of `sort_keys`."""
    return keys.to(tl.int32) - 1


@triton.jit
def key_scores(keys: tl.tensor) -> tl.tensor:
    """Unpack the scores of `sort_keys`; `NO_LABEL` for the id -1."""
    bits = (keys >> 32).to(tl.int32)
    is_padding = key_ids(keys) < 0
    return tl.where(is_padding, NO_LABEL, _flip_if_negative(bits).to(tl.float32, bitcast=True))


@triton.jit
def logsumexp(scores: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    maximum = tl.maximum(tl.max(scores, axis), NO_LABEL)
    return maximum + tl.log(tl.sum(tl.exp(scores - tl.expand_dims(maximum, axis)), axis))


@triton.jit
def group_members(
    groups: tl.tensor, group_ids: tl.tensor, num_groups: int, num_members: int, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the members of the groups `group_ids` as one vector, padded with -1.

    Args:
        groups: `[num_groups, GROUP_SIZE]` members, or None if each group is a run of consecutive ids.
    """
    positions = group_ids[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    is_group = (positions >= 0) & (group_ids[:, None] < num_groups)
    if groups is None:
        members = tl.where(is_group & (positions < num_members), positions, -1)
    else:
        members = tl.load(groups + positions, mask=is_group, other=-1)
    return tl.ravel(members)


@triton.jit
def row_logits(
    query: tl.tensor, rows: tl.tensor, scales: tl.tensor, bias: tl.tensor, ids: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return one query's fp32 logits for the rows `ids`; `NO_LABEL` for the id -1. `scales` is optional."""
    row_starts = rows + ids.to(tl.int64)[:, None] * WIDTH
    sums = tl.zeros([ids.shape[0], BLOCK_COLUMNS], tl.float32)
    for start in range(0, WIDTH, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
        weights = tl.load(row_starts + columns, mask=(ids[:, None] >= 0) & (columns < WIDTH), other=0).to(tl.float32)
        sums += weights * tl.load(query + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    logits = tl.sum(sums, 1)
    is_row = ids >= 0
    if scales is not None:
        logits *= tl.load(scales + ids, mask=is_row, other=0).to(tl.float32)
    logits += tl.load(bias + ids, mask=is_row, other=0).to(tl.float32)
    return tl.where(is_row, logits, NO_LABEL)


@triton.jit
def half_products(
    half_queries: tl.tensor,
    examples: tl.tensor,
    n: int,
    rows: tl.tensor,
    ids: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return the `[examples, ids]` dot products of 16-bit queries with rows, computed on the tensor cores."""
    sums = tl.zeros([examples.shape[0], ids.shape[0]], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        query_mask = (examples[:, None] < n) & (columns < WIDTH)
        queries = tl.load(half_queries + examples[:, None] * WIDTH + columns, mask=query_mask, other=0)
        row_mask = (ids[:, None] >= 0) & (columns < WIDTH)
        weights = tl.load(rows + ids.to(tl.int64)[:, None] * WIDTH + columns, mask=row_mask, other=0)
        sums = tl.dot(queries, tl.trans(weights.to(queries.dtype)), sums)
    return sums
