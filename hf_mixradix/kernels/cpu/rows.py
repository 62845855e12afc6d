"""Training's work on chosen fp32 rows, in Numba. Each function does what its namesake in `reference` does.

The rows lie scattered through memory, so the time goes in waiting for them. These kernels ask for each row early.
"""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ..reference import NO_LABEL, RARE_ROW_FLOOR, RowStep, sparse_rows
from .compiling import Array, compiled, dot, in_threads, inlined, view
from .tables import prefetch_row

AHEAD = 4
RUN = 16
"""Candidates come in whole groups. Runs of this many are scored in order of their first, so a group is fetched once."""
VALUES_PER_MICROSECOND = 4000


def largest(values: Tensor, k: int) -> Tensor:
    """Return the columns of each row's `k` largest fp32 values, in no order."""
    columns, work = np.empty((len(values), k), np.int64), values.numel() * 4 / VALUES_PER_MICROSECOND
    in_threads(_largest, (view(values).view(np.int32), columns), microseconds=work)
    return torch.from_numpy(columns)


def chosen_logits(queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    logits, work = np.empty(ids.shape, float32), ids.numel() * weight.shape[1] / VALUES_PER_MICROSECOND
    rows = view(ids.int())
    order = rows[:, ::RUN].ravel().argsort()
    in_threads(_chosen_logits, (order,), view(queries), rows, logits, view(weight), view(bias), microseconds=work)
    return torch.from_numpy(logits)


def query_gradients(weight: Tensor, ids: Tensor, grad: Tensor) -> Tensor:
    sums, work = np.zeros((len(ids), weight.shape[1]), float32), ids.numel() * weight.shape[1] / VALUES_PER_MICROSECOND
    in_threads(_query_gradients, (view(grad), view(ids.int()), sums), view(weight), microseconds=work)
    return torch.from_numpy(sums)


def row_gradients(queries: Tensor, rows: Tensor, grad: Tensor, count: int, sparse: bool) -> tuple[Tensor, Tensor]:
    used = np.flatnonzero(view(grad) != 0)
    used = used if len(used) else np.zeros(1, np.int64)  # A gradient has at least one row.
    shift = grad.numel().bit_length()
    ordered = np.sort(view(rows).ravel()[used].astype(np.int64) << shift | used)  # By row, and then by example.
    firsts = np.flatnonzero(np.diff(ordered >> shift, prepend=-1))
    touched, ends = torch.from_numpy(ordered[firsts] >> shift), np.append(firsts, len(used))[1:]
    to_weight, to_bias = torch.empty(len(firsts), queries.shape[1]), torch.empty(len(firsts))
    parts, shared = (firsts, ends, view(to_weight), view(to_bias)), (view(queries), view(grad))
    work = len(used) * queries.shape[1] / VALUES_PER_MICROSECOND
    in_threads(_row_gradients, parts, ordered & (1 << shift) - 1, *shared, microseconds=work)
    found = sparse_rows(touched, to_weight, count), sparse_rows(touched, to_bias, count)
    return found if sparse else (found[0].to_dense(), found[1].to_dense())


def update_rows(weights: Tensor, rows: Tensor | None, values: Tensor, step: RowStep) -> None:
    where, grad = np.arange(len(weights)) if rows is None else view(rows), view(values)
    squares, work = np.empty(len(where), float32), grad.size / VALUES_PER_MICROSECOND
    in_threads(_mean_squares, (grad, squares), microseconds=work / 4)
    moments, rate = view(step.moments.mul_(step.beta)), step.rate.numpy()[()]
    moments[where] += (1 - step.beta) * squares
    moments[-1] += (1 - step.beta) * (squares / max(squares.sum(), 1e-38) * squares).sum()
    scale = np.sqrt((moments[where] + RARE_ROW_FLOOR * moments[-1]) / (1 - step.beta ** step.steps.add_(1).numpy()[()]))
    factors = (step.sign * rate / (scale + step.eps)).astype(float32)
    in_threads(_add_rows, (where, grad, factors), view(weights), float32(1 - rate * step.decay), microseconds=work)


@compiled
def _largest(bits: Array, columns: Array) -> None:
    """Find the bar that `k` values pass by bisection. Counting is vectorised, whereas a heap's branches are guesses."""
    keys, k = np.empty(bits.shape[1], np.int32), columns.shape[1]
    for e in range(len(bits)):
        for place in range(len(keys)):
            keys[place] = bits[e, place] ^ (bits[e, place] >> 31 & 0x7FFFFFFF)  # Integers in the floats' order.
        low, high, passing = -(2**31), 2**31, len(keys)
        while passing > k and high - low > 1:
            bar, count = np.int32((low + high) >> 1), np.int32(0)
            for place in range(len(keys)):
                count = np.int32(count + (keys[place] >= bar))
            low, high, passing = (int(bar), high, int(count)) if count >= k else (low, int(bar), passing)
        found, spare = 0, passing - k  # So many of those that tie at the bar are left out.
        for place in range(len(keys)):
            if keys[place] < low:
                continue
            if keys[place] == low and spare:
                spare -= 1
            else:
                columns[e, found], found = place, found + 1


@inlined
def _fetch(weight: Array, row: int) -> None:
    if row >= 0:
        prefetch_row(weight, row)


@compiled
def _chosen_logits(order: Array, queries: Array, ids: Array, logits: Array, weight: Array, bias: Array) -> None:
    runs = -(-ids.shape[1] // RUN)
    for turn in range(len(order)):
        (e, run), (later, later_run) = divmod(order[turn], runs), divmod(order[min(turn + 1, len(order) - 1)], runs)
        for place in range(run * RUN, min(run * RUN + RUN, ids.shape[1])):
            row, wanted = ids[e, place], ids[later, min(place + (later_run - run) * RUN, ids.shape[1] - 1)]
            if wanted != row:
                _fetch(weight, wanted)
            logits[e, place] = dot(weight, row, queries, e) + bias[row] if 0 <= row < len(weight) else NO_LABEL


@compiled
def _query_gradients(grad: Array, ids: Array, sums: Array, weight: Array) -> None:
    for e in range(len(ids)):
        for place in range(ids.shape[1]):
            _fetch(weight, ids[e, min(place + AHEAD, ids.shape[1] - 1)])
            row, factor = ids[e, place], grad[e, place]
            for column in range(weight.shape[1] if 0 <= row < len(weight) else 0):
                sums[e, column] += factor * weight[row, column]


@compiled
def _row_gradients(
    firsts: Array, ends: Array, to_weight: Array, to_bias: Array, places: Array, queries: Array, grad: Array
) -> None:
    for row in range(len(firsts)):
        to_bias[row] = 0
        for column in range(queries.shape[1]):
            to_weight[row, column] = 0
        for use in range(firsts[row], ends[row]):
            e, place = divmod(places[use], grad.shape[1])
            factor = grad[e, place]
            to_bias[row] += factor
            for column in range(queries.shape[1]):
                to_weight[row, column] += factor * queries[e, column]


@compiled
def _mean_squares(values: Array, squares: Array) -> None:
    for row in range(len(values)):
        squares[row] = dot(values, row, values, row) / values.shape[1]


@compiled
def _add_rows(rows: Array, values: Array, factors: Array, weights: Array, kept: float32) -> None:
    for place in range(len(rows)):
        _fetch(weights, rows[min(place + AHEAD, len(rows) - 1)])
        row, factor = rows[place], factors[place]
        for column in range(weights.shape[1]):
            weights[row, column] = kept * weights[row, column] + factor * values[place, column]
