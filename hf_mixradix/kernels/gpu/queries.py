"""The first Triton kernels of a search, which turn features into queries as `reference.project` does."""

import triton
import triton.language as tl

from .. import reference

SCALE = tl.constexpr(reference.SCALE)
MIN_NORM = tl.constexpr(reference.MIN_NORM)

# The columns of `stats`, in which an adaptive search keeps a few numbers for each example.
QUERY_RMS = tl.constexpr(0)
"""The query's root mean square, which is the standard deviation of its score for a random unit vector."""
MEAN_LOGIT = tl.constexpr(1)
"""The query's dot product with the mean row."""
THRESHOLD = tl.constexpr(2)
"""What a group must be able to score, over `MEAN_LOGIT`, to be worth scoring."""
BEST_LOGIT = tl.constexpr(3)
"""The best logit in the groups that set the threshold."""
NUM_STATS = tl.constexpr(4)

# Chosen by hand.
PROJECTION_BLOCK = tl.constexpr(16)
"""A program of `project_features` computes this many outputs for this many examples."""
BLOCK_HIDDEN = tl.constexpr(128)


@triton.jit(do_not_specialize=["n"])
def project_features(
    features: tl.tensor,
    centre: tl.tensor,
    projection: tl.tensor,
    projected: tl.tensor,
    n: int,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write `(features - centre) @ projection.T` to the `[n, WIDTH]` `projected`, at about fp32's precision."""
    examples = (tl.program_id(0) * PROJECTION_BLOCK + tl.arange(0, PROJECTION_BLOCK)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * PROJECTION_BLOCK + tl.arange(0, PROJECTION_BLOCK)[None, :]
    sums = tl.zeros([PROJECTION_BLOCK, PROJECTION_BLOCK], tl.float32)
    for start in range(0, HIDDEN, BLOCK_HIDDEN):
        columns = start + tl.arange(0, BLOCK_HIDDEN)
        is_column = columns < HIDDEN
        input_mask = (examples < n) & is_column[None, :]
        inputs = tl.load(features + examples * HIDDEN + columns[None, :], mask=input_mask, other=0)
        centred = inputs.to(tl.float32) - tl.load(centre + columns, mask=is_column, other=0).to(tl.float32)[None, :]
        weight_mask = (outputs < WIDTH) & is_column[:, None]
        weights = tl.load(projection + outputs * HIDDEN + columns[:, None], mask=weight_mask, other=0)
        sums = tl.dot(centred, weights.to(tl.float32), sums, input_precision="tf32x3")
    tl.store(projected + examples * WIDTH + outputs, sums, mask=(examples < n) & (outputs < WIDTH))


@triton.jit
def prepare_queries(
    projected: tl.tensor,
    mean_row: tl.tensor,
    queries: tl.tensor,
    half_queries: tl.tensor,
    stats: tl.tensor,
    NORMALISE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Write one example's query in fp32 and in 16 bits. Given a `mean_row`, write its first two `stats` too."""
    example = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_WIDTH)
    offsets = example * WIDTH + columns
    is_column = columns < WIDTH
    query = tl.load(projected + offsets, mask=is_column, other=0).to(tl.float32)
    if NORMALISE:
        norm = tl.sqrt(tl.sum(query * query))
        query *= SCALE / tl.maximum(norm, MIN_NORM)
    tl.store(queries + offsets, query, mask=is_column)
    tl.store(half_queries + offsets, query, mask=is_column)
    if mean_row is not None:
        example_stats = stats + NUM_STATS * example
        tl.store(example_stats + QUERY_RMS, tl.sqrt(tl.sum(query * query) / WIDTH))
        tl.store(example_stats + MEAN_LOGIT, tl.sum(query * tl.load(mean_row + columns, mask=is_column, other=0)))
