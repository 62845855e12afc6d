"""The Triton kernels that turn features into queries."""

import triton
import triton.language as tl

from .. import reference

SCALE, SHORTEST = map(tl.constexpr, (reference.SCALE, reference.SHORTEST))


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
