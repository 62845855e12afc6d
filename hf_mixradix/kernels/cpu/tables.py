"""Reading a table's rows where they lie on a CPU, whether they are a matrix or `Digits`."""

from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy import float32
from torch import Tensor

from ..bounds import PART, RADIX, RUN, Digits
from .compiling import Array, compiled, dot, in_threads, inlined, number, view
from .simd import load, load_bytes, prefetch, store, total

WEIGHTS_PER_MICROSECOND = 5000
_GLUE: Any = {"forceinline": True, "_nrt": False}


def viewed(rows: Tensor | Digits) -> Any:
    """Return the `view` of a tensor, or of each tensor of some digits."""
    if not isinstance(rows, Digits):
        return view(rows)
    firsts = view(rows.starts).astype(np.int64).repeat(RUN)[: len(rows.offsets)] + view(rows.offsets)
    passes = np.diff(firsts)
    # The kernels would read outside the tensors.
    if firsts[0] or firsts[-1] > len(rows.digits) or not 1 <= passes.min() <= passes.max() <= len(rows.centres):
        raise ValueError("the starts of a compressed table are damaged; load the model again, or compress it anew")
    return Digits(*map(view, rows._replace(steps=rows.steps.float())))


def either(of_matrix: Any, of_digits: Any) -> Any:
    """Return a part of a kernel that is one of two, by the type of its first argument."""

    def chosen(rows: Any, *others: Any) -> Any:
        raise TypeError("only a kernel can call this")

    @overload(chosen, strict=False, jit_options=_GLUE)
    def _(rows: Any, *others: Any) -> Any:
        function = of_matrix if isinstance(rows, numba.types.Array) else of_digits
        return lambda rows, *others: function(rows, *others)

    return chosen


@inlined
def _passes(table: Any, row: int) -> tuple[int, int]:
    """Return a row's first pass, and how many it has."""
    this, following = np.uintp(row), np.uintp(row + 1)
    first = table.starts[this // np.uintp(RUN)] + table.offsets[this]
    return first, table.starts[following // np.uintp(RUN)] + table.offsets[following] - first


@inlined
def _part(table: Any, at: int, turn: int, part: int) -> Any:
    """Return the 16 weights that a digit stands for."""
    own = np.uintp(part)  # A signed index would be checked for counting from the end.
    centre = (turn * table.digits.shape[1] + part) * RADIX + table.digits[np.uintp(at), own]
    return load_bytes(table.centres, centre * PART) * table.steps[np.uintp(turn), own]


@inlined
def _last_weight(table: Any, at: int, turn: int, column: int) -> float32:
    """Return a weight of a last part that is not whole."""
    part, place = divmod(column, PART)
    return float32(table.centres[turn, part, table.digits[at, part], place]) * table.steps[turn, part]


@inlined
def _dot_digits(table: Any, row: int, vectors: Array, vector: int) -> float32:
    (first, passes), width, result = _passes(table, row), vectors.shape[1], float32(0)
    sums = load_bytes(table.centres, 0) * float32(0)
    for part in range(width // PART):
        weights = _part(table, first, 0, part)
        for turn in range(1, passes):
            weights = weights + _part(table, first + turn, turn, part)
        sums = sums + weights * load(vectors, vector * width + part * PART)
    for column in range(width - width % PART, width):
        for turn in range(passes):
            result += _last_weight(table, first + turn, turn, column) * vectors[vector, column]
    return result + total(sums)


@inlined
def _add_digits(table: Any, row: int, factor: float32, sums: Array, vector: int) -> None:
    (first, passes), width = _passes(table, row), sums.shape[1]
    for turn in range(passes):
        for part in range(width // PART):
            at = vector * width + part * PART
            store(sums, at, load(sums, at) + _part(table, first + turn, turn, part) * factor)
        for column in range(width - width % PART, width):
            sums[vector, column] += _last_weight(table, first + turn, turn, column) * factor


@inlined
def _add_plain(matrix: Array, row: int, factor: float32, sums: Array, vector: int) -> None:
    for column in range(matrix.shape[1]):
        sums[vector, column] += factor * number(matrix[row, column])


@inlined
def _prefetch_digits(table: Any, row: int) -> None:
    first, passes = _passes(table, row)
    for byte in range(first * table.digits.shape[1], (first + passes) * table.digits.shape[1], 64):
        prefetch(table.digits, byte)


@inlined
def _prefetch_plain(matrix: Array, row: int) -> None:
    for column in range(0, matrix.shape[1], 64 // matrix.itemsize):
        prefetch(matrix, row * matrix.shape[1] + column)


row_dot = either(dot, _dot_digits)
add_row = either(_add_plain, _add_digits)
prefetch_row = either(_prefetch_plain, _prefetch_digits)


def read_digits(table: Any, ids: Tensor, scales: Tensor, width: int) -> Tensor:
    """Return the fp32 `[n, width]` rows of `[n]` ids, given `viewed` digits and those rows' `[n]` scales."""
    rows = torch.empty(len(ids), width)
    parts = view(ids.long()), view(scales.float()), view(rows)
    in_threads(_read_digits, parts, table, microseconds=rows.numel() / WEIGHTS_PER_MICROSECOND)
    return rows


@compiled
def _read_digits(ids: Array, scales: Array, rows: Array, table: Any) -> None:
    for place, row in enumerate(ids):
        rows[place] = 0
        _add_digits(table, row + (row < 0) * (len(table.offsets) - 1), scales[place], rows, place)
