"""Triton training kernels for chosen rows of a table. `reference` documents the functions of the same names."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..reference import RowStep
from ..reference import largest as largest
from ..reference import row_gradients as row_gradients
from .blocks import BLOCK_COLUMNS, row_logits

TINY = tl.constexpr(reference.TINY)
UPSCALE = tl.constexpr(1e15)
"""Keeps the squares of small mean squares from underflowing in fp32."""

# Chosen by hand.
BLOCK_LOGITS = tl.constexpr(32)
BLOCK_IDS = tl.constexpr(64)
BLOCK_MOMENTS = tl.constexpr(1024)
UPDATE_BLOCK_VALUES = 2048
UPDATE_MAX_COLUMNS = 512
NUM_PROGRAMS = tl.constexpr(512)
"""How many programs share `_measure_rows`. Each writes its own partial sums, so the total is deterministic."""

# Where the parts of `partial_sums` start.
SUMS = tl.constexpr(0)
"""Each program's sum of the rows' mean squares."""
SUMS_OF_SQUARES = tl.constexpr(NUM_PROGRAMS.value)
"""Each program's sum of their squares, times `UPSCALE`."""
DECAYED_TYPICAL = tl.constexpr(2 * NUM_PROGRAMS.value)
"""One value: the typical row's moment after decay. All programs of `_step_rows` read it while one replaces it."""


def chosen_logits(queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    n, m = ids.shape
    logits = queries.new_empty(n, m, dtype=torch.float32)
    inputs = (tensor.contiguous() for tensor in (queries, weight, bias, ids))
    grid = n, triton.cdiv(m, BLOCK_LOGITS.value)
    _chosen_logits[grid](*inputs, logits, m, weight.shape[1])
    return logits


def query_gradients(weight: Tensor, ids: Tensor, grad: Tensor) -> Tensor:
    n, m = ids.shape
    width = weight.shape[1]
    query_grad = weight.new_empty(n, width)
    grid = n, triton.cdiv(width, BLOCK_COLUMNS.value)
    _query_gradients[grid](weight.contiguous(), ids.contiguous(), grad.contiguous(), query_grad, m, width)
    return query_grad


def update_rows(weights: Tensor, rows: Tensor | None, values: Tensor, step: RowStep) -> None:
    grad = values.contiguous()
    m, width = grad.shape
    block_columns = min(UPDATE_MAX_COLUMNS, triton.next_power_of_2(width))
    block_rows = UPDATE_BLOCK_VALUES // block_columns
    sizes = {"m": m, "num_rows": len(weights), "WIDTH": width, "ROWS": block_rows, "COLUMNS": block_columns}
    mean_squares = step.moments.new_empty(m)
    partial_sums = step.moments.new_empty(DECAYED_TYPICAL.value + 1)
    shared = grad, mean_squares, partial_sums, step.moments, step.steps, step.beta
    _measure_rows[(NUM_PROGRAMS.value,)](*shared, **sizes)
    settings = float(step.rate), step.eps, step.decay, step.sign, step.floor
    _step_rows[(triton.cdiv(m, block_rows),)](weights, rows, *shared, *settings, **sizes)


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
    example = tl.program_id(0).to(tl.int64)
    indices = tl.program_id(1) * BLOCK_LOGITS + tl.arange(0, BLOCK_LOGITS)
    row_ids = tl.load(ids + example * m + indices, mask=indices < m, other=-1)
    scores = row_logits(queries + example * WIDTH, weight, None, bias, row_ids, WIDTH)
    tl.store(logits + example * m + indices, scores, mask=indices < m)


@triton.jit
def _query_gradients(
    weight: tl.tensor, ids: tl.tensor, grad: tl.tensor, query_grad: tl.tensor, m: int, WIDTH: tl.constexpr
) -> None:
    example = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    sums = tl.zeros([BLOCK_IDS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, m, BLOCK_IDS):
        indices = start + tl.arange(0, BLOCK_IDS)[:, None]
        row_ids = tl.load(ids + example * m + indices, mask=indices < m, other=-1).to(tl.int64)
        row_mask = (row_ids >= 0) & (columns[None, :] < WIDTH)
        rows = tl.load(weight + row_ids * WIDTH + columns[None, :], mask=row_mask, other=0).to(tl.float32)
        sums += rows * tl.load(grad + example * m + indices, mask=indices < m, other=0).to(tl.float32)
    tl.store(query_grad + example * WIDTH + columns, tl.sum(sums, 0), mask=columns < WIDTH)


@triton.jit
def _measure_rows(
    grad: tl.tensor,
    mean_squares: tl.tensor,
    partial_sums: tl.tensor,
    moments: tl.tensor,
    steps: tl.tensor,
    beta: float,
    m: int,
    num_rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first half of `update_rows`: decay the moments, count the step, and write the gradient's mean squares."""
    program = tl.program_id(0)
    for start in range(program * BLOCK_MOMENTS, num_rows, NUM_PROGRAMS * BLOCK_MOMENTS):
        ids = start + tl.arange(0, BLOCK_MOMENTS)
        decayed = tl.load(moments + ids, mask=ids < num_rows) * beta
        tl.store(moments + ids, decayed, mask=ids < num_rows)

    sums = tl.zeros([ROWS], tl.float32)
    sums_of_squares = tl.zeros([ROWS], tl.float32)
    for start in range(program * ROWS, m, NUM_PROGRAMS * ROWS):
        indices = start + tl.arange(0, ROWS)
        mean_square = tl.zeros([ROWS], tl.float32)
        for first_column in range(0, WIDTH, COLUMNS):
            columns = first_column + tl.arange(0, COLUMNS)[None, :]
            mask = (indices[:, None] < m) & (columns < WIDTH)
            values = tl.load(grad + indices.to(tl.int64)[:, None] * WIDTH + columns, mask=mask, other=0).to(tl.float32)
            mean_square += tl.sum(values * values, 1) / WIDTH
        tl.store(mean_squares + indices, mean_square, mask=indices < m)
        sums += mean_square
        sums_of_squares += mean_square * (mean_square * UPSCALE)

    tl.store(partial_sums + SUMS + program, tl.sum(sums))
    tl.store(partial_sums + SUMS_OF_SQUARES + program, tl.sum(sums_of_squares))
    if program == 0:
        tl.store(partial_sums + DECAYED_TYPICAL, tl.load(moments + num_rows) * beta)
        tl.store(steps, tl.load(steps) + 1)


@triton.jit
def _step_rows(
    weights: tl.tensor,
    rows: tl.tensor,
    grad: tl.tensor,
    mean_squares: tl.tensor,
    partial_sums: tl.tensor,
    moments: tl.tensor,
    steps: tl.tensor,
    beta: float,
    rate: float,
    eps: float,
    decay: float,
    sign: float,
    floor: float,
    m: int,
    num_rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The second half of `update_rows`: add the mean squares to the moments, and update the weights."""
    indices = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    program_sums = partial_sums + tl.arange(0, NUM_PROGRAMS)
    sum_of_squares = tl.sum(tl.load(program_sums + SUMS_OF_SQUARES))
    typical_square = sum_of_squares / tl.maximum(tl.sum(tl.load(program_sums + SUMS)) * UPSCALE, TINY)
    typical_moment = tl.load(partial_sums + DECAYED_TYPICAL) + (1 - beta) * typical_square
    if tl.program_id(0) == 0:
        tl.store(moments + num_rows, typical_moment)

    mean_square = tl.load(mean_squares + indices, mask=indices < m, other=0)
    ids = indices.to(tl.int64)
    is_updated = indices < m
    if rows is not None:
        ids = tl.load(rows + indices, mask=is_updated, other=0)
        # `reference.merged_repeats` leaves zeros at a repeated id, which must not race with the row's real update.
        is_updated = mean_square != 0
    moment = tl.load(moments + ids, mask=is_updated, other=0) + (1 - beta) * mean_square
    tl.store(moments + ids, moment, mask=is_updated)

    bias_correction = 1 - tl.exp(tl.load(steps) * tl.log(beta))
    rms = tl.sqrt((moment + floor * typical_moment) / bias_correction)
    for first_column in range(0, WIDTH, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        mask = is_updated[:, None] & (columns < WIDTH)
        targets = weights + ids[:, None] * WIDTH + columns
        values = tl.load(grad + indices.to(tl.int64)[:, None] * WIDTH + columns, mask=mask, other=0).to(tl.float32)
        decayed = tl.load(targets, mask=mask, other=0).to(tl.float32) * (1 - rate * decay)
        step_sizes = sign * rate / (rms + eps)
        tl.store(targets, decayed + values * step_sizes[:, None], mask=mask)
