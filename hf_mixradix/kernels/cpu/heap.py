"""Keeping the best few of many scores, in Numba. A heap's least score comes first."""

from typing import Any

from numpy import float32

from .compiling import Array, inlined
from .simd import above, first_bit, store


@inlined
def sift(scores: Array, ids: Array, row: int, size: int, score: float32, new: int) -> None:
    """Replace the least entry of the heap in the first `size` columns of a row."""
    place = 0
    while 2 * place + 1 < size:
        left = 2 * place + 1
        child = left + (scores[row, min(left + 1, size - 1)] < scores[row, left])
        if scores[row, child] >= score:
            break
        scores[row, place], ids[row, place] = scores[row, child], ids[row, child]
        place = child
    scores[row, place], ids[row, place] = score, new


@inlined
def offer(scores: Array, ids: Array, row: int, vector: Any, first: int, lanes: Array) -> None:
    """Add those of a vector's scores that beat the heap's least. Their ids count from `first`; `lanes` is scratch."""
    bits = above(vector, scores[row, 0])
    if bits:
        store(lanes, 0, vector)
    while bits:
        lane = first_bit(bits)
        sift(scores, ids, row, scores.shape[1], lanes[lane], first + lane)
        bits &= (bits - 1) & above(vector, scores[row, 0])


@inlined
def sort(scores: Array, ids: Array, row: int) -> None:
    """Turn a heap into a list, best first."""
    for size in range(scores.shape[1] - 1, 0, -1):
        score, last = scores[row, size], ids[row, size]
        scores[row, size], ids[row, size] = scores[row, 0], ids[row, 0]
        sift(scores, ids, row, size, score, last)
