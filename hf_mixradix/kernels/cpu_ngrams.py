"""`ngrams.weighted_rows` in Numba. It gives each text the same rows and weights, in another order."""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from .compiling import Array, compiled, inlined, number, view
from .ngrams import KEYS, LONGEST, PAIR_FACTOR, SPACE, WORD_PLACES, WORD_WEIGHT, Vocabulary


def weighted_rows(ids: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """The ids must be below the number of characters."""
    rows, weights = _weighted_rows(view(ids.long()), *map(view, vocabulary))
    return torch.from_numpy(rows), torch.from_numpy(weights)


@inlined
def _character_keys(text: Array, codes: Array, found: Array) -> int:
    count = 0
    for first in range(len(text) - 1):
        key = 0
        for place in range(LONGEST):
            character = text[first + place]
            key += codes[character, place]
            if character != SPACE or text[first] != SPACE or place > 1:
                found[count] = key % KEYS
                count += 1
            if place and character == SPACE:
                break
    return count


@inlined
def _word_keys(text: Array, codes: Array, found: Array) -> int:
    count, key, place, previous = 0, 0, 0, -1
    for at in range(len(text)):
        if text[at] != SPACE:
            key = (key + codes[text[at], LONGEST + place % WORD_PLACES]) % KEYS
            place += 1
        elif place:
            found[count], found[count + 1] = key, (previous * PAIR_FACTOR + key) % KEYS
            count += 1 + (previous >= 0)
            key, place, previous = 0, 0, key
    return count


@inlined
def _row_of(key: int, keys: Array, starts: Array) -> int:
    bucket = key % (len(starts) - 1)
    for row in range(max(0, starts[bucket]), min(starts[bucket + 1], len(keys))):
        if keys[row] == key:
            return row
    return -1


@inlined
def _is_new(row: int, seen: Array, floor: int) -> bool:
    """Add a row to the hash set `seen`, in which entries below `floor` are empty."""
    slot = row & (len(seen) - 1)
    while seen[slot] >= floor and seen[slot] != floor + row:
        slot = (slot + 1) & (len(seen) - 1)
    new = seen[slot] < floor
    seen[slot] = floor + row
    return new


@compiled
def _weighted_rows(ids: Array, codes: Array, keys: Array, starts: Array, idf: Array) -> tuple[Array, Array]:
    most = (LONGEST + 1) * (ids.shape[1] + 2)
    rows, weights = np.empty((len(ids), most), np.int32), np.empty((len(ids), most), float32)
    text, found = np.full(ids.shape[1] + 2, SPACE), np.empty(most, np.int64)
    seen, counts = np.full(2 << int(np.log2(most) + 1), -1), np.zeros(len(ids), np.int64)
    widest = 1
    for e in range(len(ids)):
        for at in range(ids.shape[1]):
            text[at + 1] = max(ids[e, at], SPACE)
        for words in (False, True):
            count = _word_keys(text, codes, found) if words else _character_keys(text, codes, found)
            for at in range(count):  # In a loop of their own, so that the waits for memory overlap.
                found[at] = _row_of(found[at], keys, starts)
            first, squares = counts[e], 0.0
            for row in found[:count]:
                if row >= 0 and _is_new(row, seen, (2 * e + words) * len(keys)):
                    rows[e, counts[e]], weights[e, counts[e]] = row, number(idf[row])
                    squares += weights[e, counts[e]] ** 2
                    counts[e] += 1
            weights[e, first : counts[e]] *= (WORD_WEIGHT if words else 1.0) / np.sqrt(squares)
        widest = max(widest, counts[e])
    for e in range(len(ids)):
        rows[e, counts[e] : widest], weights[e, counts[e] : widest] = -1, 0
    return rows[:, :widest].copy(), weights[:, :widest].copy()
