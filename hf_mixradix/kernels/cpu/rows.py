"""Numba training kernels for chosen rows of an fp32 table. `reference` documents the functions of the same names.

The rows are scattered through memory, so these kernels are bound by memory latency, and prefetch each row.
"""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ..reference import NO_LABEL, TINY, RowStep, sparse_rows
from .compiling import Array, compiled, dot, in_threads, inlined, view
from .tables import add_rows, prefetch_row

# Chosen by hand.
PREFETCH_DISTANCE = 4
"""How many rows ahead to prefetch."""
RUN_LENGTH = 16
"""Candidate ids come in whole groups. Scoring runs of this many in order of their first id fetches a group once."""
VALUES_PER_MICROSECOND = 4000
"""A rough throughput, which decides how many threads are worth using."""


def largest(values: Tensor, k: int) -> Tensor:
    columns = np.empty((len(values), k), np.int64)
    bits = view(values).view(np.int32)
    microseconds = values.numel() * 4 / VALUES_PER_MICROSECOND
    in_threads(_largest, (bits, columns), microseconds=microseconds)
    return torch.from_numpy(columns)


def chosen_logits(queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    logits = np.empty(ids.shape, float32)
    rows = view(ids.int())
    run_order = rows[:, ::RUN_LENGTH].ravel().argsort()
    shared = view(queries), rows, logits, view(weight), view(bias)
    microseconds = ids.numel() * weight.shape[1] / VALUES_PER_MICROSECOND
    in_threads(_chosen_logits, (run_order,), *shared, microseconds=microseconds)
    return torch.from_numpy(logits)


def query_gradients(weight: Tensor, ids: Tensor, grad: Tensor) -> Tensor:
    query_grad = np.zeros((len(ids), weight.shape[1]), float32)
    microseconds = ids.numel() * weight.shape[1] / VALUES_PER_MICROSECOND
    in_threads(_query_gradients, (view(grad), view(ids.int()), query_grad), view(weight), microseconds=microseconds)
    return torch.from_numpy(query_grad)


def row_gradients(queries: Tensor, rows: Tensor, grad: Tensor, count: int, sparse: bool) -> tuple[Tensor, Tensor]:
    sorted_rows, positions = _uses_by_row(view(rows), view(grad))
    starts = np.flatnonzero(np.diff(sorted_rows, prepend=-1))
    ends = np.append(starts, len(positions))[1:]

    width = queries.shape[1]
    weight_values = torch.empty(len(starts), width)
    bias_values = torch.empty(len(starts))
    per_row = starts, ends, view(weight_values), view(bias_values)
    microseconds = len(positions) * width / VALUES_PER_MICROSECOND
    in_threads(_row_gradients, per_row, positions, view(queries), view(grad), microseconds=microseconds)

    touched = torch.from_numpy(sorted_rows[starts])
    weight_grad = sparse_rows(touched, weight_values, count)
    bias_grad = sparse_rows(touched, bias_values, count)
    if sparse:
        return weight_grad, bias_grad
    return weight_grad.to_dense(), bias_grad.to_dense()


def _uses_by_row(rows: Array, grad: Array) -> tuple[Array, Array]:
    """Return the row ids and flat positions of the nonzero `[n, m]` gradients, sorted by row and then by position."""
    positions = np.flatnonzero(grad != 0)
    if not len(positions):
        positions = np.zeros(1, np.int64)  # A gradient has at least one row.
    position_bits = grad.size.bit_length()
    keys = np.sort((rows.ravel()[positions].astype(np.int64) << position_bits) | positions)
    return keys >> position_bits, keys & ((1 << position_bits) - 1)


def update_rows(weights: Tensor, rows: Tensor | None, values: Tensor, step: RowStep) -> None:
    ids = np.arange(len(weights)) if rows is None else view(rows)
    grad = view(values)
    microseconds = grad.size / VALUES_PER_MICROSECOND
    mean_squares = np.empty(len(ids), float32)
    in_threads(_mean_squares, (grad, mean_squares), microseconds=microseconds / 4)

    moments = view(step.moments.mul_(step.beta))
    moments[ids] += (1 - step.beta) * mean_squares
    shares = mean_squares / max(mean_squares.sum(), TINY)
    moments[-1] += (1 - step.beta) * (shares * mean_squares).sum()

    rate = float32(step.rate)
    bias_correction = 1 - step.beta ** float32(step.steps.add_(1).item())
    rms = np.sqrt((moments[ids] + step.floor * moments[-1]) / bias_correction)
    step_sizes = (step.sign * rate / (rms + step.eps)).astype(float32)
    decay_factor = float32(1 - rate * step.decay)
    in_threads(_step_rows, (ids, grad, step_sizes), view(weights), decay_factor, microseconds=microseconds)


@compiled
def _largest(bits: Array, columns: Array) -> None:
    """Bisect for a threshold that `k` values reach. Counting vectorises, whereas a heap mispredicts its branches.

    Args:
        bits: `[n, m]` fp32 values, viewed as int32.
        columns: The `[n, k]` output.
    """
    keys = np.empty(bits.shape[1], np.int32)
    k = columns.shape[1]
    for example in range(len(bits)):
        for column in range(len(keys)):
            # Flipping a negative float's other bits gives integers that sort as the floats do.
            value = bits[example, column]
            keys[column] = value ^ ((value >> 31) & 0x7FFFFFFF)

        low = -(2**31)
        high = 2**31
        reaching_low = len(keys)
        while reaching_low > k and high - low > 1:
            middle = np.int32((low + high) >> 1)
            count = np.int32(0)
            for column in range(len(keys)):
                count = np.int32(count + (keys[column] >= middle))
            if count >= k:
                low = int(middle)
                reaching_low = int(count)
            else:
                high = int(middle)

        found = 0
        ties_to_skip = reaching_low - k
        for column in range(len(keys)):
            if keys[column] < low:
                continue
            if keys[column] == low and ties_to_skip:
                ties_to_skip -= 1
            else:
                columns[example, found] = column
                found += 1


@inlined
def _prefetch(weight: Array, row: int) -> None:
    if row >= 0:
        prefetch_row(weight, row)


@compiled
def _chosen_logits(run_order: Array, queries: Array, ids: Array, logits: Array, weight: Array, bias: Array) -> None:
    """Score runs of `RUN_LENGTH` ids in the given order, and meanwhile prefetch the rows of the next run."""
    m = ids.shape[1]
    runs_per_example = -(-m // RUN_LENGTH)
    for index in range(len(run_order)):
        example, run = divmod(run_order[index], runs_per_example)
        next_example, next_run = divmod(run_order[min(index + 1, len(run_order) - 1)], runs_per_example)
        start = run * RUN_LENGTH
        for column in range(start, min(start + RUN_LENGTH, m)):
            row = ids[example, column]
            next_row = ids[next_example, min(column + (next_run - run) * RUN_LENGTH, m - 1)]
            if next_row != row:
                _prefetch(weight, next_row)
            if 0 <= row < len(weight):
                logits[example, column] = dot(weight, row, queries, example) + bias[row]
            else:
                logits[example, column] = NO_LABEL


@compiled
def _query_gradients(grad: Array, ids: Array, query_grad: Array, weight: Array) -> None:
    rows = np.empty(ids.shape[1], np.int32)
    factors = np.empty(ids.shape[1], float32)
    for example in range(len(ids)):
        count = 0
        for index in range(ids.shape[1]):
            row = ids[example, index]
            rows[count] = row
            factors[count] = grad[example, index]
            count += (row >= 0) & (row < len(weight))
        add_rows(weight, rows[:count], factors, query_grad, example)


@compiled
def _row_gradients(
    starts: Array, ends: Array, weight_grad: Array, bias_grad: Array, positions: Array, queries: Array, grad: Array
) -> None:
    """Sum each touched row's gradient over its uses, `positions[starts[row] : ends[row]]` in the flattened `grad`."""
    for row in range(len(starts)):
        bias_grad[row] = 0
        for column in range(queries.shape[1]):
            weight_grad[row, column] = 0
        for use in range(starts[row], ends[row]):
            example, index = divmod(positions[use], grad.shape[1])
            factor = grad[example, index]
            bias_grad[row] += factor
            for column in range(queries.shape[1]):
                weight_grad[row, column] += factor * queries[example, column]


@compiled
def _mean_squares(values: Array, mean_squares: Array) -> None:
    for row in range(len(values)):
        mean_squares[row] = dot(values, row, values, row) / values.shape[1]


@compiled
def _step_rows(rows: Array, grad: Array, step_sizes: Array, weights: Array, decay_factor: float32) -> None:
    for index in range(len(rows)):
        _prefetch(weights, rows[min(index + PREFETCH_DISTANCE, len(rows) - 1)])
        row = rows[index]
        step_size = step_sizes[index]
        for column in range(weights.shape[1]):
            weights[row, column] = decay_factor * weights[row, column] + step_size * grad[index, column]
