"""Which labels an example allows, as the CPU's search kernels read it.

A *mask* is `[labels]` bytes, nonzero where a label is allowed, or empty if all are. Labels that are *excluded* by id
go into a small hash table, so that they cost nothing for each of the other labels. Its keys are tiles, and an entry is
`(tile + 1) << 16 | lane mask`, or 0 if it is free.
"""

import numpy as np

from .compiling import Array, inlined, not_inlined
from .simd import LANES, above, first_bit, load_int8

# Chosen by hand.
ENTRIES_PER_EXCLUSION = 8
"""A table this empty rarely has a collision."""

ALL_LANES = 2**LANES - 1
_ODD_MULTIPLIER = 40503
"""It scatters neighbouring tiles, which would otherwise make long runs of taken entries."""


def table_size(max_excluded: int) -> int:
    """Return the length of a hash table for this many excluded labels: a power of two, or 0 for none."""
    if not max_excluded:
        return 0
    return ENTRIES_PER_EXCLUSION << (max_excluded - 1).bit_length()


@inlined
def _position(table: Array, tile: int) -> int:
    """Return where a tile's entry is, or else the free place that it would take."""
    last = len(table) - 1
    position = tile * _ODD_MULTIPLIER & last
    while table[position] and table[position] >> LANES != tile + 1:
        position = (position + 1) & last
    return position


@not_inlined
def fill_table(table: Array, excluded: Array, slots: Array) -> None:
    """Make a hash table hold `[m]` ids, given each label's `16 * tile + lane`. Negative ids and slots are skipped."""
    for position in range(len(table)):
        table[position] = 0
    for label in excluded:
        if label >= 0 and slots[label] >= 0:
            tile, lane = divmod(slots[label], LANES)
            table[_position(table, tile)] |= (tile + 1) << LANES | 1 << lane


@inlined
def is_excluded(table: Array, slots: Array, label: int) -> bool:
    if not len(table) or slots[label] < 0:
        return False
    tile, lane = divmod(slots[label], LANES)
    return table[_position(table, tile)] >> lane & 1 == 1


@inlined
def allowed_lanes(tile: int, mask: Array, table: Array, labels: Array) -> int:
    """Return the lane mask of those of `labels[tile]` that the mask allows, and the hash table does not hold."""
    lanes = ALL_LANES
    if len(mask):
        lanes = 0
        for lane in range(LANES):
            label = np.uintp(max(labels[np.uintp(tile), lane], 0))  # Unsigned, so that Numba does not check its sign.
            lanes |= int(mask[label] != 0) << lane
    if len(table):
        lanes &= ~table[_position(table, tile)]
    return lanes


@not_inlined
def count_allowed(mask: Array, label_count: int) -> int:
    """Return how many labels a mask allows."""
    if not len(mask):
        return label_count
    count = np.int32(0)  # Narrow numbers fill a vector better.
    for label in range(len(mask)):
        count = np.int32(count + (mask[label] != 0))
    return int(count)


@not_inlined
def list_allowed(mask: Array, label_count: int, start: int, out: Array) -> tuple[int, int]:
    """Write the allowed labels from `start` on to `out`, while it has room. Return their count, and where to go on."""
    count = 0
    while start < label_count and count + LANES <= len(out):
        if len(mask) and start + LANES <= label_count:
            lanes = above(load_int8(mask, start), 0)
            while lanes:
                out[count] = start + first_bit(lanes)
                count += 1
                lanes &= lanes - 1
        else:
            for label in range(start, min(start + LANES, label_count)):
                out[count] = label
                count += int(not len(mask) or mask[label] != 0)
        start += LANES
    return count, start
