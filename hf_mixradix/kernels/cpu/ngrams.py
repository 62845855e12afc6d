"""The n-gram features of `kernels.ngrams` in Numba. Each text gets the same rows and weights, in another order.

Several loops write a value unconditionally and then add a boolean to their count, since a branch at the end of a word,
or on whether a key is known, would often be mispredicted.
"""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ..ngrams import KEYS, LONGEST, PAIR_FACTOR, SPACE, WORD_PLACES, WORD_WEIGHT, Vocabulary
from .compiling import Array, as_float32, compiled, in_threads, inlined, view
from .rows import PREFETCH_DISTANCE
from .tables import DigitArrays, add_row, prefetch_row

# Chosen by hand.
CHARACTERS_PER_MICROSECOND = 10
"""A rough throughput of `row_sums`, which decides how many threads are worth using."""

VocabularyArrays = tuple[Array, Array, Array, Array]
"""Views of the fields of a `Vocabulary`."""
Scratch = tuple[Array, Array, Array, Array]
"""The buffers of `_allocate_scratch`."""


def weighted_rows(ids: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Compute `ngrams.weighted_rows`. The ids must be below `len(vocabulary.codes)`, which is not checked."""
    shape = len(ids), (LONGEST + 1) * (ids.shape[1] + 2)
    rows = np.empty(shape, np.int32)
    weights = np.empty(shape, float32)
    counts = np.zeros(len(ids), np.int64)
    per_example = view(ids.long()), rows, weights, counts
    microseconds = ids.numel() / CHARACTERS_PER_MICROSECOND / 4
    in_threads(_weighted_rows, per_example, *map(view, vocabulary), microseconds=microseconds)

    max_count = counts.max(initial=1)
    is_written = np.arange(max_count) < counts[:, None]
    padded_rows = np.where(is_written, rows[:, :max_count], -1)
    padded_weights = np.where(is_written, weights[:, :max_count], 0)
    return torch.from_numpy(padded_rows), torch.from_numpy(padded_weights)


def row_sums(
    ids: Array, factor: float, width: int, table: Array | DigitArrays, scales: Array, *vocabulary: Array
) -> Tensor:
    """Return the `[n, width]` text embeddings: `factor` times the weighted sum of each text's rows.

    Args:
        ids: `[n, length]` character ids.
        table: A view of the `[rows, width]` embedding table, plain or compressed.
        scales: `[rows, 1]` factors of the rows, or empty.
        vocabulary: Views of the fields of a `Vocabulary`.
    """
    sums = np.zeros((len(ids), width), float32)
    microseconds = ids.size / CHARACTERS_PER_MICROSECOND
    in_threads(_row_sums, (ids, sums), factor, table, scales, *vocabulary, microseconds=microseconds)
    return torch.from_numpy(sums)


@inlined
def _character_keys(text: Array, end: int, codes: Array, found: Array) -> int:
    """Write the keys of the character n-grams that start before `end` to `found`, and return how many there are."""
    count = 0
    for start in range(end):
        key = 0
        no_inner_space = True
        for offset in range(LONGEST):
            character = text[start + offset]
            key += codes[character, offset]
            found[count] = key % KEYS
            has_letter = (character != SPACE) | (text[start] != SPACE) | (offset > 1)
            count += no_inner_space & has_letter
            no_inner_space &= (character != SPACE) | (offset == 0)
    return count


@inlined
def _word_keys(text: Array, end: int, codes: Array, found: Array) -> int:
    """Write the keys of the words and word pairs to `found`, and return how many there are."""
    count = 0
    key = 0
    word_length = 0
    previous_key = -1
    for position in range(end + 1):
        if text[position] != SPACE:
            key = (key + codes[text[position], LONGEST + word_length % WORD_PLACES]) % KEYS
            word_length += 1
        elif word_length:
            found[count] = key
            found[count + 1] = (previous_key * PAIR_FACTOR + key) % KEYS
            count += 1 + (previous_key >= 0)  # The first word ends no pair.
            previous_key = key
            key = 0
            word_length = 0
    return count


@inlined
def _look_up(found: Array, count: int, keys: Array, starts: Array, bucket_ranges: Array) -> int:
    """Replace the first `count` keys in `found` by the rows of the known ones, and return how many are known."""
    last_row = len(keys) - 1
    # All buckets are read first, so that their cache misses overlap. Clamping keeps a damaged table in bounds.
    for index in range(count):
        bucket = np.uint64(found[index]) % np.uint64(len(starts) - 1)
        start = min(max(0, starts[bucket]), last_row)
        end = min(starts[bucket + np.uint64(1)], last_row + 1)
        bucket_ranges[index, 0] = start
        bucket_ranges[index, 1] = end

    num_known = 0
    for index in range(count):
        key = keys.dtype.type(found[index])
        row = bucket_ranges[index, 0]
        row += (keys[row] != key) & (row < last_row)  # The first probe needs no branch.
        while (keys[row] != key) & (row + 1 < bucket_ranges[index, 1]):
            row += 1
        found[num_known] = row
        num_known += keys[row] == key
    return num_known


@inlined
def _add_to_set(row: int, seen: Array, base: int) -> bool:
    """Add a row to the open-addressing hash set `seen`, and return whether it is new.

    An entry is `base + row`, and those below `base` count as empty, so raising `base` clears the set at no cost.
    """
    slot = row & (len(seen) - 1)
    while seen[slot] >= base and seen[slot] != base + row:
        slot = (slot + 1) & (len(seen) - 1)
    is_new = seen[slot] < base
    seen[slot] = base + row
    return is_new


@inlined
def _featurise(
    ids: Array, example: int, vocabulary: VocabularyArrays, scratch: Scratch, rows: Array, weights: Array
) -> int:
    """Write one text's distinct rows and their weights, and return how many it has."""
    codes, keys, starts, idf = vocabulary
    text, found, bucket_ranges, seen = scratch
    end = 1  # Just past the last letter of `text`, which starts with a space.
    for position in range(ids.shape[1]):
        character = ids[example, position]
        text[position + 1] = max(character, SPACE)
        if character > SPACE:
            end = position + 2

    num_rows = 0
    for is_words in range(2):  # Character n-grams first; each kind is normalised by itself.
        num_keys = _word_keys(text, end, codes, found) if is_words else _character_keys(text, end, codes, found)
        num_known = _look_up(found, num_keys, keys, starts, bucket_ranges)
        set_base = (2 * example + is_words) * len(keys)
        start = num_rows
        sum_of_squares = 0.0
        for index in range(num_known):
            row = found[index]
            if _add_to_set(row, seen, set_base):
                rows[num_rows] = row
                weights[num_rows] = as_float32(idf[row])
                sum_of_squares += weights[num_rows] ** 2
                num_rows += 1
        target_norm = WORD_WEIGHT if is_words else 1.0
        for index in range(start, num_rows):
            weights[index] *= target_norm / np.sqrt(sum_of_squares)
    return num_rows


@compiled
def _allocate_scratch(length: int) -> Scratch:
    """Return the buffers that `_featurise` needs for texts of `length` characters."""
    max_keys = (LONGEST + 1) * (length + 2)
    text = np.full(length + 1 + LONGEST, SPACE)
    found = np.empty(max_keys, np.int64)
    bucket_ranges = np.empty((max_keys, 2), np.int32)
    seen = np.full(2 << int(np.log2(max_keys) + 1), -1)  # A power of two, and at most half full.
    return text, found, bucket_ranges, seen


@compiled
def _weighted_rows(
    ids: Array, rows: Array, weights: Array, counts: Array, codes: Array, keys: Array, starts: Array, idf: Array
) -> None:
    vocabulary = codes, keys, starts, idf
    scratch = _allocate_scratch(ids.shape[1])
    for example in range(len(ids)):
        counts[example] = _featurise(ids, example, vocabulary, scratch, rows[example], weights[example])


@compiled
def _row_sums(
    ids: Array,
    sums: Array,
    factor: float,
    table: Array | DigitArrays,
    scales: Array,
    codes: Array,
    keys: Array,
    starts: Array,
    idf: Array,
) -> None:
    vocabulary = codes, keys, starts, idf
    scratch = _allocate_scratch(ids.shape[1])
    max_keys = len(scratch[1])
    rows = np.empty(max_keys, np.int32)
    weights = np.empty(max_keys, float32)
    for example in range(len(ids)):
        count = _featurise(ids, example, vocabulary, scratch, rows, weights)
        for index in range(count):
            prefetch_row(table, rows[min(index + PREFETCH_DISTANCE, count - 1)])
            row = rows[index]
            scale = as_float32(scales[row, 0]) if len(scales) else float32(1)
            add_row(table, row, float32(weights[index] * factor * scale), sums, example)
