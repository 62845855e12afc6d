"""`ngrams.weighted_rows` in Numba. It gives each text the same rows and weights, in another order."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ..ngrams import KEYS, LONGEST, PAIR_FACTOR, SPACE, WORD_PLACES, WORD_WEIGHT, Vocabulary
from .compiling import Array, compiled, in_threads, inlined, number, view
from .tables import add_row, prefetch_row

AHEAD = 4
CHARACTERS_PER_MICROSECOND = 10


def weighted_rows(ids: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """The ids must be below the number of characters."""
    shape = len(ids), (LONGEST + 1) * (ids.shape[1] + 2)
    rows, weights, counts = np.empty(shape, np.int32), np.empty(shape, float32), np.zeros(len(ids), np.int64)
    work = ids.numel() / CHARACTERS_PER_MICROSECOND / 4
    in_threads(_weighted_rows, (view(ids.long()), rows, weights, counts), *map(view, vocabulary), microseconds=work)
    widest = counts.max(initial=1)
    real = np.arange(widest) < counts[:, None]
    return torch.from_numpy(np.where(real, rows[:, :widest], -1)), torch.from_numpy(
        np.where(real, weights[:, :widest], 0)
    )


def row_sums(ids: Array, factor: float, width: int, *table: Any) -> Tensor:
    """Return `factor` times each text's sum of weighted rows, given views of rows, their scales and a vocabulary."""
    sums = np.zeros((len(ids), width), float32)
    in_threads(_row_sums, (ids, sums), factor, *table, microseconds=ids.size / CHARACTERS_PER_MICROSECOND)
    return torch.from_numpy(sums)


@inlined
def _character_keys(text: Array, end: int, codes: Array, found: Array) -> int:
    """Each key is written and then counted or not, since a branch at a word's end would be guessed wrong."""
    count = 0
    for first in range(end):
        key, inside = 0, True
        for place in range(LONGEST):
            character = text[first + place]
            key += codes[character, place]
            found[count] = key % KEYS
            count += inside & ((character != SPACE) | (text[first] != SPACE) | (place > 1))
            inside &= (character != SPACE) | (place == 0)
    return count


@inlined
def _word_keys(text: Array, end: int, codes: Array, found: Array) -> int:
    count, key, place, previous = 0, 0, 0, -1
    for at in range(end + 1):
        if text[at] != SPACE:
            key = (key + codes[text[at], LONGEST + place % WORD_PLACES]) % KEYS
            place += 1
        elif place:
            found[count], found[count + 1] = key, (previous * PAIR_FACTOR + key) % KEYS
            count += 1 + (previous >= 0)
            key, place, previous = 0, 0, key
    return count


@inlined
def _rows_of(found: Array, count: int, keys: Array, starts: Array, homes: Array) -> int:
    """Replace keys by the rows of those that are known, and return how many are. The waits for memory overlap."""
    known, last = 0, len(keys) - 1
    for at in range(count):
        bucket = np.uint64(found[at]) % np.uint64(len(starts) - 1)
        homes[at, 0], homes[at, 1] = min(max(0, starts[bucket]), last), min(starts[bucket + np.uint64(1)], last + 1)
    for at in range(count):
        key, row = keys.dtype.type(found[at]), homes[at, 0]
        row += (keys[row] != key) & (row < last)
        while (keys[row] != key) & (row + 1 < homes[at, 1]):
            row += 1
        found[known] = row
        known += keys[row] == key
    return known


@inlined
def _is_new(row: int, seen: Array, floor: int) -> bool:
    """Add a row to the hash set `seen`, in which entries below `floor` are empty."""
    slot = row & (len(seen) - 1)
    while seen[slot] >= floor and seen[slot] != floor + row:
        slot = (slot + 1) & (len(seen) - 1)
    new = seen[slot] < floor
    seen[slot] = floor + row
    return new


@inlined
def _read(ids: Array, e: int, vocabulary: Any, spare: Any, rows: Array, weights: Array) -> int:
    """Write a text's distinct rows and their weights, and return how many it has."""
    (codes, keys, starts, idf), (text, found, homes, seen), total, end = vocabulary, spare, 0, 1
    for at in range(ids.shape[1]):
        text[at + 1], end = max(ids[e, at], SPACE), at + 2 if ids[e, at] > SPACE else end
    for words in range(2):
        count = _word_keys(text, end, codes, found) if words else _character_keys(text, end, codes, found)
        count = _rows_of(found, count, keys, starts, homes)
        first, squares = total, 0.0
        for at in range(count):
            if _is_new(found[at], seen, (2 * e + words) * len(keys)):
                rows[total], weights[total] = found[at], number(idf[found[at]])
                squares += weights[total] ** 2
                total += 1
        for at in range(first, total):
            weights[at] *= (WORD_WEIGHT if words else 1.0) / np.sqrt(squares)
    return total


@compiled
def _spare(length: int) -> tuple[Array, Array, Array, Array]:
    most = (LONGEST + 1) * (length + 2)
    text, seen = np.full(length + 1 + LONGEST, SPACE), np.full(2 << int(np.log2(most) + 1), -1)
    return text, np.empty(most, np.int64), np.empty((most, 2), np.int32), seen


@compiled
def _weighted_rows(
    ids: Array, rows: Array, weights: Array, counts: Array, codes: Array, keys: Array, starts: Array, idf: Array
) -> None:
    spare = _spare(ids.shape[1])
    for e in range(len(ids)):
        counts[e] = _read(ids, e, (codes, keys, starts, idf), spare, rows[e], weights[e])


@compiled
def _row_sums(
    ids: Array,
    sums: Array,
    factor: float,
    table: Any,
    scales: Array,
    codes: Array,
    keys: Array,
    starts: Array,
    idf: Array,
) -> None:
    spare = _spare(ids.shape[1])
    rows, weights = np.empty(len(spare[1]), np.int32), np.empty(len(spare[1]), float32)
    for e in range(len(ids)):
        count = _read(ids, e, (codes, keys, starts, idf), spare, rows, weights)
        for place in range(count):
            prefetch_row(table, rows[min(place + AHEAD, count - 1)])
            scale = number(scales[rows[place], 0]) if len(scales) else float32(1)
            add_row(table, rows[place], float32(weights[place] * factor * scale), sums, e)
