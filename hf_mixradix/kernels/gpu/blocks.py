"""What the Triton kernels are built from: ranking scores with their ids, and multiplying queries by chosen rows."""

import triton
import triton.language as tl

from .. import reference

NO_LABEL = tl.constexpr(reference.NO_LABEL)


@triton.jit
def sort_keys(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Join scores and ids into integers that sort as the scores do; an id of -1 sorts last."""
    bits = scores.to(tl.int32, bitcast=True)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32 | ids.to(tl.int64) + 1
    return tl.where(ids < 0, -(2**63), keys)


@triton.jit
def key_ids(keys: tl.tensor) -> tl.tensor:
    return keys.to(tl.int32) - 1


@triton.jit
def key_scores(keys: tl.tensor) -> tl.tensor:
    bits = (keys >> 32).to(tl.int32)
    return tl.where(key_ids(keys) < 0, NO_LABEL, (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True))


@triton.jit
def logsumexp(scores: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    top = tl.maximum(tl.max(scores, axis), NO_LABEL)
    return top + tl.log(tl.sum(tl.exp(scores - tl.expand_dims(top, axis)), axis))


@triton.jit
def labels_of(groups: tl.tensor, chosen: tl.tensor, count: int, num_labels: int, SIZE: tl.constexpr) -> tl.tensor:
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
def products(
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
