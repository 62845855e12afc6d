"""Reading a table's rows in place on a CPU, whether it is a dense matrix or compressed as `Digits`.

A compressed row is cut into subspaces of 16 columns. Each is the sum of one centroid from each of the row's stages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy import float32
from torch import Tensor

from ..digit_format import CENTROIDS, ROWS_PER_START, SUBSPACE_WIDTH
from ..types import Digits
from .compiling import CACHE_LINE, Array, Kernel, compiled, dot, in_threads, inlined, view
from .simd import LANES, Vector, first_bit, load, load_int8, prefetch, store, total

# Chosen by hand.
WEIGHTS_PER_MICROSECOND = 5000
"""Roughly how fast one thread decodes rows."""
ROWS_AHEAD = 8
"""How many rows of a sum are on their way to the cache."""

_DISPATCH_OPTIONS: Any = {"forceinline": True, "_nrt": False}  # Numba's annotation leaves out `_nrt`.


class DigitArrays(NamedTuple):
    """The `view` of each tensor of `Digits`, in the same order."""

    digits: Array
    starts: Array
    offsets: Array
    centroids: Array
    centroid_scales: Array


def table_arrays(rows: Tensor | Digits) -> Array | DigitArrays:
    """Return a table as the kernels read it. The memory is shared."""
    if not isinstance(rows, Digits):
        return view(rows)
    digits, starts, offsets, centroids, centroid_scales = rows
    table = DigitArrays(view(digits), view(starts), view(offsets), view(centroids), view(centroid_scales.float()))
    _check_stages(table)
    return table


def _check_stages(table: DigitArrays) -> None:
    """Refuse a table that would make the kernels read outside its arrays."""
    first_stages = table.starts.astype(np.int64).repeat(ROWS_PER_START)[: len(table.offsets)] + table.offsets
    stage_counts = np.diff(first_stages)
    within_digits = first_stages[0] == 0 and first_stages[-1] <= len(table.digits)
    if not (within_digits and 1 <= stage_counts.min() <= stage_counts.max() <= len(table.centroids)):
        raise ValueError("the starts of a compressed table are damaged; load the model again, or compress it anew")


def by_table_type(for_dense: Kernel, for_digits: Kernel) -> Kernel:
    """Return a helper that compiles to one of two, by whether its first argument is an array or `DigitArrays`."""

    def helper(table: object, *args: Any) -> None:
        raise TypeError("only a kernel can call this")

    @overload(helper, strict=False, jit_options=_DISPATCH_OPTIONS)
    def select_implementation(table: object, *args: Any) -> Callable[..., object]:
        function = for_dense if isinstance(table, numba.types.Array) else for_digits
        return lambda table, *args: function(table, *args)

    return helper


# The indices below are unsigned, since Numba would check a signed one for counting from the end.


@inlined
def _stages_of(table: DigitArrays, row: int) -> tuple[int, int]:
    """Return where a row's stages start in `table.digits`, and how many it has."""
    this_row = np.uintp(row)
    next_row = np.uintp(row + 1)
    start = table.starts[this_row // np.uintp(ROWS_PER_START)] + table.offsets[this_row]
    end = table.starts[next_row // np.uintp(ROWS_PER_START)] + table.offsets[next_row]
    return start, end - start


@inlined
def _decode_subspace(table: DigitArrays, start: int, stage: int, subspace: int) -> Vector:
    """Return one stage's 16 weights in one subspace, for the row whose stages begin at `start`."""
    digit = table.digits[np.uintp(start + stage), np.uintp(subspace)]
    codebook = stage * table.digits.shape[1] + subspace
    centroid = load_int8(table.centroids, (codebook * CENTROIDS + digit) * SUBSPACE_WIDTH)
    return centroid * table.centroid_scales[np.uintp(stage), np.uintp(subspace)]


@inlined
def _decode_column(table: DigitArrays, start: int, stage: int, column: int) -> float32:
    """Like `_decode_subspace`, for a single weight. It serves a last subspace of under 16 columns."""
    subspace, position = divmod(column, SUBSPACE_WIDTH)
    digit = table.digits[start + stage, subspace]
    return float32(table.centroids[stage, subspace, digit, position]) * table.centroid_scales[stage, subspace]


@inlined
def _dot_digits(table: DigitArrays, row: int, vectors: Array, vector: int) -> float32:
    start, stages = _stages_of(table, row)
    width = vectors.shape[1]
    sums = load_int8(table.centroids, 0) * float32(0)  # A vector of zeros.
    for subspace in range(width // SUBSPACE_WIDTH):
        weights = _decode_subspace(table, start, 0, subspace)
        for stage in range(1, stages):
            weights = weights + _decode_subspace(table, start, stage, subspace)
        sums = sums + weights * load(vectors, vector * width + subspace * SUBSPACE_WIDTH)
    remainder = float32(0)
    for column in range(width - width % SUBSPACE_WIDTH, width):
        for stage in range(stages):
            remainder += _decode_column(table, start, stage, column) * vectors[vector, column]
    return remainder + total(sums)


@inlined
def _add_digits(table: DigitArrays, row: int, factor: float32, sums: Array, vector: int) -> None:
    start, stages = _stages_of(table, row)
    width = sums.shape[1]
    for stage in range(stages):
        for subspace in range(width // SUBSPACE_WIDTH):
            at = vector * width + subspace * SUBSPACE_WIDTH
            store(sums, at, load(sums, at) + _decode_subspace(table, start, stage, subspace) * factor)
        for column in range(width - width % SUBSPACE_WIDTH, width):
            sums[vector, column] += _decode_column(table, start, stage, column) * factor


@inlined
def _add_dense_rows(matrix: Array, rows: Array, factors: Array, sums: Array, vector: int) -> None:
    """Add four fp32 rows (a to d) at a time, and meanwhile prefetch the four that are `ROWS_AHEAD`."""
    width = matrix.shape[1]
    whole_vectors = width - width % LANES
    for first in range(0, len(rows), 4):
        a, b, c, d = _four_starts(rows, first, width)
        next_a, next_b, next_c, next_d = _four_starts(rows, first + ROWS_AHEAD, width)
        factor_a = factors[first]
        factor_b = factors[first + 1] if first + 1 < len(rows) else float32(0)
        factor_c = factors[first + 2] if first + 2 < len(rows) else float32(0)
        factor_d = factors[first + 3] if first + 3 < len(rows) else float32(0)
        for column in range(0, whole_vectors, LANES):
            prefetch(matrix, next_a + column)
            prefetch(matrix, next_b + column)
            prefetch(matrix, next_c + column)
            prefetch(matrix, next_d + column)
            at = vector * width + column
            partial = load(sums, at) + load(matrix, a + column) * factor_a + load(matrix, b + column) * factor_b
            store(sums, at, partial + load(matrix, c + column) * factor_c + load(matrix, d + column) * factor_d)
    for column in range(whole_vectors, width):
        for index in range(len(rows)):
            sums[vector, column] += factors[index] * matrix[rows[index], column]


@inlined
def _four_starts(rows: Array, first: int, width: int) -> tuple[int, int, int, int]:
    """Return the flat indices at which `rows[first : first + 4]` start. The last row stands for any past the end."""
    last = len(rows) - 1
    return (
        rows[np.uintp(min(first, last))] * width,
        rows[np.uintp(min(first + 1, last))] * width,
        rows[np.uintp(min(first + 2, last))] * width,
        rows[np.uintp(min(first + 3, last))] * width,
    )


@inlined
def _add_digit_rows(table: DigitArrays, rows: Array, factors: Array, sums: Array, vector: int) -> None:
    for index in range(len(rows)):
        _prefetch_digits(table, rows[min(index + ROWS_AHEAD, len(rows) - 1)])
        _add_digits(table, rows[index], factors[index], sums, vector)


@inlined
def _prefetch_digits(table: DigitArrays, row: int) -> None:
    start, stages = _stages_of(table, row)
    subspaces = table.digits.shape[1]
    for byte in range(start * subspaces, (start + stages) * subspaces, CACHE_LINE):
        prefetch(table.digits, byte)


@inlined
def _prefetch_dense(matrix: Array, row: int) -> None:
    # A `range` would start with two slow divisions.
    column = 0
    while column < matrix.shape[1]:
        prefetch(matrix, row * matrix.shape[1] + column)
        column += CACHE_LINE >> first_bit(matrix.itemsize)


row_dot = by_table_type(dot, _dot_digits)
"""`row_dot(table, row, vectors, vector)` returns `table[row] @ vectors[vector]`."""
add_rows = by_table_type(_add_dense_rows, _add_digit_rows)
"""`add_rows(table, rows, factors, sums, vector)` does `sums[vector] += factors @ table[rows]`."""
prefetch_row = by_table_type(_prefetch_dense, _prefetch_digits)
"""`prefetch_row(table, row)` starts to bring a row into the cache."""


def read_digits(table: DigitArrays, ids: Tensor, scales: Tensor, width: int) -> Tensor:
    """Return the decoded fp32 `[n, width]` rows of `[n]` ids, each multiplied by its entry of `[n]` `scales`."""
    rows = torch.empty(len(ids), width)
    parts = view(ids.long()), view(scales.float()), view(rows)
    in_threads(_read_digits, parts, table, microseconds=rows.numel() / WEIGHTS_PER_MICROSECOND)
    return rows


def digit_products(table: DigitArrays, queries: Tensor, rows: range) -> Tensor:
    """Return the `[n, rows]` products of fp32 `[n, width]` queries with unscaled rows, which are never decoded.

    Each query is multiplied by every centroid once, and a row then adds one of those products for each of its digits.
    """
    _, num_subspaces, _, _ = table.centroids.shape
    padded = np.zeros((len(queries), num_subspaces * SUBSPACE_WIDTH), float32)
    padded[:, : queries.shape[1]] = view(queries)
    products = torch.empty(len(queries), len(rows))
    microseconds = products.numel() * queries.shape[1] / WEIGHTS_PER_MICROSECOND
    in_threads(_digit_products, (padded, view(products)), table, rows.start, rows.step, microseconds=microseconds)
    return products


@compiled
def _digit_products(queries: Array, out: Array, table: DigitArrays, first_row: int, step: int) -> None:
    max_stages, num_subspaces, _, _ = table.centroids.shape
    lookup = np.empty(max_stages * num_subspaces * CENTROIDS, float32)
    digits = table.digits.reshape(-1)
    for query in range(len(queries)):
        for codebook in range(max_stages * num_subspaces):
            stage, subspace = divmod(codebook, num_subspaces)
            part = load(queries, query * queries.shape[1] + subspace * SUBSPACE_WIDTH)
            part = part * table.centroid_scales[stage, subspace]
            for entry in range(codebook * CENTROIDS, (codebook + 1) * CENTROIDS):
                lookup[entry] = total(part * load_int8(table.centroids, entry * SUBSPACE_WIDTH))
        for position in range(out.shape[1]):
            start, stages = _stages_of(table, first_row + position * step)
            out[query, position] = _sum_of_entries(lookup, digits, start * num_subspaces, stages * num_subspaces)


@inlined
def _sum_of_entries(lookup: Array, digits: Array, first_digit: int, num_codebooks: int) -> float32:
    result = float32(0)
    for codebook in range(num_codebooks):
        result += lookup[np.uintp(codebook * CENTROIDS + digits[np.uintp(first_digit + codebook)])]
    return result


@compiled
def _read_digits(ids: Array, scales: Array, out: Array, table: DigitArrays) -> None:
    row_count = len(table.offsets) - 1
    for position, row in enumerate(ids):
        if row < 0:
            row += row_count
        out[position] = 0
        _add_digits(table, row, scales[position], out, position)
