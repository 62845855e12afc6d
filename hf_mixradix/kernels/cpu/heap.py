"""Min-heaps that keep the top k of many scores, in Numba.

A heap is one row of `[heaps, k]` `scores`, with the same row of `ids`. Its lowest score is in column 0.
"""

from numpy import float32

from .compiling import Array, inlined
from .simd import Vector, above, first_bit, store


@inlined
def replace_min(scores: Array, ids: Array, row: int, size: int, score: float32, new_id: int) -> None:
    """Replace the lowest entry of the heap in the first `size` columns of a row, and sift the new one down."""
    position = 0
    while 2 * position + 1 < size:
        left = 2 * position + 1
        right = min(left + 1, size - 1)
        child = left + int(scores[row, right] < scores[row, left])  # A branch here could not be predicted.
        if scores[row, child] >= score:
            break
        scores[row, position], ids[row, position] = scores[row, child], ids[row, child]
        position = child
    scores[row, position], ids[row, position] = score, new_id


@inlined
def offer(scores: Array, ids: Array, row: int, vector: Vector, first_id: int, scratch: Array) -> None:
    """Push those of a vector's 16 scores that beat the heap's lowest.

    Args:
        first_id: The id of the vector's first lane. The others follow in order.
        scratch: float32 `[16]`.
    """
    better_lanes = above(vector, scores[row, 0])
    if better_lanes:
        store(scratch, 0, vector)
    while better_lanes:
        lane = first_bit(better_lanes)
        replace_min(scores, ids, row, scores.shape[1], scratch[lane], first_id + lane)
        # Drop this lane, and any that no longer beat the heap's lowest.
        better_lanes &= (better_lanes - 1) & above(vector, scores[row, 0])


@inlined
def sort(scores: Array, ids: Array, row: int) -> None:
    """Heapsort a row in place, best first."""
    for size in range(scores.shape[1] - 1, 0, -1):
        last_score, last_id = scores[row, size], ids[row, size]
        scores[row, size], ids[row, size] = scores[row, 0], ids[row, 0]
        replace_min(scores, ids, row, size, last_score, last_id)
