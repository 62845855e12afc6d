"""Training's work on chosen rows, as Triton kernels. Each function does what its namesake in `reference` does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import RARE_ROW_FLOOR, RowStep
from ..reference import row_gradients as row_gradients
from .blocks import row_logits

FLOOR = tl.constexpr(RARE_ROW_FLOOR)
RAISE = tl.constexpr(1e15)
"""Keeps the squares of small mean squares from rounding to zero."""
PROGRAMS = tl.constexpr(512)


def chosen_logits(queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    (n, m), logits = ids.shape, queries.new_empty(ids.shape, dtype=torch.float32)
    inputs = (tensor.contiguous() for tensor in (queries, weight, bias, ids))
    _chosen_logits[n, triton.cdiv(m, 32)](*inputs, logits, m, weight.shape[1])
    return logits


def query_gradients(weight: Tensor, ids: Tensor, grad: Tensor) -> Tensor:
    (n, m), width = ids.shape, weight.shape[1]
    sums = weight.new_empty(n, width)
    _query_gradients[n, triton.cdiv(width, 64)](
        weight.contiguous(), ids.contiguous(), grad.contiguous(), sums, m, width
    )
    return sums


def update_rows(weights: Tensor, rows: Tensor | None, values: Tensor, step: RowStep) -> None:
    (m, width), values = values.shape, values.contiguous()
    columns = min(512, triton.next_power_of_2(width))
    block, squares, sums = 2048 // columns, step.moments.new_empty(m), step.moments.new_empty(2 * PROGRAMS.value + 1)
    sizes = {"m": m, "count": len(weights), "WIDTH": width, "ROWS": block, "COLUMNS": columns}
    _measure_rows[(PROGRAMS.value,)](values, squares, sums, step.moments, step.steps, step.beta, **sizes)
    _move_rows[(triton.cdiv(m, block),)](weights, rows, values, squares, sums, *step, **sizes)


@triton.jit
def _chosen_logits(
    queries: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    logits: tl.tensor,
    m: int,
    WIDTH: tl.constexpr,
) -> None:
    example, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * 32 + tl.arange(0, 32)
    own = tl.load(ids + example * m + places, places < m, -1)
    tl.store(
        logits + example * m + places, row_logits(queries + example * WIDTH, weight, None, bias, own, WIDTH), places < m
    )


@triton.jit
def _query_gradients(
    weight: tl.tensor, ids: tl.tensor, grad: tl.tensor, sums: tl.tensor, m: int, WIDTH: tl.constexpr
) -> None:
    example, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * 64 + tl.arange(0, 64)
    terms = tl.zeros([64, 64], tl.float32)
    for first in range(0, m, 64):
        places = first + tl.arange(0, 64)[:, None]
        own = tl.load(ids + example * m + places, places < m, -1).to(tl.int64)
        rows = tl.load(weight + own * WIDTH + columns[None, :], (own >= 0) & (columns[None, :] < WIDTH), 0)
        terms += rows.to(tl.float32) * tl.load(grad + example * m + places, places < m, 0).to(tl.float32)
    tl.store(sums + example * WIDTH + columns, tl.sum(terms, 0), columns < WIDTH)


@triton.jit
def _measure_rows(
    values: tl.tensor,
    squares: tl.tensor,
    sums: tl.tensor,
    moments: tl.tensor,
    steps: tl.tensor,
    beta: float,
    m: int,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Decay the moments, and write each gradient row's mean square, with this program's share of their sums."""
    program, plain, weighted = tl.program_id(0), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(program * 1024, count, PROGRAMS * 1024):
        some = first + tl.arange(0, 1024)
        tl.store(moments + some, tl.load(moments + some, some < count) * beta, some < count)
    for first in range(program * ROWS, m, PROGRAMS * ROWS):
        places, own = first + tl.arange(0, ROWS), tl.zeros([ROWS], tl.float32)
        for left in range(0, WIDTH, COLUMNS):
            columns = left + tl.arange(0, COLUMNS)[None, :]
            inside = (places[:, None] < m) & (columns < WIDTH)
            part = tl.load(values + places.to(tl.int64)[:, None] * WIDTH + columns, inside, 0).to(tl.float32)
            own += tl.sum(part * part, 1) / WIDTH
        tl.store(squares + places, own, places < m)
        plain, weighted = plain + own, weighted + own * (own * RAISE)
    tl.store(sums + program, tl.sum(plain))
    tl.store(sums + PROGRAMS + program, tl.sum(weighted))
    if program == 0:
        tl.store(sums + 2 * PROGRAMS, tl.load(moments + count) * beta)
        tl.store(steps, tl.load(steps) + 1)


@triton.jit
def _move_rows(
    weights: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    squares: tl.tensor,
    sums: tl.tensor,
    moments: tl.tensor,
    steps: tl.tensor,
    rate: tl.tensor,
    beta: float,
    eps: float,
    decay: float,
    sign: float,
    m: int,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    places, shares = tl.program_id(0) * ROWS + tl.arange(0, ROWS), sums + tl.arange(0, PROGRAMS)
    typical = tl.sum(tl.load(shares + PROGRAMS)) / tl.maximum(tl.sum(tl.load(shares)) * RAISE, 1e-38)
    typical = tl.load(sums + 2 * PROGRAMS) + (1 - beta) * typical
    if tl.program_id(0) == 0:
        tl.store(moments + count, typical)
    own, ids, live = tl.load(squares + places, places < m, 0), places.to(tl.int64), places < m
    if rows is not None:
        # A row of zeros only fills the place of a repeated id, and must not race with the real one.
        ids, live = tl.load(rows + places, live, 0), own != 0
    moment = tl.load(moments + ids, live, 0) + (1 - beta) * own
    tl.store(moments + ids, moment, live)
    scale = tl.sqrt((moment + FLOOR * typical) / (1 - tl.exp(tl.load(steps) * tl.log(beta))))
    lr = tl.load(rate)
    for left in range(0, WIDTH, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)[None, :]
        inside, targets = live[:, None] & (columns < WIDTH), weights + ids[:, None] * WIDTH + columns
        part = tl.load(values + places.to(tl.int64)[:, None] * WIDTH + columns, inside, 0).to(tl.float32)
        kept = tl.load(targets, inside, 0).to(tl.float32) * (1 - lr * decay)
        tl.store(targets, kept + part * (sign * lr / (scale + eps))[:, None], inside)
