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
from .simd import prefetch
from .tables import DigitArrays, add_rows

# Chosen by hand.
CHARACTERS_PER_MICROSECOND = 10
"""A rough throughput of `row_sums`, which decides how many threads are worth using."""
PROBES_WITHOUT_BRANCH = 2
"""Few buckets hold more keys than one past these."""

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
    return torch.from_numpy(_padded(rows, counts, -1)), torch.from_numpy(_padded(weights, counts, 0))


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


# Most indices below are unsigned, since Numba would check a signed one for counting from the end.


@inlined
def _character_keys(text: Array, end: int, codes: Array, found: Array) -> int:
    """Write the keys of the character n-grams that start before `end` to `found`, and return how many there are."""
    count = 0
    for start in range(end):
        key = 0
        no_inner_space = True
        starts_with_letter = text[np.uintp(start)] != SPACE
        for offset in range(LONGEST):
            character = text[np.uintp(start + offset)]
            key += codes[np.uintp(character), offset]
            found[np.uintp(count)] = key & (KEYS - 1)
            has_letter = (character != SPACE) | starts_with_letter | (offset > 1)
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
def _find_buckets(found: Array, count: int, num_buckets: int, buckets: Array) -> None:
    """Write the remainders of the first `count` keys. Unlike an integer division, this vectorises."""
    inverse = 1 / num_buckets
    for index in range(count):
        # A key is exact as a double, so this quotient is at most one off.
        remainder = found[index] - np.int64(found[index] * inverse) * num_buckets
        remainder += num_buckets * (remainder < 0)
        buckets[index] = remainder - num_buckets * (remainder >= num_buckets)


@inlined
def _look_up(found: Array, count: int, keys: Array, starts: Array, bucket_ranges: Array) -> int:
    """Replace the first `count` keys in `found` by the rows of the known ones, and return how many are known."""
    last_row = len(keys) - 1
    _find_buckets(found, count, len(starts) - 1, bucket_ranges[0])
    # Each step is done for all keys, so that their cache misses overlap. Clamping keeps a damaged table in bounds.
    for index in range(count):
        prefetch(starts, bucket_ranges[0, index])
    num_filled = 0
    for index in range(count):
        bucket = bucket_ranges[0, index]
        start = min(max(0, starts[np.uintp(bucket)]), last_row)
        end = min(starts[np.uintp(bucket + 1)], last_row + 1)
        found[np.uintp(num_filled)] = found[index]
        bucket_ranges[0, np.uintp(num_filled)] = start
        bucket_ranges[1, np.uintp(num_filled)] = end
        num_filled += end > start
    for index in range(num_filled):
        prefetch(keys, bucket_ranges[0, index])

    num_known = 0
    for index in range(num_filled):
        key = keys.dtype.type(found[index])
        row = np.int64(bucket_ranges[0, index])
        for _ in range(PROBES_WITHOUT_BRANCH):
            row += (keys[np.uintp(row)] != key) & (row < last_row)
        while (keys[np.uintp(row)] != key) & (row + 1 < bucket_ranges[1, index]):
            row += 1
        found[np.uintp(num_known)] = row
        num_known += keys[np.uintp(row)] == key
    return num_known


@inlined
def _distinct(found: Array, count: int, seen: Array, rows: Array) -> int:
    """Write the first `count` rows in `found` without their repeats, and return how many are left.

    Args:
        seen: A bit for each row of the table. All are 0 before and after.
    """
    num_rows = 0
    for index in range(count):
        row = found[index]
        byte = np.uintp(row >> 3)
        bit = 1 << (row & 7)
        rows[np.uintp(num_rows)] = row
        num_rows += (seen[byte] & bit) == 0
        seen[byte] |= bit
    for index in range(num_rows):
        seen[np.uintp(rows[index] >> 3)] = 0
    return num_rows


@inlined
def _scale_idf(rows: Array, idf: Array, norm: float, weights: Array) -> None:
    """Write the rows' IDF, scaled to an L2 `norm`."""
    sum_of_squares = float32(0)
    for index in range(len(rows)):
        weights[index] = as_float32(idf[np.uintp(rows[index])])
        sum_of_squares += weights[index] * weights[index]
    factor = float32(norm / np.sqrt(sum_of_squares))
    for index in range(len(rows)):
        weights[index] *= factor


@inlined
def _featurise(ids: Array, vocabulary: VocabularyArrays, scratch: Scratch, rows: Array, weights: Array) -> int:
    """Write the distinct rows and the weights of one text's `[length]` ids, and return how many it has."""
    codes, keys, starts, idf = vocabulary
    text, found, bucket_ranges, seen = scratch
    end = 1  # Just past the last letter of `text`, which starts with a space.
    for position in range(len(ids)):
        text[position + 1] = max(ids[position], SPACE)
        end = max(end, (position + 2) * (ids[position] > SPACE))

    num_rows = 0
    for is_words in range(2):  # Character n-grams first; each kind is normalised by itself.
        num_keys = _word_keys(text, end, codes, found) if is_words else _character_keys(text, end, codes, found)
        num_known = _look_up(found, num_keys, keys, starts, bucket_ranges)
        start = num_rows
        num_rows += _distinct(found, num_known, seen, rows[start:])
        _scale_idf(rows[start:num_rows], idf, WORD_WEIGHT if is_words else 1.0, weights[start:])
    return num_rows


@compiled
def _allocate_scratch(length: int, num_rows: int) -> Scratch:
    """Return the buffers that `_featurise` needs for texts of `length` characters, and a table of `num_rows`."""
    max_keys = (LONGEST + 1) * (length + 2)
    text = np.full(length + 1 + LONGEST, SPACE)
    found = np.empty(max_keys, np.int64)
    bucket_ranges = np.empty((2, max_keys), np.int32)
    seen = np.zeros(num_rows // 8 + 1, np.uint8)
    return text, found, bucket_ranges, seen


@compiled
def _weighted_rows(
    ids: Array, rows: Array, weights: Array, counts: Array, codes: Array, keys: Array, starts: Array, idf: Array
) -> None:
    vocabulary = codes, keys, starts, idf
    scratch = _allocate_scratch(ids.shape[1], len(keys))
    for example in range(len(ids)):
        counts[example] = _featurise(ids[example], vocabulary, scratch, rows[example], weights[example])


@compiled
def _padded(values: Array, counts: Array, padding: float) -> Array:
    """Return the first `counts` of each of `[n, m]` values, padded to the most that any has."""
    padded = np.full((len(values), max(1, counts.max() if len(counts) else 0)), padding, values.dtype)
    for example in range(len(values)):
        for index in range(counts[example]):
            padded[example, index] = values[example, index]
    return padded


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
    scratch = _allocate_scratch(ids.shape[1], len(keys))
    max_keys = len(scratch[1])
    rows = np.empty(max_keys, np.int32)
    weights = np.empty(max_keys, float32)
    for example in range(len(ids)):
        count = _featurise(ids[example], vocabulary, scratch, rows, weights)
        for index in range(count):
            scale = as_float32(scales[rows[index], 0]) if len(scales) else float32(1)
            weights[index] *= float32(factor) * scale
        add_rows(table, rows[:count], weights, sums, example)
